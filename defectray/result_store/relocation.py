"""Keep one row per file when an archive is moved, or is passed through a symlink.

A move rewrites the paths in the data files and run records. Its journal lets the next run finish an interrupted move.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow.compute as pc
from pyarrow.dataset import field

from defectray import storage
from defectray.core.errors import InputError, StorageError
from defectray.result_store import integrity, layout
from defectray.result_store.archive.links import replace_directory
from defectray.result_store.archive.listing import contains_images
from defectray.result_store.database import open_database, query_data_files
from defectray.storage.entry import FileEntry, escape_path, unescape_path

_MAX_COMPARED_ARCHIVES = 20  # the most recently scored ones
_SAMPLE_SIZE = 16
_SELECT_SAMPLE = f"""
    SELECT path, arg_max(version, (run_id, scored_at)) FROM stored_rows GROUP BY path
    HAVING arg_max(status, (run_id, scored_at)) <> '{layout.DELETED}' ORDER BY hash(path) LIMIT {_SAMPLE_SIZE}
"""


class Move(NamedTuple):
    source: str
    destination: str


def list_archives(results_directory: str) -> list[str]:
    """Return the archive of each run without duplicates, the most recently scored first."""
    return list(dict.fromkeys(run.archive for run in layout.list_runs(results_directory)))


def resolve_archive(archive: str, known_archives: Sequence[str]) -> str:
    """Return the path of `archive` as earlier runs spelled it, which differs if either path has a symlink."""
    real_archive = storage.resolve_links(archive)
    for known_archive in sorted(known_archives, key=lambda known_archive: known_archive != archive):
        if path := replace_directory(real_archive, storage.resolve_links(known_archive), known_archive):
            return path
    return archive


def read_unfinished_move(results_directory: str) -> Move | None:
    location = layout.get_move_journal_location(results_directory)
    if not storage.is_file(location):
        return None
    content = storage.read(location)
    try:
        journal = json.loads(content)
        return Move(journal["source"], journal["destination"])
    except ValueError, KeyError, TypeError, RecursionError:
        raise InputError(
            f"{location} is damaged. Remove it, and run `defectray score` with --moved-from to finish the move."
        ) from None


def find_moves(
    results_directory: str, archive: str, known_archives: Sequence[str], moved_from: str | None, is_new_archive: bool
) -> list[Move]:
    """Return the moves that put the stored rows of the files in `archive` under their current paths."""
    is_known = any(_is_within(archive, known_archive) for known_archive in known_archives)
    if moved_from is not None:
        if _is_within(archive, moved_from) or _is_within(moved_from, archive):
            raise InputError(f"--moved-from {moved_from} overlaps {archive}. Pass the archive's previous location.")
        if any(_is_within(known_archive, moved_from) for known_archive in known_archives):
            return [Move(moved_from, archive)]
        if not is_known:  # otherwise an earlier run has made this move
            raise InputError(
                f"--moved-from {moved_from} is not an archive of {results_directory}. "
                f"Pass one of: {', '.join(known_archives[:_MAX_COMPARED_ARCHIVES])}."
            )

    moves = []
    unrelated_archives = []
    real_archive = storage.resolve_links(archive)
    for known_archive in known_archives:
        destination = replace_directory(storage.resolve_links(known_archive), real_archive, archive)
        if destination and destination != known_archive and not _is_within(destination, known_archive):
            moves.append(Move(known_archive, destination))
        elif not _is_within(known_archive, archive):
            unrelated_archives.append(known_archive)
    if not (is_known or is_new_archive):
        for known_archive in unrelated_archives[:_MAX_COMPARED_ARCHIVES]:
            if _has_moved(results_directory, known_archive, archive):
                return [*moves, Move(known_archive, archive)]
    return moves


def apply_move(results_directory: str, move: Move) -> None:
    """Idempotent. Each rewritten data file is verified before its source is removed."""
    journal_location = layout.get_move_journal_location(results_directory)
    journal = {"source": move.source, "destination": move.destination}
    storage.write(journal_location, json.dumps(journal).encode(), durable=True)
    visited_paths: set[str] = set()
    # A concurrent compaction can replace files, so list them until no new one appears.
    while entries := [entry for entry in layout.list_data_files(results_directory) if entry.path not in visited_paths]:
        for entry in entries:
            visited_paths |= {entry.path, _move_rows(results_directory, entry, move)}
    for run in layout.list_runs(results_directory):
        if archive := replace_directory(run.archive, move.source, move.destination):
            layout.record_run(results_directory, replace(run, archive=archive))
    storage.remove_files([journal_location])


def _move_rows(results_directory: str, data_file: FileEntry, move: Move) -> str:
    """Return the location of the file that holds the rows afterwards."""
    table = integrity.read_data_file(data_file.path)
    if table is None:
        return data_file.path
    source_prefix = escape_path(storage.join(move.source, ""))
    is_moved = pc.starts_with(table["path"], source_prefix)
    if not pc.any(is_moved).as_py():
        return data_file.path
    destination_prefix = escape_path(storage.join(move.destination, ""))
    moved_paths = pc.utf8_replace_slice(table["path"], 0, len(source_prefix), destination_prefix)
    paths = pc.if_else(is_moved, moved_paths, table["path"])
    table = table.set_column(table.schema.get_field_index("path"), "path", paths)
    return layout.replace_data_files(results_directory, [data_file], table.sort_by("path"))


def _has_moved(results_directory: str, known_archive: str, archive: str) -> bool:
    """Look up a sample of the files of `known_archive` in `archive`. Raise `InputError` if the result is ambiguous."""
    prefix = escape_path(storage.join(known_archive, ""))
    with open_database() as database:
        sample = query_data_files(
            results_directory,
            database,
            lambda: database.execute(_SELECT_SAMPLE).fetchall(),
            row_filter=(field("path") >= prefix) & (field("path") < f"{prefix}\U0010ffff"),
        )
    matches = [
        (entry, version)
        for path, version in sample
        if (entry := _find_file(storage.join(archive, unescape_path(path.removeprefix(prefix)))))
    ]
    has_same_versions = 2 * sum(entry.version == version for entry, version in matches) > len(matches)
    if has_same_versions and not _may_contain_images(known_archive):
        return True
    # A local version starts with the file size. One common size is no evidence: uncompressed images all have it.
    equal_sizes = [entry.size for entry, version in matches if version.startswith(f"{entry.size}-")]
    if has_same_versions or (2 * len(equal_sizes) > len(matches) and len(set(equal_sizes)) > 1):
        raise InputError(
            f"{archive} looks like a copy of {known_archive}, whose files already have rows in {results_directory}. "
            f"If it replaces that archive, pass --moved-from {known_archive}. "
            "If its files need rows of their own, pass --new-archive."
        )
    return False


def _find_file(location: str) -> FileEntry | None:
    entries = (entry for page in storage.list_level(location) for entry in page.files)
    return next((entry for entry in entries if entry.path == location), None)


def _may_contain_images(directory: str) -> bool:
    try:
        return contains_images(directory)
    except StorageError:
        return True


def _is_within(path: str, directory: str) -> bool:
    return replace_directory(path, directory, directory) is not None
