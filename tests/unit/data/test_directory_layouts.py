import pytest

from defectray import InputError, storage
from defectray.data.dataset import read_dataset, read_samples
from defectray.data.parsed_dataset import ReadOptions

IGNORED_PATHS = ["Thumbs.db", ".DS_Store", "__MACOSX/a/._1.jpg", "out/audit.json", "out/masks/9.png"]


def create_files(directory, paths):
    for path in paths:
        storage.write(f"{directory}/{path}", b"x")


@pytest.mark.parametrize(
    "expected_rows",  # (image, label, mask, split)
    [
        [("X_Crack/Imgs/1.jpg", "X_Crack", "X_Crack/Imgs/1.png", ""), ("X_Free/Imgs/1.jpg", "good", "", "")],
        [("cut_front/1.png", "cut_front", "", ""), ("ok_front/1.png", "good", "", "")],
        [("set/cut/val/1.png", "cut", "", "val"), ("set/正常/train/1.png", "good", "", "train")],
        [("line1/NG/1.bmp", "NG", "line1/NG/1.png", ""), ("line2/OK/day/1.bmp", "good", "", "")],
        [("images/cut/7.png", "cut", "Masks/7.png", ""), ("images/good/8.png", "good", "", "")],
        [
            ("good/1.png", "good", "", ""),
            ("label/1.png", "label", "", ""),
            ("solder_mask/1.png", "solder_mask", "", ""),
        ],
        [("train_images/1.jpg", "", "train_masks/1_GT.png", "train"), ("train_images/2.jpg", "good", "", "train")],
        [("img/1.png", "", "labels/1.png", "")],
        [("k1/1.jpg", "", "k1/1_label.bmp", ""), ("k2/1.jpg", "good", "", "")],
    ],
)
def test_layout_is_detected(tmp_path, expected_rows):
    create_files(tmp_path, IGNORED_PATHS)
    create_files(tmp_path, [path for image, _, mask, _ in expected_rows for path in (image, mask) if path])
    prefix = f"{tmp_path}/"
    actual_rows = [
        (sample.image.removeprefix(prefix), sample.label, sample.mask.removeprefix(prefix), sample.split)
        for sample in read_samples(tmp_path)
    ]
    assert actual_rows == expected_rows
    assert len(read_dataset(tmp_path, ReadOptions()).accounting.list_unused_files()) == len(IGNORED_PATHS)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["good/1.png", "2.png"], "in no class directory"),
        (["good/1.png", "masks/cut/9.png"], "matches no image"),
        ([f"{name}/{stem}.png" for name in ("ab", "cd") for stem in (1, 2, 3, "1_mask")], "--folders"),
        (["notes.txt"], "holds no images"),
    ],
)
def test_invalid_layout_error_names_the_cause(tmp_path, paths, message):
    create_files(tmp_path, paths)
    with pytest.raises(InputError, match=message):
        read_samples(tmp_path)


@pytest.mark.parametrize("pattern", [r"p(\d+)_", r"(?P<part>\d+)_(top|side)", r"\d+"])
def test_group_pattern_prefers_the_file_name_to_parent_directories(tmp_path, pattern):
    create_files(tmp_path / "p99_run", ["good/p17_top.png", "crack/p17_side.png"])
    dataset = read_dataset(tmp_path / "p99_run", ReadOptions(group_pattern=pattern))
    assert [sample.group for sample in dataset.samples] == ["17", "17"]


@pytest.mark.parametrize("options", [ReadOptions(group_pattern="serial"), ReadOptions(label_pattern="^OK")])
def test_pattern_must_match_every_image(tmp_path, options):
    create_files(tmp_path, ["good/OK_1.png", "crack/NG_2.png"])
    with pytest.raises(InputError, match="does not match"):
        read_dataset(tmp_path, options)


def test_label_pattern_takes_precedence_over_a_table(tmp_path):
    create_files(tmp_path, ["OK_1.png", "day 2/rolled-in_scale_12.png", "day 2/擦花_3.png", "day 2/擦花_3_mask.png"])
    (tmp_path / "labels.csv").write_text("image,label\nOK_1.png,stale\n")
    samples = read_dataset(tmp_path, ReadOptions(label_pattern=r"^(.+)_\d+\.")).samples
    assert [(sample.label, bool(sample.mask)) for sample in samples] == [
        ("good", False),
        ("rolled-in_scale", False),
        ("擦花", True),
    ]


def test_label_pattern_is_rejected_for_a_table(tmp_path):
    (tmp_path / "labels.csv").write_text("image,label\na.png,good\n")
    with pytest.raises(InputError, match="its own labels"):
        read_dataset(tmp_path / "labels.csv", ReadOptions(label_pattern="."))
