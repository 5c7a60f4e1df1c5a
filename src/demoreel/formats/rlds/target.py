"""The target `rlds`: a TFDS folder with its splits, shards and features, and one record for each episode."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from demoreel.dataset.column import runs, starts_of
from demoreel.dataset.field import TASK, TEXT, TEXT_FIELD, Field
from demoreel.dataset.view import View
from demoreel.formats.rlds import writer
from demoreel.formats.rlds.features import Feature
from demoreel.formats.rlds.frames import CODECS, frames_of
from demoreel.formats.rlds.shards import read_splits
from demoreel.formats.saved_meaning import FILE
from demoreel.formats.writing import metadata
from demoreel.formats.writing.base import LeftOut, Mapped
from demoreel.formats.writing.flags import FLAGS, is_flag, usual
from demoreel.formats.writing.lacking import lacking_vectors
from demoreel.formats.writing.naming import Use, distinct, uses
from demoreel.formats.writing.request import Request
from demoreel.formats.writing.task_text import repeats_task
from demoreel.output.job import Advance, Receipt
from demoreel.runtime.threads import Once

STEPS = "steps/"
_USUAL_SPLITS = ("train", "val", "valid", "validation", "test")
_VERSION = re.compile(r"(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*)){2}")
_SHARDS = 64
_LEAST_SHARD_BYTES, _MOST_SHARD_BYTES = 4 << 20, 256 << 20
_EPISODES_MEASURED = 3
_INSTRUCTION = "language_instruction"


class RldsOutput:
    def __init__(self, request: Request, fields: Sequence[Mapped]) -> None:
        is_versioned = _VERSION.fullmatch(request.name)
        self._version = request.name if is_versioned else "1.0.0"
        self._name = _dataset_name(request.parent if is_versioned else request.name)
        self._records = _Records(request, fields)
        self._splits, self.left_out = _disjoint_splits(request)
        self.left_out += [*metadata.left_out(request.data[0]), *request.extras.left_out()]
        if request.data.fps is not None:
            self.left_out.append(
                LeftOut(
                    f"the rate, {request.data.fps:g} per second",
                    "RLDS has no place for it, so only demoreel reads it back",
                )
            )
        self.order = [position for positions in self._splits.values() for position in positions]
        self.parts = list(self._shards(request))

    def _shards(self, request: Request) -> Iterator["_Shard"]:
        sizes = request.data.lengths * self._records.step_bytes() + metadata.expected_bytes(request.data[0])
        share = np.clip(sizes.sum() // _SHARDS, _LEAST_SHARD_BYTES, _MOST_SHARD_BYTES)
        for split, positions in self._splits.items():
            spans = list(runs(starts_of(sizes[positions])[:-1] // share))
            for number, (start, stop) in enumerate(spans):
                name, own = writer.shard_name(self._name, split, number, len(spans)), positions[start:stop]
                work = int(request.data.lengths[own].sum()) * len(self._records.features)
                yield _Shard(name, split, own, work, int(sizes[own].sum()), self._records)

    def finish(self, folder: Path, receipts: Mapping[str, Receipt]) -> None:
        splits = {
            split: [
                (len(shard.positions), receipts[shard.name]["bytes"]) for shard in self.parts if shard.split == split
            ]
            for split in self._splits
        }
        (folder / "features.json").write_bytes(self._records.features_json())
        (folder / "dataset_info.json").write_bytes(writer.dataset_info_json(self._name, self._version, splits))


def _dataset_name(text: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    return name if name[:1].isalpha() else f"dataset_{name}".rstrip("_")


def _disjoint_splits(request: Request) -> tuple[dict[str, list[int]], list[LeftOut]]:
    """An episode is stored in its split, so it has just one. Where splits overlap, the usual ones win."""
    taken: set[int] = set()
    left_out = {}
    for name in sorted(request.splits, key=lambda name: name not in _USUAL_SPLITS):
        if taken.isdisjoint(request.splits[name]):
            taken.update(request.splits[name])
        else:
            left_out[name] = LeftOut(
                f"the split {name!r}", "it shares episodes with another, which RLDS does not allow"
            )
    kept = {name: re.sub(r"[^A-Za-z0-9_-]", "_", name) or "_" for name in request.splits if name not in left_out}
    names = distinct(kept, "/", taken=("all",))  # TFDS's name for the union
    splits = {names[name]: request.splits[name] for name in kept}
    if rest := [position for position in range(len(request.data)) if position not in taken]:
        splits[distinct({"": "other" if "train" in splits else "train"}, "/", tuple(splits))[""]] = rest
    return splits, list(left_out.values())


class _Records:
    """The features of an episode, and their values."""

    def __init__(self, request: Request, fields: Sequence[Mapped]) -> None:
        self._request, self._fields = request, fields
        self._frames = {mapped.name: found for mapped in fields if (found := frames_of(request, mapped.source))}
        stored = {mapped.key for mapped in fields}
        self._new_flags = {key: Feature(STEPS + key, np.dtype(bool)) for key in FLAGS if key not in stored}
        self._metadata = Once(lambda: _metadata_features(request.data))
        self.features = [
            Feature(mapped.name, mapped.field.dtype, mapped.field.shape, "image")
            if mapped.name in self._frames
            else writer.tensor_feature(mapped.name, mapped.field)
            for mapped in fields
        ]

    def __getstate__(self) -> dict[str, object]:
        self._metadata()  # here, or each worker would go through all episodes
        return vars(self)

    def step_bytes(self) -> int:
        """From the first steps of a few episodes."""
        positions = np.unique(np.linspace(0, len(self._request.data) - 1, _EPISODES_MEASURED).astype(int)).tolist()
        pairs = list(zip(self._fields, self.features, strict=True))
        firsts = [next(self._encoded(*pair, position)) for position in positions for pair in pairs]
        stored = sum(sum(map(len, chunks)) / steps for steps, chunks in firsts) / len(positions)
        return int(stored) + len(self._new_flags)

    def features_json(self) -> bytes:
        formats = {name: frames.codec for name, frames in self._frames.items()}
        notes = {mapped.name: ", ".join(mapped.field.names) for mapped in self._fields if mapped.field.names}
        about_episodes = [feature for feature, _ in self._metadata().values()]
        return writer.features_json([*self.features, *self._new_flags.values(), *about_episodes], formats, notes)

    def write(self, out: IO[bytes], position: int, advance: Advance) -> int:
        episode, size, lists = self._request.data[position], 0, []
        where = f"Episode {episode.id}"
        for mapped, feature in zip(self._fields, self.features, strict=True):
            values: writer.Chunks = []
            for steps, chunks in self._encoded(mapped, feature, position):
                values += chunks
                writer.require_fits(size := size + sum(map(len, chunks)), where)
                advance(steps)
            lists.append((feature, values))
        for key, flag in self._new_flags.items():
            lists.append((flag, writer.encode_rows(flag, usual(key, len(episode)))))
        meta = metadata.with_source_id(episode)
        for key, (feature, is_json) in self._metadata().items():
            value = metadata.as_json(meta.get(key)) if is_json else metadata.as_array(meta[key])
            lists.append((feature, writer.encode_rows(feature, value[None])))
        return writer.write_record(out, lists, where)

    def _encoded(self, mapped: Mapped, feature: Feature, position: int) -> Iterator[tuple[int, writer.Chunks]]:
        """A number of steps at a time, and their bytes."""
        if mapped.name in self._frames:
            return ((1, writer.items([data])) for data in self._frames[mapped.name].of_episode(position))
        pieces = self._request.pieces(mapped.source, position)
        return ((len(rows), writer.encode_rows(feature, rows)) for rows in pieces)


def _metadata_features(data: View) -> dict[str, tuple[Feature, bool]]:
    """By key, with whether it is JSON text, as it is unless every episode has a value of one shape and type."""
    forms: dict[str, Counter[Field]] = {}
    for episode in data:
        for key, value in metadata.with_source_id(episode).items():
            array = metadata.as_array(value)
            form = Field(array.shape, array.dtype.newbyteorder("="), "text" if array.dtype == TEXT else "numeric")
            forms.setdefault(key, Counter())[form] += 1
    names = distinct({key: "/".join(re.findall(r"[\w. -]+", key)) or "_" for key in forms}, "/")
    features = {}
    for key, counts in forms.items():
        ((form, count),) = counts.most_common(1)
        is_json = count < len(data)
        features[key] = (
            writer.tensor_feature(f"episode_metadata/{names[key]}", TEXT_FIELD if is_json else form),
            is_json,
        )
    return features


@dataclass(frozen=True)
class _Shard:
    name: str
    split: str
    positions: Sequence[int]
    work: int
    expected_bytes: int
    records: _Records

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        return {"bytes": sum(self.records.write(out, position, advance) for position in self.positions)}


class _Target:
    needs_fps = False
    options: Sequence[str] = ("codec", "quality")
    opened_by = "dataset_info.json"

    def own_files(self, request: Request, folder: Path, names: Sequence[str]) -> Collection[str]:
        shards = {shard.path for split in read_splits(folder / self.opened_by).values() for shard in split}
        return {self.opened_by, "features.json", FILE, *(name for name in names if str(folder / name) in shards)}

    def vectors(self, data: View) -> Mapping[str, str]:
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
        if not field.nbytes:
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
