"""Selecting, partitioning and listing an archive, on disk and on S3."""

import random

import pytest

from defectray import storage
from defectray.result_store.archive.key_ranges import plan_key_ranges
from defectray.result_store.archive.listing import Listing
from defectray.result_store.archive.selection import Selection
from defectray.storage import s3
from faulty_s3 import run_faulty_s3_proxy

FILE_NAMES = [
    "top.png",
    "day-1/a.png",
    "day-1/thumbs/a.jpg",
    "day-1.png",
    "day-10/a.png",
    "day-2/[x] +%20&<é>.png",
    "line-a/2027-01-01/a.png",
    "line-a/2027-01-02/a.png",
    "line-b/2027-01-02/cam/a.jpg",
]


def write_files(directory, names):
    for name in names:
        storage.write(f"{directory}/{name}", b"x")


def list_selected_names(selection, range_count=1):
    """Return the sorted relative paths of all key ranges, and assert that each path is inside its range."""
    paths = []
    for key_range in plan_key_ranges(selection, range_count):
        range_paths = [entry.path for page in Listing(key_range, selection) for entry in page]
        assert all(key_range.start <= path < key_range.end for path in range_paths)
        paths += range_paths
    return sorted(path.removeprefix(selection.archive_prefix) for path in paths)


@pytest.mark.parametrize(
    ("patterns", "expected_indices"),
    [
        ({}, range(9)),
        ({"prefixes": ["day-1"]}, [1, 2, 3, 4]),
        ({"prefixes": ["day-1/", "day-1/th", "./day-2/[x]"]}, [1, 2, 5]),
        ({"globs": ["day-1"]}, [1, 2]),
        ({"globs": ["day-?/"]}, [1, 2, 5]),
        ({"globs": ["day-[!1]", "top.png"]}, [0, 5]),
        ({"globs": ["line-*\\2027-01-0[2-9]"]}, [7, 8]),
        ({"globs": ["*.jpg"]}, [2, 8]),
        ({"globs": ["**/2027-01-02/*.png"]}, [7]),
        ({"globs": ["nothing*"]}, []),
        ({"excludes": ["**/thumbs", "line-*"]}, [0, 1, 3, 4, 5]),
    ],
)
def test_patterns_select_the_expected_files(directory, patterns, expected_indices):
    write_files(directory, FILE_NAMES)

    names = list_selected_names(Selection(directory, **patterns))

    assert names == sorted(FILE_NAMES[index] for index in expected_indices)


@pytest.mark.parametrize("seed", range(3))
def test_key_ranges_are_contiguous_and_contain_every_file_once(directory, seed, monkeypatch):
    monkeypatch.setattr(s3, "_PAGE_SIZE", 3 + seed)
    rng = random.Random(seed)
    segments = ["a", "a-b", "a b", "a0", "é", "z"]  # " " and "-" sort before "/", and "0" after it
    names = {"/".join(rng.choices(segments, k=rng.randint(1, 4))) + ".png" for _ in range(60)}
    write_files(directory, names)

    listed_paths = [entry.path for page in storage.list_recursive(f"{directory}/a") for entry in page]
    assert sorted(listed_paths) == sorted(f"{directory}/{name}" for name in names if name.startswith("a"))

    selection = Selection(directory)
    for range_count in (1, 2, 3, 50):
        assert list_selected_names(selection, range_count) == sorted(names)
        key_ranges = plan_key_ranges(selection, range_count)
        expected_starts = [selection.archive_prefix, *(key_range.end for key_range in key_ranges[:-1])]
        assert [key_range.start for key_range in key_ranges] == expected_starts


def test_directories_that_cannot_match_the_glob_are_not_listed(bucket, monkeypatch):
    archive = f"{bucket}/pruned"
    write_files(archive, FILE_NAMES)

    with run_faulty_s3_proxy() as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        names = list_selected_names(Selection(archive, globs=["line-*/2027-01-02"]))

    assert len(names) == 2
    assert not [request for request in proxy.fetched_paths if "2027-01-01" in request or "day" in request]
