"""`train` on data that has only good images, or only defects."""

import cv2
import numpy as np
import pytest

import defectray
from defectray import storage
from defectray.imaging.decode import encode_png
from defectray.inference.artifact import load_package
from small_models import make_examples
from store_helpers import read_current_rows

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_good_images_alone_train_a_patch_memory_that_calibrates_on_every_part(tmp_path):
    data_directory = tmp_path / "data"
    # An even seed gives a good image, and an odd seed a defect.
    for index, example in enumerate(make_examples(range(0, 32, 2))):
        storage.write(f"{data_directory}/train/good/{index}.png", encode_png(example.pixels))
    for index, example in enumerate(make_examples(range(60, 66, 2))):
        storage.write(f"{data_directory}/test/good/{index}.png", encode_png(example.pixels))
    for index, example in enumerate(make_examples(range(61, 67, 2))):
        storage.write(f"{data_directory}/test/blot/{index}.png", encode_png(example.pixels))
        storage.write(f"{data_directory}/test/blot/{index}_mask.png", encode_png(example.mask * np.uint8(255)))

    summary = defectray.train(data_directory, tmp_path / "model", settings={"bank": 200})
    assert load_package(summary.out).artifact.architecture == "patch-memory"
    assert summary.calibration.good_images == 16
    assert summary.test_metrics["recall"] == 1
    assert summary.test_metrics["located"] == 1
    assert summary.test_metrics["per_class"]["unknown"]["images"] == 0

    recalibrated = defectray.calibrate(summary.out, data_directory, tmp_path / "recalibrated")
    assert recalibrated.calibration == summary.calibration


@pytest.mark.slow
def test_defects_alone_train_a_classifier_without_onnx_that_rejects_every_image(tmp_path):
    data_directory = tmp_path / "data"
    image_count = 24
    textures = [("grainy", (1, 1)), ("streaked", (15, 1))]
    for seed in range(image_count):
        label, kernel_size = textures[seed % len(textures)]
        noise = cv2.blur(np.random.default_rng(seed).normal(0, 1, (64, 64)), kernel_size)
        pixels = (120 + 15 * noise / noise.std()).astype(np.uint8)
        storage.write(f"{data_directory}/{label}_{seed}.png", encode_png(pixels))

    summary = defectray.train(
        data_directory, tmp_path / "model", model="destin", steps=20, image_size=64, label_pattern="[a-z]+", workers=2
    )
    assert summary.test_metrics["accuracy"] == 1
    assert summary.test_metrics["image_auroc"] is None

    defectray.score(summary.out, data_directory, tmp_path / "results")
    rows = read_current_rows(tmp_path / "results", tmp_path)
    assert len(rows) == image_count
    for row in rows:
        assert row["is_defect"]
        assert f"/{row['label']}_" in row["path"]
    with pytest.raises(defectray.InputError, match="without good images"):
        defectray.calibrate(summary.out, data_directory, tmp_path / "recalibrated")
