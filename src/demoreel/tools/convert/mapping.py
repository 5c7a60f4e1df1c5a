"""Decide where each field goes, and name all that the output will not hold."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from demoreel.dataset.column import Column
from demoreel.errors import DataError, counted, listing
from demoreel.formats.registry import member_of
from demoreel.formats.writing.base import LeftOut, Mapped, Request, Writer


def map_fields(
    writer: Writer, request: Request, chosen: Mapping[str, str | None]
) -> tuple[list[Mapped], list[LeftOut]]:
    """`chosen` has the user's names, and None for a field to leave out."""
    for key, given in chosen.items():
        request.data.source.column(key)
        if not (given is None or (isinstance(given, str) and given)):
            raise ValueError(f"{key!r} is mapped to {given!r}. Give a name, or None to leave it out.")
    defaults = writer.default_names(request)
    fields, left_out = [], []
    for key in request.data.fields:
        name = chosen.get(key, defaults[key])
        placed = LeftOut(key, "as asked") if name is None else _place(writer, request, key, name)
        if isinstance(placed, Mapped):
            fields.append(placed)
        elif chosen.get(key) is None:
            left_out.append(placed)
        else:
            raise DataError(f"{key!r} cannot be written as {name!r}: {placed.why}.")
    if not fields:
        raise ValueError("Every field is left out, so there is nothing to write.")
    _require_distinct(fields)
    return fields, [*left_out, *_partly_left_out(request, fields), *_never_read(request)]


def _place(writer: Writer, request: Request, key: str, name: str | LeftOut) -> Mapped | LeftOut:
    if isinstance(name, LeftOut):
        return name
    column = request.data.source.column(key)
    if column.in_memory:
        column.prepare()  # which may find more gaps
    if broken := _broken_episodes(request, column):
        reason = column.gaps[broken[0]].reason.text
        if len(broken) == len(request.data) and not any(column.gaps[number].first_step for number in broken):
            return LeftOut(key, f"no episode has it: {reason.rstrip('.')}")
        ids = listing([request.data.source.ids[number] for number in broken])
        raise DataError(
            f"{key!r} lacks steps in {counted(len(broken), 'episode')} ({ids}): {reason}\n  "
            "Drop those episodes or that field, and convert the rest."
        )
    if key in request.data.roles.action or name in ("action", "actions"):
        _require_whole_action(request, key)
    if column.field.dtype.kind not in "fc" and (absent := _absent_steps(request, key)):
        return LeftOut(key, f"it is marked absent in {counted(absent, 'step')}, and only floats have a value for that")
    return writer.place(request, key, name)


def _require_whole_action(request: Request, key: str) -> None:
    """One NaN in an action makes the loss NaN, and no trainer masks it."""
    column, lacking = request.data.source.column(key), {}
    for position, episode in enumerate(request.data.episodes.tolist()):
        if column.field.dtype.kind == "f":
            absent = np.isnan(request.values(key, position)).any(axis=tuple(range(1, 1 + len(column.field.shape))))
        else:
            absent = column.absent(request.rows(key, position))
        if len(steps := np.flatnonzero([] if absent is None else absent)):
            lacking[request.data.source.ids[episode]] = steps
    if lacking:
        places = listing([f"{id} from step {steps[0]}" for id, steps in lacking.items()], 4)
        can_align = "align_tolerance" in member_of(request.data.format, "OPTIONS", {})
        advice = " If the last command stayed in force, widen align_tolerance=... for its topic." if can_align else ""
        raise DataError(
            f"The action {key!r} is absent or NaN in {counted(sum(map(len, lacking.values())), 'step')} ({places}). "
            f"Trim those steps, leave out that field, or convert only the sound episodes.{advice}"
        )


def _broken_episodes(request: Request, column: Column) -> list[int]:
    steps = zip(request.data.episodes.tolist(), request.lengths, strict=True)
    return [number for number, length in steps if number in column.gaps and column.gaps[number].first_step < length]


def _absent_steps(request: Request, key: str) -> int:
    column = request.data.source.column(key)
    marks = (column.absent(request.rows(key, position)) for position in range(len(request.data)))
    return sum(int(marked.sum()) for marked in marks if marked is not None)


def _require_distinct(fields: Sequence[Mapped]) -> None:
    taken: dict[str, Mapped] = {}
    for mapped in fields:
        if (other := taken.setdefault(mapped.name, mapped)) is not mapped:
            raise ValueError(f"{other.source!r} and {mapped.source!r} would both be {mapped.name!r}. Map one anew.")
    for mapped in fields:
        for group in (mapped.name[:at] for at, letter in enumerate(mapped.name) if letter == "/"):
            if group in taken:
                raise ValueError(f"{group!r} would be both a field and the group of {mapped.name!r}. Map one anew.")


def _partly_left_out(request: Request, fields: Sequence[Mapped]) -> Iterator[LeftOut]:
    data = request.data
    columns = {mapped.source: data.source.column(mapped.source) for mapped in fields}
    if longer := [key for key, own in columns.items() if (np.diff(own.starts)[data.episodes] > data.lengths).any()]:
        yield LeftOut(f"the last row of {listing(longer, 100)}", "it follows the last action, so it is in no step")
    if marked := [key for key, own in columns.items() if own.in_memory and _absent_steps(request, key)]:
        yield LeftOut(f"the marks on absent values of {listing(marked, 100)}", "those values stay NaN")


def _never_read(request: Request) -> Iterator[LeftOut]:
    source, in_meta = request.data.source, request.data[0].meta
    by_reason: dict[str, list[str]] = {}
    for key, why in source.unread.items():
        if key not in in_meta:
            by_reason.setdefault(str(why), []).append(key)
    yield from (LeftOut(listing(keys, 100), f"not read, because {why}") for why, keys in by_reason.items())
    if source.missing:
        yield LeftOut("what the source lacks", listing(source.missing, 1, " ").rstrip("."))
