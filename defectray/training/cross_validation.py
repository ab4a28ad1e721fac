"""Fold networks: copies of the proposal network that each leave out some parts. Inference does not use them."""

from collections.abc import Sequence

import safetensors.torch
from torch import nn

from defectray.models.base import DefectModel
from defectray.models.defect_map import DefectMap
from defectray.models.verified_defect_map import VerifiedDefectMap
from defectray.training.examples import NO_PART, Example


class CrossValidatedModel(DefectModel):
    """Holds a model and its fold networks while they are trained. It has no forward pass of its own."""

    def __init__(self, model: VerifiedDefectMap) -> None:
        super().__init__(model.spec, model.settings)
        self.model = model
        self.fold_networks = [DefectMap(model.spec, model.settings) for _ in range(model.settings.fold_count)]
        self.folds = nn.ModuleList(self.fold_networks)

    def get_members(self) -> list[DefectModel]:
        return [*self.model.get_members(), *self.fold_networks]

    def get_stored_key(self, state_key: str) -> str:
        return state_key  # these weights only travel between the processes of one run

    def get_fold(self, part: int) -> int:
        return NO_PART if part == NO_PART else part % self.model.settings.fold_count

    def get_proposer(self, part: int) -> DefectModel:
        """Return the fold network that did not train on `part`."""
        return self.fold_networks[self.get_fold(part)]

    def serialize_fold_weights(self) -> bytes:
        state = self.folds.state_dict()
        return safetensors.torch.save({self._get_fold_key(key): tensor.contiguous() for key, tensor in state.items()})

    def load_fold_weights(self, weights: bytes) -> None:
        stored = safetensors.torch.load(weights)
        self.folds.load_state_dict({key: stored[self._get_fold_key(key)] for key in self.folds.state_dict()})

    def _get_fold_key(self, state_key: str) -> str:
        fold, _, key = state_key.partition(".")
        return f"{fold}.{self.fold_networks[0].get_stored_key(key)}"

    def select_member_examples(self, examples: Sequence[Example], member_index: int) -> list[Example]:
        """The model's own networks get every example. A fold network gets no pixel of its fold's parts."""
        fold = member_index - len(self.model.get_members())
        if fold < 0:
            return list(examples)
        return [item for item in examples if fold not in (self.get_fold(item.part), self.get_fold(item.source_part))]


def get_inference_model(model: DefectModel) -> DefectModel:
    """Return `model` without any fold networks."""
    return model.model if isinstance(model, CrossValidatedModel) else model
