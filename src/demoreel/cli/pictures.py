"""Draw frames in a colour terminal, two pixels to a character."""

from collections.abc import Iterable

import numpy as np
from rich.color import Color
from rich.style import Style
from rich.text import Text

from demoreel.cli.output import console
from demoreel.media.resize import resize_bilinear

_UPPER_HALF = "\u2580"


def can_show_pictures() -> bool:
    screen = console()
    return screen.color_system in ("256", "truecolor") and not screen.no_color and screen.encoding.startswith("utf")


def filmstrip(frames: Iterable[np.ndarray], cells: int) -> Text:
    """Equally large uint8 RGB frames side by side, each `cells` characters wide."""
    small = [resize_bilinear(frame, (_even_height(frame, cells), cells)) for frame in frames]
    lines = [Text(" ").join(_line(frame[row : row + 2]) for frame in small) for row in range(0, len(small[0]), 2)]
    return Text("\n", no_wrap=True, overflow="crop").join(lines)


def _even_height(frame: np.ndarray, width: int) -> int:
    return 2 * max(1, round(width * frame.shape[0] / frame.shape[1] / 2))


def _line(rows: np.ndarray) -> Text:
    line = Text()
    for upper, lower in zip(*rows.tolist(), strict=True):
        line.append(_UPPER_HALF, Style(color=Color.from_rgb(*upper), bgcolor=Color.from_rgb(*lower)))
    return line
