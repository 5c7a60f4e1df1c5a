"""How each field is stored, and how info.json declares it."""

import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal

import numpy as np

from demoreel.dataset.field import TASK, Field
from demoreel.errors import suggestion
from demoreel.formats.lerobot.table_columns import ImageColumn
from demoreel.media.video_encoder import AV1_PRESET, ENCODERS, PIXEL_FORMAT, Encoding, allowed_sides, has_encoder
from demoreel.tools.convert.lerobot.copying import CopiedClip, copied_clips, origins
from demoreel.tools.convert.lerobot.layout import Layout
from demoreel.tools.convert.request import Options, Request
from demoreel.tools.convert.target import LeftOut, Mapped

_CODECS = (*ENCODERS, "png")
_DEFAULT_QUALITY, _DEFAULT_KEYFRAME_INTERVAL = 40, 2  # with AV1, these are LeRobot's own
_MOST_AXES = 5
_LONGEST_KEYFRAME_INTERVAL = 10_000


@dataclass(frozen=True)
class Feature:
    """`field` is as stored. A video has an `encoding` or `clips`; an image is encoded unless it `keeps_bytes`."""

    source: str
    name: str
    field: Field
    storage: Literal["values", "image", "video"] = "values"
    stored_as: str = ""
    encoding: Encoding | None = None
    clips: tuple[CopiedClip, ...] = ()
    keeps_bytes: bool = False

    @property
    def mapped(self) -> Mapped:
        return Mapped(self.source, self.name, self.name, self.field, self.stored_as, lossy=self.encoding is not None)

    def declaration(self, layout: Layout, fps: float, depth_unit: str | None) -> dict[str, Any]:
        field = self.field
        if self.storage == "values":
            dtype = "string" if field.kind == "text" else field.dtype.name
            return {"dtype": dtype, "shape": field.shape or (1,), "names": field.names}
        declared = {"dtype": self.storage, "shape": field.shape, "names": ["height", "width", "channels"]}
        if self.storage == "video":
            return declared | {"info": self._video_info(fps) | {layout.depth_flag: False}}
        if field.kind == "depth" and field.shape[2] == 1:
            return declared | {"info": {layout.depth_flag: True, "depth_unit": depth_unit}}
        return declared

    def _video_info(self, fps: float) -> dict[str, Any]:
        height, width, channels = self.field.shape
        how: dict[str, Any]
        if self.encoding is None:
            how = {"codec": self.clips[0].setup.codec, "pix_fmt": self.clips[0].pixel_format()}
        else:
            codec, crf, interval = self.encoding.codec, self.encoding.crf, self.encoding.keyframe_interval
            preset = AV1_PRESET if codec == "av1" else None
            how = {"codec": codec, "pix_fmt": PIXEL_FORMAT, "g": interval, "crf": crf, "preset": preset}
        entries = {"height": height, "width": width, "channels": channels, "fps": fps, **how}
        return {f"video.{name}": value for name, value in entries.items()} | {"has_audio": False}


def require_sound(options: Options) -> None:
    codec = options.codec
    if codec not in (None, *_CODECS):
        raise ValueError(f"LeRobot has no codec {codec!r}.{suggestion(str(codec), _CODECS)} Use {', '.join(_CODECS)}.")
    for name, most in (("quality", 100), ("keyframe_interval", _LONGEST_KEYFRAME_INTERVAL)):
        if (value := getattr(options, name)) is None:
            continue
        if not (isinstance(value, Integral) and 1 <= int(value) <= most):
            raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
        if codec == "png":
            raise ValueError(f"{name} is for video, and PNG frames are exact. Leave it out, or choose another codec.")


def feature_of(request: Request, layout: Layout, source: str, name: str) -> Feature | LeftOut:
    field = request.field(source)
    if why := _why_not(field):
        return LeftOut(source, why)
    plain = Feature(source, name, _as_values(field))
    if not field._is_picture:
        return replace(plain, stored_as="the list of tasks") if name == TASK else plain
    picture = replace(plain, field=replace(field, shape=(*field.shape, 1)[:3]))
    is_colour = field.dtype == np.uint8 and field.shape[2:] == (3,)
    if is_colour and (video := _as_video(request, picture)):
        return video
    if is_colour or (layout.knows_one_channel and picture.field.shape[2] == 1 and _fits_grey_image(field)):
        return _as_image(request, picture)
    return replace(plain, stored_as="arrays")


def _why_not(field: Field) -> str | None:
    if field.kind == "text":
        return None if field.shape in ((), (1,)) else "LeRobot holds one text for each step, not several"
    if field.dtype.kind not in "buif" or field.dtype.itemsize > 8:
        return f"LeRobot cannot hold {field.dtype}"
    if not math.prod(field.shape):
        return "it has no values"
    return f"LeRobot holds arrays of up to {_MOST_AXES} axes" if len(field.shape) > _MOST_AXES else None


def _as_values(field: Field) -> Field:
    """LeRobot stores a vector of one as a scalar, and its older releases cannot read half floats."""
    dtype = np.dtype(np.float32) if field.dtype.name == "float16" else field.dtype.newbyteorder("=")
    return replace(field, shape=() if field.shape == (1,) else field.shape, dtype=dtype)


def _fits_grey_image(field: Field) -> bool:
    """LeRobot divides 8-bit images by 255, which would spoil labels and distances."""
    return field.dtype in {"image": (np.uint8,), "depth": (np.uint16, np.float32)}.get(field.kind, ())


def _as_video(request: Request, picture: Feature) -> Feature | None:
    options = request.options
    is_tuned = options.quality is not None or options.keyframe_interval is not None
    if options.codec == "png" or (options.codec is None and not is_tuned and _has_images(request, picture.source)):
        return None
    clips = () if is_tuned else copied_clips(request, picture.source)
    if clips and options.codec in (None, clips[0].setup.codec):
        return replace(picture, storage="video", stored_as=f"{clips[0].setup.codec} video, copied", clips=clips)
    if picture.field.kind != "image" or not all(
        side in allowed_sides(_codec(options)) for side in picture.field.shape[:2]
    ):
        return None
    encoding = _encoding(options)
    return replace(picture, storage="video", stored_as=f"{encoding.codec} video, CRF {encoding.crf}", encoding=encoding)


def _as_image(request: Request, picture: Feature) -> Feature:
    field = picture.field
    if request.options.codec != "png" and _has_images(request, picture.source):
        return replace(picture, storage="image", stored_as="images, copied", keeps_bytes=True)
    stored_as = "TIFF images" if field.dtype.kind == "f" else "PNG images"
    if field.kind == "image" and field.shape[2] == 3 and request.options.codec != "png":
        sides = allowed_sides(codec := _codec(request.options))
        stored_as += f", as {codec} needs even sides of {sides[0]} to {sides[-1]:,}"
    return replace(picture, storage="image", stored_as=stored_as)


def _has_images(request: Request, source: str) -> bool:
    """Whether it is a LeRobot image feature, and unchanged."""
    return all(origin and isinstance(origin[0], ImageColumn) for origin in origins(request, source))


def _codec(options: Options) -> str:
    return options.codec or "av1"


def _encoding(options: Options) -> Encoding:
    codec = _codec(options)
    if not has_encoder(codec):
        others = ", ".join(other for other in _CODECS if other == "png" or has_encoder(other))
        raise ValueError(f"The installed PyAV cannot encode {codec}. Run `pip install -U av`, or choose from {others}.")
    crf = max(1, (100 - int(options.quality or _DEFAULT_QUALITY)) // 2)
    return Encoding(codec, crf, int(options.keyframe_interval or _DEFAULT_KEYFRAME_INTERVAL))
