"""How each field is stored, how info.json declares it, and which of a source's video can be copied as it is."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, cast

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.field import TASK, TEXT_FIELD, Field
from demoreel.dataset.numbered_texts import text_key
from demoreel.errors import DataError, listing, suggestion
from demoreel.formats.lerobot.columns import ImageColumn
from demoreel.formats.lerobot.metadata import DEPTH_ENTRIES
from demoreel.formats.lerobot.texts import MEMBERS
from demoreel.formats.lerobot.writer.metadata import Version
from demoreel.formats.lerobot.writer.names import NUMBER, listed_texts
from demoreel.formats.video import VideoColumn
from demoreel.formats.writing.base import Mapped, Request
from demoreel.formats.writing.training import was_grey
from demoreel.media.video_depth import DepthScale
from demoreel.media.video_encoder import AV1_PRESET, ENCODERS, Clip, ClipSetup, Encoding, allowed_sides, has_encoder
from demoreel.media.video_index import VideoIndex, video_stream
from demoreel.runtime.executors import map_shards

_CODECS = (*ENCODERS, "png")
_DEFAULT_QUALITY, _DEFAULT_KEYFRAME_INTERVAL = 40, 2  # with AV1, these are LeRobot's own
_LOSSLESS = Encoding("h264", 0, _DEFAULT_KEYFRAME_INTERVAL, is_rgb=True)
_MOST_AXES = 5
_LONGEST_KEYFRAME_INTERVAL = 10_000


@dataclass(frozen=True)
class Feature:
    """One feature of the output, whose `field` is as stored.

    A video has an `encoding` or `clips`, and a `depth` scale if it holds distances. Where some of the clips cannot be
    copied, `in_episode` has the encoding of those. An image is encoded unless it `keeps_bytes`. "messages" are one of
    LeRobot's language columns, and a text that is "listed" is stored as numbers in a list of texts.
    """

    source: str
    name: str
    field: Field
    storage: Literal["values", "image", "video", "messages", "listed"] = "values"
    stored_as: str = ""
    encoding: Encoding | None = None
    clips: tuple["CopiedClip", ...] = ()
    keeps_bytes: bool = False
    depth: DepthScale | None = None

    @property
    def mapped(self) -> Mapped:
        key = (self.storage == "listed" and text_key(self.name, NUMBER)) or self.name
        is_lossy = self.encoding not in (None, _LOSSLESS) and self.depth is None
        return Mapped(self.source, self.name, key, self.field, self.stored_as, lossy=is_lossy)

    def in_episode(self, position: int) -> "Feature":
        """Return the camera as it is stored in the video of this episode."""
        return replace(self, encoding=_LOSSLESS) if self.clips and self.clips[position].setup is None else self

    def declaration(self, version: Version, fps: float) -> dict[str, Any]:
        field = self.field
        if self.storage == "messages":
            return {"dtype": "language", "shape": (1,), "names": None}
        is_depth = field.kind == "depth" and field.shape[2:] in ((), (1,))
        info: dict[str, Any] = {"depth_unit": field.unit} if is_depth and field.unit else {}
        if self.storage == "values":
            dtype = "string" if field.kind == "text" else field.dtype.name
            declared: dict[str, Any] = {"dtype": dtype, "shape": field.shape or (1,), "names": field.names}
        else:
            declared = {"dtype": self.storage, "shape": field.shape, "names": ["height", "width", "channels"]}
            info |= self._video_info(fps) if self.storage == "video" else {}
            info |= {version.depth_flag: is_depth} if info or is_depth else {}
        return declared | ({"info": info} if info else {})

    def _video_info(self, fps: float) -> dict[str, Any]:
        height, width, channels = self.field.shape
        how: dict[str, Any]
        if (encoding := self.encoding) is None:
            first = next(clip for clip in self.clips if clip.setup)
            how = {"codec": first.codec, "pix_fmt": first.pixel_format()}
        else:
            how = {"codec": encoding.codec, "pix_fmt": encoding.pixel_format, "g": encoding.keyframe_interval}
            how |= {"crf": encoding.crf, "preset": AV1_PRESET if encoding.codec == "av1" else None}
        entries = {"height": height, "width": width, "channels": channels, "fps": fps, **how}
        scale = {name: getattr(self.depth, member) for member, name in DEPTH_ENTRIES.items() if self.depth}
        return {f"video.{name}": value for name, value in entries.items()} | {"has_audio": False} | scale


def check_options(options: Mapping[str, Any]) -> None:
    codec = options["codec"]
    if codec not in (None, *_CODECS):
        raise ValueError(f"LeRobot has no codec {codec!r}.{suggestion(str(codec), _CODECS)} Use {', '.join(_CODECS)}.")
    for name, most in (("quality", 100), ("keyframe_interval", _LONGEST_KEYFRAME_INTERVAL)):
        if (value := options[name]) is None:
            continue
        if not 1 <= value <= most:
            raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
        if codec == "png":
            raise ValueError(f"{name} is for video, and PNG frames are exact. Leave it out, or choose another codec.")


def feature_of(request: Request, version: Version, source: str, name: str, is_exact: bool = False) -> Feature:
    field = request.field(source)
    plain = Feature(source, name, _as_values(field))
    if name == TASK:
        return replace(plain, stored_as="the list of tasks")
    if name in MEMBERS and version.knows_language:
        return replace(plain, storage="messages", stored_as="lists of messages")
    if field == TEXT_FIELD and text_key(name, NUMBER) and source in listed_texts(request).values():
        return replace(plain, storage="listed", stored_as="numbers in a list of texts")
    if not field.is_picture:
        return plain
    picture = replace(plain, field=replace(field, shape=(*field.shape, 1)[:3]))
    if was_grey(request.data, source):  # without loss, as where LeRobot takes one channel
        return replace(picture, storage="image", stored_as="PNG images")
    is_colour = field.dtype == np.uint8 and field.shape[2:] == (3,)
    if is_colour and (video := (_as_exact_video if is_exact else _as_video)(request, picture)):
        return video
    is_grey = version.knows_one_channel and picture.field.shape[2] == 1 and _fits_grey_image(field)
    if is_grey and field.kind == "depth":
        return _as_depth(request, picture)
    if is_colour or is_grey:
        return _as_image(request, picture)
    return replace(plain, stored_as="arrays")


def recorded_feature(name: str, field: Field) -> Feature:
    """Choose how the recorder stores a field: as a conversion with no options does."""
    picture = Feature(name, name, replace(field, shape=(*field.shape, 1)[:3]), "image")
    is_colour = field.is_picture and field.dtype == np.uint8 and field.shape[2:] == (3,)
    if is_colour and field.kind == "image" and _fits_codec(field, (encoding := default_encoding()).codec):
        return replace(picture, storage="video", encoding=encoding)
    is_grey = field.is_picture and picture.field.shape[2] == 1 and _fits_grey_image(field)
    return picture if is_colour or is_grey else Feature(name, name, _as_values(field))


def default_encoding() -> Encoding:
    return _encoding(dict.fromkeys(("codec", "quality", "keyframe_interval")))


def why_unstorable(field: Field) -> str | None:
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
    is_tuned = options["quality"] is not None or options["keyframe_interval"] is not None
    keeps_images = options["codec"] is None and not is_tuned and _comes_from(request, picture.source, ImageColumn)
    if keeps_images or options["codec"] == "png":
        return None
    clips = () if is_tuned else _copied_clips(request, picture.source)
    if clips and options["codec"] in (None, clips[0].codec):
        return replace(picture, storage="video", stored_as=f"{clips[0].codec} video, copied", clips=clips)
    if picture.field.kind != "image" or not _fits_codec(picture.field, _codec(options)):
        return None
    encoding = _encoding(options)
    return replace(picture, storage="video", stored_as=f"{encoding.codec} video, CRF {encoding.crf}", encoding=encoding)


def _as_exact_video(request: Request, picture: Feature) -> Feature | None:
    """Copy each episode's video where that can be done, and encode the others without loss."""
    column, data = request.data.source.column(picture.source), request.data
    if any(isinstance(column.uncut(episode)[0], ImageColumn) for episode in data.episodes.tolist()):
        return None
    clips, video = _clips(request, picture.source), replace(picture, storage="video")
    encoded = [data[clip.position].id for clip in clips if clip.setup is None]
    if encoded and not (picture.field.kind == "image" and has_encoder(_LOSSLESS)):
        return None
    if len(encoded) == len(clips):
        return replace(video, stored_as="lossless h264 video", encoding=_LOSSLESS)
    stored_as = f"{' and '.join(dict.fromkeys(clip.codec for clip in clips if clip.setup))} video, copied"
    if encoded:
        stored_as += f", and lossless h264 video for episode{'s' * (len(encoded) > 1)} {listing(encoded)}"
    return replace(video, stored_as=stored_as, clips=clips)


def _as_depth(request: Request, picture: Feature) -> Feature:
    """Depth is never stored with loss. So only what came from LeRobot's own video, on one scale, is video again."""
    unit = picture.field.unit
    column = request.data.source.column(picture.source)
    holders = {column.uncut(episode)[0] for episode in request.data.episodes.tolist()}
    scale, *others = {holder.depth if isinstance(holder, VideoColumn) else None for holder in holders}
    feature = None
    if scale and not others and (scale.bits, scale.unit) == (12, unit) and request.options["codec"] != "png":
        video, clips = replace(picture, storage="video", depth=scale), _copied_clips(request, picture.source)
        if clips and not any(clip.delay for clip in clips):  # LeRobot fails to seek to reordered frames of HEVC
            feature = replace(video, stored_as=f"{clips[0].codec} video, copied", clips=clips)
        elif has_encoder("hevc") and _fits_codec(picture.field, "hevc"):
            interval = request.options["keyframe_interval"] or _DEFAULT_KEYFRAME_INTERVAL
            feature = replace(video, stored_as="lossless hevc video", encoding=Encoding("hevc", 0, interval, scale))
    feature = feature or _as_image(request, picture)
    in_unit = f"in {unit}" if unit else "with no unit: describe(units=...) gives one"
    return replace(feature, stored_as=f"{feature.stored_as}, {in_unit}")


def _as_image(request: Request, picture: Feature) -> Feature:
    field = picture.field
    if request.options["codec"] != "png" and _comes_from(request, picture.source, ImageColumn):
        return replace(picture, storage="image", stored_as="images, copied", keeps_bytes=True)
    stored_as = "TIFF images" if field.dtype.kind == "f" else "PNG images"
    if field.kind == "image" and field.shape[2] == 3 and request.options["codec"] != "png":
        sides = allowed_sides(codec := _codec(request.options))
        stored_as += f", as {codec} needs even sides of {sides[0]} to {sides[-1]:,}"
    return replace(picture, storage="image", stored_as=stored_as)


def _comes_from(request: Request, source: str, kind: type[Column]) -> bool:
    """Tell whether every episode of a field is read, unchanged, from that kind of LeRobot's columns."""
    origins = (request.origin(source, position) for position in range(len(request.data)))
    return all(origin and isinstance(origin[0], kind) for origin in origins)


def _fits_codec(field: Field, codec: str) -> bool:
    return all(side in allowed_sides(codec) for side in field.shape[:2])


def _codec(options: Mapping[str, Any]) -> str:
    return options["codec"] or "av1"


def _encoding(options: Mapping[str, Any]) -> Encoding:
    codec = _codec(options)
    if not has_encoder(codec):
        others = ", ".join(other for other in _CODECS if other == "png" or has_encoder(other))
        raise ValueError(f"The installed PyAV cannot encode {codec}. Run `pip install -U av`, or choose from {others}.")
    crf = max(1, (100 - (options["quality"] or _DEFAULT_QUALITY)) // 2)
    return Encoding(codec, crf, (options["keyframe_interval"] or _DEFAULT_KEYFRAME_INTERVAL))


@dataclass(frozen=True)
class CopiedClip:
    """One episode of a camera. It holds no index of packets, since all episodes' would be large."""

    request: Request  # not the column, which cannot be sent to another machine
    key: str
    position: int
    setup: ClipSetup | None = None  # None if it cannot be copied
    size: int = 0
    delay: int = 0

    @property
    def codec(self) -> str:
        return self.setup.codec if self.setup else ""

    def cut(self) -> Clip:
        video, frames = _video_and_frames(self.request, self.key, self.position)
        if (cut := Clip.of(video, frames)) is None:
            raise DataError(f"{video.file.path} changed while it was being read. Try again once nothing writes to it.")
        return cut

    def pixel_format(self) -> str:
        with video_stream(self.cut().video.file) as (_, stream):
            return stream.codec_context.pix_fmt


def _copied_clips(request: Request, key: str) -> tuple[CopiedClip, ...]:
    """Return the clips of all episodes or of none, because LeRobot declares one codec for a camera."""
    if not _comes_from(request, key, VideoColumn):
        return ()
    clips = _clips(request, key)
    return clips if all(clip.setup and clip.codec == clips[0].codec for clip in clips) else ()


def _clips(request: Request, key: str) -> tuple[CopiedClip, ...]:
    found = map_shards(partial(_measured, request, key), range(len(request.data)), f"Finding key frames of {key}")
    return tuple(CopiedClip(request, key, position, *clip) for position, clip in enumerate(found))


def _measured(request: Request, key: str, position: int) -> tuple[ClipSetup | None, int, int]:
    origin = request.origin(key, position)
    cut = Clip.of(*_video_and_frames(request, key, position)) if origin and isinstance(origin[0], VideoColumn) else None
    return (cut.setup, cut.size, cut.delay) if cut and cut.setup.size == request.field(key).shape[:2] else (None, 0, 0)


def _video_and_frames(request: Request, key: str, position: int) -> tuple[VideoIndex, np.ndarray]:
    column, episode = cast(tuple[VideoColumn, int], request.origin(key, position))
    return column.clip(episode)
