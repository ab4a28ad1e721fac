"""Remember the mount points inside a local archive, because an automounter removes one together with its mount."""

import json
import os
import re
from pathlib import Path

from defectray import storage
from defectray.core.errors import InputError
from defectray.result_store.layout import get_mount_list_location

MOUNT_TABLE = Path("/proc/self/mounts")  # Linux only
_OCTAL_ESCAPE = re.compile(rb"\\([0-7]{3})")


def update_mount_points(results_directory: str, archive: str, write: bool) -> frozenset[str]:
    """Return the mount points that this or any earlier run has found inside its archive."""
    if storage.is_s3(archive):
        return frozenset()
    location = get_mount_list_location(results_directory)
    known_points = _read_mount_list(location)
    mount_points = known_points | _find_mount_points(archive)
    if write and mount_points != known_points:
        storage.write(location, json.dumps(sorted(mount_points)).encode(), durable=True)
    return mount_points


def _find_mount_points(archive: str) -> set[str]:
    if not MOUNT_TABLE.exists():
        return set()
    prefix = storage.join(os.path.realpath(archive), "")
    escaped_paths = (line.split(b" ")[1] for line in MOUNT_TABLE.read_bytes().splitlines())
    paths = (os.fsdecode(_OCTAL_ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), path)) for path in escaped_paths)
    return {storage.join(archive, path.removeprefix(prefix)) for path in paths if path.startswith(prefix)}


def _read_mount_list(location: str) -> frozenset[str]:
    if not storage.is_file(location):
        return frozenset()
    content = storage.read(location)
    try:
        return frozenset(json.loads(content))
    except ValueError, TypeError, RecursionError:
        raise InputError(f"{location} is not a JSON list of paths. Restore it, or remove it.") from None
