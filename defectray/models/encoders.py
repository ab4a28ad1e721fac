"""Any timm CNN or vision transformer as an encoder from pixels to a list of (N, C, h, w) feature maps."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import safetensors.torch
import timm
import torch
from timm.layers import PatchEmbed, resample_patch_embed
from timm.models import adapt_input_conv
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from defectray.core.errors import InputError
from defectray.imaging.preprocess import SIDE_MULTIPLE

DINOV2_INPUT_SCALE = 0.8  # brings the normalized pixels near the standard deviation that DINOv2 was trained on
_PATCH_SIZE = SIDE_MULTIPLE  # divides both sides of every preprocessed image


class FeatureLevel(NamedTuple):
    layer_index: int  # of a CNN stage or a transformer block
    stride: int
    channels: int


class Encoder(nn.Module):
    """Outputs the backbone's final feature map, until one of the `select_` methods chooses intermediate ones."""

    def __init__(self, name: str, input_channels: int) -> None:
        super().__init__()
        if not timm.is_model(name):
            raise InputError(f"The backbone '{name}' is not a timm model. Try resnet18.a1_in1k.")
        self.name = name
        self.levels: list[FeatureLevel] = []
        # timm's architectures share their feature interface by convention, and not through a base class.
        self.backbone = cast(Any, timm.create_model(name, in_chans=input_channels, **_get_creation_options(name)))
        self.is_plain_vit = type(self.backbone) is VisionTransformer and type(self.backbone.patch_embed) is PatchEmbed
        self._fixed_input_size: tuple[int, int] | None = None
        if self.is_plain_vit:
            self.backbone.patch_embed = _AnySizePatchEmbed(self.backbone.patch_embed)
            self.backbone.pos_embed = None
        elif self.backbone.pretrained_cfg.get("fixed_input_size"):
            self._fixed_input_size = tuple(self.backbone.pretrained_cfg["input_size"][1:])

    @property
    def is_transformer(self) -> bool:
        return self.is_plain_vit or self._fixed_input_size is not None

    def select_final_features(self) -> int:
        """Remove the backbone's classifier, and return the final feature map's channel count."""
        self.backbone.reset_classifier(0)
        return self.backbone.num_features

    def select_pyramid(self, strides: tuple[int, int]) -> None:
        """Output a fine and a coarse level: a CNN's last stages at `strides`, or two blocks of a ViT."""
        if self.is_plain_vit:
            depth = len(self.backbone.blocks)
            self.select_blocks([max(depth // 3, 1), max(2 * depth // 3, 2)])
            return
        stages = {stage["reduction"]: index for index, stage in enumerate(getattr(self.backbone, "feature_info", []))}
        has_stages = set(strides) <= set(stages) and hasattr(self.backbone, "prune_intermediate_layers")
        if self._fixed_input_size or not has_stages:
            raise InputError(
                f"The backbone '{self.name}' is neither a plain ViT nor a network that takes any image size and has "
                f"stages at strides {strides[0]} and {strides[1]}. Try resnet18.a1_in1k."
            )
        feature_info = self.backbone.feature_info
        self.levels = [FeatureLevel(stages[step], step, feature_info[stages[step]]["num_chs"]) for step in strides]
        self.backbone.prune_intermediate_layers([level.layer_index for level in self.levels], prune_norm=True)

    def select_blocks(self, block_numbers: Sequence[int]) -> None:
        """Output the layer-normalized tokens after these ViT blocks, counted from 1 and limited to its depth."""
        if not self.is_plain_vit:
            raise InputError(f"The backbone '{self.name}' is not a plain ViT. Try vit_small_patch14_dinov2.lvd142m.")
        depth = len(self.backbone.blocks)
        indices = sorted({min(number, depth) - 1 for number in block_numbers})
        self.levels = [FeatureLevel(index, _PATCH_SIZE, self.backbone.embed_dim) for index in indices]
        self.backbone.prune_intermediate_layers(indices)
        self.backbone.attn_pool = None

    def forward(self, pixels: Tensor) -> list[Tensor]:
        if not self.levels:
            return [self._compute_final_features(pixels)]
        indices = [level.layer_index for level in self.levels]
        return self.backbone.forward_intermediates(
            pixels, indices=indices, norm=self.is_plain_vit, stop_early=True, intermediates_only=True
        )

    def load_pretrained_weights(self, pretrained: bytes) -> None:
        """Load a timm checkpoint, skipping the layers that were pruned."""
        checkpoint = safetensors.torch.load(pretrained)
        if self.is_plain_vit:
            checkpoint |= self._convert_vit_embeddings(checkpoint)
        state = {}
        for key, current in self.backbone.state_dict().items():
            if key in checkpoint:
                is_grayscale_stem = checkpoint[key].shape != current.shape
                state[key] = (
                    adapt_input_conv(current.shape[1], checkpoint[key]) if is_grayscale_stem else checkpoint[key]
                )
        self.backbone.load_state_dict(state)

    def _compute_final_features(self, pixels: Tensor) -> Tensor:
        if self._fixed_input_size:
            pixels = functional.interpolate(pixels, self._fixed_input_size, mode="bilinear")
        features = self.backbone.forward_features(pixels)
        if features.ndim == 3:  # (N, tokens, C)
            patch_tokens = features[:, getattr(self.backbone, "num_prefix_tokens", 0) :]
            return patch_tokens.transpose(1, 2)[..., None]
        if getattr(self.backbone, "output_fmt", "NCHW") == "NHWC":
            return features.permute(0, 3, 1, 2)
        return features

    def _convert_vit_embeddings(self, checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
        """Resample the patch kernel, and split the position embedding among the prefix tokens and the patch grid."""
        kernel = resample_patch_embed(checkpoint["patch_embed.proj.weight"], [_PATCH_SIZE, _PATCH_SIZE])
        grid_shape = self.backbone.patch_embed.positions.shape  # (1, C, rows, columns)
        positions = checkpoint["pos_embed"]  # (1, prefix tokens + rows * columns, C)
        prefix_count = positions.shape[1] - grid_shape[2] * grid_shape[3]
        converted = {
            "patch_embed.proj.weight": kernel,
            "patch_embed.positions": positions[:, prefix_count:].mT.reshape(grid_shape),
        }
        start = 0
        for key in ("cls_token", "reg_token"):
            if key in checkpoint and prefix_count:
                end = start + checkpoint[key].shape[1]
                converted[key] = checkpoint[key] + positions[:, start:end]
                start = end
        return converted


def get_backbone_names(model: nn.Module) -> list[str]:
    return sorted({module.name for module in model.modules() if isinstance(module, Encoder)})


def load_pretrained_encoders(model: nn.Module, weights_by_backbone: Mapping[str, bytes]) -> None:
    for module in model.modules():
        if isinstance(module, Encoder):
            module.load_pretrained_weights(weights_by_backbone[module.name])


class _AnySizePatchEmbed(PatchEmbed):
    """Embeds 16-pixel patches and adds their positions.

    timm's `dynamic_img_size` resamples positions with antialiased bicubic interpolation, which ONNX does not match.
    """

    def __init__(self, original: PatchEmbed) -> None:
        embed_dim = original.proj.out_channels
        has_bias = original.proj.bias is not None
        super().__init__(None, _PATCH_SIZE, original.proj.in_channels, embed_dim, bias=has_bias)
        self.positions = nn.Parameter(torch.zeros(1, embed_dim, *original.grid_size))

    def forward(self, x: Tensor) -> Tensor:
        patches = self.proj(x)  # (N, C, h, w)
        patches = patches + functional.interpolate(self.positions, patches.shape[2:], mode="bilinear")
        return patches.flatten(2).transpose(1, 2)  # (N, h * w, C)


def _get_creation_options(name: str) -> dict[str, Any]:
    """Skip a ViT's truncated-normal initialization, which takes seconds and is overwritten by the loaded weights."""
    entrypoint = timm.models.model_entrypoint(timm.models.split_model_name_tag(name)[0])
    return {"weight_init": "skip"} if entrypoint.__module__ == VisionTransformer.__module__ else {}
