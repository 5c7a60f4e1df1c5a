"""Fields of numbers that stand for texts, such as `task_index` beside `task`.

The two are paired by their names, so a pair stays one in a pack and in any other format.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, count

import numpy as np

from demoreel.dataset.blocks import Block, blocks_of
from demoreel.dataset.column import ChangedColumn, Column, read_values, runs
from demoreel.dataset.derived_columns import ChangedEpisodes
from demoreel.dataset.field import TEXT_FIELD, Field
from demoreel.runtime.threads import Once


def text_key(key: str, field: Field) -> str | None:
    """The key of the text that this field's numbers would stand for, or None if it cannot be such a field."""
    if field.dtype.kind not in "iu" or math.prod(field.shape) != 1 or key in ("episode_index", "frame_index"):
        return None
    if key.startswith("annotation."):  # GR00T's
        return f"{key}.text"
    return key.removesuffix("_index") if key.endswith("_index") else None


def numbered_texts(fields: Mapping[str, Field]) -> dict[str, str]:
    """For each field of numbers whose text is a field too, the key of that text."""
    keys = {key: text_key(key, field) for key, field in fields.items()}
    return {key: text for key, text in keys.items() if text and fields.get(text) == TEXT_FIELD}


def texts_by_number(numbers: Column, texts: Column) -> dict[int, str] | None:
    """Find the text that each number stands for, or None if one has several, as a step counter would."""
    found: dict[int, str] = {}
    return found if all(found.setdefault(number, text) == text for number, text in _pairs(numbers, texts)) else None


def _pairs(numbers: Column, texts: Column) -> Iterator[tuple[int, str]]:
    for block in blocks_of(texts, np.arange(len(texts.starts) - 1)):
        if isinstance(block, Block):
            for own in blocks_of(numbers, block.episodes[block.edges[:-1]]):
                if isinstance(own, Block):
                    words = read_values(texts, texts.starts[own.episodes] + own.steps)
                    yield from ((own.values.item(at), words[at]) for at, _ in runs(own.values[:, 0], words))


def follow_texts(numbers: Column, before: Column, after: Column, new: Mapping[int, Sequence[str]]) -> Column:
    """Keep a field such as `task_index` true: where its text has changed, it holds the number of the new text.

    `new` has the texts that each changed episode was given.
    """
    if not (texts := texts_by_number(numbers, before)):
        return numbers
    number_of, unused = {text: number for number, text in texts.items() if number >= 0}, count(max(*texts, -1) + 1)
    number_of |= {text: next(unused) for text in dict.fromkeys(chain(*new.values())) if text not in number_of}

    def set_numbers(rows: np.ndarray, values: np.ndarray) -> None:
        now = read_values(after, rows)
        is_changed = read_values(before, rows) != now
        for text in set(now[is_changed].tolist()):
            values[is_changed & (now == text)] = number_of[text]

    return ChangedEpisodes(numbers, dict.fromkeys(new, set_numbers))


def renumber(numbers: Sequence[Column], texts: Sequence[Column]) -> list[Column]:
    """Change the numbers of a merge's parts so that each means one text throughout. The first part keeps its own."""
    changes = Once(partial(_new_numbers, numbers, texts))

    def change(part: int, values: np.ndarray) -> np.ndarray:
        distinct, positions = np.unique(values, return_inverse=True)
        new = [changes()[part].get(number, number) for number in distinct.tolist()]
        return np.array(new, values.dtype)[positions].reshape(values.shape)

    return [ChangedColumn(column, partial(change, part)) if part else column for part, column in enumerate(numbers)]


def _new_numbers(numbers: Sequence[Column], texts: Sequence[Column]) -> list[dict[int, int]]:
    """Choose each part's new value for each of its numbers. A negative one stands for no text, and stays."""
    lists = [texts_by_number(*pair) or {} for pair in zip(numbers, texts, strict=True)]
    meant, changes = dict(lists[0]), [dict[int, int]()]
    number_of = {text: number for number, text in meant.items()}
    unused = max((number for own in lists for number in own), default=0) + 1
    for own in lists[1:]:
        changes.append({})
        for number, text in sorted(own.items()):
            if number >= 0 and meant.get(number) != text:
                new = changes[-1][number] = number_of.setdefault(text, unused if number in meant else number)
                meant[new], unused = text, max(unused, new + 1)
    return changes
