"""Access to the files in tests/stored/, which released versions wrote."""

import json
import os
import shutil
from pathlib import Path

import onnx
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

STORED_DIRECTORY = Path(__file__).with_name("stored")
ARCHIVE_DIRECTORY = STORED_DIRECTORY / "archive"
OUTPUTS_DIRECTORY = STORED_DIRECTORY / "outputs-1"
MODEL_NAMES = ("model-1", "model-2", "model-3")
# Each results store, and the model that scored it.
STORE_MODELS = {"results-1": "model-1", "results-2": "model-2", "results-2-path-pattern": "model-3"}

_STORED_ARCHIVE_PATH = "/srv/archive"
_STORED_MTIME = 1767225600  # 2026-01-01 00:00 UTC; a local file's version is its size and mtime
# JSON objects that are keyed by data, such as class names or statuses.
_MAPPING_KEYS = {"classes", "cross_fitted_scores", "kinds", "labels", "per_class", "statuses", "unlisted"}


def read_json(path):
    return json.loads(Path(path).read_text())


def read_expected_predictions(model_name):
    return read_json(STORED_DIRECTORY / "expected" / f"{model_name}.json")


def read_expected_rows(store_name):
    return pq.read_table(STORED_DIRECTORY / "expected" / f"{store_name}.parquet").to_pylist()


def list_key_paths(value, prefix=""):
    """Return the dotted path of every key in a JSON value, with `*` for keys that are data."""
    paths = set()
    if isinstance(value, list):
        for element in value:
            paths |= list_key_paths(element, prefix)
    elif isinstance(value, dict):
        is_mapping = prefix.rpartition(".")[2] in _MAPPING_KEYS
        for key, child in value.items():
            path = f"{prefix}.{'*' if is_mapping else key}"
            paths |= list_key_paths(child, path)
            if not is_mapping:
                paths.add(path)
    return paths


def describe_onnx_interface(path):
    model = onnx.load(path)
    return {
        "metadata": {entry.key: entry.value for entry in model.metadata_props},
        "inputs": [_describe_tensor(value) for value in model.graph.input],
        "outputs": [_describe_tensor(value) for value in model.graph.output],
    }


def _describe_tensor(value):
    """Dynamic dimensions are None."""
    tensor_type = value.type.tensor_type
    return {
        "name": value.name,
        "dtype": onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type).name,
        "shape": [dimension.dim_value or None for dimension in tensor_type.shape.dim],
    }


def copy_store_with_archive(store_name, directory):
    """Copy a store and its archive into `directory`, and rewrite the store's paths to that archive."""
    archive = shutil.copytree(ARCHIVE_DIRECTORY, directory / "archive")
    for image_path in archive.iterdir():
        os.utime(image_path, (_STORED_MTIME, _STORED_MTIME))
    store = shutil.copytree(STORED_DIRECTORY / store_name, directory / "results")
    for record_path in store.glob("_runs/*.json"):
        record_path.write_text(json.dumps(read_json(record_path) | {"archive": str(archive)}))
    for data_path in store.glob("scores/*/*.parquet"):
        table = pq.read_table(data_path)
        columns = {name: table[name] for name in table.column_names}
        columns["path"] = pc.replace_substring(table["path"], _STORED_ARCHIVE_PATH, str(archive))
        pq.write_table(pa.table(columns, schema=table.schema), data_path)
    return store, archive
