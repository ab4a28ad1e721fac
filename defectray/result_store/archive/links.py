"""Resolve the symlinks inside a local archive, so that a file with several paths gets one row."""

import os
import posixpath
from functools import lru_cache
from pathlib import Path

from defectray import storage
from defectray.storage.entry import FileEntry

_CACHE_SIZE = 4096  # directories


def replace_directory(path: str, directory: str, replacement: str) -> str | None:
    """Return `path` with its ancestor `directory` replaced, or None unless it is `directory` or is below it."""
    if path == directory:
        return replacement
    prefix = storage.join(directory, "")
    return storage.join(replacement, path.removeprefix(prefix)) if path.startswith(prefix) else None


class LinkResolver:
    """Maps a path in `archive` to the canonical path of the same file, which is also in `archive`."""

    def __init__(self, archive: str) -> None:
        self._archive = archive
        self._real_archive = storage.resolve_links(archive)
        self.resolve_directory = lru_cache(_CACHE_SIZE)(self._resolve_directory)
        self._index_external_links = lru_cache(_CACHE_SIZE)(self._index_external_links_uncached)

    def resolve_file(self, entry: FileEntry) -> str:
        if entry.is_symlink and (target := self._find_internal_target(entry.path)):
            return self._resolve_directory(target) if os.path.islink(target) else self._resolve_parent(target)
        return self._resolve_parent(entry.path)

    def _resolve_parent(self, path: str) -> str:
        directory, _, name = path.rpartition("/")
        return f"{self.resolve_directory(directory)}/{name}"

    def _resolve_directory(self, directory: str) -> str:
        if len(directory) <= len(self._archive):
            return directory
        path = self._resolve_parent(directory)
        if not os.path.islink(path):
            return path
        if target := self._find_internal_target(path):
            return self.resolve_directory(target)
        return self._index_external_links(storage.get_parent(path)).get(storage.resolve_links(path), path)

    def _find_internal_target(self, link: str) -> str | None:
        """Return the final target of `link`, or else its direct target, if that is in the archive."""
        try:
            direct_target = posixpath.normpath(Path(link).parent.joinpath(os.readlink(link)).as_posix())
            for target in (storage.resolve_links(link), direct_target):
                for archive in (self._real_archive, self._archive):
                    path = replace_directory(target, archive, self._archive)
                    if path and path != link and os.path.samefile(path, link):
                        return path
        except OSError:
            pass  # a dangling link has no other path
        return None

    def _index_external_links_uncached(self, directory: str) -> dict[str, str]:
        """Map each target outside the archive to the first link to it in `directory`, in the order of names."""
        link_by_target: dict[str, str] = {}
        try:
            with os.scandir(directory) as entries:
                links = sorted(storage.join(directory, entry.name) for entry in entries if entry.is_symlink())
        except OSError:
            return link_by_target  # the listing reports the error
        for link in links:
            if self._find_internal_target(link) is None:
                link_by_target.setdefault(storage.resolve_links(link), link)
        return link_by_target
