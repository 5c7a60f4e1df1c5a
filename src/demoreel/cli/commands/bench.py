"""`demoreel bench`."""

import shlex
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from demoreel.cli.arguments import DatasetArgument, JsonFlag, parse_size
from demoreel.cli.output import jsonable, note, shape_text, show, show_json, show_table
from demoreel.errors import DataError, byte_size, counted
from demoreel.runtime.progress import progress_bar
from demoreel.storage.locations import Location

if TYPE_CHECKING:
    from demoreel.dataset.view import View
    from demoreel.sampling.samples import Samples
    from demoreel.tools.bench import PackTrial, PoolTrial, Speed

_PROFILE_SHARE = 0.3
_TRIAL_SHARE = 0.5
_BAR_WIDTH = 24
Trial = TypeVar("Trial")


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

    Loads two steps of each camera and eight of each action. Says where the time goes, and what a pool or a pack
    would gain.
    """
    from demoreel.sampling.recipe import Recipe
    from demoreel.sampling.window import window_to_json
    from demoreel.tools.bench import (
        complete_samples,
        could_gain,
        default_windows,
        measure_speed,
        measure_stages,
        try_pack,
        try_pool,
    )

    if recipe is not None and (fields or size):
        raise ValueError("A recipe has its own fields and sizes. Give --recipe without --field and --size.")
    saved = None if recipe is None else Recipe.load(recipe)
    start = time.perf_counter()
    data = path.open()
    new_size = size if size == "stored" else parse_size(size)
    windows = default_windows(data, fields or (), new_size) if saved is None else dict(saved.windows)
    samples = complete_samples(data, saved or windows)
    open_seconds = time.perf_counter() - start
    trial_seconds = seconds * _TRIAL_SHARE if could_gain(samples) else 0
    with progress_bar("Loading", seconds * (1 + _PROFILE_SHARE) + trial_seconds) as advance:
        speed = measure_speed(samples, batch_size, threads, seconds, advance)
        stages = measure_stages(samples, batch_size, seconds * _PROFILE_SHARE)
        advance(seconds * _PROFILE_SHARE)
        pool = _attempt("a pool", partial(try_pool, samples, speed, seconds * _TRIAL_SHARE))
        trial = _attempt("a pack", partial(try_pack, samples, speed, trial_seconds, advance)) if trial_seconds else None
    gain = None if trial is None else _gain(trial, path, data)
    if as_json:
        loaded = {name: window_to_json(window) for name, window in windows.items()}
        more = {"open_seconds": open_seconds, "seconds_per_sample": stages, "windows": loaded, "pack": gain}
        show_json({**jsonable(speed), **more, "pool": jsonable(pool)})
    else:
        _show_speed(speed, open_seconds)
        _show_windows(samples)
        _show_stages(stages)
        if pool is not None:
            _show_pool(pool)
        if gain is not None:
            _show_gain(gain)


def _attempt(what: str, trial: Callable[[], Trial]) -> Trial | None:
    try:
        return trial()
    except (DataError, OSError, ValueError) as error:  # what has been measured still holds
        note(f"warning: What {what} would gain was not measured. {error}")
        return None


def _gain(trial: "PackTrial", path: DatasetArgument, data: "View") -> dict[str, Any]:
    words = ["demoreel", "pack", path.path, _pack_path(data.path)]
    words += path.flags()
    words += [] if trial.size is None else ["--size", shape_text(trial.size)]
    words += [word for field in trial.fields for word in ("--field", field)]
    return {
        "samples_per_second": trial.samples_per_second,
        "speed_up": trial.speed_up,
        "steps_tried": trial.steps,
        "bytes": trial.bytes_per_step * int(data.lengths.sum()),
        "command": shlex.join(words),
    }


def _pack_path(source: Location) -> str:
    """Suggest a place for the pack: in the working folder, or beside the source if that would be inside it."""
    name = f"{source.stem if source.is_file() else source.name}.reel"
    return str(source.parent / name) if Path.cwd().is_relative_to(str(source.resolve())) else name


def _show_speed(speed: "Speed", open_seconds: float) -> None:
    show(f"{speed.samples_per_second:,.0f} samples per second ({byte_size(speed.bytes_per_second)}/s)", "bold")
    show(f"  shuffled batches of {speed.batch_size:,} on {counted(speed.threads, 'thread')}, for {speed.seconds:.1f} s")
    show(f"  {open_seconds:.2f} s to open, then {speed.first_batch_seconds:.2f} s to the first batch")


def _show_windows(samples: "Samples") -> None:
    from demoreel.sampling.batches import reader_of
    from demoreel.sampling.window import slots_of

    rows, fields = [], reader_of(samples).recipe.fields
    for window in samples.recipe.windows.values():
        resized = "" if window.size is None else f" to {shape_text(window.size)}"
        rows.append([window.field, slots_of(window).size, shape_text(fields[window.field].shape) + resized])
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


def _show_pool(pool: "PoolTrial") -> None:
    show()
    show(f"With a pool: {pool.samples_per_second:,.0f} samples per second, {pool.speed_up:.1f}x", "bold")
    show(f"  measured on one epoch of the first {counted(pool.steps_tried, 'step')}; it needs no disk:")
    show('  dr.Loader(samples, pool="2GB")')


def _show_gain(gain: dict[str, Any]) -> None:
    show()
    show(f"From a raw pack: {gain['samples_per_second']:,.0f} samples per second, {gain['speed_up']:.1f}x", "bold")
    show(f"  measured on a temporary pack of {counted(gain['steps_tried'], 'step')}, which fits in memory")
    show(f"  the whole pack needs about {byte_size(gain['bytes'])} of disk:")
    show(f"  {gain['command']}")
