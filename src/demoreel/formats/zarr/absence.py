"""Tell chunks that were lost from those that a writer left out for holding only the fill value.

Both are just not there, so a chunk counts as lost unless there is a sign of the other.
"""

import numpy as np

from demoreel.dataset.column import runs
from demoreel.errors import DataError, Problem, counted
from demoreel.formats.zarr.arrays import Array, Loss
from demoreel.formats.zarr.locating import State
from demoreel.storage.file_errors import lasting

IF_OMITTED = "If its writer left out chunks that hold only the fill value, pass absent_chunks='fill'."


def judge_absent(
    array: Array, states: np.ndarray, rule: str | None, is_camera: bool
) -> tuple[list[Loss], Problem | None]:
    """The rows that are lost, and a note if any chunk is read as the fill value. `rule` is `open`'s keyword."""
    spec, lost, filled = array.spec, {}, []
    may_guess = rule is None and spec.may_omit_chunks and not is_camera
    for tile, column in enumerate(states.T):
        for start, stop in runs(column):
            if column[start] in (State.STORED, State.DAMAGED):
                continue
            first = f"{array.where}/{spec.key((start, *array.tiles[tile]))}"
            if spec.fill is not None and (
                rule == "fill"
                or (may_guess and (column[start] == State.EMPTY or _lies_amid_fill(array, tile, start, stop)))
            ):
                filled.append((first, stop - start))
            elif (start, stop) not in lost:
                lost[start, stop] = _loss(array, first, start, stop, column[start] == State.EMPTY)
    if not filled:
        return list(lost.values()), None
    count = sum(chunks for _, chunks in filled)
    text = (
        f"{array.where} lacks {counted(count, 'chunk')}, the first {filled[0][0]}. They read as {spec.fill!r}, as "
        "writers leave out chunks that hold only that. To treat them as lost, pass absent_chunks='missing'."
    )
    return list(lost.values()), Problem(text, "omitted-chunk", file=filled[0][0], found=count)


def _loss(array: Array, file: str, start: int, stop: int, is_in_shard: bool) -> Loss:
    spec = array.spec
    first, end = start * spec.chunk[0], min(stop * spec.chunk[0], spec.shape[0])
    files = (stop - 1) // spec.per_file[0] - start // spec.per_file[0]
    what = "lacks chunks" if is_in_shard else f"is missing, as are the next {files:,}" if files else "is missing"
    text = f"{file} {what}, so rows {first:,} to {end - 1:,} are lost. Finish the download, copy or recording."
    return Loss(first, end, Problem(text if spec.fill is None else f"{text} {IF_OMITTED}", "missing-chunk", file=file))


def _lies_amid_fill(array: Array, tile: int, start: int, stop: int) -> bool:
    """Whether the chunks on both sides of these bands are mostly the fill value, or run into them with it."""
    sides = [(band, edge) for band, edge in ((start - 1, -1), (stop, 0)) if 0 <= band < array.spec.grid[0]]
    return not array.lacking and bool(sides) and all(_borders_with_fill(array, tile, *side) for side in sides)


def _borders_with_fill(array: Array, tile: int, band: int, edge: int) -> bool:
    spec = array.spec
    try:
        if (chunk := array.chunk(band, tile)) is None:
            return False
        values = chunk.values[(slice(spec.shape[0] - band * spec.chunk[0]), *array.inside(tile))]
    except DataError as error:
        lasting(error)
        return False
    is_fill = (values != values if spec.fill != spec.fill else values == spec.fill).reshape(len(values), -1).all(axis=1)
    # A stored chunk of nothing else shows that the writer keeps those.
    return not is_fill.all() and bool(is_fill[edge] or is_fill.mean() >= 0.5)
