"""A pyarrow filesystem for S3 that calls boto3, for checkpoints and single files.

Unlike pyarrow's own S3 client, it verifies checksums, refreshes boto3's credentials, and pickles without secrets.
"""

import io
import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystemHandler, FileType

from defectray.core.errors import StorageError
from defectray.storage import s3
from defectray.storage.s3_client import FORWARDED_VARIABLES

# A smaller object is fetched whole, which takes one request and verifies its checksum. A byte range has no checksum.
_MAX_WHOLE_READ_BYTES = 1 << 20


class S3Handler(FileSystemHandler):
    """Serves the directory `location` at `base_path`, which is normalized because pyarrow and Ray normalize paths."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._environment = {name: os.environ[name] for name in FORWARDED_VARIABLES if name in os.environ}
        self.base_path = posixpath.normpath(location.removeprefix(s3.SCHEME))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for name, value in self._environment.items():
            os.environ.setdefault(name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, S3Handler) and self._location == other._location

    def __hash__(self) -> int:
        return hash(self._location)

    def get_type_name(self) -> str:
        return "boto3"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[FileInfo]:
        return [FileInfo(path, self._get_file_type(path)) for path in paths]

    def get_file_info_selector(self, selector: FileSelector) -> list[FileInfo]:
        directory = selector.base_dir.removesuffix("/")
        with self._use_path(directory) as location:
            prefix = f"{location}/"
            pages = list(s3.list_subtree(prefix) if selector.recursive else s3.list_level(prefix))
        sizes_by_name = {entry.path.removeprefix(prefix): entry.size for page in pages for entry in page.files}
        directory_names = {path.removeprefix(prefix)[:-1] for page in pages for path in page.directories}
        directory_names |= {name[:index] for name in sizes_by_name for index, char in enumerate(name) if char == "/"}
        if not (sizes_by_name or directory_names or selector.allow_not_found):
            raise FileNotFoundError(f"{location} does not exist")
        return [
            *(FileInfo(f"{directory}/{name}", FileType.Directory) for name in sorted(directory_names)),
            *(FileInfo(f"{directory}/{name}", FileType.File, size=size) for name, size in sizes_by_name.items()),
        ]

    def open_input_stream(self, path: str) -> pa.NativeFile:
        with self._use_path(path) as location:
            return pa.BufferReader(s3.read(location))

    def open_input_file(self, path: str) -> pa.NativeFile:
        with self._use_path(path) as location:
            size, data = s3.read_if_small(location, _MAX_WHOLE_READ_BYTES)
        if data is not None:
            return pa.BufferReader(data)
        return pa.PythonFile(_RangeReader(partial(self._read_range, path), size), mode="r")

    def open_output_stream(self, path: str, metadata: object) -> pa.NativeFile:
        return pa.PythonFile(_BufferedUpload(partial(self._write_file, path)), mode="w")

    def create_dir(self, path: str, recursive: bool) -> None:
        """S3 has no directories to create."""

    def delete_dir(self, path: str) -> None:
        with self._use_path(path.removesuffix("/")) as location:
            s3.remove_directory(location)

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        self.delete_dir(path)

    def delete_file(self, path: str) -> None:
        with self._use_path(path) as location:
            s3.remove_files([location])

    def copy_file(self, src: str, dest: str) -> None:
        self._write_file(dest, self.open_input_stream(src).read())

    def move(self, src: str, dest: str) -> None:
        self.copy_file(src, dest)
        self.delete_file(src)

    def delete_root_dir_contents(self) -> NoReturn:
        raise io.UnsupportedOperation("The root of S3 cannot be deleted")

    def open_append_stream(self, path: str, metadata: object) -> NoReturn:
        raise io.UnsupportedOperation("S3 cannot append to an object")

    def _get_file_type(self, path: str) -> FileType:
        with self._use_path(path.removesuffix("/")) as location:
            if any(page.files for page in s3.list_subtree(f"{location}/")):
                return FileType.Directory
            return FileType.File if s3.is_file(location, fail_fast=False) else FileType.NotFound

    def _read_range(self, path: str, offset: int, length: int) -> bytes:
        with self._use_path(path) as location:
            return s3.read_range(location, offset, length)

    def _write_file(self, path: str, data: bytes) -> None:
        with self._use_path(path) as location, s3.open_atomic(location, durable=True) as file:
            file.write(data)

    @contextmanager
    def _use_path(self, path: str) -> Iterator[str]:
        """Yield the URL of `path`. Raises `FileNotFoundError`, as pyarrow expects, or another `StorageError`."""
        if f"{path}/".startswith(f"{self.base_path}/"):
            location = self._location + path.removeprefix(self.base_path)
        else:
            location = s3.SCHEME + path
        try:
            yield location
        except Exception as error:
            storage_error = error if isinstance(error, StorageError) else s3.translate_error(error, location)
            if storage_error is None:
                raise
            if storage_error.status == "vanished":
                raise FileNotFoundError(storage_error.detail) from None
            raise storage_error from None


class _RangeReader(io.RawIOBase):
    """A seekable file that calls `read_range(offset, length)` for each read."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._size}[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        remaining = self._size - self._offset
        length = remaining if size < 0 else min(size, remaining)
        data = self._read_range(self._offset, length) if length > 0 else b""
        self._offset += len(data)
        return data


class _BufferedUpload:
    """Calls `upload` on `close`. Not an `io.IOBase`, whose finalizer would upload an abandoned, partial file."""

    def __init__(self, upload: Callable[[bytes], None]) -> None:
        self._upload = upload
        self._buffer = io.BytesIO()
        self.write = self._buffer.write
        self.flush = self._buffer.flush
        self.closed = False

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._upload(self._buffer.getvalue())
