"""Read dataset_info.json, which lists the splits and their shards, and features.json, which describes a record."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import TEXT, TEXT_FIELD, Field, array_kind, picture_kind
from demoreel.dataset.small_columns import is_small
from demoreel.errors import DamageError
from demoreel.formats.rlds.records import ListKind
from demoreel.storage import limits
from demoreel.storage.decoding import Object, blaming, decode, get_entry
from demoreel.storage.documents import read_json
from demoreel.storage.locations import Location

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VARIABLE = re.compile(r"\{([^{}]*)\}")
UNKNOWN = -1
Shape = tuple[int, ...]
_STEPS = "steps"
# The description that demoreel gives to a flag that some episodes lack, since RLDS has no value for "not known".
FLAG_AS_TEXT = "A flag as JSON text: true, false, or null where it is not known."


class Shard(NamedTuple):
    """One TFRecord file, as dataset_info.json declares it."""

    path: str
    split: str
    first_episode: int  # within the split, by the declared lengths, so that ids do not move when a shard is lost
    episodes: int
    split_bytes: int = 0  # of the records of all the split's shards; 0 if it is not declared

    def episode_id(self, record: int) -> str:
        if record < self.episodes:
            return f"{self.split}/{self.first_episode + record}"
        return f"{self.split}/{PurePath(self.path).name}/{record}"  # undeclared: its number is the next shard's


def read_splits(path: Location) -> dict[str, list[Shard]]:
    info = read_json(path)
    with blaming(path):
        if (file_format := info.get("fileFormat") or "tfrecord") != "tfrecord":
            raise DamageError(
                f"{path} declares shards in the {file_format} format, and only tfrecord is read. "
                "Prepare the dataset with file_format='tfrecord'.",
                "unsupported",
            )
        if not info.get("splits"):
            text = f"{path} lists no splits, as an unfinished write leaves it. Write the dataset again."
            raise DamageError(text, "bad-metadata", file=path)
        splits = {get_entry(split, "name", str): split for split in get_entry(info, "splits", list[Object])}
        return {name: _shards(path.parent, get_entry(info, "name", str), split) for name, split in splits.items()}


def _shards(folder: Location, dataset: str, split: dict[str, Any]) -> list[Shard]:
    lengths = [int(length) for length in get_entry(split, "shardLengths", list[float | str], [])]
    if min(lengths, default=0) < 0:
        raise ValueError(f"a shard of {min(lengths)} episodes")
    template = get_entry(split, "filepathTemplate", str, "") or _DEFAULT_TEMPLATE
    size = int(declared) if (declared := str(split.get("numBytes"))).isdecimal() and len(declared) < 20 else 0
    shards, first = [], 0
    for number, length in enumerate(lengths):
        name = _file_name(template, dataset, split["name"], number, len(lengths))
        shards.append(Shard(str(folder / name), split["name"], first, length, size))
        first += length
    if len({shard.path for shard in shards}) < len(shards):
        raise ValueError(f"a filepathTemplate, {template!r}, that gives its shards one name")
    return shards


def _file_name(template: str, dataset: str, split: str, number: int, count: int) -> PurePath:
    digits = max(5, len(str(count)))
    index, total = f"{number:0{digits}}", f"{count:0{digits}}"
    values = {"DATASET": dataset, "SPLIT": split, "FILEFORMAT": "tfrecord"}
    values |= {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}
    text = _VARIABLE.sub(lambda match: values.get(match[1], match[0]), template)
    name = PurePath(text)
    if name.anchor or ".." in name.parts or "\0" in text:
        raise ValueError(f"a shard outside the dataset's folder, {text!r}")
    return name


_NUMBERS = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_DTYPES = {name: np.dtype(name) for name in (*_NUMBERS, "float16", "float32", "float64")} | {"string": TEXT}
# TFDS's classes, and the names under which the present layout stores their settings.
_CLASSES = {
    "FeaturesDict": "featuresDict",
    "Dataset": "sequence",
    "Sequence": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Image": "image",
    "Text": "text",
    "ClassLabel": "classLabel",
}


@dataclass(frozen=True)
class Feature:
    """One leaf of features.json. Any dimension may be UNKNOWN."""

    key: str  # within the record
    dtype: np.dtype
    item_shape: Shape = ()
    encoding: str = "none"  # or one bytes item per value: "bytes", "zlib", "image"
    sequences: Shape = ()  # the lengths of the Sequences around it, not counting the steps
    optional: bool = False
    is_flag_as_text: bool = False

    @cached_property
    def name(self) -> str:
        return self.key.removeprefix(f"{_STEPS}/" if self.in_steps else "episode_metadata/")

    @cached_property
    def in_steps(self) -> bool:
        return self.key.startswith(f"{_STEPS}/")

    @cached_property
    def shape(self) -> Shape:
        return self.sequences + self.item_shape

    @cached_property
    def list_kind(self) -> ListKind:
        if self.encoding != "none" or self.dtype == TEXT:
            return ListKind.BYTES
        return ListKind.FLOATS if self.dtype.kind == "f" else ListKind.INTEGERS

    @cached_property
    def is_ragged(self) -> bool:
        """Whether it lies in two or more Sequences. TFDS then stores it flat, beside the inner lengths."""
        return len(self.sequences) + self.in_steps > 1

    @cached_property
    def stores_shape(self) -> bool:
        return self.encoding in ("bytes", "zlib") and self.item_shape.count(UNKNOWN) > 1

    @cached_property
    def needs_row_index(self) -> bool:
        """Whether its steps may be read one by one, and differ in their stored size."""
        if self.list_kind == ListKind.FLOATS or self.dtype == TEXT:
            return False
        return self.encoding == "image" or UNKNOWN in self.shape or not is_small(self.field(self.shape))

    @cached_property
    def values_key(self) -> str:
        return self._stored_key("value", "ragged_flat_values")

    @property
    def shape_key(self) -> str:
        return self._stored_key("shape", "ragged_flat_values")

    def lengths_key(self, level: int) -> str:
        return self._stored_key("value", f"ragged_row_lengths_{level}")

    def field(self, shape: Shape) -> Field:
        if self.dtype == TEXT:
            return replace(TEXT_FIELD, shape=shape)
        is_frame = self.encoding == "image" and not self.sequences
        return Field(
            shape, self.dtype, picture_kind(self.name) if is_frame else array_kind(self.name, shape, self.dtype)
        )

    def _stored_key(self, part: str, ragged_part: str) -> str:
        return "/".join([self.key, *[part] * self.stores_shape, *[ragged_part] * self.is_ragged])


@dataclass(frozen=True)
class Schema:
    steps: list[Feature] = field(default_factory=list)
    metadata: list[Feature] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)


class _UnsupportedError(Exception):
    pass


def read_schema(path: Location) -> Schema:
    schema = Schema()
    with blaming(path):
        for key, kind, content, sequences in _leaves(path, read_json(path)):
            try:
                feature = _leaf(key, kind, content)
                if feature.in_steps and not sequences:
                    raise _UnsupportedError("'steps' is not a sequence")
                if not feature.in_steps and len(sequences) > 1:
                    raise _UnsupportedError("it is episode metadata in nested sequences")
            except _UnsupportedError as reason:
                schema.unread[Feature(key, TEXT).name] = str(reason)
                continue
            is_flag = content["description"] == FLAG_AS_TEXT and feature.dtype == TEXT
            feature = replace(feature, sequences=sequences[feature.in_steps :], is_flag_as_text=is_flag)
            limits.require_step_size(f"{path}: {key!r}", [abs(size) for size in feature.shape], feature.dtype.itemsize)
            (schema.steps if feature.in_steps else schema.metadata).append(feature)
    if not schema.steps:
        reasons = "".join(f" {key!r} is not read, because {reason}." for key, reason in list(schema.unread.items())[:3])
        raise DamageError(
            f"{path} declares no sequence named 'steps' with a readable feature, as RLDS has.{reasons}", "unsupported"
        )
    for features in (schema.steps, schema.metadata):
        features.sort(key=lambda feature: feature.key)  # TFDS writes them in another order each time
    return schema


def _leaves(
    path: Location, node: dict[str, Any], keys: tuple[str, ...] = (), sequences: Shape = (), depth: int = 0
) -> Iterator[tuple[str, str, dict[str, Any], Shape]]:
    """Yield the key, the kind and the content of each leaf, and the lengths of the Sequences around it."""
    limits.require_depth(path, depth)
    kind, content = _kind_and_content(node)
    if kind == "featuresDict":
        for name, child in get_entry(content, "features", dict[str, Object], {}).items():
            yield from _leaves(path, child, (*keys, name), sequences, depth + 1)
    elif kind == "sequence":
        inner = get_entry(content, "feature", Object)
        yield from _leaves(path, inner, keys, (*sequences, _dimension(content.get("length") or None)), depth + 1)
    else:
        yield "/".join(keys), kind, content | {"description": node.get("description")}, sequences


def _kind_and_content(node: dict[str, Any]) -> tuple[str, Any]:
    """Return a node of either layout as the present layout has it. The kind of an unknown class is its name."""
    if "type" not in node:
        kind = next((kind for kind in _CLASSES.values() if kind in node), None)
        if kind is not None:
            return kind, get_entry(node, kind, Object)
        name, is_proto = get_entry(node, "pythonClassName", str), False
        content = get_entry(node, "jsonFeature", Object, {}).get("json", {})
    else:
        name, content, is_proto = get_entry(node, "type", str), get_entry(node, "content", Any), "proto_cls" in node
    name = name.rpartition(".")[2]
    try:
        content = json.loads(content) if isinstance(content, str) else content
    except RecursionError:
        raise ValueError(f"nesting past the limit of {limits.MAX_DEPTH} levels") from None
    content = decode(Object, content, name) if name in _CLASSES else {}
    return _CLASSES.get(name, name), {"features": content} if name == "FeaturesDict" and not is_proto else content


def _leaf(key: str, kind: str, content: dict[str, Any]) -> Feature:
    if kind == "text":
        if content.get("use_encoder"):
            raise _UnsupportedError("it is text stored through one of TFDS's retired encoders")
        return Feature(key, TEXT, optional=bool(content.get("optional")))
    if kind == "classLabel":
        return Feature(key, np.dtype(np.int64))
    if kind not in ("tensor", "image"):
        raise _UnsupportedError(f"TFDS's {kind} feature is not supported")
    if get_entry(content, "dtype", str) not in _DTYPES:
        raise _UnsupportedError(f"its dtype, {content['dtype']}, is not supported")
    dtype, shape = _DTYPES[content["dtype"]], _shape(content.get("shape", ()))
    if kind == "image":
        if len(shape) != 3:
            raise _UnsupportedError(f"it is an image of {len(shape)} dimensions")
        return Feature(key, dtype, (*shape[:2], shape[2] or UNKNOWN), "image")  # 0 channels: as many as are stored
    encoding = (get_entry(content, "encoding", str, "") or "none").lower()
    if encoding not in (("none",) if dtype == TEXT else ("none", "bytes", "zlib")):
        raise _UnsupportedError(f"its encoding, {encoding}, is not supported")
    if encoding == "none" and shape.count(UNKNOWN) > 1:
        raise _UnsupportedError("it has several unknown dimensions, and their sizes are not stored")
    return Feature(key, dtype, shape, encoding, optional=bool(content.get("optional")))


def _shape(declared: Any) -> Shape:
    sizes = declared.get("dimensions", ()) if isinstance(declared, dict) else declared
    return tuple(map(_dimension, decode(list[Any], sizes, "shape")))


def _dimension(declared: Any) -> int:
    size = UNKNOWN if declared is None else int(decode(float | str, declared, "a size"))
    if size < UNKNOWN:
        raise ValueError(f"a dimension of {size}")
    return size
