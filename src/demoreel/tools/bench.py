"""Measure this machine's samples per second, where the time goes, and what a pool or a pack would gain."""

import math
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.field import STEP, at_size
from demoreel.dataset.mapped_columns import keep_first_rows
from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import DataError, DataWarning, counted
from demoreel.formats import opening
from demoreel.loading.loader import Loader
from demoreel.loading.prefetch import default_threads
from demoreel.sampling.action_rewrites import FIELDS, with_rewrites
from demoreel.sampling.batches import reader_of
from demoreel.sampling.recipe import Recipe
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.storage.cache import clear_cache_below
from demoreel.tools.pack import choose_fields, pack
from demoreel.tools.starter import pool_pays, starter_fields, starter_windows, whole_episodes
from demoreel.transforms.schema import Batch

MAX_TRIAL_BYTES = 256_000_000
_MOST_REPEATS = 1000
_POOL_TRIAL_BYTES = 1_000_000_000  # of RGB frames as they are stored; video takes half of that in a pool
_FEWEST_POOL_STEPS = 500  # two of the longest usual stretches between key frames
STAGES = ("read", "decode", "resize", "transform", "assemble")
# The innermost call that lies in one of these modules decides the stage. The first match wins.
_STAGE_OF_MODULE = {
    "demoreel.media.resize": "resize",
    "demoreel.media.edits": "transform",
    "demoreel.media": "decode",
    "demoreel.storage": "read",
    "demoreel.formats": "read",
    "demoreel.dataset.small_columns": "read",
    "demoreel.dataset.derived_columns": "transform",
    "demoreel.transforms": "transform",
}
_WARM_UP_SHARE = 0.1
_LOOK_EVERY_SECONDS = 0.001


@dataclass(frozen=True)
class Speed:
    samples_per_second: float
    bytes_per_second: float  # of the arrays in the batches
    first_batch_seconds: float
    samples: int  # how many were timed
    seconds: float
    batch_size: int
    threads: int


def default_windows(data: View, fields: Sequence[str], size: tuple[int, int] | str | None) -> dict[str, Window]:
    """Choose windows of these fields, or of the usual ones. Frames get `size`, or keep theirs if it is "stored"."""
    windows = starter_windows(data, list(dict.fromkeys(fields or starter_fields(data))))
    if size is None:
        return windows
    frames = {name: window for name, window in windows.items() if data.fields[window.field].is_picture}
    if not frames:
        warnings.warn("--size changes nothing, as none of these fields holds frames.", DataWarning, stacklevel=2)
    size = None if isinstance(size, str) else size
    return windows | {name: Window(window.field, window.offsets, size=size) for name, window in frames.items()}


def complete_samples(data: View, wanted: Recipe | dict[str, Window]) -> Samples:
    """Make the samples of those episodes that have all the fields, so that no read fails while it is timed."""
    windows = wanted.windows if isinstance(wanted, Recipe) else wanted
    keys = [window.field for window in windows.values() if window.field != STEP]
    data = with_rewrites(data, keys)
    whole = whole_episodes(data, keys)
    if not whole:
        raise DataError(f"No episode of {data.path} has all of {', '.join(keys)}. Choose others with --field.")
    if len(whole) < len(data):
        left_out = counted(len(data) - len(whole), "episode")
        warnings.warn(f"Left out {left_out} where these fields are incomplete.", DataWarning, stacklevel=2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # of mixed splits, which matter only to training
        return Samples(data.select(whole), wanted)


def measure_speed(
    samples: Samples,
    batch_size: int = 64,
    threads: int | None = None,
    seconds: float = 5.0,
    advance: Callable[[float], None] = lambda seconds: None,
) -> Speed:
    """Load shuffled batches for about `seconds` after a warm-up. `advance` hears of the timed seconds as they pass."""
    if not (math.isfinite(seconds) and seconds > 0):
        raise ValueError(f"seconds must be a positive number, not {seconds!r}.")
    threads = default_threads() if threads is None else threads
    with closing(_repeat_epochs(Loader(samples, batch_size, threads=threads))) as batches:
        start = time.perf_counter()
        first = next(batches)
        first_batch_seconds = time.perf_counter() - start
        sample_bytes = sum(getattr(values, "nbytes", 0) for values in first.values()) / _batch_length(first)
        del first  # or its memory could not be reused
        _load_for(batches, seconds * _WARM_UP_SHARE)
        count, elapsed = _load_for(batches, seconds, advance)
    rate = count / elapsed
    return Speed(rate, rate * sample_bytes, first_batch_seconds, count, elapsed, batch_size, threads)


def measure_stages(samples: Samples, batch_size: int = 64, seconds: float = 1.0) -> dict[str, float]:
    """Estimate one thread's seconds per sample in each of `STAGES`, by looking often at what it is doing.

    `read` finds, reads and decompresses stored bytes; `decode` is images and video; `assemble` is all the rest.
    Empty where there is no timer to look with: on Windows, and off the main thread.
    """
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        return {}
    with closing(_repeat_epochs(Loader(samples, batch_size, threads=0))) as batches, _profile() as spent:
        count, _ = _load_for(batches, seconds)
    return {stage: total / count for stage, total in spent.items()}


def _repeat_epochs(loader: Loader) -> Generator[Batch, None, None]:
    with closing(iter(loader)) as batches:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This loader decodes")  # the trial of a pool says it with figures
            first = [next(batches)]
        yield first.pop()
        yield from batches
    while True:
        yield from loader


def _batch_length(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def _load_for(
    batches: Iterator[Batch], seconds: float, advance: Callable[[float], None] = lambda seconds: None
) -> tuple[int, float]:
    """Load batches for `seconds`, and return how many samples came and how long it really took."""
    start, count, elapsed, reported = time.perf_counter(), 0, 0.0, 0.0
    while elapsed < seconds:
        count += _batch_length(next(batches))
        elapsed = time.perf_counter() - start
        if elapsed - reported > 0.1:  # drawing progress can cost more than a batch
            advance(elapsed - reported)
            reported = elapsed
    return count, elapsed


@contextmanager
def _profile() -> Iterator[dict[str, float]]:
    """Add up the seconds that the main thread spends in each stage, by sampling it on a timer signal.

    Timers in the loader would slow every user's training, and a watching thread would get its turn mostly in the calls
    that release the GIL. A signal is handled in the very function that it interrupts.
    """
    spent, before = dict.fromkeys(STAGES, 0.0), time.perf_counter()

    def look(_: int, frame: FrameType | None) -> None:
        nonlocal before
        previous, before = before, time.perf_counter()
        spent[_stage(frame)] += before - previous

    usual_handler = signal.signal(signal.SIGALRM, look)
    signal.siginterrupt(signal.SIGALRM, False)  # native readers may not expect a read to be interrupted
    usual_timer = signal.setitimer(signal.ITIMER_REAL, _LOOK_EVERY_SECONDS, _LOOK_EVERY_SECONDS)
    try:
        yield spent
    finally:
        signal.setitimer(signal.ITIMER_REAL, *usual_timer)
        signal.signal(signal.SIGALRM, usual_handler)


def _stage(frame: FrameType | None) -> str:
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        for prefix, stage in _STAGE_OF_MODULE.items():
            if module.startswith(prefix):
                return stage
        frame = frame.f_back
    return "assemble"


@dataclass(frozen=True)
class PoolTrial:
    samples_per_second: float
    speed_up: float
    steps_tried: int


def try_pool(samples: Samples, in_place: Speed, seconds: float = 1.0) -> PoolTrial | None:
    """Time one epoch of the first steps with a pool, which decodes each frame once. The result is None if none pays."""
    data, recipe = reader_of(samples).data, samples.recipe
    keys = list(dict.fromkeys(window.field for window in recipe.windows.values() if window.field in data.fields))
    if not pool_pays(data, keys):
        return None
    room = max(1, _POOL_TRIAL_BYTES // sum(data.fields[key].nbytes for key in keys))
    wanted = max(_FEWEST_POOL_STEPS, int(in_place.samples_per_second * seconds))
    steps = min(int(data.lengths.sum()), room, wanted)
    head = Samples(_head(data, choose_fields(data, keys) or list(data.fields), steps), recipe)
    start = time.perf_counter()
    count = sum(map(_batch_length, Loader(head, in_place.batch_size, threads=in_place.threads, pool=steps)))
    rate = count / (time.perf_counter() - start)
    return PoolTrial(rate, rate / in_place.samples_per_second, steps)


@dataclass(frozen=True)
class PackTrial:
    samples_per_second: float
    speed_up: float
    steps: int  # how many were packed
    fields: list[str]
    size: tuple[int, int] | None
    bytes_per_step: int


def could_gain(samples: Samples) -> bool:
    """Tell whether a pack is worth a trial. It could not serve a rewritten action, as it holds the stored one."""
    data = reader_of(samples).data
    is_rewritten = any(key in data.fields for key in FIELDS.values())
    return not data.source.is_copy and not is_rewritten and bool(_frame_sizes(samples))


def _frame_sizes(samples: Samples) -> set[tuple[int, ...]]:
    fields = reader_of(samples).recipe.fields
    frames = [window for window in samples.recipe.windows.values() if fields[window.field].is_picture]
    return {window.size or fields[window.field].shape[:2] for window in frames}


def try_pack(
    samples: Samples,
    in_place: Speed,
    seconds: float = 1.0,
    advance: Callable[[float], None] = lambda seconds: None,
) -> PackTrial:
    """Pack the first steps raw in a temporary folder, and load from that as `in_place` was loaded, for `seconds`.

    No more steps are packed than `in_place` loads in `seconds`, which bounds the time, nor than fit `MAX_TRIAL_BYTES`.
    """
    data, recipe, size = reader_of(samples).data, samples.recipe, None
    if len(_frame_sizes(samples)) == 1:  # if the windows differ in size, only the stored sizes serve them all
        size = next((window.size for window in recipe.windows.values() if window.size), None)
    fields = list(dict.fromkeys(window.field for window in recipe.windows.values() if window.field in data.fields))
    keys, total = choose_fields(data, fields) or list(data.fields), int(data.lengths.sum())
    step_bytes = sum(at_size(data.fields[key], size).nbytes for key in keys)
    steps = max(1, min(total, MAX_TRIAL_BYTES // step_bytes, int(in_place.samples_per_second * seconds)))
    with tempfile.TemporaryDirectory(prefix="demoreel-bench-", ignore_cleanup_errors=True) as scratch:
        try:
            packed = opening.open(pack(_head(data, keys, steps), Path(scratch, "trial"), size, progress=False))
            # Repeated to the source's length, or short batches and the starts of epochs would be what is timed.
            repeated = packed.select(list(range(len(packed))) * min(total // steps, _MOST_REPEATS))
            speed = measure_speed(Samples(repeated, recipe), in_place.batch_size, in_place.threads, seconds, advance)
        finally:
            clear_cache_below(Path(scratch))
    gain = speed.samples_per_second / in_place.samples_per_second
    return PackTrial(speed.samples_per_second, gain, steps, fields, size, step_bytes)


def _head(data: View, keys: Sequence[str], steps: int) -> View:
    """Take the first `steps` of these fields. That may end inside an episode, since one can be hours of video."""
    starts = starts_of(data.lengths)
    starts = np.append(starts[starts < steps], steps)
    episodes, whole = data.episodes[: len(starts) - 1], data.source
    source = Source(
        format=whole.format,
        path=whole.path,
        ids=data.ids[: len(episodes)],
        lengths=np.diff(starts),
        columns={key: keep_first_rows(whole.column(key), episodes, np.diff(starts)) for key in keys},
        meta=lambda episode: {},
        fps=whole.fps,
        time_key=whole.time_key if whole.time_key in keys else None,
    )
    return View(source, lambda: source)
