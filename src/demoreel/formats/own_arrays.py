"""Datasets and fields that are made of a user's own arrays, by `from_episodes` and `derive`.

The values are copied at once, and from then on are known by a digest of the copies. So nothing that the caller changes
later reaches them, no function is ever pickled, and other values are never taken for these by a cache or an output.
"""

import copy
import hashlib
import math
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.editing import apply_edit, plain_meta, without_statistics
from demoreel.dataset.field import TASK, TEXT, TEXT_FIELD, as_text
from demoreel.dataset.guesses import with_guesses
from demoreel.dataset.small_columns import SMALL_STEP_BYTES, episode_text
from demoreel.dataset.source import OpenOptions, Source
from demoreel.dataset.view import EpisodeView, View
from demoreel.errors import DataError, OutputError, Problem, counted, listing
from demoreel.formats.array_episodes import Recording, source_of
from demoreel.formats.conventions import holds_seconds, with_task
from demoreel.media.images import decode_image, looks_encoded

# What stands for the path of a dataset that has none.
IN_MEMORY = Path("<memory>")
HELD_BYTES = 128 << 20  # of frames and other large steps. The rest goes to a temporary file
_BLOCK_BYTES = 16 << 20


def from_episodes(
    episodes: Iterable[Mapping[str, Any]] | Mapping[str, Mapping[str, Any]], fps: float | None, task: str | None
) -> View:
    """Make the dataset that `demoreel.from_episodes` describes."""
    if not isinstance(task, str | None):
        raise TypeError(f"task must be a string, not {task!r}.")
    if fps is not None and not 0 < fps < math.inf:
        raise ValueError(f"fps must be a positive number, not {fps!r}.")
    copies, meta = Copies(), {}
    for id, episode in _with_ids(episodes):
        entries = dict(_flattened(episode, id))
        meta[id] = {key: plain_meta(_single(value), id) for key, value in entries.items() if _is_single(value)}
        lengths = {key: copies.add(id, key, value) for key, value in entries.items() if key not in meta[id]}
        _require_one_length(id, {key: length for key, length in lengths.items() if length is not None})
    if not meta:
        raise ValueError("There are no episodes to make a dataset of.")
    has_tasks = task is not None or any(TASK in arrays for arrays in copies.arrays.values())
    for id, arrays in copies.arrays.items():
        if has_tasks and TASK not in arrays:
            copies.add(id, TASK, task or "")
    copies.require_alike()
    copies.note(meta)
    read = partial(_read, copies, meta, None if fps is None else float(fps))
    return View(read(), read)


def _with_ids(episodes: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if isinstance(episodes, Mapping):
        pairs: Iterable[tuple[Any, Any]] = episodes.items()
    else:
        # A class with only a length and items, as torch's datasets are, need not raise IndexError at its end.
        is_indexed = hasattr(episodes, "__len__") and not hasattr(episodes, "__iter__")
        each = map(episodes.__getitem__, range(len(episodes))) if is_indexed else episodes
        pairs = ((f"episode_{number}", episode) for number, episode in enumerate(each))
    for id, episode in pairs:
        if not (isinstance(id, str) and isinstance(episode, Mapping)):
            raise TypeError(
                "from_episodes takes a dict of arrays for each episode, in a list or in a dict with ids of text. "
                f"{id!r} is of the type {type(episode).__name__}."
            )
        yield str(id), episode


def _flattened(episode: Mapping[str, Any], id: str, prefix: str = "") -> Iterable[tuple[str, Any]]:
    found: dict[str, Any] = {}
    for name, value in episode.items():
        key = f"{prefix}{name}"
        for own, item in _flattened(value, id, f"{key}/") if isinstance(value, Mapping) else [(key, value)]:
            if own in found:
                raise DataError(f"Episode {id} has {own!r} twice, once in a nested dict. Rename one of them.")
            found[own] = item
    return found.items()


def _is_single(value: Any) -> bool:
    """Tell whether a value is about the episode as a whole. Text is not: it is repeated in every step."""
    return not isinstance(_single(value), str | bytes) and (
        getattr(value, "ndim", 1) == 0 or not hasattr(value, "__len__")
    )


def _single(value: Any) -> Any:
    return np.asarray(value).item() if getattr(value, "ndim", None) == 0 else value


def _require_one_length(id: str, lengths: Mapping[str, int]) -> None:
    if len(set(lengths.values())) > 1:
        each = listing([f"{key!r} has {length:,}" for key, length in lengths.items()], 12)
        raise DataError(f"The arrays of episode {id} differ in length: {each}. Give each one row for each step.")
    if not any(lengths.values()):
        raise DataError(f"Episode {id} has no steps. Give it an array with one row for each step, or leave it out.")


def _read(copies: "Copies", meta: dict[str, dict[str, Any]], fps: float | None) -> Source:
    recording = Recording(copies.episodes(), meta=meta, fps=fps)
    source = source_of("memory", IN_MEMORY, lambda: recording, is_thread_safe=True)
    if TASK not in source.columns or source.columns[TASK].field != TEXT_FIELD:
        empty = episode_text([""] * len(source.ids), starts_of(source.lengths))
        source = replace(source, columns=with_task(dict(source.columns), empty))

    def first_values(key: str, episode: int, count: int) -> np.ndarray:
        return np.asarray(EpisodeView(source, episode)[key][:count]).reshape(-1)

    columns = source.columns.items()
    times = (key for key, one in columns if holds_seconds(key, one.field, one.starts, partial(first_values, key)))
    return with_guesses(
        replace(
            source,
            meta=lambda episode: copy.deepcopy(meta[source.ids[episode]]),
            time_key=next(times, None),
            options=OpenOptions(fps=fps),
            edits=copies.digest,  # by which packs and conversions know their source, where there are no files
        )
    )


def derive(data: View, key: str, function: Callable[[EpisodeView], Any]) -> View:
    """Add the field that `Dataset.derive` describes."""
    if not (isinstance(key, str) and key and callable(function)):
        raise TypeError(f"derive takes a name and a function of an episode, not {key!r} and {function!r}.")
    if key == TASK or key.startswith("@"):
        raise ValueError(f"The name {key!r} is reserved. To set the task, use edit(set_task=...).")
    if not len(data):
        raise ValueError(f"This selection of {data.path} has no episode to compute {key!r} from.")
    copies = Copies()
    for episode in {episode.number: episode for episode in data}.values():
        values = function(episode)
        if _is_single(values) or isinstance(values, Mapping):
            found = f"a single {type(values).__name__}"
        elif (length := copies.add(episode.id, key, values)) not in (None, len(episode)):
            found = counted(length or 0, "row")
        else:
            continue
        raise DataError(
            f"The function for {key!r} gives {found} for episode {episode.id}, which has "
            f"{counted(len(episode), 'step')}. It must give one row for each step."
        )
    copies.require_alike()
    return apply_edit(data, Derive(key, copies.digest, copies))


@dataclass(frozen=True)
class Derive:
    """The edit that adds a computed field. Episodes outside the view have no values in it."""

    key: str
    digest: str
    copies: "Copies" = field(repr=False)

    def apply(self, data: View) -> Source:
        source, key, computed = data.source, self.key, self.copies.episodes()
        # An array without values gives each episode its length.
        episodes = {
            id: {"": np.empty((length, 0)), **computed.get(id, {})}
            for id, length in zip(source.ids, source.lengths.tolist(), strict=True)
        }
        column = source_of("memory", source.path, lambda: Recording(episodes), is_thread_safe=True).columns[key]
        # What was known of a field that is replaced may not hold for the new values. Only its role stays.
        old = source.columns.get(key)
        meaning = source.meaning.rekeyed(lambda own: None if own == key else own)
        if old and old.field.kind == column.field.kind:
            meaning = replace(meaning, roles=source.meaning.roles)
        keeps_time = key != source.time_key or (column.field.kind == "numeric" and math.prod(column.field.shape) == 1)
        derived = replace(
            source,
            columns={**source.columns, key: column},
            meaning=meaning,
            rearranged=source.rearranged | {key},
            meta=lambda episode: without_statistics(source.meta(episode)),
            time_key=source.time_key if keeps_time else None,
            notes=[*source.notes, Problem(f"{key} was computed.")],
            unread={own: why for own, why in source.unread.items() if own != key},
        )
        return with_guesses(derived)


class _Stored(NamedTuple):
    """An array that lies in the temporary file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Copies:
    """Checked copies of the arrays of some episodes, and a digest of them.

    A pickle holds the arrays that are in memory, and the path of the file with the others. That file lasts as long as
    this object does in the process that made it.
    """

    def __init__(self) -> None:
        self.arrays: dict[str, dict[str, np.ndarray | _Stored | str]] = {}
        self.digest = ""
        self._file: Path | None = None
        self._held_bytes = self._stored_bytes = 0

    def add(self, id: str, key: str, values: Any) -> int | None:
        """Copy a field of an episode, and return its length. A single text has none."""
        own, where = self.arrays.setdefault(id, {}), f"{key!r} of episode {id}"
        if isinstance(text := _single(values), str | bytes):
            if _is_encoded(text):
                raise DataError(f"{where} is a single JPEG or PNG. Give a list with one for each step.")
            own[key] = as_text(text)
            self.note((id, key, own[key]))
            return None
        if not len(values):
            return 0
        self.note((id, key, len(values)))
        blocks = map(self._noted, _blocks(values, where))
        first = next(blocks)
        step_bytes = first[:1].nbytes
        is_large = first.dtype != TEXT and step_bytes > SMALL_STEP_BYTES
        self._held_bytes += is_large * step_bytes * len(values)
        alike = (_require_like(first, block, where) for block in chain([first], blocks))
        if is_large and self._held_bytes > HELD_BYTES:
            own[key] = _Stored(self._store(alike), (len(values), *first.shape[1:]), first.dtype)
        else:
            own[key] = np.concatenate(list(alike))
        return len(values)

    def note(self, value: Any) -> None:
        """Make the digest depend on a plain value."""
        with np.printoptions(threshold=1 << 62, floatmode="unique"):
            self.digest = hashlib.sha256(ascii((self.digest, value)).encode()).hexdigest()

    def require_alike(self) -> None:
        """Refuse episodes that differ in their fields. Frames may differ in size, as in any dataset."""
        source = source_of("memory", IN_MEMORY, lambda: Recording(self._with_steps()), is_thread_safe=True)
        if source.missing:
            fault = source.missing[0].text.removeprefix(f"{IN_MEMORY}: ")
            raise DataError(f"{fault} Every episode must have the same fields, with rows of the same shape.")

    def episodes(self) -> dict[str, dict[str, np.ndarray | str]]:
        """Return the arrays of each episode, by its id."""
        try:
            mapped = np.memmap(self._file, np.uint8, "r") if self._file else b""
        except FileNotFoundError:
            raise DataError(
                f"{self._file} is gone. It held the large arrays of from_episodes or derive, for as long as that "
                "dataset was in use, and on that machine. To keep or share such a dataset, pack or convert it."
            ) from None
        return {
            id: {
                key: np.ndarray(one.shape, one.dtype, mapped, one.offset) if isinstance(one, _Stored) else one
                for key, one in arrays.items()
            }
            for id, arrays in self.arrays.items()
        }

    def _with_steps(self) -> dict[str, dict[str, Any]]:
        """A derived field may be a single text, and an episode needs an array to count as one."""
        return {
            id: {key: [one] if isinstance(one, str) and len(own) == 1 else one for key, one in own.items()}
            for id, own in self.episodes().items()
        }

    def _noted(self, block: np.ndarray) -> np.ndarray:
        content = block.tolist() if block.dtype == TEXT else hashlib.sha256(_bytes_of(block)).digest()
        self.note((block.dtype.str, block.shape, content))
        return block

    def _store(self, blocks: Iterable[np.ndarray]) -> int:
        """Append an array to the file, and return its offset."""
        if self._file is None:
            descriptor, name = tempfile.mkstemp(".arrays", "demoreel-")
            os.close(descriptor)
            self._file = Path(name)
            weakref.finalize(self, _remove, self._file, os.getpid())
        offset = self._stored_bytes = self._stored_bytes + -self._stored_bytes % 64
        for block in blocks:
            try:
                with self._file.open("r+b") as file:
                    file.seek(self._stored_bytes)
                    self._stored_bytes += file.write(_bytes_of(block))
            except OSError as error:
                raise OutputError(
                    f"The copies of large arrays cannot be written to {self._file}: {error.strerror}. "
                    "Set TMPDIR to a folder with more room."
                ) from error
        return offset


def _bytes_of(block: np.ndarray) -> memoryview:
    return block.reshape(-1).view(np.uint8).data


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker ends long before the dataset does
        with suppress(OSError):
            path.unlink()


def _blocks(values: Any, where: str) -> Iterator[np.ndarray]:
    """Yield checked copies of an array's rows, a few at a time, so that a lazy array is never held whole."""
    is_sliced = hasattr(values, "__array__") and hasattr(values, "shape")
    if not hasattr(values, "__getitem__"):
        raise DataError(f"{where} is a {type(values).__name__}, and not an array or a list.")

    def rows(start: int, stop: int) -> np.ndarray:
        if is_sliced:
            return _checked(values[start:stop], where)
        each = [_checked(values[step], where) for step in range(start, stop)]
        return np.stack([_require_like(each[0][None], one[None], where, any_number=True)[0, ...] for one in each])

    per_block = max(1, _BLOCK_BYTES // max(1, rows(0, 1).nbytes))
    for start in range(0, len(values), per_block):
        yield rows(start, min(start + per_block, len(values)))


def _checked(values: Any, where: str) -> np.ndarray:
    """Return a copy that is numbers in this machine's byte order, such as pixels, or else text."""
    if np.ma.is_masked(values):
        raise DataError(f"{where} has masked values. Fill them, for example with NaN.")
    try:
        array = np.asarray(values)
    except ValueError:
        raise DataError(f"{where} has rows of several shapes. Pad them, or leave the field out.") from None
    if array.dtype.kind in "biuf":
        return array.astype(array.dtype.newbyteorder("="), order="C")
    items = np.asarray(values, TEXT)  # as given: NumPy makes text of numbers that stand beside text
    if any(encoded := list(map(_is_encoded, items.flat))):
        return _decoded(items, encoded, where)
    if odd := [item for item in items.flat if not isinstance(item, str | bytes)]:
        raise DataError(
            f"{where} holds values of the type {type(odd[0]).__name__}. A field is all real numbers or all text."
        )
    return np.array([str(as_text(item)) for item in items.flat], TEXT).reshape(items.shape)


def _is_encoded(value: Any) -> bool:
    return isinstance(value, bytes) and looks_encoded(value)


def _decoded(items: np.ndarray, is_encoded: list[bool], where: str) -> np.ndarray:
    """Decode the bytes of image files, which would otherwise pass for text."""
    if not all(is_encoded):
        raise DataError(f"{where} has a JPEG or a PNG in only some steps.")
    frames = [decode_image(bytes(item), where)[None] for item in items.flat]
    return np.concatenate([_require_like(frames[0], one, where) for one in frames]).reshape(
        *items.shape, *frames[0].shape[1:]
    )


def _require_like(first: np.ndarray, block: np.ndarray, where: str, any_number: bool = False) -> np.ndarray:
    """With `any_number`, the dtypes of numbers may differ, as they do in the list [0, 0.5]."""
    is_same_type = block.dtype == first.dtype or (any_number and TEXT not in (block.dtype, first.dtype))
    if block.shape[1:] != first.shape[1:] or not is_same_type:
        raise DataError(
            f"{where} has steps of {first.dtype} {first.shape[1:]} and of {block.dtype} {block.shape[1:]}. "
            "Give them one shape and type."
        )
    return block
