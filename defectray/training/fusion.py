"""Learn how much the verifier's evidence counts beside the proposal score, from out-of-fold candidates."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize
from torch import Tensor
from torch.nn import functional

from defectray.models.layers.candidates import EXCLUDED_SCORE
from defectray.models.verified_defect_map import EvidenceFusion

# On a very uniform product, the measured deviations would turn a slight change of appearance into a reject.
_MIN_EVIDENCE_DEVIATIONS = torch.tensor([0.15, 0.03])
_MIN_SCORE_DEVIATION = 0.5
# The weights per standard deviation of each evidence on good candidates, in those deviations of the proposal score.
_PRIOR_WEIGHTS = np.array([1.0, 0.3])
_PRIOR_STRENGTH = 1.0  # in defective parts, so that the prior decides only while there are few
_MAX_WEIGHT = 8.0
_GATE_DECAY = 1 / 3  # each further candidate is verified this much less often; a high one still always is
_MIN_FRACTION_FOR_FURTHER_CANDIDATES = 0.5  # they cost half as much again, and add less than more first candidates
_NOVELTY_BASE_QUANTILE = 0.9  # of the good images' proposal scores: above the gate, and below the review threshold
_NOVELTY_RANGE = 4.0  # in standard deviations of those scores


class OutOfFoldCandidates(NamedTuple):
    """One row per image tile."""

    proposal_scores: Tensor  # (tiles, K)
    evidence: Tensor  # (tiles, K, 2)
    residual_scores: Tensor  # (tiles,)
    image_indices: Tensor  # (tiles,), from 0


def compute_image_scores(fusion: EvidenceFusion, candidates: OutOfFoldCandidates) -> Tensor:
    """Return the score that the model's forward pass gives each image."""
    fused_scores = fusion(candidates.proposal_scores, candidates.evidence)
    tile_scores = torch.maximum(fused_scores.amax(1), candidates.residual_scores)
    image_scores = torch.full((int(candidates.image_indices.max()) + 1,), -torch.inf)
    return image_scores.scatter_reduce(0, candidates.image_indices, tile_scores, "amax")


def fit_fusion(
    fusion: EvidenceFusion,
    candidates: OutOfFoldCandidates,
    is_defective: Tensor,
    defective_part_count: int,
    verified_fraction: float = 1.0,
) -> None:
    """Minimize the class-balanced logistic loss of the image scores. `is_defective` has one element per image.

    The gates are set so that `verified_fraction` of the good tiles' first candidates are verified. With a low
    fraction, no further candidate is.
    """
    fusion.weights.zero_()
    proposal_image_scores = compute_image_scores(fusion, candidates)
    good_image_scores = proposal_image_scores[~is_defective]
    score_center = good_image_scores.median()
    score_deviation = float(good_image_scores.std(correction=0).clamp(min=_MIN_SCORE_DEVIATION))
    is_good_tile = ~is_defective[candidates.image_indices]
    for rank, good_scores in enumerate(candidates.proposal_scores[is_good_tile].T):
        fusion.gates[rank] = good_scores.quantile(1 - verified_fraction * _GATE_DECAY**rank)
    if verified_fraction < _MIN_FRACTION_FOR_FURTHER_CANDIDATES:
        fusion.gates[1:] = -EXCLUDED_SCORE
    fusion.novelty_base.fill_(good_image_scores.quantile(_NOVELTY_BASE_QUANTILE))
    fusion.novelty_range.fill_(_NOVELTY_RANGE * score_deviation)

    good_evidence = candidates.evidence[is_good_tile, 0]  # of each tile's first candidate
    is_verified = candidates.proposal_scores[is_good_tile, 0] >= fusion.gates[0]
    fusion.centers.copy_(good_evidence[is_verified].median(0).values)
    evidence_deviations = good_evidence.std(0, correction=0).maximum(_MIN_EVIDENCE_DEVIATIONS)

    def set_weights(relative_weights: np.ndarray) -> None:
        fusion.weights.copy_(torch.tensor(relative_weights) * score_deviation / evidence_deviations)

    def compute_loss(parameters: np.ndarray) -> float:
        relative_weights = parameters[:2]
        log_scale, bias = parameters[2:]
        set_weights(relative_weights)
        scores = compute_image_scores(fusion, candidates).double() - score_center
        logits = np.exp(log_scale) * scores / score_deviation + bias
        loss = functional.softplus(logits[~is_defective]).mean() + functional.softplus(-logits[is_defective]).mean()
        distance_to_prior = np.square(np.log((relative_weights + 0.2) / (_PRIOR_WEIGHTS + 0.2))).sum()
        return float(loss) + _PRIOR_STRENGTH * distance_to_prior / (2 * defective_part_count)

    relative_weights = _PRIOR_WEIGHTS
    if defective_part_count:
        bounds = [(0, _MAX_WEIGHT), (0, _MAX_WEIGHT), (-5, 1), (-20, 20)]
        start = np.array([*_PRIOR_WEIGHTS, -0.5, -1.0])
        relative_weights = optimize.minimize(compute_loss, start, method="Nelder-Mead", bounds=bounds).x[:2]
    set_weights(relative_weights)
