"""Exports of labeling services and tools. In each, `a` has a dent of 180 pixels and `b` is good."""

import base64
import csv
import io
import json
import zlib

import numpy as np
import pytest
from PIL import Image

from dataset_helpers import (
    BOX_MASK,
    HEIGHT,
    WIDTH,
    build_images,
    encode_mask,
    read_defect_areas,
    scan_files,
    write_files,
)
from defectray import InputError
from defectray.data.dataset import read_samples
from defectray.data.loading import load_sample
from defectray.imaging.decode import encode_png

EXPECTED_AREAS = {"a": {"dent": 180}, "b": {"good": 0}}
PERCENT_BOX = {"x": 1200 / WIDTH, "y": 1000 / HEIGHT, "width": 1800 / WIDTH, "height": 1000 / HEIGHT}
ORIGINAL_SIZE = {"original_width": WIDTH, "original_height": HEIGHT}
VIA_BOX = {"name": "rect", "x": 12, "y": 10, "width": 18, "height": 10}
GREEN = (0x20, 0xA0, 0x40)


def encode_pixel_runs(mask, order="F"):
    edges = np.flatnonzero(np.diff(np.r_[False, mask.ravel(order), False])).reshape(-1, 2)
    return " ".join(f"{start + 1} {end - start}" for start, end in edges)


def encode_brush(mask):
    """Label Studio's bit packing, with single pixels as literal values and longer runs as repeats."""
    flat_mask = mask.ravel()
    bits = f"{4 * mask.size:032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    for run in np.split(flat_mask, np.flatnonzero(np.diff(flat_mask)) + 1):
        value = f"{255 * int(run[0]):08b}"
        bits += f"000{3:03b}{value * 4}" if len(run) == 1 else f"111{4 * len(run) - 1:016b}{value}"
    return np.packbits(np.array(list(bits), np.uint8)).tolist()


def encode_supervisely_bitmap(mask):
    image = Image.fromarray(mask.astype(np.uint8)).convert("P")
    image.putpalette([0, 0, 0, 255, 255, 255])
    buffer = io.BytesIO()
    image.save(buffer, "PNG", transparency=0)
    return base64.b64encode(zlib.compress(buffer.getvalue())).decode()


def build_tasks(*results, url="/data/upload/1/0a1b2c3d-{}.png"):
    return [
        {"data": {"image": url.format(name)}, "annotations": [{"result": list(task_results)}]}
        for name, task_results in (("a", results), ("b", ()))
    ]


def build_via(regions):
    return {
        f"{name}.png7": {"filename": f"{name}.png", "regions": image_regions, "file_attributes": {"camera": "top"}}
        for name, image_regions in (("a", regions), ("b", []))
    }


def build_via_table():
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [
            ["filename", "file_size", "file_attributes", "region_shape_attributes", "region_attributes"],
            ["a.png", 7, "{}", json.dumps(VIA_BOX), '{"kind":"dent"}'],
            ["b.png", 7, "{}", "{}", "{}"],
        ]
    )
    return buffer.getvalue()


def build_supervisely(**record):
    document = {"size": {"height": HEIGHT, "width": WIDTH}, "tags": [], "objects": []}
    return {
        "ann/a.png.json": document | {"objects": [{"classTitle": "dent", **record}]},
        "ann/b.png.json": document,
        "meta.json": {"classes": [{"title": "dent"}]},
    }


def build_manifest(attributes, indent=None):
    records = [
        {"source-ref": "s3://bucket/line/images/a.png", **attributes},
        {"source-ref": "s3://bucket/line/images/b.png", "label": 0, "label-metadata": {"class-name": "normal"}},
    ]
    return "\r\n".join(json.dumps(record, indent=indent) for record in records)


def build_color_attributes(**color_by_name):
    entries = [{"class-name": name, "hex-color": color} for name, color in color_by_name.items()]
    return {
        "anomaly-label": 1,
        "anomaly-label-metadata": {"class-name": "anomaly"},
        "mask-ref": "s3://bucket/line/output/7_final.png",
        "mask-ref-metadata": {"internal-color-map": dict(enumerate(entries))},
    }


BOX_ATTRIBUTES = {
    "boxes": {"annotations": [{"class_id": 3, "left": 12, "top": 10, "width": 18, "height": 10}]},
    "boxes-metadata": {"class-map": {"3": "dent"}, "type": "groundtruth/object-detection"},
}
RUNS = encode_pixel_runs(BOX_MASK)
VIA_REGION = {"shape_attributes": VIA_BOX, "region_attributes": {"defect_type": "dent", "depth": "2"}}
FILES_BY_FORMAT = {
    "manifest with boxes": {"output.manifest": build_manifest(BOX_ATTRIBUTES)},
    "indented manifest": {"output.json": "\ufeff" + build_manifest(BOX_ATTRIBUTES, indent=2)},
    "manifest with one color": {
        "manifests/output.manifest": build_manifest(build_color_attributes(dent="#20A040")),
        "output/7_final.png": encode_mask(BOX_MASK, GREEN, 255),
    },
    "manifest with a colored background": {
        "output.manifest": build_manifest(build_color_attributes(BACKGROUND="#0000ff", dent="#20a040", pit="#ff0000")),
        "output/7_final.png": encode_mask(BOX_MASK, GREEN, (0, 0, 255)),
    },
    "Label Studio": {
        "project.json": build_tasks({"value": PERCENT_BOX | {"rectanglelabels": ["dent"]}, **ORIGINAL_SIZE})
    },
    "Label Studio with separate labels": {
        "project.json": build_tasks(
            {"id": "r", "value": PERCENT_BOX},
            {"id": "r", "value": PERCENT_BOX | {"labels": ["dent"]}},
            url="/data/local-files/?d=line%201%5Cimages%5C{}.png",
        )
    },
    "Label Studio brush": {
        "project.json": build_tasks(
            {"value": {"rle": encode_brush(BOX_MASK), "brushlabels": ["dent"]}, **ORIGINAL_SIZE}
        )
    },
    "Label Studio JSON-MIN": {
        "project.json": [
            {"image": "/a.png", "annotation_id": 1, "label": [PERCENT_BOX | {"rectanglelabels": ["dent"]}]},
            {"image": "/b.png", "annotation_id": 2},
        ]
    },
    "VIA 1": {"via_region_data.json": build_via({"0": VIA_REGION})},
    "VIA 2 project": {"project.json": {"_via_settings": {}, "_via_img_metadata": build_via([VIA_REGION])}},
    "VIA CSV": {"via_export.csv": build_via_table()},
    "Supervisely": build_supervisely(geometryType="rectangle", points={"exterior": [[12, 10], [29, 19]]}),
    "Supervisely bitmap": build_supervisely(
        geometryType="bitmap", bitmap={"origin": [5, 7], "data": encode_supervisely_bitmap(BOX_MASK[7:, 5:])}
    ),
    "Kaggle": {"all.csv": f"ImageId,ClassId,EncodedPixels\na.png,dent,{RUNS}\nb.png,,\n"},
    "Kaggle, one row per class": {
        "all.csv": f"ImageId_ClassId,EncodedPixels\na.png_pit,\na.png_dent,{RUNS}\nb.png_pit,\nb.png_dent,\n",
        "sample_submission.csv": "ImageId_ClassId,EncodedPixels\nb.png_pit,1 1\n",
    },
    "box table": {
        "images/_annotations.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,64,48,dent,12,10,30,20\n"
        "b.png,64,48,ok,0,0,0,0\n"
    },
    "box table without a header": {"images/_annotations.csv": "a.png,12,10,30,20,dent\nb.png,,,,,\n"},
    "Roboflow masks": {
        "images/_classes.csv": "Pixel Value, Class\n0, background\n1, No Defect\n2, dent",
        "images/a_mask.png": encode_mask(BOX_MASK, 2, 1),
        "images/b_mask.png": encode_mask(BOX_MASK, 1, 1),
    },
    "legend with a black class": {
        "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:255,255,0::\ndent:0,0,0::\n",
        "masks/a.png": encode_mask(BOX_MASK, 0, (255, 255, 0)),
        "masks/b.png": encode_mask(~BOX_MASK & BOX_MASK, 0, (255, 255, 0)),
    },
    "one mask per class": {
        f"masks/{label}/{name}.png": encode_mask(BOX_MASK, 255 * ((label, name) == ("dent", "a")))
        for label in ("dent", "pit")
        for name in "ab"
    },
    "Kaggle, one class": {"all.csv": f"ImageId,ClassId,EncodedPixels\na.png,dent,{RUNS}\nb.png,dent,\n"},
    "YOLO keypoints": {
        "data.yaml": "names: [dent]\nkpt_shape: [2, 2]\n",
        "labels/a.txt": f"0 {21 / WIDTH} {15 / HEIGHT} {18 / WIDTH} {10 / HEIGHT} 0.9 0.1 0.9 0.9",
    },
    "Darknet keypoints": {
        "images/_darknet.labels": "good\ndent\n",
        "images/a.txt": f"1 {21 / WIDTH} {15 / HEIGHT} {18 / WIDTH} {10 / HEIGHT} 0.9 0.1 2 0 0 0",
        "images/b.txt": "0 0.5 0.5 1 1",
    },
}


def write_dataset(directory, files):
    write_files(directory, build_images("images/a.png", "images/b.png") | files)


@pytest.mark.parametrize("format_name", FILES_BY_FORMAT)
def test_every_export_yields_the_same_mask(tmp_path, format_name):
    write_dataset(tmp_path, FILES_BY_FORMAT[format_name])
    assert read_defect_areas(tmp_path) == EXPECTED_AREAS
    dataset, _ = scan_files(tmp_path)
    assert np.array_equal(load_sample(dataset.samples[0]).class_masks["dent"], BOX_MASK)
    assert dataset.issues == []


@pytest.mark.parametrize("seed", range(5))
def test_run_length_encodings_round_trip(tmp_path, seed):
    mask = np.random.default_rng(seed).random((HEIGHT, WIDTH)) < 0.2
    brush = {"value": {"rle": encode_brush(mask), "brushlabels": ["defect"]}, **ORIGINAL_SIZE}
    write_dataset(tmp_path, {"a.csv": f"id,rle\na,{encode_pixel_runs(mask)}", "a.json": build_tasks(brush)})
    for name in ("a.csv", "a.json"):
        assert np.array_equal(load_sample(read_samples(tmp_path / name)[0]).class_masks["defect"], mask)


def test_run_lengths_along_rows_are_refused(tmp_path):
    write_dataset(tmp_path, {"a.csv": f"id,rle\na,{encode_pixel_runs(BOX_MASK, 'C')}"})
    with pytest.raises(InputError, match="along rows"):
        load_sample(read_samples(tmp_path / "a.csv")[0])


def test_one_hot_table_gives_each_marked_class(tmp_path):
    table = "filename, dent, ok, pit, Unlabeled\na.png, 1, 0, 1, 0\nb.png, 0, 1, 0, 0\nc.png, 0, 0, 0, 1\n"
    write_dataset(tmp_path, build_images("images/c.png") | {"images/_classes.csv": table})
    assert read_defect_areas(tmp_path) == {"a": {"dent": 0, "pit": 0}, "b": {"good": 0}}


def test_an_anomaly_with_an_empty_mask_stays_defective(tmp_path):
    manifest = build_manifest(build_color_attributes(dent="#20a040", pit="#ff0000"))
    write_dataset(tmp_path, {"a.manifest": manifest, "output/7_final.png": encode_mask(BOX_MASK, 255, 255)})
    assert read_defect_areas(tmp_path)["a"] == {"anomaly": 0}


def test_blended_mask_edges_add_no_class(tmp_path):
    pixels = np.where(BOX_MASK[..., None], (255, 0, 0), 0).astype(np.uint8)
    pixels[9, 12:30, 0] = np.arange(30, 120, 5)
    legend = "background:0,0,0::\ndent:255,0,0::\nrust:160,0,0::\n"
    write_dataset(tmp_path, {"labelmap.txt": legend, "masks/a.png": encode_png(pixels)})
    assert read_defect_areas(tmp_path) == EXPECTED_AREAS


def test_rotated_label_studio_box_turns_around_its_corner(tmp_path):
    box = {"x": 3000 / WIDTH, "y": 1000 / HEIGHT, "width": 1000 / WIDTH, "height": 1800 / HEIGHT, "rotation": 90}
    write_dataset(tmp_path, {"a.json": build_tasks({"value": box | {"rectanglelabels": ["dent"]}, **ORIGINAL_SIZE})})
    mask = load_sample(read_samples(tmp_path)[0]).class_masks["dent"]
    assert mask[BOX_MASK].mean() > 0.9
    assert mask.sum() < 220


def test_supervisely_polygon_keeps_its_hole(tmp_path):
    points = {"exterior": [[5, 5], [40, 5], [40, 40], [5, 40]], "interior": [[[15, 15], [30, 15], [30, 30], [15, 30]]]}
    write_dataset(tmp_path, build_supervisely(geometryType="polygon", points=points))
    mask = load_sample(read_samples(tmp_path)[0]).class_masks["dent"]
    assert mask[5:41, 5:15].all()
    assert not mask[16:30, 16:30].any()


@pytest.mark.parametrize("shape_type", ["quadrilateral", "rotation", "rectangle", "cuboid"])
def test_x_anylabeling_shapes_cover_their_corners(tmp_path, shape_type):
    shape = {"label": "dent", "shape_type": shape_type, "points": [[12, 10], [30, 10], [30, 20], [12, 20]]}
    write_dataset(tmp_path, {"images/a.json": {"shapes": [shape]}, "images/b.json": {"shapes": []}})
    assert read_defect_areas(tmp_path)["a"]["dent"] == pytest.approx(180, abs=30)


def test_cvat_skeleton_marks_its_visible_points(tmp_path):
    nodes = '<points label="1" outside="0" points="20,15"/><points label="2" outside="1" points="50,40"/>'
    document = f'<annotations><image name="a.png"><skeleton label="dent">{nodes}</skeleton></image></annotations>'
    write_dataset(tmp_path, {"annotations.xml": document})
    mask = load_sample(read_samples(tmp_path)[0]).class_masks["dent"]
    assert mask[15, 20]
    assert not mask[40, 50]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels.csv": 'image,label,xmin,ymin,xmax,ymax\na.png,pit,5,5,"1,200",9\n'}, "'1,200' may have a thousands"),
        ({"labels.csv": "image;label;xmin;ymin;xmax;ymax\na.png;pit;900;5;1.200;9\n"}, "'1.200' may have a thousands"),
        ({"labels.csv": 'image,label\na.png,"[{""x"": 1}]"\n'}, "Label Studio"),
        ({"all.csv": "a.png,n/a,1,5,5,dent\nb.png,,,,,\n"}, r"all\.csv appears to hold labels"),
        ({"all.csv": "photo,x,y,w,h,kind\na.png,1,1,5,5,dent\n"}, r"all\.csv appears to hold labels"),
        ({"a.json": [{"image": "a.png", "annotation_id": 1, "grade": "pit"}]}, "grade, image may be a label"),
        (
            {"data.yaml": "train: photos\nnames: [pit]", "labels/a.txt": "0 .5 .5 1 1"},
            "'train: photos', which does not",
        ),
        ({"export.json": ""}, r"export\.json appears to hold labels"),
        ({"all.csv": "ImageId,EncodedPixels\na.png,9 5 3 2\n"}, "line 2 has an invalid run-length mask"),
        ({"a.json": build_via([VIA_REGION | {"region_attributes": {"p": "1", "q": "2"}}])}, "VIA .* p, q"),
        ({"images/a.json": '{"shapes":' + "[" * 200_000 + "]" * 200_000 + "}"}, "nested too deeply"),
        ({"a.manifest": '{"source-ref":' + "[" * 200_000}, "nested too deeply"),
        ({"images/a.xml": "<annotation>" + "<a>" * 5000 + "</a>" * 5000 + "</annotation>"}, "nested more than"),
        ({"data.yaml": "names:\n" + "- " * 2000 + "x", "labels/a.txt": ""}, "nested too deeply"),
        ({"labels.csv": "image,label,boxes\na.png,pit," + "[" * 200_000}, "line 2 has a box"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_export_error_names_the_cause(tmp_path, files, message):
    write_dataset(tmp_path, files)
    with pytest.raises(InputError, match=message):
        read_samples(tmp_path)
