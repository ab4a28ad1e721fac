"""Read encoded image bytes from an image file or from a labelme file that embeds them."""

import base64
import json

from defectray import storage
from defectray.core.errors import UnreadableError


def is_embedded_image(location: str) -> bool:
    return location.lower().endswith(".json")


def read_image_bytes(location: str) -> bytes:
    data = storage.read(location)
    if not is_embedded_image(location):
        return data
    try:
        return base64.b64decode(json.loads(data)["imageData"])
    except ValueError, KeyError, TypeError, RecursionError:
        raise UnreadableError("not_an_image", "the file is not a labelme file with an embedded image") from None
