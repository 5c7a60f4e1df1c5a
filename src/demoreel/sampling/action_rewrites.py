"""The actions that Octo and OpenVLA train on, which their loaders make from the stored ones in a way of each dataset.

A window names such an action as the field "@octo_action" or "@openvla_action". So a recipe gets it on any data that
it is used with, and a recipe that names the stored action goes on getting that.

The table of recorders holds each way as `rewrite.octo`, `rewrite.openvla` or `rewrite.both`, with the attributes of
`Rewrite`. Its `action` is a list of phrases, as in "state 0:6 change, action 6 clip invert". A phrase is "zeros N",
"ones N", or values followed by any of the words in `_CHANGES`. The values are a field or the joined fields of the role
"action" or "state", with one dimension or a range of them if not all are meant. A way that these
words cannot say has `unsupported` in place of `action`.
"""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath

import numpy as np

from demoreel.dataset.column import Column, Gap, starts_of
from demoreel.dataset.derived_columns import rewrite_episodes
from demoreel.dataset.editing import apply_edit
from demoreel.dataset.field import Dimensions, Field, parse_dimensions
from demoreel.dataset.mapped_columns import KeptSteps, keep_steps
from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import counted, listing
from demoreel.formats.recorders import entries_of, entries_with_rewrites
from demoreel.transforms.actions import RULES

FIELDS = {"octo": "@octo_action", "openvla": "@openvla_action"}
_TITLES = {"octo": "Octo", "openvla": "OpenVLA"}
_CONSTANTS = {"zeros": 0, "ones": 1}
_ROLES = ("action", "state")
# The one action space that both loaders bring every hand into, whatever its own scale and form of rotation.
_HAND = parse_dimensions("delta xyz, 3 delta rotation, position gripper")
_WAY_OUT = "For the action as it is stored, give the preset rewrite=False, or `stats` --no-rewrite."


def _euler(quaternions: np.ndarray) -> np.ndarray:
    """Turn quaternions into angles about the fixed axes. As in the originals, a quaternion of zeros gives no turn."""
    x, y, z, w = quaternions.T
    roll = np.arctan2(2 * (w * x + y * z), 1 - 2 * (x * x + y * y))
    yaw = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
    return np.stack([roll, np.arcsin((2 * (w * y - x * z)).clip(-1, 1)), yaw], axis=1)


def _by_rule(rule: str, values: np.ndarray) -> np.ndarray:
    """Rewrite a gripper as `Gripper` does, which leaves a NaN where it is."""
    return np.where(np.isnan(values), values, np.apply_along_axis(RULES[rule], 0, values))


# Each takes an episode's values [T, N].
_CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "byte": lambda values: values / 255,
    "clip": lambda values: values.clip(0, 1),
    "invert": lambda values: 1 - values,
    "binarize": partial(_by_rule, "binarize"),
    "hold": partial(_by_rule, "absolute"),
    "change": lambda values: np.diff(values, axis=0, append=values[-1:]),  # the last step has none, and is left out
    "euler": _euler,
}


@dataclass(frozen=True)
class Rewrite:
    """How one loader makes one dataset's action. As an edit, it adds that loader's field.

    Attributes:
        stored: The keys of the action and of the state in the dataset as it was published.
        action: The phrases.
        unsupported: In their place, what the loader makes the action from, if demoreel cannot do the same.
        skip: How many steps are left out at the start of each episode.
        every: Only every so many steps are kept.
        grippers: The dimensions that the loader does not normalize.
    """

    loader: str
    stored: tuple[tuple[str, ...], ...]
    action: str = ""
    unsupported: str = ""
    skip: int = 0
    every: int = 1
    grippers: tuple[int, ...] = (-1,)

    def apply(self, data: View) -> Source:
        source, phrases = data.source, [phrase.split() for phrase in self.action.split(",")]
        if self.unsupported:
            raise self._refusal(source, f"{self.unsupported}, which demoreel cannot do")
        last = int(any("change" in words for words in phrases))
        if short := [episode.id for episode in data if len(episode) <= self.skip + last * self.every]:
            raise ValueError(
                f"{_TITLES[self.loader]} leaves out steps at the ends of each episode of {data.path}, and nothing "
                f"is left of {counted(len(short), 'episode')}: {listing(short)}. Select the others."
            )
        source = _with_steps(source, self.skip, 0, self.every)
        parts = [self._part(source, words) for words in phrases]
        in_memory = rewrite_episodes(_SideBySide(source, parts), lambda values: values)
        source = replace(source, columns={**source.columns, FIELDS[self.loader]: in_memory})
        return _with_steps(source, 0, last, 1)

    def _part(self, source: Source, words: list[str]) -> "_Part":
        name, *rest = words
        if name in _CONSTANTS:
            return _Part([], int(rest[0]), lambda none: np.full((len(none), int(rest[0])), _CONSTANTS[name]))
        columns = [source.columns[key] for key in self._keys(source, name)]
        start, stop = 0, (width := sum(math.prod(column.field.shape) for column in columns))
        if rest and rest[0] not in _CHANGES:
            first, _, end = rest.pop(0).partition(":")
            start = width - 1 if first == "-1" else int(first)
            stop = int(end or start + 1)
        if not 0 <= start < stop <= width:
            raise self._refusal(source, f"from {stop or 'the'} dimensions of its {name}, and this has {width}")

        def make(values: np.ndarray) -> np.ndarray:
            part = values[:, start:stop]
            for word in rest:
                part = _CHANGES[word](part).astype(np.float32)
            return part

        return _Part(columns, stop - start - rest.count("euler"), make, "change" in rest)

    def _keys(self, source: Source, name: str) -> Iterable[str]:
        """A conversion joins and renames the fields of a role, and may respell other keys."""
        if name not in _ROLES:
            if keys := [key for key in source.columns if _normal_key(key) == _normal_key(name)]:
                return keys[:1]
            raise self._refusal(source, f"from {name!r}, which is not among these fields")
        own: tuple[str, ...] = getattr(source.meaning.roles, name)
        stored = self.stored[_ROLES.index(name)]
        if own != stored and source.meaning.origins.get((name, "")) == "user":
            raise self._refusal(source, f"from {listing(stored)}, but you described another {name}")
        return own

    def _refusal(self, source: Source, cause: str) -> ValueError:
        recorder = source.meaning.recorder
        return ValueError(f"{source.path}: {_TITLES[self.loader]} makes the action of {recorder} {cause}. {_WAY_OUT}")


def _normal_key(key: str) -> str:
    """DROID's "action_dict/x" is "action/x" in its raw recordings, and "action.x" in LeRobot."""
    return key.replace(".", "/").replace("action_dict/", "action/")


def rewrite_of(data: View, loader: str) -> Rewrite | None:
    """Find the loader's way for this dataset, if it has one. Raise ValueError for a merge of different datasets."""
    source = data.source
    found = _rewrite_for_recorder(source.meaning.recorder, loader)
    if found is None and any(_rewrite_for_recorder(name, loader) for name in source.meaning.merged_recorders):
        raise ValueError(
            f"{_TITLES[loader]} rewrites each dataset's action in its own way, and this is a merge of different "
            f"ones. Make samples of each, and join those with Mix. {_WAY_OUT}"
        )
    for _, part in source.as_opened if found is None else ():
        _require_no_unrecorded_way(part, loader)
    return found


def _require_no_unrecorded_way(source: Source, loader: str) -> None:
    """An older pack may not say which datasets it holds, but TFDS names a dataset's folder after it."""
    if (original := source.copied_from) is None or source.meaning.recorder:
        return
    folders = {folder for path in original.merged or [original.path] for folder in PurePath(path).parts[-3:]}
    if original.merged:
        entries = entries_with_rewrites()
    else:
        entries = [] if source.meaning.is_restored else entries_of(original.format)
    for entry in entries:
        if folders.intersection(entry["match"].get("name", ())) and _rewrite_for_recorder(entry.get("name"), loader):
            raise ValueError(
                f"{source.path} seems to hold {entry['name']}, whose action {_TITLES[loader]} rewrites, but it was "
                f"packed without what the rewrite needs to know. Pack the dataset again, by itself. {_WAY_OUT}"
            )


def with_rewrites(data: View, keys: Iterable[str]) -> View:
    """Return a view that has the rewritten actions among `keys`, and only the steps that their loader keeps."""
    wanted = set(keys)
    for loader, key in FIELDS.items():
        if key in wanted and key not in data.source.columns:
            if (rewrite := rewrite_of(data, loader)) is None:
                raise ValueError(
                    f"{key!r} is the action that {_TITLES[loader]} makes of a dataset that it knows, and {data.path} "
                    "is not known to be one. Use the dataset as it was published, or a pack or conversion of it."
                )
            data = apply_edit(data, rewrite)
    return data


def nearest_kept(one_episode: View, keys: Collection[str], step: int) -> int:
    """Find the number that a stored step has in `with_rewrites`, or that of its neighbour if it is left out."""
    for loader, key in FIELDS.items():
        if key in keys and 0 <= step < len(one_episode[0]) and (rewrite := rewrite_of(one_episode, loader)):
            return min(max(0, step - rewrite.skip) // rewrite.every, len(with_rewrites(one_episode, keys)[0]) - 1)
    return step


def _rewrite_for_recorder(name: str | None, loader: str) -> Rewrite | None:
    for entry in entries_with_rewrites() if name else ():
        ways = entry["rewrite"]
        if entry.get("name") == name and (way := ways.get(loader, ways.get("both"))):
            stored = tuple(tuple(entry.get(role, ())) for role in _ROLES)
            return Rewrite(loader, stored, **{**way, "grippers": tuple(way.get("grippers", Rewrite.grippers))})
    return None


@dataclass(frozen=True)
class _Part:
    """Some dimensions of the action. `make` takes an episode's values of `columns`, side by side."""

    columns: list[Column]
    width: int
    make: Callable[[np.ndarray], np.ndarray]
    needs_next_step: bool = False


class _SideBySide(Column):
    """The parts as one vector of float32. It is read an episode at a time, by `rewrite_episodes`."""

    def __init__(self, source: Source, parts: list[_Part]) -> None:
        self._parts, width = parts, sum(part.width for part in parts)
        field = Field((width,), np.dtype(np.float32), dimensions=_dimensions(source, width))
        super().__init__(field, starts_of(source.lengths))

    def prepare(self) -> None:
        for part in self._parts:
            for column in part.columns:
                column.prepare()
                for episode, gap in column.gaps.items():
                    own = Gap(max(0, gap.first_step - part.needs_next_step), gap.reason)
                    self.gaps[episode] = min(own, self.gaps.get(episode, own))

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Read `rows`, which must be all the readable rows of one episode, in order."""
        episode, made = self.locate(rows[:1])[0].item(), []
        for part in self._parts:
            steps = min(len(rows) + part.needs_next_step, self.starts[episode + 1] - self.starts[episode])
            values = [np.empty((steps, *column.field.shape), column.field.dtype) for column in part.columns]
            for column, own in zip(part.columns, values, strict=True):
                column.read(column.starts[episode] + np.arange(steps), own)
            flat = [np.empty((steps, 0)), *(own.reshape(steps, -1) for own in values)]
            made.append(part.make(np.concatenate(flat, axis=1).astype(np.float32))[: len(rows)])
        out[...] = np.concatenate(made, axis=1)


def _dimensions(source: Source, width: int) -> Dimensions | None:
    """An action of another width than a hand's keeps its joints, and only its gripper's convention may change."""
    if width == len(_HAND):
        return _HAND
    stored = [one for key in source.meaning.roles.action for one in source.columns[key].field.dimensions or ()]
    return tuple(one._replace(closed=None, open=None) for one in stored) if len(stored) == width else None


def _with_steps(source: Source, first: int, last: int, every: int) -> Source:
    if (first, last, every) == (0, 0, 1):
        return source
    # An episode outside the selection may be too short to lose any.
    steps = [np.arange(first, n - last, every) if n > first + last else np.arange(n) for n in source.lengths.tolist()]
    lengths = np.array(list(map(len, steps)), np.int64)
    kept = KeptSteps(source.lengths, np.zeros_like(lengths), source.lengths, lengths, np.concatenate(steps))
    columns = {key: keep_steps(column, kept) for key, column in source.columns.items()}
    return replace(source, lengths=lengths, columns=columns, fps=source.fps and source.fps / every)
