"""Read image lists such as `train.txt`, as in Pascal VOC and Darknet."""

import posixpath

from defectray.core.errors import InputError
from defectray.data.readers.file_index import AmbiguousNameError, FileIndex, ImageIndex
from defectray.data.readers.path_names import get_directory_names, get_stem
from defectray.data.sample import ValidationIssue, parse_split_name
from defectray.storage import tables


def read_split_lists(file_index: FileIndex, image_index: ImageIndex, only_voc_lists: bool = False) -> dict[str, str]:
    """Return the split of each listed image. VOC has lists per task, and `ImageSets/Main` takes precedence."""
    paths = [path for path in file_index.list_remaining_documents() if path.lower().endswith(".txt")]
    splits_by_directory: dict[str, dict[str, str]] = {}
    for path in sorted(paths, key=lambda path: get_directory_names(path.lower())[-1:] == ["main"]):
        split = parse_split_name(get_stem(path))
        is_voc_list = "imagesets" in get_directory_names(path.lower())
        if split is None or (only_voc_lists and not is_voc_list):
            if is_voc_list:
                file_index.mark_unused(path, "it is an image list that names no single split")
            continue
        split_by_image = splits_by_directory.setdefault(posixpath.dirname(path) if is_voc_list else "", {})
        for image in read_image_list(path, file_index, image_index, split):
            if split_by_image.setdefault(image, split) != split:
                raise InputError(f"{image} is listed for both {split_by_image[image]} and {split}. Keep it in one.")
    return {image: split for splits in splits_by_directory.values() for image, split in splits.items()}


def read_image_list(path: str, file_index: FileIndex, image_index: ImageIndex, split: str = "") -> list[str]:
    """Return the images that the lines of `path` name, and warn of lines that name none."""
    location = file_index.resolve_path(path)
    file_index.mark_used(path)
    names = list(filter(str.strip, tables.read_text(location).splitlines()))
    try:
        images = [image_index.find_by_name(name, path, split) for name in names]
    except AmbiguousNameError as error:
        raise InputError(f"{location}: {error}. Rename one.") from None
    if None in images:
        message = (
            f"{images.count(None):,} lines of {location} match no image, such as '{names[images.index(None)][:200]}'. "
            "Add the images, or remove the lines."
        )
        file_index.accounting.report_issue(ValidationIssue("missing_image", location, message, not any(images)))
    return list(filter(None, images))
