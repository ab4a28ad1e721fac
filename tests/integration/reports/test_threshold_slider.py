import shlex

from report_helpers import press_keys, write_evaluation_page
from stored_files import OUTPUTS_DIRECTORY, read_json


def test_slider_shows_the_errors_and_the_command_of_each_threshold(page, tmp_path):
    metrics = read_json(OUTPUTS_DIRECTORY / "metrics.json")
    labels = ["good", "good", "pit", "pit", "pit"]
    model = "my <b>model; 2"
    page_file = write_evaluation_page(
        tmp_path, metrics, labels, [-5.0, -1.0, -3.0, 1.0, 4.0], model=model, data="parts"
    )
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(page_file.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.locator(".readout b").all_inner_texts() == ["2.000", "2 of 3 (66.7%)", "0 of 2 (0.0%)"]

    page.focus("#threshold-slider")
    press_keys(page, "ArrowLeft", "ArrowLeft")

    assert page.locator(".readout b").all_inner_texts() == ["-2", "1 of 3 (33.3%)", "1 of 2 (50.0%)"]
    arguments = shlex.split(page.inner_text("#calibrate-command"))
    assert arguments == ["defectray", "calibrate", model, "parts", "--out", "NEW_MODEL", "--threshold=-2"]
    page.click("#reset-threshold")
    assert page.inner_text("#threshold-value") == "2.000"
