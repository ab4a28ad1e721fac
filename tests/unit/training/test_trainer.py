import cv2
import numpy as np
import pytest
import torch

from defectray.inference.backends.torch_backend import restore_model
from defectray.training.data_loading import load_batches
from defectray.training.methods import segmentation
from defectray.training.samplers import CropSampler
from defectray.training.trainer import Trainer
from small_models import make_examples, train_small_model

CPU = torch.device("cpu")


@pytest.mark.parametrize("options", [{}, {"masks": False, "head_first": True}], ids=str)
def test_resumed_trainer_ends_with_the_same_weights(tmp_path, monkeypatch, options):
    artifact = train_small_model("defect-map", **options)

    def create_trainer(model):
        examples = make_examples(range(20), masks=not options)
        return Trainer(segmentation.SupervisedSegmentation(model, examples, 0, True), 8, CPU)

    def has_encoder_changed(model):
        initial = restore_model(artifact).encoder.state_dict()
        return any(not torch.equal(initial[key], value) for key, value in model.encoder.state_dict().items())

    monkeypatch.setattr(segmentation, "_FIRST_PSEUDO_MASK_STEP", 4)
    model = restore_model(artifact)
    trainer = create_trainer(model)
    list(trainer.run_steps(range(4), 4))
    assert has_encoder_changed(model) == (not options)
    trainer.save_checkpoint(str(tmp_path), 0)

    resumed_model = restore_model(artifact)
    resumed_trainer = create_trainer(resumed_model)
    resumed_trainer.load_checkpoint(str(tmp_path), 0)
    assert resumed_trainer.completed_steps == 4
    list(trainer.run_steps(range(4, 8), 4))
    list(resumed_trainer.run_steps(range(4, 8), 4))
    assert model.serialize_weights() == resumed_model.serialize_weights()
    assert has_encoder_changed(model)


def test_dataloader_workers_yield_the_same_batches_in_the_same_order():
    cv2.setNumThreads(2)
    cv2.GaussianBlur(np.zeros((2000, 2000), np.float32), (0, 0), 1)  # starts OpenCV's thread pool
    sampler = CropSampler(make_examples(range(8)), 0, True)
    expected = [sampler(step, 2).images for step in range(3, 9)]
    for worker_count in (0, 2):
        batches = load_batches(CPU, lambda step: sampler(step, 2), range(3, 9), worker_count)
        torch.testing.assert_close([batch.images for batch in batches], expected)
