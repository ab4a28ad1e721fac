"""Read and write tables. CSV cells that a spreadsheet would evaluate as formulas are escaped with an apostrophe."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence

from defectray import storage
from defectray.core.errors import InputError

FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")
_DELIMITERS = ",;\t|"
_DELIMITER_SAMPLE_LENGTH = 4096
_MAX_CELL_LENGTH = 2**31 - 1  # run-length masks exceed the default limit of the csv module

type NumberedRow = tuple[int, list[str]]  # the line number and the stripped cells


def write_csv(location: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with storage.open_atomic(location) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file))
        writer.writerow(map(_format_cell, header))
        writer.writerows(map(_format_cell, row) for row in rows)


def read_text(location: str) -> str:
    try:
        return storage.read(location).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{location} is not UTF-8 text. Save it as 'CSV UTF-8', or as UTF-8 text.") from None


def read_candidate_tables(location: str) -> Iterator[Iterator[NumberedRow]]:
    """Yield one row iterator per candidate delimiter, the most frequent first. A Parquet file yields only one."""
    if location.lower().endswith(".parquet"):
        yield _parse_parquet(storage.read(location), location)
        return
    text = read_text(location)
    sample = text[:_DELIMITER_SAMPLE_LENGTH]
    for delimiter in sorted(_DELIMITERS, key=sample.count, reverse=True):
        yield _parse_csv(text, delimiter, location)


def _parse_csv(text: str, delimiter: str, location: str) -> Iterator[NumberedRow]:
    """Yield the rows that are not blank."""
    csv.field_size_limit(_MAX_CELL_LENGTH)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(delimiter in cell.partition("\n")[2] for cell in row[:2]):
                raise csv.Error("a quote is not closed, so its cell includes the following rows")
            cells = [_unescape_formula(cell.strip()) for cell in row]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{location}, line {reader.line_num}: {error}. Check the quotes in it.") from None


def _parse_parquet(data: bytes, location: str) -> Iterator[NumberedRow]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.read_table(pa.BufferReader(data))
    except pa.ArrowException:
        raise InputError(f"{location} is not a readable Parquet file. Write it again.") from None
    yield 0, table.column_names
    columns = [column.to_pylist() for column in table.columns]
    for row_number, row in enumerate(zip(*columns, strict=True), start=1):
        yield row_number, ["" if value is None else str(value).strip() for value in row]


def _format_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and FORMULA_PATTERN.match(value):
        return "'" + value
    return value


def _unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if FORMULA_PATTERN.match(cell) else cell
