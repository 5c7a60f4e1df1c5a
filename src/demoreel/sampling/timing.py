"""Find out how a dataset's steps lie in time."""

from typing import NamedTuple

import numpy as np

from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.sampling.clocks import FixedRate, Timestamps, Timing


class Pace(NamedTuple):
    """What a recipe keeps of its data's timing."""

    fps: float | None
    is_even: bool = True

    @classmethod
    def of(cls, timing: Timing, declared_fps: float | None) -> "Pace":
        if not timing.period or (declared_fps and abs(declared_fps * timing.period - 1) < 1e-3):
            return cls(declared_fps, timing.is_even)
        return cls(1 / timing.period, timing.is_even)

    def differs_from(self, other: "Pace") -> bool:
        """Whether both rates are known, and are further apart than two measurements of one rate would be."""
        return bool(self.fps and other.fps and abs(self.fps / other.fps - 1) > 0.05)


def timing_of(data: View) -> Timing:
    """Recorded timestamps if there are any, else the rate."""
    source = data.source
    if source.time_key is None:
        if source.fps is None:
            raise ValueError(f"{data.path} has neither timestamps nor a rate. Open it with fps=, or count in steps.")
        return FixedRate(1 / source.fps)
    episodes = [np.empty(0)] * len(source.ids)
    for number, episode in zip(data.episodes.tolist(), data, strict=True):
        times = episodes[number] = np.asarray(episode.timestamps)
        if (wrong := ~np.isfinite(times) | (np.diff(times, prepend=-np.inf) < 0)).any():
            step = wrong.argmax()
            raise DataError(
                f"{data.path}: {source.time_key!r} of episode {episode.id} runs backwards or is not a number at "
                f"step {step} ({times[step]}). Leave the episode out with select, or count in steps."
            )
    return Timestamps.of(episodes)
