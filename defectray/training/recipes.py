"""For each architecture: the data that it requires, and its named recipes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from defectray.data.sample import Sample
from defectray.models.pretrained import DEFAULT_BACKBONE, MEMORY_BACKBONE
from defectray.models.settings import SettingValue
from defectray.training.methods.classification import FineTuning, RotatedClassification, SupervisedClassification
from defectray.training.methods.cross_fitting import OutOfFoldScoring
from defectray.training.methods.destin import BeliefClassifierFitting, CompetitiveLearning
from defectray.training.methods.memory_bank import MemoryBankFitting, MemoryScoreNormalization
from defectray.training.methods.normality import NormalityMapFitting
from defectray.training.methods.patch_svdd import NormalityFitting, SvddScoreNormalization, SvddTraining
from defectray.training.methods.segmentation import SupervisedSegmentation
from defectray.training.methods.unet_softmax import RegionClassifierFitting, UnetTraining
from defectray.training.methods.verification import VerifierFitting
from defectray.training.stages import Stage

type Requirement = Literal["good", "defects", "masks", "two_classes"]
type SettingsRecord = Mapping[str, SettingValue]  # by stored name

MIN_GOOD_PARTS_FOR_CROSS_VALIDATION = 10


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The stages that fit a model, in order, with their schedule and the model's settings."""

    stages: tuple[Stage, ...]
    settings: SettingsRecord
    steps: int = 0  # of each gradient stage
    epochs: int = 0  # used if `steps` is 0
    batch_size: int = 16
    image_size: int | None = None  # by default, chosen from the sizes of the images and their defects
    min_image_size: int = 0  # of that choice

    def with_settings(self, settings: SettingsRecord) -> Self:
        return replace(self, settings={**self.settings, **settings})


@dataclass(frozen=True)
class TrainingSpec:
    requirements: tuple[Requirement, ...]
    recipes: Mapping[str, Recipe]
    # Data-dependent defaults, for settings that neither the recipe nor the user gives.
    infer_settings: Callable[[Sequence[Sample]], SettingsRecord] = field(default=lambda samples: {})

    @property
    def is_supervised(self) -> bool:
        """Whether defective images are used in training."""
        return self.requirements != ("good",)

    def choose_recipe(self, samples: Sequence[Sample], use_gpu: bool) -> str:
        """The `gpu` recipe divides the good parts among more networks, so it is not chosen for a few."""
        has_enough_parts = count_good_parts(samples) >= MIN_GOOD_PARTS_FOR_CROSS_VALIDATION
        return "gpu" if use_gpu and "gpu" in self.recipes and has_enough_parts else "default"


def count_good_parts(samples: Sequence[Sample]) -> int:
    """Before the split infers the missing groups, this is an upper bound."""
    good_samples = [sample for sample in samples if sample.is_good and not (sample.synthetic or sample.feedback)]
    return len({sample.group or sample.image for sample in good_samples})


def _infer_defect_map_settings(samples: Sequence[Sample]) -> SettingsRecord:
    real_samples = [sample for sample in samples if not (sample.synthetic or sample.feedback)]
    defects = [sample for sample in real_samples if not sample.is_good]
    localized_count = sum(sample.is_localized for sample in defects)
    return {
        "head_first": localized_count < max(len(defects), 1) / 2,  # with labels alone, the encoder memorizes images
        "verifier": count_good_parts(samples) >= MIN_GOOD_PARTS_FOR_CROSS_VALIDATION,
    }


_DEFECT_MAP = Recipe(
    stages=(SupervisedSegmentation, OutOfFoldScoring, NormalityMapFitting, VerifierFitting),
    settings={"backbone": DEFAULT_BACKBONE, "freeze_backbone": False, "unknown": True, "weigh_area": False},
    steps=2000,
)
_PATCH_MEMORY = Recipe(
    stages=(MemoryBankFitting, MemoryScoreNormalization),
    settings={"backbone": MEMORY_BACKBONE, "blocks": 9, "early_block": 3, "split_levels": True, "bank": 8000},
    min_image_size=448,
)
_CLASSIFIER = Recipe(stages=(FineTuning,), settings={"backbone": DEFAULT_BACKBONE}, steps=600, image_size=224)
_ATTENTION_CNN = Recipe(stages=(SupervisedClassification,), settings={"width": 8}, steps=1200, image_size=128)
_VGG13_CBAM = Recipe(
    stages=(RotatedClassification,), settings={"variant": 3, "width": 8, "batch_norm": True}, steps=1200, image_size=128
)
_UNET_SOFTMAX = Recipe(
    stages=(UnetTraining, RegionClassifierFitting),
    settings={"width": 8, "batch_norm": True, "sgd": False, "components": 64, "stages": "both"},
    steps=3500,
    batch_size=8,
)
_PATCH_SVDD = Recipe(
    stages=(SvddTraining, NormalityFitting, SvddScoreNormalization),
    settings={"width": 16, "prior": True, "bank": 16_000},
    steps=1000,
    batch_size=32,
    image_size=256,
)
_DESTIN = Recipe(
    stages=(CompetitiveLearning, BeliefClassifierFitting),
    settings={"centres": 16, "states": 32, "features": 63},
    steps=200,
    batch_size=8,
    image_size=128,
)

TRAINING_SPECS = {
    "defect-map": TrainingSpec(
        ("good", "defects"),
        {
            "default": _DEFECT_MAP,
            "fast": replace(_DEFECT_MAP, steps=3000).with_settings({"verifier": False}),
            "gpu": replace(_DEFECT_MAP, steps=4000).with_settings({"members": 2, "folds": 4}),
            "strong": replace(_DEFECT_MAP, steps=8000).with_settings({"members": 4, "folds": 4}),
        },
        _infer_defect_map_settings,
    ),
    "patch-memory": TrainingSpec(("good",), {"default": _PATCH_MEMORY}),
    "classifier": TrainingSpec(("two_classes",), {"default": _CLASSIFIER}),
    "attention-cnn": TrainingSpec(
        ("two_classes",),
        {
            "default": _ATTENTION_CNN,
            "paper": replace(_ATTENTION_CNN, steps=0, epochs=100, batch_size=32, image_size=300).with_settings(
                {"width": 32}
            ),
        },
    ),
    "vgg13-cbam": TrainingSpec(
        ("two_classes",),
        {
            "default": _VGG13_CBAM,
            # The paper trains for 100 epochs on a training set that is tripled by augmentation.
            "paper": replace(_VGG13_CBAM, steps=0, epochs=300, batch_size=32, image_size=376).with_settings(
                {"width": 64, "batch_norm": False}
            ),
        },
    ),
    "unet-softmax": TrainingSpec(
        ("good", "defects", "masks"),
        {
            "default": _UNET_SOFTMAX,
            "paper": replace(_UNET_SOFTMAX, steps=0, epochs=500, batch_size=16, image_size=1018).with_settings(
                {"width": 64, "batch_norm": False, "sgd": True}
            ),
        },
    ),
    "patch-svdd": TrainingSpec(
        ("good",),
        {
            "default": _PATCH_SVDD,
            "paper": replace(_PATCH_SVDD, steps=20_000).with_settings({"width": 64, "bank": 200_000}),
        },
    ),
    "destin": TrainingSpec(
        ("two_classes",),
        # 160 x 160 has the area of the paper's 256 x 100.
        {"default": _DESTIN, "paper": replace(_DESTIN, steps=0, epochs=6, image_size=160)},
    ),
}
