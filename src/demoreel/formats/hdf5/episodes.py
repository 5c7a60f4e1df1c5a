"""Find the episodes of indexed files, and how many steps each has."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from demoreel.dataset.source import OpenOptions
from demoreel.errors import DataError, Problem, listing, unknown_name
from demoreel.formats.hdf5.flat import cut_points
from demoreel.formats.hdf5.index import Index
from demoreel.formats.hdf5.indexing import installed_filters
from demoreel.formats.hdf5.layout import action_keys, find_layout
from demoreel.formats.hdf5.rows import read_leaf
from demoreel.storage import limits
from demoreel.storage.cache import Cache, digest
from demoreel.storage.cache_file import Draft
from demoreel.storage.file_errors import raise_if_transient
from demoreel.storage.files import SourceFile

_ROBOHIVE_GROUP = re.compile(r"Trial[0-9]+")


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
    layout: str
    ids: list[str]
    missing: list[str]
    padded: list[int]  # the leaves whose last row is a placeholder

    def block(self, episode: int) -> Block:
        return self.blocks[self.block_numbers[episode]]


def find_episodes(index: Index, options: OpenOptions, root: Path, id_of: Callable[[SourceFile, str], str]) -> Episodes:
    """`id_of` gives an episode's id from its file and its name there."""
    blocks, layout = _blocks(index, options.episodes)
    steps, written = _steps(index, blocks, options.length_from, root)
    padded = _padded_actions(index, blocks, root)
    for number, leaf in padded.items():
        steps[number] = min(steps[number], index.rows[leaf] - 1)
        written[number] = min(written[number], steps[number])
    kept: list[int] = []
    spans: list[tuple[int, int, int]] = []
    names: list[str] = []
    ids: list[str] = []
    missing: list[str] = []
    for number, (block, count, stored) in enumerate(zip(blocks, steps.tolist(), written.tolist(), strict=True)):
        where, file = place(index, block), index.parts[block.part].file
        limits.require_within(where, "steps", max(count, 0), limits.MAX_EPISODE_STEPS)
        if stored <= 0:
            text = f"{where} has no steps" + (": its arrays were never written." if count > 0 else ".")
            missing.append(Problem(text, "empty-episode", file=file.path, episode=id_of(file, block.name)))
            continue
        edges, labels = [0, stored], [block.name]
        if block.flags is not None and (cut := cut_points(index, block.leaves, block.flags, stored, missing)):
            (edges, labels), layout = cut, "flat arrays"
        spans += [(len(kept), start, stop - start) for start, stop in pairwise(edges)]
        names += labels
        ids += [id_of(file, label) for label in labels]
        if stored < count:
            text = f"{where} has room for {count:,} steps, but only the first {stored:,} were written."
            missing.append(
                Problem(
                    text,
                    "missing-rows",
                    file=file.path,
                    episode=ids[-1] if labels else None,
                    expected=count,
                    found=stored,
                )
            )
        kept.append(number)
    numbers, first_rows, lengths = np.array(spans, np.int64).reshape(-1, 3).T.copy()
    return Episodes(
        [blocks[n] for n in kept],
        steps[kept],
        numbers,
        names,
        first_rows,
        lengths,
        layout,
        ids,
        missing,
        list(padded.values()),
    )


def place(index: Index, block: Block) -> str:
    path = index.parts[block.part].file.path
    return f"{path}: {block.group or block.name}" if block.name else path


def leaves_by_key(blocks: list[Block]) -> dict[str, dict[int, int]]:
    """For each key, its leaf in each block that has it."""
    found: dict[str, dict[int, int]] = defaultdict(dict)
    for number, block in enumerate(blocks):
        for key, leaf in block.leaves.items():
            found[key][number] = leaf
    return found


def spread(leaves: dict[int, int], blocks: int) -> np.ndarray:
    """The leaf of each block; -1 where it has none."""
    table = np.full(blocks, -1)
    table[list(leaves)] = list(leaves.values())
    return table


def _blocks(index: Index, wanted: str | None) -> tuple[list[Block], str]:
    blocks, kind, rows = [], "file", index.rows.tolist()
    for number, part in enumerate(index.parts):
        paths = index.paths[part.start : part.stop]
        leaf_at = dict(zip(paths, range(part.start, part.stop), strict=True))
        layout = find_layout(dict(zip(paths, rows[part.start : part.stop], strict=True)), wanted, part.file.path)
        flags = layout.flags if layout.kind == "file" and (wanted is None or layout.flags) else None
        for name, group, keys in layout.episodes:
            leaves = {key: leaf_at[path] for key, path in keys.items() if path[-1] != "/"}
            blocks.append(Block(number, name, group, leaves, flags))
        kind = kind if layout.kind == "file" else layout.kind
    return blocks, {"groups": "a group per episode", "keys": "numbered keys", "file": "a file per episode"}[kind]


def _padded_actions(index: Index, blocks: list[Block], root: Path) -> dict[int, int]:
    """The leaf of each block whose actions end with NaN, as RoboHive writes beside a trial's final observation."""
    trials = {
        number: block.leaves["actions"]
        for number, block in enumerate(blocks)
        if _ROBOHIVE_GROUP.fullmatch(block.name) and "actions" in block.leaves
    }
    if not trials:
        return {}
    found = Cache(root).load(
        ("padded actions", digest(list(trials.values()))),
        digest((index.holders, installed_filters())),
        lambda: Draft({"padded": [_ends_with_nan(index, leaf) for leaf in trials.values()]}),
    )
    return dict(compress(trials.items(), found.meta["padded"]))


def _ends_with_nan(index: Index, leaf: int) -> bool:
    form, rows = index.form(leaf), index.rows[leaf]
    if form.content == "numbers" and np.dtype(form.dtype).kind == "f" and 1 < rows <= index.leaves["written"][leaf]:
        try:
            return bool(np.isnan(read_leaf(index, leaf, np.array([rows - 1]))).all())
        except DataError as error:  # a read of the field will tell of damage, and a passing fault must not be cached
            raise_if_transient(error)
    return False


def _steps(index: Index, blocks: list[Block], chosen: str | None, root: object) -> tuple[np.ndarray, np.ndarray]:
    """How many steps each block has room for, and how many of them were written."""
    by_key = leaves_by_key(blocks)
    most_rows = {key: index.rows[list(leaves.values())].max() for key, leaves in by_key.items()}
    arrays = [key for key, rows in most_rows.items() if rows >= 0]
    if chosen is not None and chosen not in arrays:
        raise unknown_name("array", chosen, arrays, root)
    keys = [chosen] if chosen else action_keys(arrays) or [key for key in arrays if most_rows[key] > 1] or arrays
    if not keys:
        return np.zeros(len(blocks), np.int64), np.zeros(len(blocks), np.int64)
    commonest = max(len(by_key[key]) for key in keys)
    keys = [key for key in keys if 2 * len(by_key[key]) >= commonest]
    leaves = np.stack([spread(by_key[key], len(blocks)) for key in keys])
    rows = np.where(leaves >= 0, index.rows[leaves], -1)
    most = rows.max(axis=0)
    least = np.where(rows < 0, most, rows).min(axis=0)
    agree = most - least <= 1
    if 2 * agree.sum() <= len(blocks):
        block = int(agree.argmin())
        counts = [f"{key} has {count:,}" for key, count in zip(keys, rows[:, block], strict=True) if count >= 0]
        raise DataError(
            Problem(
                f"{place(index, blocks[block])} has arrays that disagree on the number of steps: {listing(counts)}. "
                f"Name one that has a row per step, as in length_from={keys[int(rows[:, block].argmax())]!r}.",
                "missing-rows",
                file=index.parts[blocks[block].part].file.path,
            )
        )
    steps = np.where(agree, least, np.sort(rows, axis=0)[len(keys) // 2])
    for leaf in leaves[0][leaves[0] >= 0][:1]:
        if len(keys) == 1 and (why := index.form(leaf).why_unread):
            raise DataError(
                Problem(
                    f"{index.where(leaf)} cannot be read, because {why}. Name another with length_from=.", "unsupported"
                )
            )
    return steps, np.minimum(steps, np.where(leaves >= 0, index.leaves["written"][leaves], 0).max(axis=0))
