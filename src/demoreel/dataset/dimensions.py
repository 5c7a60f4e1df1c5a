"""What each dimension of a vector means, and the short notation in which people and files state it.

The notation is a list of phrases, as in "delta xyz, delta rotvec, position gripper closed=1 open=-1". A phrase has a
count, a motion, a part and a gripper's two values, any of which may be left out.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

MOTIONS = ("position", "delta", "velocity", "relative")
AXES = ("x", "y", "z")
_PARTS = ("joint", *AXES, "rotation", "gripper", "other")
# Lower-case Euler axes stay fixed and upper-case ones turn with the body, as in SciPy. Angles are radians.
_ROTATION_WIDTHS = {"quat_xyzw": 4, "quat_wxyz": 4, "rotvec": 3, "matrix": 9, "6d": 6, "6d_columns": 6}
_EULER = re.compile(r"euler_(?!.*(.)\1)([xyz]{3}|[XYZ]{3})")
_UNKNOWN = "unknown"
_MOST_DIMENSIONS = 1 << 20


class Dimension(NamedTuple):
    """The meaning of one dimension. Whatever is not known is None.

    Attributes:
        motion: "position" for an absolute value or target, "delta" for a change in one step, "velocity", or
            "relative" for a target that is measured from a sample's state.
        part: "joint", an axis of a translation ("x", "y", "z"), "gripper" or "other". A dimension of a rotation has the
            name of its form, such as "quat_xyzw", or "rotation" if the form or the scale is not known.
        closed: The value that shuts a gripper.
        open: The value that opens it.
    """

    motion: str | None = None
    part: str | None = None
    closed: float | None = None
    open: float | None = None

    @property
    def is_rotation(self) -> bool:
        return self.part == "rotation" or rotation_width(self.part) is not None

    def completed_by(self, other: "Dimension") -> "Dimension":
        """This meaning, with the other's facts where it has none."""
        return Dimension._make(theirs if own is None else own for own, theirs in zip(self, other, strict=True))

    def contradicts(self, other: "Dimension") -> bool:
        """Whether values of the two cannot be mixed: they differ in motion, form of rotation or gripper convention."""
        own, theirs = (one if rotation_width(one.part) else one._replace(part=None) for one in (self, other))
        return own.completed_by(theirs) != theirs.completed_by(own)


Dimensions = tuple[Dimension, ...]


def rotation_width(form: object) -> int | None:
    """How many numbers a form of rotation takes, or None if it is no such form."""
    if not isinstance(form, str):
        return None
    return 3 if _EULER.fullmatch(form) else _ROTATION_WIDTHS.get(form)


def parse_dimensions(text: str) -> Dimensions:
    """Read the notation. Raises ValueError for a word that it does not have."""
    return tuple(dimension for phrase in text.split(",") for dimension in _parse_phrase(phrase.strip()))


def format_dimensions(dimensions: Sequence[Dimension]) -> str:
    """Write the notation, which `parse_dimensions` reads back. A rotation that is cut in two loses its form."""
    text = ", ".join(_phrases(dimensions))
    return re.sub(r"(?:^|(?<=, ))((?:[a-z]+ )?)x, \1y, \1z(?=,|$)", r"\1xyz", text)


def _parse_phrase(phrase: str) -> list[Dimension]:
    words = phrase.split()
    count = int(words.pop(0)) if words and words[0].isdecimal() else 1
    motion = words.pop(0) if words and words[0] in MOTIONS else None
    part = words.pop(0) if words and "=" not in words[0] else _UNKNOWN
    parts: Sequence[str | None]
    if width := rotation_width(part):
        parts = [part] * width
    elif part.removesuffix("s") in _PARTS:
        parts = [part.removesuffix("s")]
    elif part in ("xyz", _UNKNOWN) and phrase:
        parts = AXES if part == "xyz" else [None]
    else:
        raise ValueError(
            f"{phrase!r} is not a phrase such as '6 position joints' or 'delta xyz'. After a count and a motion "
            f"({', '.join(MOTIONS)}) comes one of: {', '.join(_PARTS)}, xyz, {_UNKNOWN}, or a form of rotation "
            f"({', '.join(_ROTATION_WIDTHS)}, euler_xyz)."
        )
    if not 0 < count <= _MOST_DIMENSIONS:
        raise ValueError(f"The count in {phrase!r} must be from 1 to {_MOST_DIMENSIONS:,}.")
    closed, opened = _gripper_values(phrase, words, parts == ["gripper"])
    return [Dimension(motion, one, closed, opened) for one in parts] * count


def _gripper_values(phrase: str, words: list[str], is_gripper: bool) -> tuple[float | None, float | None]:
    if not words:
        return None, None
    mistake = f"{phrase!r} has words left over. Only a gripper takes more, as in 'gripper closed=1 open=-1'."
    try:
        values = {name: float(value) for name, _, value in (word.partition("=") for word in words)}
    except ValueError:
        raise ValueError(mistake) from None
    if not is_gripper or set(values) != {"closed", "open"} or not all(map(math.isfinite, values.values())):
        raise ValueError(mistake)
    return values["closed"], values["open"]


def _phrases(dimensions: Sequence[Dimension]) -> Iterator[str]:
    for dimension, run in groupby(dimensions):
        count, part = len(list(run)), dimension.part
        if width := rotation_width(part):
            count, part = (count, "rotation") if count % width else (count // width, part)
        if count > 1 and part in ("joint", "gripper"):
            part += "s"
        words = [str(count) if count > 1 else None, dimension.motion, part or (None if dimension.motion else _UNKNOWN)]
        if dimension.closed is not None:
            words.append(f"closed={dimension.closed:.12g} open={dimension.open:.12g}")
        yield " ".join(filter(None, words))
