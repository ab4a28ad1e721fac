"""`train --init`: the configuration and initial weights that continue from a trained `defect-map`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from defectray.core.errors import InputError
from defectray.core.labels import GOOD, UNKNOWN
from defectray.data.sample import Sample
from defectray.inference.artifact import FOLD_WEIGHTS_FILE, ModelArtifact, ModelPackage
from defectray.inference.backends.torch_backend import restore_model
from defectray.models.base import DefectModel
from defectray.models.defect_map import DefectMapSettings
from defectray.models.verified_defect_map import VerifiedDefectMap
from defectray.training.config import TrainingConfig, resolve_config
from defectray.training.cross_validation import CrossValidatedModel
from defectray.training.examples import NO_PART
from defectray.training.preparation import TrainingRow
from defectray.training.request import AUTO, TrainingRequest

_ARCHITECTURE = "defect-map"
_STEP_FRACTION = 0.25  # of the recipe's steps
_FIXED_SETTINGS = ("backbone", "unknown", "members", "verifier", "folds")  # these determine which weights exist
_CLASS_WEIGHT_KEYS = ("classifier.weight", "classifier.bias")  # one row per class


def inherit_request(request: TrainingRequest, package: ModelPackage) -> TrainingRequest:
    """Fill `request` from `package`. Raise InputError for an option that the initial weights cannot follow."""
    initial = package.artifact
    if initial.architecture != _ARCHITECTURE:
        raise InputError(f"--init continues only from a {_ARCHITECTURE} model. Train without it.")
    if initial.settings.get("verifier") and not package.fold_weights:
        raise InputError(f"--init needs the model's {FOLD_WEIGHTS_FILE}. Copy the whole model, or train without it.")
    region = initial.preprocessing.region_of_interest
    settings = DefectMapSettings.from_record(initial.settings).to_record()
    conflicts = {
        "--model": request.architecture not in (AUTO, _ARCHITECTURE),
        "--recipe": request.recipe not in (AUTO, "default"),
        "--image-size": request.image_size is not None,
        "--region-of-interest": request.region_of_interest not in (None, region),
    } | {f"the setting {name}": name in request.settings for name in _FIXED_SETTINGS}
    for option, is_conflict in conflicts.items():
        if is_conflict:
            raise InputError(f"With --init, {option} comes from the initial model. Remove one of the two.")
    # The head is already trained, so it need not train alone first.
    overrides = {**settings, "head_first": False, **request.settings}
    return replace(request, architecture=_ARCHITECTURE, settings=overrides, region_of_interest=region)


def resolve_warm_start_config(
    request: TrainingRequest, samples: Sequence[Sample], initial: ModelArtifact
) -> TrainingConfig:
    """`request` comes from `inherit_request`. The classes are those of `initial` and of `samples`."""
    config = resolve_config(_ARCHITECTURE, request, samples)
    classes = sorted({*initial.classes, *config.classes}, key=lambda name: (name != GOOD, name == UNKNOWN, name))
    steps = request.steps or math.ceil(config.steps * _STEP_FRACTION)
    return replace(config, classes=classes, steps=steps, initial_model_id=initial.id)


def load_initial_weights(model: DefectModel, classes: list[str], package: ModelPackage) -> None:
    """Copy the weights of `package` into `model`, which has `classes`. A new class keeps its untrained weights."""
    class_indices = [classes.index(name) for name in package.artifact.classes]
    initial_model = restore_model(package.artifact)
    if isinstance(model, CrossValidatedModel) and isinstance(initial_model, VerifiedDefectMap):
        # The normality map, the verifier's classifier and bank, and the fusion are fitted again.
        model.model.verifier.encoder.load_state_dict(initial_model.verifier.encoder.state_dict())
        initial_model = CrossValidatedModel(initial_model)
        initial_model.load_fold_weights(package.fold_weights)
    for member, initial_member in zip(model.get_members(), initial_model.get_members(), strict=True):
        state = initial_member.state_dict()
        for key in _CLASS_WEIGHT_KEYS:
            rows = member.state_dict()[key].clone()
            rows[class_indices] = state[key]
            state[key] = rows
        member.load_state_dict(state)


def keep_initial_folds(
    rows: list[TrainingRow], folds_by_sample: Mapping[Sample, list[int]], fold_count: int
) -> list[TrainingRow]:
    """Renumber the parts, so that a known part stays in the fold whose network has never trained on it."""
    fold_by_part = {row.part: folds[0] for row in rows if (folds := folds_by_sample.get(row.sample))}

    def renumber_part(part: int) -> int:
        return NO_PART if part == NO_PART else part * fold_count + fold_by_part.get(part, part % fold_count)

    return [row._replace(part=renumber_part(row.part), source_part=renumber_part(row.source_part)) for row in rows]
