"""The target `hdf5`: one file in robomimic's layout. It is laid out first, and then threads fill in its arrays."""

import json
import math
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from demoreel.dataset.column import runs, starts_of
from demoreel.dataset.field import TASK, TEXT, Field, array_kind
from demoreel.dataset.view import View
from demoreel.formats.hdf5 import writer
from demoreel.formats.hdf5.pieces import Skeleton
from demoreel.formats.saved_meaning import CHECKED_STEPS, checksum
from demoreel.formats.writing import metadata
from demoreel.formats.writing.base import LeftOut, Mapped
from demoreel.formats.writing.flags import why_unusual
from demoreel.formats.writing.lacking import lacking_vectors
from demoreel.formats.writing.naming import Use, distinct, uses
from demoreel.formats.writing.request import Request
from demoreel.formats.writing.saving import saved_meaning
from demoreel.formats.writing.task_text import has_task
from demoreel.output.job import Advance, Part, Receipt
from demoreel.output.staging import ITSELF

_FILLERS = 64
_LEAST_FILLER_BYTES, _MOST_FILLER_BYTES = 4 << 20, 256 << 20
_BYTES_PER_ARRAY, _BYTES_PER_TEXT = 500, 64
_MAIN_NAMES = {"action": "actions", "reward": "rewards", "done": "dones", "task": TASK}


class _Target:
    needs_fps = False
    options: Sequence[str] = ()
    opened_by = ITSELF

    def own_files(self, request: Request, folder: Path, names: Sequence[str]) -> Collection[str]:
        return ()

    def vectors(self, data: View) -> Mapping[str, str]:
        """robomimic's policies take several observations, so a state that is in its layout stays as it is."""
        is_laid_out = all(map(_is_robomimics, data.roles.state))
        return {"action": "actions"} | ({} if is_laid_out else {"state": "obs/state"})

    def needs_rgb(self, camera: Field) -> bool:
        return False

    def lacking(self, request: Request, fields: Sequence[Mapped]) -> Iterator[str]:
        yield from lacking_vectors(request, fields, {"action": "actions"})
        if not any(mapped.name.startswith("obs/") for mapped in fields):
            yield "There is nothing under 'obs', where robomimic looks for observations. Map one (--map KEY=obs/state)."

    def default_names(self, request: Request) -> Mapping[str, str | LeftOut]:
        found = uses(request.data)
        left_out = {
            key: LeftOut(key, why_unusual(request, key) or "it follows from the order of episodes and steps")
            for key, use in found.items()
            if use.role == "bookkeeping"
        }
        if TASK in found and not has_task(request):
            left_out[TASK] = LeftOut(TASK, "it is empty in every episode")
        names = {key: _name(key, use, request.data.fields[key]) for key, use in found.items() if key not in left_out}
        printable = {key: "".join(c if c.isprintable() else "_" for c in name) for key, name in names.items()}
        return {**distinct(printable, "/"), **left_out}

    def place(self, request: Request, source: str, name: str) -> Mapped | LeftOut:
        if {"", ".", ".."} & set(name.split("/")) or not name.isprintable():
            raise ValueError(f"{name!r} is not a path within a demo's group, such as 'obs/wrist_image'.")
        field = request.field(source)
        if not writer.holds(field):
            return LeftOut(source, f"its type, {field.dtype}, is neither a plain number nor text")
        return Mapped(source, name, name, field)

    def output(self, request: Request, fields: Sequence[Mapped]) -> "_Output":
        return _Output(request, fields, [*metadata.left_out(request.data[0]), *request.extras.left_out()])


HDF5 = _Target()


def _is_robomimics(key: str) -> bool:
    """Whether it is an observation in robomimic's layout, or the simulator's state, which it replays."""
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
class _Output:
    request: Request
    fields: Sequence[Mapped]
    left_out: Sequence[LeftOut]

    @property
    def parts(self) -> Sequence[Part]:
        return [_Layout(self.request, self.fields)]

    @property
    def order(self) -> Sequence[int]:
        return range(len(self.request.data))

    @property
    def skeleton(self) -> Skeleton:
        return Skeleton(self.parts[0], self.request, self._numeric)

    @property
    def _numeric(self) -> list[Mapped]:
        return [mapped for mapped in self.fields if mapped.field.dtype != TEXT]

    def pieces(self, skeleton: Path, receipt: Receipt) -> Sequence[Part]:
        return self.skeleton.pieces(skeleton, receipt)

    def fillers(self, file: Path, receipt: Receipt) -> Sequence[Part]:
        numeric = self._numeric
        before = starts_of(self.request.lengths) * sum(mapped.field.nbytes for mapped in numeric)
        share = np.clip(before[-1] // _FILLERS, _LEAST_FILLER_BYTES, _MOST_FILLER_BYTES)
        return [
            # With the layout's token in their names, they do not pass as done once the file is laid out again.
            _Filler(f"{receipt['token']}-{start}", self.request, numeric, file, range(start, stop), receipt["offsets"])
            for start, stop in runs(before[:-1] // share)
        ]

    def finish(self, folder: Path, receipts: Mapping[str, Receipt]) -> None:
        """The file is whole once it is filled."""


@dataclass(frozen=True)
class _Layout:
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
        episode = _BYTES_PER_ARRAY * (len(fields) + 4) + metadata.expected_bytes(self.request.data[0])
        return step * sum(self.request.lengths) + episode * len(self.request.data)

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        request = self.request
        splits = distinct({name: name.replace("/", "_") for name in request.splits}, "/")
        masks = {splits[name]: positions for name, positions in request.splits.items()}
        meaning = json.dumps(saved_meaning(request, self.fields, self._checksums()))
        offsets = writer.lay_out(out, self._demos(advance), masks, request.data.fps, meaning)
        return {"token": uuid.uuid4().hex, "offsets": offsets}

    def _checksums(self) -> dict[str, str]:
        """Of the first steps of the first and the last demo, for the fields of numbers of which something is known."""
        request, roles, found = self.request, self.request.data.roles, {}
        for mapped in self.fields:
            field = mapped.field
            if field.kind == "numeric" and (
                field.unit or field.dimensions or mapped.source in roles.action + roles.state
            ):
                ends = (request.values(mapped.source, position) for position in (0, len(request.data) - 1))
                found[mapped.key] = checksum(b"".join(values[:CHECKED_STEPS].tobytes() for values in ends))
        return found

    def _demos(self, advance: Advance) -> Iterator[writer.Demo]:
        for position, episode in enumerate(self.request.data):
            texts = {
                mapped.name: self.request.values(mapped.source, position)
                for mapped in self.fields
                if mapped.field.dtype == TEXT
            }
            meta = metadata.with_source_id(episode)
            if TASK in texts and texts[TASK].ndim == 1:
                meta["ep_meta"] = _with_language(meta.get("ep_meta"), texts[TASK][0])
            attributes = {key: metadata.as_array(value) for key, value in meta.items() if key}
            arrays = {mapped.name: mapped.field for mapped in self.fields if mapped.name not in texts}
            yield writer.Demo(episode.id, len(episode), arrays, texts, attributes)
            advance(1)


def _with_language(stored: Any, task: str) -> Any:
    """robomimic's language-conditioned policies look for the task in the JSON of `ep_meta`."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.dumps(json.loads("{}" if stored is None else stored) | {"lang": task})
    return stored


@dataclass(frozen=True)
class _Filler:
    name: str
    request: Request
    fields: Sequence[Mapped]
    file: Path
    positions: range
    offsets: Sequence[Sequence[int]]  # by episode and field
    expected_bytes = 0  # the layout has counted them

    @property
    def work(self) -> int:
        steps = sum(self.request.lengths[position] for position in self.positions)
        return steps * sum(mapped.field.nbytes for mapped in self.fields)

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        with writer.filling(self.file) as fill:
            for position in self.positions:
                for mapped, offset in zip(self.fields, self.offsets[position], strict=True):
                    for values in self.request.pieces(mapped.source, position):
                        fill(offset, values)
                        offset += values.nbytes
                        advance(values.nbytes)
        return {}
