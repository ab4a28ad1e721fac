"""Measure `select`: the precision of `--similar-to`, the cost of the embedding, and the time on a large store.

    python benchmarks/selection.py precision MODEL TABLE
    python benchmarks/selection.py scale MODEL IMAGE WORK [--rows 10000000]

`precision` queries with every defective image of TABLE, which has `image`, `label` and optionally `group`, and searches
the images of other groups. `scale` generates rows around the embedding of IMAGE. WORK is a new directory.
"""

import argparse
import csv
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from defectray.core.errors import UnreadableError
from defectray.inference import predictor
from defectray.inference.artifact import ModelPackage, load_package
from defectray.inference.backends.reference import create_reference_backend
from defectray.inference.embedding import EMBEDDING_SIZE
from defectray.result_store.image_ranking import ImageBatch, ImageRanker
from measure import DEFECTRAY_COMMAND, run_command
from morning import measure_count_seconds, write_synthetic_run

_RESULT_COUNT = 20
_EMBEDDING_DEVIATION = 8


def measure_precision(package: ModelPackage, table: Path) -> None:
    artifact = package.artifact
    backend = create_reference_backend(artifact, threads=1)
    rows = []
    detections = []
    scoring_seconds = 0.0
    embedding_seconds = 0.0
    for row in csv.DictReader(table.read_text().splitlines()):
        content = (table.parent / row["image"]).read_bytes()
        start_time = time.process_time()
        try:
            image, detection = predictor.detect_file(artifact, backend, content)
        except UnreadableError:
            continue
        scored_time = time.process_time()
        predictor.embed_region(artifact, image, detection.regions[0])
        embedding_seconds += time.process_time() - scored_time
        scoring_seconds += scored_time - start_time
        rows.append(row)
        detections.append(detection)
    print(
        f"{len(rows):,} images: the embedding takes {1000 * embedding_seconds / len(rows):.2f} ms, "
        f"{embedding_seconds / scoring_seconds:.1%} of the scoring time"
    )

    labels = np.array([row["label"] for row in rows])
    groups = np.array([row.get("group") or row["image"] for row in rows])
    classes = np.array([detection.likeliest_defect for detection in detections])
    embeddings = np.array([np.frombuffer(detection.embedding, np.uint8) for detection in detections], np.float32)
    scores = np.array([detection.score for detection in detections])
    unused = np.zeros(len(rows))
    images = ImageBatch(embeddings, scores, unused, unused, unused, unused)
    ranker = ImageRanker(images)
    for label in sorted(set(labels) - {"good"}):
        hit_counts = []
        for index in np.flatnonzero(labels == label):
            similarities = ranker.compute_similarities(
                images, embeddings[index], scores[index], classes == classes[index]
            )
            similarities[groups == groups[index]] = -np.inf
            hit_counts.append(np.sum(labels[np.argsort(-similarities)[:_RESULT_COUNT]] == label))
        print(
            f"{label}, {'trained' if label in artifact.classes else 'left out'}: {np.mean(hit_counts):.1f} of "
            f"{_RESULT_COUNT}, over {len(hit_counts)} queries; "
            f"chance gives {_RESULT_COUNT * np.mean(labels == label):.1f}"
        )


def measure_scale(package: ModelPackage, model: Path, image: Path, work_directory: Path, row_count: int) -> None:
    artifact = package.artifact
    _, detection = predictor.detect_file(artifact, create_reference_backend(artifact), image.read_bytes())
    center = np.frombuffer(detection.embedding, np.uint8).clip(_EMBEDDING_DEVIATION, 255 - _EMBEDDING_DEVIATION)
    rng = np.random.default_rng(0)

    def add_embeddings(table: pa.Table) -> pa.Table:
        offsets = rng.integers(2 * _EMBEDDING_DEVIATION, size=(table.num_rows, EMBEDDING_SIZE), dtype=np.uint8)
        content = pa.py_buffer(center - _EMBEDDING_DEVIATION + offsets)
        embeddings = pa.Array.from_buffers(pa.binary(EMBEDDING_SIZE), table.num_rows, [None, content])
        return table.append_column("embedding", embeddings.cast(pa.binary()))

    results = str(work_directory / "results")
    write_synthetic_run(results, artifact.id, package.calibration.threshold, row_count, 1, add_embeddings)
    count_seconds = measure_count_seconds(results)
    for title, options in (("select", ()), ("select --similar-to", ("--similar-to", image))):
        output_file = work_directory / "selection.csv"
        usage = run_command(*DEFECTRAY_COMMAND, "select", results, "--out", output_file, "--model", model, *options)
        print(
            f"{row_count:,} rows, {title}: {usage.seconds:.1f} s, {usage.seconds / count_seconds:.1f} times a plain "
            f"count of the paths; {usage.driver_gb:.2f} GB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=("precision", "scale"))
    parser.add_argument("model", type=Path)
    parser.add_argument("input", type=Path, help="TABLE or IMAGE")
    parser.add_argument("work", type=Path, nargs="?")
    parser.add_argument("--rows", type=int, default=10_000_000)
    arguments = parser.parse_args()
    package = load_package(arguments.model)
    if arguments.measurement == "precision":
        measure_precision(package, arguments.input)
    else:
        measure_scale(package, arguments.model, arguments.input, arguments.work.resolve(), arguments.rows)


if __name__ == "__main__":
    main()
