"""LeRobot as a writer for `convert`."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from demoreel.dataset.field import TASK, Field
from demoreel.dataset.view import View
from demoreel.errors import listing
from demoreel.formats.lerobot.metadata import DatasetFiles, read_info
from demoreel.formats.lerobot.writer.card import card
from demoreel.formats.lerobot.writer.features import CopiedClip, Feature, check_options, feature_of, why_unstorable
from demoreel.formats.lerobot.writer.kept_meta import KeptMeta
from demoreel.formats.lerobot.writer.metadata import (
    FILE_PER_EPISODE,
    SHARED_FILES,
    EpisodeEntry,
    FileSpan,
    Version,
    write_json,
    write_text_table,
)
from demoreel.formats.lerobot.writer.names import default_names, require_allowed, source_list
from demoreel.formats.lerobot.writer.source import LEROBOT_META, VECTORS, SourceInfo, shared_content, without_info
from demoreel.formats.lerobot.writer.steps import DataFile, Statistics, Steps, VideoFile
from demoreel.formats.options import Option
from demoreel.formats.writing.base import LeftOut, Mapped, Output, Request, Writer
from demoreel.formats.writing.credits import CARD, NOTICE, credits_of, is_carried, is_unedited_card
from demoreel.formats.writing.metadata import Extras, write_folder
from demoreel.formats.writing.naming import make_distinct
from demoreel.formats.writing.privacy import is_private
from demoreel.formats.writing.training import lacking_vectors
from demoreel.output.parts import Receipt
from demoreel.runtime.threads import usable_cores
from demoreel.storage.locations import Location, as_path

_DATA_FILE_BYTES = 100 << 20
_VIDEO_FILE_PIXEL_BYTES = 8 << 30  # a minute or two of encoding
# LeRobot compares frame times as float32 to within 1e-4 s, which fails in longer videos.
_VIDEO_FILE_SECONDS = 500
_FILES_TO_SHARE = 8  # frames go into at least so many files, if there are the episodes, to keep the cores busy
MODALITY = "meta/modality.json"
_ALWAYS_TRUE = ("tools",)  # the functions that a policy may call, which depend on no episode
_Entries = dict[str, dict[str, Any]]
_KEY = "original_key"
_WHOLE = "all"


class LeRobotWriter(Writer):
    needs_fps = True
    options = MappingProxyType(
        {
            "codec": Option(str, "The codec of colour frames."),
            "quality": Option(int, "That of the codec."),
            "keyframe_interval": Option(int, "How many video frames lie between key frames."),
            "modality": Option(bool, "Also write GR00T's modality.json."),
            "license": Option(str, "The licence that the dataset card states, in place of the source's."),
        }
    )
    opened_by = "meta/info.json"

    def __init__(self, version: Version, is_exact: bool = False) -> None:
        self.name, self._version, self._is_exact = f"lerobot-{version.name}", version, is_exact

    def exact(self) -> Writer:
        return LeRobotWriter(self._version, is_exact=True)

    def own_files(self, request: Request, folder: Location, names: Sequence[str]) -> Collection[str]:
        files, extras = DatasetFiles.of(read_info(folder)), Extras(request.data)
        groups = (files.data, list(files.text_lists.values()), *files.videos.values())
        notices = set(map(without_info, credits_of(request.data).files().values()))
        declared = {as_path(file.path) for group in groups for file in group}

        def is_own(name: str) -> bool:
            if folder / name in declared or LEROBOT_META.fullmatch(name):
                return True
            if name == MODALITY and request.options["modality"]:  # often hand-written, so only for a new one
                return True
            if NOTICE.fullmatch(name):
                content = (folder / name).read_bytes()
                return is_unedited_card(content) or without_info(content) in notices
            original = shared_content(extras, name)
            return original is not None and original == (folder / name).read_bytes()

        return set(filter(is_own, names))

    def vectors(self, data: View) -> Mapping[str, str]:
        # LeRobot goes on recording only into a dataset that has the very features of its robot.
        return {} if self._is_exact and data.format == "lerobot" else VECTORS

    def needs_rgb(self, camera: Field) -> bool:
        channels = (*camera.shape, 1)[2]
        return camera.dtype == np.uint8 and (channels == 4 or (channels == 1 and not self._version.knows_one_channel))

    def lacking(self, request: Request, fields: Sequence[Mapped]) -> Iterator[str]:
        yield from lacking_vectors(request, fields, VECTORS)
        features = self._features(request, [one for one in fields if one.field.is_picture])
        yield from _lacking_cameras(request, fields, [one.name for one in features if one.storage != "values"])

    def default_names(self, request: Request) -> Mapping[str, str | LeftOut]:
        check_options(request.options)
        if (licence := request.options["license"]) is not None and (not licence.strip() or is_private(licence)):
            raise ValueError("license takes the name of a licence, such as 'cc-by-4.0', and no path.")
        return default_names(request)

    def place(self, request: Request, source: str, name: str) -> Mapped | LeftOut:
        require_allowed(request, source, name)
        if why := why_unstorable(request.field(source)):
            return LeftOut(source, why)
        return feature_of(request, self._version, source, name, self._is_exact).mapped

    def output(self, request: Request, fields: Sequence[Mapped]) -> Output:
        layout = _Layout(request, self._version, self._features(request, fields))
        write = partial(write_folder, request, fields, layout.parts, layout.describe, self.opened_by)
        expected_bytes = sum(part.expected_bytes for part in layout.parts)
        return Output(write, expected_bytes, range(len(request.data)), layout.left_out())

    def _features(self, request: Request, fields: Sequence[Mapped]) -> list[Feature]:
        return [feature_of(request, self._version, one.source, one.name, self._is_exact) for one in fields]


V30 = LeRobotWriter(SHARED_FILES)
V21 = LeRobotWriter(FILE_PER_EPISODE)


class _Layout:
    """Shares the episodes among files of steps and videos, and once those are written, describes them under meta/."""

    def __init__(self, request: Request, version: Version, features: Sequence[Feature]) -> None:
        self._request, self._version, self._source_info = request, version, SourceInfo(request.data)
        self._steps = Steps(request, features)
        self._carried = _CarriedExtras(self._steps, self._source_info)
        self._meta, self._credits = KeptMeta(request.data), credits_of(request.data, request.options["license"])
        self._data = self._data_files()
        self._videos = {one.name: self._video_files(one) for one in features if one.storage == "video"}
        videos = [file for files in self._videos.values() for file in files]
        threads = max(1, usable_cores() // max(1, len(videos)))
        self.parts: list[DataFile | VideoFile] = [*self._data, *(replace(file, threads=threads) for file in videos)]

    def left_out(self) -> list[LeftOut]:
        found = []
        if scattered := [repr(name) for name in self._request.splits if name not in self._splits()]:
            found.append(LeftOut(f"the splits {listing(scattered)}", "LeRobot's splits are unbroken runs of episodes"))
        return [*found, *self._meta.left_out(), *self._carried.left_out()]

    def describe(self, folder: Path, receipts: Mapping[str, Receipt]) -> None:
        steps, meta = self._steps, folder / "meta"
        statistics = Statistics(steps, [receipts[part.name] for part in self.parts])
        meta.mkdir(exist_ok=True)
        self._version.write_lists(meta, steps.tasks(), self._episodes(statistics), steps.fps)
        for name, texts in steps.lists().items():
            if name != TASK:
                write_text_table(meta, name, texts)
        write_json(meta / "stats.json", statistics.of_all())
        if self._request.options["modality"]:
            write_json(meta / "modality.json", modality(steps.features, self._source_info))
        write_json(meta / "info.json", (info := self._info()) | self._carried.entries)
        self._carried.write(folder)
        meta_keys = dict.fromkeys(key for own in self._meta.metas for key in own)
        for name, content in {**self._credits.files(), CARD: card(info, self._credits, meta_keys)}.items():
            (folder / name).write_bytes(content)

    def _data_files(self) -> list[DataFile]:
        steps, version = self._steps, self._version
        most = _DATA_FILE_BYTES / steps.row_bytes
        if any(feature.field.is_picture and feature.storage != "video" for feature in steps.features):
            most = min(most, steps.starts[-1] / _FILES_TO_SHARE)
        return [DataFile(version.path(file), steps, group) for file, group in enumerate(self._groups(most))]

    def _video_files(self, camera: Feature) -> list[VideoFile]:
        steps, version = self._steps, self._version
        most = min(
            _VIDEO_FILE_SECONDS * steps.fps,
            _VIDEO_FILE_PIXEL_BYTES / camera.field.nbytes,
            steps.starts[-1] / _FILES_TO_SHARE,
        )
        groups = enumerate(self._groups(most, camera.clips))
        return [VideoFile(version.path(n, camera.name), steps, camera.in_episode(own[0]), own) for n, own in groups]

    def _groups(self, most_steps: float, clips: Sequence[CopiedClip] = ()) -> Iterator[range]:
        """Yield the episodes of each file. Their clips can be joined, and only a single one may exceed `most_steps`."""
        starts, first = self._steps.starts.tolist(), 0
        for episode in range(1, len(starts) - 1):
            is_alike = not clips or clips[episode].setup == clips[first].setup
            if not (self._version.shares_files and is_alike and starts[episode + 1] - starts[first] <= most_steps):
                yield range(first, episode)
                first = episode
        yield range(first, len(starts) - 1)

    def _episodes(self, statistics: Statistics) -> Iterator[EpisodeEntry]:
        steps, clips = self._steps, {name: self._places(files) for name, files in self._videos.items()}
        for number, rows in enumerate(self._places(self._data)):
            own = {name: next(places) for name, places in clips.items()}
            stats = statistics.of_episode(number)
            yield EpisodeEntry(
                number, steps.tasks_of(number), steps.starts.item(number), rows, own, stats, self._meta.columns(number)
            )

    def _places(self, files: Sequence[DataFile | VideoFile]) -> Iterator[FileSpan]:
        starts = self._steps.starts
        for number, file in enumerate(files):
            for episode in file.episodes:
                yield FileSpan(number, *(starts[episode : episode + 2] - starts[file.episodes[0]]).tolist())

    def _splits(self) -> dict[str, str]:
        splits = self._request.splits or {"train": list(range(len(self._request.data)))}
        return {name: f"{own[0]}:{own[-1] + 1}" for name, own in splits.items() if own[-1] + 1 - own[0] == len(own)}

    def _info(self) -> dict[str, Any]:
        steps, version = self._steps, self._version
        robots = {one.robot if one.format == "lerobot" else "" for one in self._credits.sources}  # a pack keeps them
        robot = self._source_info.robot_type or (robots.pop() if len(robots) == 1 else None) or None
        fps = int(steps.fps) if steps.fps.is_integer() else steps.fps
        features = {one.name: one.declaration(version, fps) for one in steps.features}
        return version.info(features, fps, steps.lengths, len(steps.tasks()), self._splits(), robot)


class _CarriedExtras:
    """Those of a source's extra files, and entries of info.json, that are still true of the output.

    What demoreel cannot read may refer to any episode, step, task or field, so it goes only into a whole copy.
    """

    def __init__(self, steps: Steps, source_info: SourceInfo) -> None:
        self._extras, self._has_modality = Extras(steps.request.data), steps.request.options["modality"]
        files, entries = self._extras.files, self._extras.entries
        is_copy = bool(files or entries) and source_info.is_lerobot and _is_whole_copy(steps, source_info)
        # The source's own list of subtasks may say more than the one that is written, so it is kept if it still fits.
        numbered = [one.name.removesuffix("_index") for one in steps.features if one.name == one.source]
        tables = {table: name for name in numbered for table in files if table.rpartition(".")[0] == f"meta/{name}s"}
        written = steps.lists() if tables else {}
        self._rewritten = [
            table
            for table, name in tables.items()
            if name in written and written[name] != source_list(steps.request, name)
        ]
        self._files = [
            name
            for name in files
            if name in tables or (is_copy and name.startswith("meta/") and name != MODALITY)
            if name not in self._rewritten and shared_content(self._extras, name) is not None
        ]
        self.entries: dict[str, Any] = {
            name: values[0]
            for name, values in entries.items()
            if (is_copy or name in _ALWAYS_TRUE) and all(value == values[0] for value in values)
        }

    def left_out(self) -> Iterator[LeftOut]:
        if MODALITY in self._extras.files and not self._has_modality:
            yield LeftOut(f"the source's {MODALITY}", "it is written only with modality=True (--modality)")
        why = "it may not be true of the output. Copy it if it is"
        notices = [
            name
            for name, paths in self._extras.files.items()
            if NOTICE.fullmatch(name) and all(path.is_file() and is_carried(path) for path in paths if path)
        ]
        yield from self._extras.left_out({*notices, *self._files, *self._rewritten, *self.entries, MODALITY}, why)

    def write(self, folder: Path) -> None:
        for name in self._files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(shared_content(self._extras, name) or b"")


def _is_whole_copy(steps: Steps, source_info: SourceInfo) -> bool:
    """Tell whether every episode, step, task and field keeps its number or name, and frames their size."""
    request, data = steps.request, steps.request.data
    names = {one.name for one in steps.features if one.source in (one.name, "")}
    return (
        not (data.source.edits or data.source.missing or request.size)
        and np.array_equal(data.episodes, np.arange(len(data.source.ids)))
        and data.ids == [str(number) for number in range(len(data))]
        and names >= source_info.feature_names
        and source_info.fps == data.fps
        and (source_list(request, TASK) or [])[: len(steps.tasks())] == steps.tasks()
    )


def modality(features: Sequence[Feature], source_info: SourceInfo) -> dict[str, _Entries]:
    """Make GR00T's modality.json, which names the vectors, cameras and texts that its policies read.

    A group keeps the source's entries for the fields that are written. Without any, each field gets one.
    """
    made = {
        "state": _vectors(features, "observation"),
        "action": _vectors(features, "action"),
        "video": _entries([one for one in features if one.storage == "video" and not one.depth], "observation.images"),
        "annotation": {"human.task_description": {_KEY: "task_index"}},
    }
    names = {feature.source: feature.name for feature in features} | {"task_index": "task_index"}
    return {group: _kept(group, source_info.modality.get(group, {}), names) or own for group, own in made.items()}


def _kept(group: str, entries: _Entries, names: dict[str, str]) -> _Entries:
    prefix = "observation.images" if group == "video" else group
    sources = {name: entry.get(_KEY) or VECTORS.get(group, f"{prefix}.{name}") for name, entry in entries.items()}
    return {name: entries[name] | {_KEY: names[source]} for name, source in sources.items() if source in names}


def _vectors(features: Sequence[Feature], prefix: str) -> _Entries:
    vectors = [
        one
        for one in features
        if one.name.split(".")[0] == prefix and one.field.kind == "numeric" and len(one.field.shape) <= 1
    ]
    entries = _entries(vectors, prefix)
    return {
        name: {"start": 0, "end": math.prod(one.field.shape), **entries[name]}
        for name, one in zip(entries, vectors, strict=True)
    }


def _entries(features: Sequence[Feature], prefix: str) -> _Entries:
    """GR00T splits its keys at dots."""
    names = {
        one.name: _WHOLE if one.name in VECTORS.values() else one.name.removeprefix(f"{prefix}.").replace(".", "_")
        for one in features
    }
    return {name: {_KEY: key} for key, name in make_distinct(names, "/").items()}


def _lacking_cameras(request: Request, fields: Sequence[Mapped], pictures: Sequence[str]) -> Iterator[str]:
    """LeRobot gives a policy all of its `pictures`, which are names in the output, and no plain array."""
    cameras = request.data.roles.cameras
    if arrays := [repr(one.source) for one in fields if one.source in cameras and one.name not in pictures]:
        yield f"{listing(arrays)} can only be stored as arrays, which no policy sees. LeRobot's cameras are uint8."
    if thin := [one.source for one in fields if one.name in pictures and one.field.shape[2] == 1]:
        yield (
            f"LeRobot's policies take three channels from every picture, and {listing(list(map(repr, thin)))} "
            f"{'has' if len(thin) == 1 else 'have'} one. Name the policy's input features, or use --map {thin[0]}=."
        )
    if not pictures and not any(one.name == "observation.environment_state" for one in fields):
        yield "There is no camera. Without one, ACT and Diffusion Policy need an 'observation.environment_state'."
