"""The raw structure of any HDF5 file, whether or not it is a dataset. No large array is read whole."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import h5py
import numpy as np

from demoreel.dataset.small_columns import as_text
from demoreel.formats.hdf5.h5_files import H5PY_ERRORS, opened
from demoreel.formats.hdf5.timesteps.layout import as_name, members
from demoreel.formats.outline import PREVIEW_ELEMENTS, Item, preview
from demoreel.storage.files import SourceFile

_MAX_PREVIEW_BYTES = 64 << 20
_EMPTY = "(empty)"


@contextmanager
def outline(file: SourceFile) -> Iterator[Item]:
    """The root group, which can be explored until the block ends."""
    with opened(file) as handle:
        yield _item(handle["/"])


def _member(group: h5py.Group, name: str) -> Item:
    link = None
    try:
        link = _link_target(group, as_name(name))
        item = _item(group[as_name(name)])
    except H5PY_ERRORS as error:
        return Item("unreadable", link=link, problem="broken link" if link else f"HDF5 cannot read it: {error}")
    return replace(item, link=link) if link else item


def _link_target(group: h5py.Group, name: bytes) -> str | None:
    if group.id.links.get_info(name).type == h5py.h5l.TYPE_HARD:
        return None
    target = group.id.links.get_val(name)
    return as_text(target) if isinstance(target, bytes) else ":".join(map(as_text, target))


def _item(node: Any) -> Item:
    attributes: dict[str, Any] = {as_text(name): partial(_attribute, node, name) for name in node.attrs}
    if isinstance(node, h5py.Group):
        names = [as_text(name) for name in members(node.id)]  # now, so that damage is told of this group alone
        return Item("group", identity=node.id, members=names.copy, member=partial(_member, node), attributes=attributes)
    if isinstance(node, h5py.Datatype):
        return Item("datatype", dtype=_dtype_name(node.dtype), attributes=attributes)
    return Item("dataset", node.shape, _dtype_name(node.dtype), attributes=attributes, preview=partial(_values, node))


def _dtype_name(dtype: np.dtype) -> str:
    if text := h5py.check_string_dtype(dtype):
        return "text" if text.length is None else f"text[{text.length}]"
    if (element := h5py.check_vlen_dtype(dtype)) is not None:
        return f"variable-length {np.dtype(element)}"
    return "reference" if h5py.check_ref_dtype(dtype) else str(dtype)


def _attribute(node: Any, name: str | bytes) -> str:
    try:
        value = node.attrs[name]
    except H5PY_ERRORS as error:
        return f"(cannot be read: {error})"
    return _EMPTY if isinstance(value, h5py.Empty) else preview(value)


def _values(dataset: h5py.Dataset) -> str:
    try:
        if dataset.shape is None:
            return _EMPTY
        total = math.prod(dataset.shape)
        if not total:
            return "[]"
        # HDF5 unpacks a compressed chunk whole, however little of it is asked for.
        is_packed = dataset.chunks and dataset.id.get_create_plist().get_nfilters()
        cost = max(math.prod(dataset.chunks) if is_packed else 0, min(total, PREVIEW_ELEMENTS))
        if cost * dataset.dtype.itemsize > _MAX_PREVIEW_BYTES:
            return "(stored in pieces too large to preview)"
        values = dataset[_first_elements(dataset.shape)]
        return preview(values) if dataset.dtype.subdtype or not dataset.shape else preview(values, total)
    except H5PY_ERRORS as error:
        return f"(cannot be read: {error})"


def _first_elements(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The smallest block that starts with the array's first few elements, in the same order."""
    block, wanted = [], PREVIEW_ELEMENTS
    for size in reversed(shape):
        block.append(slice(min(size, wanted)))
        wanted = -(-wanted // size)
    return tuple(reversed(block))
