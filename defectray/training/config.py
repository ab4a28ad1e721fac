"""Resolve a training request, a recipe and the data into one complete configuration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from defectray.core.errors import InputError, check_choice
from defectray.core.labels import GOOD, UNKNOWN
from defectray.data.metadata import ImageMetadata, choose_image_size, compute_white_level
from defectray.data.sample import Sample, get_class_names
from defectray.imaging.preprocess import MIN_SIDE, SIDE_MULTIPLE, Preprocessing
from defectray.imaging.region_of_interest import RegionOfInterest
from defectray.models.base import DefectModel
from defectray.models.defect_map import DefectMapSettings
from defectray.models.encoders import get_backbone_names
from defectray.models.registry import create_model, get_model_class
from defectray.models.settings import ModelSettings
from defectray.models.verified_defect_map import VerifiedDefectMap
from defectray.training.cross_validation import CrossValidatedModel
from defectray.training.recipes import MIN_GOOD_PARTS_FOR_CROSS_VALIDATION, TRAINING_SPECS, Recipe, count_good_parts
from defectray.training.request import AUTO, TrainingRequest
from defectray.training.stages import Stage


@dataclass(frozen=True)
class TrainingConfig:
    """Everything that the trained weights depend on, apart from the images and the workers."""

    architecture: str
    recipe_name: str
    settings: ModelSettings
    classes: list[str]
    balance: str
    steps: int  # 0 for a recipe without a gradient stage
    batch_size: int
    image_size: int | None
    seed: int
    region_of_interest: RegionOfInterest | None = None
    initial_model_id: str | None = None  # of the model that training continues from

    @property
    def recipe(self) -> Recipe:
        return TRAINING_SPECS[self.architecture].recipes[self.recipe_name]

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.recipe.stages

    @property
    def fold_count(self) -> int:
        """The number of fold networks."""
        settings = self.settings
        return settings.fold_count if isinstance(settings, DefectMapSettings) and settings.use_verifier else 0

    @property
    def network_count(self) -> int:
        """The number of networks that a gradient stage trains."""
        return self.settings.member_count + self.fold_count

    def create_model(self, preprocessing: Preprocessing) -> DefectModel:
        """Create the model that is trained. `get_inference_model` gives the part of it that is stored."""
        model = create_model(self.architecture, self.classes, preprocessing, self.settings.to_record())
        return CrossValidatedModel(model) if isinstance(model, VerifiedDefectMap) else model

    def list_backbones(self) -> list[str]:
        """Return the names of the model's pretrained backbones. Raise InputError if one does not suit the model."""
        size = self.image_size or 224
        with torch.device("meta"):
            return get_backbone_names(self.create_model(Preprocessing(size**2, channels=3, shape=(size, size))))


def resolve_config(
    architecture: str, request: TrainingRequest, samples: Sequence[Sample], use_gpu: bool = False
) -> TrainingConfig:
    """The request's values take precedence over the recipe's, and those over defaults inferred from `samples`."""
    spec = TRAINING_SPECS[architecture]
    check_choice(f"With {architecture}, --recipe", request.recipe, (AUTO, *spec.recipes))
    recipe_name = spec.choose_recipe(samples, use_gpu) if request.recipe == AUTO else request.recipe
    recipe = spec.recipes[recipe_name]
    overrides = {name.replace("-", "_"): str(value).strip() for name, value in request.settings.items()}
    settings_class = get_model_class(architecture).settings_class
    settings = settings_class.from_record({**spec.infer_settings(samples), **recipe.settings, **overrides})
    use_verifier = isinstance(settings, DefectMapSettings) and settings.use_verifier
    if use_verifier and (good_part_count := count_good_parts(samples)) < MIN_GOOD_PARTS_FOR_CROSS_VALIDATION:
        raise InputError(
            f"The verifier is cross-validated, which needs {MIN_GOOD_PARTS_FOR_CROSS_VALIDATION} good training parts, "
            f"but the data has {good_part_count}. Add good parts, or pass --set verifier=false."
        )

    classes = get_class_names(samples) if spec.is_supervised else [GOOD, UNKNOWN]
    if isinstance(settings, DefectMapSettings) and settings.has_unknown_class:
        classes = [*(name for name in classes if name != UNKNOWN), UNKNOWN]
    recipe_steps = recipe.steps or math.ceil(recipe.epochs * len(samples) / recipe.batch_size)
    return TrainingConfig(
        architecture=architecture,
        recipe_name=recipe_name,
        settings=settings,
        classes=classes,
        balance=request.balance,
        steps=(request.steps or recipe_steps) if recipe_steps else 0,
        batch_size=recipe.batch_size,
        image_size=request.image_size or recipe.image_size,
        seed=request.seed,
        region_of_interest=request.region_of_interest,
    )


def choose_preprocessing(config: TrainingConfig, metadata: Sequence[ImageMetadata]) -> Preprocessing:
    """With a region of interest, `metadata` comes from `restrict_to_region`, so that the size follows the region."""
    model_class = get_model_class(config.architecture)
    image_size = config.image_size or max(choose_image_size(metadata), config.recipe.min_image_size)
    channels = 3 if any(item.is_color for item in metadata) else 1
    preprocessing = Preprocessing(
        image_size**2, channels, compute_white_level(metadata), region_of_interest=config.region_of_interest
    )
    match model_class.resize_mode:
        case "free":
            return replace(preprocessing, tile_size=model_class.tile_size)
        case "square":
            return replace(preprocessing, shape=(image_size, image_size))
        case "aligned":
            median_shape = np.median([(item.height, item.width) for item in metadata], axis=0)
            scaled_shape = median_shape * image_size / np.sqrt(median_shape.prod())
            height, width = np.round(scaled_shape / SIDE_MULTIPLE).astype(int) * SIDE_MULTIPLE
            return replace(preprocessing, shape=(max(int(height), MIN_SIDE), max(int(width), MIN_SIDE)))
