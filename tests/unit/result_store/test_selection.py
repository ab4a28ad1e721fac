"""Pattern validation and listing coverage. The integration tests cover pattern matching on both backends."""

import pytest

from defectray.core.errors import InputError
from defectray.result_store.archive.key_ranges import plan_key_ranges
from defectray.result_store.archive.listing import Listing
from defectray.result_store.archive.selection import Selection


@pytest.mark.parametrize("glob", ["", "/elsewhere", "../up", "s3://other/x"])
def test_glob_outside_the_archive_is_rejected(glob):
    with pytest.raises(InputError, match="is not a path below /archive/"):
        Selection("/archive", globs=[glob])


def test_invalid_glob_is_rejected():
    with pytest.raises(InputError, match="is not a valid glob"):
        Selection("/archive", globs=["[9-0]"])


def test_listing_does_not_cover_paths_below_a_dangling_symlink(tmp_path):
    (tmp_path / "disk").symlink_to(tmp_path / "unmounted")
    (tmp_path / "kept.png").touch()
    selection = Selection(str(tmp_path))
    (key_range,) = plan_key_ranges(selection, 1)
    listing = Listing(key_range, selection)

    list(listing)

    assert listing.confirm_deletion(f"{tmp_path}/deleted/a.png")
    assert not listing.confirm_deletion(f"{tmp_path}/disk/a.png")
