"""Use a recipe on a running robot: observations in, model inputs out; model output in, commands out."""

import math
import warnings
from collections.abc import Callable, Container, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.derived_columns import FLIPS
from demoreel.dataset.field import EPISODE, MIXED_FLIP, STEP, TEXT, UNKNOWN_FLIP, Field
from demoreel.dataset.guesses import is_named_action
from demoreel.errors import DataWarning, listing, suggestion
from demoreel.sampling.bound_recipe import BoundRecipe, as_array, as_batch, unbatch
from demoreel.sampling.clocks import FixedRate, Timestamps, Timing
from demoreel.sampling.window import BoundWindow, Window, clock_of, is_timed, lies_ahead, lies_behind, slots_of
from demoreel.transforms.pipeline import Restored, error_context
from demoreel.transforms.schema import PAD_SUFFIX, Batch, owner_of

_EPISODE = np.zeros(1, np.int64)
# All three are in steps of the training data.
_JITTER = 0.4  # an observation that is off by less is on time
_MISSED = 0.75  # a step that has no observation this near was missed
_LONGEST_HISTORY = 100_000
_OTHER_RATE = 1.5  # uneven observations that come so many times faster or slower are not at the data's rate


class _Steps(NamedTuple):
    """The history as the steps that a dataset would hold, the last of which is the present."""

    observations: np.ndarray  # which one stands for each step
    off: np.ndarray  # how far it is from that step's time, in steps
    times: np.ndarray | None  # in seconds, if times are given


class Live:
    """Turns one robot's observations into a model's inputs, and its outputs into commands. Get one from `Recipe.live`.

    Call `observe` at every step, even those on which the model is not asked.

    Examples:
        >>> windows = {"state": dr.Window("state", [-1, 0]), "action": dr.Window("action", range(4))}
        >>> live = dr.Samples(dr.open("demos.hdf5"), windows, [dr.Relative("action", "state")]).recipe.live()
        >>> live.reset()
        >>> live.observe({"state": np.full(7, 2.0)})["state"].shape
        (2, 7)
        >>> live.commands({"action": np.full((4, 7), 0.5)})["action"][:, 0].tolist()
        [2.5, 2.5, 2.5, 2.5]
        >>> live.times("action").round(3).tolist(), live.names("action")
        ([0.0, 0.1, 0.2, 0.3], None)
    """

    def __init__(self, recipe: BoundRecipe, flip: bool | None, clip: bool) -> None:
        self._recipe = recipe
        self._windows = _input_windows(recipe)
        self._flips = _checked_flip(flip, {bound.window.field: bound.stored for bound in self._windows.values()})
        self._clip = clip
        self.reset()

    def reset(self) -> None:
        """Begin a new episode."""
        self._history: list[Batch] = []  # by window name; older steps are dropped once no window reaches them
        self._times: list[float] = []  # of the history, in seconds since the episode began
        self._began: float | None = None
        self._count = 0
        self._inputs: Batch | None = None

    def observe(
        self,
        observation: Mapping[str, Any],
        *,
        time: float | None = None,
        previous: Mapping[str, Any] | None = None,
        goal: Mapping[str, Any] | None = None,
    ) -> Batch:
        """Take in one step, and make the sample that training would have made at it.

        Args:
            observation: The step's values, by the dataset's field names. A vector whose dimensions have names may be a
                dict by those names.
            time: In seconds. With it, observations may come at any rate, and each step of a history is the observation
                nearest to its time. Without it, they are taken to come at the dataset's rate.
            previous: Values of the step before, such as its action, for windows that lie wholly in the past.
            goal: Values for windows with `origin="goal"`.

        Returns:
            One sample, with no batch axis. It holds the windows whose field is given and that do not lie wholly in the
                future.

        Raises:
            ValueError: If a value has the wrong shape or is not finite, time runs backwards, or the fields differ from
                those of the step before.
        """
        elapsed, (fps, is_even) = self._elapsed(time), self._recipe.rate
        step = int(elapsed * fps + _JITTER) if elapsed is not None and fps and is_even else self._count
        late = self._by_window(previous or {}, lies_behind)
        given = {**observation, STEP: step}
        now = self._by_window(given, lambda window: window.origin == "anchor", late) | late
        goals = self._by_window(goal or {}, lambda window: window.origin == "goal")
        self._require_same_fields(now)
        if self._history:
            self._history[-1] |= late
        self._history.append(now)
        if elapsed is not None:
            self._began = self._began if self._times else time
            self._times.append(elapsed)
        self._count += 1
        self._inputs = None
        batch = self._read_windows(goals)
        inputs = unbatch(self._recipe.pipeline.forward(batch, None, done_early=False), single=True)
        schema = self._recipe.schema
        numbers = [key for key in inputs if key in schema and schema[key].field.kind == "numeric"]
        kept = {key: np.array(inputs[key]) for key in numbers}  # copies: the caller may work in place
        for key, values in kept.items():
            _require_finite(f"After the transforms, {key!r}", values, schema[key].field)
        self._inputs = kept
        return inputs

    def commands(self, output: Mapping[str, Any]) -> Batch:
        """Turn the model's output for the latest observation into the robot's units.

        Args:
            output: What the model predicted, by key, such as `{"action": chunk}`.

        Returns:
            NumPy arrays by window name, with the transforms undone.

        Raises:
            ValueError: If nothing was observed yet, or the output has the wrong shape or is not finite.
        """
        if self._inputs is None:
            raise ValueError("Call observe before commands.")
        schema = self._recipe.schema
        as_batch(output, schema, any_size=False)
        keys = [key for key in output if key in schema and schema[key].field.kind == "numeric"]
        numbers = {key: as_array(output[key]) for key in keys}
        for key, values in numbers.items():
            _require_finite(f"The model's {key!r}", values, schema[key].field)
            if self._clip:
                _require_range(self._recipe, key)
        restored = self._invert(output, self._inputs)
        if unusable := [key for key in restored if _not_finite(restored[key]).any()]:
            # What a Slice left out is NaN for any output, and so also for this arbitrary one.
            other = {key: np.random.default_rng(0).uniform(0.1, 0.9, values.shape) for key, values in numbers.items()}
            left_out = self._invert({**output, **other}, self._inputs)
            for key in unusable:
                if (_not_finite(restored[key]) > _not_finite(left_out[key])).any():
                    raise ValueError(
                        f"The model's output gives NaN or infinity in {key!r}, as a rotation of zeros does."
                    )
        return restored

    def times(self, key: str) -> np.ndarray:
        """Tell when each slot of a window, such as a chunk of commands, is due.

        Args:
            key: The window's name.

        Returns:
            For each slot, the seconds after the latest observation.

        Raises:
            ValueError: If the window is unknown, counts from a goal, or counts steps of data that had no rate.
        """
        bound, (fps, is_even) = self._window_named(key), self._recipe.rate
        window, slots = bound.window, slots_of(bound.window).reshape(-1)
        if window.origin == "goal" or (not fps and (not is_timed(window) or window.shift != 0)):
            raise ValueError(f"{key!r} has no times: it counts from a goal, or in steps of data that had no rate.")
        period = 1 / fps if fps else 0
        if not is_timed(window):
            seconds = (slots + window.latency) * period
        elif fps and is_even:  # the times of the steps that training read, which may be beside those that it asked for
            seconds = clock_of(window, FixedRate(period), None).wanted(_EPISODE, _EPISODE)[0][0] * period
        else:
            seconds = slots / (window.rate or window.hop_rate or 1)
        return np.add.outer(np.multiply(window.shift, period), seconds).reshape(bound.spec.time)

    def names(self, key: str) -> tuple[str, ...] | None:
        """Tell what the dimensions of a window are called.

        Args:
            key: The window's name.

        Returns:
            The names, in the order that `commands` gives the dimensions, or None if they have none.

        Raises:
            ValueError: If the window is unknown.
        """
        return self._window_named(key).stored.names

    def _window_named(self, key: str) -> BoundWindow:
        windows = self._recipe.windows
        if key not in windows:
            raise ValueError(
                f"The recipe has no window {key!r}.{suggestion(str(key), windows)} It has {listing(list(windows))}."
            )
        return windows[key]

    def _invert(self, output: Mapping[str, Any], seen: Batch) -> Restored:
        pipeline = self._recipe.pipeline
        wanted = pipeline.sources_of(output)
        given = {**{key: values for key, values in seen.items() if key not in wanted}, **output}
        batch, single = as_batch(given, self._recipe.schema, any_size=False)
        # The robot's state is never clipped.
        clipped = {number for key in output for number in pipeline.undoing(key)} if self._clip else ()
        batch, lost = pipeline.backward(batch, clipped)
        inputs = pipeline.sources_of(seen) - wanted
        return Restored({name: own for name, own in unbatch(batch, single).items() if not owner_of(name, inputs)}, lost)

    def _elapsed(self, time: float | None) -> float | None:
        elapsed = None if time is None else float(time - (time if self._began is None else self._began))
        is_forward = elapsed is None or (self._times or [0])[-1] <= elapsed < np.inf
        if not is_forward or (self._history and (time is None) != (self._began is None)):
            raise ValueError("Give a time with every observation or with none, and let it not run backwards.")
        return elapsed

    def _by_window(
        self, values: Mapping[str, Any], takes: Callable[[Window], bool], known: Container[str] = ()
    ) -> Batch:
        """Pick the values for the windows that `takes` chooses. The windows in `known` need none."""
        windows, found = {name: bound for name, bound in self._windows.items() if takes(bound.window)}, {}
        for name, bound in windows.items():
            if bound.window.field in values:
                with error_context(f"The window {name!r}"):
                    found[name] = _one_step(bound, values[bound.window.field], self._flips)
        if not self._history or found.keys() != self._history[-1].keys():
            spare = {key: value for key, value in values.items() if key not in (*self._recipe.fields, STEP)}
            for name, bound in windows.items():
                if name not in found and name not in known:
                    _require_not_misnamed(name, bound, spare)
        return found

    def _require_same_fields(self, now: Batch) -> None:
        if all(self._windows[name].window.field == STEP for name in now):
            raise ValueError(f"The observation has none of the recipe's fields: {listing(list(self._recipe.fields))}.")
        before = self._history[-1] if self._history else now
        if changed := sorted({self._windows[name].window.field for name in now.keys() ^ before.keys()}):
            raise ValueError(f"Every observation of an episode needs the same fields, but {changed} came or went.")

    def _read_windows(self, goals: Batch) -> Batch:
        """Read every window from the history, and forget the observations that none will reach again."""
        batch: Batch = {}
        oldest = len(self._history)
        histories = {is_timed: self._steps(is_timed) for is_timed in (False, True)}
        for name in self._history[-1]:
            steps = histories[is_timed(self._windows[name].window)]
            first = self._add_window(batch, name, self._history, steps)
            # Two more are kept, so that a window that is padded stays so and one that is not stays so too.
            oldest = min(oldest, int(steps.observations[first - 2]) if first > 2 else 0)
        for name in goals:
            self._add_window(batch, name, [goals], _Steps(_EPISODE, np.zeros(1), np.zeros(1) if self._times else None))
        del self._history[:oldest], self._times[:oldest]
        return batch

    def _steps(self, is_timed: bool) -> _Steps:
        """Steps lie at the data's rate, back from now. If the data's were uneven, the observations can be the steps."""
        count, (fps, is_even), times = len(self._history), self._recipe.rate, np.array(self._times)
        observed = _Steps(np.arange(count), np.zeros(count), times if self._times else None)
        if not fps or len(times) < 2:
            return observed
        if not is_even and (is_timed or 1 / _OTHER_RATE < times[-1] * fps / (self._count - 1) < _OTHER_RATE):
            return observed
        seconds = np.arange(int(min((times[-1] - times[0]) * fps + _JITTER, _LONGEST_HISTORY)) + 1) / fps
        wanted = times[-1] - seconds[::-1]
        later = times.searchsorted(wanted, side="right").clip(max=count - 1)
        earlier = (later - 1).clip(0)
        nearest = np.where(wanted - times[earlier] < times[later] - wanted, earlier, later)
        return _Steps(nearest, np.abs(times[nearest] - wanted) * fps, seconds)

    def _add_window(self, batch: Batch, name: str, history: list[Batch], steps: _Steps) -> int:
        """Add the window that ends at the last of `steps`. Returns the oldest of them that it may need again."""
        bound, count = self._windows[name], len(steps.observations)
        with error_context(f"The window {name!r}"):
            planners = bound.planners(np.array([0, count]), partial(self._timing, steps))
        plans = [planner.plan(_EPISODE, np.array([count - 1])) for planner in planners]
        values, *following = (
            np.stack([history[at][name] for at in steps.observations[plan.rows[0]]])[None] for plan in plans
        )
        outside = np.logical_or.reduce([plan.is_pad for plan in plans])
        tolerance, fps = bound.window.tolerance, self._recipe.rate.fps
        furthest = _MISSED if tolerance is None or not fps else max(_JITTER, tolerance * fps)
        is_pad = outside | np.logical_or.reduce([steps.off[plan.rows] > furthest for plan in plans])
        bound.finish(values, following[0] if following else None, is_pad)
        values = values.reshape(1, *bound.spec.shape)
        batch[name] = values.tolist() if values.dtype == TEXT else values
        if bound.spec.time:
            batch[name + PAD_SUFFIX] = is_pad.reshape(1, *bound.spec.time)
        past = np.tile(slots_of(bound.window).reshape(-1) < 0, is_pad.size // slots_of(bound.window).size)
        return 0 if outside[0, past].any() else int(plans[0].rows.min())

    def _timing(self, steps: _Steps) -> Timing:
        fps = self._recipe.rate.fps
        if steps.times is not None:
            return Timestamps.of([steps.times], fps and 1 / fps)
        if fps is None:
            raise ValueError("the recipe knows no rate. Give each observation its time.")
        return FixedRate(1 / fps)


def _input_windows(recipe: BoundRecipe) -> dict[str, BoundWindow]:
    """Choose the windows that a robot gives: not those in the future, nor those that are only joined with such."""
    ahead = {
        name for name, bound in recipe.windows.items() if lies_ahead(bound.window) and bound.window.origin == "anchor"
    }
    sources = [recipe.pipeline.needed_for([key])[0] for key in recipe.schema]
    needed = set().union(*(windows for windows in sources if not windows & ahead)) or recipe.windows.keys() - ahead
    return {name: bound for name, bound in recipe.windows.items() if name in needed}


def _checked_flip(flip: bool | None, fields: Mapping[str, Field]) -> bool:
    """Decide whether to turn frames. A frame does not show whether it has been turned, so the caller must say."""
    if not isinstance(flip, bool | None):
        raise TypeError(f"flip is True or False, not {flip!r}. The recipe knows which way each camera was turned.")
    for key, field in fields.items():
        if field.flip == MIXED_FLIP and flip is not False:
            raise ValueError(
                f"{key!r} was turned with flip= in only some of the merged datasets. Give frames the way up that "
                "training saw them, and call live(flip=False)."
            )
        if field.flip in FLIPS and flip is None:
            raise ValueError(
                f"Training saw {key!r} turned by flip={field.flip!r}. Call live(flip=True) to give frames as the "
                "camera does, or live(flip=False) if you turn them yourself."
            )
        if field.flip == UNKNOWN_FLIP and flip:
            raise ValueError(
                f"This recipe is from demoreel 0.1, which did not record how {key!r} was turned. Turn the frames "
                "yourself, and leave flip= out."
            )
    return bool(flip)


def _require_range(recipe: BoundRecipe, key: str) -> None:
    """Check that the recipe knows the range that `clip=True` holds the model's `key` to."""
    steps = [recipe.pipeline.steps[number] for number in recipe.pipeline.undoing(key)]
    if not any(step.clip for step in steps):
        raise ValueError(
            f"clip=True needs the range of {key!r}, which a recipe keeps only in a Normalize whose statistics "
            "have a min and a max."
        )
    if any(step.reference and not step.reference.clip for step in steps):
        warnings.warn(
            f"This recipe does not know the positions that {key!r} had in training, so clip=True bounds only their "
            "distance from the state. Save the recipe of Samples(data, recipe.windows, recipe.transforms), which does.",
            DataWarning,
            stacklevel=3,
        )


def _require_not_misnamed(name: str, bound: BoundWindow, spare: Mapping[str, Any]) -> None:
    """Refuse to leave a window out if a value that the recipe has no use for looks meant for it."""
    window, field = bound.window, bound.stored
    is_action = is_named_action(name) or is_named_action(window.field)
    if window.field in (STEP, EPISODE) or not spare or (is_action and not lies_behind(window)):  # the model's to give
        return
    meant = get_close_matches(window.field, map(str, spare), 1, cutoff=0.8)
    is_predicted = slots_of(window).max() > 0 or is_action
    meant += [] if is_predicted else [key for key, value in spare.items() if _looks_like(value, field)]
    if meant:
        raise ValueError(
            f"The recipe has no field {meant[0]!r}, and its {window.field!r} is not given. Give values by the "
            f"dataset's field names, or leave {meant[0]!r} out if it is something else."
        )


def _looks_like(value: Any, field: Field) -> bool:
    if isinstance(value, Mapping):  # joints by name, or cameras that are kept in a dict of their own
        return any(
            name in (field.names or ()) or _looks_like(inner, field) for name, inner in value.items() if field.shape
        )
    if field.kind == "text" or isinstance(value, str):
        return field.kind == "text" and isinstance(value, str)
    shape = (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))
    return len(shape) >= len(field.shape) if field.is_picture else bool(shape) and shape == field.shape


def _one_step(bound: BoundWindow, value: Any, flips: bool) -> np.ndarray:
    """Check and convert one step's value. The result is a copy, since drivers reuse their buffers."""
    stored, key = bound.stored, bound.window.field
    if isinstance(value, Mapping):
        if not stored.names or len(set(stored.names)) != math.prod(stored.shape):
            raise ValueError(f"the dimensions of {key!r} have no names, so give an array in the dataset's order.")
        if lacking := [name for name in stored.names if name not in value]:
            raise ValueError(f"{key!r} lacks {listing(lacking)}. It has {listing([str(name) for name in value], 40)}.")
        value = np.reshape([as_array(value[name]).item() for name in stored.names], stored.shape)
    values = np.array(value, TEXT) if stored.kind == "text" else np.array(as_array(value))
    free = 2 if stored.is_picture else 0
    if values.ndim != len(stored.shape) or values.shape[free:] != stored.shape[free:]:
        raise ValueError(f"one step of {key!r} has the shape {stored.shape}, not {values.shape}.")
    if stored.kind != "depth":  # in which NaN is the usual mark of a pixel without a reading
        _require_finite(repr(key), values, stored)
    if flips and stored.flip:
        values = np.ascontiguousarray(np.flip(values, FLIPS[stored.flip]))
    return values if stored.kind == "text" else bound.as_read(values)


def _not_finite(values: Any) -> np.ndarray:
    is_float = isinstance(values, np.ndarray | np.floating) and values.dtype.kind == "f"
    return ~np.isfinite(values) if is_float else np.zeros((), bool)


def _require_finite(subject: str, values: np.ndarray, field: Field) -> None:
    if (wrong := _not_finite(values)).any():
        dims = np.unique(wrong.nonzero()[-1]).tolist() if len(field.shape) == 1 else []
        names = field.names or ()
        where = listing([names[dim] if dim < len(names) else str(dim) for dim in dims])
        raise ValueError(f"{subject} holds NaN or infinity{f' in the dimensions {where}' if dims else ''}.")
