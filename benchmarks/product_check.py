"""Measure the product check: false refusals of held-out images, and refusals of other inputs. It needs no Ray.

    python benchmarks/product_check.py DATA [--parts N]

DATA has the directories of `list_products`. Each check is fitted to a product's training side, or to N random parts
of it. Other products are resized to the size of a held-out image, so that only color and texture can refuse them.
"""

import argparse
import csv
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from defectray.imaging.decode import decode_image
from defectray.imaging.preprocess import Preprocessing, convert_channels
from defectray.inference.predictor import resize_pixels
from defectray.inference.product_check import (
    ImageDescriptor,
    ProductCheck,
    describe_image,
    find_format_violation,
    find_texture_violation,
)
from defectray.inference.product_check_fitting import compute_stained_features, fit_product_check

SAMPLE_COUNT = 40  # per cell of the matrix
RNG = np.random.default_rng(0)


class Product(NamedTuple):
    name: str
    image_size: int  # as in `train --image-size`
    training_parts: dict[Path, str]
    held_out: list[Path]


def read_product(directory: Path, image_size: int, column: str, held_out_value: str) -> Product:
    with open(directory / "labels.csv", newline="") as file:
        rows = {directory / row["image"]: row for row in csv.DictReader(file)}
    parts = {path: row.get("group", path.name) for path, row in rows.items() if row[column] != held_out_value}
    return Product(directory.name, image_size, parts, [path for path in rows if path not in parts])


def list_products(data: Path) -> Iterator[Product]:
    yield read_product(data / "magnetic_tile", 384, "fold", "0")
    yield read_product(data / "kolektor_sdd", 384, "fold", "0")
    yield read_product(data / "severstal", 640, "split", "test")
    for name, training, held_out in [
        ("mvtec_screw", "train", "test"),
        ("lookout_cookies", "dataset-files/training-images", "test-images"),
    ]:
        parts = {path: path.name for path in sorted((data / name / training).rglob("*.jpg"))}
        yield Product(name, 384, parts, sorted((data / name / held_out).rglob("*.jpg")))
    paths = sorted((data / "neu_det" / "IMAGES").glob("*.jpg"))
    parts = {path: path.name for path in paths if int(path.stem.rpartition("_")[2]) % 3}
    yield Product("neu_det", 384, parts, [path for path in paths if path not in parts])


def read_image(path: Path) -> np.ndarray:
    return decode_image(path.read_bytes())


def resize_image(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    is_smaller = height * width < pixels.shape[0] * pixels.shape[1]
    interpolation = cv2.INTER_AREA if is_smaller else cv2.INTER_LINEAR
    return np.atleast_3d(cv2.resize(pixels, (width, height), interpolation=interpolation))


def draw_empty_belt(pixels: np.ndarray) -> np.ndarray:
    """Return a noisy vignette with the size of `pixels`."""
    height, width = pixels.shape[:2]
    squared_radius = np.linspace(-1, 1, height)[:, None] ** 2 + np.linspace(-1, 1, width) ** 2
    vignette = RNG.uniform(60, 180) * (1 - RNG.uniform(0.1, 0.4) * squared_radius)
    return np.atleast_3d(cv2.convertScaleAbs(RNG.normal(vignette, RNG.uniform(2, 8))))


FAULTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "belt": draw_empty_belt,
    "48x36": lambda pixels: resize_image(pixels, 36, 48),
    "24 rows": lambda pixels: pixels[:24],
}


def describe(product: Product, pixels: np.ndarray) -> ImageDescriptor:
    return describe_image(resize_pixels(Preprocessing(product.image_size**2, 1), pixels), *pixels.shape[:2])


def is_refused(check: ProductCheck, image: ImageDescriptor) -> bool:
    return bool(find_format_violation(check, image) or find_texture_violation(check, image))


def fit_check(product: Product, part_count: int | None) -> ProductCheck:
    selected_parts = set(RNG.permutation(sorted(set(product.training_parts.values())))[:part_count])
    parts = {path: part for path, part in product.training_parts.items() if part in selected_parts}
    descriptors = []
    stained_features = []
    for path in parts:
        pixels = read_image(path)
        resized = resize_pixels(Preprocessing(product.image_size**2, 1), pixels)
        descriptors.append(describe_image(resized, *pixels.shape[:2]))
        stained_features.append(compute_stained_features(resized))
    return fit_product_check(descriptors, list(parts.values()), stained_features)


def measure_milliseconds(product: Product, check: ProductCheck, images: list[np.ndarray]) -> float:
    resized_images = [resize_pixels(Preprocessing(product.image_size**2, 1), pixels) for pixels in images]
    start = time.process_time()
    for resized in resized_images:
        check.compute_distance(describe_image(resized, 0, 0).features)
    return 1000 * (time.process_time() - start) / len(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", type=int)
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    products = list(list_products(arguments.data))
    examples = {
        product.name: [read_image(path) for path in RNG.permutation(np.array(product.held_out))[:SAMPLE_COUNT]]
        for product in products
    }
    columns = ["Trained on", "Held-out refused", *examples, *FAULTS, "CPU ms"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for product in products:
        check = fit_check(product, arguments.parts)
        refused_count = sum(is_refused(check, describe(product, read_image(path))) for path in product.held_out)
        own_images = examples[product.name]
        inputs = [
            [resize_image(other, *own.shape[:2]) for other, own in zip(images, own_images, strict=False)]
            for images in examples.values()
        ]
        if check.color_mode == "gray":  # leave only the texture to refuse them
            inputs = [[convert_channels(pixels, 1) for pixels in images] for images in inputs]
        inputs += [[apply_fault(pixels) for pixels in own_images] for apply_fault in FAULTS.values()]
        rates = [f"{np.mean([is_refused(check, describe(product, image)) for image in cell]):.0%}" for cell in inputs]
        rates[products.index(product)] = ""
        milliseconds = measure_milliseconds(product, check, own_images)
        cells = [product.name, f"{refused_count} of {len(product.held_out)}", *rates, f"{milliseconds:.2f}"]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
