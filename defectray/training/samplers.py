"""Batch samplers. A batch depends only on the seed, step, rank and mined examples, so a resumed run repeats it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from defectray.imaging.preprocess import Preprocessing
from defectray.synthesis.generic import draw_generic_defect
from defectray.training.augmentation import View, jitter_lighting, render_view, sample_crop
from defectray.training.examples import GOOD_CLASS, Example, sample_mask_point
from defectray.training.hard_negatives import HardNegative

_SYNTHETIC_FRACTION = 0.6  # of defect crops
_SYNTHETIC_NEGATIVE_FRACTION = 0.15  # of good crops
_FALSE_POSITIVE_FRACTION = 0.2  # of good crops
_HARD_NEGATIVE_FRACTION = 0.4  # of good crops
_MIN_HARD_NEGATIVE_WEIGHT = 20  # so that one mislabeled image cannot fill the hard-negative fraction
_GENERIC_DEFECT_FRACTION = 0.06  # of all crops
_MIN_WHOLE_IMAGE_BATCH_SIZE = 4
_MAX_WHOLE_IMAGE_PIXELS = 1024**2
_WHOLE_IMAGE_FRACTION_WITH_PSEUDO_MASKS = 0.15
_MAX_SHRINK_FRACTION = 0.12

type _PoolName = Literal["real", "synthetic", "unlocalized"]


class Batch(NamedTuple):
    images: Tensor  # (N, H, W, C) uint8
    brightness: Tensor  # (N,), of the whole images
    masks: Tensor  # (N, H, W) uint8: each pixel's class index, or IGNORE_INDEX
    classes: Tensor  # (N,)


def _collate_views(views: Sequence[View]) -> Batch:
    return Batch(*(torch.from_numpy(np.stack(column)) for column in zip(*views, strict=True)))


class WholeImageSampler:
    """Samples square images, flipped and slightly shrunk. They are never cropped, which could remove the defect."""

    def __init__(self, examples: Sequence[Example], seed: int, balance_classes: bool, rotate: bool) -> None:
        self._examples = examples
        self._seed = seed
        self._rotate = rotate
        classes = np.array([example.class_index for example in examples])
        weights = 1 / np.bincount(classes)[classes] if balance_classes else np.ones(len(classes))
        self._probabilities = weights / weights.sum()

    def __call__(self, step: int, batch_size: int, rank: int = 0) -> Batch:
        rng = np.random.default_rng([self._seed, step, rank])
        views = []
        for index in rng.choice(len(self._examples), batch_size, p=self._probabilities).tolist():
            example = self._examples[index]
            zoom = 1 - _MAX_SHRINK_FRACTION * rng.uniform(-1, 1, 2).clip(0)
            center = example.size_xy / 2 * (1 + (1 / zoom - 1) * rng.uniform(-1, 1, 2))
            view = render_view(example, None, center, zoom, example.size_xy, rng)
            if self._rotate and rng.random() < 0.5:
                view = view._replace(pixels=np.rot90(view.pixels))
            views.append(view)
        return _collate_views(views)


class CropSampler:
    """Samples crops around defects that have masks, and whole images for defects that have only a label.

    If `generic_class` is not 0, some good crops get a generic synthetic defect and that class index.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        seed: int,
        balance_classes: bool,
        generic_class: int = 0,
        vary_lighting: bool = False,
    ) -> None:
        self._examples = examples
        self._seed = seed
        self._balance_classes = balance_classes
        self._generic_class = generic_class
        self._vary_lighting = vary_lighting
        self.set_pseudo_masked_examples([])
        self.set_hard_negatives([])
        self.unlocalized_examples = [example for example in examples if not example.is_localized]
        self.good_examples = self._pools["real", GOOD_CLASS]
        self._false_positives = [example for example in self.good_examples if example.packed_mask is not None]

    def set_pseudo_masked_examples(self, pseudo_masked: list[Example]) -> None:
        """Also sample crops from these examples, in place of most whole images."""
        self._pools: dict[tuple[_PoolName, int], list[Example]] = {}
        for example in [*self._examples, *pseudo_masked]:
            self._pools.setdefault((_get_pool_name(example), example.class_index), []).append(example)
        real_counts = self._count_by_class("real")
        synthetic_counts = self._count_by_class("synthetic")
        unlocalized_counts = self._count_by_class("unlocalized")
        whole_image_counts = np.concatenate([real_counts[:1], unlocalized_counts[1:]])
        self._crop_probabilities = _compute_class_probabilities(real_counts + synthetic_counts, self._balance_classes)
        self._whole_image_probabilities = _compute_class_probabilities(whole_image_counts, self._balance_classes)

        if pseudo_masked:
            max_fraction = _WHOLE_IMAGE_FRACTION_WITH_PSEUDO_MASKS
        elif synthetic_counts[1:].any():
            max_fraction = 0.6
        else:
            max_fraction = 0.8 if self._generic_class else 1.0
        defect_count = unlocalized_counts.sum() + real_counts[1:].sum()
        self._whole_image_fraction = min(float(unlocalized_counts.sum() / max(defect_count, 1)), max_fraction)

    def set_hard_negatives(self, hard_negatives: list[HardNegative]) -> None:
        """Sample a fraction of the good crops around these, in proportion to their weights."""
        weights = np.array([hard_negative.weight for hard_negative in hard_negatives])
        total_weight = max(weights.sum(), _MIN_HARD_NEGATIVE_WEIGHT)
        self._hard_negatives = hard_negatives
        self._hard_negative_cdf = _HARD_NEGATIVE_FRACTION * weights.cumsum() / total_weight

    def __call__(self, step: int, batch_size: int, rank: int = 0) -> Batch:
        rng = np.random.default_rng([self._seed, step, rank])
        shared_rng = np.random.default_rng([self._seed, step])  # all ranks use the same kind of batch
        if shared_rng.random() < self._whole_image_fraction:
            return self._sample_whole_images(max(batch_size // 4, _MIN_WHOLE_IMAGE_BATCH_SIZE), rng)
        views = []
        for _ in range(batch_size):
            view = self._sample_any_crop(rng)
            views.append(jitter_lighting(view, rng) if self._vary_lighting else view)
        return _collate_views(views)

    def _count_by_class(self, pool_name: _PoolName) -> np.ndarray:
        class_count = max(class_index for _, class_index in self._pools) + 1
        return np.array([len(self._pools.get((pool_name, index), ())) for index in range(class_count)], float)

    def _sample_whole_images(self, batch_size: int, rng: np.random.Generator) -> Batch:
        examples = []
        for _ in range(batch_size):
            class_index = int(rng.choice(len(self._whole_image_probabilities), p=self._whole_image_probabilities))
            pool = self._pools["real" if class_index == GOOD_CLASS else "unlocalized", class_index]
            examples.append(pool[rng.integers(len(pool))])
        height, width = Preprocessing(_MAX_WHOLE_IMAGE_PIXELS, 1).get_output_shape(*examples[0].pixels.shape[:2])
        size = np.array([width, height])
        views = [render_view(item, None, item.size_xy / 2, size / item.size_xy, size, rng) for item in examples]
        return _collate_views(views)

    def _sample_any_crop(self, rng: np.random.Generator) -> View:
        if self._generic_class and rng.random() < _GENERIC_DEFECT_FRACTION:
            view = self._sample_class_crop(GOOD_CLASS, rng)
            defect_mask = draw_generic_defect(view.pixels, float(view.brightness), rng)
            if defect_mask is None:
                return view
            view.mask[defect_mask] = self._generic_class
            return view._replace(class_index=np.array(self._generic_class))
        class_index = int(rng.choice(len(self._crop_probabilities), p=self._crop_probabilities))
        return self._sample_class_crop(class_index, rng)

    def _sample_class_crop(self, class_index: int, rng: np.random.Generator) -> View:
        is_good = class_index == GOOD_CLASS
        if is_good and self._hard_negatives:
            index = self._hard_negative_cdf.searchsorted(rng.random(), side="right")
            if index < len(self._hard_negatives):
                return sample_crop(self._hard_negatives[index].example, self._hard_negatives[index].center, rng)

        real = self._pools.get(("real", class_index), [])
        synthetic = self._pools.get(("synthetic", class_index), [])
        prefer_synthetic = rng.random() < (_SYNTHETIC_NEGATIVE_FRACTION if is_good else _SYNTHETIC_FRACTION)
        pool = (synthetic or real) if prefer_synthetic else (real or synthetic)
        false_positive_fraction = _FALSE_POSITIVE_FRACTION * min(len(self._false_positives) / 10, 1)
        if is_good and self._false_positives and rng.random() < false_positive_fraction:
            pool = self._false_positives
        example = pool[rng.integers(len(pool))]
        point = None if example.packed_mask is None else sample_mask_point(example.packed_mask, rng)
        return sample_crop(example, point, rng)


def _get_pool_name(example: Example) -> _PoolName:
    if not example.is_localized:
        return "unlocalized"
    return "synthetic" if example.synthetic else "real"


def _compute_class_probabilities(counts: np.ndarray, balance_classes: bool) -> np.ndarray:
    """If balanced, half is good and the other half is divided equally among the defect classes."""
    weights = counts.copy()
    if balance_classes:
        weights = (counts > 0).astype(float)
        weights[GOOD_CLASS] = max(weights[1:].sum(), 1)
    return weights / weights.sum()
