"""Read the robot's actions and states side by side, as curves without the jumps that angles and quaternions make."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from demoreel.dataset.blocks import Block, blocks_of
from demoreel.dataset.column import runs, starts_of
from demoreel.dataset.field import AXES, Dimension
from demoreel.dataset.guesses import Hint
from demoreel.tools.survey.angles import PERIODS, sign_flips, wraps
from demoreel.tools.survey.peers import BULK, quantile
from demoreel.tools.survey.subject import Subject

_MOST_DIMENSIONS = 128  # a humanoid's action and state fit. Fields without a role are taken only while there is room.
_BLOCK_VALUES = 1 << 18  # so that the many passes over a block stay in the processor's cache
_SAMPLED_EPISODES, _SAMPLED_VALUES = 64, 1 << 18  # from which scales and the robot's dynamics are learned
_TREMBLE = 0.02  # a dimension with less than this share of the widest spread of its kind only trembles
_SAME_WITHIN = 1e-6  # of a dimension's range, which is the rounding of float32
_SWITCH_PAST = 0.7  # the share of steps at an end of its range, from which on a dimension is a switch
_FAULTY_UP_TO = 0.2  # the share of a quaternion's rows that may be no rotation, as when an episode is scaled
_WRAPS_UP_TO = 0.1  # of the steps. A dimension that leaps across its range more often is a switch or noise.
_WHOLE_TURN_PAST, _PAST_RANGE = 0.9, 1.02  # turns: a wrap is a leap between these, and no angle exceeds the second
_LARGEST = 1e30  # values are cut off here, so that their squares can be added up


@dataclass(frozen=True)
class Curves:
    """Whole episodes, one after the other: the position of each in the subject, its first row, and the values."""

    positions: np.ndarray
    edges: np.ndarray
    values: np.ndarray  # [rows, dimensions]; NaN throughout an episode in which a dimension has no finite value

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.edges)

    @cached_property
    def steps(self) -> np.ndarray:
        return np.arange(len(self.values)) - self.to_rows(self.edges[:-1])

    @cached_property
    def changes(self) -> np.ndarray:
        """The change that led to each row, which is 0 at an episode's first."""
        return self.difference(self.values, 1)

    def difference(self, values: np.ndarray, first_step: int) -> np.ndarray:
        found = np.empty_like(values)
        np.subtract(values[1:], values[:-1], out=found[1:])
        found[self.steps < first_step] = 0
        return found

    def shifted(self, values: np.ndarray, by: int) -> np.ndarray:
        """Give each row the values of `by` steps earlier, repeating an episode's ends."""
        steps = (self.steps - by).clip(0, self.to_rows(self.lengths) - 1)
        return values.take(np.arange(len(values)) + steps - self.steps, axis=0)

    def to_rows(self, values: np.ndarray) -> np.ndarray:
        return values.repeat(self.lengths, axis=0)

    def reduce(self, how: np.ufunc, values: np.ndarray) -> np.ndarray:
        return how.reduceat(values, self.edges[:-1], axis=0)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((self.reduce(np.add, values).T / self.lengths).T)

    @cached_property
    def means(self) -> np.ndarray:
        return self.mean(self.values)

    def deviations(self) -> np.ndarray:
        """The standard deviation of each dimension in each episode."""
        return np.sqrt(self.mean((self.values - self.to_rows(self.means)) ** 2))


class Signals:
    """The dimensions that are compared, and what a sample of the episodes shows of each.

    Attributes:
        places: The columns of each field in `Curves.values`.
        sample: Evenly spaced episodes.
        scale: How much each dimension moves in a usual episode, which is the unit of its tolerances.
        is_live: A flag for each dimension that does more than tremble in a usual episode.
        is_switch: A flag for each dimension that mostly dwells at the ends of its range.
        is_smooth: A flag for each live dimension that is neither a switch nor a gripper.
    """

    def __init__(self, subject: Subject, keys: list[str]) -> None:
        self.subject = subject
        actions, states = _roles(subject)
        self.places: dict[str, slice] = {}
        self.width = 0
        for key in keys:
            self.places[key] = slice(self.width, self.width + _width(subject, key))
            self.width = self.places[key].stop
        self.keys = [key for key, place in self.places.items() for _ in range(place.start, place.stop)]
        self.is_action = np.array([key in actions for key in self.keys], bool)
        self.has_role = np.array([key in (*actions, *states) for key in self.keys], bool)
        self.meanings = [one for key in self.places for one in self._meanings(key)]
        self.is_gripper = np.array([one.part == "gripper" for one in self.meanings], bool)
        self.lengths = subject.source.lengths[subject.episodes]

        self._angles: list[tuple[int, float, float]] = []  # a column, its period, and its usual value
        self._signed: list[tuple[slice, np.ndarray]] = []  # the columns of a rotation, and its usual direction
        self.sample = self.read(self._sampled())
        self._learn_rotations()
        self._straighten(self.sample)
        self.scale, self.is_live, self.is_switch = self._learn_scales()
        self.is_smooth = self.is_live & ~self.is_switch & ~self.is_gripper

    def blocks(self) -> Iterator[Curves]:
        """Read every episode that has steps."""
        positions = np.flatnonzero(self.lengths)
        if len(positions) == len(self.sample.positions):
            yield self.sample
            return
        for start, stop in runs(starts_of(self.lengths[positions])[:-1] * max(1, self.width) // _BLOCK_VALUES):
            yield self.read(positions[start:stop])

    def read(self, positions: np.ndarray) -> Curves:
        """Read the episodes at ascending positions. A value that is not finite takes that of the step before."""
        episodes, lengths = self.subject.episodes[positions], self.lengths[positions]
        edges = starts_of(lengths)
        curves = Curves(positions, edges, np.full((edges[-1], self.width), np.nan))
        for key, place in self.places.items():
            for block in blocks_of(self.subject.source.columns[key], episodes):
                if isinstance(block, Block):
                    _place(block, episodes, curves, place)
        _fill_holes(curves)
        self._straighten(curves)
        return curves

    def episode(self, position: int) -> Curves:
        return self.read(np.array([position]))

    def name(self, column: int) -> str:
        """Name a dimension for a message, as in "dimension 1 (elbow) of 'action'"."""
        key = self.keys[column]
        place = self.places[key]
        if place.stop - place.start == 1:
            return repr(key)
        return f"{self.subject.dimensions(key, [column - place.start])} of {key!r}"

    def _meanings(self, key: str) -> list[Dimension]:
        field = self.subject.source.columns[key].field
        known = list(field.dimensions or [Dimension()] * math.prod(field.shape))
        for at, name in enumerate((*(field.names or ()), *[""] * len(known))[: len(known)]):
            if known[at].part is None and Hint.GRIPPER.search(f"{key} {name}"):
                known[at] = known[at]._replace(part="gripper")
        return known

    def _sampled(self) -> np.ndarray:
        positions = np.flatnonzero(self.lengths)
        affordable = _SAMPLED_VALUES * len(positions) // max(1, int(self.lengths.sum()) * self.width)
        count = min(len(positions), _SAMPLED_EPISODES, max(_SAMPLED_EPISODES // 8, affordable))
        return np.asarray(positions[np.linspace(0, len(positions) - 1, count).round().astype(int)])

    def _learn_scales(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each dimension's scale, whether it is live, and whether it is a switch."""
        sample = self.sample
        moves = np.nan_to_num(quantile(sample.deviations(), BULK))
        low, high = sample.reduce(np.minimum, sample.values), sample.reduce(np.maximum, sample.values)
        sizes = np.nan_to_num(quantile(np.maximum(-low, high), 0.5))
        is_switch = quantile(sample.mean(at_extremes(sample, low, high).astype(float)), BULK) > _SWITCH_PAST
        # Lengths, angles and grippers in one field have units of their own.
        kinds: dict[tuple[object, ...], list[int]] = {}
        for column, (key, meaning) in enumerate(zip(self.keys, self.meanings, strict=True)):
            part = "xyz" if meaning.part in AXES else meaning.part
            kinds.setdefault((key, part, is_switch[column]), []).append(column)
        least = np.zeros(self.width)
        for columns in kinds.values():
            least[columns] = _TREMBLE * max(moves[columns].max(), _TREMBLE * sizes[columns].max())
        return np.where(least > 0, np.maximum(moves, least), np.nan), moves > least, is_switch

    def _learn_rotations(self) -> None:
        """Find angles that come near the end of their range, and rotations that are the same with the other sign.

        A leap from one episode to the next counts too, since each may stay on its own side throughout.
        """
        sample = self.sample
        for key, place in self.places.items() if len(sample.values) else ():
            values, unit = sample.values[:, place], self.subject.source.columns[key].field.unit
            is_flipped = sign_flips(values, self.subject.holds_rotations(key), _FAULTY_UP_TO).any(axis=0)
            self._learn_signed(place, np.asarray(is_flipped), 4)
            low = quantile(sample.reduce(np.minimum, values), 1 - BULK)
            high = quantile(sample.reduce(np.maximum, values), BULK)
            periods = np.where(np.maximum(-low, high) < _PAST_RANGE * PERIODS["rad"], PERIODS["rad"], PERIODS["deg"])
            turns = abs(np.diff(values, axis=0)) / periods
            wrapped = wraps(values, low, high, unit) & ~is_flipped & (turns < _PAST_RANGE)
            is_rotvec = np.array([one.part == "rotvec" for one in self.meanings[place]], bool)
            self._learn_signed(place, is_rotvec & wrapped[:, is_rotvec].any(), 3)
            is_rare = wrapped[sample.steps[1:] > 0].sum(axis=0) <= _WRAPS_UP_TO * len(values)
            for at in np.flatnonzero((wrapped & (turns > _WHOLE_TURN_PAST)).any(axis=0) & is_rare & ~is_rotvec):
                column, period = place.start + int(at), periods.item(at)
                if self.meanings[column].motion not in ("delta", "velocity") and not self.is_gripper[column]:
                    usual = np.angle(np.nanmean(np.exp(2j * np.pi * values[:, at] / period))) * period / (2 * np.pi)
                    self._angles.append((column, period, float(usual)))

    def _learn_signed(self, place: slice, flags: np.ndarray, size: int) -> None:
        for start, stop in runs(flags):
            for first in range(place.start + start, place.start + stop - size + 1, size) if flags[start] else ():
                values = np.nan_to_num(self.sample.values[:, first : first + size])
                self._signed.append((slice(first, first + size), np.linalg.eigh(values.T @ values)[1][:, -1]))

    def _straighten(self, curves: Curves) -> None:
        """Make rotations continuous, and move each episode to the turn or the sign that is nearest to the usual one."""
        values = curves.values
        for column, period, usual in self._angles if len(values) else ():
            is_bounded = curves.reduce(np.maximum, abs(values[:, column])) < _PAST_RANGE * period  # or in other units
            angles = np.where(curves.to_rows(is_bounded), values[:, column], 0)
            turns = (curves.difference(angles, 1) / period).round().cumsum()
            turns += curves.to_rows(((curves.mean(angles - period * turns) - usual) / period).round())
            values[:, column] -= np.where(curves.to_rows(is_bounded), period * turns, 0)
        for place, direction in self._signed if len(values) else ():
            rotations = values[:, place]
            products = np.einsum("ij,ij->i", rotations, curves.shifted(rotations, 1))
            is_opposed = products < -BULK * np.einsum("ij,ij->i", rotations, rotations)
            rotations *= np.where(is_opposed.cumsum() % 2, -1, 1)[:, None]
            rotations *= curves.to_rows(np.where(curves.mean(rotations) @ direction < 0, -1, 1))[:, None]


def robots_fields(subject: Subject) -> list[str]:
    """Choose the action, the state, and as many other fields of the robot as there is room for."""
    actions, states = _roles(subject)
    others = [key for key in subject.signals if subject.is_robots(key) and not Hint.ACTION.search(key)]
    return _with_more(subject, [*actions, *states], others if actions or states or others else subject.signals)


def witnesses(subject: Subject, judged: list[str]) -> list[str]:
    """Add to fields of the state the others that may tell the same, such as a simulator's own."""
    others = (key for key in filter(subject.is_float, subject.numeric) if key not in subject.unreadable)
    return _with_more(
        subject, judged, [key for key in others if not subject.is_action(key) and _width(subject, key) > 1]
    )


def _roles(subject: Subject) -> tuple[list[str], list[str]]:
    roles, usable = subject.data.roles, set(subject.numeric) - subject.unreadable
    actions = [key for key in roles.action if key in usable] or ([subject.action] if subject.action else [])
    return actions, [key for key in roles.state if key in usable and key not in actions]


def _with_more(subject: Subject, keys: list[str], others: list[str]) -> list[str]:
    widths = {key: _width(subject, key) for key in keys}
    for key in others:
        if sum(widths.values()) + _width(subject, key) <= _MOST_DIMENSIONS:
            widths[key] = _width(subject, key)
    return list(widths)


def _width(subject: Subject, key: str) -> int:
    return math.prod(subject.source.columns[key].field.shape)


def _place(block: Block, episodes: np.ndarray, curves: Curves, place: slice) -> None:
    """Copy a block to its rows. A state may have a row more than its episode has steps, which is left out."""
    numbers = block.numbers.clip(-_LARGEST, _LARGEST)
    if np.array_equal(block.steps, curves.steps):
        curves.values[:, place] = numbers
    else:
        owners = episodes.searchsorted(block.episodes)
        inside = block.steps < curves.lengths[owners]
        curves.values[(curves.edges[owners] + block.steps)[inside], place] = numbers[inside]


def at_extremes(curves: Curves, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Flag the values that are their episode's lowest or highest, in the dimensions that move."""
    slack = np.where(high > low, _SAME_WITHIN * (high - low), np.nan)
    return np.asarray((curves.values <= curves.to_rows(low + slack)) | (curves.values >= curves.to_rows(high - slack)))


def _fill_holes(curves: Curves) -> None:
    """Replace NaN with the nearest earlier value of its episode, or else the nearest later one."""
    rows = np.arange(len(curves.values))
    for column in np.flatnonzero(np.isnan(curves.values).any(axis=0)).tolist():
        values = curves.values[:, column]
        is_hole = np.isnan(values)
        before = np.maximum.accumulate(np.where(is_hole, -1, rows))
        after = np.minimum.accumulate(np.where(is_hole, len(rows), rows)[::-1])[::-1]
        later = np.where(after < curves.to_rows(curves.edges[1:]), after, rows)
        values[:] = values[np.where(before >= rows - curves.steps, before, later)]
