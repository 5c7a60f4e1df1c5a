"""What a format is given, and what it returns: the episodes, their columns, and what the fields are for.

The facts about a single field, which are its unit and the names and meanings of its dimensions, are on its `Field`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from demoreel.dataset.column import Column
from demoreel.errors import DataError, Problem, UnknownNameError, unknown_name
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location
from demoreel.storage.snapshot import Snapshot

# Where a fact can come from, in rising authority.
Origin = Literal["names", "values", "table", "files", "user"]
ORIGINS: tuple[Origin, ...] = get_args(Origin)
_PART_OF_MERGE = "merged recorder "
# A keyword of `Dataset.describe`, and the key of the field that it is about, or "" if it is about the dataset.
Fact = tuple[str, str]
# The colour order of a camera whose datasets differed in it before they were merged.
MIXED = "mixed"
SMALLEST_FILE_BYTES = 256  # of data that a catalog takes on trust: more than a Git LFS pointer
# The keywords of `open` that every format takes.
GENERAL_KEYWORDS = ("split", "format", "fps", "task", "channel_order", "flip", "checksums")
# Stored fingerprints list these options even where they are None. No name is ever added here.
_IN_EVERY_FINGERPRINT = ("episodes", "length_from", "absent_chunks", "align_to", "align_by", "align_tolerance")


class Roles(NamedTuple):
    """The keys of the fields that a policy is trained on, in order. A role is empty where it is not known.

    Attributes:
        action: What the robot was told to do. Several keys are the parts of one command.
        state: What the robot sensed of itself.
        cameras: The colour or grey frames.
    """

    action: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    cameras: tuple[str, ...] = ()


@dataclass(frozen=True)
class Meaning:
    """The facts about a dataset as a whole. A reader gives those that its files state, and `open` adds the rest.

    Attributes:
        roles: The action, the state and the cameras.
        channel_order: For each camera whose order is known, how its recorder stored it: "rgb" or "bgr". Once the
            dataset is open, its columns give RGB either way.
        action_is_next_state: The recorder stores no action, and its own trainers predict the state of the next step.
        recorder: The name of the known recorder or dataset that the files match.
        origins: Where each fact came from. A reader leaves it empty, unless it restores a meaning that demoreel saved.
        is_restored: demoreel wrote these files, so the table of recorders does not apply to them.
        corrected: The cameras whose colours were corrected before it wrote them, which `open` and `edit` leave alone.
    """

    roles: Roles = field(default_factory=Roles)
    channel_order: Mapping[str, str] = field(default_factory=dict)
    action_is_next_state: bool = False
    recorder: str | None = None
    origins: Mapping[Fact, Origin] = field(default_factory=dict)
    is_restored: bool = False
    corrected: frozenset[str] = frozenset()

    @property
    def merged_recorders(self) -> list[str]:
        """The known recorders of a merge whose parts differ in that. As facts in `origins`, outputs keep them too."""
        return [name.removeprefix(_PART_OF_MERGE) for name, _ in self.origins if name.startswith(_PART_OF_MERGE)]

    def yields_to(self, origin: Origin, fact: Fact) -> bool:
        """Whether a statement from `origin` replaces what is known of `fact`."""
        return fact not in self.origins or ORIGINS.index(origin) >= ORIGINS.index(self.origins[fact])

    def rekeyed(self, new_key: Callable[[str], str | None]) -> "Meaning":
        """Return the same facts after fields were renamed. `new_key` gives None for a field that was dropped."""
        return replace(
            self,
            roles=Roles._make(tuple(filter(None, map(new_key, keys))) for keys in self.roles),
            channel_order={new: order for key, order in self.channel_order.items() if (new := new_key(key))},
            corrected=frozenset(filter(None, map(new_key, self.corrected))),
            origins={
                (name, new): origin
                for (name, key), origin in self.origins.items()
                if (new := key and new_key(key)) is not None
            },
        )


def merge_meanings(meanings: Sequence[Meaning]) -> Meaning:
    """Work out a merge's meaning. The part with the most authority gives each role, and none does if equals differ."""
    origins: dict[Fact, Origin] = {}
    for meaning in meanings:
        for fact, origin in meaning.origins.items():
            origins[fact] = max(origin, origins.get(fact, origin), key=ORIGINS.index)
    roles = []
    for role in Roles._fields:
        stated = [
            getattr(one.roles, role) for one in meanings if one.origins.get((role, "")) == origins.get((role, ""))
        ]
        roles.append(stated[0] if len(set(map(frozenset, stated))) == 1 else ())
    orders = {}
    for key in {key for meaning in meanings for key in meaning.channel_order}:
        own = {meaning.channel_order.get(key, "rgb") for meaning in meanings}
        orders[key] = own.pop() if len(own) == 1 else MIXED
        if any(is_swapped_unasked(meaning, key) for meaning in meanings):
            origins["channel_order", key] = "table"
    recorders = {meaning.recorder for meaning in meanings}
    if len(recorders) > 1:
        origins |= {(_PART_OF_MERGE + name, ""): "table" for name in recorders if name}
    return Meaning(
        Roles._make(roles),
        dict(sorted(orders.items())),
        all(meaning.action_is_next_state for meaning in meanings),
        recorders.pop() if len(recorders) == 1 else None,
        origins,
        corrected=frozenset.intersection(*(meaning.corrected for meaning in meanings)),
    )


def is_swapped_unasked(meaning: Meaning, key: str) -> bool:
    """Whether demoreel swaps this camera's red and blue because it knows the recorder, and not on the user's word."""
    if key in meaning.corrected:
        return True
    return meaning.channel_order.get(key, "rgb") != "rgb" and meaning.origins.get(("channel_order", key)) != "user"


@dataclass(frozen=True)
class OpenOptions:
    """The checked keywords of `open`, which describes them."""

    split: str | None = None
    format: str | None = None
    fps: float | None = None
    task: str | None = None
    channel_order: str | None = None
    flip: str | None = None
    checksums: bool = False
    # The name and value of each of the format's own options that has a value.
    of_format: tuple[tuple[str, Any], ...] = ()

    @staticmethod
    def from_keywords(keywords: Mapping[str, Any]) -> "OpenOptions":
        general = {name: value for name, value in keywords.items() if name in GENERAL_KEYWORDS}
        return OpenOptions(**general, of_format=tuple(pair for pair in keywords.items() if pair[0] not in general))

    def keywords(self) -> dict[str, Any]:
        """Return the keywords that are not None. With them, `open` opens the same again."""
        general = {name: getattr(self, name) for name in GENERAL_KEYWORDS}
        return {name: value for name, value in general.items() if value is not None} | dict(self.of_format)

    def get(self, name: str) -> Any:
        """Return the value of one of the format's own options, or None."""
        return dict(self.of_format).get(name)

    def __repr__(self) -> str:
        """The fingerprints that packs of merged datasets store are digests of this text, so it must not change."""
        values = dict.fromkeys([*GENERAL_KEYWORDS, *_IN_EVERY_FINGERPRINT]) | self.keywords()
        return f"OpenOptions({', '.join(f'{name}={value!r}' for name, value in values.items())})"


class Original(NamedTuple):
    """The dataset that a copy was made from, as the copy records it."""

    format: str
    path: str
    merged: tuple[str, ...]  # the path of each dataset, if it was a merge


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
    recorders: str = ""  # the format whose known recorders may have written it, if that is not its own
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
    copied_from: Original | None = None  # set by a format that holds another's fields under their own keys, as packs do
    saved_credits: Any = None  # of demoreel's outputs: the JSON that names their sources and licences
    linked_files: Sequence[str] = ()  # files that are read from outside `path`
    options: OpenOptions = field(default_factory=OpenOptions)  # filled in by `open`
    snapshot: Snapshot | None = None  # likewise; it tells whether those files have changed since
    is_excerpt: bool = False  # it holds only some episodes of a catalog, so it tells nothing of the whole
    is_in_repair: bool = False  # `repair` reports what its files lack, so no output is to repeat that
    rebuilt: Mapping[str, Any] | None = None  # what `repair` has worked out in place of a lost file, such as info.json
    is_started_late: bool = False  # a trim has cut off the start of some episode
    is_cut_short: bool = False  # a trim has cut off the end of some episode
    rearranged: frozenset[str] = frozenset()  # the keys whose dimensions are no longer where the files say they are
    edits: str = ""  # a digest of what edits and merges have done to it; "" if it is as it was opened
    merged: Sequence["Source"] = ()  # the sources that a merge joined; `path` is the first one's
    # What it was edited or merged from: each source as it was opened, and what was put before its episodes' ids.
    originals: Sequence[tuple[str, "Source"]] = ()

    @property
    def parts(self) -> Sequence["Source"]:
        """The sources that were merged into it, or else itself."""
        return self.merged or [self]

    @property
    def as_opened(self) -> Sequence[tuple[str, "Source"]]:
        return self.originals or [("", self)]

    @property
    def is_copy(self) -> bool:
        """Whether every dataset that it reads holds the fields of another."""
        return all(source.copied_from for _, source in self.as_opened)

    @property
    def recorded_formats(self) -> set[str]:
        """The formats of the datasets that it reads, and for a copy that of its original."""
        return {(source.copied_from or source).format for _, source in self.as_opened}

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
