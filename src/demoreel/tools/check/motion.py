"""Check how the robot moves: jumps, idle ends, and how far the state trails the action."""

from collections.abc import Iterator

import numpy as np

from demoreel.dataset.blocks import Block
from demoreel.dataset.field import holds_rotation
from demoreel.dataset.guesses import Hint
from demoreel.errors import Problem, counted
from demoreel.tools.check.subject import Subject
from demoreel.transforms.pairing import match_names
from demoreel.transforms.statistics import arrays_of

_PERIODS = {"rad": 2 * np.pi, "deg": 360.0}
_SLACK = 0.01  # the share of a turn by which an angle may leave its range
_LARGEST_STEP = 0.08  # the share of a turn that an angle may move while it wraps
_UNIT_WITHIN = 0.002
_OPPOSED = -0.9  # a cosine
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


def wraps(values: np.ndarray, low: np.ndarray, high: np.ndarray, unit: str | None) -> np.ndarray:
    """Tell whether each dimension wraps from each row to the next. `low` and `high` are its overall bounds."""
    sizes = abs(np.diff(values, axis=0))
    found = np.zeros(sizes.shape, bool)
    if unit not in (None, *_PERIODS):
        return found
    for period in [_PERIODS[unit]] if unit else _PERIODS.values():
        slack = _SLACK * period
        is_angle = (np.maximum(-low, high) <= period / 2 + slack) | ((low >= -slack) & (high <= period + slack))
        found |= is_angle & (sizes > (1 - _LARGEST_STEP) * period)
    # A rotation vector turns round when its length reaches pi.
    squares, products = _sums(values**2, 3), _sums(values[1:] * values[:-1], 3)
    is_half_turn = abs(np.sqrt(squares) - np.pi) < _LARGEST_STEP * np.pi
    turns = is_half_turn[1:] & is_half_turn[:-1] & (products < _OPPOSED * np.pi**2)
    # Euler angles near a half turn look the same, but only one of them changes sign.
    return found | (_spread(turns & (_sums(found, 3) == 0), 3, values.shape[1]) & (sizes > _LARGEST_STEP))


def sign_flips(values: np.ndarray, is_rotation: bool) -> np.ndarray:
    """Tell whether each dimension is of a quaternion that changes sign from each row to the next."""
    width = values.shape[1]
    is_unit = ~(abs(np.sqrt(_sums(values**2, 4)) - 1) > _UNIT_WITHIN).any(axis=0)
    if width != 4 and not is_rotation:  # three zeros and a gripper at 1 or -1 have length 1 too
        is_unit &= _sums(np.atleast_2d((abs(values) > _UNIT_WITHIN).any(axis=0)), 4)[0] > 1
    return _spread(is_unit & (_sums(values[1:] * values[:-1], 4) < _OPPOSED), 4, width)


def _sums(values: np.ndarray, size: int) -> np.ndarray:
    """Add up each run of `size` neighbouring dimensions."""
    windows = max(0, values.shape[1] - size + 1)
    return sum((values[:, at : at + windows] for at in range(size)), np.zeros((len(values), windows)))


def _spread(windows: np.ndarray, size: int, width: int) -> np.ndarray:
    """Turn a flag for each run of `size` neighbouring dimensions into one for each dimension."""
    flags = np.zeros((len(windows), width), bool)
    for at in range(size):
        flags[:, at : at + windows.shape[1]] |= windows
    return flags


def discontinuities(subject: Subject) -> Iterator[Problem]:
    for key in filter(subject.is_float, subject.signals):
        known, field = arrays_of(subject.stats(key)), subject.source.columns[key].field
        is_rotation = bool(Hint.ROTATION.search(key)) or any(holds_rotation(one) for one in field.dimensions or ())
        may_jump = ~subject.abrupt(key) & subject.is_robots(key)
        for block in subject.blocks(key):
            follows = block.follows[:, None]
            flipped = sign_flips(block.numbers, is_rotation) & follows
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
            yield subject.problem(text, "idle", key, block, firsts[at], start=start, end=end)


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
    variance = arrays_of(subject.stats(action))["std"][moving] ** 2
    errors = [
        float(np.median((reached[rows[is_whole] + shift] - targets).var(axis=0) / variance))
        for shift in range(len(_LAGS))
    ]
    best = int(np.argmin(errors))
    is_clear = errors[best] < min(_TRACKS_WITHIN, _CLEARLY_BETTER * errors[0], _CLEARLY_BETTER * errors[-1])
    return (errors[best], _LAGS[best]) if is_clear else None
