"""A compact copy of a flagged image's anomaly map, from which a rule can tell how far its anomalies extend."""

from typing import TypedDict

import numpy as np

from defectray.imaging.decode import decode_image, encode_png

_STEP = 0.25  # in score units
_STEPS_BELOW_LEVEL = 8  # lets a threshold fall by 2 after scoring; lower cells are 0, and take almost no space
_MAX_VALUE = 255


class ScoreMap(TypedDict):
    """A pixel value `v` means a score of at most `level + (v - 8) / 4`, and 255 means any higher score."""

    level: float
    png: bytes


def encode_score_map(anomaly_map: np.ndarray, review_threshold: float) -> ScoreMap | None:
    """Return None if no cell is above `review_threshold`, as for most images."""
    if not float(anomaly_map.max()) > review_threshold:
        return None
    values = np.ceil((anomaly_map.astype(np.float64) - review_threshold) / _STEP) + _STEPS_BELOW_LEVEL
    return {"level": review_threshold, "png": encode_png(values.clip(0, _MAX_VALUE).astype(np.uint8))}


def find_cells_above(score_map: ScoreMap, threshold: float) -> np.ndarray:
    """Return bool (rows, columns): the cells that may score above `threshold`."""
    values = decode_image(score_map["png"])[..., 0]
    max_value_below = (threshold - score_map["level"]) / _STEP + _STEPS_BELOW_LEVEL
    return values > min(max_value_below, _MAX_VALUE - 1)
