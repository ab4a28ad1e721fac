"""One image, annotated in each supported format."""

import base64
import io
import json

import cv2
import numpy as np
import pytest
from PIL import Image

from dataset_helpers import write_files
from defectray import InputError
from defectray.data import shapes
from defectray.data.dataset import read_dataset, read_samples
from defectray.data.demo_data import draw_part
from defectray.data.loading import load_pixels_and_mask, load_sample
from defectray.data.parsed_dataset import ReadOptions
from defectray.imaging.decode import encode_png
from defectray.imaging.orientation import ORIENTATION_TAG

HEIGHT = 160
WIDTH = 208
IMAGE_BYTES = encode_png(draw_part("good", 1)[0][0])
SCRATCH = "划痕"
TRIANGLE = [[20, 30], [90, 40], [50, 110]]
FLAT_TRIANGLE = [coordinate for point in TRIANGLE for coordinate in point]
BOX = [120, 50, 160, 80]
EXPECTED_MASKS = {
    SCRATCH: cv2.fillPoly(np.zeros((HEIGHT, WIDTH), np.uint8), [np.array(TRIANGLE)], 1) > 0,
    "dent": cv2.rectangle(np.zeros((HEIGHT, WIDTH), np.uint8), BOX[:2], (BOX[2] - 1, BOX[3] - 1), 1, cv2.FILLED) > 0,
}


def encode_run_lengths(flat_mask):
    transitions = np.flatnonzero(np.diff(np.r_[False, flat_mask]))
    return np.diff(transitions, prepend=0, append=len(flat_mask)).tolist()


def compress_run_lengths(counts):
    text = ""
    for index, count in enumerate(counts):
        value = count - counts[index - 2] if index > 2 else count
        has_more = True
        while has_more:
            bits = value & 0x1F
            value >>= 5
            has_more = value != (-1 if bits & 0x10 else 0)
            text += chr(ord("0") + (bits | 0x20 if has_more else bits))
    return text


def build_labelme(**overrides):
    shape_records = [
        {"label": SCRATCH, "points": TRIANGLE},
        {"label": "dent", "points": [BOX[2:], BOX[:2]], "shape_type": "rectangle"},
    ]
    return json.dumps({"shapes": shape_records, "imagePath": "..\\photos\\a.png", "imageData": None} | overrides)


def build_coco(segmentation):
    images = [
        {"id": image_id, "file_name": f"D:\\x\\{name}.png", "height": HEIGHT, "width": WIDTH}
        for image_id, name in enumerate("ab")
    ]
    annotations = [
        {"image_id": 0, "category_id": 7, "segmentation": segmentation},
        {"image_id": 0, "category_id": 9, "bbox": [120, 50, 40, 30]},
    ]
    categories = [{"id": 7, "name": SCRATCH}, {"id": 9, "name": "dent"}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def build_cvat(shape_element):
    box_element = '<box label="dent" xtl="120" ytl="50" xbr="160.0" ybr="80"/>'
    image_element = f'<image name="a.png" width="208" height="160">{shape_element}{box_element}</image>'
    return f'<annotations>{image_element}<image name="b.png"/></annotations>'


def build_voc(height=HEIGHT, width=WIDTH, box=BOX):
    x0, y0, x1, y1 = box  # VOC counts from 1, and includes both corners
    corner_elements = f"<xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax>"
    size_element = f"<size><width>{width}</width><height>{height}</height></size>"
    object_element = f"<object><name> dent</name><bndbox>{corner_elements}</bndbox></object>"
    return f"<annotation><filename>old name</filename>{size_element}{object_element}</annotation>"


def build_yolo():
    polygon = " ".join(f"{x / WIDTH} {y / HEIGHT}" for x, y in TRIANGLE)
    box = f"{140 / WIDTH} {65 / HEIGHT} {40 / WIDTH} {30 / HEIGHT}"
    return f"0 {polygon}\r\n1 {box} 0.9\r\n"  # 0.9 is a confidence


COLUMN_MAJOR_COUNTS = encode_run_lengths(EXPECTED_MASKS[SCRATCH].ravel("F"))
CVAT_COUNTS = ", ".join(map(str, encode_run_lengths(EXPECTED_MASKS[SCRATCH][30:111, 20:91].ravel())))
LABELME_MASK_SHAPES = [
    {
        "label": label,
        "shape_type": "mask",
        "points": [[5, 9], [WIDTH, HEIGHT]],
        "mask": base64.b64encode(encode_png(mask[9:, 5:] * np.uint8(1))).decode(),
    }
    for label, mask in EXPECTED_MASKS.items()
]
FILES_BY_FORMAT = {
    "labelme": {"json/a.json": "\ufeff" + build_labelme()},
    "labelme, renamed": {"notes/first.json": build_labelme()},
    "labelme masks": {
        "photos/a.json": build_labelme(shapes=LABELME_MASK_SHAPES),
        "photos/b.json": build_labelme(shapes=[]),
    },
    "COCO polygons": {"annotations/instances.json": build_coco([FLAT_TRIANGLE])},
    "COCO RLE": {"all.json": build_coco({"counts": COLUMN_MAJOR_COUNTS, "size": [HEIGHT, WIDTH]})},
    "COCO compressed RLE": {
        "all.json": build_coco({"counts": compress_run_lengths(COLUMN_MAJOR_COUNTS), "size": [HEIGHT, WIDTH]})
    },
    "CVAT": {"annotations.xml": build_cvat(f'<polygon label="{SCRATCH}" points="20,30;90,40;50,110"/>')},
    "CVAT mask": {
        "annotations.xml": build_cvat(
            f'<mask label="{SCRATCH}" rle="{CVAT_COUNTS}" left="20" top="30" width="71" height="81"/>'
        )
    },
    "YOLO": {"labels/a.txt": build_yolo(), "labels/b.txt": "", "data.yaml": f"names:\n  0: {SCRATCH}\n  1: dent\n"},
    "YOLO, decimal commas": {
        "photos/a.txt": build_yolo().replace(".", ","),
        "photos/classes.txt": f"\ufeff{SCRATCH}\r\ndent\r\n",
    },
    "labelme and VOC": {"photos/a.json": build_labelme(), "photos/a.xml": build_voc(), "photos/camera.json": "{}"},
}


def read_with_unlisted_good(directory):
    dataset = read_dataset(directory, ReadOptions(unlisted="good"))
    assert dataset.issues == []
    return dataset.samples


def write_dataset(directory, files):
    """Write `files` and two default images."""
    write_files(directory, {"photos/a.png": IMAGE_BYTES, "photos/b.png": IMAGE_BYTES} | files)


def compute_iou(first_mask, second_mask):
    return (first_mask & second_mask).sum() / (first_mask | second_mask).sum()


@pytest.mark.parametrize("format_name", FILES_BY_FORMAT)
def test_every_format_yields_the_same_masks(tmp_path, format_name):
    write_dataset(tmp_path, FILES_BY_FORMAT[format_name])
    defective_sample, good_sample = read_with_unlisted_good(tmp_path)
    assert set(defective_sample.labels) == set(EXPECTED_MASKS)
    assert good_sample.labels == ("good",)
    class_masks = load_sample(defective_sample).class_masks
    assert compute_iou(class_masks[SCRATCH], EXPECTED_MASKS[SCRATCH]) > 0.95
    assert np.array_equal(class_masks["dent"], EXPECTED_MASKS["dent"])


def test_annotation_file_name_sets_the_split(tmp_path):
    path = "annotations/instances_val2017.json"
    write_dataset(tmp_path, {path: build_coco([FLAT_TRIANGLE])})
    assert [sample.split for sample in read_samples(tmp_path / path)] == ["val", "val"]


def test_voc_split_lists_set_the_split(tmp_path):
    split_lists = {"ImageSets/Main/train.txt": "a\n", "ImageSets/Main/test.txt": "b\n"}
    split_lists["ImageSets/Segmentation/val.txt"] = "a\n"
    write_dataset(tmp_path, {"Annotations/a.xml": build_voc(), **split_lists})
    defective_sample, good_sample = read_with_unlisted_good(tmp_path)
    assert defective_sample.split == "train"
    assert good_sample.split == "test"
    assert np.array_equal(load_sample(defective_sample).class_masks["dent"], EXPECTED_MASKS["dent"])


def test_embedded_image_loads_without_an_image_file(tmp_path):
    write_files(tmp_path, {"a.json": build_labelme(imageData=base64.b64encode(IMAGE_BYTES).decode())})
    (sample,) = read_samples(tmp_path)
    assert load_sample(sample).data == IMAGE_BYTES


def test_lines_points_and_circles_are_rasterized(tmp_path):
    points_by_type = {
        "linestrip": [[10, 10], [100, 10], [100, 90]],
        "point": [[150, 20]],
        "circle": [[150, 100], [150, 120]],
    }
    records = [{"label": name, "shape_type": name, "points": points} for name, points in points_by_type.items()]
    write_dataset(tmp_path, {"photos/a.json": build_labelme(shapes=records)})
    class_masks = load_sample(read_with_unlisted_good(tmp_path)[0]).class_masks
    assert class_masks["linestrip"][10, 10:100].all()
    assert not class_masks["linestrip"][20:80, 20:90].any()
    assert class_masks["point"][20, 150]
    assert class_masks["circle"].sum() == pytest.approx(np.pi * 20**2, rel=0.06)


@pytest.mark.parametrize("coordinate_frame", ["stored", "upright"])
@pytest.mark.parametrize("annotation_type", ["box", "mask"])
def test_annotations_follow_the_exif_orientation(tmp_path, annotation_type, coordinate_frame):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = 6  # 90 degrees clockwise
    Image.open(io.BytesIO(IMAGE_BYTES)).save(tmp_path / "a.jpg", exif=exif)
    expected_mask = np.rot90(EXPECTED_MASKS["dent"], -1)
    annotated_mask = EXPECTED_MASKS["dent"] if coordinate_frame == "stored" else expected_mask
    if annotation_type == "box":
        x, y, width, height = cv2.boundingRect(annotated_mask.astype(np.uint8))
        write_files(tmp_path, {"a.xml": build_voc(*annotated_mask.shape, box=[x, y, x + width, y + height])})
    else:
        write_files(tmp_path, {"a.png": encode_png(annotated_mask * np.uint8(255))})
    (sample,) = read_samples(tmp_path)
    (actual_mask,) = load_sample(sample).class_masks.values()
    assert np.array_equal(actual_mask, expected_mask)


@pytest.mark.parametrize(("label", "seed"), list(zip(["scratch", "pit"] * 3, range(6), strict=True)))
def test_defect_is_segmented_inside_its_box(tmp_path, label, seed):
    (pixels,), expected_mask = draw_part(label, seed)
    x, y, width, height = cv2.boundingRect(expected_mask.view(np.uint8))
    padded_box = [x - 3, y - 3, x + width + 3, y + height + 3]
    write_dataset(tmp_path, {"photos/a.png": encode_png(pixels), "photos/a.xml": build_voc(box=padded_box)})
    _, actual_mask = load_pixels_and_mask(read_with_unlisted_good(tmp_path)[0])
    assert actual_mask[expected_mask].mean() > 0.95
    assert compute_iou(actual_mask, expected_mask) > 0.45


@pytest.mark.parametrize("seed", range(10))
def test_run_length_mask_is_clipped_to_the_canvas(seed):
    rng = np.random.default_rng(seed)
    patch = rng.random((20, 30)) < 0.5
    x, y = rng.integers(-35, 45, 2)
    padded_canvas = np.zeros((140, 140), np.uint8)  # 50 pixels of padding on each side
    padded_canvas[y + 50 : y + 70, x + 50 : x + 80] = patch
    shape = shapes.make_run_length_mask(encode_run_lengths(patch.ravel()), x, y, 30, 20, column_major=False)
    canvas = np.zeros((40, 40), np.uint8)
    shapes.draw_shape(shape, canvas)
    assert np.array_equal(canvas, padded_canvas[50:90, 50:90])


def test_unannotated_image_is_excluded_if_a_good_directory_exists(tmp_path):
    write_dataset(tmp_path, {"photos/a.json": build_labelme(), "OK/c.png": IMAGE_BYTES})
    dataset = read_dataset(tmp_path, ReadOptions())
    assert [sample.label for sample in dataset.samples] == ["good", SCRATCH]
    assert [(issue.kind, issue.path) for issue in dataset.issues] == [("no_label", f"{tmp_path}/photos/b.png")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"photos/a.json": build_labelme()[:-20]}, r"a\.json"),
        ({"photos/a.json": build_labelme(), "photos/b.json": ""}, r"b\.json: it is empty"),
        ({"photos/a.json": build_labelme(shapes=[{"label": "x", "points": [], "shape_type": "star"}])}, "'star'"),
        ({"c.xml": build_voc()}, "image old name is not below"),
        ({"photos/a.xml": build_voc().replace("dent", "凹").encode("gbk")}, "UTF-8"),
        ({"all.json": build_coco([FLAT_TRIANGLE]).replace('"id": 9', '"id": 8')}, "category_id 9"),
        ({"all.json": build_coco({"counts": [5, 5], "size": [HEIGHT, WIDTH]})}, "run-length"),
        ({"all.json": build_coco([FLAT_TRIANGLE]), "other/a.png": IMAGE_BYTES}, "could mean"),
        ({"all.json": build_coco([FLAT_TRIANGLE]), "copy.json": build_coco([])}, "differently"),
        ({"photos/a.txt": "0 140 65 40 30"}, "line 1: .* from 0 to 1"),
        ({"photos/a.txt": build_yolo(), "classes.txt": "one"}, "line 2: the class 1"),
        ({"annotations.xml": "<annotations><track/></annotations>"}, "for video"),
    ],
)
def test_invalid_annotation_error_names_the_cause(tmp_path, files, message):
    write_dataset(tmp_path, files)
    with pytest.raises(InputError, match=message):
        read_samples(tmp_path)
