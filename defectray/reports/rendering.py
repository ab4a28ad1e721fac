"""Render report templates. Values are HTML-escaped, and a content security policy blocks all network requests."""

import base64
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from importlib import resources

import jinja2

from defectray import storage
from defectray.core.errors import InputError

_GENERATOR_TAG = b'<meta name="generator" content="defectray">'
_MAX_GENERATOR_TAG_OFFSET = 1000
_TEMPLATE_DIRECTORY = resources.files("defectray.reports") / "templates"
_SCRIPT_NAMES = ("gallery", "viewer", "label_store", "box_editor", "feedback", "threshold_slider", "main")
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("defectray.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {
    "format_count": lambda value: f"{value:,}",
    "format_percent": lambda value: "-" if value is None else f"{value:.1%}",
    "format_metric": lambda value: "-" if value is None else f"{value:.3f}",
    "format_identifier": lambda name: name.replace("_", " "),
    "log1p": math.log1p,
    "parse_date": date.fromisoformat,
}


@dataclass(frozen=True)
class LinePlot:
    """The input of the `line_plot` macro. `points` and `marker` are (x, y) fractions of the axis lengths."""

    points: list[tuple[float, float]]
    x_range: tuple[float, float]
    y_range: tuple[float, float]
    marker: tuple[float, float] | None = None


def resolve_page_location(output_directory: storage.Location) -> str:
    """Return the location of `index.html`. Raise `InputError` if it would overwrite a file that is not a report."""
    directory = storage.resolve_output(output_directory)
    if storage.is_file(directory):
        raise InputError(f"{directory} is a file. --out must be a directory.")
    location = storage.join(directory, "index.html")
    check_page_is_replaceable(location)
    return location


def check_page_is_replaceable(location: str) -> None:
    if storage.is_file(location) and _GENERATOR_TAG not in storage.read(location)[:_MAX_GENERATOR_TAG_OFFSET]:
        raise InputError(f"{location} is not a page that defectray wrote. Move it, or choose another --out.")


def write_page(location: str, template_name: str, **context: object) -> None:
    script = "".join((_TEMPLATE_DIRECTORY / f"{name}.js").read_text("utf-8") for name in _SCRIPT_NAMES)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = _ENVIRONMENT.get_template(template_name)
    html = template.render(script=script, script_hash=script_hash, now=datetime.now(UTC), **context)
    storage.write(location, html.encode(errors="backslashreplace"))


def build_line_plot(
    x_values: Sequence[float],
    y_values: Sequence[float],
    y_range: tuple[float, float] | None = None,
    marker: tuple[float, float] | None = None,
) -> LinePlot:
    x_range = (min(x_values), max(x_values))
    if y_range is None:
        y_range = (min(0, *y_values), max(y_values))
    points = [(_normalize(x, *x_range), _normalize(y, *y_range)) for x, y in zip(x_values, y_values, strict=True)]
    return LinePlot(points, x_range, y_range, marker)


def _normalize(value: float, minimum: float, maximum: float) -> float:
    return (value - minimum) / (maximum - minimum or 1)
