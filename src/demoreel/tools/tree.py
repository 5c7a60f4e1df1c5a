"""Describe a path's raw structure, with previews of its values and its repeats folded.

HDF5 files are shown as they are stored, and any other format through its episodes and fields. The folded siblings can
be compared with the one shown: in names, shapes and dtypes, but not in values.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from demoreel.dataset.view import EpisodeView, View, match_names
from demoreel.errors import DataError, UnknownNameError, counted, listing
from demoreel.formats import registry
from demoreel.formats.detection import locate
from demoreel.formats.outline import Item, preview
from demoreel.storage.files import natural_key
from demoreel.storage.limits import MAX_DEPTH
from demoreel.storage.locations import as_path, forget_listings, redact

_NUMBERED = re.compile(r"(.*?)[0-9]+(\.[A-Za-z][A-Za-z0-9]*)?", re.DOTALL)
_DUPLICATE = re.compile(r"(timestep_)[0-9]+_dup[0-9]*")
_STEMS = {
    "steps": re.compile(r"(time_?)?step[_-]?|frame[_-]?", re.IGNORECASE),
    "episodes": re.compile(r"((episode|ep|demo|traj|trajectory|scene|run|trial|rollout)[_-]?)?", re.IGNORECASE),
}
# Other numbered names, such as `camera_0` and `camera_1`, are different things, unless there are many.
_MANY = 17
_EXAMPLES = 5
_NodePath = tuple[str, ...]


@dataclass
class Repeats:
    """The siblings for which one node stands."""

    pattern: str
    count: int  # with the one shown
    first: str
    last: str
    duplicates: list[str]  # `timestep_M_dupK` groups, which are not counted


@dataclass
class Node:
    name: str
    kind: str
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    preview: str | None = None
    link: str | None = None
    problem: str | None = None
    same_as: str | None = None  # the path at which this group is already shown
    attributes: dict[str, str] = field(default_factory=dict)
    children: list["Node"] = field(default_factory=list)
    unlisted: int = 0  # members below the depth asked for
    repeats: Repeats | None = None


@dataclass
class _Family:
    """Siblings that repeat one thing, or else a single member."""

    pattern: str
    names: list[str]
    of: str = ""  # "episodes", "steps" or "other", unless it is a single member
    duplicates: list[str] = field(default_factory=list)


@dataclass
class Difference:
    path: str  # with N for the number of each repeat
    what: str
    count: int = 0
    examples: list[str] = field(default_factory=list)
    likewise: list[str] = field(default_factory=list)  # other paths whose lengths differ in just the same way


@dataclass(frozen=True)
class Tree:
    root: Node
    differences: list[Difference] | None  # None unless they were asked for


def tree(
    path: str | os.PathLike[str],
    *,
    episode: str | None = None,
    step: int | None = None,
    depth: int | None = None,
    unfold: bool = False,
    compare: bool = False,
    open_options: dict[str, Any] | None = None,
    description: str | None = None,
) -> Tree:
    """Describe any HDF5 file, or a dataset of any format.

    Args:
        episode: The name or number of the episode to show. With none, the first.
        step: The number of the step to show. With none, the first.
        depth: How many levels to list below the root.
        unfold: Show every repeat, except where `episode` or `step` chooses one.
        compare: Also visit the folded siblings, to find how their structure differs from that of the one shown.
    """
    if depth is not None and depth < 0:
        raise ValueError(f"The depth cannot be negative, and {depth} is.")
    location = redact(path)
    with _root_item(location, step, open_options or {}, description) as item:
        builder = _Builder({"episodes": episode, "steps": step}, depth, unfold)
        root = builder.node(item, location, (), in_episode=False)
        builder.require_choices_used(location)
        if not compare:
            return Tree(root, None)
        comparison = _Comparison()
        comparison.below(root, item)
        return Tree(root, comparison.differences())


class _Builder:
    def __init__(self, choices: dict[str, str | int | None], depth: int | None, unfold: bool) -> None:
        self._choices = {level: wanted for level, wanted in choices.items() if wanted is not None}
        self._depth, self._unfold = depth, unfold
        self._shown_at: dict[object, str] = {}
        self._used: set[str] = set()
        self._offered: dict[str, list[str]] = {}

    def node(self, item: Item, name: str, path: tuple[str, ...], in_episode: bool) -> Node:
        node = Node(name, item.kind, item.shape, item.dtype, item.preview(), item.link, item.problem)
        if item.identity in self._shown_at:  # which also ends a loop of links
            node.same_as = self._shown_at[item.identity]
            return node
        node.attributes = {key: preview() for key, preview in item.attributes.items()}
        if item.holds_episodes:
            self._used.add("steps")  # its fields are previewed at that step
        if item.kind != "group":
            return node
        if len(path) in (self._depth, MAX_DEPTH):
            node.unlisted = len(item.members())
            if len(path) != self._depth:
                node.problem = f"nested past the limit of {MAX_DEPTH} levels"
            return node
        if item.identity is not None:
            self._shown_at[item.identity] = "/" + "/".join(path)
        for family in _families(item):
            node.children += self._nodes(item, family, path, in_episode)
        return node

    def require_choices_used(self, where: str) -> None:
        for level, wanted in self._choices.items():
            if level not in self._used and (level in self._offered or self._depth is None):
                known = f"Its {level} are {listing(self._offered[level])}." if level in self._offered else ""
                raise UnknownNameError(
                    f"{where} has no {level[:-1]} {wanted!r} to show. {known or f'It stores no numbered {level}.'}"
                )

    def _nodes(self, group: Item, family: _Family, path: tuple[str, ...], in_episode: bool) -> list[Node]:
        level = family.of
        if level in ("episodes", "other") and in_episode:
            level = "steps" if family.pattern == "N" else "other"
        elif level == "other":
            level = "episodes"
        in_episode = in_episode or level == "episodes"
        chosen = self._chosen(level, family.names)
        names = [*family.names, *family.duplicates] if self._unfold and chosen is None else [chosen or family.names[0]]
        nodes = [self.node(group.member(name), name, (*path, name), in_episode) for name in names]
        if len(names) < len(family.names) + len(family.duplicates):
            first, last = family.names[0], family.names[-1]
            nodes[0].repeats = Repeats(family.pattern, len(family.names), first, last, family.duplicates)
        return nodes

    def _chosen(self, level: str, names: list[str]) -> str | None:
        if level not in self._choices:
            return None
        self._offered.setdefault(level, names)
        if not (positions := match_names(self._choices[level], names)):
            return None
        self._used.add(level)
        return names[positions[0]]


class _Comparison:
    """Walks each sibling beside the tree that is shown, which keeps it from following a loop of links."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], Difference] = {}
        # Most episodes differ in length, which is told once, as a range.
        self._lengths: dict[tuple[str, str], tuple[int, list[int]]] = {}

    def differences(self) -> list[Difference]:
        alike: dict[object, Difference] = {}
        for key, (length, others) in self._lengths.items():
            first = alike.setdefault((key[1], length, *others), self._found[key])
            if first is not self._found[key]:
                first.likewise.append(self._found.pop(key).path)
                continue
            low, high = min(others), max(others)
            span = f"{low:,}" if low == high else f"{low:,} to {high:,}"
            first.what = f"{key[1]} {span}, not {length:,}"
        return list(self._found.values())

    def below(self, shown: Node, group: Item, pattern: _NodePath = (), path: _NodePath = ()) -> None:
        if shown.same_as or shown.unlisted:
            return
        expected = {child.name: child for child in shown.children}
        # A lone episode or step is not folded, but still stands for those of another parent.
        patterns = {family.pattern: expected[family.names[0]] for family in _group_siblings(list(expected))}
        patterns |= {child.repeats.pattern: child for child in shown.children if child.repeats}
        unmatched = set(expected)
        for family in _families(group):
            stand_in = patterns.get(family.pattern) or next((expected[n] for n in family.names if n in expected), None)
            inner = (*pattern, family.pattern)
            if stand_in is None:
                self._add(inner, (*path, family.names[0]), "is not in the one shown")
                continue
            unmatched -= {stand_in.name, *family.names, *family.duplicates}
            count = stand_in.repeats.count if stand_in.repeats else len(expected.keys() & family.names) or 1
            self._add_length(inner, path, "count is", count, len(family.names))
            for name in family.duplicates:
                self._add(inner, (*path, name), "has a duplicate")
            for name in family.names:
                self._compare(expected.get(name, stand_in), group.member(name), inner, (*path, name))
        for name in filter(unmatched.__contains__, expected):
            repeats = expected[name].repeats
            self._add((*pattern, repeats.pattern if repeats else name), path, "is missing")

    def _compare(self, shown: Node, item: Item, pattern: _NodePath, path: _NodePath) -> None:
        if item.kind != shown.kind:
            self._add(pattern, path, f"is {item.problem or f'a {item.kind}'}, not a {shown.kind}")
            return
        if item.dtype != shown.dtype:
            self._add(pattern, path, f"is {item.dtype}, not {shown.dtype}")
        if item.shape and shown.shape and item.shape[1:] == shown.shape[1:]:
            self._add_length(pattern, path, "length is", shown.shape[0], item.shape[0])
        elif item.shape != shown.shape:
            self._add(pattern, path, f"has shape {item.shape}, not {shown.shape}")
        for name in [] if shown.same_as else sorted(item.attributes.keys() ^ shown.attributes.keys()):
            self._add(pattern, path, f"{'has' if name in item.attributes else 'lacks'} the attribute {name}")
        if item.kind == "group":
            self.below(shown, item, pattern, path)

    def _add_length(self, pattern: _NodePath, path: _NodePath, what: str, shown: int, found: int) -> None:
        if found != shown:
            self._add(pattern, path, what)
            self._lengths.setdefault(("/".join(pattern), what), (shown, []))[1].append(found)

    def _add(self, pattern: _NodePath, path: _NodePath, what: str) -> None:
        key = ("/".join(pattern), what)
        difference = self._found.setdefault(key, Difference(*key))
        difference.count += 1
        if len(difference.examples) < _EXAMPLES:
            difference.examples.append("/".join(path))


def _families(group: Item) -> list[_Family]:
    names = group.members()
    return [_Family("episode", names, "episodes")] if group.holds_episodes else _group_siblings(names)


def _group_siblings(names: list[str]) -> list[_Family]:
    """Put siblings in natural order, and gather those that repeat one thing."""
    found: dict[str, _Family] = {}
    singles, duplicates = [], []
    for name in sorted(names, key=natural_key):
        if match := _DUPLICATE.fullmatch(name):
            duplicates.append((f"{match[1]}N", name))
        elif match := _NUMBERED.fullmatch(name):
            pattern = f"{match[1]}N{match[2] or ''}"
            if pattern not in found:
                of = next((of for of, stem in _STEMS.items() if stem.fullmatch(match[1])), "other")
                found[pattern] = _Family(pattern, [], of)
            found[pattern].names.append(name)
        else:
            singles.append(name)
    for pattern, name in duplicates:
        (found[pattern].duplicates if pattern in found else singles).append(name)
    repeated = []
    for family in found.values():
        if family.of != "other" or len(family.names) >= _MANY:
            repeated.append(family)
        else:
            singles += family.names
    return sorted(repeated + [_Family(name, [name]) for name in singles], key=lambda one: natural_key(one.names[0]))


@contextmanager
def _root_item(location: str, step: int | None, options: Mapping[str, Any], description: str | None) -> Iterator[Item]:
    """Open the top of the tree. With keywords of `open` or a description, even an HDF5 file is shown as a dataset."""
    forget_listings(location)
    path, may_be_raw = as_path(location), options.keys() <= {"format"} and description is None
    with ExitStack() as open_files:
        stored = None  # the raw structure of the files, if their format has a way to show it
        if may_be_raw:
            root, name = locate(path, options.get("format"))
            stored = outline(root, open_files) if (outline := registry.member_of(name, "read_outline", None)) else None
        if stored:
            yield stored
        else:
            from demoreel.dataset import editing
            from demoreel.formats import opening

            yield _dataset_item(editing.describe(opening.open(location, **options), description), step)


def _dataset_item(data: View, step: int | None) -> Item:
    source = data.declared or data.source  # a large remote dataset is not indexed for this
    facts: dict[str, Any] = {"format": data.format, "variant": source.variant, "fps": source.fps, "splits": data.splits}
    if data.declared is None:
        unread = {f"not read: {key}": str(why) for key, why in data.source.unread.items()}
        facts |= {"notes": list(map(str, data.source.notes)), **unread}
    positions = {name: position for position, name in enumerate(data.ids)}
    return Item(
        "group",
        holds_episodes=True,
        members=lambda: list(positions),
        member=lambda name: _episode_item(data[positions[name]], step),
        attributes=_previews({name: value for name, value in facts.items() if value}),
    )


def _episode_item(episode: EpisodeView, step: int | None) -> Item:
    try:
        meta = episode.meta
    except DataError as error:
        meta = {"unreadable": str(error)}
    return Item(
        "group", members=lambda: list(episode), member=partial(_field_item, episode, step), attributes=_previews(meta)
    )


def _field_item(episode: EpisodeView, step: int | None, key: str) -> Item:
    values = episode[key]

    def one_step() -> str:
        if not 0 <= (step or 0) < len(values):
            raise IndexError(f"There is no step {step}: episode {episode.id} has {counted(len(episode), 'step')}.")
        try:
            return f"step {step or 0}: {preview(values[step or 0])}"
        except DataError as error:
            return f"({error})"

    return Item("dataset", values.shape, "text" if values.dtype.kind == "O" else str(values.dtype), preview=one_step)


def _previews(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: partial(preview, value) for name, value in values.items()}
