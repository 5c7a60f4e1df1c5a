"""Find the steps at which a rotation's numbers leap while the rotation itself does not."""

import numpy as np

PERIODS = {"rad": 2 * np.pi, "deg": 360.0}
_SLACK = 0.01  # the share of a turn by which an angle may leave its range
_LARGEST_STEP = 0.08  # the share of a turn that an angle may move while it wraps
_LEAST_LEAP = 3.0  # some dimension moves by more in any wrap, even of a rotation vector that lies along a diagonal
_GLIMPSE = 64  # rows, which show of most fields that they hold no quaternion
_UNIT_WITHIN = 0.002
_OPPOSED = -0.9  # a cosine


def wraps(values: np.ndarray, low: np.ndarray, high: np.ndarray, unit: str | None) -> np.ndarray:
    """Tell whether each dimension wraps from each row to the next. `low` and `high` are its overall bounds."""
    sizes = abs(np.diff(values, axis=0))
    found = np.zeros(sizes.shape, bool)
    if unit in (None, *PERIODS):
        rows = np.flatnonzero((sizes > _LEAST_LEAP).any(axis=1))
        found[rows] = _wraps_between(values[rows], values[rows + 1], low, high, unit)
    return found


def _wraps_between(
    before: np.ndarray, after: np.ndarray, low: np.ndarray, high: np.ndarray, unit: str | None
) -> np.ndarray:
    sizes = abs(after - before)
    found = np.zeros(sizes.shape, bool)
    for period in [PERIODS[unit]] if unit else PERIODS.values():
        slack = _SLACK * period
        is_angle = (np.maximum(-low, high) <= period / 2 + slack) | ((low >= -slack) & (high <= period + slack))
        found |= is_angle & (sizes > (1 - _LARGEST_STEP) * period)
    # A rotation vector turns round when its length reaches pi.
    was_half, is_half = (abs(np.sqrt(_sums(own**2, 3)) - np.pi) < _LARGEST_STEP * np.pi for own in (before, after))
    turns = was_half & is_half & (_sums(before * after, 3) < _OPPOSED * np.pi**2)
    # Euler angles near a half turn look the same, but only one of them changes sign.
    return found | (_spread(turns & (_sums(found, 3) == 0), 3, sizes.shape[1]) & (sizes > _LARGEST_STEP))


def sign_flips(values: np.ndarray, is_rotation: bool, faulty: float = 0) -> np.ndarray:
    """Tell whether each dimension is of a quaternion that changes sign from each row to the next.

    Up to the share `faulty` of a quaternion's rows may have another length than 1.
    """
    width = values.shape[1]
    if not _is_unit(values[:: max(1, len(values) // _GLIMPSE)], 2 * faulty).any():
        return np.zeros(values[1:].shape, bool)
    is_unit = _is_unit(values, faulty)
    if width != 4 and not is_rotation:  # three zeros and a gripper at 1 or -1 have length 1 too
        is_unit &= _sums(np.atleast_2d((abs(values) > _UNIT_WITHIN).any(axis=0)), 4)[0] > 1
    return _spread(is_unit & (_sums(values[1:] * values[:-1], 4) < _OPPOSED), 4, width)


def _is_unit(values: np.ndarray, faulty: float) -> np.ndarray:
    return np.asarray((abs(np.sqrt(_sums(values**2, 4)) - 1) > _UNIT_WITHIN).sum(axis=0) <= faulty * len(values))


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
