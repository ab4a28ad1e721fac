"""Generate synthetic images for `balance`, `train` and the evaluation report."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import cv2
import numpy as np

from defectray.core.labels import GOOD
from defectray.imaging.masks import resize_mask
from defectray.imaging.morphology import dilate
from defectray.imaging.preprocess import convert_channels
from defectray.imaging.thresholding import extract_mask
from defectray.synthesis.blending import blend_defect
from defectray.synthesis.defect import BLEND_DILATION, Defect, Surface, extract_defects
from defectray.synthesis.inpainting import can_inpaint_cleanly, inpaint
from defectray.synthesis.outcomes import Failure
from defectray.synthesis.patch import shift_transform, warp_mask
from defectray.synthesis.placement import build_affine_matrix
from defectray.synthesis.planning import SynthesisRequest, build_requests
from defectray.synthesis.sources import SourceImage

# Returns the pixels and the defect mask, if any, of the source image with the given index.
ImageLoader = Callable[[int], tuple[np.ndarray, np.ndarray | None]]
# Stored names for a blended defect, a blended defect-free patch and an inpainted defect.
SynthesisMethod = Literal["poisson", "decoy", "repair"]

_MAX_SOURCE_ATTEMPTS = 6
_MAX_BACKGROUND_ATTEMPTS = 5  # per source
_MIN_GOOD_IMAGES = 50  # with fewer, inpainted defective images serve as good images too
_MAX_CACHED_PIXELS = 80_000_000
_MIN_CACHED_IMAGES = 4


@dataclass
class SyntheticImage:
    label: str
    pixels: np.ndarray
    mask: np.ndarray  # the defect, or the blended or inpainted region of a synthetic negative
    source_defect: Defect
    source_index: int  # into the generator's `source_images`
    background_index: int
    method: SynthesisMethod


class DefectGenerator:
    """Each image depends only on `source_images`, `seed` and its request, so workers may generate in any order."""

    def __init__(self, source_images: Sequence[SourceImage], load_image: ImageLoader, seed: int) -> None:
        self._source_images = source_images
        self._seed = seed
        self._good_indices = [index for index, image in enumerate(source_images) if image.label == GOOD]
        self._defect_indices = [index for index, image in enumerate(source_images) if image.is_source]
        self._groups_by_label = _group_sources(source_images, self._defect_indices)
        has_good_images = bool(self._good_indices)

        self._inpaintable_indices = []
        if len(self._good_indices) < _MIN_GOOD_IMAGES:
            self._inpaintable_indices = [
                index for index in self._defect_indices if _is_inpaintable(source_images[index], has_good_images)
            ]
        self._background_indices = self._good_indices + self._inpaintable_indices

        # The caches wrap closures, not methods, so that no reference cycle delays freeing their pixels.
        cache = lru_cache(_compute_cache_size(source_images))

        @cache
        def load_surface(index: int) -> tuple[Surface, np.ndarray]:
            pixels, mask = load_image(index)
            if mask is None:
                return Surface(pixels), _estimate_mask(source_images[index], pixels)
            return Surface(pixels, mask), mask

        @cache
        def load_defects(index: int) -> list[Defect]:
            return extract_defects(*load_surface(index))

        @cache
        def load_background(index: int) -> Surface | None:
            surface, mask = load_surface(index)
            return _remove_defects(surface, mask, load_defects(index), reject_artifacts=has_good_images)

        self._load_surface = load_surface
        self._load_defects = load_defects
        self._load_background = load_background

    def generate_image(self, request: SynthesisRequest) -> SyntheticImage | Failure:
        """Return the requested image or, if every attempt is rejected, the most frequent reason."""
        label, index_in_class = request
        is_negative = label == GOOD
        if is_negative and (image := self._generate_inpainted_negative(index_in_class)):
            return image
        source_groups = self._groups_by_label.get(label)
        if not source_groups:
            return Failure.NO_SOURCE
        if not (self._good_indices if is_negative else self._background_indices):
            return Failure.NO_BACKGROUND

        rng = np.random.default_rng([self._seed, zlib.crc32(label.encode()), index_in_class])
        rejections: Counter[Failure] = Counter()
        for _ in range(_MAX_SOURCE_ATTEMPTS):
            # The group is sampled first, so that a part with many images is not overrepresented.
            source_index = _sample_item(_sample_item(source_groups, rng), rng)
            if is_negative:
                source_index, defects = self._sample_negative_patches(source_index, rng)
            else:
                defects = self._load_defects(source_index)
            if defects and (image := self._blend_into_background(label, source_index, defects, rng, rejections)):
                return image
        return max(rejections, key=rejections.__getitem__, default=Failure.NO_SOURCE)

    def generate_group(self, requests: Sequence[SynthesisRequest]) -> Iterator[SyntheticImage | Failure]:
        """Yield one result per request of a group from `pair_requests`."""
        has_blended_defect = False
        for request in requests:
            if request.label == GOOD and not has_blended_defect:
                yield Failure.NO_PAIRED_BLEND
                continue
            result = self.generate_image(request)
            has_blended_defect = isinstance(result, SyntheticImage)
            yield result

    def generate_images(self, counts: Mapping[str, int]) -> Iterator[SyntheticImage]:
        """Yield the first `counts[label]` images of each class, omitting those that fail."""
        for request in build_requests(counts):
            result = self.generate_image(request)
            if isinstance(result, SyntheticImage):
                yield result

    def _blend_into_background(
        self,
        label: str,
        source_index: int,
        defects: list[Defect],
        rng: np.random.Generator,
        rejections: Counter[Failure],
    ) -> SyntheticImage | None:
        for _ in range(_MAX_BACKGROUND_ATTEMPTS):
            background_index = _sample_item(self._background_indices, rng)
            defect = _sample_item(defects, rng)
            background = self._load_background(background_index)
            if background is None or defect.pixels.dtype != background.pixels.dtype:
                rejections[Failure.NO_BACKGROUND] += 1
                continue
            channel_count = defect.pixels.shape[2]
            if background.pixels.shape[2] != channel_count:
                background = Surface(convert_channels(background.pixels, channel_count))
            if result := blend_defect(defect, background, rng, rejections=rejections):
                method: SynthesisMethod = "decoy" if label == GOOD else "poisson"
                return SyntheticImage(label, result.pixels, result.mask, defect, source_index, background_index, method)
        return None

    def _generate_inpainted_negative(self, index_in_class: int) -> SyntheticImage | None:
        """Odd indices map to the inpaintable images, each of which is used once."""
        if index_in_class % 2 == 0 or index_in_class // 2 >= len(self._inpaintable_indices):
            return None
        index = self._inpaintable_indices[index_in_class // 2]
        inpainted = self._load_background(index)
        if inpainted is None:
            return None
        defect = self._load_defects(index)[0]
        return SyntheticImage(GOOD, inpainted.pixels, defect.build_image_mask(), defect, index, index, "repair")

    def _sample_negative_patches(self, defect_index: int, rng: np.random.Generator) -> tuple[int, list[Defect]]:
        """Return a random good image's index, and its patches under the mask of the image at `defect_index`."""
        good_index = _sample_item(self._good_indices, rng)
        surface, _ = self._load_surface(good_index)
        _, mask = self._load_surface(defect_index)
        patches = extract_defects(surface, resize_mask(mask, surface.pixels.shape))
        # Parts vary in position, so the mask may cross the good part's outline. Blending such a patch distorts the
        # outline, which is acceptable only if the real defects are Poisson-blended on the outline too.
        if any(patch.outline_anchor is not None for patch in patches):
            defects = self._load_defects(defect_index)
            if all(defect.outline_anchor is None or defect.opening is not None for defect in defects):
                patches = _center_on_workpiece(_sample_item(patches, rng))
        return good_index, patches


def _center_on_workpiece(patch: Defect) -> list[Defect]:
    """Move the mask of `patch` to the workpiece's centroid, and clip it to the workpiece's interior."""
    workpiece = patch.surface.workpiece_mask
    moments = cv2.moments(workpiece.view(np.uint8))
    centroid = np.array([moments["m10"], moments["m01"]]) / max(moments["m00"], 1)
    translation = build_affine_matrix(np.eye(2), patch.extent.mean(axis=0), centroid)
    mask = warp_mask(patch.mask, shift_transform(translation, patch.origin, np.s_[0:, 0:]), workpiece.shape)
    return extract_defects(patch.surface, mask & ~dilate(~workpiece, BLEND_DILATION + 2))


def _group_sources(source_images: Sequence[SourceImage], indices: list[int]) -> dict[str, list[list[int]]]:
    """Return `indices` by label and then by group. The entry for `good` has the sources of all classes."""
    groups_by_label: dict[str, dict[str, list[int]]] = {}
    for index in indices:
        image = source_images[index]
        for label in (image.label, GOOD):
            groups_by_label.setdefault(label, {}).setdefault(image.group, []).append(index)
    return {label: list(groups.values()) for label, groups in groups_by_label.items()}


def _sample_item[Item](items: Sequence[Item], rng: np.random.Generator) -> Item:
    return items[int(rng.integers(len(items)))]


def _is_inpaintable(image: SourceImage, has_good_images: bool) -> bool:
    # A thresholded mask may miss some of the defect, so it is used only if there are no good images.
    return not image.has_other_defects and (image.has_mask or not has_good_images)


def _compute_cache_size(source_images: Sequence[SourceImage]) -> int:
    """Return how many of the largest images fit in `_MAX_CACHED_PIXELS`."""
    descending_areas = np.sort([image.area for image in source_images])[::-1]
    return max(_MIN_CACHED_IMAGES, int(descending_areas.cumsum().searchsorted(_MAX_CACHED_PIXELS)))


def _estimate_mask(image: SourceImage, pixels: np.ndarray) -> np.ndarray:
    if not image.is_source:
        return np.broadcast_to(False, pixels.shape[:2])
    mask, _ = extract_mask(pixels)
    return mask


def _remove_defects(
    surface: Surface, mask: np.ndarray, defects: list[Defect], reject_artifacts: bool
) -> Surface | None:
    """Inpaint `mask`. With `reject_artifacts`, return None if inpainting would probably be visible."""
    if not defects:
        return surface
    if reject_artifacts and not all(can_inpaint_cleanly(defect) for defect in defects):
        return None
    return Surface(inpaint(surface.pixels, mask))
