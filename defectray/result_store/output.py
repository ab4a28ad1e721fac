"""Export the rows of a query to a CSV or Parquet file."""

import shutil
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq

from defectray import storage
from defectray.core.errors import InputError
from defectray.result_store.database import Database
from defectray.result_store.layout import get_scores_directory
from defectray.storage import tables

_MAX_HEADER_BYTES = 4096
# The leading columns of the tables of `results` and `compare`, per image and per part, in every release.
_LEADING_COLUMNS = (
    "path,status,score,is_defect,label,regions,model_id,runtime,captured_at,scored_at,threshold,width,height,detail",
    "part,images,defective_images,unscored_images,score,is_defect,label,worst_path,captured_at,model_id,threshold",
    "path,change,old_label,new_label,old_score,new_score,old_is_defect,new_is_defect,captured_at,regions",
    "part,change,old_label,new_label,old_score,new_score,old_is_defect,new_is_defect,captured_at,images,worst_path",
)
_TRAILING_COLUMNS = {
    "part",
    "decision",
    "old_decision",
    "new_decision",
    "suspected_label",
    "suspected_regions",
    "review_threshold",
    "review_images",
    "pending_images",
    "station",
    "rule",
    "missing_stations",
}


def resolve_table_location(output_file: storage.Location, results_directory: str) -> str:
    location = storage.resolve_output(output_file)
    if not location.lower().endswith((".csv", ".parquet")):
        raise InputError(f"{location} has an unsupported extension. Use .csv or .parquet.")
    scores_directory = get_scores_directory(results_directory)
    if location.startswith(f"{scores_directory}/"):
        raise InputError(f"{location} would be read as a data file. Write it outside {scores_directory}.")
    if storage.is_file(location) and not _is_replaceable(location):
        raise InputError(
            f"{location} exists, and is not a table of `results` or `compare`. Pass another --out, or remove the file."
        )
    return location


def export_query(database: Database, query: str, location: str) -> None:
    relation = database.sql(query)
    with tempfile.TemporaryDirectory() as temporary_directory:
        temporary_path = f"{temporary_directory}/rows"
        if location.lower().endswith(".csv"):
            columns = ", ".join(
                f'{_build_cell_sql(name, column_type.id)} AS "{name}"'
                for name, column_type in zip(relation.columns, relation.types, strict=True)
            )
            statement = rf"COPY (SELECT {columns} FROM ({query})) TO ? (FORMAT csv, NEW_LINE '\r\n')"
            database.execute(statement, [temporary_path])
        else:
            relation.to_parquet(temporary_path)
        with open(temporary_path, "rb") as source, storage.open_atomic(location) as destination:
            shutil.copyfileobj(source, destination)


def _is_replaceable(location: str) -> bool:
    """Return whether the file is empty or has the columns of an exported table, with none added by the user."""
    filesystem, path = storage.get_arrow_filesystem(location)
    with filesystem.open_input_file(path) as file:
        if file.size() == 0:
            return True
        if location.lower().endswith(".csv"):
            header = file.read(_MAX_HEADER_BYTES).splitlines()[0]
            column_names = header.decode("utf-8", errors="replace").split(",")
        else:
            try:
                column_names = pq.read_schema(file).names
            except pa.ArrowInvalid:
                return False
    while column_names and column_names[-1] in _TRAILING_COLUMNS:
        column_names.pop()
    return ",".join(column_names) in _LEADING_COLUMNS


def _build_cell_sql(column_name: str, type_id: str) -> str:
    """Return the SQL that formats a column as `tables.write_csv` does, so that no row passes through Python."""
    column = f'"{column_name}"'
    match type_id:
        case "varchar":
            formula_pattern = tables.FORMULA_PATTERN.pattern.replace("'", "''")
            return f"if(regexp_matches({column}, '^{formula_pattern}'), '''' || {column}, {column})"
        case "list":
            return f"to_json({column})"
        case "timestamp with time zone":
            return f"strftime({column}::TIMESTAMP, '%Y-%m-%d %H:%M:%S.%f+00:00')"
        case _:
            return column
