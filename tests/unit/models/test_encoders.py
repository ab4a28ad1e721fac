import pytest
import safetensors.torch
import timm
import torch

from defectray import InputError
from defectray.imaging.preprocess import Preprocessing
from defectray.models.encoders import Encoder, load_pretrained_encoders
from defectray.models.registry import create_model

CLASSES = ["good", "cut", "pit"]
IMAGES = torch.full((2, 64, 96, 1), 100, dtype=torch.uint8)
BRIGHTNESS = torch.full((2,), 100.0)


@pytest.mark.parametrize("backbone", ["resnet18", "test_convnext", "test_vit", "test_vit2"])
def test_defect_map_outputs_stride_8_with_cnn_and_vit_backbones(backbone):
    model = create_model("defect-map", CLASSES, Preprocessing(0, 1), {"backbone": backbone})
    load_pretrained_encoders(model, {backbone: safetensors.torch.save(timm.create_model(backbone).state_dict())})
    anomaly_map, class_logits = model(IMAGES, BRIGHTNESS)
    assert class_logits.shape == (2, 2, 8, 12)
    assert anomaly_map.isfinite().all()


@pytest.mark.parametrize(
    "backbone", ["test_resnet", "test_vit", "swin_tiny_patch4_window7_224", "beit_base_patch16_224"]
)
def test_classifier_accepts_cnn_vit_and_fixed_size_transformer_backbones(backbone):
    with torch.device("meta"):
        model = create_model("classifier", CLASSES, Preprocessing(0, 1, shape=(64, 96)), {"backbone": backbone})
    assert model(IMAGES.to("meta"), BRIGHTNESS.to("meta"))[1].shape == (2, 2, 1, 1)


@pytest.mark.parametrize("backbone", ["test_vit", "test_vit2"])
def test_vit_encoder_matches_timm_at_the_native_image_size(backbone):
    reference = timm.create_model(backbone).eval()
    encoder = Encoder(backbone, 3).eval()
    encoder.select_blocks([2, 4])
    encoder.load_pretrained_weights(safetensors.torch.save(reference.state_dict()))
    pixels = torch.randn(1, 3, 160, 160, generator=torch.Generator().manual_seed(0))
    expected = reference.forward_intermediates(pixels, [1, 3], norm=True, intermediates_only=True)
    torch.testing.assert_close(encoder(pixels), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("defect-map", {"backbone": "no_such_net"}, "not a timm model"),
        ("defect-map", {"backbone": "swin_tiny_patch4_window7_224"}, "strides 8 and 16"),
        ("patch-memory", {"backbone": "test_resnet", "blocks": 2, "bank": 10}, "not a plain ViT"),
    ],
)
def test_unsuitable_backbone_is_rejected(architecture, settings, message):
    with torch.device("meta"), pytest.raises(InputError, match=message):
        create_model(architecture, CLASSES, Preprocessing(0, 1), settings)
