"""Account for the files that no reader used, and report those that appear to hold labels."""

import re

from defectray import storage
from defectray.data.readers.file_index import BINARY_LABEL_EXTENSIONS, FileIndex, map_files
from defectray.data.readers.path_names import LABEL_WORDS, MASK_WORDS, get_stem, split_words, strip_image_extension
from defectray.data.sample import ValidationIssue
from defectray.imaging.decode import is_image_name

_SAMPLE_BYTES = 1 << 16
_LABEL_NAME_WORDS = (LABEL_WORDS - {"json", "jsons", "xml", "xmls", "txt"}) | MASK_WORDS | {"classes", "defects"}
_LABEL_CONTENT_PATTERN = re.compile(r"label|class|categor|annotat|defect|bbox|bndbox|polygon", re.IGNORECASE)
_NOTES_PATTERN = re.compile(r"(^|/)(readme|licen[cs]e|notice|image_info|[^/]*submission)[^/]*$", re.IGNORECASE)
_TOKEN_PATTERN = re.compile(r"[^\"'<>,;|/\\\t\r\n]+")


def is_note(path: str) -> bool:
    """Whether the file name says that it holds no labels, as that of a README or of Kaggle's sample submission."""
    return bool(_NOTES_PATTERN.search(path))


def report_unread_files(file_index: FileIndex, has_explicit_labels: bool, is_error: bool) -> None:
    """Report each remaining file that refers to an image and may label it.

    With `has_explicit_labels`, such a file must also use a word like "label", because cameras write metadata files.
    """
    paths = file_index.list_remaining_documents()
    if not paths and not file_index.unreadable_files:
        return
    image_stems = {get_stem(path).casefold() for path in file_index.images}

    def is_label_file(path: str) -> bool:
        if is_note(path) or path.lower().endswith((".yaml", ".yml")):
            return False
        has_label_name = not _LABEL_NAME_WORDS.isdisjoint(split_words(path))
        is_sidecar = get_stem(strip_image_extension(path)).casefold() in image_stems
        if path.lower().endswith((*BINARY_LABEL_EXTENSIONS, ".parquet")):
            return not has_explicit_labels if is_sidecar else has_label_name or not has_explicit_labels
        text = storage.read(file_index.resolve_path(path))[:_SAMPLE_BYTES].replace(b"\0", b"").decode(errors="ignore")
        if not text.strip():  # as a failed export leaves it
            return not (has_explicit_labels or is_sidecar)
        if not is_sidecar and not _mentions_image(text, image_stems):
            return False
        if has_label_name or _LABEL_CONTENT_PATTERN.search(text):
            return True
        is_image_list = all(is_image_name(line) or line.casefold() in image_stems for line in text.split())
        return not (has_explicit_labels or is_image_list)

    for path in file_index.unreadable_files:
        if path.lower().endswith(BINARY_LABEL_EXTENSIONS):
            paths.append(path)
        else:
            location = file_index.resolve_path(path)
            message = f"{location} is in an image format that is not supported, and is excluded. Convert it to PNG."
            file_index.accounting.report_issue(ValidationIssue("unsupported_image", location, message, is_error=False))
    for path, holds_labels in zip(paths, map_files(file_index.root, is_label_file, paths), strict=True):
        if holds_labels:
            report_unread_label_file(
                file_index, path, "it is in no supported format, or it is empty or damaged", is_error
            )
        file_index.mark_unused(path, "it holds no labels of these images")


def report_unread_label_file(file_index: FileIndex, path: str, cause: str, is_error: bool) -> None:
    location = file_index.resolve_path(path)
    message = (
        f"{location} appears to hold labels, but was not read: {cause}. Export the labels as COCO or as a CSV table "
        f"with the columns image and label, pass the file to use as DATA, or move this one out of {file_index.root}."
    )
    file_index.accounting.report_issue(ValidationIssue("unread_label_file", location, message, is_error))


def _mentions_image(text: str, image_stems: set[str]) -> bool:
    for token in {*_TOKEN_PATTERN.findall(text.casefold())}:
        for name in (token.strip(), *token.split()):
            is_distinctive_stem = name in image_stems and len(name) > 3 and not name.isalpha()
            if is_distinctive_stem or (is_image_name(name) and get_stem(name) in image_stems):
                return True
    return False
