"""Find the video of a LeRobot source that can be copied as it is."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from demoreel.dataset.column import Column
from demoreel.dataset.video_column import VideoColumn
from demoreel.errors import DataError
from demoreel.formats.writing.request import Request
from demoreel.media.video_encoder import Cut, Setup
from demoreel.media.video_index import VideoIndex, video_stream
from demoreel.runtime.executors import map_shards


@dataclass(frozen=True)
class CopiedClip:
    """One episode of a camera. It holds no index of packets, since all episodes' would be large."""

    request: Request  # not the column, which cannot be sent to another machine
    key: str
    position: int
    setup: Setup
    size: int
    delay: int

    def cut(self) -> Cut:
        video, frames = _video_and_frames(self.request, self.key, self.position)
        if (cut := Cut.of(video, frames)) is None:
            raise DataError(f"{video.file.path} changed while it was being read. Try again once nothing writes to it.")
        return cut

    def pixel_format(self) -> str:
        with video_stream(self.cut().video.file) as (_, stream):
            return stream.codec_context.pix_fmt


def origins(request: Request, key: str) -> Iterator[tuple[Column, int] | None]:
    """For each episode, the reader's own column and the episode's number there; None if its rows have been changed."""
    column = request.column(key)
    return (column.origin(episode) for episode in request.data.episodes.tolist())


def copied_clips(request: Request, key: str) -> tuple[CopiedClip, ...]:
    """All episodes or none, because LeRobot declares one codec for a camera."""
    if not all(origin and isinstance(origin[0], VideoColumn) for origin in origins(request, key)):
        return ()
    found = map_shards(partial(_measured, request, key), range(len(request.data)), f"Finding key frames of {key}")
    clips = [CopiedClip(request, key, position, *clip) for position, clip in enumerate(found) if clip]
    kinds = {(clip.setup.codec, *clip.setup.size) for clip in clips}
    is_uniform = len(kinds) == 1 and kinds.pop()[1:] == request.field(key).shape[:2]
    return tuple(clips) if len(clips) == len(found) and is_uniform else ()


def _measured(request: Request, key: str, position: int) -> tuple[Setup, int, int] | None:
    cut = Cut.of(*_video_and_frames(request, key, position))
    return None if cut is None else (cut.setup, cut.size, cut.delay)


def _video_and_frames(request: Request, key: str, position: int) -> tuple[VideoIndex, np.ndarray]:
    origin = request.column(key).origin(request.data.episodes.item(position))
    column, episode = cast(tuple[VideoColumn, int], origin)
    return column.clip(episode)
