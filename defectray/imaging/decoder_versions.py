"""The history of the decoder's corrections, so that `score` fetches only the files that one may affect."""

from typing import NamedTuple

# Results of format 1 were decoded by version 1, and those of format 2 by version 2. Later rows store the version.
DECODER_VERSION = 3


class DecoderCorrection(NamedTuple):
    """A stored row is stale if its decoder version is below `version`, and its extension and status are listed."""

    version: int
    extensions: tuple[str, ...]  # lowercase, with the dot
    statuses: tuple[str, ...]


DECODER_CORRECTIONS = (
    # A truncated JPEG with an appended end marker was scored as if it were complete.
    DecoderCorrection(2, (".jpeg", ".jpg"), ("ok",)),
    # Only the first page was read; some photometric interpretations gave wrong pixels; some codecs were missing.
    DecoderCorrection(
        3, (".tif", ".tiff"), ("ok", "out_of_range", "corrupt", "truncated", "unsupported", "not_an_image")
    ),
    # Only the first frame of an animation was read.
    DecoderCorrection(3, (".webp",), ("ok",)),
)

# Only the first frame of an animated PNG or a multi-picture JPEG was read. Almost every file of these formats has one
# frame, so a row is stale only if the file's header declares more.
FIRST_FRAME_CORRECTION = DecoderCorrection(3, (".jpeg", ".jpg", ".png"), ("ok",))
