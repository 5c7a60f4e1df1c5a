"""Edits that change fields: their names, their text and the way their frames lie."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from demoreel.dataset.colour_order import has_colour, request_order
from demoreel.dataset.column import ChangedColumn, Column
from demoreel.dataset.derived_columns import FLIPS, flipped
from demoreel.dataset.description import Description, described
from demoreel.dataset.edited_meta import reworded, without_statistics
from demoreel.dataset.field import TASK, TEXT
from demoreel.dataset.guesses import with_guesses
from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import DataError, Problem

Pairs = tuple[tuple[str, str], ...]
_EMBEDDING = re.compile(r"(lang(uage)?|instruction|task|text)_emb(ed(ding)?s?)?(_[0-9]+)?$")


@dataclass(frozen=True)
class Describe:
    description: Description

    def apply(self, data: View) -> Source:
        return with_guesses(described(data.source, self.description, "user"))


@dataclass(frozen=True)
class DropFields:
    keys: tuple[str, ...]

    def apply(self, data: View) -> Source:
        source = data.source
        for key in self.keys:
            _require_not_task(source, key)
        return replace(
            _with_columns(source, {key: column for key, column in source.columns.items() if key not in self.keys}),
            meaning=source.meaning.rekeyed(lambda key: None if key in self.keys else key),
            time_key=None if source.time_key in self.keys else source.time_key,
            unread={**source.unread, **dict.fromkeys(self.keys, "an edit dropped it")},
        )


@dataclass(frozen=True)
class RenameFields:
    pairs: Pairs

    def apply(self, data: View) -> Source:
        source, names = data.source, dict(self.pairs)
        for old, new in self.pairs:
            _require_not_task(source, old)
            if not new:
                raise ValueError(f"The new name of {old!r} is empty.")
        keys = [names.get(key, key) for key in source.columns]
        if taken := [key for key, count in Counter(keys).items() if count > 1]:
            raise ValueError(f"Two fields of {source.path} would be named {taken[0]!r}. Drop or rename the other.")
        columns = dict(zip(keys, source.columns.values(), strict=True))
        renamed = replace(
            _with_columns(source, columns, *(f"{old} was renamed {new}." for old, new in self.pairs)),
            meaning=source.meaning.rekeyed(lambda key: names.get(key, key)),
            time_key=source.time_key and names.get(source.time_key, source.time_key),
            unread={key: reason for key, reason in source.unread.items() if key not in columns},
            missing=[_with_renamed_field(line, names) for line in source.missing],
        )
        return with_guesses(renamed)  # a new name may tell a role that the old one did not


@dataclass(frozen=True)
class FixFrames:
    channel_orders: Pairs
    flips: Pairs

    def apply(self, data: View) -> Source:
        source, notes = data.source, []
        for key, order in self.channel_orders:
            field = data.fields[key]
            if order not in ("rgb", "bgr"):
                raise ValueError(f"The channel order of {key!r} must be 'rgb' or 'bgr', not {order!r}.")
            if not has_colour(field):
                raise ValueError(f"Only colour frames have a channel order, and {key!r} is {field.kind} {field.shape}.")
            source = request_order(source, key, order)
            if order == "bgr":
                notes.append(f"Red and blue of {key} were swapped.")
        columns = dict(source.columns)
        for key, flip in self.flips:
            if not data.fields[key].is_picture:
                raise ValueError(f"Only frames can be flipped, and {key!r} is {data.fields[key].kind}.")
            if flip not in FLIPS:
                raise ValueError(f"The flip of {key!r} must be 'vertical', 'horizontal' or 'both', not {flip!r}.")
            columns[key] = flipped(columns[key], flip)
            notes.append(f"{key} was flipped ({flip}).")
        return _with_columns(source, columns, *notes)


@dataclass(frozen=True)
class RewriteTasks:
    pairs: Pairs

    def apply(self, data: View) -> Source:
        """Formats repeat the text in fields and metadata of their own. An empty string there need not be the task."""
        source, texts = data.source, dict(self.pairs)
        elsewhere = {old: new for old, new in self.pairs if old}
        columns = {
            key: _reworded_column(column, texts if key == TASK else elsewhere)
            if column.field.kind == "text"
            else column
            for key, column in source.columns.items()
        }
        stale = [key for key, column in columns.items() if column.field.kind == "numeric" and _EMBEDDING.search(key)]
        return replace(
            source,
            columns={key: column for key, column in columns.items() if key not in stale},
            meaning=source.meaning.rekeyed(lambda key: None if key in stale else key),
            unread={**source.unread, **dict.fromkeys(stale, "it is an embedding of task text that was rewritten")},
            meta=lambda episode: reworded(source.meta(episode), elsewhere),
            notes=[*source.notes, Problem("Task text was rewritten.")],
        )


def _reworded_column(column: Column, texts: Mapping[str, str]) -> Column:
    return ChangedColumn(
        column, lambda old: np.array([texts.get(text, text) for text in old.flat], TEXT).reshape(old.shape)
    )


def task_texts(data: View) -> list[str]:
    """Each text that some readable step has."""
    column, texts = data.source.column(TASK), dict[str, None]()
    column.prepare()
    for episode in data:
        gap = column.gaps.get(episode.number)
        try:
            texts |= dict.fromkeys(episode[TASK][: None if gap is None else gap.first_step].tolist())
        except DataError as error:
            raise DataError(f"{error} Drop the episode before rewriting the tasks.") from error
    return list(texts)


def _with_renamed_field(problem: Problem, names: Mapping[str, str]) -> Problem:
    """So that `check` puts a reader's findings on the right field."""
    parts = problem.parts and [_with_renamed_field(part, names) for part in problem.parts]
    return problem.replace(field=problem.field and names.get(problem.field, problem.field), parts=parts)


def _require_not_task(source: Source, key: str) -> None:
    source.column(key)
    if key == TASK:
        raise ValueError(f"Every dataset has the field {TASK!r}. Its text can be rewritten, but it stays.")


def _with_columns(source: Source, columns: Mapping[str, Column], *notes: str) -> Source:
    return replace(
        source,
        columns=columns,
        meta=lambda episode: without_statistics(source.meta(episode)),
        notes=[*source.notes, *map(Problem, notes)],
    )
