"""List, read and write locations. A location is a local path or an s3:// URL."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

from defectray.core.errors import InputError, StorageError
from defectray.storage import local, s3
from defectray.storage.backend import StorageBackend
from defectray.storage.entry import FileEntry, ListingPage
from defectray.storage.locations import Location as Location
from defectray.storage.locations import get_parent as get_parent
from defectray.storage.locations import is_s3 as is_s3
from defectray.storage.locations import join as join
from defectray.storage.locations import resolve as resolve
from defectray.storage.locations import resolve_links as resolve_links
from defectray.storage.locations import resolve_output as resolve_output
from defectray.storage.s3_client import FORWARDED_VARIABLES as FORWARDED_VARIABLES
from defectray.storage.s3_client import MAX_CONNECTIONS as MAX_CONNECTIONS

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem


def read(location: str) -> bytes:
    with _use_backend(location) as backend:
        return backend.read(location)


def read_range(location: str, offset: int, length: int) -> bytes:
    """The range must be within the file."""
    with _use_backend(location) as backend:
        return backend.read_range(location, offset, length)


def write(location: str, data: bytes, durable: bool = False) -> None:
    with open_atomic(location, durable) as file:
        file.write(data)


@contextmanager
def open_atomic(location: str, durable: bool = False) -> Iterator[IO[bytes]]:
    """Open a file that atomically replaces `location` on success. `durable` syncs it to disk first."""
    with _use_backend(location) as backend, backend.open_atomic(location, durable) as file:
        yield file


def is_file(location: str) -> bool:
    """Uses short timeouts, so that a command's first request reports an unreachable endpoint within seconds."""
    with _use_backend(location) as backend:
        return backend.is_file(location)


def list_level(prefix: str) -> Iterator[ListingPage]:
    """List the files and directories whose paths start with `prefix` and contain no further slash."""
    with _use_backend(prefix) as backend:
        yield from backend.list_level(prefix)


def list_recursive(
    prefix: str,
    on_error: Callable[[str, StorageError], None] | None = None,
    directory_filter: Callable[[str], bool] | None = None,
) -> Iterator[list[FileEntry]]:
    """Yield pages of the files, at any depth, whose paths start with `prefix`.

    If `on_error` is set, it receives each prefix that fails and the listing continues. `directory_filter` is only an
    optimization: directories that it rejects are skipped where listing them would take another request.
    """
    pending_prefixes = [prefix]  # a stack, because a tree can be deeper than Python's recursion limit
    while pending_prefixes:
        current_prefix = pending_prefixes.pop()
        directories: list[str] = []
        try:
            with _use_backend(current_prefix) as backend:
                for page in backend.list_subtree(current_prefix):
                    yield page.files
                    directories += filter(directory_filter, page.directories)
        except StorageError as error:
            if on_error is None:
                raise
            on_error(current_prefix, error)
        pending_prefixes += reversed(directories)


def list_files(location: str) -> Iterator[FileEntry]:
    """Lazily yield every file below the directory `location`. A missing directory yields nothing."""
    for files in list_recursive(join(location, "")):
        yield from files


def require_directory(location: str) -> None:
    """Raise `InputError` unless `location` is a directory that contains at least one file."""
    if is_file(location):
        raise InputError(f"{location} is a file. Pass the directory that contains it.")
    if next(list_files(location), None) is not None:
        return
    if is_s3(location):
        raise InputError(f"{location} does not exist or is empty. Check the path.")
    if os.path.isdir(location):
        raise InputError(f"{location} is empty. Check the path.")
    raise InputError(f"{location} does not exist. Check the path.")


def remove_files(locations: Sequence[str]) -> None:
    if locations:
        with _use_backend(get_parent(locations[0])) as backend:
            backend.remove_files(locations)


def remove_directory(location: str) -> None:
    with _use_backend(location) as backend:
        backend.remove_directory(location)


def get_arrow_filesystem(location: str) -> tuple[FileSystem, str]:
    """Return a picklable pyarrow filesystem for `location`, and the path within that filesystem.

    For `pyarrow.dataset`, use `get_scan_filesystem` instead.
    """
    from pyarrow import fs

    from defectray.storage.arrow_filesystem import S3Handler

    if not is_s3(location):
        return fs.LocalFileSystem(), location
    handler = S3Handler(location)
    return fs.PyFileSystem(handler), handler.base_path


def get_scan_filesystem(directory: str) -> tuple[FileSystem, str]:
    """Return a pyarrow filesystem for one dataset scan of `directory`, and the path within that filesystem.

    It raises only pyarrow's exceptions. To tell a failed request from a damaged file, `read` the file.
    """
    if not is_s3(directory):
        return get_arrow_filesystem(directory)
    from defectray.storage.scan_filesystem import create_scan_filesystem

    with _use_backend(directory):
        return create_scan_filesystem(directory), directory.removeprefix(s3.SCHEME)


def _get_backend(location: str) -> StorageBackend:
    if is_s3(location):
        return s3
    return local


@contextmanager
def _use_backend(location: str) -> Iterator[StorageBackend]:
    """Yield the backend for `location`, and convert its native exceptions to `StorageError`."""
    backend = _get_backend(location)
    try:
        yield backend
    except Exception as error:
        storage_error = backend.translate_error(error, location)
        if storage_error is None:
            raise
        raise storage_error from error
