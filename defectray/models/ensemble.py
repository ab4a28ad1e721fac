"""Several networks of one architecture, with their outputs averaged."""

import torch
from torch import Tensor, nn

from defectray.models.base import DefectModel


class Ensemble(DefectModel):
    def __init__(self, members: list[DefectModel]) -> None:
        super().__init__(members[0].spec, members[0].settings)
        self.members = nn.ModuleList(members)
        self._typed_members = members

    def forward(self, images: Tensor, brightness: Tensor) -> tuple[Tensor, Tensor]:
        anomaly_maps, class_logits = zip(*(member(images, brightness) for member in self.members), strict=True)
        return torch.stack(anomaly_maps).mean(0), torch.stack(class_logits).mean(0)

    def get_members(self) -> list[DefectModel]:
        return self._typed_members

    def get_stored_key(self, state_key: str) -> str:
        _, index, member_key = state_key.split(".", 2)
        return f"members.{index}.{self.get_members()[int(index)].get_stored_key(member_key)}"
