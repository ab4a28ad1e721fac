import csv
import json
import re
import shutil

import numpy as np
import pytest

import defectray
from defectray.inference.artifact import load_package
from defectray.inference.backends.reference import create_reference_backend
from defectray.inference.embedding import EMBEDDING_SIZE
from defectray.inference.predictor import detect_file
from defectray.result_store import image_search, layout
from report_helpers import make_scored_row
from store_helpers import make_row, write_run
from stored_files import STORED_DIRECTORY

MODEL = STORED_DIRECTORY / "model-3"
QUERY_IMAGE = STORED_DIRECTORY / "archive/scratch-gray.png"


def make_rows(name, count, score, center=128, deviation=10):
    rng = np.random.default_rng(list(name.encode()))
    embeddings = rng.normal(center, deviation, (count, EMBEDDING_SIZE)).round().clip(0, 255).astype(np.uint8)
    return [
        make_scored_row(f"/archive/{name}-{index}.png", score + rng.normal(0, 0.3), embedding=embedding.tobytes())
        for index, embedding in enumerate(embeddings)
    ]


def select_rows(tmp_path, **options):
    summary = defectray.select(tmp_path / "results", tmp_path / "selection.csv", **options)
    with open(summary.out, newline="") as file:
        return list(csv.DictReader(file))


def get_kinds(rows):
    return [re.fullmatch(r"/archive/(.*)-\d+\.png", row["image"])[1] for row in rows]


@pytest.fixture(scope="module")
def query():
    artifact = load_package(MODEL).artifact
    return artifact.id, detect_file(artifact, create_reference_backend(artifact), QUERY_IMAGE.read_bytes())[1]


def test_uncertain_and_novel_images_are_selected_but_only_one_of_many_copies(tmp_path, monkeypatch):
    monkeypatch.setattr(image_search, "_MIN_CANDIDATE_COUNT", 200)
    rows = make_rows("good", 2000, -6) + make_rows("copy", 400, -1, deviation=0.3) + make_rows("uncertain", 8, -1)
    rows += make_rows("novel", 1, -6, deviation=60)
    write_run(str(tmp_path / "results"), "a", rows, review_threshold=-2.0)

    selected = select_rows(tmp_path, count=30)

    kinds = get_kinds(selected)
    assert sorted(kinds[:9]) == ["copy", *["uncertain"] * 8]
    assert (len(kinds), kinds.count("copy")) == (30, 1)
    assert selected[kinds.index("novel")]["reason"] == "novel"
    assert {(row["reason"], row["decision"], row["predicted"]) for row in selected[:9]} == {
        ("uncertain", "review", "pit")
    }
    assert select_rows(tmp_path, count=30) == selected


def test_only_current_scored_rows_are_selected_and_each_once(tmp_path):
    results = str(tmp_path / "results")
    rows = make_rows("image", 4, -1)
    write_run(results, "old", make_rows("pending", 2, -1))
    write_run(results, "a", rows)
    changes = [make_row(rows[0]["path"], None, status="deleted"), make_row(rows[1]["path"], None, "2", "corrupt")]
    write_run(results, "a", [*changes, rows[2] | {"score": -3.0, "version": "2"}])
    for index, data_file in enumerate(layout.list_data_files(results, "a")):  # as during a merge
        shutil.copy(data_file.path, f"{results}/scores/a/merged-{index}.parquet")

    selected = select_rows(tmp_path)

    assert sorted((row["image"], float(row["score"])) for row in selected) == [
        (rows[2]["path"], -3.0),
        (rows[3]["path"], rows[3]["score"]),
    ]


def test_each_model_gets_an_equal_number_of_images(tmp_path):
    results = str(tmp_path / "results")
    write_run(results, "a", make_rows("top/a", 40, 0), archive="/archive/top")
    write_run(results, "b", make_rows("side/b", 40, -9), archive="/archive/side")
    assert get_kinds(select_rows(tmp_path, count=6)) == ["top/a", "side/b"] * 3


def test_similar_to_ranks_the_same_defect_first_and_omits_the_query(tmp_path, query):
    model_id, detection = query
    center = np.frombuffer(detection.embedding, np.uint8)
    rows = make_rows("good", 300, -6, center - 10.0) + make_rows("other", 5, detection.score, center - 10.0)
    rows += make_rows("same", 4, -6, center, deviation=2)
    rows += [
        make_scored_row(QUERY_IMAGE, detection.score, embedding=detection.embedding),
        make_row("/archive/old", 0.0),
    ]
    write_run(str(tmp_path / "results"), model_id, rows, archive="/")

    selected = select_rows(tmp_path, similar_to=QUERY_IMAGE, model=MODEL)

    assert get_kinds(selected)[:4] == ["same"] * 4
    similarities = [float(row["similarity"]) for row in selected]
    assert similarities == sorted(similarities, reverse=True)
    assert len(selected) == 20
    assert "1 images have no embedding" in (tmp_path / "selection.html").read_text()


def test_results_without_embeddings_are_ranked_by_score(tmp_path, query):
    rows = [make_scored_row(f"/archive/image-{index}.png", -index) for index in range(20)]
    write_run(str(tmp_path / "results"), query[0], rows)

    assert [row["score"] for row in select_rows(tmp_path, count=3)] == ["0.0", "-1.0", "-2.0"]
    with pytest.raises(defectray.InputError, match=r"embeddings, which these results lack.*new --out"):
        select_rows(tmp_path, similar_to=QUERY_IMAGE, model=MODEL)


@pytest.mark.parametrize("name", ["results-1", "results-2"])
def test_released_results_can_be_selected_from(tmp_path, name):
    summary = defectray.select(STORED_DIRECTORY / name, tmp_path / "selection.csv")
    assert summary.selected == summary.images == summary.without_embedding > 0


def test_the_page_shares_its_labels_with_the_report(tmp_path):
    write_run(str(tmp_path / "results"), "a", make_rows("<b>", 3, 1))
    select_rows(tmp_path)
    defectray.report(tmp_path / "results", tmp_path)
    pages = [(tmp_path / name).read_text() for name in ("selection.html", "index.html")]
    selection, report = (json.loads(re.search('id="feedback">(.*?)</script>', page)[1]) for page in pages)
    assert (selection["storeId"], selection["runId"]) == (report["storeId"], report["runId"])
    assert len(selection["rows"]) == 3
    assert "<b>-" not in pages[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "minimum is 1"),
        ({"count": 10_001}, "maximum is 10,000"),
        ({"similar_to": "/missing.png"}, "cannot read /missing.png"),
        ({"similar_to": QUERY_IMAGE}, "Pass its directory with --model"),
        ({"similar_to": STORED_DIRECTORY / "archive/good-dark.png", "model": MODEL}, "cannot score"),
    ],
)
def test_invalid_input_is_refused(tmp_path, query, options, message):
    write_run(str(tmp_path / "results"), query[0], make_rows("good", 2, -1))
    with pytest.raises(defectray.InputError, match=message):
        select_rows(tmp_path, **options)


@pytest.mark.parametrize("name", ["selection.csv", "selection.html"])
def test_a_file_of_the_user_is_not_overwritten(tmp_path, name):
    write_run(str(tmp_path / "results"), "a", make_rows("good", 2, -1))
    (tmp_path / name).write_text("image,label\n")
    with pytest.raises(defectray.InputError, match="--out"):
        select_rows(tmp_path)
    assert (tmp_path / name).read_text() == "image,label\n"
