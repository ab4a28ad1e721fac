"""Detect the format of a labeled dataset, read its samples, and account for each of its files."""

import posixpath
from collections import Counter
from dataclasses import replace

from defectray import storage
from defectray.core.errors import InputError, StorageError, check_choice
from defectray.core.progress import log
from defectray.data.accounting import format_assumption
from defectray.data.normalization import assign_group, merge_samples_by_image, normalize_labels
from defectray.data.parsed_dataset import DIRECTORY_ROLES, NO_GOOD_LABEL, UNLISTED_POLICIES, ParsedDataset, ReadOptions
from defectray.data.path_patterns import compile_path_pattern
from defectray.data.readers import documents, table, table_dataset, yolo_config
from defectray.data.readers.annotated_dataset import read_annotated_dataset
from defectray.data.readers.class_directories import has_good_directory, read_class_directories
from defectray.data.readers.file_index import FileIndex
from defectray.data.readers.mask_pairing import MaskPairs, pair_masks
from defectray.data.readers.path_names import LABEL_WORDS, tokenize_name
from defectray.data.readers.unread_files import is_note, report_unread_files
from defectray.data.sample import Sample, ValidationIssue, is_good_name, normalize_name
from defectray.data.validation import raise_errors

TABLE_NAME = "labels.csv"
UNFINISHED_MARKER = "_unfinished"
_LABEL_DIRECTORY_WORDS = LABEL_WORDS | {"manifest", "manifests"}
_MAX_COMPARED_FILES = 20  # more files beside a label file are per-image files


def read_dataset(data: storage.Location, options: ReadOptions) -> ParsedDataset:
    """Read the labels at `data` without decoding any image. Errors in individual files are returned in `issues`."""
    check_choice("--folders", options.folders, DIRECTORY_ROLES)
    if options.unlisted is not None:
        check_choice("--unlisted", options.unlisted, UNLISTED_POLICIES)
    location = storage.resolve(data)
    if storage.is_file(location):
        dataset = _read_file(location, options)
        _check_assumed_good_images(dataset, location, options)
    else:
        dataset = _read_directory(location, options)

    accounting = dataset.accounting
    samples = normalize_labels(dataset.samples, options, accounting)
    if options.ignore_split:
        samples = [replace(sample, split="") for sample in samples]
    if options.group_pattern is not None:
        find_group = compile_path_pattern("--group-pattern", options.group_pattern, "part")
        samples = [assign_group(sample, find_group) for sample in samples]
    dataset.samples, conflicts = merge_samples_by_image(samples)
    for conflict in conflicts:
        accounting.report_issue(conflict)
    if not dataset.samples and not any(issue.is_error for issue in accounting.issues):
        message = f"{location} labels no image. Check that the export is complete."
        accounting.issues.append(ValidationIssue("no_label", location, message))
    for sample in dataset.samples:
        accounting.used_files.update(sample.files)
    # An unread label file is the likely cause of the images without a label, so it comes first.
    dataset.issues = sorted(accounting.issues, key=lambda issue: issue.kind in ("no_label", "doubtful_good"))
    is_classifier_data = normalize_name(options.good_label or "") == NO_GOOD_LABEL
    has_good_sample = any(sample.is_good for sample in dataset.samples)
    dataset.requires_good = not (has_good_sample or is_classifier_data or options.is_later_source)
    for assumption in accounting.list_assumptions():
        log.info(f"Assuming: {format_assumption(assumption)}")
    return dataset


def read_samples(data: storage.Location) -> list[Sample]:
    """Read `data` with the default options, and raise on the first error. `FROM_MASK` labels are left unresolved."""
    dataset = read_dataset(data, ReadOptions())
    raise_errors(dataset.issues)
    return dataset.samples


def _read_file(location: str, options: ReadOptions) -> ParsedDataset:
    if options.label_pattern:
        raise InputError(f"{location} defines its own labels. With --label-pattern, pass a directory of images.")
    is_table = location.lower().endswith(table.EXTENSIONS)
    if is_table and not (location.lower().endswith(".csv") and b"region_shape_attributes" in storage.read(location)):
        return table_dataset.read_table_file(location, options)
    dataset = None
    if location.lower().endswith(documents.EXTENSIONS + yolo_config.EXTENSIONS):
        dataset = _read_annotation_file(location, options)
    if dataset is None:
        raise InputError(
            f"{location} is not a label table, a YOLO configuration with label files, or an annotation file in a "
            "supported format. Pass its directory, or a table saved as CSV UTF-8."
        )
    return dataset


def _read_annotation_file(location: str, options: ReadOptions) -> ParsedDataset | None:
    directory = storage.get_parent(location)
    if set(tokenize_name(posixpath.basename(directory))) <= _LABEL_DIRECTORY_WORDS:  # annotations/ is beside images/
        directory = storage.get_parent(directory)
    if not location.lower().endswith(yolo_config.EXTENSIONS):
        file_index = FileIndex(directory)
        return _read_annotations(file_index, [location[len(directory) + 1 :]], options, [])
    config = yolo_config.read_config(location)
    return _read_yolo_config(config, directory, options) if config else None


def _read_yolo_config(config: yolo_config.YoloConfig, directory: str, options: ReadOptions) -> ParsedDataset | None:
    file_index = FileIndex(yolo_config.find_dataset_root(config, directory))
    file_index.accounting.mark_used(config.location)
    text_paths = [path for path in file_index.documents if path.lower().endswith(".txt")]
    return _read_annotations(file_index, text_paths, options, [config])


def _read_annotations(
    file_index: FileIndex, paths: list[str], options: ReadOptions, configs: list[yolo_config.YoloConfig]
) -> ParsedDataset | None:
    """Read only the annotation files `paths`."""
    mask_pairs = pair_masks(file_index)
    dataset = read_annotated_dataset(file_index, mask_pairs, paths, options, configs)
    if dataset is not None:
        _account_for_masks(dataset, file_index, mask_pairs, report_issues=False)
        for path in file_index.documents:
            file_index.mark_unused(path, "DATA is another file")
    return dataset


def _read_directory(directory: str, options: ReadOptions) -> ParsedDataset:
    storage.require_directory(directory)
    has_table = not options.label_pattern and storage.is_file(storage.join(directory, TABLE_NAME))
    if not has_table and next(storage.list_files(storage.join(directory, UNFINISHED_MARKER)), None):
        raise InputError(f"{directory} is the output of a run that did not finish. Run that command again.")
    file_index = FileIndex(directory)
    mask_pairs = pair_masks(file_index)
    if options.label_pattern:
        _require_images(file_index, mask_pairs)
        dataset = read_class_directories(file_index, mask_pairs, options)
        _account_for_masks(dataset, file_index, mask_pairs, report_issues=True)
        for path in file_index.documents:
            file_index.mark_unused(path, "--label-pattern takes precedence")
        return dataset

    table_path = TABLE_NAME if has_table else _find_table_in_any_case(file_index)
    if table_path is None:
        return _detect_and_read(file_index, mask_pairs, options)
    file_index.mark_used(table_path)
    for path in file_index.documents:
        file_index.mark_unused(path, f"{TABLE_NAME} takes precedence")
    table_location = file_index.resolve_path(table_path)
    dataset = table_dataset.build_table_dataset(
        file_index, mask_pairs, table.read_table(table_location, file_index), options
    )
    _check_assumed_good_images(dataset, table_location, options)
    return dataset


def _find_table_in_any_case(file_index: FileIndex) -> str | None:
    return next((path for path in file_index.documents if path.lower() == TABLE_NAME), None)


def _detect_and_read(file_index: FileIndex, mask_pairs: MaskPairs, options: ReadOptions) -> ParsedDataset:
    """Read annotation files, or else tables, or else directory names and masks. A good directory outranks tables."""
    has_text_files = any(path.lower().endswith(".txt") for path in file_index.documents)
    configs = yolo_config.find_configs(file_index) if has_text_files or not file_index.images else []
    if len(configs) == 1 and yolo_config.find_dataset_root(configs[0], file_index.root) != file_index.root:
        return _read_file(configs[0].location, options)

    dataset = read_annotated_dataset(file_index, mask_pairs, file_index.documents, options, configs)
    table_paths = table_dataset.find_label_tables(file_index)
    has_explicit_labels = True
    if dataset is None:
        has_explicit_labels = options.folders != "auto" or has_good_directory(mask_pairs.images, options.good_label)
        if table_paths and not has_explicit_labels:
            samples = table_dataset.read_tables(file_index, table_paths)
            dataset = table_dataset.build_table_dataset(file_index, mask_pairs, samples, options)
            report_unread_files(file_index, has_explicit_labels=True, is_error=True)
            return dataset
        _require_images(file_index, mask_pairs)
        dataset = read_class_directories(file_index, mask_pairs, options)
        has_explicit_labels |= bool(mask_pairs.masks_by_image)
    _account_for_masks(dataset, file_index, mask_pairs, report_issues=True)
    table_dataset.check_redundant_tables(file_index, table_paths, dataset.samples, options)
    report_unread_files(file_index, has_explicit_labels, is_error=options.folders == "auto")
    return dataset


def _require_images(file_index: FileIndex, mask_pairs: MaskPairs) -> None:
    if mask_pairs.images:
        return
    unused_files = file_index.accounting.list_unused_files()
    extensions = Counter(posixpath.splitext(record["path"])[1].lower() or "no extension" for record in unused_files)
    details = ", ".join(f"{extension} ({count:,})" for extension, count in extensions.most_common(5))
    raise InputError(
        f"{file_index.root} holds no images in a supported format{details and f', only files with: {details}'}. "
        "Pass a directory with one subdirectory per class, or a label table."
    )


def _account_for_masks(
    dataset: ParsedDataset, file_index: FileIndex, mask_pairs: MaskPairs, report_issues: bool
) -> None:
    """Attach the accounting of `file_index` to `dataset`, with a reason for each mask that no sample has."""
    dataset.accounting = file_index.accounting
    if report_issues and mask_pairs.issues:
        sample_files = {location for sample in dataset.samples for location in sample.files}
        for issue in mask_pairs.issues:
            if issue.path not in sample_files:
                file_index.accounting.report_issue(issue)
    for path in set(file_index.images).difference(mask_pairs.images):
        file_index.mark_unused(path, "it is a mask whose image is unused, or is annotated otherwise")


def _check_assumed_good_images(dataset: ParsedDataset, location: str, options: ReadOptions) -> None:
    """Report the images that --unlisted made good, although a file beside `location` labels them as defective."""
    accounting = dataset.accounting
    if not accounting.assumed_good_images or location.lower().endswith(yolo_config.EXTENSIONS):
        return
    pages = storage.list_level(storage.join(storage.get_parent(location), ""))
    extension = posixpath.splitext(location)[1]
    siblings = [entry.path for page in pages for entry in page.files if entry.path.endswith(extension)]
    for sibling in siblings if len(siblings) <= _MAX_COMPARED_FILES else []:
        if sibling == location or is_note(sibling):
            continue
        try:
            samples = _read_file(sibling, replace(options, unlisted="skip")).samples
        except StorageError:
            raise
        except InputError:  # it is not a label file
            continue
        for sample in samples:
            if sample.image in accounting.assumed_good_images and not is_good_name(sample.label, options.good_label):
                message = (
                    f"{sample.image} has no label in {location}, but {sibling} labels it as defective. "
                    "Merge the two files, or pass --unlisted skip."
                )
                accounting.report_issue(ValidationIssue("doubtful_good", sample.image, message))
