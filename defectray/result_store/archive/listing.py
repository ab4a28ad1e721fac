"""List the images in one key range."""

import os
import queue
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import chain

from defectray import storage
from defectray.core.errors import StorageError
from defectray.imaging.decode import is_image_name
from defectray.result_store.archive.key_ranges import KeyRange
from defectray.result_store.archive.links import LinkResolver
from defectray.result_store.archive.selection import Selection
from defectray.storage.entry import FileEntry, unescape_path

_THREAD_COUNT = 8
_CACHE_SIZE = 4096  # directories


def contains_images(directory: str) -> bool:
    """Stop at the first image. If there is none, raise the first listing error."""
    errors: list[StorageError] = []
    pages = storage.list_recursive(storage.join(directory, ""), lambda _, error: errors.append(error))
    if any(is_image_name(entry.path) for page in pages for entry in page):
        return True
    if errors:
        raise errors[0]
    return False


class Listing:
    """A single-use iterable of pages of images. Its counts and failures are complete once it is exhausted."""

    def __init__(
        self,
        key_range: KeyRange,
        selection: Selection,
        confirm_deletions: bool = False,
        mount_points: frozenset[str] = frozenset(),
    ) -> None:
        self.image_count = 0
        self.other_file_count = 0
        self.failures: dict[str, str] = {}  # the error message for each incompletely listed prefix
        self.empty_directories: set[str] = set()  # those whose deletions `confirm_deletion` has refused
        self._key_range = key_range
        self._selection = selection
        self._is_local = not storage.is_s3(selection.archive)
        self._keeps_empty_directories = self._is_local and not confirm_deletions
        self._mount_points = mount_points
        self._link_resolver = LinkResolver(selection.archive)
        self._find_empty_ancestor = lru_cache(_CACHE_SIZE)(self._find_empty_ancestor_uncached)
        self._unlisted_prefixes: tuple[str, ...] = ()
        self._unreadable_paths: set[str] = set()  # such as a dangling symlink to an unmounted directory

    def __iter__(self) -> Iterator[list[FileEntry]]:
        for files in chain([self._key_range.files], self._list_prefixes()):
            self._unreadable_paths.update(entry.path for entry in files if not entry.version)
            if not self._selection.matches_all:
                files = [entry for entry in files if self._selection.matches(entry.path)]
            images = [entry for entry in files if is_image_name(entry.path)]
            self.other_file_count += len(files) - len(images)
            if self._is_local:
                images = [entry for entry in images if not self._is_alias(entry)]
            self.image_count += len(images)
            yield images
        self._unlisted_prefixes = tuple(self.failures)

    def confirm_deletion(self, stored_path: str) -> bool:
        """Return whether the absence of `stored_path` from the listing implies that the file was deleted."""
        path = unescape_path(stored_path)
        if not self._selection.matches(path) or path.startswith(self._unlisted_prefixes):
            return False
        if self._keeps_empty_directories and (directory := self._find_empty_ancestor(storage.get_parent(path))):
            self.empty_directories.add(directory)
            return False
        return True

    def _is_alias(self, entry: FileEntry) -> bool:
        """Return whether `entry` is reached through a symlink, and this run also lists it under its canonical path."""
        canonical_path = self._link_resolver.resolve_file(entry)
        return (
            canonical_path != entry.path and is_image_name(canonical_path) and self._selection.matches(canonical_path)
        )

    def _find_empty_ancestor_uncached(self, directory: str) -> str | None:
        """Return the nearest ancestor that exists or was a mount point, if it has no image."""
        if directory in self._unreadable_paths:
            return directory
        is_removed = not os.path.lexists(directory) and directory not in self._mount_points
        if is_removed and len(directory) > len(self._selection.archive):
            return self._find_empty_ancestor(storage.get_parent(directory))
        try:
            return None if contains_images(directory) else directory
        except StorageError:
            return directory

    def _list_prefixes(self) -> Iterator[list[FileEntry]]:
        sources = [
            storage.list_recursive(prefix, self._record_failure, self._selection.may_contain_matches)
            for prefix in self._key_range.prefixes
        ]
        if storage.is_s3(self._selection.archive_prefix):
            return _iterate_concurrently(sources)
        return chain.from_iterable(sources)  # on a local filesystem, threads would only contend for the GIL

    def _record_failure(self, prefix: str, error: StorageError) -> None:
        self.failures[prefix] = error.detail


def _iterate_concurrently(sources: list[Iterator[list[FileEntry]]]) -> Iterator[list[FileEntry]]:
    """Yield the pages of all `sources` in arrival order, with bounded prefetching."""
    pages: queue.Queue[list[FileEntry] | None] = queue.Queue(_THREAD_COUNT)  # None marks the end of a source
    cancelled = threading.Event()

    def enqueue_pages(source: Iterable[list[FileEntry]]) -> None:
        try:
            if cancelled.is_set():
                return
            for page in source:
                pages.put(page)
                if cancelled.is_set():
                    return
        finally:
            pages.put(None)

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        futures = [pool.submit(enqueue_pages, source) for source in sources]
        active_count = len(sources)
        try:
            while active_count:
                page = pages.get()
                if page is None:
                    active_count -= 1
                else:
                    yield page
        finally:
            # If the consumer stopped early, drain the queue to unblock the producers.
            cancelled.set()
            while active_count:
                if pages.get() is None:
                    active_count -= 1
    for future in futures:
        future.result()
