"""Turn sample numbers into a batch: plan each window, then read its rows straight into the batch's arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.column import Column, first_failure
from demoreel.dataset.derived_columns import cast, resized
from demoreel.dataset.source import Source
from demoreel.errors import DataError
from demoreel.sampling.plan import Anchors, Planner, StepClock
from demoreel.sampling.window import Window

Batch = dict[str, Any]
Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]
PAD_SUFFIX = "_is_pad"
# Handing a read to a thread costs tens of microseconds, so a read is split only while its parts stay this large.
_MIN_JOB_BYTES = 256 << 10


class Started(NamedTuple):
    """A batch that is whole once each of its jobs has run, in any order and on any threads."""

    batch: Batch
    jobs: list[Callable[[], None]]


@dataclass(frozen=True)
class _Output:
    name: str
    key: str
    column: Column
    planner: int
    has_time_axis: bool


class Gatherer:
    def __init__(self, source: Source, anchors: Anchors, windows: Mapping[str, Window]) -> None:
        self._source = source
        self._anchors = anchors
        self._planners: list[Planner] = []
        self._outputs: list[_Output] = []
        self.sample_bytes = 0
        shared: dict[tuple[Any, ...], int] = {}  # windows with the same offsets over the same rows share one plan
        for name, window in windows.items():
            column = _column_for(source, name, window)
            has_time_axis = isinstance(window.offsets, tuple)
            if has_time_axis and f"{name}{PAD_SUFFIX}" in windows:
                raise ValueError(f"The window {name + PAD_SUFFIX!r} has the name of the mask of {name!r}. Rename it.")
            planner = shared.setdefault((window.offsets, column.starts.tobytes()), len(self._planners))
            if planner == len(self._planners):
                self._planners.append(Planner(column.starts, StepClock(np.array(window.offsets, np.int64, ndmin=1))))
            self._outputs.append(_Output(name, window.field, column, planner, has_time_axis))
            self.sample_bytes += np.size(window.offsets) * column.field._step_bytes
        for output in self._outputs:  # last, so that a mistake in any window is told before the slow part
            output.column.prepare()

    def take(self, samples: np.ndarray, allocate: Allocate = np.empty) -> Batch:
        batch, jobs = self.start(samples, allocate, 1)
        for job in jobs:
            job()
        return batch

    def start(self, samples: np.ndarray, allocate: Allocate, parts: int) -> Started:
        """Fill what comes from memory now. Return each other window as up to `parts` jobs."""
        episodes, steps = self._anchors.locate(samples)
        plans = [planner.plan(episodes, steps) for planner in self._planners]
        batch: Batch = {}
        jobs: list[Callable[[], None]] = []
        for output in self._outputs:
            column, (rows, is_pad) = output.column, plans[output.planner]
            field = column.field
            shape = (*(rows.shape if output.has_time_axis else rows.shape[:1]), *field.shape)
            out = np.empty(shape, field.dtype) if field.kind == "text" else allocate(shape, field.dtype)
            if column.in_memory:
                self._read(output, samples, rows, out)
            elif len(samples):
                size = -(-len(samples) // max(1, min(parts, out.nbytes // _MIN_JOB_BYTES)))
                pieces = (slice(start, start + size) for start in range(0, len(samples), size))
                jobs += [partial(self._read, output, samples[piece], rows[piece], out[piece]) for piece in pieces]
            batch[output.name] = out.tolist() if field.kind == "text" else out
            if output.has_time_axis:
                absent = column.absent(rows)
                batch[f"{output.name}{PAD_SUFFIX}"] = is_pad.copy() if absent is None else is_pad | absent
        return Started(batch, jobs)

    def _read(self, output: _Output, samples: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
        try:
            output.column.read(rows.reshape(-1), out.reshape(rows.size, *output.column.field.shape))
        except Exception as error:
            position, cause = first_failure(output.column, rows.reshape(-1)) or (0, error)
            sample = samples[position // rows.shape[1]]
            episode, step = self._anchors.locate(sample)
            read_step = rows.flat[position] - output.column.starts[episode]
            message = (
                f"Sample {sample} (episode {self._source.ids[episode]}, step {step}) "
                f"cannot read {output.key!r}{f' at step {read_step}' if read_step != step else ''}"
            )
            if isinstance(cause, DataError):
                raise DataError(f"{message}: {cause}") from cause.__cause__
            raise RuntimeError(f"{message}: {cause!r}") from cause


def _column_for(source: Source, name: str, window: Window) -> Column:
    column = source.column(window.field)
    field = column.field
    if window.size is not None:
        if not field._is_picture:
            raise ValueError(
                f"The window {name!r} has a size, but {window.field!r} holds no frames: it is {field.kind}, "
                f"of shape {field.shape}."
            )
        column = resized(column, window.size)
    if window.dtype is not None:
        if field.kind == "text":
            raise ValueError(f"The window {name!r} has a dtype, but {window.field!r} is text.")
        column = cast(column, window.dtype)
    return column
