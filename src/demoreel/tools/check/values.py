"""Check the small fields: values that are not finite or never change, the clock, motion, and whole episodes."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np

from demoreel.dataset.blocks import Block
from demoreel.dataset.field import TASK
from demoreel.dataset.guesses import TRAINING, VALIDATION, Hint, is_whole_action
from demoreel.dataset.view import EpisodeView
from demoreel.errors import UNREADABLE, Problem, counted
from demoreel.tools.survey.angles import sign_flips, wraps
from demoreel.tools.survey.subject import Subject
from demoreel.transforms.pairing import match_names

_ROUNDING = 1e-6  # a range below this share of a dimension's magnitude is noise in the last digits
_DROPPED_PAST = 1.75  # times the episode's median interval. One lost frame makes it 2.
_HURRIED_BELOW = 0.85  # times the median
_FEWEST_INTERVALS = 4
# A jump passes all three: a share of the dimension's range, a multiple of its brisk steps (the 90th percentile),
# and a multiple of the steps two before and two after. The last spares fast but smooth motion.
_JUMP_OF_RANGE, _JUMP_OF_BRISK, _JUMP_OF_NEAR = 0.2, 20, 10
_JUMP_OF_WIDEST = 0.05  # of the field's largest range, which spares fingers and joints that only tremble
_FEWEST_MOVES = 10
_AT_END_WITHIN, _SWITCH_SHARE = 0.02, 0.98  # a switch is this near an end of its range in this share of the steps
_STILL_WITHIN = 1e-3  # of each dimension's range
_FEWEST_STILL = 3
_LAGS = range(-5, 16)
_FEWEST_PAIRS = 30
_MOST_PAIRS = 20_000
_TRACKS_WITHIN = 0.05  # the share of its variance by which a state may differ from the action that it follows
_CLEARLY_BETTER = 0.8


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
    return bool(is_part) and is_empty and any(subject.stats(other)["count"].any() for other in siblings)


def _never_finite(subject: Subject, key: str) -> list[int]:
    seen = [np.isfinite(block.values).any(axis=0) for block in subject.blocks(key)]
    return np.flatnonzero(~np.any(seen, axis=0)).tolist() if seen else []


def constant_dimensions(subject: Subject) -> Iterator[Problem]:
    for key in subject.signals:
        known, span = subject.stats(key), subject.span(key)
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


def discontinuities(subject: Subject) -> Iterator[Problem]:
    for key in filter(subject.is_float, subject.signals):
        known, field = subject.stats(key), subject.source.columns[key].field
        may_jump = ~subject.abrupt(key) & subject.is_robots(key)
        for block in subject.blocks(key):
            follows = block.follows[:, None]
            flipped = sign_flips(block.numbers, subject.holds_rotations(key)) & follows
            wrapped = wraps(block.numbers, known["min"], known["max"], field.unit) & follows
            yield from _flagged(subject, key, block, flipped, "quaternion-flip", "The quaternion changes sign")
            yield from _flagged(subject, key, block, wrapped, "angle-wrap", "The angle wraps")
            if may_jump.any():
                yield from _jumps(subject, key, block, follows & ~flipped & ~wrapped & may_jump)


def _flagged(subject: Subject, key: str, block: Block, flags: np.ndarray, code: str, what: str) -> Iterator[Problem]:
    for rows in block.by_episode(np.flatnonzero(flags.any(axis=1)) + 1):
        which = np.flatnonzero(flags[rows[0] - 1]).tolist()
        text = f"{what} in {subject.dimensions(key, which)}.{_repeats(rows)}"
        yield subject.problem(text, code, key, block, rows[0], dimensions=which, steps=len(rows))


def _jumps(subject: Subject, key: str, block: Block, is_motion: np.ndarray) -> Iterator[Problem]:
    sizes = np.nan_to_num(np.where(is_motion, abs(np.diff(block.numbers, axis=0)), 0))
    span = np.nan_to_num(subject.span(key))
    least = np.maximum(_JUMP_OF_RANGE * span, _JUMP_OF_WIDEST * span.max())
    padded = np.pad(sizes, ((2, 2), (0, 0)))
    is_jump = (sizes > least) & (sizes > _JUMP_OF_NEAR * np.maximum(padded[:-4], padded[4:]))
    brisk = {}
    for at in np.flatnonzero(is_jump.any(axis=0)).tolist():
        moves = sizes[sizes[:, at] > 0, at]
        # A dimension that mostly rests, as a switch or a keyboard's command does, moves by nothing but jumps.
        is_smooth = len(moves) >= max(_FEWEST_MOVES, len(sizes) / 2)
        brisk[at] = float(np.quantile(moves, 0.9, method="lower")) if is_smooth else np.inf
        is_jump[:, at] &= sizes[:, at] > _JUMP_OF_BRISK * brisk[at]
    for at in np.flatnonzero(is_jump.any(axis=0)).tolist():
        is_jump[:, at] &= not _is_switch(block, at, is_jump[:, at])
    for rows in block.by_episode(np.flatnonzero(is_jump.any(axis=1)) + 1):
        at = int(is_jump[rows[0] - 1].argmax())
        before, after = block.numbers[rows[0] - 1 : rows[0] + 1, at]
        text = (
            f"It goes from {before:.4g} to {after:.4g} in {subject.dimensions(key, [at])}, "
            f"where nine steps in ten move by {brisk[at]:.2g} or less.{_repeats(rows)}"
        )
        yield subject.problem(
            text, "jump", key, block, rows[0], dimension=at, size=abs(after - before), usual=brisk[at], steps=len(rows)
        )


def _is_switch(block: Block, at: int, is_jump: np.ndarray) -> bool:
    """Recognize a noisy gripper with no name, which dwells at both ends of its range and changes in most episodes."""
    values = block.numbers[:, at]
    shares = (values - np.nanmin(values)) / (np.nanmax(values) - np.nanmin(values))
    low, high = (shares < _AT_END_WITHIN).mean(), (shares > 1 - _AT_END_WITHIN).mean()
    changing = len(np.unique(block.episodes[1:][is_jump]))
    return bool(low + high >= _SWITCH_SHARE and min(low, high) > 1 - _SWITCH_SHARE and 2 * changing >= len(block.edges))


def _repeats(rows: np.ndarray) -> str:
    return f" That happens {len(rows):,} times in the episode." if len(rows) > 1 else ""


def idle_ends(subject: Subject) -> Iterator[Problem]:
    if (key := subject.action) is None or not (subject.span(key) > 0).any():
        return
    within = _STILL_WITHIN * np.nan_to_num(subject.span(key))
    for block in subject.blocks(key):
        firsts, counts = block.edges[:-1], np.diff(block.edges)
        starts = _still_steps(block.numbers, counts, within)
        ends = _still_steps(block.numbers[::-1], counts[::-1], within)[::-1]
        for at in np.flatnonzero(np.maximum(starts, ends) >= _FEWEST_STILL).tolist():
            start, end = int(starts[at]), int(ends[at])
            text = f"It stands still for {counted(start, 'step')} at the start and {end:,} at the end."
            text = "It stands still throughout." if start == counts[at] - 1 else text
            first = firsts[at] + (0 if start >= _FEWEST_STILL else counts[at] - end)
            yield subject.problem(text, "idle", key, block, first, start=start, end=end)


def _still_steps(values: np.ndarray, counts: np.ndarray, within: np.ndarray) -> np.ndarray:
    """For episodes of `counts` rows, count how many rows after the first stay near it."""
    firsts = counts.cumsum() - counts
    is_near = (abs(values - values[firsts].repeat(counts, 0)) <= within).all(axis=1)
    first_moved = np.minimum.reduceat(np.where(is_near, len(values), np.arange(len(values))), firsts)
    return (np.minimum(first_moved - firsts, counts) - 1).clip(0)


def action_lag(subject: Subject) -> Iterator[Problem]:
    columns = subject.source.columns
    states = [key for key in subject.signals if subject.is_robots(key) and not Hint.ACTION.search(key)]
    for action in filter(subject.is_action, subject.signals):
        alike = [key for key in states if columns[key].field.shape == columns[action].field.shape]
        if action in (parts := subject.data.roles.action):
            alike = [key for key in alike if key not in parts]
        fits = [(*fit, state) for state in alike if (fit := _best_lag(subject, action, state))]
        if fits:
            error, lag, state = min(fits)
            seconds = f" ({abs(lag) / subject.source.fps:.2g} s)" if subject.source.fps else ""
            text = f"{state!r} {'trails' if lag > 0 else 'leads'} it by {counted(abs(lag), 'step')}{seconds}."
            if lag == 0:
                text = f"It equals {state!r} at the same step, so a policy can learn to copy its input."
            if lag or error == 0:
                yield Problem(text, "action-lag", field=action, state=state, steps=lag)


def _best_lag(subject: Subject, action: str, state: str) -> tuple[float, int] | None:
    """Return the error and the lag at which the state matches the action best, if it clearly does."""
    ours, theirs = next(subject.blocks(action), None), next(subject.blocks(state), None)
    own, other = (subject.source.columns[key].field for key in (action, state))
    named = match_names(own.names or (), other.names or ())
    by_name = [place for place in named if place is not None]
    order = by_name if len(by_name) == len(subject.span(action)) else slice(None)
    moving = (subject.span(action) > 0) & (subject.span(state)[order] > 0)
    if ours is None or theirs is None or not moving.any():
        return None
    wanted, places = (block.episodes.astype(np.int64) << 32 | block.steps for block in (ours, theirs))
    wanted = wanted[:_MOST_PAIRS]
    rows = places.searchsorted(wanted + _LAGS[0])  # the state's row at the first lag, if all the lags are there
    is_whole = places.take(rows + len(_LAGS) - 1, mode="clip") == wanted + _LAGS[-1]
    is_whole &= (rows + len(_LAGS) <= len(places)) & (ours.steps[:_MOST_PAIRS] >= -_LAGS[0])
    if is_whole.sum() < _FEWEST_PAIRS:
        return None
    targets, reached = ours.numbers[:_MOST_PAIRS][is_whole][:, moving], theirs.numbers[:, order][:, moving]
    variance = subject.stats(action)["std"][moving] ** 2
    errors = [
        float(np.median((reached[rows[is_whole] + shift] - targets).var(axis=0) / variance))
        for shift in range(len(_LAGS))
    ]
    best = int(np.argmin(errors))
    is_clear = errors[best] < min(_TRACKS_WITHIN, _CLEARLY_BETTER * errors[0], _CLEARLY_BETTER * errors[-1])
    return (errors[best], _LAGS[best]) if is_clear else None
