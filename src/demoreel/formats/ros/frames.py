"""Frames, read from where they lie. Those in compressed chunks are first copied to the cache, once for each bag."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from operator import attrgetter

import numpy as np

from demoreel.dataset.column import DecodedColumn, runs
from demoreel.errors import DataError
from demoreel.formats.ros import database
from demoreel.formats.ros.bag import Scan
from demoreel.formats.ros.columns import Aligned
from demoreel.formats.ros.containers import explaining_damage
from demoreel.formats.ros.pictures import Layout
from demoreel.formats.ros.records import NOWHERE
from demoreel.formats.ros.series import Place
from demoreel.formats.ros.survey import REVISION, Survey
from demoreel.formats.ros.topic import key_of
from demoreel.runtime.threads import Once
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft, StoredEntry
from demoreel.storage.locations import as_path
from demoreel.storage.scattered import read_scattered


class FrameColumn(DecodedColumn):
    def __init__(self, source: Aligned) -> None:
        field, episodes = source.field, source.episodes
        super().__init__(field, episodes.timeline.starts, source.gaps)
        self._source = source
        self._cameras = {
            episode: _Camera(survey, source.key, episodes.cache)
            for episode, survey in enumerate(episodes.surveys)
            if episode not in source.gaps
        }
        self._files = [file for survey in episodes.surveys for file in survey.bag.files]
        self._first_files = np.cumsum([0, *(len(survey.bag.files) for survey in episodes.surveys)])
        layouts = {layout for camera in self._cameras.values() for layout in camera.layouts}
        self._is_ready = all(layout.is_ready(field.shape, field.dtype) for layout in layouts)

    def prepare(self) -> None:
        self._source.entry()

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
        self._source.require_readable(rows)
        absent = self.absent(rows)
        places = self._source.entry().arrays["values"][rows]
        return episodes, places, np.zeros(len(rows), bool) if absent is None else absent


class _Camera:
    """One topic of one bag."""

    def __init__(self, survey: Survey, key: str, cache: Cache) -> None:
        self._bag, self._topic = survey.bag, survey.fields[key]["topic"]
        self.layouts = [Layout(*parts) for parts in survey.fields[key]["layouts"]]
        name, depends_on = ("frames", str(self._bag.path), self._topic), (self._bag, REVISION)
        self._store = partial(cache.store, name, depends_on, lambda: Draft(blobs=self._messages()))
        self._spill: Once[StoredEntry | None] = Once(self._store)

    def frames(self, places: list[Place]) -> Iterator[np.ndarray]:
        for _, group in groupby(places, attrgetter("file")):
            alike = list(group)
            where = f"{self._bag.files[alike[0].file].path}: /{self._topic}"
            for place, pixels in zip(alike, self._stored(alike), strict=True):
                yield self.layouts[place.layout].decode(pixels, where)

    def _stored(self, places: list[Place]) -> Iterator[memoryview]:
        """The pixels of frames of one file."""
        file = self._bag.files[places[0].file]
        if all(place.offset != NOWHERE for place in places):
            opened = file.open()
            yield from (memoryview(opened.read(place.offset + place.start, place.size)) for place in places)
            return
        file.require_unchanged()
        if all(place.row != NOWHERE for place in places):
            messages: Iterator[bytes | bytearray] = database.rows(as_path(file.path), [place.row for place in places])
        else:
            messages = (self._spilled(place.number) for place in places)
        with explaining_damage(file):
            for place, message in zip(places, messages, strict=True):
                yield memoryview(message)[place.start : place.start + place.size]

    def _spilled(self, number: int) -> bytes | bytearray:
        if spill := self._spill():
            with suppress(DataError):
                return spill.blob(number)
            self._spill = Once(self._store)  # the cache was cleared or damaged, and the next read fills it again
        for message in islice(self._messages(), number, None):
            return message
        raise DataError(f"{self._bag.path} has changed since the dataset was opened. Open the dataset again.")

    def _messages(self) -> Iterator[bytes]:
        for file in self._bag.files:  # or the scan would take the change for damage, and end early
            file.require_unchanged()
        messages = (message for _, message in Scan(self._bag).messages())
        return (bytes(message.data) for message in messages if key_of(message.channel.topic) == self._topic)
