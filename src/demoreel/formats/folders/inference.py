"""Work out the layout of a home-made folder from the names of its files and a look into a few of them.

It goes in three steps. Numbers that count steps are taken out of the paths, which leaves one unit for each stream of
each episode. Then each unit's path is split into what names the episode and what names the stream. Units that differ
only in the episode become one stream of the layout.
"""

import re
from collections import Counter, defaultdict
from itertools import chain, takewhile
from string import digits
from typing import Any, NamedTuple

from demoreel.dataset.guesses import may_be_action
from demoreel.errors import DamageError
from demoreel.formats.conventions import TASK_NAMES
from demoreel.formats.folders import files, tables
from demoreel.formats.folders.files import Listing, suffix_of
from demoreel.formats.folders.layout import EPISODE_WORD, as_toml
from demoreel.formats.folders.looks import (
    EPISODE_COLUMN,
    MOST_LOOKS,
    ROBOT,
    TOKEN,
    Look,
    are_pieces,
    is_time,
    look_into,
)

_BEFORE = r"(?<![a-z])(?:{})[_\- #]?$"
_EPISODE = re.compile(_BEFORE.format(EPISODE_WORD), re.IGNORECASE)
_GROUP = re.compile(_BEFORE.format("run|take|seq|sequence|recording|rec|record|session|scene|attempt"), re.IGNORECASE)
_STEP = re.compile(_BEFORE.format("step|frame|timestep|tick|t|f"), re.IGNORECASE)
_DEVICE = re.compile(
    _BEFORE.format("cam|camera|view|color|colour|rgb|depth|arm|robot|joint|sensor|realsense|zed|rs|d"), re.IGNORECASE
)
_COPY_WORD = "(?:old|bak|backup|copy|orig|original)"
_COPY = re.compile(
    rf"^{_COPY_WORD}(?: of)?[_\-. ]+|(?:[_\-. ]+{_COPY_WORD}[_\- ]?[0-9]*| ?\([0-9]+\))+$", re.IGNORECASE
)
_VERSION = re.compile(
    r"[_\-. ](?:v(?:er|ersion)?[0-9]+|new|final|fixed|edited|corrected|clean(?:ed)?|filtered|smooth(?:ed)?|processed"
    rf"|raw|tmp|{_COPY_WORD})(?![a-z0-9])",
    re.IGNORECASE,
)
_PIECE_WORD = "(chunk)|part|shard|segment|block|batch"
_PIECE = re.compile(_BEFORE.format(_PIECE_WORD), re.IGNORECASE)
# A UUID, a ULID or a hash. Its digits count nothing, so they are hidden as other characters while numbers are sought.
_ID = re.compile(
    r"(?<![0-9A-Za-z])(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-7][0-9A-Z]{25}"
    r"|(?=[0-9a-f]*[0-9][a-f])[0-9a-f]{8,})(?![0-9A-Za-z])"
)
_HIDDEN = "".join(map(chr, range(0xF0000, 0xF0000 + len(digits))))
_HIDE, _SHOW = str.maketrans(digits, _HIDDEN), str.maketrans(_HIDDEN, digits)
_WORD = re.compile(r"[^_\-. ]+")
# Words that say what a file holds and nothing of which episode it is. The first ones do not tell streams apart either.
_PLAIN_WORDS = "data frame frames step steps image images img imgs im video videos file files log logs output raw t f"
_STREAM_WORDS = """
    cam cams camera cameras rgb rgbd color colors colour depth depths mask masks seg segmentation wrist hand head front
    side top left right overhead view views action actions state states obs observation observations proprio robot arm
    gripper joint joints pose poses qpos qvel ee eef tcp force torque ft wrench imu tactile reward rewards timestamp
    timestamps time times meta metadata info label labels annotation annotations lowdim low dim csv json npy npz pkl
    parquet mp task tasks lang language instruction instructions telemetry sensor sensors calib calibration config
    command commands control controls position positions velocity pos vel realsense zed pointcloud pcd leader follower
    master puppet
"""
_NUMBERED = re.compile("[^0-9]*[0-9]+")
_PLACEHOLDER = re.compile(r"\{.*?\}")
_PLAIN, _STREAM = frozenset(_PLAIN_WORDS.split()), frozenset(f"{_PLAIN_WORDS} {_STREAM_WORDS}".split())
_MOST_DEVICES = 4  # a number with more values than this, in a file's name, counts something else
_SLOT = "\0"
_Span = tuple[int, int, int]  # a part of a path, and the start and stop of some text in it


class _Unit(NamedTuple):
    """One stream of one episode: a file, or files that differ only in `{step}` or `{time}`."""

    parts: tuple[str, ...]  # of the path, without the extension
    suffix: str
    look: Look | None  # None for pictures

    @property
    def has_steps(self) -> bool:
        """Whether it has steps, as against settings and texts."""
        return self.look is None or self.look.is_series or any("{" in part for part in self.parts)

    @property
    def holds_many(self) -> bool:
        return bool(self.look and self.look.entries and self.look.is_series)


class _Split(NamedTuple):
    """A unit's path, in which `parts[at][start:stop]` names the episode and `folders` group episodes."""

    unit: _Unit
    folders: list[int]
    at: int = -1
    start: int = 0
    stop: int = 0

    @property
    def core(self) -> str:
        return self.unit.parts[self.at][self.start : self.stop] if self.at >= 0 else ""


class Inferred(NamedTuple):
    layout: dict[str, Any]
    is_robot_data: bool
    adds_to_hdf5: bool  # its HDF5 files are steps or pieces, or have other streams beside them


def infer(listing: Listing, is_glance: bool = False) -> Inferred:
    """Return the layout. Raises DataError, with a proposal, where the files can be read in more than one way.

    A glance raises no such doubt, and reads no large file.
    """
    splits = _Splitter(_units(listing, is_glance)).splits
    if not any(one.unit.has_steps for one in splits):
        text = f"{listing.root} holds no table, array or frames with steps."
        raise DamageError(text, "unsupported", file=listing.root)
    splits = _without_strays(splits)
    naming, streams = _Naming(splits), dict[str, _Unit]()
    for split in splits:
        streams.setdefault(naming.pattern(split).translate(_SHOW), split.unit)
    # A file belongs to the first pattern that matches it, so the most particular ones come first.
    streams = dict(sorted(streams.items(), key=lambda item: (-len(_PLACEHOLDER.sub("", item[0])), item[0])))
    streams = _without_versions(streams)
    looks = [unit.look for unit in streams.values() if unit.look]
    cuts = next(({"cut": look.cut} for look in looks if look.cut), {})
    layout = {"episode": naming.episode, **cuts, "stream": _entries(streams, naming.episode)}
    if not is_glance and (fault := next((look.fault for look in looks if look.fault), "")):
        raise DamageError(fault, "unsupported", file=listing.root)
    if not is_glance and (doubt := next((look.doubt for look in looks if look.doubt), "")):
        text = f"{doubt} To open it, save this layout in a file and pass that as layout=.\n\n{as_toml(layout)}\n"
        raise DamageError(text, "unsupported", file=listing.root)
    own = [
        one for one in splits if one.unit.has_steps and (one.core or one.unit.holds_many or "{" not in naming.episode)
    ]
    return Inferred(layout, _is_robot_data(own), _adds_to_hdf5([one.unit for one in own]))


def _without_strays(splits: list[_Split]) -> list[_Split]:
    """Leave out a table that few episodes have, if it lies beside a usual one of like name and the same columns."""
    counts, folders = Counter(one.unit.parts[-1] for one in splits), defaultdict(list)
    for split in splits:
        if split.unit.look and split.unit.look.is_series and 0 <= split.at < len(split.unit.parts) - 1:
            folders[split.unit.parts[:-1], split.unit.suffix, tuple(split.unit.look.names)].append(split.unit.parts)
    strays = {
        (parts, suffix)
        for (_, suffix, names), own in folders.items()
        if names != ("",)
        for usual in [max((parts[-1] for parts in own), key=counts.__getitem__)]
        for parts in own
        if usual in parts[-1] and 2 * counts[parts[-1]] <= counts[usual]
    }
    return [one for one in splits if (one.unit.parts, one.unit.suffix) not in strays]


def _without_versions(streams: dict[str, _Unit]) -> dict[str, _Unit]:
    """Of tables that are versions of one stream, keep the plainest. Side by side, both would count in the action.

    They have the same columns, and their paths differ by a word such as "v2" or in the kind of file. If they hold the
    action or the state, any further word counts that is no stream's.
    """

    def plainness(pattern: str) -> tuple[object, ...]:
        unit = streams[pattern]
        return unit.holds_many, len(pattern) - len(unit.suffix), unit.suffix in files.TABLES, pattern

    kept, versions = defaultdict[frozenset[str], list[Counter[str]]](list), set()
    for pattern in sorted(streams, key=plainness):
        if (look := streams[pattern].look) is None or not streams[pattern].has_steps:
            continue
        names = frozenset(
            name for name in look.names if not (tables.is_bookkeeping(name) or EPISODE_COLUMN.fullmatch(name))
        )
        stem = pattern.removesuffix(streams[pattern].suffix)
        stem = stem if names == {""} else _VERSION.sub("", stem)  # the name of a bare array is its key
        words = Counter(_WORD.findall(stem.replace("/", " ")))
        if names == {""}:
            is_version = tables.names_a_role(stem) and words in kept[names]
        elif streams[pattern].holds_many and "{" not in stem.replace("{folder/}", ""):  # all episodes, merged
            is_version = _has_roles(look) and any(
                "{number}" in "".join(own) or "{name}" in "".join(own) for own in kept[names]
            )
        else:
            further = [words - own for own in kept[names] if names and own <= words]
            is_version = any(not own or (_has_roles(look) and not any(map(_is_stream_name, own))) for own in further)
        if is_version:
            versions.add(pattern)
        kept[names].append(words)
    return {pattern: unit for pattern, unit in streams.items() if pattern not in versions}


def _has_roles(look: Look) -> bool:
    return any(map(tables.names_a_role, [*look.names, *tables.vectors(look.names, False)]))


def _is_copy(name: str, names: set[str]) -> bool:
    """Whether a file is named as a backup or a copy of another in its folder."""
    folder, slash, own = name[: -len(suffix := suffix_of(name))].rpartition("/")
    original = _COPY.sub("", own)
    is_one_of_many = own.endswith(")") and f"{folder}{slash}{original} (3){suffix}" in names  # as downloads are named
    return original != own and f"{folder}{slash}{original}{suffix}" in names and not is_one_of_many


def _is_robot_data(splits: list[_Split]) -> bool:
    """Whether there are numbers with a robot's names, or measurements that have pictures in the same episode."""
    pictured = {one.core for one in splits if one.unit.look is None or one.unit.look.has_pictures}
    for split in splits:
        if look := split.unit.look:
            is_named = any(ROBOT.search(name) for name in (*split.unit.parts[-2:], *look.numbers))
            has_pictures = split.core in pictured or (split.unit.holds_many and bool(pictured))
            if (look.numbers and is_named) or (look.has_floats and has_pictures):
                return True
    return False


def _adds_to_hdf5(units: list[_Unit]) -> bool:
    """Beside frames in HDF5, a video is a preview and a table is a copy, as ALOHA and FastUMI leave them."""
    looks = [unit.look for unit in units if unit.look and unit.suffix in files.HDF5]
    is_plain = not any(look.entries or look.cut or look.doubt or look.has_pictures for look in looks)
    are_parts = any("{" in part for unit in units if unit.suffix in files.HDF5 for part in unit.parts)
    return are_parts or (is_plain and 0 < len(looks) < len(units))


def _units(listing: Listing, is_glance: bool) -> list[_Unit]:
    families: dict[tuple[str, str], list[tuple[int, list[str]]]] = defaultdict(list)
    names = set(listing.names)
    for number, name in enumerate(listing.names):
        if (suffix := suffix_of(name)) in files.READABLE and name not in files.LAYOUT_NAMES:
            if suffix not in files.STILLS and _is_copy(name, names):
                continue
            stem = name[: -len(suffix)].replace("{", "*").replace("}", "*")
            stem = _ID.sub(lambda found: found[0].translate(_HIDE), stem)
            families[TOKEN.sub(_SLOT, stem), suffix].append((number, TOKEN.findall(stem)))
    units, looks, step_folders = [], dict[object, Look](), set[str]()
    frame_counts = {
        len(members)
        for (_, suffix), members in families.items()
        if suffix in files.STILLS and len(members) > _MOST_DEVICES
    }
    for (shape, suffix), members in sorted(families.items(), key=lambda item: item[0][1] not in files.STILLS):
        texts, look = shape.split(_SLOT), None
        piece = _labelled_piece(texts)
        slots = {} if suffix in files.VIDEOS else _step_slots(texts, [tokens for _, tokens in members], piece)
        if suffix in files.DOCUMENTS:
            # Where each episode has a name of its own, each file is a family. Past the first, like ones share a look.
            kinds = [(shape, suffix), (shape.rpartition("/")[2], suffix), suffix]
            known = kinds[: 1 + len(looks) // MOST_LOOKS]
            look = next((looks[kind] for kind in known if kind in looks), None)
            look = look or look_into(listing, [number for number, _ in members], shape.replace(_SLOT, ""), is_glance)
            looks |= {kind: look for kind in kinds if kind not in looks}
            if slots and not _are_steps(texts, min(slots), look, suffix, step_folders, len(members) in frame_counts):
                slots = {}
            if look.entries or look.cut:
                piece = {}
            elif not piece and not slots and look.is_series:
                piece = _unlabelled_piece(listing, texts, members)
        elif suffix in files.STILLS and (not slots or len(members) == 1):
            continue  # single pictures, which a table may name
        elif slots and "/" in "".join(texts[min(slots) + 1 :]):
            step_folders.add(_SLOT.join(texts[: min(slots) + 1]))
        slots |= piece
        fixed = {tuple(slots.get(place, token) for place, token in enumerate(tokens)) for _, tokens in members}
        paths = sorted("".join(map(str.__add__, texts, (*tokens, ""))) for tokens in fixed)
        units += [_Unit(tuple(path.split("/")), suffix, look) for path in paths]
    if any(look.cut and look.names_stills for look in looks.values()):  # their names say nothing of the episodes
        return [unit for unit in units if unit.look or unit.suffix in files.VIDEOS]
    return units


def _labelled_piece(texts: list[str]) -> dict[int, str]:
    """Find the number that a word marks as that of a piece of an episode, as in episode_3/part_0.npz or chunk_0.npz."""
    episodes = [place for place, text in enumerate(texts[:-1]) if _EPISODE.search(text)]
    for place in range(max(episodes, default=-1) + 1, len(texts) - 1):
        is_last = place == len(texts) - 2 and "/" not in texts[-1]
        if (word := _PIECE.search(texts[place])) and (episodes or (is_last and word[1])):
            return {place: "{piece}"}
    return {}


def _unlabelled_piece(listing: Listing, texts: list[str], members: list[tuple[int, list[str]]]) -> dict[int, str]:
    """Find out whether a name ends with the number of a piece, as episode_3/data_0.pkl, or with its range of steps."""
    place = len(texts) - 2
    if place < 1 or "/" in texts[-1] or not all(own[-1].isdecimal() for _, own in members):
        return {}
    is_range = place > 1 and texts[place] in ("_", "-", "_to_") and not _EPISODE.search(texts[place - 1])
    is_range = is_range and all(own[-2].isdecimal() and int(own[-2]) <= int(own[-1]) for _, own in members)
    place -= is_range
    is_in_episode = any(map(_EPISODE.search, texts[:place])) or _PIECE.search(texts[place])
    if not is_in_episode or any(label.search(texts[place]) for label in (_EPISODE, _GROUP, _DEVICE)):
        return {}
    episodes = defaultdict(list)
    for number, tokens in sorted(members, key=lambda member: int(member[1][place])):
        episodes[tuple(tokens[:place])].append(number)
    if len(longest := max(episodes.values(), key=len)) < 2 or not are_pieces(listing, longest):
        return {}
    return {place: "{piece}"} | ({place + 1: "*"} if is_range else {})


def _step_slots(texts: list[str], members: list[list[str]], piece: dict[int, str]) -> dict[int, str]:
    """Choose the numbers in a family of paths that tell the step: a count, a time, or one of each.

    `texts` are what lies around the numbers, and `members` has the numbers of each path.
    """
    values = [set(own) for own in zip(*members, strict=True)]
    places = range(len(values))
    last_episode = max((place for place in places if _EPISODE.search(texts[place])), default=0)
    free = [place for place in places if not _EPISODE.search(texts[place]) and not _GROUP.search(texts[place])]
    free = [place for place in free if place not in piece]
    in_name = [place for place in free if "/" not in "".join(texts[place + 1 :])]
    varied = [place for place in free if len(values[place]) > (_MOST_DEVICES if _DEVICE.search(texts[place]) else 1)]
    folders = [place for place in varied if place not in in_name and place > last_episode]
    varied = [place for place in varied if place in in_name]
    labelled = [place for place in free if _STEP.search(texts[place])]
    many = [place for place in varied if len(values[place]) > _MOST_DEVICES]
    if not (found := labelled or many or sorted(varied, key=lambda place: len(values[place])) or folders or in_name):
        return {}

    def placeholder(place: int) -> str:
        return "{time}" if all(map(is_time, values[place])) else "{step}"

    slots = {found[-1]: placeholder(found[-1])}
    for place in [place for place in varied if placeholder(place) != slots[found[-1]]]:  # as in 12_1700000000123.png
        others = {(*tokens[:place], *tokens[place + 1 :]) for tokens in members}
        streams = {tuple(one for at, one in enumerate(tokens) if at not in (place, found[-1])) for tokens in members}
        pairs = {(*tokens[: found[-1]], *tokens[found[-1] + 1 :]) for tokens in members}
        if len(streams) < len(members) == len(others) == len(pairs):  # each of the two tells the other
            return slots | {place: placeholder(place)}
    return slots


def _are_steps(
    texts: list[str], slot: int, look: Look, suffix: str, step_folders: set[str], has_frame_each: bool
) -> bool:
    """Tell whether numbered tables or arrays are one step each, or one episode or device each."""
    is_in_episode = any(map(_EPISODE.search, texts[:slot])) or (has_frame_each and slot > 0 and "/" in texts[slot])
    if _STEP.search(texts[slot]):
        return True
    if "/" in "".join(texts[slot + 1 :]):
        return _SLOT.join(texts[: slot + 1]) in step_folders or (look.is_step and is_in_episode)
    is_array = suffix in (".npy", ".npz", *files.TORCH) and not any(
        map(may_be_action, look.names)
    )  # such as a point cloud
    is_array |= suffix in files.TABLES and look.names == [""]  # as np.savetxt writes a pose
    return look.is_step or (is_in_episode and is_array and (has_frame_each or not _DEVICE.search(texts[slot])))


def _is_stream_name(text: str) -> bool:
    words = re.findall("[a-z]+", _PLACEHOLDER.sub("", text).lower())
    return _STREAM.issuperset(words) and (bool(words) or "{" in text)


def _kinds(units: list[_Unit]) -> list[list[_Unit]]:
    """Sort units into pictures and tables, or where there are hardly any pictures, into tables of unlike content."""
    kinds: dict[tuple[str, frozenset[str]], list[_Unit]] = defaultdict(list)
    for unit in units:
        if unit.look:
            names = frozenset(name for name in unit.look.names if not tables.is_bookkeeping(name))
            alike = (kind for kind in kinds if kind[0] == unit.suffix and (kind[1] & names or kind[1] == names))
            kinds[next(alike, (unit.suffix, names))].append(unit)
    pictures = [unit for unit in units if not unit.look]
    if not kinds or 3 * len(pictures) > max(map(len, kinds.values())):
        return [own for own in (pictures, [unit for unit in units if unit.look]) if own]
    return [own for own in kinds.values() if 3 * len(own) > max(map(len, kinds.values()))]


class _Splitter:
    """Finds what names the episode in each unit's path.

    A name belongs to the episode if it is no usual name of a stream, and files of two kinds have it.
    """

    def __init__(self, units: list[_Unit]) -> None:
        main = [unit for unit in units if unit.has_steps]
        texts = [{part for unit in own for part in unit.parts} for own in _kinds(main)]
        words = [{word.lower() for text in own for word in _WORD.findall(text)} for own in texts]
        self._texts, self._words = (
            {text for text, count in Counter(chain(*own)).items() if count >= min(2, len(own))}
            for own in (texts, words)
        )
        self._folders = {part for unit in main for part in unit.parts[:-1]} & self._texts
        self._stems = Counter(stem for stem, _ in {(unit.parts[-1], unit.parts[:-1]) for unit in main})
        self._are_paired = len(texts) > 1 and self._texts >= self._stems.keys()  # each name is in files of both kinds
        # If a number comes with several endings, those name its streams, whatever they say.
        starts = {(unit.parts, found.end()) for unit in main for found in TOKEN.finditer(unit.parts[-1])}
        self._endings = Counter((*parts[:-1], parts[-1][:end]) for parts, end in starts)
        self._homes: set[tuple[str, ...]] = set()  # the folders that hold an episode's table
        ordered = sorted(units, key=lambda unit: (not (unit.look and unit.has_steps), len(unit.parts)))
        self.splits = list(map(self._split, ordered))

    def _groups(self, text: str) -> bool:
        return text in self._texts and not _is_stream_name(text) and "{" not in text

    def _is_own_word(self, word: str) -> bool:
        return word.lower() in self._words and not _is_stream_name(word) and "{" not in word

    def _split(self, unit: _Unit) -> _Split:
        parts = unit.parts
        at, start, stop = self._labelled(unit) or self._unlabelled(unit) or self._named(unit)
        if unit.look and unit.has_steps and 0 <= at < len(parts) - 1:
            self._homes.add(parts[: at + 1])
        is_shared = at < 0 and not unit.has_steps
        above = enumerate(parts[: at if at >= 0 else -1])
        folders = [place for place, part in above if self._groups(part) or (is_shared and not _is_stream_name(part))]
        return _Split(unit, folders, at, start, stop)

    def _labelled(self, unit: _Unit) -> _Span | None:
        """Find a number that a word marks as the episode's, as in demo_3, or run_3 if nothing below it varies."""
        tokens = [(at, found) for at, part in enumerate(unit.parts) for found in TOKEN.finditer(part)]
        for label in (_EPISODE, _GROUP):
            for at, found in reversed(tokens):
                below = [
                    text
                    for text in unit.parts[at + 1 :]
                    if self._groups(text) and (text in self._folders or TOKEN.search(text))
                ]
                if (named := label.search(found.string[: found.start()])) and (label is _EPISODE or not below):
                    return self._widened(unit, at, named.start(), found.end())
        return None

    def _unlabelled(self, unit: _Unit) -> _Span | None:
        """Find the folder of an episode's table, or else the last number that is no device's."""
        parts = unit.parts
        for at in range(len(parts) - 1):
            if parts[: at + 1] in self._homes:
                return at, 0, len(parts[at])
        tokens = [(at, found) for at, part in enumerate(parts) for found in TOKEN.finditer(part)]
        free = [(at, found) for at, found in tokens if not _DEVICE.search(parts[at][: found.start()])]
        folders = [at for at, part in enumerate(parts[:-1]) if self._groups(part)]
        if not free and not folders:  # as in rgb_3.mp4 beside 3.csv
            free = [(at, found) for at, found in tokens if found[0] in self._words & {*_WORD.findall(parts[at])}]
        if not free or free[-1][0] < max(folders, default=0):
            return None
        own = [found for at, found in free if at == free[-1][0]]
        return self._widened(unit, free[-1][0], own[0].start(), own[-1].end())

    def _named(self, unit: _Unit) -> _Span:
        """Find the name of an episode that has no number: in the file's name, or else the folder's."""
        *above, stem = unit.parts
        folders = [at for at, part in enumerate(above) if self._groups(part)]
        is_in_each_folder = bool(folders) and (stem not in self._texts or self._stems[stem] > 1)
        if "{" not in stem and not is_in_each_folder:
            if self._groups(stem) and (stem in self._folders or self._are_paired):
                return len(above), 0, len(stem)
            if words := [found for found in _WORD.finditer(stem) if self._is_own_word(found[0])]:
                return len(above), words[0].start(), words[-1].end()
        return (folders[-1], 0, len(above[folders[-1]])) if folders else (-1, 0, 0)

    def _widened(self, unit: _Unit, at: int, start: int, stop: int) -> _Span:
        """Take in the words around a number that also name the episode, as in pick_3 or episode_3_success."""
        text = unit.parts[at]
        if text in self._folders and self._groups(text):
            return at, 0, len(text)
        words = list(_WORD.finditer(text))
        before = [found for found in reversed(words) if found.start() < start]
        after = [found for found in words if found.end() > stop and self._endings[(*unit.parts[:at], text[:stop])] < 2]
        own = [found for side in (before, after) for found in takewhile(lambda one: self._is_own_word(one[0]), side)]
        return at, min([start, *(found.start() for found in own)]), max([stop, *(found.end() for found in own)])


class _Naming:
    """The pattern of the `episode`s' ids, and each unit's `pattern`, which must have the same placeholders."""

    def __init__(self, splits: list[_Split]) -> None:
        main = [one for one in splits if one.unit.has_steps]
        many = [one for one in main if one.unit.holds_many]
        # Files that hold many episodes have the number inside. Their own names count only if they differ.
        self._is_inside = len({one.core for one in many}) == 1
        named = [one for one in main if one.core and not (self._is_inside and one.unit.holds_many)]
        labels: dict[str, set[str]] = defaultdict(set)  # episode_3.csv goes with ep3.mp4, but pick_3 is not place_3
        for one in named:
            labels[one.unit.suffix].add(one.core.rstrip(digits))
        has_one_label = all(len(own) == 1 for own in labels.values())
        self._is_numbered = has_one_label and all(_NUMBERED.fullmatch(one.core) for one in named)
        self._known, self._has_folders = {one.core for one in main}, any(one.folders for one in main)
        if many and not self._is_inside:
            episode, self._is_numbered = "{name}/{number}", False
        elif self._is_numbered and (named or many):
            spelled = max((one.core.rstrip(digits) for one in named), key=len, default="")
            episode = (spelled or "episode_" * bool(many)) + "{number}"
        else:
            episode = "{name}" if named else ""
        has_splits = any("{split}" in one.unit.look.entries.get("at", "") for one in many if one.unit.look)
        self.episode = "{folder/}" * self._has_folders + "{split}/" * has_splits + episode

    def pattern(self, split: _Split) -> str:
        unit, core = split.unit, split.core
        parts, folders = list(unit.parts), list(split.folders)
        has_id = bool(core) and not (self._is_inside and unit.holds_many)
        is_like_others = self._is_numbered and _NUMBERED.fullmatch(core) and not _GROUP.search(core.rstrip(digits))
        if has_id and not unit.has_steps and core not in self._known and not is_like_others:
            has_id = False  # it is about all the episodes in its folder
            folders += [split.at] * (split.at < len(parts) - 1)
        if has_id:
            own = core.rstrip(digits) + "{number}" if self._is_numbered else "{name}"
            parts[split.at] = parts[split.at][: split.start] + own + parts[split.at][split.stop :]
        if self._has_folders and (folders or has_id or unit.holds_many):
            first, stop = min(folders, default=0), max(folders, default=-1) + 1
            parts[first : stop + 1] = ["{folder/}" + parts[stop]]
        return "/".join(parts) + unit.suffix


def _names(pattern: str, episode: str) -> tuple[str, str]:
    """Return what is left of a pattern without the episode and the step: its telling words, and all its words."""
    label = re.escape(_PLACEHOLDER.sub("", episode).strip("_- /"))
    bare = re.sub(
        rf"(?i)(?:(?<![a-z]){EPISODE_WORD}|{label})[_\- ]?\{{number\}}|\{{folder/\}}|\.\w+(\.gz)?$", "", pattern
    )
    bare = re.sub(rf"(?i)(?:{_PIECE_WORD})?[_\- #]?\{{piece\}}", "", bare)
    parts = [_WORD.findall(re.sub(r"\{.*?\}|\*", "_", part)) for part in bare.split("/")]
    telling = [[word for word in part if word.lower() not in _PLAIN and not _EPISODE.fullmatch(word)] for part in parts]
    short, long = ("/".join(dict.fromkeys("_".join(part) for part in own if part)) for own in (telling, parts))
    return short, long


def _camera_key(short: str, long: str) -> str:
    if re.search("[A-Za-z]", short):
        return short
    if short:
        return long if re.search("[A-Za-z]", long) else f"camera_{short}"
    return long if long.lower() in ("images", "video", "videos") else "image"


def _entries(units: dict[str, _Unit], episode: str) -> list[dict[str, Any]]:
    """Make the entry of each stream, with a key that is as short as tells it from the others."""
    names = {pattern: _names(pattern, episode) for pattern in units}
    keys = {pattern: own[0] or own[1] if units[pattern].look else _camera_key(*own) for pattern, own in names.items()}
    used = Counter(
        name or keys[pattern]
        for pattern, unit in units.items()
        for name in (unit.look.names if unit.look else [""])
        if unit.has_steps and not (tables.is_bookkeeping(name) or EPISODE_COLUMN.fullmatch(name) or name in TASK_NAMES)
    )
    streams = []
    for pattern, unit in units.items():
        look, key = unit.look or Look([""]), keys[pattern]
        if look.names == [""] and unit.has_steps and used[key] > 1:
            key = names[pattern][1] + unit.suffix.replace(".", "_")
        elif look.names != [""]:
            is_needed = all(map(tables.is_bookkeeping, look.names)) or any(used[name] > 1 for name in look.names)
            is_needed |= any(name.startswith("field.") for name in look.names)  # as rostopic names any topic's columns
            key = key if unit.has_steps and (is_needed or (tables.names_a_role(key) and not _has_roles(look))) else ""
        stream = {"files": pattern, "key": key, "at": look.steps_at} | look.entries
        is_step = "{step}" in pattern or "{time}" in pattern
        stream |= {"join": "piece" * ("{piece}" in pattern), "unstack": look.is_stack if is_step else look.has_stacks}
        if column := stream.pop("by", None):
            name = "number" if "{number}" in episode else "name"
            stream["by"] = {} if f"{{{name}}}" in pattern else {name: column}
        streams.append({name: value for name, value in stream.items() if value})
    return streams
