"""Write pictures as a GIF that plays at their true rate."""

import math
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
from PIL import Image, ImageColor

from demoreel.media.resize import resize_bilinear
from demoreel.render.canvas import FAINT, INK, PAPER, RULE
from demoreel.render.charts import COLOURS
from demoreel.render.display import spread
from demoreel.render.episode_picture import Pictures

_WIDTH = 800
_MOST_PIXELS = 250_000_000  # Pillow keeps every frame until the last, at a byte for each pixel
# A GIF counts in hundredths of a second, in 16 bits, and browsers slow down a delay of one.
_FASTEST, _SLOWEST = 50, 0.002
_PALETTE_PICTURES, _OWN_COLOURS = 5, (PAPER, INK, FAINT, RULE, *COLOURS)


class Gif:
    def __init__(self, pictures: Pictures, length: int, fps: float) -> None:
        self._pictures, self._size = pictures, (round(pictures.size[0] * _WIDTH / pictures.size[1]), _WIDTH)
        stride = math.ceil(fps / _FASTEST)
        self.steps = np.arange(0, length, stride)
        if fps < _SLOWEST:
            raise ValueError(f"A GIF cannot play as slowly as {fps:g} steps per second. Write an .mp4.")
        if len(self.steps) > (most := _MOST_PIXELS // math.prod(self._size)):
            raise ValueError(
                f"A GIF of this size holds at most {most:,} frames, and this episode needs {len(self.steps):,}. "
                "Write an .mp4, which has no limit, or trim or resample the episode first."
            )
        # The moments are rounded, not the delays, so that errors do not add up.
        moments = np.floor(np.arange(len(self.steps) + 1) * (100 * stride / fps) + 0.5).astype(np.int64)
        self._milliseconds = (10 * np.diff(moments).clip(2)).tolist()

    def write(self, file: IO[bytes], advance: Callable[[int], None]) -> None:
        frames, delays = self._frames(advance), self._milliseconds
        duration = delays if len(delays) > 1 else delays[0]
        next(frames).save(file, "GIF", save_all=True, append_images=frames, duration=duration, loop=0)

    def _frames(self, advance: Callable[[int], None]) -> Iterator[Image.Image]:
        palette = self._palette()
        for picture in self._pictures.each(self.steps):
            image = Image.fromarray(resize_bilinear(picture, self._size))
            yield image.quantize(palette=palette, dither=Image.Dither.NONE)
            advance(1)

    def _palette(self) -> Image.Image:
        """One for all frames, so that what stands still does not flicker, and is stored once."""
        steps = self.steps[spread(len(self.steps), _PALETTE_PICTURES)]
        pixels = np.concatenate([picture[::5, ::5].reshape(-1, 3) for picture in self._pictures.each(steps)])
        inked = pixels[(pixels != ImageColor.getrgb(PAPER)).any(axis=1)]
        # One entry stays free, for "as in the last frame".
        palette = Image.fromarray(inked[None]).quantize(255 - len(_OWN_COLOURS))
        own = [level for colour in _OWN_COLOURS for level in ImageColor.getrgb(colour)]
        palette.putpalette([*own, *(palette.getpalette() or ())])
        return palette
