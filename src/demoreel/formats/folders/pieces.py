"""Join the pieces in which a recorder saved a stream, such as chunk_000.npz and chunk_001.npz."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate

import numpy as np

from demoreel.dataset.field import Field
from demoreel.formats.folders.series import Series, holding


def lacking_piece(numbers: list[int], pieces: list[dict[str, Series]], first: int) -> int | None:
    """Return the number of a piece that is missing. Pieces count from `first`, or are named by the row of an end."""
    rows = list(accumulate(map(_usual_length, pieces)))
    if numbers in ([first, *(first + row for row in rows[:-1])], rows):
        return None
    return next((wanted for wanted, number in enumerate(numbers, first) if number != wanted), None)


def joined(pieces: list[dict[str, Series]]) -> dict[str, Series | None]:
    """Put each key's rows end to end. It is None where the pieces disagree, as its rows would then shift."""
    lengths, found = list(map(_usual_length, pieces)), dict[str, Series | None]()
    for key in dict.fromkeys(key for piece in pieces for key in piece):
        own = [piece[key] for piece in pieces if key in piece]
        own = [holding(one, one.read()) if one.is_small and one.stored else one for one in own]
        is_repeated = all(one.holder == "values" and np.array_equal(one.data, own[0].data) for one in own)
        if is_repeated and list(map(len, own)) != lengths:  # a setting, such as a camera's matrix
            found[key] = own[0]
        elif len(own) == len(pieces) and len({(one.holder, _form(one.field)) for one in own}) == 1:
            found[key] = _end_to_end(own)
        else:
            found[key] = None
    return found


def _usual_length(piece: dict[str, Series]) -> int:
    counts = Counter(map(len, piece.values()))
    return max(counts, key=lambda length: (counts[length], length), default=0)


def _form(field: Field) -> Field:
    """A column of floats may have only whole numbers in one piece."""
    return replace(field, dtype=np.dtype(float)) if field.kind == "numeric" and len(field.shape) < 2 else field


def _if_all_have(parts: list[np.ndarray | None]) -> np.ndarray | None:
    known = [part for part in parts if part is not None]
    return np.concatenate(known) if len(known) == len(parts) else None


def _end_to_end(own: list[Series]) -> Series | None:
    starts = [0, *accumulate(map(len, own))]
    sources = {number: rows for one in own for number, rows in one.sources.items()}
    data = np.concatenate([one.data + start if sources else one.data for one, start in zip(own, starts, strict=False)])
    status = np.concatenate([np.zeros(len(one), np.uint8) if one.status is None else one.status for one in own])
    faults = {start + row: fault for one, start in zip(own, starts, strict=False) for row, fault in one.faults.items()}
    numbers, times = _if_all_have([one.numbers for one in own]), _if_all_have([one.times for one in own])
    if numbers is not None and (np.diff(numbers) <= 0).any():  # each piece counts anew
        counts = [one.numbers for one in own if one.numbers is not None]
        if any(not np.array_equal(one, numbers[0] + np.arange(len(one))) for one in counts):
            return None
        numbers = None
    return replace(
        own[0],
        field=replace(own[0].field, dtype=data.dtype) if own[0].holder == "values" else own[0].field,
        data=data,
        sources=sources,
        numbers=numbers,
        times=times,
        status=status if status.any() else None,
        faults=faults,
        may_be_cut=own[-1].may_be_cut,
    )
