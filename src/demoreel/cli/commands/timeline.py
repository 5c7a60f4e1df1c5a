"""`demoreel timeline`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from demoreel.cli.arguments import DatasetArgument, JsonFlag
from demoreel.cli.output import note, plain, show_json
from demoreel.errors import counted

if TYPE_CHECKING:
    from demoreel.tools.timeline import EpisodeTimeline


def timeline(
    path: DatasetArgument,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", "-f", metavar="KEY", help="Watch this field, or one element as KEY[6]. Repeatable."),
    ] = None,
    episodes: Annotated[
        list[str] | None,
        typer.Option("--episode", "-e", metavar="ID", help="Only this episode: its id or number. Repeatable."),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option("--timestep", "--step", "-t", metavar="STEP", help="Unfold around this stored step number."),
    ] = None,
    window: Annotated[int, typer.Option("--window", "-w", metavar="N", help="How many steps on either side.")] = 10,
    tolerance: Annotated[
        float, typer.Option("--tolerance", metavar="NUMBER", help="Ignore changes of a number up to this size.")
    ] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Show where values change, with identical steps folded.

    On RoboMME it watches choice_action, is_subgoal_boundary, is_video_demo and waypoint_action. Elsewhere it watches
    the discrete fields: flags, text and gripper state. A * marks each value that has changed.
    """
    from demoreel.tools.timeline import timeline as fold

    found = fold(
        path.open(), fields=fields or (), episodes=episodes or (), tolerance=tolerance, around=step, window=window
    )
    if as_json:
        show_json(found)
        return
    for message in found.notes:
        note(f"note: {message}")
    width = max(len(plain(label)) for label in found.fields)
    for episode in found.episodes:
        print("\n".join(map(plain, _lines(episode, width))))


def _lines(episode: "EpisodeTimeline", width: int) -> Iterator[str]:
    yield f"{episode.id}  ({counted(episode.steps, 'step')})"
    for run in episode.runs:
        yield f"  step {run.start}"
        for label, value in run.values.items():
            mark = "*" if run.position and label in run.changed else " "
            yield f"  {mark} {plain(label):<{width}}  {_text(value)}"
        if run.steps > 1:
            yield f"  ... {counted(run.steps - 1, 'identical step')} folded, up to step {run.stop - 1}"


def _text(value: Any) -> str:
    """Write a value in full, so that two values that differ never look alike."""
    if value is None:
        return "absent"
    if isinstance(value, str):
        return f"'{value}'"
    return f"[{', '.join(map(_text, value))}]" if value.ndim else str(value)
