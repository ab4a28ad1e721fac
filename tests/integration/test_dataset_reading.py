"""Dataset discovery and path resolution, on disk and on S3."""

import json

from defectray import storage
from defectray.data.dataset import read_samples
from defectray.data.sample import Sample


def create_files(directory, paths):
    for path in paths:
        storage.write(f"{directory}/{path}", b"x")


def test_table_paths_are_relative_to_the_table(directory):
    lines = [
        "image,label,mask,group,split",
        "a/1.png,good,,p1,train",
        "a/缺 2.png,crack,m/2.png,007,val",
        "../up.png,good",
    ]
    storage.write(f"{directory}/labels.csv", "\n".join(lines).encode())
    expected_samples = [
        Sample(f"{directory}/a/1.png", "good", "", "p1", "train"),
        Sample(f"{directory}/a/缺 2.png", "crack", f"{directory}/m/2.png", "007", "val"),
        Sample(f"{storage.get_parent(directory)}/up.png", "good"),
    ]
    assert read_samples(f"{directory}/labels.csv") == expected_samples
    assert read_samples(directory) == expected_samples


def test_class_directories_with_sibling_masks(directory):
    create_files(directory, ["OK/1.JPG", "OK/Thumbs.db", "OK/._1.JPG"])
    create_files(directory, ["crack/2.jpg", "crack/2.png", "dent/3.png", "dent/3_mask.png"])
    assert read_samples(directory) == [
        Sample(f"{directory}/OK/1.JPG", "good"),
        Sample(f"{directory}/crack/2.jpg", "crack", f"{directory}/crack/2.png"),
        Sample(f"{directory}/dent/3.png", "dent", f"{directory}/dent/3_mask.png"),
    ]


def test_split_directories_with_a_parallel_mask_directory(directory):
    create_files(directory, ["train/good/0.png", "test/cut/0.png", "ground_truth/cut/0_mask.png"])
    assert read_samples(directory) == [
        Sample(f"{directory}/test/cut/0.png", "cut", f"{directory}/ground_truth/cut/0_mask.png", split="test"),
        Sample(f"{directory}/train/good/0.png", "good", split="train"),
    ]


def test_annotation_file_resolves_images_in_a_sibling_directory(directory):
    create_files(directory, ["photos/a.png", "photos/b.png"])
    document = {
        "images": [{"id": 0, "file_name": "D:\\x\\a.png"}, {"id": 1, "file_name": "D:\\x\\b.png"}],
        "annotations": [{"image_id": 0, "category_id": 9, "bbox": [120, 50, 40, 30]}],
        "categories": [{"id": 9, "name": "dent"}],
    }
    location = f"{directory}/annotations/instances_val2017.json"
    storage.write(location, json.dumps(document).encode())
    assert [(sample.image, sample.label, sample.split) for sample in read_samples(location)] == [
        (f"{directory}/photos/a.png", "dent", "val"),
        (f"{directory}/photos/b.png", "good", "val"),
    ]
