import pytest

from defectray.core.errors import InputError
from defectray.synthesis import balance_record

RECORD = balance_record.build_record([], {}, "poisson", None, seed=0)


def test_version_1_record_matches_only_the_same_run(tmp_path):
    balance_record.write_record(str(tmp_path), RECORD | {"format_version": 1})
    balance_record.check_stored_record(str(tmp_path), RECORD)
    assert balance_record.read_blend_counts(str(tmp_path)) == {}
    with pytest.raises(InputError, match="already holds other files"):
        balance_record.check_stored_record(str(tmp_path), RECORD | {"seed": 1})


@pytest.mark.parametrize("data", [b'{"seed":', b"\xff", b"[" * 100_000], ids=["truncated", "binary", "nested"])
def test_invalid_json_error_names_the_file(tmp_path, data):
    (tmp_path / "balance.json").write_bytes(data)
    with pytest.raises(InputError, match=r"balance\.json is not valid JSON"):
        balance_record.check_stored_record(str(tmp_path), RECORD)
