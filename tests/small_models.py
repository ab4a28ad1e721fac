"""Any architecture of the registry, trained in this process on 64-pixel images in a few seconds."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import torch

from defectray.data.sample import Sample
from defectray.evaluation.calibration import Calibration
from defectray.exporters.network import export_network
from defectray.imaging.preprocess import Preprocessing, convert_channels
from defectray.inference.artifact import ModelArtifact, ModelPackage, save_package
from defectray.inference.input_range import InputRange
from defectray.models.encoders import get_backbone_names, load_pretrained_encoders
from defectray.models.pretrained import read_pretrained_weights
from defectray.models.registry import get_model_class
from defectray.training.config import resolve_config
from defectray.training.cross_validation import get_inference_model
from defectray.training.examples import make_example
from defectray.training.methods.cross_fitting import select_member_examples
from defectray.training.recipes import TRAINING_SPECS
from defectray.training.request import TrainingRequest
from defectray.training.stages import GradientMethod

IMAGE_SIZE = 64
STEPS = {"attention-cnn": 120, "vgg13-cbam": 120}
DEFAULT_STEPS = 50


def make_examples(seeds, channels=1, masks=True):
    """Odd seeds have a dark disc as their defect."""
    examples = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        is_defective = seed % 2
        mask = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
        if is_defective:
            cv2.circle(mask, rng.integers(16, 48, 2).tolist(), int(rng.integers(7, 11)), 1, -1)
        pixels = convert_channels(
            (rng.normal(150, 5, mask.shape) / (1 + 2 * mask)).astype(np.uint8)[..., None], channels
        )
        example = make_example(pixels, is_defective, mask if masks and is_defective else None, False)
        examples.append(replace(example, row_index=seed, part=seed // 2))
    return examples


def make_config(architecture, recipe="default", good_part_count=1, **settings):
    request = TrainingRequest(architecture, recipe, settings, "none", 0.01, 0, None, None, None, None, "cpu")
    good_samples = [Sample("", "good", group=str(index)) for index in range(good_part_count)]
    return resolve_config(architecture, request, [*good_samples, Sample("", "pit", "mask")])


def make_preprocessing(architecture, channels=1):
    model_class = get_model_class(architecture)
    if model_class.resize_mode == "free":
        return Preprocessing(IMAGE_SIZE**2, channels, tile_size=model_class.tile_size)
    return Preprocessing(IMAGE_SIZE**2, channels, shape=(IMAGE_SIZE, IMAGE_SIZE))


def run_gradient_stage(method_class, model, examples, step_count):
    members = model.get_members()
    for index, member in enumerate(members):
        method = method_class(member, select_member_examples(model, examples, index), index, True)
        optimizer = method.create_optimizer()
        method.set_training_mode()
        for step in range(step_count):
            optimizer.zero_grad()
            method.compute_loss(method.sample_batch(step, 8, 0)).backward()
            optimizer.step()


@cache
def train_small_model(architecture, channels=1, masks=True, **settings):
    config = make_config(architecture, **settings)
    preprocessing = make_preprocessing(architecture, channels)
    examples = make_examples(range(0, 40, 1 if TRAINING_SPECS[architecture].is_supervised else 2), channels, masks)
    settings_record = config.settings.to_record()

    torch.manual_seed(0)
    model = config.create_model(preprocessing).channels_last()
    load_pretrained_encoders(model, {name: read_pretrained_weights(name, None) for name in get_backbone_names(model)})
    for stage_class in config.stages:
        if issubclass(stage_class, GradientMethod):
            run_gradient_stage(stage_class, model, examples, STEPS.get(architecture, DEFAULT_STEPS))
        elif stage_class.applies_to(model):
            stage = stage_class(model.eval())
            selected = examples[::2] if stage.good_images_only else examples
            with torch.no_grad():
                stage.finalize(stage.merge(stage.summarize(selected[:12]), stage.summarize(selected[12:])))
    model = get_inference_model(model)
    weights = model.serialize_weights()
    onnx_model = export_network(model.eval())
    return ModelArtifact(
        architecture, settings_record, config.classes, preprocessing, weights, onnx_model, InputRange(20, 0.5)
    )


def save_model(artifact, directory):
    save_package(ModelPackage(artifact, Calibration(0.0, 0.01, 0.1, 9, 9), {}), str(directory))
    return directory
