"""The gallery of scored images that the user labels, in the pages of `report` and `select`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from defectray import storage
from defectray.core.errors import InputError
from defectray.core.hashing import compute_fingerprint
from defectray.core.progress import log
from defectray.inference.artifact import MANIFEST_FILE, ModelArtifact, load_package
from defectray.reports.feedback import FeedbackConfig, build_feedback_config, build_feedback_row
from defectray.reports.thumbnails import Thumbnail, ThumbnailModel, ThumbnailRequest, render_thumbnails
from defectray.result_store.report_data import ImageRow, ReferenceRow
from defectray.result_store.schema import RunRecord
from defectray.result_store.views import ModelSelection
from defectray.storage.entry import unescape_path


class ReviewGallery(NamedTuple):
    cards: list[tuple[ImageRow, Thumbnail]]
    feedback: FeedbackConfig
    has_anomaly_maps: bool


def build_review_gallery(
    results_directory: str,
    run: RunRecord,
    artifacts: Mapping[str, ModelArtifact],
    rows: Sequence[ImageRow],
    references: list[ReferenceRow],
    other_classes: Iterable[str] = (),
) -> ReviewGallery:
    """Galleries of one `results_directory` and `run` share their labels. `other_classes` are offered as labels too."""
    requests = [_build_thumbnail_request(row, artifacts, references) for row in rows]
    cards = list(zip(rows, render_thumbnails(requests), strict=True))
    feedback_rows = [
        build_feedback_row(row["path"], thumbnail, get_predicted_label(row), row["score"], row["part"])
        for row, thumbnail in cards
    ]
    # The order decides the classes' keys, so it is independent of their counts.
    classes = [name for model_id in sorted(artifacts) for name in artifacts[model_id].defect_classes]
    classes += sorted({*other_classes, *filter(None, map(get_predicted_label, rows))})
    feedback = build_feedback_config(compute_fingerprint(results_directory), run.id, classes, feedback_rows)
    return ReviewGallery(cards, feedback, has_anomaly_maps=all(request.model for request in requests))


def get_predicted_label(row: ImageRow) -> str | None:
    """Confirming an image in review must not label it good."""
    return row["suspected_label"] or row["label"]


def load_artifacts(
    selection: ModelSelection, displayed_model_ids: Iterable[str], model: storage.Location | None
) -> dict[str, ModelArtifact]:
    """Load the models of the last runs and of the displayed images, by id. A model that has moved is omitted."""
    model_ids = {*displayed_model_ids, *(run.model_id for run in selection.last_runs)}
    newest_runs = {run.model_id: run for run in reversed(selection.runs) if run.model_id in model_ids}
    artifacts = (_find_artifact(run, model) for run in newest_runs.values())
    return {artifact.id: artifact for artifact in artifacts if artifact}


def _find_artifact(run: RunRecord, model: storage.Location | None) -> ModelArtifact | None:
    """Load the model of `run` from `model`, or else from the directory in the run record."""
    for candidate in (model, run.model):
        if not candidate:
            continue
        model_directory = storage.resolve(candidate)
        try:
            if storage.is_file(storage.join(model_directory, MANIFEST_FILE)):
                artifact = load_package(model_directory).artifact
                if artifact.id == run.model_id:
                    return artifact
        except InputError as error:
            log.warning(str(error))
    log.warning(
        f"The model {run.model_id} is no longer in {run.model}. For anomaly maps, pass its directory with --model."
    )
    return None


def _build_thumbnail_request(
    row: ImageRow, artifacts: Mapping[str, ModelArtifact], references: list[ReferenceRow]
) -> ThumbnailRequest:
    artifact = artifacts.get(row["model_id"])
    model = ThumbnailModel(artifact, row["threshold"]) if artifact else None
    reference_paths = [
        unescape_path(reference["path"])
        for reference in references
        if (reference["model_id"], reference["station"]) == (row["model_id"], row["station"])
    ]
    regions = row["regions"] or row["suspected_regions"] or []
    return ThumbnailRequest(unescape_path(row["path"]), row["score"], regions, model, reference_paths)
