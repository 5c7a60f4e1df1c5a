"""Statistics of what is written, in the shapes that LeRobot expects."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from demoreel.formats.lerobot.writer.features import Feature
from demoreel.formats.lerobot.writer.steps import Steps
from demoreel.output.parts import Receipt
from demoreel.transforms.statistics import MOST_DIMENSIONS, QUANTILES, arrays_of, measure

Entry = dict[str, Any]
_NAMES = ("min", "max", "mean", "std", *QUANTILES)
_LEVELS = 256
_SAMPLED_FRAMES = 32  # of an episode, where frames would be decoded or sorted only to be measured
_VALUES_HELD = 1 << 20


class Colours:
    """Counts the levels of 8-bit frames as they pass, which gives exact statistics in little memory."""

    def __init__(self, channels: int) -> None:
        self._counts = np.zeros((channels, _LEVELS), np.int64)
        self._total, self._frames = self._counts.copy(), 0
        self._episodes: list[Entry] = []

    def add(self, frames: np.ndarray) -> None:
        from PIL import Image  # several times faster than NumPy at this

        tall = np.ascontiguousarray(frames).reshape(-1, *frames.shape[2:])
        image = Image.fromarray(tall[..., 0] if len(self._counts) == 1 else tall)
        self._counts += np.reshape(image.histogram(), self._counts.shape)
        self._frames += len(frames)

    def end_episode(self) -> None:
        self._episodes.append(_of_counts(self._counts, self._frames))
        self._total += self._counts
        self._counts[:], self._frames = 0, 0

    def receipt(self) -> Receipt:
        return {"counts": self._total.tolist(), "episodes": self._episodes}


class Statistics:
    """`receipts` has, for each feature that `counts_colours`, the receipts of its `Colours` in order."""

    def __init__(self, steps: Steps, receipts: dict[str, list[Receipt]]) -> None:
        self._steps, self._receipts = steps, receipts
        self._features = [feature for feature in steps.features if _is_measured(feature)]
        self._colours = {name: [one for part in own for one in part["episodes"]] for name, own in receipts.items()}

    def of_episode(self, episode: int) -> dict[str, Entry]:
        return {
            one.name: self._colours[one.name][episode] if counts_colours(one) else self._of_values(one, [episode])
            for one in self._features
        }

    def of_all(self) -> dict[str, Entry]:
        episodes = range(len(self._steps.lengths))
        return {
            one.name: self._of_all_colours(one.name) if counts_colours(one) else self._of_values(one, episodes)
            for one in self._features
        }

    def _of_all_colours(self, name: str) -> Entry:
        counts = sum(np.array(part["counts"]) for part in self._receipts[name])
        return _of_counts(np.asarray(counts), sum(episode["count"][0] for episode in self._colours[name]))

    def _of_values(self, feature: Feature, episodes: Sequence[int]) -> Entry:
        steps, is_depth = self._steps, feature.storage != "values"

        def blocks() -> Iterator[np.ndarray]:
            for episode in episodes:
                if is_depth:
                    yield from (frame.reshape(-1) for frame in sampled_frames(steps, feature, episode))
                else:
                    yield from steps.pieces(feature, episode)

        shape = (1, 1, 1) if is_depth else feature.field.shape or (1,)
        found = arrays_of(measure(blocks, shape, held=_VALUES_HELD))
        count = sum(min(steps.lengths[one], _SAMPLED_FRAMES) if is_depth else steps.lengths[one] for one in episodes)
        return {name: found[name].tolist() for name in _NAMES} | {"count": [count]}


def counts_colours(feature: Feature) -> bool:
    return feature.storage != "values" and feature.field.dtype == np.uint8


def sampled_frames(steps: Steps, feature: Feature, episode: int) -> Iterator[np.ndarray]:
    rows = steps.request.rows(feature.source, episode)
    chosen = np.linspace(0, len(rows) - 1, min(len(rows), _SAMPLED_FRAMES)).round().astype(np.int64)
    return steps.request.column(feature.source).each(rows[chosen])


def _is_measured(feature: Feature) -> bool:
    if feature.storage in ("image", "video"):
        return True
    # LeRobot refuses statistics under a name with "image" in it unless they are shaped like a camera's.
    field = feature.field
    return field.kind != "text" and math.prod(field.shape) <= MOST_DIMENSIONS and "image" not in feature.name


def _of_counts(counts: np.ndarray, frames: int) -> Entry:
    """On a scale of 0 to 1. Quantiles follow NumPy's linear rule, as those of numbers do."""
    levels, pixels = np.arange(_LEVELS), int(counts[0].sum())
    mean = counts @ levels / pixels
    std = np.sqrt((counts * (levels - mean[:, None]) ** 2).sum(axis=1) / pixels)
    positions = np.array([0, 1, *QUANTILES.values()]) * (pixels - 1)
    below, above = (
        np.array([ends.searchsorted(ranks, side="right") for ends in counts.cumsum(axis=1)]).T
        for ranks in (np.floor(positions), np.ceil(positions))
    )
    least, most, *quantiles = below + (above - below) * (positions % 1)[:, None]
    found = zip(_NAMES, (least, most, mean, std, *quantiles), strict=True)
    return {name: (values / (_LEVELS - 1)).reshape(-1, 1, 1).tolist() for name, values in found} | {"count": [frames]}
