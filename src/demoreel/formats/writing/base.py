"""What a format provides in order to be converted to, and what it is given.

The core asks a target for names, applies the user's, has each field placed, and then asks for the output's parts. It
writes those in a hidden folder, has the target finish it, compares it with the source, and only then moves it into
place. So a target needs no care for order, locks or half-written files.

What is to be converted, and the one way that targets read it.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.derived_columns import resized
from demoreel.dataset.field import Field
from demoreel.dataset.view import View
from demoreel.errors import DataError, listing, suggestion
from demoreel.formats.writing.rows import read_span
from demoreel.output.parts import Part, Receipt

_TARGETS = {
    "lerobot-v3.0": "demoreel.formats.lerobot.writer:V30",
    "lerobot-v2.1": "demoreel.formats.lerobot.writer:V21",
    "rlds": "demoreel.formats.rlds.writer:RLDS",
    "hdf5": "demoreel.formats.hdf5.writer:HDF5",
}
_NEWEST = {"lerobot": "lerobot-v3.0"}


@dataclass(frozen=True)
class Options:
    """The keywords of `convert`, which describes them. None leaves the choice to the target."""

    codec: str | None = None
    quality: int | None = None
    keyframe_interval: int | None = None
    size: tuple[int, int] | None = None
    modality: bool = False


@dataclass(frozen=True)
class Request:
    """Episodes are given by their position in `data`. A field's rows past an episode's last step are never read."""

    data: View
    options: Options
    name: str  # of the output's folder or file
    parent: str = ""  # the name of the folder around that

    @cached_property
    def lengths(self) -> list[int]:
        return self.data.lengths.tolist()

    @cached_property
    def splits(self) -> dict[str, list[int]]:
        """The positions in each of the source's splits that has any. They may overlap, and need not cover all."""
        members = {name: np.isin(self.data.episodes, numbers) for name, numbers in self.data.source.splits.items()}
        return {name: np.flatnonzero(is_in).tolist() for name, is_in in members.items() if is_in.any()}

    def field(self, key: str) -> Field:
        """At the size asked for."""
        field, size = self.data.fields[key], self.options.size
        return replace(field, shape=(*size, *field.shape[2:])) if size and field.is_picture else field

    def column(self, key: str) -> Column:
        """The source's own column, with its encoded frames if it has any, unless they have to be resized."""
        column, size = self.data.source.column(key), self.options.size
        return resized(column, size) if size and column.field.is_picture else column

    def rows(self, key: str, position: int) -> np.ndarray:
        """The rows of `column(key)` that are this episode's steps."""
        start = self.data.source.column(key).starts.item(self.data.episodes.item(position))
        return np.arange(start, start + self.lengths[position])

    def pieces(self, key: str, position: int) -> Iterator[np.ndarray]:
        """An episode's values from front to back, a few steps at a time. Each is valid until the next is taken."""
        column, rows = self.column(key), self.rows(key, position)
        first = rows.item(0) if len(rows) else 0
        for row, values in read_span(column, first, first + len(rows)):
            if isinstance(values, DataError):
                raise self.read_error(key, position, row - first, values)
            if values.shape[1:] != column.field.shape or values.dtype != column.field.dtype:
                found, usual = f"{values.dtype} {values.shape[1:]}", f"{column.field.dtype} {column.field.shape}"
                raise self.read_error(key, position, row - first, DataError(f"It is {found}, and others are {usual}."))
            yield values

    def values(self, key: str, position: int) -> np.ndarray:
        """A whole episode of a field that is small."""
        field = self.field(key)
        values, done = np.empty((self.lengths[position], *field.shape), field.dtype), 0
        for piece in self.pieces(key, position):
            values[done : done + len(piece)] = piece
            done += len(piece)
        return values

    def read_error(self, key: str, position: int, step: int, cause: Exception) -> DataError:
        return self.data.source.read_error(key, self.data.episodes.item(position), step, cause)


@dataclass(frozen=True)
class Mapped:
    """Where one field of the source goes in a conversion.

    Attributes:
        source: Its key in the source.
        name: What the target's own tool calls it.
        key: Its key when demoreel opens the output.
        field: The field as it is read from the output: resized, and perhaps reshaped or widened without loss.
        stored_as: A few words on its encoding, such as "av1 video" or "JPEG, copied".
        lossy: Whether it is compared by PSNR. Everything else must come back exactly.
    """

    source: str
    name: str
    key: str
    field: Field
    stored_as: str = ""
    lossy: bool = False


@dataclass(frozen=True)
class LeftOut:
    """Something that a conversion's output does not hold.

    Attributes:
        what: A field's key, or words such as "episode metadata".
        why: The reason.
    """

    what: str
    why: str


class Output(Protocol):
    """Making one reads little and writes nothing, since a dry run makes one too."""

    @property
    def parts(self) -> Sequence[Part]:
        """Written on threads, each to a file that can also seek and read. Their `expected_bytes` give the size."""
        ...

    @property
    def order(self) -> Sequence[int]:
        """For each episode of the reopened output, its position in the request's dataset."""
        ...

    @property
    def left_out(self) -> Sequence[LeftOut]:
        """Besides fields and extra rows, which the core names: splits or episode metadata, say."""
        ...

    def finish(self, folder: Path, receipts: Mapping[str, Receipt]) -> None:
        """Add the remaining files to `folder`, which may hold the parts. It may run again, so it leaves those alone."""
        ...


class Target(Protocol):
    """Each is an instance, named in the table above."""

    @property
    def needs_fps(self) -> bool:
        """If so, the core refuses a dataset without a rate, and `request.data.fps` is never None."""
        ...

    @property
    def options(self) -> Sequence[str]:
        """Which of "codec", "quality", "keyframe_interval" and "modality" it takes. The core refuses the others."""
        ...

    @property
    def opened_by(self) -> str:
        """The file without which no reader opens an output. Where files arrive one by one, it comes last."""
        ...

    def own_files(self, request: Request, folder: Path, names: Sequence[str]) -> Collection[str]:
        """Those of the files in `folder` that overwriting may delete. Raises DataError if it is no such dataset.

        They are what its own metadata declares, and copies of the source's extras. A single file has none.
        """
        ...

    def vectors(self, data: View) -> Mapping[str, str]:
        """The roles, of "action" and "state", that this dataset is to have as one vector here, with its name."""
        ...

    def needs_rgb(self, camera: Field) -> bool:
        """Whether such frames are a camera here only once they have three channels."""
        ...

    def lacking(self, request: Request, fields: Sequence[Mapped]) -> Iterable[str]:
        """Sentences on what would keep the format's own trainer from training on the output."""
        ...

    def default_names(self, request: Request) -> Mapping[str, str | LeftOut]:
        """For every field of the source, its usual name here, all distinct; or why it is better left out.

        It is called first, so it also raises ValueError for a bad option, and DataError for data that cannot go here.
        """
        ...

    def place(self, request: Request, source: str, name: str) -> Mapped | LeftOut:
        """`name` is the default or the user's. Raises ValueError for a name that the format does not allow."""
        ...

    def output(self, request: Request, fields: Sequence[Mapped]) -> Output: ...


@runtime_checkable
class FileOutput(Protocol):
    """An output that is also this is a single file: its only part lays the file out, and others then fill it in."""

    def fillers(self, file: Path, receipt: Receipt) -> Sequence[Part]:
        """Each writes into `file`, and leaves its own file empty."""
        ...

    @property
    def skeleton(self) -> Part:
        """For a place where a file cannot be filled in: what that only part writes, without the room that it leaves."""
        ...

    def pieces(self, skeleton: Path, receipt: Receipt) -> Sequence[Part]:
        """Joined in this order, they are the file."""
        ...


def load_target(name: str) -> tuple[str, Target]:
    """The target's full name, and the target."""
    name = _NEWEST.get(name, name)
    if name not in _TARGETS:
        known = [*_NEWEST, *_TARGETS]
        raise ValueError(f"There is no target {name!r}.{suggestion(str(name), known)} Choose from {listing(known)}.")
    module, _, attribute = _TARGETS[name].partition(":")
    return name, getattr(import_module(module), attribute)
