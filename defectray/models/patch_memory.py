"""`patch-memory`: the distance from each ViT patch feature to a bank of good ones. The default for good-only data."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from defectray.models.base import DefectModel, ModelSpec, normalize_images
from defectray.models.encoders import DINOV2_INPUT_SCALE, Encoder
from defectray.models.layers.memory_bank import MemoryBank, ScoreNormalizer
from defectray.models.settings import ModelSettings


class PatchMemorySettings(ModelSettings):
    backbone: str = Field(alias="backbone")
    block_count: int = Field(alias="blocks", ge=1)
    early_block: int = Field(0, alias="early_block", ge=0, le=12)  # 0 for none
    split_levels: bool = Field(False, alias="split_levels")
    bank_size: int = Field(alias="bank", ge=1)


class PatchMemory(DefectModel):
    settings: PatchMemorySettings
    settings_class = PatchMemorySettings
    stored_weight_names: ClassVar = {
        "encoder.backbone.patch_embed.proj": "embedding",
        "encoder.backbone.patch_embed.positions": "positions",
        "encoder.backbone.cls_token": "summary_token",
        "encoder.backbone.reg_token": "register_tokens",
        "encoder.backbone.norm_pre": "input_norm",
        "encoder.backbone.blocks": "blocks",
        "encoder.backbone.norm": "norm",
        "bank": "bank",
        "normalizer.offset": "gauge.zero",
        "normalizer.scale": "gauge.unit",
    }
    tile_size = 512

    def __init__(self, spec: ModelSpec, settings: PatchMemorySettings) -> None:
        super().__init__(spec, settings)
        early_block = min(settings.early_block, settings.block_count) or settings.block_count
        self.encoder = Encoder(settings.backbone, spec.channels)
        self.encoder.select_blocks([early_block, settings.block_count])
        self.bank = MemoryBank(self.encoder.levels[-1].channels)
        self.normalizer = ScoreNormalizer()

    def forward(self, images: Tensor, brightness: Tensor) -> tuple[Tensor, Tensor]:
        anomaly_map = self.normalizer(self.compute_distances(images, brightness)).float()
        return anomaly_map, torch.zeros_like(anomaly_map)[:, None]

    def compute_features(self, images: Tensor, brightness: Tensor) -> Tensor:
        """Return patch features (N, h, w, C) of approximately unit length."""
        pixels = DINOV2_INPUT_SCALE * normalize_images(images, brightness).to(next(self.parameters()).dtype)
        feature_maps = self.encoder(pixels)
        late = _aggregate_neighbors(feature_maps[-1])
        if not self.settings.early_block:
            return late
        # Late blocks miss small pits. Every second channel of both levels is as accurate as all, at half the size.
        if self.settings.split_levels:
            early = functional.normalize(feature_maps[0], dim=1).permute(0, 2, 3, 1)
        else:
            early = _aggregate_neighbors(feature_maps[0])
        return torch.cat([late, early], 3)[..., ::2]

    def compute_distances(self, images: Tensor, brightness: Tensor, excluded_part: int | None = None) -> Tensor:
        """Return each patch's distance (N, h, w) to the nearest bank entry that is not from `excluded_part`."""
        features = self.compute_features(images, brightness)
        if self.settings.early_block and self.settings.split_levels:
            # The early level varies more among good parts, so it would hide a defect that only the late one shows.
            late_distances, joint_distances = self.bank.compute_nested_distances(features, excluded_part)
            return late_distances.sqrt() + joint_distances.sqrt()
        distances = self.bank(features, excluded_part).sqrt()
        if self.settings.early_block:
            return distances
        return (distances + _box_filter(distances[:, None])[:, 0]) / 2


def _aggregate_neighbors(feature_map: Tensor) -> Tensor:
    """Map (N, C, h, w) to unit vectors (N, h, w, C) that include the mean of their 3x3 neighborhood."""
    unit_vectors = functional.normalize(feature_map, dim=1)
    return functional.normalize(unit_vectors + _box_filter(unit_vectors), dim=1).permute(0, 2, 3, 1)


def _box_filter(feature_map: Tensor) -> Tensor:
    return functional.avg_pool2d(feature_map, 3, 1, 1, count_include_pad=False)
