"""`audit` reports what is wrong with a dataset, and writes a table that other commands can read."""

import json
from collections import Counter

import numpy as np
import pytest

import defectray
from cli_helpers import run_main
from defectray import storage
from defectray.data.demo_data import draw_part
from defectray.imaging.decode import encode_png
from support import read_csv_rows

pytestmark = pytest.mark.usefixtures("ray_cluster")

IMAGE_SHAPE = (160, 208)  # of `draw_part`


def write_png(location, array):
    pixels = array * np.uint8(255) if array.dtype == bool else array
    storage.write(str(location), encode_png(pixels))


def draw_good_image(seed):
    (pixels,), _ = draw_part("good", seed)
    return pixels


def write_dataset_with_issues(directory):
    """Write 24 parts with two views each, then add one instance of each issue."""
    for seed in range(24):
        label = "pit" if seed % 4 == 0 else "OK"
        views, mask = draw_part(label, seed, views=2)
        for view_name, pixels in zip("ab", views, strict=True):
            write_png(f"{directory}/{label}/{seed}{view_name}.png", pixels)
            write_png(f"{directory}/{label}/{seed}{view_name}_mask.png", mask)

    write_png(f"{directory}/pit/0a_mask.png", np.zeros(IMAGE_SHAPE, bool))
    write_png(f"{directory}/pit/4a_mask.png", np.ones((16, 20), bool))
    _, defect_mask = draw_part("pit", seed=1)
    write_png(f"{directory}/OK/1a_mask.png", defect_mask)
    storage.write(f"{directory}/OK/truncated.png", storage.read(f"{directory}/OK/2a.png")[:500])
    storage.write(f"{directory}/OK/copy.png", storage.read(f"{directory}/OK/3a.png"))
    (good_view, _), _ = draw_part("OK", seed=5, views=2)
    write_png(f"{directory}/pit/mislabeled.png", (good_view * 0.9).astype(np.uint8))
    storage.write(f"{directory}/Thumbs.db", b"")


def test_every_issue_is_reported_and_the_corrected_table_is_valid_input(directory):
    data_directory = f"{directory}/data"
    output_directory = f"{directory}/out"
    table = f"{output_directory}/labels.csv"
    write_dataset_with_issues(data_directory)

    report = defectray.audit(data_directory, output_directory)
    assert report == json.loads(storage.read(f"{output_directory}/audit.json"))
    assert report["images"] == 49
    assert report["parts"] == 24
    assert report["classes"] == {"good": 37, "pit": 12}
    assert report["skipped_files"] == 1
    assert report["duplicates"] == [[f"{data_directory}/OK/3a.png", f"{data_directory}/OK/copy.png"]]
    assert {(issue["kind"], issue["path"].removeprefix(data_directory)) for issue in report["problems"]} == {
        ("truncated", "/OK/truncated.png"),
        ("mask_size", "/pit/4a.png"),
        ("empty_mask", "/pit/0a.png"),
        ("marked_good", "/OK/1a.png"),
        ("conflicting_labels", "/pit/mislabeled.png"),
    }
    groups_by_file_name = {row["image"].rpartition("/")[2]: row["group"] for row in read_csv_rows(table)}
    assert groups_by_file_name["7a.png"] == groups_by_file_name["7b.png"]
    with pytest.raises(defectray.InputError, match=r"truncated\.png.* and 1 more"):
        defectray.balance(data_directory, f"{directory}/balanced")

    storage.write(table, storage.read(table).replace(b"mislabeled.png,pit", b"mislabeled.png,good"))
    corrected_report = defectray.audit(table)
    assert corrected_report["classes"] == {"good": 38, "pit": 11}
    assert not any(issue["is_error"] for issue in corrected_report["problems"])
    with pytest.raises(defectray.InputError, match="has been edited"):
        defectray.audit(data_directory, output_directory)


def test_a_12_bit_image_among_16_bit_images_is_reported(tmp_path):
    for gain in (16, 257):
        write_png(tmp_path / f"good/{gain}.png", draw_good_image(seed=gain).astype(np.uint16) * gain)
    (issue,) = defectray.audit(tmp_path)["problems"]
    assert issue["kind"] == "other_depth"
    assert issue["path"] == f"{tmp_path}/good/16.png"


def test_leakage_between_splits_is_reported(tmp_path):
    views_by_part = [draw_part("good", seed, views=2)[0] for seed in range(12)]
    for index, views in enumerate(views_by_part):
        write_png(tmp_path / f"train/good/{index}.png", views[0])
    write_png(tmp_path / "test/good/0.png", views_by_part[0][1])  # another view of a training part
    write_png(tmp_path / "test/pit/1.png", views_by_part[1][0])  # a copy of a training image, with another label

    issues = defectray.audit(tmp_path)["problems"]
    assert Counter(issue["kind"] for issue in issues) == {"likely_leak": 1, "leak": 1, "conflicting_labels": 1}
    issues = defectray.audit(tmp_path, ignore_split=True)["problems"]
    assert [issue["kind"] for issue in issues] == ["conflicting_labels"]


@pytest.mark.parametrize(
    ("mask_style", "expected_defect_counts"),
    [
        ("black on white", {"defect": 4}),
        ("class indices", {"defect-1": 4, "defect-2": 1}),
        ("named colors", {"pit": 4, "=stain": 1}),
    ],
)
def test_labels_are_derived_from_masks(tmp_path, mask_style, expected_defect_counts):
    index_maps = np.zeros((5, *IMAGE_SHAPE), np.uint8)  # the last image is good
    index_maps[:3, 20:40, 20:40] = 1
    index_maps[1, 90:100, 50:60] = 2
    index_maps[3, :, :100] = 1  # so large that the background color is ambiguous
    palette = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], np.uint8)
    for index, index_map in enumerate(index_maps):
        masks = {"black on white": index_map == 0, "class indices": index_map, "named colors": palette[index_map]}
        write_png(tmp_path / f"data/images/{index}.png", draw_good_image(seed=index))
        write_png(tmp_path / f"data/masks/{index}.png", masks[mask_style])
    if mask_style == "named colors":
        (tmp_path / "data/class_names.txt").write_text("_background_\npit\n=stain\n")

    report = defectray.audit(tmp_path / "data", tmp_path / "out")
    assert report["classes"] == {"good": 1, **expected_defect_counts}
    assert max(report["per_class"][label]["defect_pixels"]["max"] for label in expected_defect_counts) == 16_000
    assert defectray.audit(tmp_path / "out")["per_class"] == report["per_class"]


def test_the_command_prints_the_report(data):
    process = run_main("audit", data)
    assert process.returncode == 0, process.stderr
    assert "Read 108 images of 54 parts" in process.stdout
    assert "Problems: none" in process.stdout
    assert "Taken as good: good (" in process.stdout


def test_the_command_exits_2_after_reporting_errors_and_unused_files(tmp_path):
    _, mask = draw_part("pit", seed=1)
    write_png(tmp_path / "data/train/pit/1.png", draw_good_image(seed=1))
    write_png(tmp_path / "data/train/truth/1.png", mask)
    (tmp_path / "data/train/pit/2.png").write_bytes(b"")
    (tmp_path / "data/labels.xlsx").write_bytes(b"x")

    process = run_main("audit", tmp_path / "data", "--out", tmp_path / "out")
    assert process.returncode == 2
    assert "The split has no test rows" in process.stdout
    assert "Files: 2 used, 2 unused" in process.stdout
    report = json.loads((tmp_path / "out/audit.json").read_text())
    error_kinds = {issue["kind"] for issue in report["problems"] if issue["is_error"]}
    assert error_kinds == {"unread_label_file", "empty", "mask_class", "no_good_class"}
