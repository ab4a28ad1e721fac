"""GPU scoring in two stages: tasks fetch and decode on the CPUs, and actors that share each GPU run the model."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from defectray.core.errors import DecodingParityError, UnreadableError
from defectray.core.progress import log
from defectray.distributed import executor
from defectray.distributed.resources import get_capacity
from defectray.distributed.scoring.crash_tracker import track_crashes
from defectray.distributed.scoring.file_processing import (
    FileBatch,
    ResultHandler,
    ScoringResult,
    build_load_failures,
    build_scoring_result,
    convert_to_file_error,
    process_files,
)
from defectray.imaging.decode import read_plain_jpeg_header
from defectray.inference.artifact import ModelArtifact
from defectray.inference.backends.base import Backend
from defectray.inference.backends.half_precision import CheckedHalfBackend
from defectray.inference.backends.torch_backend import TorchBackend
from defectray.inference.predictor import FileDetection, PreprocessedImage, detect_files, preprocess_pages
from defectray.storage.entry import FileEntry

_MAX_BATCH_BYTES = 64 << 20
# One Python process cannot postprocess anomaly maps and write rows as fast as a GPU produces them.
_CPUS_PER_ACTOR = 4
_MAX_ACTORS_PER_GPU = 4
_JPEG_END_MARKER = b"\xff\xd9"

type Pages = list[PreprocessedImage]
type LoadedFile = Pages | bytes | UnreadableError  # bytes: a JPEG that the GPU will decode
type LoadedBatch[Metadata] = tuple[list[tuple[FileEntry, LoadedFile]], Metadata]
type JpegDecoder = Callable[[list[bytes]], list[PreprocessedImage | UnreadableError]]


def add_gpu_stages[Metadata, Output](
    dataset: executor.Dataset[FileBatch[Metadata]],
    job_id: str,
    artifact_refs: Sequence[executor.ObjectRef[ModelArtifact]],
    get_artifact_index: Callable[[Metadata], int],
    handle_results: ResultHandler[Metadata, Output],
    decode_on_gpu: bool,
) -> executor.Dataset[Output]:
    def load_batch(batch: FileBatch[Metadata]) -> Iterator[LoadedBatch[Metadata]]:
        artifact = executor.get_object(artifact_refs[get_artifact_index(batch[1])])
        return _load_batch(job_id, artifact, decode_on_gpu, batch)

    def create_batch_function() -> executor.BatchFunction[LoadedBatch[Metadata], Output]:
        from defectray.inference.backends.gpu_decoding import DeviceDecoder

        def create_backend(artifact: ModelArtifact, half: bool) -> TorchBackend:
            backend = TorchBackend(artifact, half, threads=1)
            if decode_on_gpu:
                backend.name += "-gpu-decoded"
            return backend

        @cache
        def load_model(artifact_index: int) -> tuple[ModelArtifact, Backend, JpegDecoder]:
            artifact = executor.get_object(artifact_refs[artifact_index])
            float32_backend = create_backend(artifact, half=False)
            backend: Backend = float32_backend
            if artifact.half_precision:
                float16_backend = create_backend(artifact, half=True)
                backend = CheckedHalfBackend(float32_backend, float16_backend, artifact.score_deviation or 0.0)
            return artifact, backend, DeviceDecoder(artifact, float32_backend, float32_backend.device.type)

        parity_errors: dict[int, DecodingParityError] = {}  # by artifact index; a decoder checks only its first images

        def score_batch(batch: LoadedBatch[Metadata]) -> list[Output]:
            loaded_files, metadata = batch
            entries = [entry for entry, _ in loaded_files]
            artifact_index = get_artifact_index(metadata)
            try:
                artifact, backend, decoder = load_model(artifact_index)
            except Exception as error:
                if len(artifact_refs) == 1 or executor.is_worker_failure(error):
                    raise
                return [handle_results(build_load_failures(entries, error), metadata)]
            if artifact_index not in parity_errors:
                try:
                    return _score_batch(job_id, artifact, backend, decoder, handle_results, batch)
                except DecodingParityError as error:
                    if len(artifact_refs) == 1:
                        raise
                    parity_errors[artifact_index] = error.with_traceback(None)
            failure = UnreadableError("failed", str(parity_errors[artifact_index]))
            return [handle_results([ScoringResult(entry, backend.name, error=failure) for entry in entries], metadata)]

        return score_batch

    loaded_dataset = executor.map_on_tasks(dataset, load_batch)
    return executor.map_on_actors(loaded_dataset, create_batch_function, "GPU", _compute_actors_per_gpu())


def _compute_actors_per_gpu() -> int:
    actor_count = get_capacity("CPU").total // (_CPUS_PER_ACTOR * get_capacity("GPU").total)
    return min(max(actor_count, 1), _MAX_ACTORS_PER_GPU)


def _load_batch[Metadata](
    job_id: str, artifact: ModelArtifact, decode_on_gpu: bool, batch: FileBatch[Metadata]
) -> Iterator[LoadedBatch[Metadata]]:
    """Fetch and preprocess the files, and split them into batches of about `_MAX_BATCH_BYTES`."""
    entries, metadata = batch

    def load_file(content: bytes) -> Pages | bytes:
        if decode_on_gpu and content.endswith(_JPEG_END_MARKER) and read_plain_jpeg_header(content):
            return content
        return list(preprocess_pages(artifact, content))

    loaded_files: list[tuple[FileEntry, LoadedFile]] = []
    batch_bytes = 0
    for entry, loaded_file in process_files(job_id, entries, load_file):
        if batch_bytes >= _MAX_BATCH_BYTES:
            yield loaded_files, metadata
            loaded_files = []
            batch_bytes = 0
        loaded_files.append((entry, loaded_file))
        if isinstance(loaded_file, list):
            batch_bytes += sum(page.pixels.nbytes for page in loaded_file)
        elif isinstance(loaded_file, bytes):
            batch_bytes += len(loaded_file)
    yield loaded_files, metadata


def _score_batch[Metadata, Output](
    job_id: str,
    artifact: ModelArtifact,
    backend: Backend,
    decoder: JpegDecoder,
    handle_results: ResultHandler[Metadata, Output],
    batch: LoadedBatch[Metadata],
) -> list[Output]:
    loaded_files, metadata = batch

    def score_files(files: Sequence[LoadedFile]) -> list[FileDetection | UnreadableError]:
        decoded_files = _decode_jpegs(decoder, files)
        detections = iter(detect_files(artifact, backend, [file for file in decoded_files if isinstance(file, list)]))
        return [file if isinstance(file, UnreadableError) else next(detections) for file in decoded_files]

    results = []
    for (entry, _), result in zip(loaded_files, _isolate_failures(job_id, score_files, loaded_files), strict=True):
        if isinstance(result, UnreadableError):
            results.append(ScoringResult(entry, backend.name, error=result))
        else:
            results.append(build_scoring_result(entry, backend, *result))
    return [handle_results(results, metadata)]


def _isolate_failures(
    job_id: str,
    score_files: Callable[[Sequence[LoadedFile]], list[FileDetection | UnreadableError]],
    loaded_files: list[tuple[FileEntry, LoadedFile]],
) -> list[FileDetection | UnreadableError]:
    """Score the files in one call. After an exception or a crash, score each alone, so that only its cause fails."""
    if not loaded_files:
        return []
    with track_crashes(job_id, "gpu", loaded_files[0][0]) as crash_tracker:
        if not crash_tracker.is_retry:
            try:
                with crash_tracker.track_file(loaded_files[0][0].path):  # for its timeout
                    return score_files([loaded_file for _, loaded_file in loaded_files])
            except DecodingParityError:
                raise
            except Exception as error:
                log.debug(f"Scoring a batch file by file after {error!r}")
        results = []
        for entry, loaded_file in loaded_files:
            try:
                with crash_tracker.track_file(entry.path):
                    results += score_files([loaded_file])
            except DecodingParityError:
                raise
            except Exception as error:
                results.append(convert_to_file_error(error))
        return results


def _decode_jpegs(decoder: JpegDecoder, loaded_files: Sequence[LoadedFile]) -> list[Pages | UnreadableError]:
    """Decode the `bytes` items in one call, and keep the other items and the order."""
    results = decoder([loaded_file for loaded_file in loaded_files if isinstance(loaded_file, bytes)])
    decoded_jpegs = (result if isinstance(result, UnreadableError) else [result] for result in results)
    return [next(decoded_jpegs) if isinstance(loaded_file, bytes) else loaded_file for loaded_file in loaded_files]
