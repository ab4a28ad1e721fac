"""Label images that have no annotation files: by file name, by class directory, or by mask."""

import posixpath
import re
from dataclasses import replace

from defectray import storage
from defectray.core.errors import InputError
from defectray.core.labels import GOOD
from defectray.data.parsed_dataset import ParsedDataset, ReadOptions
from defectray.data.path_patterns import compile_path_pattern
from defectray.data.readers.annotation import DEFAULT_LABEL
from defectray.data.readers.file_index import FileIndex, ImageIndex
from defectray.data.readers.mask_legend import find_mask_legend, read_mask_legends
from defectray.data.readers.mask_pairing import MaskPairs
from defectray.data.readers.path_names import (
    DEFECT_WORDS,
    IMAGE_WORDS,
    UNLABELED_NAMES,
    find_nearest_ancestor,
    get_directory_names,
    get_directory_split,
    get_path_split,
    is_good_directory,
    tokenize_name,
)
from defectray.data.readers.split_lists import read_split_lists
from defectray.data.readers.unlisted import Default, UnlistedImages
from defectray.data.sample import FROM_MASK, Sample, is_good_name

_MIN_PART_DIRECTORIES = 8  # fewer are more likely days or production lines, and too few to split


def read_class_directories(file_index: FileIndex, mask_pairs: MaskPairs, options: ReadOptions) -> ParsedDataset:
    if options.label_pattern:
        find_label = compile_path_pattern("--label-pattern", options.label_pattern, "label")
        label_by_image = {path: find_label(path) for path in mask_pairs.images}
        return ParsedDataset("file names", _build_samples(file_index, mask_pairs, label_by_image, options))

    stray_images = _find_stray_images(mask_pairs) if options.folders == "auto" else set()
    images = [path for path in mask_pairs.images if path not in stray_images]
    label_by_image = find_class_directories(images, options.good_label, file_index)
    role = options.folders
    if role == "auto":
        role = _infer_directory_role(file_index, label_by_image, mask_pairs, options.good_label)
    if role != "classes":
        return _read_mask_dataset(file_index, mask_pairs, role, options)

    defect_labels = {label for label in set(label_by_image.values()) if not is_good_name(label, options.good_label)}
    unlisted = UnlistedImages(file_index, mask_pairs, defect_labels, options.unlisted)
    good_images = unlisted.select_good_images(
        [path for path in images if path not in label_by_image],
        lambda _: Default.ERROR,
        "is in no class directory (see --label-pattern)",
    )
    good_images += unlisted.select_good_images(
        sorted(stray_images), lambda _: Default.WARNING, "is in a directory that is not a class (see --folders)"
    )
    samples = _build_samples(file_index, mask_pairs, label_by_image | dict.fromkeys(good_images, GOOD), options)
    return ParsedDataset("class folders", samples, has_inferred_classes=options.folders == "auto")


def has_good_directory(images: list[str], good_label: str | None) -> bool:
    return any(is_good_name(name, good_label) for name in set(find_class_directories(images, good_label).values()))


def find_class_directories(
    images: list[str], good_label: str | None, file_index: FileIndex | None = None
) -> dict[str, str]:
    """Return the name of each image's class directory. Images above the class depth are omitted.

    `file_index` receives the assumptions about which directories are defect-free.
    """
    directory_by_image = {path: posixpath.dirname(path) for path in images}
    names_by_directory = {name: _get_informative_directories(f"{name}/") for name in set(directory_by_image.values())}
    distinct_paths = set(names_by_directory.values())
    depth_count = max(map(len, distinct_paths), default=0)
    if depth_count == 0:
        return {}
    names_by_depth = [{names[depth] for names in distinct_paths if len(names) > depth} for depth in range(depth_count)]
    class_depth = _find_class_depth(names_by_depth, good_label)

    # `MT_Free` is recognizable only among its siblings, so it is renamed here. `read_dataset` renames the rest.
    good_names = _find_good_names(names_by_depth[class_depth], good_label)
    renamed_names = {name for name in good_names if not is_good_name(name, good_label)}
    label_by_image = {}
    for path, directory in directory_by_image.items():
        for name in names_by_directory[directory][class_depth : class_depth + 1]:
            label_by_image[path] = GOOD if name in renamed_names else name
            if file_index and name in renamed_names:
                file_index.accounting.add_good_label(name, file_index.resolve_path(path))
    return label_by_image


def _find_stray_images(mask_pairs: MaskPairs) -> set[str]:
    """Return the images of directories that are named unlabeled, or are beside `train` and not evidently classes."""
    directories = {posixpath.dirname(path) for path in mask_pairs.images}
    split_parents: dict[str, bool] = {}
    class_names: set[str] = set()
    for directory in directories:
        names = directory.split("/")
        split_index = next((index for index, name in enumerate(names) if get_directory_split(name)), len(names))
        if inner_names := _get_informative_directories("/".join([*names[split_index + 1 :], ""])):
            split_parents["/".join(names[:split_index])] = True
            class_names.update(inner_names)
    class_names |= {name for path in mask_pairs.masks_by_image for name in _get_informative_directories(path)}

    def is_stray(directory: str) -> bool:
        names = _get_informative_directories(f"{directory}/")
        if not UNLABELED_NAMES.isdisjoint(map(str.lower, names)):
            return True
        is_class = any(
            name in class_names or is_good_directory(name) or not DEFECT_WORDS.isdisjoint(tokenize_name(name))
            for name in names[-1:]
        )
        is_beside_splits = find_nearest_ancestor(directory, split_parents) and not get_path_split(f"{directory}/")
        return bool(names and is_beside_splits and not is_class)

    stray_directories = set(filter(is_stray, directories))
    return {path for path in mask_pairs.images if posixpath.dirname(path) in stray_directories}


def _build_samples(
    file_index: FileIndex, mask_pairs: MaskPairs, label_by_image: dict[str, str], options: ReadOptions
) -> list[Sample]:
    legends = {}
    if mask_pairs.masks_by_image:
        legends = read_mask_legends(file_index, options.good_label, FROM_MASK in label_by_image.values())
    samples = []
    for path, label in label_by_image.items():
        sample = mask_pairs.build_sample(path, label, file_index, get_path_split(path))
        if legends and sample.mask:
            sample = replace(sample, mask_legend=find_mask_legend(mask_pairs.masks_by_image[path][0], legends))
        samples.append(sample)
    return samples


def _read_mask_dataset(file_index: FileIndex, mask_pairs: MaskPairs, role: str, options: ReadOptions) -> ParsedDataset:
    if not mask_pairs.masks_by_image:
        raise InputError(f"{file_index.root} has no masks to derive labels from. Pass --folders classes.")
    masked_directories = {_remove_numbers(posixpath.dirname(path)) for path in mask_pairs.masks_by_image}

    def get_default(path: str) -> Default:
        """Empty masks are commonly omitted, but a directory without any mask may never have been labeled."""
        is_labeled = _remove_numbers(posixpath.dirname(path)) in masked_directories
        return Default.GOOD if is_labeled or options.folders != "auto" else Default.ERROR

    unmasked_images = [path for path in mask_pairs.images if path not in mask_pairs.masks_by_image]
    unlisted = UnlistedImages(file_index, mask_pairs, [], options.unlisted)
    label_by_image = dict.fromkeys(mask_pairs.masks_by_image, FROM_MASK)
    label_by_image |= dict.fromkeys(unlisted.select_good_images(unmasked_images, get_default, "has no mask"), GOOD)
    samples = _build_samples(file_index, mask_pairs, label_by_image, options)
    is_grouped = role == "parts" and not options.group_pattern
    assumption = "The masks give the labels" + (", and each directory is a part" if is_grouped else "")
    split_by_image = read_split_lists(file_index, ImageIndex(mask_pairs.images), only_voc_lists=True)
    for index, path in enumerate(label_by_image):
        masks = mask_pairs.masks_by_image.get(path, [])
        if not mask_pairs.label_by_mask.keys().isdisjoint(masks):
            labels = [mask_pairs.label_by_mask.get(mask, DEFAULT_LABEL) for mask in masks]
            mask_labels = tuple(GOOD if is_good_name(label, options.good_label) else label for label in labels)
            samples[index] = replace(samples[index], mask_labels=mask_labels)
        if path in split_by_image:
            samples[index] = replace(samples[index], split=split_by_image[path])
        file_index.accounting.add_assumption(f"{assumption}; see --folders", samples[index].image)
        if is_grouped:
            samples[index] = replace(samples[index], group="/".join(_get_informative_directories(path)))
    return ParsedDataset("masks", samples)


def _remove_numbers(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _get_informative_directories(path: str) -> tuple[str, ...]:
    """Return the directory names of `path`, except those like `train` and `images`."""
    return tuple(
        name
        for name in get_directory_names(path)
        if not (set(tokenize_name(name)) <= IMAGE_WORDS or get_directory_split(name))
    )


def _find_class_depth(names_by_depth: list[set[str]], good_label: str | None) -> int:
    """Return the first depth with a defect-free name, else the first with several names, else the last."""
    for depth, names in enumerate(names_by_depth):
        if _find_good_names(names, good_label):
            return depth
    for depth, names in enumerate(names_by_depth):
        if len(names) > 1:
            return depth
    return len(names_by_depth) - 1


def _find_good_names(sibling_names: set[str], good_label: str | None) -> set[str]:
    """Return the names that mean defect-free, ignoring numeric prefixes and shared words if none does literally."""
    literal_matches = {name for name in sibling_names if is_good_directory(name, good_label)}
    if literal_matches or len(sibling_names) < 2:
        return literal_matches
    words_by_name = {name: re.split(r"[-_ ]+", re.sub(r"^\d+[-_. ]+", "", name)) for name in sibling_names}
    shared_words = set.intersection(*map(set, words_by_name.values()))
    return {
        name
        for name, words in words_by_name.items()
        if is_good_name(" ".join(word for word in words if word not in shared_words))
    }


def _infer_directory_role(
    file_index: FileIndex, directory_by_image: dict[str, str], mask_pairs: MaskPairs, good_label: str | None
) -> str:
    """Resolve `--folders auto` to "classes", "parts" or "other"."""
    names = set(directory_by_image.values())
    if not mask_pairs.masks_by_image or any(is_good_name(name, good_label) for name in names):
        return "classes"
    if len(names) < 2:
        return "other"
    is_numbered_series = len(set(map(_remove_numbers, names))) == 1  # such as kos01, kos02
    if is_numbered_series:
        return "parts" if len(names) >= _MIN_PART_DIRECTORIES else "other"
    names_with_masks = {directory_by_image.get(path) for path in mask_pairs.masks_by_image}
    image_count = sum(directory_by_image.get(path) in names_with_masks for path in mask_pairs.images)
    if image_count > 2 * len(mask_pairs.masks_by_image):
        example_directory = storage.join(file_index.root, min(filter(None, names_with_masks)))
        raise InputError(
            f"Most images in {example_directory} and its siblings have no mask, and no directory is named good. "
            "Pass --folders classes if the directories are defect classes, or --folders parts or other if an image "
            "without a mask is defect-free."
        )
    return "classes"
