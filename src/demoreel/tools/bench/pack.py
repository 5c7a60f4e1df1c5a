"""What a pack would gain, measured on a small one that is thrown away."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.mapped_columns import leading
from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.formats import opening
from demoreel.sampling.action_rewrites import FIELDS
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.storage.cache import cached_datasets
from demoreel.tools.bench.loader import Speed, measure_speed
from demoreel.tools.pack.job import chosen_fields
from demoreel.tools.pack.packing import pack

MAX_TRIAL_BYTES = 256_000_000
_MOST_REPEATS = 1000


@dataclass(frozen=True)
class PackTrial:
    samples_per_second: float
    speed_up: float
    steps: int  # how many were packed
    fields: list[str]
    size: tuple[int, int] | None
    bytes_per_step: int


def could_gain(samples: Samples) -> bool:
    is_rewritten = any(key in samples._data.fields for key in FIELDS.values())  # a pack holds the stored action
    return samples._data.format != "pack" and not is_rewritten and bool(_frame_windows(samples))


def try_pack(
    samples: Samples,
    in_place: Speed,
    seconds: float = 1.0,
    advance: Callable[[float], None] = lambda seconds: None,
) -> PackTrial:
    """Pack the first steps raw in a temporary folder, and load from that as `in_place` was loaded, for `seconds`.

    No more steps are packed than `in_place` loads in `seconds`, which bounds the time, nor than fit `MAX_TRIAL_BYTES`.
    """
    data, recipe, size = samples._data, samples.recipe, _size(samples)
    fields = list(dict.fromkeys(window.field for window in recipe.windows.values() if window.field in data.fields))
    keys, total = chosen_fields(data, fields) or list(data.fields), int(data.lengths.sum())
    step_bytes = sum(_step_bytes(data, key, size) for key in keys)
    steps = max(1, min(total, MAX_TRIAL_BYTES // step_bytes, int(in_place.samples_per_second * seconds)))
    with tempfile.TemporaryDirectory(prefix="demoreel-bench-", ignore_cleanup_errors=True) as scratch:
        try:
            packed = opening.open(pack(_head(data, keys, steps), Path(scratch, "trial"), size, progress=False))
            # Repeated to the source's length, or short batches and the starts of epochs would be what is timed.
            repeated = packed.select(list(range(len(packed))) * min(total // steps, _MOST_REPEATS))
            speed = measure_speed(Samples(repeated, recipe), in_place.batch_size, in_place.threads, seconds, advance)
        finally:
            _forget(Path(scratch))
    gain = speed.samples_per_second / in_place.samples_per_second
    return PackTrial(speed.samples_per_second, gain, steps, fields, size, step_bytes)


def _frame_windows(samples: Samples) -> list[Window]:
    return [window for window in samples.recipe.windows.values() if samples.recipe._fields[window.field].is_picture]


def _size(samples: Samples) -> tuple[int, int] | None:
    """A pack has one size for all frames. Windows that differ get the same values only from the stored sizes."""
    frames = _frame_windows(samples)
    sizes = {window.size or samples._data.fields[window.field].shape[:2] for window in frames}
    return next((window.size for window in frames if window.size), None) if len(sizes) == 1 else None


def _step_bytes(data: View, key: str, size: tuple[int, int] | None) -> int:
    field = data.fields[key]
    return (replace(field, shape=(*size, *field.shape[2:])) if size and field.is_picture else field).nbytes


def _forget(folder: Path) -> None:
    for cached in cached_datasets():
        if cached.is_below(folder):
            cached.clear()


def _head(data: View, keys: Sequence[str], steps: int) -> View:
    """The first `steps` of these fields. It may end inside an episode, since one alone can be hours of video."""
    starts = starts_of(data.lengths)
    starts = np.append(starts[starts < steps], steps)
    episodes, whole = data.episodes[: len(starts) - 1], data.source
    source = Source(
        format=whole.format,
        path=whole.path,
        ids=[whole.ids[episode] for episode in episodes.tolist()],
        lengths=np.diff(starts),
        columns={key: leading(whole.column(key), episodes, np.diff(starts)) for key in keys},
        meta=lambda episode: {},
        fps=whole.fps,
        time_key=whole.time_key if whole.time_key in keys else None,
    )
    return View(source, lambda: source)
