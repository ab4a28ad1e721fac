"""The inputs and the scoring runs that the speed benchmarks share."""

import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from defectray.inference.artifact import load_package, save_package
from defectray.inference.input_range import InputRange
from defectray.inference.product_check import SizeRange
from experiments import Fold, read_fold
from measure import DEFECTRAY_COMMAND, PEERS_DIRECTORY, ResourceUsage, Throughput, compute_throughput, run_command
from speed_inputs import get_or_create_archive

# Title -> (numerator, denominator). A number in parentheses at the end of a title is the target ratio.
type Comparisons = dict[str, tuple[float, float]]

DEFAULT_KIND = "small JPEG"
_UNLIMITED = 10**9


@dataclass
class Context:
    labels_path: Path
    model_directory: Path
    work_directory: Path
    peer_python: str
    kinds: list[str]  # keys of ARCHIVE_SPECS
    scale: float  # multiplies every image count
    fast_model_directory: Path | None
    release_directory: Path | None  # a checkout of an earlier version
    release_model_directory: Path  # a model that both versions open

    @cached_property
    def fold(self) -> Fold:
        return read_fold(self.labels_path, 0)

    def get_archive(self, kind: str = DEFAULT_KIND, count_multiplier: float = 1) -> Path:
        parent_directory = self.work_directory / "archives"
        return get_or_create_archive(parent_directory, self.fold.test, kind, count_multiplier * self.scale)

    def get_good_archive(self, count_multiplier: float) -> Path:
        samples = [sample for sample in self.fold.test if sample.is_good]
        parent_directory = self.work_directory / "good-archives"
        return get_or_create_archive(parent_directory, samples, DEFAULT_KIND, count_multiplier * self.scale)

    def reset_output_directory(self) -> Path:
        output_directory = self.work_directory / "out"
        shutil.rmtree(output_directory, ignore_errors=True)
        return output_directory

    def relax_input_checks(self, model_directory: Path) -> Path:
        """Return a copy of the model that still computes every input check, but accepts the resized archives."""
        package = load_package(model_directory)
        check = package.artifact.product_check
        if check:
            any_size = SizeRange(1, _UNLIMITED, 1, _UNLIMITED)
            check = replace(check, size_ranges=(any_size,), color_mode="any", max_distance=float(_UNLIMITED))
        artifact = replace(package.artifact, input_range=InputRange(0, 0), product_check=check)
        relaxed_directory = self.work_directory / "relaxed" / package.artifact.id
        save_package(replace(package, artifact=artifact), str(relaxed_directory))
        return relaxed_directory

    def run_score(
        self, archive: Path | str, model_directory: Path | None = None, track_memory: bool = False
    ) -> tuple[ResourceUsage, Throughput]:
        results = self.reset_output_directory()
        model_directory = self.relax_input_checks(model_directory or self.model_directory)
        usage = run_command(
            *DEFECTRAY_COMMAND, "score", model_directory, archive, "--out", results, track_memory=track_memory
        )
        return usage, compute_throughput(usage, results / "scores")

    def measure_throughput(self, archive: Path | str, model_directory: Path | None = None) -> Throughput:
        _, throughput = self.run_score(archive, model_directory)
        return throughput

    def measure_peer_throughput(self, python: str, script: str, archive: Path, *arguments: object) -> Throughput:
        output_directory = self.reset_output_directory()
        usage = run_command(python, PEERS_DIRECTORY / script, archive, output_directory, *arguments)
        return compute_throughput(usage, output_directory)
