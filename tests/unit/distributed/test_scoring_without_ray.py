"""A local run that has nothing to score starts no Ray."""

import shutil
from contextlib import nullcontext

import pytest

import defectray
from defectray.distributed.jobs import scoring_run
from station_helpers import replace_ray
from store_helpers import read_current_rows
from stored_files import ARCHIVE_DIRECTORY, STORED_DIRECTORY


@pytest.fixture
def score(tmp_path, monkeypatch):
    """Return a function that scores `tmp_path / "archive"`, and returns the summary and whether Ray was requested."""
    replace_ray(monkeypatch)
    sessions = []
    monkeypatch.setattr(scoring_run, "ray_session", lambda: nullcontext(sessions.append(True)))
    monkeypatch.setattr(scoring_run, "would_start_embedded_ray", lambda: True)
    (tmp_path / "archive").mkdir()
    for name in ("a.png", "b.png", "c.png"):
        shutil.copy(ARCHIVE_DIRECTORY / "pit-gray.png", tmp_path / "archive" / name)

    def score(**options):
        sessions.clear()
        summary = defectray.score(STORED_DIRECTORY / "model-3", tmp_path / "archive", tmp_path / "results", **options)
        return summary, bool(sessions)

    assert score()[1]
    return score


def test_deletion_is_recorded_without_ray(score, tmp_path):
    (tmp_path / "archive/a.png").unlink()
    for dry_run in (True, False):
        summary, uses_ray = score(dry_run=dry_run)
        assert (summary.already_scored, summary.deleted, uses_ray) == (2, 1, False)
    assert len(read_current_rows(tmp_path / "results", tmp_path)) == 2


def test_new_file_starts_ray_and_every_change_is_counted_once(score, tmp_path):
    (tmp_path / "archive/a.png").unlink()
    shutil.copy(ARCHIVE_DIRECTORY / "good-gray.png", tmp_path / "archive/d.png")
    summary, uses_ray = score()
    assert (summary.statuses, summary.already_scored, summary.deleted, uses_ray) == ({"ok": 1}, 2, 1, True)
