"""Refuse a window whose rate the data cannot truly give."""

from collections.abc import Callable

import numpy as np

from demoreel.dataset.field import Field
from demoreel.dataset.step_fields import delta_actions
from demoreel.dataset.view import View
from demoreel.sampling.clocks import Timing
from demoreel.sampling.window import Window

_SLACK = 0.02  # of a rate that was measured, or that is 29.97 and called 30


def require_recorded(window: Window, timing: Timing) -> None:
    """Above the data's rate, slots would repeat steps as if time had passed."""
    if window.rate is not None and timing.period and window.rate / window.stride > (1 + _SLACK) * timing.rate:
        raise ValueError(
            f"rate={window.rate:g} is above the data's {timing.rate:.4g} steps per second, so it would need values "
            "that were never recorded. Choose a lower rate."
        )


def require_no_skipped_deltas(window: Window, data: View, timing: Callable[[], Timing]) -> None:
    """A slower window of deltas would hold only a part of the motion. Offsets that skip steps are taken as meant."""
    slots, rate = window._slots, window.rate or window.hop_rate
    if slots.size < 2:
        return
    if window.seconds is not None and (closest := np.diff(np.unique(slots))).size:
        rate = 1 / closest.min()
    if rate is None and window.stride == 1:
        return
    steps = window.stride * (1 if rate is None or not timing().period else timing().rate / rate)
    if steps > 1 + _SLACK and window.field in delta_actions(data):
        lower = f"{fps / window.stride:.4g}" if (fps := rate or data.fps) else "FPS"
        raise ValueError(
            f"{window.field!r} holds deltas, and one in {steps:.3g} steps would give only that share of the motion. "
            f"Read every step{' with stride=1' * (rate is None)}, or use data.edit(resample={lower}), which adds them "
            "up. If you do mean single steps, give them as offsets."
        )


def require_no_blended_rotations(window: Window, field: Field) -> None:
    """A straight line between the numbers of two orientations is no turn, and is far off where they wrap."""
    forms = [one.part for one in field.dimensions or () if one.is_rotation and one.motion not in ("delta", "velocity")]
    if forms and window.latency % 1 and window.rotation is None:
        raise ValueError(
            f"{window.field!r} holds a rotation ({forms[0]}), which cannot be interpolated number by number. "
            "Give a whole latency, or for a field that is only a rotation, its form as rotation=."
        )
