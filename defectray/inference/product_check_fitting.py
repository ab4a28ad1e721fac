"""Fit a `ProductCheck` to real images of a product. Every margin grows as the number of parts falls."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from defectray.imaging.texture import FEATURE_COUNT, compute_features
from defectray.inference.product_check import (
    MATRIX_DTYPE,
    MAX_GRAY_COLORFULNESS,
    ColorMode,
    ImageDescriptor,
    ProductCheck,
    SizeRange,
)

_MAX_REFERENCES = 256
_STAIN_GAIN_RANGES = ((0.0, 0.4), (0.4, 0.7), (0.7, 0.95), (1.05, 1.5))
_MAX_UNIFORM_DEVIATION = 0.15  # of the median feature, in log units
_FOLD_COUNT = 10
_WHITENING_SCALE = 0.1  # directions with a larger standard deviation, in log units, are shrunk toward it
_DISTANCE_QUANTILE = 0.995  # of the out-of-fold distances
_DISTANCE_FACTOR = 1.1
_DISTANCE_FACTOR_SLOPE = 3.0  # divided by the square root of the part count
_TAIL_EXPONENT = 0.15  # of the ratio of that quantile to the median; a heavy tail needs a wider margin
_TAIL_FACTOR_SLOPE = 12.0  # divided by the part count
_NEIGHBOR_COUNT = 16  # of a reference, for its spacing
_MIN_MAX_DISTANCE = 0.45  # leaves room for unseen defects and slight camera drift on a very uniform product
_MIN_MAX_DISTANCE_SLOPE = 15.0  # divided by the part count
_MIN_DISTANCE = 1e-6  # prevents a division by zero for identical images
_MIN_FIXED_SIZE_PARTS = 3
_SIZE_MARGIN = 0.05  # in log units
_SIZE_MARGIN_SLOPE = 3.0  # divided by the part count
_MAX_SIZE_MARGIN = math.log(3)


def compute_stained_features(pixels: np.ndarray) -> np.ndarray:
    """Return the features of copies of `pixels` with one large stain each: rectangles, ellipses and a rough patch.

    Without them, a very uniform product with a large, unseen defect would be out of range instead of rejected.
    """
    rng = np.random.default_rng(zlib.crc32(pixels.tobytes()))
    shape = np.array(pixels.shape[:2])

    def draw_stain(
        max_side_fraction: float, gain_range: tuple[float, float], roughness: float = 0, is_ellipse: bool = False
    ) -> np.ndarray:
        height, width = np.ceil(shape * rng.uniform(0.15, max_side_fraction, 2)).astype(int)
        top, left = rng.integers(shape - (height, width) + 1)
        gains: np.ndarray = np.full((height, width), rng.uniform(*gain_range))
        if roughness:
            gains += rng.uniform(-roughness, roughness, gains.shape)
        if is_ellipse:  # a rectangle has no oblique edge, and so no mixed second difference
            gains[np.hypot(np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width)) > 1] = 1
        stained = pixels.copy()
        region = stained[top : top + height, left : left + width]
        region[:] = np.clip(np.rint(region * gains[..., None]), 0, 255)
        return stained

    stained_images = [draw_stain(0.85, gain_range) for gain_range in _STAIN_GAIN_RANGES]
    stained_images.append(draw_stain(0.45, (0.7, 1.1), roughness=rng.uniform(0.1, 0.6)))
    stained_images += [draw_stain(0.6, gain_range, is_ellipse=True) for gain_range in _STAIN_GAIN_RANGES]
    return np.array([compute_features(image) for image in stained_images])


def fit_product_check(
    images: Sequence[ImageDescriptor], part_ids: Sequence[str], stained_features: Sequence[np.ndarray] = ()
) -> ProductCheck:
    """The result accepts all of `images`. The other arguments have one element per image.

    `stained_features` come from `compute_stained_features`. They add references, and do not affect the others' limits.
    """
    _, part_indices = np.unique(part_ids, return_inverse=True)
    part_count = int(part_indices.max()) + 1
    features = np.array([image.features for image in images])
    projection, references = _fit_references(features)
    points = features @ projection
    is_uniform = np.median(features.std(axis=0)) <= _MAX_UNIFORM_DEVIATION
    min_limit = _MIN_MAX_DISTANCE * (int(is_uniform) + _MIN_MAX_DISTANCE_SLOPE / part_count)
    max_limit, limit_per_spacing = _estimate_limits(features, part_indices, part_count)
    distances = _compute_distances(points, references)  # (images, references)
    if stained_features:
        # A varied product gets only the rectangles, because the other copies would admit images of plain noise.
        copy_features = np.vstack(
            [rows if is_uniform else rows[: len(_STAIN_GAIN_RANGES)] for rows in stained_features]
        )
        references = np.vstack([references, _select_references(copy_features @ projection)])
    # One limit for all references would be set by the rarest images, and admit other products near the common ones.
    limits = np.maximum(np.minimum(limit_per_spacing * _compute_spacings(references, points), max_limit), min_limit)
    np.maximum.at(limits, distances.argmin(axis=1), _DISTANCE_FACTOR * distances.min(axis=1))
    return ProductCheck(
        size_ranges=(_fit_size_range(images, part_count),),
        color_mode=_fit_color_mode(images),
        max_distance=float(limits.max()),
        projection_data=_serialize_matrix(projection),
        reference_data=_serialize_matrix(references),
        scale_data=_serialize_matrix(limits / limits.max()),
    )


def extend_product_check(check: ProductCheck, images: Sequence[ImageDescriptor]) -> ProductCheck:
    """Return a check that accepts `images` and everything that `check` does. It equals `check` if that suffices.

    A new fit to a small sample would refuse valid images, or have margins that admit other products.
    """
    if other_sizes := [image for image in images if not check.accepts_size(image.height, image.width)]:
        check = replace(check, size_ranges=(*check.size_ranges, _fit_size_range(other_sizes, math.inf)))
    if not all(check.accepts_color(image.colorfulness) for image in images):
        check = replace(check, color_mode="any")
    if outliers := [image.features for image in images if check.compute_distance(image.features) > check.max_distance]:
        references = _select_references(np.array(outliers) @ check.projection)
        check = replace(
            check,
            reference_data=check.reference_data + _serialize_matrix(references),
            scale_data=_serialize_matrix(np.append(check.scales, np.ones(len(references)))),
        )
    return check


def _fit_size_range(images: Sequence[ImageDescriptor], part_count: float) -> SizeRange:
    sizes = np.array([(image.height, image.width) for image in images])
    min_size = sizes.min(axis=0)
    max_size = sizes.max(axis=0)
    if part_count < _MIN_FIXED_SIZE_PARTS or (min_size != max_size).any():
        margins = _SIZE_MARGIN + _SIZE_MARGIN_SLOPE * (1 + np.log(max_size / min_size)) / part_count
        factors = np.exp(np.minimum(margins, _MAX_SIZE_MARGIN))
        min_size = np.floor(min_size / factors)
        max_size = np.ceil(max_size * factors)
    return SizeRange(int(min_size[0]), int(max_size[0]), int(min_size[1]), int(max_size[1]))


def _fit_color_mode(images: Sequence[ImageDescriptor]) -> ColorMode:
    """A nearly gray product is in neither mode, since its images could fall on either side of a limit."""
    colorfulness = [image.colorfulness for image in images]
    if max(colorfulness) <= MAX_GRAY_COLORFULNESS / 2:
        return "gray"
    return "color" if min(colorfulness) > MAX_GRAY_COLORFULNESS else "any"


def _estimate_limits(features: np.ndarray, part_indices: np.ndarray, part_count: int) -> tuple[float, float]:
    """Return the limits of the distance to a reference, and of that distance divided by the reference's spacing.

    Cross-validates by part, because the views of one part are closer to each other than to a new part.
    """
    if part_count == 1:
        return 0.0, 0.0
    folds = part_indices % _FOLD_COUNT
    distances = np.empty(len(features))
    relative_distances = np.empty(len(features))
    for fold in np.unique(folds):
        is_held_out = folds == fold
        projection, references = _fit_references(features[~is_held_out])
        fold_distances = _compute_distances(features[is_held_out] @ projection, references)
        spacings = _compute_spacings(references, features[~is_held_out] @ projection)
        distances[is_held_out] = fold_distances.min(axis=1)
        relative_distances[is_held_out] = (fold_distances / spacings).min(axis=1)
    median, quantile = np.maximum(np.quantile(distances, [0.5, _DISTANCE_QUANTILE]), _MIN_DISTANCE)
    factor = _DISTANCE_FACTOR + _DISTANCE_FACTOR_SLOPE / math.sqrt(part_count)
    tail_factor = (quantile / median) ** _TAIL_EXPONENT * (1 + _TAIL_FACTOR_SLOPE / part_count)
    relative_quantile = np.quantile(relative_distances, _DISTANCE_QUANTILE)
    return float(min(factor, tail_factor) * quantile), float(factor * relative_quantile)


def _compute_spacings(references: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the square root of each reference's mean distance to its nearest `points`. The root damps its noise."""
    nearest_distances = np.sort(_compute_distances(points, references), axis=0)[:_NEIGHBOR_COUNT]
    return np.sqrt(np.maximum(nearest_distances.mean(axis=0), _MIN_DISTANCE))


def _fit_references(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a regularized whitening matrix, and the projected features of representative images."""
    covariance = np.cov(features, rowvar=False, bias=True) if len(features) > 1 else 0.0
    cholesky_factor = np.linalg.cholesky(covariance / _WHITENING_SCALE**2 + np.eye(FEATURE_COUNT))
    projection = np.linalg.inv(cholesky_factor).T
    return projection, _select_references(features @ projection)


def _select_references(points: np.ndarray) -> np.ndarray:
    """Farthest-point sampling, which keeps rare appearances."""
    if len(points) <= _MAX_REFERENCES:
        return points
    indices = [0]
    distances = np.full(len(points), np.inf)
    while len(indices) < _MAX_REFERENCES:
        np.minimum(distances, np.linalg.norm(points - points[indices[-1]], axis=1), out=distances)
        indices.append(int(distances.argmax()))
    return points[indices]


def _compute_distances(points: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return (points, references)."""
    squared_norms = np.square(points).sum(axis=1)[:, None] + np.square(references).sum(axis=1)
    return np.sqrt(np.maximum(squared_norms - 2 * points @ references.T, 0))


def _serialize_matrix(matrix: np.ndarray) -> bytes:
    return matrix.astype(MATRIX_DTYPE).tobytes()
