"""The raw structure of any HDF5 file, whether or not it is a dataset. No large array is read whole."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import h5py
import numpy as np

from demoreel.dataset.field import as_text
from demoreel.errors import UNREADABLE
from demoreel.formats.hdf5.files import H5PY_ERRORS, as_name, members, open_for_one_pass
from demoreel.formats.outline import PREVIEW_ELEMENTS, Item, preview
from demoreel.storage.files import SourceFile, children
from demoreel.storage.locations import Location

_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
_MAX_PREVIEW_BYTES = 64 << 20
_EMPTY = "(empty)"


def outline(path: Location, open_files: ExitStack) -> Item:
    """Return a file's root group, or a folder of files. It can be explored until `open_files` is closed."""
    if not path.is_dir():
        file_id = open_files.enter_context(open_for_one_pass(SourceFile.at(path)))
        return _item(h5py.h5g.open(file_id, b"/"))
    current = open_files.enter_context(ExitStack())

    def member(name: str) -> Item:
        current.close()  # members are explored one after another, and a folder can hold more than may be open
        try:
            return outline(path / name, current)
        except UNREADABLE as error:
            return Item("unreadable", problem=str(error))

    names = [child.name for child in children(path) if child.is_dir() or child.suffix.lower() in _SUFFIXES]
    return Item("group", identity=path.resolve(), members=names.copy, member=member)


def _member(group: Any, name: str) -> Item:
    link = None
    try:
        link = _link_target(group, as_name(name))
        item = _item(h5py.h5o.open(group, as_name(name)))
    except H5PY_ERRORS as error:
        return Item("unreadable", link=link, problem="broken link" if link else f"HDF5 cannot read it: {error}")
    return replace(item, link=link) if link else item


def _link_target(group: Any, name: bytes) -> str | None:
    if group.links.get_info(name).type == h5py.h5l.TYPE_HARD:
        return None
    target = group.links.get_val(name)
    return as_text(target) if isinstance(target, bytes) else ":".join(map(as_text, target))


def _item(node: Any) -> Item:
    """From a low-level identifier, since comparing folded siblings can visit a million of them."""
    attributes: dict[str, Any] = {}
    if h5py.h5a.get_num_attrs(node):
        stored = h5py.HLObject(node).attrs
        attributes = {as_text(name): partial(_attribute, stored, name) for name in stored}
    if isinstance(node, h5py.h5g.GroupID):
        names = [as_text(name) for name in members(node)]  # now, so that damage is told of this group alone
        return Item("group", identity=node, members=names.copy, member=partial(_member, node), attributes=attributes)
    if isinstance(node, h5py.h5t.TypeID):
        return Item("datatype", dtype=_dtype_name(node.dtype), attributes=attributes)
    return Item("dataset", node.shape, _dtype_name(node.dtype), attributes=attributes, preview=partial(_values, node))


def _dtype_name(dtype: np.dtype) -> str:
    if text := h5py.check_string_dtype(dtype):
        return "text" if text.length is None else f"text[{text.length}]"
    if (element := h5py.check_vlen_dtype(dtype)) is not None:
        return f"variable-length {np.dtype(element)}"
    return "reference" if h5py.check_ref_dtype(dtype) else str(dtype)


def _attribute(attributes: h5py.AttributeManager, name: str | bytes) -> str:
    try:
        value = attributes[name]
    except H5PY_ERRORS as error:
        return f"(cannot be read: {error})"
    return _EMPTY if isinstance(value, h5py.Empty) else preview(value)


def _values(node: Any) -> str:
    try:
        dataset = h5py.Dataset(node)
        if dataset.shape is None:
            return _EMPTY
        total = math.prod(dataset.shape)
        if not total:
            return "[]"
        if dataset.external:  # HDF5 would look on this machine, wherever the file is
            return "(stored in other files)"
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
