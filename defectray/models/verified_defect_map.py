"""`defect-map` with a verifier. The network and a normality map propose, and DINOv2 rescores the highest candidates."""

from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from defectray.models.base import DefectModel, normalize_images
from defectray.models.defect_map import OUTPUT_STRIDE, DefectMap, DefectMapSettings
from defectray.models.encoders import DINOV2_INPUT_SCALE, Encoder
from defectray.models.layers.candidates import EXCLUDED_SCORE, Candidates, extract_crops, rescore_map, select_candidates
from defectray.models.layers.kernel_classifier import KernelClassifier
from defectray.models.layers.memory_bank import MemoryBank
from defectray.models.layers.normality import NormalityMap
from defectray.models.pretrained import MEMORY_BACKBONE

CANDIDATE_COUNT = 2  # per image or tile
CROP_SIZE = 96
_ENCODER_INPUT_SIZE = 112  # 7x7 patches
_ENCODER_BLOCKS = (2, 4, 6)
_CENTER_PATCHES = slice(2, 5)
_GATE_WIDTH = 0.5  # in log-odds; evidence fades in above the gate, so that a score is continuous in the proposal score
_CLASS_VOTE_WEIGHT = 30.0  # converts the verifier's class estimates to logits; it names defects better than the map
_UNKNOWN_VOTE = 10.0  # in logits, for a cell that only the normality map proposes
_DEFECT_RADIUS = 8  # map cells; a defect's features are unusual up to this distance from it
_SUPPRESSION_SLOPE = 10.0


class CropVerifier(nn.Module):
    """Classifies a crop, and measures its distance to the nearest good crop."""

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__()
        self.encoder = Encoder(MEMORY_BACKBONE, channels)
        self.encoder.select_blocks(_ENCODER_BLOCKS)
        self._center_feature_count = sum(level.channels for level in self.encoder.levels)
        self.classifier = KernelClassifier(2 * self._center_feature_count, class_count)
        self.bank = MemoryBank(self._center_feature_count)

    def compute_features(self, crops: Tensor, brightness: Tensor) -> Tensor:
        """Map uint8 crops (M, 96, 96, C) to (M, F): the mean of the central patches, then the mean of all patches."""
        # Relative to a mostly dark image, a crop of the part would be far outside the encoder's input range.
        brightness = torch.maximum(brightness, crops.float().mean((1, 2, 3)))
        pixels = DINOV2_INPUT_SCALE * normalize_images(crops, brightness)
        pixels = functional.interpolate(pixels, (_ENCODER_INPUT_SIZE, _ENCODER_INPUT_SIZE), mode="bilinear")
        patches = torch.cat(self.encoder(pixels.to(next(self.parameters()).dtype)), 1)  # (M, F / 2, 7, 7)
        return torch.cat([patches[:, :, _CENTER_PATCHES, _CENTER_PATCHES].mean((2, 3)), patches.mean((2, 3))], 1)

    def compute_bank_vectors(self, features: Tensor) -> Tensor:
        return functional.normalize(features[:, : self._center_feature_count].float(), dim=1)

    def forward(self, crops: Tensor, brightness: Tensor) -> Tensor:
        """Return (M, 1 + classes): the distance to the bank, then the class estimates with `good` first."""
        features = self.compute_features(crops, brightness)
        distances = self.bank(self.compute_bank_vectors(features)).sqrt()
        return torch.cat([distances[:, None], self.classifier(features)], 1)


def stack_evidence(class_estimates: Tensor, distances: Tensor) -> Tensor:
    """Stack the defect margin of `class_estimates` (..., classes) and the bank `distances` (...) as (..., 2)."""
    return torch.stack([class_estimates[..., 1:].sum(-1) - class_estimates[..., 0], distances], -1)


class EvidenceFusion(nn.Module):
    """Adds the verifier's evidence to a proposal score. A typical good candidate has zero evidence."""

    gates: Tensor  # (K,); a candidate is verified only if its proposal score is above the gate of its rank
    centers: Tensor  # (2,), of the defect margin and of the bank distance
    weights: Tensor  # (2,)
    novelty_base: Tensor  # the proposal score of a cell that is as unusual as the most unusual good image
    novelty_range: Tensor  # a more unusual cell scores up to this much higher

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("gates", torch.zeros(CANDIDATE_COUNT))
        self.register_buffer("centers", torch.zeros(2))
        self.register_buffer("weights", torch.zeros(2))
        self.register_buffer("novelty_base", torch.tensor(EXCLUDED_SCORE))
        self.register_buffer("novelty_range", torch.zeros(()))

    def convert_novelty(self, novelty: Tensor) -> Tensor:
        """Map the output of `NormalityMap` to proposal scores. They saturate, so that the verifier decides."""
        return self.novelty_base + self.novelty_range * novelty / (1 + novelty.relu())

    def compute_gate_factors(self, proposal_scores: Tensor) -> Tensor:
        return ((proposal_scores - self.gates) / _GATE_WIDTH).clamp(0, 1)

    def forward(self, proposal_scores: Tensor, evidence: Tensor) -> Tensor:
        """Map proposal scores (..., K) and evidence (..., K, 2) to fused scores (..., K)."""
        adjustment = ((evidence - self.centers) * self.weights).sum(-1)
        return proposal_scores + self.compute_gate_factors(proposal_scores) * adjustment


class VerifiedDefectMap(DefectModel):
    settings: DefectMapSettings
    stored_weight_names: ClassVar = {
        "verifier.encoder.backbone": "verifier.backbone",
        "verifier.classifier": "verifier.classifier",
        "verifier.bank": "verifier.bank",
        "normality": "normality",
        "fusion": "fusion",
    }

    def __init__(self, proposer: DefectModel) -> None:
        super().__init__(proposer.spec, proposer.settings)
        self.proposer = proposer
        self.networks = cast(list[DefectMap], proposer.get_members())
        self.normality = NormalityMap(sum(level.channels for level in self.networks[0].encoder.levels))
        self.verifier = CropVerifier(self.spec.channels, 1 + self.spec.defect_class_count)
        self.fusion = EvidenceFusion()

    def get_members(self) -> list[DefectModel]:
        return self.proposer.get_members()

    def get_stored_key(self, state_key: str) -> str:
        if state_key.startswith("proposer."):
            return "proposer." + self.proposer.get_stored_key(state_key.removeprefix("proposer."))
        return super().get_stored_key(state_key)

    def forward(self, images: Tensor, brightness: Tensor) -> tuple[Tensor, Tensor]:
        proposal_map, class_logits = self.propose_regions(images, brightness)
        candidates = select_candidates(proposal_map, CANDIDATE_COUNT)
        gate_factors = self.fusion.compute_gate_factors(candidates.scores)  # (N, K)
        inputs = (images, brightness, locate_candidates(candidates), gate_factors.flatten() > 0)
        if torch.compiler.is_exporting():
            outputs = torch.cond(inputs[-1].any(), self._verify_crops, self._skip_verification, inputs)
        else:
            outputs = self._verify_crops(*inputs) if inputs[-1].any() else self._skip_verification(*inputs)
        outputs = outputs.reshape(*gate_factors.shape, -1)  # (N, K, 1 + classes)
        evidence = stack_evidence(outputs[..., 1:], outputs[..., 0])
        rescored = rescore_map(proposal_map, candidates, self.fusion(candidates.scores, evidence))

        votes = _CLASS_VOTE_WEIGHT * gate_factors[..., None] * outputs[..., 2:]  # (N, K, defect classes)
        cell_votes = (votes.mT @ rescored.memberships.flatten(2)).reshape(class_logits.shape)
        return rescored.anomaly_map, class_logits + cell_votes

    def propose_regions(self, images: Tensor, brightness: Tensor) -> tuple[Tensor, Tensor]:
        """Return the maps of `forward` before verification."""
        features = [network.encode_images(images, brightness) for network in self.networks]
        outputs = [network.compute_maps(levels) for network, levels in zip(self.networks, features, strict=True)]
        defect_map, class_logits = (torch.stack(maps).mean(0) for maps in zip(*outputs, strict=True))
        if not self.settings.has_unknown_class:
            return defect_map, class_logits

        novelty = self.normality(self.networks[0].merge_levels(features[0]))  # (N, h / 2, w / 2)
        novelty = functional.interpolate(novelty[:, None], scale_factor=2, mode="bilinear")[:, 0]
        novelty_map = self.fusion.convert_novelty(novelty)
        nearby_defect_scores = _compute_nearby_maximum(defect_map)
        # Where the network scores higher, its sharper outline is kept.
        novelty_map = (
            novelty_map - _SUPPRESSION_SLOPE * (nearby_defect_scores - _compute_nearby_maximum(novelty_map)).relu()
        )
        is_unknown = novelty.clamp(0, 1) * (self.fusion.novelty_base - nearby_defect_scores + 1).clamp(0, 1)
        unknown_votes = functional.pad(_UNKNOWN_VOTE * is_unknown[:, None], (0, 0, 0, 0, class_logits.shape[1] - 1, 0))
        return torch.maximum(defect_map, novelty_map), class_logits + unknown_votes

    def _verify_crops(self, images: Tensor, brightness: Tensor, locations: Tensor, is_selected: Tensor) -> Tensor:
        """Return the verifier's outputs for each of `locations`, with zeros for those that are not selected."""
        indices = is_selected.nonzero()[:, 0]
        torch._check(indices.shape[0] > 0)
        selected = locations[indices]
        outputs = self.verifier(extract_crops(images, selected, CROP_SIZE), brightness[selected[:, 0]])
        return self._skip_verification(images, brightness, locations, is_selected).index_put((indices,), outputs)

    def _skip_verification(self, images: Tensor, brightness: Tensor, locations: Tensor, is_selected: Tensor) -> Tensor:
        return torch.zeros(locations.shape[0], 2 + self.spec.defect_class_count, device=images.device)


def _compute_nearby_maximum(scores: Tensor) -> Tensor:
    """Dilate a map (N, h, w) by `_DEFECT_RADIUS`, one axis at a time."""
    size = 2 * _DEFECT_RADIUS + 1
    row_maxima = functional.max_pool2d(scores[:, None], (1, size), 1, (0, _DEFECT_RADIUS))
    return functional.max_pool2d(row_maxima, (size, 1), 1, (_DEFECT_RADIUS, 0))[:, 0]


def locate_candidates(candidates: Candidates) -> Tensor:
    """Return the image index and the pixel's y and x of each candidate, as (N * K, 3)."""
    cells = torch.stack([candidates.rows, candidates.columns], 2)  # (N, K, 2)
    image_indices = torch.arange(cells.shape[0], device=cells.device)[:, None, None].expand(-1, cells.shape[1], 1)
    return torch.cat([image_indices, cells * OUTPUT_STRIDE + OUTPUT_STRIDE // 2], 2).flatten(0, 1)
