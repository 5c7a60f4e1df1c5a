"""Write what TFDS reads: records of `tf.train.Example`, features.json and dataset_info.json."""

import json
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

import google_crc32c
import numpy as np

from demoreel.dataset.field import TEXT, Field
from demoreel.dataset.small_columns import is_small
from demoreel.errors import DataError, byte_size
from demoreel.formats.rlds.example import ListKind
from demoreel.formats.rlds.features import Feature
from demoreel.formats.rlds.records import masked
from demoreel.storage import limits

_CLASS_PREFIX = "tensorflow_datasets.core.features."
_ZLIB_LEVEL = 1
_VARINT_SHIFTS = np.arange(0, 64, 7, dtype=np.uint64)
Chunks = list[bytes]


def holds(field: Field) -> bool:
    return field.kind == "text" or (field.dtype.kind in "biuf" and field.dtype.itemsize <= 8)


def tensor_feature(key: str, field: Field) -> Feature:
    """Without an encoding, TFDS stores float64 as float32. With one, it cannot decode wide unsigned integers."""
    dtype = field.dtype
    is_bulky = field.is_picture or (dtype.kind != "f" and not is_small(field))
    encoding = "zlib" if is_bulky else "bytes" if dtype == np.float64 else "none"
    return Feature(key, dtype, field.shape, "none" if dtype in (TEXT, np.uint32, np.uint64) else encoding)


def encode_rows(feature: Feature, rows: np.ndarray) -> Chunks:
    """What these steps add to the feature's list."""
    if feature.dtype == TEXT:
        return items(text.encode(errors="surrogateescape") for text in rows.flat)
    if feature.encoding != "none":
        raw = (row.tobytes() for row in rows.astype(feature.dtype.newbyteorder("<"), copy=False).reshape(len(rows), -1))
        return items(zlib.compress(data, _ZLIB_LEVEL) if feature.encoding == "zlib" else data for data in raw)
    return [rows.astype("<f4").tobytes() if feature.dtype.kind == "f" else _varints(rows)]


def items(values: Iterable[bytes]) -> Chunks:
    return [chunk for value in values for chunk in (_header(1, len(value)), value)]


def write_record(out: IO[bytes], lists: Iterable[tuple[Feature, Chunks]], where: str) -> int:
    """Returns the size of the record's data."""
    entries = []
    for feature, chunks in lists:
        values = chunks if feature.list_kind == ListKind.BYTES else _nested(1, chunks)
        entry = [*_nested(1, [feature.key.encode()]), *_nested(2, _nested(feature.list_kind, values))]
        entries += _nested(1, entry)
    example = _nested(1, entries)
    size = sum(map(len, example))
    require_fits(size, where)
    length, crc = struct.pack("<Q", size), 0
    out.write(length + struct.pack("<I", masked(google_crc32c.value(length))))
    for chunk in example:
        crc = google_crc32c.extend(crc, chunk)
        out.write(chunk)
    out.write(struct.pack("<I", masked(crc)))
    return size


def require_fits(size: int, where: str) -> None:
    if size >= limits.MAX_RECORD_BYTES:
        raise DataError(
            f"{where} takes more than the {byte_size(limits.MAX_RECORD_BYTES)} that an RLDS record can hold. "
            "Write fewer fields or smaller frames."
        )


def _nested(number: int, chunks: Chunks) -> Chunks:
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


def features_json(features: Iterable[Feature], formats: Mapping[str, str], notes: Mapping[str, str]) -> bytes:
    """`formats` has "jpeg" or "png" for each image, and `notes` descriptions, both by key."""
    root = _group()
    for feature in features:
        *groups, name = feature.key.split("/")
        node = root
        for group in groups:
            node = node["featuresDict"]["features"].setdefault(group, _group())
        note = {"description": notes[feature.key]} if feature.key in notes else {}
        node["featuresDict"]["features"][name] = _leaf(feature, formats) | note
    top = root["featuresDict"]["features"]
    top["steps"] = _node("dataset_feature.Dataset", sequence={"feature": top["steps"], "length": "-1"})
    return json.dumps(root, indent=2).encode()


def _node(kind: str, **content: Any) -> dict[str, Any]:
    return {"pythonClassName": _CLASS_PREFIX + kind, **content}


def _group() -> dict[str, Any]:
    return _node("features_dict.FeaturesDict", featuresDict={"features": {}})


def _leaf(feature: Feature, formats: Mapping[str, str]) -> dict[str, Any]:
    if feature.dtype == TEXT and not feature.shape:
        return _node("text_feature.Text", text={})
    form = {
        "dtype": "string" if feature.dtype == TEXT else feature.dtype.name,
        "shape": {"dimensions": [str(size) for size in feature.shape]} if feature.shape else {},
    }
    if feature.encoding == "image":
        return _node("image_feature.Image", image=form | {"encodingFormat": formats[feature.key]})
    return _node("tensor_feature.Tensor", tensor=form | {"encoding": feature.encoding})


def shard_name(dataset: str, split: str, number: int, count: int) -> str:
    digits = max(5, len(str(count)))
    return f"{dataset}-{split}.tfrecord-{number:0{digits}}-of-{count:0{digits}}"


def dataset_info_json(dataset: str, version: str, splits: Mapping[str, Sequence[tuple[int, int]]]) -> bytes:
    """`splits` has the number of episodes and of bytes in each shard."""
    described = [
        {
            "name": name,
            "filepathTemplate": "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
            "numBytes": str(sum(size for _, size in shards)),
            "shardLengths": [str(episodes) for episodes, _ in shards],
        }
        for name, shards in splits.items()
    ]
    info = {"name": dataset, "version": version, "fileFormat": "tfrecord", "splits": described}
    return json.dumps(info, indent=2).encode()
