"""What one step of a field looks like, and what each of its dimensions means.

People and files state the dimensions in a short notation: a list of phrases, as in "delta xyz, delta rotvec, position
gripper closed=1 open=-1". A phrase has a count, a motion, a part and a gripper's two values, any of which may be left
out.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np

Kind = Literal["numeric", "text", "image", "depth", "segmentation"]
TEXT = np.dtype(object)
TASK = "task"
SUBTASK = "subtask"  # the text of what is done at a step, or "" where nobody has said
STEP_NUMBER = "timestep_number"  # the field that holds the numbers under which steps are stored, if they have any
# A text field. Each step has a JSON list of messages, each with the `timestamp` from which on it holds.
PERSISTENT = "language_persistent"
IDLE_TOLERANCE = 1e-6  # by default, the largest change in one step that counts as standing still
UNITS = ("m", "mm", "rad", "deg")
# What stands for the flip of a merge whose datasets differ in it, and for that of a recipe which does not record it.
MIXED_FLIP, UNKNOWN_FLIP = "mixed", "unknown"
# Not stored: a window reads these as the number of each step, and the id of its episode.
STEP, EPISODE = "@step", "@episode"

_SEGMENTATION = re.compile(r"segment|(?<![a-z])(seg|masks?)(?![a-z])")
_CAMERA = re.compile(r"image|img|rgb|colou?r|cam|pixels")
_MODALITY_FOLDER = re.compile(r"(depth|seg|segmentation)s?(_?(image|img|map|frame|mask)s?)?")
_NOT_PIXELS = re.compile(
    r"point|pcd|cloud|xyz|trinsic|matrix|param|pose|transform|rotat|cam2|2cam|attention|pad_?mask|actions?_mask"
)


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


Dimensions = tuple[Dimension, ...]


@dataclass(frozen=True)
class Field:
    """What one step of a field is.

    Attributes:
        shape: The shape of one step.
        dtype: The dtype that it is stored in.
        kind: "numeric", "text", "image", "depth" or "segmentation".
        names: The name of each dimension, if they are known.
        unit: "m", "mm", "rad" or "deg", if it is known and the same for all its values.
        dimensions: The meaning of each dimension, if any is known: its `motion` and its `part`.
        flip: How its frames were turned since they were recorded: "vertical", "horizontal", "both" or None. It is
            "mixed" in a merge whose datasets differ in this.

    Examples:
        >>> field = dr.open("demos.hdf5").fields["image"]
        >>> field.kind, field.shape, field.dtype.name
        ('image', (48, 64, 3), 'uint8')
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    kind: Kind = "numeric"
    names: tuple[str, ...] | None = None
    unit: str | None = None
    dimensions: Dimensions | None = field(default=None, compare=False, repr=False)
    flip: str | None = field(default=None, compare=False, repr=False)

    @property
    def is_picture(self) -> bool:
        """Whether the field holds frames: of colour, depth or segmentation."""
        return self.kind in ("image", "depth", "segmentation")

    @property
    def nbytes(self) -> int:
        """The size of one step in memory, in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


TEXT_FIELD = Field((), TEXT, "text")


def at_size(field: Field, size: tuple[int, int] | None) -> Field:
    """Return the field with frames of this height and width. It stays as it is without a size, or without frames."""
    return replace(field, shape=(*size, *field.shape[2:])) if size and field.is_picture else field


def order_by_name(names: Sequence[str] | None, wanted: Sequence[str] | None) -> list[int] | None:
    """Where each of the `wanted` names is among `names`, or None unless both have the same ones, each once."""
    if not names or not wanted or sorted(wanted) != sorted(set(names)) or len(names) != len(wanted):
        return None
    places = {name: place for place, name in enumerate(names)}
    return [places[name] for name in wanted]


def as_text(value: Any) -> str:
    """Decode bytes as UTF-8. Those that are not stay recoverable, through `.encode(errors="surrogateescape")`."""
    return value if isinstance(value, str) else bytes(value).decode(errors="surrogateescape")


def picture_kind(key: str) -> Kind:
    """Tell the kind of a field that is known to hold pictures. The most specific part of its key decides."""
    parts = re.split(r"[/.]", key.lower())
    if len(parts) > 1 and _MODALITY_FOLDER.fullmatch(parts[-2]) and not re.search(r"rgb|colou?r", parts[-1]):
        parts.pop()  # in depth_images/camera_top, the last part says only which camera it is
    for part in reversed(parts):
        if "depth" in part and not re.search(r"rgb|colou?r", part):
            return "depth"
        if _SEGMENTATION.search(part):
            return "segmentation"
        if _CAMERA.search(part):
            break
    return "image"


def array_kind(key: str, shape: tuple[int, ...], dtype: np.dtype) -> Kind:
    """Tell the kind of a plain array from its shape, dtype and key, where no format marks it as a picture."""
    has_channels = len(shape) == 3 and shape[2] in (1, 3, 4)
    if not (has_channels or len(shape) == 2) or dtype.kind not in "buif" or _NOT_PIXELS.search(key.lower()):
        return "numeric"
    if dtype.kind == "f" and shape[-2:] in ((3, 3), (3, 4), (4, 4)) and shape[0] <= 8:  # a few small matrices
        return "numeric"
    kind = "depth" if "depth" in key.lower() and dtype != np.uint8 and shape[2:] in ((), (1,)) else picture_kind(key)
    named_camera = bool(_CAMERA.search(key.lower()))
    if kind != "image":
        return kind if has_channels or min(shape) >= 2 else "numeric"
    if dtype == np.uint8:
        return "image" if has_channels or named_camera else "numeric"
    return "image" if has_channels and named_camera and dtype.kind != "b" else "numeric"


def dimension_labels(field: Field) -> list[str]:
    """The recorded name of each value in a step, or else its index."""
    if field.names and len(field.names) == math.prod(field.shape):
        return list(field.names)
    return [str(list(index)) if index else "value" for index in np.ndindex(field.shape)]


def holds_rotation(dimension: Dimension) -> bool:
    return dimension.part == "rotation" or rotation_width(dimension.part) is not None


def fill_unknown(dimension: Dimension, other: Dimension) -> Dimension:
    """Complete a dimension's meaning with the facts of `other`, wherever it has none."""
    return Dimension._make(theirs if own is None else own for own, theirs in zip(dimension, other, strict=True))


def are_incompatible(first: Dimension, second: Dimension) -> bool:
    """Whether values of the two cannot be mixed: they differ in motion, form of rotation or gripper convention."""
    first, second = (one if rotation_width(one.part) else one._replace(part=None) for one in (first, second))
    return fill_unknown(first, second) != fill_unknown(second, first)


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
