"""Hard-negative mining and pseudo-masks."""

from dataclasses import replace

import numpy as np
import pytest

from defectray.inference.backends.torch_backend import restore_model
from defectray.training.examples import IGNORE_INDEX, make_example
from defectray.training.hard_negatives import HardNegative, mine_hard_negatives
from defectray.training.pseudo_masks import generate_pseudo_masks
from defectray.training.samplers import CropSampler
from small_models import make_examples, train_small_model


def test_hardest_negative_is_the_defect_like_region_anywhere_in_a_large_image():
    model = restore_model(train_small_model("defect-map"))
    good, defective = make_examples([200, 201])
    image = np.tile(good.pixels, (12, 14, 1))
    image[448:512, 576:640][defective.mask > 0] //= 3
    expected_center = np.argwhere(defective.mask).mean(0)[::-1] + np.array([576, 448])
    examples = [good, make_example(image, 0, None, False)]
    for seed in range(3):
        hard_negatives = mine_hard_negatives(model, examples, 10**6, np.random.default_rng(seed))
        hardest = max(hard_negatives, key=lambda hard_negative: hard_negative.weight)
        assert hardest.weight > 0.5
        assert np.abs(hardest.center - expected_center).max() < 16


def test_mining_stops_at_the_pixel_budget():
    model = restore_model(train_small_model("defect-map"))
    hard_negatives = mine_hard_negatives(model, make_examples(range(0, 40, 2)), 5 * 64**2, np.random.default_rng(0))
    assert len({hard_negative.example.row_index for hard_negative in hard_negatives}) == 5


@pytest.mark.parametrize(("count", "min_fraction", "max_fraction"), [(1, 0.005, 0.04), (100, 0.33, 0.47)])
def test_many_hard_negatives_fill_their_fraction_of_good_crops_and_one_does_not(count, min_fraction, max_fraction):
    sampler = CropSampler(make_examples(range(8)), 0, True)
    (good,) = make_examples([0])
    black = replace(good, pixels=np.zeros_like(good.pixels))
    sampler.set_hard_negatives([HardNegative(black, np.array([32, 32]), 1.0)] * count)
    batch = sampler(0, 1500)
    is_black = ~batch.images[batch.classes == 0].numpy().any((1, 2, 3))
    assert min_fraction < is_black.mean() < max_fraction


@pytest.mark.parametrize("seed", range(4))
def test_pseudo_mask_covers_the_defect_in_any_tile(seed):
    model = restore_model(train_small_model("defect-map", masks=False, head_first=True))
    model.tile_size = 160
    rng = np.random.default_rng(seed)
    good, defective = make_examples([200 + 2 * seed, 201 + 2 * seed])
    top, left = rng.integers((129, 321))
    true_mask = np.zeros((192, 384), bool)
    true_mask[top : top + 64, left : left + 64] = defective.mask
    image = np.tile(good.pixels, (3, 6, 1))
    image[true_mask] //= 3
    (example,) = generate_pseudo_masks(model, [make_example(image, 1, None, False)], 1, rng)
    ignored = example.unpack_mask(example.packed_other_masks[IGNORE_INDEX])
    assert np.abs(np.argwhere(example.mask).mean(0) - np.argwhere(true_mask).mean(0)).max() < 12
    assert ignored[true_mask].mean() > 0.9
    assert ignored.mean() < 0.2


def test_pseudo_masks_stop_at_the_pixel_budget_and_include_a_rare_class():
    model = restore_model(train_small_model("defect-map"))
    examples = make_examples(range(1, 60, 2), masks=False)
    examples.append(replace(examples[0], class_index=2))
    pseudo_masked = generate_pseudo_masks(model, examples, 5 * 64**2, np.random.default_rng(0))
    assert sorted(example.class_index for example in pseudo_masked) == [1, 1, 1, 1, 2]


def test_pseudo_masked_crops_replace_the_majority_of_whole_image_batches():
    sampler = CropSampler(make_examples(range(8), masks=False), 0, True)

    def compute_crop_fraction():
        return np.mean([sampler(step, 8).images.shape[1] == 128 for step in range(200)])

    assert compute_crop_fraction() == 0
    sampler.set_pseudo_masked_examples(make_examples([1, 3]))
    assert 0.75 < compute_crop_fraction() < 0.95
