"""Convert a model's output maps to scored, labeled regions. Nothing here depends on the threshold."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import cv2
import numpy as np

from defectray.core.regions import Region
from defectray.imaging.region_of_interest import RegionOfInterest
from defectray.inference.backends.base import ModelOutput

# The image's label is that of the connected cells that score above 0 or within this margin of the highest peak.
REGION_SCORE_MARGIN = 1.5

CONTOUR_FRACTION = 0.5  # a region ends this far down from its peak to the background
MIN_CONTOUR_DEPTH = 0.5
MIN_PEAK_HEIGHT = 2.0  # above the background, for a peak that is not above 0
MAX_REGIONS = 64  # the last one covers all remaining peaks
# Only the first few lower peaks are kept, and only beside a higher one that a rule may discard.
MIN_SECONDARY_SCORE = -3.0
MAX_LOW_REGIONS = 2
# A network's map is a blurred copy of the defect, so a soft edge of a box is moved inwards. Lengths are in cells.
INSET_PER_BLUR = 4.0
MAX_INSET = 1.0
MIN_EDGE_DISTANCE = -0.25  # from the center of the outermost cell; rules need the box to overlap every cell

_NEIGHBORHOOD = np.ones((3, 3), np.uint8)
# The values of the flood fill mask, apart from 0.
_CLAIMED = 1
_FILLED = 2
_FILL_FLAGS = 8 | _FILLED << 8 | cv2.FLOODFILL_FIXED_RANGE | cv2.FLOODFILL_MASK_ONLY

type _Cell = tuple[int, int]  # (row, column)


@dataclass(frozen=True)
class Detection:
    regions: list[Region]  # by descending score; never empty
    anomaly_map: np.ndarray = field(compare=False, repr=False)  # covers the whole image
    omitted_score: float | None = None  # upper bound on any peak that has no region of its own; None if unknown
    embedding: bytes | None = field(default=None, compare=False, repr=False)  # of the first region

    @property
    def score(self) -> float:
        return self.regions[0]["score"]

    @property
    def likeliest_defect(self) -> str:
        return self.regions[0]["label"]


class _Component(NamedTuple):
    """Cells of the anomaly map that score from `level` to `score`."""

    window: tuple[slice, slice]  # the bounding box and the adjacent cells
    mask: np.ndarray  # bool, of the window's shape
    level: float
    score: float


def extract_detection(
    output: ModelOutput, defect_classes: list[str], height: int, width: int, page: int = 1
) -> Detection:
    """Return one region per distinct peak. `height` and `width` are those of the original image."""
    anomaly_map = np.ascontiguousarray(output.anomaly_map, np.float32)  # (rows, columns)
    row, column = divmod(int(anomaly_map.argmax()), anomaly_map.shape[1])
    top_cell = (row, column)
    label_level = min(float(anomaly_map[top_cell]) - REGION_SCORE_MARGIN, 0)
    _, component_labels = cv2.connectedComponents((anomaly_map >= label_level).view(np.uint8))
    top_logits = output.classes[:, component_labels == component_labels[top_cell]]  # (defect classes, cells)

    regions: list[Region] = []
    components, omitted_score = _find_components(anomaly_map, top_cell)
    for component in components:
        logits = output.classes[:, *component.window][:, component.mask] if regions else top_logits
        label = defect_classes[int(logits.sum(axis=1).argmax())]
        regions.append(_build_region(anomaly_map, component, label, height, width, page))
    return Detection(regions, output.anomaly_map, omitted_score)


def extract_cropped_detection(
    output: ModelOutput, defect_classes: list[str], area: RegionOfInterest, height: int, width: int, page: int = 1
) -> Detection:
    """`extract_detection` for the `output` of a crop to `area`. The result refers to the whole image."""
    anomaly_map = area.mask_map(output.anomaly_map)
    detection = extract_detection(ModelOutput(anomaly_map, output.classes), defect_classes, *area.shape, page)
    for region in detection.regions:
        region["x0"] += area.x0
        region["x1"] += area.x0
        region["y0"] += area.y0
        region["y1"] += area.y0
    return replace(detection, anomaly_map=area.expand_map(anomaly_map, height, width))


def _find_components(anomaly_map: np.ndarray, top_cell: _Cell) -> tuple[list[_Component], float]:
    """Return disjoint components by descending score, and `Detection.omitted_score`."""
    sampled_scores = np.sort(anomaly_map[::2, ::2], axis=None)
    background = min(float(sampled_scores[len(sampled_scores) // 2]), 0)  # a defect may cover most of the image
    fill_mask = np.zeros((anomaly_map.shape[0] + 2, anomaly_map.shape[1] + 2), np.uint8)
    is_claimed = fill_mask[1:-1, 1:-1]
    components = [_claim_component(anomaly_map, fill_mask, top_cell, background)]
    if components[0].score < MIN_SECONDARY_SCORE or anomaly_map.size == 1:  # a classifier cannot separate defects
        return components, components[0].score

    min_score = min(background + MIN_PEAK_HEIGHT, 0)
    low_region_count = 0
    for cell in _find_peaks(anomaly_map, min_score):
        if is_claimed[cell]:
            continue
        score = float(anomaly_map[cell])
        low_region_count += score < MIN_SECONDARY_SCORE
        if low_region_count > MAX_LOW_REGIONS:
            return components, score
        if len(components) == MAX_REGIONS - 1:
            level = min(max(min_score, MIN_SECONDARY_SCORE), score)
            is_remaining = (anomaly_map >= level) & (anomaly_map <= score) & (is_claimed == 0)
            components.append(_Component(np.s_[0:, 0:], is_remaining, level, score))
            return components, score
        components.append(_claim_component(anomaly_map, fill_mask, cell, background))
    return components, min_score


def _find_peaks(anomaly_map: np.ndarray, min_score: float) -> list[_Cell]:
    """Return the local maxima above `min_score`, by descending score."""
    rows, columns = np.nonzero((anomaly_map > min_score) & (anomaly_map == cv2.dilate(anomaly_map, _NEIGHBORHOOD)))
    order = np.argsort(-anomaly_map[rows, columns], kind="stable")
    return list(zip(rows[order].tolist(), columns[order].tolist(), strict=True))


def _claim_component(anomaly_map: np.ndarray, fill_mask: np.ndarray, peak: _Cell, background: float) -> _Component:
    """Flood fill from `peak` over the unclaimed cells, and claim the result. `fill_mask` has a 1-cell border."""
    score = float(anomaly_map[peak])
    depth = max(CONTOUR_FRACTION * (score - background), MIN_CONTOUR_DEPTH)
    while True:
        _, _, _, (x, y, width, height) = cv2.floodFill(anomaly_map, fill_mask, peak[::-1], 0, depth, 0, _FILL_FLAGS)
        window = np.s_[max(y - 1, 0) : y + height + 1, max(x - 1, 0) : x + width + 1]
        states = fill_mask[1:-1, 1:-1][window]
        mask = states == _FILLED
        is_claimed = states == _CLAIMED
        # A component that touches an earlier one has spread onto its slope, so it is filled again from a higher level.
        is_touching = is_claimed.any() and cv2.dilate(mask.view(np.uint8), _NEIGHBORHOOD)[is_claimed].any()
        if not is_touching or depth <= MIN_CONTOUR_DEPTH:
            states[mask] = _CLAIMED
            return _Component(window, mask, score - depth, score)
        states[mask] = 0
        depth /= 2


def _build_region(
    anomaly_map: np.ndarray, component: _Component, label: str, height: int, width: int, page: int
) -> Region:
    cell_height = height / anomaly_map.shape[0]
    cell_width = width / anomaly_map.shape[1]
    row_offset, column_offset = (indices.start for indices in component.window)
    # The clipping is symmetric about the level, so that the edge of a step is the boundary between its cells.
    scores = np.maximum(anomaly_map[component.window], 2 * component.level - component.score)
    column, row, column_count, row_count = cv2.boundingRect(component.mask.view(np.uint8))
    rows = range(row, row + row_count)
    columns = range(column, column + column_count)
    top, bottom = (_locate_edge(scores, component.mask, component, rows, direction) for direction in (-1, 1))
    left, right = (_locate_edge(scores.T, component.mask.T, component, columns, direction) for direction in (-1, 1))

    # The edges are relative to cell centers.
    x0 = min(round((column_offset + left + 0.5) * cell_width), width - 1)
    y0 = min(round((row_offset + top + 0.5) * cell_height), height - 1)
    x1 = max(round((column_offset + right + 0.5) * cell_width), x0 + 1)
    y1 = max(round((row_offset + bottom + 0.5) * cell_height), y0 + 1)
    filled_fraction = np.count_nonzero(component.mask) / (row_count * column_count)
    area = math.ceil(filled_fraction * (x1 - x0) * (y1 - y0))
    return Region(x0=x0, y0=y0, x1=x1, y1=y1, label=label, score=component.score, area=area, page=page)


def _locate_edge(scores: np.ndarray, mask: np.ndarray, component: _Component, rows: range, direction: int) -> float:
    """Return the fractional row at which the box ends, before `rows` (`direction` -1) or after them (1)."""
    edge_row = rows[0] if direction < 0 else rows[-1]
    outer_row = edge_row + direction
    if not 0 <= outer_row < len(scores):
        return edge_row + direction / 2
    index = np.where(mask[edge_row], scores[edge_row], -np.inf).argmax()
    inner_score = float(scores[edge_row, index])
    outer_score = float(scores[outer_row, index])
    if outer_score >= component.level:  # the cell belongs to another region
        return edge_row + direction / 2
    slope = inner_score - outer_score
    contour_distance = max(inner_score - component.level, 0) / slope
    blur = (component.score - component.level) / slope - 0.5  # 0 for a step
    half_length = contour_distance + (len(rows) - 1) / 2
    inset = min(INSET_PER_BLUR * blur, MAX_INSET, half_length / 2)
    return edge_row + direction * max(contour_distance - inset, MIN_EDGE_DISTANCE)
