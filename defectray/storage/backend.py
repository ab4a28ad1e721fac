"""The interface that the `local` and `s3` modules implement."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import IO, Protocol

from defectray.core.errors import StorageError
from defectray.storage.entry import ListingPage


def build_missing_file_error(location: str) -> StorageError:
    return StorageError("vanished", f"{location} does not exist. Check the path.")


class StorageBackend(Protocol):
    """Operations raise the backend's native exceptions, which `translate_error` converts."""

    def read(self, location: str) -> bytes: ...

    def read_range(self, location: str, offset: int, length: int) -> bytes: ...

    def open_atomic(self, location: str, durable: bool) -> AbstractContextManager[IO[bytes]]: ...

    def is_file(self, location: str) -> bool: ...

    def list_level(self, prefix: str) -> Iterator[ListingPage]:
        """List the files and directories whose paths start with `prefix` and contain no further slash."""

    def list_subtree(self, prefix: str) -> Iterator[ListingPage]:
        """List `prefix` as deep as one request sequence reaches. The caller recurses into the returned directories."""

    def remove_files(self, locations: Iterable[str]) -> None: ...

    def remove_directory(self, location: str) -> None: ...

    def translate_error(self, error: Exception, location: str) -> StorageError | None:
        """Return the equivalent `StorageError`, or None if `error` is not a failure of this backend."""
