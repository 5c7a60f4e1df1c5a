"""Deliver batches as torch tensors on a device."""

from typing import Any

import numpy as np

from demoreel.errors import needing_extra
from demoreel.sampling.batches import Allocate
from demoreel.transforms.schema import Batch


class Device:
    """Delivers batches as tensors. For CUDA they are filled in pinned memory and copied without blocking."""

    def __init__(self, device: Any) -> None:
        with needing_extra("torch", "Loader(device=...)"):
            import torch
        self._device = torch.device(device)
        self._pins = self._device.type == "cuda"
        if self._pins and not torch.cuda.is_available():
            raise ValueError(f"device={device!r} was asked for, but this PyTorch finds no CUDA device.")

    def allocator(self, unpinned: Allocate) -> Allocate:
        return _pinned if self._pins else unpinned

    def deliver(self, batch: Batch) -> Batch:
        return {name: self._moved(_signed(name, value)) for name, value in batch.items()}

    def _moved(self, array: Any) -> Any:
        import torch

        if not isinstance(array, np.ndarray) or array.dtype.kind not in "buifc":
            return array.to(self._device) if isinstance(array, torch.Tensor) else array
        tensor = _tensor_of(np.require(array, requirements=["C", "W"]))
        return (tensor.pin_memory() if self._pins else tensor).to(self._device, non_blocking=self._pins)


def _signed(name: str, array: Any) -> Any:
    """torch can hardly compute with unsigned integers other than uint8, so they get a signed type that holds them."""
    if not isinstance(array, np.ndarray) or array.dtype.kind != "u" or array.itemsize == 1:
        return array
    if array.itemsize == 8 and (largest := int(array.max(initial=0))) > np.iinfo(np.int64).max:
        raise ValueError(
            f"{name!r} holds {largest}, and the largest integer that torch computes with is 2**63 - 1. "
            "Leave that window out, convert it in a transform, or load without device=."
        )
    return array.astype(np.int32 if array.itemsize == 2 else np.int64)


def _tensor_of(array: np.ndarray) -> Any:
    """Part of a tensor comes as a view of that tensor: only so does torch keep pinned memory until it is copied."""
    import torch

    tensor, whole = torch.from_numpy(array), array.base
    while isinstance(whole, np.ndarray):
        whole = whole.base
    if not isinstance(whole, torch.Tensor) or not array.size:
        return tensor
    if whole.dtype != tensor.dtype or not whole.is_contiguous():
        return tensor.clone()
    first = (tensor.data_ptr() - whole.data_ptr()) // array.itemsize
    return whole.view(-1)[first : first + array.size].view(array.shape)


def _pinned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    import torch

    return torch.empty(shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, pin_memory=True).numpy()
