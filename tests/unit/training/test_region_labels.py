"""Training data under a region of interest."""

from dataclasses import replace

import numpy as np
import pytest

from dataset_helpers import encode_mask
from defectray import InputError
from defectray.data.metadata import read_metadata
from defectray.data.sample import ClassAnnotation, Sample
from defectray.imaging.decode import encode_png
from defectray.imaging.preprocess import Preprocessing
from defectray.imaging.region_of_interest import RegionOfInterest, parse_region_of_interest
from defectray.training.config import choose_preprocessing
from defectray.training.preparation import ExampleLoader, TrainingRow
from defectray.training.region_labels import restrict_to_region
from small_models import make_config

FRAME_SHAPE = (900, 1200)
REGION = RegionOfInterest(600, 300, 920, 540)
INSIDE = np.s_[340:346, 700:706]
OUTSIDE = np.s_[100:106, 100:106]


def write_sample(directory, name, split="train", **defects):
    pixels = np.full((*FRAME_SHAPE, 1), 150, np.uint8)
    annotations = []
    for label, window in defects.items():
        mask = np.zeros(FRAME_SHAPE, bool)
        mask[window] = True
        pixels[mask] = 20
        (directory / f"{name}-{label}.png").write_bytes(encode_mask(mask))
        annotations.append(ClassAnnotation(label, str(directory / f"{name}-{label}.png")))
    (directory / f"{name}.png").write_bytes(encode_png(pixels))
    sample = Sample(str(directory / f"{name}.png"), "good", split=split)
    return sample.with_annotations(annotations) if annotations else sample


def restrict_samples(samples, region=REGION):
    def map_samples(_activity, selected_samples, function):
        return {sample.image: function(sample) for sample in selected_samples}

    return restrict_to_region(samples, {sample.image: read_metadata(sample) for sample in samples}, region, map_samples)


def test_defects_outside_the_region_count_only_in_the_test(tmp_path):
    samples, _ = restrict_samples(
        [
            write_sample(tmp_path, "inside", pit=INSIDE),
            write_sample(tmp_path, "outside", pit=OUTSIDE),
            write_sample(tmp_path, "both", pit=OUTSIDE, chip=INSIDE),
            write_sample(tmp_path, "validation", "val", pit=OUTSIDE),
            write_sample(tmp_path, "test", "test", pit=OUTSIDE),
            replace(write_sample(tmp_path, "unlocalized"), label="stain"),
            replace(write_sample(tmp_path, "synthetic", pit=OUTSIDE), synthetic=True),
        ]
    )
    assert [sample.labels for sample in samples] == [("pit",), ("good",), ("chip",), ("good",), ("pit",), ("stain",)]
    assert not samples[1].is_localized


def test_defect_in_a_hole_of_the_mask_is_good(tmp_path):
    mask = np.ones(FRAME_SHAPE, bool)
    mask[330:360, 690:720] = False
    (tmp_path / "region.png").write_bytes(encode_mask(mask))
    region = parse_region_of_interest(tmp_path / "region.png")
    (sample,), _ = restrict_samples([write_sample(tmp_path, "hidden", pit=INSIDE)], region)
    assert sample.is_good


def test_image_size_follows_the_region_and_masks_are_cropped(tmp_path):
    (sample,), metadata = restrict_samples([write_sample(tmp_path, "inside", pit=INSIDE)])
    config = replace(make_config("defect-map"), region_of_interest=REGION)
    preprocessing = choose_preprocessing(config, list(metadata.values()))
    assert preprocessing.max_pixels == 384**2  # the whole frame would need 1039**2

    example = ExampleLoader(config.classes, preprocessing)(TrainingRow(sample, 0, 0, 0))
    assert example.pixels.shape == (240, 320, 1)
    assert example.mask[40:46, 100:106].sum() == example.mask.sum() == 36
    np.testing.assert_array_equal(example.mask, example.pixels[..., 0] == 20)


def test_false_positive_box_outside_the_region_is_dropped(tmp_path):
    sample = replace(write_sample(tmp_path, "good"), false_positive_box=(0, 0, 50, 50))
    loader = ExampleLoader(["good", "pit"], Preprocessing(384**2, 1, region_of_interest=REGION))
    assert loader(TrainingRow(sample, 0, 0, 0)).mask is None


def test_image_that_does_not_suit_the_region_is_refused(tmp_path):
    samples = [write_sample(tmp_path, "good")]
    with pytest.raises(InputError, match=r"good\.png is 1200x900 pixels, and does not contain"):
        restrict_samples(samples, replace(REGION, x1=1201))
    (tmp_path / "region.png").write_bytes(encode_mask(np.ones((450, 600), bool)))
    with pytest.raises(InputError, match="mask of the region of interest is 600x450"):
        restrict_samples(samples, parse_region_of_interest(tmp_path / "region.png"))
