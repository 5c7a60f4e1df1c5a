"""Use a recipe on a running robot: observations in, model inputs out; model output in, commands out."""

import warnings
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from demoreel.dataset.field import STEP, TEXT
from demoreel.errors import DataWarning, listing
from demoreel.sampling.clocks import FixedRate, Timestamps, Timing
from demoreel.sampling.cutting import Cut
from demoreel.sampling.given import as_array, as_batch, like_given
from demoreel.sampling.window import Window
from demoreel.transforms.layout import PAD_SUFFIX, Batch, owner_of
from demoreel.transforms.pipeline import Restored, explaining

if TYPE_CHECKING:
    from demoreel.sampling.recipe import Recipe

_EPISODE = np.zeros(1, np.int64)
_JITTER_STEPS = 0.25


class Live:
    """What `Recipe.live` returns. Call `observe` at every step, even those on which the model is not asked."""

    def __init__(self, recipe: "Recipe") -> None:
        self._recipe = recipe
        self._cuts = _inputs_of(recipe)
        self.reset()

    def reset(self) -> None:
        """Begin a new episode."""
        self._history: list[Batch] = []  # by window name; older steps are dropped once no window reaches them
        self._times: list[float] = []
        self._given_time: float | None = None
        self._step = 0
        self._inputs: Batch | None = None

    def observe(
        self,
        observation: Mapping[str, Any],
        *,
        time: float | None = None,
        previous: Mapping[str, Any] | None = None,
        goal: Mapping[str, Any] | None = None,
    ) -> Batch:
        """From one step's values, by the dataset's field names, to one sample, as training would have made it.

        It holds the windows whose field is given and that do not lie wholly in the future.

        Args:
            time: In seconds, for windows that count in time. Without it, steps come at the dataset's rate.
            previous: Values of the step before, such as its action, for windows that lie wholly in the past.
            goal: Values for windows with `origin="goal"`.
        """
        late = self._by_window(previous or {}, lambda window: window._lies_behind)
        now = self._by_window({**observation, STEP: self._step}, lambda window: window.origin == "anchor") | late
        self._check(observation, now, time)
        if self._history:
            self._history[-1] |= late
        self._history.append(now)
        self._keep_time(time)
        batch: Batch = {}
        oldest = min(self._cut(batch, name, [step[name] for step in self._history]) for name in now)
        for name, value in self._by_window(goal or {}, lambda window: window.origin == "goal").items():
            self._cut(batch, name, [value])
        # One more is kept, so that a window that is padded stays so and one that is not stays so too.
        del self._history[: max(0, oldest - 1)], self._times[: max(0, oldest - 1)]
        self._step += 1
        inputs = like_given(self._recipe._pipeline.forward(batch, None, done_early=False), single=True)
        layout = self._recipe._layout
        numbers = [key for key in inputs if key in layout and layout[key].field.kind == "numeric"]
        self._inputs = {key: np.array(inputs[key]) for key in numbers}  # copies: the caller may work in place
        return inputs

    def commands(self, output: Mapping[str, Any]) -> Batch:
        """The model's `output` for the latest observation, such as {"action": chunk}, in the robot's units."""
        if self._inputs is None:
            raise ValueError("Call observe before commands.")
        as_batch(output, self._recipe._layout, any_size=False)
        wanted = self._recipe._pipeline.sources_of(output)
        restored = self._recipe.invert({**{k: v for k, v in self._inputs.items() if k not in wanted}, **output})
        assert isinstance(restored, Restored)
        inputs = self._recipe._pipeline.sources_of(self._inputs) - wanted
        return restored.without({name for name in restored if owner_of(name, inputs)})

    def _by_window(self, values: Mapping[str, Any], takes: Callable[[Window], bool]) -> Batch:
        found = {}
        for name, cut in self._cuts.items():
            if cut.window.field in values and takes(cut.window):
                with explaining(f"The window {name!r}"):
                    found[name] = _one_step(cut, values[cut.window.field])
        return found

    def _check(self, observation: Mapping[str, Any], now: Batch, time: float | None) -> None:
        fields = list(self._recipe._fields)
        if all(self._cuts[name].window.field == STEP for name in now):
            raise ValueError(f"The observation has none of the recipe's fields: {listing(fields)}.")
        if not self._history:
            for name in observation.keys() - set(fields):
                if near := get_close_matches(str(name), set(fields) - observation.keys(), 1, cutoff=0.8):
                    warnings.warn(f"The recipe has no field {name!r}. Did you mean {near[0]!r}?", DataWarning, 3)
            return
        if changed := sorted({self._cuts[name].window.field for name in now.keys() ^ self._history[-1].keys()}):
            raise ValueError(f"Every observation of an episode needs the same fields, but {changed} came or went.")
        if (time is None) != (self._given_time is None) or not (time or 0) >= (self._given_time or 0):
            raise ValueError("Give a time with every observation or with none, and let it not run backwards.")

    def _keep_time(self, time: float | None) -> None:
        """If training saw even steps, a clock's jitter is taken out, or a hop would now and then skip a step."""
        if time is not None:
            passed, (fps, is_even) = time - (time if self._given_time is None else self._given_time), self._recipe._pace
            if fps and is_even and (steps := round(passed * fps)) and abs(passed * fps - steps) < _JITTER_STEPS:
                passed = steps / fps
            self._times.append((self._times[-1] if self._times else 0) + passed)
        self._given_time = time

    def _cut(self, batch: Batch, name: str, steps: list[np.ndarray]) -> int:
        """Add the window that ends at the last of `steps`. Returns the oldest step that it may need again."""
        cut, origin = self._recipe._cuts[name], np.array([len(steps) - 1])
        with explaining(f"The window {name!r}"):
            planners = cut.planners(np.array([0, len(steps)]), partial(self._timing, len(steps)))
        plans = [planner.plan(_EPISODE, origin) for planner in planners]
        values, *following = (np.stack([steps[row] for row in plan.rows[0]])[None] for plan in plans)
        is_pad = np.logical_or.reduce([plan.is_pad for plan in plans])
        cut.finish(values, following[0] if following else None, is_pad)
        values = values.reshape(1, *cut.spec.shape)
        batch[name] = values.tolist() if values.dtype == TEXT else values
        if cut.spec.time:
            batch[name + PAD_SUFFIX] = is_pad.reshape(1, *cut.spec.time)
        past = np.tile(cut.window._slots.reshape(-1) < 0, is_pad.size // cut.window._slots.size)
        return 0 if is_pad[0, past].any() else int(plans[0].rows.min())

    def _timing(self, steps: int) -> Timing:
        fps = self._recipe._pace.fps
        if self._times:
            return Timestamps.of([np.array(self._times[-steps:], np.float64)], fps and 1 / fps)
        if fps is None:
            raise ValueError("the recipe knows no rate. Give each observation its time.")
        return FixedRate(1 / fps)


def _inputs_of(recipe: "Recipe") -> dict[str, Cut]:
    """Without the windows that lie in the future, and those that serve only to be joined with such."""
    ahead = {name for name, cut in recipe._cuts.items() if cut.window._lies_ahead and cut.window.origin == "anchor"}
    sources = [recipe._pipeline.needed_for([key])[0] for key in recipe._layout]
    needed = set().union(*(windows for windows in sources if not windows & ahead)) or recipe._cuts.keys() - ahead
    return {name: cut for name, cut in recipe._cuts.items() if name in needed}


def _one_step(cut: Cut, value: Any) -> np.ndarray:
    """A copy, since drivers reuse their buffers."""
    stored = cut.stored
    values = np.array(value, TEXT) if stored.kind == "text" else np.array(as_array(value))
    free = 2 if stored._is_picture else 0
    if values.ndim != len(stored.shape) or values.shape[free:] != stored.shape[free:]:
        raise ValueError(f"one step of {cut.window.field!r} has the shape {stored.shape}, not {values.shape}.")
    return values if stored.kind == "text" else cut.as_read(values)
