"""Extract a label or a part id from an image path with a user-supplied regular expression."""

import re
from collections.abc import Callable

from defectray.core.errors import InputError


def compile_path_pattern(option: str, pattern: str, group_name: str) -> Callable[[str], str]:
    """Return a function that extracts text from a path. `option` names the pattern in error messages.

    The text is the capture group `group_name` if `pattern` defines it, else all groups joined, else the whole match.
    """
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(f"{option} '{pattern}' is not a valid regular expression: {error}. Correct it.") from None

    def extract_text(path: str) -> str:
        match = _search_shortest_suffix(regex, path)
        text = _get_captured_text(match, group_name) if match else None
        if not text:
            raise InputError(f"{option} does not match {path}. Change '{pattern}' to match every image path.")
        return text

    return extract_text


def _search_shortest_suffix(regex: re.Pattern[str], path: str) -> re.Match[str] | None:
    """Search from the file name upward, because directories above the dataset may match by coincidence."""
    components = path.split("/")
    for start in reversed(range(len(components))):
        if match := regex.search("/".join(components[start:])):
            return match
    return None


def _get_captured_text(match: re.Match[str], group_name: str) -> str | None:
    if group_name in match.re.groupindex:
        return match[group_name]
    return "/".join(text for text in match.groups() if text) or match[0]
