"""`demoreel.diff`: match two datasets' fields and episodes, and compare their values."""

import math
import operator
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from demoreel.dataset.field import TASK
from demoreel.dataset.view import DatasetLike, View
from demoreel.errors import DamageError, counted
from demoreel.formats import opening
from demoreel.formats.registry import has_trait
from demoreel.formats.writing.metadata import SOURCE_ID
from demoreel.formats.writing.naming import MAIN, Use, counted_from_zero, field_uses, is_grid_of_trimmed
from demoreel.formats.writing.training import for_training
from demoreel.runtime.threads import map_threads, usable_cores
from demoreel.tools.diff.values import MOST_LISTED, Difference, FieldPair, Tally, psnr_of

_TASK_IN_RLDS = "language_instruction"
_ASIDE = (("source_action",), ("source_state",))
_MOVED_TIME = "recorded_timestamp"
FRAMES = 256
MIN_PSNR = 25.0
_FRAMES_FOR_EACH_MOTION = 4  # each look at motion reads nine frames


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
    matched, count = _match_fields(a, b, fields), min(len(a), len(b))
    aligned = np.flatnonzero(a.lengths[:count] == b.lengths[:count])
    pairs = [FieldPair(a, b, key, other, aligned, min_psnr) for key, other in matched.pairs.items()]
    jobs = [(pair, places) for pair in pairs for places in pair.shares(frames, seed)]
    tallies = {pair.key: Tally() for pair in pairs}
    done = map_threads(lambda job: job[0].compare(job[1]), jobs, "Comparing", usable_cores())
    for (pair, _), tally in zip(jobs, done, strict=True):
        tallies[pair.key].add(tally)
    differences = [*_episode_differences(a, b), *_lone_field_differences(matched)]
    for pair in pairs:
        tally = tallies[pair.key]
        if motion and tally.error:
            pair.compare_motion(frames and math.ceil(frames / _FRAMES_FOR_EACH_MOTION), tally)
        differences += [*pair.layout_differences(), *(tally.first[position] for position in sorted(tally.first))]
    return Comparison(
        differences,
        {key: psnr_of(tally.error / tally.measured) for key, tally in tallies.items() if tally.measured},
        {pair.key: _summary(pair, tallies[pair.key]) for pair in pairs},
        matched.ignored,
    )


def _summary(pair: FieldPair, tally: Tally) -> FieldComparison:
    return FieldComparison(pair.other, tally.compared, tally.differing, tally.unreadable, pair.is_resized)


def _episode_differences(a: View, b: View) -> Iterator[Difference]:
    if len(a) != len(b):
        yield Difference("episodes", f"The first has {counted(len(a), 'episode')}, and the second {len(b):,}.")
    if a.fps and b.fps and not math.isclose(a.fps, b.fps, rel_tol=1e-6):
        yield Difference("fps", f"The first has {a.fps:g} steps per second, and the second {b.fps:g}.")
    count = min(len(a), len(b))
    for position in np.flatnonzero(a.lengths[:count] != b.lengths[:count])[:MOST_LISTED].tolist():
        ours, theirs = a[position], b[position]
        message = f"It has {counted(len(ours), 'step')} against {len(theirs):,}, so its values were not compared."
        yield Difference("length", message, episode=ours.id)


class _FieldMatch(NamedTuple):
    pairs: dict[str, str]
    only_a: list[str]
    only_b: list[str]
    ignored: list[str]


def _match_fields(a: View, b: View, given: Mapping[str, str] | None) -> _FieldMatch:
    if given is not None:
        return _FieldMatch(_check_pairs(a, b, given), [], [], [])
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
    only_a, only_b = ([key for key in lone if key not in ignored] for lone in (ours, theirs))
    return _FieldMatch(
        {key: pairs[key] for key in a.fields if key in pairs}, only_a, only_b, list(dict.fromkeys(ignored))
    )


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


def _check_pairs(a: View, b: View, given: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise TypeError(f"fields maps keys of the first dataset to keys of the second, not {given!r}.")
    if not given:
        raise ValueError("fields is empty. Name the fields to compare, or leave it out to compare all.")
    for key, other in given.items():
        a.source.column(key)
        b.source.column(other)
    return dict(given)


def _lone_field_differences(matched: _FieldMatch) -> Iterator[Difference]:
    for side, keys in (("first", matched.only_a), ("second", matched.only_b)):
        yield from (Difference("field", f"Only the {side} has it.", key) for key in keys)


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
    return _move_to_front(a, orders[0]), _move_to_front(b, orders[1])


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


def _move_to_front(data: View, first: list[int]) -> View:
    return data.select([*first, *sorted(set(range(len(data))).difference(first))])
