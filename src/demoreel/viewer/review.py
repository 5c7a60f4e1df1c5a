"""Put what `check` and `rank` found into the form that the pages show: short texts, and places to link to."""

import re
from typing import Any

from demoreel.dataset.outcomes import stated_outcomes
from demoreel.dataset.small_columns import is_small
from demoreel.dataset.view import View
from demoreel.errors import listing
from demoreel.tools.check.report import CheckResult, Finding, path_shortener
from demoreel.tools.rank.results import RankResult, Reason

_MOST_NAMED = 3
_UNBROKEN = ("frozen-camera",)  # codes whose number of "steps" follow one another


def describe_findings(data: View, report: CheckResult) -> dict[str, Any]:
    """Describe each finding, and say what the check has not looked at."""
    shorten, lengths = path_shortener(report.path), dict(zip(data.ids, data.lengths.tolist(), strict=True))
    findings = [
        {
            **{name: getattr(one, name) for name in ("code", "severity", "episode", "field", "cause", "remedy")},
            "text": shorten(one.text),
            "spans": _spans(one, lengths.get(one.episode or "")),
            "namesEpisode": _names_episode(one),
            "isShared": is_shared or one.episode is None,
        }
        for is_shared, group in [(False, report.findings), (True, report.shared_notes())]
        for one in group
        if "episode_ids" not in one.numbers  # its parts have the places to link to
    ]
    return {"findings": findings, "unchecked": _unchecked(data)}


def describe_ranking(data: View, result: RankResult) -> dict[str, Any]:
    """Describe each episode's place from the worst, its reasons, and its recorded success.

    Those that did not open are not counted.
    """
    shorten = path_shortener(data.path)
    successes = {name: one and one.success for name, one in zip(data.ids, stated_outcomes(data), strict=True)}

    def describe(reason: Reason) -> dict[str, Any]:
        spans = [] if reason.step is None else [{"step": reason.step, "stop": reason.stop}]
        return {"code": reason.code, "text": shorten(reason.text), "field": reason.field, "spans": spans}

    ranking = [
        {"episode": one.id, "place": place, "reasons": list(map(describe, one.reasons)), "success": successes[one.id]}
        for place, one in enumerate((one for one in result.episodes if one.id in successes), 1)
    ]
    return {"ranking": ranking, "count": len(ranking)}


def concerns(finding: dict[str, Any], episode: str) -> bool:
    """Tell whether a described finding is the episode's own, or is one of the whole dataset that covers it."""
    if finding["episode"] is not None:
        return bool(finding["episode"] == episode)
    return bool(finding["code"] != "empty-episode")  # which is of a file that no episode comes from


def _names_episode(finding: Finding) -> bool:
    """Tell whether a reader's sentence holds the episode's id itself. A bare number may be anything else."""
    if finding.episode is None:
        return False
    name = f"episode {finding.episode}" if finding.episode.isdigit() else finding.episode
    return bool(re.search(rf"(?:^|[\s/]){re.escape(name)}[:,.]?(?:\s|$)", finding.text))


def _spans(finding: Finding, length: int | None) -> list[dict[str, int | None]]:
    """List the steps concerned, each run as its first `step` and the `stop` after its last, if that is known."""
    numbers, step = finding.numbers, finding.step
    if step is None or length is None:
        return []
    if finding.code == "idle":  # it counts the steps that repeat the first, and those that lead up to the last
        ends = [(0, numbers["start"] + 1), (length - numbers["end"] - 1, length)]
        return [{"step": first, "stop": stop} for first, stop in dict.fromkeys(ends) if stop - first > 1]
    return [{"step": step, "stop": step + numbers["steps"] if finding.code in _UNBROKEN else numbers.get("stop")}]


def _unchecked(data: View) -> list[str]:
    large = {key: column for key, column in data.source.columns.items() if not is_small(column.field)}
    videos = [key for key, column in large.items() if column.is_video]
    sampled = [key for key in large if key not in videos]
    texts = [f"the video of {listing(videos, _MOST_NAMED)}"] if videos else []
    return texts + ([f"most steps of {listing(sampled, _MOST_NAMED)}"] if sampled else [])
