"""Tell from the paths and row counts of a file's arrays what makes an episode. Nothing is read here."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Literal, NamedTuple

from demoreel.errors import DataError, listing
from demoreel.storage.folders import natural_key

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
# From the surest sign that an array holds the actions to the weakest.
_ACTION_KEYS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (r"actions?$", r"actions?[/.]", r"([^/]*_)?actions?([_/.]|$)", r".*/actions?(/|$)")
]
SPLITS_GROUP = "mask/"


class EpisodeKeys(NamedTuple):
    name: str  # "" if the episode is the whole file
    group: str
    paths: dict[str, str]  # by key


class Layout(NamedTuple):
    kind: Literal["groups", "keys", "file"]
    episodes: list[EpisodeKeys]
    flags: tuple[str, ...] = ()  # the arrays that mark last steps


def action_keys(keys: Iterable[str]) -> list[str]:
    keys = [key for key in keys if "action" in key.lower()]
    return next(filter(None, ([key for key in keys if pattern.match(key)] for pattern in _ACTION_KEYS)), [])


def find_layout(rows: Mapping[str, int], wanted: str | None, where: str) -> Layout:
    """`rows` has the row count of each path. `wanted` is the `episodes=` of `open`."""
    if wanted is not None:
        return _as_wanted(rows, wanted, where)
    groups, outside = _split(rows, _first_part(_EPISODE_GROUP.match))
    if groups and _hold_actions(groups):
        return _one_family(groups, outside, where)
    if not any(_ACTION_KEYS[0].match(path) and count > 0 for path, count in rows.items()):
        if by_keys := _by_keys(rows, _EPISODE_IN_KEY, only_if_keys=True):
            return by_keys
        fewest = 1 if groups else 2  # a lone group is an episode only if its name or its actions say so
        if not groups:
            groups, outside = _split(rows, _first_part(_is_numbered))
        if _hold_actions(groups) or (len(groups) >= fewest and not action_keys(outside)):
            return _one_family(groups, outside, where)
        if by_keys := _by_numbered_actions(rows, where):
            return by_keys
        _refuse_unnumbered_groups(rows, where)
    return _whole_file(rows)


def _whole_file(paths: Iterable[str], flags: tuple[str, ...] = ()) -> Layout:
    paths = list(paths)
    prefix = "data/" if "meta/episode_ends" in paths else ""  # a replay buffer, as Diffusion Policy lays it out
    return Layout("file", [EpisodeKeys("", "", {path.removeprefix(prefix): path for path in paths})], flags)


def _is_numbered(name: str) -> bool:
    return bool(_NUMBER.search(name)) and not _EQUIPMENT.search(name)


def _first_part(test: Callable[[str], object]) -> Callable[[str], str]:
    """A function that gives the outermost group around a group, or itself, whose name passes `test`; else ""."""

    @cache
    def find(group: str) -> str:
        parent, _, name = group.rpartition("/")
        return (parent and find(parent)) or (group if test(name) else "")

    return find


def _split(paths: Iterable[str], episode_of: Callable[[str], str]) -> tuple[dict[str, dict[str, str]], list[str]]:
    """The paths in each episode's group by key, and the paths outside any."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    outside = []
    for path in paths:
        if group := episode_of(path.rpartition("/")[0]):
            groups[group][path[len(group) + 1 :]] = path
        else:
            outside.append(path)
    return groups, outside


def _hold_actions(groups: Mapping[str, Iterable[str]]) -> bool:
    return any(action_keys(keys) for keys in groups.values())


def _one_family(groups: Mapping[str, dict[str, str]], outside: list[str], where: str) -> Layout:
    """Refuses to choose between groups of several kinds, or to pass over one that looks like an episode."""
    families = defaultdict(list)
    for group in groups:
        parent, slash, name = group.rpartition("/")
        families[f"{parent}{slash}{_NUMBER.split(name)[0]}*"].append(group)
    acting = [pattern for pattern, names in families.items() if any(action_keys(groups[name]) for name in names)]
    patterns = acting or list(families)
    chosen = {name: groups[name] for name in families[patterns[0]]}
    actions = next(filter(None, map(action_keys, chosen.values())), [])
    patterns += [path.removesuffix(f"/{key}") for path in outside for key in actions[:1] if path.endswith(f"/{key}")]
    if len(patterns) > 1:
        raise _ambiguous(where, f"has several kinds of group that could be episodes: {listing(patterns)}", patterns)
    return _by_groups(chosen)


def _by_groups(groups: Mapping[str, dict[str, str]]) -> Layout:
    parents = {group.rpartition("/")[0] for group in groups}
    shared = len(parent) + 1 if len(parents) == 1 and (parent := parents.pop()) else 0
    return Layout(
        "groups", [EpisodeKeys(name[shared:], name, groups[name]) for name in sorted(groups, key=natural_key)]
    )


def _by_keys(paths: Iterable[str], label: re.Pattern[str], only_if_keys: bool = False) -> Layout | None:
    """Episodes whose label is part of each array's path, as in `actions_3` or `obs/demo_3`."""
    episodes: dict[str, dict[str, str]] = defaultdict(dict)
    in_a_name = False
    for path in paths:
        if not path.startswith(SPLITS_GROUP) and (found := label.search(path)):
            key = (path[: found.start()] + path[found.end() :]).lstrip("/_")
            episodes[found[1]][key or "values"] = path
            in_a_name = in_a_name or "/" not in path[found.end() :]
    if not episodes or (only_if_keys and not in_a_name):
        return None
    return Layout("keys", [EpisodeKeys(name, "", episodes[name]) for name in sorted(episodes, key=natural_key)])


def _by_numbered_actions(rows: Mapping[str, int], where: str) -> Layout | None:
    numbered = _by_keys(rows, _NUMBER_IN_KEY)
    episodes = numbered.episodes if numbered else []
    actions = [path for episode in episodes for key, path in episode.paths.items() if _ACTION_KEYS[0].match(key)]
    if len(actions) < 2:
        return None
    if len({rows[path] for path in actions}) == 1 and "/" not in actions[0] and not _stand_alone(episodes, rows):
        pattern = _NUMBER.sub("*", actions[0])
        raise _ambiguous(where, f"has arrays {pattern} of one length, which may or may not be episodes", [pattern])
    return numbered


def _stand_alone(episodes: list[EpisodeKeys], rows: Mapping[str, int]) -> bool:
    """Whether each number has the same arrays, more than its actions, and none with as many rows is shared by all.

    If not, the numbers could be those of joints, or of robots in one scene.
    """
    numbered = {path for episode in episodes for path in episode.paths.values()}
    steps = next(rows[path] for one in episodes for key, path in one.paths.items() if _ACTION_KEYS[0].match(key))
    is_shared = any(count >= steps for path, count in rows.items() if path not in numbered)
    keys = episodes[0].paths.keys()
    return not is_shared and len(action_keys(keys)) < len(keys) and all(one.paths.keys() == keys for one in episodes)


def _refuse_unnumbered_groups(paths: Iterable[str], where: str) -> None:
    if any(pattern.match(path) for path in paths for pattern in _ACTION_KEYS[:3]):
        return
    groups = sorted({path.rpartition("/")[0] for path in paths if _ACTION_KEYS[0].match(path.rpartition("/")[2])})
    if len(groups) > 1:
        raise _ambiguous(where, f"has actions in several groups that are not numbered: {listing(groups)}", groups)


def _ambiguous(where: str, finding: str, patterns: list[str]) -> DataError:
    columns = zip(*(pattern.split("/") for pattern in patterns), strict=False)
    common = "/".join(names[0] if len(set(names)) == 1 else "*" for names in columns)
    return DataError(
        f"{where} {finding}. Say what makes an episode with a pattern such as episodes={common!r}, "
        "or with episodes='/' if the whole file is one."
    )


def _as_wanted(rows: Mapping[str, int], wanted: str, where: str) -> Layout:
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
    raise DataError(f"{where} has nothing that matches episodes={wanted!r}. It holds {listing(top) or 'no arrays'}.")
