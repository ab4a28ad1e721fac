from dataclasses import replace

from defectray.data.dataset import read_samples
from defectray.data.sample import Sample
from defectray.data.shapes import make_box
from defectray.data.sources import merge_sources

TRAIN_SAMPLE = Sample("a", "Pit", "a-mask", "one", "train")
VAL_SAMPLE = Sample("b", "good", "", "two", "val")
TEST_SAMPLE = Sample("c", "Pit", "c-mask", "three", "test")
EARLIER_SAMPLES = [TRAIN_SAMPLE, VAL_SAMPLE, TEST_SAMPLE]


def make_feedback(image, label, group):
    return Sample(image, label, group=group, split="train", feedback=True)


def merge_later_samples(later_samples, near_duplicates=()):
    digests = {sample.image: sample.image.removesuffix("-copy") for sample in EARLIER_SAMPLES + later_samples}
    return merge_sources(EARLIER_SAMPLES, later_samples, digests, near_duplicates)


def test_later_label_takes_precedence_and_keeps_the_split_and_mask():
    later_samples = [
        make_feedback("a-copy", "crack", "x"),
        make_feedback("b", "pit", "y"),
        make_feedback("c", "good", "z"),
    ]
    assert merge_later_samples(later_samples) == [
        replace(TRAIN_SAMPLE, label="crack"),
        replace(VAL_SAMPLE, label="Pit"),
        replace(TEST_SAMPLE, label="good", mask=""),
    ]


def test_feedback_on_a_held_out_part_is_dropped():
    new_part = make_feedback("d", "good", "new")
    val_group_member = make_feedback("e", "good", "TWO")
    test_near_duplicate = make_feedback("f", "good", "x")
    test_near_duplicate_sibling = make_feedback("g", "good", "x")
    train_near_duplicate = make_feedback("h", "good", "y")
    later_samples = [new_part, val_group_member, test_near_duplicate, test_near_duplicate_sibling, train_near_duplicate]
    merged = merge_later_samples(later_samples, near_duplicates=[("c", "f"), ("a", "h")])
    assert merged == [*EARLIER_SAMPLES, new_part, replace(train_near_duplicate, group="one")]


def test_later_view_of_a_known_part_inherits_its_split():
    merged = merge_later_samples([Sample("d", "good", group="Two", split="train")])
    assert merged[-1] == Sample("d", "good", group="two", split="val")


def test_feedback_boxes_replace_no_mask_and_keep_a_held_out_image_held_out():
    boxes = (make_box([1, 2, 3, 4]),)
    later_samples = [replace(make_feedback(image, "Pit", "x"), shapes=boxes) for image in ("a", "b")]
    expected_samples = [TRAIN_SAMPLE, replace(VAL_SAMPLE, label="Pit", shapes=boxes), TEST_SAMPLE]
    assert merge_later_samples(later_samples) == expected_samples


def test_later_feedback_boxes_replace_earlier_feedback_boxes():
    earlier, later = (
        replace(make_feedback("a", "pit", "x"), shapes=(make_box([0, 0, size, size]),)) for size in (4, 8)
    )
    assert merge_sources([earlier], [later], {"a": "a"}, []) == [later]


def test_feedback_of_a_released_page_is_read(tmp_path):
    lines = [
        "\ufeffimage,label,group,feedback,alarm,predicted,score",
        f'"{tmp_path}/a.png","good","","true","1 2 3 4","pit",0.5',
        f'"{tmp_path}/b.png","\'=pit","part","true","","good",-1.5',
    ]
    (tmp_path / "feedback.csv").write_text("\r\n".join(lines), "utf-8")
    for name in ("a.png", "b.png"):
        (tmp_path / name).touch()
    assert read_samples(tmp_path / "feedback.csv") == [
        Sample(f"{tmp_path}/a.png", "good", feedback=True, false_positive_box=(1, 2, 3, 4)),
        Sample(f"{tmp_path}/b.png", "=pit", group="part", feedback=True),
    ]
