"""Types returned by directory listings."""

import re
from typing import NamedTuple

_ESCAPE_SEQUENCE = re.compile(r"\\u(d[89a-f][0-9a-f]{2}|005c)")  # a lone surrogate or a literal backslash


class FileEntry(NamedTuple):
    path: str
    size: int
    modified: float  # seconds since the epoch
    version: str  # changes with the content; empty if `stat` failed
    is_symlink: bool = False  # the file itself, not a directory above it


class ListingPage(NamedTuple):
    files: list[FileEntry]
    directories: list[str]  # each with a trailing slash


def escape_path(path: str) -> str:
    """Backslash-escape bytes that are not valid UTF-8, which file names allow and Parquet strings do not.

    A literal backslash that would read as an escape sequence is escaped too, so distinct paths stay distinct.
    """
    if "\\" in path:
        path = _ESCAPE_SEQUENCE.sub(r"\\u005cu\1", path)
    return path if path.isascii() else path.encode(errors="backslashreplace").decode()


def unescape_path(escaped_path: str) -> str:
    """The inverse of `escape_path`."""
    return _ESCAPE_SEQUENCE.sub(lambda match: chr(int(match[1], 16)), escaped_path)
