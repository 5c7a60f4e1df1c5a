"""What a loader needs from the samples that it serves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, SupportsIndex, TypeVar

import numpy as np

from demoreel.dataset.positions import checked_position, checked_positions
from demoreel.sampling.epochs import Epochs
from demoreel.transforms.draws import Draws
from demoreel.transforms.schema import Batch

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]
Job = Callable[[], None]
Source = TypeVar("Source", bound="BatchSource")


class PendingBatch(NamedTuple):
    """A batch in the making. Its jobs run in any order and on any threads; then `finish` gives it."""

    jobs: list[Job]
    finish: Callable[[], Batch]

    def run(self) -> Batch:
        for job in self.jobs:
            job()
        return self.finish()


class Traits(NamedTuple):
    """What decides how a source's batches are best made."""

    can_join: bool = False  # no user's function sees a batch, so several can be made as one, and on any thread
    in_memory: bool = False  # nothing is read from a file
    is_remote: bool = False


class BatchSource(ABC):
    """Numbered samples that are read a batch at a time. Also a map-style dataset for torch's DataLoader."""

    _epochs: Epochs
    _lies_in_order = True  # samples with neighbouring numbers are neighbours on disk

    def __new__(cls: type[Source], *args: Any, **options: Any) -> Source:
        source = super().__new__(cls)
        source._epochs = Epochs()
        return source

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_epochs": self._epochs.copy()}

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _start(self, samples: np.ndarray, draws: Draws, allocate: Allocate, parts: int) -> PendingBatch:
        """Do what is quick now, and split each slow read into at most `parts` jobs."""

    @abstractmethod
    def _identity(self) -> dict[str, str]:
        """Digests by name of what these samples are, for loader states. They survive moving or packing the data."""

    @property
    @abstractmethod
    def _sample_bytes(self) -> int: ...

    @property
    def _traits(self) -> Traits:
        return Traits()

    @property
    def _readable_count(self) -> int:
        """How many samples can be read. A user's subclass that renumbers them may give another `len`."""
        return len(self)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        return self._as_samples(self.take([checked_position(index, self._readable_count, "sample")]))[0]

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        """What torch's DataLoader calls for a batch. It expects a list of samples, to collate."""
        if type(self).__getitem__ is not BatchSource.__getitem__:  # DataLoader would pass a subclass's by
            return [self[index] for index in indices]
        return self._as_samples(self.take(indices))

    def _as_samples(self, batch: Batch) -> list[dict[str, Any]]:
        return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]

    def take(self, indices: Iterable[int]) -> Batch:
        """Read several samples as one batch.

        Args:
            indices: The numbers of B samples.

        Returns:
            A dict of NumPy arrays [B, ...], with a list of B strings for text.

        Raises:
            IndexError: If there is no such sample.
            DataError: If a step cannot be read.
        """
        samples = checked_positions(indices, self._readable_count, "sample")
        return self._start(samples, self._draws(samples), np.empty, 1).run()

    def set_epoch(self, epoch: int | None = None, seed: int | None = None) -> None:
        """Make indexing draw the goals and augmentations that a `Loader` with this seed draws in this epoch.

        Args:
            epoch: It holds until the next call. With none, each pass of torch's DataLoader is the next epoch, and
                indexing outside a DataLoader gives epoch 0.
            seed: With none, it stays as it is. At first it is 0.
        """
        self._epochs.choose(epoch, seed)

    def _draws(self, samples: np.ndarray) -> Draws:
        return Draws(*self._epochs.current(), samples)
