"""Share the episodes among files of steps and videos, and once those are written, describe them under meta/."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from demoreel.dataset.field import TASK
from demoreel.errors import listing
from demoreel.formats.lerobot.writer.carrying import Carried
from demoreel.formats.lerobot.writer.data_files import DataFile, row_bytes
from demoreel.formats.lerobot.writer.features import Feature
from demoreel.formats.lerobot.writer.inherited import Inherited
from demoreel.formats.lerobot.writer.layout import CHUNK_SIZE, EpisodeEntry, Layout, Place, write_text_table
from demoreel.formats.lerobot.writer.modality import modality
from demoreel.formats.lerobot.writer.statistics import Colours, Statistics, counts_colours, sampled_frames
from demoreel.formats.lerobot.writer.steps import Steps
from demoreel.formats.writing.base import LeftOut
from demoreel.formats.writing.request import Request
from demoreel.media.video_encoder import Cut, encode_video, join_cuts
from demoreel.output.job import Advance, Receipt
from demoreel.runtime.threads import usable_cores

# Roughly, in bytes a pixel at CRF 30. They double with every few steps down.
_KEY_FRAME, _OTHER_FRAME, _CRF_STEPS_TO_DOUBLE = 0.12, 0.02, 10
_DATA_FILE_BYTES = 100 << 20
_VIDEO_FILE_PIXEL_BYTES = 8 << 30  # a minute or two of encoding
# LeRobot compares frame times as float32 to within 1e-4 s, which fails in longer videos.
_VIDEO_FILE_SECONDS = 500
_FILES_TO_SHARE = 8  # frames go into at least so many files, if there are the episodes, to keep the cores busy
_REWRITTEN_META = ("episode_index", "tasks", "length", "dataset_", "data/", "videos/", "meta/")


@dataclass(frozen=True)
class VideoFile:
    name: str
    steps: Steps
    camera: Feature
    episodes: range
    threads: int = 1

    @property
    def work(self) -> int:
        return sum(self.steps.lengths[episode] for episode in self.episodes) * self.camera.field.nbytes

    @property
    def expected_bytes(self) -> int:
        if (encoding := self.camera.encoding) is None:
            return sum(self.camera.clips[episode].size for episode in self.episodes)
        per_pixel = _OTHER_FRAME + (_KEY_FRAME - _OTHER_FRAME) / encoding.keyframe_interval
        return math.ceil(self.work / 3 * per_pixel * 2 ** ((30 - encoding.crf) / _CRF_STEPS_TO_DOUBLE))

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        camera, (height, width, channels) = self.camera, self.camera.field.shape
        colours = Colours(channels) if counts_colours(camera) else None
        if camera.encoding is None:
            cuts = (self._cut(episode, colours, advance) for episode in self.episodes)
            join_cuts(out, cuts, self.steps.fps, max(camera.clips[episode].delay for episode in self.episodes))
        else:
            clips = (self._frames(episode, colours, advance) for episode in self.episodes)
            encode_video(out, clips, (height, width), self.steps.fps, camera.encoding, self.threads)
        return {camera.name: colours.receipt()} if colours else {}

    def _frames(self, episode: int, colours: Colours | None, advance: Advance) -> Iterator[np.ndarray]:
        for frames in self.steps.pieces(self.camera, episode):
            if colours:
                colours.add(frames)
            yield from frames
            advance(frames.nbytes)
        if colours:
            colours.end_episode()

    def _cut(self, episode: int, colours: Colours | None, advance: Advance) -> Cut:
        if colours:
            for frame in sampled_frames(self.steps, self.camera, episode):
                colours.add(frame[None])
            colours.end_episode()
        advance(self.steps.lengths[episode] * self.camera.field.nbytes)
        return self.camera.clips[episode].cut()


class LeRobotOutput:
    def __init__(self, request: Request, layout: Layout, features: Sequence[Feature]) -> None:
        self._request, self._layout, self._inherited = request, layout, Inherited(request.data)
        self._steps = Steps(request, features)
        self._carried = Carried(self._steps, self._inherited)
        self._data = self._data_files()
        self._videos = {one.name: self._video_files(one) for one in features if one.storage == "video"}
        self.order = range(len(request.lengths))
        videos = [file for files in self._videos.values() for file in files]
        threads = max(1, usable_cores() // max(1, len(videos)))
        self.parts: list[DataFile | VideoFile] = [*self._data, *(replace(file, threads=threads) for file in videos)]

    @property
    def left_out(self) -> list[LeftOut]:
        data, found = self._request.data, []
        if scattered := [repr(name) for name in self._request.splits if name not in self._splits()]:
            found.append(LeftOut(f"the splits {listing(scattered)}", "LeRobot's splits are unbroken runs of episodes"))
        if any(episode.id != str(number) for number, episode in enumerate(data)):
            found.append(LeftOut("episode ids", "episodes are numbered from 0, in the same order"))
        rewritten = _REWRITTEN_META if self._inherited.is_lerobot else ()
        if keys := [key for key in map(str, data[0].meta) if not key.startswith(rewritten)]:
            found.append(LeftOut(f"episode metadata ({listing(keys, 5)})", "LeRobot has no place for it"))
        return [*found, *self._carried.left_out()]

    def finish(self, folder: Path, receipts: Mapping[str, Receipt]) -> None:
        colours: dict[str, list[Receipt]] = {}
        for part in self.parts:
            for name, receipt in receipts[part.name].items():
                colours.setdefault(name, []).append(receipt)
        steps, meta = self._steps, folder / "meta"
        statistics = Statistics(steps, colours)
        meta.mkdir(exist_ok=True)
        self._layout.write_lists(meta, steps.tasks(), self._episodes(statistics), steps.fps)
        for name, texts in steps.lists().items():
            if name != TASK:
                write_text_table(meta, name, texts)
        _write_json(meta / "stats.json", statistics.of_all())
        if self._request.options.modality:
            _write_json(meta / "modality.json", modality(steps.features, self._inherited))
        _write_json(meta / "info.json", self._info() | self._carried.entries)
        self._carried.write(folder, (meta / "info.json").read_bytes())

    def _data_files(self) -> list[DataFile]:
        steps, layout = self._steps, self._layout
        most = _DATA_FILE_BYTES / row_bytes(steps)
        if any(feature.field.is_picture and feature.storage != "video" for feature in steps.features):
            most = min(most, steps.starts[-1] / _FILES_TO_SHARE)
        groups = enumerate(self._groups(most, lambda _: None))
        return [DataFile(layout.data_path.format(**layout.blanks(file)), steps, group) for file, group in groups]

    def _video_files(self, camera: Feature) -> list[VideoFile]:
        steps, layout = self._steps, self._layout
        most = min(
            _VIDEO_FILE_SECONDS * steps.fps,
            _VIDEO_FILE_PIXEL_BYTES / camera.field.nbytes,
            steps.starts[-1] / _FILES_TO_SHARE,
        )
        groups = self._groups(most, lambda episode: camera.clips[episode].setup if camera.clips else None)
        return [
            VideoFile(layout.video_path.format(video_key=camera.name, **layout.blanks(file)), steps, camera, group)
            for file, group in enumerate(groups)
        ]

    def _groups(self, most_steps: float, kind_of: Callable[[int], object]) -> Iterator[range]:
        """The episodes of each file. They are of one kind, and only a single one may exceed `most_steps`."""
        starts, first = self._steps.starts.tolist(), 0
        for episode in range(1, len(starts) - 1):
            fits = starts[episode + 1] - starts[first] <= most_steps and kind_of(episode) == kind_of(first)
            if not (fits and self._layout.shares_files):
                yield range(first, episode)
                first = episode
        yield range(first, len(starts) - 1)

    def _episodes(self, statistics: Statistics) -> Iterator[EpisodeEntry]:
        steps, clips = self._steps, {name: self._places(files) for name, files in self._videos.items()}
        for number, rows in enumerate(self._places(self._data)):
            own = {name: next(places) for name, places in clips.items()}
            stats = statistics.of_episode(number)
            yield EpisodeEntry(number, steps.tasks_of(number), steps.starts.item(number), rows, own, stats)

    def _places(self, files: Sequence[DataFile | VideoFile]) -> Iterator[Place]:
        starts = self._steps.starts
        for number, file in enumerate(files):
            for episode in file.episodes:
                yield Place(number, *(starts[episode : episode + 2] - starts[file.episodes[0]]).tolist())

    def _splits(self) -> dict[str, str]:
        splits = self._request.splits or {"train": list(self.order)}
        return {name: f"{own[0]}:{own[-1] + 1}" for name, own in splits.items() if own[-1] + 1 - own[0] == len(own)}

    def _info(self) -> dict[str, Any]:
        steps, layout, inherited = self._steps, self._layout, self._inherited
        fps = int(steps.fps) if steps.fps.is_integer() else steps.fps
        return {
            "codebase_version": layout.version,
            "robot_type": inherited.robot_type,
            "total_episodes": len(steps.lengths),
            "total_frames": steps.starts.item(-1),
            "total_tasks": len(steps.tasks()),
            "chunks_size": CHUNK_SIZE,
            **layout.info(len(steps.lengths), len(self._videos)),
            "fps": fps,
            "splits": self._splits(),
            "data_path": layout.data_path,
            "video_path": layout.video_path if self._videos else None,
            "features": {one.name: one.declaration(layout, fps) for one in steps.features},
        }


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=4) + "\n")
