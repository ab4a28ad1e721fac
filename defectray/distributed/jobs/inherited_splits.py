"""Carry a model's split by part over to other data, so that nothing that it trained on is held out."""

from collections import defaultdict
from dataclasses import replace

from defectray.core.errors import InputError
from defectray.data.metadata import ImageMetadata, get_digests
from defectray.data.sample import Sample
from defectray.data.splits import split_by_part
from defectray.distributed.jobs.evaluation import find_recorded_samples, find_seen_samples
from defectray.inference.artifact import ModelPackage


def get_splits_by_group(
    samples: list[Sample], metadata: dict[str, ImageMetadata], package: ModelPackage
) -> dict[str, str]:
    """Return the split that each known part had when `package` was built, by its case-folded group."""
    return {
        sample.group.casefold(): split
        for split in ("test", "val", "train")  # in order of increasing precedence
        for sample in find_seen_samples(samples, metadata, package, [split])
    }


def inherit_splits(
    samples: list[Sample], metadata: dict[str, ImageMetadata], package: ModelPackage, seed: int
) -> list[Sample]:
    """Move each part that `package` knows to the split that it had there. `samples` are already split."""
    splits_by_group = get_splits_by_group(samples, metadata, package)
    samples = [
        sample
        if sample.synthetic or sample.feedback
        else replace(sample, split=splits_by_group.get(sample.group.casefold(), sample.split))
        for sample in samples
    ]
    if not any(sample.split == "val" and sample.is_good for sample in samples):
        raise InputError(
            "No good part is left to calibrate the threshold, because the model of --init trained on them. "
            "Also pass that model's validation parts, or new good parts."
        )
    return split_by_part(samples, get_digests(metadata), seed)  # drops what derives from a part that is now held out


def find_initial_folds(
    samples: list[Sample], metadata: dict[str, ImageMetadata], package: ModelPackage
) -> dict[Sample, list[int]]:
    """Return the folds that each real sample's part had in `package`: several if the data now merges parts."""
    folds_by_sample = defaultdict(list)
    real_samples = [sample for sample in samples if not sample.synthetic]
    for fold, record in enumerate(package.provenance["folds"]["held_out"] if "folds" in package.provenance else []):
        for sample in find_recorded_samples(real_samples, metadata, [record]):
            folds_by_sample[sample].append(fold)
    return dict(folds_by_sample)


def drop_biased_scores(
    scores: dict[Sample, float], samples: list[Sample], metadata: dict[str, ImageMetadata], package: ModelPackage
) -> dict[Sample, float]:
    """Keep the out-of-fold `scores` from networks that did not train on the part in `package` either."""
    trained_samples = find_seen_samples(samples, metadata, package, ["train"])
    folds_by_sample = find_initial_folds(samples, metadata, package)
    return {
        sample: score
        for sample, score in scores.items()
        if sample not in trained_samples or len(folds_by_sample.get(sample, ())) == 1
    }
