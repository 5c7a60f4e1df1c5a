"""Find the video of a LeRobot source that can be copied as it is."""

from collections.abc import Iterator
from dataclasses import dataclass

from demoreel.dataset.column import Column
from demoreel.errors import DataError
from demoreel.formats.lerobot.video_column import VideoColumn
from demoreel.media.video_copy import Cut, Setup
from demoreel.media.video_index import video_stream
from demoreel.storage.threads import map_files
from demoreel.tools.convert.request import Request


@dataclass(frozen=True)
class CopiedClip:
    """One episode of a camera. It holds no index of packets, since all episodes' would be large."""

    column: VideoColumn
    episode: int
    setup: Setup
    size: int
    delay: int

    def cut(self) -> Cut:
        video, frames = self.column.clip(self.episode)
        if (cut := Cut.of(video, frames)) is None:
            raise DataError(f"{video.file.path} changed while it was being read. Try again once nothing writes to it.")
        return cut

    def pixel_format(self) -> str:
        with video_stream(self.cut().video.file) as (_, stream):
            return stream.codec_context.pix_fmt


def origins(request: Request, key: str) -> Iterator[tuple[Column, int] | None]:
    """For each episode, the reader's own column and the episode's number there; None if its rows have been changed."""
    column = request.column(key)
    return (column.origin(episode) for episode in request.data._episodes.tolist())


def copied_clips(request: Request, key: str) -> tuple[CopiedClip, ...]:
    """All episodes or none, because LeRobot declares one codec for a camera."""
    found = list(origins(request, key))
    videos = [(origin[0], origin[1]) for origin in found if origin and isinstance(origin[0], VideoColumn)]
    if len(videos) < len(found):
        return ()
    clips = [clip for clip in map_files(lambda video: _clip(*video), videos, f"Finding key frames of {key}") if clip]
    kinds = {(clip.setup.codec, clip.setup.stream.height, clip.setup.stream.width) for clip in clips}
    is_uniform = len(kinds) == 1 and kinds.pop()[1:] == request.field(key).shape[:2]
    return tuple(clips) if len(clips) == len(videos) and is_uniform else ()


def _clip(column: VideoColumn, episode: int) -> CopiedClip | None:
    cut = Cut.of(*column.clip(episode))
    return None if cut is None else CopiedClip(column, episode, cut.setup, cut.size, cut.delay)
