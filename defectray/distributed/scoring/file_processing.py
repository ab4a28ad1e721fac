"""Process a batch of files on a worker, with prefetching and per-file error isolation."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from defectray import storage
from defectray.core.errors import UnreadableError
from defectray.data.image_bytes import read_image_bytes
from defectray.distributed.scoring.crash_tracker import track_crashes
from defectray.evaluation.localization import Overlap
from defectray.imaging.decode import MAX_BYTES
from defectray.imaging.statistics import ImageStatistics
from defectray.inference.backends.base import Backend
from defectray.inference.postprocessing import Detection
from defectray.inference.predictor import PreprocessedImage
from defectray.storage.entry import FileEntry

_MAX_PREFETCH_FILES = 4 * storage.MAX_CONNECTIONS
_MAX_PREFETCH_BYTES = 64 << 20


@dataclass(frozen=True)
class ScoringResult:
    """The detection for one file, or the error that prevented it."""

    entry: FileEntry
    runtime: str
    detection: Detection | None = None
    error: UnreadableError | None = None
    height: int | None = None
    width: int | None = None
    statistics: ImageStatistics | None = None
    overlap: Overlap | None = None  # with the ground-truth masks of a labeled image


# `Metadata` is the caller's per-batch value, which the scoring stages pass through unchanged.
type FileBatch[Metadata] = tuple[Sequence[FileEntry], Metadata]
type ResultHandler[Metadata, Output] = Callable[[Iterable[ScoringResult], Metadata], Output]


def build_scoring_result(
    entry: FileEntry, backend: Backend, image: PreprocessedImage, detection: Detection
) -> ScoringResult:
    return ScoringResult(
        entry, backend.name, detection, height=image.height, width=image.width, statistics=image.statistics
    )


def build_load_failures(entries: Iterable[FileEntry], error: Exception) -> list[ScoringResult]:
    """Return the results for a model that cannot be loaded, which must not stop the other models of a job."""
    failure = UnreadableError("failed", f"the model cannot be loaded: {type(error).__name__}: {error}")
    return [ScoringResult(entry, runtime="", error=failure) for entry in entries]


def process_files[Value](
    job_id: str, entries: Sequence[FileEntry], process_file: Callable[[bytes], Value]
) -> Iterator[tuple[FileEntry, Value | UnreadableError]]:
    """Yield each entry with the result of `process_file` or an error. One file's failure does not affect the others."""
    if not entries:
        return
    with track_crashes(job_id, entries[0], len(entries)) as crash_tracker:
        for entry, future in _prefetch_files(entries):
            result: Value | UnreadableError
            try:
                content = future.result()
                with crash_tracker.track_file(entry.path):
                    result = process_file(content)
            except Exception as error:
                result = convert_to_file_error(error)
            yield entry, result


def convert_to_file_error(error: Exception) -> UnreadableError:
    """Return the failure to record for the file that raised `error`."""
    if isinstance(error, UnreadableError):
        return error.with_traceback(None)  # the traceback's frames reference the pixels
    return UnreadableError("failed", f"{type(error).__name__}: {error}")


def _prefetch_files(entries: Sequence[FileEntry]) -> Iterator[tuple[FileEntry, Future[bytes]]]:
    """Yield the entries in order, while a window of later files downloads."""
    window: deque[tuple[FileEntry, Future[bytes]]] = deque()
    window_bytes = 0
    with ThreadPoolExecutor(storage.MAX_CONNECTIONS) as thread_pool:
        for entry in entries:
            while window and (len(window) >= _MAX_PREFETCH_FILES or window_bytes + entry.size > _MAX_PREFETCH_BYTES):
                oldest_entry, future = window.popleft()
                window_bytes -= oldest_entry.size
                yield oldest_entry, future
            window.append((entry, thread_pool.submit(_fetch_file, entry)))
            window_bytes += entry.size
        while window:
            yield window.popleft()


def _fetch_file(entry: FileEntry) -> bytes:
    if entry.size > MAX_BYTES:
        raise UnreadableError("too_large", f"the file has more than {MAX_BYTES:,} bytes")
    return read_image_bytes(entry.path)
