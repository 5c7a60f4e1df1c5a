"""What serves batches: the protocol that a loader reads through, and the base of the public classes that hold one."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, Protocol, SupportsIndex, TypeVar

import numpy as np

from demoreel.dataset.view import checked_position, checked_positions
from demoreel.sampling.epochs import Epochs
from demoreel.transforms.draws import Draws
from demoreel.transforms.frames import FloatConversion
from demoreel.transforms.schema import Allocate, Batch

Job = Callable[[], None]
Fill = Callable[[slice], None]  # fills one window of some of a batch's samples
COLUMNS = "columns"  # an entry of a mix's identity, if it has moved any dimension


class PendingBatch(NamedTuple):
    """A batch that is being made. Its jobs may run in any order and on any threads, and then `finish` gives it."""

    jobs: list[Job]
    finish: Callable[[], Batch]

    def run(self) -> Batch:
        for job in self.jobs:
            job()
        return self.finish()


class Traits(NamedTuple):
    """What decides how a reader's batches are best made."""

    can_join: bool = False  # no user's function sees a batch, so several can be made as one, and on any thread
    in_memory: bool = False  # nothing is read from a file
    is_remote: bool = False
    is_contiguous: bool = False  # samples with neighbouring numbers are neighbours on disk
    members: int = 1  # a batch is put together from the batches of so many readers, each with its own round of Python


class Supply(Protocol):
    """Frames that a pool has decoded ahead of a batch. Readers only pass it on to `sampling.gather`."""

    def filler(self, output: Any, samples: np.ndarray, planned: Any, make: Callable[[Any, Any], Fill]) -> Fill:
        """Return what fills a window. `make` gives the plain way, or one that reads the rows of another column."""


class BatchReader(Protocol):
    """Numbered samples that are read a batch at a time. This is all that a loader knows of what it serves."""

    def __len__(self) -> int: ...

    @property
    def sample_bytes(self) -> int:
        """The memory that one sample takes while its batch is made."""

    @property
    def traits(self) -> Traits: ...

    def start(
        self, samples: np.ndarray, draws: Draws, allocate: Allocate, most_jobs: int, supply: Supply | None = None
    ) -> PendingBatch:
        """Begin a batch. Do what is quick now, and split each slow read into at most `most_jobs` jobs."""

    def identity(self) -> dict[str, str]:
        """Make named digests of what the samples are, for loader states. They survive moving or packing the data."""

    def datasets(self) -> list[tuple[Any, int]]:
        """List each `SampleReader` whose frames a pool may hold, with its number of samples in an epoch."""
        return []

    def split(self, samples: np.ndarray, draws: Draws) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield the number of each of `datasets` among these samples, their places, and their numbers in it."""
        yield 0, np.arange(len(samples)), samples

    def without_floats(self) -> tuple["BatchReader", dict[str, FloatConversion]]:
        """Leave out each `ToFloat` of uint8 frames that is the last transform of its key.

        Return a reader of the same samples, and the conversions that are then still to be done, by key.
        """
        return self, {}

    def part(self, number: int, parts: int, count: int) -> tuple["BatchReader", range]:
        """Divide `count` samples into fixed parts for `own_shards`. Return one part's reader and its samples there."""
        return self, range(count * number // parts, count * (number + 1) // parts)


def read_batch(reader: BatchReader, samples: np.ndarray, seed: int = 0, epoch: int = 0) -> Batch:
    """Read a batch on the caller's thread."""
    return reader.start(samples, Draws(seed, epoch, samples), np.empty, 1).run()


Reader = TypeVar("Reader", bound=BatchReader, covariant=True)


class MapDataset(Generic[Reader]):
    """The public face of a reader, which is also a map-style dataset for torch's DataLoader.

    A user's subclass may renumber the samples with its own `__len__` and `__getitem__`.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._epochs = Epochs()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_epochs": self._epochs.copy()}

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        return self._as_samples(self.take([checked_position(index, len(self._reader), "sample")]))[0]

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        """Read a batch as a list of samples, which torch's DataLoader then collates."""
        if type(self).__getitem__ is not MapDataset.__getitem__:  # a subclass's must not be skipped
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
        samples = checked_positions(indices, len(self._reader), "sample")
        return read_batch(self._reader, samples, *self._epochs.current())

    def set_epoch(self, epoch: int | None = None, seed: int | None = None) -> None:
        """Make indexing draw the goals and augmentations that a `Loader` with this seed draws in this epoch.

        Args:
            epoch: It holds until the next call. With none, each pass of torch's DataLoader is the next epoch, and
                indexing outside a DataLoader gives epoch 0.
            seed: With none, it stays as it is. At first it is 0.
        """
        self._epochs.choose(epoch, seed)


def reader_of(samples: MapDataset[Reader]) -> Reader:
    """Return the reader behind a `Samples`, a `Mix` or a dataset of `demoreel.compat`."""
    return samples._reader


def seed_and_epoch(samples: MapDataset[BatchReader]) -> tuple[int, int]:
    """Return the seed and the epoch that indexing draws with now."""
    return samples._epochs.current()
