"""Assign listed files to stations, with the RE2 expressions that assign their rows on reading."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NO_RUN = -1


class Routes(NamedTuple):
    run_indices: np.ndarray  # int (paths,), or NO_RUN
    match_counts: np.ndarray  # int (paths,), including the matches of broken stations


@dataclass(frozen=True)
class Router:
    """Both fields are from `scopes.build_path_regex`. Without any, every path belongs to run 0."""

    run_regexes: Sequence[str] = ()
    broken_station_regexes: Sequence[str] = ()  # they have no run, but their files are not unmatched

    def route_paths(self, stored_paths: Sequence[str]) -> Routes:
        """A path that several runs match belongs to the last, which has the highest id."""
        if not self.run_regexes:
            return Routes(np.zeros(len(stored_paths), int), np.ones(len(stored_paths), int))
        paths = pa.array(stored_paths, pa.string())
        run_indices = np.full(len(paths), NO_RUN)
        match_counts = np.zeros(len(paths), int)
        for index, regex in enumerate([*self.run_regexes, *self.broken_station_regexes]):
            is_match = pc.match_substring_regex(paths, f"(?s)^(?:{regex})$").to_numpy(zero_copy_only=False)
            match_counts += is_match
            if index < len(self.run_regexes):
                run_indices[is_match] = index
        return Routes(run_indices, match_counts)
