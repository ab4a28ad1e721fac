"""Write reports from made-up scores, and operate their pages."""

from dataclasses import replace

import numpy as np

from defectray import storage
from defectray.data.sample import Sample
from defectray.imaging.decode import encode_png
from defectray.inference.artifact import load_package
from defectray.inference.postprocessing import Detection
from defectray.reports.evaluation import write_evaluation_report
from store_helpers import make_row
from stored_files import STORED_DIRECTORY


def write_image(path, height, width, seed=0):
    storage.write(str(path), encode_png(np.random.default_rng(seed).integers(100, 160, (height, width, 1), np.uint8)))
    return str(path)


def make_region(corners, score, label="pit"):
    return dict(zip(("x0", "y0", "x1", "y1"), corners, strict=True)) | {"label": label, "score": score}


def make_scored_row(path, score, corners=(40, 20, 80, 50), label="pit", **columns):
    regions = [make_region(corners, score, label)]
    return make_row(str(path), score) | {"likeliest_defect": label, "candidates": regions} | columns


def write_evaluation_page(directory, metrics, labels, scores, **options):
    """Write index.html at threshold 2 and review threshold 0. The images are `directory`/INDEX.png."""
    package = load_package(STORED_DIRECTORY / "model-3")
    package = replace(package, calibration=replace(package.calibration, threshold=2.0, review_threshold=0.0))
    samples = [Sample(f"{directory}/{index}.png", label) for index, label in enumerate(labels)]
    detections = [
        Detection([make_region((0, 0, 8, 8), score) | {"area": 64}], np.zeros((2, 2)), -9.0) for score in scores
    ]
    write_evaluation_report(f"{directory}/index.html", package, metrics, samples, detections, [], **options)
    return directory / "index.html"


def find_card(page, name):
    return page.locator(".card").filter(has_text=name)


def press_on_card(page, name, key):
    find_card(page, name).focus()
    page.keyboard.press(key)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
