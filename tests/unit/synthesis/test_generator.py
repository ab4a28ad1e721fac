import numpy as np

from defectray.synthesis.generator import DefectGenerator, SyntheticImage
from defectray.synthesis.outcomes import Outcome, count_outcomes, format_blend_counts
from defectray.synthesis.planning import build_requests, pair_requests
from defectray.synthesis.sources import SourceImage
from image_helpers import render_part

LABELS = ["good"] * 4 + ["pit", "chip", "scratch"]


def build_generator():
    images = [render_part(label, seed) for seed, label in enumerate(LABELS)]
    source_images = [
        SourceImage(label, group=str(index), has_mask=label != "good", is_source=label != "good", area=40_000)
        for index, label in enumerate(LABELS)
    ]
    return DefectGenerator(source_images, images.__getitem__, seed=0)


def test_synthetic_negatives_are_good_patches_or_cleanly_inpainted_defects():
    images = list(build_generator().generate_images({"good": 12}))
    assert {LABELS[image.source_index] for image in images if image.method == "decoy"} == {"good"}
    assert {LABELS[image.source_index] for image in images if image.method == "repair"} == {"pit", "scratch"}


def test_negatives_are_generated_only_with_a_blended_defect():
    generator = build_generator()
    outcomes = [
        Outcome(request.label, None if isinstance(result, SyntheticImage) else result)
        for group in pair_requests({"pit": 1, "unlocalized": 2, "good": 4})
        for request, result in zip(group, generator.generate_group(group), strict=True)
    ]
    counts = count_outcomes(outcomes)
    assert counts == {
        "good": {"requested": 4, "succeeded": 1, "failed": {"no_paired_blend": 3}},
        "pit": {"requested": 1, "succeeded": 1, "failed": {}},
        "unlocalized": {"requested": 2, "succeeded": 0, "failed": {"no_source": 2}},
    }
    message = format_blend_counts("unlocalized", counts["unlocalized"])
    assert message.startswith("Blends of unlocalized: 0 of 2 succeeded; 2 had no localized defect")


def test_images_are_independent_of_the_request_order():
    counts = {"pit": 3, "scratch": 3}
    expected_images = list(build_generator().generate_images(counts))
    generator = build_generator()
    images = [generator.generate_image(request) for request in reversed(build_requests(counts))]
    for image, expected in zip(reversed(images), expected_images, strict=True):
        assert np.array_equal(image.pixels, expected.pixels)
        assert np.array_equal(image.mask, expected.mask)
