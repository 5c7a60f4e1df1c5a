"""Choose the keys of a part, group its columns into vectors, and find the steps and times of its rows."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from demoreel.dataset.field import Field
from demoreel.dataset.guesses import words_of
from demoreel.errors import DamageError
from demoreel.formats.folders import files, tables
from demoreel.formats.folders.files import Listing, suffix_of
from demoreel.formats.folders.layout import DATE_AND_TIME, Stream, compiled, filled
from demoreel.formats.folders.making import SeriesMaker
from demoreel.formats.folders.parts import Part
from demoreel.formats.folders.series import Recording, Series, Values, holding, joined_key
from demoreel.formats.folders.times import is_clock, order_of, times_of


def chosen_series(
    maker: SeriesMaker, stream: Stream, part: Part, values: Values, recording: Recording
) -> dict[str, Series]:
    """Apply a stream's choice of keys, and give each series the steps and times of its rows."""
    found, chosen = part.series, {}
    if not found:
        return {}
    path = maker.listing[next(iter(found.values())).file].path
    if list(found) == [""] and tables.TIME_NAME.fullmatch(
        stream.key.rpartition("/")[2]
    ):  # a bare list of times, named by its file
        found = {stream.key: found[""]}
    clocks = {name: own for name, own in found.items() if tables.is_bookkeeping(name) and _is_single(own)}
    groups, arms = {key: list(names) for key, names in stream.fields.items()}, dict[str, list[str]]()
    if suffix_of(path) not in files.HDF5 and not stream.only:
        taken = {name for names in groups.values() for name in names}
        single = [name for name, own in found.items() if name and _is_single(own) and not own.field.shape]
        single = [name for name in single if name not in taken and choice(stream, name) is not None]
        is_one_role = tables.names_a_role(stream.key) and all(
            name in single or name in clocks or own.field.kind == "text" for name, own in found.items()
        )
        groups |= {key: own for key, own in tables.vectors(single, is_one_role).items() if key not in found | groups}
        arms = {key: own for key, own in tables.arms(single).items() if key not in found | groups and "" not in groups}
    grouped = set[str]()
    for key, names in (groups | arms).items():
        if lacking := [name for name in names if name not in found]:
            maker.unread.setdefault(key, f"{path} has no {lacking[0]!r}")
        elif len({len(found[name]) for name in names}) == 1:
            chosen[key] = replace(_joined_series(names, found), values=values)
            grouped.update(groups.get(key, ()))  # the joints of an arm also stay fields of their own
    for name, series in found.items():
        if name not in grouped and (own := choice(stream, name)) is not None:
            chosen[name] = replace(series, values=values | own)
    clocks = _usable_clocks(clocks)
    parsed: dict[str, np.ndarray | None] = {}
    for name, series in chosen.items():
        _place_rows(maker.listing, stream, name, series, found, clocks, recording, parsed)
    return chosen


def _usable_clocks(columns: dict[str, Series]) -> dict[str, Series]:
    """Leave out the columns that are only named like times, and join seconds and nanoseconds into one."""
    clocks = {
        key: one
        for key, one in columns.items()
        if not tables.TIME_NAME.fullmatch(name := key.rpartition("/")[2]) or is_clock(name, one.read().reshape(-1))
    }
    for key, whole in columns.items():
        group, _, name = key.rpartition("/")
        if name == "index" and (whole.field.kind == "text" or whole.read().min() >= tables.UNIX_SECONDS[0] * 10**9):
            clocks.setdefault(joined_key(group, "stamp"), whole)  # pandas' index of dates
        fractions = [
            one
            for own, one in columns.items()
            if own.rpartition("/")[0] == group and tables.NANOSECONDS.fullmatch(own.rpartition("/")[2])
        ]
        if (
            tables.SECONDS.fullmatch(name)
            and len(fractions) == 1
            and len(fractions[0]) == len(whole)
            and whole.field.dtype.kind == fractions[0].field.dtype.kind == "i"
        ):
            times = whole.read().reshape(-1).astype(np.int64) * 10**9 + fractions[0].read().reshape(-1)
            clocks.setdefault(joined_key(group, "stamp_ns"), holding(whole, times))
    return clocks


def _place_rows(
    listing: Listing,
    stream: Stream,
    name: str,
    series: Series,
    found: dict[str, Series],
    clocks: dict[str, Series],
    recording: Recording,
    parsed: dict[str, np.ndarray | None],
) -> None:
    def stated(patterns: Sequence[str]) -> tuple[str, Series] | None:
        keys = [filled(pattern, series.values) for pattern in patterns]
        own = [(key, found.get(key) or recording.series.get(key)) for key in keys]
        return next(((key, one) for key, one in own if one and len(one) == len(series) and one.is_small), None)

    def usual(rank: Any) -> tuple[str, Series] | None:
        """The nearest column that `rank` knows: in the same group as the series, or else in one around it."""
        near = [
            (-key.count("/"), not _is_named_after(key, name), own, key)
            for key, one in clocks.items()
            if len(one) == len(series) and name.startswith(key.rpartition("/")[0])
            if (own := rank(key.rpartition("/")[2].lower())) is not None
        ]
        return (min(near)[-1], clocks[min(near)[-1]]) if near else None

    def time_rank(key: str) -> int | None:
        return int(not key.startswith(("time", "stamp"))) if tables.TIME_NAME.fullmatch(key) else None

    if clock := stated(stream.time) if stream.time else series.times is None and usual(time_rank):
        if clock[0] not in parsed:
            parsed[clock[0]] = times_of(*clock, stream.time_unit)
        series.times = parsed[clock[0]]
        if series.times is None and stream.time:
            path = listing[clock[1].file].path
            text = f"{path}: {clock[0]!r} is not times in a known unit. Give the layout's stream a time_unit."
            raise DamageError(text, "bad-metadata", file=path)
    steps = {key: rank for rank, key in enumerate(tables.STEP_NAMES)}
    counter = (
        stated(stream.step)
        if stream.step
        else series.numbers is None and (usual(steps.get) or (series.times is None and clock))
    )
    if counter and counter[1].field.kind == "numeric" and counter[1].status is None:
        numbers = counter[1].read().reshape(-1)
        if (numbers == numbers.round()).all() and len(np.unique(numbers)) == len(numbers):
            series.numbers = numbers.astype(np.int64)
            if counter[0] != "index":  # which pandas keeps through a sort
                series.order = "by step"
                if (np.diff(series.numbers) < 0).any():
                    vars(series).update(vars(series.take(series.numbers.argsort())))
            elif (np.diff(series.numbers) < 0).any():
                series.numbers, series.order = None, "as saved" if clock else "unknown"
        elif counter is not clock and (np.diff(numbers) >= 0).all() and 2 * len(np.unique(numbers)) > len(numbers):
            series.order = "repeats"
    if clock and series.times is None and series.order == "as saved" and clock[1].field.kind == "numeric":
        series.order = "as saved" if order_of(clock[1].read().reshape(-1)) == "as saved" else "unknown"


def _is_named_after(clock: str, name: str) -> bool:
    """Whether a column of times is that of one key, as "action_timestamps" is."""
    words = {word.removesuffix("s") for word in words_of(clock.rpartition("/")[2]) if not tables.is_bookkeeping(word)}
    return clock == name or (bool(words) and words <= {word.removesuffix("s") for word in words_of(name)})


def _is_single(series: Series) -> bool:
    is_time_text = (
        series.field.kind == "text" and series.holder == "values" and re.match(DATE_AND_TIME, str(series.data[0]))
    )
    return series.is_small and series.field.shape in ((), (1,)) and bool(series.field.kind == "numeric" or is_time_text)


def _joined_series(names: list[str], found: dict[str, Series]) -> Series:
    """Make one vector of several series. Each keeps its name, if it is a single number."""
    parts = [found[name] for name in names]
    if len(parts) == 1 and (parts[0].field.shape or parts[0].field.kind == "text"):
        return parts[0]
    if not all(part.is_small and part.field.kind == "numeric" for part in parts):
        raise DamageError(f"{names} are not all small arrays of numbers, so they make no vector.", "bad-metadata")
    data = np.concatenate([part.read().reshape(len(part), -1) for part in parts], axis=1)
    statuses = [part.status for part in parts if part.status is not None]
    own = Field(data.shape[1:], data.dtype, names=tuple(names) if len(names) == data.shape[1] else None)
    faults = {row: fault for part in parts for row, fault in part.faults.items()}
    status = np.max(statuses, axis=0) if statuses else None
    return replace(
        parts[0], field=own, holder="values", data=data, stored=None, sources={}, status=status, faults=faults
    )


def choice(stream: Stream, name: str) -> Values | None:
    """Return the values of the placeholders in `only` for a key, or None if the stream leaves the key out."""
    if any(compiled(pattern).fullmatch(name) for pattern in stream.skip):
        return None
    found = next(filter(None, (compiled(pattern).fullmatch(name) for pattern in stream.only)), None)
    return found.groupdict() if found else None if stream.only else {}
