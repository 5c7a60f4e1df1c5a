"""What a pack would gain, measured on a small one that is thrown away."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn, starts_of
from demoreel.dataset.dataset import Dataset
from demoreel.dataset.source import Source
from demoreel.formats import opening
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.storage.cache import cached_datasets
from demoreel.tools.bench import Speed, measure_speed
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
    return samples._data.format != "pack" and bool(_frame_windows(samples))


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
    keys, total = chosen_fields(data, fields) or list(data.fields), int(data._lengths.sum())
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
    return [window for window in samples.recipe.windows.values() if samples.recipe._fields[window.field]._is_picture]


def _size(samples: Samples) -> tuple[int, int] | None:
    """A pack has one size for all frames. Windows that differ get the same values only from the stored sizes."""
    frames = _frame_windows(samples)
    sizes = {window.size or samples._data.fields[window.field].shape[:2] for window in frames}
    return next((window.size for window in frames if window.size), None) if len(sizes) == 1 else None


def _step_bytes(data: Dataset, key: str, size: tuple[int, int] | None) -> int:
    field = data.fields[key]
    return (replace(field, shape=(*size, *field.shape[2:])) if size and field._is_picture else field)._step_bytes


def _forget(folder: Path) -> None:
    for cached in cached_datasets():
        if cached.is_below(folder):
            cached.clear()


def _head(data: Dataset, keys: Sequence[str], steps: int) -> Dataset:
    """The first `steps` of these fields. It may end inside an episode, since one alone can be hours of video."""
    starts = starts_of(data._lengths)
    starts = np.append(starts[starts < steps], steps)
    episodes, whole = data._episodes[: len(starts) - 1], data._source
    heads = {key: _FramesHead if data.fields[key]._is_picture else _Head for key in keys}
    source = Source(
        format=whole.format,
        path=whole.path,
        ids=[whole.ids[episode] for episode in episodes.tolist()],
        lengths=np.diff(starts),
        columns={key: head(whole.column(key), episodes, starts) for key, head in heads.items()},
        meta=lambda episode: {},
        fps=whole.fps,
        time_key=whole.time_key if whole.time_key in keys else None,
    )
    return Dataset(source, lambda: source)


class _Head(Column):
    """The leading rows of some episodes of another column."""

    def __init__(self, inner: Column, episodes: np.ndarray, starts: np.ndarray) -> None:
        super().__init__(inner.field, starts)
        self._inner = inner
        self._shifts = inner.starts[episodes] - starts[:-1]

    def prepare(self) -> None:
        self._inner.prepare()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._inner.read(self._inner_rows(rows), out)

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self._inner.absent(self._inner_rows(rows))

    def _inner_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows + self._shifts[self.locate(rows)[0]]


class _FramesHead(_Head, DecodedColumn):
    """Keeps its place in a video, and passes on frames of mixed sizes for the pack to resize."""

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for episode_rows in np.split(rows, rows.searchsorted(self.starts[1:-1])):  # episodes may not ascend
            if len(episode_rows):
                yield from self._inner.each(self._inner_rows(episode_rows))
