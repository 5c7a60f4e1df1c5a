"""Look into a few files of one kind, and tell what they hold: settings, a step, an episode, or many episodes."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import mode
from typing import Any

import numpy as np

from demoreel.dataset.guesses import Hint, may_be_action
from demoreel.errors import UNREADABLE
from demoreel.formats.conventions import stored_kind
from demoreel.formats.folders import files, tables
from demoreel.formats.folders.contents import Contents, Stored, flat, parts_at, with_steps_on_top
from demoreel.formats.folders.files import Listing, suffix_of
from demoreel.formats.folders.layout import DATE_AND_TIME, EPISODE_WORD
from demoreel.formats.folders.loading import load, load_hdf5
from demoreel.formats.folders.stacks import has_cameras_first, is_stack
from demoreel.formats.hdf5.reader import load_index

TOKEN = re.compile(rf"{DATE_AND_TIME}|[0-9]{{10}}_[0-9]{{6,9}}(?![0-9])|[0-9]+\.[0-9]+|[0-9]+")
_EPISODE_KEY = re.compile(rf"(?:{EPISODE_WORD}|run|take|seq)[_\- ]?[0-9]+", re.IGNORECASE)
EPISODE_COLUMN = re.compile(rf"(?:{EPISODE_WORD}|run)(?:[_ ]?(?:id|idx|index|num|number|no|name))?", re.IGNORECASE)
ROBOT = re.compile(rf"{Hint.ROBOT.pattern}|(?<![a-z])(obs(ervations?)?|act|qvel|cmd)(?![a-z])", re.IGNORECASE)
_SETTINGS = re.compile("meta|info|config|calib|trinsic", re.IGNORECASE)
_CLOUD = re.compile("point|cloud|pcd?$")
_FEW_ROWS = 16  # a vector that is no longer may be one step's
_MATRICES = ((3, 3), (3, 4), (4, 4))
MOST_LOOKS, _LARGEST_GLANCE = 90, 64 << 20
_LENGTHS = re.compile(rf"{EPISODE_WORD}_len(?:gth)?s?")
_FIRST_STEPS = ("episode_starts", "episode_start", "is_first")
_ENDS = ("done", "dones", "terminal", "terminals", "is_last", "timeouts")
_LAST_STEPS = (*_ENDS, "terminated", "truncated")
_HEAD_BYTES = 1024


@dataclass
class Look:
    """What a few files of one kind hold."""

    names: list[str] = field(default_factory=list)
    numbers: list[str] = field(default_factory=list)  # the names of those values that are numbers
    is_step: bool = False  # it could be a single step
    is_series: bool = False
    has_floats: bool = False
    has_pictures: bool = False
    names_stills: bool = False
    entries: dict[str, Any] = field(default_factory=dict)  # of its stream, if it holds many episodes
    steps_at: str = ""  # if it is a dict with an entry for each step
    cut: dict[str, Any] = field(default_factory=dict)  # the layout's entry, if its episodes lie end to end
    has_stacks: bool = False  # of cameras, if it is an episode
    is_stack: bool = False  # of cameras, if it is a step
    fault: str = ""  # why no layout would read it rightly
    doubt: str = ""  # why it may hold many episodes that cannot be told apart


def look_into(listing: Listing, numbers: list[int], name: str, is_glance: bool) -> Look:
    """Look into up to three files of a family."""
    trees, cut_off, suffix = list[Any](), list[Any](), suffix_of(listing.names[numbers[0]])
    is_table = suffix in files.ROWS
    for number in dict.fromkeys([numbers[0], numbers[len(numbers) // 2], numbers[-1], *numbers[1:3]]):
        with suppress(*UNREADABLE):
            file = listing[number]
            if is_glance and file.size > _LARGEST_GLANCE and suffix not in (".npy", ".npz", *files.TORCH, *files.HDF5):
                return Look(numbers=["action"] * (len(listing.names) < MOST_LOOKS), is_series=True)  # the index tells
            contents = _load(listing, number)
            (cut_off if contents.fault else trees).append(contents.tree)
            is_table |= contents.is_table
        if len(trees) == 3:
            break
    if not (trees := trees or cut_off):  # all are damaged, which the index reports
        is_series = suffix not in (".json", ".txt", *files.SETTINGS)
        words = [name, _first_words(listing, numbers[0])]  # which may still show that it is a robot's
        return Look([""], words, is_series=is_series or len(listing.names) == 1, has_floats=is_series)
    if at := _episodes_at(trees[0]):
        _, episode = next(parts_at(trees[0], at, {}))
        names = [str(key) for key in (trees[0] if "{key}" in at else flat(with_steps_on_top(episode)))]
        entries = {"at": at} | ({"key": "{key}"} if "{key}" in at else {})
        has_stacks = _holds_stacks(name, flat(with_steps_on_top(episode)), 1)
        return Look(names, names, is_series=True, entries=entries, has_stacks=has_stacks)
    look = _look_at_one(trees, name, is_table, listing[numbers[0]].path)
    if not look.is_series and (at := _steps_at(trees[0])):
        names = list(flat(next(iter(trees[0].values()))))
        return Look(names, names, is_series=True, has_floats=True, steps_at=at)
    return look


def are_pieces(listing: Listing, numbers: list[int]) -> bool:
    """Tell whether an episode's numbered files follow each other in time, or are those of several devices.

    Their own counters or times tell. Without any, pieces are equally long, but for a shorter last one.
    """
    try:
        found = [flat(with_steps_on_top(_load(listing, number).tree)) for number in (*numbers[:2], numbers[-1])]
    except UNREADABLE:
        return False
    first, second, last = (mode([shape[:1] for shape in map(_shape, one.values()) if shape] or [()]) for one in found)
    if not (first and second and last) or not found[0].keys() == found[1].keys() == found[2].keys():
        return False
    for key in [key for key, value in found[0].items() if tables.is_bookkeeping(key) and _shape(value) == first]:
        with suppress(TypeError, ValueError, IndexError, *UNREADABLE):
            before, after = (np.array(_read(one[key]), np.float64) for one in found[:2])
            if after[0] > before[-1] or not (key == "index" or after[0] == before[0] == 0):
                return bool(after[0] > before[-1])
    return len(numbers) > 2 and first == second and last[0] + 1 < first[0]


def _load(listing: Listing, number: int) -> Contents:
    file = listing[number]
    return load_hdf5(load_index(listing.root, [file])[0], 0) if suffix_of(file.path) in files.HDF5 else load(file)


def _first_words(listing: Listing, number: int) -> str:
    with suppress(*UNREADABLE):
        file = listing[number]
        return tables.as_unicode(file.open().read(0, min(file.size, _HEAD_BYTES)))
    return ""


def _look_at_one(trees: list[Any], name: str, is_table: bool, path: str) -> Look:
    """Tell what files hold that are no list of episodes: settings, a step, an episode, or a table of many."""
    found = [flat(with_steps_on_top(tree)) for tree in trees]
    all_shapes = [{key: shape for key, value in one.items() if (shape := _shape(value))} for one in found]
    values, shapes, dtypes = found[0], all_shapes[0], {key: _dtype(value) for key, value in found[0].items()}
    look = Look([""] if "" in values else list(values), [key for key, dtype in dtypes.items() if dtype.kind in "buif"])
    arrays = [key for key in look.numbers if key in shapes]
    frames = [key for key in arrays if stored_kind(f"{name}/{key}", shapes[key], dtypes[key]) != "numeric"]
    look.has_floats = any(dtype.kind == "f" for dtype in dtypes.values())
    look.names_stills = any(_names_stills(values[key]) for key in shapes)
    look.is_stack, look.has_stacks = _holds_stacks(name, values, 0), _holds_stacks(name, values, 1)
    look.has_pictures = bool(frames) or look.has_stacks or any(_holds_frames(key, values[key]) for key in shapes)

    rows, count = (Counter(shape[0] for shape in shapes.values()).most_common(1) or [(0, 0)])[0]
    is_table |= (
        any(isinstance(tree, list) or with_steps_on_top(tree) is not tree for tree in trees) and "" not in values
    )
    varies = any(len({own[key][0] for own in all_shapes if key in own}) > 1 for key in arrays if not _CLOUD.search(key))
    stacked = [key for key in arrays if key not in frames and shapes[key][1:] and shapes[key] not in _MATRICES]
    agree = 2 * count > len(shapes) and (
        any(shapes[key][0] == rows for key in stacked) or (count > 1 and rows > _FEW_ROWS)
    )
    look.cut = _cut(values, shapes, rows)
    is_setting = bool(_SETTINGS.search(name.rpartition("/")[2])) and not any(map(may_be_action, arrays))
    has_actions = any(may_be_action(key) and shapes[key][0] > 2 and not frames for key in stacked)
    is_table |= bool(shapes) and all(map(tables.is_bookkeeping, shapes)) and rows > _FEW_ROWS  # a list of times
    look.is_series = not is_setting and ((is_table and rows > 1) or varies or agree or has_actions or bool(look.cut))
    look.is_step = not look.is_series and not is_setting and bool(arrays or any(map(ROBOT.search, look.numbers)))
    look.is_series |= arrays == list(values) == [""] and not is_setting  # a vector is a step or a series, by its name

    columns = [key for key in shapes if EPISODE_COLUMN.fullmatch(key) and shapes[key][1:] in ((), (1,))]
    if columns and (look.is_series or is_table):
        labels = list(map(str, _read(values[columns[0]])))
        if len(set(labels)) == len(labels) > 1:
            look.entries, look.is_series = {"by": columns[0], "per": "episode"}, False
        elif len(set(labels)) > 1:
            look.entries, look.is_series = {"by": columns[0]}, True
    if look.is_series and not look.entries and not look.cut:
        look.doubt = _doubt(path, values, shapes)
    for key in [key for key in arrays if may_be_action(key or name.rpartition("/")[2]) and len(shapes[key]) == 2]:
        heights, widths = ({own[key][axis] for own in all_shapes if len(own.get(key, ())) == 2} for axis in (0, 1))
        if len(heights) == 1 < len(widths) and min(widths) > shapes[key][0]:
            look.fault = (
                f"{path} has a column for each step, as its width differs between episodes. Save it transposed."
            )
    if look.entries and "stops" not in look.cut:
        look.cut = {}
    return look


def _holds_stacks(name: str, values: dict[str, Any], step_axes: int) -> bool:
    arrays = [(key or name.rpartition("/")[2], _shape(value), _dtype(value)) for key, value in values.items()]
    return any(
        is_stack(key, shape[step_axes:], dtype) or has_cameras_first(key, shape, dtype) for key, shape, dtype in arrays
    )


def _cut(values: dict[str, Any], shapes: dict[str, tuple[int, ...]], rows: int) -> dict[str, Any]:
    """Find what says where episodes end in arrays that hold them end to end: rows, lengths, flags or a counter."""
    names = {key: key.rpartition("/")[2].lower() for key, shape in shapes.items() if shape[1:] in ((), (1,))}
    if ends := [key for key, name in names.items() if name == "episode_ends"]:
        return {"stops": ends[0]}
    with suppress(TypeError, ValueError):
        for key in [key for key, name in names.items() if _LENGTHS.fullmatch(name)]:
            if 1 < shapes[key][0] < np.sum(_read(values[key])) == max(shape[0] for shape in shapes.values()):
                return {"lengths": key}
        for entry, own, edge in (("first", _FIRST_STEPS, 0), ("last", _LAST_STEPS, -1)):
            if keys := [key for key, name in names.items() if name in own and shapes[key][0] == rows]:
                flags = np.array([np.array(_read(values[key]), np.float64).reshape(-1) > 0 for key in keys]).max(axis=0)
                # A flag that stays up, or flickers, tells success within one episode.
                if flags[edge] and flags.sum() > 1 and np.diff(np.flatnonzero(flags)).min() > 2:
                    return {entry: keys}
        for key in [key for key, name in names.items() if name in tables.STEP_NAMES and shapes[key][0] == rows]:
            counts = np.array(_read(values[key]), np.float64).reshape(-1)
            firsts = np.flatnonzero(np.diff(counts, prepend=np.inf) != 1)
            if len(firsts) > 1 and set(counts[firsts]) in ({0}, {1}) and np.diff(firsts, append=rows).min() > 2:
                return {"counter": key}
    return {}


def _holds_frames(key: str, rows: Any) -> bool:
    if isinstance(rows, Stored) and rows.hdf5_field:
        return rows.hdf5_field.is_picture
    if _dtype(rows).kind in "buif" and len(_shape(rows)) > 2:
        return stored_kind(key, _shape(rows)[1:], _dtype(rows)) != "numeric"
    return _names_stills(rows) or (not isinstance(rows, Stored) and getattr(rows[0], "is_bytes", False))


def _names_stills(rows: Any) -> bool:
    return not isinstance(rows, Stored) and isinstance(rows[0], str) and suffix_of(rows[0]) in files.STILLS


def _doubt(path: str, values: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> str:
    """Say why a file may hold many episodes although nothing tells them apart, or return ""."""
    for key, shape in shapes.items():
        name = key.rpartition("/")[2].lower()
        is_flag = name in _ENDS
        if len(shape) == 1 and (is_flag or name in tables.STEP_NAMES):
            with suppress(TypeError, ValueError):
                own = np.array(_read(values[key]), np.float64)
                if ((own[:-1] > 0) & (own[1:] == 0)).any() and (is_flag or (own == 0).sum() > 1):
                    text = f"{path} may hold several episodes, as {key!r} starts over, but no column names them."
                    return (
                        text + f' If each ends where it is set, add cut = {{ last = "{key}" }} below episode.' * is_flag
                    )
    has_blocks = any(may_be_action(key) and len(shape) == 3 and shape[1] > 1 for key, shape in shapes.items())
    if has_blocks and len({shape[:2] for shape in shapes.values()}) == 1 < len(shapes):
        return f"{path} may hold several episodes, as its arrays agree in their first two axes. Save those as a list."
    return ""


def _steps_at(tree: Any) -> str:
    """Return the placeholder for the keys of a dict that has an entry for each step, or "" for any other value."""
    if not isinstance(tree, dict) or len(tree) < 2:
        return ""
    found = [re.fullmatch(rf"((?:step|frame)_?)?({TOKEN.pattern})", str(name)) for name in tree]
    if not all(found):
        return ""
    return next((one[1] or "") + ("{time}" if is_time(one[2]) else "{step}") for one in found if one)


def _episodes_at(tree: Any, depth: int = 0) -> str:
    """Return where the episodes are in a file that holds many, or "" if it holds one."""
    if isinstance(tree, list):
        return "{number}" if tree and _are_episodes(tree[:MOST_LOOKS]) else ""
    if not isinstance(tree, dict):
        return ""
    for name, value in tree.items():
        if _EPISODE_KEY.fullmatch(str(name)) and (
            _shape(value) or (isinstance(value, dict) and any(map(_shape, flat(value).values())))
        ):
            return re.sub("[0-9]+$", "{number}", name)
    if tree and all(str(name).isdecimal() for name in tree) and _are_episodes(list(tree.values())[:MOST_LOOKS]):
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


def is_time(token: str) -> bool:
    return not token.isdecimal() or len(token.lstrip("0")) in (10, 13, 16, 19)
