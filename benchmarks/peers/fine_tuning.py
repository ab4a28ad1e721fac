"""Fine-tune timm's ResNet-18 on full images at 256 px, with class-balanced sampling.

python benchmarks/peers/fine_tuning.py TRAIN.csv TEST.csv OUT.json
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.metrics import f1_score, roc_auc_score
from torch import Tensor, nn

from defectray.data.dataset import read_samples
from defectray.data.sample import Sample, get_class_names

_IMAGE_SIZE = 256
_BATCH_SIZE = 16
_STEP_COUNT = 260


def load_tensors(samples: list[Sample], classes: list[str]) -> tuple[Tensor, Tensor]:
    """Return uint8 images (N, 3, H, W) and class indices (N)."""
    size = (_IMAGE_SIZE, _IMAGE_SIZE)
    images = np.array([Image.open(sample.image).convert("RGB").resize(size) for sample in samples])
    labels = [classes.index(sample.label) for sample in samples]
    return torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(labels)


def normalize_images(images: Tensor) -> Tensor:
    return images / 58 - 2  # approximates ImageNet's mean and standard deviation


def train_model(images: Tensor, labels: Tensor, class_count: int) -> nn.Module:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=class_count)
    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=_STEP_COUNT)
    sampling_weights = 1 / labels.bincount()[labels]
    for _ in range(_STEP_COUNT):
        indices = torch.multinomial(sampling_weights, _BATCH_SIZE, replacement=True)
        flip_axes = [axis for axis in (2, 3) if torch.rand(()) < 0.5]
        logits = model(normalize_images(images[indices].flip(flip_axes)))
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, labels[indices]).backward()
        optimizer.step()
        scheduler.step()
    return model.eval()


def main(train_path: str, test_path: str, output_path: str) -> None:
    start_time = time.perf_counter()
    train_samples = read_samples(train_path)
    test_samples = read_samples(test_path)
    classes = get_class_names(train_samples)
    torch.manual_seed(0)
    model = train_model(*load_tensors(train_samples, classes), len(classes))
    train_seconds = time.perf_counter() - start_time

    images, labels = load_tensors(test_samples, classes)
    with torch.no_grad():
        logits = torch.cat([model(normalize_images(batch)) for batch in images.split(_BATCH_SIZE)])
    metrics = {
        "train_seconds": train_seconds,
        "image_auroc": roc_auc_score(labels > 0, logits[:, 1:].logsumexp(1) - logits[:, 0]),
        "macro_f1": f1_score(labels, logits.argmax(1), labels=labels.unique(), average="macro"),
    }
    Path(output_path).write_text(json.dumps(metrics))


if __name__ == "__main__":
    main(*sys.argv[1:])
