"""`calibrate` on a model without a product check."""

import math

import pytest

import defectray
from defectray.imaging.decode import encode_png
from defectray.inference.artifact import ModelPackage, load_package, save_package
from product_images import REFUSED_IMAGES, build_artifact, draw_product, save_artifact


def test_calibrate_adds_the_product_check_and_sets_both_thresholds(ray_cluster, tmp_path):
    released = load_package(save_artifact(build_artifact(), tmp_path / "model"))
    provenance = {
        "options": {"seed": 0},
        "splits": {split: {"groups": [], "sha256": []} for split in ("train", "val", "test")},
    }
    save_package(ModelPackage(released.artifact, released.calibration, provenance), str(tmp_path / "model"))
    good_directory = tmp_path / "data" / "good"
    good_directory.mkdir(parents=True)
    images = [draw_product(seed) for seed in range(40)]
    for index, pixels in enumerate(images):
        (good_directory / f"{index}.png").write_bytes(encode_png(pixels))
    other_product, cause = REFUSED_IMAGES["other_product"]
    assert defectray.load(tmp_path / "model").predict(other_product).decision == "pass"

    summary = defectray.calibrate(
        tmp_path / "model", tmp_path / "data", tmp_path / "new", threshold=3, review_rate=0.25
    )
    detector = defectray.load(summary.out)
    assert detector.id == released.artifact.id
    assert detector.threshold == 3
    assert summary.calibration.review_rate == 0.25
    decisions = [detector.predict(pixels).decision for pixels in images]
    assert decisions.count("review") == pytest.approx(10, abs=3)
    assert "reject" not in decisions
    with pytest.raises(defectray.UnreadableError, match=cause):
        detector.predict(other_product)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": math.nan}, "finite"),
        ({"threshold": 1.0, "false_reject_rate": 0.1}, "only one"),
        ({"review_rate": 5}, "--review-rate cannot be 5"),
    ],
)
def test_invalid_calibration_option_is_rejected(options, message, tmp_path):
    model_directory = save_artifact(build_artifact(), tmp_path / "model")
    with pytest.raises(defectray.InputError, match=message):
        defectray.calibrate(model_directory, tmp_path / "data", tmp_path / "new", **options)
