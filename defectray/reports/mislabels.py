"""The list of good images that look mislabeled, which `train` writes into the model directory."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from defectray import storage
from defectray.core.errors import UnreadableError
from defectray.data.image_bytes import read_image_bytes
from defectray.data.sample import Sample
from defectray.evaluation.calibration import find_suspected_mislabels
from defectray.inference.artifact import ModelArtifact
from defectray.inference.backends.base import Backend
from defectray.inference.backends.reference import create_reference_backend
from defectray.inference.predictor import detect_file
from defectray.reports.rendering import write_page
from defectray.reports.thumbnails import ThumbnailModel, ThumbnailRequest, render_thumbnails
from defectray.storage import tables

MISLABELS_PAGE = "suspected-mislabels.html"
_MISLABELS_TABLE = "suspected-mislabels.csv"
_COLUMNS = ("image", "group", "split", "score")
_MAX_CARDS = 100


@dataclass(frozen=True)
class _Card:
    """A row of the `gallery` macro."""

    path: str
    score: float  # from a model that was not fitted on the image
    sections: list[str]
    label: None = None


def write_mislabel_report(
    model_directory: str, artifact: ModelArtifact, good_scores: Mapping[Sample, float], threshold: float
) -> None:
    """Write a page and a table of the outliers among the calibration scores `good_scores`, if there are any."""
    page_location = storage.join(model_directory, MISLABELS_PAGE)
    table_location = storage.join(model_directory, _MISLABELS_TABLE)
    # A negative score is more typical of good images than of defects, however low the threshold is.
    suspects = _find_suspects(good_scores, max(threshold, 0.0))
    if not suspects:
        # An interrupted run may have written them.
        storage.remove_files([location for location in (page_location, table_location) if storage.is_file(location)])
        return

    backend = create_reference_backend(artifact)
    displayed_suspects = suspects[:_MAX_CARDS]
    model = ThumbnailModel(artifact, threshold)
    requests = [_build_request(sample.image, model, backend) for sample in displayed_suspects]
    cards = [_Card(sample.image, good_scores[sample], sections=[sample.split]) for sample in displayed_suspects]
    write_page(
        page_location,
        "mislabels.html",
        cards=list(zip(cards, render_thumbnails(requests), strict=True)),
        suspect_count=len(suspects),
        good_count=len(good_scores),
        threshold=threshold,
        table_name=_MISLABELS_TABLE,
    )
    rows = [(sample.image, sample.group, sample.split, good_scores[sample]) for sample in suspects]
    tables.write_csv(table_location, _COLUMNS, rows)


def _find_suspects(good_scores: Mapping[Sample, float], threshold: float) -> list[Sample]:
    samples = list(good_scores)
    if not samples:
        return []
    part_ids = [sample.group.casefold() or sample.image for sample in samples]
    indices = find_suspected_mislabels(np.array(list(good_scores.values())), part_ids, threshold)
    return [samples[index] for index in indices]


def _build_request(path: str, model: ThumbnailModel, backend: Backend) -> ThumbnailRequest:
    """Use the final model's top region, because an out-of-fold score has none."""
    try:
        _, detection = detect_file(model.artifact, backend, read_image_bytes(path))
    except UnreadableError:
        return ThumbnailRequest(path, score=None, regions=[])
    return ThumbnailRequest(path, detection.score, detection.regions[:1], model)
