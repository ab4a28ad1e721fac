"""The gradient descent loop for one network on one worker, and its checkpoint file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from defectray.training.data_loading import load_batches
from defectray.training.stages import GradientMethod

CHECKPOINT_VERSION = 3
_MAX_GRADIENT_NORM = 2.0


class Checkpoint(TypedDict):
    weights: dict[str, Tensor]
    optimizer: dict[str, Any]
    scaler: dict[str, Any]
    losses: Tensor  # (total steps,)
    completed_steps: int


def read_checkpoint(directory: str, member_index: int) -> Checkpoint:
    return torch.load(_get_checkpoint_path(directory, member_index), map_location="cpu", weights_only=True)


def _get_checkpoint_path(directory: str, member_index: int) -> Path:
    return Path(directory, f"member-{member_index}.pt")


class _LossModule[BatchType](nn.Module):
    """DistributedDataParallel only synchronizes gradients of a computation that passes through `forward`."""

    def __init__(self, method: GradientMethod[Any, BatchType]) -> None:
        super().__init__()
        self.model = method.model
        self._method = method

    def forward(self, batch: BatchType) -> Tensor:
        return self._method.compute_loss(batch)


class Trainer[BatchType]:
    """Runs a method's steps. Gradients are averaged over `process_group`, if there is one."""

    def __init__(
        self,
        method: GradientMethod[Any, BatchType],
        total_steps: int,
        device: torch.device,
        process_group: ProcessGroup | None = None,
    ) -> None:
        self.completed_steps = 0
        self._method = method
        self._device = device
        self._process_group = process_group
        self._model: nn.Module = method.model.to(device).channels_last()
        self._optimizer = method.create_optimizer()
        self._peak_learning_rates = [group["lr"] for group in self._optimizer.param_groups]
        self._scaler = torch.amp.GradScaler(device.type, enabled=device.type == "cuda")
        self._losses = torch.zeros(total_steps, device=device)
        self._loss_module: nn.Module = _LossModule(method)
        if process_group:  # the encoder's parameters are unused while only the head is trained
            self._loss_module = nn.parallel.DistributedDataParallel(
                self._loss_module, process_group=process_group, find_unused_parameters=True
            )

    def run_steps(self, steps: range, batch_size: int, dataloader_workers: int = 0) -> Iterator[None]:
        """Yield after each step. The result depends only on the state that `save_checkpoint` had before `steps`."""
        method = self._method
        rank = self._process_group.rank() if self._process_group else 0
        if steps.start > 0:
            if self._process_group:  # a checkpoint has only the first rank's buffers
                for buffer in self._model.buffers():
                    torch.distributed.broadcast(buffer, group=self._process_group, group_src=0)
            self._model.eval()
            method.mine_examples(steps, np.random.default_rng([method.seed, steps.start, rank, 1]))
        method.set_training_mode()

        def sample_batch(step: int) -> BatchType:
            return method.sample_batch(step, batch_size, rank)

        for step, batch in zip(steps, load_batches(self._device, sample_batch, steps, dataloader_workers), strict=True):
            torch.manual_seed(np.random.default_rng([method.seed, step, rank]).integers(1 << 62))  # for dropout
            self._run_step(step, batch)
            yield

    def _run_step(self, step: int, batch: BatchType) -> None:
        factor = self._method.compute_learning_rate_factor(step, len(self._losses))
        for group, peak_learning_rate in zip(self._optimizer.param_groups, self._peak_learning_rates, strict=True):
            group["lr"] = peak_learning_rate * factor
        with torch.autocast(self._device.type, torch.float16, enabled=self._scaler.is_enabled()):
            loss = self._loss_module(batch)
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self._model.parameters(), _MAX_GRADIENT_NORM, foreach=True)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._losses[step] = loss.detach()
        self.completed_steps = step + 1

    def save_checkpoint(self, directory: str, member_index: int) -> None:
        checkpoint: Checkpoint = {
            "weights": self._model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "losses": self._losses,
            "completed_steps": self.completed_steps,
        }
        torch.save(checkpoint, _get_checkpoint_path(directory, member_index))

    def load_checkpoint(self, directory: str, member_index: int) -> None:
        checkpoint = read_checkpoint(directory, member_index)
        self._model.load_state_dict(checkpoint["weights"])
        self._optimizer.load_state_dict(checkpoint["optimizer"])
        self._scaler.load_state_dict(checkpoint["scaler"])
        self._losses = checkpoint["losses"].to(self._device)
        self.completed_steps = checkpoint["completed_steps"]
