"""Write what TFDS reads: shards with one `tf.train.Example` for each episode, features.json and dataset_info.json."""

import json
import re
import struct
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import IO, Any

import google_crc32c
import numpy as np
import simplejpeg

from demoreel.dataset.column import Column, runs, starts_of
from demoreel.dataset.field import TASK, TEXT, TEXT_FIELD, Field
from demoreel.dataset.small_columns import is_small
from demoreel.dataset.view import View
from demoreel.errors import DamageError, DataError, byte_size
from demoreel.formats.images import encode_jpeg, encode_lossless, fits_jpeg
from demoreel.formats.options import Option
from demoreel.formats.rlds.metadata import FLAG_AS_TEXT, Feature, read_splits
from demoreel.formats.rlds.records import ListKind, mask_crc
from demoreel.formats.saved_meaning import FILE
from demoreel.formats.writing.base import LeftOut, Mapped, Output, Request, Writer
from demoreel.formats.writing.metadata import (
    as_array,
    as_json,
    left_out_metadata,
    metadata_bytes,
    with_source_id,
    write_folder,
)
from demoreel.formats.writing.naming import FLAGS, Use, field_uses, is_flag, make_distinct, repeats_task, usual_flag
from demoreel.formats.writing.training import lacking_vectors
from demoreel.output.parts import Receipt
from demoreel.runtime.executors import Advance
from demoreel.runtime.threads import Once
from demoreel.storage import limits
from demoreel.storage.locations import Location

_STEPS = "steps/"
_USUAL_SPLITS = ("train", "val", "valid", "validation", "test")
_VERSION = re.compile(r"(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*)){2}")
_SHARDS = 64
_LEAST_SHARD_BYTES, _MOST_SHARD_BYTES = 4 << 20, 256 << 20
_EPISODES_MEASURED = 3
_INSTRUCTION = "language_instruction"
_CODECS = ("jpeg", "png")
_QUALITY = 95
_PNG_HEADER = struct.Struct(">8s8xIIBB")
_PNG_CHANNELS = {0: 1, 2: 3, 6: 4}  # by colour type
_CLASS_PREFIX = "tensorflow_datasets.core.features."
_ZLIB_LEVEL = 1
_VARINT_SHIFTS = np.arange(0, 64, 7, dtype=np.uint64)
_Chunks = list[bytes]


class RldsWriter(Writer):
    name = "rlds"
    options = MappingProxyType(
        {"codec": Option(str, "The codec of colour frames: jpeg or png."), "quality": Option(int, "That of JPEG.")}
    )
    opened_by = "dataset_info.json"

    def own_files(self, request: Request, folder: Location, names: Sequence[str]) -> Collection[str]:
        shards = {shard.path for split in read_splits(folder / self.opened_by).values() for shard in split}
        return {self.opened_by, "features.json", FILE, *(name for name in names if str(folder / name) in shards)}

    def vectors(self, data: View) -> Mapping[str, str]:
        """The loaders of an RLDS dataset know it by its own keys."""
        return {} if data.format == "rlds" else {"action": f"{_STEPS}action", "state": f"{_STEPS}observation/state"}

    def lacking(self, request: Request, fields: Sequence[Mapped]) -> Iterable[str]:
        has_parts = request.data.format == "rlds" and request.data.roles.action
        return () if has_parts else lacking_vectors(request, fields, {"action": f"{_STEPS}action"})

    def default_names(self, request: Request) -> Mapping[str, str | LeftOut]:
        _check_options(request)
        names: dict[str, str] = {}
        flags: dict[str, str] = {}
        left_out: dict[str, LeftOut] = {}
        for key, use in field_uses(request.data).items():
            keeps_own = request.data.format == "rlds" and key != TASK
            name = key if keeps_own else _name(key, use, request.data)
            if is_flag(key, request.data.fields[key]):
                flags[key] = key
            elif key in FLAGS:
                names[key] = f"source_{key}"
            elif use.role == "bookkeeping":
                left_out[key] = LeftOut(key, "it follows from the order of episodes and steps")
            elif name != _INSTRUCTION or key == TASK:
                names[key] = name
            elif repeats_task(request, key):
                left_out[key] = LeftOut(key, f"it is the task, which is written as {_STEPS}{_INSTRUCTION}")
            else:
                names[key] = f"source_{name}"
        names = make_distinct({key: _beside_its_whole(name, names.values()) for key, name in names.items()}, "/", FLAGS)
        return {**{key: _STEPS + name for key, name in (names | flags).items()}, **left_out}

    def place(self, request: Request, source: str, name: str) -> Mapped | LeftOut:
        key = name.removeprefix(_STEPS)
        if key == source and is_flag(key, request.field(key)):
            return Mapped(key, _STEPS + key, key, request.field(key))
        if "" in key.split("/") or not key.isprintable() or key.partition("/")[0] in FLAGS:
            raise ValueError(f"{name!r} is not a free path within the steps, such as 'steps/observation/wrist_image'.")
        field = request.field(source)
        if field.kind != "text" and (field.dtype.kind not in "biuf" or field.dtype.itemsize > 8):
            return LeftOut(source, f"TFDS has no type for {field.dtype}")
        if not field.nbytes:
            return LeftOut(source, "its steps hold no values")
        frames = _frames_of(request, source)
        if frames is None:
            return Mapped(source, _STEPS + key, key, field)
        with_channels = replace(field, shape=(*field.shape, 1)[:3])
        # Even a copied JPEG reads back a little differently, as TensorFlow decodes with the fast transform.
        return Mapped(source, _STEPS + key, key, with_channels, frames.stored_as, lossy=frames.codec == "jpeg")

    def output(self, request: Request, fields: Sequence[Mapped]) -> Output:
        is_versioned = _VERSION.fullmatch(request.name)
        name = _dataset_name(request.parent if is_versioned else request.name)
        info = {"name": name, "version": request.name if is_versioned else "1.0.0", "fileFormat": "tfrecord"}
        splits, left_out = _disjoint_splits(request)
        left_out += left_out_metadata(request.data)
        if request.data.fps is not None:
            why = "RLDS has no place for it, so only demoreel reads it back"
            left_out.append(LeftOut(f"the rate, {request.data.fps:g} per second", why))
        shards = list(_shards(request, _Records(request, fields), name, splits))
        write = partial(write_folder, request, fields, shards, partial(_describe, info, shards), self.opened_by)
        order = [position for positions in splits.values() for position in positions]
        return Output(write, sum(shard.expected_bytes for shard in shards), order, left_out)


RLDS = RldsWriter()


def _check_options(request: Request) -> None:
    codec, quality = request.options["codec"], request.options["quality"]
    if codec not in (None, *_CODECS):
        raise ValueError(f"The codec of RLDS frames is 'jpeg' or 'png', not {codec!r}.")
    if quality is not None and (codec == "png" or not 1 <= quality <= 100):
        raise ValueError(f"The quality of RLDS frames is that of JPEG, from 1 to 100; PNG has none. Given: {quality}.")


def _beside_its_whole(name: str, names: Iterable[str]) -> str:
    """A feature cannot be a group too. The whole keeps the usual name, and its parts go beside it."""
    whole = min((other for other in names if name.startswith(f"{other}/")), key=len, default=None)
    if whole is None:
        return name
    return ("action_dict/" if whole == "action" else f"{whole}_") + name[len(whole) + 1 :]


def _name(key: str, use: Use, data: View) -> str:
    if use.role in ("observation", "action"):
        path = (use.role, *use.path)
    elif use.role == "done":
        # A trim moves `done` to an episode's new last step, where it was cut off and did not terminate.
        field, is_moved = data.fields[key], data.source.is_cut_short and "done" in key
        path = ("is_terminal" if field.dtype == bool and not field.shape and not is_moved else "done",)
    else:
        path = {"task": (_INSTRUCTION,), "reward": ("reward",)}.get(use.role, use.path)
    return "/".join(re.sub(r"[^\w-]", "_", part) for part in path)


def _dataset_name(text: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    return name if name[:1].isalpha() else f"dataset_{name}".rstrip("_")


def _disjoint_splits(request: Request) -> tuple[dict[str, list[int]], list[LeftOut]]:
    """An episode is stored in its split, so it has just one. Where splits overlap, the usual ones win."""
    taken: set[int] = set()
    left_out = {}
    for name in sorted(request.splits, key=lambda name: name not in _USUAL_SPLITS):
        if taken.isdisjoint(request.splits[name]):
            taken.update(request.splits[name])
        else:
            why = "it shares episodes with another, which RLDS does not allow"
            left_out[name] = LeftOut(f"the split {name!r}", why)
    kept = {name: re.sub(r"[^A-Za-z0-9_-]", "_", name) or "_" for name in request.splits if name not in left_out}
    names = make_distinct(kept, "/", taken=("all",))  # TFDS's name for the union
    splits = {names[name]: request.splits[name] for name in kept}
    if rest := [position for position in range(len(request.data)) if position not in taken]:
        splits[make_distinct({"": "other" if "train" in splits else "train"}, "/", tuple(splits))[""]] = rest
    return splits, list(left_out.values())


class _Records:
    """The features of an episode, and their values."""

    def __init__(self, request: Request, fields: Sequence[Mapped]) -> None:
        self._request, self._fields = request, fields
        self._frames = {mapped.name: found for mapped in fields if (found := _frames_of(request, mapped.source))}
        stored = {mapped.key for mapped in fields}
        self._new_flags = {key: Feature(_STEPS + key, np.dtype(bool)) for key in FLAGS if key not in stored}
        self._metadata = Once(lambda: _metadata_features(request.data))
        self.features = [
            Feature(mapped.name, mapped.field.dtype, mapped.field.shape, "image")
            if mapped.name in self._frames
            else _tensor_feature(mapped.name, mapped.field)
            for mapped in fields
        ]

    def __getstate__(self) -> dict[str, object]:
        self._metadata()  # here, or each worker would go through all episodes
        return vars(self)

    def step_bytes(self) -> int:
        """Estimate the size of a step from the first steps of a few episodes."""
        positions = np.unique(np.linspace(0, len(self._request.data) - 1, _EPISODES_MEASURED).astype(int)).tolist()
        pairs = list(zip(self._fields, self.features, strict=True))
        firsts = [next(self._encoded(*pair, position)) for position in positions for pair in pairs]
        stored = sum(sum(map(len, chunks)) / steps for steps, chunks in firsts) / len(positions)
        return int(stored) + len(self._new_flags)

    def declaration(self) -> dict[str, Any]:
        """Return the content of features.json."""
        notes = {one.name: {"description": ", ".join(one.field.names)} for one in self._fields if one.field.names}
        root, about_episodes = _group(), [feature for feature, _ in self._metadata().values()]
        notes |= {one.key: {"description": FLAG_AS_TEXT} for one in about_episodes if one.is_flag_as_text}
        for feature in (*self.features, *self._new_flags.values(), *about_episodes):
            *groups, name = feature.key.split("/")
            members = root["featuresDict"]["features"]
            for group in groups:
                members = members.setdefault(group, _group())["featuresDict"]["features"]
            members[name] = _leaf(feature, self._frames.get(feature.key)) | notes.get(feature.key, {})
        top = root["featuresDict"]["features"]
        top["steps"] = _node("dataset_feature.Dataset", sequence={"feature": top["steps"], "length": "-1"})
        return root

    def write(self, out: IO[bytes], position: int, advance: Advance) -> int:
        episode, size, lists = self._request.data[position], 0, []
        where = f"Episode {episode.id}"
        for mapped, feature in zip(self._fields, self.features, strict=True):
            values: _Chunks = []
            for steps, chunks in self._encoded(mapped, feature, position):
                values += chunks
                _require_fits(size := size + sum(map(len, chunks)), where)
                advance(steps)
            lists.append((feature, values))
        for key, flag in self._new_flags.items():
            lists.append((flag, encode_rows(flag, usual_flag(key, len(episode)))))
        meta = with_source_id(episode)
        for key, (feature, is_json) in self._metadata().items():
            value = as_json(meta.get(key)) if is_json else as_array(meta[key])
            lists.append((feature, encode_rows(feature, value[None])))
        return _write_record(out, lists, where)

    def _encoded(self, mapped: Mapped, feature: Feature, position: int) -> Iterator[tuple[int, _Chunks]]:
        """Yield an episode's values a few steps at a time: how many, and their bytes."""
        if mapped.name in self._frames:
            return ((1, _bytes_list([data])) for data in self._frames[mapped.name].of_episode(position))
        pieces = self._request.pieces(mapped.source, position)
        return ((len(rows), encode_rows(feature, rows)) for rows in pieces)


def _metadata_features(data: View) -> dict[str, tuple[Feature, bool]]:
    """Return each key's feature, and whether it is JSON text. It is, unless all episodes have one shape and type."""
    forms: dict[str, Counter[Field]] = {}
    not_flags = set()
    for episode in data:
        for key, value in with_source_id(episode).items():
            array = as_array(value)
            form = Field(array.shape, array.dtype.newbyteorder("="), "text" if array.dtype == TEXT else "numeric")
            forms.setdefault(key, Counter())[form] += 1
            if not isinstance(value, bool | np.bool_ | None):
                not_flags.add(key)
    names = make_distinct({key: "/".join(re.findall(r"[\w. -]+", key)) or "_" for key in forms}, "/")
    features = {}
    for key, counts in forms.items():
        ((form, count),) = counts.most_common(1)
        is_json = count < len(data)
        feature = _tensor_feature(f"episode_metadata/{names[key]}", TEXT_FIELD if is_json else form)
        features[key] = replace(feature, is_flag_as_text=feature.dtype == TEXT and key not in not_flags), is_json
    return features


@dataclass(frozen=True)
class _Shard:
    name: str
    split: str
    positions: Sequence[int]
    work: int
    expected_bytes: int
    records: _Records

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        return {"bytes": sum(self.records.write(out, position, advance) for position in self.positions)}


def _shards(request: Request, records: _Records, dataset: str, splits: Mapping[str, list[int]]) -> Iterator[_Shard]:
    sizes = request.data.lengths * records.step_bytes() + metadata_bytes(request.data[0])
    share = np.clip(sizes.sum() // _SHARDS, _LEAST_SHARD_BYTES, _MOST_SHARD_BYTES)
    for split, positions in splits.items():
        spans = list(runs(starts_of(sizes[positions])[:-1] // share))
        digits = max(5, len(str(len(spans))))
        for number, (start, stop) in enumerate(spans):
            name = f"{dataset}-{split}.tfrecord-{number:0{digits}}-of-{len(spans):0{digits}}"
            own = positions[start:stop]
            work = int(request.data.lengths[own].sum()) * len(records.features)
            yield _Shard(name, split, own, work, int(sizes[own].sum()), records)


def _describe(info: dict[str, Any], shards: Sequence[_Shard], folder: Path, receipts: Mapping[str, Receipt]) -> None:
    """Write features.json, and `info` with the splits as dataset_info.json."""
    splits = [
        {
            "name": split,
            "filepathTemplate": "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
            "numBytes": str(sum(receipts[shard.name]["bytes"] for shard in shards if shard.split == split)),
            "shardLengths": [str(len(shard.positions)) for shard in shards if shard.split == split],
        }
        for split in dict.fromkeys(shard.split for shard in shards)
    ]
    (folder / "features.json").write_bytes(json.dumps(shards[0].records.declaration(), indent=2).encode())
    (folder / RLDS.opened_by).write_bytes(json.dumps(info | {"splits": splits}, indent=2).encode())


@dataclass(frozen=True)
class _Frames:
    """The JPEG or PNG frames of one field: copied where the source has such, and otherwise encoded."""

    request: Request
    key: str
    codec: str
    is_copied: bool

    @property
    def stored_as(self) -> str:
        how = ", copied" if self.is_copied else f", quality {self._quality}" if self.codec == "jpeg" else ""
        return self.codec.upper() + how

    @property
    def _quality(self) -> int:
        return self.request.options["quality"] or _QUALITY

    def of_episode(self, position: int) -> Iterator[bytes]:
        request, key = self.request, self.key
        if not self.is_copied:
            yield from (self._encode(frame) for piece in request.pieces(key, position) for frame in piece)
            return
        for step, data in enumerate(_stored(request.column(key), request.rows(key, position))):
            # A frame that is not what the others are is decoded, which mends it or tells what is wrong with it.
            is_usual = _codec_of(data, request.field(key)) == self.codec
            yield data if is_usual else self._encode(request.data[position][key][step])

    def _encode(self, frame: np.ndarray) -> bytes:
        return encode_jpeg(frame, self._quality) if self.codec == "jpeg" else encode_lossless(frame)


def _frames_of(request: Request, key: str) -> _Frames | None:
    """Return None for a field that TFDS's images cannot hold exactly."""
    field, options = request.field(key), request.options
    channels = {"uint8": ((), (1,), (3,), (4,)), "uint16": ((), (1,))}.get(field.dtype.name, ())
    if not (field.is_picture and field.shape[2:] in channels and field.nbytes):
        return None
    stored = _codec_of(next(_stored(request.column(key), request.rows(key, 0)[:1])), field)
    if not fits_jpeg(field):
        return _Frames(request, key, "png", stored == "png")
    asked = options["codec"] or ("jpeg" if options["quality"] else None)
    codec = asked or stored or ("png" if request.data.format == "rlds" else "jpeg")  # so a repair loses nothing
    return _Frames(request, key, codec, codec == stored and options["quality"] is None)


def _stored(column: Column, rows: np.ndarray) -> Iterator[bytes]:
    """Yield each row's image file. From the first that is damaged, they are empty."""
    done = 0
    if column.is_encoded:
        with suppress(DamageError):  # a request that failed is no reason to encode frames again
            for data in column.encoded(rows):
                done += 1
                yield bytes(data)
    yield from [b""] * (len(rows) - done)


def _codec_of(data: bytes, field: Field) -> str | None:
    """Return None unless it is a whole JPEG or PNG file of the field's own size, channels and depth."""
    form = (*field.shape[:2], *(field.shape[2:] or (1,)), 8 * field.dtype.itemsize)
    with suppress(ValueError, KeyError, struct.error):
        if data.startswith(b"\xff\xd8") and data.rfind(b"\xff\xd9") > data.rfind(b"\xff\xda"):
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            channels = {"Gray": 1, "YCbCr": 3, "RGB": 3}[colours]
            return "jpeg" if (height, width, channels, 8) == form else None
        signature, width, height, bits, colour_type = _PNG_HEADER.unpack_from(data)
        if signature == b"\x89PNG\r\n\x1a\n" and data.rfind(b"IEND") > 0:
            return "png" if (height, width, _PNG_CHANNELS[colour_type], bits) == form else None
    return None


def _tensor_feature(key: str, field: Field) -> Feature:
    """Without an encoding, TFDS stores float64 as float32. With one, it cannot decode wide unsigned integers."""
    dtype = field.dtype
    is_bulky = field.is_picture or (dtype.kind != "f" and not is_small(field))
    encoding = "zlib" if is_bulky else "bytes" if dtype == np.float64 else "none"
    return Feature(key, dtype, field.shape, "none" if dtype in (TEXT, np.uint32, np.uint64) else encoding)


def encode_rows(feature: Feature, rows: np.ndarray) -> _Chunks:
    """Return the bytes that these steps add to the feature's list."""
    if feature.dtype == TEXT:
        return _bytes_list(text.encode(errors="surrogateescape") for text in rows.flat)
    if feature.encoding != "none":
        raw = (row.tobytes() for row in rows.astype(feature.dtype.newbyteorder("<"), copy=False).reshape(len(rows), -1))
        return _bytes_list(zlib.compress(data, _ZLIB_LEVEL) if feature.encoding == "zlib" else data for data in raw)
    return [rows.astype("<f4").tobytes() if feature.dtype.kind == "f" else _varints(rows)]


def _bytes_list(values: Iterable[bytes]) -> _Chunks:
    return [chunk for value in values for chunk in (_header(1, len(value)), value)]


def _write_record(out: IO[bytes], lists: Iterable[tuple[Feature, _Chunks]], where: str) -> int:
    """Returns the size of the record's data."""
    entries = []
    for feature, chunks in lists:
        values = chunks if feature.list_kind == ListKind.BYTES else _nested(1, chunks)
        entry = [*_nested(1, [feature.key.encode()]), *_nested(2, _nested(feature.list_kind, values))]
        entries += _nested(1, entry)
    example = _nested(1, entries)
    size = sum(map(len, example))
    _require_fits(size, where)
    length, crc = struct.pack("<Q", size), 0
    out.write(length + struct.pack("<I", mask_crc(google_crc32c.value(length))))
    for chunk in example:
        crc = google_crc32c.extend(crc, chunk)
        out.write(chunk)
    out.write(struct.pack("<I", mask_crc(crc)))
    return size


def _require_fits(size: int, where: str) -> None:
    if size >= limits.MAX_RECORD_BYTES:
        raise DataError(
            f"{where} takes more than the {byte_size(limits.MAX_RECORD_BYTES)} that an RLDS record can hold. "
            "Write fewer fields or smaller frames."
        )


def _nested(number: int, chunks: _Chunks) -> _Chunks:
    return [_header(number, sum(map(len, chunks))), *chunks]


def _header(number: int, size: int) -> bytes:
    header = bytearray([number << 3 | 2])
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    header.append(size)
    return bytes(header)


def _varints(values: np.ndarray) -> bytes:
    rest = values.astype(np.int64).view(np.uint64).reshape(-1, 1) >> _VARINT_SHIFTS
    groups = (rest & np.uint64(0x7F)).astype(np.uint8) | (rest > 0x7F).astype(np.uint8) << 7
    return groups[(rest > 0) | (_VARINT_SHIFTS == 0)].tobytes()


def _node(kind: str, **content: Any) -> dict[str, Any]:
    return {"pythonClassName": _CLASS_PREFIX + kind, **content}


def _group() -> dict[str, Any]:
    return _node("features_dict.FeaturesDict", featuresDict={"features": {}})


def _leaf(feature: Feature, frames: _Frames | None) -> dict[str, Any]:
    if feature.dtype == TEXT and not feature.shape:
        return _node("text_feature.Text", text={})
    form = {
        "dtype": "string" if feature.dtype == TEXT else feature.dtype.name,
        "shape": {"dimensions": [str(size) for size in feature.shape]} if feature.shape else {},
    }
    if frames:
        return _node("image_feature.Image", image=form | {"encodingFormat": frames.codec})
    return _node("tensor_feature.Tensor", tensor=form | {"encoding": feature.encoding})
