"""Asynchronous host-to-device transfer."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor


def stack_on_device(device: torch.device, arrays: Sequence[np.ndarray | Tensor]) -> Tensor:
    """Stack `arrays` on `device`. Pinned memory and a separate stream let the copy overlap the previous batch."""
    if isinstance(arrays[0], Tensor):
        return torch.stack([torch.as_tensor(array) for array in arrays]).to(device)
    shape = (len(arrays), *arrays[0].shape)
    dtype = getattr(torch, arrays[0].dtype.name)
    host_tensor = torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")
    np.stack(arrays, out=host_tensor.numpy())
    if device.type != "cuda":
        return host_tensor
    copy_stream = _get_copy_stream(device)
    with torch.cuda.stream(copy_stream):
        device_tensor = host_tensor.to(device, non_blocking=True)
    compute_stream = torch.cuda.current_stream(device)
    compute_stream.wait_stream(copy_stream)
    device_tensor.record_stream(compute_stream)
    return device_tensor


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
