"""The schema of INSPECTION.yaml. No error message contains a value, because a misplaced one may be a secret."""

from collections.abc import Hashable
from typing import Annotated, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from defectray import storage
from defectray.core.errors import InputError

_MAX_FILE_BYTES = 1 << 20
_MAX_STATIONS = 200
_MAX_REPORTED_ERRORS = 10
_MERGE_TAG = "tag:yaml.org,2002:merge"
_NULL_TAG = "tag:yaml.org,2002:null"
_MESSAGE_BY_ERROR_TYPE = {
    "missing": "This key is required",
    "extra_forbidden": "Unknown key. Check its spelling and indentation",
    "model_type": "Input should be a mapping of keys to values",
}

type _Text = Annotated[str, Field(min_length=1)]
type _Area = Annotated[int, Field(ge=0)]
type _Globs = Annotated[list[_Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


class ClassSection(_Section):
    min_area: _Area | None = None
    threshold: float | None = None
    review_threshold: float | None = None
    decision: Literal["pass", "review", "reject"] | None = None


class RulesSection(_Section):
    ignore_mask: _Text | None = None
    min_area: _Area | None = None
    classes: dict[str, ClassSection] = {}


class StationSection(_Section):
    name: _Text
    glob: _Globs
    model: _Text
    rules: RulesSection | None = None
    product: _Text | None = None
    required: bool = True


class NotifySection(_Section):
    webhook_url_env: _Text


class InspectionFile(_Section):
    archive: _Text
    results: _Text
    stations: Annotated[list[StationSection], Field(min_length=1, max_length=_MAX_STATIONS)]
    exclude: _Globs = []
    report: _Text | None = None
    metrics: _Text | None = None
    notify: NotifySection | None = None
    path_pattern: _Text | None = None
    time_format: _Text | None = None
    time_zone: _Text | None = None


class _TextLoader(yaml.SafeLoader):
    """Reads scalars as text, so that the schema decides their types: `01` and `no` are valid names."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        """Refuse a repeated key, of which PyYAML would silently keep the last."""
        keys = set()
        for key_node, _ in node.value:
            if str(key_node.value) in keys:
                raise yaml.MarkedYAMLError(problem="this key appears twice", problem_mark=key_node.start_mark)
            keys.add(str(key_node.value))
        return super().construct_mapping(node, deep)


_TextLoader.yaml_implicit_resolvers = {
    character: [resolver for resolver in resolvers if resolver[0] in (_NULL_TAG, _MERGE_TAG)]
    for character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_content(location: str) -> bytes:
    if not storage.is_file(location):
        raise InputError(f"{location} does not exist. Pass the path of a YAML file.")
    content = storage.read(location)
    if len(content) > _MAX_FILE_BYTES:
        raise InputError(f"{location} has more than {_MAX_FILE_BYTES:,} bytes. Pass the path of a YAML file.")
    return content


def read_document(location: str) -> object:
    content = read_content(location)
    try:
        return yaml.load(content, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{location}{line} is not valid YAML: {error.problem}. Put globs and patterns in single quotes."
        ) from None
    except yaml.YAMLError, ValueError, RecursionError:
        raise InputError(f"{location} is not valid YAML in UTF-8.") from None


def validate_document[Schema: BaseModel](schema: type[Schema], document: object, location: str) -> Schema:
    """Raise `InputError` with the key of each fault."""
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        faults = [
            f"{_format_key(fault['loc'])}: {_MESSAGE_BY_ERROR_TYPE.get(fault['type'], fault['msg'])}."
            for fault in error.errors()[:_MAX_REPORTED_ERRORS]
        ]
        raise InputError(f"{location}: {' '.join(faults)}") from None


def _format_key(key_path: tuple[int | str, ...]) -> str:
    """Format ("stations", 0, "glob") as `stations[0].glob`."""
    key = ""
    for segment in key_path:
        if isinstance(segment, int):
            key += f"[{segment}]"
        else:
            key += ".(a URL)" if "://" in segment else f".{segment}"
    return key.removeprefix(".") or "the top level"
