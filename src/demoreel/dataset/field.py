"""What one step of a field looks like."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from demoreel.dataset.dimensions import Dimensions

Kind = Literal["numeric", "text", "image", "depth", "segmentation"]
TEXT = np.dtype(object)
TASK = "task"
STEP_NUMBER = "timestep_number"  # the field that holds the numbers under which steps are stored, if they have any
# A text field. Each step has a JSON list of messages, each with the `timestamp` from which on it holds.
PERSISTENT = "language_persistent"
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
