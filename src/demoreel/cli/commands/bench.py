"""`demoreel bench`."""

import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from demoreel.cli.arguments import DatasetArgument, JsonFlag, parse_size
from demoreel.cli.output import jsonable, note, progress, shape_text, show, show_json, show_table
from demoreel.errors import DataError, DataWarning, byte_size, counted

if TYPE_CHECKING:
    from demoreel.dataset.dataset import Dataset
    from demoreel.sampling.window import Window
    from demoreel.tools.bench import Speed

_PROFILE_SHARE = 0.3
_BAR_WIDTH = 24


def bench(
    path: DatasetArgument,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="KEY", help="Load this; may be repeated. Default: cameras, state, action."),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(metavar="HxW", help="Resize frames, or keep them 'stored'. Default: large ones to 224x224."),
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use this saved recipe's windows and transforms instead.")
    ] = None,
    batch_size: Annotated[int, typer.Option(metavar="N", help="Samples in a batch.")] = 64,
    threads: Annotated[int | None, typer.Option(metavar="N", help="Loader threads. Default: one per core.")] = None,
    seconds: Annotated[float, typer.Option(metavar="NUMBER", help="How long to measure.")] = 3.0,
    as_json: JsonFlag = False,
) -> None:
    """Measure this machine's samples per second.

    Loads shuffled batches with two steps of each camera and eight of each action, then says where the time goes.
    """
    from demoreel.sampling.recipe import Recipe
    from demoreel.sampling.samples import Samples
    from demoreel.tools.bench import measure_speed, measure_stages

    if recipe is not None and (fields or size):
        raise ValueError("A recipe has its own fields and sizes. Give --recipe without --field and --size.")
    saved = None if recipe is None else Recipe.load(recipe)
    start = time.perf_counter()
    data = path.open()
    windows = _windows(data, fields, size) if saved is None else saved.windows
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # of mixed splits, which matter only to training
        samples = Samples(_whole_part(data, windows), windows if saved is None else saved)
    open_seconds = time.perf_counter() - start
    with progress("Loading", seconds * (1 + _PROFILE_SHARE)) as advance:
        speed = measure_speed(samples, batch_size, threads, seconds, advance)
        stages = measure_stages(samples, batch_size, seconds * _PROFILE_SHARE)
    if as_json:
        loaded = {name: window._to_json() for name, window in windows.items()}
        show_json({**jsonable(speed), "open_seconds": open_seconds, "seconds_per_sample": stages, "windows": loaded})
    else:
        _show_speed(speed, open_seconds)
        _show_windows(data, windows)
        _show_stages(stages)


def _windows(data: "Dataset", fields: list[str] | None, size: str | None) -> "dict[str, Window]":
    from demoreel.sampling.window import Window
    from demoreel.tools.starter import starter_fields, starter_windows

    windows = starter_windows(data, list(dict.fromkeys(fields or starter_fields(data))))
    if size is not None:
        new_size = None if size == "stored" else parse_size(size)
        frames = {name: window for name, window in windows.items() if data.fields[window.field]._is_picture}
        if not frames:
            note("warning: --size changes nothing, as none of these fields holds frames.")
        windows |= {name: Window(window.field, window.offsets, size=new_size) for name, window in frames.items()}
    return windows


def _whole_part(data: "Dataset", windows: "Mapping[str, Window]") -> "Dataset":
    from demoreel.tools.starter import whole_episodes

    keys = [window.field for window in windows.values()]
    whole = whole_episodes(data, keys)
    if not whole:
        raise DataError(f"No episode of {data.path} has all of {', '.join(keys)}. Choose others with --field.")
    if len(whole) < len(data):
        note(f"warning: Left out {counted(len(data) - len(whole), 'episode')} where these fields are incomplete.")
    return data.select(whole)


def _show_speed(speed: "Speed", open_seconds: float) -> None:
    show(f"{speed.samples_per_second:,.0f} samples per second ({byte_size(speed.bytes_per_second)}/s)", "bold")
    show(f"  shuffled batches of {speed.batch_size:,} on {counted(speed.threads, 'thread')}, for {speed.seconds:.1f} s")
    show(f"  {open_seconds:.2f} s to open, then {speed.first_batch_seconds:.2f} s to the first batch")


def _show_windows(data: "Dataset", windows: "Mapping[str, Window]") -> None:
    rows = []
    for window in windows.values():
        resized = "" if window.size is None else f" to {shape_text(window.size)}"
        rows.append([window.field, window._slots.size, shape_text(data.fields[window.field].shape) + resized])
    show()
    show_table(["field", "steps", "shape"], rows, right=[1], indent=2)


def _show_stages(stages: dict[str, float]) -> None:
    if not (total := sum(stages.values())):  # no timer, or too short a run for a single look
        return
    rows = [
        [stage, f"{spent * 1e6:,.1f}", f"{spent / total:.0%}", "#" * round(_BAR_WIDTH * spent / total)]
        for stage, spent in stages.items()
    ]
    show()
    show("Where the time goes, estimated on one thread", "bold")
    show_table(["stage", "us/sample", "share", ""], rows, right=[1, 2], indent=2)
