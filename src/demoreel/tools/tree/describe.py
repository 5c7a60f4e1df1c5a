"""A path's raw structure, with previews of its values and its repeats folded."""

import os
from dataclasses import dataclass
from typing import Any

from demoreel.errors import UnknownNameError, listing
from demoreel.formats.outline import Item
from demoreel.storage.limits import MAX_DEPTH
from demoreel.storage.locations import shown
from demoreel.tools.episode_names import named
from demoreel.tools.tree.differences import Comparison, Difference
from demoreel.tools.tree.nodes import Family, Node, Repeats, families
from demoreel.tools.tree.sources import root_item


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
    location = shown(path)
    with root_item(location, step, open_options or {}, description) as item:
        builder = _Builder({"episodes": episode, "steps": step}, depth, unfold)
        root = builder.node(item, location, (), in_episode=False)
        builder.require_choices_used(location)
        if not compare:
            return Tree(root, None)
        comparison = Comparison()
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
        for family in families(item):
            node.children += self._nodes(item, family, path, in_episode)
        return node

    def require_choices_used(self, where: str) -> None:
        for level, wanted in self._choices.items():
            if level not in self._used and (level in self._offered or self._depth is None):
                known = f"Its {level} are {listing(self._offered[level])}." if level in self._offered else ""
                raise UnknownNameError(
                    f"{where} has no {level[:-1]} {wanted!r} to show. {known or f'It stores no numbered {level}.'}"
                )

    def _nodes(self, group: Item, family: Family, path: tuple[str, ...], in_episode: bool) -> list[Node]:
        level = family.of
        if level in ("episodes", "other") and in_episode:
            level = "steps" if family.pattern == "N" else "other"
        elif level == "other":
            level = "episodes"
        in_episode = in_episode or level == "episodes"
        chosen = self._chosen(level or "", family.names)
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
        if not (positions := named(self._choices[level], names)):
            return None
        self._used.add(level)
        return names[positions[0]]
