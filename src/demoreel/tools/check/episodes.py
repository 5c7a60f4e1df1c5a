"""Episodes as wholes: copies, splits that overlap, odd lengths and missing instructions."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np

from demoreel.dataset.episode import EpisodeView
from demoreel.dataset.field import TASK
from demoreel.dataset.guesses import Hint
from demoreel.errors import UNREADABLE, Problem, counted
from demoreel.sampling.splits import TRAINING, VALIDATION
from demoreel.tools.check.subject import Subject

_UNUSUAL_PAST = 3  # times the median length, or its reciprocal
_FEWEST_TO_COMPARE = 5


def duplicates(subject: Subject) -> Iterator[Problem]:
    ids, sides = subject.source.ids, _sides(subject)
    for training, validation, trained, held_out in sides:
        for episode in sorted(trained & held_out):
            text = f"It is in both the splits {training!r} and {validation!r}."
            yield Problem(text, "split-leak", episode=ids[episode], splits=[training, validation])
    for group in _copies(subject):
        originals = [
            (training, validation, held_out, min(trained & {*group}, default=None))
            for training, validation, trained, held_out in sides
        ]
        for episode in group:
            leak = next((one for one in originals if episode in one[2] and one[3] not in (None, episode)), None)
            if leak:
                other = ids[leak[3] or 0]
                text = f"It is in the split {leak[1]!r}, and is a copy of episode {other} in {leak[0]!r}."
                yield Problem(text, "split-leak", episode=ids[episode], copy_of=other, splits=leak[:2])
            elif episode != group[0]:
                text = f"Its actions and states are those of episode {ids[group[0]]}, value for value."
                yield Problem(text, "duplicate-episode", episode=ids[episode], copy_of=ids[group[0]])


def _sides(subject: Subject) -> list[tuple[str, str, set[int], set[int]]]:
    """Each training split with its own validation split, and the episodes of both.

    robomimic draws `20_percent_valid` apart from `train`, so only names that are otherwise alike make a pair.
    """
    splits = subject.source.splits
    return [
        (training, validation, set(splits[training].tolist()), set(splits[validation].tolist()))
        for training in splits
        for validation in splits
        if TRAINING.search(training.lower())
        and VALIDATION.search(validation.lower())
        and TRAINING.sub("", training.lower()) == VALIDATION.sub("", validation.lower())
    ]


def _copies(subject: Subject) -> Iterator[list[int]]:
    """Groups of episodes that move, and are alike in every signal and in a frame of each camera that is no video."""
    digests: dict[int, bytes] = defaultdict(bytes)
    moving: set[int] = set()
    for key in subject.signals:
        for block in subject.blocks(key):
            changes = block.follows & (np.nan_to_num(np.diff(block.numbers, axis=0)) != 0).any(axis=1)
            moving.update(np.unique(block.episodes[1:][changes]).tolist())
            for start, stop in pairwise(block.edges.tolist()):
                episode = block.episodes.item(start)
                digests[episode] = _digest(digests[episode] + block.values[start:stop].tobytes())
    by_numbers: dict[bytes, list[int]] = defaultdict(list)
    for episode in sorted(moving):
        by_numbers[digests[episode]].append(episode)
    for group in by_numbers.values():
        by_frames: dict[bytes, list[int]] = defaultdict(list)
        for episode in group if len(group) > 1 else []:
            by_frames[_middle_frames(subject, episode)].append(episode)
        yield from (alike for alike in by_frames.values() if len(alike) > 1)


def _middle_frames(subject: Subject, number: int) -> bytes:
    """A motion that is rendered again in another scene is no copy."""
    episode, found = EpisodeView(subject.source, number), b""
    for key, column in subject.source.columns.items():
        if column.field.kind == "image" and not column.is_video:
            with suppress(*UNREADABLE, ImportError):
                found = _digest(found + episode[key][len(episode) // 2].tobytes())
    return found


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def unusual_lengths(subject: Subject) -> Iterator[Problem]:
    lengths = subject.source.lengths[subject.episodes]
    if len(lengths) < _FEWEST_TO_COMPARE:
        return
    usual = float(np.median(lengths))
    for at in np.flatnonzero((lengths * _UNUSUAL_PAST < usual) | (lengths > _UNUSUAL_PAST * usual)).tolist():
        text = f"It has {counted(lengths.item(at), 'step')}, and the median is {usual:,.0f}."
        yield Problem(
            text, "unusual-length", episode=subject.source.ids[subject.episodes[at]], steps=lengths[at], usual=usual
        )


def empty_tasks(subject: Subject) -> Iterator[Problem]:
    """A dataset with no place for task text has none to lose."""
    empty, worded = [], 0
    for block in subject.blocks(TASK):
        texts = block.values[:, 0]
        for start, stop in pairwise(block.edges.tolist()):
            if any(text.strip() for text in dict.fromkeys(texts[start:stop])):
                worded += 1
            else:
                empty.append(subject.source.ids[block.episodes[start]])
    if worded:
        yield from (
            Problem("It has no task text, and others do.", "empty-task", episode=one, field=TASK) for one in empty
        )
    elif empty and any(map(Hint.TASK.search, subject.source.columns)):
        yield Problem("The task text of every episode is empty.", "empty-task", field=TASK)
