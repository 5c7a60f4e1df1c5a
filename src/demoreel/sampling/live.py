"""Use a recipe on a running robot: observations in, model inputs out; model output in, commands out."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from demoreel.dataset.field import STEP, TEXT
from demoreel.errors import listing
from demoreel.sampling.clocks import FixedRate, Timestamps, Timing
from demoreel.sampling.cutting import Cut
from demoreel.sampling.given import as_array, as_batch, like_given
from demoreel.transforms.layout import PAD_SUFFIX, Batch, owner_of
from demoreel.transforms.pipeline import Restored, explaining

if TYPE_CHECKING:
    from demoreel.sampling.recipe import Recipe

_EPISODE = np.zeros(1, np.int64)


class Live:
    """What `Recipe.live` returns. Call `observe` at every step, even those on which the model is not asked."""

    def __init__(self, recipe: "Recipe") -> None:
        self._recipe = recipe
        self.reset()

    def reset(self) -> None:
        """Begin a new episode."""
        self._history: list[Batch] = []  # by window name; older steps are dropped once no window reaches them
        self._times: list[float | None] = []
        self._step = 0
        self._inputs: Batch | None = None

    def observe(
        self, observation: Mapping[str, Any], *, time: float | None = None, goal: Mapping[str, Any] | None = None
    ) -> Batch:
        """From one step's values, by the dataset's field names, to one sample, as training would have made it.

        It holds the windows whose field is given and that do not lie wholly in the future. `time`, in seconds, is for
        windows that count in time; without it, steps are taken to come at the dataset's rate. `goal` gives the
        fields of windows with `origin="goal"`.
        """
        now = self._by_window(observation, "anchor")
        self._check(now, time)
        self._history.append(now)
        self._times.append(time)
        batch: Batch = {}
        oldest = len(self._history) - 1
        for name in now:
            oldest = min(oldest, self._cut(batch, name, [step[name] for step in self._history]))
        for name, value in self._by_window(goal or {}, "goal").items():
            self._cut(batch, name, [value])
        # One more is kept, so that a window that is padded stays so and one that is not stays so too.
        del self._history[: max(0, oldest - 1)], self._times[: max(0, oldest - 1)]
        self._step += 1
        self._inputs = like_given(self._recipe._pipeline.forward(batch, None, done_early=False), single=True)
        return dict(self._inputs)

    def commands(self, output: Mapping[str, Any]) -> Batch:
        """The model's `output` for the latest observation, such as {"action": chunk}, in the robot's units."""
        if self._inputs is None:
            raise ValueError("Call observe before commands.")
        layout = self._recipe._layout
        as_batch(output, layout, any_size=False)
        inputs = {name: value for name, value in self._inputs.items() if owner_of(name, layout) not in (None, *output)}
        restored = self._recipe.invert({**inputs, **output})
        assert isinstance(restored, Restored)
        only_inputs = self._recipe._pipeline.sources_of(inputs) - self._recipe._pipeline.sources_of(output)
        return restored.without({name for name in restored if owner_of(name, only_inputs)})

    def _by_window(self, values: Mapping[str, Any], origin: str) -> Batch:
        found = {}
        for name, cut in self._recipe._cuts.items():
            field = cut.window.field
            value = self._step if field == STEP and origin == "anchor" else values.get(field)
            if value is not None and cut.window.origin == origin and cut.window._slots.min() <= 0:
                with explaining(f"The window {name!r}"):
                    found[name] = _one_step(cut, value)
        return found

    def _check(self, now: Batch, time: float | None) -> None:
        if all(self._recipe.windows[name].field == STEP for name in now):
            raise ValueError(f"The observation has none of the recipe's fields: {listing(list(self._recipe._fields))}.")
        if self._history and now.keys() != self._history[-1].keys():
            changed = sorted({self._recipe.windows[name].field for name in now.keys() ^ self._history[-1].keys()})
            raise ValueError(f"Every observation of an episode needs the same fields, but {changed} came or went.")
        before = self._times[-1] if self._times else time
        if (time is None) != (before is None) or not (time or 0) >= (before or 0):
            raise ValueError("Give a time with every observation or with none, and let it not run backwards.")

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
        fps = self._recipe._fps
        if self._times[-1] is not None:
            return Timestamps.of([np.array(self._times[-steps:], np.float64)], fps and 1 / fps)
        if fps is None:
            raise ValueError("the recipe knows no rate. Give each observation its time.")
        return FixedRate(1 / fps)


def _one_step(cut: Cut, value: Any) -> np.ndarray:
    """A copy, since drivers reuse their buffers."""
    stored = cut.stored
    values = np.array(value, TEXT) if stored.kind == "text" else np.array(as_array(value))
    free = 2 if stored._is_picture else 0
    if values.ndim != len(stored.shape) or values.shape[free:] != stored.shape[free:]:
        raise ValueError(f"one step of {cut.window.field!r} has the shape {stored.shape}, not {values.shape}.")
    return values if stored.kind == "text" else cut.as_read(values)
