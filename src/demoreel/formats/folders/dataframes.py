"""Take the columns out of a pickled pandas table, without pandas.

Its classes arrive as records, whose arguments are named "0", "1" and so on. The table is a list of blocks. Each has the
values of some columns, and their places among all.
"""

from typing import Any

import numpy as np

from demoreel.storage import limits
from demoreel.storage.pickles import Pickled, PickledArray

_ARROW_TEXTS = ("string", "large_string")


def is_table(record: dict[Any, Any]) -> bool:
    return record.get("_typ") in ("dataframe", "series") if isinstance(record.get("_typ"), str) else False


def columns_of(record: dict[Any, Any], pickled: Pickled) -> Any:
    """Return the columns by name, or one array if they have only pandas' numbers, as a table of text would.

    A column is an array, a list of parts of the pickle, or None if it is of an unknown kind. Raises ValueError,
    TypeError or LookupError for a table that is laid out in an unknown way.
    """
    manager = record.get("_mgr") or record["_data"]
    if "state" in manager:  # a Series, or a table from before pandas 1.3
        state = manager["state"][3]["0.14.1"]
        axes, blocks = state["axes"], [(block["values"], block["mgr_locs"]) for block in state["blocks"]]
    else:
        axes, blocks = manager["1"], [(block["0"], block["1"]) for block in manager["0"]]
    names: list[Any]
    if record["_typ"] == "series":
        names, columns = [0], {0: _rows(blocks[0][0], pickled)[0]}
    else:
        columns = {}
        for values, places in blocks:
            rows = _rows(values, pickled)
            own = pickled.whole(places).tolist() if isinstance(places, PickledArray) else _range(places, len(rows))
            columns |= zip(own, rows, strict=True)
        levels = [labels for _, labels in _levels(axes[0]["1"], pickled)]
        names = (
            list(levels[0])
            if len(levels) == 1
            else ["_".join(map(str, own)).strip("_") for own in zip(*levels, strict=True)]
        )
    if len(set(names)) < len(names):
        raise ValueError("two columns have one name")
    table = {str(name): columns[place] for place, name in enumerate(names)}
    if names == list(range(len(names))) and all(isinstance(one, np.ndarray) for one in table.values()):
        table = {"": np.ma.stack(list(table.values()), axis=1) if len(names) > 1 else table["0"]}
    index = axes[-1]["1"]
    if (index.get("start"), index.get("step"), index.get("name")) != (0, 1, None):  # which tells nothing
        for name, labels in _levels(index, pickled):
            table.setdefault(str(name or "index"), labels)
    return table[""] if list(table) == [""] else table


def _range(stated: dict[str, Any], count: int) -> range:
    """Return so many numbers of a slice."""
    start, step = stated.get("0", 0), stated.get("2", 1)
    return range(start, start + count * step, step)


def _levels(index: dict[str, Any], pickled: Pickled) -> list[tuple[Any, Any]]:
    """Return the name and the labels of each level of an index."""
    if "levels" not in index:
        return [(index.get("name"), _labels(index, pickled))]
    levels = zip(index["names"], index["levels"], index["codes"], strict=True)
    return [(name, _coded(_labels(level["1"], pickled), pickled.whole(codes))) for name, level, codes in levels]


def _labels(index: dict[str, Any], pickled: Pickled) -> Any:
    if "data" in index:
        return _rows(index["data"], pickled)[0]
    labels = range(index["start"], index["stop"], index["step"])
    if len(labels) > limits.MAX_EPISODE_STEPS:
        raise ValueError(f"its index has {len(labels):,} labels")
    return np.array(labels)


def _coded(labels: Any, codes: np.ndarray) -> list[Any]:
    labels = labels.tolist() if isinstance(labels, np.ndarray) else labels
    return [labels[code] if code >= 0 else None for code in codes.tolist()]


def _rows(values: Any, pickled: Pickled) -> list[Any]:
    """Return the columns in a block. Dates become nanoseconds."""
    if isinstance(values, PickledArray):
        if values.tick:
            return list(np.ma.atleast_2d(pickled.nanoseconds(values)))
        count = values.shape[values.axes[0]] if len(values.shape) > 1 else 1
        if values.dtype is None:
            return [None] * count
        if not values.dtype.hasobject:
            return list(pickled.whole(values).reshape(count, -1))
        cells = [None if isinstance(one, float) and np.isnan(one) else one for one in values.payload]
        size = len(cells) // count
        return [cells[row * size : (row + 1) * size] for row in range(count)]
    if "_mask" in values:
        return [np.ma.array(pickled.whole(values["_data"]), mask=pickled.whole(values["_mask"]))]
    if arrow := values.get("_pa_array"):
        pieces = [_arrow_texts(one["0"], pickled) for one in (arrow["0"] if isinstance(arrow["0"], list) else [arrow])]
        return [None if None in pieces else [text for piece in pieces for text in piece or ()]]
    if "state" not in values:
        return [None]
    kind, inner = values["state"][:2]
    if isinstance(kind, dict) and "categories" in kind:
        return [_coded(_labels(kind["categories"]["1"], pickled), pickled.whole(inner))]
    if isinstance(kind, dict) and str(kind.get("0")).startswith("period"):  # whose numbers mean nothing alone
        return [None]
    return _rows(inner, pickled)


def _bytes_of(part: Any, pickled: Pickled) -> bytes:
    """Unwrap a buffer. Before protocol 5, a bytearray is one more record around its bytes."""
    return _bytes_of(part.get("0", b""), pickled) if isinstance(part, dict) else pickled.whole(part)


def _arrow_texts(state: tuple[Any, ...], pickled: Pickled) -> list[str | None] | None:
    import pyarrow as pa

    kind, length, _, offset, buffers = state[:5]
    if kind.get("0") not in _ARROW_TEXTS:
        return None
    own = [one and pa.py_buffer(_bytes_of(one, pickled)) for one in buffers]
    texts = pa.Array.from_buffers(pa.type_for_alias(kind["0"]), length, own, offset=offset)
    texts.validate(full=True)  # before anything follows its offsets
    return texts.to_pylist()
