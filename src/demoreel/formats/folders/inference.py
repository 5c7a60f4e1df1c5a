"""Work out the layout of a home-made folder from the names of its files and a look into a few of them.

It goes in three steps. Numbers that count steps are taken out of the paths, which leaves one unit for each stream of
each episode. Then each unit's path is split into what names the episode and what names the stream. Units that differ
only in the episode become one stream of the layout.
"""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, takewhile
from string import digits
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.guesses import Hint, may_be_action
from demoreel.errors import UNREADABLE, DamageError
from demoreel.formats.conventions import TASK_NAMES, stored_kind
from demoreel.formats.folders import files, tables
from demoreel.formats.folders.contents import Stored, flat, load, load_hdf5, parts_at, with_steps_on_top
from demoreel.formats.folders.files import Listing, suffix_of
from demoreel.formats.folders.layout import DATE_AND_TIME, EPISODE_WORD, as_toml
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
_COPY_WORD = "(?:old|bak|backup|copy|orig|original)"
_COPY = re.compile(
    rf"^{_COPY_WORD}(?: of)?[_\-. ]+|(?:[_\-. ]+{_COPY_WORD}[_\- ]?[0-9]*| ?\([0-9]+\))+$", re.IGNORECASE
)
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
_ROBOT = re.compile(rf"{Hint.ROBOT.pattern}|(?<![a-z])(obs(ervations?)?|act|qvel|cmd)(?![a-z])", re.IGNORECASE)
_SETTINGS = re.compile("meta|info|config|calib|trinsic", re.IGNORECASE)
_CLOUD = re.compile("point|cloud|pcd?$")
_MATRICES = ((3, 3), (3, 4), (4, 4))
_NUMBERED = re.compile("[^0-9]*[0-9]+")
_PLACEHOLDER = re.compile(r"\{.*?\}")
_PLAIN, _STREAM = frozenset(_PLAIN_WORDS.split()), frozenset(f"{_PLAIN_WORDS} {_STREAM_WORDS}".split())
_MOST_DEVICES = 4  # a number with more values than this, in a file's name, counts something else
_MOST_LOOKS, _LARGEST_GLANCE = 90, 64 << 20
_HEAD_BYTES = 1024
_SLOT = "\0"
_Span = tuple[int, int, int]  # a part of a path, and the start and stop of some text in it


@dataclass
class _Look:
    """What a few files of one kind hold."""

    names: list[str] = field(default_factory=list)
    numbers: list[str] = field(default_factory=list)  # the names of those values that are numbers
    is_step: bool = False  # it could be a single step
    is_series: bool = False
    has_floats: bool = False
    has_pictures: bool = False
    entries: dict[str, Any] = field(default_factory=dict)  # of its stream, if it holds many episodes
    steps_at: str = ""  # if it is a dict with an entry for each step
    cut: str = ""  # the key that has the ends of its episodes
    doubt: str = ""  # why it may hold many episodes that cannot be told apart


class _Unit(NamedTuple):
    """One stream of one episode: a file, or files that differ only in `{step}` or `{time}`."""

    parts: tuple[str, ...]  # of the path, without the extension
    suffix: str
    look: _Look | None  # None for pictures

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
    adds_to_hdf5: bool  # its HDF5 files are one episode each, and other streams lie beside them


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
        streams.setdefault(naming.pattern(split), split.unit)
    # A file belongs to the first pattern that matches it, so the most particular ones come first.
    streams = dict(sorted(streams.items(), key=lambda item: (-len(_PLACEHOLDER.sub("", item[0])), item[0])))
    looks = [unit.look for unit in streams.values() if unit.look]
    cuts = next(({"cut": {"stops": look.cut}} for look in looks if look.cut), {})
    layout = {"episode": naming.episode, **cuts, "stream": _entries(streams, naming.episode)}
    if not is_glance and (doubt := next((look.doubt for look in looks if look.doubt), "")):
        text = f"{doubt} If it is one, save this layout in a file and pass that as layout=.\n\n{as_toml(layout)}\n"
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
            is_named = any(_ROBOT.search(name) for name in (*split.unit.parts[-2:], *look.numbers))
            has_pictures = split.core in pictured or (split.unit.holds_many and bool(pictured))
            if (look.numbers and is_named) or (look.has_floats and has_pictures):
                return True
    return False


def _adds_to_hdf5(units: list[_Unit]) -> bool:
    """Beside frames in HDF5, a video is a preview and a table is a copy, as ALOHA and FastUMI leave them."""
    looks = [unit.look for unit in units if unit.look and unit.suffix in files.HDF5]
    is_plain = not any(look.entries or look.cut or look.doubt or look.has_pictures for look in looks)
    return is_plain and 0 < len(looks) < len(units)


def _units(listing: Listing, is_glance: bool) -> list[_Unit]:
    families: dict[tuple[str, str], list[tuple[int, list[str]]]] = defaultdict(list)
    names = set(listing.names)
    for number, name in enumerate(listing.names):
        if (suffix := suffix_of(name)) in files.READABLE and name not in files.LAYOUT_NAMES:
            if suffix not in files.STILLS and _is_copy(name, names):
                continue
            stem = name[: -len(suffix)].replace("{", "*").replace("}", "*")
            families[_TOKEN.sub(_SLOT, stem), suffix].append((number, _TOKEN.findall(stem)))
    units, looks, step_folders = [], dict[object, _Look](), set[str]()
    for (shape, suffix), members in sorted(families.items(), key=lambda item: item[0][1] not in files.STILLS):
        texts, look = shape.split(_SLOT), None
        slots = {} if suffix in files.VIDEOS else _step_slots(texts, [tokens for _, tokens in members])
        if suffix in files.DOCUMENTS:
            # Where each episode has a name of its own, each file is a family. Past the first, like ones share a look.
            kinds = [(shape, suffix), (shape.rpartition("/")[2], suffix), suffix]
            known = kinds[: 1 + len(looks) // _MOST_LOOKS]
            look = next((looks[kind] for kind in known if kind in looks), None)
            look = look or _look(listing, [number for number, _ in members], shape.replace(_SLOT, ""), is_glance)
            looks |= {kind: look for kind in kinds if kind not in looks}
            if slots and not _are_steps(texts, min(slots), look, suffix, step_folders):
                slots = {}
        elif suffix in files.STILLS and (not slots or len(members) == 1):
            continue  # single pictures, which a table may name
        elif slots and "/" in "".join(texts[min(slots) + 1 :]):
            step_folders.add(_SLOT.join(texts[: min(slots) + 1]))
        fixed = {tuple(slots.get(place, token) for place, token in enumerate(tokens)) for _, tokens in members}
        paths = sorted("".join(map(str.__add__, texts, (*tokens, ""))) for tokens in fixed)
        units += [_Unit(tuple(path.split("/")), suffix, look) for path in paths]
    return units


def _step_slots(texts: list[str], members: list[list[str]]) -> dict[int, str]:
    """Choose the numbers in a family of paths that tell the step: a count, a time, or one of each.

    `texts` are what lies around the numbers, and `members` has the numbers of each path.
    """
    values = [set(own) for own in zip(*members, strict=True)]
    places = range(len(values))
    last_episode = max((place for place in places if _EPISODE.search(texts[place])), default=0)
    free = [place for place in places if not _EPISODE.search(texts[place]) and not _GROUP.search(texts[place])]
    in_name = [place for place in free if "/" not in "".join(texts[place + 1 :])]
    varied = [place for place in free if len(values[place]) > (_MOST_DEVICES if _DEVICE.search(texts[place]) else 1)]
    folders = [place for place in varied if place not in in_name and place > last_episode]
    varied = [place for place in varied if place in in_name]
    labelled = [place for place in free if _STEP.search(texts[place])]
    many = [place for place in varied if len(values[place]) > _MOST_DEVICES]
    if not (found := labelled or many or sorted(varied, key=lambda place: len(values[place])) or folders or in_name):
        return {}

    def placeholder(place: int) -> str:
        return "{time}" if all(map(_is_time, values[place])) else "{step}"

    slots = {found[-1]: placeholder(found[-1])}
    for place in [place for place in varied if placeholder(place) != slots[found[-1]]]:  # as in 12_1700000000123.png
        others = {(*tokens[:place], *tokens[place + 1 :]) for tokens in members}
        streams = {tuple(one for at, one in enumerate(tokens) if at not in (place, found[-1])) for tokens in members}
        pairs = {(*tokens[: found[-1]], *tokens[found[-1] + 1 :]) for tokens in members}
        if len(streams) < len(members) == len(others) == len(pairs):  # each of the two tells the other
            return slots | {place: placeholder(place)}
    return slots


def _is_time(token: str) -> bool:
    return not token.isdecimal() or len(token.lstrip("0")) in (10, 13, 16, 19)


def _are_steps(texts: list[str], slot: int, look: _Look, suffix: str, step_folders: set[str]) -> bool:
    """Tell whether numbered tables or arrays are one step each, or one episode or device each."""
    is_in_episode = any(map(_EPISODE.search, texts[:slot]))
    if _STEP.search(texts[slot]):
        return True
    if "/" in "".join(texts[slot + 1 :]):
        return _SLOT.join(texts[: slot + 1]) in step_folders or (look.is_step and is_in_episode)
    is_array = suffix in (".npy", ".npz", *files.TORCH) and not any(
        map(may_be_action, look.names)
    )  # such as a point cloud
    is_array |= suffix in files.TABLES and look.names == [""]  # as np.savetxt writes a pose
    return look.is_step or (is_in_episode and is_array and not _DEVICE.search(texts[slot]))


def _look(listing: Listing, numbers: list[int], name: str, is_glance: bool) -> _Look:
    """Look into up to three files of a family."""
    trees, cut_off, suffix = list[Any](), list[Any](), suffix_of(listing.names[numbers[0]])
    is_table = suffix in files.ROWS
    for number in dict.fromkeys([numbers[0], numbers[len(numbers) // 2], numbers[-1], *numbers[1:3]]):
        with suppress(*UNREADABLE):
            file = listing[number]
            if is_glance and file.size > _LARGEST_GLANCE and suffix not in (".npy", ".npz", *files.TORCH, *files.HDF5):
                return _Look(numbers=["action"] * (len(listing.names) < _MOST_LOOKS), is_series=True)  # the index tells
            contents = load_hdf5(load_index(listing.root, [file])[0], 0) if suffix in files.HDF5 else load(file)
            (cut_off if contents.fault else trees).append(contents.tree)
            is_table |= contents.is_table
        if len(trees) == 3:
            break
    if not (trees := trees or cut_off):  # all are damaged, which the index reports
        is_series = suffix not in (".json", ".txt", *files.SETTINGS)
        words = [name, _first_words(listing, numbers[0])]  # which may still show that it is a robot's
        return _Look([""], words, is_series=is_series or len(listing.names) == 1, has_floats=is_series)
    if at := _episodes_at(trees[0]):
        _, episode = next(parts_at(trees[0], at, {}))
        names = [str(key) for key in (trees[0] if "{key}" in at else flat(with_steps_on_top(episode)))]
        return _Look(names, names, is_series=True, entries={"at": at} | ({"key": "{key}"} if "{key}" in at else {}))
    look = _look_at_one(trees, name, is_table, listing[numbers[0]].path)
    if not look.is_series and (at := _steps_at(trees[0])):
        names = list(flat(next(iter(trees[0].values()))))
        return _Look(names, names, is_series=True, has_floats=True, steps_at=at)
    return look


def _first_words(listing: Listing, number: int) -> str:
    with suppress(*UNREADABLE):
        file = listing[number]
        return tables.as_unicode(file.open().read(0, min(file.size, _HEAD_BYTES)))
    return ""


def _look_at_one(trees: list[Any], name: str, is_table: bool, path: str) -> _Look:
    """Tell what files hold that are no list of episodes: settings, a step, an episode, or a table of many."""
    found = [flat(with_steps_on_top(tree)) for tree in trees]
    all_shapes = [{key: shape for key, value in one.items() if (shape := _shape(value))} for one in found]
    values, shapes, dtypes = found[0], all_shapes[0], {key: _dtype(value) for key, value in found[0].items()}
    look = _Look([""] if "" in values else list(values), [key for key, dtype in dtypes.items() if dtype.kind in "buif"])
    arrays = [key for key in look.numbers if key in shapes]
    frames = [key for key in arrays if stored_kind(f"{name}/{key}", shapes[key], dtypes[key]) != "numeric"]
    look.has_floats = any(dtype.kind == "f" for dtype in dtypes.values())
    look.has_pictures = bool(frames) or any(_holds_frames(key, values[key]) for key in shapes)

    rows, count = (Counter(shape[0] for shape in shapes.values()).most_common(1) or [(0, 0)])[0]
    is_table |= (
        any(isinstance(tree, list) or with_steps_on_top(tree) is not tree for tree in trees) and "" not in values
    )
    varies = any(len({own[key][0] for own in all_shapes if key in own}) > 1 for key in arrays if not _CLOUD.search(key))
    stacked = [key for key in arrays if key not in frames and shapes[key][1:] and shapes[key] not in _MATRICES]
    agree = 2 * count > len(shapes) and (any(shapes[key][0] == rows for key in stacked) or (count > 1 and rows > 16))
    look.cut = next((key for key in shapes if key.rpartition("/")[2] == "episode_ends"), "")
    is_setting = bool(_SETTINGS.search(name.rpartition("/")[2])) and not any(map(may_be_action, arrays))
    has_actions = any(may_be_action(key) and shapes[key][0] > 2 and not frames for key in stacked)
    look.is_series = not is_setting and ((is_table and rows > 1) or varies or agree or has_actions or bool(look.cut))
    look.is_step = not look.is_series and not is_setting and bool(arrays or any(map(_ROBOT.search, look.numbers)))
    look.is_series |= arrays == list(values) == [""] and not is_setting  # a vector is a step or a series, by its name

    columns = [key for key in shapes if _EPISODE_COLUMN.fullmatch(key) and shapes[key][1:] in ((), (1,))]
    if columns and (look.is_series or is_table):
        labels = list(map(str, _read(values[columns[0]])))
        if len(set(labels)) == len(labels) > 1:
            look.entries, look.is_series = {"by": columns[0], "per": "episode"}, False
        elif len(set(labels)) > 1:
            look.entries, look.is_series = {"by": columns[0]}, True
    if look.is_series and not look.entries and not look.cut:
        look.doubt = _doubt(path, values, shapes)
    return look


def _holds_frames(key: str, rows: Any) -> bool:
    if isinstance(rows, Stored) and rows.hdf5_field:
        return rows.hdf5_field.is_picture
    if _dtype(rows).kind in "buif" and len(_shape(rows)) > 2:
        return stored_kind(key, _shape(rows)[1:], _dtype(rows)) != "numeric"
    first = None if isinstance(rows, Stored) else rows[0]
    return suffix_of(first) in files.STILLS if isinstance(first, str) else getattr(first, "is_bytes", False)


def _doubt(path: str, values: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> str:
    """Say why a file may hold many episodes although nothing tells them apart, or return ""."""
    for key, shape in shapes.items():
        name = key.rpartition("/")[2].lower()
        is_flag = name in ("done", "dones", "terminal", "terminals", "is_last", "timeouts")
        if len(shape) == 1 and (is_flag or name in tables.STEP_NAMES):
            with suppress(TypeError, ValueError):
                own = np.array(_read(values[key]), np.float64)
                if ((own[:-1] > 0) & (own[1:] == 0)).any() and (is_flag or (own == 0).sum() > 1):
                    return f"{path} may hold several episodes, as {key!r} starts over, but no column names them."
    has_blocks = any(may_be_action(key) and len(shape) == 3 for key, shape in shapes.items())
    if has_blocks and len({shape[:2] for shape in shapes.values()}) == 1 < len(shapes):
        return f"{path} may hold several episodes, as its arrays agree in their first two axes. Save those as a list."
    return ""


def _steps_at(tree: Any) -> str:
    """Return the placeholder for the keys of a dict that has an entry for each step, or "" for any other value."""
    if not isinstance(tree, dict) or len(tree) < 2:
        return ""
    found = [re.fullmatch(rf"((?:step|frame)_?)?({_TOKEN.pattern})", str(name)) for name in tree]
    if not all(found):
        return ""
    return next((one[1] or "") + ("{time}" if _is_time(one[2]) else "{step}") for one in found if one)


def _episodes_at(tree: Any, depth: int = 0) -> str:
    """Return where the episodes are in a file that holds many, or "" if it holds one."""
    if isinstance(tree, list):
        return "{number}" if tree and _are_episodes(tree[:_MOST_LOOKS]) else ""
    if not isinstance(tree, dict):
        return ""
    for name, value in tree.items():
        if _EPISODE_KEY.fullmatch(str(name)) and (
            _shape(value) or (isinstance(value, dict) and any(map(_shape, flat(value).values())))
        ):
            return re.sub("[0-9]+$", "{number}", name)
    if tree and all(str(name).isdecimal() for name in tree) and _are_episodes(list(tree.values())[:_MOST_LOOKS]):
        return "{number}"
    inner = {name: at for name, value in tree.items() if depth < 2 and (at := _episodes_at(value, depth + 1))}
    if len(inner) > 1 and set(inner.values()) == {"{number}"}:
        return "{key}/{number}" if any(map(may_be_action, map(str, inner))) else "{split}/{number}"
    if len(inner) == 1 and not any(may_be_action(str(name)) for name in tree.keys() - inner.keys()):
        [(name, at)] = inner.items()
        return "{key}/{number}" if may_be_action(str(name)) and at == "{number}" else f"{name}/{at}"
    return ""


def _are_episodes(items: list[Any]) -> bool:
    """Tell episodes from steps: an episode is a list of steps, or has a matrix of actions or states."""
    if all(isinstance(item, list) and item and all(isinstance(one, dict) for one in item[:2]) for item in items):
        return True
    if not all(isinstance(item, dict) for item in items):
        own = list(map(_shape, items))
        return all(len(shape) > 1 for shape in own) and len({shape[0] for shape in own}) > 1
    found = [{key: shape for key, value in flat(item).items() if (shape := _shape(value))} for item in items]
    signals = [key for key in found[0] if Hint.ROBOT.search(key) and not Hint.ROTATION.search(key)]
    for key in list(filter(may_be_action, found[0])) or signals:
        shapes = [one[key] for one in found if key in one]
        is_shared = 2 * sum(abs(shape[0] - shapes[0][0]) <= 1 for shape in found[0].values()) > len(found[0])
        if is_shared and (len({shape[0] for shape in shapes}) > 1 or (len(shapes[0]) > 1 and shapes[0][0] > 2)):
            return True
    return False


def _read(value: Any) -> Any:
    return value.read() if isinstance(value, Stored) else value


def _shape(value: Any) -> tuple[int, ...]:
    """Return the shape of an array or of nested lists, going by their first items."""
    if isinstance(value, list):
        return (len(value), *_shape(next((item for item in value if item is not None), None))) if value else ()
    shape = () if getattr(value, "is_bytes", False) else getattr(value, "shape", ())
    return shape if all(shape) else ()


def _dtype(value: Any) -> np.dtype:
    if isinstance(value, list):
        return _dtype(next((item for item in value if item is not None), None))
    return getattr(value, "dtype", np.dtype(type(value) if isinstance(value, int | float) else object))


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
        starts = {(unit.parts, found.end()) for unit in main for found in _TOKEN.finditer(unit.parts[-1])}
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
        tokens = [(at, found) for at, part in enumerate(unit.parts) for found in _TOKEN.finditer(part)]
        for label in (_EPISODE, _GROUP):
            for at, found in reversed(tokens):
                below = [
                    text
                    for text in unit.parts[at + 1 :]
                    if self._groups(text) and (text in self._folders or _TOKEN.search(text))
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
        tokens = [(at, found) for at, part in enumerate(parts) for found in _TOKEN.finditer(part)]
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
        if unit.has_steps and not (tables.is_bookkeeping(name) or _EPISODE_COLUMN.fullmatch(name) or name in TASK_NAMES)
    )
    streams = []
    for pattern, unit in units.items():
        look, key = unit.look or _Look([""]), keys[pattern]
        if look.names == [""] and unit.has_steps and used[key] > 1:
            key = names[pattern][1] + unit.suffix.replace(".", "_")
        elif look.names != [""]:
            has_roles = any(map(tables.names_a_role, [*look.names, *tables.vectors(look.names, False)]))
            is_needed = all(map(tables.is_bookkeeping, look.names)) or any(used[name] > 1 for name in look.names)
            key = key if unit.has_steps and (is_needed or (tables.names_a_role(key) and not has_roles)) else ""
        stream = {"files": pattern, "key": key, "at": look.steps_at} | look.entries
        if column := stream.pop("by", None):
            name = "number" if "{number}" in episode else "name"
            stream["by"] = {} if f"{{{name}}}" in pattern else {name: column}
        streams.append({name: value for name, value in stream.items() if value})
    return streams
