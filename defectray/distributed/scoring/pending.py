"""The listing stage of `score`: list one key range of the archive, and emit batches of the files that need a score."""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from defectray.distributed.session import require_shared_location
from defectray.result_store import layout
from defectray.result_store.archive.key_ranges import KeyRange
from defectray.result_store.archive.listing import Listing
from defectray.result_store.archive.routing import NO_RUN, Router
from defectray.result_store.archive.selection import Selection
from defectray.storage.entry import FileEntry, escape_path

# Batches for the scoring stage.
_MIN_BATCH_SIZE = 32
_MAX_BATCH_SIZE = 512
_MIN_BATCH_SIZE_INCREMENT = 8
_MAX_BATCH_BYTES = 256 << 20
_BATCHES_PER_CPU = 8
# Chunks of the listing, each of which is one query against the stored results.
_MIN_CHUNK_SIZE = 1000
_MAX_CHUNK_SIZE = 200_000
_CHUNK_GROWTH_FACTOR = 4
_CHUNK_TIMEOUT_SECONDS = 10
_MAX_EXAMPLE_PATHS = 20


@dataclass(frozen=True)
class ScoringRequest:
    results_directory: str
    runs: Sequence[layout.RunRecord]  # one per station, of one archive, by ascending id
    selection: Selection  # the files to list
    retry_broken: bool
    dry_run: bool
    confirm_deletions: bool = False
    router: Router = field(default_factory=Router)
    mount_points: frozenset[str] = frozenset()  # present and former ones


@dataclass
class PathCount:
    count: int = 0
    examples: list[str] = field(default_factory=list)  # the first in sorted order

    def add_paths(self, paths: list[str], count: int) -> None:
        self.count += count
        self.examples = sorted(self.examples + paths)[:_MAX_EXAMPLE_PATHS]


@dataclass
class ListingCounts:
    """The totals of one or more listings."""

    # By run index. Keys: new, changed, retried, bytes (of those three), deleted, restored, images.
    counts: defaultdict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    other_file_count: int = 0
    unmatched: PathCount = field(default_factory=PathCount)  # images of no station
    ambiguous: PathCount = field(default_factory=PathCount)  # images of several stations
    unlisted: dict[str, str] = field(default_factory=dict)  # error message by directory
    empty_directories: set[str] = field(default_factory=set)  # without any image, but with rows that were kept

    @property
    def pending(self) -> int:
        return sum(counts["new"] + counts["changed"] + counts["retried"] for counts in self.counts.values())

    def add_listing(self, other: ListingCounts) -> None:
        for run_index, counts in other.counts.items():
            self.counts[run_index] += counts
        self.other_file_count += other.other_file_count
        self.unmatched.add_paths(other.unmatched.examples, other.unmatched.count)
        self.ambiguous.add_paths(other.ambiguous.examples, other.ambiguous.count)
        self.unlisted |= other.unlisted
        self.empty_directories |= other.empty_directories


@dataclass(frozen=True)
class BatchMetadata:
    """Identifies a batch's listing. Ray re-executes an interrupted listing, which may then return other files."""

    key_range_index: int
    listing_id: str
    listing_counts: ListingCounts | None = None  # set on the last batch of a listing
    run_index: int = 0  # all files of a batch belong to one run


def find_pending(
    request: ScoringRequest, data_files: list[FileEntry], cpu_count: int, indexed_key_range: tuple[int, KeyRange]
) -> Iterator[tuple[list[FileEntry], BatchMetadata]]:
    """Yield the files that have no current row in `data_files`. A dry run yields only the last, empty batch."""
    key_range_index, key_range = indexed_key_range
    require_shared_location(request.runs[0].archive)
    if not request.dry_run:
        require_shared_location(layout.get_run_location(request.results_directory, request.runs[0]))

    listing_id = uuid.uuid4().hex
    listing_counts = ListingCounts()
    batches: defaultdict[int, list[FileEntry]] = defaultdict(list)  # by run index
    batch_bytes: Counter[int] = Counter()
    batch_size = _MIN_BATCH_SIZE
    for entry, run_index, reason in _iterate_pending_files(request, data_files, key_range, listing_counts):
        listing_counts.counts[run_index][reason] += 1
        listing_counts.counts[run_index]["bytes"] += entry.size
        if request.dry_run:
            continue
        batches[run_index].append(entry)
        batch_bytes[run_index] += entry.size
        if len(batches[run_index]) >= batch_size or batch_bytes[run_index] >= _MAX_BATCH_BYTES:
            yield batches.pop(run_index), BatchMetadata(key_range_index, listing_id, run_index=run_index)
            batch_bytes[run_index] = 0
            batch_size = _compute_next_batch_size(batch_size, listing_counts.pending, cpu_count)

    last_run_index, last_batch = batches.popitem() if batches else (0, [])
    for run_index, batch in batches.items():
        yield batch, BatchMetadata(key_range_index, listing_id, run_index=run_index)
    yield last_batch, BatchMetadata(key_range_index, listing_id, listing_counts, last_run_index)


def list_unless_pending(
    request: ScoringRequest, data_files: list[FileEntry], key_range: KeyRange
) -> ListingCounts | None:
    """List as `find_pending` does, but return None at the first pending file. Nothing has been written by then."""
    listing_counts = ListingCounts()
    with closing(_iterate_pending_files(request, data_files, key_range, listing_counts)) as pending_files:
        return None if next(pending_files, None) else listing_counts


def _compute_next_batch_size(batch_size: int, pending_count: int, cpu_count: int) -> int:
    """Grow batches with the number of pending files, so that a small run also uses every CPU."""
    proportional_size = pending_count // (_BATCHES_PER_CPU * cpu_count)
    return min(max(proportional_size, batch_size + _MIN_BATCH_SIZE_INCREMENT), _MAX_BATCH_SIZE)


def _iterate_pending_files(
    request: ScoringRequest, data_files: list[FileEntry], key_range: KeyRange, listing_counts: ListingCounts
) -> Generator[tuple[FileEntry, int, str]]:
    """Yield each pending file with its run index and reason (new, changed or retried), and fill `listing_counts`."""
    listing = Listing(key_range, request.selection, request.confirm_deletions, request.mount_points)
    if data_files:
        # Imported here, so that a first run does not load DuckDB.
        from defectray.result_store.change_tracker import ChangeTracker
        from defectray.result_store.database import open_database

        with open_database(threads=1) as database:
            change_tracker = ChangeTracker(
                database,
                request.results_directory,
                request.runs,
                request.router,
                data_files,
                key_range.start,
                key_range.end,
                request.retry_broken,
            )
            for chunk in _merge_pages(listing):
                stored_paths, run_indices = _route_entries(request.router, chunk, listing_counts)
                for index, reason in change_tracker.find_pending(chunk, stored_paths, run_indices):
                    yield chunk[index], int(run_indices[index]), reason
            if not request.dry_run:
                change_tracker.record_frame_checks()
            deleted_counts, restored_counts = change_tracker.record_deletions_and_restorations(
                listing.confirm_deletion, write=not request.dry_run
            )
        for run_index in range(len(request.runs)):
            listing_counts.counts[run_index].update(
                deleted=deleted_counts[run_index], restored=restored_counts[run_index]
            )
    else:
        # Matching compiles each station's expression, which would dominate on small pages.
        for chunk in _merge_pages(listing) if request.router.run_regexes else listing:
            _, run_indices = _route_entries(request.router, chunk, listing_counts)
            for entry, run_index in zip(chunk, run_indices.tolist(), strict=True):
                if run_index != NO_RUN:
                    yield entry, run_index, "new"
    listing_counts.other_file_count = listing.other_file_count
    listing_counts.unlisted = listing.failures
    listing_counts.empty_directories = listing.empty_directories


def _route_entries(
    router: Router, entries: list[FileEntry], listing_counts: ListingCounts
) -> tuple[list[str], np.ndarray]:
    """Return the stored paths and the run indices of `entries`, and count them in `listing_counts`."""
    stored_paths = [escape_path(entry.path) for entry in entries]
    run_indices, match_counts = router.route_paths(stored_paths)
    for run_index, image_count in enumerate(np.bincount(run_indices[run_indices != NO_RUN]).tolist()):
        listing_counts.counts[run_index]["images"] += image_count
    for path_count, is_counted in (
        (listing_counts.unmatched, match_counts == 0),
        (listing_counts.ambiguous, match_counts > 1),
    ):
        paths = [stored_paths[index] for index in np.flatnonzero(is_counted)]
        path_count.add_paths(paths, len(paths))
    return stored_paths, run_indices


def _merge_pages(pages: Iterable[list[FileEntry]]) -> Iterator[list[FileEntry]]:
    """Chunks start small so that scoring starts early, and grow because each scans the key range's stored rows."""
    chunk: list[FileEntry] = []
    chunk_size = _MIN_CHUNK_SIZE
    deadline = time.monotonic() + _CHUNK_TIMEOUT_SECONDS
    for page in pages:
        chunk += page
        if len(chunk) >= chunk_size or (chunk and time.monotonic() > deadline):
            yield chunk
            chunk = []
            chunk_size = min(_CHUNK_GROWTH_FACTOR * chunk_size, _MAX_CHUNK_SIZE)
            deadline = time.monotonic() + _CHUNK_TIMEOUT_SECONDS
    yield chunk
