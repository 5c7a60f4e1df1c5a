"""Turn the numbers in names and columns into places among the steps."""

from collections.abc import Sequence
from statistics import median_low

import numpy as np

from demoreel.formats.folders.series import Series


def is_dense(numbers: np.ndarray) -> bool:
    """Whether numbers count steps, perhaps with gaps. Numbers that are mostly gaps are times or ids."""
    return bool(2 * len(numbers) > numbers[-1] - numbers[0] + 1)


def counted_from(numbers: np.ndarray, origin: int | None) -> np.ndarray:
    """Return the place of each number in its series. Times and ids tell only the order."""
    stride = int(np.gcd.reduce(np.diff(numbers))) if len(numbers) > 2 else 1
    if stride == 1 and origin is not None and origin <= numbers[0] and is_dense(numbers):
        return numbers - origin
    places = (numbers - numbers[0]) // stride
    return places if is_dense(places) else np.arange(len(numbers))


def usual_origin(series: Sequence[Series]) -> int | None:
    """Return the number with which a stream starts in each episode, if that is 0 or 1 in most."""
    firsts = [one.numbers.item(0) for one in series if one.numbers is not None]
    return median_low(firsts) if firsts and median_low(firsts) <= 1 else None


def rows_at(places: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return where each wanted number is among ascending `places`, or -1."""
    rows = places.searchsorted(wanted).clip(max=len(places) - 1)
    return np.where(places[rows] == wanted, rows, -1)


def is_gapless(series: Series, origin: int | None) -> bool:
    return series.numbers is None or counted_from(series.numbers, origin).item(-1) + 1 == len(series)
