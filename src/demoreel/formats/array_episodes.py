"""Make a source of episodes that are given as dicts of arrays, by a plug-in or by a user.

The arrays come from code that knows nothing of demoreel, so nothing about them is trusted. Their shapes are checked,
they are used by one thread at a time, a forked process opens its own, and no value is served from a changed file.
"""

import os
import threading
from collections import Counter, UserList
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn, Gap, starts_of
from demoreel.dataset.description import Description, apply_description
from demoreel.dataset.field import TEXT, Field, as_text
from demoreel.dataset.small_columns import EpisodeValues, SmallColumns, is_small, mixed_types
from demoreel.dataset.source import Source
from demoreel.errors import DamageError, DataError, Problem, TransientError, counted, unknown_name
from demoreel.formats.conventions import stored_kind, with_channels_last, with_task
from demoreel.runtime.threads import Once
from demoreel.storage.cache import Cache
from demoreel.storage.file_errors import unreadable
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, as_path

_BLOCK_BYTES = 16 << 20  # of rows that are read between two looks at the files
# These say that the code or the machine is at fault, and not the data.
_NOT_DAMAGE = (AssertionError, AttributeError, ImportError, MemoryError, NameError, NotImplementedError, TypeError)


@dataclass(frozen=True)
class Recording:
    """What a format's `read` returns: the episodes, and what the files say about them.

    An episode is a dict with an array for each field, whose first axis is the step. A nested dict gives keys such as
    "obs/state". An array is a NumPy array, a list, or any object with `len(array)` and `array[step]`. Such an object is
    asked for a frame only when that is needed. A string stands for the same text in every step, as in `"task": "wipe"`.

    An episode is as long as its longest array. Where a field is shorter, absent or of another shape than in most
    episodes, the dataset opens with a warning, `check` names the place, and reading those steps raises DataError.

    Args:
        episodes: The episodes by their ids, or a list of them, whose ids are then "episode_0", "episode_1" and so on.
            In place of an episode that cannot be read, give a DataError that says why.
        fps: Steps per second.
        time_key: The field that holds each step's time in seconds.
        splits: The ids of the episodes in each split.
        meta: For some ids, a dict that becomes the episode's `meta`.
        meaning: Keywords of `Dataset.describe`, such as `{"action": ["arm", "grip"]}`.
        notes: Sentences about what was assumed, which `info` shows.
        files: For some ids, the files that the episode is read from. After each lazy read, demoreel makes sure that
            those have not changed. For other episodes it looks at every file of the dataset, which is slow if there
            are thousands. A file that is hidden or lies outside the dataset's path is watched only if it is listed.

    Examples:
        >>> from demoreel.plugins import Recording
        >>> recording = Recording({"monday": {"action": np.zeros((20, 7)), "task": "wipe"}}, fps=10)
    """

    episodes: Mapping[str, Mapping[str, Any] | DataError] | Sequence[Mapping[str, Any] | DataError]
    _: KW_ONLY
    fps: float | None = None
    time_key: str | None = None
    splits: Mapping[str, Iterable[str]] = field(default_factory=dict)
    meta: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    meaning: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    files: Mapping[str, Iterable[str | os.PathLike[str]]] = field(default_factory=dict)


def source_of(
    name: str,
    path: Location,
    load: Callable[[], Recording],
    files: Sequence[SourceFile] = (),
    version: object = None,
    is_thread_safe: bool = False,
) -> Source:
    """Return the source of the recording that `load` gives, which is called once in each process that reads lazily.

    `files` are what it reads, as they were before it was called. `version` stands for the code and the options that
    decide the values. Without one nothing is cached, since a change to that code would go unnoticed.
    """
    episodes = _Episodes(path, load, files, is_thread_safe)
    recording, ids = episodes.recording, episodes.ids
    version = None if version is None else (version, episodes.all_files)
    small = SmallColumns(None if version is None else Cache(path), None, version)
    columns: dict[str, Column] = {}
    unread, missing, notes = {}, list(episodes.left_out), list(map(Problem, recording.notes))
    for key in dict.fromkeys(key for arrays in episodes.arrays.values() for key in arrays):
        forms = episodes.forms(key)
        if not any(forms.values()):
            unread[key] = "it is not an array of numbers or text with one shape for every step"
            continue
        own, gaps = _choose_field(episodes, key, forms)
        missing += [gap.reason for gap in gaps.values()]
        stored = {id: (episodes.file_of(id), form.dtype) for id, form in forms.items() if form and _fits(form, own)}
        notes += mixed_types(key, stored, own.dtype)
        if is_small(own):
            columns[key] = small.make(key, own, episodes.starts, partial(_small_values, episodes, key, own, gaps), gaps)
        else:
            columns[key] = with_channels_last(key, _LargeColumn(episodes, key, own, gaps, forms))
    source = Source(
        format=name,
        path=path,
        ids=ids,
        lengths=np.array(list(episodes.lengths.values()), np.int64),
        columns=with_task(columns, None),
        meta=lambda episode: dict(recording.meta.get(ids[episode], {})),
        splits={split: episodes.numbers_of(members) for split, members in recording.splits.items()},
        missing=missing,
        notes=notes,
        unread=unread,
        version=version,
        files=lambda: episodes.all_files,
        file_of=lambda episode: episodes.file_of(ids[episode]),
        linked_files=[file.path for file in episodes.all_files if not as_path(file.path).is_relative_to(path)],
    )
    return _with_meaning(source, recording) if ids else source


@contextmanager
def naming_errors(path: Location | str, what: str) -> Iterator[None]:
    """Turn what a parser raises about a bad file into an error that names the file. `what` is being read from it."""
    try:
        yield
    except (DamageError, TransientError, *_NOT_DAMAGE):
        raise
    except DataError as error:
        raise DamageError(error.problem) from error
    except OSError as error:
        raise unreadable(error.filename or path, error) from error
    except Exception as error:
        text = f"{path}: {what} cannot be read ({type(error).__name__}: {error})."
        raise DamageError(text, "damaged", file=path) from error


class _Form(NamedTuple):
    """The shape and the dtype of one step."""

    shape: tuple[int, ...]
    dtype: np.dtype


_Forms = Mapping[str, _Form | None]  # by episode id


class _Episodes:
    """The readable episodes of a recording, and safe access to their arrays."""

    def __init__(
        self, path: Location, load: Callable[[], Recording], files: Sequence[SourceFile], is_thread_safe: bool
    ) -> None:
        self.path, self._load, self._is_thread_safe = path, load, is_thread_safe
        self._own_files: dict[str, list[SourceFile]] = {}
        self.all_files = list(files)
        with self.watching(None, "the dataset"):
            self.recording = load()
            given = _by_id(self.recording)
            self.arrays, self.left_out = self._readable(given)
            self.lengths = {id: _length(arrays) for id, arrays in self.arrays.items()}
        self._given_ids = given.keys()
        self._numbers = {id: number for number, id in enumerate(self.arrays)}
        self.ids, self.starts = list(self.arrays), starts_of(list(self.lengths.values()))
        self.numbers_of([*self.recording.meta, *self.recording.files])

        seen = {file.path: file for file in files}
        for id, paths in self.recording.files.items():
            places = [str(as_path(one)) for one in paths] if id in self.arrays else []
            self._own_files[id] = [seen.get(place) or seen.setdefault(place, SourceFile.at(place)) for place in places]
        self.all_files = list(seen.values())
        self._of_process = {os.getpid(): Once(lambda: (self.arrays, threading.Lock()))}

    def numbers_of(self, ids: Iterable[str]) -> np.ndarray:
        """Return the ascending numbers of these episodes, but for those that were left out."""
        ids = set(ids)
        if unknown := ids - self._given_ids:
            raise unknown_name("episode", min(map(str, unknown)), self._given_ids, self.path)
        return np.array(sorted(self._numbers[id] for id in ids if id in self._numbers), np.int64)

    def file_of(self, id: str) -> str:
        return self._own_files[id][0].path if self._own_files.get(id) else str(self.path)

    def forms(self, key: str) -> _Forms:
        """Return the form of a field's steps in each episode that has some. None stands for values that are no array.

        Where an array does not state its form, the field's first such array is read once and stands for the others.
        """
        forms: dict[str, _Form | None] = {}
        sampled = None
        for id, arrays in self.arrays.items():
            array = arrays.get(key, ())
            if array is None or isinstance(array, str):
                forms[id] = None if array is None else _Form((), TEXT)
            elif len(array) and isinstance(getattr(array, "dtype", None), np.dtype) and hasattr(array, "shape"):
                forms[id] = _form(array.shape[1:], array.dtype)
            elif len(array):
                if sampled is None:
                    with self.watching([id], f"{key!r} of episode {id}"):
                        sampled = np.asarray(array[0])
                forms[id] = _form(sampled.shape, sampled.dtype)
        return forms

    def read(self, id: str, key: str, field: Field, step: int | None = None) -> np.ndarray:
        """Return one step of an array or all of them, as the field's dtype holds them. The caller is `watching`."""
        file, what = self.file_of(id), f"{key!r} of episode {id}"
        named = what if step is None else f"step {step} of {key!r} in episode {id}"
        with naming_errors(file, named), self._array(id, key) as array:
            if isinstance(array, str):
                return np.full(self.lengths[id], array, TEXT)
            if step is not None:  # a lazy array may use its buffer again
                values = _unmasked(array[step]) if _is_in_memory(array) else _unmasked(array[step]).copy()
            elif hasattr(array, "__array__"):
                values = _unmasked(array[:]).copy()
            else:
                values = np.array([_unmasked(array[at]).copy() for at in range(len(array))])
        shape = values.shape[1:] if step is None else values.shape
        form = None if values.dtype == TEXT and not _is_text(values.flat) else _form(shape, values.dtype)
        if form is None or not _fits(form, field) or not np.can_cast(form.dtype, field.dtype):
            text = f"{file}: {what} is {values.dtype} {shape}, and the field is {field.dtype} {field.shape}."
            raise DamageError(text, "changing-field", file=file, episode=id, field=key)
        return values.astype(field.dtype, copy=False)

    @contextmanager
    def watching(self, ids: Iterable[str] | None, what: str) -> Iterator[None]:
        """Refuse whatever the block has read or raised if a file of these episodes, or with None any, has changed."""
        ids = None if ids is None else set(ids)
        is_known = ids is not None and ids <= self._own_files.keys()
        files = [file for id in ids or () for file in self._own_files[id]] if is_known else self.all_files
        try:
            with naming_errors(self.file_of(*ids) if ids and len(ids) == 1 else self.path, what):
                yield
        finally:
            for file in files:
                file.require_unchanged()

    def lazy(self, ids: Iterable[str], key: str) -> list[str]:
        """Return those of the episodes in which reading this field reads a file."""
        return [id for id in ids if not _is_in_memory(self.arrays[id][key])]

    @contextmanager
    def _array(self, id: str, key: str) -> Iterator[Any]:
        """Lend an array. A forked process shares its parent's positions in open files, so it opens them again."""
        if _is_in_memory(self.arrays[id][key]):
            yield self.arrays[id][key]
            return
        arrays, lock = self._of_process.setdefault(os.getpid(), Once(self._load_again))()
        if isinstance(array := arrays[id][key], np.ndarray):  # a read of a mapped file that has shrunk is fatal
            for file in self._own_files.get(id, self.all_files):
                file.require_unchanged()
        with nullcontext() if self._is_thread_safe else lock:
            yield array

    def _load_again(self) -> tuple[dict[str, dict[str, Any]], threading.Lock]:
        with self.watching(None, "the dataset"):
            return self._readable(_by_id(self._load()))[0], threading.Lock()

    def _readable(self, given: Mapping[str, Any]) -> tuple[dict[str, dict[str, Any]], list[Problem]]:
        """Return the arrays of each episode that has steps, and why the other episodes are left out."""
        arrays, left_out = {}, []
        for id, episode in given.items():
            if isinstance(episode, DataError):
                left_out.append(Problem(f"Episode {id} is left out: {episode}", "damaged", episode=id))
            elif not isinstance(episode, Mapping):
                raise TypeError(f"Episode {id} must be a dict of arrays, not {type(episode).__name__}.")
            elif _length(own := dict(_flattened(episode))):
                arrays[id] = own
            else:
                text = f"{self.path}: episode {id} has no steps. It is left out."
                left_out.append(Problem(text, "empty-episode", file=self.path, episode=id))
        return arrays, left_out


def _by_id(recording: Recording) -> Mapping[str, Any]:
    if not isinstance(recording, Recording):
        raise TypeError(f"read must return a demoreel.plugins.Recording, not {type(recording).__name__}.")
    if not isinstance(episodes := recording.episodes, Mapping):
        return {f"episode_{number}": episode for number, episode in enumerate(episodes)}
    if others := [id for id in episodes if not isinstance(id, str)]:
        raise TypeError(f"The id of an episode must be a string, not {others[0]!r}.")
    return episodes


def _flattened(episode: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each field's key, and its array, its one text, or None for what is neither."""
    for name, value in episode.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", _as_array(value)


def _as_array(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, str | bytes):
        return as_text(value)
    if isinstance(value, list | tuple):
        if any(map(np.ma.is_masked, value)):
            return UserList(value)  # as a lazy array, whose steps keep their masks until they are read
        is_text = _is_text(value)
        try:
            value = np.array(value, TEXT if is_text else None)
        except ValueError:  # the steps differ in shape
            return None
        if not is_text and value.dtype.kind in "SU" and value.ndim == 1:  # NumPy would make text of the numbers
            return None
    if not (hasattr(value, "__len__") and hasattr(value, "__getitem__")) or getattr(value, "ndim", None) == 0:
        return None
    if isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype == TEXT and len(value):
        # Objects need not be text: HDF5 gives rows of varying length in this way. A lazy array is judged by one step.
        return value if _is_text(np.asarray(value if isinstance(value, np.ndarray) else value[0], TEXT).flat) else None
    return value


def _unmasked(values: Any) -> np.ndarray:
    """Return a plain array. What lies under a mask is no recorded value, and `np.asarray` would serve it."""
    if np.ma.is_masked(values):
        raise ValueError("some values are masked; fill them in the format's read")
    return np.asarray(values)


def _length(arrays: Mapping[str, Any]) -> int:
    return max((len(array) for array in arrays.values() if not isinstance(array, str | None)), default=0)


def _is_text(values: Iterable[object]) -> bool:
    return all(isinstance(value, str | bytes) for value in values)


def _is_in_memory(array: Any) -> bool:
    """Tell whether the values are held in memory, and not in a file that is mapped or read on demand."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, str | bytes | bytearray | None)


def _form(shape: Iterable[int], dtype: np.dtype) -> _Form | None:
    if dtype.kind in "OSUT":
        return _Form(tuple(shape), TEXT)
    return _Form(tuple(shape), dtype.newbyteorder("=")) if dtype.kind in "buif" else None


def _fits(form: _Form, field: Field) -> bool:
    """Tell whether such steps can be served as this field. Frames may differ in size, and numbers in dtype."""
    if field.is_picture:
        return (len(form.shape), form.shape[2:], form.dtype) == (len(field.shape), field.shape[2:], field.dtype)
    return form.shape == field.shape and (form.dtype == TEXT) == (field.dtype == TEXT)


def _choose_field(episodes: _Episodes, key: str, forms: _Forms) -> tuple[Field, dict[int, Gap]]:
    """Return what most episodes hold, and a gap for each episode that lacks some steps of that."""
    shape, dtype = Counter(filter(None, forms.values())).most_common(1)[0][0]
    field = Field(shape, dtype, "text" if dtype == TEXT else stored_kind(key, shape, dtype))
    if field.kind == "numeric":
        dtypes = {one.dtype for one in forms.values() if one and _fits(one, field)}
        field = replace(field, dtype=np.result_type(*dtypes))
    gaps = {}
    for number, (id, length) in enumerate(episodes.lengths.items()):
        array, readable = episodes.arrays[id].get(key), 0
        if id not in forms:
            code, fault = "missing-field", "is missing"
        elif (form := forms[id]) is None or not _fits(form, field):
            found = "is not an array of one shape" if form is None else f"is {form.dtype} {form.shape}"
            code, fault = "changing-field", f"{found}, and other episodes have {dtype} {shape}"
        elif not isinstance(array, str) and (readable := len(episodes.arrays[id][key])) < length:
            code, fault = "missing-rows", f"is cut off: it has {readable:,} of {counted(length, 'step')}"
        else:
            continue
        text = f"{episodes.file_of(id)}: {key!r} of episode {id} {fault}."
        gaps[number] = Gap(readable, Problem(text, code, file=episodes.file_of(id), episode=id, field=key))
    return field, gaps


def _small_values(episodes: _Episodes, key: str, field: Field, gaps: Mapping[int, Gap]) -> list[EpisodeValues]:
    wanted = [id for number, id in enumerate(episodes.ids) if number not in gaps or gaps[number].first_step]
    values: dict[str, EpisodeValues] = {}
    with episodes.watching(episodes.lazy(wanted, key), repr(key)):
        for id in wanted:
            try:
                values[id] = episodes.read(id, key, field)
            except DamageError as error:
                values[id] = error
    return [values.get(id, np.empty(0)) for id in episodes.ids]


class _LargeColumn(DecodedColumn):
    """Frames and other large steps, which are taken from their episode's array as they are needed."""

    def __init__(self, episodes: _Episodes, key: str, field: Field, gaps: Mapping[int, Gap], forms: _Forms) -> None:
        super().__init__(field, episodes.starts, gaps)
        self._episodes, self._key = episodes, key
        states_shapes = all(hasattr(episodes.arrays[id][key], "shape") for id in forms)
        self.sizes_vary = not states_shapes or any(form and form.shape != field.shape for form in forms.values())

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        episodes, key = self._episodes, self._key
        numbers, steps = self.locate(rows)  # which refuses a gap before anything is served
        per_block = max(1, _BLOCK_BYTES // max(1, self.field.nbytes))
        for start in range(0, len(rows), per_block):
            ids = [episodes.ids[number] for number in numbers[start : start + per_block].tolist()]
            values, failure = [], None
            with episodes.watching(episodes.lazy(set(ids), key), repr(key)):
                try:
                    for id, step in zip(ids, steps[start : start + per_block].tolist(), strict=True):
                        values.append(episodes.read(id, key, self.field, step))
                except DamageError as error:
                    failure = error
            yield from values
            if failure is not None:  # only now, so that the caller can tell which row failed
                raise failure


def _with_meaning(source: Source, recording: Recording) -> Source:
    if (key := recording.time_key) is not None:
        if (own := source.column(key).field).kind != "numeric" or own.shape not in ((), (1,)):
            raise ValueError(f"time_key names a field with one number for each step, and {key!r} is {own.shape}.")
        source = replace(source, time_key=key)
    description = Description.parse({"fps": recording.fps, **recording.meaning})
    # This raises at a mistake, which a statement of the files would pass over.
    apply_description(source, description, "user")
    return apply_description(source, description, "files")
