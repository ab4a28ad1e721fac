"""Store a run's rules in its record, and their mask beside it, so that reading needs no inspection file."""

from defectray import storage
from defectray.core.errors import InputError
from defectray.inference.rules import ClassRule, IgnoreMask, Rules
from defectray.result_store.layout import get_mask_location
from defectray.result_store.schema import StoredRules


def serialize_rules(rules: Rules) -> StoredRules:
    return {
        "ignore_mask": rules.ignore_mask.digest if rules.ignore_mask else None,
        "min_area": rules.min_area,
        "classes": {
            name: {
                "min_area": rule.min_area,
                "threshold": rule.threshold,
                "review_threshold": rule.review_threshold,
                "decision": rule.decision,
            }
            for name, rule in rules.classes.items()
        },
    }


def save_mask(results_directory: str, mask: IgnoreMask) -> None:
    """Call before recording a run that refers to `mask`."""
    storage.write(get_mask_location(results_directory, mask.digest), mask.content, durable=True)


def load_rules(results_directory: str, record: StoredRules) -> Rules:
    digest = record["ignore_mask"]
    classes = {
        name: ClassRule(rule["min_area"], rule["threshold"], rule["review_threshold"], rule["decision"])
        for name, rule in record["classes"].items()
    }
    return Rules(_load_mask(results_directory, digest) if digest else None, record["min_area"], classes)


def _load_mask(results_directory: str, digest: str) -> IgnoreMask:
    location = get_mask_location(results_directory, digest)
    mask = IgnoreMask(storage.read(location) if storage.is_file(location) else b"")
    if mask.digest != digest:
        raise InputError(f"The ignore mask {location} is missing or damaged. `defectray run` writes it again.")
    return mask
