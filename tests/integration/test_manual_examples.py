"""Execute the manual's Python examples."""

import shutil
from functools import partial
from pathlib import Path

import pytest

import defectray
from defectray import storage
from defectray.data import demo_data
from defectray.data.dataset import read_samples
from defectray.data.readers.table import write_table
from defectray.imaging.decode import encode_png
from doc_examples import extract_code_blocks
from support import ROOT, read_csv_rows

ARCHIVE_IMAGE_COUNT = 8
RELEASED_EXAMPLES = extract_code_blocks((ROOT / "tests/unit/docs/examples-0.1.0.txt").read_text(), "python")
RELEASED_EXPORT_EXAMPLE, RELEASED_COMMANDS_EXAMPLE, RELEASED_PREDICT_EXAMPLE = RELEASED_EXAMPLES


def read_python_blocks(page_name):
    return extract_code_blocks((ROOT / "docs" / page_name).read_text(), "python")


@pytest.fixture
def working_directory(trained_model, tmp_path, monkeypatch):
    """The current directory, with a trained model and an image of a pit."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained_model.out, "last-model")
    (pixels,), _ = demo_data.draw_part("pit", 5000)
    Path("part.png").write_bytes(encode_png(pixels))
    return tmp_path


def write_label_tables(data, directory):
    samples = read_samples(data)
    write_table(str(directory / "labels.csv"), samples)
    write_table(str(directory / "feedback.csv"), samples[:4])
    unseen_data = demo_data.write_labeled_dataset(str(directory / "other"), good_parts=3, parts_per_defect=1, seed=900)
    write_table(str(directory / "other-parts.csv"), read_samples(unseen_data))


def test_python_api_examples_run(working_directory, data, archive, bucket, monkeypatch):
    shutil.copytree(Path(data).parent, "parts")
    write_label_tables(data, working_directory)
    for path in list(Path(archive).rglob("*.png"))[:ARCHIVE_IMAGE_COUNT]:
        storage.write(f"{bucket}/archive/{path.name}", path.read_bytes())
    defectray.score("last-model", f"{bucket}/archive", "results")
    monkeypatch.setattr(defectray, "train", partial(defectray.train, recipe="fast", steps=2, balance="oversample"))

    code_blocks = read_python_blocks("python.md")
    assert len(code_blocks) >= 2
    namespace = {}
    for code in code_blocks:
        exec(code.replace("s3://plant", bucket), namespace)

    assert namespace["scored"].statuses == {"ok": ARCHIVE_IMAGE_COUNT}
    assert Path("today.parquet").exists()
    assert len(read_csv_rows(working_directory / "figures/scores.csv")) == namespace["metrics"]["images"]
    assert namespace["prediction"].label
    assert [row["decision"] for row in namespace["rows"]] == [namespace["prediction"].decision]

    # The released examples of the commands are unchanged in the manual, so only that of `predict` is run again.
    assert RELEASED_COMMANDS_EXAMPLE in code_blocks
    released_namespace = {"defectray": defectray}
    exec(RELEASED_PREDICT_EXAMPLE, released_namespace)
    assert released_namespace["prediction"].label == namespace["prediction"].label


def test_current_and_released_export_examples_reject_a_defect(working_directory, capsys):
    defectray.export("last-model", "line.onnx")
    (code,) = read_python_blocks("export.md")
    for example in (code, RELEASED_EXPORT_EXAMPLE):
        exec(example, {})
        assert "rejected as pit" in capsys.readouterr().out
