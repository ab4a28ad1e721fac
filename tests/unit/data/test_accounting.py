"""Every file is used or reported, and no image becomes good against other evidence."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dataset_helpers import (
    BOX_MASK,
    IMAGE,
    build_images,
    encode_mask,
    list_issues,
    read_defect_areas,
    scan_files,
    write_files,
)
from defectray import InputError
from defectray.data import validation
from defectray.data.accounting import FALLBACK_REASON
from defectray.data.dataset import read_dataset, read_samples
from defectray.data.groups import infer_groups
from defectray.data.metadata import get_digests
from defectray.data.parsed_dataset import ReadOptions
from defectray.data.sources import read_sources

MASK = encode_mask(BOX_MASK)
YOLO_BOX = "0 0.5 0.5 0.25 0.25"


def build_labelme(size_by_label=None, **flags):
    shapes = [
        {"label": label, "shape_type": "rectangle", "points": [[0, 0], [size, size]]}
        for label, size in (size_by_label or {}).items()
    ]
    return {"shapes": shapes, "flags": flags}


def build_coco(*names):
    return {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(names)],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [1, 1, 5, 5]}],
        "categories": [{"id": 1, "name": "dent"}],
    }


def generate_layout(rng):
    """Return images in random directories, with a random mix of masks, label files and other files."""
    directories = ["", "good/", "dent/", "images/", "train/good/", "test/dent/", "spare/", "runs/detect/", ".cache/"]
    directories = rng.choice(directories, rng.integers(1, 5), replace=False)
    stems = [f"{rng.choice(directories)}{rng.choice(['x', 'x', 'ng'])}_{index}" for index in range(8)]
    names = [f"{stem}.jpg" for stem in stems]
    sidecars = {
        "_mask.png": "x",
        "_mask2.png": "x",
        ".png": "x",
        ".json": build_labelme({"dent": 5}),
        ".jpg.json": {"size": {}, "objects": []},
        ".xml": "<annotation><object>",
        ".txt": YOLO_BOX,
        ".gif": "x",
        ".log": "x",
    }
    dataset_files = {
        "labels.csv": f"image,label\n{names[0]},dent\n{names[1]},good\n{names[1]},dent\n",
        "train.csv": f"file,class\n{names[2]},pit\n",
        "coco.json": build_coco(*names[:3]),
        "a.manifest": {"source-ref": names[3], "x": 0, "x-metadata": {"class-name": "normal"}},
        "data.yaml": "names: [dent]\ntrain: images\n",
        "classes.txt": "dent",
        "val.txt": names[4],
        "notes.json": {"image": names[5], "label": 1},
        "labels.xlsx": "x",
        "masks/orphan.png": "x",
        "labels/orphan.txt": YOLO_BOX,
        "out/audit.json": "{}",
    }
    files = dict.fromkeys(names, "x")
    for suffix in rng.choice(list(sidecars), rng.integers(4), replace=False):
        files |= {stem + suffix: sidecars[suffix] for stem in stems if rng.random() < 0.6}
    return files | {path: content for path, content in dataset_files.items() if rng.random() < 0.12}


def test_used_and_reported_files_equal_the_files_present(tmp_path):
    read_count = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        directory = tmp_path / str(seed)
        files = generate_layout(rng)
        write_files(directory, files)
        try:
            dataset = read_dataset(directory, ReadOptions(unlisted=[None, "good", "skip"][seed % 3]))
        except InputError:
            continue
        read_count += 1
        unused_files = dataset.accounting.list_unused_files()
        accounted_files = [*dataset.accounting.used_files, *(record["path"] for record in unused_files)]
        assert sorted(accounted_files) == sorted(f"{directory}/{path}" for path in files), seed
        assert [record for record in unused_files if record["reason"] == FALLBACK_REASON] == [], seed
        used_images = {path for path in dataset.accounting.used_files if path.endswith((".jpg", ".png"))}
        assert used_images == {path for sample in dataset.samples for path in sample.files}, seed
    assert read_count > 100


@pytest.mark.parametrize(
    ("unlisted", "expected_labels", "expected_issues"),
    [(None, ["dent"], [("no_label", "b.png", True)]), ("good", ["dent", "good"], []), ("skip", ["dent"], [])],
)
def test_image_without_a_labelme_file_needs_the_unlisted_option(tmp_path, unlisted, expected_labels, expected_issues):
    write_files(tmp_path, build_images("a.png", "b.png") | {"a.json": build_labelme({"dent": 5})})
    assert list_issues(tmp_path, unlisted=unlisted) == expected_issues
    assert [
        sample.label for sample in read_dataset(tmp_path, ReadOptions(unlisted=unlisted)).samples
    ] == expected_labels


@pytest.mark.parametrize("data_name", ["", "train.csv"])
def test_images_that_a_table_omits_are_reported_or_good(tmp_path, data_name):
    files = build_images("train_images/a.jpg", "train_images/b.jpg", "test_images/c.jpg")
    write_files(tmp_path, files | {"masks/a.png": MASK, "train.csv": "ImageId,ClassId,EncodedPixels\na.jpg,1,5 3\n"})
    with pytest.raises(InputError, match=r"no defect-free images.*--unlisted good"):
        read_defect_areas(tmp_path / data_name)
    assert read_defect_areas(tmp_path / data_name, unlisted="good") == {"a": {"1": 3}, "b": {"good": 0}}


@pytest.mark.parametrize(
    ("files", "data_name", "unlisted"),
    [
        (build_images("Dent7.png") | {"a.json": build_labelme({"dent": 5})}, "", "good"),
        (build_images("dent_7.png") | {"a.txt": YOLO_BOX, "classes.txt": "dent"}, "", None),
        (build_images("x-anomaly-1.png") | {"a_mask.png": MASK}, "", None),
        (build_images("dent_7.png") | {"coco.json": build_coco("a.png", "dent_7.png")}, "", None),
        (build_images("b.png") | {"1.json": build_coco("a.png"), "2.json": build_coco("b.png")}, "1.json", "good"),
        (build_images("b.png") | {"b_mask.png": MASK, "labels.csv": "image,label\na.png,dent"}, "", "good"),
        (
            build_images("b.png") | {"a.manifest": {"source-ref": "a.png", "x": 0, "x-metadata": {"class-name": "ok"}}},
            "",
            "good",
        ),
    ],
    ids=["name", "YOLO", "masks", "empty annotation", "other file", "mask", "manifest"],
)
def test_contrary_evidence_makes_assuming_good_an_error(tmp_path, files, data_name, unlisted):
    write_files(tmp_path, build_images("a.png") | files)
    issues = list_issues(tmp_path / data_name, unlisted=unlisted)
    assert [(kind, is_error) for kind, _, is_error in issues] == [("doubtful_good", True)]


def test_a_word_that_every_path_shares_is_no_evidence(tmp_path):
    write_files(tmp_path, build_images("defect/a.png", "defect/b.png") | {"defect/a.txt": YOLO_BOX})
    assert [sample.label for sample in read_samples(tmp_path)] == ["class-0", "good"]


def test_a_directory_without_any_mask_is_not_assumed_good(tmp_path):
    write_files(tmp_path, build_images("train_images/a.jpg", "test_images/b.jpg") | {"train_masks/a.png": MASK})
    assert list_issues(tmp_path) == [("no_label", "b.jpg", True)]


def test_flags_and_tags_never_yield_a_false_good(tmp_path):
    box = '<box label="ok" xtl="1" ytl="1" xbr="9" ybr="9"/>'
    cvat = f'<annotations><image name="d.png"><tag label="crack"/>{box}</image></annotations>'
    files = {
        "a.json": build_labelme(__ignore__=True),
        "b.json": build_labelme(ok=False, crack=False),
        "c.json": build_labelme(checked=True),
        "annotations.xml": cvat,
    }
    write_files(tmp_path, build_images("a.png", "b.png", "c.png", "d.png") | files)
    assert read_defect_areas(tmp_path) == {"c": {"good": 0}, "d": {"crack": 0}}


def test_label_studio_tasks_without_a_submitted_annotation_are_excluded(tmp_path):
    annotation_lists = {"a": [{"result": []}], "b": [], "c": [{"result": [], "was_cancelled": True}]}
    tasks = [{"data": {"image": f"{name}.png"}, "annotations": records} for name, records in annotation_lists.items()]
    write_files(tmp_path, build_images("a.png", "b.png", "c.png") | {"project.json": tasks})
    assert list(read_defect_areas(tmp_path)) == ["a"]
    assert list(read_defect_areas(tmp_path, unlisted="good")) == ["a", "b"]


@pytest.mark.parametrize(
    ("path", "size_by_label", "expected_label"),
    [
        ("capital/x", {"pit": 3, "dent": 9}, "dent"),
        ("line1/x_1", {"1": 3, "2": 9}, "2"),
        ("1/x", {"1": 3, "2": 9}, "1"),
        ("Rolled-in_scale12", {"rolled-in scale": 3, "dent": 9}, "rolled-in scale"),
    ],
)
def test_main_class_is_a_whole_word_of_the_path_or_the_largest(tmp_path, path, size_by_label, expected_label):
    write_files(tmp_path, {f"{path}.png": IMAGE, f"{path}.json": build_labelme(size_by_label)})
    assert read_samples(tmp_path)[0].label == expected_label


@pytest.mark.parametrize(
    ("files", "expected_issues"),
    [
        ({"export.json": [{"img": "a.png", "bbox": [1, 2, 3, 4]}]}, [("unread_label_file", "export.json", True)]),
        ({"dent/a.json": {"polygons": []}}, [("unread_label_file", "a.json", True)]),
        ({"labels.xlsx": "x"}, [("unread_label_file", "labels.xlsx", True)]),
        ({"review.csv": "image,label\ndent/a.png,good"}, [("unread_label_file", "review.csv", True)]),
        ({"review.csv": "image,label\ndent/a.png,Dent\ngood/b.png,OK"}, []),
        ({"dent/a.json": {"exposure": 3}, "README.txt": "The label of a.png"}, []),
        ({"README.txt": "", "camera.yaml": "%YAML:1.0\nmatrix: !!opencv-matrix"}, []),
        ({"Unlabeled/c.png": "x"}, [("no_label", "c.png", False)]),
        ({"class_ids.csv": "id,class\n1,dent", "labels/a.npy": "x"}, []),
        ({"dent/c.gif": "x"}, [("unsupported_image", "c.gif", False)]),
        ({"labels/z.txt": YOLO_BOX}, [("missing_image", "z.txt", True), ("no_label", "a.png", False)]),
    ],
)
def test_possible_label_files_beside_class_directories(tmp_path, files, expected_issues):
    write_files(tmp_path, build_images("dent/a.png", "good/b.png") | files)
    assert list_issues(tmp_path) == expected_issues


def test_a_table_outranks_directories_without_a_good_class(tmp_path):
    write_files(tmp_path, build_images("day/a.png", "night/b.png") | {"all.csv": "file,class\na.png,ok\nb.png,pit"})
    assert [sample.label for sample in read_samples(tmp_path)] == ["good", "pit"]


def test_a_missing_good_class_is_an_error_unless_it_is_declared_or_in_a_later_source(tmp_path):
    write_files(tmp_path, build_images("first/dent/a.png", "first/pit/b.png", "second/good/c.png"))
    with pytest.raises(InputError, match=r"dent, pit.*--good-label none"):
        validation.require_usable(read_dataset(tmp_path / "first", ReadOptions()))
    validation.require_usable(read_dataset(tmp_path / "first", ReadOptions(good_label="none")))
    validation.require_usable(read_sources([tmp_path / "first", tmp_path / "second"], ReadOptions())[0])


def test_masks_that_are_read_as_a_class_are_an_error(tmp_path):
    write_files(tmp_path, build_images("good/a.png", "dent/b.png") | {"truth/b.png": MASK})
    dataset, metadata = scan_files(tmp_path)
    assert dataset.has_inferred_classes
    (issue,) = validation.find_mask_classes(dataset.samples, metadata)
    assert issue.is_error
    assert "class 'truth'" in issue.message


@pytest.mark.parametrize(
    ("good_directory", "defect_directory", "mask_names"),
    [
        ("NODefect_images", "Defect_images", ["Mask_images/x_mask1.png", "Mask_images/x_mask2.png"]),
        ("OK", "NG", ["masks/NG/x/left.png", "masks/NG/x/right.png"]),
        ("normal_test_dir", "abnormal_dir", ["mask_dir/x.png", "mask_dir/x_2.png"]),
    ],
)
def test_several_masks_of_one_image_are_merged(tmp_path, good_directory, defect_directory, mask_names):
    masks = dict(zip(mask_names, [MASK, encode_mask(BOX_MASK[::-1])], strict=True))
    write_files(tmp_path, build_images(f"{good_directory}/y.png", f"{defect_directory}/x.png") | masks)
    assert read_defect_areas(tmp_path) == {"x": {defect_directory: 360}, "y": {"good": 0}}


def test_a_directory_beside_the_splits_is_not_a_class(tmp_path):
    write_files(tmp_path, build_images("train/normal/a.png", "test/anomaly/b.png", "spare/c.png"))
    assert list_issues(tmp_path) == [("no_label", "c.png", False)]
    assert list(read_defect_areas(tmp_path, folders="classes")) == ["c", "b", "a"]


@pytest.mark.parametrize(
    ("config_path", "entries"),
    [
        ("set/data.yaml", "train: images/one\nval: [images/two]\ntest:"),
        ("set/data.yaml", "train: ../images/one\nval: held_out.txt"),
        ("set/data.yaml", "path: /content/datasets/set\ntrain: images/one\nval: images/two"),
        ("configs/steel.yaml", "path: ../set\ntrain: images/one\nval: held_out.txt"),
    ],
)
@pytest.mark.parametrize("is_file", [True, False])
def test_yolo_configuration_selects_names_images_and_splits(tmp_path, config_path, entries, is_file):
    images = ["images/one/a.png", "images/one/b.png", "images/two/c.png", "images/x/d.png", "runs/detect/e.png"]
    files = {"labels/one/a.txt": YOLO_BOX, "labels/two/c.txt": YOLO_BOX, "labels/x/d.txt": "9 1 1 1 1"}
    files |= {"data_old.yaml": "names: [stale]", "held_out.txt": "./images/two/c.png\n"}
    write_files(tmp_path / "set", build_images(*images) | files)
    write_files(tmp_path, {config_path: f"{entries}\nnames:\n  0: dent\n"})
    data = tmp_path / config_path
    samples = read_samples(data if is_file else data.parent)
    assert [(Path(sample.image).stem, sample.label, sample.split) for sample in samples] == [
        ("a", "dent", "train"),
        ("b", "good", "train"),
        ("c", "dent", "val"),
    ]


def test_a_defect_on_an_unknown_page_is_reported_and_never_trained_on(tmp_path):
    (tmp_path / "dent").mkdir()
    first_page, second_page = (Image.new("L", (64, 48), level) for level in (100, 150))
    first_page.save(tmp_path / "dent/a.tif", save_all=True, append_images=[second_page])
    dataset, metadata = scan_files(tmp_path)
    assert [issue.kind for issue in validation.find_issues(dataset.samples, metadata, [])] == ["several_pages"]
    with pytest.raises(InputError, match="several pages"):
        validation.require_labeled_first_pages(dataset.samples, metadata)


def test_roboflow_copies_in_two_splits_are_a_likely_leak(tmp_path):
    copies = {f"train/good/a_jpg.rf.{'0' * 32}.png": IMAGE, f"test/good/a_jpg.rf.{'1' * 32}.png": IMAGE + b" "}
    write_files(tmp_path, copies)
    dataset, metadata = scan_files(tmp_path)
    samples = infer_groups(dataset.samples, get_digests(metadata), [])
    assert [issue.kind for issue in validation.find_issues(samples, metadata, [])] == ["likely_leak"]
