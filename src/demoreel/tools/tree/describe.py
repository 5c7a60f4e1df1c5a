"""Describe a path's raw structure, with previews of its values and its repeats folded.

HDF5 files are shown as they are stored, and any other format through its episodes and fields.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from demoreel.errors import DataError, UnknownNameError, counted, listing
from demoreel.formats import registry
from demoreel.formats.hdf5.files import has_signature
from demoreel.formats.outline import Item, preview
from demoreel.storage.files import SourceFile
from demoreel.storage.folders import children
from demoreel.storage.limits import MAX_DEPTH
from demoreel.storage.locations import as_path, look_again, shown
from demoreel.tools.episode_names import named
from demoreel.tools.tree.differences import Comparison, Difference
from demoreel.tools.tree.nodes import Family, Node, Repeats, families

if TYPE_CHECKING:
    from demoreel.dataset.episode import EpisodeView
    from demoreel.dataset.view import View

_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")


@contextmanager
def root_item(location: str, step: int | None, options: Mapping[str, Any], description: str | None) -> Iterator[Item]:
    """With keywords of `open` or a description, even an HDF5 file is shown as the dataset that they make of it."""
    look_again(location)
    path, may_be_raw = as_path(location), options.keys() <= {"format"} and description is None
    with ExitStack() as open_files:
        if may_be_raw and (stored := _as_stored(path, options.get("format"), open_files)):
            yield stored
        else:
            from demoreel.formats import opening

            yield _dataset_item(opening.open(location, **options).describe(description), step)


def _as_stored(path: Path, wanted: str | None, open_files: ExitStack) -> Item | None:
    if not (wanted in (None, "hdf5") and path.is_file() and has_signature(SourceFile.at(path))):
        path, name = registry.locate(path, wanted)
        if name != "hdf5":
            return None
    return _folder_item(path, open_files) if path.is_dir() else _file_item(path, open_files)


def _file_item(path: Path, open_files: ExitStack) -> Item:
    from demoreel.formats.hdf5.structure import outline

    return open_files.enter_context(outline(SourceFile.at(path)))


def _folder_item(folder: Path, open_files: ExitStack) -> Item:
    current = open_files.enter_context(ExitStack())

    def member(name: str) -> Item:
        current.close()  # members are explored one after another, and a folder can hold more than may be open
        try:
            return (_folder_item if (folder / name).is_dir() else _file_item)(folder / name, current)
        except DataError as error:
            return Item("unreadable", problem=str(error))

    names = [child.name for child in children(folder) if child.is_dir() or child.suffix.lower() in _HDF5_SUFFIXES]
    return Item("group", identity=folder.resolve(), members=names.copy, member=member)


def _dataset_item(data: "View", step: int | None) -> Item:
    source = data.declared or data.source  # a large remote dataset is not indexed for this
    facts: dict[str, Any] = {"format": data.format, "variant": source.variant, "fps": source.fps, "splits": data.splits}
    if data.declared is None:
        unread = {f"not read: {key}": why for key, why in data.source.unread.items()}
        facts |= {"notes": data.source.notes, **unread}
    positions = {name: position for position, name in enumerate(data.ids)}
    return Item(
        "group",
        holds_episodes=True,
        members=lambda: list(positions),
        member=lambda name: _episode_item(data[positions[name]], step),
        attributes=_previews({name: value for name, value in facts.items() if value}),
    )


def _episode_item(episode: "EpisodeView", step: int | None) -> Item:
    try:
        meta = episode.meta
    except DataError as error:
        meta = {"unreadable": str(error)}
    return Item(
        "group", members=lambda: list(episode), member=partial(_field_item, episode, step), attributes=_previews(meta)
    )


def _field_item(episode: "EpisodeView", step: int | None, key: str) -> Item:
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
