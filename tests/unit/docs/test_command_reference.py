"""docs/commands.md matches the Typer app."""

import runpy

from support import ROOT


def test_command_reference_is_current():
    reference = runpy.run_path(str(ROOT / "docs/generate_commands.py"))["render_reference"]()
    assert "`defectray score MODEL ARCHIVE --out RESULTS [OPTIONS]`" in reference
    assert (ROOT / "docs/commands.md").read_text(encoding="utf-8") == reference, "Run `make docs`."
