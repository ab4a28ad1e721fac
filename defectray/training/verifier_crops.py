"""Find the candidates of a training image, and cut the labeled crops that the verifier is fitted on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from defectray.imaging.tiling import Tiling
from defectray.models.layers.candidates import EXCLUDED_SCORE, extract_crops, select_candidates
from defectray.models.verified_defect_map import CANDIDATE_COUNT, CROP_SIZE, locate_candidates
from defectray.synthesis.generic import draw_generic_defect
from defectray.training.cross_validation import CrossValidatedModel
from defectray.training.examples import GOOD_CLASS, Example, sample_mask_point
from defectray.training.methods.normality import compute_cell_features

_TRAINING_CANDIDATE_COUNT = 3  # more than are verified in inference, for more hard negatives
_MAX_MASK_DISTANCE = 12  # pixels from a candidate to the defect that it shows
_GENERIC_DEFECT_PROBABILITY = 0.25  # per good image
_SYNTHETIC_WEIGHT = 0.25


class LabeledCrop(NamedTuple):
    features: Tensor  # (F,)
    class_index: int
    parts: tuple[int, int]  # of its image, and of a synthetic defect's source
    weight: float = 1.0


class TileCandidates(NamedTuple):
    """The candidates of one tile that inference would verify, from a network that did not train on its part."""

    row_index: int
    part: int
    is_defective: bool
    original_pixel_count: int
    proposal_scores: Tensor  # (K,)
    residual_score: float
    features: Tensor  # (K, F)


@dataclass
class VerifierData:
    tiles: list[TileCandidates] = field(default_factory=list)
    crops: list[LabeledCrop] = field(default_factory=list)
    good_distances: list[float] = field(default_factory=list)  # the maximum of each good image's normality map


class _Candidate(NamedTuple):
    score: float
    center: np.ndarray  # (x, y) in the image
    features: Tensor  # (F,)


def collect_verifier_data(model: CrossValidatedModel, example: Example) -> VerifierData:
    rng = np.random.default_rng([example.row_index, example.synthetic])
    parts = (example.part, example.source_part)
    is_defective = example.class_index != GOOD_CLASS
    data = VerifierData()
    candidates: list[_Candidate] = []
    if not example.synthetic:
        for tile, tile_candidates in _find_candidates(model, example):
            data.tiles.append(tile)
            candidates += tile_candidates
        if not is_defective:
            distances = model.model.normality.compute_distances(compute_cell_features(model, example), example.part)
            data.good_distances.append(float(distances.max()))

    features = [candidate.features for candidate in _select_examples_of_class(candidates, example)]
    # The mask of a good image marks a synthetic negative or a false positive.
    if example.packed_mask is not None and not (is_defective and features):
        center = sample_mask_point(example.packed_mask, rng)
        features.append(_compute_crop_features(model, example.pixels, example.brightness, center))
    weight = _SYNTHETIC_WEIGHT if example.synthetic else 1.0
    data.crops += [LabeledCrop(vector, example.class_index, parts, weight) for vector in features]

    if not (is_defective or example.synthetic) and model.model.settings.has_unknown_class:
        vector = _draw_generic_crop(model, example, rng)
        if vector is not None:
            data.crops.append(LabeledCrop(vector, model.spec.defect_class_count, parts, _SYNTHETIC_WEIGHT))
    return data


def _find_candidates(model: CrossValidatedModel, example: Example) -> Iterator[tuple[TileCandidates, list[_Candidate]]]:
    network = model.get_proposer(example.part)
    tiling = Tiling(example.pixels.shape, network.tile_size)
    brightness = torch.tensor([example.brightness])
    for tile, origin in zip(tiling.split_image(example.pixels), tiling.origins, strict=True):
        images = torch.tensor(tile[None])
        proposal_map, _ = network(images, brightness)
        peaks = select_candidates(proposal_map, _TRAINING_CANDIDATE_COUNT)
        locations = locate_candidates(peaks)
        crops = extract_crops(images, locations, CROP_SIZE)
        features = model.model.verifier.compute_features(crops, brightness.expand(len(crops)))
        (scores,) = peaks.scores
        verified = TileCandidates(
            row_index=example.row_index,
            part=example.part,
            is_defective=example.class_index != GOOD_CLASS,
            original_pixel_count=example.original_pixel_count,
            proposal_scores=scores[:CANDIDATE_COUNT],
            residual_score=float(scores[CANDIDATE_COUNT]),
            features=features[:CANDIDATE_COUNT],
        )
        centers = locations[:, [2, 1]].numpy() + origin
        candidates = map(_Candidate, scores.tolist(), centers, features, strict=True)
        yield verified, [candidate for candidate in candidates if candidate.score > EXCLUDED_SCORE]


def _select_examples_of_class(candidates: list[_Candidate], example: Example) -> list[_Candidate]:
    """Crops at random mask pixels would differ from the good crops in more than the defect, and teach less."""
    ranked = sorted(candidates, key=lambda candidate: -candidate.score)
    if example.class_index == GOOD_CLASS:
        return ranked[:_TRAINING_CANDIDATE_COUNT]
    mask = example.mask
    if mask is None:
        return ranked[:1]

    def is_on_defect(candidate: _Candidate) -> bool:
        left, top = np.maximum(candidate.center - _MAX_MASK_DISTANCE, 0)
        right, bottom = candidate.center + _MAX_MASK_DISTANCE
        return bool(mask[top:bottom, left:right].any())

    return list(filter(is_on_defect, ranked))


def _draw_generic_crop(model: CrossValidatedModel, example: Example, rng: np.random.Generator) -> Tensor | None:
    if rng.random() > _GENERIC_DEFECT_PROBABILITY:
        return None
    window = _crop_image(example.pixels, rng.integers(example.size_xy), CROP_SIZE + 32)[0].numpy()
    mask = draw_generic_defect(window, example.brightness, rng)
    if mask is None:
        return None
    center = sample_mask_point(np.packbits(mask, axis=1), rng)
    return _compute_crop_features(model, window, example.brightness, center)


def _compute_crop_features(
    model: CrossValidatedModel, pixels: np.ndarray, brightness: float, center: np.ndarray
) -> Tensor:
    return model.model.verifier.compute_features(_crop_image(pixels, center, CROP_SIZE), torch.tensor([brightness]))[0]


def _crop_image(pixels: np.ndarray, center: np.ndarray, size: int) -> Tensor:
    """Return a batch of one crop around `center` (x, y)."""
    x, y = center.tolist()
    return extract_crops(torch.tensor(pixels[None]), torch.tensor([[0, y, x]]), size)
