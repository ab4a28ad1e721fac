"""Choose an architecture for the data, check that it can be trained on it, and select its training samples."""

from collections.abc import Sequence

from defectray.core.errors import InputError
from defectray.core.labels import GOOD
from defectray.core.progress import log
from defectray.data.sample import Sample, expand_by_class, get_class_names
from defectray.data.sampling import limit_per_class
from defectray.models.registry import get_model_class
from defectray.training.recipes import TRAINING_SPECS, Requirement

_MIN_FEEDBACK_DEFECTS = 30  # fewer defects without masks give a worse model than a memory bank of good parts


def choose_architecture(samples: Sequence[Sample]) -> str:
    feedback_defect_count = sum(sample.feedback and not sample.is_good for sample in samples)
    if feedback_defect_count < _MIN_FEEDBACK_DEFECTS:
        samples = [sample for sample in samples if sample.is_good or not sample.feedback]
    classes = get_class_names(samples)
    if classes == [GOOD]:
        return "patch-memory"
    return "defect-map" if GOOD in classes else "classifier"


def check_requirements(architecture: str, samples: Sequence[Sample], subject: str) -> None:
    """Raise InputError if `architecture` cannot be trained on `samples`. The message starts with `subject`."""
    classes = get_class_names(samples)
    alternative = choose_architecture(samples)
    has_alternative = alternative != architecture and (len(classes) > 1 or GOOD in classes)
    suggestion = f", or use --model {alternative}" if has_alternative else ""
    for requirement in TRAINING_SPECS[architecture].requirements:
        if violation := _describe_violation(requirement, samples, classes):
            raise InputError(f"{subject} does not suit {architecture}: it has {violation}{suggestion}.")


def _describe_violation(requirement: Requirement, samples: Sequence[Sample], classes: list[str]) -> str | None:
    match requirement:
        case "good" if GOOD not in classes:
            return f"no defect-free images. Add some labeled '{GOOD}', name their label with --good-label"
        case "defects" if classes == [GOOD]:
            return "no defect. Add some, pass --ignore-split if they are all in the test split"
        case "masks" if not any(sample.is_localized and not sample.is_good for sample in samples):
            return "no mask or box of a defect. Add some"
        case "two_classes" if len(classes) < 2:
            return f"only one class, '{classes[0]}'. Add another"
    return None


def select_training_samples(samples: list[Sample], architecture: str, balance: str) -> list[Sample]:
    """Return the real training samples, then any synthetic ones from the data, with one sample per image and class."""
    real_samples = [sample for sample in samples if sample.split == "train" and not sample.synthetic]
    if not TRAINING_SPECS[architecture].is_supervised:
        return [sample for sample in real_samples if sample.is_good]
    trained_classes = set(get_class_names(real_samples))
    if missing_classes := sorted(set(get_class_names(samples)) - trained_classes):
        log.warning(f"No training image shows {', '.join(missing_classes)}, so the model cannot predict that class.")
    synthetic_samples = [sample for sample in samples if sample.synthetic and set(sample.labels) <= trained_classes]
    selected = expand_by_class(real_samples + synthetic_samples)
    if get_model_class(architecture).resize_mode == "square":
        # A classifier has one target per image: its main class, and any class that is never a main class.
        main_class_by_image = {sample.image: sample.label for sample in real_samples + synthetic_samples}
        main_classes = {sample.label for sample in real_samples}
        selected = [
            sample
            for sample in selected
            if sample.label == main_class_by_image[sample.image] or sample.label not in main_classes
        ]
    return limit_per_class(selected) if balance == "undersample" else selected
