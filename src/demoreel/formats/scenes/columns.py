"""Columns over frame files. Each frame is its own file, so a bad one costs only its own step."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn, Gap
from demoreel.dataset.field import Field
from demoreel.dataset.small_columns import EpisodeValues, SmallColumns
from demoreel.errors import DataError
from demoreel.formats.scenes.frame import NOT_RAW, Frame
from demoreel.formats.scenes.index import Index
from demoreel.storage.scattered import Span, looking_ahead

Faults = Mapping[int, str]  # why a step cannot be read


class LargeColumn(DecodedColumn):
    """Pictures and other large arrays, read from inside each frame's pickle by offset."""

    def __init__(self, key: str, field: Field, starts: np.ndarray, index: Index, faults: Sequence[Faults]) -> None:
        super().__init__(field, starts, _gaps(faults, starts))
        self._key = key
        self._index = index

    def prepare(self) -> None:
        self._index.prepare()

    def holes(self) -> dict[int, str]:
        starts = enumerate(self.starts[:-1].tolist())
        return {
            start + step: fault
            for scene, start in starts
            for step, fault in self._index.values(scene, self._key).faults.items()
        }

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        buffer = np.empty(0, np.uint8)
        scenes = self.starts.searchsorted(rows, side="right") - 1
        steps = zip(scenes.tolist(), (rows - self.starts[scenes]).tolist(), strict=True)
        for scene, step in looking_ahead(self._index.scenes[0].folder, steps, self._span):
            values, file = self._index.values(scene, self._key), self._index.scenes[scene].files[step]
            if step in values.faults:
                raise DataError(values.faults[step])
            offset, number = values.rows[step].tolist()
            if offset == NOT_RAW:
                value = Frame(file).value(self._key)
            else:
                layout = values.layouts[number]
                if buffer.shape != layout.stored_shape or buffer.dtype != layout.stored_dtype:
                    buffer = np.empty(layout.stored_shape, layout.stored_dtype)
                file.open().read_into(offset, buffer.data.cast("B"))
                value = buffer.transpose(layout.axes)
            yield value.astype(self.field.dtype, copy=False)

    def _span(self, place: tuple[int, int]) -> list[Span]:
        scene, step = place
        offset = self._index.values(scene, self._key).rows.item(step, 0)
        return [(self._index.scenes[scene].files[step], offset, self.field._step_bytes)]


def small_column(
    key: str, field: Field, starts: np.ndarray, index: Index, faults: Sequence[Faults], small: SmallColumns
) -> Column:
    gaps = _gaps(faults, starts)
    firsts = zip(starts.tolist(), faults, strict=False)
    holes = {start + step: fault for start, steps in firsts for step, fault in steps.items()}

    def scenes() -> Iterator[EpisodeValues]:
        index.prepare()
        for scene, known in enumerate(faults):
            values = index.values(scene, key)
            unforeseen = [fault for step, fault in values.faults.items() if step not in known]
            yield (
                DataError(unforeseen[0])
                if unforeseen
                else values.rows[: gaps[scene].first_step if scene in gaps else None]
            )

    return small.make(key, field, starts, scenes, gaps, holes)


def _gaps(faults: Sequence[Faults], starts: np.ndarray) -> dict[int, Gap]:
    """The faults that run on to the end of their scene."""
    gaps = {}
    for scene, (steps, first) in enumerate(zip(faults, np.diff(starts).tolist(), strict=True)):
        while first - 1 in steps:
            first -= 1
        if first in steps:
            gaps[scene] = Gap(first, steps[first])
    return gaps
