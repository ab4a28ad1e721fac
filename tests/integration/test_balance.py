import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

import defectray
from defectray import storage
from defectray.data.dataset import read_samples
from defectray.data.loading import load_pixels_and_mask
from support import read_files, run_cli


@pytest.fixture(scope="module")
def summary(ray_cluster, data, tmp_path_factory):
    return defectray.balance(data, tmp_path_factory.mktemp("balanced"))


def count_training_labels(table):
    return Counter(row.label for row in read_samples(table) if row.split == "train")


def has_defect_pixels(row):
    _, mask = load_pixels_and_mask(row)
    return mask.any()


def test_training_classes_have_equal_counts(summary):
    assert len(set(count_training_labels(summary.table).values())) == 1


def test_synthesis_uses_only_training_parts(summary):
    rows = read_samples(summary.table)
    synthetic_rows = [row for row in rows if row.synthetic]
    train_groups = {row.group for row in rows if row.split == "train" and not row.synthetic}
    assert train_groups.isdisjoint(row.group for row in rows if row.split != "train")
    assert {row.split for row in synthetic_rows} == {"train"}
    assert {row.source_group for row in synthetic_rows} <= train_groups
    assert {row.background_group for row in synthetic_rows} <= train_groups


def test_output_has_all_methods_masks_and_a_contact_sheet(summary):
    synthetic_rows = [row for row in read_samples(summary.table) if row.synthetic]
    assert {"decoy", "repair", "poisson"} <= {row.extra["method"] for row in synthetic_rows}
    assert all(has_defect_pixels(row) for row in synthetic_rows if not row.is_good)
    assert Path(summary.contact_sheet).stat().st_size > 10_000


def test_record_has_the_stored_keys(summary):
    record = json.loads(Path(summary.table).with_name("balance.json").read_text())
    assert re.fullmatch("[0-9a-f]+", record.pop("data"))
    assert record.pop("blends") == summary.blends
    assert record == {"format_version": 2, "method": "poisson", "per_class": None, "seed": 0}


def test_blend_counts_match_the_table(summary):
    rows = [row for row in read_samples(summary.table) if row.synthetic]
    assert {label: counts["requested"] for label, counts in summary.blends.items()} == Counter(
        row.label for row in rows
    )
    for label, counts in summary.blends.items():
        copy_count = sum(row.label == label and row.extra["method"] == "copy" for row in rows)
        assert sum(counts["failed"].values()) == copy_count == counts["requested"] - counts["succeeded"]


def test_version_1_output_is_returned_unchanged(summary, data, tmp_path):
    output_directory = shutil.copytree(storage.get_parent(summary.table), tmp_path / "out")
    record = json.loads((output_directory / "balance.json").read_text())
    del record["blends"]
    (output_directory / "balance.json").write_text(json.dumps(record | {"format_version": 1}))
    expected_files = read_files(output_directory)

    stored_summary = defectray.balance(data, output_directory)
    assert (stored_summary.synthetic, stored_summary.blends) == (summary.synthetic, {})
    assert read_files(output_directory) == expected_files


def test_output_is_independent_of_the_cpu_count(summary, data, tmp_path):
    assert run_cli("balance", data, "--out", tmp_path, RAY_OVERRIDE_RESOURCES='{"CPU": 1}').returncode == 0
    assert read_files(tmp_path) == read_files(storage.get_parent(summary.table))


def test_interrupted_run_resumes_and_other_files_are_not_overwritten(summary, data, tmp_path):
    reference_directory = storage.get_parent(summary.table)
    output_directory = tmp_path / "out"
    shutil.copytree(reference_directory, output_directory)
    (output_directory / "labels.csv").unlink()
    shutil.rmtree(output_directory / "masks")

    defectray.balance(data, output_directory)
    with pytest.raises(defectray.InputError, match="already holds other files"):
        defectray.balance(data, output_directory, seed=1)
    with pytest.raises(defectray.InputError, match="already holds other files"):
        defectray.balance(data, storage.get_parent(data))
    assert read_files(output_directory) == read_files(reference_directory)


@pytest.mark.parametrize(("method", "per_class", "expected_count"), [("oversample", 50, 50), ("undersample", None, 12)])
def test_resampling_methods_only_copy_real_images(ray_cluster, data, directory, method, per_class, expected_count):
    table = defectray.balance(data, directory, method=method, per_class=per_class).table
    assert set(count_training_labels(table).values()) == {expected_count}
    input_files = set(read_files(storage.get_parent(data)).values())
    assert all(storage.read(row.image) in input_files for row in read_samples(table))


def test_defects_without_masks_are_localized_and_blended(ray_cluster, data, tmp_path):
    table = defectray.balance(Path(data).parent / "images", tmp_path, per_class=20).table
    rows = [row for row in read_samples(table) if row.synthetic and row.label in ("pit", "scratch")]
    assert {row.extra["method"] for row in rows} == {"poisson"}
    assert all(has_defect_pixels(row) for row in rows)


def test_error_names_the_unreadable_file(ray_cluster, tmp_path):
    for name in ("good/1.png", "cut/2.png"):
        storage.write(f"{tmp_path}/data/{name}", b"not an image")
    with pytest.raises(defectray.InputError, match=r"Cannot use .*\.png: the file is not a JPEG"):
        defectray.balance(tmp_path / "data", tmp_path / "out")
