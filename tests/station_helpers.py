"""Run the scoring job's real stages in this process, without Ray."""

from contextlib import nullcontext
from types import SimpleNamespace

import yaml

from defectray.distributed import executor, ray_compat
from defectray.distributed.jobs import scoring, scoring_run
from defectray.distributed.scoring import file_processing, stages


def replace_ray(monkeypatch):
    """Return the list that collects the path of each fetched image."""

    def map_batches(batches, batch_function, **_):
        return (output for batch in batches for output in batch_function(batch))

    replacements = {
        "create_dataset": list,
        "map_on_tasks": map_batches,
        "map_on_actors": lambda batches, create_function: map_batches(batches, create_function()),
        "iterate_results": iter,
        "put_object": lambda value: value,
        "get_object": lambda value: value,
        "run_task": lambda function, *arguments: function(*arguments),
        "run_tasks": lambda function, arguments: list(map(function, arguments)),
    }
    for name, function in replacements.items():
        monkeypatch.setattr(executor, name, function)
    for name in ("get_cluster_value", "put_cluster_value", "delete_cluster_value"):
        monkeypatch.setattr(ray_compat, name, lambda *_: None)
    for module in (scoring, stages):
        monkeypatch.setattr(module, "get_capacity", lambda resource: SimpleNamespace(total=int(resource == "CPU")))
    monkeypatch.setattr(stages, "require_resources", lambda _: None)
    monkeypatch.setattr(scoring_run, "ray_session", nullcontext)

    fetched_paths = []
    read_image_bytes = file_processing.read_image_bytes

    def record_fetch(path):
        fetched_paths.append(path)
        return read_image_bytes(path)

    monkeypatch.setattr(file_processing, "read_image_bytes", record_fetch)
    return fetched_paths


def write_inspection(directory, stations, **keys):
    path = directory / "inspection.yaml"
    path.write_text(yaml.safe_dump({"archive": "archive", "results": "results", "stations": stations, **keys}))
    return path
