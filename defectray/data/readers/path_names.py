"""Interpret the directory and file names in a dataset's relative paths."""

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import takewhile
from pathlib import PurePosixPath

from defectray.data.sample import is_good_name, normalize_name, parse_split_name
from defectray.imaging.decode import is_image_name

# Role words describe the type of the files in a directory, not their class or split.
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "photos", "pictures", "data", "obj"}
MASK_WORDS = {"mask", "masks", "groundtruth", "gt", "segmentationclass"}
LABEL_WORDS = {"label", "labels", "annotation", "annotations", "ann", "anno", "json", "jsons", "xml", "xmls", "txt"}
_ROLE_WORDS = IMAGE_WORDS | MASK_WORDS | LABEL_WORDS | {"dir"}
DEFECT_WORDS = {"abnormal", "anomalous", "anomaly", "bad", "defect", "defective", "faulty", "ng", "nok", "reject"}
UNLABELED_NAMES = {"unlabeled", "unlabelled"}  # Roboflow exports images without a class under this name
_WORD_PATTERN = re.compile(r"[^\W\d_]+|\d+")

type MatchKey = tuple[str, ...]  # normalized directory names, then the file stem


@lru_cache(4096)
def tokenize_name(name: str) -> tuple[str, ...]:
    """Split `name` into normalized words, without year suffixes such as that of `train2017`."""
    normalized_name = re.sub(r"ground[-_ ]truth", "groundtruth", normalize_name(name))
    words = re.split(r"[-_. ]+", normalized_name)
    return tuple(re.sub(r"(?<=[a-z])20\d\d$", "", word) for word in words if word)


@lru_cache(4096)
def strip_role_words(directory_name: str) -> str:
    """Normalize `directory_name` and remove its role words: `train2017` and `train_masks` both give `train`."""
    words = tokenize_name(directory_name)
    stripped_name = " ".join(word for word in words if word not in _ROLE_WORDS)
    if split := parse_split_name(stripped_name):
        return split
    if stripped_name and _ROLE_WORDS.isdisjoint(words):
        return normalize_name(directory_name)
    return stripped_name


def split_words(text: str) -> list[str]:
    """Split at punctuation and around numbers: `Rolled-in_scale12` gives rolled, in, scale and 12."""
    return _WORD_PATTERN.findall(normalize_name(text))


def is_named_in_path(name: str, path: str) -> bool:
    """Whether `name` is whole words of `path`. A number must be a directory name, because files are numbered too."""
    words = _join_words(name)
    if words.replace(" ", "").isdecimal():
        return name in get_directory_names(path)
    return bool(words) and f" {words} " in f" {_join_words(path.rpartition('.')[0])} "


@lru_cache(4096)
def is_good_directory(name: str, good_label: str | None = None) -> bool:
    """Whether `name` means defect-free, apart from role and split words, as `good_images` and `normal_test_dir` do."""
    words = [word for word in tokenize_name(name) if word not in _ROLE_WORDS and not parse_split_name(word)]
    return is_good_name(name, good_label) or (bool(words) and is_good_name(" ".join(words), good_label))


@lru_cache(4096)
def _join_words(text: str) -> str:
    return " ".join(split_words(text))


def strip_image_extension(document_path: str) -> str:
    """Turn `x.jpg.json` into `x.json`."""
    base_path, _, extension = document_path.rpartition(".")
    return f"{base_path.rpartition('.')[0]}.{extension}" if is_image_name(base_path) else document_path


def find_nearest_ancestor[Value](path: str, value_by_directory: Mapping[str, Value]) -> Value | None:
    directory = path
    while directory:
        directory = directory.rpartition("/")[0]
        if directory in value_by_directory:
            return value_by_directory[directory]
    return None


def get_directory_names(path: str) -> list[str]:
    return path.split("/")[:-1]


def get_stem(path: str) -> str:
    file_name = path.rpartition("/")[2]
    return file_name.rpartition(".")[0]


def get_extension_key(path: str) -> str:
    """Return the last four characters in lowercase, which distinguish the extensions of two files with one stem."""
    return path[-4:].lower()


def build_match_key(path: str) -> MatchKey:
    """Return a key that an image shares with its mask and its annotation file."""
    directory, _, file_name = path.rpartition("/")
    return (*_build_directory_key(directory), normalize_name(file_name.rpartition(".")[0]))


@lru_cache(4096)
def _build_directory_key(directory: str) -> MatchKey:
    return tuple(filter(None, map(strip_role_words, directory.split("/"))))


def get_directory_split(directory_name: str) -> str | None:
    return parse_split_name(strip_role_words(directory_name))


def get_path_split(path: str) -> str:
    """Return the split named by the outermost matching directory of `path`, or an empty string."""
    for directory_name in get_directory_names(path):
        if split := get_directory_split(directory_name):
            return split
    return ""


def get_document_split(path: str) -> str:
    """Like `get_path_split`, but prefer a file name that contains exactly one split, as `instances_val2017.json`."""
    words = tokenize_name(PurePosixPath(path).stem)
    splits = set(filter(None, map(parse_split_name, words)))
    return splits.pop() if len(splits) == 1 else get_path_split(path)


def find_common_directory(directories: list[str]) -> str:
    levels = zip(*(directory.split("/") for directory in directories), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
