"""`patch-svdd`: Xiang's position-aware patch encoder for aligned parts, guided by a Gaussian prior."""

from typing import ClassVar

import torch
from pydantic import Field
from timm.models.resnet import BasicBlock, downsample_conv
from torch import Tensor, nn
from torch.nn import functional

from defectray.models.base import DefectModel, ModelSpec, normalize_images
from defectray.models.layers.gaussian_prior import GaussianPrior
from defectray.models.layers.memory_bank import MemoryBank, ScoreNormalizer
from defectray.models.settings import ModelSettings

PATCH_SIZES = (32, 16)
EMBEDDING_SIZE = 32
_NEIGHBOR_COUNT = 8
_OUTPUT_STRIDE = 8
_PATCH_BATCH_SIZE = 256
_PRIOR_GAIN = 8  # the weights of the prior's channel are never trained, so its input must be large to have an effect


class PatchSvddSettings(ModelSettings):
    base_channels: int = Field(alias="width", ge=1)
    use_prior: bool = Field(alias="prior")
    bank_size: int = Field(alias="bank", ge=1)


class PatchSvdd(DefectModel):
    settings: PatchSvddSettings
    settings_class = PatchSvddSettings
    stored_weight_names: ClassVar = {
        "encoder": "encoder",
        "position_classifiers": "locators",
        "prior": "prior",
        "banks": "banks",
        "normalizer.offset": "gauge.zero",
        "normalizer.scale": "gauge.unit",
        "mean_good_distance": "usual",
    }
    resize_mode = "aligned"
    onnx_unsupported_reason = "it searches its memory bank in a loop over batches of patches"
    mean_good_distance: Tensor  # (h, w); large at edges, where a shift of one pixel changes a patch most

    def __init__(self, spec: ModelSpec, settings: PatchSvddSettings) -> None:
        super().__init__(spec, settings)
        self.encoder = _build_resnet18(spec.channels + 1, settings.base_channels)
        self.position_classifiers = nn.ModuleList(
            nn.Sequential(nn.Linear(EMBEDDING_SIZE, 128), nn.LeakyReLU(0.1), nn.Linear(128, _NEIGHBOR_COUNT))
            for _ in PATCH_SIZES
        )
        self.prior = GaussianPrior()
        self.banks = nn.ModuleList(MemoryBank(EMBEDDING_SIZE) for _ in PATCH_SIZES)
        self.normalizer = ScoreNormalizer()
        self.register_buffer("mean_good_distance", torch.ones(1, 1))

    def forward(self, images: Tensor, brightness: Tensor) -> tuple[Tensor, Tensor]:
        distances = torch.cat([self.compute_distances(pixels[None]) for pixels in normalize_images(images, brightness)])
        anomaly_map = self.normalizer(distances / self.mean_good_distance)
        return anomaly_map, torch.zeros_like(anomaly_map)[:, None]

    def compute_embeddings(self, pixels: Tensor) -> list[Tensor]:
        """Map one image (1, C + 1, H, W) to the embeddings (cells, 32) of its patches, for each patch size."""
        embeddings = []
        for size in PATCH_SIZES:
            padded = functional.pad(pixels, [(size - _OUTPUT_STRIDE) // 2] * 4, mode="replicate")[0]
            windows = padded.unfold(1, size, _OUTPUT_STRIDE).unfold(2, size, _OUTPUT_STRIDE)  # (C, h, w, size, size)
            patches = windows.permute(1, 2, 3, 4, 0).flatten(0, 1).permute(0, 3, 1, 2)  # (cells, C, size, size)
            batches = patches.split(_PATCH_BATCH_SIZE)
            embeddings.append(torch.cat([self.encoder(resize_patches(batch)) for batch in batches]))
        return embeddings

    def compute_distances(self, pixels: Tensor, excluded_part: int | None = None) -> Tensor:
        """Return (1, h, w): the geometric mean over patch sizes of the distance to the nearest good patch."""
        prior = _PRIOR_GAIN * self.prior(pixels) if self.settings.use_prior else None
        embeddings_by_size = self.compute_embeddings(append_prior_channel(pixels, prior))
        distance_maps = []
        for bank, embeddings in zip(self.banks, embeddings_by_size, strict=True):
            distances = torch.cat([bank(batch, excluded_part) for batch in embeddings.split(_PATCH_BATCH_SIZE)]).sqrt()
            distance_map = distances.reshape(1, pixels.shape[2] // _OUTPUT_STRIDE, -1)
            # Average over the overlapping patches that cover each cell.
            distance_maps.append(functional.avg_pool2d(distance_map, 3, 1, 1, count_include_pad=False))
        return torch.stack(distance_maps).prod(0) ** (1 / len(distance_maps))


def append_prior_channel(pixels: Tensor, prior: Tensor | None = None) -> Tensor:
    return torch.cat([pixels, torch.zeros_like(pixels[:, :1]) if prior is None else prior], 1)


def resize_patches(patches: Tensor) -> Tensor:
    """Resize to the largest patch size, so that all sizes share the encoder's batch statistics."""
    size = max(PATCH_SIZES)
    return functional.interpolate(patches, (size, size)).contiguous(memory_format=torch.channels_last)


def _build_resnet18(input_channels: int, base_channels: int) -> nn.Sequential:
    """timm's ResNet-18 has a stem of fixed width, which would dominate the cost of a narrow network."""
    layers = nn.Sequential(
        nn.Conv2d(input_channels, base_channels, 7, 2, 3, bias=False),
        nn.BatchNorm2d(base_channels),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        BasicBlock(base_channels, base_channels),
        BasicBlock(base_channels, base_channels),
    )
    for channels in (base_channels, 2 * base_channels, 4 * base_channels):
        layers.append(BasicBlock(channels, 2 * channels, 2, downsample_conv(channels, 2 * channels, 1, 2)))
        layers.append(BasicBlock(2 * channels, 2 * channels))
    return layers + nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * base_channels, EMBEDDING_SIZE))
