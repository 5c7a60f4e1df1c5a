"""What a tree is made of, and which siblings count as repeats of each other."""

import re
from dataclasses import dataclass, field
from typing import Literal

from demoreel.formats.outline import Item
from demoreel.storage.folders import natural_key

_NUMBERED = re.compile(r"(.*?)[0-9]+(\.[A-Za-z][A-Za-z0-9]*)?", re.DOTALL)
_DUPLICATE = re.compile(r"(timestep_)[0-9]+_dup[0-9]*")
_STEP_STEM = re.compile(r"(time_?)?step[_-]?|frame[_-]?", re.IGNORECASE)
_EPISODE_STEM = re.compile(r"((episode|ep|demo|traj|trajectory|scene|run|trial|rollout)[_-]?)?", re.IGNORECASE)
# Other numbered names, such as `camera_0` and `camera_1`, are different things, unless there are many.
_MANY = 17


@dataclass
class Repeats:
    """The siblings for which one node stands."""

    pattern: str
    count: int  # with the one shown
    first: str
    last: str
    duplicates: list[str]  # `timestep_M_dupK` groups, which are not counted


@dataclass
class Node:
    name: str
    kind: str
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    preview: str | None = None
    link: str | None = None
    problem: str | None = None
    same_as: str | None = None  # the path at which this group is already shown
    attributes: dict[str, str] = field(default_factory=dict)
    children: list["Node"] = field(default_factory=list)
    unlisted: int = 0  # members below the depth asked for
    repeats: Repeats | None = None


@dataclass
class Family:
    """Siblings that repeat one thing, or else a single member."""

    pattern: str
    names: list[str]
    of: Literal["episodes", "steps", "other", None] = None
    duplicates: list[str] = field(default_factory=list)


def families(group: Item) -> list[Family]:
    return [Family("episode", group.members(), "episodes")] if group.holds_episodes else gathered(group.members())


def gathered(names: list[str]) -> list[Family]:
    """Siblings in natural order, with repeats together."""
    found: dict[str, Family] = {}
    singles, duplicates = [], []
    for name in sorted(names, key=natural_key):
        if match := _DUPLICATE.fullmatch(name):
            duplicates.append((f"{match[1]}N", name))
        elif match := _NUMBERED.fullmatch(name):
            pattern = f"{match[1]}N{match[2] or ''}"
            if pattern not in found:
                found[pattern] = _family(pattern, match[1])
            found[pattern].names.append(name)
        else:
            singles.append(name)
    for pattern, name in duplicates:
        (found[pattern].duplicates if pattern in found else singles).append(name)
    repeated = []
    for family in found.values():
        if family.of != "other" or len(family.names) >= _MANY:
            repeated.append(family)
        else:
            singles += family.names
    return sorted(repeated + [Family(name, [name]) for name in singles], key=lambda one: natural_key(one.names[0]))


def _family(pattern: str, stem: str) -> Family:
    if _STEP_STEM.fullmatch(stem):
        return Family(pattern, [], "steps")
    return Family(pattern, [], "episodes" if _EPISODE_STEM.fullmatch(stem) else "other")
