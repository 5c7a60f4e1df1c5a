"""Read an output back, and compare it with what its source says that it should hold."""

import math
from collections.abc import Sequence
from dataclasses import replace

from demoreel.dataset.column import Column
from demoreel.dataset.derived_columns import resize_frames
from demoreel.dataset.mapped_columns import keep_first_rows
from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import listing
from demoreel.formats import opening
from demoreel.formats.writing.base import Mapped, Request
from demoreel.output.transaction import MismatchError
from demoreel.storage.cache import cached_datasets
from demoreel.storage.locations import Location
from demoreel.tools.diff.compare import MIN_PSNR, Comparison, compare_in_order
from demoreel.tools.diff.values import Difference, mistimed

SAMPLED_FRAMES = 64
_COARSE_FACTOR = 8
_ADVICE = " If the quality asked for is low, ask for more."


def verify(
    written: Location,
    format: str | None,
    request: Request,
    fields: Sequence[Mapped],
    order: Sequence[int],
    frames: int | None,
) -> dict[str, float]:
    """Return the PSNR of each lossy field, by its key in the source."""
    try:
        return _compare(opening.open(written, format=format), request, fields, order, frames)
    finally:
        for cached in cached_datasets():  # the path is about to go
            if cached.is_below(written):
                cached.clear()


def _compare(
    output: View, request: Request, fields: Sequence[Mapped], order: Sequence[int], frames: int | None
) -> dict[str, float]:
    data, positions = request.data, list(order)
    if output.source.missing:
        raise _mismatch(output.source.missing)
    if sorted(positions) != list(range(len(data))) or len(output) != len(data):
        raise _mismatch([f"It has {len(output):,} episodes, and its source {len(data):,}."])
    if lacking := [mapped.key for mapped in fields if mapped.key not in output.fields]:
        raise _mismatch([f"It has no field {key!r}." for key in lacking])
    expected = Source(
        format=data.format,
        path=data.path,
        ids=[data[position].id for position in positions],
        lengths=data.lengths[positions],
        columns={mapped.key: _expected(request, mapped, positions) for mapped in fields},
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
    _require_in_step(expected, output, key, frames)
    return found.psnr.get(key, math.inf)


def _require_in_step(expected: Source, output: Source, key: str, frames: int | None) -> None:
    columns = expected.column(key), output.column(key)
    if found := mistimed(columns, [column.starts for column in columns], expected.lengths, frames):
        differences = [Difference("values", text, key, expected.ids[episode], step) for episode, step, text in found]
        raise _mismatch(differences, _ADVICE)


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


def _expected(request: Request, mapped: Mapped, positions: list[int]) -> Column:
    data = request.data  # rows that follow the last step are not written
    return keep_first_rows(request.column(mapped.source), data.episodes[positions], data.lengths[positions])
