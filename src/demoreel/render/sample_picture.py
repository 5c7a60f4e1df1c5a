"""Draw a sample: its texts, its frames, and a small chart for each dimension of a chunk. Padding is orange."""

import io
import math

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from demoreel.dataset.column import runs
from demoreel.dataset.view import View, locations_of
from demoreel.render.canvas import FAINT, INK, PADDING, PADDING_TINT, PAGE_WIDTH, PAPER, REAL, RULE, Block, page
from demoreel.render.display import colourize, evenly_spaced
from demoreel.storage.locations import Location
from demoreel.storage.outputs import require_apart, require_replaceable, write_whole
from demoreel.tools.sample import Entry, Sample, finite_range, number_text

_SIGNATURE = ("Software", "demoreel sample")
_MOST_KEYS, _MOST_FRAMES, _MOST_DIMS, _MOST_POINTS, _MOST_DOTS = 32, 8, 48, 1000, 32
_HEADING, _LINE = 26, 22
_FRAME_SIDE, _FRAME_GAP, _FRAME_CAPTION = 270, 6, 22
_CHART_COLUMNS, _CHART_HEIGHT, _AXIS_ROOM = 4, 132, 66


def check_destination(out: Location, data: View) -> None:
    """Refuse a path that the picture may not be written to. Only an earlier picture is ever replaced."""
    if out.suffix.lower() != ".png":
        raise ValueError(f"The picture is a PNG, so its name must end in .png, unlike {out}.")
    require_apart(locations_of(data), out)
    require_replaceable(out, "a picture drawn by `demoreel sample`", _is_ours)


def save_picture(sample: Sample, out: Location) -> None:
    content, notes = io.BytesIO(), PngInfo()
    notes.add_text(*_SIGNATURE)
    picture(sample).save(content, "PNG", pnginfo=notes, compress_level=3)
    write_whole(out, content.getvalue())


def picture(sample: Sample) -> Image.Image:
    entries = sample.entries[:_MOST_KEYS]
    charted = [entry for entry in entries if entry.spec.field.kind == "numeric" and entry.spec.time]
    listed = [entry for entry in entries if entry.spec.field.kind == "text"]
    listed += [entry for entry in entries if entry.spec.field.kind == "numeric" and not entry.spec.time]
    strips = [_filmstrip(entry, entry.frames) for entry in entries if entry.frames is not None]
    return page([_header(sample, listed), *strips, *map(_charts, charted)])


def _is_ours(path: Location) -> bool:
    try:
        with path.open("rb") as file, Image.open(file, formats=["PNG"]) as image:
            return image.info.get(_SIGNATURE[0]) == _SIGNATURE[1]
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _header(sample: Sample, listed: list[Entry]) -> Block:
    block = Block(PAGE_WIDTH, 38 + _LINE * len(listed))
    title = sample.title + _count_shown("keys", min(_MOST_KEYS, len(sample.entries)), len(sample.entries), ", ")
    block.text((0, 12), title, 19, room=PAGE_WIDTH - 110)
    block.box((PAGE_WIDTH - 86, 5), (PAGE_WIDTH - 64, 19), PADDING_TINT, PADDING)
    block.text((PAGE_WIDTH - 56, 12), "padding", 12, PADDING)
    rows = [38 + _LINE * (row + 0.5) for row in range(len(listed))]
    widths = [block.text((0, y), entry.key, 13, FAINT, room=300) for y, entry in zip(rows, listed, strict=True)]
    left = 16 + max(widths, default=0)
    for y, entry in zip(rows, listed, strict=True):
        values = entry.values.reshape(-1)[: PAGE_WIDTH // 8].tolist()  # more than a line holds
        block.text((left, y), "    ".join(map(number_text, values)) or '""', 13, room=PAGE_WIDTH - left)
    return block


def _heading(block: Block, entry: Entry, *remarks: str) -> None:
    left = 12 + block.text((0, 9), entry.key, 14, room=0.7 * block.width)
    remark = ", ".join(filter(None, ["x".join(map(str, entry.values.shape)), *remarks]))
    block.text((left, 10), remark, 11, FAINT, room=block.width - left)


def _count_shown(what: str, kept: int, count: int, lead: str = "") -> str:
    return f"{lead}{kept} of {count:,} {what} shown" if kept < count else ""


def _filmstrip(entry: Entry, frames: np.ndarray) -> Block:
    slots = evenly_spaced(len(frames), _MOST_FRAMES)
    colours, legend = colourize(frames[slots], entry.spec.field.kind)
    rows, columns = frames.shape[1:3]
    pitch = min(_FRAME_SIDE, (PAGE_WIDTH + _FRAME_GAP) // len(slots))
    zoom = (pitch - _FRAME_GAP) / max(rows, columns)
    width, height = max(1, columns * zoom), max(1, rows * zoom)
    least_width = 2 * _FRAME_SIDE if legend else _FRAME_SIDE
    block = Block(max(least_width, pitch * len(slots)) - _FRAME_GAP, _HEADING + height + _FRAME_CAPTION)
    _heading(block, entry, legend, _count_shown("frames", len(slots), len(frames)))
    for place, (slot, frame) in enumerate(zip(slots.tolist(), colours, strict=True)):
        left = place * pitch
        block.paste(Image.fromarray(frame), (left, _HEADING), (width, height))
        if entry.is_pad is not None:
            is_pad, offset = entry.is_pad.flat[slot], entry.spec.offsets[slot % len(entry.spec.offsets)]
            if is_pad:
                block.box((left, _HEADING), (left + width, _HEADING + height), edge=PADDING, width=4)
            caption = f"offset {number_text(offset)}{': padding' if is_pad else ''}"
            block.text((left, _HEADING + height + 13), caption, 12, PADDING if is_pad else FAINT, room=pitch)
    return block


def _charts(entry: Entry) -> Block:
    """Draw a chart for each dimension, on its own scale. If each step of a history has a chunk, draw the last."""
    spec, count = entry.spec, math.prod(entry.spec.field.shape)
    slots = spec.time[-1]
    values = entry.values.reshape(math.prod(spec.time), count)[-slots:].astype(np.float64)
    is_pad = np.zeros(slots, bool) if entry.is_pad is None else entry.is_pad.reshape(-1)[-slots:]
    real = [dim for dim in range(count) if entry.is_filler is None or not entry.is_filler[dim]]
    dims = real[:_MOST_DIMS]
    names = spec.field.names if len(spec.field.names or ()) == count else None
    width = PAGE_WIDTH // _CHART_COLUMNS
    block = Block(PAGE_WIDTH, _HEADING + _CHART_HEIGHT * math.ceil(len(dims) / _CHART_COLUMNS))
    remarks = [f"{is_pad.sum():,} of {slots:,} slots are padding", _count_shown("dimensions", len(dims), count)]
    _heading(block, entry, "last chunk shown" if len(spec.time) > 1 else "", *remarks)
    order = np.argsort(spec.offsets, kind="stable")[evenly_spaced(slots, _MOST_POINTS)]
    for place, dim in enumerate(dims):
        chart = Block(width, _CHART_HEIGHT, fine=2)
        chart.text((_AXIS_ROOM, 9), names[dim] if names else f"[{dim}]", 12, INK, room=width - _AXIS_ROOM)
        _plot(chart, np.array(spec.offsets)[order], values[order, dim], is_pad[order])
        row, column = divmod(place, _CHART_COLUMNS)
        block.paste(chart.image(), (column * width, _HEADING + row * _CHART_HEIGHT), (width, _CHART_HEIGHT))
    return block


def _plot(chart: Block, offsets: np.ndarray, values: np.ndarray, is_pad: np.ndarray) -> None:
    left, top, right, bottom = _AXIS_ROOM, 20, chart.width - 6, chart.height - 26
    xs, ys = _to_coordinates(offsets, left + 10, right - 10), _to_coordinates(values, bottom - 9, top + 9)
    borders = [left, *((xs[1:] + xs[:-1]) / 2), right]
    for start, stop in runs(is_pad.astype(int)):
        if is_pad[start]:
            chart.box((borders[start], top), (borders[stop], bottom), PADDING_TINT)
    chart.box((left, top), (right, bottom), edge=RULE)
    for slot in {0, len(offsets) - 1}:
        chart.text((xs[slot], bottom + 10), number_text(offsets.item(slot)), 10, FAINT, "mm")
    if not (finite := np.isfinite(values)).all():
        chart.text(((left + right) / 2, bottom + 10), f"{(~finite).sum()} not finite", 10, PADDING, "mm")
    for end in {end for end in finite_range(values) if end is not None}:
        chart.text((left - 5, ys[values == end][0]), number_text(end), 10, FAINT, "rm")
    points = list(zip(xs.tolist(), ys.tolist(), strict=True))
    for slot in np.flatnonzero(finite[1:] & finite[:-1]).tolist():
        chart.line(points[slot : slot + 2], PADDING if is_pad[slot : slot + 2].any() else REAL, 1.5)
    for slot in np.flatnonzero(finite).tolist():
        radius = 3 if len(points) <= _MOST_DOTS else 1
        chart.dot(points[slot], radius, *((PAPER, PADDING) if is_pad[slot] else (REAL, REAL)))


def _to_coordinates(values: np.ndarray, start: float, end: float) -> np.ndarray:
    """Put the least value at `start` and the greatest at `end`, or all in the middle if they are equal."""
    low, high = finite_range(values)
    if low is None or high is None or low == high:
        return np.full(len(values), (start + end) / 2)
    return start + (end - start) * ((values / 2 - low / 2) / (high / 2 - low / 2))  # halves cannot overflow
