import csv

import numpy as np

from defectray.data.sample import Sample
from defectray.imaging.decode import encode_png
from defectray.inference.artifact import load_package
from defectray.reports.mislabels import write_mislabel_report
from stored_files import STORED_DIRECTORY


def test_the_report_exists_only_if_a_good_image_is_an_outlier(tmp_path):
    artifact = load_package(STORED_DIRECTORY / "model-3").artifact
    rng = np.random.default_rng(0)
    image = tmp_path / "<u>outlier.png"
    image.write_bytes(encode_png(rng.integers(100, 160, (64, 64, 1), np.uint8)))
    good_scores = {Sample(f"{index}.png", "good", split="val"): score for index, score in enumerate(rng.random(50))}
    outlier_scores = {Sample(str(image), "good", split="train"): 20.0}
    output_directory = tmp_path / "model"

    write_mislabel_report(str(output_directory), artifact, good_scores | outlier_scores, threshold=1.0)

    html = (output_directory / "suspected-mislabels.html").read_text()
    assert "1 of 51 images" in html
    assert html.count("data:image/jpeg") >= 1
    assert "<u>" not in html
    table = (output_directory / "suspected-mislabels.csv").read_text("utf-8-sig")
    assert [row["image"] for row in csv.DictReader(table.splitlines())] == [str(image)]

    write_mislabel_report(str(output_directory), artifact, good_scores, threshold=1.0)

    assert not list(output_directory.iterdir())

    negative_scores = {sample: score - 25 for sample, score in (good_scores | outlier_scores).items()}
    write_mislabel_report(str(output_directory), artifact, negative_scores, threshold=-24.0)

    assert not list(output_directory.iterdir())
