"""Fine-tune segmentation_models.pytorch's U-Net with a ResNet-18 encoder. It needs the peers' environment.

    python benchmarks/peers/unet.py TRAIN.csv TEST.csv OUT.json SECONDS

It trains on crops of which half show a defect, with cross-entropy and Dice losses. A score is the highest logit.
"""

import sys

import numpy as np
import segmentation_models_pytorch as smp
import torch
from timed_training import train_for_duration, write_metrics
from torch import Tensor
from torch.nn import functional

from defectray.data.dataset import read_samples
from defectray.data.loading import load_pixels_and_mask
from defectray.data.sample import Sample

_CROP_SIZE = 128
_BATCH_SIZE = 8
_SIDE_MULTIPLE = 32


def load_planes(sample: Sample) -> Tensor:
    """Return uint8 (4, H, W): RGB and the mask, padded to a valid input size."""
    pixels, mask = load_pixels_and_mask(sample)
    if mask is None or sample.is_good:
        mask = np.zeros(pixels.shape[:2], bool)
    planes = np.dstack([np.broadcast_to(pixels, (*mask.shape, 3)), mask]).transpose(2, 0, 1)
    padding = [(0, max(-side % _SIDE_MULTIPLE, _CROP_SIZE - side)) for side in mask.shape]
    return torch.tensor(np.pad(planes, [(0, 0), *padding], "symmetric"))


def sample_crop(planes: Tensor, rng: np.random.Generator) -> Tensor:
    shape = np.array(planes.shape[1:])
    points = planes[3].nonzero().numpy()
    point = rng.choice(points) if len(points) else rng.integers(shape)
    top, left = np.clip(point - rng.integers(_CROP_SIZE, size=2), 0, shape - _CROP_SIZE)
    crop = planes[:, top : top + _CROP_SIZE, left : left + _CROP_SIZE]
    return crop.flip([axis for axis in (1, 2) if rng.random() < 0.5])


def main(train_path: str, test_path: str, output_path: str, seconds: str) -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    samples = [sample for sample in read_samples(train_path) if sample.is_good or sample.is_localized]
    pools = [[load_planes(sample) for sample in samples if sample.is_good == is_good] for is_good in (True, False)]
    model = smp.Unet("tu-resnet18.a1_in1k", encoder_weights=True, classes=1).to(memory_format=torch.channels_last)
    dice_loss = smp.losses.DiceLoss("binary")

    def compute_logits(planes: Tensor) -> Tensor:
        return model((planes[:, :3] / 58 - 2).contiguous(memory_format=torch.channels_last))

    def compute_loss(step: int) -> Tensor:
        batch = torch.stack(
            [sample_crop(pool[rng.integers(len(pool))], rng) for pool in pools * (_BATCH_SIZE // len(pools))]
        )
        logits = compute_logits(batch)
        masks = batch[:, 3:].float()
        return functional.binary_cross_entropy_with_logits(logits, masks) + dice_loss(logits, masks)

    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    step_count = train_for_duration(float(seconds), optimizer, compute_loss, max_norm=2)

    model.eval()
    test_samples = read_samples(test_path)
    with torch.no_grad():
        scores = [float(compute_logits(load_planes(sample)[None]).max()) for sample in test_samples]
    write_metrics(output_path, test_samples, scores, train_seconds=float(seconds), steps=step_count)


if __name__ == "__main__":
    main(*sys.argv[1:])
