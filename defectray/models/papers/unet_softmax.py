"""`unet-softmax`: Zhang, Zhu and Zhang's U-Net proposes regions, and softmax regression classifies or rejects them."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

import cv2
import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from defectray.imaging.morphology import Box, pad_box
from defectray.models.base import DefectModel, ModelSpec, normalize_images
from defectray.models.layers.blocks import build_conv_block
from defectray.models.layers.descriptors import DESCRIPTOR_LENGTH, REGION_SIZE, compute_descriptor
from defectray.models.layers.softmax_regression import SoftmaxRegression
from defectray.models.settings import ModelSettings

OUTPUT_STRIDE = 4
MAX_REGIONS = 6
REGION_MARGIN = 8  # pixels
_POOLING_COUNT = 4
_UNVERIFIED_LOG_PROBABILITY = -30.0  # added to the anomaly map outside all proposed regions


class UnetSoftmaxSettings(ModelSettings):
    base_channels: int = Field(alias="width", ge=1)
    batch_norm: bool = Field(alias="batch_norm")
    use_sgd: bool = Field(alias="sgd")
    pca_component_count: int = Field(alias="components", ge=1)
    # For ablations. With `softmax` alone, every window of a grid is classified.
    stages: Literal["both", "unet", "softmax"] = Field(alias="stages")


class UnetSoftmax(DefectModel):
    settings: UnetSoftmaxSettings
    settings_class = UnetSoftmaxSettings
    stored_weight_names: ClassVar = {
        "encoder_blocks": "down",
        "upsamplers": "up",
        "decoder_blocks": "joins",
        "pixel_classifier": "last",
        "softmax": "softmax",
    }
    tile_size = 1024
    onnx_unsupported_reason = "its second stage crops regions and computes descriptors with OpenCV and scikit-image"

    def __init__(self, spec: ModelSpec, settings: UnetSoftmaxSettings) -> None:
        super().__init__(spec, settings)

        def build_block(input_channels: int, output_channels: int) -> nn.Sequential:
            first = build_conv_block(input_channels, output_channels, settings.batch_norm)
            return first + build_conv_block(output_channels, output_channels, settings.batch_norm)

        class_count = 1 + spec.defect_class_count
        encoder_channels = [settings.base_channels << level for level in range(_POOLING_COUNT + 1)]
        input_channels = [spec.channels, *encoder_channels[:-1]]
        decoder_channels = encoder_channels[-2::-1]
        self.encoder_blocks = nn.ModuleList(map(build_block, input_channels, encoder_channels, strict=True))
        self.upsamplers = nn.ModuleList(nn.ConvTranspose2d(2 * size, size, 2, stride=2) for size in decoder_channels)
        self.decoder_blocks = nn.ModuleList(build_block(2 * size, size) for size in decoder_channels)
        self.pixel_classifier = nn.Conv2d(settings.base_channels, class_count, 1)
        self.pixel_classifier.bias = nn.Parameter(4 * torch.eye(class_count)[0])  # prior: nearly every pixel is good
        self.softmax = SoftmaxRegression(DESCRIPTOR_LENGTH, class_count)

    def forward(self, images: Tensor, brightness: Tensor) -> tuple[Tensor, Tensor]:
        if self.settings.stages == "softmax":
            return _split_logits(torch.stack([self._classify_grid(average_channels(image)) for image in images]))
        anomaly_map, class_logits = self.compute_proposal_maps(images, brightness)
        if self.settings.stages == "unet":
            return anomaly_map, class_logits
        log_probabilities = torch.full_like(anomaly_map, _UNVERIFIED_LOG_PROBABILITY)
        for index, image in enumerate(images):
            gray = average_channels(image)
            for cells, box in propose_regions(anomaly_map[index].cpu().numpy()):
                log_odds, region_logits = _split_logits(self._classify_regions([gray[box]]))
                log_probabilities[index, cells] = functional.logsigmoid(log_odds)
                class_logits[index, :, cells] = region_logits.T
        return anomaly_map + log_probabilities, class_logits

    def segment_images(self, images: Tensor, brightness: Tensor) -> Tensor:
        """Return the U-Net's logits (N, 1 + defect classes, H, W)."""
        features = normalize_images(images, brightness)
        skip_connections = []
        for level, block in enumerate(self.encoder_blocks):
            features = block(functional.max_pool2d(features, 2) if level else features)
            features = functional.dropout(features, 0.5, self.training and level >= _POOLING_COUNT - 1)
            skip_connections.append(features)
        for upsampler, block, skip in zip(self.upsamplers, self.decoder_blocks, skip_connections[-2::-1], strict=True):
            features = block(torch.cat([skip, upsampler(features)], 1))
        return self.pixel_classifier(features).float()

    def compute_proposal_maps(self, images: Tensor, brightness: Tensor) -> tuple[Tensor, Tensor]:
        return _split_logits(functional.avg_pool2d(self.segment_images(images, brightness), OUTPUT_STRIDE))

    def _classify_regions(self, regions: Sequence[np.ndarray]) -> Tensor:
        descriptors = np.stack([compute_descriptor(region) for region in regions])
        return self.softmax(torch.tensor(descriptors).to(self.softmax.bias))

    def _classify_grid(self, gray: np.ndarray) -> Tensor:
        row_count, column_count = (-(-side // (REGION_SIZE // 2)) for side in gray.shape)
        windows = [
            extract_window(gray, (row + 0.5) / row_count, (column + 0.5) / column_count)
            for row, column in np.ndindex(row_count, column_count)
        ]
        logits = self._classify_regions(windows).T.reshape(1, -1, row_count, column_count)
        return functional.interpolate(logits, [side // OUTPUT_STRIDE for side in gray.shape])[0]


def average_channels(image: Tensor) -> np.ndarray:
    return image.float().mean(2).cpu().numpy()


def extract_window(gray: np.ndarray, y_fraction: float, x_fraction: float) -> np.ndarray:
    x = int(x_fraction * gray.shape[1])
    y = int(y_fraction * gray.shape[0])
    return gray[pad_box(x, y, 0, 0, margin=REGION_SIZE // 2, shape=gray.shape)]


def propose_regions(anomaly_map: np.ndarray) -> Iterator[tuple[np.ndarray, Box]]:
    """Yield each region's cell mask and pixel box, by descending score. The map's peak is always in a region."""
    foreground = anomaly_map >= min(anomaly_map.max() - 1, 0)
    component_count, components, statistics, _ = cv2.connectedComponentsWithStats(foreground.view(np.uint8))
    peaks = np.full(component_count, -np.inf)
    np.maximum.at(peaks, components[foreground].astype(int), anomaly_map[foreground])
    image_shape = tuple(OUTPUT_STRIDE * side for side in anomaly_map.shape)
    for component in np.argsort(-peaks)[: min(component_count - 1, MAX_REGIONS)]:
        x, y, width, height = (OUTPUT_STRIDE * statistics[component, :4]).tolist()
        yield components == component, pad_box(x, y, width, height, margin=REGION_MARGIN, shape=image_shape)


def _split_logits(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-odds of any defect, and the defect class logits."""
    return logits[:, 1:].logsumexp(1) - logits[:, 0], logits[:, 1:].clone()
