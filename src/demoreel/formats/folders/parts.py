"""Read a stream's files as parts, each of which belongs to one episode or is metadata."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from demoreel.errors import DamageError, Problem
from demoreel.formats.folders import files, tables
from demoreel.formats.folders.contents import Stored, flat, parts_at, transposed, with_steps_on_top
from demoreel.formats.folders.files import suffix_of
from demoreel.formats.folders.layout import STEP, TIME, Layout, Stream, filled
from demoreel.formats.folders.making import SeriesMaker, detached
from demoreel.formats.folders.pieces import joined, lacking_piece
from demoreel.formats.folders.series import Series, Values, joined_key
from demoreel.formats.folders.times import as_nanoseconds, parsed_times
from demoreel.storage.scattered import looking_ahead


class Part(NamedTuple):
    """A file, a part of one, or a run of files with one step each. Its keys are still those that the files use."""

    values: Values
    series: dict[str, Series]
    constants: dict[str, Any]
    fault: Problem | None = None
    table_rows: tuple[np.ndarray, int] | None = None  # as a `Recording` has them
    is_cut: bool = False  # it has the rows before a cut in its file


class PartReader:
    """Reads parts, and keeps the `problems` of files that are read only up to a cut."""

    def __init__(self, layout: Layout, maker: SeriesMaker) -> None:
        self.layout, self.listing, self._maker = layout, maker.listing, maker
        self.problems: list[Problem] = []
        self.tops: dict[str, dict[int, tables.Top]] = {}  # of the tables of each pattern, by file

    def is_picture(self, file: int) -> bool:
        return suffix_of(self.listing.names[file]) not in files.DOCUMENTS

    @staticmethod
    def runs(matches: list[tuple[int, Values]], join: str = "") -> list[list[tuple[int, Values]]]:
        """Put together the files that differ only in their step or time, or in the placeholder `join`."""
        runs = defaultdict(list)
        for file, values in matches:
            is_shared = join or STEP in values or TIME in values
            runs[tuple(without_step(values, join).values()) if is_shared else file].append((file, values))
        return list(runs.values())

    def joined_parts(self, stream: Stream, first: int, run: list[tuple[int, Values]]) -> list[Part]:
        """Read the pieces of a stream as one. They count from `first` in most episodes."""
        ordered = sorted(self.runs(run), key=lambda own: int(own[0][1][stream.join]))
        groups = defaultdict(list)
        for part in [part for own in ordered for part in self.parts(stream, own)]:
            groups[tuple(without_step(part.values, stream.join).values())].append(part)
        return [self._joined(stream, first, own) for own in groups.values()]

    def _joined(self, stream: Stream, first: int, parts: list[Part]) -> Part:
        def path(values: Values) -> str:
            return str(self.listing.folder / filled(stream.files, values))

        values, pieces = without_step(parts[0].values, stream.join), [part.series for part in parts]
        fault, labels = (
            next(filter(None, (part.fault for part in parts)), None),
            [part.values[stream.join] for part in parts],
        )
        if not fault and (lacking := lacking_piece(list(map(int, labels)), pieces, first)) is not None:
            lost = path(values | {stream.join: str(lacking).zfill(len(labels[0]))})
            fault = Problem(
                f"{lost} is missing, so later rows would shift. Finish the copy.", "missing-file", file=lost
            )
        open_ends = [any(one.may_be_cut for one in piece.values()) for piece in pieces]
        for part, is_open in zip(parts[:-1], open_ends, strict=False):
            if not fault and (part.is_cut or (is_open and not all(open_ends))):
                text = f"{path(part.values)} is cut off, so later rows would shift. Copy it again."
                fault = Problem(text, "cut-off-file", file=path(part.values))
        if fault:
            return Part(values, {}, {}, fault)
        series = joined(pieces)
        for name in [name for name, one in series.items() if one is None and name != "index"]:
            key = joined_key(filled(stream.key, values), name)
            text = f"{key!r} is left out. The pieces of {path(values)} differ in it, or have a gap in their numbers."
            self.problems.append(Problem(text, "unread-field", file=path(parts[0].values), field=key))
        constants = {name: own for part in reversed(parts) for name, own in part.constants.items()}
        return Part(values, {name: one for name, one in series.items() if one is not None}, constants)

    def parts(self, stream: Stream, run: list[tuple[int, Values]]) -> list[Part]:
        file, values = run[0]
        try:
            if suffix_of(self.listing.names[file]) in files.VIDEOS:
                return [Part(values, {"": self._maker.video(stream, file, values)}, {})]
            if self.is_picture(file):
                key = filled(stream.key, values)
                series = self._maker.stills(key, [file for file, _ in run], (stream.files, key))
                return [self._in_order(stream, [own for _, own in run], {"": series}, True)]
            if {STEP, TIME} & stream.names:
                return list(self._steps(stream, run))
            return list(self._document(stream, file, values))
        except DamageError as error:
            fault = error.problem if error.problem.file else error.problem.replace(file=self.listing[file].path)
            return [Part(without_step(values), {}, {}, fault)]

    def _steps(self, stream: Stream, run: list[tuple[int, Values]]) -> Iterator[Part]:
        """Read files, or parts of a file, that are one step each."""
        groups: dict[tuple[str, ...], list[tuple[Values, dict[str, Any] | Problem]]] = defaultdict(list)
        for file, values in looking_ahead(self.listing.root, run, lambda one: [(self.listing[one[0]], 0, 1)]):
            try:
                contents = self._maker.load(file)
                if contents.fault:
                    raise DamageError(contents.fault)
            except DamageError as error:
                if not {STEP, TIME} & values.keys():
                    raise
                for own in groups.values() or [groups[tuple(without_step(values).values())]]:
                    own.append((values, error.problem))
                continue
            for own_values, tree in parts_at(contents.tree, stream.at, values):
                cells = flat(tree)
                if suffix_of(self.listing.names[file]) in files.TABLES:
                    cells = {name: own[0] if len(own) == 1 else own for name, own in cells.items()}
                cells = {name: detached(cell, file) for name, cell in cells.items()}
                groups[tuple(without_step(own_values).values())].append((own_values, cells))
        for group in groups.values():
            faults = {row: cells for row, (_, cells) in enumerate(group) if isinstance(cells, Problem)}
            if len(faults) == len(group):
                raise DamageError(faults[0])
            columns = transposed([{} if isinstance(cells, Problem) else cells for _, cells in group])
            series = self._maker.all_series(stream, group[0][0], columns, run[0][0], faults)
            yield self._in_order(stream, [values for values, _ in group], series, len(run) > 1)

    def _in_order(self, stream: Stream, rows: list[Values], series: dict[str, Series], are_files: bool) -> Part:
        """Give series the numbers and times in the names of their rows, and sort them by those."""
        numbers = times = order = None
        if TIME in rows[0]:
            order = parsed_times([values[TIME] for values in rows])
            times = as_nanoseconds(order, stream.time_unit)
        if STEP in rows[0]:
            order = numbers = np.array([int(values[STEP]) for values in rows])
        ranks = np.arange(len(rows)) if order is None else np.argsort(order, kind="stable")
        if order is not None and len(twice := np.flatnonzero(np.diff(order[ranks]) == 0)):
            first, second = (filled(stream.files, rows[row]) for row in ranks[twice[0] : twice[0] + 2])
            text = f"{first} and {second} in {self.listing.folder} are the same step. Remove one."
            raise DamageError(text, "wrong-rows")
        if order is None and len(rows) == 1 and suffix_of(stream.files) in files.STILLS:
            return Part(rows[0], {}, {"": self.listing[series[""].file].path})
        known: dict[str, Any] = {"numbers": numbers, "times": times, "has_file_per_row": are_files}
        return Part(
            without_step(rows[0]), {name: replace(one, **known).take(ranks) for name, one in series.items()}, {}
        )

    def _document(self, stream: Stream, file: int, values: Values) -> Iterator[Part]:
        contents = self._maker.load(file, stream.numbered_header)
        if contents.fault:
            self.problems.append(contents.fault)
        if contents.top and stream.per == "step":
            self.tops.setdefault(stream.files, {})[file] = contents.top
        is_shared, is_empty = not self.layout.is_of_one_episode(stream), True
        for own_values, tree in parts_at(contents.tree, stream.at, values):
            found, is_empty = flat(with_steps_on_top(tree)), False
            columns = {name: own for name, own in found.items() if _has_rows(own)}
            constants = contents.attributes | {name: own for name, own in found.items() if name not in columns}
            series = {} if is_shared else self._maker.all_series(stream, own_values, columns, file, {})
            for one in series.values():
                one.may_be_cut = contents.may_be_cut
            if not stream.by:
                yield Part(
                    own_values, series, constants | columns if is_shared else constants, is_cut=bool(contents.fault)
                )
                continue
            for chosen, rows in self._row_groups(stream, columns, file):
                if is_shared:
                    cells = {name: [own[row] for row in rows] for name, own in columns.items() if _reaches(own, rows)}
                    yield Part(
                        own_values | chosen, {}, {name: own[0] if len(own) == 1 else own for name, own in cells.items()}
                    )
                else:
                    steps = len(series[next(iter(stream.by.values()))])
                    taken = {name: one.take(rows) if len(one) == steps else one for name, one in series.items()}
                    yield Part(own_values | chosen, taken, constants, table_rows=(rows, steps))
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


def _has_rows(value: Any) -> bool:
    if isinstance(value, Stored):
        return not value.is_bytes
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _reaches(column: Any, rows: np.ndarray) -> bool:
    return not isinstance(column, Stored) and len(column) > rows[-1]


def without_step(values: Values, join: str = "") -> Values:
    return {name: own for name, own in values.items() if name not in (STEP, TIME, join)}
