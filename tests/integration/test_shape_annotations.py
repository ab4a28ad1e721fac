"""Boxes and polygons in labelme files with embedded images, through `audit`, `balance` and `train`."""

import base64
import json

import cv2
import numpy as np
import pytest

import defectray
from defectray.data.dataset import read_samples
from defectray.data.demo_data import draw_part
from defectray.data.loading import load_sample
from defectray.data.sample import expand_by_class
from defectray.distributed.train import example_store
from defectray.imaging.decode import encode_png
from defectray.imaging.preprocess import Preprocessing
from defectray.training.examples import IGNORE_INDEX
from defectray.training.preparation import ExampleLoader, index_rows
from defectray.training.samplers import CropSampler

pytestmark = pytest.mark.usefixtures("ray_cluster")

STAIN_POLYGON = [[24, 24], [32, 24], [28, 32]]


@pytest.fixture(scope="module")
def labelme_directory(tmp_path_factory):
    """Every third image has a scratch with a bounding box, and every sixth also has a stain with a polygon."""
    directory = tmp_path_factory.mktemp("labelme")
    for seed in range(30):
        has_scratch = seed % 3 == 0
        has_stain = seed % 6 == 0
        (pixels,), mask = draw_part("scratch" if has_scratch else "good", seed)
        shapes = []
        if has_scratch:
            x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
            corners = [[x - 4, y - 4], [x + width + 4, y + height + 4]]
            shapes.append({"label": "scratch", "shape_type": "rectangle", "points": corners})
        if has_stain:
            cv2.fillPoly(pixels, [np.array(STAIN_POLYGON)], 60)
            shapes.append({"label": "stain", "points": STAIN_POLYGON})
        image_data = base64.b64encode(encode_png(pixels)).decode()
        document = {"shapes": shapes, "imagePath": "missing.png", "imageData": image_data}
        (directory / f"{seed:02}.json").write_text(json.dumps(document))
    return directory


def test_audit_and_balance_preserve_the_mask_of_each_class(labelme_directory, tmp_path):
    defectray.audit(labelme_directory, tmp_path / "audited")
    summary = defectray.balance(tmp_path / "audited", tmp_path / "balanced")
    assert summary.synthetic["scratch"] > 0
    assert summary.synthetic["stain"] > 0

    originals_by_content = {loaded.data: loaded for loaded in map(load_sample, read_samples(labelme_directory))}
    copies = [load_sample(sample) for sample in read_samples(summary.table) if not sample.synthetic]
    assert len(copies) == len(originals_by_content)
    for copy in copies:
        original = originals_by_content[copy.data]
        assert copy.class_masks.keys() == original.class_masks.keys()
        for label in copy.class_masks:
            assert np.array_equal(copy.get_defect_mask(label), original.get_defect_mask(label))


def test_a_training_mask_has_every_class_and_ignores_the_rest_of_a_box(labelme_directory):
    samples = expand_by_class(read_samples(labelme_directory)[:2])
    rows = index_rows(samples, {sample.image: sample.image for sample in samples})
    loader = ExampleLoader(["good", "scratch", "stain"], Preprocessing(384**2, 1))
    examples = example_store.load_examples(example_store.prepare_examples(rows, loader))
    sampler = CropSampler(examples, seed=0, balance_classes=True)
    batch = sampler(0, 64)
    assert {0, 1, 2, IGNORE_INDEX} in [set(np.unique(mask)) for mask in batch.masks]
    assert not batch.masks[batch.classes == 0].any()


@pytest.mark.slow
def test_train_learns_from_boxes(labelme_directory, tmp_path):
    summary = defectray.train(labelme_directory, tmp_path, recipe="fast", steps=80)
    assert summary.test_metrics["image_auroc"] > 0.9
    assert defectray.load(tmp_path).classes == ["good", "scratch", "stain", "unknown"]
