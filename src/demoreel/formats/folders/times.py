"""Read the times in names and cells as nanoseconds, and compare the times of two series."""

import re
from typing import Literal

import numpy as np

from demoreel.dataset.field import Field
from demoreel.errors import DamageError
from demoreel.formats.alignment import PRESENT
from demoreel.formats.conventions import holds_seconds
from demoreel.formats.folders import tables
from demoreel.formats.folders.layout import DATE_AND_TIME
from demoreel.formats.folders.series import Series

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_ZONE = re.compile(r"(\+|-(?=..:))([0-9]{2}):?([0-9]{2})$")
_QUALIFIED = re.compile(r".+[_. ]time", re.IGNORECASE)
LOST_ROW_GAPS = 1.75  # so many usual gaps between two times mean that a row was lost


def as_nanoseconds(values: np.ndarray, unit: str = "") -> np.ndarray | None:
    """Convert times. Without a `unit`, they must be Unix times, whose size tells it, or floats spaced like seconds."""
    if not np.isfinite(values).all():
        return None
    low, high = tables.UNIX_SECONDS
    units = [
        name
        for name, scale in _NANOSECONDS.items()
        if low <= values.min() * (scale / 1e9) <= values.max() * (scale / 1e9) < high
    ]
    if not (unit := unit or next(iter(units), "")):
        if not holds_seconds("time", Field((), values.dtype), np.array([0, len(values)]), lambda *_: np.sort(values)):
            return None
        unit = "s"
    whole = np.floor(values) if values.dtype.kind == "f" else values
    return whole.astype(np.int64) * _NANOSECONDS[unit] + ((values - whole) * _NANOSECONDS[unit]).round().astype(
        np.int64
    )


def parsed_times(texts: list[str]) -> np.ndarray:
    """Read times in names or cells: dates as nanoseconds, and numbers as they are."""
    if re.match(DATE_AND_TIME, texts[0]):
        digits = [re.sub("[^0-9]", "", _ZONE.sub("", text).partition("+")[0]) for text in texts]
        dates = [f"{d[:4]}-{d[4:6]}-{d[6:8]}T{d[8:10]}:{d[10:12]}:{d[12:14]}.{d[14:] or 0}" for d in digits]
        zones = [_ZONE.search(text) for text in texts]
        minutes = [int(own[1] + "1") * (60 * int(own[2]) + int(own[3])) if own else 0 for own in zones]
        try:
            return np.array(dates, "datetime64[ns]").astype(np.int64) - np.array(minutes) * 60 * _NANOSECONDS["s"]
        except ValueError as error:
            raise DamageError(f"A name or a cell is not a time ({error}).", "bad-metadata") from None
    # After an underscore come nanoseconds or microseconds, which need not be padded.
    width = max((len(text.partition("_")[2]) for text in texts), default=0)
    texts = [re.sub(r"_([0-9]+)", lambda found: "." + found[1].zfill(width), text) for text in texts]
    return np.array(texts, np.int64 if all(text.isdecimal() and int(text) < 2**63 for text in texts) else np.float64)


def times_of(name: str, series: Series, unit: str) -> np.ndarray | None:
    values = series.read().reshape(-1)
    is_known = np.ones(len(values), bool) if series.status is None else series.status == PRESENT
    is_known &= np.isfinite(values) if values.dtype.kind == "f" else True
    if series.field.kind == "text":
        if not is_known.any() or not all(re.match(DATE_AND_TIME, text) for text in values[is_known]):
            return None
        known: np.ndarray | None = parsed_times(values[is_known].tolist())
    else:
        named = tables.TIME_NAME.fullmatch(name.rpartition("/")[2])
        spelled = ((named and named[1]) or "").lower()
        unit = unit or ("s" if spelled.startswith("s") else spelled)
        known = as_nanoseconds(values[is_known], unit) if is_known.any() else None
    if known is None or is_known.all():
        return known
    # A row with no time lies between its neighbours.
    return known[0] + np.interp(np.arange(len(values)), np.flatnonzero(is_known), known - known[0]).astype(np.int64)


def order_of(times: np.ndarray) -> Literal["as saved", "by time", "unknown"]:
    """Tell rows that were reversed, shuffled or swapped from rows in order whose clock was set back.

    A row that is out of place leaves a jump forward beside the jump back. A clock that is set back leaves none.
    """
    steps = np.diff(times.astype(np.int64) if times.dtype.kind in "bu" else times)
    if not len(falls := -steps[steps < 0]):
        return "as saved"
    if _is_shuffled(times) or _are_even(np.diff(np.sort(times))):
        return "by time"
    rises = steps[steps >= 0]
    return "as saved" if _are_even(rises) or falls.min() > 2 * rises.max(initial=0) else "unknown"


def is_clock(name: str, values: np.ndarray) -> bool:
    """Whether a column that is named like a time says when each row was taken.

    One of whole seconds does not. Nor does "loop_time", which says how long something took.
    """
    if len(values) > 2 and 2 * np.count_nonzero(values[1:] == values[:-1]) >= len(values):
        return False
    if values.dtype == object or not _QUALIFIED.match(name) or not _is_shuffled(values):
        return True
    return bool(values.min() >= tables.UNIX_SECONDS[0]) or _are_even(np.diff(np.sort(values)))


def is_steady(times: np.ndarray | None) -> bool:
    """Whether times are even enough to show that no row is lost between them."""
    return times is not None and len(times) > 3 and _are_even(np.diff(times))


def _is_shuffled(times: np.ndarray) -> bool:
    return bool(4 * np.count_nonzero(times[1:] < times[:-1]) > len(times) - 1)


def _are_even(gaps: np.ndarray) -> bool:
    return bool(len(gaps) and np.ptp(gaps) < np.median(gaps) / 2)


def is_other_clock(times: np.ndarray, steps: np.ndarray) -> bool:
    """Whether times are those of the steps, one by one, on a clock that is set differently."""
    if len(times) != len(steps) or len(steps) < 2 or (times[0] <= steps[-1] and steps[0] <= times[-1]):
        return False
    return bool(np.ptp(times - steps) < np.median(np.diff(steps)) / 2)


def has_pause(times: np.ndarray | None) -> bool:
    """Whether evenly spaced times have a gap that a row would fit in."""
    if times is None or len(times) < 4:
        return False
    gaps = np.diff(times)
    return bool(gaps.max() > LOST_ROW_GAPS * np.median(gaps) > 0)


def slips(times: np.ndarray | None, steps: np.ndarray | None) -> bool:
    """Whether rows that are paired in order would be most of a step apart somewhere."""
    if times is None or steps is None or (count := min(len(times), len(steps))) < 2:
        return False
    lags, is_one_clock = times[:count] - steps[:count], times[0] <= steps[-1] and steps[0] <= times[-1]
    return bool((np.abs(lags).max() if is_one_clock else np.ptp(lags)) > LOST_ROW_GAPS / 2 * np.median(np.diff(steps)))
