"""Dataset validation. `audit` lists every issue; other commands stop at an error and log the warnings."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from defectray.core.errors import InputError
from defectray.core.labels import GOOD
from defectray.data.groups import find_augmented_copies, map_groups_to_parts
from defectray.data.metadata import ImageMetadata, compute_white_level, get_digests
from defectray.data.parsed_dataset import ParsedDataset
from defectray.data.sample import FROM_MASK, Sample, ValidationIssue, get_class_names

# One template for each member of `ImageMetadata.issue_kinds`.
_MESSAGE_TEMPLATES = {
    "looks_like_mask": "{image} looks like a mask, but is read as an image. If it is a mask, name it like x_mask.png.",
    "marked_good": "{image} is labeled good, but its mask {mask} marks a defect. Correct the label or the mask.",
    "several_pages": (
        "{image} has several pages. All are scored, but training uses only the first, and refuses a defective "
        "image that has no mask or shape on it. Save each page as a file with its own label."
    ),
    "unsure_orientation": (
        "{mask} fits {image} with and without its EXIF orientation, which is applied to both. Check their alignment."
    ),
}
_MAX_LISTED_CLASSES = 20
_DEPTH_MISMATCH_RATIO = 16  # four bits below the dataset's white level


def find_issues(
    samples: list[Sample], metadata: dict[str, ImageMetadata], near_duplicates: list[tuple[str, str]]
) -> Iterator[ValidationIssue]:
    """`near_duplicates` holds pairs of image digests."""
    samples_by_digest: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        samples_by_digest[metadata[sample.image].digest].append(sample)
        yield from _find_image_issues(sample, metadata[sample.image])
    for duplicates in samples_by_digest.values():
        yield from _find_duplicate_conflicts(duplicates)
    yield from _find_bit_depth_mismatches(samples, metadata)
    yield from _find_split_leaks(samples, metadata)
    sample_pairs = [(samples_by_digest[first][0], samples_by_digest[second][0]) for first, second in near_duplicates]
    sample_pairs += [(first, second) for first, second in find_augmented_copies(samples) if first.split != second.split]
    yield from _find_near_duplicate_issues(sample_pairs)


def find_missing_good_class(dataset: ParsedDataset) -> list[ValidationIssue]:
    """Return an error if no image is good. Without it, a model that rejects every image would look accurate."""
    class_names = get_class_names([sample for sample in dataset.samples if not sample.synthetic])
    if not dataset.requires_good or not class_names or GOOD in class_names or FROM_MASK in class_names:
        return []
    message = f"The data has no defect-free images. Its classes are: {', '.join(class_names[:_MAX_LISTED_CLASSES])}."
    if unlisted_count := sum(issue.kind == "no_label" for issue in dataset.issues):
        message += f" If the {unlisted_count:,} images without a label are defect-free, pass --unlisted good."
    message += (
        " If one class is defect-free, pass it as --good-label. Otherwise add good images, or pass --good-label none "
        "for a plain classifier, which rejects every image."
    )
    return [ValidationIssue("no_good_class", dataset.samples[0].image, message)]


def find_mask_classes(samples: list[Sample], metadata: dict[str, ImageMetadata]) -> Iterator[ValidationIssue]:
    """Report each class that consists mostly of binary images, unless every class does."""
    image_counts = Counter(sample.label for sample in samples)
    binary_samples = [sample for sample in samples if metadata[sample.image].is_binary]
    binary_counts = Counter(sample.label for sample in binary_samples)
    labels = [label for label, count in binary_counts.items() if 2 * count >= image_counts[label]]
    if len(labels) == len(image_counts):
        return
    for label in labels:
        example = next(sample.image for sample in binary_samples if sample.label == label)
        message = (
            f"The images of the class '{label}' look like masks, such as {example}. Rename their directory to masks, "
            "or pass --folders classes if they are images."
        )
        yield ValidationIssue("mask_class", example, message)


def require_usable(dataset: ParsedDataset, needs_classes: bool = True, needs_good: bool = False) -> None:
    """Raise on errors and on missing classes. The class checks are skipped while any label is `FROM_MASK`."""
    raise_errors(dataset.issues)
    real_samples = [sample for sample in dataset.samples if not sample.synthetic]
    class_names = get_class_names(real_samples)
    if not class_names:
        raise InputError("The data holds no real labeled image. Run `defectray audit` on it to see what was read.")
    if FROM_MASK in class_names:
        return
    if needs_classes and len(class_names) < 2:
        missing = "images of at least one defect" if class_names == [GOOD] else f"defect-free images, labeled '{GOOD}'"
        raise InputError(f"The data has only one class, '{class_names[0]}'. Add {missing}.")
    if needs_good:
        require_good(real_samples, "The data has")
    raise_errors(find_missing_good_class(dataset))


def require_good(samples: list[Sample], message_prefix: str) -> None:
    if not any(sample.is_good for sample in samples):
        raise InputError(
            f"{message_prefix} no defect-free images, which threshold calibration requires. Add images of at least "
            f"two parts, labeled '{GOOD}', "
            "pass their label as --good-label, or pass --unlisted good if they have none."
        )


def require_labeled_first_pages(samples: list[Sample], metadata: dict[str, ImageMetadata]) -> None:
    """Training and synthesis read only a file's first page, so a defect must be known to be on that page."""
    for sample in samples:
        image_metadata = metadata[sample.image]
        if "several_pages" in image_metadata.issue_kinds and not (sample.is_good or image_metadata.defect_pixels):
            raise InputError(
                f"{sample.image} has several pages, and its label '{sample.label}' does not say which one has the "
                "defect. Save each page as a file with its own label."
            )


def raise_errors(issues: list[ValidationIssue]) -> None:
    """Raise an InputError with the first error in `issues`, if there is one."""
    errors = [issue for issue in issues if issue.is_error]
    if not errors:
        return
    message = errors[0].message
    if len(errors) > 1:
        message += f" `defectray audit` lists this and {len(errors) - 1:,} more."
    raise InputError(message)


def summarize_issues(issues: list[ValidationIssue]) -> Iterator[str]:
    """Yield one line per kind: its first message, and the number of further issues."""
    for kind, count in Counter(issue.kind for issue in issues).items():
        message = next(issue.message for issue in issues if issue.kind == kind)
        if count > 1:
            message += f" `defectray audit` lists {count - 1:,} more like it."
        yield message


def _find_image_issues(sample: Sample, metadata: ImageMetadata) -> Iterator[ValidationIssue]:
    for kind in sorted(metadata.issue_kinds):
        message = _MESSAGE_TEMPLATES[kind].format(image=sample.image, mask=sample.mask)
        yield ValidationIssue(kind, sample.image, message, is_error=False)
    if not sample.is_good and sample.is_localized and sample.label not in metadata.pixels_by_class:
        cause = f"its mask {sample.mask} is empty" if sample.mask else "its shapes are outside the image"
        message = f"{sample.image} is labeled {sample.label}, but {cause}. Only its label is used."
        yield ValidationIssue("empty_mask", sample.image, message, is_error=False)


def _find_duplicate_conflicts(duplicates: list[Sample]) -> Iterator[ValidationIssue]:
    """Identical files with different labels are an error only if exactly one of them is good."""
    first, *others = duplicates
    for other in others:
        is_error = other.is_good != first.is_good
        if is_error or set(other.labels) != set(first.labels):
            yield _build_label_conflict(first, other, "are identical files", is_error)


def _find_bit_depth_mismatches(samples: list[Sample], metadata: dict[str, ImageMetadata]) -> Iterator[ValidationIssue]:
    if not metadata:
        return
    white_level = compute_white_level(metadata.values())
    for sample in samples:
        max_value = metadata[sample.image].brightest_16_bit
        if 0 < max_value <= white_level // _DEPTH_MISMATCH_RATIO:
            message = (
                f"{sample.image} has a maximum value of {max_value:,}, but the dataset's white level is "
                f"{white_level:,}, so it decodes as nearly black. Save all images with one bit depth."
            )
            yield ValidationIssue("other_depth", sample.image, message, is_error=False)


def _find_split_leaks(samples: list[Sample], metadata: dict[str, ImageMetadata]) -> Iterator[ValidationIssue]:
    part_by_group = map_groups_to_parts(samples, get_digests(metadata))
    first_sample_by_part: dict[str, Sample] = {}
    for sample in samples:
        if not sample.split:
            continue
        first = first_sample_by_part.setdefault(part_by_group[sample.group], sample)
        if first.split != sample.split:
            message = (
                f"One part is in two splits: {first.image} is in {first.split} and {sample.image} in {sample.split}, "
                "with the same group or the same content. Put both in one split, or pass --ignore-split."
            )
            yield ValidationIssue("leak", sample.image, message)


def _find_near_duplicate_issues(pairs: Iterable[tuple[Sample, Sample]]) -> list[ValidationIssue]:
    """Return at most one issue per (kind, image), sorted by that key."""
    issues: dict[tuple[str, str], ValidationIssue] = {}
    for pair in pairs:
        for issue in _check_near_duplicate_pair(pair):
            issues.setdefault((issue.kind, issue.path), issue)
    return [issues[key] for key in sorted(issues)]


def _check_near_duplicate_pair(pair: tuple[Sample, Sample]) -> Iterator[ValidationIssue]:
    # Issues are reported on `second`: the held-out sample, or else the defective one.
    first, second = sorted(pair, key=lambda sample: (sample.split != "train", not sample.is_good, sample.image))
    if first.split and second.split and first.split != second.split:
        message = (
            f"{second.image} in {second.split} is a near-duplicate of {first.image} in {first.split}, "
            "so the metrics may be optimistic. Put both in one split, or pass --ignore-split."
        )
        yield ValidationIssue("likely_leak", second.image, message, is_error=False)
    if set(first.labels).isdisjoint(second.labels):
        yield _build_label_conflict(first, second, "are near-duplicates", is_error=False)


def _build_label_conflict(first: Sample, second: Sample, relation: str, is_error: bool) -> ValidationIssue:
    labels = " and ".join("+".join(sample.labels) for sample in (first, second))
    message = f"{first.image} and {second.image} {relation}, but are labeled {labels}. Check both labels."
    return ValidationIssue("conflicting_labels", second.image, message, is_error)
