"""Write small datasets, and read them as `audit` does but without Ray."""

import json
from dataclasses import replace

import numpy as np

from defectray import storage
from defectray.data import validation
from defectray.data.dataset import read_dataset
from defectray.data.mask_classes import assign_labels_from_masks
from defectray.data.metadata import read_metadata
from defectray.data.parsed_dataset import ReadOptions
from defectray.imaging.decode import encode_png

HEIGHT = 48
WIDTH = 64
IMAGE = encode_png(np.random.default_rng(0).integers(90, 160, (HEIGHT, WIDTH, 1), np.uint8))
BOX_MASK = np.zeros((HEIGHT, WIDTH), bool)
BOX_MASK[10:20, 12:30] = True  # 180 pixels


def encode_mask(foreground, value=255, background=0):
    return encode_png(np.where(foreground[..., None], value, background).astype(np.uint8))


def write_files(directory, files):
    """A content is bytes, text, or a value to write as JSON."""
    for path, content in files.items():
        if not isinstance(content, bytes | str):
            content = json.dumps(content)
        storage.write(f"{directory}/{path}", content if isinstance(content, bytes) else content.encode())


def build_images(*paths):
    return dict.fromkeys(paths, IMAGE)


def scan_files(data, **options):
    """Return the dataset with its labels resolved and its errors complete, and the metadata by image."""
    dataset = read_dataset(data, ReadOptions(**options))
    metadata = {sample.image: read_metadata(sample) for sample in dataset.samples}
    samples = list(dataset.samples)
    assign_labels_from_masks(samples, metadata)
    dataset = replace(dataset, samples=samples)
    dataset.issues += validation.find_missing_good_class(dataset)
    return dataset, metadata


def read_defect_areas(data, **options):
    """Return {image stem: {label: pixel count}}, with the main class first, for data without errors."""
    dataset, metadata = scan_files(data, **options)
    validation.raise_errors(dataset.issues)
    return {
        sample.image.rpartition("/")[2].rpartition(".")[0]: {
            label: metadata[sample.image].pixels_by_class.get(label, 0) for label in sample.labels
        }
        for sample in dataset.samples
    }


def list_issues(data, **options):
    """Return (kind, file name, is_error) for each issue that reading finds."""
    dataset = read_dataset(data, ReadOptions(**options))
    return sorted((issue.kind, issue.path.rpartition("/")[2], issue.is_error) for issue in dataset.issues)
