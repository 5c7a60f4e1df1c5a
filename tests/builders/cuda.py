"""A stand-in for CUDA on the CPU, whose streams do their work as late as they may. It fails on any use out of order.

Tensors "on the GPU" are CPU tensors that hold rubbish until someone waits for the stream that fills them.
"""

import ctypes
import threading
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

RUBBISH = 0xA5


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Stream:
    def __init__(self, gpu):
        self.gpu, self.work, self.done = gpu, [], 0

    def record_event(self):
        count = len(self.work)
        return SimpleNamespace(synchronize=lambda: self.synchronize(count))

    def synchronize(self, count=None):
        with torch._C.DisableTorchFunction():
            while self.done < (len(self.work) if count is None else count):
                work, self.work[self.done] = self.work[self.done], None
                self.done += 1
                work()


class Block:
    """Pinned memory. Once it is freed it holds rubbish, as if another batch had been given it."""

    def __init__(self, size):
        self.memory, self.is_free = np.full(size, RUBBISH, np.uint8), False
        self.addresses = range(self.memory.ctypes.data, self.memory.ctypes.data + size)

    def free(self):
        self.memory[:], self.is_free = RUBBISH, True


class FakeCuda(TorchFunctionMode):
    def __init__(self, monkeypatch, current_gpu=1):
        super().__init__()
        self.own_stream = self.current = Stream(current_gpu)
        self.streams, self.blocks = [], []
        self.sent = []  # the dtype and shape of each copy that did not block
        self.pinned_late = []  # and of each array that was pinned by a copy
        self.pinned_for = set()  # the GPUs that were current in the threads that allocated
        self.memory = {}  # by its address on the GPU
        self._thread, self._empty = threading.local(), torch.empty
        monkeypatch.setattr(torch, "empty", self._allocate)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda one, by: self.memory[address(one)].users.add(by))
        for name, value in {
            "is_available": lambda: True,
            "current_device": lambda: current_gpu,
            "current_stream": lambda device: self.current,
            "Stream": lambda gpu, priority: self.streams.append(Stream(gpu)) or self.streams[-1],
            "stream": self._using_stream,
            "device": self._using_gpu,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)

    @property
    def is_busy(self):
        return any(stream.done < len(stream.work) for stream in self.streams)

    def read(self, tensor):
        """Use a tensor as a training step does."""
        memory = self.memory[address(tensor)]
        assert memory.stream.done >= memory.ready_at, "read before it was filled"
        assert self.current in memory.users, "it could be reused while this stream reads it"
        return tensor.numpy()

    @contextmanager
    def _using_stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def _using_gpu(self, gpu):
        self._thread.gpu = gpu
        yield
        del self._thread.gpu

    def _allocate(self, *size, pin_memory=False, **options):
        if not pin_memory:
            return self._empty(*size, **options)
        self.pinned_for.add(getattr(self._thread, "gpu", 0))
        return self._pinned(*size)

    def _pinned(self, size):
        self.blocks.append(block := Block(size))
        weakref.finalize(lease := block.memory[:], block.free)
        return torch.from_numpy(lease)

    def _block_of(self, tensor):
        return next((block for block in self.blocks if tensor.data_ptr() in block.addresses), None)

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        tensors = [one for one in arguments if isinstance(one, torch.Tensor)]
        if name == "pin_memory":
            if self._block_of(tensor := tensors[0]):
                return tensor
            self.pinned_late.append((tensor.dtype, tuple(tensor.shape)))
            return self._pinned(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)
        if name == "to" and getattr(arguments[1], "type", None) == "cuda":
            return self._copy(tensors[0], options.get("non_blocking"))
        if name in ("to", "mul_", "add_", "bitwise_and_") and address(tensors[0]) in self.memory:
            assert all(self.memory[address(one)].stream is self.current for one in tensors), "no stream waited"
            if name.endswith("_"):
                return self._queue(tensors[0], lambda: function(*arguments, **options))
            out = function(*arguments, **options)
            return self._queue(out, lambda: out.copy_(function(*arguments, **options)))
        return function(*arguments, **options)

    def _copy(self, tensor, non_blocking):
        out = torch.empty_like(tensor)
        if not non_blocking:
            self._queue(out, lambda: out.copy_(tensor))
            self.current.synchronize()
            return out
        block, source = self._block_of(tensor), tensor.data_ptr()  # the copy itself keeps nothing alive
        assert block, "a copy from pageable memory blocks"
        assert self.current is not self.own_stream, "the copy would wait for the training step"
        self.sent.append((tensor.dtype, tuple(tensor.shape)))
        ctypes.memset(out.data_ptr(), RUBBISH, out.nbytes)

        def copy():
            assert not block.is_free, "freed before it was copied"
            ctypes.memmove(out.data_ptr(), source, out.nbytes)

        return self._queue(out, copy)

    def _queue(self, out, work):
        stream = self.current
        stream.work.append(work)
        self.memory[address(out)] = SimpleNamespace(out=out, stream=stream, ready_at=len(stream.work), users={stream})
        return out
