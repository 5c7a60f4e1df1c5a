"""Decode the frames of a run of samples ahead of their batches, and hold them in as few bytes as give the same values.

What is held only saves time. A sample whose frames are missing, because they are damaged or there was no room, is read
in its turn as the plain loader reads it, and so raises the same error.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from demoreel.dataset.column import Column, each_distinct, read_values, readable_rows, runs
from demoreel.dataset.field import Field
from demoreel.errors import DamageError
from demoreel.media.yuv import YuvFrame, write_pixels
from demoreel.runtime.threads import raise_if_cancelled
from demoreel.sampling.batches import Fill
from demoreel.sampling.gather import BatchAnchors, Gatherer, Output, Planned
from demoreel.transforms.pipeline import FrameChain

_OBJECT_BYTES = 512  # what Python needs to keep track of one frame
_BLOCK_BYTES = 8 << 20
_ROWS_KEPT_TOGETHER = 32
_EPISODES_TRIED = 3
_EPISODES_OF_A_MERGE = 16  # that are measured, at even distances
_PATIENCE_SECONDS = 0.1  # between two looks at whether the loop has been left


class Memory:
    """Counts the bytes that held frames take. Any thread may let a frame go, but only one asks for the count."""

    def __init__(self) -> None:
        self.changes: deque[int] = deque()
        self._used = 0

    @property
    def used(self) -> int:
        while self.changes:
            self._used += self.changes.popleft()
        return self._used


class Held:
    """The place of one frame, which `loading` fills. It is given back when the last sample that needs it is gone.

    The loader's own thread allocates all places, since malloc would not pass freed memory from thread to thread.
    """

    __slots__ = ("__weakref__", "_buffer", "_memory", "_size", "loading", "value")

    def __init__(self, size: int, memory: Memory) -> None:
        self._memory, self._size = memory, size + _OBJECT_BYTES
        memory.changes.append(self._size)
        self._buffer = np.empty(size, np.uint8)
        self.value: np.ndarray | YuvFrame | None = None
        self.loading: Future[None] | None = None

    def __del__(self) -> None:
        self._memory.changes.append(-self._size)

    def store(self, frame: np.ndarray | YuvFrame) -> None:
        if (more := frame.nbytes - len(self._buffer)) > 0:  # a camera's videos may differ in their pixel format
            self._buffer, self._size = np.empty(frame.nbytes, np.uint8), self._size + more
            self._memory.changes.append(more)
        if isinstance(frame, YuvFrame):
            self.value = frame.copy_into(self._buffer)
        else:
            value: np.ndarray = np.ndarray(frame.shape, frame.dtype, self._buffer)
            value[...] = frame
            self.value = value


# Takes the places that a load fills, and the load, which yields after each frame so that it can be stopped.
Submit = Callable[[Sequence[Held], Iterator[None]], None]
# For each window's name, how many of its transforms are done, and a frame for each of its slots.
HeldWindows = dict[str, tuple[int, list[Held]]]


class Shelf:
    """Holds the frames of the windows that read one field at one size.

    They are held as they are decoded, and shared by the samples that need them. But if a window's first `done`
    transforms make its frames smaller, as a crop does, each sample holds its own results instead.
    """

    def __init__(self, gatherer: Gatherer, outputs: list[Output], episodes: np.ndarray, memory: Memory) -> None:
        self._gatherer, self._outputs, self._episodes, self._memory = gatherer, outputs, episodes, memory
        self.column = outputs[0].column
        self.slots = sum(math.prod(output.bound.spec.time) for output in outputs)
        self.stored_bytes = outputs[0].bound.stored.nbytes  # of a frame before any resizing
        self.done = 0
        self._by_row: MutableMapping[int, Held] = WeakValueDictionary()
        self._keeps = False

    @cached_property
    def decoded_bytes(self) -> int:
        """The bytes of a frame as it is decoded. For most video that is half of what its RGB pixels take."""
        episodes, whole = self._episodes, self.column.field.nbytes
        if not self.column.is_video:
            return whole
        if self.column.is_merged:  # a part may hold stills, or video of another pixel format
            spread = np.linspace(0, len(episodes) - 1, min(len(episodes), _EPISODES_OF_A_MERGE)).astype(int)
            return min(whole, max(self._first_frames_bytes(episodes[spread]), default=whole))
        return min(whole, next(self._first_frames_bytes(episodes[:_EPISODES_TRIED]), whole))

    def _first_frames_bytes(self, episodes: np.ndarray) -> Iterator[int]:
        for episode in episodes.tolist():
            with suppress(DamageError):
                yield from [frame.nbytes for frame in self.column.each_compact(readable_rows(self.column, episode)[:1])]

    def bytes_to_keep(self) -> int:
        """Count the bytes of all frames of the episodes that have samples."""
        return int(np.diff(self.column.starts)[np.unique(self._episodes)].sum()) * (self.decoded_bytes + _OBJECT_BYTES)

    def keep_everything(self) -> None:
        self._by_row, self._keeps = {}, True

    def choose_form(self, run: BatchAnchors) -> float:
        """Choose the form in which samples like these take the least room. Return the mean bytes for each."""
        _, uses = np.unique(self._rows(run), return_counts=True)
        # A frame stays until the last of its samples leaves, which takes up to twice as long as it does for one.
        costs = [2 * float((uses / (uses + 1)).sum()) * (self.decoded_bytes + _OBJECT_BYTES)]
        output, *others = self._outputs
        if not others and output.bound.is_as_stored:
            costs += [int(uses.sum()) * (work.after.field.nbytes + _OBJECT_BYTES) for work in output.frame_work]
        self.done = costs.index(min(costs))
        return costs[self.done] / len(run.steps)

    def earliest_rows(self, where: BatchAnchors) -> np.ndarray | None:
        """Find the first row [B] that each sample reads around its own step. It is None if only goals are read."""
        own = [output for output in self._outputs if output.bound.window.origin != "goal"]
        return np.hstack([self._rows_of(output, where) for output in own]).min(axis=1) if own else None

    def bytes_to_load(self, where: BatchAnchors) -> int:
        rows = self._rows(where)
        if self.done:
            return rows.size * (self._edited.nbytes + _OBJECT_BYTES)
        return sum(map(len, self._missing(rows))) * (self.decoded_bytes + _OBJECT_BYTES)

    def load(self, where: BatchAnchors, submit: Submit) -> list[HeldWindows]:
        """Make room for the frames of these samples, and have them decoded. Return what each sample holds."""
        if self.done:
            rows, name = self._rows(where), self._outputs[0].name
            frames = [Held(self._edited.nbytes, self._memory) for _ in range(rows.size)]
            submit(frames, self._decode_and_edit(where, rows, frames))
            return [{name: (self.done, frames[at : at + rows.shape[1]])} for at in range(0, rows.size, rows.shape[1])]
        wanted = np.unique(self._rows(where))
        pinned = [self._by_row.get(row) for row in wanted.tolist()]  # or the weak table might lose them meanwhile
        for rows in self._missing(wanted):
            pinned += (frames := [Held(self.decoded_bytes, self._memory) for _ in rows])
            self._by_row.update(zip(rows.tolist(), frames, strict=True))
            submit(frames, self._decode(rows, frames))
        held: list[HeldWindows] = [{} for _ in where.steps]
        for output in self._outputs:
            for own, needed in zip(held, self._rows_of(output, where).tolist(), strict=True):
                found = [frame for row in needed if (frame := self._by_row.get(row))]
                own |= {output.name: (0, found)} if len(found) == len(needed) else {}  # a gap is not loaded
        return held

    def forget_unfilled(self) -> None:
        """Drop the places of loads that were stopped, so that a later loop loads them."""
        for row in [row for row, frame in self._by_row.items() if frame.value is None]:
            self._by_row.pop(row, None)

    @property
    def _edited(self) -> Field:
        return self._outputs[0].frame_work[self.done - 1].after.field

    def _rows_of(self, output: Output, where: BatchAnchors) -> np.ndarray:
        return np.hstack(self._gatherer.plan(output, where).rows)

    def _rows(self, where: BatchAnchors) -> np.ndarray:
        return np.hstack([self._rows_of(output, where) for output in self._outputs])

    def _missing(self, rows: np.ndarray) -> list[np.ndarray]:
        """List the rows that are not held yet, as one ascending array for each load."""
        missing = np.array([row for row in np.unique(rows).tolist() if row not in self._by_row], np.int64)
        if not self._keeps:
            return [missing] if len(missing) else []
        loads = []  # what is decoded along with a row is kept too
        for episode in np.unique(self.column.starts.searchsorted(missing, side="right") - 1).tolist():
            own = readable_rows(self.column, episode)
            starts = np.array([start for start, _ in runs(chunks_or_one(self.column, own))], np.int64)
            starts = starts[np.unique(starts // _ROWS_KEPT_TOGETHER, return_index=True)[1]]
            for piece in np.split(own, starts[1:]):
                if len(piece) and missing.searchsorted(piece[0]) < missing.searchsorted(piece[-1], side="right"):
                    loads.append(piece[[row not in self._by_row for row in piece.tolist()]])
        return loads

    def _each(self, rows: np.ndarray) -> Iterator[Any]:
        column = self.column
        if column.keeps_place:
            yield from column.each_compact(rows)
            return
        size = max(1, _BLOCK_BYTES // max(1, column.field.nbytes))
        for start in range(0, len(rows), size):
            yield from read_values(column, rows[start : start + size])

    def _decode(self, rows: np.ndarray, frames: list[Held]) -> Iterator[None]:
        for frame, (place,) in each_distinct(self._each, self.column.field, rows):
            frames[place].store(frame)
            yield

    def _decode_and_edit(self, where: BatchAnchors, rows: np.ndarray, frames: list[Held]) -> Iterator[None]:
        field, work, slots = self.column.field, self._outputs[0].frame_work[: self.done], rows.shape[1]
        chain = FrameChain(work, field.shape, len(rows), where.draws if where.augment else None)
        boxes = [None] * len(rows) if chain.boxes is None else chain.boxes.tolist()
        size = min(rows.size, max(1, _BLOCK_BYTES // field.nbytes))
        decoded = np.empty((size, *field.shape), field.dtype)
        edited = np.empty((size, 1, *self._edited.shape), self._edited.dtype)
        uses = ((frame, at) for frame, places in each_distinct(self._each, field, rows.ravel()) for at in places)
        for _ in range(0, rows.size, size):
            places = []
            for (frame, place), into in zip(islice(uses, size), decoded, strict=False):
                write_pixels(frame, into, boxes[place // slots])
                places.append(place)
            chain.run(decoded[: len(places)], np.array(places) // slots, edited[: len(places)])
            for place, result in zip(places, edited[:, 0], strict=False):
                frames[place].store(result)
            yield
        next(uses, None)  # a decoder is used again only once it has come to its end


def shelves_of(gatherer: Gatherer, episodes: np.ndarray, memory: Memory) -> list[Shelf]:
    """Make a shelf for each field that is not in memory already. `episodes` are those that have samples."""
    groups: dict[object, list[Output]] = {}
    for output in gatherer.outputs:
        if not output.column.in_memory and output.column.field.kind != "text":
            window = output.bound.window
            groups.setdefault((window.field, window.size, window.dtype), []).append(output)
    return [Shelf(gatherer, outputs, episodes, memory) for outputs in groups.values()]


def chunks_or_one(column: Column, rows: np.ndarray) -> np.ndarray:
    """Number the chunks of an episode's rows. If the episode is too damaged to tell, it counts as one chunk."""
    try:
        return column.chunks(rows)
    except DamageError:
        return np.full(len(rows), -1 - rows[0])


class HeldBatch:
    """What the samples of one batch hold, by their numbers. It is the `Supply` from which that batch is filled."""

    def __init__(self, held: dict[int, HeldWindows]) -> None:
        self._held = held

    def filler(
        self, output: Output, samples: np.ndarray, planned: Planned, make: Callable[[Output, Planned], Fill]
    ) -> Fill:
        found = [self._held.get(sample, {}).pop(output.name, (0, [])) for sample in samples.tolist()]
        if not any(frames for _, frames in found):
            return make(output, planned)
        done, held = max(done for done, _ in found), [frames for _, frames in found]
        field = output.frame_work[done - 1].after.field if done else output.column.field
        places = np.arange(len(planned.rows) * math.prod(planned.is_pad.shape)).reshape(len(samples), -1)
        column = _HeldColumn(field, held, places.shape[1])
        from_pool = make(
            replace(output, column=column, frame_work=output.frame_work[done:]),
            Planned(np.hsplit(places, len(planned.rows)), planned.is_pad),
        )
        return partial(_fill, held, from_pool, partial(make, output, planned))


def _fill(held: list[list[Held]], from_pool: Fill, make_plain: Callable[[], Fill], piece: slice) -> None:
    first, stop, _ = piece.indices(len(held))
    for loading in {frame.loading for frames in held[piece] for frame in frames}:
        while loading is not None and not loading.done():
            raise_if_cancelled()
            wait([loading], _PATIENCE_SECONDS)
    is_held = np.array([bool(frames) and all(frame.value is not None for frame in frames) for frames in held[piece]])
    for start, end in runs(is_held):
        (from_pool if is_held[start] else make_plain())(slice(first + start, first + end))
    held[piece] = [[]] * (stop - first)


class _HeldColumn(Column):
    """The frames of a batch, numbered through its samples, each of which has `slots`."""

    def __init__(self, field: Field, held: list[list[Held]], slots: int) -> None:
        super().__init__(field, np.array([0, len(held) * slots]))
        self._held, self._slots = held, slots

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.read_boxes(rows, None, out)

    def read_boxes(self, rows: np.ndarray, boxes: np.ndarray | None, out: np.ndarray) -> None:
        for at, row in enumerate(rows.tolist()):
            frame = self._held[row // self._slots][row % self._slots].value
            assert frame is not None
            write_pixels(frame, out[at, ...], None if boxes is None else boxes[at].tolist())
