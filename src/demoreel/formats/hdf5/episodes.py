"""Find the episodes of indexed HDF5 files, and how many steps each has.

First the paths of a file's arrays tell which of them belong together, as a block. A block is one episode, unless its
arrays run through many, as D4RL's and replay buffers' do. Then it is cut where its flags or numbers say.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from itertools import compress, pairwise
from typing import Literal, NamedTuple

import numpy as np

from demoreel.dataset.column import runs
from demoreel.dataset.source import OpenOptions
from demoreel.errors import DamageError, DataError, Problem, listing, unknown_name
from demoreel.formats.hdf5.files import has_filter_plugins
from demoreel.formats.hdf5.index import Index
from demoreel.formats.hdf5.rows import read_leaf
from demoreel.storage import limits
from demoreel.storage.cache import Cache, Draft, digest
from demoreel.storage.files import SourceFile, natural_key
from demoreel.storage.locations import Location

_EPISODE = r"(?:demo|demonstration|episode|eps?|traj|trajectory|rollout|run|trial)[_\- ]?[0-9]+"
_EPISODE_GROUP = re.compile(_EPISODE, re.IGNORECASE)
_EPISODE_IN_KEY = re.compile(rf"(?:^|[/_])({_EPISODE})(?![0-9])", re.IGNORECASE)
_NUMBER_IN_KEY = re.compile(r"[/_]([0-9]+)$")
_NUMBER = re.compile(r"[0-9]+")
_EQUIPMENT = re.compile(
    r"(?<![a-z])(robot|arm|agent|hand|gripper|finger|joint|link|cam|camera|image|rgb|depth|view|sensor|obj|object)s?"
    r"(?![a-z])",
    re.IGNORECASE,
)
ENDS_KEYS = ("episode_ends", "meta/episode_ends")
_NUMBER_KEYS = ("episode_index", "episode_idx", "episode_id")
_FLAG_KEYS = ("terminals", "timeouts", "dones", "done", "terminated", "truncated", "is_last")
_Cut = tuple[list[int], list[str]]
_ROBOHIVE_GROUP = re.compile(r"Trial[0-9]+")


# From the surest sign that an array holds the actions to the weakest.
_ACTION_KEYS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (r"actions?$", r"actions?[/.]", r"([^/]*_)?actions?([_/.]|$)", r".*/actions?(/|$)")
]
SPLITS_GROUP = "mask/"


class Block(NamedTuple):
    """Arrays that belong together: an episode's, or those of a flat file that is cut into episodes."""

    part: int
    name: str
    group: str
    leaves: dict[str, int]  # by key
    flags: tuple[str, ...] | None  # None if it is never cut


@dataclass(frozen=True)
class Episodes:
    """Episode `e` is `lengths[e]` rows from `first_rows[e]` of the arrays of the block `block_numbers[e]`."""

    blocks: list[Block]
    block_steps: np.ndarray
    block_numbers: np.ndarray
    names: list[str]  # within the file
    first_rows: np.ndarray
    lengths: np.ndarray
    variant: str
    ids: list[str]
    missing: list[Problem]
    padded: list[int]  # the leaves whose last row is a placeholder

    def block(self, episode: int) -> Block:
        return self.blocks[self.block_numbers[episode]]


class _EpisodeKeys(NamedTuple):
    name: str  # "" if the episode is the whole file
    group: str
    paths: dict[str, str]  # by key


class _Grouping(NamedTuple):
    """Whether groups, parts of keys or the whole file make an episode, and the arrays of each episode."""

    kind: Literal["groups", "keys", "file"]
    episodes: list[_EpisodeKeys]
    flags: tuple[str, ...] = ()  # the arrays that mark last steps


def find_episodes(
    index: Index, options: OpenOptions, root: Location, id_of: Callable[[SourceFile, str], str]
) -> Episodes:
    """Find the episodes that have steps. `id_of` gives an episode's id from its file and its name there."""
    blocks, variant = _blocks(index, options.get("episodes"))
    steps, written = _steps(index, blocks, options.get("length_from"), root)
    padded = _padded_actions(index, blocks, root)
    for number, leaf in padded.items():
        steps[number] = min(steps[number], index.rows[leaf] - 1)
        written[number] = min(written[number], steps[number])
    kept: list[int] = []
    spans: list[tuple[int, int, int]] = []
    names: list[str] = []
    ids: list[str] = []
    missing: list[Problem] = []
    for number, (block, count, stored) in enumerate(zip(blocks, steps.tolist(), written.tolist(), strict=True)):
        where, file = block_name(index, block), index.parts[block.part].file
        limits.require_within(where, "steps", max(count, 0), limits.MAX_EPISODE_STEPS)
        if stored <= 0:
            text = f"{where} has no steps" + (": its arrays were never written." if count > 0 else ".")
            missing.append(Problem(text, "empty-episode", file=file.path, episode=id_of(file, block.name)))
            continue
        edges, labels = [0, stored], [block.name]
        if block.flags is not None and (cut := _cut_points(index, block.leaves, block.flags, stored, missing)):
            (edges, labels), variant = cut, "flat arrays"
        spans += [(len(kept), start, stop - start) for start, stop in pairwise(edges)]
        names += labels
        ids += [id_of(file, label) for label in labels]
        if stored < count:
            text = f"{where} has room for {count:,} steps, but only the first {stored:,} were written."
            last = ids[-1] if labels else None
            missing.append(Problem(text, "missing-rows", file=file.path, episode=last, expected=count, found=stored))
        kept.append(number)
    numbers, first_rows, lengths = np.array(spans, np.int64).reshape(-1, 3).T.copy()
    blocks, placeholders = [blocks[number] for number in kept], list(padded.values())
    return Episodes(blocks, steps[kept], numbers, names, first_rows, lengths, variant, ids, missing, placeholders)


def block_name(index: Index, block: Block) -> str:
    """Name a block for a message, by its file and its group."""
    path = index.parts[block.part].file.path
    return f"{path}: {block.group or block.name}" if block.name else path


def leaves_by_key(blocks: list[Block]) -> dict[str, dict[int, int]]:
    """Map each key to its leaf in each block that has it."""
    found: dict[str, dict[int, int]] = defaultdict(dict)
    for number, block in enumerate(blocks):
        for key, leaf in block.leaves.items():
            found[key][number] = leaf
    return found


def leaf_of_each_block(leaves: dict[int, int], blocks: int) -> np.ndarray:
    """Make an array of one key's `leaves`, with -1 for the blocks that lack it."""
    table = np.full(blocks, -1)
    table[list(leaves)] = list(leaves.values())
    return table


def _blocks(index: Index, wanted: str | None) -> tuple[list[Block], str]:
    blocks, kind, rows = [], "file", index.rows.tolist()
    for number, part in enumerate(index.parts):
        paths = index.paths[part.start : part.stop]
        leaf_at = dict(zip(paths, range(part.start, part.stop), strict=True))
        grouping = _find_grouping(dict(zip(paths, rows[part.start : part.stop], strict=True)), wanted, part.file.path)
        flags = grouping.flags if grouping.kind == "file" and (wanted is None or grouping.flags) else None
        for name, group, keys in grouping.episodes:
            leaves = {key: leaf_at[path] for key, path in keys.items() if path[-1] != "/"}
            blocks.append(Block(number, name, group, leaves, flags))
        kind = kind if grouping.kind == "file" else grouping.kind
    return blocks, {"groups": "a group per episode", "keys": "numbered keys", "file": "a file per episode"}[kind]


def _padded_actions(index: Index, blocks: list[Block], root: Location) -> dict[int, int]:
    """Find the leaf of each block whose actions end with NaN, as RoboHive writes beside a trial's last observation."""
    trials = {
        number: block.leaves["actions"]
        for number, block in enumerate(blocks)
        if _ROBOHIVE_GROUP.fullmatch(block.name) and "actions" in block.leaves
    }
    if not trials:
        return {}
    found = Cache(root).load(
        ("padded actions", digest(list(trials.values()))),
        digest((index.holders, has_filter_plugins())),
        lambda: Draft({"padded": [_ends_with_nan(index, leaf) for leaf in trials.values()]}),
    )
    return dict(compress(trials.items(), found.meta["padded"]))


def _ends_with_nan(index: Index, leaf: int) -> bool:
    form, rows = index.form(leaf), index.rows[leaf]
    if form.content == "numbers" and np.dtype(form.dtype).kind == "f" and 1 < rows <= index.leaves["written"][leaf]:
        with suppress(DamageError):  # a read of the field will tell of damage
            return bool(np.isnan(read_leaf(index, leaf, np.array([rows - 1]))).all())
    return False


def _steps(index: Index, blocks: list[Block], chosen: str | None, root: object) -> tuple[np.ndarray, np.ndarray]:
    """Count the steps that each block has room for, and those of them that were written."""
    by_key = leaves_by_key(blocks)
    most_rows = {key: index.rows[list(leaves.values())].max() for key, leaves in by_key.items()}
    arrays = [key for key, rows in most_rows.items() if rows >= 0]
    if chosen is not None and chosen not in arrays:
        raise unknown_name("array", chosen, arrays, root)
    keys = [chosen] if chosen else _action_keys(arrays) or [key for key in arrays if most_rows[key] > 1] or arrays
    if not keys:
        return np.zeros(len(blocks), np.int64), np.zeros(len(blocks), np.int64)
    commonest = max(len(by_key[key]) for key in keys)
    keys = [key for key in keys if 2 * len(by_key[key]) >= commonest]
    leaves = np.stack([leaf_of_each_block(by_key[key], len(blocks)) for key in keys])
    rows = np.where(leaves >= 0, index.rows[leaves], -1)
    most = rows.max(axis=0)
    least = np.where(rows < 0, most, rows).min(axis=0)
    agree = most - least <= 1
    if 2 * agree.sum() <= len(blocks):
        block = int(agree.argmin())
        counts = [f"{key} has {count:,}" for key, count in zip(keys, rows[:, block], strict=True) if count >= 0]
        raise DamageError(
            f"{block_name(index, blocks[block])} has arrays that disagree on the number of steps: {listing(counts)}. "
            f"Name one that has a row per step, as in length_from={keys[int(rows[:, block].argmax())]!r}.",
            "missing-rows",
            file=index.parts[blocks[block].part].file.path,
        )
    steps = np.where(agree, least, np.sort(rows, axis=0)[len(keys) // 2])
    for leaf in leaves[0][leaves[0] >= 0][:1]:
        if len(keys) == 1 and (why := index.form(leaf).why_unread):
            raise DamageError(
                f"{index.where(leaf)} cannot be read, because {why}. Name another with length_from=.", "unsupported"
            )
    return steps, np.minimum(steps, np.where(leaves >= 0, index.leaves["written"][leaves], 0).max(axis=0))


def _action_keys(keys: Iterable[str]) -> list[str]:
    keys = [key for key in keys if "action" in key.lower()]
    return next(filter(None, ([key for key in keys if pattern.match(key)] for pattern in _ACTION_KEYS)), [])


def _find_grouping(rows: Mapping[str, int], wanted: str | None, where: str) -> _Grouping:
    """Tell what makes an episode from the `rows` of each path. `wanted` is the `episodes=` of `open`."""
    if wanted is not None:
        return _by_option(rows, wanted, where)
    groups, outside = _split(rows, _first_part(_EPISODE_GROUP.match))
    if groups and _hold_actions(groups):
        return _one_family(groups, outside, where)
    if not any(_ACTION_KEYS[0].match(path) and count > 0 for path, count in rows.items()):
        if by_keys := _by_keys(rows, _EPISODE_IN_KEY, only_if_keys=True):
            return by_keys
        fewest = 1 if groups else 2  # a lone group is an episode only if its name or its actions say so
        if not groups:
            groups, outside = _split(rows, _first_part(_is_numbered))
        if _hold_actions(groups) or (len(groups) >= fewest and not _action_keys(outside)):
            return _one_family(groups, outside, where)
        if by_keys := _by_numbered_actions(rows, where):
            return by_keys
        _refuse_unnumbered_groups(rows, where)
    return _whole_file(rows)


def _whole_file(paths: Iterable[str], flags: tuple[str, ...] = ()) -> _Grouping:
    paths = list(paths)
    prefix = "data/" if "meta/episode_ends" in paths else ""  # a replay buffer, as Diffusion Policy lays it out
    return _Grouping("file", [_EpisodeKeys("", "", {path.removeprefix(prefix): path for path in paths})], flags)


def _is_numbered(name: str) -> bool:
    return bool(_NUMBER.search(name)) and not _EQUIPMENT.search(name)


def _first_part(test: Callable[[str], object]) -> Callable[[str], str]:
    """Make a function that gives the outermost group around a group, or itself, whose name passes `test`, or ""."""

    @cache
    def find(group: str) -> str:
        parent, _, name = group.rpartition("/")
        return (parent and find(parent)) or (group if test(name) else "")

    return find


def _split(paths: Iterable[str], episode_of: Callable[[str], str]) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Return the paths in each episode's group by key, and the paths outside any."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    outside = []
    for path in paths:
        if group := episode_of(path.rpartition("/")[0]):
            groups[group][path[len(group) + 1 :]] = path
        else:
            outside.append(path)
    return groups, outside


def _hold_actions(groups: Mapping[str, Iterable[str]]) -> bool:
    return any(_action_keys(keys) for keys in groups.values())


def _one_family(groups: Mapping[str, dict[str, str]], outside: list[str], where: str) -> _Grouping:
    """Take the groups for episodes, unless they are of several kinds or another group looks like an episode."""
    families = defaultdict(list)
    for group in groups:
        parent, slash, name = group.rpartition("/")
        families[f"{parent}{slash}{_NUMBER.split(name)[0]}*"].append(group)
    acting = [pattern for pattern, names in families.items() if any(_action_keys(groups[name]) for name in names)]
    patterns = acting or list(families)
    chosen = {name: groups[name] for name in families[patterns[0]]}
    actions = next(filter(None, map(_action_keys, chosen.values())), [])
    patterns += [path.removesuffix(f"/{key}") for path in outside for key in actions[:1] if path.endswith(f"/{key}")]
    if len(patterns) > 1:
        raise _ambiguous(where, f"has several kinds of group that could be episodes: {listing(patterns)}", patterns)
    return _by_groups(chosen)


def _by_groups(groups: Mapping[str, dict[str, str]]) -> _Grouping:
    parents = {group.rpartition("/")[0] for group in groups}
    shared = len(parent) + 1 if len(parents) == 1 and (parent := parents.pop()) else 0
    return _Grouping(
        "groups", [_EpisodeKeys(name[shared:], name, groups[name]) for name in sorted(groups, key=natural_key)]
    )


def _by_keys(paths: Iterable[str], label: re.Pattern[str], only_if_keys: bool = False) -> _Grouping | None:
    """Find episodes whose label is part of each array's path, as in `actions_3` or `obs/demo_3`."""
    episodes: dict[str, dict[str, str]] = defaultdict(dict)
    in_a_name = False
    for path in paths:
        if not path.startswith(SPLITS_GROUP) and (found := label.search(path)):
            key = (path[: found.start()] + path[found.end() :]).lstrip("/_")
            episodes[found[1]][key or "values"] = path
            in_a_name = in_a_name or "/" not in path[found.end() :]
    if not episodes or (only_if_keys and not in_a_name):
        return None
    return _Grouping("keys", [_EpisodeKeys(name, "", episodes[name]) for name in sorted(episodes, key=natural_key)])


def _by_numbered_actions(rows: Mapping[str, int], where: str) -> _Grouping | None:
    numbered = _by_keys(rows, _NUMBER_IN_KEY)
    episodes = numbered.episodes if numbered else []
    actions = [path for episode in episodes for key, path in episode.paths.items() if _ACTION_KEYS[0].match(key)]
    if len(actions) < 2:
        return None
    if len({rows[path] for path in actions}) == 1 and "/" not in actions[0] and not _stand_alone(episodes, rows):
        pattern = _NUMBER.sub("*", actions[0])
        raise _ambiguous(where, f"has arrays {pattern} of one length, which may or may not be episodes", [pattern])
    return numbered


def _stand_alone(episodes: list[_EpisodeKeys], rows: Mapping[str, int]) -> bool:
    """Whether each number has the same arrays, more than its actions, and none with as many rows is shared by all.

    If not, the numbers could be those of joints, or of robots in one scene.
    """
    numbered = {path for episode in episodes for path in episode.paths.values()}
    steps = next(rows[path] for one in episodes for key, path in one.paths.items() if _ACTION_KEYS[0].match(key))
    is_shared = any(count >= steps for path, count in rows.items() if path not in numbered)
    keys = episodes[0].paths.keys()
    return not is_shared and len(_action_keys(keys)) < len(keys) and all(one.paths.keys() == keys for one in episodes)


def _refuse_unnumbered_groups(paths: Iterable[str], where: str) -> None:
    if any(pattern.match(path) for path in paths for pattern in _ACTION_KEYS[:3]):
        return
    groups = sorted({path.rpartition("/")[0] for path in paths if _ACTION_KEYS[0].match(path.rpartition("/")[2])})
    if len(groups) > 1:
        raise _ambiguous(where, f"has actions in several groups that are not numbered: {listing(groups)}", groups)


def _ambiguous(where: str, finding: str, patterns: list[str]) -> DataError:
    columns = zip(*(pattern.split("/") for pattern in patterns), strict=False)
    common = "/".join(names[0] if len(set(names)) == 1 else "*" for names in columns)
    return DamageError(
        f"{where} {finding}. Say what makes an episode with a pattern such as episodes={common!r}, "
        "or with episodes='/' if the whole file is one."
    )


def _by_option(rows: Mapping[str, int], wanted: str, where: str) -> _Grouping:
    pattern = wanted.strip("/")
    if not pattern:
        return _whole_file(rows)
    flags = tuple(name.strip().strip("/") for name in wanted.split(","))
    if all(flag in rows for flag in flags):
        return _whole_file(rows, flags)
    parts = pattern.split("/")

    def matching(path: str) -> str:
        names = path.split("/")[: len(parts)]
        return "/".join(names) if len(names) == len(parts) and all(map(fnmatchcase, names, parts)) else ""

    groups, _ = _split((path for path in rows if not path.startswith(SPLITS_GROUP)), cache(matching))
    if groups:
        return _by_groups(groups)
    if any(map(matching, rows)) and (by_keys := _by_keys(rows, _NUMBER_IN_KEY)):
        return by_keys
    top = sorted({"/".join(path.split("/")[: len(parts)]) for path in rows}, key=natural_key)
    raise DamageError(f"{where} has nothing that matches episodes={wanted!r}. It holds {listing(top) or 'no arrays'}.")


def _cut_points(
    index: Index, leaves: Mapping[str, int], flags: tuple[str, ...], steps: int, missing: list[Problem]
) -> _Cut | None:
    """Return the edges of the episodes in flat arrays, in rows, and their names. None means that there is one."""
    if flags:
        last = _last_steps(index, [leaves[key if key in leaves else key.removeprefix("data/")] for key in flags], steps)
        return _with_numbers([0, *(np.flatnonzero(last[:-1]) + 1).tolist(), steps])
    if key := next((key for key in ENDS_KEYS if key in leaves), None):
        return _by_ends(index, leaves[key], steps, missing)
    if key := next((key for key in _NUMBER_KEYS if _has_value_per_step(index, leaves.get(key), steps)), None):
        return _by_numbers(read_leaf(index, leaves[key], np.arange(steps)).reshape(-1))
    keys = [key for key in _FLAG_KEYS if _has_value_per_step(index, leaves.get(key), steps)]
    last = _last_steps(index, [leaves[key] for key in keys], steps)
    if (last[:-1] & ~last[1:]).any():
        raise DamageError(
            f"{index.file(leaves[keys[0]]).path} flags last steps before its end, so it may hold many episodes. "
            f"Cut it there with episodes={','.join(keys)!r}, or read it as one with episodes='/'.",
            "unsupported",
        )
    return None


def _has_value_per_step(index: Index, leaf: int | None, steps: int) -> bool:
    if leaf is None:
        return False
    form = index.form(leaf)
    return form.content == "numbers" and math.prod(form.shape) == 1 and index.leaves["written"][leaf] >= steps


def _last_steps(index: Index, leaves: list[int], steps: int) -> np.ndarray:
    last = np.zeros(steps, bool)
    for leaf in leaves:
        if not _has_value_per_step(index, leaf, steps):
            raise DamageError(
                f"{index.where(leaf)} cannot mark the ends of episodes: it lacks a flag for each step.", "unsupported"
            )
        last |= read_leaf(index, leaf, np.arange(steps)).reshape(-1) != 0
    return last


def _with_numbers(edges: list[int]) -> _Cut:
    return edges, [f"episode_{number}" for number in range(len(edges) - 1)]


def _by_numbers(numbers: np.ndarray) -> _Cut | None:
    starts = [start for start, _ in runs(numbers)]
    edges, distinct = [*starts, len(numbers)], numbers[starts].tolist()
    if len(starts) == 1:
        return None
    if numbers.dtype.kind not in "iu" or len(set(distinct)) < len(distinct):
        return _with_numbers(edges)
    return edges, [f"episode_{number}" for number in distinct]


def _by_ends(index: Index, leaf: int, steps: int, missing: list[Problem]) -> _Cut:
    where, count = index.where(leaf), int(index.rows[leaf])
    limits.require_within(where, "episodes", max(count, 0), limits.MAX_EPISODE_STEPS)
    ends = read_leaf(index, leaf).reshape(-1) if count > 0 and _has_value_per_step(index, leaf, count) else np.empty(0)
    if not len(ends) or not (ends == np.round(ends)).all() or ends[0] < 0 or (ends[1:] < ends[:-1]).any():
        text = f"{where} is not a rising list of row numbers. To read the file as one, pass episodes='/'."
        raise DamageError(text, "bad-metadata", file=index.file(leaf).path)
    if (end := int(ends[-1])) != steps:
        text = f"{where} ends at row {end:,}, but the arrays have {steps:,} rows."
        missing.append(Problem(text, "wrong-rows", file=index.file(leaf).path, expected=end, found=steps))
    edges = [0, *(min(int(end), steps) for end in ends)]
    filled = [number for number in range(len(ends)) if edges[number] < edges[number + 1]]
    return [*(edges[number] for number in filled), edges[-1]], [f"episode_{number}" for number in filled]
