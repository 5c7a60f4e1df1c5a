"""A dataset as LeRobot's policies see it: their names and dtypes, frames with the channels first, and statistics."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column, each_distinct
from demoreel.dataset.derived_columns import PerFrameColumn, cast, resize_frames
from demoreel.dataset.editing import apply_edit
from demoreel.dataset.field import TASK, Field
from demoreel.dataset.merging import merge
from demoreel.dataset.source import Roles, Source
from demoreel.dataset.view import View
from demoreel.errors import DataError, listing, unknown_name
from demoreel.formats.writing.naming import field_uses, make_distinct
from demoreel.formats.writing.training import for_training
from demoreel.media.edits import split_channels
from demoreel.storage.decoding import Object, as_numbers, blaming, get_entry
from demoreel.storage.documents import read_json
from demoreel.tools.stats.compute import stats as measure
from demoreel.transforms.statistics import MOST_DIMENSIONS, QUANTILES

ACTION, STATE = "action", "observation.state"
COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
Size = tuple[int, int] | None
Statistics = dict[str, dict[str, np.ndarray]]
_VECTORS = {"action": ACTION, "state": STATE}
_READ_BY_POLICIES = re.compile(r"action|observation\..+|next\.(reward|done|truncated)")
_MEASURED = ("min", "max", "mean", "std", *QUANTILES)
_DTYPES = {"f": np.float32, "i": np.int64, "u": np.int64, "b": np.bool_}
_MILLIMETRES = {"m": 1000, "mm": 1}


def as_lerobot(datasets: Sequence[View], mapping: Mapping[str, str | None], size: Size) -> View:
    """Return one view of all the episodes, which has only the fields that a policy can read, under LeRobot's names.

    `mapping` has the user's own names, and None for a field to leave out. Each goes to the datasets that have its key.
    """
    known = [key for data in datasets for key in data.fields]
    for key, name in mapping.items():
        if key not in known:
            raise unknown_name("field", key, known, " or ".join(str(data.path) for data in datasets))
        if name is not None and not _READ_BY_POLICIES.fullmatch(name):
            raise ValueError(
                f"LeRobot's policies would not read {name!r}. Map {key!r} to action, next.reward or observation.NAME."
            )
    named = [_with_names(data, {key: mapping[key] for key in mapping if key in data.fields}) for data in datasets]
    if len(named) == 1:
        return apply_edit(named[0][0], _Arrange(tuple(named[0][1].items()), size))
    shared = _shared_names(named, size)
    unnamed = tuple(name for name in shared if _has_unrelated_names([data.fields[keys[name]] for data, keys in named]))
    pairs = [tuple((name, keys[name]) for name in shared) for _, keys in named]
    return merge(apply_edit(data, _Arrange(own, size, unnamed)) for (data, _), own in zip(named, pairs, strict=True))


def _with_names(data: View, chosen: Mapping[str, str | None]) -> tuple[View, dict[str, str]]:
    """Return a view in which the action and the state are one field each, and the key there of each of LeRobot's."""
    is_lerobot, origins = data.source.recorded_formats == {"lerobot"}, data.source.meaning.origins
    own = {key: key for key in data.fields if is_lerobot and (_READ_BY_POLICIES.fullmatch(key) or key in COUNTERS)}
    # LeRobot's own vectors stay as they are, even where modality.json has named their parts.
    kept = {name: name for role, name in _VECTORS.items() if name in own and origins.get((role, "")) != "user"}
    to_rgb = [key for key in data.roles.cameras if data.fields[key].shape[2:] != (3,)]
    data = for_training(data, _VECTORS, {**kept, **chosen}, to_rgb)
    if is_lerobot:
        unwanted = set() if origins.get(("cameras", "")) != "user" else set(own) - set(data.roles.cameras)
        names = {key: key for key in own if not (key in unwanted and data.fields[key].is_picture)}
    else:
        names = {key: "next.reward" for key, use in field_uses(data).items() if use.role == "reward"}
        names = dict(list(names.items())[:1])
    names |= _camera_names(data, [key for key in data.roles.cameras if key not in names], tuple(names.values()))
    names = {key: name for key, name in names.items() if key not in chosen and data.fields[key].kind != "text"}
    keys = {name: key for key, name in names.items()}
    for role, name in _VECTORS.items():
        if (own_keys := getattr(data.roles, role)) and own_keys[0] not in chosen:
            keys[name] = own_keys[0]
    given = [name for name in chosen.values() if name]
    if repeated := [name for name, count in Counter(given).items() if count > 1]:
        raise ValueError(f"Several fields of {data.path} are mapped to {repeated[0]!r}. To join them, describe a role.")
    keys |= {name: key for key, name in chosen.items() if name}
    for name, key in keys.items():
        field = data.fields[key]
        if field.dtype.kind not in _DTYPES or (field.is_picture and name in _VECTORS.values()):
            raise ValueError(f"{key!r} holds {field.kind}, so it cannot be LeRobot's {name!r}.")
    if ACTION not in keys:
        numbers = [key for key, field in data.fields.items() if field.kind == "numeric"]
        raise DataError(
            f"The action of {data.path} is not known. Name its fields in a description (--describe FILE), or map one "
            f"(--map KEY=action). The fields of numbers are {listing(numbers, 30)}."
        )
    return data, keys


def _camera_names(data: View, cameras: Sequence[str], taken: tuple[str, ...]) -> dict[str, str]:
    """Name cameras as `convert` does, so that a policy fits a converted copy too."""
    uses = field_uses(data)
    names = {key: re.sub(r"[^\w.\- ]", "_", ".".join(["observation.images", *uses[key].path])) for key in cameras}
    return make_distinct(names, "/", taken)


def _shared_names(named: Sequence[tuple[View, dict[str, str]]], size: Size) -> list[str]:
    """List what all datasets have. A policy reads no mask of what is lacking, so a camera or a state must be in all."""
    first, first_keys = named[0]
    for data, keys in named:
        for name, key in keys.items():
            field = data.fields[key]
            if not (field.is_picture or name == STATE):
                continue
            for other, others in named:
                if name not in others:
                    cameras = [own for own, source in others.items() if other.fields[source].is_picture]
                    raise DataError(
                        f"{data.path} has {name!r}, and {other.path} has not. Its cameras are "
                        f"{listing(cameras) or 'none'}. Give {key!r} another name (--map {key}=NAME), or leave it out "
                        f"(--map {key}=)."
                    )
            usual = first.fields[first_keys[name]]
            if field.is_picture and size is None and field.shape[:2] != usual.shape[:2]:
                sizes = [listing(one.shape[:2], separator="x") for one in (usual, field)]
                raise DataError(
                    f"{name!r} is {sizes[0]} in {first.path}, but {sizes[1]} in {data.path}. Give both one --size HxW."
                )
    return [name for name in first_keys if name not in COUNTERS and all(name in keys for _, keys in named)]


def _has_unrelated_names(fields: Sequence[Field]) -> bool:
    """Tell whether datasets name their dimensions with no name in common, so that only positions can match them."""
    spellings = {frozenset(field.names) for field in fields if field.names}
    return len(spellings) > 1 and len(frozenset.union(*spellings)) == sum(map(len, spellings))


@dataclass(frozen=True)
class _Arrange:
    """The edit that keeps the task and the fields in `pairs`, each of which is LeRobot's name and the source's key."""

    pairs: tuple[tuple[str, str], ...]
    size: Size
    unnamed: tuple[str, ...] = ()

    def apply(self, data: View) -> Source:
        source = data.source
        columns = {name: self._column(name, source.column(key)) for name, key in self.pairs}
        names = {key: name for name, key in self.pairs}
        # A step that lacks a value of the state is no sample, and that must hold for every observation.
        state = [key for key, one in columns.items() if key.startswith("observation.") and not one.field.is_picture]
        roles = Roles((ACTION,), tuple(state), tuple(key for key, one in columns.items() if one.field.kind == "image"))
        meaning = replace(source.meaning.rekeyed(names.get), roles=roles, action_is_next_state=False)
        time_key = "timestamp" if names.get(source.time_key or "") == "timestamp" else None
        columns[TASK] = source.column(TASK)
        return replace(source, columns=columns, meaning=meaning, time_key=time_key)

    def _column(self, name: str, column: Column) -> Column:
        field = column.field
        if field.is_picture:
            return resize_frames(column, self.size) if self.size else column
        if name not in _VECTORS.values():
            return cast(column, np.dtype(_DTYPES[field.dtype.kind]))
        names = None if name in self.unnamed else field.names
        vector = replace(field, shape=(math.prod(field.shape),), dtype=np.dtype(np.float32), names=names)
        return column if vector == field else ChangedColumn(column, partial(_as_vectors, vector.shape), vector)


def _as_vectors(shape: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), *shape).astype(np.float32)


@dataclass(frozen=True)
class ChannelsFirst:
    """The edit that turns frames to [C, H, W] as they are read, and so on the threads that decode them.

    Colour stays uint8, which the trainer scales on its device. Any other becomes float32, with depth in `depth_unit`.
    """

    depth_unit: str

    def apply(self, data: View) -> Source:
        columns = data.source.columns
        planes = {key: _Planes(column, self.depth_unit) for key, column in columns.items() if column.field.is_picture}
        return replace(data.source, columns={**columns, **planes})


class _Planes(PerFrameColumn):
    def __init__(self, inner: Column, depth_unit: str) -> None:
        stored = inner.field
        dtype = np.dtype(np.uint8 if is_colour_bytes(stored) else np.float32)
        super().__init__(inner, Field(((*stored.shape, 1)[2], *stored.shape[:2]), dtype, stored.kind), self._turn)
        self._scale = np.float32(_scale_of(stored, depth_unit))

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        for frame, slots in each_distinct(self._of_one_size, self.inner.field, rows):
            for slot in slots:
                self._turn(frame, out[slot])

    def _of_one_size(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for frame in self.inner.each(rows):
            if frame.shape[:2] != self.field.shape[1:]:
                own, usual = (listing(size, separator="x") for size in (frame.shape[:2], self.field.shape[1:]))
                raise DataError(f"This frame is {own}, and others are {usual}. Give them one size with --size HxW.")
            yield frame

    def _turn(self, frame: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        frame = frame.reshape(*frame.shape[:2], -1)
        out = np.empty((frame.shape[2], *frame.shape[:2]), self.field.dtype) if out is None else out
        if out.dtype == np.uint8:
            split_channels(frame, out)
        else:
            np.multiply(frame.transpose(2, 0, 1), self._scale, out=out, dtype=np.float32)
        return out


def is_colour_bytes(field: Field) -> bool:
    return field.kind == "image" and field.dtype == np.uint8


def _scale_of(field: Field, depth_unit: str) -> float:
    if field.kind == "image" and field.dtype.kind in "ui":
        return 1 / np.iinfo(field.dtype).max
    return _MILLIMETRES[field.unit] / _MILLIMETRES[depth_unit] if field.unit in _MILLIMETRES else 1


def features_of(data: View, declared: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Describe the fields as meta/info.json does. `declared` are the features of a LeRobot source."""
    features: dict[str, dict[str, Any]] = {}
    # A policy takes its cameras in this order.
    for key in [*(key for key in declared if key in data.fields), *data.fields]:
        if (field := data.fields[key]).is_picture:
            features[key] = {
                "dtype": "image" if declared.get(key, {}).get("dtype") == "image" else "video",
                "shape": (*field.shape, 1)[:3],
                "names": ["height", "width", "channels"],
                "info": {"is_depth_map": field.kind != "image"},
            }
        elif key != TASK:
            names = field.names and list(field.names)
            features[key] = {"dtype": field.dtype.name, "shape": field.shape or (1,), "names": names}
    return features


def declared_by(datasets: Sequence[View]) -> dict[str, Any]:
    """Read meta/info.json, if there is one dataset and it is LeRobot's."""
    is_lerobot = len(datasets) == 1 and datasets[0].format == "lerobot"
    return read_json(datasets[0].path / "meta" / "info.json") if is_lerobot else {}


def stored_statistics(datasets: Sequence[View]) -> Statistics:
    """Read meta/stats.json, if there is one dataset and it is a whole LeRobot dataset as it was recorded."""
    data, file = datasets[0], datasets[0].path / "meta" / "stats.json"
    is_changed = data.source.edits or data.source.options.channel_order or len(data) < len(data.source.ids)
    if len(datasets) > 1 or data.format != "lerobot" or is_changed or not file.is_file():
        return {}
    document = read_json(file)
    with blaming(file):
        entries = {key: get_entry(document, key, Object) for key in document if _READ_BY_POLICIES.fullmatch(key)}
        return {
            key: {name: np.atleast_1d(as_numbers(values, f"{key}.{name}")) for name, values in entry.items()}
            for key, entry in entries.items()
        }


def statistics_of(data: View, stored: Statistics, depth_unit: str) -> Statistics:
    """Return the statistics of each feature in LeRobot's shapes. Whatever `stored` lacks is measured."""
    found: Statistics = {}
    for key, field in data.fields.items():
        if not _READ_BY_POLICIES.fullmatch(key):
            continue
        shape = ((*field.shape, 1)[2], 1, 1) if field.is_picture else field.shape or (1,)
        own = stored.get(key, {}) if field.kind in ("numeric", "image") else {}  # that of depth may be in any unit
        # LeRobot keeps a matrix's statistics for each column, and broadcasts them.
        own = own if "mean" in own and own["mean"].shape in (shape, shape[-1:]) else {}
        if not own.keys() >= set(_MEASURED):
            is_huge = not field.is_picture and math.prod(shape) > MOST_DIMENSIONS
            measured = measure(data, key, quantiles=not is_huge)[key]
            scale = _scale_of(field, depth_unit) if field.is_picture and not is_colour_bytes(field) else 1
            arrays = {name: values for name in _MEASURED if (values := measured[name]) is not None}
            count = np.array([measured.notes.get("frames", measured.notes["steps"])])
            own = {name: values.reshape(shape) * scale for name, values in arrays.items()} | {"count": count} | own
        found[key] = own
    return found
