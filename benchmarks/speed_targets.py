"""The benchmarks that have a target ratio. Rates are images per second."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from defectray.data.dataset import read_samples
from defectray.data.readers.table import write_table
from defectray.inference.artifact import load_package
from experiments import METRICS_FILE, Fold, run_experiment, run_peer_experiment
from measure import DEFECTRAY_COMMAND, PEERS_DIRECTORY, Throughput, compute_throughput, run_command
from speed_context import DEFAULT_KIND, Comparisons, Context
from speed_inputs import ARCHIVE_SPECS

_IMAGE_COUNT = 5000
_COUNT_MULTIPLIER = _IMAGE_COUNT / ARCHIVE_SPECS[DEFAULT_KIND].file_count
_SHORT_RUN_MULTIPLIER = 0.1


def benchmark_recipe(context: Context) -> Comparisons:
    """Our rate depends on the fraction of defective images, which are verified. The recipe's does not."""
    archive = context.get_archive(count_multiplier=_COUNT_MULTIPLIER)
    peer_rate = context.measure_peer_throughput(sys.executable, "ray_recipe.py", archive).end_to_end
    good_rate = context.measure_throughput(context.get_good_archive(_COUNT_MULTIPLIER)).end_to_end
    comparisons = {
        "score, whole command, Ray's recipe (4)": (context.measure_throughput(archive).end_to_end, peer_rate),
        "score on good images, whole command, Ray's recipe": (good_rate, peer_rate),
    }
    if context.fast_model_directory:
        fast_rate = context.measure_throughput(archive, context.fast_model_directory).end_to_end
        comparisons["score with the fast model, whole command, Ray's recipe (10)"] = (fast_rate, peer_rate)
    return comparisons


def benchmark_good_only(context: Context) -> Comparisons:
    """Both sides are fitted once, on a third of the good images, and tested on a fifth of the test fold."""
    fold = Fold([sample for sample in context.fold.train if sample.is_good][::3], context.fold.test[::5])
    experiment_directory = context.work_directory / "good-only"
    (experiment_directory / "peer" / METRICS_FILE).unlink(missing_ok=True)  # so that each repeat times the scoring
    peer = run_peer_experiment(experiment_directory / "peer", fold, context.peer_python, "patchcore.py")
    metrics = run_experiment(experiment_directory, fold)
    model_directory = context.relax_input_checks(experiment_directory / "model")
    rate = context.measure_throughput(context.get_archive(count_multiplier=0.5), model_directory).end_to_end
    return {
        "PatchCore's seconds to fit, against ours (20)": (peer["train_seconds"], metrics["train_seconds"]),
        "AUROC from good images, PatchCore (1)": (metrics["image_auroc"], peer["image_auroc"]),
        "score from good images, whole command, PatchCore (25)": (rate, peer["images_per_second"]),
    }


def benchmark_daft(context: Context) -> Comparisons:
    comparisons: Comparisons = {}
    preprocessing = load_package(context.model_directory).artifact.preprocessing
    for kind in context.kinds:
        spec = ARCHIVE_SPECS[kind]
        model_arguments = (context.model_directory, *preprocessing.get_output_shape(spec.height, spec.width))

        def measure_daft(archive: Path, model_arguments: tuple[object, ...] = model_arguments) -> Throughput:
            return context.measure_peer_throughput(context.peer_python, "daft_recipe.py", archive, *model_arguments)

        measure_rate = partial(_measure_marginal_rate, context, kind)
        title = f"{kind}, same network, steady state, Daft ({2 if 'JPEG' in kind else 1})"
        comparisons[title] = (measure_rate(context.measure_throughput), measure_rate(measure_daft))
    return comparisons


def _measure_marginal_rate(context: Context, kind: str, measure_throughput: Callable[[Path], Throughput]) -> float:
    """Subtract a short run from a long one. Timestamps within a run would omit the images that Daft decodes ahead."""
    counts = []
    seconds = []
    for count_multiplier in (_SHORT_RUN_MULTIPLIER, 1):
        archive = context.get_archive(kind, count_multiplier)
        counts.append(len(list(archive.iterdir())))
        seconds.append(counts[-1] / measure_throughput(archive).end_to_end)
    return (counts[1] - counts[0]) / (seconds[1] - seconds[0])


def benchmark_balance(context: Context) -> Comparisons:
    """Only synthetic images are counted, although `balance` also validates and copies the real ones."""
    samples = context.fold.train
    labels_path = str(context.work_directory / "train.csv")
    write_table(labels_path, samples)
    per_class = round((_IMAGE_COUNT * context.scale + len(samples)) / len({sample.label for sample in samples}))
    output_directory = context.reset_output_directory()
    usage = run_command(*DEFECTRAY_COMMAND, "balance", labels_path, "--out", output_directory, "--per-class", per_class)
    image_count = sum(sample.synthetic for sample in read_samples(output_directory / "labels.csv"))
    script = PEERS_DIRECTORY / "opencv_synthesis.py"
    peer_usage = run_command(sys.executable, script, labels_path, context.reset_output_directory(), image_count)
    return {
        f"balance, {image_count:,} images, OpenCV (3)": (image_count / usage.seconds, image_count / peer_usage.seconds)
    }


def benchmark_release(context: Context) -> Comparisons:
    if context.release_directory is None:
        print("The comparison with a release needs --release.")
        return {}
    archive = context.get_archive(count_multiplier=_COUNT_MULTIPLIER)
    release_command = ["env", f"PYTHONPATH={context.release_directory}", sys.executable, "-P", "-m", "defectray"]
    rates = []
    repeat_seconds = []
    for command in (DEFECTRAY_COMMAND, release_command):
        results = context.reset_output_directory()
        # Ray adds the driver's working directory to its workers' module search path.
        run_score = partial(
            run_command,
            *command,
            "score",
            context.release_model_directory,
            archive,
            "--out",
            results,
            working_directory=context.work_directory,
        )
        rates.append(compute_throughput(run_score(), results / "scores").end_to_end)
        repeat_seconds.append(run_score().seconds)
    return {
        "score, whole command, the release (1)": (rates[0], rates[1]),
        "the release's seconds with nothing new, against ours (2)": (repeat_seconds[1], repeat_seconds[0]),
    }
