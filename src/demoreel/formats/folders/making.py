"""Make a series of a video, of image files, or of one column of a table or a tree."""

import math
import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import TEXT, TEXT_FIELD, Field, array_kind, as_text, picture_kind
from demoreel.dataset.small_columns import SMALL_STEP_BYTES
from demoreel.errors import DamageError, Problem
from demoreel.formats.alignment import EMPTY, PRESENT
from demoreel.formats.conventions import stored_kind
from demoreel.formats.folders import files
from demoreel.formats.folders.columns import PLACE, WHOLE
from demoreel.formats.folders.contents import NO_OFFSET, Contents, Stored, Unread
from demoreel.formats.folders.files import Listing, suffix_of
from demoreel.formats.folders.layout import Stream, filled
from demoreel.formats.folders.loading import load, load_hdf5
from demoreel.formats.folders.series import ENCODED, Series, Values, joined_key, row_status
from demoreel.formats.folders.stacks import MOST_CAMERAS, unstacked
from demoreel.formats.hdf5.index import Index
from demoreel.media.images import decode_image
from demoreel.media.video_index import count_frames, probe_video, video_stream
from demoreel.storage.cache import Cache
from demoreel.storage.files import SourceFile

_LIMITED_RANGE, _FULL_RANGE = 1, 2  # FFmpeg's tags


class _Cell(NamedTuple):
    """One step's large array or picture. Unlike `Stored`, it keeps no file open."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_bytes: bool
    place: tuple[int, int, int, int, int]


class SeriesMaker:
    """Makes series, and keeps the keys left `unread` and the pictures that a table has `named`."""

    def __init__(self, listing: Listing, hdf5: Index | None, hdf5_faults: list[Problem]) -> None:
        self.listing = listing
        self.unread: dict[str, str] = {}
        self.named: set[int] = set()
        self._hdf5, self._hdf5_faults = hdf5, {fault.file: fault for fault in hdf5_faults}
        self._hdf5_parts = {part.file.path: number for number, part in enumerate(hdf5.parts if hdf5 else ())}
        self._cache = Cache(listing.root)
        self._frame_fields: dict[object, Field] = {}

    def load(self, number: int, numbered_header: bool | None = None) -> Contents:
        file = self.listing[number]
        if suffix_of(file.path) not in files.HDF5:
            return load(file, numbered_header)
        if self._hdf5 is None or file.path not in self._hdf5_parts:
            raise DamageError(
                self._hdf5_faults.get(file.path) or Problem(f"{file.path} is unreadable.", file=file.path)
            )
        return load_hdf5(self._hdf5, self._hdf5_parts[file.path])

    def video(self, stream: Stream, number: int, values: Values) -> Series:
        (file := self.listing[number]).require_content()
        if stream.decode:
            _require_full_range(file)
        count = count_frames(file, self._cache)
        if (kind := (stream.files, filled(stream.key, values))) not in self._frame_fields:
            size, stored = probe_video(file)
            depth, colour = (
                Field((*size, 1), np.dtype(np.uint16), "depth"),
                Field((*size, 3), np.dtype(np.uint8), "image"),
            )
            self._frame_fields[kind] = depth if stored.startswith("gray16") else colour
        return Series(self._frame_fields[kind], "video", np.arange(count), number, {number: count})

    def stills(
        self, key: str, numbers: Sequence[int], kind: object, faults: dict[int, Problem] | None = None
    ) -> Series:
        """Make a series of image files. Only the first of their `kind` is decoded."""
        places, faults = np.zeros(len(numbers), PLACE), faults or {}
        places["file"], places["size"] = numbers, [self.listing[number].size for number in numbers]
        for row, size in enumerate(places["size"].tolist()):
            if row not in faults and (size < SMALL_STEP_BYTES // 4 or kind not in self._frame_fields):
                try:
                    (file := self.listing[numbers[row]]).require_content()
                    if kind not in self._frame_fields:
                        self._frame_fields[kind] = _frame_field(key, file.open().read(0, size), file.path)
                except DamageError as error:
                    faults[row] = error.problem.replace(file=file.path)
        if kind not in self._frame_fields:
            raise DamageError(faults[min(faults)])
        status = row_status(len(places), faults=faults)
        return Series(self._frame_fields[kind], "places", places, numbers[0], status=status, faults=faults)

    def all_series(
        self, stream: Stream, values: Values, columns: dict[str, Any], file: int, faults: dict[int, Problem]
    ) -> dict[str, Series]:
        series: dict[str, Series] = {}
        for name, column in _with_lists_apart(columns):
            key = joined_key(filled(stream.key, values), name)
            try:
                found = self._series(key, column, file, faults)
            except DamageError as error:
                found = Unread(str(error).rstrip("."))
            if isinstance(found, Unread):
                self.unread.setdefault(key, found.why)
            else:
                series |= unstacked(name, key, found) if stream.unstack else {name: found}
        return series

    def _series(self, key: str, column: Any, file: int, faults: dict[int, Problem]) -> Series | Unread:
        if isinstance(column, Stored):
            count, shape = column.shape[0], column.shape[1:]
            if not math.prod(column.shape):
                return Unread("it is empty")
            if column.hdf5_field:
                return Series(column.hdf5_field, "hdf5", np.arange(count), file, {column.number: count}, stored=column)
            if (size := math.prod(shape) * column.dtype.itemsize) <= SMALL_STEP_BYTES:
                return self._series(key, column.read(), file, faults)
            places = np.zeros(count, PLACE)
            places["file"], places["number"], places["row"] = file, column.number, np.arange(count)
            places["offset"] = NO_OFFSET if column.offset == NO_OFFSET else column.offset + size * places["row"]
            return Series(Field(shape, column.dtype, stored_kind(key, shape, column.dtype)), "places", places, file)
        if isinstance(column, np.ndarray) and column.dtype.kind in "buif":
            absent: Any = np.ma.getmaskarray(column).reshape(len(column), -1).any(axis=1) if column.size else None
            return _numbers(key, np.ma.getdata(column), file, row_status(len(column), absent))
        cells = [detached(cell, file) for cell in column]
        if all(cell is None for cell in cells):
            return Unread("it is empty")
        first = next((cell for cell in cells if cell is not None and not (isinstance(cell, str) and not cell)), "")
        if isinstance(first, _Cell):
            return self._large(key, cells, first, file, dict(faults))
        if isinstance(first, Unread):
            return first
        if isinstance(first, str | bytes):
            texts = [
                as_text(cell) if isinstance(cell, str | bytes) else "" if cell is None else str(cell) for cell in cells
            ]
            if suffix_of(as_text(first).strip()) in files.STILLS and (
                named := self._named_stills(key, texts, file, faults)
            ):
                return named
            return Series(
                TEXT_FIELD,
                "values",
                np.array(texts, TEXT),
                file,
                status=row_status(len(cells), None, faults),
                faults=faults,
            )
        return self._plain(key, cells, file, dict(faults))

    def _plain(self, key: str, cells: list[Any], file: int, faults: dict[int, Problem]) -> Series | Unread:
        absent = np.array([cell is None or (isinstance(cell, list) and not cell) for cell in cells])
        rows = np.flatnonzero(~absent).tolist()
        if (values := _array([cells[row] for row in rows])) is None:
            shapes = [getattr(_array(cells[row]), "shape", None) for row in rows]
            usual, count = Counter(shapes).most_common(1)[0]
            if usual is None or 2 * count <= len(rows):
                return Unread("it is not numbers of one shape")
            for row in [row for row, shape in zip(rows, shapes, strict=True) if shape != usual]:
                text = f"{self.listing[file].path}: {key!r} has another shape in row {row:,} than {usual}."
                faults[row] = Problem(text, "changing-field", file=self.listing[file].path)
            rows = [row for row in rows if row not in faults]
            values = np.array([_array(cells[row]) for row in rows])
        whole = np.zeros((len(cells), *values.shape[1:]), values.dtype)
        whole[rows] = values
        found = _numbers(key, whole, file, row_status(len(cells), absent, faults))
        return replace(found, faults=faults) if isinstance(found, Series) else found

    def _large(
        self, key: str, cells: list[Any], first: _Cell, file: int, faults: dict[int, Problem]
    ) -> Series | Unread:
        def form(cell: Any) -> object:
            return isinstance(cell, _Cell) and (cell.is_bytes or (cell.shape, cell.dtype))

        usual, count = Counter(form(cell) for cell in cells if cell is not None).most_common(1)[0]
        if not usual or 2 * count <= sum(cell is not None for cell in cells):
            return Unread("its shape differs from step to step")
        first, places = next(cell for cell in cells if form(cell) == usual), np.zeros(len(cells), PLACE)
        for row, cell in enumerate(cells):
            if form(cell) == usual:
                places[row] = cell.place
            elif cell is not None:
                path = self.listing[cell.place[0] if isinstance(cell, _Cell) else file].path
                faults[row] = Problem(
                    f"{path} has {key!r} in another shape than other steps.", "changing-field", file=path
                )
        if not first.is_bytes:
            own = Field(first.shape, first.dtype, stored_kind(key, first.shape, first.dtype))
        elif (own := self._frame_fields.get(key)) is None:  # type: ignore[assignment]
            data = self.load(first.place[0]).stored[first.place[3]].read()
            own = self._frame_fields[key] = _frame_field(key, data, self.listing[first.place[0]].path)
        status = row_status(len(cells), np.array([cell is None for cell in cells]), faults)
        return Series(own, "places", places, file, status=status, faults=faults)

    def _named_stills(self, key: str, texts: list[str], file: int, faults: dict[int, Problem]) -> Series | None:
        """Read a column of paths as the pictures that it names, or return None if none of them is there."""
        paths = [files.normal_path(text) if text else "" for text in texts]
        home = posixpath.dirname(self.listing.names[file])
        for path in list(filter(None, paths))[:8]:
            if found := self._locate(path, home, self.listing.names[file]):
                break
        else:
            self.unread[f"{key} (as pictures)"] = "the files that it names are not there, or several have each name"
            return None
        base, dropped = found
        names = [path and files.normal_path(posixpath.join(base, *path.split("/")[dropped:])) for path in paths]
        numbers, faults = [self.listing.find(name) if name else None for name in names], dict(faults)
        for row, (name, number) in enumerate(zip(names, numbers, strict=True)):
            if name and number is None:
                path = str(self.listing.folder / name)
                faults[row] = Problem(f"{path} is missing. Finish the download or copy.", "missing-file", file=path)
        self.named.update(number for number in numbers if number is not None)
        some = next(number for number in numbers if number is not None)
        series = self.stills(key, [some if number is None else number for number in numbers], key, faults)
        status = row_status(len(names), np.array([not name for name in names]), series.faults)
        return replace(series, status=status, file=file)

    def _locate(self, path: str, home: str, table: str) -> tuple[str, int] | None:
        """Find the folder from which a table's paths count, and how many of their first names to leave out.

        A path may count from the table, from a folder above it, or from the root of the machine that recorded it.
        """
        parts = path.split("/")
        above = [home.rsplit("/", up)[0] for up in range(home.count("/") + 1)] + [""]
        for dropped in range(len(parts)):
            rest = "/".join(parts[dropped:])
            for base in (*above, table.rpartition(".")[0]) if rest and parts[dropped] else ():
                if self.listing.find(files.normal_path(posixpath.join(base, rest))) is not None:
                    return base, dropped
        below = self.listing.below(home, path)
        return (below[0], 0) if len(below) == 1 else None


def _with_lists_apart(columns: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Make a column for each camera of one that has a list of frames in each step."""
    for name, column in columns.items():
        first = next((cell for cell in column if cell is not None), None) if isinstance(column, list) else None
        count = len(first) if isinstance(first, list) and first and isinstance(first[0], Stored | _Cell) else 0
        if 0 < count <= MOST_CAMERAS and all(
            cell is None or (isinstance(cell, list) and len(cell) == count) for cell in column
        ):
            yield from ((joined_key(name, str(n)), [cell and cell[n] for cell in column]) for n in range(count))
        else:
            yield name, column


def _require_full_range(file: SourceFile) -> None:
    """Refuse a video whose bytes stand for depth, if decoding would stretch them from 16..235 to 0..255."""
    with video_stream(file) as (_, video):
        stored, tag = video.codec_context.pix_fmt or "", int(video.codec_context.color_range)
    is_yuv = stored.startswith("yuv") and not stored.startswith("yuvj")
    if tag == _LIMITED_RANGE or (is_yuv and tag != _FULL_RANGE):
        raise DamageError(
            f"{file.path} holds depth, but is not tagged as full range, so its values would be rescaled. If it was "
            "encoded from grey frames as they were, tag it with "
            "`ffmpeg -i IN -c copy -bsf:v h264_metadata=video_full_range_flag=1 -color_range pc OUT.mp4`.",
            "unsupported",
            file=file.path,
        )


def _numbers(key: str, values: np.ndarray, file: int, status: np.ndarray | None) -> Series | Unread:
    if not values.size or (status is not None and not (status == PRESENT).any()):
        return Unread("it is empty")
    if (
        status is not None
        and (status == EMPTY).any()
        and values.dtype.kind != "b"
        and np.abs(values[status == PRESENT]).max(initial=0) < 2**53
    ) or (status is not None and values.dtype.kind == "f"):
        values = values.astype(values.dtype if values.dtype.kind == "f" else np.float64)  # which can say NaN
        values[status == EMPTY] = np.nan
    shape = values.shape[1:]
    return Series(
        Field(shape, values.dtype, stored_kind(key, shape, values.dtype)), "values", values, file, status=status
    )


def _array(cells: Any) -> np.ndarray | None:
    """Return numbers of one shape as an array, and None for anything else. Among numbers, None is NaN."""
    try:
        array = np.array(cells)
        if array.dtype == object and all(item is None or isinstance(item, int | float) for item in array.flat):
            array = array.astype(np.float64)
    except (ValueError, OverflowError):
        return None
    return array if array.dtype.kind in "buif" else None


def _frame_field(key: str, data: bytes | bytearray, path: str) -> Field:
    frame = decode_image(data, path)
    kind = array_kind(key, frame.shape, frame.dtype)
    return Field(frame.shape, frame.dtype, picture_kind(key) if kind == "numeric" else kind, names=ENCODED)


def detached(cell: Any, file: int) -> Any:
    if isinstance(cell, list) and cell and isinstance(cell[0], Stored):
        return [detached(one, file) for one in cell]
    if not isinstance(cell, Stored):
        return cell.item() if isinstance(cell, np.ndarray) and cell.dtype.kind in "US" and not cell.shape else cell
    if cell.hdf5_field:
        return cell.read()
    size = cell.shape[0] if cell.is_bytes else 0
    return _Cell(cell.shape, cell.dtype, cell.is_bytes, (file, cell.offset, size, cell.number, WHOLE))
