"""`attention-cnn`: the A-C model of Liu, Liu, Yin and Sun, a stack of residual blocks with CBAM."""

from typing import ClassVar

from pydantic import Field
from torch import Tensor, nn

from defectray.models.base import ModelSpec
from defectray.models.image_classifier import ImageClassifier
from defectray.models.layers.blocks import build_conv_block
from defectray.models.layers.cbam import Cbam
from defectray.models.settings import ModelSettings

_STAGE_COUNT = 4
_FINAL_SIZE = 14
_FINAL_CHANNELS = 64


class AttentionCnnSettings(ModelSettings):
    base_channels: int = Field(alias="width", ge=1)


class AttentionCnn(ImageClassifier):
    settings_class = AttentionCnnSettings
    stored_weight_names: ClassVar = {"features": "features", "head": "head"}

    def __init__(self, spec: ModelSpec, settings: AttentionCnnSettings) -> None:
        super().__init__(spec, settings)
        stage_channels = [min(settings.base_channels << stage, _FINAL_CHANNELS) for stage in range(_STAGE_COUNT - 1)]
        self.features = nn.Sequential()
        input_channels = spec.channels
        for channels in [*stage_channels, _FINAL_CHANNELS]:
            self.features.append(build_conv_block(input_channels, channels))
            self.features.append(_ResidualAttention(channels))
            self.features.append(nn.MaxPool2d(2))
            input_channels = channels
        feature_size = self.input_size >> _STAGE_COUNT
        if feature_size > _FINAL_SIZE:  # an input of 300 pixels gives 18, where the paper has 14
            self.features.append(nn.MaxPool2d(feature_size - _FINAL_SIZE + 1, stride=1))
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(min(feature_size, _FINAL_SIZE) ** 2 * _FINAL_CHANNELS, 128),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(128, self.class_count),
        )

    def compute_logits(self, pixels: Tensor) -> Tensor:
        return self.head(self.features(pixels))


class _ResidualAttention(nn.Module):
    """A pre-activation bottleneck block with CBAM at the end of its residual branch."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        bottleneck = max(channels // 2, 1)
        self.branch = nn.Sequential(
            *_build_preactivated_conv(channels, bottleneck, kernel_size=1),
            *_build_preactivated_conv(bottleneck, bottleneck, kernel_size=3),
            *_build_preactivated_conv(bottleneck, channels, kernel_size=1),
            Cbam(channels),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.branch(features)


def _build_preactivated_conv(input_channels: int, output_channels: int, kernel_size: int) -> list[nn.Module]:
    convolution = nn.Conv2d(input_channels, output_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return [nn.BatchNorm2d(input_channels), nn.ReLU(inplace=True), convolution]
