"""Bind transforms in order, and run their steps forward or backward over a batch."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from demoreel.dataset.field import Field
from demoreel.media.edits import FrameEdit, FramePass, Samples
from demoreel.transforms.base import FrameChange, Step, Transform, bind, freeze
from demoreel.transforms.draws import Draws
from demoreel.transforms.frames import FloatConversion
from demoreel.transforms.schema import MASK_SUFFIXES, Batch, Schema, Spec, new_array

BASE_SUFFIX = "_base"


@dataclass(frozen=True)
class FrameWork:
    """One frame step's work on one key."""

    number: int  # the step's place among the transforms, which names its random stream
    draws: int
    change: FrameChange
    after: Spec

    def edit(self, draws: Draws | None) -> FrameEdit:
        return self.change(draws.uniform(self.number, self.draws) if draws is not None and self.draws else None)


class FrameChain:
    """Several steps' work on one key, for a batch of `count` samples, fused into as few passes as possible."""

    def __init__(self, work: Sequence[FrameWork], shape: tuple[int, ...], count: int, draws: Draws | None) -> None:
        fused: list[tuple[FrameEdit, Field]] = []
        for one in work:
            edit = one.edit(draws)
            if fused and (both := fused[-1][0].then(edit)):
                fused[-1] = both, one.after.field
            else:
                fused.append((edit, one.after.field))
        self._passes: list[tuple[FramePass, Field]] = []
        for edit, after in fused:
            self._passes.append((FramePass(edit, shape, count), after))
            shape = after.shape
        # Top, left, height and width [B, 4] of the part of each sample's frames that is used; None if that is all.
        self.boxes = None if fused[0][0].boxes is None else self._passes[0][0].boxes

    def run(self, frames: np.ndarray, samples: Samples, out: np.ndarray, which: np.ndarray | None = None) -> None:
        """Fill `out` [b, T, ...] for some of the samples, as `FramePass.run` does."""
        for one, after in self._passes[:-1]:
            one.run(frames, samples, between := np.empty((*out.shape[:2], *after.shape), after.dtype), which)
            frames, which = between.reshape(-1, *after.shape), None
        self._passes[-1][0].run(frames, samples, out, which)


class Restored(Batch):
    """What `Recipe.invert` returns. Asked for a key that could not be brought back, it says why."""

    def __init__(self, batch: Batch, lost: dict[str, str]) -> None:
        super().__init__(batch)
        self._lost = lost

    def __missing__(self, key: str) -> None:
        raise KeyError(
            self._lost.get(key, f"There is no {key!r} here. In the robot's units, the keys are {list(self)}.")
        )


@dataclass(frozen=True)
class _Bound:
    number: int
    label: str
    step: Step
    before: Schema
    base: str | None = None  # the key that carries the step's reference, if later steps would spoil it

    @property
    def needs(self) -> tuple[str, ...]:
        return (*self.step.reads, self.step.reference.key) if self.step.reference else self.step.reads

    def touches(self, key: str) -> bool:
        return key in self.needs or key in self.step.writes

    def frame_work(self, key: str) -> FrameWork:
        return FrameWork(self.number, self.step.draws, self.step.frames[key], self.step.writes[key] or self.before[key])


@dataclass(frozen=True)
class Pipeline:
    schema: Schema  # of what comes out
    _bound: tuple[_Bound, ...] = ()

    def then(self, transform: Transform) -> "Pipeline":
        label = label_of(transform, len(self._bound))
        with error_context(label):
            step = bind(transform, self.schema)
            if step.episode and any(bound.touches(step.reads[0]) and not bound.step.episode for bound in self._bound):
                raise ValueError(
                    f"it needs whole episodes, so put it before the other transforms of {step.reads[0]!r}."
                )
        schema = {key: spec for key, spec in {**self.schema, **step.writes}.items() if spec is not None}
        bound = [*self._bound, _Bound(len(self._bound), label, step, self.schema)]
        spoilt = {key for key, spec in step.writes.items() if not step.exact or spec is None or step.reference}
        for earlier in bound:
            reference = earlier.step.reference
            if reference and reference.key in spoilt and earlier.base is None:
                base = _free_name(earlier.step.reads[0] + BASE_SUFFIX, schema)
                schema[base], bound[earlier.number] = reference.base, replace(earlier, base=base)
        return Pipeline(schema, tuple(bound))

    def needed_for(self, keys: Iterable[str]) -> tuple[set[str], "Pipeline"]:
        """Return the windows that `keys` are made from, and the pipeline of just the steps that make them."""
        needed, kept = set(keys), []
        for bound in reversed(self._bound):
            step = bound.step
            if made := needed & {*step.writes, bound.base}:
                kept.append(bound)
                if made == {bound.base} and step.reference:
                    needed = needed - made | {step.reference.key}
                elif not step.frames:  # its keys do not depend on each other
                    needed = needed - made | {*bound.needs}
        return needed, Pipeline({key: self.schema[key] for key in keys}, tuple(reversed(kept)))

    def sources_of(self, keys: Iterable[str]) -> set[str]:
        """Return the keys that `backward` can turn `keys` into."""
        return self._way_back(keys)[0]

    def undoing(self, key: str) -> list[int]:
        """Return the numbers of the transforms that `backward` undoes for `key`."""
        return self._way_back([key])[1]

    def _way_back(self, keys: Iterable[str]) -> tuple[set[str], list[int]]:
        sources, numbers = set(keys), []
        for bound in reversed(self._bound):
            if sources & {key for key, spec in bound.step.writes.items() if spec is not None}:
                numbers.append(bound.number)
                sources |= {key for key, spec in bound.step.writes.items() if spec is None}
                sources |= set(() if bound.step.takes_any or bound.step.frames else bound.step.reads)
        return sources, numbers

    @property
    def steps(self) -> dict[int, Step]:
        """The steps, by the numbers of their transforms."""
        return {bound.number: bound.step for bound in self._bound}

    @property
    def is_random(self) -> bool:
        return any(bound.step.draws for bound in self._bound)

    def episode_steps(self, key: str) -> list[Step]:
        return [bound.step for bound in self._bound if bound.step.episode and key in bound.step.reads]

    def early_frame_work(self, key: str) -> list[FrameWork]:
        """The work on a window's frames that comes before any other step sees them, for the decode threads."""
        work = []
        for bound in self._bound:
            if key in bound.step.frames:
                work.append(bound.frame_work(key))
            elif bound.touches(key):
                break
        return work

    def last_conversions(self) -> dict[str, FloatConversion]:
        """Find the keys of uint8 frames that no step sees after they are converted to float."""
        found = {}
        for key in self.schema:
            last = next((bound for bound in reversed(self._bound) if bound.touches(key)), None)
            if last is None or key not in last.step.frames:
                continue
            field, factors = last.before[key].field, last.frame_work(key).edit(None).to_float
            if factors is not None and field.dtype == np.uint8:
                found[key] = FloatConversion(freeze(factors), len(field.shape) == 3)
        return found

    def forward(self, batch: Batch, draws: Draws | None, done_early: bool) -> Batch:
        """Run the steps in order. `done_early` says that the episode steps and the early frame work are done."""
        for bound in self._bound:
            step = bound.step
            if bound.base and step.reference and step.reference.key in batch:
                batch[bound.base] = step.reference.base_of(batch[step.reference.key])
            if step.frames:
                for key in step.frames:
                    if key in batch and not (done_early and (bound.number, key) in self._early):
                        batch[key] = _changed_frames(batch, key, bound.before[key], bound.frame_work(key), draws)
            elif not step.reads or not batch.keys().isdisjoint(step.reads):
                if step.episode and not done_early:
                    raise ValueError(
                        f"{bound.label} needs whole episodes, so leave its key out. It suits actions, not inputs."
                    )
                _require(batch, bound, () if step.takes_any else bound.needs)
                step.forward(batch)
        return batch

    def backward(self, batch: Batch, clipped: Container[int] = ()) -> tuple[Batch, dict[str, str]]:
        """Undo the steps. Return the batch, and the keys that could not be brought back, each with the reason.

        What the steps with the numbers in `clipped` restore is held to the range that it had in training.
        """
        lost: dict[str, str] = {}
        for bound in reversed(self._bound):
            step, reference = bound.step, bound.step.reference
            written = [key for key, spec in step.writes.items() if spec is not None and key in batch]
            if written and reference:
                _require(batch, bound, [bound.base or reference.key])
                bases = batch[bound.base] if bound.base else reference.base_of(batch[reference.key])
                reference.undo(batch, bases)
                if reference.clip and bound.number in clipped:
                    reference.clip(batch, bases)
            elif written and step.backward:
                step.backward(batch)
                if step.clip and bound.number in clipped:
                    step.clip(batch)
            else:
                for key in written:
                    lost[key] = f"{key!r} cannot be brought back through {bound.label} which has no inverse=."
                    for suffix in ("", *MASK_SUFFIXES):
                        batch.pop(key + suffix, None)
            batch.pop(bound.base or "", None)
        return batch, lost

    @cached_property
    def _early(self) -> set[tuple[int, str]]:
        keys = {key for bound in self._bound for key in bound.step.frames}
        return {(work.number, key) for key in keys for work in self.early_frame_work(key)}


def label_of(transform: Transform, number: int) -> str:
    subject = getattr(transform, "key", None) or getattr(transform, "keys", None)
    return f"{type(transform).__name__}({'...' if subject is None else repr(subject)}), transform {number + 1},"


@contextmanager
def error_context(label: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{label} cannot work: {error}") from error.__cause__


def _free_name(name: str, taken: Schema) -> str:
    candidates = [name, *(f"{name}{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)


def _require(batch: Batch, bound: _Bound, keys: Iterable[str]) -> None:
    for key in keys:
        if key not in batch:
            raise ValueError(f"{bound.label} also needs the key {key!r}.")


def _changed_frames(batch: Batch, key: str, spec: Spec, work: FrameWork, draws: Draws | None) -> np.ndarray:
    frames = batch[key]
    lead, after = frames.shape[: 1 + len(spec.time)], work.after.field
    out = new_array(batch, (len(frames), math.prod(lead[1:]), *after.shape), after.dtype)
    chain = FrameChain([work], spec.field.shape, len(frames), draws)
    chain.run(frames.reshape(-1, *spec.field.shape), slice(None), out)
    return out.reshape(*lead, *after.shape)
