"""Distinguish masks from images by path, and pair each mask with its image."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache

from defectray.data.readers.file_index import FileIndex
from defectray.data.readers.path_names import (
    LABEL_WORDS,
    MASK_WORDS,
    MatchKey,
    build_match_key,
    get_directory_names,
    get_directory_split,
    get_path_split,
    get_stem,
    is_good_directory,
    strip_role_words,
    tokenize_name,
)
from defectray.data.sample import SPLITS, ClassAnnotation, Sample, ValidationIssue, normalize_name, parse_split_name

_MASK_AFFIX_PATTERN = re.compile(
    r"[-_. ](mask|label|gt|seg)$|[-_. ](?P<numbered>mask)[-_ ]?\(?\d{1,3}\)?$|^(mask|gt)[-_]"
)
_NUMBER_SUFFIX_PATTERN = re.compile(r"[-_ ]\(?\d{1,2}\)?$")
# Among files with one stem, the lowest rank is the image.
_EXTENSION_RANKS = {"jpg": 0, "jpeg": 0, "webp": 1, "tif": 2, "tiff": 2, "bmp": 3, "png": 4}
_DEFAULT_EXTENSION_RANK = 2


@dataclass
class MaskPairs:
    images: list[str]  # excludes masks
    masks_by_image: dict[str, list[str]] = field(default_factory=dict)
    label_by_mask: dict[str, str] = field(default_factory=dict)  # for layouts like masks/CLASS/x.png
    issues: list[ValidationIssue] = field(default_factory=list)  # void for a mask that a label file refers to

    def build_annotations(self, image: str, label: str, file_index: FileIndex) -> list[ClassAnnotation]:
        """Return one annotation of `label` per mask of `image`, or one without a mask."""
        masks = [file_index.resolve_path(mask) for mask in self.masks_by_image.get(image, [])]
        return [ClassAnnotation(label, mask) for mask in masks or [""]]

    def build_sample(self, image: str, label: str, file_index: FileIndex, split: str) -> Sample:
        main_annotation, *other_annotations = self.build_annotations(image, label, file_index)
        location = file_index.resolve_path(image)
        return Sample(location, label, main_annotation.mask, split=split, other_annotations=tuple(other_annotations))


class _ImageMatcher:
    """Match masks to images. A parallel mask directory may omit the split directory, or all subdirectories."""

    def __init__(self, images: list[str]) -> None:
        self._images_by_key: dict[MatchKey, list[str]] = defaultdict(list)
        self._images_by_key_without_split: dict[MatchKey, list[str]] = defaultdict(list)
        self._images_by_stem: dict[str, list[str]] = defaultdict(list)
        for path in images:
            key = build_match_key(path)
            self._images_by_key[key].append(path)
            self._images_by_key_without_split[_remove_splits(key)].append(path)
            self._images_by_stem[key[-1]].append(path)

    def find_images(self, mask: str, is_definite_mask: bool) -> list[str]:
        """Return the images of the strictest lookup that matches, preferring those in the directory of `mask`."""
        mask_key = build_match_key(mask)
        *directory_names, mask_stem = mask_key
        stems = [mask_stem, _MASK_AFFIX_PATTERN.sub("", mask_stem)]
        keys = [(*directory_names, stem) for stem in stems]
        lookups = [self._images_by_key.get(key) for key in keys]
        if not get_path_split(mask):
            lookups += [self._images_by_key_without_split.get(_remove_splits(key)) for key in keys]
        if is_definite_mask and _remove_splits(mask_key) == (mask_stem,):
            lookups += [self._images_by_stem.get(stem) for stem in stems]
        images = next((images for images in lookups if images), [])
        if len(images) < 2:
            return images
        images = [path for path in images if get_directory_names(path) == get_directory_names(mask)] or images
        # Good and defective images are often numbered alike, and only the defective ones have masks.
        return [path for path in images if not any(map(is_good_directory, get_directory_names(path)))] or images

    def find_images_by_key(self, key: MatchKey) -> list[str]:
        return self._images_by_key.get(key, [])


def pair_masks(file_index: FileIndex) -> MaskPairs:
    images, definite_masks, possible_masks = _classify_files(file_index.images)
    matcher = _ImageMatcher(images if definite_masks or possible_masks else [])
    pairs = MaskPairs(images)
    unpaired_masks = []
    for mask in sorted(definite_masks | possible_masks):
        matches = matcher.find_images(mask, mask in definite_masks)
        if not matches and mask in definite_masks:  # masks/x_2.png is the second mask of x.jpg
            base_path, _, extension = mask.rpartition(".")
            matches = matcher.find_images(f"{_NUMBER_SUFFIX_PATTERN.sub('', base_path)}.{extension}", True)
        is_in_subdirectory = not matches and any(map(_is_mask_directory, get_directory_names(mask)[:-1]))
        key = build_match_key(mask)
        if is_in_subdirectory and strip_role_words(get_directory_names(mask)[-1]) not in ("", *SPLITS):
            # masks/x/1.png, or else masks/CLASS/x.png
            matches = matcher.find_images_by_key(key[:-1])
            if not matches and (matches := matcher.find_images_by_key((*key[:-2], key[-1]))):
                pairs.label_by_mask[mask] = get_directory_names(mask)[-1]
        location = file_index.resolve_path(mask)
        if not matches:
            unpaired_masks.append(mask)
        elif len(matches) > 1:
            message = f"The mask {location} matches both {matches[0]} and {matches[1]}. Pair them in a label table."
            pairs.issues.append(ValidationIssue("ambiguous_mask", location, message))
        elif (masks := pairs.masks_by_image.setdefault(matches[0], [])) and not (
            is_in_subdirectory or _is_same_series(masks[0], mask)
        ):
            message = (
                f"{file_index.resolve_path(matches[0])} has two masks, {masks[0]} and {mask}. Keep one, or name them "
                "like x_mask1.png and x_mask2.png in one directory to merge them."
            )
            pairs.issues.append(ValidationIssue("ambiguous_mask", location, message))
        else:
            masks.append(mask)

    # An unpaired file that is only possibly a mask is an image, unless paired masks use the same affix.
    paired_affixes = {_get_mask_affix(masks[0]) for masks in pairs.masks_by_image.values()} - {None}
    for path in unpaired_masks:
        if path in definite_masks or _get_mask_affix(path) in paired_affixes:
            location = file_index.resolve_path(path)
            message = f"The mask {location} matches no image. Name it after its image, or remove it."
            pairs.issues.append(ValidationIssue("mask_without_image", location, message))
        else:
            pairs.images.append(path)
    pairs.images.sort()
    return pairs


def _is_same_series(first_mask: str, second_mask: str) -> bool:
    """Whether two masks differ only by a trailing number, so that each marks some of the image's defects."""
    first_name, second_name = (mask.rpartition(".")[0] for mask in (first_mask, second_mask))
    suffix_characters = "0123456789-_ ()"
    return first_name != second_name and first_name.rstrip(suffix_characters) == second_name.rstrip(suffix_characters)


def _classify_files(paths: list[str]) -> tuple[list[str], set[str], set[str]]:
    """Return the images, the definite masks and the possible masks."""
    definite_masks = set()
    possible_masks = set()
    paths_by_base_name = defaultdict(list)
    for path in paths:
        if any(_is_mask_directory(name) for name in get_directory_names(path)):
            definite_masks.add(path)
        elif _is_possible_mask(path):
            possible_masks.add(path)
        else:
            paths_by_base_name[path.rpartition(".")[0]].append(path)

    images = []
    for siblings in paths_by_base_name.values():  # x.png is the mask of x.jpg, but a JPEG is always an image
        image, *other_paths = sorted(siblings, key=_get_extension_rank)
        images.append(image)
        for path in other_paths:
            if path.lower().endswith((".jpg", ".jpeg")):
                images.append(path)
            else:
                definite_masks.add(path)
    return images, definite_masks, possible_masks


def _get_extension_rank(path: str) -> int:
    return _EXTENSION_RANKS.get(path.rpartition(".")[2].lower(), _DEFAULT_EXTENSION_RANK)


@lru_cache(4096)
def _is_mask_directory(name: str) -> bool:
    """True for `masks` and `train_masks`, but not for `solder_mask`, which may be a class."""
    if MASK_WORDS.isdisjoint(tokenize_name(name)):
        return False
    return not strip_role_words(name) or get_directory_split(name) is not None


def _is_possible_mask(path: str) -> bool:
    if _get_mask_affix(path):
        return True
    directory_words = {word for name in get_directory_names(path) for word in tokenize_name(name)}
    return bool(directory_words & (MASK_WORDS | LABEL_WORDS))


def _get_mask_affix(path: str) -> str | None:
    match = _MASK_AFFIX_PATTERN.search(normalize_name(get_stem(path)))
    if match is None:
        return None
    return match[0][: match.end("numbered") - match.start()] if match["numbered"] else match[0]


def _remove_splits(key: MatchKey) -> MatchKey:
    *directory_names, stem = key
    return (*(name for name in directory_names if not parse_split_name(name)), stem)
