"""Tell which dimensions of several vectors are the same thing, from their names and their meanings.

A name with a number in it, such as `motor_0` or `panda_joint3`, only counts. It tells the order among its like, but it
does not tell that two dimensions differ.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from demoreel.dataset.field import AXES, Dimension, Field, are_incompatible, holds_rotation, rotation_width
from demoreel.dataset.guesses import is_named_pose
from demoreel.storage.files import natural_key

_NUMBER = re.compile(r"\d+")
_BETWEEN_WORDS = re.compile(r"[_./ -]+")


@dataclass(frozen=True)
class Component:
    """What is known of one dimension of a vector.

    Attributes:
        name: Its name, or "". A name that counts is given as its stem and its rank among those with that stem.
        meaning: Its motion, part and gripper convention.
        unit: That of its field. A gripper's convention takes the place of one.
        in_rotation: For a dimension of a rotation, its place in that rotation and the rotation's width.
        fellows: The names, other than those that count, of its vector's dimensions that have the same part.
        was_delta: A function made it from an action of deltas, so that its meaning is lost but likely the same.
        seems_pose: Its part is not known, but a name or the values that it was made from speak of an end effector.
    """

    name: str | tuple[str, int]
    meaning: Dimension
    unit: str | None
    in_rotation: tuple[int, int] | None
    fellows: frozenset[str]
    was_delta: bool = False
    seems_pose: bool = False

    def differs_from(self, other: "Component") -> bool:
        """Tell whether the two cannot share a column: they are different things, or differ in convention."""
        return (
            self.means_other_than(other)
            or self._is_named_other_than(other)
            or self._is_pose_unlike(other)
            or other._is_pose_unlike(self)
        )

    def means_other_than(self, other: "Component") -> bool:
        if are_incompatible(self.meaning, other.meaning) or len({self.unit, other.unit} - {None}) > 1:
            return True
        if self.in_rotation and other.in_rotation:
            is_named_alike = bool(self.name) and self.name == other.name
            (place, width), (other_place, other_width) = self.in_rotation, other.in_rotation
            return width != other_width or (place != other_place and not is_named_alike)
        return len({self.meaning.part, other.meaning.part} - {None}) > 1

    def _is_pose_unlike(self, other: "Component") -> bool:
        """Most vectors of unknown meaning hold joints, so a part of a pose needs a sign that the other is one too."""
        if self.name == other.name and self.name in self.fellows:
            return False
        if is_of_pose(self.meaning) and self.meaning.motion == "delta":
            return not (other.meaning.motion == "delta" or other.was_delta)
        is_pose = is_of_pose(self.meaning) or self.seems_pose
        return is_pose and other.meaning.part in (None, "joint") and not other.seems_pose

    def _is_named_other_than(self, other: "Component") -> bool:
        """Two robots call their joints differently, which is no difference unless they have names in common."""
        if self.name == other.name or self.name not in self.fellows or other.name not in other.fellows:
            return False
        is_one_part = self.meaning.part == other.meaning.part and self.meaning.part not in (None, "rotation", "other")
        return not is_one_part or not self.fellows.isdisjoint(other.fellows)


def components_of(field: Field, was_delta: bool = False, was_pose: bool = False) -> tuple[Component, ...]:
    """Describe each dimension of a vector or a single number. An empty name is no name."""
    width = field.shape[-1] if field.shape else 1
    names = field.names if field.names and len(field.names) == width else ("",) * width
    meanings = field.dimensions or (Dimension(),) * width
    fellows: dict[str | None, set[str]] = {meaning.part: set() for meaning in meanings}
    for name, meaning in zip(names, meanings, strict=True):
        if name and not _NUMBER.search(name):
            fellows[meaning.part].add(name)
    shared = {part: frozenset(own) for part, own in fellows.items()}
    in_rotation: list[tuple[int, int] | None] = []
    for _, run in groupby(meanings, lambda meaning: meaning.part):
        first, *rest = run
        size = rotation_width(first.part) or len(rest) + 1
        in_rotation += [(place % size, size) if holds_rotation(first) else None for place in range(len(rest) + 1)]
    components = []
    for name, rank, meaning, place in zip(names, _ranked(names), meanings, in_rotation, strict=True):
        unit = field.unit if meaning.closed is None else None
        seems_pose = meaning.part is None and (was_pose or is_named_pose(name))
        components.append(Component(rank, meaning, unit, place, shared[meaning.part], was_delta, seems_pose))
    return tuple(components)


def is_of_pose(dimension: Dimension) -> bool:
    """Tell whether a dimension is known to be part of a translation or a rotation."""
    return dimension.part in AXES or holds_rotation(dimension)


def align_columns(vectors: Sequence[Sequence[Component]]) -> list[list[int]]:
    """Give each dimension of each vector a column that holds nothing which is known to differ from it.

    The widest vector keeps its order. A dimension of another goes to the column of its name, or else to the next one of
    its part, or else stays where it is. Failing all that, it gets a new column.
    """
    columns: list[list[tuple[int, Component]]] = []  # what each holds, with the place that it has in its own vector
    found: dict[tuple[Component, ...], list[int]] = {}
    for vector in sorted(dict.fromkeys(map(tuple, vectors)), key=len, reverse=True):
        found[vector] = _places(vector, columns)
        columns += [[] for _ in range(len(columns), max(found[vector], default=0) + 1)]
        for own, (column, component) in enumerate(zip(found[vector], vector, strict=True)):
            columns[column].append((own, component))
    return [found[tuple(vector)] for vector in vectors]


def match_names(names: Sequence[str], others: Sequence[str]) -> list[int | None]:
    """Find where each of `names` is among `others`, or None. A prefix or suffix that a whole list has is ignored."""
    pairings = []
    for own, theirs in ((names, others), (_without_affixes(names), _without_affixes(others))):
        places = {name: place for place, name in enumerate(theirs) if name and theirs.count(name) == 1}
        pairings.append([places.get(name) if own.count(name) == 1 else None for name in own])
    return min(pairings, key=lambda places: places.count(None))


def _places(vector: Sequence[Component], columns: list[list[tuple[int, Component]]]) -> list[int]:
    places: dict[int, int] = {}
    free = set(range(len(columns)))

    def take(own: int, candidates: Sequence[int]) -> None:
        for column in () if own in places else candidates:
            if column in free and not any(vector[own].differs_from(held) for _, held in columns[column]):
                places[own] = column
                free.remove(column)
                return

    by_name: dict[object, list[int]] = {}
    by_part: dict[object, list[int]] = {}
    by_place: dict[int, list[int]] = {}
    for column, holds in enumerate(columns):
        for place, held in holds:
            by_name.setdefault(held.name, []).append(column)
            by_part.setdefault(_kind(held), []).append(column)
            by_place.setdefault(place, []).append(column)
    for own, component in enumerate(vector):
        if component.name:
            take(own, by_name.get(component.name, []))
    last = -1
    for own, component in enumerate(vector):
        if component.meaning.part:  # onward from the dimension before, so that a second arm follows the first's gripper
            alike = by_part.get(_kind(component), [])
            take(own, [*(column for column in alike if column > last), *alike])
        last = places.get(own, last)
    for own in range(len(vector)):
        take(own, [own, *by_place.get(own, [])])
    for own, component in enumerate(vector):
        if not component.name and not any(component.meaning) and own not in free:  # one of its own has taken its place
            take(own, sorted(free))
    new = iter(range(len(columns), len(columns) + len(vector)))
    return [places[own] if own in places else next(new) for own in range(len(vector))]


def _kind(component: Component) -> str | None:
    return "rotation" if component.in_rotation else component.meaning.part


def _ranked(names: Sequence[str]) -> list[str | tuple[str, int]]:
    """Replace the numbers in names by their ranks, so that `j0` to `j5` are the same joints as `j1` to `j6`."""
    ranks: dict[str, tuple[str, int]] = {}
    counts: dict[str, int] = {}
    for name in sorted(set(filter(_NUMBER.search, names)), key=natural_key):
        stem = _NUMBER.sub("0", name)
        ranks[name] = stem, counts.get(stem, 0)
        counts[stem] = counts.get(stem, 0) + 1
    return [ranks.get(name, name) for name in names]


def _without_affixes(names: Sequence[str]) -> list[str]:
    """Strip the words that all names begin or end with: "leader_a.pos" and "leader_b.pos" become "a" and "b"."""
    words = [_BETWEEN_WORDS.split(name) if name else [] for name in names]
    for end in (0, -1):
        while all(len(own) != 1 for own in words) and len({own[end] for own in words if own}) == 1:
            words = [own[1:] if end == 0 else own[:-1] for own in words]
    return ["_".join(own) for own in words]
