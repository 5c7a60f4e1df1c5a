"""Look into the data files: which rows belong to which episode, and what the columns hold."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.column import runs
from demoreel.dataset.field import TEXT, Field
from demoreel.errors import DataError, Problem, counted, listing
from demoreel.formats.lerobot import tables
from demoreel.formats.lerobot.files import next_episode_list
from demoreel.formats.lerobot.info import Info
from demoreel.formats.lerobot.metadata import Declared, declaration
from demoreel.storage import limits
from demoreel.storage.file_errors import missing_file, raise_if_transient
from demoreel.storage.files import SourceFile

_EPISODE_INDEX = Field((), np.dtype(np.float64))


class Rows(NamedTuple):
    """Consecutive rows of one data file."""

    file: int
    first: int
    length: int


@dataclass
class Table:
    """One data file."""

    file: SourceFile
    error: str | None = None
    stored: dict[str, str | None] = field(default_factory=dict)  # each column's `tables.storage_of`
    episodes: list[tuple[int, int, int]] = field(default_factory=list)  # number, first row, length
    with_nulls: set[str] = field(default_factory=set)
    with_messages: set[str] = field(default_factory=set)
    highest: dict[str, float] = field(default_factory=dict)  # of GR00T's annotations, as the footer has it
    image_bytes: dict[str, int] = field(default_factory=dict)
    empty_images: dict[str, list[int]] = field(default_factory=dict)  # their rows


def scan_table(info: Info, file: SourceFile) -> Table:
    try:
        with tables.parquet(file) as opened:
            table = Table(file, stored={column.name: tables.storage_of(column.type) for column in opened.schema_arrow})
            table.with_messages = {column.name for column in opened.schema_arrow if tables.holds_messages(column)}
            table.stored |= dict.fromkeys(table.with_messages, TEXT.name)
            if len(table.stored) < len(opened.schema_arrow):
                raise DataError(f"{file.path} has two columns of one name. Write it again.")
            table.episodes = _episodes_in(info, file, opened)
            table.with_nulls = _with_nulls(opened.metadata, [key for key, held in table.stored.items() if held])
            if any(key.startswith("annotation.") for key in table.stored):
                table.highest = _highest(opened.metadata)
            for key in (key for key, held in table.stored.items() if held == "encoded"):
                sizes = [len(data) for batch in tables.batches(opened, key) for data in tables.encoded_rows(batch)]
                table.image_bytes[key] = sum(sizes)
                table.empty_images[key] = [row for row, size in enumerate(sizes) if not size]
            return table
    except DataError as error:
        return Table(file, Problem(str(raise_if_transient(error)), file=file.path))


def _episodes_in(info: Info, file: SourceFile, opened: Any) -> list[tuple[int, int, int]]:
    rows = opened.metadata.num_rows
    limits.require_within(file.path, "rows", rows, limits.MAX_EPISODE_STEPS)
    if rows != sum(opened.metadata.row_group(group).num_rows for group in range(opened.num_row_groups)):
        raise DataError(f"{file.path} has a footer whose row counts disagree. Copy it again.")
    if info.file_per_episode:
        return [(info.data_path.numbers(file)["file"], 0, rows)] if rows else []
    column = opened.schema_arrow.field("episode_index") if "episode_index" in opened.schema_arrow.names else None
    if column is None or tables.storage_of(column.type) in (None, "encoded", "object"):
        raise DataError(f"{file.path} has no episode_index column of numbers to tell its episodes apart.")
    where = f"{file.path}: 'episode_index'"
    numbers = np.asarray(tables.to_numpy(tables.whole_column(opened, "episode_index"), _EPISODE_INDEX, where))
    if not ((numbers >= 0) & (numbers < 2**53) & (numbers == numbers.round())).all():
        raise DataError(f"{where} holds values that are not episode numbers. Write it again.")
    return [(int(numbers[start]), start, stop - start) for start, stop in runs(numbers)]


def _with_nulls(metadata: Any, keys: list[str]) -> set[str]:
    """The columns in which the footer does not rule out nulls."""
    leaves = set()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            counts = chunk.statistics
            if counts is None or not counts.has_null_count or counts.null_count:
                leaves.add(chunk.path_in_schema)
    return {key for key in keys for leaf in leaves if leaf == key or leaf.startswith(f"{key}.list.")}


def _highest(metadata: Any) -> dict[str, float]:
    highest: dict[str, float] = {}
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            key, found = chunk.path_in_schema.partition(".list.")[0], chunk.statistics
            if key.startswith("annotation.") and found and found.has_min_max and isinstance(found.max, int):
                highest[key] = max(found.max, highest.get(key, found.max))
    return highest


class Placement:
    """Which rows hold each episode. What the tables hold counts for more than what the metadata declares."""

    def __init__(self, info: Info, scanned: list[Table], declared: dict[int, Declared]) -> None:
        self.rows: dict[int, Rows] = {}
        self.declared = dict(declared)
        self.missing = [table.error for table in scanned if table.error]
        self.notes: list[str] = []
        self._info, self._scanned = info, scanned
        self._info_path = info.root / "meta" / "info.json"
        self._by_path = {table.file.path: table for table in scanned}
        found: dict[int, list[Rows]] = {}
        for position, table in enumerate(scanned):
            for number, first, length in table.episodes:
                found.setdefault(number, []).append(Rows(position, first, length))
        self._admit_undeclared(sorted(found.keys() - declared.keys()))
        lost: dict[str, list[int]] = {}
        for number, episode in sorted(self.declared.items()):
            if number in found:
                self._place(number, episode, found[number])
            else:
                lost.setdefault(episode.data_path, []).append(number)
        self._report(lost)

    def _admit_undeclared(self, numbers: list[int]) -> None:
        info = self._info
        admitted = [number for number in numbers if number < info.total_episodes]
        for number in admitted:
            unknown = Declared("", {}, None, [], {})
            self.declared[number] = declaration(info, number, {}) if info.file_per_episode else unknown
        if admitted:
            lost = "" if info.file_per_episode else f" Their list may be lost: there is no {next_episode_list(info)}."
            self.missing.append(
                Problem(
                    f"The metadata does not list {episode_list(admitted)}, found in the data files.{lost}",
                    "bad-metadata",
                    file=info.root / "meta" / ("episodes.jsonl" if info.file_per_episode else "episodes"),
                    episodes=len(admitted),
                )
            )
        if surplus := numbers[len(admitted) :]:
            self.notes.append(
                Problem(
                    f"Left out: {episode_list(surplus)}, in the data files but past total_episodes.",
                    "stale-total",
                    file=self._info_path,
                    expected=info.total_episodes,
                )
            )

    def _place(self, number: int, episode: Declared, candidates: list[Rows]) -> None:
        as_declared = [rows for rows in candidates if self._path(rows) == episode.data_path]
        if self._info.file_per_episode:
            candidates = as_declared or candidates
        whole = [rows for rows in candidates if rows.length == episode.length]
        best = [rows for rows in whole if rows in as_declared] or whole or candidates
        if len(best) > 1:
            paths = " and ".join(sorted({self._path(rows) for rows in best})[:2])
            self.missing.append(
                Problem(
                    f"The rows of episode {number} are split or repeated, in {paths}. It is left out.",
                    "wrong-rows",
                    file=self._path(best[0]),
                    episode=number,
                )
            )
            return
        self.rows[number] = rows = best[0]
        if episode.data_path and rows not in as_declared:
            found = sum(other.length for other in as_declared)
            self.notes.append(
                Problem(
                    f"Episode {number} is declared in {episode.data_path}, with {episode.length} rows expected and "
                    f"{found} found. It is read from {self._path(rows)}.",
                    "wrong-rows",
                    file=episode.data_path,
                    episode=number,
                    expected=episode.length,
                    found=found,
                )
            )
        if episode.length not in (None, rows.length):
            is_short = rows.length < (episode.length or 0)
            report, code = (self.missing, "missing-rows") if is_short else (self.notes, "wrong-rows")
            report.append(
                Problem(
                    f"Episode {number} declares {episode.length} rows, and {self._path(rows)} has {rows.length}.",
                    code,
                    file=self._path(rows),
                    episode=number,
                    expected=episode.length,
                    found=rows.length,
                )
            )

    def _report(self, lost: dict[str, list[int]]) -> None:
        absent = [path for path in lost if path not in self._by_path]
        if absent:
            others = f", as {'is' if len(absent) == 2 else 'are'} {counted(len(absent) - 1, 'other data file')}"
            self.missing.append(
                Problem(
                    f"{absent[0]} is missing{others if absent[1:] else ''}. Finish the download or copy.",
                    parts=list(map(missing_file, absent)),
                )
            )
        for path, numbers in lost.items():
            if path in self._by_path and not self._by_path[path].error:
                expected = sum(self.declared[number].length or 0 for number in numbers)
                self.missing.append(
                    Problem(
                        f"{path} lacks {episode_list(numbers)}: {counted(expected, 'row')} expected, 0 found.",
                        "missing-rows",
                        file=path,
                        episode=None if numbers[1:] else numbers[0],
                        expected=expected,
                        found=0,
                    )
                )
        if numbers := sorted(number for numbers in lost.values() for number in numbers):
            self.missing.append(
                Problem(
                    f"No rows can be read of {episode_list(numbers)}.", "missing-rows", episodes=list(map(str, numbers))
                )
            )
        if len(self.declared) < self._info.total_episodes:
            self.missing.append(
                Problem(
                    f"info.json counts {counted(self._info.total_episodes, 'episode')}, "
                    f"and the other files know of {len(self.declared):,}.",
                    "stale-total",
                    file=self._info_path,
                    expected=self._info.total_episodes,
                    found=len(self.declared),
                )
            )

    def _path(self, rows: Rows) -> str:
        return self._scanned[rows.file].file.path


def episode_list(numbers: list[int]) -> str:
    """Ascending numbers as "episodes 0-28, 31"."""
    spans = [(numbers[start], numbers[stop - 1]) for start, stop in runs(np.array(numbers) - np.arange(len(numbers)))]
    words = [str(first) if first == last else f"{first}-{last}" for first, last in spans]
    return f"episode {words[0]}" if len(numbers) == 1 else f"episodes {listing(words, 6)}"
