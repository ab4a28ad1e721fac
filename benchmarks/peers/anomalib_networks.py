"""anomalib's Dinomaly or SuperSimpleNet, with its default network, loss and optimizer. It needs the peers' environment.

    python benchmarks/peers/anomalib_networks.py TRAIN.csv TEST.csv OUT.json dinomaly|supersimplenet SECONDS

Dinomaly trains on the good images. SuperSimpleNet also trains on the defects that have masks.
"""

import math
import random
import sys
from itertools import batched

import torch
from anomalib.data.utils import read_image
from anomalib.models import Dinomaly, Supersimplenet
from lightning import Trainer
from timed_training import train_for_duration, write_metrics
from torch import Tensor
from torch.nn import functional

from defectray.data.dataset import read_samples
from defectray.data.loading import load_pixels_and_mask
from defectray.data.sample import Sample

_BATCH_SIZE = 4  # a CPU completes few steps, so small batches learn more


def load_mask(sample: Sample, shape: torch.Size) -> Tensor:
    _, mask = load_pixels_and_mask(sample)
    if mask is None or sample.is_good:
        return torch.zeros(shape)
    return functional.adaptive_max_pool2d(torch.tensor(mask[None]).float(), tuple(shape))[0]


def main(train_path: str, test_path: str, output_path: str, model_name: str, seconds: str) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    samples = read_samples(train_path)
    good_samples = [sample for sample in samples if sample.is_good]
    is_dinomaly = model_name == "dinomaly"
    defects = [sample for sample in samples if sample.is_localized and not (sample.is_good or is_dinomaly)]
    module = Dinomaly() if is_dinomaly else Supersimplenet(supervised=bool(defects))
    module.trainer = Trainer(max_steps=1000, max_epochs=-1, logger=False)  # read for the schedule, which is replaced
    (optimizer,), _ = module.configure_optimizers()

    def load_images(batch: list[Sample]) -> Tensor:
        return torch.stack([module.pre_processor.transform(read_image(item.image, as_tensor=True)) for item in batch])

    def compute_loss(step: int) -> Tensor:
        batch = [rng.choice(defects if defects and index % 2 else good_samples) for index in range(_BATCH_SIZE)]
        images = load_images(batch)
        if is_dinomaly:
            return module.model(images, global_step=step)
        masks = torch.stack([load_mask(sample, images.shape[2:]) for sample in batch])
        labels = torch.tensor([not sample.is_good for sample in batch])
        return module.loss(*module.model(images, masks, labels))

    module.model.train()
    max_norm = module.trainer_arguments["gradient_clip_val"] or math.inf
    step_count = train_for_duration(float(seconds), optimizer, compute_loss, max_norm)

    module.model.eval()
    test_samples = read_samples(test_path)
    with torch.no_grad():
        batches = batched(test_samples, _BATCH_SIZE, strict=False)
        scores = torch.cat([module.model(load_images(list(batch))).pred_score.flatten() for batch in batches])
    write_metrics(output_path, test_samples, scores.tolist(), train_seconds=float(seconds), steps=step_count)


if __name__ == "__main__":
    main(*sys.argv[1:])
