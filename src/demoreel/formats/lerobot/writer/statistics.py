"""Statistics of what is written, in the shapes that LeRobot expects."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from demoreel.formats.lerobot.writer.features import Feature
from demoreel.output.parts import Receipt
from demoreel.transforms.statistics import MOST_DIMENSIONS, QUANTILES, arrays_of, measure

Entry = dict[str, Any]
_NAMES = ("min", "max", "mean", "std", *QUANTILES)
_LEVELS = 256
_VALUES_HELD = 1 << 20


class ColourHistogram:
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
        """Return, as JSON, the counts of all frames, and under "episodes" the statistics of each episode."""
        return {"counts": self._total.tolist(), "episodes": self._episodes}


def merge_colours(receipts: Sequence[Receipt]) -> Entry:
    """Return the statistics of all the frames that several `ColourHistogram` have counted."""
    counts = np.sum([receipt["counts"] for receipt in receipts], axis=0)
    return _of_counts(counts, sum(episode["count"][0] for receipt in receipts for episode in receipt["episodes"]))


def value_statistics(blocks: Callable[[], Iterator[np.ndarray]], shape: tuple[int, ...], count: int) -> Entry:
    """Return the statistics of `count` steps of this shape. `blocks` yields their values, each time it is called."""
    found = arrays_of(measure(blocks, shape, held=_VALUES_HELD))
    return {name: found[name].tolist() for name in _NAMES} | {"count": [count]}


def counts_colours(feature: Feature) -> bool:
    """Tell whether a feature is measured by `ColourHistogram`."""
    return feature.storage != "values" and feature.field.dtype == np.uint8


def is_measured(feature: Feature) -> bool:
    if feature.storage in ("image", "video"):
        return True
    # LeRobot refuses statistics under a name with "image" in it unless they are shaped like a camera's.
    field = feature.field
    return field.kind != "text" and math.prod(field.shape) <= MOST_DIMENSIONS and "image" not in feature.name


def _of_counts(counts: np.ndarray, frames: int) -> Entry:
    """Return statistics on a scale of 0 to 1. Quantiles follow NumPy's linear rule, as those of numbers do."""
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
