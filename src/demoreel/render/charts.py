"""An episode's numbers as lines, ready for any pen."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import numpy as np

from demoreel.dataset.column import runs
from demoreel.dataset.episode import EpisodeView
from demoreel.dataset.view import View
from demoreel.render.display import is_drawable
from demoreel.render.histograms import dimension_labels
from demoreel.tools.sample import finite_range
from demoreel.tools.starter import starter_fields

# Of middle lightness, so that they show on white and on black.
COLOURS = ("#3b82f6", "#ea580c", "#16a34a", "#c026d3", "#ca9a04", "#0ea5b7", "#e11d48", "#7c8594")


@dataclass(frozen=True)
class Chart:
    """As many dimensions of a field as there are colours, on one scale."""

    title: str
    labels: list[str]
    values: np.ndarray  # [steps, dimensions]

    @cached_property
    def range(self) -> tuple[float, float] | tuple[None, None]:
        return finite_range(self.values)

    def lines(self, dimension: int, columns: int) -> list[np.ndarray]:
        """Each unbroken stretch, as points (across, down) from 0 to 1.

        Where several steps share one of the `columns`, their lowest and highest are drawn, so that no spike is lost.
        """
        low, high = self.range
        if low is None or high is None:
            return []
        values = self.values[:, dimension].astype(np.float64)
        values[~np.isfinite(values)] = np.nan
        steps = np.arange(len(values))
        if len(values) > 2 * columns:
            firsts = np.linspace(0, len(values), columns, endpoint=False, dtype=np.int64)
            ends = np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)
            steps, values = firsts.repeat(2), np.stack(ends, axis=1).ravel()
        half_span = high / 2 - low / 2  # the whole may overflow
        down = (high / 2 - values / 2) / half_span if half_span else np.where(np.isnan(values), np.nan, 0.5)
        points, is_hole = np.stack([steps / max(1, len(self.values) - 1), down], axis=1), np.isnan(values)
        return [points[start:stop] for start, stop in runs(is_hole) if not is_hole[start]]


def curve_keys(one_episode: View) -> list[str]:
    """The state and the actions. Broken actions are among them, so that their absence is explained."""
    drawable = [key for key, field in one_episode.fields.items() if is_drawable(field)]
    keys = [key for key in starter_fields(one_episode) if key in drawable]
    return list(dict.fromkeys([*keys, *(key for key in one_episode.roles.action if key in drawable)]))


def charts_of(episode: EpisodeView, values: Mapping[str, np.ndarray]) -> list[Chart]:
    """Wide fields take turns, so that the same joints of a state and an action are next to each other."""
    parts = [_parts(key, dimension_labels(episode.source.column(key).field), own) for key, own in values.items()]
    return [chart for turn in zip_longest(*parts) for chart in turn if chart is not None]


def _parts(key: str, labels: list[str], values: np.ndarray) -> list[Chart]:
    spans = [slice(first, first + len(COLOURS)) for first in range(0, len(labels), len(COLOURS))]
    return [
        Chart(key if len(spans) == 1 else f"{key} ({number} of {len(spans)})", labels[span], values[:, span])
        for number, span in enumerate(spans, 1)
    ]
