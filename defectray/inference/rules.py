"""Acceptance rules: decide an image from its regions. `evaluate` and every query of a results store call this code."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from defectray.core.decisions import PASS, REJECT, REVIEW, Decision, decide
from defectray.core.errors import InputError
from defectray.core.labels import GOOD
from defectray.core.regions import Region
from defectray.imaging.decode import decode_image
from defectray.inference.postprocessing import MAX_REGIONS, Detection
from defectray.inference.predictor import Prediction, apply_threshold
from defectray.inference.score_map import ScoreMap, encode_score_map, find_cells_above

# Values of the `rule` column. The others are the keys of a class rule, such as `classes.stain.decision`.
IGNORE_MASK = "ignore_mask"
MIN_AREA = "min_area"
INCOMPLETE_REGIONS = "incomplete_regions"
MASK_MISMATCH = "ignore_mask_mismatch"
MASK_EXCEEDED = "ignore_mask_exceeded"

_MAX_ASPECT_RATIO_ERROR = 0.01
_SEVERITY = {PASS: 0, REVIEW: 1, REJECT: 2}


@dataclass(frozen=True)
class IgnoreMask:
    """An image file whose bright pixels are ignored. It is scaled to any image of its aspect ratio."""

    content: bytes = field(repr=False)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @cached_property
    def is_ignored(self) -> np.ndarray:
        """bool (H, W). The level is relative to the maximum, so that a mask of 0 and 1 works too."""
        levels = decode_image(self.content).max(axis=2)
        return levels > levels.max() // 2

    def validate(self) -> None:
        if self.is_ignored.all() or not self.is_ignored.any():
            raise InputError("The mask has only one color. Paint the ignored area white on black.")

    def fits_image(self, height: int, width: int) -> bool:
        mask_height, mask_width = self.is_ignored.shape
        return math.isclose(mask_width / mask_height, width / height, rel_tol=_MAX_ASPECT_RATIO_ERROR)

    def contains_region(self, region: Region, height: int, width: int) -> bool:
        """Require the whole box: the part of a region outside the mask may be a defect."""
        window = self.is_ignored[_scale_box(region, (height, width), self.is_ignored.shape)]
        return window.size > 0 and bool(window.all())

    def contains_cells(self, is_selected: np.ndarray) -> bool:
        """Require the whole of each selected cell. `is_selected` is a bool grid that covers the image."""
        rows, columns = np.nonzero(is_selected)
        mask_height, mask_width = self.is_ignored.shape
        y0 = rows * mask_height // is_selected.shape[0]
        y1 = -(-(rows + 1) * mask_height // is_selected.shape[0])
        x0 = columns * mask_width // is_selected.shape[1]
        x1 = -(-(columns + 1) * mask_width // is_selected.shape[1])
        counts = self._inspected_pixel_counts
        return not (counts[y1, x1] - counts[y0, x1] - counts[y1, x0] + counts[y0, x0]).any()

    @cached_property
    def _inspected_pixel_counts(self) -> np.ndarray:
        """int32 (H + 1, W + 1): the integral image of the pixels that are not ignored."""
        return cv2.integral((~self.is_ignored).view(np.uint8))


@dataclass(frozen=True)
class ClassRule:
    """Overrides for the regions of one class."""

    min_area: int | None = None
    threshold: float | None = None
    review_threshold: float | None = None
    decision: Decision | None = None  # of any region that would otherwise be rejected or reviewed


_NO_CLASS_RULE = ClassRule()


@dataclass(frozen=True)
class Rules:
    ignore_mask: IgnoreMask | None = None
    min_area: int | None = None
    classes: Mapping[str, ClassRule] = field(default_factory=dict)

    @cached_property
    def min_threshold(self) -> float:
        """The lowest threshold or review threshold of any class rule, or infinity."""
        thresholds = [value for rule in self.classes.values() for value in (rule.threshold, rule.review_threshold)]
        return min((value for value in thresholds if value is not None), default=math.inf)

    def check_classes(self, defect_classes: Sequence[str]) -> None:
        """Raise `InputError` for a class that the model cannot predict, whose rule would never apply."""
        for name in self.classes:
            if name not in defect_classes:
                raise InputError(f"The model has no class '{name}'. Choose from: {', '.join(defect_classes)}.")


class ImageRegions(NamedTuple):
    """What is known about a scored image. `regions` may leave out those that no threshold flags, except the first."""

    regions: Sequence[Region]  # by descending score; never empty
    omitted_score: float | None  # see `Detection`
    height: int
    width: int
    score_map: ScoreMap | None = None  # of the top region's page


class RuleOutcome(NamedTuple):
    decision: Decision
    rule: str | None  # None if the model's thresholds decided
    regions: list[Region]  # those that have this decision, by descending score; empty for a pass


def apply_rules(rules: Rules, image: ImageRegions, threshold: float, review_threshold: float) -> RuleOutcome:
    """Decide each region by itself, and give the image the most severe decision."""
    top_region = image.regions[0]
    min_threshold = min(threshold, review_threshold, rules.min_threshold)
    flagged_regions = [region for region in image.regions if region["score"] > min_threshold]
    if not flagged_regions:
        return RuleOutcome(PASS, None, [])

    image = image._replace(regions=flagged_regions)
    outcomes = [_decide_region(rules, image, region, threshold, review_threshold) for region in flagged_regions]
    decision, rule = max(outcomes, key=lambda outcome: _SEVERITY[outcome[0]])  # the first, if several are equal
    if rule is None and decision != decide(top_region["score"], threshold, review_threshold):
        rule = outcomes[0][1]  # the rule that demoted the top region
    if decision != PASS:
        regions = [region for region, outcome in zip(flagged_regions, outcomes, strict=True) if outcome[0] == decision]
        return RuleOutcome(decision, rule, regions)

    # A peak without a region has an unknown class and area, so only the mask can discard it.
    omitted_score = top_region["score"] if image.omitted_score is None else image.omitted_score
    if omitted_score > min_threshold and _may_have_omitted_peak(rules.ignore_mask, image, min_threshold):
        return RuleOutcome(REVIEW, INCOMPLETE_REGIONS, flagged_regions)

    # A weak defect on the slope of an ignored region has no peak, and so no region. Only the map shows it.
    ignored_regions = [
        region for region, outcome in zip(flagged_regions, outcomes, strict=True) if outcome[1] == IGNORE_MASK
    ]
    if rules.ignore_mask and ignored_regions:
        if image.score_map is None:
            return RuleOutcome(REVIEW, INCOMPLETE_REGIONS, ignored_regions)
        is_flagged = find_cells_above(image.score_map, min_threshold)
        if not rules.ignore_mask.contains_cells(_select_connected_cells(is_flagged, ignored_regions, image)):
            return RuleOutcome(REVIEW, MASK_EXCEEDED, ignored_regions)
    return RuleOutcome(PASS, rule, [])


def predict_with_rules(
    detection: Detection, height: int, width: int, threshold: float, review_threshold: float, rules: Rules | None
) -> tuple[Prediction, str | None]:
    """Return `apply_threshold` under `rules`, and the deciding rule."""
    if rules is None:
        return apply_threshold(detection, threshold, review_threshold), None
    score_map = encode_score_map(detection.anomaly_map, review_threshold)
    image = ImageRegions(detection.regions, detection.omitted_score, height, width, score_map)
    decision, rule, regions = apply_rules(rules, image, threshold, review_threshold)
    prediction = Prediction(
        detection.score,
        is_defect=decision == REJECT,
        label=regions[0]["label"] if decision == REJECT else GOOD,
        regions=regions if decision == REJECT else [],
        decision=decision,
        suspected_label=regions[0]["label"] if decision == REVIEW else None,
        suspected_regions=regions if decision == REVIEW else [],
    )
    return prediction, rule


def _decide_region(
    rules: Rules, image: ImageRegions, region: Region, threshold: float, review_threshold: float
) -> tuple[Decision, str | None]:
    class_rule = rules.classes.get(region["label"], _NO_CLASS_RULE)
    class_key = f"classes.{region['label']}"
    decision, threshold_key = _apply_class_thresholds(class_rule, region["score"], threshold, review_threshold)
    rule = threshold_key and f"{class_key}.{threshold_key}"
    if decision == PASS:
        return decision, rule

    # `height` and `width` are those of the top region's page, and other pages may differ.
    if rules.ignore_mask and region.get("page") == image.regions[0].get("page"):
        if not rules.ignore_mask.fits_image(image.height, image.width):
            rule = rule or MASK_MISMATCH
        elif rules.ignore_mask.contains_region(region, image.height, image.width):
            return PASS, IGNORE_MASK
    min_area = rules.min_area if class_rule.min_area is None else class_rule.min_area
    if min_area and _is_smaller_than(region, image.regions, min_area):
        return PASS, MIN_AREA if class_rule.min_area is None else f"{class_key}.{MIN_AREA}"
    if class_rule.decision and class_rule.decision != decision:
        return class_rule.decision, f"{class_key}.decision"
    return decision, rule


def _apply_class_thresholds(
    class_rule: ClassRule, score: float, threshold: float, review_threshold: float
) -> tuple[Decision, str | None]:
    """Return the decision, and the key of `class_rule` that made it differ from the model's."""
    model_decision = decide(score, threshold, review_threshold)
    if class_rule.review_threshold is not None:
        review_threshold = class_rule.review_threshold
    if class_rule.threshold is not None:
        threshold = class_rule.threshold
    decision = decide(score, threshold, review_threshold)
    if decision == model_decision:
        return decision, None
    return decision, "threshold" if REJECT in (decision, model_decision) else "review_threshold"


def _may_have_omitted_peak(ignore_mask: IgnoreMask | None, image: ImageRegions, threshold: float) -> bool:
    """Return whether a cell above `threshold` may lie apart from `image.regions`, and outside `ignore_mask`."""
    page_count = len({region.get("page") for region in image.regions})
    if image.score_map is None or page_count > 1 or len(image.regions) >= MAX_REGIONS:
        return True
    is_flagged = find_cells_above(image.score_map, threshold)
    if is_flagged.size == 1:  # a classifier cannot separate defects
        return True
    is_omitted = is_flagged & ~_select_connected_cells(is_flagged, image.regions, image)
    if ignore_mask and ignore_mask.fits_image(image.height, image.width):
        return not ignore_mask.contains_cells(is_omitted)
    return bool(is_omitted.any())


def _select_connected_cells(is_flagged: np.ndarray, regions: Sequence[Region], image: ImageRegions) -> np.ndarray:
    """Return the connected components of the bool grid `is_flagged` that overlap the box of any of `regions`."""
    component_count, components = cv2.connectedComponents(is_flagged.view(np.uint8))
    labels = components.astype(np.intp)
    is_selected = np.zeros(component_count, bool)
    for region in regions:
        is_selected[labels[_scale_box(region, (image.height, image.width), labels.shape)]] = True
    return is_selected[labels] & is_flagged


def _scale_box(region: Region, image_shape: tuple[int, int], grid_shape: tuple[int, ...]) -> tuple[slice, slice]:
    """Return the rows and columns that the box overlaps, in a grid that covers the image."""
    height, width = image_shape
    rows = slice(region["y0"] * grid_shape[0] // height, math.ceil(region["y1"] * grid_shape[0] / height))
    columns = slice(region["x0"] * grid_shape[1] // width, math.ceil(region["x1"] * grid_shape[1] / width))
    return rows, columns


def _is_smaller_than(region: Region, regions: Sequence[Region], min_area: int) -> bool:
    """Add up chains of adjacent regions, because a defect with several peaks is stored as several regions."""
    remaining = [other for other in regions if other is not region]
    queue = [region]
    total_area = 0
    while queue:
        member = queue.pop()
        area = member.get("area")
        if area is None or total_area + area >= min_area:
            return False
        total_area += area
        queue += [other for other in remaining if _are_adjacent(member, other)]
        remaining = [other for other in remaining if not _are_adjacent(member, other)]
    return True


def _are_adjacent(first: Region, second: Region) -> bool:
    """Return whether the gap between the boxes is at most the shorter side of either."""
    x_gap = max(first["x0"], second["x0"]) - min(first["x1"], second["x1"])
    y_gap = max(first["y0"], second["y0"]) - min(first["y1"], second["y1"])
    max_gap = max(min(box["x1"] - box["x0"], box["y1"] - box["y0"]) for box in (first, second))
    return first.get("page") == second.get("page") and max(x_gap, y_gap) <= max_gap
