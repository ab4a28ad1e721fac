"""Fit the verifier on out-of-fold candidates and synthetic defects, and then the fusion of all scores."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from defectray.core.progress import log
from defectray.models.base import DefectModel
from defectray.models.verified_defect_map import EvidenceFusion, stack_evidence
from defectray.training.coreset import FeatureShard
from defectray.training.cross_validation import CrossValidatedModel
from defectray.training.examples import GOOD_CLASS, Example
from defectray.training.fusion import OutOfFoldCandidates, compute_image_scores, fit_fusion
from defectray.training.kernel_ridge import fit_kernel_basis, solve_kernel_ridge
from defectray.training.methods.memory_bank import fill_memory_bank
from defectray.training.methods.normality import fit_normality_scale
from defectray.training.stages import FitStage, OutOfFoldScores
from defectray.training.verifier_crops import LabeledCrop, TileCandidates, VerifierData, collect_verifier_data

_BANK_SIZE = 512
# A verification takes twice as long as everything else on a small image. Below this many pixels in the original, a
# proportional fraction of the images is verified.
_MIN_PIXELS_FOR_FULL_VERIFICATION = 330_000
_MIN_VERIFIED_FRACTION = 0.3
_MAX_CROPS = 8000  # the kernel matrix is quadratic in this


class VerifierFitting(FitStage[CrossValidatedModel, VerifierData]):
    description = "Computing verifier features"
    max_images = 2000
    max_synthetic_examples = 300

    @classmethod
    def applies_to(cls, model: DefectModel) -> bool:
        return isinstance(model, CrossValidatedModel)

    def summarize(self, examples: Sequence[Example]) -> VerifierData:
        return reduce(self.merge, (collect_verifier_data(self.model, example) for example in examples))

    def merge(self, first: VerifierData, second: VerifierData) -> VerifierData:
        return VerifierData(
            first.tiles + second.tiles, first.crops + second.crops, first.good_distances + second.good_distances
        )

    def finalize(self, summary: VerifierData) -> OutOfFoldScores:
        fit_normality_scale(self.model.model.normality, summary.good_distances)
        tiles = summary.tiles
        crops = summary.crops[:: math.ceil(len(summary.crops) / _MAX_CROPS)]
        evidence = stack_evidence(self._fit_classifier(crops, tiles), self._fit_bank(crops, tiles))
        return self._fit_fusion(tiles, evidence)

    def _fit_classifier(self, crops: list[LabeledCrop], tiles: list[TileCandidates]) -> Tensor:
        """Fit on all crops. Return each candidate's estimates (tiles, K, classes) from a fit without its fold."""
        classifier = self.model.model.verifier.classifier
        class_count = classifier.coefficients.shape[1]
        features = torch.stack([crop.features for crop in crops])
        classes = torch.tensor([crop.class_index for crop in crops])
        weights = _balance_weights(torch.tensor([crop.weight for crop in crops]), classes)
        fit_kernel_basis(classifier, features)
        kernel = classifier.compute_kernel(features)

        crop_folds = torch.tensor([[self.model.get_fold(part) for part in crop.parts] for crop in crops])
        tile_folds = torch.tensor([self.model.get_fold(tile.part) for tile in tiles])
        tile_features = torch.stack([tile.features for tile in tiles])
        estimates = torch.zeros(*tile_features.shape[:2], class_count)
        for fold in tile_folds.unique().tolist():
            fold_weights = weights * (crop_folds != fold).all(1)
            classifier.coefficients = solve_kernel_ridge(kernel, classes, fold_weights, class_count)
            fold_features = tile_features[tile_folds == fold]
            estimates[tile_folds == fold] = classifier(fold_features.flatten(0, 1)).unflatten(
                0, fold_features.shape[:2]
            )
        classifier.coefficients = solve_kernel_ridge(kernel, classes, weights, class_count)
        return estimates

    def _fit_bank(self, crops: list[LabeledCrop], tiles: list[TileCandidates]) -> Tensor:
        """Fill the bank, and return each candidate's distance (tiles, K) to the entries of other parts."""
        verifier = self.model.model.verifier
        good_crops = [crop for crop in crops if crop.class_index == GOOD_CLASS]
        vectors = verifier.compute_bank_vectors(torch.stack([crop.features for crop in good_crops]))
        parts = np.array([crop.parts[0] for crop in good_crops])
        fill_memory_bank(verifier.bank, FeatureShard(vectors.numpy(), parts), _BANK_SIZE)
        distances = [verifier.bank(verifier.compute_bank_vectors(tile.features), tile.part) for tile in tiles]
        return torch.stack(distances).sqrt()

    def _fit_fusion(self, tiles: list[TileCandidates], evidence: Tensor) -> OutOfFoldScores:
        from sklearn.metrics import roc_auc_score

        fusion = self.model.model.fusion
        row_indices, first_tiles, image_indices = np.unique(
            [tile.row_index for tile in tiles], return_index=True, return_inverse=True
        )
        candidates = OutOfFoldCandidates(
            proposal_scores=torch.stack([tile.proposal_scores for tile in tiles]),
            evidence=evidence,
            residual_scores=torch.tensor([tile.residual_score for tile in tiles]),
            image_indices=torch.tensor(image_indices),
        )
        is_defective = torch.tensor([tiles[index].is_defective for index in first_tiles])
        defective_part_count = len({tile.part for tile in tiles if tile.is_defective})
        pixel_count = float(np.median([tile.original_pixel_count for tile in tiles]))
        verified_fraction = min(max(pixel_count / _MIN_PIXELS_FOR_FULL_VERIFICATION, _MIN_VERIFIED_FRACTION), 1)
        fit_fusion(fusion, candidates, is_defective, defective_part_count, verified_fraction)
        scores = compute_image_scores(fusion, candidates)
        if is_defective.any():
            proposal_auroc = roc_auc_score(is_defective, compute_image_scores(EvidenceFusion(), candidates))
            fused_auroc = roc_auc_score(is_defective, scores)
            log.info(f"Out-of-fold AUROC: {proposal_auroc:.3f} from the proposals, {fused_auroc:.3f} with the verifier")
        return dict(zip(row_indices[~is_defective.numpy()].tolist(), scores[~is_defective].tolist(), strict=True))


def _balance_weights(weights: Tensor, classes: Tensor) -> Tensor:
    """Give the good crops and the defective crops the same total weight."""
    sides = (classes != GOOD_CLASS).long()
    return weights * len(weights) / (2 * sides.bincount(weights)[sides])
