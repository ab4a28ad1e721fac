"""Identify a file that crashes its worker, so that Ray's unlimited retries can get past it.

The cluster's key-value store counts the attempts at each batch. From the second attempt on, a crash is recorded before
each file is processed and removed afterwards, so the record remains only if the worker died.
"""

import faulthandler
import json
from collections.abc import Iterator
from contextlib import contextmanager

from defectray.core.errors import UnreadableError
from defectray.core.hashing import compute_fingerprint
from defectray.distributed import ray_compat

_MAX_CRASHES_PER_FILE = 2  # a single crash may have another cause
_MAX_UNATTRIBUTED_CRASHES = 10
_FILE_TIMEOUT_SECONDS = 300
_STDERR_DESCRIPTOR = 2


class CrashTracker:
    """Tracks one attempt at the batch with the given `key`."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._attempt_count = 1
        self._crash_counts: dict[str, int] = {}
        if stored := ray_compat.get_cluster_value(key):
            record = json.loads(stored)
            self._attempt_count = record["attempt_count"] + 1
            self._crash_counts = record["crash_counts"]
        if self._attempt_count - sum(self._crash_counts.values()) > _MAX_UNATTRIBUTED_CRASHES:
            raise RuntimeError(
                f"Workers crashed {_MAX_UNATTRIBUTED_CRASHES} times on one batch of images, but not on any single "
                "file. Check the nodes' memory."
            )
        self._save_record(self._crash_counts)

    @property
    def is_retry(self) -> bool:
        return self._attempt_count > 1

    @contextmanager
    def track_file(self, path: str) -> Iterator[None]:
        """Attribute a crash in this context to `path`. Raises UnreadableError if `path` has crashed too often."""
        crash_count = self._crash_counts.get(path, 0)
        if crash_count >= _MAX_CRASHES_PER_FILE:
            raise UnreadableError("crashed", f"{crash_count} workers crashed, hung or ran out of memory on this file")
        if self.is_retry:
            self._save_record(self._crash_counts | {path: crash_count + 1})
        # A native thread terminates the process, even inside a decoder that holds the GIL. Windows has no SIGALRM.
        faulthandler.dump_traceback_later(_FILE_TIMEOUT_SECONDS, exit=True, file=_STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            if self.is_retry:
                self._save_record(self._crash_counts)

    def _save_record(self, crash_counts: dict[str, int]) -> None:
        record = {"attempt_count": self._attempt_count, "crash_counts": crash_counts}
        ray_compat.put_cluster_value(self._key, json.dumps(record).encode())


@contextmanager
def track_crashes(*batch_identity: object) -> Iterator[CrashTracker]:
    """`batch_identity` must be equal on every attempt at one batch, and differ between batches."""
    key = compute_fingerprint(*batch_identity)
    yield CrashTracker(key)
    ray_compat.delete_cluster_value(key)  # not in `finally`: a failed attempt must stay counted
