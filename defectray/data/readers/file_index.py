"""List the files of a dataset directory, and resolve recorded image names to them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache

from defectray import storage
from defectray.data.accounting import FileAccounting
from defectray.data.readers.path_names import (
    MatchKey,
    build_match_key,
    find_nearest_ancestor,
    get_directory_names,
    get_extension_key,
    get_path_split,
    get_stem,
    strip_image_extension,
)
from defectray.data.sample import normalize_name
from defectray.imaging.decode import is_image_name

_DOCUMENT_EXTENSIONS = (
    *(".json", ".jsonl", ".ndjson", ".manifest", ".xml", ".txt", ".yaml", ".yml", ".names", ".labels"),
    *(".csv", ".tsv", ".parquet"),
)
BINARY_LABEL_EXTENSIONS = (".xlsx", ".xls", ".ods", ".mat", ".npy", ".npz", ".tfrecord", ".record")
_OTHER_IMAGE_EXTENSIONS = (".gif", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".jfif", ".exr", ".dcm", ".dng", ".raw")
_OUTPUT_MARKERS = ("audit.json", "balance.json", "model.json")  # identify a defectray output directory
_SYSTEM_PATH_PATTERN = re.compile(r"(^|/)(\.[^/]*|__macosx|@eadir)(/|$)", re.IGNORECASE)
_DERIVED_PATH_PATTERN = re.compile(
    r"(^|/)(segmentation(object[^/]*|classnpy)|[^/]*visuali[sz]ation|masks_(human|machine|instances)|img_info"
    r"|runs/(detect|segment|pose|obb|classify|(train|val)/exp\d*))(/|$)",
    re.IGNORECASE,
)
_ANY_EXTENSION = ".*"
_normalize_directory_name = lru_cache(4096)(normalize_name)


class AmbiguousNameError(ValueError):
    """A recorded name matches more than one image."""


class FileIndex:
    """The images and documents below `root`, as sorted relative paths. `accounting` has every file."""

    def __init__(self, root: str, locations: Iterable[str] | None = None) -> None:
        """Index `locations`, which are all below `root`, or else every file below it."""
        if locations is None:
            locations = (entry.path for entry in storage.list_files(root))
        self.root = root
        self.accounting = FileAccounting()
        self.images: list[str] = []
        self.documents: list[str] = []  # possible label files that a reader may parse
        self.unreadable_files: list[str] = []  # images and possible label files in formats that have no reader
        self._prefix = storage.join(root, "")
        paths = sorted(location[len(self._prefix) :] for location in locations)
        self.accounting.add_files(map(self.resolve_path, paths))
        output_directories = {
            directory: True
            for directory, _, name in (path.rpartition("/") for path in paths)
            if name in _OUTPUT_MARKERS
        }
        output_directories.pop("", None)
        for path in paths:
            if _SYSTEM_PATH_PATTERN.search(path):
                self.mark_unused(path, "it is a hidden or system file")
            elif _DERIVED_PATH_PATTERN.search(path):
                self.mark_unused(path, "it is an overlay, a plot or a copy that a tool generated")
            elif output_directories and find_nearest_ancestor(path, output_directories) is not None:
                self.mark_unused(path, "it is an output of defectray")
            else:
                self._add_file(path)

    def resolve_path(self, path: str) -> str:
        is_absolute = path.startswith("/") and not self._prefix.startswith("s3:")  # an S3 key may contain "//"
        if is_absolute or path.startswith("../") or storage.is_s3(path):
            return storage.resolve(path, self.root)
        return self._prefix + path

    def mark_used(self, path: str) -> None:
        self.accounting.mark_used(self.resolve_path(path))

    def mark_unused(self, path: str, reason: str) -> None:
        self.accounting.mark_unused(self.resolve_path(path), reason)

    def list_remaining_documents(self) -> list[str]:
        """Return the documents that no reader has used or given a reason for."""
        return [path for path in self.documents if not self.accounting.is_accounted_for(self.resolve_path(path))]

    def _add_file(self, path: str) -> None:
        lowercase_path = path.lower()
        if is_image_name(path):
            self.images.append(path)
        elif lowercase_path.endswith(_DOCUMENT_EXTENSIONS):
            self.documents.append(path)
        elif lowercase_path.endswith(BINARY_LABEL_EXTENSIONS + _OTHER_IMAGE_EXTENSIONS):
            self.unreadable_files.append(path)
            self.mark_unused(path, f"the file type .{lowercase_path.rpartition('.')[2]} is not supported")
        else:
            self.mark_unused(path, "it is neither an image nor a label file")


def map_files[Value](root: str, function: Callable[[str], Value], paths: Iterable[str]) -> list[Value]:
    """Apply `function` to each path, concurrently if `root` is on S3."""
    if not storage.is_s3(root):
        return list(map(function, paths))
    with ThreadPoolExecutor(storage.MAX_CONNECTIONS) as pool:
        return list(pool.map(function, paths))


class ImageIndex:
    """Look up images by name. A lookup returns None without a match, and raises AmbiguousNameError for several."""

    def __init__(self, images: list[str]) -> None:
        self._images = images

    def find_sibling(self, document_path: str) -> str | None:
        """Find the image with the stem of `document_path`, in the same directory or else in a parallel one."""
        candidates = self._images_by_key.get(build_match_key(strip_image_extension(document_path)), [])
        if is_image_name(image_name := get_stem(document_path)):  # as in x.jpg.json
            candidates = _filter_by_extension(candidates, image_name)
        directory = posixpath.dirname(document_path)
        candidates = [path for path in candidates if posixpath.dirname(path) == directory] or candidates
        return _get_unique_match(candidates, document_path)

    def find_by_name(
        self, name: str, document_path: str = "", split: str = "", is_extension_required: bool = False
    ) -> str | None:
        """Find the image that `document_path` calls `name`, which may be a foreign path or lack its extension."""
        name = name.strip().replace("\\", "/")
        if not is_image_name(name):
            name += _ANY_EXTENSION
        direct_path = posixpath.normpath(posixpath.join(posixpath.dirname(document_path), name))
        if direct_path in self._image_set:
            return direct_path
        candidates = self._images_by_key.get(build_match_key(direct_path), [])
        if not candidates or is_extension_required:
            candidate_lists = [candidates, *(self._images_by_suffix.get(key, []) for key in _list_path_suffixes(name))]
            if is_extension_required:
                extension_filtered = (_filter_by_extension(paths, name) for paths in candidate_lists)
                candidates = next(filter(None, extension_filtered), [])
            else:
                candidates = next(filter(None, candidate_lists), [])
        if len(candidates) > 1:  # break ties by split, then by extension
            candidates = [path for path in candidates if get_path_split(path) == split] or candidates
            candidates = _filter_by_extension(candidates, name) or candidates
        return _get_unique_match(candidates, name)

    @cached_property
    def _image_set(self) -> set[str]:
        return set(self._images)

    @cached_property
    def _images_by_key(self) -> dict[MatchKey, list[str]]:
        images_by_key = defaultdict(list)
        for path in self._images:
            images_by_key[build_match_key(path)].append(path)
        return images_by_key

    @cached_property
    def _images_by_suffix(self) -> dict[MatchKey, list[str]]:
        images_by_suffix = defaultdict(list)
        for path in self._images:
            for suffix in _list_path_suffixes(path):
                images_by_suffix[suffix].append(path)
        return images_by_suffix


def _list_path_suffixes(path: str) -> list[MatchKey]:
    """Return every suffix of the normalized path components, longest first and without the extension."""
    components = (*map(_normalize_directory_name, get_directory_names(path)), normalize_name(get_stem(path)))
    return [components[start:] for start in range(len(components))]


def _filter_by_extension(paths: list[str], name: str) -> list[str]:
    return [path for path in paths if get_extension_key(path) == get_extension_key(name)]


def _get_unique_match(candidates: list[str], name: str) -> str | None:
    if len(candidates) > 1:
        raise AmbiguousNameError(f"{name.removesuffix(_ANY_EXTENSION)} could mean {candidates[0]} or {candidates[1]}")
    return candidates[0] if candidates else None
