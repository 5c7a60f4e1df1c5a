"""Columns of aligned messages. A field is aligned when it is first read, and from then on is cached."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from demoreel.dataset.column import Gap
from demoreel.dataset.field import Field
from demoreel.errors import DataError, Problem
from demoreel.formats.ros.alignment import aligned
from demoreel.formats.ros.series import DAMAGED, EMPTY, PRESENT, STALE, Place
from demoreel.formats.ros.survey import Survey
from demoreel.formats.ros.timeline import Alignment, Timeline
from demoreel.runtime.threads import Once
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft, Entry, Pieces


@dataclass(frozen=True)
class Episodes:
    """What the columns of one dataset share."""

    surveys: Sequence[Survey]
    alignment: Alignment
    timeline: Timeline
    cache: Cache
    version: str


class Aligned:
    """One field at every step: its values (of frames, their places), and the status of each row."""

    def __init__(self, key: str, field: Field, episodes: Episodes, gaps: Mapping[int, Gap]) -> None:
        self.key, self.field, self.episodes, self.gaps = key, field, episodes, gaps
        name, depends_on = ("aligned", episodes.alignment, key), (episodes.version, field)
        self.entry: Once[Entry] = Once(lambda: episodes.cache.load(name, depends_on, self._build))

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self._absent is None else self._absent[rows]

    def require_readable(self, rows: np.ndarray) -> None:
        if self._refused is None or not (refused := self._refused[rows]).any():
            return
        row = rows[refused.argmax()]
        survey = self.episodes.surveys[int(self.episodes.timeline.starts.searchsorted(row, side="right")) - 1]
        path, topic = survey.bag.path, survey.fields[self.key]["topic"]
        status = self.entry().arrays["status"][row]
        if status == DAMAGED:
            text = f"{path}: the message of /{topic} at that step is damaged. Leave out the episode with `select`."
            raise DataError(Problem(text, "corrupt-file", file=path, field=self.key))
        what = "text" if self.field.kind == "text" else self.field.dtype
        cause = "leaves it empty" if status == EMPTY else "has no message in time"
        wider = ", or widen align_tolerance=..." if status == STALE and self.field.kind != "text" else "."
        raise DataError(
            f"{path}: /{topic} {cause} at that step, and {what} has no NaN to stand for that. "
            f"Leave out such steps with Anchors(present={self.key!r}){wider}"
        )

    @cached_property
    def _absent(self) -> np.ndarray | None:
        absent = np.isin(self.entry().arrays["status"], (EMPTY, STALE))
        return absent if absent.any() else None

    @cached_property
    def _refused(self) -> np.ndarray | None:
        refused = self.entry().arrays["status"] >= (DAMAGED if self.field.dtype.kind == "f" else EMPTY)
        return refused if refused.any() else None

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
        survey = self.episodes.surveys[episode]
        arrays, about, alignment = survey.load(), survey.fields[self.key], self.episodes.alignment
        picks = alignment.picks(survey, arrays, self.key, *self.episodes.timeline.steps(episode))
        values, status = aligned(arrays[f"values {self.key}"], picks, about.get("quaternion"))
        if about.get("has_joints") and self.field.names:  # another bag may name them in another order
            values = values[..., [about["names"].index(name) for name in self.field.names]]
        if self.key in alignment.action and values.dtype.kind == "f":  # ros2_control's way to give no command
            status[(status == PRESENT) & np.isnan(values).reshape(len(values), -1).any(axis=1)] = EMPTY
        if self.field.kind == "text":
            values = np.array([codes.setdefault(word, len(codes)) for word in about["words"]], np.int32)[values]
        return values, status
