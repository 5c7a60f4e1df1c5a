"""Match two datasets' fields and episodes, and compare their values, and for colour frames also their motion.

Frames that stand still, or come early or late, reach a high PSNR where most of the scene does not move. So the test of
motion looks only at the pixels that change between two steps of the first dataset, and asks what share of that change
the second has made. A codec's error, which has nothing to do with the change, averages out of the share.
"""

import math
import operator
import os
import reprlib
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from demoreel.dataset.column import Column, read_values, starts_of
from demoreel.dataset.derived_columns import FLIPS, reorder_like, resize_frames, resizer
from demoreel.dataset.field import TASK
from demoreel.dataset.view import DatasetLike, View
from demoreel.errors import DamageError, DataError, counted
from demoreel.formats import opening
from demoreel.formats.registry import has_trait
from demoreel.formats.writing.metadata import SOURCE_ID
from demoreel.formats.writing.naming import MAIN, Use, counted_from_zero, field_uses, is_grid_of_trimmed
from demoreel.formats.writing.training import for_training
from demoreel.runtime.threads import map_threads, usable_cores

_TASK_IN_RLDS = "language_instruction"
_ASIDE = (("source_action",), ("source_state",))
_MOVED_TIME = "recorded_timestamp"
FRAMES = 256
MIN_PSNR = 25.0
_FRAMES_FOR_EACH_MOTION = 4  # each look at motion reads nine frames
_SHRINK = 4  # which removes the noise and the fine detail that a codec may drop
# A codec may put off a small change for a step or two, so it takes this many moves in a row, or one long gap.
_RUN, _GAP = 3, 8
_STEP_CHANGE, _GAP_CHANGE = 8 / 255, 16 / 255  # in a pixel that moves
_ABOVE_USUAL_ERROR = 16  # of squares: at a low quality, a codec passes over larger changes
_LEAST_PIXELS = 4
_MOST_MISSED = 0.75  # a frame that is a whole step off misses 1, and a blend of the two steps 0.5
_STEPS_IN_SHARE = 128
_MOST_LISTED = 100
_BLOCK_BYTES = 2 << 20
_FRAMES_IN_SHARE = 128
# Compression explains no frame that fits this much better once its red and blue are swapped, or it is turned.
_BETTER_FIT = 4
_ROUNDING_PSNR = 42  # above it, a codec's rounding of a flat grey can pass for a swap

Kind = Literal["episodes", "fps", "length", "field", "shape", "rows", "values", "unreadable"]


@dataclass(frozen=True)
class Difference:
    """One place at which two datasets differ, as the first dataset names it.

    Attributes:
        kind: "episodes", "fps", "length", "field", "shape", "rows", "values" or "unreadable".
        message: What differs, in words.
        field: The key of the field concerned, or None.
        episode: The id of the episode concerned, or None.
        step: The first step that differs, or None.
    """

    kind: Kind
    message: str
    field: str | None = None
    episode: str | None = None
    step: int | None = None

    def __str__(self) -> str:
        places = (("field", self.field), ("episode", self.episode), ("step", self.step))
        where = ", ".join(f"{name} {value}" for name, value in places if value is not None)
        return f"{where}: {self.message}" if where else self.message


@dataclass(frozen=True)
class FieldComparison:
    """How one field of the first dataset compared with its match in the second.

    Attributes:
        other: The key of the field in the second dataset.
        compared: How many steps were compared.
        differing: How many of them differ.
        unreadable: How many steps could be read in neither dataset.
        resized: Whether the first dataset's frames were resized to the second's.
    """

    other: str
    compared: int
    differing: int
    unreadable: int
    resized: bool


@dataclass(frozen=True)
class Comparison:
    """What `demoreel.diff` found. Fields and episodes go by their keys and ids in `a`.

    Attributes:
        differences: One for each field and episode, at its first step that differs; the first 100 for each field.
        psnr: For each colour field, over the frames compared, in dB. Infinite if they are identical.
        fields: What was compared.
        ignored: Fields that a format derives, such as `frame_index`, and that were not compared.
        reordered: Episodes were paired by the `source_episode` in their metadata, and not by position.
    """

    differences: list[Difference]
    psnr: dict[str, float]
    fields: dict[str, FieldComparison]
    ignored: list[str]
    reordered: bool = False

    @property
    def same(self) -> bool:
        """Whether no difference was found."""
        return not self.differences


def diff(
    a: DatasetLike | str | os.PathLike[str],
    b: DatasetLike | str | os.PathLike[str],
    *,
    fields: Mapping[str, str] | None = None,
    frames: int | None = FRAMES,
    min_psnr: float = MIN_PSNR,
    seed: int = 0,
) -> Comparison:
    """Compare two datasets, episode by episode, in bounded memory.

    Numbers and text must be equal at every step, in whatever dtype; NaN equals NaN. Of the frames compared, depth and
    labels must be equal, and colour close and in step. Ids, splits and metadata are not compared. Episodes are paired
    by position, unless a conversion has recorded that it changed their order.

    Args:
        a: The first dataset, or its path.
        b: The dataset to compare it with, or its path.
        fields: Compare only these keys of `a`, each with this key of `b`. With none, all are matched by name, and then
            by the names that formats usually give them.
        frames: How many frames of each camera to compare, spread over the dataset. None compares all.
        min_psnr: A colour frame differs if its PSNR is lower, in dB.
        seed: Chooses the frames.

    Returns:
        What differs, and what was compared.

    Raises:
        DataError: If a path does not open, or a key in `fields` does not exist.

    Examples:
        >>> found = dr.diff("demos.hdf5", "broken.hdf5")
        >>> found.same, [(one.field, one.episode, one.step) for one in found.differences]
        (False, [('action', 'demo_1', 5)])
    """
    if frames is not None and operator.index(frames) < 1:
        raise ValueError(f"frames must be at least 1, not {frames}.")
    if not min_psnr >= 0:
        raise ValueError(f"min_psnr must be 0 or more, not {min_psnr}.")
    if fields is not None and not isinstance(fields, Mapping):
        raise TypeError(f"fields maps keys of the first dataset to keys of the second, not {fields!r}.")
    if fields is not None and not fields:
        raise ValueError("fields is empty. Name the fields to compare, or leave it out to compare all.")
    a, b = opening.open_unless_open(a), opening.open_unless_open(b)
    if fields is None:
        a, b = _as_converted(a, b), _as_converted(b, a)
    compare = partial(compare_in_order, fields=fields, frames=frames, min_psnr=min_psnr, seed=seed, motion=True)
    if (paired := _pair_by_source(a, b)) is None:
        return compare(a, b)
    found = compare(*paired)
    # A format that holds no metadata numbers its episodes anew, and those ids can pass for the recorded ones.
    if not found.same and np.array_equal(a.lengths, b.lengths) and (by_position := compare(a, b)).same:
        return by_position
    return replace(found, reordered=True)


def compare_in_order(
    a: View,
    b: View,
    *,
    fields: Mapping[str, str] | None,
    frames: int | None,
    min_psnr: float,
    seed: int = 0,
    motion: bool = False,
) -> Comparison:
    """Do what `diff` does, with episodes paired by position."""
    matched, lone, ignored = _match_fields(a, b) if fields is None else (fields, [], [])
    count = min(len(a), len(b))
    aligned = np.flatnonzero(a.lengths[:count] == b.lengths[:count])
    pairs = [_FieldPair(a, b, key, other, aligned, min_psnr) for key, other in matched.items()]
    jobs = [(pair, places) for pair in pairs for places in pair.shares(frames, seed)]
    tallies = {pair.key: _Tally() for pair in pairs}
    done = map_threads(lambda job: job[0].compare(job[1]), jobs, "Comparing", usable_cores())
    for (pair, _), tally in zip(jobs, done, strict=True):
        tallies[pair.key].add(tally)
    differences = [*_episode_differences(a, b), *lone]
    psnr, compared = {}, {}
    for pair, tally in zip(pairs, tallies.values(), strict=True):
        if motion and tally.error:
            pair.compare_motion(frames and math.ceil(frames / _FRAMES_FOR_EACH_MOTION), tally)
        differences += [*pair.layout_differences(), *(tally.first[position] for position in sorted(tally.first))]
        if tally.measured:
            psnr[pair.key] = _psnr_of(tally.error / tally.measured)
        counts = tally.compared, tally.differing, tally.unreadable
        compared[pair.key] = FieldComparison(pair.other, *counts, pair.is_resized)
    return Comparison(differences, psnr, compared, ignored)


def _episode_differences(a: View, b: View) -> Iterator[Difference]:
    if len(a) != len(b):
        yield Difference("episodes", f"The first has {counted(len(a), 'episode')}, and the second {len(b):,}.")
    if a.fps and b.fps and not math.isclose(a.fps, b.fps, rel_tol=1e-6):
        yield Difference("fps", f"The first has {a.fps:g} steps per second, and the second {b.fps:g}.")
    count = min(len(a), len(b))
    for position in np.flatnonzero(a.lengths[:count] != b.lengths[:count])[:_MOST_LISTED].tolist():
        ours, theirs = a[position], b[position]
        message = f"It has {counted(len(ours), 'step')} against {len(theirs):,}, so its values were not compared."
        yield Difference("length", message, episode=ours.id)


def _match_fields(a: View, b: View) -> tuple[Mapping[str, str], list[Difference], list[str]]:
    """Return the pairs of keys, a difference for each field that only one dataset has, and the keys to pass over."""
    ours, theirs = field_uses(a), field_uses(b)
    pairs = _by_name(a, b, ours)
    for own, others in ((ours, theirs), (theirs, ours)):  # a part that has given its name to the whole
        aside = [key for key, use in own.items() if use.path in _ASIDE and use in others.values()]
        pairs = {key: its for key, its in pairs.items() if key not in aside or ours[key] == theirs[its]}
    ours = {key: use for key, use in ours.items() if key not in pairs}
    theirs = {key: use for key, use in theirs.items() if key not in pairs.values()}
    for key, use in list(ours.items()):
        other = next((other for other, its in theirs.items() if _meaning(its) == _meaning(use)), None)
        is_renamed = b.source.is_copy and use == MAIN["state"] and not a.source.meaning.is_restored  # by an edit
        if other is not None and use.role != "bookkeeping" and not is_renamed:
            pairs[key] = other
            del ours[key], theirs[other]
    if b.source.meaning.is_restored and len(a.roles.cameras) == len(b.roles.cameras):  # a conversion keeps their order
        for key, other in zip(a.roles.cameras, b.roles.cameras, strict=True):
            if key in ours and other in theirs:
                pairs[key] = other
                del ours[key], theirs[other]
    if ours.pop(_TASK_IN_RLDS, None):
        pairs[_TASK_IN_RLDS] = TASK
    # Timestamps that only the second has were made from the rate. Those that only the first has are lost.
    ignored = [key for key, use in ours.items() if use.role == "bookkeeping"]
    ignored += [key for key, use in theirs.items() if use.role in ("bookkeeping", "time") or key == _TASK_IN_RLDS]
    # GR00T's named slices repeat values of another field, which is compared or reported itself.
    ignored += [key for data, lone in ((a, ours), (b, theirs)) for key in lone if data.source.column(key).is_slice]
    unmatched = [
        Difference("field", f"Only the {side} has it.", key)
        for side, lone in (("first", ours), ("second", theirs))
        for key in lone
        if key not in ignored
    ]
    return {key: pairs[key] for key in a.fields if key in pairs}, unmatched, list(dict.fromkeys(ignored))


def _by_name(a: View, b: View, ours: Mapping[str, Use]) -> dict[str, str]:
    """Pair the fields of equal names, except counters and times that a conversion makes anew or moves."""
    is_recounted = any(data.source.edits or not data.is_whole for data in (a, b))
    shared = (key for key in a.fields if key in b.fields)
    pairs = {key: key for key in shared if not (is_recounted and ours[key].role == "bookkeeping")}
    if a.source.time_key is not None and _MOVED_TIME in b.fields and _MOVED_TIME not in a.fields:
        pairs[a.source.time_key] = _MOVED_TIME
    return pairs


def _meaning(use: Use) -> tuple[str, str]:
    """Reduce a field's use to what all formats agree on, since each joins a key's parts in its own way."""
    return use.role, "" if use.role == "time" else "_".join(use.path)


def _as_converted(data: View, other: View) -> View:
    """Add the vectors and the times that a conversion to `other` would have made from the data's fields."""
    if not other.source.meaning.is_restored or other.source.is_copy:
        return data
    if (
        has_trait(other.format, "TIMES_START_AT_ZERO")
        and _MOVED_TIME not in other.fields
        and not is_grid_of_trimmed(other)
    ):
        data = counted_from_zero(data) if is_grid_of_trimmed(data) else data
    roles = {
        role: role for role in MAIN if len(getattr(other.roles, role)) == 1 and _has_joined_vector(other, data, role)
    }
    return for_training(data, roles, {}) if roles else data


def _has_joined_vector(output: View, source: View, role: str) -> bool:
    """Whether the output's one vector of this role is as wide as the fields that the source would join for it."""
    is_next_state = role == "action" and source.source.meaning.action_is_next_state
    parts = source.roles.state if is_next_state else getattr(source.roles, role)
    width = sum(math.prod(source.fields[key].shape) for key in parts)
    return (is_next_state or len(parts) > 1) and output.fields[getattr(output.roles, role)[0]].shape == (width,)


def _pair_by_source(a: View, b: View) -> tuple[View, View] | None:
    """Reorder both datasets so that each episode lies at the position of its conversion, and the rest last.

    Returns None if they are in that order already, or if neither's episodes are all known to be in the other.
    """
    try:
        if not (len(a) and len(b) and any(SOURCE_ID in data[0].meta for data in (a, b))):
            return None
        ours, theirs = _origins(a), _origins(b)
    except DamageError:  # the comparison tells of damage
        return None
    shared = sorted(ours.keys() & theirs.keys(), key=ours.__getitem__)
    orders = [[positions[origin] for origin in shared] for positions in (ours, theirs)]
    if len(shared) < min(len(a), len(b)) or orders[0] == orders[1] == list(range(len(shared))):
        return None
    for data, order in zip((a, b), orders, strict=True):
        order += sorted(set(range(len(data))).difference(order))
    return a.select(orders[0]), b.select(orders[1])


def _origins(data: View) -> dict[tuple[str, int], int]:
    """Map each episode's original id to its position. A merge of conversions repeats ids, so those are numbered."""
    seen: Counter[str] = Counter()
    positions = {}
    for position in data.lengths.argsort(kind="stable").tolist():
        episode = data[position]
        origin = str(episode.meta.get(SOURCE_ID, episode.id))
        seen[origin] += 1
        positions[origin, seen[origin]] = position
    return positions


@dataclass
class _Tally:
    compared: int = 0
    differing: int = 0
    unreadable: int = 0
    measured: int = 0
    error: float = 0  # summed over the frames measured: the mean square, on a scale of 0 to 1
    first: dict[int, Difference] = field(default_factory=dict)  # by the episode's position

    def add(self, later: "_Tally") -> None:
        for name in ("compared", "differing", "unreadable", "measured", "error"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        for position, difference in later.first.items():
            if len(self.first) < _MOST_LISTED:
                self.first.setdefault(position, difference)


def _psnr_of(error: float) -> float:
    return -10 * math.log10(error) if error else math.inf


class _FieldPair:
    """A field of `a` and one of `b`. A place numbers the rows that both have in the episodes at `positions`.

    Dimensions that have the same names in another order are compared by name.
    """

    def __init__(self, a: View, b: View, key: str, other: str, positions: np.ndarray, min_psnr: float) -> None:
        self.key, self.other = key, other
        self._a, self._positions, self._min_psnr = a, positions, min_psnr
        self._columns = a.source.column(key), reorder_like(b.source.column(other), a.fields[key])
        self._first_rows, self._counts = [], []
        for data, column in zip((a, b), self._columns, strict=True):
            self._first_rows.append(column.starts[data.episodes[positions]])
            self._counts.append(np.diff(column.starts)[data.episodes[positions]])
        self._starts = starts_of(np.minimum(*self._counts))
        ours, theirs = self._fields = [column.field for column in self._columns]
        self._are_pictures = ours.is_picture and theirs.is_picture
        self._is_colour = ours.kind == theirs.kind == "image"
        self.is_resized = self._are_pictures and ours.shape[:2] != theirs.shape[:2]

    def layout_differences(self) -> Iterator[Difference]:
        if not self._is_comparable():
            forms = (f"{one.kind} of {one.dtype} {one.shape}" for one in self._fields)
            yield Difference("shape", f"It is {' against '.join(forms)}.", self.key)
        elif len(uneven := np.flatnonzero(self._counts[0] != self._counts[1])):
            ours, theirs = (counts.item(uneven[0]) for counts in self._counts)
            message = f"It has {counted(ours, 'row')} against {theirs:,}; {counted(len(uneven), 'episode')} in all."
            yield Difference("rows", message, self.key, self._a[self._positions[uneven[0]]].id, min(ours, theirs))

    def shares(self, frames: int | None, seed: int) -> list[range | np.ndarray]:
        """Split the places to compare into pieces for threads."""
        total = self._starts.item(-1) if self._is_comparable() else 0
        places: range | np.ndarray = range(total)
        if self._are_pictures and frames is not None and frames < total:
            edges = np.arange(frames + 1) * total // frames
            places = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
        step_bytes = max(64, *(one.nbytes for one in self._fields))
        size = _FRAMES_IN_SHARE if self._are_pictures else max(1, _BLOCK_BYTES // step_bytes)
        return [places[start : start + size] for start in range(0, len(places), size)]

    def compare(self, share: range | np.ndarray) -> _Tally:
        places, tally = np.arange(share[0], share[-1] + 1) if isinstance(share, range) else share, _Tally()
        episodes = self._starts.searchsorted(places, side="right") - 1
        steps = places - self._starts[episodes]
        rows = [first[episodes] + steps for first in self._first_rows]
        for column in self._columns:
            column.prepare()
        for at, kind, message in (self._one_by_one if self._are_pictures else self._at_once)(rows, tally):
            position = self._positions.item(episodes[at])
            tally.differing += 1
            if position not in tally.first and len(tally.first) < _MOST_LISTED:
                if not message:
                    ours, theirs = map(_values, self._columns, (own[at : at + 1] for own in rows))
                    message = _describe_difference(ours[0], theirs[0])
                tally.first[position] = Difference(kind, message, self.key, self._a[position].id, steps.item(at))
        tally.compared = len(places) - tally.unreadable
        for column in self._columns:
            column.release()
        return tally

    def compare_motion(self, places: int | None, tally: _Tally) -> None:
        """Add mistimed frames to the `tally` of all shares. Episodes that are known to differ are skipped."""
        unsure = np.flatnonzero(~np.isin(self._positions, list(tally.first)))
        first_rows = [rows[unsure] for rows in self._first_rows]
        for episode, step, message in mistimed(self._columns, first_rows, np.diff(self._starts)[unsure], places):
            position = self._positions.item(unsure[episode])
            difference = Difference("values", message, self.key, self._a[position].id, step)
            tally.add(_Tally(differing=1, first={position: difference}))

    def _is_comparable(self) -> bool:
        """Whether the shapes agree, apart from axes of length 1 and grey that video holds as three channels."""
        ours, theirs = self._fields
        if self._are_pictures:
            channels = {math.prod(one.shape[2:]) for one in self._fields}
            return len(channels) == 1 or (self._is_colour and channels == {1, 3})
        shapes = [[size for size in one.shape if size != 1] for one in self._fields]
        return (ours.kind == "text") == (theirs.kind == "text") and shapes[0] == shapes[1]

    def _at_once(self, rows: list[np.ndarray], tally: _Tally) -> Iterator[tuple[int, Kind, str]]:
        """Compare all rows in one read. The messages are left empty, since few of them are shown."""
        try:
            ours, theirs = map(_values, self._columns, rows)
        except DamageError:
            yield from self._one_by_one(rows, tally)
        else:
            yield from ((at, "values", "") for at in np.flatnonzero(_unequal(ours, theirs).any(axis=1)).tolist())

    def _one_by_one(self, rows: list[np.ndarray], tally: _Tally) -> Iterator[tuple[int, Kind, str]]:
        for at, (ours, theirs) in enumerate(zip(*map(_each_or_error, self._columns, rows), strict=True)):
            if isinstance(ours, DataError) and isinstance(theirs, DataError):
                tally.unreadable += 1
            elif isinstance(ours, DataError):
                yield at, "unreadable", f"The first cannot be read: {ours}"
            elif isinstance(theirs, DataError):
                yield at, "unreadable", f"The second cannot be read: {theirs}"
            elif message := self._step_difference(ours, theirs, tally):
                yield at, "values", message

    def _step_difference(self, ours: np.ndarray, theirs: np.ndarray, tally: _Tally) -> str:
        if self._are_pictures and ours.shape[:2] != theirs.shape[:2]:
            ours = resizer(self._fields[0])(ours, (theirs.shape[0], theirs.shape[1]))
        if not self._is_colour:
            return _describe_difference(ours.reshape(-1), theirs.reshape(-1))
        ours, theirs = np.broadcast_arrays(np.atleast_3d(ours), np.atleast_3d(theirs))
        error = _error(ours, theirs)
        tally.measured += 1
        tally.error += error
        return _colour_difference(ours, theirs, error, self._min_psnr) if error else ""


def _values(column: Column, rows: np.ndarray) -> np.ndarray:
    return read_values(column, rows).reshape(len(rows), math.prod(column.field.shape))


def _each_or_error(column: Column, rows: np.ndarray) -> Iterator[np.ndarray | DataError]:
    """Yield each row, or the error that reading it gives. A column takes rows only in ascending order."""
    for run in np.split(rows, np.flatnonzero(np.diff(rows) <= 0) + 1):
        done, most = 0, len(run)
        while done < len(run):
            try:
                for value in column.each(run[done : done + most]):
                    done += 1
                    yield np.asarray(value, column.field.dtype if column.field.kind == "text" else None)
                most *= 2
            except DamageError as error:
                if most == 1:
                    done += 1
                    yield error
                most = 1  # the fault may lie in a later row


def _unequal(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    unequal = ours != theirs
    if {ours.dtype.kind, theirs.dtype.kind} in ({"i", "f"}, {"u", "f"}):  # as floats, large integers run together
        whole, real = (ours, theirs) if theirs.dtype.kind == "f" else (theirs, ours)
        with np.errstate(invalid="ignore"):
            unequal |= real.astype(whole.dtype) != whole
    return unequal & ((ours == ours) | (theirs == theirs))


def _describe_difference(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Say how one step's flat values differ, or return "" if they are equal."""
    if not len(unequal := np.flatnonzero(_unequal(ours, theirs))):
        return ""
    short = reprlib.Repr()
    short.maxstring = 80
    values = " against ".join(short.repr(own.item(unequal[0])) for own in (ours, theirs))
    return f"{values}." if len(ours) == 1 else f"{values} at [{unequal[0]}]; {len(unequal):,} of {len(ours):,} differ."


def _error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The mean squared difference, on a scale of 0 to 1."""
    if ours.dtype.kind == "f" or theirs.dtype.kind == "f":
        unequal = _unequal(ours, theirs)
        if not (np.isfinite(ours[unequal]).all() and np.isfinite(theirs[unequal]).all()):
            return 1.0
        ours, theirs = (np.nan_to_num(own, posinf=0, neginf=0) for own in (ours, theirs))
    difference = np.subtract(ours, theirs, dtype=np.float32)
    return float(np.square(difference, out=difference).mean()) / _white_of(ours) ** 2


def _colour_difference(ours: np.ndarray, theirs: np.ndarray, error: float, min_psnr: float) -> str:
    """A swap or a flip is a difference even above `min_psnr`, since it changes a drab scene little."""
    psnr = _psnr_of(error)
    message = f"The PSNR is {psnr:.1f} dB"
    if ours.shape[2] == 3 and psnr < _ROUNDING_PSNR and _error(ours[..., ::-1], theirs) * _BETTER_FIT < error:
        return f"{message}. Red and blue look swapped."
    if psnr >= max(min_psnr, _ROUNDING_PSNR):
        return ""
    message += f", below {min_psnr:g}." if psnr < min_psnr else "."
    for name, axes in FLIPS.items():
        if _error(np.flip(ours, axes), theirs) * _BETTER_FIT < error:
            return f"{message} It looks flipped ({name})."
    return message if psnr < min_psnr else ""


class Mistimed(NamedTuple):
    episode: int  # a position among those given
    step: int
    message: str


class _Frame(NamedTuple):
    wanted: np.ndarray
    error: np.ndarray
    usual_error: float  # squared


def mistimed(
    columns: Sequence[Column], first_rows: Sequence[np.ndarray], lengths: np.ndarray, places: int | None
) -> list[Mistimed]:
    """For each episode, the first place at which the second of two colour columns does not move as the first does.

    An episode starts at its `first_rows` in each. `places` is how many to try, spread evenly; None is all.
    """
    height, width = (max(1, min(column.field.shape[axis] for column in columns) // _SHRINK) for axis in (0, 1))
    small = [resize_frames(column, (height, width)) for column in columns]

    for column in columns:
        column.prepare()

    def judge(share: tuple[int, range]) -> Mistimed | None:
        episode, steps = share
        try:
            frames = (
                column.each(first[episode] + np.array(steps)) for column, first in zip(small, first_rows, strict=True)
            )
            return _first_fault(episode, steps, map(_subtract, *frames))
        except DamageError:
            return None  # the comparison of values tells of frames that cannot be read
        finally:
            for column in columns:
                column.release()

    first: dict[int, Mistimed] = {}
    jobs = list(_motion_jobs(lengths, places))
    for found in filter(None, map_threads(judge, jobs, "Comparing motion", usable_cores())):
        first.setdefault(found.episode, found)
    return list(first.values())


def _motion_jobs(lengths: np.ndarray, places: int | None) -> Iterator[tuple[int, range]]:
    """Yield the stretches in which to compare motion, each as an episode and a range of its steps."""
    starts = starts_of(lengths)
    if places is None or places * _GAP >= starts[-1]:
        for episode, length in enumerate(lengths.tolist()):
            for first in range(0, length, _STEPS_IN_SHARE):
                yield episode, range(first, min(first + _STEPS_IN_SHARE + _GAP, length))
        return
    for row in (2 * np.arange(places) + 1) * starts[-1] // (2 * places):
        episode = int(starts.searchsorted(row, side="right")) - 1
        stop = min(row - starts[episode] + _GAP + 1, lengths[episode])
        yield episode, range(max(0, stop - _GAP - 1), stop)


def _subtract(ours: np.ndarray, theirs: np.ndarray) -> _Frame:
    scale = np.float32(1 / _white_of(ours))
    scaled = (np.nan_to_num(np.atleast_3d(frame) * scale, posinf=0, neginf=0) for frame in (ours, theirs))
    wanted, got = np.broadcast_arrays(*scaled)
    error = got - wanted
    return _Frame(wanted, error, float(np.median(_mean_square(error))))


def _first_fault(episode: int, steps: range, frames: Iterator[_Frame]) -> Mistimed | None:
    recent: deque[_Frame] = deque(maxlen=_GAP + 1)
    moves: deque[tuple[int, np.ndarray]] = deque(maxlen=_RUN)  # steps may lie between, as a slow camera repeats frames
    for step, frame in zip(steps, frames, strict=True):
        recent.append(frame)
        missed = _missed(recent[0], frame, _GAP_CHANGE) if len(recent) > _GAP else None
        if missed is not None and missed.sum() > _MOST_MISSED:
            message = f"Over the next {_GAP} steps it does not move as it should, so it looks frozen or out of step."
            return Mistimed(episode, step - _GAP, message)
        if len(recent) > 1 and (missed := _missed(recent[-2], frame, _STEP_CHANGE)) is not None:
            moves.append((step, missed))
        if len(moves) == _RUN and (first := moves[0][0]) > step - _GAP:
            early, late = np.min([missed for _, missed in moves], axis=0) > _MOST_MISSED
            if early:
                return Mistimed(episode, first - 1, "It fits the step after better, so it looks early or frozen.")
            if late:
                return Mistimed(episode, first, "It fits the step before better, so it looks late or frozen.")
    return None


def _missed(before: _Frame, after: _Frame, least_change: float) -> np.ndarray | None:
    """The share of the change that the earlier frame has made already, and the share that the later has yet to make."""
    change = after.wanted - before.wanted
    moved = _mean_square(change) > max(least_change**2, _ABOVE_USUAL_ERROR * (before.usual_error + after.usual_error))
    if np.count_nonzero(moved) < _LEAST_PIXELS:
        return None
    change = change[moved]
    return np.array([(before.error[moved] * change).sum(), -(after.error[moved] * change).sum()]) / (change**2).sum()


def _mean_square(frame: np.ndarray) -> np.ndarray:
    return np.einsum("hwc,hwc->hw", frame, frame) / frame.shape[2]


def _white_of(frame: np.ndarray) -> int:
    """Return the value of white. Floats are taken to run up to 1, or else 255."""
    return int(np.iinfo(frame.dtype).max) if frame.dtype.kind == "u" else 255 if frame.max(initial=0) > 1 else 1
