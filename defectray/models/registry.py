"""Architectures by name."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from defectray.core.labels import GOOD
from defectray.imaging.preprocess import Preprocessing

if TYPE_CHECKING:
    from defectray.models.base import DefectModel

# Module and class names, so that validating an option does not import torch.
ARCHITECTURES = {
    "defect-map": ("defect_map", "DefectMap"),
    "patch-memory": ("patch_memory", "PatchMemory"),
    "classifier": ("classifier", "Classifier"),
    "attention-cnn": ("papers.attention_cnn", "AttentionCnn"),
    "vgg13-cbam": ("papers.vgg13_cbam", "Vgg13Cbam"),
    "unet-softmax": ("papers.unet_softmax", "UnetSoftmax"),
    "patch-svdd": ("papers.patch_svdd", "PatchSvdd"),
    "destin": ("papers.destin", "Destin"),
}


def get_model_class(architecture: str) -> type[DefectModel]:
    module_name, class_name = ARCHITECTURES[architecture]
    return getattr(import_module(f"defectray.models.{module_name}"), class_name)


def create_model(
    architecture: str, classes: list[str], preprocessing: Preprocessing, settings_record: Mapping[str, object]
) -> DefectModel:
    """Create an untrained model. `settings_record` has the settings under their stored names."""
    from defectray.models.base import ModelSpec
    from defectray.models.defect_map import DefectMapSettings
    from defectray.models.ensemble import Ensemble
    from defectray.models.verified_defect_map import VerifiedDefectMap

    has_good_class = GOOD in classes
    spec = ModelSpec(len(classes) - has_good_class, has_good_class, preprocessing.channels, preprocessing.shape)
    model_class = get_model_class(architecture)
    settings = model_class.settings_class.from_record(settings_record)
    members = [model_class(spec, settings) for _ in range(settings.member_count)]
    model = members[0] if len(members) == 1 else Ensemble(members)
    if isinstance(settings, DefectMapSettings) and settings.use_verifier:
        return VerifiedDefectMap(model)
    return model
