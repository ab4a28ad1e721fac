"""`defect-map`: a pretrained encoder up to stride 16, and a light head that outputs a map per class at stride 8."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from defectray.models.base import DefectModel, ModelSpec, normalize_images
from defectray.models.encoders import Encoder
from defectray.models.settings import ModelSettings

OUTPUT_STRIDE = 8
_HEAD_CHANNELS = 64
_UNKNOWN_LOGIT_PENALTY = 4.0  # generic defects are far more frequent in training than new defects are in production


class DefectMapSettings(ModelSettings):
    backbone: str = Field(alias="backbone")
    freeze_backbone: bool = Field(False, alias="freeze_backbone")
    train_head_first: bool = Field(False, alias="head_first")
    has_unknown_class: bool = Field(False, alias="unknown")
    weight_by_area: bool = Field(False, alias="weigh_area")
    ensemble_size: int = Field(1, alias="members", ge=1, le=8)
    use_verifier: bool = Field(False, alias="verifier")
    fold_count: int = Field(3, alias="folds", ge=2, le=10)  # of the cross-validation that the verifier is fitted on

    @property
    def member_count(self) -> int:
        return self.ensemble_size


class DefectMap(DefectModel):
    settings: DefectMapSettings
    settings_class = DefectMapSettings
    stored_weight_names: ClassVar = {
        "encoder.backbone": "backbone",
        "laterals": "laterals",
        "mixer": "mixer",
        "classifier": "classifier",
    }

    def __init__(self, spec: ModelSpec, settings: DefectMapSettings) -> None:
        super().__init__(spec, settings)
        class_count = 1 + spec.defect_class_count
        self.encoder = Encoder(settings.backbone, spec.channels)
        self.encoder.select_pyramid((OUTPUT_STRIDE, 2 * OUTPUT_STRIDE))
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(level.channels, _HEAD_CHANNELS, 1, bias=False), nn.BatchNorm2d(_HEAD_CHANNELS))
            for level in self.encoder.levels
        )
        self.mixer = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(_HEAD_CHANNELS, _HEAD_CHANNELS, 3, padding=1, bias=False),
            nn.BatchNorm2d(_HEAD_CHANNELS),
            nn.ReLU(),
        )
        self.classifier = nn.Conv2d(_HEAD_CHANNELS, class_count, 1)
        self.classifier.bias = nn.Parameter(4 * torch.eye(class_count)[0])  # prior: nearly every cell is good

    def forward(self, images: Tensor, brightness: Tensor) -> tuple[Tensor, Tensor]:
        return self.compute_maps(self.encode_images(images, brightness))

    def compute_maps(self, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        good_logits, class_logits = self.decode_features(features)
        anomaly_map = compute_defect_log_odds(good_logits, class_logits, self.settings.has_unknown_class, dim=1)
        if self.settings.weight_by_area:
            neighborhood_mean = functional.avg_pool2d(anomaly_map.relu()[:, None], 5, 1, 2)[:, 0]
            anomaly_map = anomaly_map + 2 * anomaly_map.sigmoid() * neighborhood_mean
        return anomaly_map, class_logits

    def encode_images(self, images: Tensor, brightness: Tensor) -> list[Tensor]:
        return self.encoder(normalize_images(images, brightness).to(self.classifier.weight.dtype))

    def merge_levels(self, features: list[Tensor]) -> Tensor:
        """Concatenate the encoder's levels at the coarse one's stride, as (N, H/16, W/16, C)."""
        fine, coarse = features
        fine = functional.avg_pool2d(fine, self.encoder.levels[1].stride // self.encoder.levels[0].stride)
        return torch.cat([fine, coarse], 1).permute(0, 2, 3, 1)

    def decode_features(self, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the good logits (N, H/8, W/8) and the defect class logits (N, classes, H/8, W/8)."""
        projections = []
        for level, lateral, feature_map in zip(self.encoder.levels, self.laterals, features, strict=True):
            projection = lateral(feature_map)
            if level.stride != OUTPUT_STRIDE:
                projection = functional.interpolate(
                    projection, scale_factor=level.stride / OUTPUT_STRIDE, mode="bilinear"
                )
            projections.append(projection)
        fine, coarse = projections
        logits = self.classifier(self.mixer(fine + coarse)).float()
        return logits[:, 0], logits[:, 1:]


def compute_defect_log_odds(good_logits: Tensor, class_logits: Tensor, has_unknown_class: bool, dim: int) -> Tensor:
    """Reduce the class dimension `dim`. The last class is penalized in the score if it is `unknown`."""
    if has_unknown_class:
        known_logits, unknown_logits = class_logits.split([class_logits.shape[dim] - 1, 1], dim)
        class_logits = torch.cat([known_logits, unknown_logits - _UNKNOWN_LOGIT_PENALTY], dim)
    return class_logits.logsumexp(dim) - good_logits
