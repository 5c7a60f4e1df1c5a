"""Give each file to a stream of the layout, and gather the series and the metadata of each episode."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from statistics import median_low
from typing import Any

import numpy as np

from demoreel.errors import DamageError, Problem
from demoreel.formats.conventions import TASK_NAMES
from demoreel.formats.folders import files, tables
from demoreel.formats.folders.catalogues import split_catalogue
from demoreel.formats.folders.choosing import choice, chosen_series
from demoreel.formats.folders.contents import Unread
from demoreel.formats.folders.files import Listing, suffix_of
from demoreel.formats.folders.layout import EPISODE_WORD, Layout, Stream, compiled, filled, placeholders
from demoreel.formats.folders.making import SeriesMaker
from demoreel.formats.folders.numbering import is_gapless
from demoreel.formats.folders.parts import Part, PartReader
from demoreel.formats.folders.series import Recording, Series, Values, joined_key
from demoreel.formats.hdf5.index import Index
from demoreel.runtime.threads import map_threads

_LABELLED_NUMBER = re.compile(rf"(?:{EPISODE_WORD}[_\- ]?)?0*([0-9]+)", re.IGNORECASE)


class Gatherer:
    """Reads every stream. It then has the `recordings`, the files that were `used`, and the keys left `unread`."""

    def __init__(self, layout: Layout, listing: Listing, hdf5: Index | None, hdf5_faults: list[Problem]) -> None:
        self.layout, self.listing = layout, listing
        self._maker = SeriesMaker(listing, hdf5, hdf5_faults)
        self._reader = PartReader(layout, self._maker)
        self.recordings: dict[tuple[str, ...], Recording] = {}
        self.used: set[int] = set()
        self.unread, self.problems = self._maker.unread, self._reader.problems
        self.tops = self._reader.tops
        self.idle: set[int] = set()  # streams of pictures that a table names, and that are read through it
        self._episode_names = placeholders(layout.episode)
        self._shared: dict[tuple[str, ...], dict[tuple[str, ...], dict[str, Any]]] = defaultdict(dict)
        self._owners: dict[str, str] = {}  # the pattern of the files that give each key
        self._stated: dict[str, bool] = {}  # whether any episode has an entry for each pattern of a `lookup`

    def gather(self) -> None:
        streams = list(enumerate(self.layout.stream))
        found = self._match()
        # Pictures come last, as tables may name them, and metadata may name their cameras.
        for are_pictures in (False, True):
            for number, stream in streams:
                own = [one for one in found[stream.files] if self._reader.is_picture(one[0]) == are_pictures]
                if own and not self._maker.named.isdisjoint(file for file, _ in own):
                    self.idle.add(number)
                    continue
                self.used.update(file for file, _ in own)
                runs, read = self._reader.runs(own, stream.join), partial(self._reader.parts, stream)
                if own and stream.join:
                    first = median_low(min(int(values[stream.join]) for _, values in run) for run in runs)
                    read = partial(self._reader.joined_parts, stream, min(first, 1))
                for parts in map_threads(read, runs, "Reading files", 1) if own else ():
                    for part in parts:
                        self._add(number, stream, part)
        self.used |= self._maker.named
        if not (self.layout.name or self.layout.task_from or self.layout.cut or self.layout.spans):  # which name keys
            self._split_catalogues()
        for recording in self.recordings.values():
            recording.meta = self._meta_of(recording)

    def _split_catalogues(self) -> None:
        """A file in a folder of episodes may have entries for each of them."""
        for names, by_folder in self._shared.items():
            members = defaultdict(list)
            for identity, recording in self.recordings.items():
                members[tuple(_identity(recording.values[name]) for name in names)].append((identity, recording))
            for folder, shared in by_folder.items() if len(names) < len(self._episode_names) else ():
                below = members.get(folder) or (list(self.recordings.items()) if not any(folder) else [])
                labels = Counter(identity[-1] for identity, _ in below)
                ids = {identity[-1]: one.id for identity, one in below if labels[identity[-1]] == 1}
                ids |= {one.id: one.id for _, one in below}
                by_folder[folder], own = split_catalogue(shared, partial(_episode_named, ids), len(below))
                for _, recording in below:
                    recording.meta = own.get(recording.id, {}) | recording.meta

    def _match(self) -> dict[str, list[tuple[int, Values]]]:
        """Give each file to the first pattern that matches it."""
        found: dict[str, list[tuple[int, Values]]] = {stream.files: [] for stream in self.layout.stream}
        joins = {stream.files: stream.join for stream in self.layout.stream}
        patterns = [(compiled(pattern).fullmatch, joins[pattern], own) for pattern, own in found.items()]
        for number, name in enumerate(self.listing.names[: self.listing.listed]):
            for matches, join, own in patterns if suffix_of(name) in files.READABLE else ():
                if (match := matches(name)) and (not join or match[join].isdecimal()):
                    own.append((number, match.groupdict()))
                    break
        return found

    def _add(self, number: int, stream: Stream, part: Part) -> None:
        names = tuple(name for name in self._episode_names if name in part.values)
        identity = tuple(_identity(part.values[name]) for name in names)
        constants = {
            joined_key(filled(stream.key, part.values), name) or "text": own
            for name, own in part.constants.items()
            if not isinstance(own, Unread) and choice(stream, name) is not None
        }
        self.unread |= {name: own.why for name, own in part.constants.items() if isinstance(own, Unread)}
        if not self.layout.is_of_one_episode(stream) or len(names) < len(self._episode_names):
            self._shared[names].setdefault(identity, {}).update(constants)
            self.problems += filter(None, [part.fault])
            for one in part.series.values():  # pictures that name no episode
                if names or not self._share_out(number, stream, replace(one, values=part.values)):
                    self.used -= set(one.data["file"].tolist() if one.holder == "places" else [one.file])
            return
        if identity not in self.recordings:
            # A table's column may spell out "episode_3" where the pattern has only the number.
            number_only = {"number": _identity(part.values["number"])} if "number" in stream.by else {}
            text = filled(self.layout.episode, part.values | number_only).strip("/")
            own = self.listing.without_lead(text) or text.rpartition("/")[2] or self.listing.root.stem
            self.recordings[identity] = Recording(own, part.values)
        recording = self.recordings[identity]
        recording.meta |= constants
        recording.table_rows = recording.table_rows or part.table_rows
        if part.fault:
            recording.faults[number] = part.fault
            return
        try:
            values = part.values | self._looked_up(stream, part.values, recording)
            for name, series in chosen_series(self._maker, stream, part, values, recording).items():
                series.stream = number
                self._keep(recording, stream, name, series)
        except DamageError as error:
            recording.faults[number] = error.problem

    def _share_out(self, number: int, stream: Stream, frames: Series) -> bool:
        """Give each episode its frames, if one table has them all in turn, and there is a frame for each row."""
        own = [one.table_rows for one in self.recordings.values() if one.table_rows]
        if not own or len(own) < len(self.recordings) or {count for _, count in own} != {len(frames)}:
            return False
        in_turn = np.concatenate([rows for rows, _ in own])
        if not (np.array_equal(in_turn, np.arange(len(frames))) and is_gapless(frames, None)):
            return False
        for recording, (rows, _) in zip(self.recordings.values(), own, strict=True):
            self._keep(recording, stream, "", replace(frames.take(rows), stream=number, numbers=None))
        return True

    def _keep(self, recording: Recording, stream: Stream, name: str, series: Series) -> None:
        """Put a series under its key. If other files have taken that, the key starts with the name of these."""
        prefix = filled(stream.key, series.values)
        name = name.lower() if name.lower() in TASK_NAMES and series.field.kind == "text" else name
        is_plain = tables.is_bookkeeping(name) or name in TASK_NAMES or name in stream.fields
        key = name if is_plain or name == prefix else joined_key(prefix, name) or "values"
        if self._owners.setdefault(key, stream.files) != stream.files and (
            key in recording.series or not prefix or is_plain
        ):
            key = joined_key(prefix or re.sub(r"\{.*?\}|\.\w+$", "", stream.files).strip("/_- ") or "stored", name)
        if key in recording.series and recording.series[key].file != series.file and not stream.spare:
            first, second = (self.listing[one.file].path for one in (recording.series.pop(key), series))
            text = f"{first} and {second} are both {key!r} of the episode {recording.id}. Remove one."
            raise DamageError(text, "wrong-rows", file=second)
        recording.series.setdefault(key, series)

    def _looked_up(self, stream: Stream, values: Values, recording: Recording) -> Values:
        """Name a stream's files after the entries of the metadata that hold a part of their names."""
        found: Values = {}
        for name, pattern in stream.lookup.items():
            entries = self._entries_like(pattern, recording)
            if not entries and self._is_stated(pattern):  # its own number would make a key that all others lack
                text = (
                    f"{recording.id} in {self.listing.folder} has no metadata with an entry like {pattern!r}, as other "
                    "episodes do, so what that would name is not read. Finish the download or copy."
                )
                raise DamageError(text, "missing-file", episode=recording.id)
            match = next((match for match, own in entries if str(own) == values[name]), None)
            found |= match.groupdict() if match else dict.fromkeys(placeholders(pattern), values[name])
        return found

    def _entries_like(self, pattern: str, recording: Recording) -> list[tuple[re.Match[str], Any]]:
        matches = compiled(pattern).fullmatch
        return [(match, own) for key, own in self._meta_of(recording).items() if (match := matches(key))]

    def _is_stated(self, pattern: str) -> bool:
        if pattern not in self._stated:
            self._stated[pattern] = any(self._entries_like(pattern, one) for one in self.recordings.values())
        return self._stated[pattern]

    def _meta_of(self, recording: Recording) -> dict[str, Any]:
        """Return an episode's metadata, over that of the files which it shares with others."""
        meta: dict[str, Any] = {}
        for names in sorted(self._shared, key=len):
            own = [recording.values[name] for name in names]
            first = own[0] if own else ""
            above = [first[: at.end()] for at in re.finditer("^|/(?=.)", first)] if first.endswith("/") else []
            for lead in (*above, first):
                meta |= self._shared[names].get(tuple(map(_identity, [lead, *own[1:]][: len(own)])), {})
        return meta | recording.meta


def _episode_named(ids: dict[str, str], label: str) -> str | None:
    """Return the id of the episode that a number, a name or a file's name stands for."""
    return ids.get(label) or ids.get(
        _identity(label.removesuffix(suffix_of(label)) if suffix_of(label) in files.READABLE else label)
    )


def _identity(text: str) -> str:
    """Return what names an episode however it is spelled: "episode_007" in a table is "7" in a folder's name."""
    return found[1] if (found := _LABELLED_NUMBER.fullmatch(text)) else text
