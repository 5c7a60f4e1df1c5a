"""Read the streams of a layout, and gather for each episode its series: a key's rows, before they are lined up."""

import dataclasses
import math
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from demoreel.dataset.field import TEXT, TEXT_FIELD, Field, array_kind, as_text, picture_kind
from demoreel.dataset.small_columns import SMALL_STEP_BYTES
from demoreel.errors import DamageError, Problem
from demoreel.formats.alignment import DAMAGED, EMPTY, PRESENT
from demoreel.formats.conventions import TASK_NAMES, holds_seconds, stored_kind
from demoreel.formats.folders import files, tables
from demoreel.formats.folders.columns import PLACE, WHOLE
from demoreel.formats.folders.contents import (
    NO_OFFSET,
    Contents,
    Stored,
    Unread,
    flat,
    load,
    load_hdf5,
    parts_at,
    transposed,
)
from demoreel.formats.folders.files import Listing, suffix_of
from demoreel.formats.folders.layout import DATE_AND_TIME, STEP, TIME, Layout, Stream, compiled, filled, placeholders
from demoreel.formats.hdf5.index import Index
from demoreel.media.images import decode_image
from demoreel.media.mp4 import steady_times
from demoreel.media.video_index import VideoIndex, probe_video, video_stream
from demoreel.runtime.threads import map_threads
from demoreel.storage.cache import Cache
from demoreel.storage.files import SourceFile
from demoreel.storage.scattered import looking_ahead

EPISODE_WORD = r"(?:episodes?|eps?|demonstration|demo|trajectory|traj|rollout|trial)"
_LABELLED_NUMBER = re.compile(rf"(?:{EPISODE_WORD}[_\- ]?)?0*([0-9]+)", re.IGNORECASE)
_STEP_LISTS = ("steps", "frames", "data", "timesteps", "trajectory", "transitions", "records", "samples")
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_LIMITED_RANGE, _FULL_RANGE = 1, 2  # FFmpeg's tags
_ZONE = re.compile(r"(\+|-(?=..:))([0-9]{2}):?([0-9]{2})$")
ENCODED: tuple[str, ...] = ()  # as the names of a series' field, it tells that the rows are image files
Values = dict[str, str]  # of placeholders


@dataclass
class Series:
    """The rows of one key in one episode.

    `data` has an entry for each row: the value itself, a PLACE, or its row in `source`, which is the number of a video
    or a leaf of the HDF5 index. `numbers` and `times` (in nanoseconds) are the rows' own, if they have any.
    """

    field: Field
    holder: Literal["values", "places", "video", "hdf5"]
    data: np.ndarray
    file: int
    source: int = -1
    total: int = 0  # the rows in `source`
    numbers: np.ndarray | None = None
    times: np.ndarray | None = None
    status: np.ndarray | None = None
    faults: Mapping[int, Problem] = dataclasses.field(default_factory=dict)  # by row
    has_file_per_row: bool = False
    may_be_cut: bool = False
    may_have_header: bool = False  # its first row may be the names that pandas gives columns
    order: Literal["as saved", "by step", "unknown"] = "as saved"
    stored: Stored | None = None  # of HDF5
    stream: int = 0
    values: Values = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.data)

    def read(self) -> np.ndarray:
        """Return the values of a series that is small."""
        if self.stored is None:
            return self.data
        values = self.stored.read()[self.data]
        return np.frompyfunc(as_text, 1, 1)(values) if self.field.kind == "text" else values

    @property
    def is_small(self) -> bool:
        return self.holder == "values" or (self.holder == "hdf5" and self.field.nbytes <= SMALL_STEP_BYTES)

    def take(self, rows: np.ndarray) -> "Series":
        taken = {name: own[rows] for name in ("numbers", "times", "status") if (own := getattr(self, name)) is not None}
        faults = {
            new: self.faults[old] for new, old in enumerate(rows.tolist() if self.faults else ()) if old in self.faults
        }
        return replace(self, data=self.data[rows], faults=faults, **taken)


@dataclass
class Recording:
    """All that the files hold of one episode, or of several that the layout cuts apart."""

    id: str
    values: Values
    series: dict[str, Series] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    faults: dict[int, Problem] = field(default_factory=dict)  # by stream
    span: tuple[int, int] | None = None  # the numbers of its steps, if it was cut out


class _Part(NamedTuple):
    """A file, a part of one, or a run of files with one step each. Its keys are still those that the files use."""

    values: Values
    series: dict[str, Series]
    constants: dict[str, Any]
    fault: Problem | None = None


class _Cell(NamedTuple):
    """One step's large array or picture. Unlike `Stored`, it keeps no file open."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_bytes: bool
    place: tuple[int, int, int, int, int]


class Gatherer:
    """Reads every stream. It then has the `recordings`, the files that were `used`, and the keys left `unread`."""

    def __init__(self, layout: Layout, listing: Listing, hdf5: Index | None, hdf5_faults: list[Problem]) -> None:
        self.layout, self.listing = layout, listing
        self.recordings: dict[tuple[str, ...], Recording] = {}
        self.used: set[int] = set()
        self.unread: dict[str, str] = {}
        self.problems: list[Problem] = []
        self.idle: set[int] = set()  # streams of pictures that a table names, and that are read through it
        self._hdf5, self._hdf5_faults = hdf5, {fault.file: fault for fault in hdf5_faults}
        self._hdf5_parts = {part.file.path: number for number, part in enumerate(hdf5.parts if hdf5 else ())}
        self._cache = Cache(listing.root)
        self._episode_names = placeholders(layout.episode)
        self._frame_fields: dict[object, Field] = {}
        self._named: set[int] = set()
        self._shared: dict[tuple[str, ...], dict[tuple[str, ...], dict[str, Any]]] = defaultdict(dict)
        self._owners: dict[str, str] = {}  # the pattern of the files that give each key

    def load(self, number: int) -> Contents:
        file = self.listing[number]
        if suffix_of(file.path) not in files.HDF5:
            return load(file)
        if self._hdf5 is None or file.path not in self._hdf5_parts:
            raise DamageError(
                self._hdf5_faults.get(file.path) or Problem(f"{file.path} is unreadable.", file=file.path)
            )
        return load_hdf5(self._hdf5, self._hdf5_parts[file.path])

    def gather(self) -> None:
        streams = list(enumerate(self.layout.stream))
        found = self._match()
        # Pictures come last, as tables may name them, and metadata may name their cameras.
        for are_pictures in (False, True):
            for number, stream in streams:
                own = [one for one in found[stream.files] if self._is_picture(one[0]) == are_pictures]
                if own and not self._named.isdisjoint(file for file, _ in own):
                    self.idle.add(number)
                    continue
                self.used.update(file for file, _ in own)
                read = partial(self._parts, stream)
                for parts in map_threads(read, self._runs(own), "Reading files", 1) if own else ():
                    for part in parts:
                        self._add(number, stream, part)
        self.used |= self._named
        for recording in self.recordings.values():
            recording.meta = self._meta_of(recording)

    def _is_picture(self, file: int) -> bool:
        return suffix_of(self.listing.names[file]) not in files.DOCUMENTS

    def _match(self) -> dict[str, list[tuple[int, Values]]]:
        """Give each file to the first pattern that matches it."""
        found: dict[str, list[tuple[int, Values]]] = {stream.files: [] for stream in self.layout.stream}
        patterns = [(compiled(pattern).fullmatch, own) for pattern, own in found.items()]
        for number, name in enumerate(self.listing.names[: self.listing.listed]):
            for matches, own in patterns if suffix_of(name) in files.READABLE else ():
                if match := matches(name):
                    own.append((number, match.groupdict()))
                    break
        return found

    @staticmethod
    def _runs(matches: list[tuple[int, Values]]) -> list[list[tuple[int, Values]]]:
        """Put together the files that differ only in their step or time."""
        runs = defaultdict(list)
        for file, values in matches:
            is_step = STEP in values or TIME in values
            runs[tuple(_without_step(values).values()) if is_step else file].append((file, values))
        return list(runs.values())

    def _parts(self, stream: Stream, run: list[tuple[int, Values]]) -> list[_Part]:
        file, values = run[0]
        try:
            if suffix_of(self.listing.names[file]) in files.VIDEOS:
                return [_Part(values, {"": self._video(stream, file, values)}, {})]
            if self._is_picture(file):
                key = filled(stream.key, values)
                series = self._stills(key, [file for file, _ in run], (stream.files, key))
                return [self._in_order(stream, [own for _, own in run], {"": series}, True)]
            if {STEP, TIME} & stream.names:
                return list(self._steps(stream, run))
            return list(self._document(stream, file, values))
        except DamageError as error:
            fault = error.problem if error.problem.file else error.problem.replace(file=self.listing[file].path)
            return [_Part(_without_step(values), {}, {}, fault)]

    def _video(self, stream: Stream, number: int, values: Values) -> Series:
        (file := self.listing[number]).require_content()
        if stream.decode:
            _require_full_range(file)
        times = steady_times(file)
        count = len(VideoIndex.of(file, self._cache).frame_times if times is None else times)
        if (kind := (stream.files, filled(stream.key, values))) not in self._frame_fields:
            self._frame_fields[kind] = Field((*probe_video(file)[0], 3), np.dtype(np.uint8), "image")
        return Series(self._frame_fields[kind], "video", np.arange(count), number, number, count)

    def _stills(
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
        status = _status(len(places), faults=faults)
        return Series(self._frame_fields[kind], "places", places, numbers[0], status=status, faults=faults)

    def _steps(self, stream: Stream, run: list[tuple[int, Values]]) -> Iterator[_Part]:
        """Read files, or parts of a file, that are one step each."""
        groups: dict[tuple[str, ...], list[tuple[Values, dict[str, Any] | Problem]]] = defaultdict(list)
        for file, values in looking_ahead(self.listing.root, run, lambda one: [(self.listing[one[0]], 0, 1)]):
            try:
                contents = self.load(file)
                if contents.fault:
                    raise DamageError(contents.fault)
            except DamageError as error:
                if not {STEP, TIME} & values.keys():
                    raise
                for own in groups.values() or [groups[tuple(_without_step(values).values())]]:
                    own.append((values, error.problem))
                continue
            for own_values, tree in parts_at(contents.tree, stream.at, values):
                cells = flat(tree)
                if suffix_of(self.listing.names[file]) in files.TABLES:
                    cells = {name: own[0] if len(own) == 1 else own for name, own in cells.items()}
                cells = {name: _detached(cell, file) for name, cell in cells.items()}
                groups[tuple(_without_step(own_values).values())].append((own_values, cells))
        for group in groups.values():
            faults = {row: cells for row, (_, cells) in enumerate(group) if isinstance(cells, Problem)}
            if len(faults) == len(group):
                raise DamageError(faults[0])
            columns = transposed([{} if isinstance(cells, Problem) else cells for _, cells in group])
            series = self._all_series(stream, group[0][0], columns, run[0][0], faults)
            yield self._in_order(stream, [values for values, _ in group], series, len(run) > 1)

    def _in_order(self, stream: Stream, rows: list[Values], series: dict[str, Series], are_files: bool) -> _Part:
        """Give series the numbers and times in the names of their rows, and sort them by those."""
        numbers = times = order = None
        if TIME in rows[0]:
            order = _parsed_times([values[TIME] for values in rows])
            times = as_nanoseconds(order, stream.time_unit)
        if STEP in rows[0]:
            order = numbers = np.array([int(values[STEP]) for values in rows])
        ranks = np.arange(len(rows)) if order is None else np.argsort(order, kind="stable")
        if order is not None and len(twice := np.flatnonzero(np.diff(order[ranks]) == 0)):
            first, second = (filled(stream.files, rows[row]) for row in ranks[twice[0] : twice[0] + 2])
            text = f"{first} and {second} in {self.listing.folder} are the same step. Remove one."
            raise DamageError(text, "wrong-rows")
        if order is None and len(rows) == 1 and suffix_of(stream.files) in files.STILLS:
            return _Part(rows[0], {}, {"": self.listing[series[""].file].path})
        known: dict[str, Any] = {"numbers": numbers, "times": times, "has_file_per_row": are_files}
        return _Part(
            _without_step(rows[0]), {name: replace(one, **known).take(ranks) for name, one in series.items()}, {}
        )

    def _document(self, stream: Stream, file: int, values: Values) -> Iterator[_Part]:
        contents = self.load(file)
        if contents.fault:
            self.problems.append(contents.fault)
        is_table = suffix_of(self.listing.names[file]) in files.TABLES
        is_shared, is_empty = not self.layout.is_of_one_episode(stream), True
        for own_values, tree in parts_at(contents.tree, stream.at, values):
            found, is_empty = flat(with_steps_on_top(tree)), False
            columns = {name: own for name, own in found.items() if _has_rows(own)}
            constants = contents.attributes | {name: own for name, own in found.items() if name not in columns}
            series = {} if is_shared else self._all_series(stream, own_values, columns, file, {})
            for one in series.values():
                one.may_be_cut = contents.may_be_cut
                one.may_have_header = is_table and tables.may_start_with_header(tree)
            if not stream.by:
                yield _Part(own_values, series, constants | columns if is_shared else constants)
                continue
            for chosen, rows in self._row_groups(stream, columns, file):
                if is_shared:
                    cells = {name: [own[row] for row in rows] for name, own in columns.items() if _reaches(own, rows)}
                    yield _Part(
                        own_values | chosen, {}, {name: own[0] if len(own) == 1 else own for name, own in cells.items()}
                    )
                else:
                    steps = len(series[next(iter(stream.by.values()))])
                    taken = {name: one.take(rows) if len(one) == steps else one for name, one in series.items()}
                    yield _Part(own_values | chosen, taken, constants)
        if is_empty and not stream.optional:
            raise DamageError(f"{self.listing[file].path} has nothing at {stream.at!r}.", "bad-metadata")

    def _row_groups(self, stream: Stream, columns: dict[str, Any], file: int) -> Iterator[tuple[Values, np.ndarray]]:
        """Split a table by the columns in `by`."""
        groups = defaultdict(list)
        if lacking := [name for name in stream.by.values() if name not in columns]:
            raise DamageError(f"{self.listing[file].path} has no column {lacking[0]!r}.", "missing-field")
        own = [columns[name] for name in stream.by.values()]
        own = [one.read() if isinstance(one, Stored) else one for one in own]
        for row, labels in enumerate(
            zip(*(one if isinstance(one, list) else one.ravel().tolist() for one in own), strict=True)
        ):
            groups[labels].append(row)
        for labels, rows in groups.items():
            if None in labels or "" in labels:
                text = f"{self.listing[file].path} does not say in row {rows[0] + 1:,} which episode it belongs to."
                raise DamageError(text, "bad-metadata")
            texts = [str(int(one) if isinstance(one, float) and one.is_integer() else one) for one in labels]
            yield dict(zip(stream.by, texts, strict=True)), np.array(rows)

    def _all_series(
        self, stream: Stream, values: Values, columns: dict[str, Any], file: int, faults: dict[int, Problem]
    ) -> dict[str, Series]:
        series = {}
        for name, column in columns.items():
            key = _joined(filled(stream.key, values), name)
            try:
                found = self._series(key, column, file, faults)
            except DamageError as error:
                found = Unread(str(error).rstrip("."))
            if isinstance(found, Unread):
                self.unread.setdefault(key, found.why)
            else:
                series[name] = found
        return series

    def _series(self, key: str, column: Any, file: int, faults: dict[int, Problem]) -> Series | Unread:
        if isinstance(column, Stored):
            count, shape = column.shape[0], column.shape[1:]
            if not math.prod(column.shape):
                return Unread("it is empty")
            if column.hdf5_field:
                return Series(column.hdf5_field, "hdf5", np.arange(count), file, column.number, count, stored=column)
            if (size := math.prod(shape) * column.dtype.itemsize) <= SMALL_STEP_BYTES:
                return self._series(key, column.read(), file, faults)
            places = np.zeros(count, PLACE)
            places["file"], places["number"], places["row"] = file, column.number, np.arange(count)
            places["offset"] = NO_OFFSET if column.offset == NO_OFFSET else column.offset + size * places["row"]
            return Series(Field(shape, column.dtype, stored_kind(key, shape, column.dtype)), "places", places, file)
        if isinstance(column, np.ndarray) and column.dtype.kind in "buif":
            absent: Any = np.ma.getmaskarray(column).reshape(len(column), -1).any(axis=1) if column.size else None
            return _numbers(key, np.ma.getdata(column), file, _status(len(column), absent))
        cells = [_detached(cell, file) for cell in column]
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
                status=_status(len(cells), None, faults),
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
        found = _numbers(key, whole, file, _status(len(cells), absent, faults))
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
        status = _status(len(cells), np.array([cell is None for cell in cells]), faults)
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
        self._named.update(number for number in numbers if number is not None)
        some = next(number for number in numbers if number is not None)
        series = self._stills(key, [some if number is None else number for number in numbers], key, faults)
        status = _status(len(names), np.array([not name for name in names]), series.faults)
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

    def _add(self, number: int, stream: Stream, part: _Part) -> None:
        names = tuple(name for name in self._episode_names if name in part.values)
        identity = tuple(_identity(part.values[name]) for name in names)
        constants = {
            _joined(filled(stream.key, part.values), name) or "text": own
            for name, own in part.constants.items()
            if not isinstance(own, Unread) and _choice(stream, name) is not None
        }
        self.unread |= {name: own.why for name, own in part.constants.items() if isinstance(own, Unread)}
        if not self.layout.is_of_one_episode(stream) or len(names) < len(self._episode_names):
            self._shared[names].setdefault(identity, {}).update(constants)
            self.problems += filter(None, [part.fault])
            for one in part.series.values():  # pictures that belong to no episode
                self.used -= set(one.data["file"].tolist() if one.holder == "places" else [one.file])
            return
        if identity not in self.recordings:
            # A table's column may spell out "episode_3" where the pattern has only the number.
            number_only = {"number": _identity(part.values["number"])} if "number" in stream.by else {}
            text = filled(self.layout.episode, part.values | number_only).strip("/")
            own = self.listing.without_lead(text) or text.rpartition("/")[2] or self.listing.root.stem
            self.recordings[identity] = Recording(own, part.values)
        recording = self.recordings[identity]
        recording.meta |= constants
        if part.fault:
            recording.faults[number] = part.fault
            return
        values = part.values | self._looked_up(stream, part.values, recording)
        try:
            for name, series in self._chosen(stream, part, values, recording).items():
                series.stream = number
                self._keep(recording, stream, name, series)
        except DamageError as error:
            recording.faults[number] = error.problem

    def _keep(self, recording: Recording, stream: Stream, name: str, series: Series) -> None:
        """Put a series under its key. If other files have taken that, the key starts with the name of these."""
        prefix = filled(stream.key, series.values)
        name = name.lower() if name.lower() in TASK_NAMES and series.field.kind == "text" else name
        is_plain = tables.is_bookkeeping(name) or name in TASK_NAMES or name in stream.fields
        key = name if is_plain or name == prefix else _joined(prefix, name) or "values"
        if self._owners.setdefault(key, stream.files) != stream.files and (
            key in recording.series or not prefix or is_plain
        ):
            key = _joined(prefix or re.sub(r"\{.*?\}|\.\w+$", "", stream.files).strip("/_- ") or "stored", name)
        if key in recording.series and recording.series[key].file != series.file and not stream.spare:
            first, second = (self.listing[one.file].path for one in (recording.series.pop(key), series))
            text = f"{first} and {second} are both {key!r} of the episode {recording.id}. Remove one."
            raise DamageError(text, "wrong-rows", file=second)
        recording.series.setdefault(key, series)

    def _looked_up(self, stream: Stream, values: Values, recording: Recording) -> Values:
        """Name a stream's files after the entries of the metadata that hold a part of their names."""
        found: Values = {}
        for name, pattern in stream.lookup.items():
            entries = (key for key, own in self._meta_of(recording).items() if str(own) == values[name])
            match = next(filter(None, map(compiled(pattern).fullmatch, entries)), None)
            found |= match.groupdict() if match else dict.fromkeys(placeholders(pattern), values[name])
        return found

    def _meta_of(self, recording: Recording) -> dict[str, Any]:
        """Return an episode's metadata, over that of the files which it shares with others."""
        meta: dict[str, Any] = {}
        for names in sorted(self._shared, key=len):
            own = [recording.values[name] for name in names]
            first = own[0] if own else ""
            above = [first[: at.end()] for at in re.finditer("^|/(?=.)", first)] if first.endswith("/") else []
            for lead in (*above, first):
                meta |= self._shared[names].get(tuple(map(_identity, [lead, *own[1:]][: len(own)])), {})
        return meta | recording.meta

    def _chosen(self, stream: Stream, part: _Part, values: Values, recording: Recording) -> dict[str, Series]:
        """Apply a stream's choice of keys, and give each series the steps and times of its rows."""
        found, chosen = part.series, {}
        if not found:
            return {}
        path = self.listing[next(iter(found.values())).file].path
        if list(found) == [""] and tables.TIME_NAME.fullmatch(stream.key):  # a bare list of times, named by its file
            found = {stream.key: found[""]}
        clocks = {name: own for name, own in found.items() if tables.is_bookkeeping(name) and _is_single(own)}
        groups = {key: list(names) for key, names in stream.fields.items()}
        if suffix_of(path) not in files.HDF5 and not stream.only:
            taken = {name for names in groups.values() for name in names}
            single = [name for name, own in found.items() if name and _is_single(own) and not own.field.shape]
            single = [name for name in single if name not in taken and _choice(stream, name) is not None]
            is_one_role = tables.names_a_role(stream.key) and all(
                name in single or name in clocks or own.field.kind == "text" for name, own in found.items()
            )
            groups |= {
                key: own for key, own in tables.vectors(single, is_one_role).items() if key not in found | groups
            }
        grouped = set()
        for key, names in groups.items():
            if lacking := [name for name in names if name not in found]:
                self.unread.setdefault(key, f"{path} has no {lacking[0]!r}")
            elif len({len(found[name]) for name in names}) == 1:
                chosen[key] = replace(_joined_series(names, found), values=values)
                grouped.update(names)
        for name, series in found.items():
            if name not in grouped and (own := _choice(stream, name)) is not None:
                chosen[name] = replace(series, values=values | own)
        parsed: dict[str, np.ndarray | None] = {}
        for name, series in chosen.items():
            self._place_rows(stream, name, series, found, clocks, recording, parsed)
        return chosen

    def _place_rows(
        self,
        stream: Stream,
        name: str,
        series: Series,
        found: dict[str, Series],
        clocks: dict[str, Series],
        recording: Recording,
        parsed: dict[str, np.ndarray | None],
    ) -> None:
        def stated(patterns: Sequence[str]) -> tuple[str, Series] | None:
            keys = [filled(pattern, series.values) for pattern in patterns]
            own = [(key, found.get(key) or recording.series.get(key)) for key in keys]
            return next(((key, one) for key, one in own if one and len(one) == len(series) and one.is_small), None)

        def usual(rank: Any) -> tuple[str, Series] | None:
            """The nearest column that `rank` knows: in the same group as the series, or else in one around it."""
            near = [
                (-key.count("/"), own, key)
                for key, one in clocks.items()
                if len(one) == len(series) and name.startswith(key.rpartition("/")[0])
                if (own := rank(key.rpartition("/")[2].lower())) is not None
            ]
            return (min(near)[2], clocks[min(near)[2]]) if near else None

        def time_rank(key: str) -> int | None:
            return int(not key.startswith(("time", "stamp"))) if tables.TIME_NAME.fullmatch(key) else None

        if clock := stated(stream.time) if stream.time else series.times is None and usual(time_rank):
            if clock[0] not in parsed:
                parsed[clock[0]] = _times_of(*clock, stream.time_unit)
            series.times = parsed[clock[0]]
            if series.times is None and stream.time:
                path = self.listing[clock[1].file].path
                text = f"{path}: {clock[0]!r} is not times in a known unit. Give the layout's stream a time_unit."
                raise DamageError(text, "bad-metadata", file=path)
        steps = {key: rank for rank, key in enumerate(tables.STEP_NAMES)}
        counter = (
            stated(stream.step)
            if stream.step
            else series.numbers is None and (usual(steps.get) or (series.times is None and clock))
        )
        if counter and counter[1].field.kind == "numeric" and counter[1].status is None:
            numbers = counter[1].read().reshape(-1)
            if (numbers == numbers.round()).all() and len(np.unique(numbers)) == len(numbers):
                series.numbers = numbers.astype(np.int64)
                if counter[0] != "index":  # which pandas keeps through a sort
                    series.order = "by step"
                    if (np.diff(series.numbers) < 0).any():
                        vars(series).update(vars(series.take(series.numbers.argsort())))
                elif (np.diff(series.numbers) < 0).any():
                    series.numbers, series.order = None, "as saved" if clock else "unknown"
        if clock and series.times is None and series.order == "as saved" and clock[1].field.kind == "numeric":
            series.order = "unknown" if is_out_of_order(clock[1].read().reshape(-1)) else "as saved"


def is_out_of_order(times: np.ndarray) -> bool:
    """Tell rows that were reversed or shuffled from rows in order whose clock was set back."""
    if not (falls := np.count_nonzero(times[1:] < times[:-1])):
        return False
    gaps = np.diff(np.sort(times))
    return bool(4 * falls > len(gaps) or np.ptp(gaps) < np.median(gaps) / 2)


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


def with_steps_on_top(tree: Any) -> Any:
    """If a dict has one list of steps, such as "steps", put that list's keys beside the dict's own."""
    names = (
        [name for name in _STEP_LISTS if isinstance(own := tree.get(name), list) and own and isinstance(own[0], dict)]
        if isinstance(tree, dict)
        else []
    )
    if len(names) != 1:
        return tree
    steps = flat(tree[names[0]])
    return {f"episode/{name}" if name in steps else name: own for name, own in tree.items() if name != names[0]} | steps


def as_nanoseconds(values: np.ndarray, unit: str = "") -> np.ndarray | None:
    """Convert times. Without a `unit`, they must be Unix times, whose size tells it, or floats spaced like seconds."""
    if not np.isfinite(values).all():
        return None
    low, high = tables.UNIX_SECONDS
    units = [
        name
        for name, scale in _NANOSECONDS.items()
        if low <= values.min() * (scale / 1e9) <= values.max() * (scale / 1e9) < high
    ]
    if not (unit := unit or next(iter(units), "")):
        if not holds_seconds("time", Field((), values.dtype), np.array([0, len(values)]), lambda *_: np.sort(values)):
            return None
        unit = "s"
    whole = np.floor(values) if values.dtype.kind == "f" else values
    return whole.astype(np.int64) * _NANOSECONDS[unit] + ((values - whole) * _NANOSECONDS[unit]).round().astype(
        np.int64
    )


def _parsed_times(texts: list[str]) -> np.ndarray:
    """Read times in names or cells: dates as nanoseconds, and numbers as they are."""
    if re.match(DATE_AND_TIME, texts[0]):
        digits = [re.sub("[^0-9]", "", _ZONE.sub("", text).partition("+")[0]) for text in texts]
        dates = [f"{d[:4]}-{d[4:6]}-{d[6:8]}T{d[8:10]}:{d[10:12]}:{d[12:14]}.{d[14:] or 0}" for d in digits]
        zones = [_ZONE.search(text) for text in texts]
        minutes = [int(own[1] + "1") * (60 * int(own[2]) + int(own[3])) if own else 0 for own in zones]
        try:
            return np.array(dates, "datetime64[ns]").astype(np.int64) - np.array(minutes) * 60 * _NANOSECONDS["s"]
        except ValueError as error:
            raise DamageError(f"A name or a cell is not a time ({error}).", "bad-metadata") from None
    # After an underscore come nanoseconds or microseconds, which need not be padded.
    width = max((len(text.partition("_")[2]) for text in texts), default=0)
    texts = [re.sub(r"_([0-9]+)", lambda found: "." + found[1].zfill(width), text) for text in texts]
    return np.array(texts, np.int64 if all(text.isdecimal() and int(text) < 2**63 for text in texts) else np.float64)


def _times_of(name: str, series: Series, unit: str) -> np.ndarray | None:
    values = series.read().reshape(-1)
    is_known = np.ones(len(values), bool) if series.status is None else series.status == PRESENT
    if series.field.kind == "text":
        if not is_known.any() or not all(re.match(DATE_AND_TIME, text) for text in values[is_known]):
            return None
        known: np.ndarray | None = _parsed_times(values[is_known].tolist())
    else:
        named = tables.TIME_NAME.fullmatch(name.rpartition("/")[2])
        spelled = ((named and named[1]) or "").lower()
        unit = unit or ("s" if spelled.startswith("s") else spelled)
        known = as_nanoseconds(values[is_known], unit) if is_known.any() else None
    return None if known is None else known[(np.cumsum(is_known) - 1).clip(0)]


def _is_single(series: Series) -> bool:
    is_time_text = (
        series.field.kind == "text" and series.holder == "values" and re.match(DATE_AND_TIME, str(series.data[0]))
    )
    return series.is_small and series.field.shape in ((), (1,)) and bool(series.field.kind == "numeric" or is_time_text)


def _joined_series(names: list[str], found: dict[str, Series]) -> Series:
    """Make one vector of several series. Each keeps its name, if it is a single number."""
    parts = [found[name] for name in names]
    if len(parts) == 1 and (parts[0].field.shape or parts[0].field.kind == "text"):
        return parts[0]
    if not all(part.is_small and part.field.kind == "numeric" for part in parts):
        raise DamageError(f"{names} are not all small arrays of numbers, so they make no vector.", "bad-metadata")
    data = np.concatenate([part.read().reshape(len(part), -1) for part in parts], axis=1)
    statuses = [part.status for part in parts if part.status is not None]
    own = Field(data.shape[1:], data.dtype, names=tuple(names) if len(names) == data.shape[1] else None)
    faults = {row: fault for part in parts for row, fault in part.faults.items()}
    status = np.max(statuses, axis=0) if statuses else None
    return replace(parts[0], field=own, holder="values", data=data, stored=None, status=status, faults=faults)


def _choice(stream: Stream, name: str) -> Values | None:
    """Return the values of the placeholders in `only` for a key, or None if the stream leaves the key out."""
    if any(compiled(pattern).fullmatch(name) for pattern in stream.skip):
        return None
    found = next(filter(None, (compiled(pattern).fullmatch(name) for pattern in stream.only)), None)
    return found.groupdict() if found else None if stream.only else {}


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


def _status(
    count: int, absent: np.ndarray | None = None, faults: Mapping[int, Problem] | None = None
) -> np.ndarray | None:
    status = np.zeros(count, np.uint8) if absent is None else (absent * EMPTY).astype(np.uint8)
    status[list(faults or ())] = DAMAGED
    return status if status.any() else None


def _frame_field(key: str, data: bytes | bytearray, path: str) -> Field:
    frame = decode_image(data, path)
    kind = array_kind(key, frame.shape, frame.dtype)
    return Field(frame.shape, frame.dtype, picture_kind(key) if kind == "numeric" else kind, names=ENCODED)


def _detached(cell: Any, file: int) -> Any:
    if not isinstance(cell, Stored):
        return cell.item() if isinstance(cell, np.ndarray) and cell.dtype.kind in "US" and not cell.shape else cell
    if cell.hdf5_field:
        return cell.read()
    size = cell.shape[0] if cell.is_bytes else 0
    return _Cell(cell.shape, cell.dtype, cell.is_bytes, (file, cell.offset, size, cell.number, WHOLE))


def _has_rows(value: Any) -> bool:
    if isinstance(value, Stored):
        return not value.is_bytes
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _reaches(column: Any, rows: np.ndarray) -> bool:
    return not isinstance(column, Stored) and len(column) > rows[-1]


def _without_step(values: Values) -> Values:
    return {name: own for name, own in values.items() if name not in (STEP, TIME)}


def _identity(text: str) -> str:
    """Return what names an episode however it is spelled: "episode_007" in a table is "7" in a folder's name."""
    return found[1] if (found := _LABELLED_NUMBER.fullmatch(text)) else text


def _joined(prefix: str, name: str) -> str:
    return "/".join(filter(None, [prefix, name]))
