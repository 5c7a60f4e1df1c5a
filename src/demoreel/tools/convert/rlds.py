"""The target `rlds`: a TFDS folder with one record for each episode."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from demoreel.dataset.dataset import Dataset
from demoreel.dataset.field import TASK, Field
from demoreel.formats.rlds import writer
from demoreel.formats.rlds.shards import read_splits
from demoreel.formats.saved_meaning import FILE
from demoreel.tools.convert.flags import FLAGS, is_flag
from demoreel.tools.convert.lacking import lacking_vectors
from demoreel.tools.convert.request import Request
from demoreel.tools.convert.rlds_frames import CODECS, frames_of
from demoreel.tools.convert.rlds_output import STEPS, RldsOutput
from demoreel.tools.convert.roles import Use, distinct, uses
from demoreel.tools.convert.target import LeftOut, Mapped
from demoreel.tools.convert.task_text import repeats_task

_INSTRUCTION = "language_instruction"


class _Target:
    needs_fps = False
    options: Sequence[str] = ("codec", "quality")
    opened_by = "dataset_info.json"

    def own_files(self, request: Request, folder: Path, names: Sequence[str]) -> Collection[str]:
        shards = {shard.path for split in read_splits(folder / self.opened_by).values() for shard in split}
        return {self.opened_by, "features.json", FILE, *(name for name in names if str(folder / name) in shards)}

    def vectors(self, data: Dataset) -> Mapping[str, str]:
        """The loaders of an RLDS dataset know it by its own keys."""
        return {} if data.format == "rlds" else {"action": f"{STEPS}action", "state": f"{STEPS}observation/state"}

    def needs_rgb(self, camera: Field) -> bool:
        return False

    def lacking(self, request: Request, fields: Sequence[Mapped]) -> Iterable[str]:
        has_parts = request.data.format == "rlds" and request.data.roles.action
        return () if has_parts else lacking_vectors(request, fields, {"action": f"{STEPS}action"})

    def default_names(self, request: Request) -> Mapping[str, str | LeftOut]:
        _check_options(request)
        names: dict[str, str] = {}
        flags: dict[str, str] = {}
        left_out: dict[str, LeftOut] = {}
        for key, use in uses(request.data).items():
            keeps_own = request.data.format == "rlds" and key != TASK
            name = key if keeps_own else _name(use, request.data.fields[key])
            if is_flag(key, request.data.fields[key]):
                flags[key] = key
            elif key in FLAGS:
                names[key] = f"source_{key}"
            elif use.role == "bookkeeping":
                left_out[key] = LeftOut(key, "it follows from the order of episodes and steps")
            elif name != _INSTRUCTION or key == TASK:
                names[key] = name
            elif repeats_task(request, key):
                left_out[key] = LeftOut(key, f"it is the task, which is written as {STEPS}{_INSTRUCTION}")
            else:
                names[key] = f"source_{name}"
        names = distinct({key: _beside_its_whole(name, names.values()) for key, name in names.items()}, "/", FLAGS)
        return {**{key: STEPS + name for key, name in (names | flags).items()}, **left_out}

    def place(self, request: Request, source: str, name: str) -> Mapped | LeftOut:
        key = name.removeprefix(STEPS)
        if key == source and is_flag(key, request.field(key)):
            return Mapped(key, STEPS + key, key, request.field(key))
        if "" in key.split("/") or not key.isprintable() or key.partition("/")[0] in FLAGS:
            raise ValueError(f"{name!r} is not a free path within the steps, such as 'steps/observation/wrist_image'.")
        field = request.field(source)
        if not writer.holds(field):
            return LeftOut(source, f"TFDS has no type for {field.dtype}")
        if not field._step_bytes:
            return LeftOut(source, "its steps hold no values")
        frames = frames_of(request, source)
        if frames is None:
            return Mapped(source, STEPS + key, key, field)
        with_channels = replace(field, shape=(*field.shape, 1)[:3])
        # Even a copied JPEG reads back a little differently, as TensorFlow decodes with the fast transform.
        return Mapped(source, STEPS + key, key, with_channels, frames.stored_as, lossy=frames.codec == "jpeg")

    def output(self, request: Request, fields: Sequence[Mapped]) -> RldsOutput:
        return RldsOutput(request, fields)


RLDS = _Target()


def _check_options(request: Request) -> None:
    codec, quality = request.options.codec, request.options.quality
    if codec not in (None, *CODECS):
        raise ValueError(f"The codec of RLDS frames is 'jpeg' or 'png', not {codec!r}.")
    if quality is not None and (codec == "png" or not 1 <= quality <= 100):
        raise ValueError(f"The quality of RLDS frames is that of JPEG, from 1 to 100; PNG has none. Given: {quality}.")


def _beside_its_whole(name: str, names: Iterable[str]) -> str:
    """A feature cannot be a group too. The whole keeps the usual name, and its parts go beside it."""
    whole = min((other for other in names if name.startswith(f"{other}/")), key=len, default=None)
    if whole is None:
        return name
    return ("action_dict/" if whole == "action" else f"{whole}_") + name[len(whole) + 1 :]


def _name(use: Use, field: Field) -> str:
    if use.role in ("observation", "action"):
        path = (use.role, *use.path)
    elif use.role == "done":
        path = ("is_terminal" if field.dtype == bool and not field.shape else "done",)
    else:
        path = {"task": (_INSTRUCTION,), "reward": ("reward",)}.get(use.role, use.path)
    return "/".join(re.sub(r"[^\w-]", "_", part) for part in path)
