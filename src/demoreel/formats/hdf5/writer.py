"""Write robomimic's layout. Arrays are contiguous, so once h5py has made room for them any thread can fill them in."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5g, h5p, h5s, h5t

from demoreel.dataset.field import TEXT, Field
from demoreel.errors import DataError
from demoreel.formats.hdf5.episodes import SPLITS_GROUP
from demoreel.formats.saved_meaning import ATTRIBUTE

# They describe the source's file, and are worked out again for this one.
_RECOUNTED = ("total", "num_samples", "fps", ATTRIBUTE)
# robomimic's training script reads this even if it runs no simulator.
_NO_ENVIRONMENT = json.dumps({"env_name": "", "type": None, "env_kwargs": {}})


class Demo(NamedTuple):
    source_id: str
    steps: int
    arrays: Mapping[str, Field]  # to be filled in
    texts: Mapping[str, np.ndarray]
    attributes: Mapping[str, np.ndarray]


def holds(field: Field) -> bool:
    return field.kind == "text" or field.dtype.kind in "biuf"


def lay_out(
    out: IO[bytes], demos: Iterable[Demo], masks: Mapping[str, Sequence[int]], fps: float | None, meaning: str
) -> list[list[int]]:
    """Write all but the numbers. Returns, for each demo, the offset of each of its arrays."""
    rate = {} if fps is None else {"fps": fps}
    offsets: list[list[int]] = []
    with h5py.File(out, "w") as file:
        _limit_cache(file)
        data, total = file.create_group("data"), 0
        for demo in demos:
            group = _demo_group(data, len(offsets))
            _describe(group, demo)
            group.attrs.update({"num_samples": demo.steps, **rate})
            offsets.append([_reserve(group, name, demo.steps, field) for name, field in demo.arrays.items()])
            total += demo.steps
        data.attrs.update({"total": total, "env_args": data["demo_0"].attrs.get("env_args", _NO_ENVIRONMENT), **rate})
        data.attrs[ATTRIBUTE] = meaning
        for name, numbers in masks.items():
            file[SPLITS_GROUP + name] = np.array([f"demo_{number}" for number in numbers], "S")
    return offsets


@contextmanager
def filling(path: Path) -> Iterator[Callable[[int, np.ndarray], None]]:
    """Yields a function that writes values at an offset. They are on disk when the block ends."""
    with path.open("r+b") as file:

        def fill(offset: int, values: np.ndarray) -> None:
            file.seek(offset)
            file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

        yield fill
        file.flush()
        os.fsync(file.fileno())


def _demo_group(data: h5py.Group, number: int) -> h5py.Group:
    """It keeps the order of creation, which allows large attributes, but no time, so equal data gives equal bytes."""
    properties, ordered = h5p.create(h5p.GROUP_CREATE), h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED
    properties.set_link_creation_order(ordered)
    properties.set_attr_creation_order(ordered)
    properties.set_obj_track_times(False)
    return h5py.Group(h5g.create(data.id, f"demo_{number}".encode(), gcpl=properties))


def _limit_cache(file: h5py.File) -> None:
    """HDF5 would keep the headers of thousands of arrays, at many times their size on disk."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = 128 << 10
    file.id.set_mdc_config(config)


def _describe(group: h5py.Group, demo: Demo) -> None:
    for name, values in demo.texts.items():
        group[name] = _storable(values, name, demo)
    for name, values in demo.attributes.items():
        if name not in _RECOUNTED:
            group.attrs[name.encode(errors="surrogateescape")] = _storable(values, name, demo)


def _storable(values: np.ndarray, name: str, demo: Demo) -> np.ndarray:
    if values.dtype != TEXT:
        return values
    texts = [text.encode(errors="surrogateescape") for text in values.flat]
    if any(b"\0" in text for text in texts):
        raise DataError(
            f"{name!r} of episode {demo.source_id} has text with a zero byte, which HDF5's strings cannot hold. "
            "Leave it out, or choose another target."
        )
    return np.array(texts, h5py.string_dtype()).reshape(values.shape)


def _reserve(group: h5py.Group, name: str, steps: int, field: Field) -> int:
    parent, _, leaf = name.rpartition("/")
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5d.FILL_TIME_NEVER)
    properties.set_obj_track_times(False)
    holder = group.require_group(parent) if parent else group
    stored, space = h5t.py_create(field.dtype, logical=True), h5s.create_simple((steps, *field.shape))
    array = h5d.create(holder.id, leaf.encode(), stored, space, dcpl=properties)
    if field.names:
        h5py.Dataset(array).attrs["names"] = list(field.names)
    return array.get_offset() or 0  # none if it has no values
