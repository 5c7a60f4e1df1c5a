"""Columns of aligned messages. A field is aligned when it is first read, and from then on is cached.

Frames are read from where they lie. Those in compressed chunks are first copied to the cache, once for each bag.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice, pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.column import DecodedColumn, Gap, Holes, runs
from demoreel.dataset.field import Field
from demoreel.dataset.small_columns import RowStatus
from demoreel.errors import Problem
from demoreel.formats.alignment import DAMAGED, EMPTY, PRESENT, STALE, take
from demoreel.formats.large_chunks import CachedRows
from demoreel.formats.ros.containers import NOWHERE, explaining_damage, sqlite_rows
from demoreel.formats.ros.index import REVISION, BagIndex, BagReader
from demoreel.formats.ros.pictures import FrameFormat
from demoreel.formats.ros.timeline import Alignment, Timeline
from demoreel.formats.ros.topics import Place, key_of
from demoreel.storage.cache import Cache, Draft, Pieces
from demoreel.storage.file_errors import changed_file
from demoreel.storage.scattered import read_scattered


@dataclass(frozen=True)
class Episodes:
    """What the columns of one dataset share."""

    indexes: Sequence[BagIndex]
    alignment: Alignment
    timeline: Timeline
    cache: Cache
    version: str


class AlignedField(RowStatus):
    """One field at every step: its values (of frames, their places), and the status of each row."""

    def __init__(self, key: str, field: Field, episodes: Episodes, gaps: Mapping[int, Gap]) -> None:
        name, depends_on = ("aligned", episodes.alignment, key), (episodes.version, field)
        super().__init__(
            field, partial(episodes.cache.load, name, depends_on, self._build), DAMAGED, self._why_unreadable
        )
        self.key, self.field, self.episodes, self.gaps = key, field, episodes, gaps

    def _why_unreadable(self, row: int) -> Problem:
        index = self.episodes.indexes[int(self.episodes.timeline.starts.searchsorted(row, side="right")) - 1]
        path, topic = index.bag.path, index.fields[self.key]["topic"]
        status = self.entry().arrays["status"][row]
        if status == DAMAGED:
            text = f"{path}: the message of /{topic} at that step is damaged. Leave out the episode with `select`."
            return Problem(text, "corrupt-file", file=path, field=self.key)
        what = "text" if self.field.kind == "text" else self.field.dtype
        cause = "leaves it empty" if status == EMPTY else "has no message in time"
        wider = ", or widen align_tolerance=..." if status == STALE and self.field.kind != "text" else "."
        return Problem(
            f"{path}: /{topic} {cause} at that step, and {what} has no NaN to stand for that. "
            f"Leave out such steps with Anchors(present={self.key!r}){wider}"
        )

    def _build(self) -> Draft:
        field, starts = self.field, self.episodes.timeline.starts
        shape = (len(Place._fields),) if field.is_picture else field.shape
        dtype = np.dtype(np.int64 if field.is_picture else np.int32 if field.kind == "text" else field.dtype)
        status, meta = np.full(starts[-1], PRESENT, np.uint8), dict[str, Any]()

        def blocks() -> Iterator[np.ndarray]:
            codes: dict[str, int] = {}
            for episode, (start, stop) in enumerate(pairwise(starts)):
                if episode in self.gaps:
                    yield np.zeros((stop - start, *shape), dtype)  # never served
                    continue
                values, status[start:stop] = self._episode(episode, codes)
                yield values
            meta["words"] = list(codes)

        return Draft(meta, {"values": Pieces((int(starts[-1]), *shape), dtype, blocks()), "status": status})

    def _episode(self, episode: int, codes: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
        index = self.episodes.indexes[episode]
        arrays, about, alignment = index.load(), index.fields[self.key], self.episodes.alignment
        picks = alignment.picks(index, arrays, self.key, *self.episodes.timeline.steps(episode))
        values, status = take(arrays[f"values {self.key}"], picks, about.get("quaternion"))
        if about.get("has_joints") and self.field.names:  # another bag may name them in another order
            values = values[..., [about["names"].index(name) for name in self.field.names]]
        if self.key in alignment.action and values.dtype.kind == "f":  # ros2_control's way to give no command
            status[(status == PRESENT) & np.isnan(values).reshape(len(values), -1).any(axis=1)] = EMPTY
        if self.field.kind == "text":
            values = np.array([codes.setdefault(word, len(codes)) for word in about["words"]], np.int32)[values]
        return values, status


class FrameColumn(DecodedColumn):
    def __init__(self, source: AlignedField) -> None:
        field, episodes = source.field, source.episodes
        super().__init__(field, episodes.timeline.starts, source.gaps)
        self._source = source
        self._cameras = {
            episode: _Camera(index, source.key, episodes.cache)
            for episode, index in enumerate(episodes.indexes)
            if episode not in source.gaps
        }
        self._files = [file for index in episodes.indexes for file in index.bag.files]
        self._first_files = np.cumsum([0, *(len(index.bag.files) for index in episodes.indexes)])
        layouts = {layout for camera in self._cameras.values() for layout in camera.layouts}
        self._is_ready = all(layout.is_ready(field.shape, field.dtype) for layout in layouts)

    def prepare(self) -> None:
        self._source.entry()

    def holes(self) -> Holes:
        return self._source.holes

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self._source.absent(rows)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        episodes, places, absent = self._find(rows)
        _, files, offsets, _, starts, _, _ = places.T
        if not self._is_ready or absent.any() or (offsets == NOWHERE).any():
            super().read(rows, out)
            return
        slots = np.arange(len(rows) + 1) * self.field.nbytes
        stretches = np.stack([self._first_files[episodes] + files, offsets + starts, slots[:-1], slots[1:]], axis=1)
        read_scattered(self._files, sorted(stretches.tolist()), out.reshape(-1).view(np.uint8).data)

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        episodes, places, absent = self._find(rows)
        for start, stop in runs(episodes, absent):
            if absent[start]:
                yield from [np.full(self.field.shape, np.nan, self.field.dtype)] * (stop - start)
                continue
            repeats = list(runs(places[start:stop, 0]))  # steps that are faster than the camera share a frame
            distinct = [Place(*places[start + first].tolist()) for first, _ in repeats]
            for frame, (first, last) in zip(self._cameras[episodes.item(start)].frames(distinct), repeats, strict=True):
                yield from [frame] * (last - first)

    def _find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        episodes, _ = self.locate(rows)
        self._source.holes.require_readable(rows)
        absent = self.absent(rows)
        places = self._source.entry().arrays["values"][rows]
        return episodes, places, np.zeros(len(rows), bool) if absent is None else absent


class _Camera:
    """The frames of one topic in one bag."""

    def __init__(self, index: BagIndex, key: str, cache: Cache) -> None:
        self._bag, self._topic = index.bag, index.fields[key]["topic"]
        self.layouts = [FrameFormat(*parts) for parts in index.fields[key]["layouts"]]
        name, depends_on = ("frames", str(self._bag.path), self._topic), (self._bag, REVISION)
        self._cached = CachedRows(partial(cache.store, name, depends_on, lambda: Draft(blobs=self._messages())))

    def frames(self, places: list[Place]) -> Iterator[np.ndarray]:
        for _, group in groupby(places, attrgetter("file")):
            alike = list(group)
            where = f"{self._bag.files[alike[0].file].path}: /{self._topic}"
            for place, pixels in zip(alike, self._stored(alike), strict=True):
                yield self.layouts[place.layout].decode(pixels, where)

    def _stored(self, places: list[Place]) -> Iterator[memoryview]:
        """Yield the stored pixels of frames that lie in one file."""
        file = self._bag.files[places[0].file]
        if all(place.offset != NOWHERE for place in places):
            opened = file.open()
            yield from (memoryview(opened.read(place.offset + place.start, place.size)) for place in places)
            return
        file.require_unchanged()
        if all(place.row != NOWHERE for place in places):
            messages: Iterator[bytes | bytearray] = sqlite_rows(Path(file.path), [place.row for place in places])
        else:
            messages = (self._message(place.number) for place in places)
        with explaining_damage(file):
            for place, message in zip(places, messages, strict=True):
                yield memoryview(message)[place.start : place.start + place.size]

    def _message(self, number: int) -> bytes | bytearray:
        if (cached := self._cached.get(number)) is not None:
            return cached
        for message in islice(self._messages(), number, None):
            return message
        raise changed_file(str(self._bag.path))

    def _messages(self) -> Iterator[bytes]:
        for file in self._bag.files:  # or the reader would take the change for damage, and end early
            file.require_unchanged()
        messages = (message for _, message in BagReader(self._bag).messages())
        return (bytes(message.data) for message in messages if key_of(message.channel.topic) == self._topic)
