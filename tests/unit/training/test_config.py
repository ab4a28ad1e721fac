from dataclasses import replace

import pytest

from defectray import InputError
from defectray.data.metadata import ImageMetadata, choose_image_size, compute_white_level
from defectray.data.sample import Sample
from defectray.training.model_selection import check_requirements, choose_architecture
from small_models import make_config


@pytest.mark.parametrize(
    ("architecture", "labels", "message"),
    [
        ("unet-softmax", ["good", "pit"], "no mask or box"),
        ("patch-svdd", ["cut", "pit"], "no defect-free images.*--model classifier"),
        ("defect-map", ["good"], "no defect.*--model patch-memory"),
        ("vgg13-cbam", ["pit"], "only one class"),
    ],
)
def test_data_that_an_architecture_cannot_use_is_rejected(architecture, labels, message):
    with pytest.raises(InputError, match=message):
        check_requirements(architecture, [Sample("a.png", label) for label in labels], "The data")


def test_default_architecture_depends_on_the_classes():
    good, pit, cut = (Sample("a.png", label) for label in ("good", "pit", "cut"))
    assert choose_architecture([good, pit]) == "defect-map"
    assert choose_architecture([good]) == "patch-memory"
    assert choose_architecture([pit, cut]) == "classifier"
    assert choose_architecture([good, replace(pit, feedback=True)]) == "patch-memory"


def test_settings_are_converted_to_their_types():
    config = make_config("vgg13-cbam", "paper", **{"variant": " 04", "batch-norm": "True"})
    assert config.settings.to_record() == {"variant": 4, "width": 64, "batch_norm": True}


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("vgg13-cbam", {"variant": 6}, "variant cannot be '6'.*less than or equal to 5"),
        ("vgg13-cbam", {"width": "0"}, "width cannot be '0'.*greater than or equal to 1"),
        ("vgg13-cbam", {"width": "1.5"}, "width cannot be '1.5'.*integer"),
        ("vgg13-cbam", {"backbone": "x"}, "no setting 'backbone'. Choose from: variant, width, batch_norm"),
        ("defect-map", {"unknown": "maybe"}, "unknown cannot be 'maybe'.*boolean"),
        ("defect-map", {"ensemble_size": 2}, "no setting 'ensemble_size'"),
        ("unet-softmax", {"stages": "all"}, "'both', 'unet' or 'softmax'"),
    ],
)
def test_invalid_setting_is_named_with_its_value(architecture, settings, message):
    with pytest.raises(InputError, match=message):
        make_config(architecture, **settings)


def test_small_defects_raise_the_image_size_and_the_sensor_sets_the_white_level():
    def make_metadata(defect_pixels, max_value=0):
        return [ImageMetadata("", "", defect_pixels, 2000, 2000, False, max_value)]

    assert [choose_image_size(make_metadata(pixels)) for pixels in (0, 10_000, 400, 9)] == [666, 384, 600, 2000]
    assert [compute_white_level(make_metadata(0, value)) for value in (0, 1900, 60_000)] == [65535, 4095, 65535]
