"""The Ray Data stages from file entries to scoring results, shared by `score`, `evaluate` and calibration."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from defectray.core.errors import UnreadableError
from defectray.distributed import executor
from defectray.distributed.resources import GPU_DECODE, get_capacity, is_gpu_usable, require_resources
from defectray.distributed.scoring.file_processing import (
    FileBatch,
    ResultHandler,
    ScoringResult,
    build_load_failures,
    build_scoring_result,
    process_files,
)
from defectray.distributed.scoring.gpu_stages import add_gpu_stages
from defectray.inference.artifact import ModelArtifact
from defectray.inference.backends.base import Backend
from defectray.inference.backends.reference import create_reference_backend
from defectray.inference.predictor import detect_file
from defectray.storage.entry import FileEntry


def add_scoring_stages[Metadata, Output](
    dataset: executor.Dataset[FileBatch[Metadata]],
    artifacts: Sequence[ModelArtifact],
    device: str,
    handle_results: ResultHandler[Metadata, Output],
    get_artifact_index: Callable[[Metadata], int] = lambda _: 0,
) -> executor.Dataset[Output]:
    """Score each (entries, metadata) batch with the model `artifacts[get_artifact_index(metadata)]`.

    One actor pool serves all models, and loads each on first use. `handle_results(results, metadata)` runs there.
    """
    require_resources("CPU")
    artifact_refs = [executor.put_object(artifact) for artifact in artifacts]
    job_id = uuid.uuid4().hex
    if _should_score_on_gpu(device):
        decode_on_gpu = device == GPU_DECODE
        return add_gpu_stages(dataset, job_id, artifact_refs, get_artifact_index, handle_results, decode_on_gpu)

    def create_batch_function() -> executor.BatchFunction[FileBatch[Metadata], Output]:
        @cache
        def load_model(artifact_index: int) -> tuple[ModelArtifact, Backend]:
            artifact = executor.get_object(artifact_refs[artifact_index])
            return artifact, create_reference_backend(artifact, threads=1)

        def score_batch(batch: FileBatch[Metadata]) -> list[Output]:
            entries, metadata = batch
            if not entries:
                return [handle_results([], metadata)]
            try:
                artifact, backend = load_model(get_artifact_index(metadata))
            except Exception as error:
                if len(artifact_refs) == 1 or executor.is_worker_failure(error):
                    raise
                return [handle_results(build_load_failures(entries, error), metadata)]
            return [handle_results(_score_on_cpu(job_id, artifact, backend, entries), metadata)]

        return score_batch

    return executor.map_on_actors(dataset, create_batch_function)


def _should_score_on_gpu(device: str) -> bool:
    """With `device="auto"`, use a GPU only if one is running: the autoscaler is not asked for one."""
    if device == "cpu" or (device == "auto" and get_capacity("GPU").total == 0):
        return False
    return is_gpu_usable(device)


def _score_on_cpu(
    job_id: str, artifact: ModelArtifact, backend: Backend, entries: Sequence[FileEntry]
) -> Iterator[ScoringResult]:
    """Score each image right after decoding it, so that pixels neither accumulate nor leave the process."""
    for entry, result in process_files(job_id, entries, partial(detect_file, artifact, backend)):
        if isinstance(result, UnreadableError):
            yield ScoringResult(entry, backend.name, error=result)
        else:
            image, detection = result
            yield build_scoring_result(entry, backend, image, detection)
