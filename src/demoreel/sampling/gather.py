"""Turn anchors into a batch: plan each window, then read its rows straight into the batch's arrays."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from demoreel.dataset.column import Column, first_failure, starts_of
from demoreel.dataset.derived_columns import cast, reorder_like, resize_frames, rewrite_episodes, step_numbers
from demoreel.dataset.field import EPISODE, STEP
from demoreel.dataset.small_columns import episode_text
from demoreel.dataset.source import Source
from demoreel.errors import DataError
from demoreel.sampling.batches import Fill, PendingBatch, Supply
from demoreel.sampling.clocks import Timing
from demoreel.sampling.plan import AnchorIndex, Planner
from demoreel.sampling.window import BoundWindow
from demoreel.transforms.draws import Draws
from demoreel.transforms.pipeline import FrameChain, FrameWork, Pipeline, error_context
from demoreel.transforms.schema import PAD_SUFFIX, Allocate, Batch, PinnedBatch, PinnedMemory, Spec, new_array

# Each job costs a fraction of a millisecond of Python, during which it holds the GIL and other threads may stall.
_LEAST_JOB_SECONDS = 0.004
_SAMPLES_PLANNED = 1 << 14
# Frames that are still to be transformed are read in groups of up to this size. Each group costs a round of Python,
# but from 32 MiB on, glibc gives a block fresh pages each time.
_GROUP_BYTES = 24 << 20


class Splitter:
    """Learns how long a sample takes, so that decoding or a cold disk gets every thread and a plain copy one."""

    def __init__(self) -> None:
        self._seconds_each: float | None = None

    def jobs(self, fill: Callable[[slice], None], samples: int, most: int) -> list[Callable[[], None]]:
        worth = most if self._seconds_each is None else int(self._seconds_each * samples / _LEAST_JOB_SECONDS)
        size = -(-samples // max(1, min(most, worth)))
        return [partial(self._timed, fill, start, min(start + size, samples)) for start in range(0, samples, size)]

    def _timed(self, fill: Callable[[slice], None], start: int, stop: int) -> None:
        began = time.perf_counter()
        fill(slice(start, stop))
        each = (time.perf_counter() - began) / (stop - start)
        self._seconds_each = each if self._seconds_each is None else (self._seconds_each + each) / 2


class BatchAnchors(NamedTuple):
    """The samples of a batch. Each array is [B]."""

    episodes: np.ndarray
    steps: np.ndarray
    goals: np.ndarray | None
    draws: Draws
    augment: bool


class Planned(NamedTuple):
    rows: list[np.ndarray]  # [B, slots]; a second one for the steps to interpolate towards
    is_pad: np.ndarray


@dataclass(frozen=True)
class Output:
    name: str
    bound: BoundWindow
    column: Column
    plan: int
    frame_work: list[FrameWork]
    splitter: Splitter

    @cached_property
    def spec(self) -> Spec:
        return (
            self.frame_work[-1].after if self.frame_work else self.bound.spec.with_field(dtype=self.column.field.dtype)
        )


def column_of(source: Source, key: str) -> Column:
    if key in (STEP, EPISODE) and key not in source.columns:
        return step_numbers(source.lengths) if key == STEP else episode_text(source.ids, starts_of(source.lengths))
    return source.column(key)


class Gatherer:
    def __init__(
        self,
        source: Source,
        windows: Iterable[tuple[str, BoundWindow]],
        pipeline: Pipeline,
        timing: Callable[[], Timing],
    ) -> None:
        self._source = source
        self._pipeline = pipeline
        self._planners: list[tuple[BoundWindow, list[Planner]]] = []
        self.outputs: list[Output] = []
        shared: dict[object, int] = {}  # windows that differ only in their field share one plan
        for name, bound in windows:
            column = self._column(name, bound)
            plan = shared.setdefault((bound.plan_key, column.starts.tobytes()), len(self._planners))
            if plan == len(self._planners):
                with error_context(f"The window {name!r}"):
                    self._planners.append((bound, bound.planners(column.starts, timing)))
            self.outputs.append(Output(name, bound, column, plan, pipeline.early_frame_work(name), Splitter()))
        self.sample_bytes = sum(math.prod(out.spec.time) * out.spec.field.nbytes for out in self.outputs)
        self.in_memory = all(output.column.in_memory for output in self.outputs)
        for output in self.outputs:  # last, so that a mistake in any window is told before the slow part
            output.column.prepare()

    def start(self, where: BatchAnchors, allocate: Allocate, parts: int, supply: Supply | None = None) -> PendingBatch:
        """Fill what comes from memory now. Return each other window as up to `parts` jobs."""
        size, plans = len(where.steps), [_plan(bound, planners, where) for bound, planners in self._planners]
        augmenting = where.draws if where.augment else None
        batch: Batch = PinnedBatch(allocate) if isinstance(allocate, PinnedMemory) else {}
        jobs: list[Callable[[], None]] = []
        for output in self.outputs:
            (rows, is_pad), spec = plans[output.plan], output.spec
            for part in rows:
                absent = output.column.absent(part)
                is_pad = is_pad if absent is None else is_pad | absent
            out = (np.empty if spec.field.kind == "text" else allocate)((size, *spec.shape), spec.field.dtype)
            slots = out.reshape(*is_pad.shape, *spec.field.shape)
            make, planned = partial(self._filler, where, slots), Planned(rows, is_pad)
            if supply is None or output.column.in_memory:
                fill = make(output, planned)
            else:
                fill = supply.filler(output, where.draws.samples, planned, make)
            if output.column.in_memory and size:
                fill(slice(None))
            elif size:
                jobs += output.splitter.jobs(fill, size, parts)
            batch[output.name] = out
            if spec.time:
                mask = batch[output.name + PAD_SUFFIX] = new_array(batch, (size, *spec.time), is_pad.dtype)
                mask[...] = is_pad.reshape(mask.shape)
        return PendingBatch(jobs, partial(self._finish, batch, augmenting))

    def plan(self, output: Output, where: BatchAnchors) -> Planned:
        """Find the rows that one window reads for these samples."""
        return _plan(*self._planners[output.plan], where)

    def _filler(self, where: BatchAnchors, out: np.ndarray, output: Output, planned: Planned) -> Fill:
        work, draws = output.frame_work, where.draws if where.augment else None
        chain = FrameChain(work, output.column.field.shape, len(out), draws) if work else None
        return partial(self._fill, output, where, planned, out, chain)

    def _finish(self, batch: Batch, draws: Draws | None) -> Batch:
        for output in self.outputs:
            if output.bound.stored.kind == "text":
                batch[output.name] = batch[output.name].tolist()
        return dict(self._pipeline.forward(batch, draws, done_early=True))

    def _fill(
        self,
        output: Output,
        where: BatchAnchors,
        planned: Planned,
        out: np.ndarray,
        chain: FrameChain | None,
        piece: slice,
    ) -> None:
        if chain is None:
            self._read(output, where, planned, piece, out[piece])
            return
        field, (first, stop, _) = output.column.field, piece.indices(len(out))
        groups = math.ceil((stop - first) / max(1, _GROUP_BYTES // (out.shape[1] * field.nbytes)))
        size = math.ceil((stop - first) / groups)
        read = np.empty((size, out.shape[1], *field.shape), field.dtype)
        for start in range(first, stop, size):
            group = slice(start, min(start + size, stop))
            frames = read[: group.stop - start]
            self._read(output, where, planned, group, frames, None if chain.boxes is None else chain.boxes[group])
            chain.run(frames.reshape(-1, *field.shape), group, out[group])

    def _read(
        self,
        output: Output,
        where: BatchAnchors,
        planned: Planned,
        piece: slice,
        out: np.ndarray,
        boxes: np.ndarray | None = None,
    ) -> None:
        column, following = output.column, np.empty_like(out) if len(planned.rows) > 1 else None
        for rows, into in zip(planned.rows, (out, following), strict=False):
            assert into is not None
            rows = rows[piece]
            into = into.reshape(rows.size, *column.field.shape)
            try:
                if boxes is None:
                    column.read(rows.reshape(-1), into)
                else:
                    column.read_boxes(rows.reshape(-1), boxes.repeat(rows.shape[1], axis=0), into)
            except Exception as error:
                position, cause = first_failure(column, rows.reshape(-1)) or (0, error)
                message = self._failure(
                    output, where, (piece.start or 0) + position // rows.shape[1], rows.flat[position]
                )
                if isinstance(cause, DataError):
                    raise type(cause)(f"{message}: {cause}") from cause.__cause__
                raise RuntimeError(f"{message}: {cause!r}") from cause
        output.bound.finish(out, following, planned.is_pad[piece])

    def _failure(self, output: Output, where: BatchAnchors, position: int, row: int) -> str:
        episode, step = where.episodes[position], where.steps[position]
        read_step = row - output.column.starts[episode]
        return (
            f"Sample {where.draws.samples[position]} (episode {self._source.ids[episode]}, step {step}) "
            f"cannot read {output.bound.window.field!r}{f' at step {read_step}' if read_step != step else ''}"
        )

    def _column(self, name: str, bound: BoundWindow) -> Column:
        window = bound.window
        column = reorder_like(column_of(self._source, window.field), bound.stored)
        column = column if window.size is None else resize_frames(column, window.size)
        column = column if window.dtype is None else cast(column, window.dtype)
        for step in self._pipeline.episode_steps(name):
            assert step.episode is not None
            column = rewrite_episodes(cast(column, np.promote_types(column.field.dtype, np.float32)), step.episode)
        return column


def without_absent_values(
    index: AnchorIndex, source: Source, windows: Iterable[BoundWindow], timing: Callable[[], Timing]
) -> tuple[AnchorIndex, dict[str, tuple[int, int]]]:
    """Keep the samples whose windows reach no action or state that is marked as absent, which would be NaN.

    The second result has each field that cost samples, with the episode and the step of the first of them.
    """
    roles, causes = source.meaning.roles, dict[str, tuple[int, int]]()
    for bound in windows:
        if bound.window.field not in (*roles.action, *roles.state) or bound.window.fill in ("zero", "neutral"):
            continue
        column = source.column(bound.window.field)
        if not len(index) or column.absent(column.starts[index.episodes]) is None:  # no row is marked
            continue
        planners, kept = bound.planners(column.starts, timing), np.ones(len(index), bool)
        for start in range(0, len(kept), _SAMPLES_PLANNED):
            samples = np.arange(start, min(start + _SAMPLES_PLANNED, len(kept)))
            episodes, steps = index.locate(samples)
            where = BatchAnchors(episodes, steps, source.lengths[episodes] - 1, Draws(0, 0, samples), False)
            for rows in _plan(bound, planners, where).rows:
                if (absent := column.absent(rows)) is not None:
                    kept[samples] &= ~absent.any(axis=1)
        if not kept.all():
            episodes, steps = index.locate(np.flatnonzero(~kept)[:1])
            causes.setdefault(bound.window.field, (episodes.item(), steps.item()))
            index = index.only(kept)
    return index, causes


def _plan(bound: BoundWindow, planners: list[Planner], where: BatchAnchors) -> Planned:
    origins = where.goals if bound.window.origin == "goal" and where.goals is not None else where.steps
    limits = where.goals if bound.window.until == "goal" else None
    rows, is_pad = planners[0].plan(where.episodes, origins, limits)
    if len(planners) == 1:
        return Planned([rows], is_pad)
    following = planners[1].plan(where.episodes, origins, limits)
    return Planned([rows, following.rows], is_pad | following.is_pad)
