"""Line the series of each episode up with its steps, and make the index that every later `open` loads.

Rows are matched by time where both sides have times, and otherwise by their numbers or their order. Where that could
shift a row, the series is left out.
"""

import fnmatch
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.field import TEXT_FIELD, Field, as_text, order_by_name
from demoreel.dataset.guesses import Hint, is_whole_action, may_be_action, words_of
from demoreel.errors import DamageError, Problem, counted, listing
from demoreel.formats import alignment
from demoreel.formats.alignment import DAMAGED, EMPTY, PRESENT, STALE
from demoreel.formats.conventions import FPS_NAMES, TASK_NAMES, folder_splits, numbering_notes, positive
from demoreel.formats.folders import files, tables
from demoreel.formats.folders.contents import Stored
from demoreel.formats.folders.files import Listing, suffix_of
from demoreel.formats.folders.layout import Layout, Spans, Stream, as_toml, compiled, filled
from demoreel.formats.folders.series import ENCODED, Gatherer, Recording, Series, is_out_of_order
from demoreel.storage import limits
from demoreel.storage.cache import HOLDS_FILE_TIMES, Draft, also_depend_on, digest
from demoreel.storage.files import natural_key

_USUAL_EXTRA_ROWS = (0, 1)  # many recorders also keep what they saw after the last action
_HOLD = "hold"  # in place of the key in `fill`
_LOST_ROW_GAPS = 1.75  # so many usual gaps between two times mean that a row was lost
_MOST_META_VALUES = 4096
_NO_TASK = ("", "None", "?")
_TASK_ENTRIES = (*TASK_NAMES, "instructions", "task_name", "text")


class Misfit(Exception):
    """A series cannot be lined up. The argument says why, as the end of a sentence about its file."""


class Lined(NamedTuple):
    """For each step, the row of the series that stands for it, and the step's status."""

    series: Series
    rows: np.ndarray
    status: np.ndarray
    by: str = "row"


@dataclass
class Episode:
    """A recording with its steps. `own_rows` are the rows of its `clock`, the series that gives the steps."""

    recording: Recording
    clock: Series
    own_rows: np.ndarray
    numbers: np.ndarray | None
    times: np.ndarray | None
    lined: dict[str, Lined | Problem] = field(default_factory=dict)
    kept: slice = field(default_factory=lambda: slice(0, 0))

    def __len__(self) -> int:
        return len(self.own_rows)


def build_index(gatherer: Gatherer, stated: dict[str, Any], is_inferred: bool) -> Draft:
    gatherer.gather()
    stated = stated | {"stream": [one for number, one in enumerate(stated["stream"]) if number not in gatherer.idle]}
    return _Indexer(gatherer, stated, is_inferred).draft()


def _is_dense(numbers: np.ndarray) -> bool:
    """Whether numbers count steps, perhaps with gaps. Numbers that are mostly gaps are times or ids."""
    return bool(2 * len(numbers) > numbers[-1] - numbers[0] + 1)


def _counted_from(numbers: np.ndarray, origin: int | None) -> np.ndarray:
    """Return the place of each number in its series. Times and ids tell only the order."""
    stride = int(np.gcd.reduce(np.diff(numbers))) if len(numbers) > 2 else 1
    if stride == 1 and origin is not None and origin <= numbers[0] and _is_dense(numbers):
        return numbers - origin
    places = (numbers - numbers[0]) // stride
    return places if _is_dense(places) else np.arange(len(numbers))


def _usual_origin(series: Sequence[Series]) -> int | None:
    """Return the number with which a stream starts in each episode, if that is 0 or 1 in most."""
    firsts = [one.numbers.item(0) for one in series if one.numbers is not None]
    return median_low(firsts) if firsts and median_low(firsts) <= 1 else None


def _rows_at(places: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return where each wanted number is among ascending `places`, or -1."""
    rows = places.searchsorted(wanted).clip(max=len(places) - 1)
    return np.where(places[rows] == wanted, rows, -1)


class _Indexer:
    def __init__(self, gatherer: Gatherer, stated: dict[str, Any], is_inferred: bool) -> None:
        self._gatherer, self._stated, self._is_inferred = gatherer, stated, is_inferred
        self._layout: Layout = gatherer.layout
        self._listing: Listing = gatherer.listing
        self._missing, self._notes = list(gatherer.problems), list[Problem]()
        self._unread: dict[str, str | Problem] = dict(gatherer.unread)
        self._arrays: dict[str, np.ndarray] = {}
        self._wants_layout = False

    def draft(self) -> Draft:
        recordings = sorted(self._gatherer.recordings.values(), key=lambda one: natural_key(one.id))
        self._drop_headers(recordings)
        recordings = [part for whole in recordings for part in self._cut(whole)]
        for recording in recordings:
            _sort_by_time(recording)
        by_key = _by_key(recordings)
        clock = self._choose_clock(recordings, by_key)
        _distrust_open_ends(by_key, self._listing)
        episodes = self._episodes(recordings, clock, by_key[clock])
        keys = sorted(by_key, key=lambda key: by_key[key][0].stream)
        keys = [key for key in keys if self._line_up(key, episodes)]
        for episode in episodes:
            self._trim(episode, keys)
        for spans in self._layout.spans:
            keys += self._add_spans(spans, episodes, keys)
        time_key = self._add_times(episodes, keys)
        fields = {key: self._store(key, episodes) for key in keys}
        self._report(episodes, clock, keys)
        metas = [json.dumps(_plain_meta(one.recording.meta)).encode() for one in episodes]
        self._arrays |= {
            "lengths": np.array([one.kept.stop - one.kept.start for one in episodes], np.int64),
            "files": np.array([one.clock.file for one in episodes]),
            "meta": np.frombuffer(b"".join(metas), np.uint8),
            "meta_starts": starts_of(list(map(len, metas))),
        }
        outside = [self._listing[number] for number in range(self._listing.listed, len(self._listing.names))]
        meta = {
            "ids": [one.recording.id for one in episodes],
            "tasks": [self._task(one.recording.meta) for one in episodes],
            "splits": _splits(episodes),
            "fields": fields,
            "time_key": time_key,
            "fps": self._rate(episodes),
            "name": self._layout.name,
            "facts": self._facts(keys),
            "missing": list(dict.fromkeys(self._missing)),
            "notes": self._notes,
            "unread": {key: why for key, why in self._unread.items() if key not in fields},
            HOLDS_FILE_TIMES: bool(outside),
        }
        also_depend_on(meta, outside)
        return Draft(meta, self._arrays)

    def _facts(self, keys: list[str]) -> dict[str, Any]:
        """A recorder's robots differ in their parts, so its roles keep the fields that this one has."""
        facts = dict(self._layout.facts)
        for role in ("action", "state", "cameras") if self._layout.requires else ():
            if role in facts:
                facts[role] = [pattern for pattern in facts[role] if fnmatch.filter(keys, pattern)]
        return facts

    def _path(self, series: Series) -> str:
        """Name a series' file, or the pattern of its files."""
        if not series.has_file_per_row:
            return self._listing[series.file].path
        return str(self._listing.folder / filled(self._stream(series).files, series.values))

    def _stream(self, series: Series) -> Stream:
        return self._layout.stream[series.stream]

    def _proposal(self) -> str:
        if not self._is_inferred:
            return ""
        home = self._listing.folder / files.LAYOUT_NAMES[0]
        place = f"save it as {home} or pass its path" if self._listing.folder == self._listing.root else "pass its path"
        return f" This is the layout that was worked out. Edit it, and {place} as layout=.\n\n{as_toml(self._stated)}\n"

    def _refuse(self, finding: str) -> DamageError:
        faults = [*self._missing, *(one for own in self._gatherer.recordings.values() for one in own.faults.values())]
        text = f"{self._listing.root} {finding}{f' {faults[0]}' if faults else ''}{self._proposal()}"
        return DamageError(text, "unsupported", file=self._listing.root, parts=faults or None)

    def _unmatched(self) -> str:
        """Name a pattern that matches no file, beside some of the files that there are."""
        names = self._listing.names
        for stream in self._layout.stream:
            if not stream.optional and not any(map(compiled(stream.files).fullmatch, names)):
                others = [name for name in names if suffix_of(name) == suffix_of(stream.files)] or names
                return f" No file matches {stream.files!r}. There are {listing(others, 3)}."
        return ""

    def _drop_headers(self, recordings: list[Recording]) -> None:
        """Decide whether 0, 1, 2 above whole numbers is a header. It is a row unless every episode starts with it."""
        for key, own in _by_key(recordings).items():
            if tables.is_bookkeeping(key) or not all(one.may_have_header for one in own):
                continue
            having, width = [one.series for one in recordings if key in one.series], own[0].data[0].size
            more = {len(one[key]) - len(other) for one in having for other in one.values() if other is not one[key]}
            if width > 2 and len(own) > 1:
                for one in having:
                    one[key] = one[key].take(np.arange(1, len(one[key])))
            elif width > 2 or (1 in more and 0 not in more) or (width == 2 and 0 not in more):
                path, row = self._path(own[0]), ",".join(map(str, range(width)))
                text = f"{path} starts with {row}, which may be a header or a row. Save it with names for its columns."
                raise DamageError(text, "bad-metadata", file=path)

    def _cut(self, whole: Recording) -> Iterator[Recording]:
        if self._layout.cut is None:
            yield whole
            return
        bounds = _bounds(self._layout.cut, whole)
        if bounds is None:
            text = f"{whole.id} is left out, as nothing says where its episodes lie."
            self._missing.append(Problem(text, "bad-metadata", episode=whole.id))
            return
        cut = self._layout.cut
        long = {key: one for key, one in whole.series.items() if key not in (cut.ranges, cut.starts, cut.stops)}
        for start, stop in sorted(bounds.tolist()):
            series = {}
            for key, one in long.items():
                is_named = one.has_file_per_row and one.numbers is not None
                first, end = (one.numbers if is_named else np.arange(len(one))).searchsorted((start, stop))  # type: ignore[union-attr]
                if first < end:
                    series[key] = one.take(np.arange(first, end))
            yield replace(whole, id=f"{whole.id}/{start}", series=series, meta=dict(whole.meta), span=(start, stop))

    def _choose_clock(self, recordings: list[Recording], by_key: dict[str, list[Series]]) -> str:
        """Choose the series that gives the steps: a camera that has times, as in a bag, or else the action."""
        if not by_key:
            raise self._refuse(f"has no episode with steps.{self._unmatched()}")
        for pattern in self._layout.steps_from:
            if keys := list(filter(compiled(pattern).fullmatch, sorted(by_key))):
                return max(keys, key=lambda key: len(by_key[key]))
        if self._layout.steps_from:
            raise self._refuse(f"has no {self._layout.steps_from[0]!r} for steps_from. It has {listing(list(by_key))}.")

        def rank(key: str) -> tuple[Any, ...]:
            own = by_key[key]
            length, is_numeric = median_low(map(len, own)), own[0].field.kind == "numeric"
            is_action = is_numeric and not tables.is_bookkeeping(key) and may_be_action(key) and "nam" not in key
            is_common = 2 * len(own) >= max(map(len, by_key.values()))
            is_robot = is_numeric and bool(Hint.ROBOT.search(key))
            return (
                is_common,
                length > 1,
                is_whole_action(key),
                is_action,
                (is_numeric and length > 16) or is_robot,
                length,
                is_numeric,
            )

        lead = max(by_key, key=rank)
        cameras = [key for key, own in by_key.items() if own[0].field.kind == "image" and rank(key)[0]]
        for key in [key for key, own in by_key.items() if own[0].field.is_picture]:
            _borrow_times(key, lead, recordings)
        if by_key[lead][0].times is None:
            return lead
        timed = [key for key in sorted(cameras) if by_key[key][0].times is not None]
        # With a frame for each row, one loop wrote both, and every row stays a step.
        is_apart = [_differ_in_length(key, lead, recordings) or _drops_frames(key, lead, recordings) for key in timed]
        # Frames that only the table's own times would leave out are lined up with it by row.
        has_untimed = any(by_key[key][0].times is None for key in cameras)
        return timed[0] if any(is_apart) and not has_untimed else lead

    def _episodes(self, recordings: list[Recording], key: str, clocks: list[Series]) -> list[Episode]:
        episodes, origin = [], _usual_origin(clocks)
        for recording in recordings:
            if (clock := recording.series.get(key)) is None:
                self._missing += self._without_steps(recording, key, clocks[0])
                continue
            rows, numbers = np.arange(len(clock)), clock.numbers
            if (
                clock.has_file_per_row
                and numbers is not None
                and (recording.span or clock.times is None or _is_dense(numbers))
            ):
                places = numbers - recording.span[0] if recording.span else _counted_from(numbers, origin)
                count = recording.span[1] - recording.span[0] if recording.span else places.item(-1) + 1
                limits.require_within(self._path(clock), "steps", count, limits.MAX_EPISODE_STEPS)
                if count > len(clock):  # a step whose file is lost stays a step, so that no other moves
                    rows, stride = (
                        _rows_at(places, np.arange(count)),
                        1 if len(numbers) < 2 else (numbers[-1] - numbers[0]) // (places[-1] - places[0]),
                    )
                    numbers = numbers[0] + (np.arange(count) - places[0]) * stride
            times = None if clock.times is None else clock.times[np.maximum.accumulate(rows).clip(0)]
            episodes.append(Episode(recording, clock, rows, numbers, times))
        streams = {series.stream for one in episodes for series in one.recording.series.values()}
        others = [one for one in recordings if any(_is_foreign(series, streams) for series in one.series.values())]
        if self._is_inferred and others:
            finding = f"is not one dataset: {others[0].id} has other kinds of file than {episodes[0].recording.id}."
            raise self._refuse(f"{finding} Open each alone.")
        return episodes

    def _without_steps(self, recording: Recording, key: str, usual: Series) -> Iterator[Problem]:
        fault = self._lack(recording, key, usual)
        yield fault.replace(text=f"{recording.id} is left out: {fault}", episode=recording.id)

    def _lack(self, recording: Recording, key: str, usual: Series) -> Problem:
        """Say why an episode has no series of this key."""
        if usual.stream in recording.faults:
            return recording.faults[usual.stream]
        others = [one for one in recording.series.values() if one.stream == usual.stream]
        stream = self._stream(usual)
        if others and not (stream.key.count("{") and usual.holder != "hdf5"):
            path = self._path(others[0])
            return Problem(f"{path} lacks {key!r}, which other episodes have.", "missing-field", file=path)
        values = usual.values | {
            name: own for name, own in recording.values.items() if f"{{{name}" in self._layout.episode
        }
        path = str(self._listing.folder / filled(stream.files, values))
        code = "missing-field" if stream.optional or usual.has_file_per_row else "missing-file"
        return Problem(f"{path} is missing, and other episodes have such a file.", code, file=path)

    def _line_up(self, key: str, episodes: list[Episode]) -> bool:
        """Line one key up in every episode, and tell whether it is a field."""
        having = [(one, one.recording.series[key]) for one in episodes if key in one.recording.series]
        if not having:
            return False
        usual, origin = having[0][1], _usual_origin([series for _, series in having])
        allowed = self._stream(usual).extra_rows or _USUAL_EXTRA_ROWS
        extras = Counter(len(series) - len(one) for one, series in having if _is_gapless(series, origin))
        extra = max(allowed, key=lambda own: (extras[own], own == 0))
        misfits, short = [], 0
        for episode, series in having:
            try:
                lined = episode.lined[key] = self._lined(series, episode, origin, allowed, extra)
                if not extra and len(lined.rows) > len(episode):  # unlike other episodes
                    self._distrust_last_row(episode, series)
                short += lined.by == "row" and lined.rows.item(-1) < 0 and len(series) < len(episode.clock)
            except Misfit as misfit:
                path, steps = self._path(series), f"{counted(len(episode), 'step')} of {self._path(episode.clock)}"
                text = f"{path} cannot be lined up with the {steps}: {key!r} {misfit}."
                code = "short-video" if series.holder == "video" and len(series) < len(episode) else "wrong-rows"
                episode.lined[key] = Problem(text, code, file=path, episode=episode.recording.id, field=key)
                misfits.append((episode, series))
        is_fixed = len({len(series) for _, series in having}) == 1
        fitting = len(having) - len(misfits) - (0 if self._stream(usual).step else short)
        if 2 * fitting > len(having) or (2 * fitting == len(having) and not (is_fixed and self._may_be_setting(usual))):
            for episode, series in misfits:
                self._distrust_last_row(episode, series)
            for episode in episodes:
                if key not in episode.lined:
                    episode.lined[key] = self._lack(episode.recording, key, usual)
            return True
        reason = next((own for one, _ in having if isinstance(own := one.lined[key], Problem)), None)
        for episode, series in having:
            del episode.lined[key]
            if self._may_be_setting(series):
                episode.recording.meta[key] = series.read()
        is_list = usual.field.kind == "text" or all(2 * len(series) < len(one) for one, series in having)
        if (self._may_be_setting(usual) and (is_fixed or is_list or not self._is_inferred)) or (
            len(usual) == 1 and usual.is_small
        ):
            self._unread[key] = "it does not have one row per step (if small, it is in each episode's meta)"
            for episode, series in having if len(usual) == 1 else ():
                episode.recording.meta[key] = series.read()[0] if len(series) == 1 else series.read()
            return False
        for episode, series in misfits:
            self._distrust_last_row(episode, series)
        episode, series = having[0]
        why = reason or f"{self._path(series)} has {counted(len(series), 'row')} for {counted(len(episode), 'step')}."
        self._unread[key] = "it cannot be lined up with the steps"
        if not tables.is_bookkeeping(key):
            self._missing.append(
                Problem(f"{key!r} is left out. {why}", "unread-field", file=self._path(series), field=key)
            )
            self._wants_layout = True
        return False

    def _may_be_setting(self, series: Series) -> bool:
        is_table = suffix_of(self._listing.names[series.file]) in (*files.TABLES, ".parquet", ".jsonl")
        is_stream = series.has_file_per_row or series.times is not None or (is_table and len(series) > 4)
        return series.is_small and not is_stream and series.data.size <= _MOST_META_VALUES

    def _distrust_last_row(self, episode: Episode, misfit: Series) -> None:
        """A table with no line end, and fewer rows than another stream, may have been cut inside its last number."""
        for series in [one for one in episode.recording.series.values() if one.may_be_cut and len(one) < len(misfit)]:
            _mark_cut(series, self._listing)

    def _lined(self, series: Series, episode: Episode, origin: int | None, allowed: Sequence[int], extra: int) -> Lined:
        clock, stream, by = episode.clock, self._stream(series), "row"
        same_rows = len(series) == len(clock) and (
            series is clock
            or (series.times is not None and clock.times is not None and np.array_equal(series.times, clock.times))
            or (series.times is not None and clock.times is not None and _is_other_clock(series.times, clock.times))
            or ((series.file, series.stream) == (clock.file, clock.stream) and series.times is None)
        )
        if same_rows:
            rows = episode.own_rows
        elif series.times is not None and episode.times is not None:
            return self._by_time(series, episode.times)
        elif stream.time and series.times is None and episode.times is not None:
            raise Misfit(f"has {counted(len(series), 'row')}, and not as many times")
        elif stream.step and series.numbers is not None and len(series) != len(episode):
            wanted = np.arange(len(episode)) if episode.numbers is None else episode.numbers
            if not np.isin(series.numbers, wanted).all():
                raise Misfit("names steps that the episode does not have")
            return self._filled(series, _rows_at(series.numbers, wanted), episode)
        elif "unknown" in (series.order, clock.order):
            path = self._path(series if series.order == "unknown" else clock)
            raise Misfit(f"could shift, as {path} is out of order. Sort it and number it anew, or add a column 'step'")
        else:
            rows = _by_row(series, episode, origin, allowed, extra)
            if not self._stream(clock).by and _contradicts_numbers(series, episode, rows):
                raise Misfit("has only some of the steps' numbers, so its order and its numbers disagree")
        status = np.where(rows < 0, DAMAGED, PRESENT if series.status is None else series.status[rows])
        return Lined(series, rows, status, by)

    def _by_time(self, series: Series, steps: np.ndarray) -> Lined:
        series = series.take(np.argsort(series.times, kind="stable"))  # type: ignore[arg-type]
        rule = alignment.Rule(self._layout.align_by, self._layout.align_tolerance)
        rule = rule.for_field(series.field.kind if series.is_small else "image", series.field.dtype)
        states = np.zeros(len(series), np.uint8) if series.status is None else series.status
        picks = alignment.pick(series.times, states, alignment.Steps(steps), rule)  # type: ignore[arg-type]
        if (picks.status == STALE).all():
            raise Misfit("has no time near theirs, as if it came from another clock")
        if rule.method != "interpolate":
            return Lined(series, picks.first, picks.status, "time")
        values, status = alignment.take(series.read(), [picks])
        return Lined(_holding(series, values), np.arange(len(steps)), status, "time")

    def _filled(self, series: Series, rows: np.ndarray, episode: Episode) -> Lined:
        """A sparse series has no value at some steps, or takes that of the stream's `fill`, or keeps its last."""
        if self._stream(series).fill == _HOLD:
            return Lined(series, np.maximum.accumulate(rows).clip(0), np.zeros(len(rows), np.uint8), "step number")
        other = episode.recording.series.get(filled(self._stream(series).fill, series.values))
        if (
            other
            and series.is_small
            and other.is_small
            and (len(other), other.field.shape) == (len(rows), series.field.shape)
        ):
            values = other.read().astype(np.result_type(other.field.dtype, series.field.dtype))
            values[rows >= 0] = series.read()[rows[rows >= 0]]
            return Lined(_holding(series, values), np.arange(len(rows)), np.zeros(len(rows), np.uint8), "step number")
        return Lined(series, rows, np.where(rows < 0, EMPTY, PRESENT), "step number")

    def _trim(self, episode: Episode, keys: list[str]) -> None:
        """Leave out the steps at either end for which a stream has not yet begun, or has already ended."""
        first, stop = 0, len(episode)
        for lined in [own for key in keys if isinstance(own := episode.lined[key], Lined)]:
            stop = min(stop, len(lined.rows))
            if lined.by == "time" and episode.times is not None:
                first, stop = alignment.trim_ragged_ends(episode.times, lined.status == STALE, first, stop)
        episode.kept = (
            slice(first, stop)
            if first < stop
            else slice(0, min(len(own.rows) for own in episode.lined.values() if isinstance(own, Lined)))
        )

    def _add_spans(self, spans: Spans, episodes: list[Episode], keys: list[str]) -> list[str]:
        """Make a field of texts, each of which holds for a stretch of steps."""
        for episode in episodes:
            recording, texts = episode.recording, np.full(len(episode), "", object)
            is_named = episode.numbers is not None and episode.clock.has_file_per_row
            numbers = episode.numbers if is_named else np.arange(len(episode)) + (recording.span or (0,))[0]
            bounds, words = _bounds(spans, recording), _entry(recording, spans.text)
            if bounds is not None and words is not None and len(words) == len(bounds):
                places = numbers.searchsorted(bounds)  # type: ignore[union-attr]
                for number in np.flatnonzero(places[:, 0] < places[:, 1]).tolist():
                    texts[slice(*places[number])] = as_text(words[number])
            series = Series(TEXT_FIELD, "values", texts, episode.clock.file)
            episode.lined[spans.key] = Lined(series, np.arange(len(texts)), np.zeros(len(texts), np.uint8), "spans")
        return [spans.key] * (spans.key not in keys)

    def _add_times(self, episodes: list[Episode], keys: list[str]) -> str | None:
        """Return the key of the steps' times in seconds. Times in any other form stay as they are, beside it."""
        if not all(one.times is not None for one in episodes):
            return None
        first = episodes[0]
        for key in [key for key in keys if tables.is_bookkeeping(key)]:
            if isinstance(own := first.lined[key], Lined) and own.by == "row" and own.series.field.dtype.kind == "f":
                values = own.series.read().reshape(-1)
                if len(values) == len(first) and np.allclose(values, first.times / 1e9, 0, 1e-6):  # type: ignore[operator]
                    return key
        key = next(name for name in ("timestamp", "time", "seconds", "step_seconds") if name not in keys)
        for episode in episodes:
            whole, rest = np.divmod(episode.times, 10**9)  # type: ignore[arg-type]
            series = Series(Field((), np.dtype(np.float64)), "values", whole + rest / 1e9, episode.clock.file)
            status = np.where(episode.own_rows < 0, EMPTY, PRESENT)
            episode.lined[key] = Lined(series, np.arange(len(episode)), status, "clock")
        keys.append(key)
        return key

    def _store(self, key: str, episodes: list[Episode]) -> dict[str, Any]:
        """Put one field's arrays in the index, and return what describes it."""
        own = self._usual_field(key, episodes)
        usual = next(lined.series for one in episodes if isinstance(lined := one.lined[key], Lined))
        blocks, statuses, gaps, faults, sources, total, inner_rows = [], [], [], [], dict[int, int](), 0, 0
        blank = np.zeros((1, *own.shape), own.dtype) if usual.holder == "values" else usual.data[:1]
        for number, episode in enumerate(episodes):
            kept, lined = episode.kept, episode.lined[key]
            if isinstance(lined, Problem):
                gaps.append((number, 0, lined))
                self._missing += [lined] * (lined.code != "missing-field" or not self._stream(usual).optional)
                data = np.repeat(np.full_like(blank, "") if own.kind == "text" else blank, kept.stop - kept.start, 0)
                status = np.full(len(data), DAMAGED)
            else:
                series, chosen = lined.series, slice(kept.start, None) if kept.stop == len(episode) else kept
                rows, status = lined.rows[chosen], lined.status[chosen].copy()
                status[np.isin(rows, list(series.faults))] = DAMAGED
                data = series.data[
                    np.where(status == PRESENT, rows, rows.max().clip(0)) if series.holder != "values" else rows.clip(0)
                ]
                if series.holder in ("video", "hdf5"):
                    if series.source not in sources:
                        sources[series.source], inner_rows = inner_rows, inner_rows + series.total
                    data = data + sources[series.source]
                elif series.holder == "values":
                    order = order_by_name(series.field.names, own.names)
                    data = (data if order is None else data[:, order]).astype(own.dtype)
                    data[(status == STALE) | (status == EMPTY) & (lined.by != "row")] = {"f": np.nan, "O": ""}.get(
                        own.dtype.kind, 0
                    )
                    status[(status == STALE) & (own.kind == "text")] = PRESENT
                lost = self._lost_rows(episode, series, rows, status, kept.start)
                faults += [(total + step, fault) for step, fault in lost.items()]
                self._missing += self._summary(episode, key, lost)
                if len(rows) - 1 in lost:
                    first = max(np.flatnonzero(status != DAMAGED).tolist(), default=-1) + 1
                    gaps.append((number, first, lost[first]))
            blocks.append(data)
            statuses.append(status)
            total += len(data)
        data, words = np.concatenate(blocks), None
        if usual.holder == "values" and own.kind == "text":
            codes: dict[str, int] = {}
            data = np.array([codes.setdefault(text, len(codes)) for text in data.flat], np.int32).reshape(data.shape)
            words = list(codes)
        is_plain = bool(sources) and total == inner_rows and np.array_equal(data, np.arange(total))
        status, stream = np.concatenate(statuses).astype(np.uint8), self._stream(usual)
        return {
            "holder": usual.holder,
            "field": [own.shape, own.dtype.str, own.kind, own.names or None],
            "is_encoded": usual.holder == "places" and usual.field.names == ENCODED,
            "starts": self._keep(starts_of(list(map(len, blocks)))),
            "data": None if is_plain else self._keep(data, key if usual.holder in ("values", "places") else None),
            "status": self._keep(status) if status.any() else None,
            "sources": list(sources),
            "source_starts": [*sources.values(), inner_rows],
            "words": words,
            "gaps": gaps,
            "faults": faults,
            "decode": stream.decode if usual.field.is_picture else "",
            "using": [filled(pattern, usual.values) for pattern in stream.using],
        }

    def _keep(self, array: np.ndarray, key: str | None = None) -> str:
        """Add an array to the index. Those without a key are shared by all fields that have the same."""
        name = digest(array.tobytes()) + array.dtype.str if key is None else f"of {key}"
        self._arrays[name] = array
        return name

    def _usual_field(self, key: str, episodes: list[Episode]) -> Field:
        """Return the field that most episodes have, and turn the others' series into problems."""
        lined = [(one, own) for one in episodes if isinstance(own := one.lined[key], Lined)]
        if len({own.series.holder for _, own in lined}) > 1 and all(own.series.is_small for _, own in lined):
            lined = [(one, own._replace(series=_holding(own.series, own.series.read()))) for one, own in lined]

        def form(series: Series) -> object:
            own = series.field
            is_free = own.is_picture and (series.holder in ("hdf5", "video") or own.names == ENCODED)
            dtype = own.kind == "text" if series.is_small else own.dtype
            return series.holder, own.shape[2 * is_free :], dtype, frozenset(own.names or ())

        usual = Counter(form(own.series) for _, own in lined).most_common(1)[0][0]
        fields = [own.series.field for _, own in lined if form(own.series) == usual]
        for episode, own in lined:
            episode.lined[key] = own
            if form(own.series) != usual:
                path, found = self._path(own.series), own.series.field
                shown = [f"{one.dtype} {one.names or one.shape}" for one in (found, fields[0])]
                text = f"{path} has {key!r} as {shown[0]}, and other episodes as {shown[1]}."
                episode.lined[key] = Problem(text, "changing-field", file=path, episode=episode.recording.id)
        return replace(fields[0], dtype=np.result_type(*{one.dtype for one in fields}))

    def _lost_rows(
        self, episode: Episode, series: Series, rows: np.ndarray, status: np.ndarray, first: int
    ) -> dict[int, Problem]:
        """Say for each damaged step which file is at fault."""
        lost = {}
        for step in np.flatnonzero(status == DAMAGED).tolist():
            if (row := rows.item(step)) in series.faults:
                lost[step] = series.faults[row]
            elif series.has_file_per_row and series.numbers is not None and (rows >= 0).any():
                near = int(np.abs(np.where(rows >= 0, np.arange(len(rows)) - step, len(rows))).argmin())
                stride = int(np.gcd.reduce(np.diff(series.numbers))) if len(series) > 2 else 1
                path = self._file_of_step(series, series.numbers.item(rows[near]) + (step - near) * stride)
                lost[step] = Problem(f"{path} is missing. Finish the download or copy.", "missing-file", file=path)
            else:
                text = f"{self._path(series)} has no row for step {first + step:,}."
                lost[step] = Problem(text, "missing-rows", file=self._path(series))
        return lost

    def _file_of_step(self, series: Series, number: int) -> str:
        """Name the file that a step would have, with its number padded like the others."""
        pattern = self._stream(series).files
        example = compiled(pattern).fullmatch(self._listing.names[series.file])
        digits = example.groupdict().get("step", "") if example else ""
        step = str(number).zfill(len(digits) if digits.startswith("0") else 0)
        return str(self._listing.folder / filled(pattern, series.values | {"step": step}))

    @staticmethod
    def _summary(episode: Episode, key: str, lost: dict[int, Problem]) -> list[Problem]:
        if not lost:
            return []
        name = episode.recording.id
        parts = [fault.replace(episode=name, step=step) for step, fault in lost.items()]
        return [Problem(f"{name} lacks {counted(len(lost), 'step')} of {len(episode):,}: {parts[0]}", parts=parts)]

    def _task(self, meta: dict[str, Any]) -> str:
        choices = self._layout.task_from
        keys = [one.key for one in choices if all(str(_plain(meta.get(key))) == own for key, own in one.when.items())]
        for key in keys if choices else _named(meta, _TASK_ENTRIES):
            value = _plain(meta.get(key))
            if (
                isinstance(text := value[0] if isinstance(value, list) and value else value, str)
                and text not in _NO_TASK
            ):
                return text
        return ""

    def _rate(self, episodes: list[Episode]) -> float | None:
        """Return the rate that the metadata states, or else the one that the steps' times show."""
        metas = [one.recording.meta for one in episodes]
        keys = [self._layout.fps_from or _named(meta, FPS_NAMES) for meta in metas]
        stated = {
            next(filter(None, (positive(_plain(meta.get(key))) for key in own)), None)
            for meta, own in zip(metas, keys, strict=True)
        }
        gaps = [np.diff(times[one.kept]) for one in episodes if (times := _step_times(one)) is not None]
        measured = alignment.even_rate(np.concatenate(gaps)) if len(gaps) == len(episodes) else None
        if len(rates := sorted(filter(None, stated))) > 1:
            self._notes.append(
                Problem(
                    f"Episodes differ in frame rate ({listing([f'{rate:g}' for rate in rates])}), so none is given."
                )
            )
            return None
        return rates[0] if rates and abs((measured or rates[0]) / rates[0] - 1) < 0.05 else measured

    def _report(self, episodes: list[Episode], clock: str, keys: list[str]) -> None:
        """Note what was found, and name the files that are not read."""
        layout, streams = self._layout, defaultdict(list)
        for key in keys:
            own = [lined for one in episodes if isinstance(lined := one.lined[key], Lined)]
            if own[0].by not in ("clock", "spans"):
                ways = " or ".join(sorted({lined.by for lined in own}))
                extra = any(
                    len(lined.rows) > len(one) for one in episodes if isinstance(lined := one.lined[key], Lined)
                )
                way = (
                    f"by {ways}"
                    + f" ({layout.align_by})" * ("time" in ways)
                    + ", with a row after the last step" * extra
                )
                streams[self._stream(own[0].series).files, way].append(key)
        found = [f"{pattern} gives {listing(own, 8)}, {way}" for (pattern, way), own in streams.items()]
        if self._is_inferred:
            text = f"The layout was worked out. Each row of {clock!r} is a step. {listing(found, 12, '; ')}."
            self._notes.append(Problem(text))
        if trimmed := sum(len(one) - (one.kept.stop - one.kept.start) for one in episodes):
            self._notes.append(
                Problem(f"At the ends of episodes, {counted(trimmed, 'step')} that a stream lacks are left out.")
            )
        for key in keys:
            if late := sum(_late_frames(one, one.lined[key]) for one in episodes):
                text = (
                    f"{key!r} lacks a frame at the time of {counted(late, 'step')}, where the nearest is taken. "
                    "To have no frame there, give the layout an align_tolerance of half the time between two frames."
                )
                self._notes.append(Problem(text, "dropped-frames", field=key))
        self._notes += [Problem(layout.note)] if layout.note else []
        self._notes += numbering_notes(
            self._listing[one.clock.file].path for one in episodes if not one.clock.has_file_per_row
        )
        self._missing += [fault for one in episodes for fault in one.recording.faults.values()]
        self._name_unused_files()
        if not self._is_inferred and not layout.name and (text := self._unmatched()):
            self._notes.append(Problem(text.strip()))
        if self._wants_layout and self._is_inferred:
            self._missing.insert(0, Problem(f"Some streams are left out.{self._proposal()}", parts=[]))

    def _name_unused_files(self) -> None:
        ignored = [compiled(filled(one, {"episode": self._layout.episode})).fullmatch for one in self._layout.ignore]
        kinds = defaultdict(list)
        for number, name in enumerate(self._listing.names[: self._listing.listed]):
            if (
                number not in self._gatherer.used
                and name not in files.LAYOUT_NAMES
                and not any(one(name) for one in ignored)
            ):
                kinds[suffix_of(name), files.NUMBER.sub("0", name.rpartition("/")[2])].append(name)
        by_suffix = Counter(suffix for suffix, _ in kinds)
        merged: dict[tuple[str, str], list[str]] = defaultdict(list)
        for (suffix, kind), names in kinds.items():
            merged[suffix, kind if by_suffix[suffix] <= 8 else ""] += names
        for (suffix, _), names in merged.items():
            label = self._listing.without_lead(names[0]) + (
                f" and {len(names) - 1:,} more like it" if len(names) > 1 else ""
            )
            if suffix in files.OTHER_VIDEOS:
                why = "only MP4 videos are read. Convert with `ffmpeg -i IN -c copy OUT.mp4`"
            else:
                why = "it is in no stream of the layout" if suffix in files.READABLE else "no such kind of file is read"
            self._unread[label] = why
            if suffix in (*files.OTHER_VIDEOS, *files.VIDEOS) or (
                (len(names) > len(self._gatherer.recordings) or suffix in files.DOCUMENTS) and self._is_inferred
            ):
                path = str(self._listing.folder / names[0])
                self._missing.append(Problem(f"{label} is not read, because {why}.", "unread-field", file=path))


def _by_key(recordings: list[Recording]) -> dict[str, list[Series]]:
    found = defaultdict(list)
    for recording in recordings:
        for key, series in recording.series.items():
            found[key].append(series)
    return dict(found)


def _distrust_open_ends(by_key: dict[str, list[Series]], listing: Listing) -> None:
    """A table whose last row has no line end was cut there, if the same recorder ended that row in other episodes."""
    for own in by_key.values():
        ends = {series.file: series.may_be_cut for series in own}
        if 2 * sum(ends.values()) <= len(ends):
            for series in {series.file: series for series in own if series.may_be_cut}.values():
                _mark_cut(series, listing)


def _mark_cut(series: Series, listing: Listing) -> None:
    path = listing[series.file].path
    text = f"{path} seems cut off in its last row. Copy it again, or if that row is whole, end it with a line break."
    series.faults = {**series.faults, len(series) - 1: Problem(text, "cut-off-file", file=path)}


def _is_other_clock(times: np.ndarray, steps: np.ndarray) -> bool:
    """Whether times are those of the steps, one by one, on a clock that is set differently."""
    if len(times) != len(steps) or len(steps) < 2 or (times[0] <= steps[-1] and steps[0] <= times[-1]):
        return False
    return bool(np.ptp(times - steps) < np.median(np.diff(steps)) / 2)


def _has_pause(times: np.ndarray | None) -> bool:
    """Whether evenly spaced times have a gap that a row would fit in."""
    if times is None or len(times) < 4:
        return False
    gaps = np.diff(times)
    return bool(gaps.max() > _LOST_ROW_GAPS * np.median(gaps) > 0)


def _late_frames(episode: Episode, lined: Lined | Problem) -> int:
    """Count the steps that take a neighbour of the frame which a camera dropped."""
    if isinstance(lined, Problem) or lined.by != "time" or not lined.series.field.is_picture:
        return 0
    times, steps = lined.series.times, episode.times
    if times is None or steps is None or len(times) < 2:
        return 0
    is_late = np.abs(times[lined.rows] - steps) > _LOST_ROW_GAPS / 2 * np.median(np.diff(times))
    return int((is_late & (lined.status == PRESENT))[episode.kept].sum())


def _is_foreign(series: Series, streams: set[int]) -> bool:
    """Whether a series of measurements comes from none of these streams."""
    return series.stream not in streams and series.field.dtype.kind == "f" and len(series) > 1


def _differ_in_length(key: str, other: str, recordings: list[Recording]) -> bool:
    """Whether two series have different numbers of rows in most episodes."""
    both = [one.series for one in recordings if key in one.series and other in one.series]
    return 2 * sum(len(own[key]) != len(own[other]) for own in both) > len(both)


def _drops_frames(key: str, lead: str, recordings: list[Recording]) -> bool:
    """Whether a camera has as many frames as there are rows in some episode, although it dropped one."""
    both = [(one.series[key], one.series[lead]) for one in recordings if key in one.series and lead in one.series]
    return any(len(own) == len(rows) and _has_pause(own.times) and _slips(own.times, rows.times) for own, rows in both)


def _slips(times: np.ndarray | None, steps: np.ndarray | None) -> bool:
    """Whether rows that are paired in order would be most of a step apart somewhere."""
    if times is None or steps is None or (count := min(len(times), len(steps))) < 2:
        return False
    lags, is_one_clock = times[:count] - steps[:count], times[0] <= steps[-1] and steps[0] <= times[-1]
    return bool((np.abs(lags).max() if is_one_clock else np.ptp(lags)) > _LOST_ROW_GAPS / 2 * np.median(np.diff(steps)))


def _sort_by_time(recording: Recording) -> None:
    """Put the rows of tables that were saved reversed or shuffled in the order of their times."""
    with_values = {one.file for key, one in recording.series.items() if not tables.is_bookkeeping(key)}
    for key, one in recording.series.items():
        is_free = one.order == "as saved" and one.holder != "video" and not one.has_file_per_row
        if is_free and one.file in with_values and one.times is not None and is_out_of_order(one.times):
            one = recording.series[key] = one.take(np.argsort(one.times, kind="stable"))
            one.numbers = None  # which counted the rows as they were saved


def _step_times(episode: Episode) -> np.ndarray | None:
    """Return the steps' own times, or else those of a series that is lined up with them by row."""
    if episode.times is not None:
        return episode.times
    lined = (own for own in episode.lined.values() if isinstance(own, Lined) and own.by == "row")
    return next((own.series.times[own.rows] for own in lined if own.series.times is not None), None)


def _is_gapless(series: Series, origin: int | None) -> bool:
    return series.numbers is None or _counted_from(series.numbers, origin).item(-1) + 1 == len(series)


def _borrow_times(key: str, lead: str, recordings: list[Recording]) -> None:
    """Give frames that do not match the steps by row the times of the one table that has a row for each of them."""
    having = [one for one in recordings if key in one.series and lead in one.series]
    if not having or any(one.series[key].times is not None or one.series[lead].times is None for one in having):
        return
    fits = all(len(one.series[key]) - len(one.series[lead]) in _USUAL_EXTRA_ROWS for one in having)
    lent = []
    for recording in having:
        frames = recording.series[key]
        tables_ = {
            one.file: (name, one)
            for name, one in recording.series.items()
            if one.times is not None and len(one) == len(frames) and one.is_small
        }
        tables_.pop(recording.series[lead].file, None)
        named = [
            one
            for name, one in tables_.values()
            if key.lower() in name.lower() or (words_of(name) >= words_of(key) and not any(map(str.isdigit, key)))
        ]
        lenders = named if named or fits else [one for _, one in tables_.values()]
        if len(lenders) == 1 and _is_gapless(frames, None):
            lent.append((frames, lenders[0].times, recording.series[lead].times))
    # Counts that fit prove nothing where the camera's own times show that it dropped a frame.
    if not fits or any(_slips(times, steps) for _, times, steps in lent):
        for frames, times, _ in lent:
            frames.times = times


def _by_row(
    series: Series, episode: Episode, origin: int | None, allowed: Sequence[int], usual_extra: int
) -> np.ndarray:
    """Return each step's row, and any row after the last step. A step with no row has -1."""
    steps, numbers, own = len(episode), episode.numbers, series.numbers
    clock_skips = numbers is not None and _is_dense(numbers) and numbers[-1] - numbers[0] >= steps
    if own is not None and numbers is not None:
        rows = _rows_at(own, numbers)
        if (rows >= 0).all() and (
            clock_skips or len(series) - steps in allowed or (len(series) > steps and not _is_dense(numbers))
        ):
            is_last_extra = len(series) == steps + 1 and rows[-1] == steps - 1
            return np.append(rows, steps) if is_last_extra else rows
        if not _is_dense(own) and not _is_dense(numbers) and np.isin(own, numbers).all():
            return rows
        if clock_skips and not np.isin(own, numbers).all():
            raise Misfit("is numbered differently, and the steps' numbers have a gap, so rows could shift")
        if clock_skips:
            return rows
    if clock_skips and numbers is not None and own is None and len(series) - (numbers[-1] - numbers[0] + 1) == 0:
        return numbers - numbers[0]
    places = np.arange(len(series)) if own is None else _counted_from(own, origin)
    extra = places.item(-1) + 1 - steps
    if places[-1] + 1 > len(series) or (extra < 0 and extra not in allowed and own is not None and origin is not None):
        may_lack_first = origin is None and extra < usual_extra
        if extra > usual_extra or may_lack_first or not _is_dense(own):  # type: ignore[arg-type]
            raise Misfit(f"has {counted(len(series), 'row')} with a gap in their numbers, so rows could shift")
        return _rows_at(places, np.arange(steps + max(extra, 0)))
    if extra not in allowed:
        raise Misfit(f"has {counted(len(series), 'row')}, and no times or numbers that tell which is which")
    if extra != usual_extra and allowed is _USUAL_EXTRA_ROWS:
        # One side has lost a row. That is harmless only if it was the last.
        if extra > usual_extra and _has_pause(episode.times):
            raise Misfit("has a row more, and the steps' times have a gap, so rows could shift")
        if extra < usual_extra and (own is None or origin is None):
            raise Misfit("has a row less than in other episodes, and no times or numbers that tell which")
    return np.arange(steps + min(extra, 1))


def _contradicts_numbers(series: Series, episode: Episode, rows: np.ndarray) -> bool:
    """Whether a table names files by numbers that are no count of its rows, and `rows` would give it other files."""
    own, numbers = series.numbers, episode.numbers
    if own is None or numbers is None or numbers[0] <= 1 or episode.clock.has_file_per_row or rows[0] < 0:
        return False
    return bool(series.has_file_per_row and own[rows[0]] != numbers[0] and 2 * np.isin(numbers, own).sum() > len(own))


def _holding(series: Series, values: np.ndarray) -> Series:
    own = replace(series.field, dtype=values.dtype)
    return replace(series, field=own, holder="values", data=values, stored=None, faults={})


def _entry(recording: Recording, key: str) -> Any:
    if key in recording.series and recording.series[key].is_small:
        return recording.series[key].read()
    value = recording.meta.get(key)
    return value.read() if isinstance(value, Stored) else value


def _bounds(spans: Spans, recording: Recording) -> np.ndarray | None:
    """Return the start and the stop of each span, or None if the metadata does not have them."""
    try:
        if spans.ranges:
            pairs = np.array(_entry(recording, spans.ranges), np.int64).reshape(-1, 2)
        else:
            stops = np.array(_entry(recording, spans.stops), np.int64).reshape(-1)
            starts = _entry(recording, spans.starts) if spans.starts else np.append(0, stops[:-1] + spans.inclusive)
            pairs = np.stack([np.array(starts, np.int64).reshape(-1), stops], axis=1)
    except (TypeError, ValueError):
        return None
    return pairs + np.array([0, spans.inclusive])


def _named(meta: dict[str, Any], names: Sequence[str]) -> list[str]:
    return [key for name in names for key in meta if key.rpartition("/")[2].lower() == name]


def _plain(value: Any) -> Any:
    """Return an entry of the metadata as JSON values, or None if it is too large."""
    if isinstance(value, Stored):
        return _plain(value.read()) if np.prod(value.shape) <= _MOST_META_VALUES and not value.is_bytes else None
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist()) if value.size <= _MOST_META_VALUES else None
    if isinstance(value, list):
        return [_plain(one) for one in value] if len(value) <= _MOST_META_VALUES else None
    if isinstance(value, dict):
        return {str(name): _plain(one) for name, one in value.items()}
    return (
        as_text(value)
        if isinstance(value, bytes)
        else value
        if isinstance(value, str | int | float | None)
        else str(value)
    )


def _plain_meta(meta: dict[str, Any]) -> dict[str, Any]:
    return {key: own for key, value in meta.items() if (own := _plain(value)) is not None}


def _splits(episodes: list[Episode]) -> dict[str, list[int]]:
    """An episode is in the split that a folder above it is named after, or that a placeholder `{split}` gives."""
    splits = defaultdict(set, folder_splits(one.recording.id for one in episodes))
    for number, episode in enumerate(episodes):
        if name := episode.recording.values.get("split"):
            splits[name].add(number)
    return {name: sorted(own) for name, own in splits.items()}
