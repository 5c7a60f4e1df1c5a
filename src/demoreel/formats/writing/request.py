"""What is to be converted, and the one way that targets read it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.derived_columns import resized
from demoreel.dataset.field import Field
from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.formats.writing.rows import read_span

if TYPE_CHECKING:
    from demoreel.formats.writing.extras import Extras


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

    @cached_property
    def extras(self) -> "Extras":
        from demoreel.formats.writing.extras import Extras

        return Extras(self.data)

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
