"""Write one HDF5 file in robomimic's layout.

h5py writes the file's structure first, with room for each array. Arrays are contiguous, so any thread can then fill
them in. In a bucket or on a cluster, one file cannot be filled in place. There the structure is stored once without
that room, as a skeleton, and the file is made as a row of pieces.
"""

import json
import math
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5g, h5p, h5s, h5t

from demoreel.dataset.column import runs, starts_of
from demoreel.dataset.field import TASK, TEXT, Field, array_kind
from demoreel.dataset.view import View
from demoreel.errors import DamageError, DataError
from demoreel.formats.hdf5.episodes import SPLITS_GROUP
from demoreel.formats.hdf5.files import open_file
from demoreel.formats.saved_meaning import ATTRIBUTE, CHECKED_STEPS, checksum
from demoreel.formats.writing.base import LeftOut, Mapped, Output, Request, Writer
from demoreel.formats.writing.metadata import as_array, left_out_metadata, metadata_bytes, saved_meaning, with_source_id
from demoreel.formats.writing.naming import Use, field_uses, has_task, make_distinct, why_unusual
from demoreel.formats.writing.training import lacking_vectors
from demoreel.output.parts import ITSELF, Part, Receipt
from demoreel.output.transaction import Transaction
from demoreel.runtime.executors import Advance, cluster
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, forget_listings, is_remote
from demoreel.storage.remote import uploads

_FILE_IN_A_FOLDER = "data.hdf5"
_FILLERS = 64
_LEAST_FILLER_BYTES, _MOST_FILLER_BYTES = 4 << 20, 256 << 20
_BYTES_PER_ARRAY, _BYTES_PER_TEXT = 500, 64
_MAIN_NAMES = {"action": "actions", "reward": "rewards", "done": "dones", "task": TASK}
_PIECES, _MOST_PIECES, _USUAL_MOST_BYTES = 64, 4000, 256 << 20
_COPIED_AT_ONCE = 1 << 20
# They describe the source's file, and are worked out again for this one.
_RECOUNTED = ("total", "num_samples", "fps", ATTRIBUTE)
# robomimic's training script reads this even if it runs no simulator.
_NO_ENVIRONMENT = json.dumps({"env_name": "", "type": None, "env_kwargs": {}})


class Hdf5Writer(Writer):
    name = "hdf5"
    opened_by = ITSELF

    def path_at(self, out: Location) -> Location:
        return out / _FILE_IN_A_FOLDER if out.is_dir() else out

    def why_irreplaceable(self, request: Request, out: Location, names: Sequence[str]) -> str | None:
        """Model weights, say, are HDF5 too."""
        if out.is_file():
            with suppress(DamageError), open_file(SourceFile.at(out)) as file:
                if "data" in file and set(file) <= {"data", "mask"} and "total" in file["data"].attrs:
                    return None
        return "it is not an HDF5 file of demos"

    def vectors(self, data: View) -> Mapping[str, str]:
        """robomimic's policies take several observations, so a state that is in its layout stays as it is."""
        is_laid_out = all(map(_is_robomimics, data.roles.state))
        return {"action": "actions"} | ({} if is_laid_out else {"state": "obs/state"})

    def lacking(self, request: Request, fields: Sequence[Mapped]) -> Iterator[str]:
        yield from lacking_vectors(request, fields, {"action": "actions"})
        if not any(mapped.name.startswith("obs/") for mapped in fields):
            yield "There is nothing under 'obs', where robomimic looks for observations. Map one (--map KEY=obs/state)."

    def default_names(self, request: Request) -> Mapping[str, str | LeftOut]:
        found = field_uses(request.data)
        left_out = {
            key: LeftOut(key, why_unusual(request, key) or "it follows from the order of episodes and steps")
            for key, use in found.items()
            if use.role == "bookkeeping"
        }
        if TASK in found and not has_task(request):
            left_out[TASK] = LeftOut(TASK, "it is empty in every episode")
        names = {key: _name(key, use, request.data.fields[key]) for key, use in found.items() if key not in left_out}
        printable = {key: "".join(c if c.isprintable() else "_" for c in name) for key, name in names.items()}
        return {**make_distinct(printable, "/"), **left_out}

    def place(self, request: Request, source: str, name: str) -> Mapped | LeftOut:
        if {"", ".", ".."} & set(name.split("/")) or not name.isprintable():
            raise ValueError(f"{name!r} is not a path within a demo's group, such as 'obs/wrist_image'.")
        field = request.field(source)
        if field.kind != "text" and field.dtype.kind not in "biuf":
            return LeftOut(source, f"its type, {field.dtype}, is neither a plain number nor text")
        return Mapped(source, name, name, field)

    def output(self, request: Request, fields: Sequence[Mapped]) -> Output:
        structure, left_out = _Structure(request, fields), list(left_out_metadata(request.data))
        return Output(partial(_write, structure), structure.expected_bytes, range(len(request.data)), left_out)


HDF5 = Hdf5Writer()


def _write(structure: "_Structure", transaction: Transaction) -> Location:
    folder, request, numeric = transaction.space.folder, structure.request, structure.numeric
    # Machines that fill one file on NFS write back whole pages, and so undo each other's bytes where they meet.
    if is_remote(folder) or cluster() is not None:
        skeleton = _Skeleton(request, structure.fields)
        receipt = transaction.write([skeleton])[skeleton.name]
        return transaction.write_joined(skeleton.pieces(folder / skeleton.name, receipt), _FILE_IN_A_FOLDER)
    file = Path(folder, structure.name)
    receipt = transaction.write([structure])[file.name]
    before = starts_of(request.lengths) * sum(mapped.field.nbytes for mapped in numeric)
    share = np.clip(before[-1] // _FILLERS, _LEAST_FILLER_BYTES, _MOST_FILLER_BYTES)
    fillers = [
        # With the structure's token in their names, they do not pass as done once the file is laid out again.
        _Filler(f"{receipt['token']}-{start}", request, numeric, file, range(start, stop), receipt["offsets"])
        for start, stop in runs(before[:-1] // share)
    ]
    transaction.write(fillers)
    return file


def _is_robomimics(key: str) -> bool:
    """Tell whether it is an observation in robomimic's layout, or the simulator's state, which it replays."""
    return key == "states" or (key.count("/") == 1 and key.startswith("obs/"))


def _name(key: str, use: Use, field: Field) -> str:
    """robomimic takes every array directly in `obs` for an observation, and no group."""
    path = "_".join(use.path)
    if use.role == "observation" and _is_robomimics(key) and use.path != ("source_state",):
        return key
    if use.role == "observation":
        # HDF5 has no mark for pictures, so where the shape does not tell, the name must.
        is_told = not field.is_picture or array_kind(path, field.shape, field.dtype) == field.kind
        return f"obs/{path}" if is_told else f"obs/{path}_{field.kind}"
    if use.role == "action" and use.path:
        return f"action_dict/{path}"
    return _MAIN_NAMES.get(use.role) or "/".join(use.path)


@dataclass(frozen=True)
class _Structure:
    """The part that writes the file with its metadata and texts, and with room for every array of numbers."""

    request: Request
    fields: Sequence[Mapped]
    name = "unfinished"

    @property
    def work(self) -> int:
        return len(self.request.data)

    @property
    def expected_bytes(self) -> int:
        fields = [mapped.field for mapped in self.fields]
        step = sum(_BYTES_PER_TEXT * math.prod(own.shape) if own.dtype == TEXT else own.nbytes for own in fields)
        episode = _BYTES_PER_ARRAY * (len(fields) + 4) + metadata_bytes(self.request.data[0])
        return step * sum(self.request.lengths) + episode * len(self.request.data)

    @property
    def numeric(self) -> list[Mapped]:
        """The fields for which it leaves room."""
        return [mapped for mapped in self.fields if mapped.field.dtype != TEXT]

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        """The receipt has, for each demo, the offset of each array of numbers."""
        request, numeric, offsets = self.request, self.numeric, []
        rate = {} if request.data.fps is None else {"fps": request.data.fps}
        with h5py.File(out, "w") as file:
            _limit_cache(file)
            data = file.create_group("data")
            for position, steps in enumerate(request.lengths):
                group = _demo_group(data, position)
                self._describe(group, position)
                group.attrs.update({"num_samples": steps, **rate})
                offsets.append([_reserve(group, mapped.name, steps, mapped.field) for mapped in numeric])
                advance(1)
            environment = data["demo_0"].attrs.get("env_args", _NO_ENVIRONMENT)
            data.attrs.update({"total": sum(request.lengths), "env_args": environment, **rate})
            data.attrs[ATTRIBUTE] = json.dumps(saved_meaning(request, self.fields, self._checksums()))
            for split, name in make_distinct({name: name.replace("/", "_") for name in request.splits}, "/").items():
                file[SPLITS_GROUP + name] = np.array([f"demo_{number}" for number in request.splits[split]], "S")
        return {"token": uuid.uuid4().hex, "offsets": offsets}

    def _checksums(self) -> dict[str, str]:
        """Checksum the first steps of the first and the last demo, in each field of numbers that has a meaning."""
        request, roles, found = self.request, self.request.data.roles, {}
        for mapped in self.fields:
            has_meaning = mapped.field.unit or mapped.field.dimensions or mapped.source in roles.action + roles.state
            if mapped.field.kind == "numeric" and has_meaning:
                ends = (request.values(mapped.source, position) for position in (0, len(request.data) - 1))
                found[mapped.key] = checksum(b"".join(values[:CHECKED_STEPS].tobytes() for values in ends))
        return found

    def _describe(self, group: h5py.Group, position: int) -> None:
        """Write a demo's texts and metadata."""
        request, episode = self.request, self.request.data[position]
        meta = with_source_id(episode)
        for mapped in self.fields:
            if mapped.field.dtype == TEXT:
                texts = request.values(mapped.source, position)
                group[mapped.name] = _storable(texts, mapped.name, episode.id)
                if mapped.name == TASK and texts.ndim == 1:
                    meta["ep_meta"] = _with_language(meta.get("ep_meta"), texts[0])
        for name, value in meta.items():
            if name and name not in _RECOUNTED:
                group.attrs[name.encode(errors="surrogateescape")] = _storable(as_array(value), name, episode.id)


def _with_language(stored: Any, task: str) -> Any:
    """robomimic's language-conditioned policies look for the task in the JSON of `ep_meta`."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.dumps(json.loads("{}" if stored is None else stored) | {"lang": task})
    return stored


def _demo_group(data: h5py.Group, number: int) -> h5py.Group:
    """It keeps the order of creation, which allows large attributes, but no time, so equal data gives equal bytes."""
    properties, ordered = h5p.create(h5p.GROUP_CREATE), h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED
    properties.set_link_creation_order(ordered)
    properties.set_attr_creation_order(ordered)
    properties.set_obj_track_times(False)
    return h5py.Group(h5g.create(data.id, f"demo_{number}".encode(), gcpl=properties))


def _limit_cache(file: h5py.File) -> None:
    """HDF5 would keep the headers of thousands of arrays, at many times their size on disk."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = 128 << 10
    file.id.set_mdc_config(config)


def _storable(values: np.ndarray, name: str, episode_id: str) -> np.ndarray:
    if values.dtype != TEXT:
        return values
    texts = [text.encode(errors="surrogateescape") for text in values.flat]
    if any(b"\0" in text for text in texts):
        raise DataError(
            f"{name!r} of episode {episode_id} has text with a zero byte, which HDF5's strings cannot hold. "
            "Leave it out, or choose another target."
        )
    return np.array(texts, h5py.string_dtype()).reshape(values.shape)


def _reserve(group: h5py.Group, name: str, steps: int, field: Field) -> int:
    parent, _, leaf = name.rpartition("/")
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5d.FILL_TIME_NEVER)
    properties.set_obj_track_times(False)
    holder = group.require_group(parent) if parent else group
    stored, space = h5t.py_create(field.dtype, logical=True), h5s.create_simple((steps, *field.shape))
    array = h5d.create(holder.id, leaf.encode(), stored, space, dcpl=properties)
    if field.names:
        h5py.Dataset(array).attrs["names"] = list(field.names)
    return array.get_offset() or 0  # none if it has no values


@dataclass(frozen=True)
class _Filler:
    """A part that fills in some episodes' arrays. It writes into `file`, and leaves its own file empty."""

    name: str
    request: Request
    fields: Sequence[Mapped]
    file: Path
    positions: range
    offsets: Sequence[Sequence[int]]  # by episode and field
    expected_bytes = 0  # the structure has counted them

    @property
    def work(self) -> int:
        steps = sum(self.request.lengths[position] for position in self.positions)
        return steps * sum(mapped.field.nbytes for mapped in self.fields)

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        with open_for_filling(self.file) as fill:
            for position in self.positions:
                for mapped, offset in zip(self.fields, self.offsets[position], strict=True):
                    for values in self.request.pieces(mapped.source, position):
                        fill(offset, values)
                        offset += values.nbytes
                        advance(values.nbytes)
        return {}


@contextmanager
def open_for_filling(path: Path) -> Iterator[Callable[[int, np.ndarray], None]]:
    """Yields a function that writes values at an offset. They are on disk when the block ends."""
    with path.open("r+b") as file:

        def fill(offset: int, values: np.ndarray) -> None:
            file.seek(offset)
            file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

        yield fill
        file.flush()
        os.fsync(file.fileno())


class _Array(NamedTuple):
    offset: int
    size: int
    position: int
    source: str


class _Skeleton(_Structure):
    """The part that stores the file's structure without the room for its arrays."""

    name = "skeleton"
    expected_bytes = 0  # the pieces count them

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        with tempfile.TemporaryFile() as laid_out:  # its arrays are holes, which take no disk
            receipt, done = super().write(laid_out, advance), 0
            arrays = self._arrays(receipt)
            size = max([laid_out.seek(0, 2), *(last.offset + last.size for last in arrays[-1:])])
            for offset, length in [*(array[:2] for array in arrays), (size, 0)]:
                laid_out.seek(done)
                _copy(laid_out, out, offset - done)
                done = offset + length
        return receipt | {"size": size}

    def pieces(self, stored: Location, receipt: Receipt) -> list[Part]:
        """Return the parts that, joined in order, are the file. `stored` is where the skeleton was written."""
        size, skeleton = receipt["size"], SourceFile.at(stored)
        share = max(min(size // _PIECES, _USUAL_MOST_BYTES), size // _MOST_PIECES, uploads.CHUNK_BYTES)
        pieces: list[Part] = []
        start = skipped = 0
        for arrays, stop in _grouped(self._arrays(receipt), share, size):
            name = f"{receipt['token']}-{len(pieces)}"
            pieces.append(_Piece(name, self.request, range(start, stop), arrays, skeleton, start - skipped))
            start, skipped = stop, skipped + sum(array.size for array in arrays)
        return pieces

    def _arrays(self, receipt: Receipt) -> list[_Array]:
        """Return them in the file's order, which is not the episodes', as HDF5 puts small arrays into gaps."""
        return sorted(
            _Array(offset, size, position, mapped.source)
            for position, offsets in enumerate(receipt["offsets"])
            for mapped, offset in zip(self.numeric, offsets, strict=True)
            if (size := self.request.lengths[position] * mapped.field.nbytes)
        )


def _grouped(arrays: list[_Array], share: int, size: int) -> Iterator[tuple[list[_Array], int]]:
    """Yield each piece's arrays, and its end. All but the last have `share` bytes or more."""
    first = start = 0
    for number, array in enumerate(arrays):
        if array.offset - start >= share:
            yield arrays[first:number], array.offset
            first, start = number, array.offset
    yield arrays[first:], size


@dataclass(frozen=True)
class _Piece:
    """A part that is one stretch of the finished file: some of the skeleton, with its arrays put in."""

    name: str
    request: Request
    span: range  # of the file's bytes
    arrays: Sequence[_Array]
    skeleton: SourceFile
    place_in_skeleton: int

    @property
    def work(self) -> int:
        return sum(array.size for array in self.arrays)

    @property
    def expected_bytes(self) -> int:
        return len(self.span)

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        forget_listings(self.skeleton.path)  # a worker may have seen its folder before it was there
        with self.skeleton.stream() as skeleton:
            skeleton.seek(self.place_in_skeleton)
            for array in self.arrays:
                _copy(skeleton, out, array.offset - self.span.start - out.tell())
                for values in self.request.pieces(array.source, array.position):
                    advance(out.write(values.tobytes()))
            _copy(skeleton, out, len(self.span) - out.tell())
        return {}


def _copy(source: IO[bytes], out: IO[bytes], size: int) -> None:
    for done in range(0, size, _COPIED_AT_ONCE):
        wanted = min(_COPIED_AT_ONCE, size - done)
        out.write(source.read(wanted).ljust(wanted, b"\0"))  # HDF5 may have reserved more than it wrote
