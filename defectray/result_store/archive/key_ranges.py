"""Partition an archive into key ranges, which are listed and compared with the stored rows in parallel."""

import math
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched

from defectray import storage
from defectray.core.errors import StorageError
from defectray.result_store.archive.selection import Selection
from defectray.storage.entry import FileEntry, ListingPage, escape_path

_PREFIXES_PER_RANGE = 8
_MAX_CODE_POINT = "\U0010ffff"

# These limits bound the driver's memory and request count for any archive size and directory structure.
_MAX_LISTINGS = 2000
_MAX_FILES = 20_000
_MAX_PREFIXES = 20_000
_MAX_FILES_PER_LISTING = 500
_MAX_DIRECTORIES_PER_LISTING = 2000


@dataclass(frozen=True)
class KeyRange:
    """Every selected file with `start <= path < end` is in `files` or starts with one of `prefixes`."""

    start: str
    end: str
    prefixes: list[str]
    files: list[FileEntry] = field(default_factory=list)


def plan_key_ranges(selection: Selection, count: int) -> list[KeyRange]:
    """Return about `count` ranges. They are contiguous, so the paths of a deleted directory still fall in one."""
    ranges_per_prefix = math.ceil(count / len(selection.root_prefixes))
    key_ranges = []
    for root_prefix in selection.root_prefixes:
        key_ranges += _partition_prefix(root_prefix, selection, ranges_per_prefix)
    return key_ranges


def _partition_prefix(root_prefix: str, selection: Selection, range_count: int) -> list[KeyRange]:
    prefixes, files = _expand_prefix(root_prefix, selection, range_count * _PREFIXES_PER_RANGE)
    prefixes.sort(key=escape_path)
    group_size = math.ceil(len(prefixes) / range_count) or 1
    groups = [list(group) for group in batched(prefixes, group_size, strict=False)] or [[]]
    starts = [escape_path(root_prefix), *(escape_path(group[0]) for group in groups[1:])]
    ends = [*starts[1:], escape_path(root_prefix) + _MAX_CODE_POINT]
    key_ranges = [KeyRange(start, end, group) for start, end, group in zip(starts, ends, groups, strict=True)]
    for entry in files:
        range_index = bisect_right(starts, escape_path(entry.path)) - 1
        key_ranges[range_index].files.append(entry)
    return key_ranges


def _expand_prefix(root_prefix: str, selection: Selection, target_count: int) -> tuple[list[str], list[FileEntry]]:
    """Replace prefixes with their children, breadth first. Return the remaining prefixes and the files encountered.

    Expansion stops once there are `target_count` prefixes and `selection` can prune none of them further.
    """
    queue = [root_prefix]
    leaf_prefixes: list[str] = []
    files: list[FileEntry] = []
    listing_count = 0
    with ThreadPoolExecutor(storage.MAX_CONNECTIONS) as pool:
        while queue and listing_count < _MAX_LISTINGS and len(files) < _MAX_FILES:
            prefix_count = len(queue) + len(leaf_prefixes)
            if prefix_count >= _MAX_PREFIXES:
                break
            batch = queue[: storage.MAX_CONNECTIONS]
            del queue[: storage.MAX_CONNECTIONS]
            to_expand = [prefix for prefix in batch if prefix_count < target_count or selection.can_prune_below(prefix)]
            children_by_prefix = dict(zip(to_expand, pool.map(_list_children, to_expand), strict=True))
            listing_count += len(to_expand)
            for prefix in batch:
                children = children_by_prefix.get(prefix)
                if children is None:
                    leaf_prefixes.append(prefix)
                else:
                    files += children.files
                    queue += filter(selection.may_contain_matches, children.directories)
    return leaf_prefixes + queue, files


def _list_children(prefix: str) -> ListingPage | None:
    """Return None if `prefix` has too many children to expand, such as one directory per part."""
    children = ListingPage([], [])
    try:
        for page in storage.list_level(prefix):
            children.files.extend(page.files)
            children.directories.extend(page.directories)
            if len(children.files) > _MAX_FILES_PER_LISTING or len(children.directories) > _MAX_DIRECTORIES_PER_LISTING:
                return None
    except StorageError:
        return None  # `Listing` gets the same error and reports it
    return children
