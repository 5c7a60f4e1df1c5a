"""What a format provides in order to be converted to, and what it is given.

`convert` asks a `Writer` for the fields' usual names, applies the user's, has each field placed, and then asks for the
`Output`. That is written in a hidden folder, compared with the source, and only then moved into place. So a writer
needs no care for order, locks or half-written files.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.derived_columns import resize_frames
from demoreel.dataset.field import Field, at_size
from demoreel.dataset.view import View
from demoreel.errors import DamageError, DataError, listing
from demoreel.formats.options import Option
from demoreel.formats.writing.rows import read_span
from demoreel.output.parts import ITSELF
from demoreel.output.transaction import Transaction
from demoreel.storage.locations import Location
from demoreel.version import __version__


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


@dataclass(frozen=True)
class Request:
    """What is to be converted, and the one way in which writers read it.

    Episodes are given by their position in `data`. A field's rows past an episode's last step are never read.
    """

    data: View
    options: Mapping[str, Any]  # the value of each of the writer's options, or None
    size: tuple[int, int] | None  # of every frame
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
        """Return a field at the size that was asked for."""
        return at_size(self.data.fields[key], self.size)

    def column(self, key: str) -> Column:
        """Return the source's own column, with its encoded frames if it has any, unless they have to be resized."""
        column, size = self.data.source.column(key), self.size
        return resize_frames(column, size) if size and column.field.is_picture else column

    def rows(self, key: str, position: int) -> np.ndarray:
        """Return the rows of `column(key)` that are this episode's steps."""
        start = self.data.source.column(key).starts.item(self.data.episodes.item(position))
        return np.arange(start, start + self.lengths[position])

    def origin(self, key: str, position: int) -> tuple[Column, int] | None:
        """Return the reader's column and the episode's number there, or None if its rows have been changed."""
        return self.column(key).origin(self.data.episodes.item(position))

    def pieces(self, key: str, position: int) -> Iterator[np.ndarray]:
        """Yield an episode's values in order, a few steps at a time. Each piece is valid until the next is taken."""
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
        """Return a whole episode of a field that is small."""
        field = self.field(key)
        values, done = np.empty((self.lengths[position], *field.shape), field.dtype), 0
        for piece in self.pieces(key, position):
            values[done : done + len(piece)] = piece
            done += len(piece)
        return values

    def read_error(self, key: str, position: int, step: int, cause: Exception) -> DataError:
        return self.data.source.read_error(key, self.data.episodes.item(position), step, cause)


class Output(NamedTuple):
    """One planned output. Making it reads little and writes nothing, since a dry run makes one too."""

    write: Callable[[Transaction], Location]  # into the transaction's workspace; it returns the folder or file
    expected_bytes: int
    order: Sequence[int]  # for each episode of the reopened output, its position in the request's dataset
    left_out: Sequence[LeftOut]  # such as splits or episode metadata; `convert` names fields and extra rows itself


class Writer(ABC):
    """Writes one version of one format.

    Attributes:
        name: What `convert` calls it, in full.
        opened_by: The file without which no reader opens an output, or `ITSELF` if the output is a single file. Where
            files arrive one by one, it comes last.
        options: Its own keywords of `convert`, which refuses any other.
        needs_fps: Whether `convert` is to refuse a dataset without a rate, so that `request.data.fps` is never None.
        version: It changes when the same data would give another output. With None, `overwrite` always writes anew.
        reopened_as: The format as which its output is read back, unless that is to be recognized.
    """

    name: str
    opened_by: str
    options: Mapping[str, Option] = MappingProxyType({})
    needs_fps = False
    version: str | None = __version__
    reopened_as: str | None = None

    @abstractmethod
    def default_names(self, request: Request) -> Mapping[str, str | LeftOut]:
        """Return for every field its usual name here, all distinct, or why it is better left out.

        It is called first, so it also raises ValueError for a bad option, and DataError for data that cannot go here.
        """

    @abstractmethod
    def place(self, request: Request, source: str, name: str) -> Mapped | LeftOut:
        """Decide how a field is stored under this name. Raises ValueError for a name that the format does not allow."""

    @abstractmethod
    def output(self, request: Request, fields: Sequence[Mapped]) -> Output: ...

    def exact(self) -> "Writer":
        """Return the writer for a repair, which changes no pixel. One that takes `codec="png"` for that is itself."""
        return self

    def path_at(self, out: Location) -> Location:
        """Return the output's path, given the one that the user named."""
        return out

    def vectors(self, data: View) -> Mapping[str, str]:
        """Return the roles, of "action" and "state", that are each to be one vector here, with its name."""
        return {}

    def needs_rgb(self, camera: Field) -> bool:
        """Tell whether such frames are a camera here only once they have three channels."""
        return False

    def lacking(self, request: Request, fields: Sequence[Mapped]) -> Iterable[str]:
        """Return sentences on what would keep the format's own trainer from training on the output."""
        return ()

    def own_files(self, request: Request, folder: Location, names: Sequence[str]) -> Collection[str]:
        """Return those of the files in `folder` that overwriting may delete.

        They are what the dataset there declares in its own metadata, and copies of the source's extras. Raises
        DamageError if the folder is no such dataset.
        """
        return ()

    def why_irreplaceable(self, request: Request, out: Location, names: Sequence[str]) -> str | None:
        """Say how `out`, which holds these files, is more or other than a dataset of this format. None if it is not."""
        if ITSELF in names:
            return "it is a file"
        with suppress(DamageError):
            own = self.own_files(request, out, names)
            foreign = [name for name in names if name not in own]
            return f"it holds {listing(foreign, 4)}" if foreign else None
        return "it does not open as one"
