"""The `StorageBackend` for local and mounted filesystems."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import batched
from pathlib import Path
from typing import IO

from defectray.core.errors import StorageError, StorageOutageError
from defectray.storage.backend import build_missing_file_error
from defectray.storage.entry import FileEntry, ListingPage

TEMPORARY_SUFFIX = ".tmp"
_PAGE_SIZE = 1000
_SUPPORTS_DIRECTORY_DESCRIPTORS = os.scandir in os.supports_fd  # False on Windows
_TRAVERSAL_FLAGS = getattr(os, "O_PATH", os.O_RDONLY)  # Linux's O_PATH needs no read permission
# Errors that a different path would avoid. Any other is a failure of the disk or the mount.
_PATH_ERROR_NUMBERS = {
    errno.ENOENT,
    errno.EACCES,
    errno.EPERM,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.ENOTEMPTY,
    errno.ENAMETOOLONG,
    errno.ELOOP,
    errno.EROFS,
    errno.EINVAL,
    errno.EILSEQ,
}


def read(location: str) -> bytes:
    with open(location, "rb", opener=_open_descriptor) as file:
        return file.read()


def read_range(location: str, offset: int, length: int) -> bytes:
    with open(location, "rb", opener=_open_descriptor) as file:
        file.seek(offset)
        return file.read(length)


@contextmanager
def open_atomic(location: str, durable: bool) -> Iterator[IO[bytes]]:
    # `pathlib` would take as long as writing a small image.
    directory = os.path.dirname(location)
    if directory and not os.path.isdir(directory):
        os.makedirs(directory, exist_ok=True)
    temporary_path = os.path.join(directory, f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        with open(temporary_path, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary_path, location)
    except BaseException:
        Path(temporary_path).unlink(missing_ok=True)
        raise


def is_file(location: str) -> bool:
    try:
        return stat.S_ISREG(os.stat(location).st_mode)
    except ValueError:  # a NUL character
        return False
    except OSError as error:
        if error.errno in _PATH_ERROR_NUMBERS:
            return False
        raise


def list_level(prefix: str) -> Iterator[ListingPage]:
    directory = prefix[: prefix.rindex("/") + 1]
    name_prefix = prefix.removeprefix(directory)
    with ExitStack() as stack:
        try:
            entries = stack.enter_context(_scan_directory(directory))
        except FileNotFoundError, NotADirectoryError:
            return
        matches = (entry for entry in entries if entry.name.startswith(name_prefix)) if name_prefix else entries
        for batch in batched(matches, _PAGE_SIZE, strict=False):
            yield _build_page(directory, batch)


def list_subtree(prefix: str) -> Iterator[ListingPage]:
    """A filesystem lists one level per call."""
    return list_level(prefix)


def remove_files(locations: Iterable[str]) -> None:
    for location in locations:
        Path(location).unlink(missing_ok=True)


def remove_directory(location: str) -> None:
    if os.path.isdir(location):
        shutil.rmtree(location)


def translate_error(error: Exception, location: str) -> StorageError | None:
    if not isinstance(error, OSError):
        return None
    if isinstance(error, FileNotFoundError):
        return build_missing_file_error(location)
    path = error.filename or location
    if error.errno not in _PATH_ERROR_NUMBERS:
        message = f"Cannot use {path}: {error.strerror or error}. Check the disk or the mount."
        return StorageOutageError("unavailable", message)
    status = "denied" if isinstance(error, PermissionError) else "unavailable"
    return StorageError(status, f"Cannot use {path}: {error.strerror}. Check the path and its permissions.")


def _open_descriptor(path: str, flags: int) -> int:
    """Like `os.open`, but opens a path that exceeds PATH_MAX one segment at a time."""
    try:
        return os.open(path, flags)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG or not _SUPPORTS_DIRECTORY_DESCRIPTORS:
            raise
    root, *directory_names, name = Path(path).absolute().parts
    descriptor = os.open(root, _TRAVERSAL_FLAGS)
    try:
        for directory_name in directory_names:
            child_descriptor = os.open(directory_name, _TRAVERSAL_FLAGS, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = child_descriptor
        return os.open(name, flags, dir_fd=descriptor)
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)


@contextmanager
def _scan_directory(directory: str) -> Iterator[Iterator[os.DirEntry[str]]]:
    """Scan through a descriptor where possible, so that `DirEntry.stat` works for a path of any length."""
    with ExitStack() as stack:
        target: str | int = directory
        if _SUPPORTS_DIRECTORY_DESCRIPTORS:
            target = _open_descriptor(directory, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, target)
        yield stack.enter_context(os.scandir(target))


def _build_page(directory: str, entries: Iterable[os.DirEntry[str]]) -> ListingPage:
    files = []
    directories = []
    for entry in entries:
        path = directory + entry.name
        try:
            metadata = entry.stat()
        except OSError:
            # A dangling symlink, a deleted file or a failed mount. Reading or listing it later reports the cause.
            if entry.is_dir(follow_symlinks=False):
                directories.append(f"{path}/")
            else:
                files.append(FileEntry(path, size=0, modified=0.0, version="", is_symlink=entry.is_symlink()))
            continue
        if stat.S_ISREG(metadata.st_mode):
            version = f"{metadata.st_size}-{metadata.st_mtime_ns}"
            files.append(FileEntry(path, metadata.st_size, metadata.st_mtime, version, entry.is_symlink()))
        elif stat.S_ISDIR(metadata.st_mode) and not _is_link_cycle(entry, path):
            directories.append(f"{path}/")
    return ListingPage(files, directories)


def _is_link_cycle(entry: os.DirEntry[str], path: str) -> bool:
    if not (entry.is_symlink() or entry.is_junction()):
        return False
    target_metadata = _stat_directory(path)
    return any(os.path.samestat(_stat_directory(str(ancestor)), target_metadata) for ancestor in Path(path).parents)


def _stat_directory(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
    descriptor = _open_descriptor(path, _TRAVERSAL_FLAGS)
    try:
        return os.stat(descriptor)
    finally:
        os.close(descriptor)
