"""Filter an archive's files by prefixes and globs."""

import re
from collections.abc import Sequence

from defectray import storage
from defectray.core.errors import InputError
from defectray.result_store.archive.links import LinkResolver
from defectray.result_store.schema import StoredSelection

_WILDCARD = re.compile(r"(\*+|\?|\[!?[^\]/]+\])")
_ANY_DEPTH = "**"
_MATCH_NOTHING = "(?!)"

type _Segments = list[str]  # a pattern as one regular expression, or `_ANY_DEPTH`, per path segment


class Selection:
    """A pattern matches a file if it matches the file's path relative to `archive`, or any ancestor directory's."""

    def __init__(
        self, archive: str, prefixes: Sequence[str] = (), globs: Sequence[str] = (), excludes: Sequence[str] = ()
    ) -> None:
        self.archive = archive
        self.archive_prefix = storage.join(archive, "")
        prefixes = [self._make_relative(prefix) for prefix in prefixes]
        globs = [self._make_relative(glob) for glob in globs]
        excludes = [self._make_relative(glob) for glob in excludes]
        self._prefixes = prefixes
        self._globs = globs
        self._excludes = excludes
        self.matches_all = not (prefixes or globs or excludes)

        includes = [*map(_parse_prefix, prefixes), *map(_parse_glob, globs)] or [[_ANY_DEPTH]]
        self._include_regex = _compile_patterns(includes)
        self._exclude_regex = _compile_patterns([_parse_glob(glob) for glob in excludes])
        # Only the segments before `**` have a known depth, so only they can prune directories.
        self._anchored_includes = [_get_anchored_segments(segments) for segments in includes]

        literal_prefixes = {*prefixes, *(_WILDCARD.split(glob)[0] for glob in globs)} or {""}
        # Disjoint prefixes that together cover every selected file.
        self.root_prefixes = [self.archive_prefix + prefix for prefix in _remove_nested_prefixes(literal_prefixes)]

    def resolve_links(self, archive: str) -> Selection:
        """Return these filters for `archive`, another path of the same directory, with canonical directory names."""
        if storage.is_s3(archive):
            return self
        resolver = LinkResolver(archive)
        archive_prefix = storage.join(archive, "")

        def resolve_directory(directory: str) -> str:
            return resolver.resolve_directory(archive_prefix + directory)[len(archive_prefix) :] or directory

        def resolve_parent(pattern: str, literal_prefix: str) -> str:
            directory = literal_prefix.rpartition("/")[0]
            return resolve_directory(directory) + pattern.removeprefix(directory) if directory else pattern

        prefixes = [resolve_parent(prefix, prefix) for prefix in self._prefixes]
        # A prefix without a trailing slash can also be the whole name of a link.
        targets = {resolve_directory(prefix) for prefix in prefixes if not prefix.endswith("/")} - set(prefixes)
        prefixes += [f"{target}/" for target in sorted(targets)]
        globs = [
            resolve_parent(glob, _WILDCARD.split(glob)[0] if _WILDCARD.search(glob) else f"{glob.rstrip('/')}/")
            for glob in self._globs
        ]
        return Selection(archive, prefixes, globs, self._excludes)

    def to_record(self) -> StoredSelection | None:
        if self.matches_all:
            return None
        return {
            "prefixes": self._prefixes,
            "globs": self._globs,
            "excludes": self._excludes,
            "include_regex": self._include_regex.pattern,
            "exclude_regex": self._exclude_regex.pattern if self._excludes else None,
        }

    def matches(self, path: str) -> bool:
        offset = len(self.archive_prefix)
        return bool(self._include_regex.fullmatch(path, offset)) and not self._exclude_regex.fullmatch(path, offset)

    def may_contain_matches(self, directory: str) -> bool:
        """Return False if no file below `directory`, which has a trailing slash, can match."""
        offset = len(self.archive_prefix)
        names = directory[offset:].split("/")[:-1]
        is_included = any(all(map(re.fullmatch, segments, names, strict=False)) for segments in self._anchored_includes)
        return is_included and not self._exclude_regex.fullmatch(directory, offset)

    def can_prune_below(self, prefix: str) -> bool:
        """Return whether listing the children of `prefix` could exclude some of them."""
        depth = prefix.count("/", len(self.archive_prefix))
        if prefix.endswith("/") and depth > 0 and self.matches(prefix):
            return False
        return any(depth < len(segments) for segments in self._anchored_includes)

    def _make_relative(self, pattern: str) -> str:
        relative = pattern.removeprefix(self.archive_prefix).replace("\\", "/").removeprefix("./")
        if not relative or relative.startswith("/") or "://" in relative or ".." in relative.split("/"):
            raise InputError(
                f"'{pattern}' is not a path below {self.archive_prefix}. Pass a path relative to that directory."
            )
        return relative


def _remove_nested_prefixes(prefixes: set[str]) -> list[str]:
    outermost: list[str] = []
    for prefix in sorted(prefixes):
        if not prefix.startswith(tuple(outermost)):
            outermost.append(prefix)
    return outermost


def _get_anchored_segments(segments: _Segments) -> _Segments:
    return segments[: segments.index(_ANY_DEPTH)] if _ANY_DEPTH in segments else segments


def _parse_prefix(prefix: str) -> _Segments:
    *directories, partial_name = prefix.split("/")
    segments = [re.escape(directory) for directory in directories]
    if partial_name:
        segments.append(re.escape(partial_name) + "[^/]*")
    return segments


def _parse_glob(glob: str) -> _Segments:
    names = glob.rstrip("/").split("/")
    if len(names) == 1 and glob.startswith("*"):  # a glob such as *.png matches at any depth
        names.insert(0, _ANY_DEPTH)
    segments = [_translate_segment(name) for name in names]
    try:
        _compile_patterns([segments])
    except re.error as error:
        raise InputError(f"'{glob}' is not a valid glob: {error.msg}. Check its brackets.") from None
    return segments


def _translate_segment(name: str) -> str:
    if name == _ANY_DEPTH:
        return name
    return "".join(_translate_token(token) for token in _WILDCARD.split(name))


def _translate_token(token: str) -> str:
    if not _WILDCARD.fullmatch(token):
        return re.escape(token)
    if token.startswith("["):
        # Hyphens stay unescaped, because they denote ranges.
        members = "-".join(map(re.escape, token[1:-1].removeprefix("!").split("-")))
        return f"[^/{members}]" if token.startswith("[!") else f"[{members}]"
    return "[^/]" if token == "?" else "[^/]*"


def _compile_patterns(patterns: list[_Segments]) -> re.Pattern[str]:
    alternatives = "|".join(_join_segments(segments) for segments in patterns)
    return re.compile(alternatives or _MATCH_NOTHING, re.DOTALL)


def _join_segments(segments: _Segments) -> str:
    """Return a regular expression that matches the path of `segments` and every path below it."""
    *directories, last_segment = segments
    head = "".join("(?:.*/)?" if segment == _ANY_DEPTH else f"{segment}/" for segment in directories)
    tail = ".*" if last_segment == _ANY_DEPTH else f"{last_segment}(?:/.*)?"
    return head + tail
