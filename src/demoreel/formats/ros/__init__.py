"""ROS 1 bags, ROS 2 bags (SQLite or MCAP) and plain MCAP files. A bag is an episode, and a folder of them a dataset."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from demoreel.formats.options import FlagOption, Option
from demoreel.storage.locations import Location

if TYPE_CHECKING:  # the command line reads the options before it needs NumPy
    from demoreel.dataset.source import OpenOptions, Source

DESCRIPTION = "ROS bags"
VERIFIED_BY_READING = FIELDS_MAY_DIFFER = ABSENT_FRAMES_ARE_DROPPED = FILES_STAND_ALONE = SORTED_JOINTS_IN_V1 = True
LOG_SUFFIX = "-wal"  # of the log beside a SQLite bag
COMPANION_SUFFIXES = (LOG_SUFFIX,)


class _Tolerances(dict[str, float]):
    """Seconds for each topic, in a form that can be hashed. It is never changed once made."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __str__(self) -> str:
        """Return the text that the flag takes."""
        return ",".join(f"{topic}={seconds}" for topic, seconds in self.items())


def _check_tolerance(value: Any) -> Any:
    if isinstance(value, Mapping):
        value = _Tolerances(sorted((topic, float(seconds)) for topic, seconds in value.items()))
    for seconds in value.values() if isinstance(value, Mapping) else [value]:
        if not 0 <= seconds < math.inf:
            raise ValueError(f"align_tolerance must be a finite number of seconds, not {seconds!r}.")
    return value


def _parse_tolerance(text: str) -> float | dict[str, float]:
    """A number without a topic is for all the other topics."""
    pairs = [part.rpartition("=") for part in text.split(",")]
    try:
        found = _Tolerances({topic or "*": float(seconds) for topic, _, seconds in pairs})
    except ValueError:
        raise ValueError(f"--align-tolerance takes SECONDS or TOPIC=SECONDS, not {text!r}.") from None
    return found["*"] if list(found) == ["*"] else found


OPTIONS = {
    "align_to": FlagOption(
        str,
        "ROS: the topic whose messages are the steps.",
        flag="--align-to",
        metavar="TOPIC",
        advice="For a rate, give fps.",
    ),
    "align_by": FlagOption(
        str,
        "ROS: hold (the default), nearest or interpolate.",
        choices=("hold", "nearest", "interpolate"),
        flag="--align-by",
        metavar="METHOD",
    ),
    "align_tolerance": FlagOption(
        float,
        "ROS: past this, a message is stale. Repeatable.",
        flag="--align-tolerance",
        metavar="[TOPIC=]SECONDS",
        parse=_parse_tolerance,
        convert=_check_tolerance,
    ),
    "base_frame": Option(str, "ROS: the frame in which the poses from /tf are given. By default, the tree's root."),
}


def recognizes(path: Location) -> bool:
    from demoreel.formats.ros import files

    return files.recognizes(path)


def read(path: Location, options: "OpenOptions") -> "Source":
    from demoreel.formats.ros.reader import read_bags

    return read_bags(path, options)


def environment() -> list[str]:
    from demoreel.formats.ros.index import REVISION

    return [f"ROS reader {REVISION}"]
