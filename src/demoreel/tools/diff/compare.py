"""`demoreel.diff`."""

import math
import operator
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from demoreel.dataset.dataset import Dataset
from demoreel.errors import counted
from demoreel.formats import opening
from demoreel.runtime.threads import map_files, usable_cores
from demoreel.tools.diff.episodes import paired_by_source
from demoreel.tools.diff.fields import Matching, as_converted, matching
from demoreel.tools.diff.values import MOST_LISTED, Difference, Pair, Tally, psnr_of

FRAMES = 256
MIN_PSNR = 25.0
_FRAMES_FOR_EACH_MOTION = 4  # each look at motion reads nine frames


@dataclass(frozen=True)
class FieldComparison:
    """How one field of the first dataset compared with its match in the second.

    Attributes:
        other: The key of the field in the second dataset.
        compared: How many steps were compared.
        differing: How many of them differ.
        unreadable: How many steps could be read in neither dataset.
        resized: Whether the first dataset's frames were resized to the second's.
    """

    other: str
    compared: int
    differing: int
    unreadable: int
    resized: bool


@dataclass(frozen=True)
class Comparison:
    """What `demoreel.diff` found. Fields and episodes go by their keys and ids in `a`.

    Attributes:
        differences: One for each field and episode, at its first step that differs; the first 100 for each field.
        psnr: For each colour field, over the frames compared, in dB. Infinite if they are identical.
        fields: What was compared.
        ignored: Fields that a format derives, such as `frame_index`, and that were not compared.
        reordered: Episodes were paired by the `source_episode` in their metadata, and not by position.
    """

    differences: list[Difference]
    psnr: dict[str, float]
    fields: dict[str, FieldComparison]
    ignored: list[str]
    reordered: bool = False

    @property
    def same(self) -> bool:
        """Whether no difference was found."""
        return not self.differences


def diff(
    a: Dataset | str | os.PathLike[str],
    b: Dataset | str | os.PathLike[str],
    *,
    fields: Mapping[str, str] | None = None,
    frames: int | None = FRAMES,
    min_psnr: float = MIN_PSNR,
    seed: int = 0,
) -> Comparison:
    """Compare two datasets, episode by episode, in bounded memory.

    Numbers and text must be equal at every step, in whatever dtype; NaN equals NaN. Of the frames compared, depth and
    labels must be equal, and colour close and in step. Ids, splits and metadata are not compared. Episodes are paired
    by position, unless a conversion has recorded that it changed their order.

    Args:
        a: The first dataset, or its path.
        b: The dataset to compare it with, or its path.
        fields: Compare only these keys of `a`, each with this key of `b`. With none, all are matched by name, and then
            by the names that formats usually give them.
        frames: How many frames of each camera to compare, spread over the dataset. None compares all.
        min_psnr: A colour frame differs if its PSNR is lower, in dB.
        seed: Chooses the frames.

    Returns:
        What differs, and what was compared.

    Raises:
        DataError: If a path does not open, or a key in `fields` does not exist.

    Examples:
        >>> found = dr.diff("demos.hdf5", "broken.hdf5")
        >>> found.same, [(one.field, one.episode, one.step) for one in found.differences]
        (False, [('action', 'demo_1', 5)])
    """
    if frames is not None and operator.index(frames) < 1:
        raise ValueError(f"frames must be at least 1, not {frames}.")
    if not min_psnr >= 0:
        raise ValueError(f"min_psnr must be 0 or more, not {min_psnr}.")
    a, b = (data if isinstance(data, Dataset) else opening.open(data) for data in (a, b))
    if fields is None:
        a, b = as_converted(a, b), as_converted(b, a)
    compare = partial(compare_in_order, fields=fields, frames=frames, min_psnr=min_psnr, seed=seed, motion=True)
    if (paired := paired_by_source(a, b)) is None:
        return compare(a, b)
    found = compare(*paired)
    # A format that holds no metadata numbers its episodes anew, and those ids can pass for the recorded ones.
    if not found.same and np.array_equal(a._lengths, b._lengths) and (by_position := compare(a, b)).same:
        return by_position
    return replace(found, reordered=True)


def compare_in_order(
    a: Dataset,
    b: Dataset,
    *,
    fields: Mapping[str, str] | None,
    frames: int | None,
    min_psnr: float,
    seed: int = 0,
    motion: bool = False,
) -> Comparison:
    """`diff`, with episodes paired by position."""
    matched, count = matching(a, b, fields), min(len(a), len(b))
    aligned = np.flatnonzero(a._lengths[:count] == b._lengths[:count])
    pairs = [Pair(a, b, key, other, aligned, min_psnr) for key, other in matched.pairs.items()]
    jobs = [(pair, places) for pair in pairs for places in pair.shares(frames, seed)]
    tallies = {pair.key: Tally() for pair in pairs}
    done = map_files(lambda job: job[0].compare(job[1]), jobs, "Comparing", usable_cores())
    for (pair, _), tally in zip(jobs, done, strict=True):
        tallies[pair.key].add(tally)
    differences = [*_of_episodes(a, b), *_of_lone_fields(matched)]
    for pair in pairs:
        tally = tallies[pair.key]
        if motion and tally.error:
            pair.compare_motion(frames and math.ceil(frames / _FRAMES_FOR_EACH_MOTION), tally)
        differences += [*pair.layout_differences(), *(tally.first[position] for position in sorted(tally.first))]
    return Comparison(
        differences,
        {key: psnr_of(tally.error / tally.measured) for key, tally in tallies.items() if tally.measured},
        {pair.key: _summary(pair, tallies[pair.key]) for pair in pairs},
        matched.ignored,
    )


def _summary(pair: Pair, tally: Tally) -> FieldComparison:
    return FieldComparison(pair.other, tally.compared, tally.differing, tally.unreadable, pair.is_resized)


def _of_episodes(a: Dataset, b: Dataset) -> Iterator[Difference]:
    if len(a) != len(b):
        yield Difference("episodes", f"The first has {counted(len(a), 'episode')}, and the second {len(b):,}.")
    if a.fps and b.fps and not math.isclose(a.fps, b.fps, rel_tol=1e-6):
        yield Difference("fps", f"The first has {a.fps:g} steps per second, and the second {b.fps:g}.")
    count = min(len(a), len(b))
    for position in np.flatnonzero(a._lengths[:count] != b._lengths[:count])[:MOST_LISTED].tolist():
        ours, theirs = a[position], b[position]
        message = f"It has {counted(len(ours), 'step')} against {len(theirs):,}, so its values were not compared."
        yield Difference("length", message, episode=ours.id)


def _of_lone_fields(matched: Matching) -> Iterator[Difference]:
    for side, keys in (("first", matched.only_a), ("second", matched.only_b)):
        yield from (Difference("field", f"Only the {side} has it.", key) for key in keys)
