"""What a format is given, and what it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.meaning import Meaning
from demoreel.errors import DataError, Problem, UnknownNameError, unknown_name
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location
from demoreel.storage.snapshot import Snapshot

SMALLEST_FILE_BYTES = 256  # of data that a catalog takes on trust: more than a Git LFS pointer


class Tolerances(dict[str, float]):
    """Seconds for each topic, in a form that can be hashed. It is never changed once made."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __str__(self) -> str:
        """As the command line takes it."""
        return ",".join(f"{topic}={seconds}" for topic, seconds in self.items())


@dataclass(frozen=True)
class OpenOptions:
    """The keywords of `open`, which describes them."""

    split: str | None = None
    format: str | None = None
    fps: float | None = None
    task: str | None = None
    channel_order: str | None = None
    flip: str | None = None
    checksums: bool = False
    episodes: str | None = None
    length_from: str | None = None
    absent_chunks: str | None = None
    align_to: str | None = None
    align_by: str | None = None
    align_tolerance: float | Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.align_tolerance, Mapping):
            pairs = sorted((topic, float(seconds)) for topic, seconds in self.align_tolerance.items())
            object.__setattr__(self, "align_tolerance", Tolerances(pairs))


@dataclass(frozen=True)
class Source:
    """Every episode that has readable steps, and a column for each field."""

    format: str
    path: Location
    ids: list[str]
    lengths: np.ndarray
    columns: Mapping[str, Column]
    meta: Callable[[int], dict[str, Any]]
    variant: str = ""  # the version or layout within the format
    name: str = ""  # what the dataset calls itself, if its format has a place for that
    meaning: Meaning = field(default_factory=Meaning)  # a reader gives what the files state, and `open` the rest
    fps: float | None = None
    time_key: str | None = None  # the field that holds seconds
    splits: Mapping[str, np.ndarray] = field(default_factory=dict)  # ascending episode numbers
    missing: list[Problem] = field(default_factory=list)  # what should be there and is not
    notes: list[Problem] = field(default_factory=list)  # what the reader assumed
    # Stored keys that are not fields, and why. The reason is a Problem where `check` is to report it.
    unread: Mapping[str, str | Problem] = field(default_factory=dict)
    # Has a faithful `repr`, which changes when a file that was read does. With None, no result is cached.
    version: object = None
    files: Callable[[], Iterable[SourceFile]] = tuple  # lists the files that `version` stands for
    file_of: Callable[[int], str] | None = None  # the file or folder that holds an episode's numbers
    # Where steps are made at a chosen rate, as from a bag: a checksum of an episode that is the same at every rate.
    recording: Callable[[int], str] | None = None
    linked_files: Sequence[str] = ()  # files that are read from outside `path`
    options: OpenOptions = field(default_factory=OpenOptions)  # filled in by `open`
    snapshot: Snapshot | None = None  # likewise; it tells whether those files have changed since
    is_excerpt: bool = False  # it holds only some episodes of a catalog, so it tells nothing of the whole
    edits: str = ""  # a digest of what edits and merges have done to it; "" if it is as it was opened
    merged: Sequence["Source"] = ()  # the sources that a merge joined; `path` is the first one's
    # What it was edited or merged from: each source as it was opened, and what was put before its episodes' ids.
    originals: Sequence[tuple[str, "Source"]] = ()

    @property
    def as_opened(self) -> Sequence[tuple[str, "Source"]]:
        return self.originals or [("", self)]

    def column(self, key: str) -> Column:
        if key in self.columns:
            return self.columns[key]
        if key in self.unread:
            raise UnknownNameError(f"{self.path}: {key!r} is not read as a field, because {self.unread[key]}.")
        raise unknown_name("field", key, self.columns, self.path)

    def read_error(self, key: str, episode: int, step: int, cause: Exception) -> DataError:
        kind = type(cause) if isinstance(cause, DataError) else DataError  # damage stays damage, an outage an outage
        return kind(f"Cannot read {key!r} of episode {self.ids[episode]}, step {step}: {cause}")


@dataclass(frozen=True)
class Catalog:
    """The episodes that a dataset's metadata declares, before its data is looked at."""

    format: str
    path: Location
    ids: list[str]
    splits: Mapping[str, np.ndarray]
    # Only the episodes with these ids, which are in order. None if the files are not as declared.
    read: Callable[[Sequence[str]], Source | None]
    lengths: np.ndarray | None = None
    tasks: list[str] | None = None
    variant: str = ""
    fps: float | None = None

    def of(self, episodes: np.ndarray) -> "Catalog":
        numbers = episodes.tolist()
        return replace(
            self,
            ids=[self.ids[number] for number in numbers],
            splits={name: np.flatnonzero(np.isin(episodes, members)) for name, members in self.splits.items()},
            lengths=None if self.lengths is None else self.lengths[episodes],
            tasks=self.tasks and [self.tasks[number] for number in numbers],
        )
