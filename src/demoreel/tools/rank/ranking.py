"""Gather what `check` found and what the comparisons show into a score and reasons for each episode."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from demoreel.dataset.view import DatasetLike, view_of
from demoreel.errors import Problem
from demoreel.formats.opening import open as open_dataset
from demoreel.tools.check import damage
from demoreel.tools.check.checking import examine, result_of
from demoreel.tools.check.report import CheckResult, Finding
from demoreel.tools.rank.results import SUSPECT, RankedEpisode, RankResult, Reason
from demoreel.tools.survey.subject import Subject
from demoreel.tools.survey.surveying import Survey

_DAMAGED_SCORE = 100  # above any sum of comparisons, each of which is at most `_HIGHEST_SCORE`
_HIGHEST_SCORE = 20
# The warnings of `check` that make an episode suspect, apart from those that the comparisons give themselves.
_WARNING_SCORES = {
    "black-camera": 10,
    "frozen-camera": 8,
    "duplicate-episode": 10,
    "non-finite-value": 8,
    "jump": 2,
    "dropped-frames": 1.5,
    "empty-task": 1.5,
}
# A reason that more than this share of the episodes have counts for little, so that it does not bury the rare ones.
_COMMON_PAST, _COMMON_WEIGHT = 0.4, 0.02
_DROPPED_PAST = 0.01  # of an episode's steps. A real recorder loses a few.
_FURTHER_REASONS = 0.5  # their weight beside the strongest, since one fault often shows in several ways
# A reason is left out if the episode has another that explains it: a field in other units also lies elsewhere.
_EXPLAINS = {
    "other-units": {
        "odd-range",
        "offset",
        "shaky",
        "spike",
        "odd-start",
        "odd-end",
        "unfollowed-action",
        "mismatched-camera",
        "inconsistent-state",
        "near-duplicate",
    },
    "empty-action": {"odd-range", "stuck-dimension", "stuck-gripper", "frozen-values", "offset", "unfollowed-action"},
    "duplicate-episode": {"near-duplicate"},
    "offset": {"odd-start", "odd-end"},
    "jump": {"spike"},
    "turned-camera": {"odd-view", "mismatched-camera"},
    "swapped-camera": {"odd-view", "mismatched-camera", "recoloured-camera", "dark-camera", "bright-camera"},
    "recoloured-camera": {"odd-view"},
    "dark-camera": {"still-camera"},
    "frozen-camera": {"still-camera", "mismatched-camera"},
}


def rank(
    data: DatasetLike | str | os.PathLike[str],
    on_checked: Callable[[CheckResult], object] | None = None,
    **options: Any,
) -> RankResult:
    """Rank a dataset, or what `open` makes of a path with these keywords.

    `on_checked` is given the result of `check`, which comes first and whose measurements the ranking goes on from.
    """
    if isinstance(data, str | os.PathLike):
        data = open_dataset(data, **options)
    elif options:
        raise TypeError(f"This dataset is open already, so {', '.join(options)} must be given to open.")
    survey = Survey(view_of(data))
    checked = examine(survey, deep=False, checksums=False)
    if on_checked is not None:
        on_checked(checked)
    reasons: dict[str, list[Reason]] = {name: [] for name in survey.ids}
    with np.errstate(all="ignore"):  # the values may be anything
        in_frames = result_of(survey.subject, list(damage.other_frames(survey.subject, survey.glances)))
        for name, reason in _from_findings([*checked.findings, *in_frames.findings], survey.subject):
            reasons.setdefault(name, []).append(reason)
        highest = np.zeros(len(survey.ids))  # which orders the episodes that have no reason
        for evidence in survey.evidence() if survey.ids else ():
            scores = _bounded(np.nan_to_num(evidence.scores))
            if _is_common(int((scores >= SUSPECT).sum()), len(scores)):
                scores = np.minimum(scores, SUSPECT + _COMMON_WEIGHT * (scores - SUSPECT).clip(0))
            highest = np.maximum(highest, scores)
            for at in np.flatnonzero(scores >= SUSPECT).tolist():
                reasons[survey.ids[at]].append(_reason(evidence.explain(at), scores.item(at)))
    slight = dict(zip(survey.ids, highest.tolist(), strict=True))
    ranked = [_ranked(name, own, slight.get(name, 0)) for name, own in reasons.items()]
    return RankResult(survey.subject.data, sorted(ranked, key=lambda episode: -episode.score))


def _bounded(scores: np.ndarray) -> np.ndarray:
    """Keep the order of scores, and bring the large ones below `_HIGHEST_SCORE`."""
    room = _HIGHEST_SCORE - SUSPECT
    return np.where(scores > SUSPECT, _HIGHEST_SCORE - room**2 / (room + scores - SUSPECT), scores)


def _is_common(count: int, episodes: int) -> bool:
    return count > max(2, _COMMON_PAST * episodes)


def _from_findings(findings: list[Finding], subject: Subject) -> Iterator[tuple[str, Reason]]:
    """Yield an episode's id and a reason for each error, and for each warning that sets it apart from the rest."""
    counts, episodes = Counter((one.code, one.field) for one in findings), len(subject.episodes)
    everywhere = {(one.code, one.field) for one in findings if one.episode is None and one.code == "black-camera"}
    lengths = dict(zip(subject.source.ids, subject.source.lengths.tolist(), strict=True))
    trained_on = (*subject.data.roles.action, *subject.data.roles.state)

    def score_of(one: Finding, episode: str) -> float:
        count = counts[one.code, one.field]
        if one.severity == "error":
            return _DAMAGED_SCORE
        if _is_common(count, episodes) or (one.code, one.field) in everywhere:
            # What many have is how the data is, unless they are copies, or lack values that others have.
            has_holes = one.code == "non-finite-value" and one.field in trained_on and count < episodes
            return SUSPECT * (has_holes or one.code == "duplicate-episode")
        if one.code == "jump" and one.field not in trained_on:  # an object may well be knocked over
            return 0
        if one.code == "dropped-frames" and one.numbers.get("steps", math.inf) < _DROPPED_PAST * lengths[episode]:
            return 0
        return _WARNING_SCORES.get(one.code, 0)

    for one in findings:
        if one.episode is not None and (score := score_of(one, one.episode)):
            steps = one.numbers["steps"] if one.code == "frozen-camera" else 1
            text = f"In {one.field!r}: {one.text}" if one.field else one.text
            stop = None if one.step is None else one.step + steps
            yield one.episode, Reason(one.code, text, float(score), one.field, one.step, stop)


def _reason(problem: Problem, score: float) -> Reason:
    return Reason(str(problem.code), problem.text, score, problem.field, problem.step, problem.numbers.get("stop"))


def _ranked(name: str, reasons: list[Reason], slight: float) -> RankedEpisode:
    reasons = sorted(dict.fromkeys(reasons), key=lambda reason: -reason.score)
    first, *rest = [reason.score for reason in reasons] + [slight] * (slight < SUSPECT)
    is_damaged = first >= _DAMAGED_SCORE
    score = math.hypot(first, *(_FURTHER_REASONS * one for one in rest if not is_damaged or one < _DAMAGED_SCORE))
    explained = {code for reason in reasons for code in _EXPLAINS.get(reason.code, ())}
    kept: dict[tuple[str, str | None], Reason] = {}
    for reason in reasons:
        if reason.code not in explained:
            kept.setdefault((reason.code, reason.field), reason)
    return RankedEpisode(name, score, tuple(kept.values()))
