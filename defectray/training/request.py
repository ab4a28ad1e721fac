"""The options of one `train` call."""

from collections.abc import Mapping
from dataclasses import dataclass

from defectray.evaluation.calibration import DEFAULT_REVIEW_RATE
from defectray.imaging.region_of_interest import RegionOfInterest
from defectray.storage import Location

AUTO = "auto"  # the architecture is chosen from the data, and the recipe from the device


@dataclass(frozen=True)
class TrainingRequest:
    """A field that is None takes its value from the recipe, the data or the cluster."""

    architecture: str  # a registry name, or AUTO
    recipe: str  # a name in `TrainingSpec.recipes`, or AUTO
    settings: Mapping[str, object]  # overrides of the recipe's settings, not yet validated
    balance: str
    false_reject_rate: float
    seed: int
    steps: int | None
    image_size: int | None
    weights_directory: Location | None
    worker_count: int | None
    device: str
    review_rate: float = DEFAULT_REVIEW_RATE
    region_of_interest: RegionOfInterest | None = None  # None for the whole image
