"""Read an Ultralytics `data.yaml`: the class names, the dataset root, and the images of each split."""

import posixpath
import re
from dataclasses import dataclass

import yaml

from defectray import storage
from defectray.core.errors import InputError
from defectray.data.readers.file_index import FileIndex, ImageIndex
from defectray.data.readers.path_names import find_common_directory, get_path_split, get_stem
from defectray.data.readers.split_lists import read_image_list
from defectray.data.readers.yolo import ClassList
from defectray.data.sample import SPLITS, ValidationIssue
from defectray.storage import tables

EXTENSIONS = (".yaml", ".yml")
_CLASS_KEY_PATTERN = re.compile(rb"\b(names|nc)[\"']?\s*:")  # other YAML files need not be valid
_DEFAULT_STEMS = ("data", "dataset")
_NULL_SCALARS = ("", "~", "null", "None")


@dataclass(frozen=True)
class YoloConfig:
    location: str
    class_list: ClassList
    entries_by_split: dict[str, list[str]]  # the locations of image directories and image lists
    missing_entries: list[str]  # as written in the file


def read_config(location: str) -> YoloConfig | None:
    """Return None if the file is YAML with neither `names` nor `nc`."""
    if not _CLASS_KEY_PATTERN.search(storage.read(location).replace(b"\0", b"")):
        return None
    try:
        content = yaml.load(tables.read_text(location), yaml.BaseLoader)  # `no` and `007` stay class names
        if not isinstance(content, dict) or content.keys().isdisjoint(("names", "nc")):
            return None
        class_list = _parse_class_list(content)
        content.setdefault("val", content.get("validation", ""))
        entries_by_split = {split: _parse_entries(content.get(split, "")) for split in SPLITS}
        (root,) = _parse_entries(content.get("path", "")) or ["."]
    except RecursionError:
        raise InputError(f"{location} is nested too deeply. Correct it.") from None
    except (yaml.YAMLError, ValueError, AttributeError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{location} is not a valid YOLO configuration: {cause}. Correct it.") from None

    locations_by_split: dict[str, list[str]] = {}
    missing_entries = []
    for split, entries in entries_by_split.items():
        for entry in entries:
            if entry_location := _resolve_entry(entry, root, storage.get_parent(location)):
                locations_by_split.setdefault(split, []).append(entry_location)
            else:
                missing_entries.append(f"{split}: {entry}")
    return YoloConfig(location, class_list, locations_by_split, missing_entries)


def find_configs(file_index: FileIndex) -> list[YoloConfig]:
    """Return one configuration per directory: `data.yaml` or `dataset.yaml`, or else the only distinct one."""
    config_by_directory: dict[str, YoloConfig] = {}
    paths = [path for path in file_index.documents if path.lower().endswith(EXTENSIONS)]
    for path in sorted(paths, key=lambda path: get_stem(path).lower() not in _DEFAULT_STEMS):
        first = config_by_directory.get(posixpath.dirname(path))
        if first and get_stem(first.location).lower() in _DEFAULT_STEMS:
            file_index.mark_unused(path, "another YOLO configuration takes precedence")
        elif config := read_config(file_index.resolve_path(path)):
            first = config_by_directory.setdefault(posixpath.dirname(path), config)
            if (first.class_list, first.entries_by_split) != (config.class_list, config.entries_by_split):
                raise InputError(f"{first.location} and {config.location} differ. Pass one of them as DATA.")
            file_index.mark_used(path)
    return list(config_by_directory.values())


def find_dataset_root(config: YoloConfig, directory: str) -> str:
    """Return `directory` if it contains the entries of `config`, or else the root of their images and labels."""
    entries = [entry for entries in config.entries_by_split.values() for entry in entries]
    if all(f"{entry}/".startswith(f"{directory}/") for entry in entries):
        return directory
    roots = [f"{entry}/".rpartition("/images/")[0] or storage.get_parent(entry) for entry in entries]
    return find_common_directory(roots)


def assign_splits(config: YoloConfig, file_index: FileIndex, images: list[str]) -> dict[str, str] | None:
    """Return the split of each image that `config` selects, or None if none of its entries exists."""
    # If no entry exists, directory names such as images/train can still give the splits.
    has_fallback = not config.entries_by_split and any(map(get_path_split, images))
    for entry in config.missing_entries:
        message = f"{config.location} has '{entry}', which does not exist. Correct or remove it."
        is_error = entry.startswith("train") and not has_fallback
        file_index.accounting.report_issue(ValidationIssue("missing_image", config.location, message, is_error))
    if not config.entries_by_split:
        return None
    image_index = ImageIndex(images)
    images_by_split: dict[str, set[str]] = {}
    for split, entries in config.entries_by_split.items():
        directories = tuple(storage.join(entry, "") for entry in entries)
        split_images = {path for path in images if file_index.resolve_path(path).startswith(directories)}
        for entry in entries:
            if entry.lower().endswith(".txt"):
                split_images.update(read_image_list(entry.removeprefix(f"{file_index.root}/"), file_index, image_index))
        if split_images in images_by_split.values():
            assumption = f"'{split}' repeats another split of the YOLO configuration, and is ignored"
            file_index.accounting.add_assumption(assumption, config.location)
        else:
            images_by_split[split] = split_images

    is_one_repeated_split = len(images_by_split) == 1 and len(config.entries_by_split) > 1
    split_by_image: dict[str, str] = {}
    for split, split_images in images_by_split.items():
        if shared_images := split_images & split_by_image.keys():
            image = min(shared_images)
            message = f"{config.location} has {image} in both {split_by_image[image]} and {split}. Keep it in one."
            file_index.accounting.issues.append(ValidationIssue("leak", file_index.resolve_path(image), message))
        split_by_image |= dict.fromkeys(split_images, "" if is_one_repeated_split else split)
    return split_by_image


def _parse_class_list(content: dict[str, object]) -> ClassList:
    names = content.get("names") or []
    if not isinstance(names, dict | list):
        raise ValueError("names is not a list")
    indexed_names = names.items() if isinstance(names, dict) else enumerate(names)
    return ClassList({int(index): name.strip() for index, name in indexed_names}, "kpt_shape" in content)


def _parse_entries(value: str | list[str]) -> list[str]:
    entries = value if isinstance(value, list) else [value]
    return [entry.strip().replace("\\", "/") for entry in entries if entry.strip() not in _NULL_SCALARS]


def _resolve_entry(entry: str, root: str, config_directory: str) -> str | None:
    """Resolve `entry` against `root`. If the dataset has moved, search for it in `config_directory`."""
    if "://" in root + entry and not (storage.is_s3(root) or storage.is_s3(entry)):
        return None
    # Ultralytics resolves a relative root against its working directory or its `datasets` directory.
    bases = [config_directory, storage.get_parent(config_directory), storage.join(config_directory, "datasets")]
    roots = [storage.resolve(root, base) for base in (bases[:1] if root == "." else bases)]
    candidates = [storage.resolve(path, base) for base in roots for path in (entry, entry.removeprefix("../") or ".")]
    components = [name for name in f"{root}/{entry}".split("/") if name not in ("", ".", "..")]
    candidates += [storage.join(config_directory, *components[start:]) for start in range(len(components))]
    return next(filter(_exists, dict.fromkeys(candidates)), None)


def _exists(location: str) -> bool:
    if location.lower().endswith(".txt"):
        return storage.is_file(location)
    return next(storage.list_files(location), None) is not None
