"""Record episodes from a control loop: check each step, and encode it in the background.

Every camera has a thread, and one more takes the numbers and text. Each writes to a file in the dataset's scratch
folder, so memory holds only the steps that wait for a thread. `appending` makes an ended episode a part of the dataset.
"""

import math
import os
import pickle
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from types import TracebackType
from typing import IO, Any

import numpy as np

from demoreel.dataset.editing import plain_meta
from demoreel.dataset.field import TASK, TEXT_FIELD, Field, array_kind
from demoreel.errors import DataError, DataWarning, counted, listing
from demoreel.formats.conventions import is_channels_first
from demoreel.formats.images import encode_lossless
from demoreel.formats.lerobot.episode_meta import RESERVED
from demoreel.formats.lerobot.texts import MEMBERS
from demoreel.formats.lerobot.writer.appending import GrowingDataset, is_totalled, naming_write_errors
from demoreel.formats.lerobot.writer.features import Feature, recorded_feature, why_unstorable
from demoreel.formats.lerobot.writer.names import TIMESTAMP, allowed_name
from demoreel.formats.lerobot.writer.steps import (
    DERIVED,
    ColourHistogram,
    Entry,
    TableWriter,
    counts_colours,
    statistics_shape,
    value_statistics,
)
from demoreel.media.video_encoder import encode_video
from demoreel.runtime.threads import usable_cores
from demoreel.storage.locations import is_remote

WAITING_BYTES = 256 << 20  # of steps that are not encoded yet
_STEP_OVERHEAD_BYTES = 1024
_ROW_GROUP_BYTES = 16 << 20
_DEPTH_FRAMES, _DEPTH_STRIDE = 32, 4  # the statistics of depth are of so many frames at most, and every so many pixels
_PNG_LEVEL = 1  # the fastest. At the usual one, a core cannot keep up with a depth camera
_LEROBOT_GROUPS = ("data/", "videos/", "meta/", "stats/")
_END = object()
_Write = Callable[[IO[bytes], Iterator[Any]], None]


class Recorder:
    """Records episodes from a control loop, as a LeRobot v3.0 dataset.

    An episode is safe once `end_episode` has returned: whenever the process is killed or the power fails, the dataset
    opens with it, and the next recorder continues there. Another thread, such as a keyboard listener's, may end
    or discard an episode: `add` waits meanwhile, and its step begins the next one.

    Args:
        path: A local folder. It is new or empty, or holds a LeRobot v3.0 dataset, which is then continued.
        fps: Steps per second. The recorder keeps no time itself: step n counts as taken at n / fps.
        names: For some keys, the names of their dimensions.
        units: For each key of depth, "m" or "mm". No value is converted.

    Raises:
        DataError: If the folder holds something else, a damaged dataset or one of another rate, or another recorder is
            writing to it.

    Examples:
        >>> frame = np.zeros((48, 64, 3), np.uint8)
        >>> with dr.Recorder("wiping", fps=30) as recorder:
        ...     for step in range(5):
        ...         recorder.add({"action": np.ones(7, np.float32), "observation.images.top": frame})
        ...     recorder.end_episode(task="wipe")
        >>> dr.open("wiping")[0]
        <Episode '0': 5 steps>
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        fps: float,
        *,
        names: Mapping[str, Iterable[str]] | None = None,
        units: Mapping[str, str] | None = None,
    ) -> None:
        if is_remote(path):
            raise ValueError("A recorder writes to a local folder. Record there, and then convert or copy it.")
        if not 0 < fps < math.inf:
            raise ValueError(f"fps must be a positive number, not {fps!r}.")
        self._names = {key: tuple(map(str, own)) for key, own in (names or {}).items()}
        self._units = dict(units or {})
        if not set(self._units.values()) <= {"m", "mm"}:
            raise ValueError(f"units takes 'm' or 'mm' for each key of depth, not {units!r}.")
        self._dataset = GrowingDataset(Path(path).expanduser().absolute(), float(fps))
        self._features = {key: one for key, one in self._dataset.features.items() if key not in DERIVED}
        self._episode: _Episode | None = None
        self._whole: dict[str, int] = {}  # the largest size under each key that has had only Python's ints
        self._is_closed, self._lock = False, threading.RLock()
        self._if_forgotten: weakref.finalize[Any, Recorder] | None = None
        try:
            if self._features:
                self._require_as_stated(self._features)
            self._begin()
        except BaseException:
            self.close()
            raise

    def add(self, step: Mapping[str, Any]) -> None:
        """Add a step to the current episode. The values are copied, so you may use their buffers again.

        The first step of a new dataset decides its features. If encoding has fallen so far behind that 256 MB of steps
        are waiting, this warns, and then waits for room. No step is dropped.

        Args:
            step: An array, a number or a text for each feature. Frames are uint8, height x width x RGB, and depth is
                uint16 or float32, under a key with "depth" in it. A text under "task" is this step's own task.

        Raises:
            DataError: If a key, a shape or a dtype is not the dataset's, in which case the step is not added and the
                episode can go on. Or if the episode cannot be written, as on a full disk.
        """
        with self._lock:
            self._require_open()
            if not isinstance(step, Mapping):
                raise TypeError(f"A step is a dict with a value for each feature, not {type(step).__name__}.")
            features = self._features or self._first_features(step)
            if len(step) - (TASK in step) != len(features) or not features.keys() <= step.keys():
                lacking, surplus = [key for key in features if key not in step], step.keys() - {TASK, *features}
                faults = [f"lacks {listing(list(map(repr, lacking)))}"] * bool(lacking)
                faults += [f"also has {listing(sorted(map(repr, surplus)))}"] * bool(surplus)
                raise DataError(
                    f"The step {' and '.join(faults)}. Every step of {self._dataset.root} has the same keys."
                )
            whole = self._whole if self._features else dict.fromkeys(features, 0)
            if whole and not self._dataset.episodes:
                features, whole = _widened(features, step, whole)
            values = {key: _checked_copy(key, step[key], feature.field) for key, feature in features.items()}
            task = _checked_text(TASK, step[TASK]) if TASK in step else None
            self._features, self._whole = features, whole
            if self._episode is None:
                self._begin()
            assert self._episode is not None
            self._episode.features = features
            self._episode.add(values, task)

    def end_episode(self, task: str = "", *, meta: Mapping[str, Any] | None = None) -> None:
        """Make the current episode a part of the dataset. This waits until it is encoded and on the disk.

        Args:
            task: The task text of the steps that have none of their own.
            meta: The episode's metadata, such as `{"success": True}`, which `episode.meta` gives back.

        Raises:
            DataError: If the episode has no step, or cannot be written. The message says whether to call this again.
        """
        with self._lock:
            self._require_open()
            task, dataset, before = _checked_text(TASK, task), self._dataset, self._dataset.episodes
            if self._episode is None or not self._episode.length:
                raise DataError("The episode has no step, so it cannot be ended. Add a step first.")
            entries = _checked_meta({} if meta is None else meta, before)
            self._episode.finish()
            try:
                with naming_write_errors(
                    dataset.root, "So far this one is too: put that right, and call end_episode again."
                ):
                    self._episode.commit(task, entries)
            finally:
                if dataset.episodes > before:
                    self._go_on_with(None)
            with naming_write_errors(dataset.root, "So is this one, which appears with the next episode or recorder."):
                dataset.publish()
            with suppress(DataError):  # the episode is safe, and the next step meets the fault again
                self._begin()

    def discard_episode(self) -> None:
        """Forget the steps that were added since the last episode ended.

        Examples:
            >>> with dr.Recorder("attempts", fps=30) as recorder:
            ...     recorder.add({"action": [0.5, 1.0]})
            ...     recorder.discard_episode()
        """
        with self._lock:
            self._require_open()
            self._abandon()
            with suppress(DataError):  # the next step meets the fault again
                self._begin()

    def close(self) -> None:
        """Let go of the folder, as a `with` block does. The steps of an episode that was not ended are discarded.

        Warns:
            DataWarning: If there are such steps.

        Examples:
            >>> recorder = dr.Recorder("attempts", fps=30)
            >>> recorder.close()
        """
        with self._lock:
            steps = self._episode.length if self._episode else 0
            self._close()
        _warn_of_discarded(steps, self._dataset.root)

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self._close()

    def __repr__(self) -> str:
        return f"<Recorder {str(self._dataset.root)!r}: {counted(self._dataset.episodes, 'episode')}>"

    def _close(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                try:
                    self._abandon()
                finally:
                    self._dataset.close()

    def _begin(self) -> None:
        """Start the next episode's encoders now. That holds Python's lock for long, which a control loop would feel."""
        if self._features:
            with naming_write_errors(self._dataset.root):
                self._dataset.clear_scratch()
                self._go_on_with(_Episode(self._dataset, self._features))

    def _abandon(self) -> None:
        if (episode := self._episode) is not None:
            self._go_on_with(None)
            episode.abandon()

    def _go_on_with(self, episode: "_Episode | None") -> None:
        """An episode's threads would outlive a recorder that is never closed, and its steps would go without a word."""
        self._episode = episode
        if self._if_forgotten is not None:
            self._if_forgotten.detach()
        if episode is not None:
            self._if_forgotten = weakref.finalize(self, _give_up, episode, self._dataset, os.getpid())

    def _require_open(self) -> None:
        if self._is_closed:
            raise ValueError(f"This recorder is closed. Make a new one to continue {self._dataset.root}.")

    def _first_features(self, step: Mapping[str, Any]) -> dict[str, Feature]:
        features = {key: _feature_for(key, value) for key, value in step.items() if key != TASK}
        if not features:
            raise DataError("The step has no values. Give a dict with one for each feature, such as 'action'.")
        for key, names in self._names.items():
            field = features[key].field if key in features else TEXT_FIELD
            if field.kind == "numeric" and (field.shape or (1,)) == (len(names),):
                features[key] = replace(features[key], field=replace(field, names=names))
        for key, unit in self._units.items():
            if key in features and features[key].field.kind == "depth":
                features[key] = replace(features[key], field=replace(features[key].field, unit=unit))
        self._require_as_stated(features)
        return features

    def _require_as_stated(self, features: Mapping[str, Feature]) -> None:
        for key in (*self._names, *self._units):
            if key not in features:
                raise DataError(f"names or units has {key!r}, and the features are {listing(list(features))}.")
        for key, unit in self._units.items():
            if (field := features[key].field).unit != unit:
                raise DataError(f"{key!r} is {field.kind} in {field.unit or 'no unit'}, and not depth in {unit}.")
        for key, names in self._names.items():
            if (field := features[key].field).names != names:
                own = f"named {listing(field.names, 30)}" if field.names else "without names"
                raise DataError(f"{key!r} is {field.shape} {own}, which does not fit the names {listing(names, 30)}.")


def _give_up(episode: "_Episode", dataset: GrowingDataset, owner: int) -> None:
    if os.getpid() == owner:  # a forked process has none of the threads
        episode.abandon()
        dataset.close()
        _warn_of_discarded(episode.length, dataset.root)


def _warn_of_discarded(steps: int, root: Path) -> None:
    if steps:
        verb = "was" if steps == 1 else "were"
        text = f"{counted(steps, 'step')} of {root} {verb} discarded, as end_episode was not called."
        warnings.warn(text, DataWarning, stacklevel=3)


def _feature_for(key: str, value: Any) -> Feature:
    if not (isinstance(key, str) and key and key == allowed_name(key)):
        raise DataError(f"{key!r} cannot name a LeRobot feature. Use letters, digits, '_', '-' and inner dots.")
    if key in (*DERIVED, *MEMBERS):
        raise DataError(
            f"LeRobot keeps the name {key!r} for a column of its own. Use another, such as 'recorded_{key}'."
        )
    if isinstance(value, str):
        return Feature(key, key, TEXT_FIELD)
    array = _as_numbers(key, value)
    shape, dtype = array.shape, array.dtype.newbyteorder("=")
    field = Field(shape, dtype, array_kind(key, shape, dtype))
    is_odd_camera = field.kind == "image" and (dtype != np.uint8 or shape[2:] == (4,))
    if is_odd_camera or is_channels_first(key, shape, dtype):
        raise DataError(f"{key!r} is {dtype} {shape}. Give frames as uint8, height x width x RGB.")
    if why := why_unstorable(field):
        raise DataError(f"{key!r} cannot be recorded: {why}.")
    return recorded_feature(key, field)


def _widened(
    features: Mapping[str, Feature], step: Mapping[str, Any], whole: Mapping[str, int]
) -> tuple[dict[str, Feature], dict[str, int]]:
    """Let floats decide the dtype of a key that has had only Python's ints, if that dtype holds those exactly."""
    widened, still_whole = dict(features), {}
    for key, largest in whole.items():
        field = features[key].field
        if field.dtype.kind == "i" and features[key].storage == "values":
            array = _as_numbers(key, step[key])
            if array.dtype.kind == "f" and largest <= 2 ** np.finfo(array.dtype).nmant:
                widened[key] = recorded_feature(key, replace(field, dtype=_feature_for(key, array).field.dtype))
            elif type(step[key]) in (list, tuple, int):
                still_whole[key] = max(largest, int(np.abs(array).max(initial=0)))
    return widened, still_whole


def _as_numbers(key: str, value: Any) -> np.ndarray:
    with suppress(ValueError):  # lists of several lengths
        if (array := np.asarray(value)).dtype.kind in "biuf" and not np.ma.is_masked(value):
            return array
    raise DataError(f"{key!r} must be a number or an array of numbers, or else always a text, not {value!r:.80}.")


def _checked_text(key: str, value: Any) -> str:
    with suppress(UnicodeEncodeError):
        if isinstance(value, str):
            return value.encode().decode()
    raise DataError(f"{key!r} must be a text that UTF-8 can hold, not {value!r:.80}.")


def _checked_meta(meta: Mapping[str, Any], episode: int) -> dict[str, Any]:
    if not isinstance(meta, Mapping):
        raise TypeError(f"meta takes a dict, not {meta!r:.80}.")
    entries: dict[str, Any] = plain_meta(meta, str(episode))
    if taken := [key for key in entries if key in RESERVED or key.startswith(_LEROBOT_GROUPS)]:
        raise DataError(f"LeRobot keeps the name {taken[0]!r} for an entry of its own. Use another.")
    return entries


def _checked_copy(key: str, value: Any, field: Field) -> Any:
    if field.kind == "text":
        return _checked_text(key, value)
    array = _as_numbers(key, value)
    # LeRobot makes no difference between a number and a vector of one, and gives every picture an axis of channels.
    is_same_shape = field.shape in (array.shape, (*array.shape, 1) if field.is_picture else None)
    if is_same_shape or (array.shape, field.shape) == ((1,), ()):
        if array.dtype.newbyteorder("=") == field.dtype or (array.dtype.name, field.dtype.name) == (
            "float16",
            "float32",
        ):
            return array.astype(field.dtype, order="C").reshape(field.shape)
        if type(value) in (list, tuple, int, float):  # Python's numbers have no dtype of their own
            with np.errstate(all="ignore"):
                copy = array.astype(field.dtype)
            if (
                np.array_equal(np.isfinite(copy), np.isfinite(array))
                if field.dtype.kind == "f"
                else (copy == array).all()
            ):
                return copy.reshape(field.shape)
    raise DataError(
        f"{key!r} is {array.dtype} {array.shape} in this step, and {field.dtype} {field.shape} in the dataset. "
        "Give it in that form."
    )


class _Stream:
    """A thread that gives the values that are put into `queue` to `write`, which stores them in a file."""

    def __init__(self, path: Path, write: _Write) -> None:
        self.path, self.queue = path, SimpleQueue[Any]()
        self.error: BaseException | None = None
        self.is_abandoned = False
        self.is_ready = threading.Event()
        self.thread = threading.Thread(target=self._run, args=(write,), name="demoreel-recorder", daemon=True)
        self.thread.start()

    def _run(self, write: _Write) -> None:
        try:
            with self.path.open("w+b") as file:
                write(file, self._values())
        except BaseException as error:
            self.error = error
        finally:
            self.is_ready.set()

    def _values(self) -> Iterator[Any]:
        self.is_ready.set()
        while (value := self.queue.get()) is not _END and not self.is_abandoned:
            yield value


class _Episode:
    """The episode that is being recorded."""

    def __init__(self, dataset: GrowingDataset, features: Mapping[str, Feature]) -> None:
        self._dataset, self.features = dataset, features
        self.length, self._has_warned, self._is_finished = 0, False, False
        self._pictures = {key: _Pictures(one) for key, one in features.items() if one.storage != "values"}
        self._plain = [key for key in features if key not in self._pictures]
        self._step_bytes = sum(one.field.nbytes for one in features.values()) + _STEP_OVERHEAD_BYTES
        threads = max(1, (usable_cores() - 1) // max(1, len(self._pictures)))
        writers: dict[str, _Write] = {
            key: partial(one.write, dataset.fps, threads) for key, one in self._pictures.items()
        }
        self._streams = {
            key: _Stream(dataset.scratch / str(number), write)
            for number, (key, write) in enumerate({**writers, "": _write_pickles}.items())
        }
        self._queues = [stream.queue for stream in self._streams.values()]
        for stream in self._streams.values():
            stream.is_ready.wait()

    def add(self, values: Mapping[str, Any], task: str | None) -> None:
        if self._is_finished:
            raise DataError("The last episode could not be ended. Call end_episode again, or discard_episode.")
        self._require_sound()
        while max(queue.qsize() for queue in self._queues) > WAITING_BYTES // self._step_bytes:
            if not self._has_warned:
                self._has_warned = True
                text = (
                    f"Encoding has fallen behind at step {self.length:,} of episode {self._dataset.episodes}. No step "
                    "is dropped, but add now waits for it, which slows the loop. Use fewer or smaller frames."
                )
                warnings.warn(text, DataWarning, stacklevel=3)
            time.sleep(0.001)
            self._require_sound()
        items = [*(values[key] for key in self._pictures), {TASK: task} | {key: values[key] for key in self._plain}]
        list(map(SimpleQueue.put, self._queues, items))  # in one call, so that Ctrl+C cannot split the step
        self.length += 1

    def finish(self) -> None:
        """Wait until every step is in the scratch files."""
        self._is_finished = True
        for queue in self._queues:
            queue.put(_END)
        for stream in self._streams.values():
            stream.thread.join()
        self._require_sound()

    def abandon(self) -> None:
        for stream in self._streams.values():
            stream.is_abandoned = True
        with suppress(Exception):  # whatever went wrong concerns only these steps
            self.finish()

    def commit(self, task: str, meta: Mapping[str, Any]) -> None:
        dataset = self._dataset
        features = dataset.features or {
            **self.features,
            **{key: Feature("", key, one) for key, one in DERIVED.items()},
        }
        columns = [one for one in features.values() if one.storage != "video"]
        tasks = [task if row[TASK] is None else row[TASK] for row in _read_pickles(self._streams[""].path)]
        steps = np.arange(len(tasks))
        derived = {
            TIMESTAMP: steps / dataset.fps,
            "frame_index": steps,
            "episode_index": np.full_like(steps, dataset.episodes),
            "index": dataset.steps + steps,
            "task_index": dataset.task_numbers(tasks),
        }
        blocks = self._write_table(table := dataset.scratch / "table", columns, derived)
        numbers = {key: np.concatenate(own) for key, own in blocks.items()}
        stats = {key: value_statistics(partial(iter, [own]), own.shape[1:], len(tasks)) for key, own in numbers.items()}
        stats |= {key: one.statistics() for key, one in self._pictures.items()}
        videos = {key: self._streams[key].path for key, one in features.items() if one.storage == "video"}
        dataset.commit(features, tasks, {"": table, **videos}, stats, numbers, meta)

    def _write_table(
        self, path: Path, columns: Sequence[Feature], derived: Mapping[str, np.ndarray]
    ) -> dict[str, list[np.ndarray]]:
        """Write the data file, a few steps at a time. Returns the values of the features of numbers to be measured."""
        measured: dict[str, list[np.ndarray]] = {one.name: [] for one in columns if is_totalled(one)}
        most = max(1, _ROW_GROUP_BYTES // sum(one.field.nbytes for one in columns))
        with ExitStack() as stack:
            table = stack.enter_context(closing(TableWriter(stack.enter_context(path.open("wb")), columns)))
            keys = ["", *(one.name for one in columns if one.storage == "image")]
            stored = {key: stack.enter_context(closing(_read_pickles(self._streams[key].path))) for key in keys}
            for first in range(0, len(derived["index"]), most):
                block: dict[str, Any] = {key: list(islice(own, most)) for key, own in stored.items()}
                for one in (one for one in columns if one.storage == "values"):
                    key = one.name
                    own = derived[key][first : first + most] if key in derived else [row[key] for row in block[""]]
                    block[key] = np.array(own, one.field.dtype)
                    if key in measured:
                        measured[key].append(block[key].reshape(-1, *statistics_shape(one)))
                table.add([block[one.name] for one in columns])
        return measured

    def _require_sound(self) -> None:
        for key, stream in self._streams.items():
            if isinstance(stream.error, OSError):
                with naming_write_errors(self._dataset.root, "This one is not whole: call discard_episode."):
                    raise stream.error
            if stream.error is not None:
                raise DataError(
                    f"{key or 'A step'} cannot be encoded: {stream.error!r}. The ended episodes are safe. "
                    "This one is not whole: call discard_episode."
                ) from stream.error


class _Pictures:
    """Encodes and measures one camera's frames of an episode."""

    def __init__(self, feature: Feature) -> None:
        self._feature = feature
        self._colours = ColourHistogram(feature.field.shape[2]) if counts_colours(feature) else None
        self._sampled: list[np.ndarray] = []
        self._has_frames = False

    def write(self, fps: float, threads: int, out: IO[bytes], frames: Iterator[np.ndarray]) -> None:
        feature, frames = self._feature, self._measured(frames)
        if feature.encoding is None:
            _write_pickles(out, (encode_lossless(frame, _PNG_LEVEL) for frame in frames))
        else:
            frames = map(feature.depth.nearest, frames) if feature.depth else frames
            height, width, _ = feature.field.shape
            encode_video(out, [frames], (height, width), fps, feature.encoding, threads)
        if self._colours and self._has_frames:
            self._colours.end_episode()

    def statistics(self) -> Entry:
        if self._colours:
            entry: Entry = self._colours.receipt()["episodes"][0]
            return entry
        return value_statistics(lambda: iter(self._sampled), (1, 1, 1), len(self._sampled))

    def _measured(self, frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        every = 1
        for step, frame in enumerate(frames):
            self._has_frames = True
            if self._colours:
                self._colours.add(frame[None])
            elif step % every == 0:
                self._sampled.append(frame[::_DEPTH_STRIDE, ::_DEPTH_STRIDE].flatten())
                if len(self._sampled) > _DEPTH_FRAMES:
                    self._sampled, every = self._sampled[::2], every * 2
            yield frame


def _write_pickles(out: IO[bytes], values: Iterator[Any]) -> None:
    for value in values:
        pickle.dump(value, out)


def _read_pickles(path: Path) -> Any:
    """Yield the values of a scratch file, which this process has just written."""
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)
