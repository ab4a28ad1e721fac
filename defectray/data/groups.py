"""Group the images that show one physical part."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import scipy  # loads a submodule on first use, which workers never reach

from defectray.core.progress import log
from defectray.data.sample import Sample

INFERRED_GROUP_PREFIX = "image-"
_MAX_IMAGES_PER_PART = 64  # a larger set of near-duplicates indicates a shared pattern, not one part
_ROBOFLOW_COPY_PATTERN = re.compile(r"([^/]+)\.rf\.[0-9a-f]{32}\.\w+$")  # captures the name of the augmented original


def infer_groups(
    samples: list[Sample], digests: dict[str, str], near_duplicates: Iterable[tuple[str, str]]
) -> list[Sample]:
    """Fill in each missing group: the group of a near-duplicate, or else a name derived from the image digest."""
    ungrouped_samples = [sample for sample in samples if not sample.group]
    if not ungrouped_samples:
        return samples
    digest_sets = build_near_duplicate_sets([digests[sample.image] for sample in samples], near_duplicates)
    for first, second in find_augmented_copies(ungrouped_samples):
        digest_sets.merge(digests[first.image], digests[second.image])
    views_by_part: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        views_by_part[digest_sets[digests[sample.image]]].append(sample)

    group_by_image: dict[str, str] = {}
    for views in views_by_part.values():
        group_by_image |= _choose_group_names(views, digests)
    part_count = len({group_by_image[sample.image] for sample in ungrouped_samples})
    log.info(
        f"{len(ungrouped_samples):,} images have no `group`. Near-duplicate detection assigns them to {part_count:,} "
        "parts. It cannot match different sides of a part; for those, set `group` or pass --group-pattern."
    )
    return [sample if sample.group else replace(sample, group=group_by_image[sample.image]) for sample in samples]


def build_near_duplicate_sets(
    digests: Iterable[str], near_duplicates: Iterable[tuple[str, str]]
) -> scipy.cluster.hierarchy.DisjointSet:
    """Merge the pairs in order, skipping any that would exceed `_MAX_IMAGES_PER_PART`."""
    digest_sets = scipy.cluster.hierarchy.DisjointSet(digests)
    for first, second in near_duplicates:
        if digest_sets.subset_size(first) + digest_sets.subset_size(second) <= _MAX_IMAGES_PER_PART:
            digest_sets.merge(first, second)
    return digest_sets


def map_groups_to_parts(samples: list[Sample], digests: dict[str, str]) -> dict[str, str]:
    """Map each group to a part id, merging groups that differ only in case or contain identical files."""
    group_sets = scipy.cluster.hierarchy.DisjointSet(sample.group for sample in samples)
    group_by_digest: dict[str, str] = {}
    group_by_folded_name: dict[str, str] = {}
    for sample in samples:
        group_sets.merge(group_by_digest.setdefault(digests[sample.image], sample.group), sample.group)
        group_sets.merge(group_by_folded_name.setdefault(sample.group.casefold(), sample.group), sample.group)
    return {group: group_sets[group] for group in group_sets}


def find_augmented_copies(samples: list[Sample]) -> Iterator[tuple[Sample, Sample]]:
    """Pair Roboflow's augmented copies by name, because near-duplicate detection misses free rotations and crops."""
    first_sample_by_name: dict[str, Sample] = {}
    for sample in samples:
        if match := _ROBOFLOW_COPY_PATTERN.search(sample.image):
            yield first_sample_by_name.setdefault(match[1], sample), sample


def _choose_group_names(views: list[Sample], digests: dict[str, str]) -> dict[str, str]:
    """Return the group name of each image in `views`, which all show one part."""
    explicit_groups = [view.group for view in views if view.group]
    min_digest = min(digests[view.image] for view in views)
    group = min(explicit_groups, default=f"{INFERRED_GROUP_PREFIX}{min_digest[:16]}")
    # Similarity is a heuristic, so it does not override explicit splits. Validation reports the likely leak.
    if len({view.split for view in views if view.split}) > 1:
        return {view.image: f"{group}-{view.split or 'train'}" for view in views}
    return {view.image: group for view in views}
