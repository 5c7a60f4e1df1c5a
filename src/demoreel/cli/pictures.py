"""Draw frames in a colour terminal, two pixels to a character."""

from collections.abc import Iterable

import numpy as np
from rich.color import Color
from rich.style import Style
from rich.text import Text

from demoreel.cli.output import console
from demoreel.media.resize import resize_bilinear

_UPPER_HALF = "\u2580"
_FRAME_CELLS = 25  # the width of a frame, in characters


def frames_that_fit() -> int:
    """Count the frames that fit across the terminal: none if it cannot show pictures."""
    screen = console()
    if screen.color_system not in ("256", "truecolor") or screen.no_color or not screen.encoding.startswith("utf"):
        return 0
    return max(1, (screen.width - 1) // (_FRAME_CELLS + 1))


def filmstrip(frames: Iterable[np.ndarray]) -> Text:
    """Draw equally large uint8 RGB frames side by side."""
    small = [resize_bilinear(frame, (_even_height(frame, _FRAME_CELLS), _FRAME_CELLS)) for frame in frames]
    lines = [Text(" ").join(_line(frame[row : row + 2]) for frame in small) for row in range(0, len(small[0]), 2)]
    return Text("\n", no_wrap=True, overflow="crop").join(lines)


def _even_height(frame: np.ndarray, width: int) -> int:
    return 2 * max(1, round(width * frame.shape[0] / frame.shape[1] / 2))


def _line(rows: np.ndarray) -> Text:
    line = Text()
    for upper, lower in zip(*rows.tolist(), strict=True):
        line.append(_UPPER_HALF, Style(color=Color.from_rgb(*upper), bgcolor=Color.from_rgb(*lower)))
    return line
