"""Keep deltas true when steps are left out: each step that stays takes on the motion up to the next."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from demoreel.dataset.column import Column, WrappedColumn, starts_of
from demoreel.dataset.dimensions import AXES, Dimensions, format_dimensions, rotation_width
from demoreel.dataset.evidence import with_evidence
from demoreel.dataset.field import Field
from demoreel.dataset.guesses import is_named_action
from demoreel.dataset.rotations import from_matrices, to_matrices
from demoreel.dataset.view import View

_SUMMED = ("joint", *AXES, "gripper", "other")


def delta_actions(data: View) -> dict[str, Field]:
    """The commands that hold deltas, as far as is known or their values show."""
    fields, actions = {key: column.field for key, column in with_evidence(data).columns.items()}, data.roles.action
    return {
        key: field
        for key, field in fields.items()
        if (key in actions or is_named_action(key)) and any(one.motion == "delta" for one in field.dimensions or ())
    }


def accumulated(data: View, kept_steps: list[np.ndarray]) -> dict[str, Column]:
    """For each command that holds deltas, a column whose kept rows also cover the steps that follow and are left out.

    `kept_steps` has the ascending steps of every episode of the source. Raises ValueError where that cannot be exact.
    """
    source = data.source
    if all(len(steps) == length for steps, length in zip(kept_steps, source.lengths.tolist(), strict=True)):
        return {}
    columns: dict[str, Column] = {}
    for key, field in delta_actions(data).items():
        _require_exact(key, field, data)
        column = source.columns[key]
        spans = np.ones(column.starts[-1], np.int64)
        for start, steps, length in zip(column.starts.tolist(), kept_steps, source.lengths.tolist(), strict=False):
            spans[start + steps] = np.diff(steps, append=length)
        columns[key] = _Accumulated(column, field, spans)
    return columns


def _require_exact(key: str, field: Field, data: View) -> None:
    dimensions = field.dimensions or ()
    if field.dtype.kind != "f":
        cause = f"they are {field.dtype}, which may be codes and not amounts"
    elif any(one.motion is None and one.part != "gripper" for one in dimensions):
        cause = "it is not known whether its other dimensions are deltas too"
    elif any(one.motion == "delta" and one.part == "rotation" for one in dimensions):
        cause = "the form or the scale of its rotation is not known"
    elif any(one.motion == "delta" and one.part is None for one in dimensions):
        cause = "it is not known which of them form a rotation, which must be composed and not summed"
    else:
        return
    raise ValueError(
        f"{key!r} of {data.path} holds deltas ({format_dimensions(dimensions)}), so leaving out steps would lose "
        f"motion. They cannot be added up, because {cause}. Say what they are, as in "
        f"describe(dimensions={{{key!r}: 'delta xyz, delta rotvec, position gripper'}}) or '7 delta joints', "
        "with 'velocity' for 'delta' if they are speeds; or drop the field, and train on the state with Relative."
    )


class _Accumulated(WrappedColumn):
    """Row `r` is the motion of the `spans[r]` rows from it. What is no delta keeps the first row's value."""

    def __init__(self, inner: Column, field: Field, spans: np.ndarray) -> None:
        super().__init__(inner, field)
        self.is_slice = False
        self._spans = spans
        dimensions = field.dimensions or ()
        self._summed = [at for at, one in enumerate(dimensions) if one.motion == "delta" and one.part in _SUMMED]
        self._rotations = list(_delta_rotations(dimensions))
        self._grippers = [
            (at, *sorted((one.closed, one.open)))
            for at, one in enumerate(dimensions)
            if one.motion == "delta" and one.closed is not None and one.open is not None
        ]

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        if not len(rows):
            return
        covered, firsts = self._covered(rows)
        stored = np.empty((len(covered), *self.field.shape), self.field.dtype)
        self.inner.read(covered, stored)
        values = stored.reshape(len(covered), -1).astype(np.float64)
        total, spans = values[firsts], self._spans[rows]
        total[:, self._summed] = np.add.reduceat(values[:, self._summed], firsts)
        for at, low, high in self._grippers:  # to be told twice to shut is to be told once
            total[:, at] = total[:, at].clip(low, high)
        for place, form in self._rotations:
            turns = to_matrices(values[:, place], form)
            composed = turns[firsts]
            for later in range(1, spans.max()):  # about fixed axes, so each later turn multiplies from the left
                goes_on = spans > later
                composed[goes_on] = turns[firsts[goes_on] + later] @ composed[goes_on]
            total[spans > 1, place] = from_matrices(composed[spans > 1], form)
        out[...] = total.reshape(out.shape)

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        covered, firsts = self._covered(rows)
        absent = self.inner.absent(covered)
        return absent if absent is None or not len(rows) else np.logical_or.reduceat(absent, firsts)

    def _covered(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inner rows that `rows` cover, one span after another, and where each span begins among them."""
        spans = self._spans[rows]
        firsts = starts_of(spans)[:-1]
        return (rows - firsts).repeat(spans) + np.arange(spans.sum()), firsts

    each = Column.each
    read_runs = Column.read_runs
    origin = Column.origin
    uncut = Column.uncut


def _delta_rotations(dimensions: Dimensions) -> Iterator[tuple[slice, str]]:
    """The place and the form of each rotation that is a delta."""
    start = 0
    for dimension, run in groupby(dimensions):
        stop = start + len(list(run))
        if dimension.motion == "delta" and (width := rotation_width(dimension.part)):
            yield from ((slice(at, at + width), str(dimension.part)) for at in range(start, stop, width))
        start = stop
