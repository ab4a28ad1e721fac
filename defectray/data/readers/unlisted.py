"""Decide what becomes of the images that no label file or class directory labels."""

from collections.abc import Callable, Iterable
from enum import Enum, auto

from defectray.data.readers.file_index import FileIndex
from defectray.data.readers.mask_pairing import MaskPairs
from defectray.data.readers.path_names import DEFECT_WORDS, get_path_split, is_named_in_path, split_words
from defectray.data.sample import ValidationIssue, is_good_name

_OPTION_HINT = "Pass --unlisted good if such images are defect-free, or --unlisted skip to exclude them."


class Default(Enum):
    """What a format implies for an image without a label, if --unlisted is not given."""

    GOOD = auto()  # the format defines it as defect-free
    WARNING = auto()  # the format can state that an image is good, so the image is unlabeled
    ERROR = auto()  # the format does not distinguish defect-free from unlabeled


class UnlistedImages:
    """Applies --unlisted, and records each outcome in the accounting of `file_index`."""

    def __init__(self, file_index: FileIndex, mask_pairs: MaskPairs, labels: Iterable[str], policy: str | None) -> None:
        """`mask_pairs` has all images, labeled or not, and `labels` are the names of the defect classes."""
        self._file_index = file_index
        self._images = mask_pairs.images
        self._masked_images = mask_pairs.masks_by_image.keys()
        self._names_by_first_word: dict[str, list[str]] = {}
        for name in sorted({*labels, *DEFECT_WORDS} - {""}):
            self._names_by_first_word.setdefault("".join(split_words(name)[:1]), []).append(name)
        self._is_shared_by_name: dict[str, bool] = {}
        self._policy = policy

    def select_good_images(
        self, paths: list[str], get_default: Callable[[str], Default], cause: str, objection: str = ""
    ) -> list[str]:
        """Return the defect-free images among `paths`.

        `cause` says why they have no label, and `objection` why none of them can be defect-free.
        """
        if not paths:
            return []
        unlisted_paths = set(paths)
        labeled_splits = {get_path_split(path) for path in self._images if path not in unlisted_paths}
        good_paths = []
        for path in paths:
            location = self._file_index.resolve_path(path)
            default = get_default(path)
            split = get_path_split(path)
            if self._policy == "skip":
                self._file_index.mark_unused(path, "it has no label, and --unlisted is skip")
            elif split and split not in labeled_splits and labeled_splits and default != Default.GOOD:
                message = f"{location} {cause}, like every image of its {split} directory, and is excluded."
                self._report_issue("no_label", location, message, self._policy is None and default == Default.ERROR)
            elif self._policy is None and default != Default.GOOD:
                is_error = default == Default.ERROR
                outcome = "" if is_error else ", and is excluded"
                self._report_issue("no_label", location, f"{location} {cause}{outcome}. {_OPTION_HINT}", is_error)
            elif doubt := self.find_name_evidence(path) or (
                "it has a mask" if path in self._masked_images else objection
            ):
                fix = "Label it, move it to a directory named good, or pass --unlisted skip."
                self._report_issue("doubtful_good", location, f"{location} {cause}, but {doubt}. {fix}", True)
            else:
                basis = "--unlisted good" if self._policy else "the format"
                self._file_index.accounting.add_assumption(f"An image that {cause} is good, by {basis}", location)
                self._file_index.accounting.assumed_good_images.add(location)
                good_paths.append(path)
        return good_paths

    def accept_empty_annotation(self, path: str, doubt: str = "") -> bool:
        """Whether an image whose annotation marks nothing is good. With `doubt`, that requires --unlisted good."""
        location = self._file_index.resolve_path(path)
        doubt = doubt or self.find_name_evidence(path)
        if not doubt or self._policy == "good":
            self._file_index.accounting.add_assumption("An image whose annotation marks nothing is good", location)
            return True
        if self._policy == "skip":
            self._file_index.mark_unused(path, "it has no label, and --unlisted is skip")
        else:
            message = f"The annotation of {location} marks no defect, but {doubt}. {_OPTION_HINT}"
            self._report_issue("doubtful_good", location, message, True)
        return False

    def find_name_evidence(self, path: str) -> str:
        """Describe a defect name in `path`, unless every image shares it or the path also says defect-free."""
        words = split_words(path)
        for word in words:
            for name in self._names_by_first_word.get(word, []):
                if is_named_in_path(name, path) and not self._is_shared(name) and not _has_good_name(words):
                    return f"its path contains '{name}'"
        return ""

    def _is_shared(self, name: str) -> bool:
        if name not in self._is_shared_by_name:
            self._is_shared_by_name[name] = all(is_named_in_path(name, path) for path in self._images)
        return self._is_shared_by_name[name]

    def _report_issue(self, kind: str, location: str, message: str, is_error: bool) -> None:
        self._file_index.accounting.report_issue(ValidationIssue(kind, location, message, is_error))


def _has_good_name(words: list[str]) -> bool:
    return any(
        is_good_name(" ".join(words[start : start + length])) for start in range(len(words)) for length in (1, 2)
    )
