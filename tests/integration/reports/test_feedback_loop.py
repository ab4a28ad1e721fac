"""The HTML reports in headless Chromium, and the feedback loop from a corrected label to a new model."""

import shutil
from dataclasses import replace

import pytest

import defectray
from defectray import storage
from defectray.data.dataset import read_samples
from defectray.data.demo_data import draw_part
from defectray.imaging.decode import encode_png
from defectray.inference.artifact import load_package, save_package
from report_helpers import find_card, press_on_card
from support import read_csv_rows, run_cli

# These need escaping in CSV, HTML, JavaScript or Jinja.
FORMULA_NAME = '=1+1 "a,b".png'
HTML_NAME = "<img src=x onerror=alert(1)>.png"
TEMPLATE_NAME = "it's \\ 划痕 {{ 7 }};.png"
SPECIAL_NAMES = [FORMULA_NAME, HTML_NAME, TEMPLATE_NAME]
SPECIAL_DIRECTORY = "<i>=day"
SPECIAL_LABEL = "=</script><b>'x\", y"
BROKEN_NAME = "<u>broken.png"


@pytest.fixture(scope="module")
def workspace(trained_model, archive, tmp_path_factory):
    """A directory with `archive`, which has three more defects and one broken file, and its `results`."""
    workspace = tmp_path_factory.mktemp("reports")
    shutil.copytree(archive, workspace / "archive")
    for seed, name in enumerate(SPECIAL_NAMES, 8000):
        (pixels,), _ = draw_part("pit", seed)
        storage.write(f"{workspace}/archive/{SPECIAL_DIRECTORY}/{name}", encode_png(pixels))
    storage.write(f"{workspace}/archive/{BROKEN_NAME}", b"half")
    defectray.score(trained_model.out, workspace / "archive", workspace / "results")
    return workspace


def read_predicted_labels(page):
    captions = page.locator(".card:visible .caption").all_inner_texts()
    return {caption.removeprefix("review ").split()[0].rstrip("?") for caption in captions}


def save_corrections(page, feedback_file):
    page.fill("#new-class input", SPECIAL_LABEL)
    page.keyboard.press("Enter")
    find_card(page, FORMULA_NAME).locator("select").select_option(label=SPECIAL_LABEL)
    press_on_card(page, HTML_NAME, "Enter")  # confirm
    press_on_card(page, TEMPLATE_NAME, "0")  # good
    press_on_card(page, "00000.png", "1")
    page.keyboard.press("u")  # undo
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(feedback_file)


def test_scoring_report_shows_the_run_and_filters_the_gallery(workspace, page):
    process = run_cli("report", workspace / "results", "--out", workspace / "report")
    assert process.returncode == 0, process.stderr
    page.goto((workspace / "report/index.html").as_uri())

    scored, rejected, unscored, _, total_rejected, in_review = page.locator(".tile b").all_text_contents()
    assert scored == "63"
    assert unscored == "1"
    assert total_rejected == rejected
    for text in (*SPECIAL_NAMES, SPECIAL_DIRECTORY, BROKEN_NAME, "brightness"):
        assert text in page.inner_text("body")
    assert page.locator("i, u, img[src=x]").count() == 0
    assert find_card(page, FORMULA_NAME).locator(".anomaly-map, .box").count() >= 2

    page.select_option("#section", "review")
    assert page.locator(".card:visible b").all_text_contents() == ["review"] * min(int(in_review), 20)
    page.select_option("#section", "")
    page.select_option("#class", label="pit")
    assert read_predicted_labels(page) == {"pit"}
    page.select_option("#class", label="good")
    assert read_predicted_labels(page) == {"good"}
    page.select_option("#class", "")
    page.select_option("#section", "borderline")
    assert page.locator(".card:visible b.good, .card:visible b.review").count() == 20
    page.select_option("#class", label="good")
    page.select_option("#section", "worst")
    assert page.locator(".card:visible").count() == 0


@pytest.mark.slow
def test_feedback_trains_a_model_that_is_evaluated_against_the_old_one(workspace, page, trained_model, data):
    summary = defectray.report(workspace / "results", workspace / "report")
    page.goto(f"file://{summary.out}")
    feedback_file = workspace / "feedback.csv"
    save_corrections(page, feedback_file)
    page.reload()
    assert page.inner_text("#label-count") == "3 labelled"

    assert not [cell for row in read_csv_rows(feedback_file) for cell in row.values() if cell.startswith("=")]
    image_prefix = f"{workspace}/archive/{SPECIAL_DIRECTORY}/"
    sample_by_name = {sample.image.removeprefix(image_prefix): sample for sample in read_samples(feedback_file)}
    labels = {name: sample.label for name, sample in sample_by_name.items()}
    assert labels == {FORMULA_NAME: SPECIAL_LABEL, HTML_NAME: "pit", TEMPLATE_NAME: "good"}
    assert len(sample_by_name[TEMPLATE_NAME].false_positive_box) == 4
    assert sample_by_name[HTML_NAME].shapes
    assert all(sample.feedback for sample in sample_by_name.values())

    new_model = workspace / "new-model"
    with pytest.raises(defectray.InputError, match="only feedback"):
        defectray.train(feedback_file, new_model)
    defectray.train([data, feedback_file], new_model, recipe="fast", steps=2, balance="oversample")
    new_package = load_package(new_model)
    old_splits = load_package(trained_model.out).provenance["splits"]
    new_splits = new_package.provenance["splits"]
    assert new_splits["val"] == old_splits["val"]
    assert new_splits["test"] == old_splits["test"]
    assert len(new_splits["train"]["sha256"]) == len(old_splits["train"]["sha256"]) + 3
    assert SPECIAL_LABEL in new_package.artifact.classes

    metrics = defectray.evaluate(new_model, data, workspace / "evaluation", against=trained_model.out)
    assert metrics["against"].items() >= trained_model.test_metrics.items()
    assert any(regression.startswith("recall") for regression in metrics["regressions"])
    rows = read_csv_rows(workspace / "evaluation/scores.csv")
    false_negatives = [row for row in rows if row["label"] != "good" and row["predicted"] == "good"]
    assert false_negatives
    assert {row["decision"] for row in false_negatives} <= {"pass", "review"}
    page.goto((workspace / "evaluation/index.html").as_uri())
    page.select_option("#section", "misses")
    assert page.locator(".card:visible").count() == len(false_negatives)
    assert page.locator("polyline").count() == 2  # the recall plot and the loss plot


def test_scoring_report_shows_changed_decisions_and_missing_files(workspace, page, trained_model, tmp_path):
    package = load_package(trained_model.out)
    high_threshold_package = replace(
        package, calibration=replace(package.calibration, threshold=1e3, review_threshold=1e3)
    )
    save_package(high_threshold_package, str(tmp_path / "high-threshold"))
    (workspace / "archive/day-1/00010.png").unlink()

    summary = defectray.report(workspace / "results", tmp_path / "report", against=tmp_path / "high-threshold")

    page.goto(f"file://{summary.out}")
    page.select_option("#section", "changed")
    changed_cards = page.locator(".card:visible")
    assert changed_cards.count() >= 9
    assert changed_cards.filter(has_text="Was good").count() == changed_cards.count()
    assert "No image" in find_card(page, "00010.png").inner_text()


def test_report_does_not_overwrite_an_unrelated_page(workspace, directory):
    storage.write(f"{directory}/index.html", b"<p>unrelated")

    with pytest.raises(defectray.InputError, match="not a page that defectray wrote"):
        defectray.report(workspace / "results", directory)
