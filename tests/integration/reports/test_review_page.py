"""Labeling with mouse, keyboard and touch. The scores are made up, so these tests need no Ray."""

import csv
import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

import defectray
from defectray.data.dataset import read_samples
from defectray.data.loading import load_sample
from defectray.result_store import layout
from report_helpers import find_card, make_region, make_scored_row, press_keys, press_on_card, write_image
from store_helpers import write_run

# In gallery order: in review, rejected, passed.
SCORES = {"a.png": -0.5, "b.png": 5.0, "c.png": 4.0, "d.png": 3.0, "e.png": -2.0, "f.png": -3.0}
MODEL_BOX = (40, 20, 80, 50)
PHONE_SIZE = {"width": 375, "height": 700}


def write_results(directory):
    rows = [
        make_scored_row(write_image(directory / "archive" / name, 128, 800, seed), score)
        for seed, (name, score) in enumerate(SCORES.items())
    ]
    rows[2]["candidates"].append(make_region((300, 60, 340, 90), 1.0, "scratch"))
    rows[3]["likeliest_defect"] = rows[3]["candidates"][0]["label"] = "scratch"
    write_run(str(directory / "results"), "model", rows, archive=str(directory / "archive"), review_threshold=-1.0)
    return rows


def write_report(directory, **options):
    return Path(defectray.report(directory / "results", directory / "report", **options).out).as_uri()


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("review")
    write_results(directory)
    return write_report(directory)


@pytest.fixture
def review_page(page, report_url):
    page.goto(report_url)
    return page


def download_feedback(page):
    with page.expect_download() as download:
        page.keyboard.press("s")
    return download.value


def save_labels(page):
    lines = download_feedback(page).path().read_text("utf-8-sig").splitlines()
    return {Path(row["image"]).name: row["label"] for row in csv.DictReader(lines)}


def save_samples(page, directory):
    download_feedback(page).save_as(directory / "feedback.csv")
    return {Path(sample.image).name: sample for sample in read_samples(directory / "feedback.csv")}


def add_class(page, name):
    page.fill("#new-class input", name)
    page.click("#new-class button")


def get_screen_point(page, x, y):
    script = "(pane, [x, y]) => new DOMPoint(x, y).matrixTransform(pane.getScreenCTM()).toJSON()"
    point = page.locator("#image-pane").evaluate(script, [x, y])
    return point["x"], point["y"]


def drag_in_image(page, start, end):
    page.mouse.move(*get_screen_point(page, *start))
    end_point = get_screen_point(page, *end)
    page.mouse.down()
    page.mouse.move(*end_point, steps=2)
    page.mouse.up()


def warns_on_leaving(page):
    return not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")


def test_undo_reverts_the_last_label_and_returns_to_its_card(review_page):
    press_keys(review_page, "ArrowRight", "Enter", "g", "u")
    assert "b.png" in review_page.inner_text(".card.current")
    assert save_labels(review_page) == {"a.png": "pit"}

    press_keys(review_page, "Shift+U")
    assert save_labels(review_page) == {"a.png": "pit", "b.png": "good"}

    find_card(review_page, "b.png").locator("select").select_option(label="scratch")
    find_card(review_page, "c.png").locator(".confirm").click()
    press_keys(review_page, "Control+z", "u")
    assert save_labels(review_page) == {"a.png": "pit", "b.png": "good"}
    assert not warns_on_leaving(review_page)


@pytest.mark.parametrize("menu_keys", [("ArrowDown", "Enter"), ("Escape",)], ids=["chosen", "dismissed"])
def test_shortcuts_never_change_a_menu(review_page, menu_keys):
    press_on_card(review_page, "d.png", "Enter")
    for menu in (find_card(review_page, "b.png").locator("select"), review_page.locator("#section")):
        menu.click()
        press_keys(review_page, *menu_keys)
        value = menu.input_value()
        assert (value in ("-1", "")) == (menu_keys == ("Escape",))
        press_keys(review_page, "ArrowRight", "w", "End")
        labels = save_labels(review_page)
        assert menu.input_value() == value
        assert labels == {"d.png": "scratch"} | ({} if menu_keys == ("Escape",) else {"b.png": "good"})


def test_enter_after_a_click_confirms_the_current_card(review_page):
    press_on_card(review_page, "b.png", "g")
    review_page.click(".controls .undo")
    press_keys(review_page, "Enter")
    review_page.keyboard.down("g")
    review_page.keyboard.down("g")  # auto-repeat
    review_page.keyboard.up("g")
    press_keys(review_page, "ArrowLeft", "Enter")  # keeps the user's label
    assert save_labels(review_page) == {"b.png": "pit", "c.png": "good"}


def test_tabs_share_their_labels(review_page):
    second_page = review_page.context.new_page()
    second_page.goto(review_page.url)
    press_on_card(review_page, "a.png", "g")
    press_on_card(review_page, "c.png", "g")
    expect(second_page.locator(".card.labeled")).to_have_count(2)
    press_on_card(second_page, "b.png", "2")
    press_on_card(second_page, "c.png", "1")
    expect(find_card(review_page, "c.png")).to_contain_text("✓ pit")
    press_keys(review_page, "u")  # skips c.png, which the other tab has relabeled
    review_page.on("dialog", lambda dialog: dialog.accept())
    review_page.reload()
    assert save_labels(review_page) == {"b.png": "scratch", "c.png": "pit"}


def test_unsaved_labels_and_class_keys_survive_a_reload(review_page):
    for name in ("stain", "dent", "PIT"):
        add_class(review_page, name)
    press_on_card(review_page, "a.png", "4")
    dialog_types = []
    review_page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.accept()))
    review_page.reload()

    assert dialog_types == ["beforeunload"]
    assert review_page.inner_text("#label-count") == "1 labelled, 1 not saved"
    assert warns_on_leaving(review_page)
    legend = review_page.locator("#legend button:has(kbd)").all_text_contents()
    assert legend == ["0 good", "1 pit", "2 scratch", "3 stain", "4 dent"]
    press_on_card(review_page, "b.png", "3")
    assert save_labels(review_page) == {"a.png": "dent", "b.png": "stain"}
    assert not warns_on_leaving(review_page)


def test_labels_outlive_their_cards_but_not_their_files(page, tmp_path):
    rows = write_results(tmp_path)
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(write_report(tmp_path))
    press_on_card(page, "c.png", "g")
    save_labels(page)
    press_on_card(page, "f.png", "1")

    page.goto(write_report(tmp_path, images=1))
    assert find_card(page, "c.png").count() == find_card(page, "f.png").count() == 0
    assert save_labels(page) == {"c.png": "good", "f.png": "pit"}

    press_on_card(page, "a.png", "g")
    press_on_card(page, "b.png", "g")
    write_image(tmp_path / "archive/b.png", 128, 800, seed=99)
    write_run(str(tmp_path / "results"), "model", rows, archive=str(tmp_path / "archive"))
    page.goto(write_report(tmp_path))
    assert save_labels(page) == {"a.png": "good"}


def test_labels_of_a_released_page_are_imported(page, tmp_path):
    write_results(tmp_path)
    page.goto(write_report(tmp_path))
    (run,) = layout.list_runs(str(tmp_path / "results"))
    stored_labels = json.dumps([[f"{tmp_path}/archive/b.png", "dent"], [f"{tmp_path}/archive/z.png", "good"]])
    page.evaluate("([key, value]) => localStorage.setItem(key, value)", [f"defectray {run.id}", stored_labels])
    page.reload()
    assert save_labels(page) == {"b.png": "dent", "z.png": "good"}


def test_labels_work_without_local_storage(page, report_url):
    page.add_init_script("Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError'); }")
    page.goto(report_url)
    press_keys(page, "ArrowRight", "g", "1")
    assert "lost on reload" in page.inner_text("#label-count")
    assert save_labels(page) == {"a.png": "good", "b.png": "pit"}


def test_boxes_reach_the_training_samples(review_page, tmp_path):
    add_class(review_page, "=a|b")
    press_on_card(review_page, "c.png", "Enter")
    press_on_card(review_page, "d.png", "g")
    find_card(review_page, "a.png").locator(".picture").click()
    drag_in_image(review_page, (60, 30), (200, 60))  # pans, because editing is off
    assert review_page.inner_text("#viewer-label") == ""

    press_keys(review_page, "b")
    drag_in_image(review_page, (60, 30), (160, 40))  # move
    drag_in_image(review_page, (182, 62), (200, 100))  # resize
    drag_in_image(review_page, (600, 90), (500, 10))  # draw
    press_keys(review_page, "3", "Enter")
    drag_in_image(review_page, (700, 100), (820, 140))  # on b.png, past the image's edge
    review_page.mouse.click(*get_screen_point(review_page, 60, 30))
    press_keys(review_page, "Delete", "2", "Escape")
    press_on_card(review_page, "e.png", "b")
    drag_in_image(review_page, (10, 10), (30, 40))
    press_keys(review_page, "Enter")  # a box contradicts the predicted `good`
    assert review_page.inner_text("#viewer-label") == "Choose a class"
    assert "e.png" not in save_labels(review_page)
    assert warns_on_leaving(review_page)
    review_page.locator("#viewer-classes button", has_text="pit").click()

    samples = save_samples(review_page, tmp_path)
    assert {name: dict(load_sample(sample).boxes) for name, sample in samples.items()} == {
        "a.png": {"pit": [(140, 30, 200, 100)], "=a|b": [(500, 10, 600, 90)]},
        "b.png": {"scratch": [(700, 100, 800, 128)]},
        "c.png": {"pit": [MODEL_BOX], "scratch": [(300, 60, 340, 90)]},
        "d.png": {},
        "e.png": {"pit": [(10, 10, 30, 40)]},
    }
    assert samples["d.png"].false_positive_box == MODEL_BOX


def test_viewer_zooms_both_panes_and_copies_the_path(review_page):
    picture = find_card(review_page, "b.png").locator(".picture")
    assert picture.bounding_box()["width"] > 550
    picture.click()
    assert Path(review_page.inner_text("#reference-path")).name in ("e.png", "f.png")
    press_keys(review_page, "n")
    assert review_page.inner_text("#zoom-level") == "100%"

    press_keys(review_page, "+", "+")
    point = get_screen_point(review_page, 400, 64)
    review_page.mouse.move(*point)
    review_page.mouse.wheel(0, -100)
    expect(review_page.locator("#zoom-level")).to_have_text("338%")
    assert get_screen_point(review_page, 400, 64) == pytest.approx(point, abs=1)
    drag_in_image(review_page, (400, 64), (380, 64))
    assert get_screen_point(review_page, 420, 64) == pytest.approx(point, abs=1)
    assert len({pane.get_attribute("viewBox") for pane in review_page.locator("#panes svg").all()}) == 1

    review_page.click("#copy-path")
    path = review_page.inner_text("#viewer-path")
    press_keys(review_page, "Escape")
    review_page.press("#new-class input", "Control+v")
    assert review_page.input_value("#new-class input") == path
    assert Path(path).is_file()


def test_page_fits_a_phone_and_labels_by_touch(review_page):
    review_page.set_viewport_size(PHONE_SIZE)
    assert review_page.evaluate("document.documentElement.scrollWidth") <= PHONE_SIZE["width"]
    find_card(review_page, "a.png").locator(".picture").tap()
    review_page.tap("#viewer-confirm")
    review_page.locator("#viewer-classes button", has_text="good").tap()
    assert review_page.evaluate(
        "viewer.scrollHeight <= viewer.clientHeight && viewer.scrollWidth <= viewer.clientWidth"
    )
    review_page.tap("#close-viewer")
    assert save_labels(review_page) == {"a.png": "pit", "b.png": "good"}
