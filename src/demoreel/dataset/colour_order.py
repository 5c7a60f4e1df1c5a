"""Decide which cameras have their red and blue swapped, so that every frame is served as RGB.

There is one rule. `Meaning.channel_order` holds the order in which the recorder stored a camera, and its column is
swapped exactly if that is BGR. A statement replaces the order, and the swap follows. That holds for demoreel's outputs
too, in which the swap has been written into the files.

The keyword of `open` and `edit` is a request in other terms, which `request_order` translates into a statement.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from demoreel.dataset.column import Column, has_rows
from demoreel.dataset.derived_columns import PerFrameColumn, swap_red_and_blue
from demoreel.dataset.field import Field
from demoreel.dataset.source import MIXED, Origin, Source, is_swapped_unasked
from demoreel.errors import DamageError, Problem, listing


def has_colour(field: Field) -> bool:
    """Tell whether a field's frames have a red and a blue channel."""
    return field.kind == "image" and field.shape[2:] in ((3,), (4,))


def state_order(source: Source, key: str, order: str, origin: Origin) -> Source:
    """Return the source in which the recorder stored a camera in this order, unless a higher authority has spoken."""
    column, before = source.columns[key], source.meaning.channel_order.get(key, "rgb")
    _require_colour(key, column.field)
    if not source.meaning.yields_to(origin, ("channel_order", key)):
        return source
    if isinstance(column, _ColoursByEpisode):
        column, before = column.inner, "rgb"
    if before == MIXED:
        raise ValueError(
            f"The episodes stored {key!r} in different colour orders, and each is corrected already. "
            "Give the order of a dataset when it is opened, before it is merged, edited or written."
        )
    return _with_order(source, key, column if order == before else swap_red_and_blue(column), order, origin)


def request_order(source: Source, key: str, order: str) -> Source:
    """Return the source after `open` or `edit` was given a camera's order.

    That word is about the frames as they would be if demoreel knew no recorder. So a script that corrects a known
    recorder's colours by itself does not undo demoreel's correction, either in the source or in an output.
    """
    _require_colour(key, source.column(key).field)
    meaning = source.meaning
    known = meaning.channel_order.get(key)
    if key in meaning.corrected:
        return source
    if known is None or is_swapped_unasked(meaning, key):
        return state_order(source, key, order, "user")
    if order == "rgb":
        return source
    opposite = {"rgb": "bgr", "bgr": "rgb", MIXED: MIXED}[known]  # the user asks for one more swap
    return _with_order(source, key, swap_red_and_blue(source.columns[key]), opposite, "user")


def state_orders_by_episode(source: Source, key: str, orders: np.ndarray) -> Source:
    """Apply what the table of recorders says of each episode: "rgb", "bgr", "unknown", or "" for nothing.

    Each episode is served as it would be if its file were opened alone, and one of unknown order is refused.
    """
    column = source.columns[key]
    has_frames = has_rows(column)
    found = {order for order in ("", "rgb", "bgr", "unknown") if order in orders[has_frames]}
    if found <= {""} or not source.meaning.yields_to("table", ("channel_order", key)):
        return source
    if found == {"bgr"} or found <= {"rgb", ""}:
        return state_order(source, key, max(found), "table")
    column = _ColoursByEpisode(column, orders, key)
    if unknown := [source.ids[episode] for episode in np.flatnonzero((orders == "unknown") & has_frames)]:
        source = replace(
            source, notes=[*source.notes, Problem(f"Frames of {listing(unknown)} are not served. {column.refusal}")]
        )
    return _with_order(source, key, column, MIXED, "table")


def _require_colour(key: str, field: Field) -> None:
    if not has_colour(field):
        raise ValueError(f"Only colour frames have a channel order, and {key!r} is {field.kind} {field.shape}.")


def _with_order(source: Source, key: str, column: Column, order: str, origin: Origin) -> Source:
    meaning = source.meaning
    is_as_written = order == meaning.channel_order.get(key)
    meaning = replace(
        meaning,
        channel_order={**meaning.channel_order, key: order},
        origins={**meaning.origins, ("channel_order", key): origin},
        corrected=meaning.corrected if is_as_written else meaning.corrected - {key},
    )
    return replace(source, columns={**source.columns, key: column}, meaning=meaning)


class _ColoursByEpisode(PerFrameColumn):
    """A camera whose episodes differ in their stored order. Reading one whose order is "unknown" raises DataError."""

    def __init__(self, inner: Column, orders: np.ndarray, key: str) -> None:
        super().__init__(inner, inner.field, swap_red_and_blue(inner).change)
        self._orders = orders
        self.refusal = (
            f"Files like these store {key!r} as RGB or as BGR, and nothing in this one tells which. Open the files of "
            "one robot at a time, or give the order: channel_order='rgb' or 'bgr' (--channel-order)."
        )

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        orders = self._orders[self.locate(rows)[0]].tolist()
        for order, frame in zip(orders, self.inner.each(rows), strict=True):
            if order == "unknown":
                raise DamageError(self.refusal)
            yield self.change(frame) if order == "bgr" else frame
