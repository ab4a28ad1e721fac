import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from defectray import InputError, storage
from defectray.data.dataset import read_samples
from defectray.data.readers.table import parse_row, serialize_sample, write_table
from defectray.data.sample import ClassAnnotation, Sample
from defectray.data.shapes import make_box
from defectray.storage import tables

REFERENCE_TABLE = "image,label,mask,group,split\na/1.png,good,,p1,train\na/缺 2.png,crack,m/2.png,007,val\n"


def parse_table(directory, content):
    location = f"{directory}/labels.csv"
    storage.write(location, content if isinstance(content, bytes) else content.encode())
    return read_samples(location)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + REFERENCE_TABLE.replace("\n", "\r\n"),
        REFERENCE_TABLE.replace(",", ";"),
        REFERENCE_TABLE.replace(",", "\t"),
        REFERENCE_TABLE.replace(",", " , ").replace("/", "\\"),
        "Line 3, week 12\n\n" + REFERENCE_TABLE.replace("image,label", "Image,LABEL") + ",,,,\n",
        REFERENCE_TABLE.replace("good", "OK").replace("val\n", "Validation\n"),
        REFERENCE_TABLE.replace("good", "\uff27ood."),
        REFERENCE_TABLE + REFERENCE_TABLE,
        "sep=;\n" + REFERENCE_TABLE.replace(",", ";").replace("image;label", "File name;Class"),
        REFERENCE_TABLE.replace(",,", ",NaN,"),
    ],
)
def test_csv_dialects_yield_the_same_samples(tmp_path, content):
    assert parse_table(tmp_path, content) == parse_table(tmp_path, REFERENCE_TABLE)


def test_parquet_cells_are_read_as_text(tmp_path):
    location = tmp_path / "labels.parquet"
    pq.write_table(pa.table({"image": ["a.png"], "label": ["dent"], "mask": [None], "group": [7]}), location)
    assert read_samples(location) == [Sample(str(tmp_path / "a.png"), "dent", group="7")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("photo,kind\na.png,good\n", "no header"),
        ("image,label\n", "no rows"),
        ('image,label\n"a.png,good\nb.png,good\n', "quote"),
        ("image,label,xmin,ymin,xmax,ymax\na.png,pit,0.1,0.1,0.5,0.5\n", "in pixels"),
        ("image,label\na.png,\n", "line 2 has no label"),
        ("image,label\na,b.png,good\n", "more cells"),
        ("image,label,split\na.png,good,holdout\n", "split 'holdout'"),
        ("image,label\na.png,good\na.png,crack\n", "listed twice"),
        ("image,label\na.png,划痕\n".encode("gbk"), "CSV UTF-8"),
    ],
)
def test_invalid_table_error_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        parse_table(tmp_path, content)


def test_rows_of_one_image_merge_their_classes_and_boxes(tmp_path):
    storage.write(f"{tmp_path}/photos/a.JPG", b"x")
    lines = [
        "filename,class,xmin,ymin,xmax,ymax",
        "a,pit,1,2,3,4",
        "C:\\line 3\\photos\\a.JPG,pit,5,6,7,8",
        "a.jpg,dent|deep,0,0,9,9",
    ]
    (sample,) = parse_table(tmp_path, "\n".join(lines))
    assert sample.image == f"{tmp_path}/photos/a.JPG"
    assert sample.labels == ("pit", "dent|deep")
    assert len(sample.shapes) == 2
    write_table(f"{tmp_path}/round_trip.csv", [sample])
    assert read_samples(tmp_path / "round_trip.csv") == [sample]


def test_every_stored_column_round_trips():
    sample = Sample(
        image="a.png",
        label="pit",
        mask="m.png",
        group="p1",
        split="train",
        synthetic=True,
        source_group="p2",
        background_group="p3",
        extra={"camera": "top"},
        value="255",
        shapes=(make_box((1, 2, 3, 4)),),
        other_annotations=(ClassAnnotation("dent|deep", "m.png", "254", (make_box((5, 6, 7, 8)),)),),
        feedback=True,
        false_positive_box=(9, 10, 11, 12),
    )
    expected_row = {
        "image": "a.png",
        "label": "pit",
        "mask": "m.png",
        "group": "p1",
        "split": "train",
        "synthetic": "true",
        "source_group": "p2",
        "background_group": "p3",
        "feedback": "true",
        "alarm": "9 10 11 12",
        "other_labels": "dent||deep",
        "boxes": "[[1, 2, 3, 4], [5, 6, 7, 8, 1]]",
        "camera": "top",
    }
    assert list(serialize_sample(sample).items()) == list(expected_row.items())
    parsed_sample = parse_row(expected_row)
    assert parsed_sample == sample
    assert parsed_sample.extra == sample.extra


def test_formula_cells_are_escaped_and_round_trip(tmp_path):
    cells = ["=1+1", "+x", "-x", "@x", "'=x", 'a "b", c', "it's"]
    location = str(tmp_path / "table.csv")
    tables.write_csv(location, ["name", "score"], [[cell, -1.5] for cell in cells])
    assert not any(line.startswith(("=", "+", "-", "@")) for line in storage.read(location).decode().splitlines())
    _, *rows = [row for _, row in next(tables.read_candidate_tables(location))]
    assert rows == [[cell, "-1.5"] for cell in cells]
