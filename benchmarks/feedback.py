"""Measure one round of feedback: the images that `select` picks against random ones, each followed by `train --init`.

    python benchmarks/feedback.py SEVERSTAL WORK [--count 150] [--seeds 3] [--recipe default] [--steps N]

SEVERSTAL has a labels.csv with `image`, `label`, `mask` and `split`. A third of each class of its train split trains
the base model, and the rest is the archive, whose labels and masks replace the review. The test split is only
evaluated. The seed sets the random images and the retraining. A repeated call with the same WORK resumes.
"""

import argparse
import csv
import json
import math
import random
import shutil
from collections import defaultdict
from pathlib import Path
from statistics import mean

import pyarrow.parquet as pq

import defectray
from defectray.distributed.session import ray_session

type Row = dict[str, str]

_BASE_FRACTION = 1 / 3
_WARM_START_FRACTION = 0.25


def read_table(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write_table(path: Path, rows: list[Row]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def prepare_data(data_directory: Path, work_directory: Path) -> list[Row]:
    """Write base.csv, test.csv and the archive, and return the archive's rows."""
    rows = read_table(data_directory / "labels.csv")
    training_rows_by_label = defaultdict(list)
    for row in rows:
        row["image"] = str(data_directory / row["image"])
        row["mask"] = row["mask"] and str(data_directory / row["mask"])
        if row["split"] == "train":
            training_rows_by_label[row["label"]].append(row)
    base_rows = []
    archive_rows = []
    for class_rows in training_rows_by_label.values():
        random.Random(0).shuffle(class_rows)
        base_count = round(len(class_rows) * _BASE_FRACTION)
        base_rows += class_rows[:base_count]
        archive_rows += class_rows[base_count:]

    archive_directory = work_directory / "archive"
    archive_directory.mkdir(parents=True, exist_ok=True)
    for row in archive_rows:
        destination = archive_directory / Path(row["image"]).name
        if not destination.exists():
            shutil.copyfile(row["image"], destination)
        row["image"] = str(destination)
    write_table(work_directory / "base.csv", base_rows)
    write_table(work_directory / "test.csv", [row for row in rows if row["split"] == "test"])
    return archive_rows


def write_feedback(path: Path, rows: list[Row], work_directory: Path) -> Path:
    """As the review page does, record the model's box for a flagged image that is labeled good."""
    defectray.results(work_directory / "results", work_directory / "current.parquet")
    result_by_path = {
        result["path"]: result for result in pq.read_table(work_directory / "current.parquet").to_pylist()
    }
    feedback_rows = []
    for row in rows:
        result = result_by_path[row["image"]]
        regions = result["regions"] or result["suspected_regions"]
        alarm = ""
        if regions and row["label"] == "good":
            alarm = " ".join(str(regions[0][name]) for name in ("x0", "y0", "x1", "y1"))
        feedback_rows.append(
            {name: row[name] for name in ("image", "label", "mask")} | {"feedback": "true", "alarm": alarm}
        )
    return write_table(path, feedback_rows)


def run_round(name: str, rows: list[Row], seed: int, work_directory: Path, steps: int | None) -> tuple[float, float]:
    """Retrain with `rows`, and return the error, 1 - AUROC, of the base model and of the new one."""
    round_directory = work_directory / f"{name}-{seed}"
    metrics_path = round_directory / "gate" / "metrics.json"
    base_model = work_directory / "base"
    if not metrics_path.exists():
        round_directory.mkdir(exist_ok=True)
        sources = [work_directory / "base.csv", write_feedback(round_directory / "feedback.csv", rows, work_directory)]
        model = defectray.train(sources, round_directory / "model", init=base_model, seed=seed, steps=steps).out
        defectray.evaluate(model, work_directory / "test.csv", metrics_path.parent, against=base_model)
    metrics = json.loads(metrics_path.read_text())
    defect_count = sum(row["label"] != "good" for row in rows)
    print(
        f"{name}, seed {seed}: {defect_count} defects in {len(rows)} images; "
        f"AUROC {metrics['against']['image_auroc']:.3f} to {metrics['image_auroc']:.3f} on {metrics['images']} images; "
        f"regressions: {metrics['regressions'] or 'none'}",
        flush=True,
    )
    return 1 - metrics["against"]["image_auroc"], 1 - metrics["image_auroc"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--count", type=int, default=150)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--steps", type=int, help="of the base model; each warm start has a quarter")
    arguments = parser.parse_args()
    work_directory = arguments.work.resolve()
    archive_rows = prepare_data(arguments.data.resolve(), work_directory)
    warm_start_steps = arguments.steps and math.ceil(arguments.steps * _WARM_START_FRACTION)

    errors_by_method = defaultdict(list)
    with ray_session():
        base_model = work_directory / "base"
        if not (base_model / "model.json").exists():
            defectray.train(work_directory / "base.csv", base_model, recipe=arguments.recipe, steps=arguments.steps)
        selection_path = work_directory / "selection.csv"
        if not selection_path.exists():
            defectray.score(base_model, work_directory / "archive", work_directory / "results")
            defectray.select(work_directory / "results", selection_path, count=arguments.count)
        selected_images = {row["image"] for row in read_table(selection_path)}
        for seed in range(arguments.seeds):
            rows_by_method = {
                "selected": [row for row in archive_rows if row["image"] in selected_images],
                "random": random.Random(seed).sample(archive_rows, arguments.count),
            }
            for name, rows in rows_by_method.items():
                errors_by_method[name].append(run_round(name, rows, seed, work_directory, warm_start_steps))
    for name, errors in errors_by_method.items():
        base_error, error = map(mean, zip(*errors, strict=True))
        print(f"{name}: error {base_error:.4f} to {error:.4f}, {1 - error / base_error:.0%} removed")


if __name__ == "__main__":
    main()
