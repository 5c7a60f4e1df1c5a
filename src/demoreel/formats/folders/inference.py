"""Work out the layout of a home-made folder from the names of its files and a look into a few of them.

It goes in three steps. Numbers that count steps are taken out of the paths, which leaves one unit for each stream of
each episode. Then each unit's path is split into what names the episode and what names the stream. Units that differ
only in the episode become one stream of the layout.
"""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.guesses import Hint, may_be_action
from demoreel.errors import UNREADABLE, DamageError
from demoreel.formats.conventions import TASK_NAMES, stored_kind
from demoreel.formats.folders import files, tables
from demoreel.formats.folders.contents import Stored, flat, load, load_hdf5
from demoreel.formats.folders.files import Listing, suffix_of
from demoreel.formats.folders.layout import DATE_AND_TIME, as_toml
from demoreel.formats.folders.series import EPISODE_WORD, with_steps_on_top
from demoreel.formats.hdf5.reader import load_index

_TOKEN = re.compile(rf"{DATE_AND_TIME}|[0-9]{{10}}_[0-9]{{6,9}}(?![0-9])|[0-9]+\.[0-9]+|[0-9]+")
_BEFORE = r"(?<![a-z])(?:{})[_\- #]?$"
_EPISODE = re.compile(_BEFORE.format(EPISODE_WORD), re.IGNORECASE)
_GROUP = re.compile(_BEFORE.format("run|take|seq|sequence|recording|rec|record|session|scene|attempt"), re.IGNORECASE)
_STEP = re.compile(_BEFORE.format("step|frame|timestep|tick|t|f"), re.IGNORECASE)
_DEVICE = re.compile(
    _BEFORE.format("cam|camera|view|color|colour|rgb|depth|arm|robot|joint|sensor|realsense|zed|rs|d"), re.IGNORECASE
)
_EPISODE_KEY = re.compile(rf"(?:{EPISODE_WORD}|run|take|seq)[_\- ]?[0-9]+", re.IGNORECASE)
_EPISODE_COLUMN = re.compile(rf"(?:{EPISODE_WORD}|run)(?:[_ ]?(?:id|idx|index|num|number|no|name))?", re.IGNORECASE)
_WORD = re.compile(r"[^_\-. ]+")
# Words that say what a file holds and nothing of which episode it is. The first ones do not tell streams apart either.
_PLAIN_WORDS = "data frame frames step steps image images img imgs im video videos file files log logs output raw t f"
_STREAM_WORDS = (
    "cam cams camera cameras rgb rgbd color colors colour depth depths mask masks seg segmentation wrist hand head "
    "front side top left right overhead view views action actions state states obs observation observations proprio "
    "robot arm "
    "gripper joint joints pose poses qpos qvel ee eef tcp force torque ft wrench imu tactile reward rewards timestamp "
    "timestamps time times meta metadata info label labels annotation annotations lowdim low dim csv json npy npz pkl "
    "parquet mp task tasks lang language instruction instructions telemetry sensor sensors calib calibration config "
    "command commands control controls position positions velocity pos vel realsense zed pointcloud pcd"
)
_PLAIN, _STREAM = frozenset(_PLAIN_WORDS.split()), frozenset(f"{_PLAIN_WORDS} {_STREAM_WORDS}".split())
_MOST_DEVICES = 4  # a number with more values than this, in a file's name, counts something else
_MOST_LOOKS, _LARGEST_GLANCE = 60, 64 << 20
_SLOT = "\0"


@dataclass
class _Look:
    """What a few files of one kind hold."""

    names: list[str] = field(default_factory=list)
    is_step: bool = False  # it could be a single step
    is_series: bool = False
    is_numeric: bool = False
    has_pictures: bool = False
    entries: dict[str, Any] = field(default_factory=dict)  # of its stream, if it holds many episodes
    cut: str = ""
    doubt: str = ""


class _Unit(NamedTuple):
    """One stream of one episode: a file, or files that differ only in `{step}` or `{time}`."""

    parts: tuple[str, ...]  # of the path, without the extension
    suffix: str
    look: _Look | None  # None for pictures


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
    adds_to_hdf5: bool  # its HDF5 files are one episode each, and other streams lie beside them


def infer(listing: Listing, is_glance: bool = False) -> Inferred:
    """Return the layout. Raises DataError, with a proposal, where the files can be read in more than one way."""
    units = _units(listing, is_glance)
    splits = _Splitter(units).splits
    main = [one for one in splits if _is_main(one.unit)]
    if not main:
        raise DamageError(
            f"{listing.root} holds no table, array or frames with steps.", "unsupported", file=listing.root
        )
    episode, pattern_of = _naming(splits, main)
    streams: dict[str, _Unit] = {}
    for split in splits:
        streams.setdefault(pattern_of(split), split.unit)
    ordered = sorted(streams, key=lambda pattern: (-len(re.sub(r"\{.*?\}", "", pattern)), pattern))
    layout: dict[str, Any] = {"episode": episode, "stream": _with_keys(ordered, streams, episode)}
    looks = [unit.look for unit in streams.values() if unit.look]
    if cut := next((look.cut for look in looks if look.cut), ""):
        layout = {"episode": episode, "cut": {"stops": cut}, "stream": layout["stream"]}
    if not is_glance and (doubt := next((look.doubt for look in looks if look.doubt), "")):
        text = f"{doubt} If it is one, pass a file with this layout as layout=.\n\n{as_toml(layout)}\n"
        raise DamageError(text, "unsupported", file=listing.root)
    own = {
        pattern: unit
        for pattern, unit in streams.items()
        if _is_main(unit)
        and (
            "{" in pattern.replace("{step}", "").replace("{time}", "")
            or "{" not in episode
            or (unit.look and unit.look.entries)
        )
    }
    documents = [(pattern, unit.look) for pattern, unit in own.items() if unit.look and unit.look.is_numeric]
    has_pictures = any(unit.look is None or unit.look.has_pictures for unit in own.values())
    is_named = any(
        Hint.ROBOT.search(name) or "obs" in name for pattern, look in documents for name in (pattern, *look.names)
    )
    in_hdf5 = [look for pattern, look in documents if pattern.endswith(files.HDF5)]
    is_plain_hdf5 = bool(in_hdf5) and not any(look.entries or look.cut or look.doubt for look in in_hdf5)
    # Beside frames in HDF5, a video is a preview and a table is a copy, as ALOHA and FastUMI leave them.
    beside = [unit for pattern, unit in own.items() if not pattern.endswith(files.HDF5)]
    if any(look.has_pictures for look in in_hdf5):
        beside = []
    return Inferred(layout, bool(documents) and (is_named or has_pictures), is_plain_hdf5 and bool(beside))


def _is_main(unit: _Unit) -> bool:
    """Whether a unit has steps, as against settings and texts."""
    return unit.look is None or unit.look.is_series or any("{" in part for part in unit.parts)


def _units(listing: Listing, is_glance: bool) -> list[_Unit]:
    families: dict[tuple[str, str], list[tuple[int, list[str]]]] = defaultdict(list)
    for number, name in enumerate(listing.names):
        if (suffix := suffix_of(name)) in files.READABLE and name not in files.LAYOUT_NAMES:
            stem = re.sub(r"[{}]", "*", name[: -len(suffix)]) if "{" in name or "}" in name else name[: -len(suffix)]
            families[_TOKEN.sub(_SLOT, stem), suffix].append((number, _TOKEN.findall(stem)))
    units, looks, step_folders = [], dict[object, _Look](), set[str]()
    for (shape, suffix), members in sorted(families.items(), key=lambda item: item[0][1] not in files.STILLS):
        texts, look = shape.split(_SLOT), None
        slots = _step_slots(texts, [tokens for _, tokens in members])
        if suffix in files.DOCUMENTS:
            *folders, name = shape.split("/")
            kind: object = (name, suffix, tuple(filter(_is_stream_name, folders[-1:])))
            if kind not in looks and len(looks) >= _MOST_LOOKS:
                kind = suffix
            if kind not in looks:
                looks[kind] = _look(listing, [number for number, _ in members], shape, is_glance)
            look = looks[kind]
            if slots and not _are_steps(texts, min(slots), look, suffix, step_folders):
                slots = {}
        elif suffix in files.VIDEOS:
            slots = {}
        elif not slots or len(members) == 1:
            continue  # single pictures, which a table may name
        elif "/" in "".join(texts[min(slots) + 1 :]):
            step_folders.add(_SLOT.join(texts[: min(slots) + 1]))
        paths = {
            "".join(
                text + slots.get(place, token)
                for place, (text, token) in enumerate(zip(texts, [*tokens, ""], strict=True))
            )
            for _, tokens in members
        }
        units += [_Unit(tuple(path.split("/")), suffix, look) for path in sorted(paths)]
    return units


def _step_slots(texts: list[str], members: list[list[str]]) -> dict[int, str]:
    """Choose the numbers in a family of paths that tell the step: a count, a time, or one of each."""
    values = [set(own) for own in zip(*members, strict=True)]
    free = [
        place for place in range(len(values)) if not _EPISODE.search(texts[place]) and not _GROUP.search(texts[place])
    ]
    last_episode = max((place for place in range(len(values)) if _EPISODE.search(texts[place])), default=-1)
    in_name = [place for place in free if "/" not in "".join(texts[place + 1 :])]
    times = [place for place in free if all(map(_is_time, values[place]))]
    labelled = [place for place in free if _STEP.search(texts[place])]
    varied = [place for place in in_name if len(values[place]) > (_MOST_DEVICES if _DEVICE.search(texts[place]) else 1)]
    folders = [
        place
        for place in free
        if place not in in_name
        and place > max(last_episode, 0)
        and len(values[place]) > 1
        and not _DEVICE.search(texts[place])
    ]
    many = [place for place in varied if len(values[place]) > _MOST_DEVICES]
    by_count = sorted(varied, key=lambda place: len(values[place]))
    if not (chosen := (labelled or many or by_count or folders or in_name)[-1:]):
        return {}
    slots = {chosen[0]: "{time}" if chosen[0] in times else "{step}"}
    for place in varied:  # as in frame_12_1700000000123.png
        others = {tuple(token for at, token in enumerate(tokens) if at != place) for tokens in members}
        is_paired = len(others) == len(members) and len(values[place]) > 1
        if (
            place not in slots
            and is_paired
            and (name := "{time}" if place in times else "{step}") not in slots.values()
        ):
            pairs = {(tokens[place], *tokens[: min(varied)]) for tokens in members}
            if place in times or len(pairs) > len({tuple(tokens[: min(varied)]) for tokens in members}) * _MOST_DEVICES:
                slots[place] = name
    return slots


def _is_time(token: str) -> bool:
    return not token.isdecimal() or len(token.lstrip("0")) in (10, 13, 16, 19)


def _are_steps(texts: list[str], slot: int, look: _Look, suffix: str, step_folders: set[str]) -> bool:
    """Tell whether numbered tables or arrays are one step each, or one episode or device each."""
    if "/" in "".join(texts[slot + 1 :]):
        return (
            bool(_STEP.search(texts[slot]))
            or _SLOT.join(texts[: slot + 1]) in step_folders
            or (look.is_step and any(map(_EPISODE.search, texts[:slot])))
        )
    if _STEP.search(texts[slot]):
        return True
    is_inside = any(map(_EPISODE.search, texts[:slot])) and not _DEVICE.search(texts[slot])
    return look.is_step or (is_inside and suffix in (".npy", ".npz") and not any(map(may_be_action, look.names)))


def _look(listing: Listing, numbers: list[int], path: str, is_glance: bool) -> _Look:
    trees = []
    for number in list(dict.fromkeys([numbers[0], numbers[len(numbers) // 2], numbers[-1], *numbers[1:3]])):
        file = listing[number]
        if is_glance and file.size > _LARGEST_GLANCE and not file.path.lower().endswith((".npy", ".npz", *files.HDF5)):
            return _Look(
                ["action"] * (len(listing.names) < 100), is_series=True, is_numeric=True
            )  # the index will tell
        with suppress(*UNREADABLE):
            is_hdf5 = suffix_of(file.path) in files.HDF5
            contents = load_hdf5(load_index(listing.root, [file])[0], 0) if is_hdf5 else load(file)
            if contents.fault is None or len(numbers) == 1 or not trees:
                trees.append(contents.tree)
        if len(trees) == 3:
            break
    if not trees:  # all are damaged, which the index reports
        return _Look(
            is_series=True,
            is_numeric=suffix_of(listing.names[numbers[0]]) not in (".json", ".txt"),
            names=["action"] * (len(listing.names) == 1),
        )
    look, name = _Look(), path.replace(_SLOT, "")
    if at := _episodes_at(trees[0]):
        look.entries = {"at": at} | ({"key": "{key}"} if "{key}" in at else {})
        look.is_series = look.is_numeric = True
        look.names = re.findall(r"'([^']{1,40})':", _outline(trees[0], 5))
        return look
    found = [flat(with_steps_on_top(tree)) for tree in trees]
    shapes = [{key: shape for key, value in one.items() if (shape := _shape(value))} for one in found]
    first = shapes[0]
    look.names = list(found[0])
    kinds = {key: _dtype(found[0][key]) for key in first}
    numeric = {key for key, dtype in kinds.items() if dtype.kind in "buif"}
    look.is_numeric = bool(numeric) or any(isinstance(value, float) for value in found[0].values())
    frames = {key for key in numeric if stored_kind(f"{name}/{key}", first[key], kinds[key]) != "numeric"}
    look.has_pictures = bool(frames) or any(
        (key in numeric and len(first[key]) > 2 and stored_kind(key, first[key][1:], kinds[key]) != "numeric")
        or (isinstance(value, Stored) and bool(value.hdf5_field and value.hdf5_field.is_picture))
        or (isinstance(value, list | np.ndarray) and key in first and suffix_of(str(value[0])) in files.STILLS)
        for key, value in found[0].items()
    )
    rows, count = (Counter(shape[0] for shape in first.values()).most_common(1) or [(0, 0)])[0]
    is_table = suffix_of(listing.names[numbers[0]]) in (*files.TABLES, ".parquet", ".jsonl", ".ndjson")
    is_list = any(isinstance(tree, list) and tree and isinstance(tree[0], dict) for tree in trees)
    is_list |= any(with_steps_on_top(tree) is not tree for tree in trees)
    varies = any(
        len({own[key][0] for own in shapes if key in own}) > 1
        for key in numeric
        if "p" + "c" not in key and "point" not in key
    )
    stacked = [key for key in numeric - frames if len(first[key]) > 1 and first[key] not in ((3, 3), (4, 4), (3, 4))]
    is_stacked = any(first[key][0] == rows for key in stacked) and 2 * count > len(first)
    look.is_series = bool(first) and (
        ((is_table or is_list) and rows > 1)
        or varies
        or is_stacked
        or (rows > 16 and 2 * count > len(first) > 1 and not frames)
    )
    look.is_step = (
        not look.is_series
        and (bool(numeric) or any(Hint.ROBOT.search(key) for key in look.names))
        and not re.search("meta|info|config|calib", name.rpartition("/")[2])
    )
    look.is_series |= bool(numeric) and list(first) == [""] and not re.search("calib|trinsic", name)
    columns = [key for key in first if _EPISODE_COLUMN.fullmatch(key) and first[key][1:] in ((), (1,))]
    if columns and look.is_series | is_table | is_list:
        column = found[0][columns[0]]
        labels = [str(one) for one in (column.read() if isinstance(column, Stored) else column)]
        if len(set(labels)) == len(labels) > 1:
            look.entries, look.is_series = {"by": columns[0], "per": "episode"}, False
        elif len(set(labels)) > 1 or len(listing.names) == 1:
            look.entries = {"by": columns[0]}
    look.cut = next((key for key in first if key.rpartition("/")[2] == "episode_ends"), "")
    look.doubt = (
        "" if look.entries or look.cut or not look.is_series else _doubt(listing[numbers[0]].path, found[0], first)
    )
    return look


def _doubt(path: str, found: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> str:
    """Say why a file may hold many episodes although nothing tells them apart, or return ""."""
    for key, shape in shapes.items():
        name = key.rpartition("/")[2].lower()
        is_flag = name in ("done", "dones", "terminal", "terminals", "is_last", "timeouts")
        if len(shape) == 1 and (is_flag or name in tables.STEP_NAMES) and _dtype(found[key]).kind in "buif":
            with suppress(TypeError, ValueError):
                values = np.array(found[key].read() if isinstance(found[key], Stored) else found[key], np.float64)
                if ((values[:-1] > 0) & (values[1:] == 0)).any() and (is_flag or (values == 0).sum() > 1):
                    return (
                        f"{path} may hold several episodes, as {key!r} starts over, but has no column that names them."
                    )
    if (
        any(may_be_action(key) and len(shape) == 3 for key, shape in shapes.items())
        and len({shape[:2] for shape in shapes.values()}) == 1
    ):
        return f"{path} may hold several episodes, as its arrays agree in their first two axes. Save them as a list."
    return ""


def _episodes_at(tree: Any, depth: int = 0) -> str:
    """Return where the episodes are in a file that holds many, or "" if it holds one."""
    if isinstance(tree, list):
        items = [item for item in tree[:50] if item is not None]
        return "{number}" if items and _are_episodes(items) else ""
    if not isinstance(tree, dict):
        return ""
    named = [
        str(name)
        for name, value in tree.items()
        if _EPISODE_KEY.fullmatch(str(name)) and isinstance(value, dict | list | np.ndarray | Stored)
    ]
    if named:
        return re.sub("[0-9]+$", "{number}", named[0])
    if tree and all(str(name).isdecimal() for name in tree) and _are_episodes(list(tree.values())[:50]):
        return "{number}"
    inner = {name: at for name, value in tree.items() if depth < 2 and (at := _episodes_at(value, depth + 1))}
    if len(inner) > 1 and set(inner.values()) == {"{number}"}:
        is_flat = not any(isinstance(own := tree[name], list) and isinstance(own[0], dict) for name in inner)
        return "{key}/{number}" if is_flat else "{split}/{number}"
    lists = [
        name
        for name in inner
        if len(inner) == 1 and (may_be_action(str(name)) or not any(map(may_be_action, map(str, tree))))
    ]
    return f"{lists[0]}/{inner[lists[0]]}" if lists else ""


def _are_episodes(items: list[Any]) -> bool:
    """Tell episodes from steps: an episode is a list of steps, or has a matrix of actions or states."""
    if all(isinstance(item, list) and item and isinstance(item[0], dict) for item in items):
        return True
    if not all(isinstance(item, dict) for item in items):
        shapes = list(map(_shape, items))
        return all(len(shape) > 1 for shape in shapes) and len({shape[0] for shape in shapes}) > 1
    found = [{key: shape for key, value in flat(item).items() if (shape := _shape(value))} for item in items]
    actions = [key for key in found[0] if may_be_action(key)]
    for key in actions or [key for key in found[0] if Hint.ROBOT.search(key) and not Hint.ROTATION.search(key)]:
        shapes = [own[key] for own in found if key in own]
        is_shared = sum(shape[0] == shapes[0][0] for shape in found[0].values()) * 2 > len(found[0])
        if is_shared and (len({shape[0] for shape in shapes}) > 1 or (len(shapes[0]) > 1 and shapes[0][0] > 2)):
            return True
    return False


def _outline(tree: Any, depth: int) -> str:
    if isinstance(tree, dict) and depth:
        return " ".join(f"'{name}': {_outline(value, depth - 1)}" for name, value in list(tree.items())[:30])
    return _outline(tree[0], depth - 1) if isinstance(tree, list) and tree and depth else ""


def _shape(value: Any) -> tuple[int, ...]:
    """Return the shape of an array or of nested lists, going by their first items."""
    if isinstance(value, list):
        return (len(value), *_shape(next((item for item in value if item is not None), None))) if value else ()
    shape = () if getattr(value, "is_bytes", False) else getattr(value, "shape", ())
    return shape if all(shape) else ()


def _dtype(value: Any) -> np.dtype:
    if isinstance(value, list):
        return _dtype(next((item for item in value if item is not None), None))
    return getattr(value, "dtype", np.dtype(np.float64 if isinstance(value, int | float) else object))


def _is_stream_name(text: str) -> bool:
    words = re.findall("[a-z]+", re.sub(r"\{.*?\}", "", text).lower())
    return _STREAM.issuperset(words) and (bool(words) or "{" in text)


class _Splitter:
    """Finds what names the episode in each unit's path.

    A name belongs to the episode if it is no usual name of a stream, and both pictures and tables have it.
    """

    def __init__(self, units: list[_Unit]) -> None:
        main = list(filter(_is_main, units))
        kinds = [own for own in ([one for one in main if one.look], [one for one in main if not one.look]) if own]
        texts = [{part for unit in own for part in unit.parts} for own in kinds] or [set()]
        self._texts = set.intersection(*texts)
        self._words = set.intersection(
            *({word.lower() for text in own for word in _WORD.findall(text)} for own in texts)
        )
        self._folders = {part for unit in main for part in unit.parts[:-1]} & self._texts
        self._homes: set[tuple[str, ...]] = set()  # the folders that hold an episode's table
        ordered = sorted(units, key=lambda unit: (not (unit.look and _is_main(unit)), len(unit.parts)))
        self.splits = list(map(self._split, ordered))

    def _groups(self, text: str) -> bool:
        return text in self._texts and not _is_stream_name(text) and "{" not in text

    def _split(self, unit: _Unit) -> _Split:
        parts = unit.parts
        at, start, stop = self._find(unit)
        if unit.look and _is_main(unit) and 0 <= at < len(parts) - 1:
            self._homes.add(parts[: at + 1])
        above = range(len(parts) - 1 if at < 0 else at)
        is_shared = at < 0 and not _is_main(unit)
        folders = [
            place for place in above if self._groups(parts[place]) or (is_shared and not _is_stream_name(parts[place]))
        ]
        return _Split(unit, folders, at, start, stop)

    def _find(self, unit: _Unit) -> tuple[int, int, int]:
        parts = unit.parts
        tokens = [(at, found) for at, part in enumerate(parts) for found in _TOKEN.finditer(part)]
        for label in (_EPISODE, _GROUP):
            for at, found in reversed(tokens):
                is_last = label is _EPISODE or not any(
                    later > at and not _DEVICE.search(one.string[: one.start()]) and self._groups(one.string)
                    for later, one in tokens
                )
                if (named := label.search(parts[at][: found.start()])) and is_last:
                    return at, *self._widened(unit, at, named.start(), found.end())
        for at in range(len(parts) - 1):
            if parts[: at + 1] in self._homes:
                return at, 0, len(parts[at])
        free = [(at, found) for at, found in tokens if not _DEVICE.search(parts[at][: found.start()])]
        named_folders = [at for at in range(len(parts) - 1) if self._groups(parts[at])]
        if not free and not named_folders:  # as in rgb_3.mp4 beside 3.csv
            free = [
                (at, found) for at, found in tokens if found[0] in self._words and found[0] in _WORD.findall(parts[at])
            ]
        if free and free[-1][0] >= max(named_folders, default=0):
            own = [found for at, found in free if at == free[-1][0]]
            return free[-1][0], *self._widened(unit, free[-1][0], own[0].start(), own[-1].end())
        if parts[-1] in self._folders and self._groups(parts[-1]):
            return len(parts) - 1, 0, len(parts[-1])
        words = [found for found in _WORD.finditer(parts[-1]) if self._is_own_word(found[0])]
        is_named = (
            words
            and "{" not in parts[-1]
            and (not named_folders or (parts[-1] in self._texts and self._is_rare(parts[-1])))
        )
        if is_named:
            return len(parts) - 1, words[0].start(), words[-1].end()
        return (named_folders[-1], 0, len(parts[named_folders[-1]])) if named_folders else (-1, 0, 0)

    def _is_rare(self, stem: str) -> bool:
        return not re.fullmatch(rf"{EPISODE_WORD}|recording|record|run|session", stem, re.IGNORECASE)

    def _is_own_word(self, word: str) -> bool:
        return word.lower() in self._words and not _is_stream_name(word) and "{" not in word

    def _widened(self, unit: _Unit, at: int, start: int, stop: int) -> tuple[int, int]:
        """Take in the words around a number that also name the episode, as in pick_3 or episode_3_success."""
        text = unit.parts[at]
        if text in self._folders and self._groups(text):
            return 0, len(text)
        words = list(_WORD.finditer(text))
        for found in reversed([one for one in words if one.start() < start]):
            if not self._is_own_word(found[0]):
                break
            start = found.start()
        for found in [one for one in words if one.end() > stop]:
            if not self._is_own_word(found[0]):
                break
            stop = found.end()
        return start, stop


def _naming(splits: list[_Split], main: list[_Split]) -> tuple[str, Any]:
    """Return the pattern of the episodes' ids, and a function that gives a unit's pattern."""
    many = [one for one in main if one.unit.look and one.unit.look.entries]
    named = [one for one in main if one.core]
    labels = Counter(re.sub("[0-9]+$", "{number}", one.core) for one in named)
    spellings = {label for label in labels if label != "{number}"}
    is_numbered = bool(named) and all(label.endswith("{number}") and not re.search("[0-9]", label) for label in labels)
    if len(spellings) > 1:  # episode_3.csv goes with ep3.mp4, but pick_3 is not place_3
        kinds = [
            {re.sub("[0-9]+$", "", one.core) for one in named if one.unit.suffix == suffix}
            for suffix in {one.unit.suffix for one in named}
        ]
        is_numbered &= all(len(own) == 1 for own in kinds)
    # Files that hold many episodes have the number inside. Their own names count only if there are several such files.
    holders = {one.core for one in many}
    is_inside = bool(many) and (
        len(holders) == 1 or (len(many) == len({one.unit.parts[-1] for one in many}) and holders == {""})
    )
    if is_inside:
        named = [one for one in named if one not in many]
        is_numbered = all(re.fullmatch(r"[^0-9]*[0-9]+", one.core) for one in named)
    has_folders = any(one.folders for one in main)
    if many and not is_inside:
        episode = "{name}/{number}"
    elif is_numbered and (named or many):
        episode = next(
            (re.sub("[0-9]+$", "{number}", one.core) for one in named if not one.core.isdecimal()),
            "episode_{number}" if many else "{number}",
        )
    else:
        episode = "{name}" if named else ""
    if any("{split}" in one.unit.look.entries.get("at", "") for one in many if one.unit.look):
        episode = "{split}/" + episode
    known = {one.core for one in main}

    def pattern_of(split: _Split) -> str:
        parts, folders = list(split.unit.parts), list(split.folders)
        has_id = bool(split.core) and not (is_inside and split in many)
        if (
            has_id
            and not _is_main(split.unit)
            and split.core not in known
            and not (
                is_numbered
                and re.fullmatch(r"[^0-9]*[0-9]+", split.core)
                and (is_inside or _EPISODE.search(split.core.rstrip("0123456789")) or split.at == len(parts) - 1)
            )
        ):
            has_id, folders = False, folders + [split.at] * (split.at < len(parts) - 1)
        if has_id:
            is_number = is_numbered and not (many and not is_inside)
            own = re.sub("[0-9]+$", "{number}", split.core) if is_number else "{name}"
            parts[split.at] = parts[split.at][: split.start] + own + parts[split.at][split.stop :]
        first = min(folders, default=0)
        lead = "{folder/}" if has_folders and (folders or has_id or split in many) else ""
        run = range(first, max(folders, default=-1) + 1) if lead else ()
        kept = [part + "/" for place, part in enumerate(parts) if place not in run]
        return "".join([*kept[:first], lead, *kept[first:]])[:-1] + split.unit.suffix

    return "{folder/}" * has_folders + episode, pattern_of


def _with_keys(patterns: list[str], units: dict[str, _Unit], episode: str) -> list[dict[str, Any]]:
    """Make the entry of each stream, with a key that is as short as tells it from the others."""
    label = re.sub(r"\{.*?\}", "", episode).strip("_- /").lower()

    def names(pattern: str) -> list[str]:
        bare = re.sub(
            rf"(?i)(?:(?<![a-z]){EPISODE_WORD}|{re.escape(label)})[_\- ]?\{{number\}}",
            "",
            pattern[: -len(suffix_of(pattern))],
        )
        parts = [
            list(_WORD.findall(re.sub(r"\{.*?\}|\*", "_", part))) for part in bare.replace("{folder/}", "").split("/")
        ]
        short = [
            [word for word in part if word.lower() not in _PLAIN and not re.fullmatch(EPISODE_WORD, word)]
            for part in parts
        ]
        short_name, long_name = (
            "/".join(dict.fromkeys("_".join(part) for part in own if part)) for own in (short, parts)
        )
        return [short_name, long_name]

    keys = {}
    for pattern in patterns:
        short, long = names(pattern)
        if units[pattern].look is None:
            keys[pattern] = (
                short
                if re.search("[A-Za-z]", short)
                else long
                if short or ("/" not in long and long.lower().startswith(("image", "video")))
                else "image"
            )
            keys[pattern] = keys[pattern] if re.search("[A-Za-z]", keys[pattern]) else f"camera_{keys[pattern]}"
        else:
            keys[pattern] = short or long
    taken = Counter(
        key for pattern, key in keys.items() if units[pattern].look is None or units[pattern].look.names == [""]
    )  # type: ignore[union-attr]
    used = Counter(
        name
        for unit in units.values()
        if unit.look and _is_main(unit)
        for name in unit.look.names
        if name and not tables.is_bookkeeping(name) and not _EPISODE_COLUMN.fullmatch(name) and name not in TASK_NAMES
    )
    streams = []
    for pattern in patterns:
        look, key = units[pattern].look, keys[pattern]
        stream: dict[str, Any] = {"files": pattern}
        if look is None or look.names == [""]:
            if taken[key] > 1:
                key = names(pattern)[1] + suffix_of(pattern).replace(".", "_")
            stream |= {"key": key} if key else {}
        elif key and _is_main(units[pattern]):
            is_role = tables.names_a_role(key) and not any(
                map(tables.names_a_role, [*look.names, *tables.vectors(look.names, False)])
            )
            only_times = all(map(tables.is_bookkeeping, look.names))
            if is_role or only_times or any(used[name] > 1 for name in look.names):
                stream["key"] = key
        if look and look.entries:
            stream |= look.entries
            if "by" in look.entries:
                name = "number" if "{number}" in episode else "name"
                stream["by"] = {name: look.entries["by"]}
                if f"{{{name}}}" in pattern:
                    del stream["by"]
        streams.append(stream)
    return streams
