"""`demoreel rank`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from demoreel.cli.arguments import DatasetArgument, JsonFlag, RayFlag, keywords_as_flags, running_on
from demoreel.cli.output import note, show, show_json, show_table
from demoreel.errors import counted

if TYPE_CHECKING:
    from demoreel.tools.rank.results import RankedEpisode, RankResult, Reason

_MOST_EPISODES, _MOST_REASONS = 20, 3


def rank(
    path: DatasetArgument,
    show_all: Annotated[bool, typer.Option("--all", help="Show every episode and reason, not just the worst.")] = False,
    marks: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Mark the suspects as dropped in this file. Verdicts that it has stay."),
    ] = None,
    min_score: Annotated[float, typer.Option(metavar="SCORE", help="The score that makes an episode a suspect.")] = 1.0,
    ray: RayFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List the episodes from the most suspect to the least, with reasons."""
    from demoreel.tools.rank import ranking
    from demoreel.viewer.marking import MarksFile

    with running_on(ray):
        data = path.open()
        marks_file = None if marks is None else MarksFile(data, marks)  # which refuses a bad one before the work
        result = ranking.rank(data)
    suspects = [episode.id for episode in result.suspects(min_score)]
    dropped = None if marks_file is None else marks_file.drop_undecided(data.select(sorted({*suspects} & {*data.ids})))
    if as_json:
        show_json({"path": data.path, "suspects": suspects, "episodes": result.episodes})
    else:
        _show_ranking(result, len(suspects), show_all)
    if dropped is not None:
        note(
            f"Marked {counted(dropped, 'episode')} as dropped in {marks}, which view, pack and convert take as --marks."
        )
    elif suspects and not as_json:
        show(
            "`demoreel view` plays them. To leave them out of pack or convert, add --marks FILE here and there.", "dim"
        )


def _show_ranking(result: "RankResult", suspects: int, show_all: bool) -> None:
    from demoreel.tools.check.report import path_shortener
    from demoreel.tools.survey.peers import FEWEST_TO_COMPARE

    show(str(result.data.path), "bold")
    shorten = path_shortener(result.data.path)
    shown = result.episodes if show_all else result.episodes[: min(suspects, _MOST_EPISODES)]
    rows = [[*row[:-1], shorten(row[-1])] for episode in shown for row in _rows(episode, show_all)]
    if rows:
        show()
        show_table(["episode", "score", "steps", "reason"], rows, right=[1])
    if suspects > len(shown):
        show(f"and {suspects - len(shown):,} more (--all lists them)")
    show()
    show(f"{counted(suspects, 'suspect')} in {counted(len(result.episodes), 'episode')}.", "bold")
    if len(result.data) < FEWEST_TO_COMPARE:
        show(f"It takes {FEWEST_TO_COMPARE} episodes to compare them, so only plain faults were looked for.", "dim")


def _rows(episode: "RankedEpisode", show_all: bool) -> list[list[str]]:
    reasons = episode.reasons[: None if show_all else _MOST_REASONS]
    rows = [["", "", _steps(reason), keywords_as_flags(reason.text)] for reason in reasons] or [["", "", "", ""]]
    if len(reasons) < len(episode.reasons):
        rows.append(["", "", "", f"and {len(episode.reasons) - len(reasons)} more"])
    rows[0][:2] = episode.id, f"{int(episode.score * 10) / 10:.1f}"  # rounded down, so that 1.0 is a suspect
    return rows


def _steps(reason: "Reason") -> str:
    if reason.step is None:
        return ""
    return str(reason.step) if reason.stop in (None, reason.step + 1) else f"{reason.step}-{(reason.stop or 0) - 1}"
