"""`classifier`: a pretrained encoder with a linear head. The default for data without good images."""

from typing import ClassVar

from pydantic import Field
from torch import Tensor, nn

from defectray.models.base import ModelSpec
from defectray.models.encoders import Encoder
from defectray.models.image_classifier import ImageClassifier
from defectray.models.settings import ModelSettings


class ClassifierSettings(ModelSettings):
    backbone: str = Field(alias="backbone")


class Classifier(ImageClassifier):
    settings_class = ClassifierSettings
    stored_weight_names: ClassVar = {"encoder.backbone": "backbone", "head": "head"}

    def __init__(self, spec: ModelSpec, settings: ClassifierSettings) -> None:
        super().__init__(spec, settings)
        self.encoder = Encoder(settings.backbone, spec.channels)
        self.head = nn.Linear(self.encoder.select_final_features(), self.class_count)

    def compute_logits(self, pixels: Tensor) -> Tensor:
        (features,) = self.encoder(pixels)
        pooled = (features.mean((2, 3)) + features.amax((2, 3))) / 2  # max pooling preserves small defects
        return self.head(pooled)
