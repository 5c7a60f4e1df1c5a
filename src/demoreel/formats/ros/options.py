"""The options that say how a bag's messages become steps."""

import math
from collections.abc import Mapping
from typing import Any

from demoreel.formats.options import Option

_REFUSAL = "align_to=..., align_by=... and align_tolerance=... are for ROS bags, and {root} is {format}."


class Tolerances(dict[str, float]):
    """Seconds for each topic, in a form that can be hashed. It is never changed once made."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __str__(self) -> str:
        """As the command line takes it."""
        return ",".join(f"{topic}={seconds}" for topic, seconds in self.items())


def _topic(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"align_to names a topic, not {value!r}. For a rate, give fps.")
    return value


def _method(value: object) -> object:
    if value not in ("hold", "nearest", "interpolate"):
        raise ValueError(f"align_by must be 'hold', 'nearest' or 'interpolate', not {value!r}.")
    return value


def _tolerance(value: Any) -> object:
    if isinstance(value, Mapping):
        value = Tolerances(sorted((topic, float(seconds)) for topic, seconds in value.items()))
    for seconds in value.values() if isinstance(value, Mapping) else [value]:
        if not 0 <= seconds < math.inf:
            raise ValueError(f"align_tolerance must be a finite number of seconds, not {seconds!r}.")
    return value


def _parse_tolerances(given: list[str]) -> float | dict[str, float]:
    """The value of `align_tolerance` from its flags. A number without a topic is for all other topics."""
    pairs = [part.rpartition("=") for part in ",".join(given).split(",")]
    try:
        found = Tolerances({topic or "*": float(seconds) for topic, _, seconds in pairs})
    except ValueError:
        raise ValueError(f"--align-tolerance takes SECONDS or TOPIC=SECONDS, not {','.join(given)!r}.") from None
    return found["*"] if list(found) == ["*"] else found


_TO, _BY = "ROS: the topic whose messages are the steps.", "ROS: hold (the default), nearest or interpolate."
OPTIONS = (
    Option("align_to", "TOPIC", _TO, flag="--align-to", check=_topic, refusal=_REFUSAL),
    Option("align_by", "METHOD", _BY, flag="--align-by", check=_method, refusal=_REFUSAL),
    Option(
        "align_tolerance",
        "[TOPIC=]SECONDS",
        "ROS: past this, a message is stale. Repeatable.",
        flag="--align-tolerance",
        type=list[str] | None,
        parse=_parse_tolerances,
        check=_tolerance,
        refusal=_REFUSAL,
    ),
)
