"""Write one video of a camera, by encoding its frames or by copying its packets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from demoreel.media.video_copy import Cut, join_cuts
from demoreel.media.video_encoder import encode_video
from demoreel.output.job import Advance, Receipt
from demoreel.tools.convert.lerobot.features import Feature
from demoreel.tools.convert.lerobot.statistics import Colours, counts_colours, sampled_frames
from demoreel.tools.convert.lerobot.steps import Steps

# Roughly, in bytes a pixel at CRF 30. They double with every few steps down.
_KEY_FRAME, _OTHER_FRAME, _CRF_STEPS_TO_DOUBLE = 0.12, 0.02, 10


@dataclass(frozen=True)
class VideoFile:
    name: str
    steps: Steps
    camera: Feature
    episodes: range
    threads: int = 1

    @property
    def work(self) -> int:
        return sum(self.steps.lengths[episode] for episode in self.episodes) * self.camera.field._step_bytes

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
        advance(self.steps.lengths[episode] * self.camera.field._step_bytes)
        return self.camera.clips[episode].cut()
