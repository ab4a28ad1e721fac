"""Build a dataset from label tables, and account for the images that they omit."""

import itertools
import posixpath
from dataclasses import replace

from defectray import storage
from defectray.core.errors import InputError, StorageError, StorageOutageError
from defectray.core.labels import GOOD
from defectray.data.parsed_dataset import ParsedDataset, ReadOptions
from defectray.data.readers.file_index import AmbiguousNameError, FileIndex, ImageIndex, map_files
from defectray.data.readers.mask_pairing import MaskPairs, pair_masks
from defectray.data.readers.path_names import find_common_directory, get_document_split, get_path_split
from defectray.data.readers.table import read_table
from defectray.data.readers.table_layouts import find_layout
from defectray.data.readers.unlisted import Default, UnlistedImages
from defectray.data.readers.unread_files import is_note, report_unread_label_file
from defectray.data.sample import Sample, is_good_name, normalize_name
from defectray.data.shapes import BOX
from defectray.imaging.decode import is_image_name

_DETECTED_EXTENSIONS = (".csv", ".tsv", ".parquet")
_DETECTION_ROW_COUNT = 20
_OUTPUT_COLUMNS = {"score", "feedback"}  # identify the tables that `results`, `evaluate` and the report write


def read_table_file(location: str, options: ReadOptions) -> ParsedDataset:
    """Read one table. Only the directories of its images are listed, because it may be anywhere."""
    samples = read_table(location)
    root = storage.get_parent(location)
    directories = sorted({storage.get_parent(sample.image) for sample in samples if not sample.feedback})
    directories = [name for name in directories if storage.is_s3(name) == storage.is_s3(directories[0])]
    inner_directories = [name for name in directories if f"{name}/".startswith(storage.join(root, ""))]
    if options.unlisted == "good" and inner_directories != directories:
        root = find_common_directory(directories)
    else:
        directories = inner_directories
    file_index = FileIndex(root, (path for paths in map_files(root, _list_directory, directories) for path in paths))
    file_index.accounting.mark_used(location)
    for path in file_index.documents:
        file_index.mark_unused(path, "DATA is another file")
    return build_table_dataset(file_index, pair_masks(file_index), samples, options)


def find_label_tables(file_index: FileIndex) -> list[str]:
    """Return the remaining documents that are tables of labels."""
    image_index = ImageIndex(file_index.images)

    def is_image_reference(cell: str) -> bool:
        """False for the ids of a table that describes classes or parts."""
        try:
            return is_image_name(cell) or image_index.find_by_name(cell) is not None
        except AmbiguousNameError:
            return True

    paths = []
    for path in file_index.list_remaining_documents():
        if not path.lower().endswith(_DETECTED_EXTENSIONS) or is_note(path):
            continue
        try:
            layout = find_layout(file_index.resolve_path(path))
            first_rows = list(itertools.islice(layout.rows, _DETECTION_ROW_COUNT)) if layout else []
        except StorageError:
            raise
        except InputError:  # `report_unread_files` reports it if it refers to an image
            continue
        if layout and not _OUTPUT_COLUMNS.isdisjoint(layout.column_names):
            file_index.mark_unused(path, "it holds scores or feedback, which are read only as DATA")
        elif layout and not first_rows:
            file_index.mark_unused(path, "it is a table without rows")
        elif any(is_image_reference(row.get("image", "")) for _, row in first_rows):
            paths.append(path)
    return paths


def read_tables(file_index: FileIndex, paths: list[str]) -> list[Sample]:
    """Read tables such as `train.csv` and `test.csv`, whose paths give the split."""
    samples = []
    for path in paths:
        file_index.mark_used(path)
        split = get_document_split(path)
        samples += [
            replace(sample, split=sample.split or split)
            for sample in read_table(file_index.resolve_path(path), file_index)
        ]
    return samples


def build_table_dataset(
    file_index: FileIndex, mask_pairs: MaskPairs, samples: list[Sample], options: ReadOptions
) -> ParsedDataset:
    listed_files = {sample.image for sample in samples} | {sample.mask for sample in samples}
    for sample in samples:
        if any(shape.kind != BOX for shape in sample.shapes):
            file_index.accounting.add_assumption("Run lengths count down columns, starting at 1", sample.image)
    for path in set(file_index.images).difference(mask_pairs.images):
        file_index.mark_unused(path, "it is a mask that the table does not list")

    unlisted_images = [path for path in mask_pairs.images if file_index.resolve_path(path) not in listed_files]
    labels = {label for sample in samples for label in sample.labels if not is_good_name(label, options.good_label)}
    unlisted = UnlistedImages(file_index, mask_pairs, labels, options.unlisted)
    good_images = unlisted.select_good_images(unlisted_images, lambda _: Default.WARNING, "is not in the label table")

    # An added image joins the split of its directory's listed images, if they have one split.
    splits_by_directory: dict[str, set[str]] = {}
    for sample in samples:
        splits_by_directory.setdefault(posixpath.dirname(sample.image), set()).add(sample.split)
    good_samples = []
    for path in good_images:
        location = file_index.resolve_path(path)
        splits = splits_by_directory.get(posixpath.dirname(location), {get_path_split(path)})
        good_samples.append(Sample(location, GOOD, split=min(splits) if len(splits) == 1 else ""))
    return ParsedDataset("table", samples + good_samples, accounting=file_index.accounting)


def check_redundant_tables(
    file_index: FileIndex, paths: list[str], samples: list[Sample], options: ReadOptions
) -> None:
    """Report each table that says more than `samples` do, or contradicts them."""

    def normalize_label(label: str) -> str:
        return GOOD if is_good_name(label, options.good_label) else normalize_name(label)

    sample_by_image = {sample.image: sample for sample in samples} if paths else {}

    def is_redundant(row: Sample) -> bool:
        sample = sample_by_image.get(row.image)
        if sample is None or (row.is_localized and not sample.is_localized):
            return False
        if row.label in file_index.accounting.good_labels:
            return normalize_label(sample.label) == GOOD
        return normalize_label(row.label) in map(normalize_label, sample.labels)

    for path in paths:
        row = next(
            (row for row in read_table(file_index.resolve_path(path), file_index) if not is_redundant(row)), None
        )
        if row:
            cause = f"other labels take precedence, and it differs from them for {row.image}"
            report_unread_label_file(file_index, path, cause, is_error=options.folders == "auto")
        file_index.mark_unused(path, "it repeats the labels that were read")


def _list_directory(directory: str) -> list[str]:
    try:
        return [entry.path for page in storage.list_level(storage.join(directory, "")) for entry in page.files]
    except StorageOutageError:
        raise
    except StorageError:  # reading the images of a table requires no permission to list them
        return []
