"""Training with a region of interest."""

import numpy as np
import pytest

import defectray
from defectray.data.demo_data import draw_part
from defectray.imaging.decode import encode_png
from defectray.inference.artifact import load_package
from support import TRAINING


@pytest.mark.slow
def test_trained_model_inspects_only_the_mask(ray_cluster, data, tmp_path):
    (pixels,), _ = draw_part("good", seed=5000)
    mask = np.zeros(pixels.shape[:2], np.uint8)
    mask[16:144, 8:136] = 255
    mask[16:40, 8:32] = 0
    (tmp_path / "mask.png").write_bytes(encode_png(mask))
    options = TRAINING | {"steps": 4, "workers": 1}
    trained = defectray.train(data, tmp_path / "model", region_of_interest=tmp_path / "mask.png", **options)

    package = load_package(trained.out)
    assert str(package.artifact.preprocessing.region_of_interest) == "8,16,136,144"
    assert package.provenance["options"]["region_of_interest"]["x1"] == 136
    detector = defectray.load(trained.out)
    occluded_pixels = pixels.copy()
    occluded_pixels[mask == 0] = 255
    assert detector.predict(occluded_pixels) == detector.predict(pixels)
    with pytest.raises(defectray.UnreadableError, match="does not contain"):
        detector.predict(pixels[:, :100])
