"""Verdicts, trim points and labels by episode, kept in a small file outside the dataset.

An id and a length do not say which episode was meant: files get renumbered, and many datasets have a `demo_0` of 400
steps. So a mark also holds checksums of its episode's content, and goes to the episode that has them.
"""

import hashlib
import json
import math
import operator
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.small_columns import is_small
from demoreel.dataset.source import Source
from demoreel.dataset.view import EpisodeView
from demoreel.errors import DamageError, DataError, PathNotFoundError, counted, listing
from demoreel.storage.decoding import decode
from demoreel.storage.documents import read_document, version_fault
from demoreel.storage.locations import as_path, forget_listings, is_remote
from demoreel.storage.outputs import output_path, require_replaceable, write_whole

FORMAT = "demoreel-marks"
VERSION = 3
MARK_PARTS = "a verdict, a start, a stop, a task, success and subtasks"
_FIELDS_KEPT = 3
_FIELDS_TRIED = 8  # each may cost a pass over the dataset
_MOTION = re.compile(r"action|state|qpos|joint|proprio")
_BOOKKEEPING = re.compile(r"index|stamp|(?<![a-z])(id|idx|time|step|episode)(?![a-z])")  # renumbering changes these


class Subtask(NamedTuple):
    """What is done in the steps from `start` up to but not including `stop`."""

    start: int
    stop: int
    text: str


class Mark(NamedTuple):
    """What a reviewer says of an episode. Steps count from its untrimmed start.

    Attributes:
        verdict: "keep" or "drop".
        start: The first step that stays.
        stop: The step before which it ends.
        task: Its instruction, in place of the recorded one.
        success: Whether it succeeded. None leaves that as the dataset states it.
        subtasks: Spans that ascend and do not overlap.
    """

    verdict: str | None = None
    start: int | None = None
    stop: int | None = None
    task: str | None = None
    success: bool | None = None
    subtasks: tuple[Subtask, ...] = ()

    @property
    def has_labels(self) -> bool:
        return self.task is not None or self.success is not None or bool(self.subtasks)

    def inner_steps(self, length: int) -> list[int]:
        """List the steps at which the trim or a subtask begins or ends, but for the episode's own ends."""
        steps = (self.start, self.stop, *(step for span in self.subtasks for step in span[:2]))
        return sorted({step for step in steps if step and step < length})


@dataclass(frozen=True)
class _Entry:
    """One line of the file. Those of version 1, and those that scripts write, have only a length and a mark."""

    length: int
    mark: Mark
    content: Mapping[str, str] = field(default_factory=dict)  # a checksum for each of a few fields
    recording: str = ""  # of a bag: a checksum that holds at any rate
    times: Mapping[str, int] = field(default_factory=dict)  # of a bag: when its `inner_steps` were, in nanoseconds


class Marks:
    """The marks of one file, by the ids of their episodes."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._at_this_rate: dict[str, Mark] = {}  # for the entries that were made on a bag at another rate
        self._name = "The marks"
        self.set_aside: list[str] = []  # the ids whose entries stay in the file, and are not applied

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Marks":
        forget_listings(path)
        file, marks = as_path(path) if is_remote(path) else Path(path).expanduser(), cls()
        if not file.is_file():
            raise PathNotFoundError(f"There is no marks file at {file}.")
        stored = read_document(file, "JSON")
        if stored.get("format") != FORMAT:
            raise DataError(f'{file} is not a marks file: it lacks "format": "{FORMAT}".')
        if fault := version_fault(stored.get("version"), VERSION):
            raise DataError(f"{file} {fault}")
        if not isinstance(stored.get("episodes"), dict):
            raise DataError(f'{file} lacks "episodes", an object with an entry for each marked episode.')
        for name, entry in stored["episodes"].items():
            try:
                marks._add(name, entry)
            except ValueError as error:
                raise DataError(f"{file}: {error}") from None
        marks._name = f"The marks in {file}"
        return marks

    def __iter__(self) -> Iterator[Mark]:
        """Yield every mark as the file has it."""
        return (entry.mark for entry in self._entries.values())

    def get(self, id: str) -> Mark:
        """Return an episode's mark, whose values are all None if it has none."""
        if id not in self._entries or id in self.set_aside:
            return Mark()
        return self._at_this_rate.get(id, self._entries[id].mark)

    def set(self, id: str, length: int, **change: Any) -> None:
        """Mark an episode of `length` steps by its id alone. What `change` leaves out stays, and None clears."""
        length = _whole_number(id, "length", length)
        verdict, start, stop, task, success, subtasks = self.get(id)._replace(**change)
        start = None if start is None else _whole_number(id, "start", start)
        stop = None if stop is None else _whole_number(id, "stop", stop)
        if verdict not in (None, "keep", "drop"):
            raise ValueError(f"The verdict of episode {id} must be 'keep' or 'drop', not {verdict!r}.")
        first, end = start or 0, length if stop is None else stop
        if 0 < end <= first < length:
            raise ValueError(f"The start of episode {id}, {first}, must come before its stop, {end}.")
        if not 0 <= first < end <= length:
            raise ValueError(f"Episode {id} has {counted(length, 'step')}, so it cannot run from {first} to {end}.")
        if not isinstance(success, bool | np.bool_ | None):
            raise ValueError(f"The success of episode {id} must be true or false, not {success!r}.")
        task = None if task is None else _label_text(id, "task", task)
        success = None if success is None else bool(success)
        mark = Mark(verdict, start, stop, task, success, _subtasks(id, length, () if subtasks is None else subtasks))
        self._at_this_rate.pop(id, None)
        if mark == Mark():
            self._entries.pop(id, None)
        else:
            self._entries[id] = _Entry(length, mark)

    def change(self, contents: "Contents", episode: EpisodeView, change: Mapping[str, Any]) -> None:
        """Do what `set` does, and record the episode's checksums too. Call `follow` first."""
        if (name := episode.id) in self.set_aside:
            raise ValueError(
                f"Episode {name} has a mark in steps of another rate. Open the bag at that rate, or remove its line."
            )
        old = self._entries[name] if name in self._at_this_rate else None
        moves_steps = not change.keys().isdisjoint(("start", "stop", "subtasks"))
        if old and moves_steps and len(self.get(name).subtasks) < len(old.mark.subtasks):
            raise ValueError(f"Episode {name} has a subtask with no step at this rate. Open the bag as it was marked.")
        self.set(name, len(episode), **change)
        mark = self.get(name)
        if old and not moves_steps:  # its steps stay as exact as they were marked
            exact = old.mark._replace(verdict=mark.verdict, task=mark.task, success=mark.success)
            if exact != Mark():
                self._entries[name], self._at_this_rate[name] = replace(old, mark=exact), mark
        elif name in self._entries:
            self._entries[name] = contents.entry(episode.number, mark)

    def follow(self, contents: "Contents", may_set_aside: bool = False) -> None:
        """Move each mark to the id that its episode has in this dataset. Refuses marks that were made for other data.

        With `may_set_aside`, a mark without checksums that does not fit a bag's rate is kept and not applied.
        """
        source, entries = contents.source, dict[str, _Entry]()
        for name, entry in self._entries.items():
            found = contents.episodes_with(name, entry)
            is_by_id = name in contents.numbers and not (entry.content or entry.recording)
            if len(found) == 1 and source.ids[found[0]] not in entries:
                name = source.ids[found[0]]
                if not contents.has_same_steps(found[0], entry):
                    self._at_this_rate[name] = self._convert_rate(name, entry, contents.times(found[0]))
            elif found:
                alike = listing([source.ids[number] for number in found])
                raise DataError(
                    f"{self._name} cannot tell which episode of {source.path} was marked as {name}, since {alike} "
                    "would fit more than once. Remove its line, and mark it again."
                )
            elif may_set_aside and source.recording and is_by_id and name not in entries:
                self.set_aside.append(name)
            elif name in contents.numbers or not _lacks_other_splits(source):
                raise self._for_other_data(name, entry, contents)
            entries[name] = entry
        self._entries = entries

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an episode on each line, so that the file reads and merges well under version control."""
        lines, version = [], 1  # the oldest that can hold them
        for name, entry in self._entries.items():
            mark = {key: value for key, value in entry.mark._asdict().items() if value not in (None, ())}
            known = {key: value for key in ("content", "recording", "times") if (value := getattr(entry, key))}
            lines.append(f"\n  {json.dumps(name)}: {json.dumps({'length': entry.length, **mark, **known})}")
            version = max(version, 3 if entry.mark.has_labels else 2 if known else 1)
        text = f'{{\n "format": "{FORMAT}",\n "version": {version},\n "episodes": {{{",".join(lines)}\n }}\n}}\n'
        out = output_path(path)
        require_replaceable(out, "a marks file", lambda file: read_document(file, "JSON").get("format") == FORMAT)
        write_whole(out, text.encode())

    def _add(self, name: str, stored: Any) -> None:
        given = dict(stored) if isinstance(stored, dict) else {}
        content, recording, times = given.pop("content", {}), given.pop("recording", ""), given.pop("times", {})
        if "length" not in given or given.keys() - {"length", *Mark._fields}:
            raise ValueError(f"episode {name} needs a length, and may have {MARK_PARTS}.")
        try:
            decode(tuple[dict[str, str], str, dict[str, int]], (content, recording, times))
        except ValueError:
            text = f"the content, recording or times of episode {name} are not as the viewer wrote them."
            raise ValueError(text) from None
        self.set(name, **given)
        if name in self._entries:
            self._entries[name] = replace(self._entries[name], content=content, recording=recording, times=times)

    def _convert_rate(self, name: str, entry: _Entry, times: np.ndarray) -> Mark:
        """Convert a bag's mark to another rate, at which its trim and each subtask cover the same stretch of time."""
        mark, inner = entry.mark, entry.mark.inner_steps(entry.length)
        if all(str(step) in entry.times for step in inner):
            new = {step: int(times.searchsorted(entry.times[str(step)])) for step in inner}
            start, stop = new.get(mark.start or 0), new.get(mark.stop or 0)
            new |= {0: 0, entry.length: len(times)}
            spans = (Subtask(new[span.start], new[span.stop], span.text) for span in mark.subtasks)
            if (start or 0) < (len(times) if stop is None else stop):
                return mark._replace(
                    start=start, stop=stop, subtasks=tuple(one for one in spans if one.start < one.stop)
                )
        if mark.verdict == "drop":
            return mark._replace(start=None, stop=None, subtasks=())
        raise DataError(
            f"{self._name} trim or label episode {name} in steps of another rate, and no steps of this rate are known "
            "to correspond. Open the bag as it was marked, or remove that trim or those subtasks."
        )

    def _for_other_data(self, name: str, entry: _Entry, contents: "Contents") -> DataError:
        source, number = contents.source, contents.numbers.get(name)
        if number is None:
            found = "is not in"
        elif source.lengths[number] != entry.length:
            found = f"has {counted(source.lengths.item(number), 'step')} in"
        else:
            found = f"has other values of {listing(list(entry.content))} in"
        advice = "opened at the same rate" if source.recording else "or remove that episode's line"
        return DataError(
            f"{self._name} are for other data: episode {name}, of {counted(entry.length, 'step')}, {found} "
            f"{source.path}. Use them with the dataset that was marked, {advice}."
        )


class Contents:
    """Tells the episodes of a source apart by their values. Each checksum is taken once.

    A checksum does not depend on names, units, the order of dimensions or colours, flips, or a cast to float32.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.numbers = {name: number for number, name in enumerate(source.ids)}
        self._checksum = cache(self._take_checksum)
        self._recording = cache(self._identify_recording)
        self._groups = cache(self._group_by_checksum)

    def entry(self, number: int, mark: Mark) -> _Entry:
        """Make the entry for a mark. A frame is decoded only if the numbers stand still, or fit another episode too."""
        length = self.source.lengths.item(number)
        readable = (key for key in self._numeric[:_FIELDS_TRIED] if self._checksum(number, key))
        moving = list(islice((key for key in readable if self._moves(number, key)), _FIELDS_KEPT))
        content = self._content(number, moving or self._numeric[:_FIELDS_KEPT])
        if not moving or len(self._matches(length, content)) > 1:
            content |= self._content(number, self._large[:1])
        if not (recording := self._recording(number)):
            return _Entry(length, mark, content)
        times = self.times(number)
        ends = {str(step): times.item(step) for step in mark.inner_steps(length)}
        return _Entry(length, mark, content, recording, ends)

    def episodes_with(self, name: str, entry: _Entry) -> list[int]:
        """List the episodes that an entry may be for. If the one with its id fits, that is the only one."""
        own, shared = [self.numbers[name]] if name in self.numbers else [], self._shared(entry.content)
        fitting = [number for number in own if self.has_same_steps(number, entry)]
        readable = self._content(fitting[0], shared) if fitting else {}
        if fitting and readable.items() <= entry.content.items() and len(readable) == len(shared):
            return fitting
        if found := self._matches(entry.length, entry.content):
            return found
        # It is too damaged to compare in full, or only its frame differs, as in a pack of JPEG or resized frames.
        is_repacked = self.source.is_copy and not readable.keys().isdisjoint(self._numeric)
        if fitting and (is_repacked or readable.items() <= entry.content.items()):
            return fitting
        for numbers in (own, range(len(self.numbers))) if entry.recording else ():
            if found := [number for number in numbers if self._recording(number) == entry.recording]:
                break
        return found

    def has_same_steps(self, number: int, entry: _Entry) -> bool:
        """Whether the length and the small fields fit. Fields that were dropped or are damaged are not compared."""
        if self.source.lengths[number] != entry.length:
            return False
        if not entry.content:
            return not entry.recording or self._recording(number) in ("", entry.recording)
        if not (shared := self._shared(entry.content)):  # they may have been renamed
            return any(self._checksum(number, key) in entry.content.values() for key in self._numeric)
        return all(self._checksum(number, key) in (entry.content[key], None) for key in shared if key in self._numeric)

    def times(self, number: int) -> np.ndarray:
        """Return the time of each step of a bag, in nanoseconds."""
        episode = EpisodeView(self.source, number)
        seconds = episode.timestamps
        assert seconds is not None
        return np.asarray(episode.meta["start_time_ns"] + np.rint(seconds * 1e9).astype(np.int64))

    def _identify_recording(self, number: int) -> str:
        """Return a bag's checksum, or "" if the episode is no bag or an edit has left out steps."""
        source = self.source
        if source.recording is None or source.time_key is None or not source.columns[source.time_key].origin(number):
            return ""
        return source.recording(number)

    def _shared(self, content: Mapping[str, str]) -> list[str]:
        return [key for key in content if key in self.source.columns]

    @cached_property
    def _numeric(self) -> list[str]:
        """The small fields of numbers, with those first that tell the most."""
        fields = {
            key: column.field
            for key, column in self.source.columns.items()
            if is_small(column.field) and column.field.dtype.kind in "fiu" and not column.is_slice
            if key != self.source.time_key and not _BOOKKEEPING.search(key.lower())
        }
        ranked = sorted(
            fields,
            key=lambda key: (fields[key].dtype.kind != "f", not _MOTION.search(key), -math.prod(fields[key].shape)),
        )
        action = [key for key in ranked if "action" in key][:1]  # which a pack of only some fields is sure to have
        return list(dict.fromkeys([*action, *ranked]))

    @cached_property
    def _large(self) -> list[str]:
        """The keys of the large fields, with the cameras first."""
        fields = {key: column.field for key, column in self.source.columns.items() if not is_small(column.field)}
        return sorted(fields, key=lambda key: fields[key].kind != "image")

    def _content(self, number: int, keys: list[str]) -> dict[str, str]:
        return {key: checksum for key in keys if (checksum := self._checksum(number, key))}

    def _matches(self, length: int, content: Mapping[str, str]) -> list[int]:
        """Every episode of this length that has the checksums, of those fields that the source has."""
        if not (shared := self._shared(content)):
            return []
        alike = self._groups(length, shared[0]).get(content[shared[0]], [])
        return [number for number in alike if all(self._checksum(number, key) == content[key] for key in shared)]

    def _group_by_checksum(self, length: int, key: str) -> dict[str | None, list[int]]:
        groups: dict[str | None, list[int]] = {}
        for number in np.flatnonzero(self.source.lengths == length).tolist():
            groups.setdefault(self._checksum(number, key), []).append(number)
        return groups

    def _moves(self, number: int, key: str) -> bool:
        values = self._values(number, key)
        return bool((values != values[0]).any())

    def _take_checksum(self, number: int, key: str) -> str | None:
        """Return the checksum of an episode's field, or None if it cannot be read."""
        try:
            return hashlib.blake2b(self._values(number, key).tobytes(), digest_size=6).hexdigest()
        except DamageError:
            return None

    def _values(self, number: int, key: str) -> np.ndarray:
        """Read each step's values in ascending order. Of a large field, only the middle step is read."""
        episode, stored = EpisodeView(self.source, number), self.source.columns[key].field
        if stored.dtype.kind not in "buif":
            raise DamageError(f"{key!r} holds no numbers.")
        values = episode[key][slice(len(episode)) if is_small(stored) else [len(episode) // 2]]
        with np.errstate(over="ignore"):
            numbers = np.nan_to_num(values.reshape(len(values), -1).astype("<f4"))
        return np.sort(numbers + np.float32(0), axis=1)  # adding turns -0 into 0


def _lacks_other_splits(source: Source) -> bool:
    """Whether only one split was read, so that marks may be for episodes that the source does not list."""
    return source.options.split is not None and any(not len(members) for members in source.splits.values())


def _subtasks(episode: str, length: int, given: Any) -> tuple[Subtask, ...]:
    if not (isinstance(given, list | tuple) and all(isinstance(one, list | tuple) and len(one) == 3 for one in given)):
        raise ValueError(f"The subtasks of episode {episode} must be a list of [start, stop, text], not {given!r}.")
    spans = sorted(
        Subtask(
            _whole_number(episode, "start of a subtask", start),
            _whole_number(episode, "stop of a subtask", stop),
            _label_text(episode, "subtask", text),
        )
        for start, stop, text in given
    )
    for start, stop, text in spans:
        if not 0 <= start < stop <= length:
            steps = counted(length, "step")
            raise ValueError(f"Episode {episode} has {steps}, so {text!r} cannot run from {start} to {stop}.")
    for one, other in pairwise(spans):
        if other.start < one.stop:
            raise ValueError(
                f"Step {other.start} of episode {episode} is in both {one.text!r} and {other.text!r}. "
                "A step has one subtask, which ends before its stop."
            )
    return tuple(spans)


def _label_text(episode: str, what: str, text: Any) -> str:
    """Space around a text would make two labels of one. No output can store a NUL or half of a surrogate pair."""
    if not (isinstance(text, str) and text.strip()) or re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"A {what} of episode {episode} must be plain text, and not blank. It is {text!r}.")
    return text.strip()


def _whole_number(episode: str, what: str, value: int) -> int:
    if isinstance(value, float) and value.is_integer():  # as a script writes a column of pandas that has gaps
        return int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"The {what} of episode {episode} must be a whole number, not {value!r}.")
    return operator.index(value)
