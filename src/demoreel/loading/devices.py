"""Deliver batches as torch tensors on a device.

For CUDA, a batch is filled in pinned memory, and then copied and converted on a stream of its own. Two rules keep that
safe. The batch's arrays are held, and its tensors are not handed out, until an event says that this work is done. And
each tensor is recorded on the caller's stream, so that its memory is not reused while work queued there still reads it.
"""

import math
from collections import deque
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from demoreel.errors import needing_extra
from demoreel.sampling.batches import BatchReader
from demoreel.transforms.frames import FloatConversion
from demoreel.transforms.schema import Allocate, Batch, PinnedMemory


class _Copy(NamedTuple):
    """A batch on its way to a GPU."""

    batch: Batch  # as it was made
    pinned: Batch  # what the copies read
    tensors: Batch
    done: Any  # a CUDA event


class Device:
    """Turns batches of arrays into tensors on one device."""

    def __init__(self, device: Any) -> None:
        with needing_extra("torch", "Loader(device=...)"):
            import torch
        self._device = torch.device(device)
        self._is_cuda = self._device.type == "cuda"
        if self._is_cuda and not torch.cuda.is_available():
            raise ValueError(f"device={device!r} was asked for, but this PyTorch finds no CUDA device.")
        self._conversions: Mapping[str, FloatConversion] = {}

    def take_over(self, reader: BatchReader) -> BatchReader:
        """Take on the reader's last conversions to float, and return a reader that leaves those frames as bytes."""
        if self._device.type != "cpu":  # where the conversion is fused with the other work on frames
            reader, self._conversions = reader.without_floats()
        return reader

    def allocator(self, unpinned: Allocate) -> Allocate:
        return _Pinned(self._gpu()) if self._is_cuda else unpinned

    def deliver(self, batch: Batch) -> Batch:
        """Deliver one batch, with nothing ahead."""
        factors: Batch = {}
        if self._is_cuda:
            return self._arrive(self._send(batch, self._gpu(), factors))
        return self._with_others(batch, self._convert(batch, _host_tensors(batch), factors))

    def feed(self, batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
        """Deliver batches in order. A GPU is sent the next one before it is handed this one.

        An error is raised in its batch's turn. Closing the generator closes `batches`.
        """
        with closing(batches):
            yield from self._one_ahead(batches) if self._is_cuda else map(self.deliver, batches)

    def _one_ahead(self, batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
        gpu, copies = self._gpu(), deque[_Copy]()
        factors: Batch = {}
        try:
            while True:
                try:
                    copies.append(self._send(next(batches), gpu, factors))
                except StopIteration:
                    break
                except Exception:
                    if copies:
                        yield self._arrive(copies.popleft())
                    raise
                if len(copies) > 1:
                    yield self._arrive(copies.popleft())
            if copies:
                yield self._arrive(copies.popleft())
        finally:
            if copies:  # the loop was left, and this copy's arrays are about to be reused
                copies[-1].done.synchronize()

    def _gpu(self) -> int:
        """Plain "cuda" is the caller's current GPU, which other threads do not share."""
        import torch

        return int(torch.cuda.current_device() if self._device.index is None else self._device.index)

    def _send(self, batch: Batch, gpu: int, factors: Batch) -> _Copy:
        import torch

        with torch.cuda.stream(stream := _copy_stream(gpu)):
            # This copies only what was not made in pinned memory, such as the result of a user's function.
            pinned = {name: tensor.pin_memory() for name, tensor in _host_tensors(batch).items()}
            try:
                return _Copy(batch, pinned, self._convert(batch, pinned, factors), stream.record_event())
            except BaseException:  # such as a GPU that is out of memory
                stream.synchronize()
                raise

    def _arrive(self, copy: _Copy) -> Batch:
        import torch

        # This thread waits, and not just its stream, so that the tensors are ready for any stream and the pinned memory
        # is free again. The copy does not wait for the caller's work on the GPU, and has had a step's time.
        copy.done.synchronize()
        for tensor in copy.tensors.values():
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return self._with_others(copy.batch, copy.tensors)

    def _convert(self, batch: Batch, host: Batch, factors: Batch) -> Batch:
        """Copy tensors to the device and give them their types there. `factors` keeps constants from batch to batch."""
        import torch

        tensors = {}
        for name, tensor in host.items():
            tensor, dtype = tensor.to(self._device, non_blocking=self._is_cuda), batch[name].dtype
            if conversion := self._conversions.get(name):
                if name not in factors:
                    factors[name] = torch.tensor(conversion.factors)[..., None, None].to(self._device)
                scale, bias = factors[name]
                planes = tensor.movedim(-1, -3) if conversion.has_channels else tensor.unsqueeze(-3)
                # A fused multiply and add would round once, where the CPU rounds twice.
                tensor = planes.to(torch.float32, memory_format=torch.contiguous_format).mul_(scale).add_(bias)
            elif dtype.kind == "u" and dtype.itemsize in (2, 4):
                tensor = tensor.to(torch.int32 if dtype.itemsize == 2 else torch.int64)
                tensor.bitwise_and_(int(np.iinfo(dtype).max))
            tensors[name] = tensor
        return tensors

    def _with_others(self, batch: Batch, tensors: Batch) -> Batch:
        """Add what is no array of numbers: text, and tensors that a user's function made, on the caller's stream."""
        import torch

        others = {name: value.to(self._device) for name, value in batch.items() if isinstance(value, torch.Tensor)}
        return batch | tensors | others


def _host_tensors(batch: Batch) -> Batch:
    """View the arrays of numbers as tensors.

    torch can hardly compute with unsigned integers other than uint8. Their bits travel as signed ones of the same size.
    """
    import torch

    tensors = {}
    for name, array in batch.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "buifc":
            continue
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
        if array.dtype.kind == "u" and array.itemsize > 1:
            if array.itemsize == 8 and (largest := int(array.max(initial=0))) > np.iinfo(np.int64).max:
                raise ValueError(
                    f"{name!r} holds {largest}, and the largest integer that torch computes with is 2**63 - 1. "
                    "Leave that window out, convert it in a transform, or load without device=."
                )
            array = array.view(f"i{array.itemsize}")
        tensors[name] = torch.from_numpy(array)
    return tensors


@cache
def _copy_stream(gpu: int) -> Any:
    """torch keeps freed memory for the stream that allocated it, so all loaders and epochs share one."""
    import torch

    return torch.cuda.Stream(gpu, priority=-1)  # so that a conversion does not queue behind a training step


@dataclass(frozen=True)
class _Pinned(PinnedMemory):
    """Allocates from torch's cache of pinned memory, on any thread."""

    gpu: int

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        import torch

        if dtype.kind not in "buifc" or not (size := math.prod(shape) * dtype.itemsize):
            return np.empty(shape, dtype)
        with torch.cuda.device(self.gpu):  # or a new thread would start a context on GPU 0
            return np.ndarray(shape, dtype, torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy())
