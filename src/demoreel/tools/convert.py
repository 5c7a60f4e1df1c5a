"""Write a dataset in another tool's format, and prove that nothing was lost.

A conversion first decides where each field goes, and names all that the output will not hold. What is written is then
read back and compared with the source, before it is moved into place.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.derived_columns import resize_frames
from demoreel.dataset.description import RATE_SLACK
from demoreel.dataset.mapped_columns import keep_first_rows
from demoreel.dataset.source import Source
from demoreel.dataset.view import View, locations_of, prepare_for_cluster
from demoreel.errors import DataError, OutputExistsError, byte_size, counted, listing
from demoreel.formats import opening
from demoreel.formats.images import check_size
from demoreel.formats.registry import member_of
from demoreel.formats.writing.base import LeftOut, Mapped, Request, Writer
from demoreel.formats.writing.training import for_training
from demoreel.formats.writing.writers import check_options
from demoreel.output.parts import staging_folder
from demoreel.output.progress import Report
from demoreel.output.transaction import MismatchError, Transaction, write_staged
from demoreel.storage.cache import clear_cache_below, digest
from demoreel.storage.locations import Location, is_remote, real_path
from demoreel.storage.outputs import output_path, require_apart, require_unaliased
from demoreel.tools.diff import MIN_PSNR, Comparison, Difference, compare_in_order, mistimed
from demoreel.tools.origin import Origin

_WIDEST = 56  # a joined vector's long name does not widen the whole table
_EPISODES_MEASURED = 8
_SAMPLED_FRAMES = 64
_COARSE_FACTOR = 8
_ADVICE = " If the quality asked for is low, ask for more."


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote, or would write. It prints as a table, and stands for its path in `open`.

    Attributes:
        path: The output's folder or file.
        to: The output's format.
        episodes: How many episodes it holds.
        steps: How many steps it holds.
        expected_bytes: An estimate of its size, made before writing.
        fields: Where each field went.
        left_out: What the output does not hold, and why.
        psnr: For each camera that was stored with loss, by the source's key, its PSNR in dB once written.
        lacking: What the format's trainer needs and the output does not have.
    """

    path: Location
    to: str
    episodes: int
    steps: int
    expected_bytes: int
    fields: tuple[Mapped, ...]
    left_out: tuple[LeftOut, ...]
    psnr: Mapping[str, float] = field(default_factory=dict)
    lacking: tuple[str, ...] = ()

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return "\n".join(summary_lines(self))


def summary_lines(plan: Conversion) -> list[str]:
    """Describe a conversion in lines, so that a line break in a name can be told from those between them."""
    size = f"{counted(plan.episodes, 'episode')}, {counted(plan.steps, 'step')}"
    rows = [(mapped.source, "->", mapped.name, _form(mapped), mapped.stored_as) for mapped in plan.fields]
    widths = [min(max(map(len, cells)), _WIDEST) for cells in zip(*rows, strict=True)]
    lines = [f"{plan.path}: {plan.to}, {size}, about {byte_size(plan.expected_bytes)}"]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if plan.left_out:
        lines += ["Left out:", *(f"  {item.what}: {item.why}" for item in plan.left_out)]
    if plan.lacking:
        lines += ["Lacking for training:", *(f"  {line}" for line in plan.lacking)]
    return lines


def _form(mapped: Mapped) -> str:
    own = mapped.field
    return f"{'text' if own.kind == 'text' else own.dtype} {'x'.join(map(str, own.shape))}".rstrip()


class ConvertJob:
    """One conversion. Making it gives `planned`, and `run` writes it. `transaction.StagedJob` describes the rest."""

    def __init__(
        self,
        origin: Origin,
        out: str | os.PathLike[str],
        writer: Writer,
        mapping: Mapping[str, str | None],
        size: tuple[int, int] | None,
        options: Mapping[str, Any],
    ) -> None:
        self._origin, self._writer, self._out = origin, writer, writer.path_at(real_path(output_path(out)))
        require_apart(locations_of(origin.original), self._out)
        size, options = check_size(size), check_options(writer, options)
        _require_convertible(writer, origin.original)
        _require_true_rate(origin.data)
        cameras = {key: origin.data.fields[key] for key in origin.data.roles.cameras}
        to_rgb = [key for key, field in cameras.items() if writer.needs_rgb(field) and mapping.get(key, key)]
        data = for_training(origin.data, writer.vectors(origin.data), mapping, to_rgb)
        self._request = Request(data, options, size, self._out.name, self._out.parent.name)
        prepare_for_cluster(origin.data, origin.data.fields)
        fields, left_out = _map_fields(writer, self._request, mapping)
        if with_alpha := [key for key in to_rgb if cameras[key].shape[2:] == (4,)]:
            left_out.append(LeftOut(f"the alpha of {listing(with_alpha)}", "a camera has three channels here"))
        self._output = writer.output(self._request, fields)
        self.opened_by = writer.opened_by
        self.key = digest((writer.name, writer.version, origin.fingerprint, size, options, fields))
        self.planned = Conversion(
            path=self._out,
            to=writer.name,
            episodes=len(origin.data),
            steps=sum(self._request.lengths),
            expected_bytes=self._output.expected_bytes,
            fields=tuple(fields),
            left_out=(*left_out, *self._output.left_out),
            lacking=tuple(writer.lacking(self._request, fields)),
        )

    def run(self, report: Report, overwrite: bool, compare_all: bool) -> Conversion:
        self._report, self._overwrite = report, overwrite
        self.writes_again = overwrite and self._writer.version is None
        self._frames_compared = None if compare_all else _SAMPLED_FRAMES
        psnr, is_new = write_staged(self, self._out, self._report)
        if not is_new:
            self._report.say(f"{self._out} is already this conversion's output.")
            if compare_all:
                psnr = self.verify(self._out)
        return replace(self.planned, psnr=psnr)

    def write(self, transaction: Transaction) -> Location:
        return self._output.write(transaction)

    def verify(self, written: Location) -> dict[str, float]:
        self._origin.require_unchanged()
        self._report.say("Reading it back, to compare it with the source.")
        try:
            output = opening.open(written, format=self._writer.reopened_as)
            return verify(output, self._request, self.planned.fields, self._output.order, self._frames_compared)
        finally:
            clear_cache_below(written)

    def require_replaceable(self, names: list[str]) -> None:
        out = self._out
        if foreign := self._writer.why_irreplaceable(self._request, out, names):
            raise OutputExistsError(
                f"{out} exists, and is not just a dataset of this format ({foreign}), so it is never "
                "replaced. Choose a new path, or move that away."
            )
        if not self._overwrite:
            raise OutputExistsError(
                f"{out} exists, and is not known to be this conversion's output. "
                "Choose a new path, or ask to overwrite it."
            )
        for path in self._origin.original.paths:  # the marker is beside the output, so not in a source
            if path.name == out.name and (is_remote(path) or is_remote(out)):
                require_unaliased(out, path, staging_folder(out), path.with_name(staging_folder(out).name))


def _require_convertible(writer: Writer, data: View) -> None:
    if not len(data):
        raise ValueError(f"This selection of {data.path} has no episode, so there is nothing to write.")
    if writer.needs_fps and data.fps is None:
        raise DataError(
            f"{data.path} does not say how many steps it has per second, and {writer.name} needs that. "
            "Give it with fps=..."
        )


def _require_true_rate(data: View) -> None:
    """Refuse a rate that the user gave and the timestamps contradict. It would only relabel the steps."""
    source = data.source
    if not (data.fps and source.time_key and source.options.fps == data.fps):
        return
    intervals = np.concatenate([np.diff(np.asarray(episode.timestamps)) for episode in data[:_EPISODES_MEASURED]])
    if not len(intervals := intervals[intervals > 0]):
        return
    rates = 1 / np.array([np.median(intervals), intervals.mean()])  # pauses spoil one, and uneven steps the other
    if (abs(data.fps / rates - 1) > RATE_SLACK).all():
        raise DataError(
            f"{data.path} has timestamps of {rates[0]:.4g} steps per second, so fps={data.fps:g} would play it at the "
            f"wrong speed. To lower the rate, use edit(resample=...) (--resample). If the timestamps are wrong, drop "
            f"the field {source.time_key!r}."
        )


def _map_fields(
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


def verify(
    output: View, request: Request, fields: Sequence[Mapped], order: Sequence[int], frames: int | None
) -> dict[str, float]:
    """Compare an output with what it should hold. Returns the PSNR of each lossy field, by its key in the source."""
    data, positions = request.data, list(order)
    if output.source.missing:
        raise _mismatch(output.source.missing)
    if sorted(positions) != list(range(len(data))) or len(output) != len(data):
        raise _mismatch([f"It has {len(output):,} episodes, and its source {len(data):,}."])
    if lacking := [mapped.key for mapped in fields if mapped.key not in output.fields]:
        raise _mismatch([f"It has no field {key!r}." for key in lacking])
    episodes, lengths = data.episodes[positions], data.lengths[positions]  # rows after the last step are not written
    expected = Source(
        format=data.format,
        path=data.path,
        ids=[data[position].id for position in positions],
        lengths=lengths,
        columns={mapped.key: keep_first_rows(request.column(mapped.source), episodes, lengths) for mapped in fields},
        meta=lambda _: {},
        fps=data.fps,
    )
    if exact := [mapped.key for mapped in fields if not mapped.lossy]:
        _require_same(_diff(expected, output.source, exact, frames, math.inf))
    return {mapped.source: _psnr(expected, output.source, mapped.key, frames) for mapped in fields if mapped.lossy}


def _psnr(expected: Source, output: Source, key: str, frames: int | None) -> float:
    """A codec may lose fine detail, such as noise. Swapped colours or another frame still show in a small copy."""
    found = judged = _diff(expected, output, [key], frames, MIN_PSNR)
    if found.differences and not found.fields[key].resized:
        judged = _diff(_coarse(expected, key), _coarse(output, key), [key], frames, MIN_PSNR)
    _require_same(judged, _ADVICE)
    columns = expected.column(key), output.column(key)
    if late := mistimed(columns, [column.starts for column in columns], expected.lengths, frames):
        differences = [Difference("values", text, key, expected.ids[episode], step) for episode, step, text in late]
        raise _mismatch(differences, _ADVICE)
    return found.psnr.get(key, math.inf)


def _coarse(source: Source, key: str) -> Source:
    column = source.column(key)
    height, width = (max(1, side // _COARSE_FACTOR) for side in column.field.shape[:2])
    return replace(source, columns={key: resize_frames(column, (height, width))})


def _diff(expected: Source, output: Source, keys: list[str], frames: int | None, min_psnr: float) -> Comparison:
    a, b = View(expected, lambda: expected), View(output, lambda: output)
    return compare_in_order(a, b, fields={key: key for key in keys}, frames=frames, min_psnr=min_psnr)


def _require_same(found: Comparison, advice: str = "") -> None:
    """Stricter than `diff`, which passes over another size, and over a step that neither side can read."""
    if not found.same:
        raise _mismatch(found.differences, advice)
    for key, compared in found.fields.items():
        if compared.resized or compared.unreadable:
            raise _mismatch([f"{key!r} has {'another size' if compared.resized else 'steps that cannot be read'}."])


def _mismatch(differences: Sequence[object], advice: str = "") -> MismatchError:
    found = listing([str(difference) for difference in differences], 8, "\n  ")
    return MismatchError(f"The output did not read back as its source, so it was not kept.{advice}\n  {found}")
