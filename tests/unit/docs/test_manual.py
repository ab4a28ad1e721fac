"""The manual's links resolve, and its shell examples parse."""

import re

import pytest
import typer

from doc_examples import assert_command_parses, assert_script_accepts_options, extract_commands, extract_scripts
from support import ROOT

DOC_PAGES = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOC_PAGES]


def extract_links(page):
    """Return (path, anchor) for each relative link."""
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [(page.parent / target if target else page, anchor) for target, anchor in links]


def extract_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_patterns_match_the_manual():
    """The other tests loop over matches, so they would pass if a pattern matched nothing."""
    links = [link for page in PAGES for link in extract_links(page)]
    assert len(DOC_PAGES) >= 20
    assert len(links) >= 100
    assert sum(bool(anchor) for _, anchor in links) >= 40
    assert sum(len(extract_commands(page.read_text())) for page in PAGES) >= 35
    assert sum(len(extract_scripts(page.read_text())) for page in PAGES) >= 12


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in extract_links(page):
        assert path.exists()
        if anchor:
            assert anchor in extract_anchors(path), path.name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_shell_examples_parse(page):
    for name, argument_text in extract_commands(page.read_text()):
        assert_command_parses(name, argument_text)
    for script, argument_text in extract_scripts(page.read_text()):
        assert_script_accepts_options(script, argument_text)


def test_readme_links_to_every_page():
    assert set(DOC_PAGES) <= {path for path, _ in extract_links(ROOT / "README.md")}


def test_invalid_examples_are_detected():
    with pytest.raises(typer.BadParameter):
        assert_command_parses("score", "model archive")
    with pytest.raises(AssertionError):
        assert_command_parses("audit", "DATA [--no-such-option N]")
