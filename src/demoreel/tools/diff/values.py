"""Compare the values of one field in two datasets, and for colour frames also their motion.

Frames that stand still, or come early or late, reach a high PSNR where most of the scene does not move. So the test of
motion looks only at the pixels that change between two steps of the first dataset, and asks what share of that change
the second has made. A codec's error, which has nothing to do with the change, averages out of the share.
"""

import math
import reprlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from demoreel.dataset.column import Column, read_values, starts_of
from demoreel.dataset.derived_columns import FLIPS, reorder_like, resize_frames, resizer
from demoreel.dataset.field import Field
from demoreel.dataset.view import View
from demoreel.errors import DamageError, DataError, counted
from demoreel.runtime.threads import map_threads, usable_cores

_SHRINK = 4  # which removes the noise and the fine detail that a codec may drop
# A codec may put off a small change for a step or two, so it takes this many moves in a row, or one long gap.
_RUN, _GAP = 3, 8
_STEP_CHANGE, _GAP_CHANGE = 8 / 255, 16 / 255  # in a pixel that moves
_ABOVE_USUAL_ERROR = 16  # of squares: at a low quality, a codec passes over larger changes
_LEAST_PIXELS = 4
_MOST_MISSED = 0.75  # a frame that is a whole step off misses 1, and a blend of the two steps 0.5
_STEPS_IN_SHARE = 128
MOST_LISTED = 100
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


@dataclass
class Tally:
    compared: int = 0
    differing: int = 0
    unreadable: int = 0
    measured: int = 0
    error: float = 0  # summed over the frames measured: the mean square, on a scale of 0 to 1
    first: dict[int, Difference] = field(default_factory=dict)  # by the episode's position

    def add(self, later: "Tally") -> None:
        for name in ("compared", "differing", "unreadable", "measured", "error"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        for position, difference in later.first.items():
            if len(self.first) < MOST_LISTED:
                self.first.setdefault(position, difference)


def psnr_of(error: float) -> float:
    return -10 * math.log10(error) if error else math.inf


class FieldPair:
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

    def compare(self, share: range | np.ndarray) -> Tally:
        places, tally = np.arange(share[0], share[-1] + 1) if isinstance(share, range) else share, Tally()
        episodes = self._starts.searchsorted(places, side="right") - 1
        steps = places - self._starts[episodes]
        rows = [first[episodes] + steps for first in self._first_rows]
        for column in self._columns:
            column.prepare()
        for at, kind, message in (self._one_by_one if self._are_pictures else self._at_once)(rows, tally):
            position = self._positions.item(episodes[at])
            tally.differing += 1
            if position not in tally.first and len(tally.first) < MOST_LISTED:
                message = message or self._describe_rows([own[at : at + 1] for own in rows])
                tally.first[position] = Difference(kind, message, self.key, self._a[position].id, steps.item(at))
        tally.compared = len(places) - tally.unreadable
        for column in self._columns:
            column.release()
        return tally

    def compare_motion(self, places: int | None, tally: Tally) -> None:
        """Add mistimed frames to the `tally` of all shares. Episodes that are known to differ are skipped."""
        unsure = np.flatnonzero(~np.isin(self._positions, list(tally.first)))
        first_rows = [rows[unsure] for rows in self._first_rows]
        for episode, step, message in mistimed(self._columns, first_rows, np.diff(self._starts)[unsure], places):
            position = self._positions.item(unsure[episode])
            difference = Difference("values", message, self.key, self._a[position].id, step)
            tally.add(Tally(differing=1, first={position: difference}))

    def _is_comparable(self) -> bool:
        """Whether the shapes agree, apart from axes of length 1 and grey that video holds as three channels."""
        ours, theirs = self._fields
        if self._are_pictures:
            channels = {math.prod(one.shape[2:]) for one in self._fields}
            return len(channels) == 1 or (self._is_colour and channels == {1, 3})
        return (ours.kind == "text") == (theirs.kind == "text") and _squeezed(ours) == _squeezed(theirs)

    def _at_once(self, rows: list[np.ndarray], tally: Tally) -> Iterator[tuple[int, Kind, str]]:
        """Compare all rows in one read. The messages are left empty, since few of them are shown."""
        try:
            ours, theirs = map(_values, self._columns, rows)
        except DamageError:
            yield from self._one_by_one(rows, tally)
        else:
            yield from ((at, "values", "") for at in np.flatnonzero(_unequal(ours, theirs).any(axis=1)).tolist())

    def _one_by_one(self, rows: list[np.ndarray], tally: Tally) -> Iterator[tuple[int, Kind, str]]:
        for at, (ours, theirs) in enumerate(zip(*map(_each_or_error, self._columns, rows), strict=True)):
            if isinstance(ours, DataError) and isinstance(theirs, DataError):
                tally.unreadable += 1
            elif isinstance(ours, DataError):
                yield at, "unreadable", f"The first cannot be read: {ours}"
            elif isinstance(theirs, DataError):
                yield at, "unreadable", f"The second cannot be read: {theirs}"
            elif message := self._step_difference(ours, theirs, tally):
                yield at, "values", message

    def _step_difference(self, ours: np.ndarray, theirs: np.ndarray, tally: Tally) -> str:
        if self._are_pictures and ours.shape[:2] != theirs.shape[:2]:
            ours = resizer(self._fields[0])(ours, (theirs.shape[0], theirs.shape[1]))
        if not self._is_colour:
            return _describe_difference(ours.reshape(-1), theirs.reshape(-1))
        ours, theirs = np.broadcast_arrays(np.atleast_3d(ours), np.atleast_3d(theirs))
        error = _error(ours, theirs)
        tally.measured += 1
        tally.error += error
        return _colour_difference(ours, theirs, error, self._min_psnr) if error else ""

    def _describe_rows(self, rows: list[np.ndarray]) -> str:
        return _describe_difference(*(values[0] for values in map(_values, self._columns, rows)))


def _squeezed(field: Field) -> list[int]:
    return [size for size in field.shape if size != 1]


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
    psnr = psnr_of(error)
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
    for found in filter(
        None, map_threads(judge, list(_motion_jobs(lengths, places)), "Comparing motion", usable_cores())
    ):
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
