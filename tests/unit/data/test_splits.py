from dataclasses import replace

import numpy as np
import pytest

from defectray.data.sample import SPLITS, Sample
from defectray.data.splits import split_by_part


def split_samples(samples, seed=0):
    """Split with a unique digest for each image."""
    return split_by_part(samples, {sample.image: sample.image for sample in samples}, seed)


def generate_samples(rng, split=""):
    """Return 57 parts with 1 to 5 views each. Some views of a defective part are good."""
    part_labels = ["good"] * 40 + ["dent"] * 12 + ["crack"] * 4 + ["rare"]
    samples = []
    for part_index, part_label in enumerate(part_labels):
        for view_index in range(rng.integers(1, 6)):
            label = part_label if view_index == 0 or rng.random() < 0.8 else "good"
            samples.append(Sample(f"{part_index}-{view_index}", label, group=f"p{part_index}", split=split))
    return samples


@pytest.mark.parametrize("seed", range(20))
def test_splits_are_disjoint_by_part_stratified_and_order_independent(seed):
    samples = generate_samples(np.random.default_rng(seed))
    result = split_samples(samples, seed)
    labels_by_split = {split: {sample.label for sample in result if sample.split == split} for split in SPLITS}
    assert len({(sample.group, sample.split) for sample in result}) == len({sample.group for sample in samples})
    assert labels_by_split["train"] == {"good", "dent", "crack", "rare"}
    assert labels_by_split["val"] >= {"good", "dent"}
    assert labels_by_split["test"] >= {"good", "dent", "crack"}
    assert set(split_samples(samples[::-1], seed)) == set(result)


def test_explicit_train_split_yields_validation_but_no_test():
    samples = generate_samples(np.random.default_rng(0), split="train")
    assert {sample.split for sample in split_samples(samples)} == {"train", "val"}


def test_good_views_of_defective_parts_reach_every_split():
    samples = [Sample(f"{part}{label}", label, group=str(part)) for part in range(6) for label in ("good", "crack")]
    assert {sample.split for sample in split_samples(samples) if sample.is_good} == set(SPLITS)


def test_identical_files_get_the_same_split():
    digests = {f"{index}{suffix}": str(index) for index in range(30) for suffix in "ab"}
    result = split_by_part([Sample(image, "good", group=image) for image in digests], digests, seed=0)
    assert len({(digests[sample.image], sample.split) for sample in result}) == 30


def test_inferred_parts_are_held_out_in_consecutive_blocks():
    samples = [Sample(f"cam1_{frame:04}.png", "good", group=f"image-{frame * 7919 % 400}") for frame in range(400)]
    splits = [sample.split for sample in split_samples(samples)]
    separated_pair_count = sum(splits[frame] != splits[frame + 1] for frame in range(0, 400, 2))
    assert separated_pair_count <= 2
    assert splits.count("test") == 60


def test_synthetic_sample_is_dropped_if_either_source_part_is_held_out():
    real_samples = [Sample(split, "good", group=split, split=split) for split in SPLITS]
    synthetic_samples = [
        Sample(f"{source}-{background}", "dent", synthetic=True, source_group=source, background_group=background)
        for source, background in [("train", "train"), ("train", "val"), ("test", "train")]
    ]
    result = split_samples(real_samples + synthetic_samples)
    assert [sample.image for sample in result if sample.synthetic] == ["train-train"]


def test_feedback_changes_no_other_split_and_is_never_held_out():
    samples = [Sample(f"{index}", "good", group=f"part{index}") for index in range(20)]
    feedback = [Sample(f"f{index}", "good", group=f"part{index}", feedback=True) for index in range(40)]
    baseline = split_samples(samples)
    held_out_groups = {sample.group for sample in baseline if sample.split != "train"}
    expected_feedback = [replace(sample, split="train") for sample in feedback if sample.group not in held_out_groups]
    assert split_samples(samples + feedback) == baseline + expected_feedback
