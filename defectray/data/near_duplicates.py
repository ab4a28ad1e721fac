"""Find images of one part, such as several exposures, without comparing all pairs.

Candidate pairs are nearest neighbors by thumbnail or by texture spectrum. A pair is a near-duplicate if the phase
correlation of its fine texture clearly exceeds that of other pairs in the same dataset. A second pass finds copies
that are mirrored, or rotated by a multiple of 90 degrees.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import scipy  # loads a submodule on first use, which most workers never reach

from defectray.data.nearest_neighbors import find_nearest_neighbors
from defectray.imaging.preprocess import convert_channels

_THUMBNAIL_SIZE = 16
_TEXTURE_SIZE = 64
_FREQUENCY_COUNT = 16  # lowest frequencies per axis in the spectral features
_CANDIDATE_COUNT = 9  # per image, by thumbnail and again by spectrum
_THUMBNAIL_NEIGHBOR_COUNT = 32
_DISTANT_NEIGHBOR_COUNT = 3  # the last thumbnail neighbors: the same product, but another part
_RANDOM_PAIR_COUNT = 400
_RANDOM_PAIR_FACTOR = 1.25  # a match must exceed each baseline correlation by its factor
_DISTANT_NEIGHBOR_FACTOR = 1.6
_MIN_THRESHOLD = 0.11  # unrelated textures of `_TEXTURE_SIZE` peak near 0.06
_MAX_THRESHOLD = 0.95
_MIN_CHAIN_LENGTH = 16  # images
_MAX_CHAIN_DEGREE = 4.5  # mean matches per image
_MIN_CHAIN_CONFIDENCE = 2.0  # overlapping frames of one strip form a chain too, but match strongly
_TRANSFORMED_CANDIDATE_COUNT = 4
_MIN_TRANSFORMED_CORRELATION = 0.5
_PAIR_BATCH_SIZE = 64
_IMAGE_BATCH_SIZE = 1024
_HANN_WINDOW = np.hanning(_TEXTURE_SIZE + 2)[1:-1]
_FFT_WINDOW = np.sqrt(np.outer(_HANN_WINDOW, _HANN_WINDOW)).astype(np.float32)

type CorrelationFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Signature(NamedTuple):
    thumbnail: bytes  # float16: the normalized log thumbnail, then the log aspect ratio
    texture: bytes  # packed signs of the high-pass detail in two views: the center crop, then the whole image


def compute_signature(pixels: np.ndarray) -> Signature:
    gray = convert_channels(pixels, 1)[..., 0]
    height, width = gray.shape
    interpolation = cv2.INTER_AREA if min(height, width) > _TEXTURE_SIZE else cv2.INTER_LINEAR
    whole_view = cv2.resize(gray, (_TEXTURE_SIZE, _TEXTURE_SIZE), interpolation=interpolation).astype(np.float32)
    center_view = _extract_center_view(gray)  # unlike `whole_view`, it keeps its scale when the image is cropped
    detail_signs = [view > cv2.GaussianBlur(view, (0, 0), 1.0) + 1e-3 for view in (center_view, whole_view)]

    log_aspect_ratio = 2 * math.log(width / height)
    thumbnail = np.concatenate([_compute_thumbnail(whole_view), log_aspect_ratio], axis=None, dtype=np.float16)
    return Signature(thumbnail.tobytes(), np.packbits(detail_signs).tobytes())


def find_near_duplicates(signatures: Sequence[Signature], correlate: CorrelationFunction | None = None) -> np.ndarray:
    """Return (pair_count, 2) indices into `signatures`, most confident first.

    `correlate` replaces `correlate_textures` for the candidate pairs, so that a caller can parallelize it.
    """
    image_count = len(signatures)
    if image_count < 2:
        return np.empty((0, 2), int)
    thumbnails = _stack_buffers([signature.thumbnail for signature in signatures], np.float16)
    textures = _stack_buffers([signature.texture for signature in signatures], np.uint8)
    rng = np.random.default_rng(0)

    neighbors = _find_candidates(thumbnails, textures, rng)  # (image_count, neighbor_count)
    image_indices = np.arange(image_count).repeat(neighbors.shape[1])
    directed_pairs = np.column_stack([image_indices, neighbors.ravel()])
    pairs, pair_indices = np.unique(np.sort(directed_pairs), axis=0, return_inverse=True)
    correlations = (correlate or correlate_textures)(textures, pairs)  # (pair_count, view_count)

    # Fixtures and sensor noise correlate unrelated images, so the threshold adapts to two baselines from the data.
    random_baseline = _compute_random_baseline(textures, rng)  # (view_count,)
    distant_pair_indices = pair_indices.reshape(neighbors.shape)[:, -_DISTANT_NEIGHBOR_COUNT:]
    image_baselines = np.median(correlations[distant_pair_indices], axis=1)  # (image_count, view_count)
    pair_baselines = image_baselines[pairs].max(axis=1)  # (pair_count, view_count)
    thresholds = np.maximum(_RANDOM_PAIR_FACTOR * random_baseline, _DISTANT_NEIGHBOR_FACTOR * pair_baselines)
    thresholds = thresholds.clip(_MIN_THRESHOLD, _MAX_THRESHOLD)

    confidence = (correlations / thresholds).max(axis=1)  # (pair_count,)
    is_match = confidence > 1
    is_match[is_match] = ~_is_in_chain(pairs[is_match], image_count) | (confidence[is_match] > _MIN_CHAIN_CONFIDENCE)
    matched_pairs = pairs[is_match][np.argsort(-confidence[is_match], kind="stable")]
    # Where unrelated images correlate strongly, so do the mirror images of a symmetric fixture.
    min_correlation = np.clip(
        _DISTANT_NEIGHBOR_FACTOR * random_baseline[1], _MIN_TRANSFORMED_CORRELATION, _MAX_THRESHOLD
    )
    return np.vstack([matched_pairs, _find_transformed_copies(thumbnails, textures, min_correlation, rng)])


def correlate_textures(textures: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the phase correlation peaks, from 0 to 1, as (pair_count, view_count). `pairs` indexes `textures`."""
    peaks = []
    for start in range(0, len(pairs), _PAIR_BATCH_SIZE):
        image_indices, batch_indices = np.unique(pairs[start : start + _PAIR_BATCH_SIZE], return_inverse=True)
        spectra = _compute_spectra(textures[image_indices])
        spectra *= 1 / (np.abs(spectra) + 1e-3)
        first_indices, second_indices = batch_indices.reshape(-1, 2).T
        correlation_maps = scipy.fft.irfft2(spectra[first_indices] * spectra[second_indices].conj())
        peaks.append(correlation_maps.max(axis=(2, 3)))
    return np.concatenate(peaks)


def _is_in_chain(pairs: np.ndarray, image_count: int) -> np.ndarray:
    """Return whether each pair is in a large, sparse component of the graph.

    The views of one part all match each other. Identical parts in varying poses match only the most similar poses.
    """
    graph = scipy.sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (image_count, image_count))
    _, components = scipy.sparse.csgraph.connected_components(graph, directed=False)
    pair_components = components[pairs[:, 0]]
    image_counts = np.bincount(components)[pair_components]
    mean_degrees = 2 * np.bincount(pair_components)[pair_components] / image_counts
    return (image_counts >= _MIN_CHAIN_LENGTH) & (mean_degrees < _MAX_CHAIN_DEGREE)


def _find_transformed_copies(
    thumbnails: np.ndarray, textures: np.ndarray, min_correlation: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the (pair_count, 2) pairs whose whole views match after a mirroring or a right-angle rotation."""
    # Sorting the pixels that the transforms exchange makes the thumbnail invariant to them.
    positions = np.arange(_THUMBNAIL_SIZE**2).reshape(1, _THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
    orbits = np.unique(np.sort(_apply_transforms(positions)[0].reshape(8, -1).T), axis=0)  # (orbit_count, 8)
    features = np.sort(thumbnails[:, orbits].astype(np.float32)).reshape(len(thumbnails), -1)
    neighbors = find_nearest_neighbors(features, _TRANSFORMED_CANDIDATE_COUNT, rng)
    image_indices = np.arange(len(neighbors)).repeat(neighbors.shape[1])
    pairs = np.unique(np.sort(np.column_stack([image_indices, neighbors.ravel()])), axis=0)

    whole_views = textures[:, textures.shape[1] // 2 :]
    matched_pairs = [np.empty((0, 2), int)]
    for batch in np.array_split(pairs, len(pairs) // _IMAGE_BATCH_SIZE + 1):
        first_views = whole_views[batch[:, 0]]
        second_signs = np.unpackbits(whole_views[batch[:, 1]], axis=1).reshape(-1, _TEXTURE_SIZE, _TEXTURE_SIZE)
        transformed_views = np.packbits(_apply_transforms(second_signs).reshape(len(batch), 8, -1), axis=2)
        distances = np.bitwise_count(transformed_views ^ first_views[:, None]).sum(axis=2)  # (batch_size, 8)
        (rows,) = np.nonzero(2 * distances.min(axis=1) < distances[:, 0])  # far closer than without a transform
        if len(rows):
            views = np.vstack([first_views[rows], transformed_views[rows, distances[rows].argmin(axis=1)]])
            correlations = correlate_textures(views, np.arange(len(views)).reshape(2, -1).T)[:, 0]
            matched_pairs.append(batch[rows[correlations > min_correlation]])
    return np.vstack(matched_pairs)


def _apply_transforms(views: np.ndarray) -> np.ndarray:
    """Return (view_count, 8, size, size): every rotation and mirroring of square `views`, the identity first."""
    return np.stack([np.rot90(view, turns, (1, 2)) for view in (views, views[..., ::-1]) for turns in range(4)], axis=1)


def _compute_thumbnail(view: np.ndarray) -> np.ndarray:
    """Return a flat, zero-mean, unit-norm thumbnail. The logarithm makes it invariant to exposure."""
    thumbnail = cv2.resize(view, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    log_thumbnail = np.log(thumbnail + 0.04 * thumbnail.mean() + 1e-3).ravel()
    centered = log_thumbnail - log_thumbnail.mean()
    return centered / (np.linalg.norm(centered) + 1e-6)


def _extract_center_view(gray: np.ndarray) -> np.ndarray:
    height, width = gray.shape
    # The scale is quantized, so that two slightly different crops of one image get the same scale.
    scale_exponent = max(1, math.floor(math.log(math.sqrt(gray.size) / 50, 4)))
    crop_size = _TEXTURE_SIZE * 2**scale_exponent
    top = max((height - crop_size) // 2, 0)
    left = max((width - crop_size) // 2, 0)
    crop = gray[top : top + crop_size, left : left + crop_size].astype(np.float32)
    padded = cv2.copyMakeBorder(crop, 0, crop_size - crop.shape[0], 0, crop_size - crop.shape[1], cv2.BORDER_REPLICATE)
    return cv2.resize(padded, (_TEXTURE_SIZE, _TEXTURE_SIZE), interpolation=cv2.INTER_AREA)


def _stack_buffers(buffers: list[bytes], dtype: type[np.generic]) -> np.ndarray:
    return np.frombuffer(b"".join(buffers), dtype).reshape(len(buffers), -1)


def _find_candidates(thumbnails: np.ndarray, textures: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each image's nearest neighbors by thumbnail and by spectrum, followed by its distant neighbors."""
    thumbnail_neighbors = find_nearest_neighbors(thumbnails.astype(np.float32), _THUMBNAIL_NEIGHBOR_COUNT, rng)
    spectral_neighbors = find_nearest_neighbors(_compute_spectral_features(textures), _CANDIDATE_COUNT, rng)
    distant_neighbors = thumbnail_neighbors[:, -_DISTANT_NEIGHBOR_COUNT:]
    return np.hstack([thumbnail_neighbors[:, :_CANDIDATE_COUNT], spectral_neighbors, distant_neighbors])


def _compute_random_baseline(textures: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    image_count = len(textures)
    first_indices = rng.integers(image_count, size=_RANDOM_PAIR_COUNT)
    second_indices = (first_indices + rng.integers(1, image_count, _RANDOM_PAIR_COUNT)) % image_count
    correlations = correlate_textures(textures, np.column_stack([first_indices, second_indices]))
    quantile = 0.9 if image_count > 100 else 0.75  # in a small dataset, more random pairs are true matches
    return np.quantile(correlations, quantile, axis=0)


def _compute_spectra(textures: np.ndarray) -> np.ndarray:
    """Return complex spectra of shape (image_count, view_count, _TEXTURE_SIZE, _TEXTURE_SIZE // 2 + 1)."""
    signs = np.unpackbits(textures, axis=1).reshape(len(textures), -1, _TEXTURE_SIZE, _TEXTURE_SIZE).astype(np.float32)
    return scipy.fft.rfft2((signs - signs.mean(axis=(2, 3), keepdims=True)) * _FFT_WINDOW)


def _compute_spectral_features(textures: np.ndarray) -> np.ndarray:
    """Return the center view's low-frequency magnitudes, which are shift-invariant, standardized over the dataset."""
    center_textures = textures[:, : textures.shape[1] // 2]
    row_frequencies = np.arange(-_FREQUENCY_COUNT, _FREQUENCY_COUNT)
    magnitudes = []
    for batch in np.array_split(center_textures, len(textures) // _IMAGE_BATCH_SIZE + 1):
        low_frequencies = _compute_spectra(batch)[:, 0, row_frequencies, :_FREQUENCY_COUNT]
        magnitudes.append(np.abs(low_frequencies).reshape(len(batch), -1))
    features = np.vstack(magnitudes)  # (image_count, 2 * _FREQUENCY_COUNT**2)
    features -= features.mean(axis=0)
    features /= features.std(axis=0) + 1e-6
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-6
    return features
