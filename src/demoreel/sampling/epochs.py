"""The seed and the epoch that indexing draws with, which move on with each pass of torch's DataLoader.

torch does not tell a dataset that a pass begins. But it makes new objects for each pass, and these can be seen among
the callers, through whatever wraps the dataset:

- Without workers, an iterator reads the samples.
- With workers, an iterator starts them, and so forks this process or pickles the dataset.
- A persistent worker makes a new fetcher.
"""

import json
import operator
import os
import sys
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import BufferWrapper
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from demoreel.runtime.threads import at_fork
from demoreel.transforms.base import at_least

_COUNT_BYTES, _CHOICE_BYTES = 8, 1024


class Epochs:
    """One source's seed and epoch, and its count of passes.

    Each DataLoader counts its own passes, and starts at the first epoch that no earlier one has used. The process that
    holds the DataLoader does the counting, so the number of workers makes no difference.
    """

    def __init__(self) -> None:
        self.seed = 0
        self.chosen: int | None = None  # by `set_epoch`, and then passes do not change it
        self._unused = 0
        self._of_iterator: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._next_of_sampler: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # a sampler stands for its loader
        self._link: _Link | None = None
        self._first_in_worker: int | None = None
        self._pass_in_worker = -1
        _everyone.add(self)

    def choose(self, epoch: int | None, seed: int | None) -> None:
        chosen = None if epoch is None else at_least(0, "epoch", epoch)
        self.chosen, self.seed = chosen, self.seed if seed is None else operator.index(seed)
        self._link = self._own_link()  # a choice that is made in a worker holds there alone
        if self._link is not None:
            self._link.send(self.chosen, self.seed)

    def current(self) -> tuple[int, int]:
        """Return the seed and the epoch for a read that is made now, by this thread."""
        counted = 0
        if (data := sys.modules.get("torch.utils.data")) is not None:
            if (worker := data.get_worker_info()) is not None:
                counted = self._in_worker(worker, _caller("fetch", data._utils.fetch._BaseDatasetFetcher))
            elif (iterator := _caller("_next_data", data.dataloader._BaseDataLoaderIter)) is not None:
                counted = self._begin(iterator, is_read=True)
        return self.seed, counted if self.chosen is None else self.chosen

    def copy(self) -> "Epochs":
        """Make the count for a copied dataset, which starts anew unless the copy is sent to a DataLoader's worker."""
        other = Epochs()
        other.seed, other.chosen = self.seed, self.chosen
        if (iterator := _starting_workers()) is not None and get_spawning_popen() is not None:
            self._prepare_workers(iterator)
            other._first_in_worker, other._link = self._first_in_worker, self._link
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return Epochs, (), {name: getattr(self, name) for name in ("seed", "chosen", "_first_in_worker", "_link")}

    def _begin(self, iterator: Any, is_read: bool) -> int:
        """Return the epoch of this iterator's pass. `is_read` says that the pass is known to read this source."""
        if (epoch := self._of_iterator.get(iterator)) is None:
            if (link := self._own_link()) is not None:
                self._unused = max(self._unused, link.unused[0])
            # Persistent workers count their later passes themselves.
            epoch = self._unused if iterator._persistent_workers else self._next_of(iterator._index_sampler)
            self._of_iterator[iterator] = epoch
        if is_read:
            self._unused = max(self._unused, epoch + 1)
        return epoch

    def _next_of(self, sampler: Any) -> int:
        """Take the next epoch of the loader that has this sampler."""
        for earlier in list(self._of_iterator):
            if earlier._index_sampler is sampler and not earlier._num_yielded:
                return self._of_iterator.pop(earlier)  # Lightning makes an iterator, and replaces it unread
        epoch = self._unused
        with suppress(TypeError):  # a list serves as a sampler too, and takes no weak reference
            epoch = self._next_of_sampler.get(sampler, epoch)
            self._next_of_sampler[sampler] = epoch + 1
        return epoch

    def _prepare_workers(self, iterator: Any) -> None:
        self._first_in_worker = self._begin(iterator, _holds(iterator._dataset, self))
        if self._own_link() is None:
            self._link = _Link()
            self._link.send(self.chosen, self.seed)

    def _in_worker(self, worker: Any, fetcher: Any) -> int:
        if fetcher is None:
            return 0
        # A source that was made in the worker knows of no earlier pass. But torch has drawn a seed for this one.
        first = (worker.seed - worker.id) % 2**31 if self._first_in_worker is None else self._first_in_worker
        if (number := _fetchers.number_of(fetcher)) != self._pass_in_worker and (link := self._link) is not None:
            self._pass_in_worker = number
            link.unused[0] = max(link.unused[0], first + number + 1)
            if number:  # for its first pass, a worker has what was chosen when it started
                self.chosen, self.seed = link.receive()
        return first + number

    def _own_link(self) -> "_Link | None":
        """A forked rank inherits a link, but its workers need one of their own."""
        return self._link if self._link is not None and self._link.owner == os.getpid() else None


class _Link:
    """Memory that a process shares with its DataLoaders' workers: a count, and then the choice as text.

    It is no `RawValue`, whose type cannot be sent by a pickler that was at work before the first one was made.
    """

    def __init__(self) -> None:
        self.owner, self._memory = os.getpid(), BufferWrapper(_COUNT_BYTES + _CHOICE_BYTES)
        self.unused[0] = 0

    @property
    def unused(self) -> memoryview:
        """One number: the first epoch not yet used. Only workers know for sure that their pass reads this source."""
        return self._memory.create_memoryview()[:_COUNT_BYTES].cast("q")

    def send(self, epoch: int | None, seed: int) -> None:
        """Pass a choice on to persistent workers."""
        self._memory.create_memoryview()[_COUNT_BYTES:] = json.dumps([epoch, seed]).encode().ljust(_CHOICE_BYTES)

    def receive(self) -> tuple[int | None, int]:
        epoch, seed = json.loads(bytes(self._memory.create_memoryview()[_COUNT_BYTES:]))
        return epoch, seed


class _Fetchers:
    """Counts a worker's passes."""

    _latest: Any = None
    _number = -1

    def number_of(self, fetcher: Any) -> int:
        if fetcher is not self._latest:
            self._latest, self._number = fetcher, self._number + 1
        return self._number


def _caller(method: str, kind: type) -> Any:
    """Find the object of this kind whose method is running in this thread, or None."""
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None:
        if frame.f_code.co_name == method and isinstance(found := frame.f_locals.get("self"), kind):
            return found
    return None


def _starting_workers() -> Any:
    """Find the DataLoader's iterator that is starting its workers. A forked worker has it among its callers too."""
    if (data := sys.modules.get("torch.utils.data")) is None or data.get_worker_info() is not None:
        return None
    return _caller("__init__", data.dataloader._BaseDataLoaderIter)


def _holds(dataset: Any, epochs: Epochs) -> bool:
    """Tell whether the dataset has these epochs, or holds one that does, as torch's `Subset` and `ConcatDataset` do."""
    own = getattr(dataset, "__dict__", {})
    several = own.get("datasets")
    inner = [own.get("dataset"), *(several if isinstance(several, list | tuple) else ())]
    is_owner = any(value is epochs for value in own.values())
    return is_owner or any(_holds(one, epochs) for one in inner if one is not None)


def _before_fork() -> None:
    if (iterator := _starting_workers()) is not None:
        for epochs in list(_everyone):
            epochs._prepare_workers(iterator)


_everyone: WeakSet[Epochs] = WeakSet()
_fetchers = _Fetchers()
at_fork(before=_before_fork)
