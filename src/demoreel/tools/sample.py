"""One training sample, as the model gets it, with what is needed to show it."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.field import TASK
from demoreel.dataset.view import View, checked_position
from demoreel.errors import DataError, DataWarning, counted, unknown_name
from demoreel.sampling.action_rewrites import with_rewrites
from demoreel.sampling.batches import reader_of
from demoreel.sampling.recipe import Recipe, bound_of
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.tools.starter import starter_fields, starter_windows, whole_episodes
from demoreel.transforms.schema import FILLER_SUFFIX, PAD_SUFFIX, Batch, Spec


@dataclass(frozen=True)
class Entry:
    """One key of a sample, with its masks."""

    key: str
    spec: Spec
    values: np.ndarray
    is_pad: np.ndarray | None  # in the shape of the time axes
    is_filler: np.ndarray | None  # [width]
    frames: np.ndarray | None  # [slots, height, width, channels], in the stored units again

    @property
    def range(self) -> tuple[Any, Any] | tuple[None, None]:
        """The least and the greatest finite value, padding included."""
        return (None, None) if self.spec.field.kind == "text" else finite_range(self.values)

    @property
    def range_text(self) -> str:
        return " to ".join(number_text(end) for end in dict.fromkeys(self.range) if end is not None)

    @property
    def dtype(self) -> str:
        return "str" if self.spec.field.kind == "text" else self.values.dtype.name

    @property
    def non_finite(self) -> int:
        return int((~np.isfinite(self.values)).sum()) if self.values.dtype.kind == "f" else 0


@dataclass(frozen=True)
class Sample:
    index: int | None  # None, like `samples`, if the other episodes are not indexed
    samples: int | None
    episode: str
    step: int
    episode_steps: int
    entries: list[Entry]

    @property
    def title(self) -> str:
        place = f"episode {self.episode}, step {self.step:,} of {self.episode_steps:,}"
        return f"Sample of {place}" if self.index is None else f"Sample {self.index:,} of {self.samples:,}: {place}"


def _sample_index(data: View, episode: str, step: int) -> int:
    """Return the number of a step among all of the dataset's. A negative step counts from the episode's end."""
    ids = data.ids
    if episode not in ids:
        raise unknown_name("episode", episode, ids, data.path)
    position = ids.index(episode)
    if not -(steps := len(data[position])) <= step < steps:
        raise IndexError(f"Episode {episode} has {counted(steps, 'step')}, counted from 0, so it has no step {step}.")
    return starts_of(data.lengths).item(position) + step % steps


def one_sample(
    data: View,
    recipe: Recipe | None = None,
    index: int | None = None,
    *,
    episode: str | None = None,
    step: int = 0,
    epoch: int = 0,
    seed: int = 0,
) -> Sample:
    """Make the sample with this index, or at this step of an episode, or else the first one that has the fields.

    With no recipe, the starter windows are used. Augmentations are those that a `Loader` with this seed draws in this
    epoch. The other episodes of a large remote dataset are indexed only if the sample's number matters.
    """
    is_random = recipe is not None and (bound_of(recipe).uses_goal or bound_of(recipe).pipeline.is_random)
    if is_alone := data.declared is not None and index is None and not is_random:
        data = data.first() if episode is None else data.select([episode])
    data = with_rewrites(data, bound_of(recipe).fields if recipe else ())
    starts = starts_of(data.lengths)
    if episode is not None:
        index = _sample_index(data, episode, step)
    if index is None:
        keys = starter_fields(data) if recipe is None else bound_of(recipe).fields.keys() & data.fields.keys()
        index = starts.item(next(iter(whole_episodes(data, keys)), 0))
    index = checked_position(index, starts.item(-1), "sample")
    position = int(starts.searchsorted(index, side="right")) - 1
    with warnings.catch_warnings():
        # Mixed splits matter only to training.
        warnings.filterwarnings("ignore", "These samples span the splits", DataWarning)
        samples = Samples(data, recipe or starter_sample(data.select([position])))
    samples.set_epoch(epoch, seed)
    values = samples[index]
    entries = [_entry(key, values, samples.recipe) for key in reader_of(samples).recipe.schema]
    found = Sample(index, len(samples), *samples.locate(index), len(data[position]), entries)
    return replace(found, index=None, samples=None) if is_alone else found


def finite_range(values: np.ndarray) -> tuple[Any, Any] | tuple[None, None]:
    finite = values[np.isfinite(values)]
    return (finite.min().item(), finite.max().item()) if finite.size else (None, None)


def number_text(value: float) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def starter_sample(episode: View) -> dict[str, Window]:
    keys = starter_fields(episode)
    if not keys:
        raise DataError(f"No field of episode {episode[0].id} in {episode.path} is complete. Choose another episode.")
    if TASK not in keys and whole_episodes(episode, [TASK]):
        keys.append(TASK)
    return starter_windows(episode, keys)


def _entry(key: str, sample: Batch, recipe: Recipe) -> Entry:
    spec, frames = bound_of(recipe).schema[key], None
    values = np.asarray(sample[key], spec.field.dtype if spec.field.kind == "text" else None)
    if spec.field.is_picture:
        frames = _channels_last(key, values, recipe) if spec.channels_first else values
        one_frame = frames.shape[len(spec.time) :]
        frames = frames.reshape(-1, *(*one_frame, 1)[:3])
    is_pad = sample.get(key + PAD_SUFFIX) if spec.time else None
    return Entry(key, spec, values, is_pad, sample[key + FILLER_SUFFIX] if spec.has_filler_mask else None, frames)


def _channels_last(key: str, values: np.ndarray, recipe: Recipe) -> np.ndarray:
    (restored,) = recipe.invert({key: values}).values()  # perhaps under an earlier name
    # The zeros that a mix adds for a missing camera went through no ToFloat that could be undone.
    return np.moveaxis(values, -3, -1) if np.may_share_memory(restored, values) else restored
