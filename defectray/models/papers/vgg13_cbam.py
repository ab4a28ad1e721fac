"""`vgg13-cbam`: VGG13 with CBAM after its later blocks, after Liu, Zhu, Cheng and Wang."""

from typing import ClassVar

from pydantic import Field
from torch import Tensor, nn

from defectray.models.base import ModelSpec
from defectray.models.image_classifier import ImageClassifier
from defectray.models.layers.blocks import build_conv_block
from defectray.models.layers.cbam import Cbam
from defectray.models.settings import ModelSettings

_CHANNEL_MULTIPLIERS = (1, 2, 4, 8, 8)
_HIDDEN_SIZE_MULTIPLIER = 32


class Vgg13CbamSettings(ModelSettings):
    first_cbam_block: int = Field(alias="variant", ge=0, le=5)  # the paper's variants 01 to 05; 0 for plain VGG13
    base_channels: int = Field(alias="width", ge=1)
    batch_norm: bool = Field(alias="batch_norm")


class Vgg13Cbam(ImageClassifier):
    settings_class = Vgg13CbamSettings
    stored_weight_names: ClassVar = {"features": "features", "head": "head"}

    def __init__(self, spec: ModelSpec, settings: Vgg13CbamSettings) -> None:
        super().__init__(spec, settings)
        self.features = nn.Sequential()
        input_channels = spec.channels
        for block_number, multiplier in enumerate(_CHANNEL_MULTIPLIERS, start=1):
            channels = settings.base_channels * multiplier
            block = nn.Sequential(
                build_conv_block(input_channels, channels, settings.batch_norm),
                build_conv_block(channels, channels, settings.batch_norm),
                Cbam(channels) if 0 < settings.first_cbam_block <= block_number else nn.Identity(),
                nn.MaxPool2d(2),
            )
            self.features.append(block)
            input_channels = channels
        feature_size = self.input_size >> len(_CHANNEL_MULTIPLIERS)
        hidden_size = _HIDDEN_SIZE_MULTIPLIER * settings.base_channels
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(input_channels * feature_size**2, hidden_size),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(hidden_size, hidden_size),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(hidden_size, self.class_count),
        )

    def compute_logits(self, pixels: Tensor) -> Tensor:
        return self.head(self.features(pixels))
