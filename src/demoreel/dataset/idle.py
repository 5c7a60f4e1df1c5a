"""The one rule for which steps are idle."""

import numpy as np

IDLE_TOLERANCE = 1e-6


def moving(values: np.ndarray, tolerance: float, ends_only: bool) -> np.ndarray:
    """True from the last step before a motion to the first step after it."""

    def differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return ((np.abs(first - second) > tolerance) | (np.isnan(first) != np.isnan(second))).any(axis=1)

    if ends_only:  # against the ends themselves, so that a slow drift counts as motion
        has_left = np.logical_or.accumulate(differ(values[1:], values[:1]))
        is_under_way = np.logical_or.accumulate(differ(values[:-1], values[-1:])[::-1])[::-1]
        changes = has_left & is_under_way
    else:
        changes = differ(values[1:], values[:-1])
    return np.append(changes, False) | np.append(False, changes)
