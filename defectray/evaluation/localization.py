"""Localization metrics of anomaly maps and boxes against ground-truth masks, and recall by defect size."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import cv2
import numpy as np

from defectray.core.regions import Region
from defectray.evaluation.schema import LocalizationMetrics, SizeBinRecall

_QUANTILE_COUNT = 256
_QUANTILE_LEVELS = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
_MIN_WEIGHT = 1e-12  # keeps the total weight positive for an empty or a full mask
# A box that covers most of the image intersects a defect by chance.
_WHOLE_IMAGE_FRACTION = 0.9  # never locates a defect
_LARGE_BOX_FRACTION = 0.5  # locates one only with `_MIN_LARGE_BOX_IOU`
_MIN_LARGE_BOX_IOU = 0.5
_SIZE_BIN_EDGES = (0, 100, 1000, 10_000, 100_000)  # in pixels; the last bin has no upper edge


class Overlap(NamedTuple):
    """One image's prediction against its mask. Quantiles replace the map, so that memory use is constant."""

    defect_pixel_count: int
    background_pixel_count: int
    defect_quantiles: np.ndarray  # (_QUANTILE_COUNT,), of the anomaly map inside the mask
    background_quantiles: np.ndarray  # (_QUANTILE_COUNT,), outside the mask
    is_hit: bool  # the top region's box intersects the mask, and not merely because of its size
    box_iou: float  # 0 unless `is_hit`


def compute_overlap(anomaly_map: np.ndarray, top_region: Region, mask: np.ndarray) -> Overlap:
    """`mask` is boolean, and has the original image's size. `anomaly_map` may be smaller."""
    map_height, map_width = anomaly_map.shape
    coverage = cv2.resize(mask.astype(np.float32), (map_width, map_height), interpolation=cv2.INTER_AREA)
    coverage = coverage.clip(0, 1).astype(float)
    defect_pixel_count = int(np.count_nonzero(mask))
    cropped_mask = _crop_to_region(mask, top_region)
    box_fraction = cropped_mask.size / mask.size
    box_iou = _compute_box_iou(top_region, mask) if cropped_mask.any() else 0.0
    is_specific = box_fraction <= _LARGE_BOX_FRACTION or box_iou >= _MIN_LARGE_BOX_IOU
    is_hit = box_iou > 0 and is_specific and box_fraction < _WHOLE_IMAGE_FRACTION
    return Overlap(
        defect_pixel_count=defect_pixel_count,
        background_pixel_count=mask.size - defect_pixel_count,
        defect_quantiles=_compute_weighted_quantiles(anomaly_map, coverage),
        background_quantiles=_compute_weighted_quantiles(anomaly_map, 1 - coverage),
        is_hit=is_hit,
        box_iou=box_iou if is_hit else 0.0,
    )


def compute_localization_metrics(overlaps: Sequence[Overlap], is_rejected: Sequence[bool]) -> LocalizationMetrics:
    """An image that is not rejected has no regions, so its defect is not located."""
    defect_overlaps = [overlap for overlap in overlaps if overlap.defect_pixel_count]
    if not defect_overlaps:
        return {"pixel_auroc": None, "located": None, "box_iou": None, "located_box_iou": None}
    box_ious = [
        overlap.box_iou
        for overlap, has_regions in zip(overlaps, is_rejected, strict=True)
        if has_regions and overlap.is_hit
    ]
    return {
        "pixel_auroc": _compute_pixel_auroc(defect_overlaps, overlaps),
        "located": len(box_ious) / len(defect_overlaps),
        "box_iou": sum(box_ious) / len(defect_overlaps),
        "located_box_iou": fmean(box_ious) if box_ious else None,
    }


def compute_recall_by_size(defect_pixel_counts: Sequence[int], is_rejected: Sequence[bool]) -> list[SizeBinRecall]:
    """Return the recall in each non-empty size bin. An image without defect pixels is in no bin."""
    sizes = np.array(defect_pixel_counts)
    rejections = np.array(is_rejected)
    size_bins: list[SizeBinRecall] = []
    for lower_edge, upper_edge in [*pairwise(_SIZE_BIN_EDGES), (_SIZE_BIN_EDGES[-1], None)]:
        is_in_bin = (sizes > lower_edge) & (sizes <= (upper_edge or np.inf))
        if is_in_bin.any():
            size_bins.append(
                {
                    "more_than_pixels": lower_edge,
                    "up_to_pixels": upper_edge,
                    "images": int(is_in_bin.sum()),
                    "recall": float(rejections[is_in_bin].mean()),
                }
            )
    return size_bins


def _crop_to_region(array: np.ndarray, region: Region) -> np.ndarray:
    return array[region["y0"] : region["y1"], region["x0"] : region["x1"]]


def _compute_weighted_quantiles(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    quantiles = np.quantile(values, _QUANTILE_LEVELS, weights=weights + _MIN_WEIGHT, method="inverted_cdf")
    return quantiles.astype(np.float32)


def _compute_box_iou(region: Region, mask: np.ndarray) -> float:
    """Return the IoU of `region` with the bounding box of the connected components of `mask` that it intersects."""
    _, component_map = cv2.connectedComponents(mask.view(np.uint8))
    cropped_mask = _crop_to_region(mask, region)
    intersected_components = _crop_to_region(component_map, region)[cropped_mask]
    x, y, width, height = cv2.boundingRect(np.isin(component_map, intersected_components).view(np.uint8))
    intersection_width = min(x + width, region["x1"]) - max(x, region["x0"])
    intersection_height = min(y + height, region["y1"]) - max(y, region["y0"])
    intersection_area = intersection_width * intersection_height
    return intersection_area / (width * height + cropped_mask.size - intersection_area)


def _compute_pixel_auroc(defect_overlaps: Sequence[Overlap], all_overlaps: Sequence[Overlap]) -> float:
    """Approximate the AUROC over all pixels, by weighting each quantile with its image's pixel count."""
    from sklearn.metrics import roc_auc_score

    is_defect = [True] * len(defect_overlaps) + [False] * len(all_overlaps)
    quantiles = [overlap.defect_quantiles for overlap in defect_overlaps]
    quantiles += [overlap.background_quantiles for overlap in all_overlaps]
    pixel_counts = [overlap.defect_pixel_count for overlap in defect_overlaps]
    pixel_counts += [max(overlap.background_pixel_count, 1) for overlap in all_overlaps]
    auroc = roc_auc_score(
        np.repeat(is_defect, _QUANTILE_COUNT),
        np.concatenate(quantiles),
        sample_weight=np.repeat(pixel_counts, _QUANTILE_COUNT),
    )
    return float(auroc)
