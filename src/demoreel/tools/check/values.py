"""Check the small fields: values that are not finite, dimensions that never move, the clock, and whole episodes."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np

from demoreel.dataset.field import TASK
from demoreel.dataset.guesses import TRAINING, VALIDATION, Hint, is_whole_action
from demoreel.dataset.view import EpisodeView
from demoreel.errors import UNREADABLE, Problem, counted
from demoreel.tools.check.subject import Subject
from demoreel.transforms.statistics import arrays_of

_UNUSUAL_PAST = 3  # times the median length, or its reciprocal
_FEWEST_TO_COMPARE = 5
_ROUNDING = 1e-6  # a range below this share of a dimension's magnitude is noise in the last digits
_DROPPED_PAST = 1.75  # times the episode's median interval. One lost frame makes it 2.
_HURRIED_BELOW = 0.85  # times the median
_FEWEST_INTERVALS = 4


def non_finite(subject: Subject) -> Iterator[Problem]:
    for key in filter(subject.is_float, subject.numeric):
        # A sensor that is never there is one finding, not one for each episode.
        unused = _never_finite(subject, key)
        if subject.is_action(key) and not _is_unused_part(subject, key, unused):
            unused = []
        if unused:
            text = f"No value of {subject.dimensions(key, unused)} is finite."
            yield Problem(text, "non-finite-value", field=key, dimensions=unused)
        code = "non-finite-action" if subject.is_action(key) else "non-finite-value"
        for block in subject.blocks(key):
            is_bad = ~np.isfinite(block.values)
            is_bad[:, unused] = False
            for rows in block.by_episode(np.flatnonzero(is_bad.any(axis=1))):
                at = int(is_bad[rows[0]].argmax())
                text = f"It is {block.values[rows[0], at]} in {subject.dimensions(key, [at])}."
                text += f" In all, {len(rows):,} steps are not finite." if len(rows) > 1 else ""
                yield subject.problem(text, code, key, block, rows[0], dimension=at, steps=len(rows))


def absent_actions(subject: Subject) -> Iterator[Problem]:
    """Find steps with a null action, as pandas writes NaN. A waypoint beside the action may be absent."""
    for key in [key for key in subject.numeric if key in subject.data.roles.action or is_whole_action(key)]:
        for episode, step, count in subject.absences(key):
            text = "It has no value." + (f" In all, {count:,} steps have none." if count > 1 else "")
            yield Problem(text, "non-finite-action", episode=episode, field=key, step=step, steps=count)


def _is_unused_part(subject: Subject, key: str, never_finite: list[int]) -> bool:
    """Tell whether a part of the action is never used, such as the efforts of a command that gives positions."""
    parent, is_part, _ = key.rpartition("/")
    siblings = [other for other in subject.signals if other.rpartition("/")[0] == parent and subject.is_float(other)]
    is_empty = len(never_finite) == len(subject.span(key))
    return bool(is_part) and is_empty and any(arrays_of(subject.stats(other))["count"].any() for other in siblings)


def _never_finite(subject: Subject, key: str) -> list[int]:
    seen = [np.isfinite(block.values).any(axis=0) for block in subject.blocks(key)]
    return np.flatnonzero(~np.any(seen, axis=0)).tolist() if seen else []


def constant_dimensions(subject: Subject) -> Iterator[Problem]:
    for key in subject.signals:
        known, span = arrays_of(subject.stats(key)), subject.span(key)
        is_flat = (known["count"] > 1) & ((known["q01"] == known["q99"]) | (span <= _ROUNDING * abs(known["mean"])))
        constant, nearly = (np.flatnonzero(is_flat & which).tolist() for which in (span == 0, span > 0))
        clauses = [f"It never changes in {subject.dimensions(key, constant)}."] if constant else []
        clauses += [f"It keeps one value in 98% of the steps in {subject.dimensions(key, nearly)}."] if nearly else []
        if clauses:
            yield Problem(" ".join(clauses), "constant-dimension", field=key, constant=constant, near_constant=nearly)


def clock(subject: Subject) -> Iterator[Problem]:
    if (key := subject.source.time_key) is None:
        return
    for block in subject.blocks(key):
        times = block.numbers[:, 0]
        intervals = np.append(np.nan, np.where(block.follows, np.diff(times), np.nan))  # the one before each row
        for rows in block.by_episode(np.flatnonzero(intervals < 0)):
            before, after = times[rows[0] - 1 : rows[0] + 1]
            text = f"Time goes back by {before - after:.3g} s, from {before:.12g} to {after:.12g}."
            yield subject.problem(text, "time-backwards", key, block, rows[0], seconds=before - after, steps=len(rows))
        firsts = block.edges[:-1]
        is_uneven = np.fmax.reduceat(intervals, firsts) > _DROPPED_PAST * np.fmin.reduceat(intervals, firsts)
        for start, stop in np.array(list(pairwise(block.edges)))[is_uneven].tolist():
            own = intervals[start:stop]
            usual = np.nanmedian(own)
            late = _lost_intervals(own, usual)
            if len(late) and usual > 0 and len(own) > _FEWEST_INTERVALS and not (own < 0).any():
                worst, lost = late[own[late].argmax()], int((np.round(own[late] / usual) - 1).sum())
                text = (
                    f"{own[worst]:.3g} s pass before this step, where {usual:.3g} s is usual. "
                    f"The episode lacks about {counted(lost, 'step')}, in {counted(len(late), 'place')}."
                )
                yield subject.problem(
                    text, "dropped-frames", key, block, start + worst, seconds=own[worst], usual=usual, steps=lost
                )


def _lost_intervals(intervals: np.ndarray, usual: float) -> np.ndarray:
    """Find the long intervals, except where short ones then catch up: those messages were late, not lost."""
    is_hurried = intervals < _HURRIED_BELOW * usual
    firsts = np.flatnonzero(~is_hurried)
    net = np.add.reduceat(intervals - usual * is_hurried, firsts)
    return firsts[net > _DROPPED_PAST * usual]


def duplicates(subject: Subject) -> Iterator[Problem]:
    ids, pairs = subject.source.ids, _split_pairs(subject)
    for training, validation, trained, held_out in pairs:
        for episode in sorted(trained & held_out):
            text = f"It is in both the splits {training!r} and {validation!r}."
            yield Problem(text, "split-leak", episode=ids[episode], splits=[training, validation])
    for group in _copies(subject):
        originals = [
            (training, validation, held_out, min(trained & {*group}, default=None))
            for training, validation, trained, held_out in pairs
        ]
        for episode in group:
            leak = next((one for one in originals if episode in one[2] and one[3] not in (None, episode)), None)
            if leak:
                other = ids[leak[3] or 0]
                text = f"It is in the split {leak[1]!r}, and is a copy of episode {other} in {leak[0]!r}."
                yield Problem(text, "split-leak", episode=ids[episode], copy_of=other, splits=leak[:2])
            elif episode != group[0]:
                text = f"Its actions and states are those of episode {ids[group[0]]}, value for value."
                yield Problem(text, "duplicate-episode", episode=ids[episode], copy_of=ids[group[0]])


def _split_pairs(subject: Subject) -> list[tuple[str, str, set[int], set[int]]]:
    """Pair each training split with its own validation split, and the episodes of both.

    robomimic draws `20_percent_valid` apart from `train`, so only names that are otherwise alike make a pair.
    """
    splits = subject.source.splits
    return [
        (training, validation, set(splits[training].tolist()), set(splits[validation].tolist()))
        for training in splits
        for validation in splits
        if TRAINING.search(training.lower())
        and VALIDATION.search(validation.lower())
        and TRAINING.sub("", training.lower()) == VALIDATION.sub("", validation.lower())
    ]


def _copies(subject: Subject) -> Iterator[list[int]]:
    """Group the episodes that move, and are alike in every signal and in a frame of each camera that is no video."""
    digests: dict[int, bytes] = defaultdict(bytes)
    moving: set[int] = set()
    for key in subject.signals:
        for block in subject.blocks(key):
            changes = block.follows & (np.nan_to_num(np.diff(block.numbers, axis=0)) != 0).any(axis=1)
            moving.update(np.unique(block.episodes[1:][changes]).tolist())
            for start, stop in pairwise(block.edges.tolist()):
                episode = block.episodes.item(start)
                digests[episode] = _digest(digests[episode] + block.values[start:stop].tobytes())
    by_numbers: dict[bytes, list[int]] = defaultdict(list)
    for episode in sorted(moving):
        by_numbers[digests[episode]].append(episode)
    for group in by_numbers.values():
        by_frames: dict[bytes, list[int]] = defaultdict(list)
        for episode in group if len(group) > 1 else []:
            by_frames[_middle_frames(subject, episode)].append(episode)
        yield from (alike for alike in by_frames.values() if len(alike) > 1)


def _middle_frames(subject: Subject, number: int) -> bytes:
    """Hash the middle frames, since a motion that is rendered again in another scene is no copy."""
    episode, found = EpisodeView(subject.source, number), b""
    for key, column in subject.source.columns.items():
        if column.field.kind == "image" and not column.is_video:
            with suppress(*UNREADABLE, ImportError):
                found = _digest(found + episode[key][len(episode) // 2].tobytes())
    return found


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def unusual_lengths(subject: Subject) -> Iterator[Problem]:
    lengths = subject.source.lengths[subject.episodes]
    if len(lengths) < _FEWEST_TO_COMPARE:
        return
    usual = float(np.median(lengths))
    for at in np.flatnonzero((lengths * _UNUSUAL_PAST < usual) | (lengths > _UNUSUAL_PAST * usual)).tolist():
        text = f"It has {counted(lengths.item(at), 'step')}, and the median is {usual:,.0f}."
        yield Problem(
            text, "unusual-length", episode=subject.source.ids[subject.episodes[at]], steps=lengths[at], usual=usual
        )


def empty_tasks(subject: Subject) -> Iterator[Problem]:
    """Find episodes without task text. A dataset with no place for such text has none to lose."""
    empty, worded = [], 0
    for block in subject.blocks(TASK):
        texts = block.values[:, 0]
        for start, stop in pairwise(block.edges.tolist()):
            if any(text.strip() for text in dict.fromkeys(texts[start:stop])):
                worded += 1
            else:
                empty.append(subject.source.ids[block.episodes[start]])
    if worded:
        yield from (
            Problem("It has no task text, and others do.", "empty-task", episode=one, field=TASK) for one in empty
        )
    elif empty and any(map(Hint.TASK.search, subject.source.columns)):
        yield Problem("The task text of every episode is empty.", "empty-task", field=TASK)
