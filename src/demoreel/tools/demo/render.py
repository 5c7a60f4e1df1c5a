"""The simulator's camera. Shapes are bold and colours few, so that a frame still reads as a terminal thumbnail."""

from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from demoreel.tools.demo.simulator import OPEN_GAP, PROP_SIZE, Prop, Simulator

FRAME_SIZE = 128

# Pillow draws without antialiasing, so draw large and average down.
_SUPERSAMPLING = 3
_CANVAS_SIZE = FRAME_SIZE * _SUPERSAMPLING
_VIEW_LEFT, _VIEW_TOP, _VIEW_METRES = -0.15, 0.66, 0.87
_PIXELS_PER_METRE = _CANVAS_SIZE / _VIEW_METRES

_WALL_TOP, _WALL_BOTTOM = (30, 38, 64), (62, 80, 118)
_TABLE_BACK, _TABLE_FRONT, _TABLE_EDGE = (222, 196, 160), (245, 226, 196), (184, 143, 104)
_SHADOW = (92, 62, 52)
_SHELL, _SHELL_SHADE, _METAL, _HUB, _ACCENT = "#f7f9fc", "#c9d3e3", "#8d9bb5", "#2b3450", "#ffb238"
# Lit, plain and shaded.
_PROP_TONES = {
    "red": ("#ff8a7d", "#f2493f", "#c4302f"),
    "blue": ("#b0dcff", "#369cff", "#1f74dc"),
    "green": ("#86ecab", "#2fc673", "#1a9a5a"),
}

_Point = tuple[float, float] | np.ndarray


def render(simulator: Simulator) -> np.ndarray:
    """Draw the scene as uint8 RGB [128, 128, 3]."""
    canvas = _still_life(simulator.props).copy()
    pen = _Pen(canvas)
    skeleton = simulator.skeleton
    _draw_hand(pen, skeleton[2], skeleton[3], simulator.finger_gap)
    _draw_arm(pen, *skeleton[:3])
    return np.array(canvas.reduce(_SUPERSAMPLING))


class _Pen:
    """Draws on a canvas in the simulator's coordinates."""

    def __init__(self, canvas: Image.Image) -> None:
        self._draw = ImageDraw.Draw(canvas)

    def polygon(self, corners: list[_Point], fill: str) -> None:
        self._draw.polygon([_pixel(corner) for corner in corners], fill)

    def ellipse(self, centre: _Point, half_width: float, half_height: float, fill: str | int) -> None:
        x, z = centre
        self._draw.ellipse([_pixel((x - half_width, z + half_height)), _pixel((x + half_width, z - half_height))], fill)

    def disc(self, centre: _Point, radius: float, fill: str) -> None:
        self.ellipse(centre, radius, radius, fill)

    def rod(self, start: np.ndarray, end: np.ndarray, radius: float, fill: str) -> None:
        self._draw.line([_pixel(start), _pixel(end)], fill, round(2 * radius * _PIXELS_PER_METRE))
        self.disc(start, radius, fill)
        self.disc(end, radius, fill)


def _pixel(point: _Point) -> tuple[int, int]:
    x, z = point
    return round((float(x) - _VIEW_LEFT) * _PIXELS_PER_METRE), round((_VIEW_TOP - float(z)) * _PIXELS_PER_METRE)


@lru_cache(maxsize=1)
def _still_life(props: tuple[Prop, ...]) -> Image.Image:
    """Draw all that stays put during an episode."""
    canvas = _room()
    shadows = Image.new("L", canvas.size)
    for x, half_width in [(0.0, 0.095), *((prop.x, 0.058) for prop in props)]:
        _Pen(shadows).ellipse((x + 0.016, -0.004), half_width, 0.017, 140)
    canvas.paste(_SHADOW, mask=shadows.filter(ImageFilter.GaussianBlur(0.009 * _PIXELS_PER_METRE)))

    pen = _Pen(canvas)
    pen.polygon([(-0.062, 0.01), (-0.04, 0.11), (0.04, 0.11), (0.062, 0.01)], _METAL)
    pen.rod(np.array([-0.066, 0.008]), np.array([0.066, 0.008]), 0.015, _HUB)
    for prop in props:
        _draw_prop(pen, prop)
    return canvas


def _room() -> Image.Image:
    table_back, table_front = _pixel((0, 0.022))[1], _pixel((0, -0.15))[1]
    rows = np.vstack(
        [
            np.linspace(_WALL_TOP, _WALL_BOTTOM, table_back),
            np.linspace(_TABLE_BACK, _TABLE_FRONT, table_front - table_back),
            np.tile(_TABLE_EDGE, (_CANVAS_SIZE - table_front, 1)),
        ]
    )
    column = Image.fromarray(rows.astype(np.uint8)[:, None])
    return column.resize((_CANVAS_SIZE, _CANVAS_SIZE), Image.Resampling.NEAREST)


def _draw_prop(pen: _Pen, prop: Prop) -> None:
    lit, plain, shaded = _PROP_TONES[prop.colour]
    x, radius, top = prop.x, PROP_SIZE / 2, PROP_SIZE
    left, right = x - radius, x + radius
    if prop.shape == "cube":
        depth = 0.017
        near_corner = (right - depth, top - depth)
        pen.polygon([(left, top - depth), (left + depth, top), (right, top), near_corner], lit)
        pen.polygon([near_corner, (right, top), (right, depth - 0.005), (right - depth, -0.005)], shaded)
        pen.polygon([(left, -0.005), (left, top - depth), near_corner, (right - depth, -0.005)], plain)
    elif prop.shape == "ball":
        pen.disc((x, radius - 0.003), radius, shaded)
        pen.disc((x - 0.004, radius + 0.002), radius - 0.006, plain)
        pen.disc((x - 0.016, radius + 0.016), 0.01, lit)
    else:
        apex = (x, top + 0.012)
        pen.ellipse((x, 0.005), radius, 0.012, plain)
        pen.polygon([(left, 0.006), apex, (right, 0.006)], plain)
        pen.polygon([(x + 0.018, -0.006), apex, (right, 0.005), (right - 0.008, -0.002)], shaded)
        pen.polygon([(left + 0.011, 0.002), apex, (left + 0.022, -0.002)], lit)


def _draw_arm(pen: _Pen, shoulder: np.ndarray, elbow: np.ndarray, wrist: np.ndarray) -> None:
    towards_light = np.array([-0.004, 0.005])
    for start, end, radius in [(elbow, wrist, 0.027), (shoulder, elbow, 0.033)]:
        pen.rod(start, end, radius, _SHELL_SHADE)
        pen.rod(start + towards_light, end + towards_light, radius - 0.006, _SHELL)
    for joint, radius in [(shoulder, 0.047), (elbow, 0.042), (wrist, 0.034)]:
        pen.disc(joint, radius, _SHELL)
        pen.disc(joint, 0.52 * radius, _HUB)
        pen.disc(joint, 0.28 * radius, _ACCENT)


def _draw_hand(pen: _Pen, wrist: np.ndarray, grasp_point: np.ndarray, finger_gap: float) -> None:
    forward = (grasp_point - wrist) / np.linalg.norm(grasp_point - wrist)
    sideways = np.array([-forward[1], forward[0]])
    palm = grasp_point - 0.085 * forward
    finger_radius = 0.014
    pen.rod(wrist, palm - 0.01 * forward, 0.02, _METAL)
    for side in (-1, 1):
        offset = side * (finger_gap / 2 + finger_radius) * sideways
        pen.rod(palm + offset, grasp_point + 0.004 * forward + offset, finger_radius, _ACCENT)
    half_rail = (OPEN_GAP / 2 + finger_radius) * sideways
    pen.rod(palm - half_rail, palm + half_rail, 0.016, _SHELL)
