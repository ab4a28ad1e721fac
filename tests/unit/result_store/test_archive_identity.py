"""One row per file through symlinks, moves and unusual names, and no deletion for an unmounted directory."""

import os
import shutil

import pytest

from defectray import storage
from defectray.core.errors import InputError, UnreadableError
from defectray.distributed.scoring.file_processing import ScoringResult
from defectray.distributed.scoring.pending import BatchMetadata, ScoringRequest, find_pending
from defectray.distributed.scoring.result_writer import write_results
from defectray.result_store import layout, relocation
from defectray.result_store.archive.key_ranges import plan_key_ranges
from defectray.result_store.archive.selection import Selection
from defectray.storage.entry import FileEntry
from store_helpers import assert_documented_view_matches, read_current_rows, start_run

NAMES = ["day-1/a.png", "day-1/b.png", "day-2/deep/c.png"]


@pytest.fixture
def archive(tmp_path):
    for index, name in enumerate(NAMES):
        storage.write(f"{tmp_path}/archive/{name}", b"x" * (index + 1))
    return tmp_path / "archive"


@pytest.fixture
def results(tmp_path):
    return str(tmp_path / "results")


def write_failures(results, run, entries):
    scoring_results = [ScoringResult(entry, "test", error=UnreadableError("corrupt", "test")) for entry in entries]
    write_results(results, [run], scoring_results, BatchMetadata(0, "listing"))


def simulate_run(results, archive, prefixes=(), moved_from=None, is_new_archive=False, confirm_deletions=False):
    """Return the listing's totals."""
    known_archives = relocation.list_archives(results)
    directory = relocation.resolve_archive(str(archive), known_archives)
    selection = Selection(str(archive), prefixes).resolve_links(directory)
    for move in relocation.find_moves(results, directory, known_archives, moved_from, is_new_archive):
        relocation.apply_move(results, move)
    run = start_run(results, "model", directory, selection=selection.to_record())
    request = ScoringRequest(results, [run], selection, False, False, confirm_deletions)
    for indexed_range in enumerate(plan_key_ranges(selection, 1)):
        for entries, metadata in find_pending(request, layout.list_data_files(results), 1, indexed_range):  # noqa: B007
            write_failures(results, run, entries)
    return metadata.listing_counts


def read_paths(results, tmp_path):
    return [row["path"] for row in read_current_rows(results, tmp_path)]


def build_paths(archive, names=NAMES):
    return [f"{archive}/{name}" for name in names]


@pytest.mark.parametrize("is_link_first", [False, True])
def test_archive_through_a_symlink_is_not_scored_again(archive, results, tmp_path, is_link_first):
    link = tmp_path / "link"
    link.symlink_to(archive)
    first_path, second_path = (link, archive) if is_link_first else (archive, link)
    simulate_run(results, first_path)

    assert simulate_run(results, second_path).pending == 0
    assert simulate_run(results, second_path / "day-1").pending == 0
    assert read_paths(results, tmp_path) == build_paths(first_path)


def test_subdirectory_scored_through_a_symlink_joins_the_archive(archive, results, tmp_path):
    (tmp_path / "link").symlink_to(archive / "day-1")
    simulate_run(results, tmp_path / "link")

    assert simulate_run(results, archive).pending == 1
    assert read_paths(results, tmp_path) == build_paths(archive)


def test_links_inside_the_archive_add_no_rows(archive, results, tmp_path):
    storage.write(f"{tmp_path}/disk/sub/d.png", b"x")
    (archive / "latest").symlink_to("day-1")
    (archive / "last.png").symlink_to(archive / "latest/b.png")
    (archive / "day-3").symlink_to(tmp_path / "disk")
    (archive / "mirror").symlink_to(tmp_path / "disk")
    (archive / "current").symlink_to("day-3")
    (archive / "alias").symlink_to("day-3/sub")

    assert simulate_run(results, archive, prefixes=["latest/"]).pending == 2
    assert simulate_run(results, archive).pending == 2
    assert simulate_run(results, archive, prefixes=["latest"]).pending == 0
    assert read_paths(results, tmp_path) == build_paths(archive, [*NAMES, "day-3/sub/d.png"])


def test_moved_archive_keeps_its_rows(archive, results, tmp_path):
    simulate_run(results, archive)
    moved_archive = archive.rename(tmp_path / "moved")

    assert simulate_run(results, moved_archive, prefixes=["day-1/"]).pending == 0
    assert read_paths(results, tmp_path) == build_paths(moved_archive)
    assert_documented_view_matches(results, tmp_path)

    moved_archive.rename(archive)
    assert simulate_run(results, archive).pending == 0
    assert read_paths(results, tmp_path) == build_paths(archive)


@pytest.mark.parametrize("copy_function", [shutil.copy2, shutil.copy])
@pytest.mark.parametrize("is_new_archive", [False, True])
def test_copy_is_refused_until_the_user_decides(archive, results, tmp_path, copy_function, is_new_archive):
    for name in NAMES:
        os.utime(archive / name, (1, 1))
    simulate_run(results, archive)
    copy = shutil.copytree(archive, tmp_path / "copy", copy_function=copy_function)

    with pytest.raises(InputError, match=f"--moved-from {archive}.*--new-archive"):
        simulate_run(results, copy)

    simulate_run(results, copy, moved_from=None if is_new_archive else str(archive), is_new_archive=is_new_archive)
    assert read_paths(results, tmp_path) == (build_paths(archive) if is_new_archive else []) + build_paths(copy)


def test_another_archive_with_the_same_names_is_not_a_move(archive, results, tmp_path):
    simulate_run(results, archive)
    shutil.rmtree(archive)
    for name in NAMES:
        storage.write(f"{tmp_path}/other/{name}", b"other content")

    assert simulate_run(results, tmp_path / "other").pending == 3
    assert len(read_paths(results, tmp_path)) == 6


def test_interrupted_move_is_refused_by_readers_and_can_be_resumed(archive, results, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    simulate_run(results, archive)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(storage, "remove_files", interrupt)
        relocation.apply_move(results, relocation.Move(str(archive), "/moved"))

    with pytest.raises(InputError, match="being moved"):
        read_paths(results, tmp_path)
    relocation.apply_move(results, relocation.read_unfinished_move(results))
    assert read_paths(results, tmp_path) == build_paths("/moved")


def test_damaged_move_journal_is_named(results):
    storage.write(layout.get_move_journal_location(results), b"[" * 1_000_000)

    with pytest.raises(InputError, match=r"_move\.json is damaged"):
        relocation.read_unfinished_move(results)


def test_emptied_directory_keeps_its_rows_until_confirmed(archive, results, tmp_path):
    simulate_run(results, archive)
    shutil.rmtree(archive / "day-2/deep")

    for _ in range(2):
        assert simulate_run(results, archive).empty_directories == {f"{archive}/day-2"}
        assert read_paths(results, tmp_path) == build_paths(archive)

    assert simulate_run(results, archive, confirm_deletions=True).counts[0]["deleted"] == 1
    assert simulate_run(results, archive).empty_directories == set()
    assert read_paths(results, tmp_path) == build_paths(archive, NAMES[:2])


def test_names_that_are_not_utf8_get_a_row_each(archive, results, tmp_path):
    directory = archive / os.fsdecode(b"caf\xe9")
    for name in (os.fsdecode(b"\xe9.png"), os.fsdecode(b"\xe8.png"), "\\udce9.png"):
        storage.write(f"{directory}/{name}", b"x")

    assert simulate_run(results, archive, prefixes=[f"{directory.name}/"]).pending == 3
    start_run(results, "other", str(archive), selection=Selection(str(archive), ["day"]).to_record())
    assert [row["status"] for row in read_current_rows(results, tmp_path)] == ["corrupt"] * 3

    (directory / "\\udce9.png").unlink()
    counts = simulate_run(results, archive, prefixes=[f"{directory.name}/"])
    assert (counts.pending, counts.counts[0]["deleted"]) == (0, 1)


def test_extreme_modification_times_get_a_row(results, tmp_path):
    times = [-1e12, -86_400.0, 910_692_730_085.0]
    entries = [FileEntry(f"/archive/{index}.png", 1, time, "1") for index, time in enumerate(times)]

    write_failures(results, start_run(results, "model"), entries)

    rows = read_current_rows(results, tmp_path)
    assert [row["captured_at"] and row["captured_at"].year for row in rows] == [None, 1969, None]
