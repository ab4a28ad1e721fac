"""Build locations. A resolved location is an absolute path or an s3:// URL, with "/" separators on every platform."""

import os
from os import path as native_path

from defectray.core.errors import InputError
from defectray.storage.s3 import SCHEME

Location = str | os.PathLike[str]


def is_s3(location: str) -> bool:
    return location.startswith(SCHEME)


def resolve(location: Location, base: str | None = None) -> str:
    """Make `location` absolute, because workers have a different working directory.

    A relative path is resolved against `base`, or against the current directory if `base` is None.
    """
    path = os.fspath(location)
    if not path:
        raise InputError("A location is empty. Pass a local path or an s3:// URL.")
    if is_s3(path):
        return path.rstrip("/")
    if "://" in path:
        raise InputError(f"{path} is not a supported location. Use a local path or an s3:// URL.")
    if base is None:
        return _use_slashes(native_path.abspath(native_path.expanduser(path)))
    if not is_s3(base):
        return _use_slashes(native_path.normpath(native_path.join(join(base, ""), path)))
    if path.startswith("/") or native_path.isabs(path):
        return resolve(path)
    return _resolve_key(path, base)


def resolve_output(location: Location) -> str:
    """Resolve `location`, and reject it if Ray would delete it when the job ends."""
    resolved = resolve(location)
    if "/runtime_resources/working_dir_files/" in resolved:
        raise InputError(
            f"{location} is in the job's working directory, which Ray deletes. Pass an s3:// URL or an absolute path."
        )
    return resolved


def resolve_links(location: str) -> str:
    """Return `location` without symbolic links."""
    return location if is_s3(location) else _use_slashes(native_path.realpath(location))


def join(location: str, *names: str) -> str:
    return "/".join([location.rstrip("/"), *names])


def get_parent(location: str) -> str:
    return location.rpartition("/")[0] or "/"


def _resolve_key(relative_path: str, base: str) -> str:
    """Only leading `.` and `..` segments refer to directories. Elsewhere they are part of the key, as is `//`."""
    base_segments = base.removeprefix(SCHEME).removesuffix("/").split("/")
    segments = relative_path.rstrip("/").split("/")
    while segments and segments[0] in (".", ".."):
        if segments.pop(0) == "..":
            del base_segments[-1:]
    return SCHEME + "/".join(base_segments + segments)


def _use_slashes(path: str) -> str:
    return path.replace(native_path.sep, "/")
