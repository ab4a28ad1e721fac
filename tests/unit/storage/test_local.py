"""Local paths, on POSIX and on Windows, and listings of unusual trees."""

import errno
import ntpath
import os
import random

import pytest

from defectray import storage
from defectray.core.errors import StorageError, StorageOutageError
from defectray.storage import local, locations
from defectray.storage.entry import FileEntry, ListingPage, escape_path, unescape_path


@pytest.mark.parametrize(
    ("path", "base", "expected"),
    [
        ("C:\\archive\\day-1\\", None, "C:/archive/day-1"),
        ("\\\\server\\share\\archive", None, "//server/share/archive"),
        ("..\\images\\a.png", "C:/data/labels", "C:/data/images/a.png"),
        ("a.png", "C:", "C:/a.png"),  # the parent of C:/labels.csv
        ("D:\\a.png", "C:/data", "D:/a.png"),
        ("D:\\a.png", "s3://plant/data", "D:/a.png"),
        ("images/a.png", "s3://plant/data", "s3://plant/data/images/a.png"),
    ],
)
def test_windows_paths_are_resolved_with_slashes(monkeypatch, path, base, expected):
    monkeypatch.setattr(locations, "native_path", ntpath)

    assert storage.resolve(path, base) == expected


@pytest.mark.parametrize(
    ("path", "base", "expected"),
    [
        ("./a.png", "s3://plant//data", "s3://plant//data/a.png"),
        ("../../a.png", "s3://plant/x/../data/labels", "s3://plant/x/../a.png"),
        ("day//./a.png", "s3://plant/data", "s3://plant/data/day//./a.png"),
        ("/mnt/a.png", "s3://plant/data", "/mnt/a.png"),
        ("a\\b.png", "/", "/a\\b.png"),
    ],
)
def test_only_leading_dot_segments_of_a_key_are_resolved(path, base, expected):
    assert storage.resolve(path, base) == expected


@pytest.mark.parametrize("supports_descriptors", [True, False])
def test_listing_marks_links_and_skips_cycles(tmp_path, monkeypatch, supports_descriptors):
    monkeypatch.setattr(local, "_SUPPORTS_DIRECTORY_DESCRIPTORS", supports_descriptors)
    storage.write(f"{tmp_path}/day/a.png", b"pixels")
    (tmp_path / "latest.png").symlink_to("day/a.png")
    (tmp_path / "day/cycle").symlink_to(tmp_path)

    entries = list(storage.list_files(str(tmp_path)))

    assert {entry.path: entry.is_symlink for entry in entries} == {
        f"{tmp_path}/day/a.png": False,
        f"{tmp_path}/latest.png": True,
    }
    assert len({storage.resolve_links(entry.path) for entry in entries}) == 1


def test_tree_deeper_than_the_recursion_limit_is_listed(monkeypatch):
    deepest_directory = "/d" * 2000 + "/"
    entry = FileEntry(f"{deepest_directory}a.png", 1, 0.0, "1")

    def list_subtree(prefix):
        return [ListingPage([entry], []) if prefix == deepest_directory else ListingPage([], [f"{prefix}d/"])]

    monkeypatch.setattr(local, "list_subtree", list_subtree)

    assert list(storage.list_files("/")) == [entry]


def test_path_over_4096_bytes_is_listed_and_read(tmp_path, monkeypatch):
    name = "d" * 250
    depth = 20
    root = f"{tmp_path}/archive"
    os.mkdir(root)
    monkeypatch.chdir(root)
    for _ in range(depth):
        os.mkdir(name)
        os.chdir(name)
    with open("a.png", "wb") as file:
        file.write(b"pixels")
    os.symlink("..", "cycle")
    os.chdir(tmp_path)

    [entry] = storage.list_files(root)

    assert entry.path == storage.join(root, *[name] * depth, "a.png")
    assert entry.size == 6
    assert storage.read(entry.path) == b"pixels"


def test_escaped_paths_are_valid_utf8_and_reversible():
    rng = random.Random(0)
    tokens = ["\\", "\udce9", "\ud800", "udce9", "u005c", "é", "/", "a"]
    for _ in range(2000):
        path = "".join(rng.choices(tokens, k=rng.randint(1, 6)))
        assert unescape_path(escape_path(path).encode().decode()) == path
    assert escape_path("caf\udce9\\a.png") == "caf\\udce9\\a.png"  # as in the rows of earlier releases


@pytest.mark.parametrize("function", [storage.read, storage.is_file])
def test_failed_mount_is_an_outage(tmp_path, monkeypatch, function):
    def raise_stale_handle(path, *arguments):
        raise OSError(errno.ESTALE, "Stale file handle", path)

    with monkeypatch.context() as patch, pytest.raises(StorageOutageError, match="Stale file handle"):
        patch.setattr(os, "open", raise_stale_handle)
        patch.setattr(os, "stat", raise_stale_handle)
        function(f"{tmp_path}/a.png")


def test_wrong_path_is_not_an_outage(tmp_path):
    with pytest.raises(StorageError, match="Is a directory") as error_info:
        storage.read(str(tmp_path))

    assert type(error_info.value) is StorageError
