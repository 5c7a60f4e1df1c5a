"""Draw text, lines and images on blocks, and lay the blocks out on a page from left to right."""

from collections.abc import Iterable, Sequence
from functools import cache

from PIL import Image, ImageDraw, ImageFont

PAGE_WIDTH = 1120  # in points, between the margins
SCALE = 2  # pixels to a point
PAPER, INK, FAINT, RULE = "#ffffff", "#1d2433", "#667085", "#d5dae3"
REAL, PADDING, PADDING_TINT = "#2563eb", "#d9480f", "#fdebdd"
_MARGIN, _GAP_ACROSS, _GAP_DOWN = 28, 28, 20
_FONTS = ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf")  # these know more letters than Pillow's own

Point = tuple[float, float]


class Block:
    """A rectangle to draw on, measured in points. It is drawn `fine` times larger, as Pillow does not smooth lines."""

    def __init__(self, width: float, height: float, fine: int = 1) -> None:
        self.width, self.height, self._fine, self._scale = round(width), round(height), fine, SCALE * fine
        self._image = Image.new("RGB", (self.width * self._scale, self.height * self._scale), PAPER)
        self._draw = ImageDraw.Draw(self._image)

    def text(
        self, at: Point, text: str, size: int = 12, colour: str = INK, anchor: str = "lm", room: float = PAGE_WIDTH
    ) -> float:
        """Draw one line of text, cut short if it is wider than `room`, and return its width."""
        text = "".join(letter if letter.isprintable() else " " for letter in text[: int(room)])
        while len(text) > 3 and text_width(text, size) > room:
            text = text[: min(len(text) - 4, int(len(text) * room / text_width(text, size)))] + "..."
        self._draw.text(self._pixels(at), text, colour, _font(size * self._scale), anchor)
        return text_width(text, size)

    def box(
        self, corner: Point, opposite: Point, fill: str | None = None, edge: str | None = None, width: int = 1
    ) -> None:
        self._draw.rectangle([self._pixels(corner), self._pixels(opposite)], fill, edge, width * self._scale)

    def line(self, points: Sequence[Point], colour: str, width: float = 1) -> None:
        self._draw.line([self._pixels(point) for point in points], colour, round(width * self._scale))

    def dot(self, at: Point, radius: float, fill: str, edge: str) -> None:
        corners = [self._pixels((at[0] + side * radius, at[1] + side * radius)) for side in (-1, 1)]
        self._draw.ellipse(corners, fill, edge, round(1.3 * self._scale))

    def paste(self, image: Image.Image, corner: Point, size: Point) -> None:
        """Draw an image at this size. If it is much enlarged, its pixels stay sharp."""
        pixels = self._pixels(size)
        way = Image.Resampling.NEAREST if pixels[0] >= 2 * image.width else Image.Resampling.BILINEAR
        self._image.paste(image.resize(pixels, way), self._pixels(corner))

    def image(self) -> Image.Image:
        return self._image.reduce(self._fine)

    def _pixels(self, point: Point) -> tuple[int, int]:
        return round(point[0] * self._scale), round(point[1] * self._scale)


def text_width(text: str, size: int) -> float:
    return _font(size * SCALE).getlength(text) / SCALE


def page(blocks: Iterable[Block]) -> Image.Image:
    placed, left, top, bottom = [], 0, 0, 0
    for block in blocks:
        if left + block.width > PAGE_WIDTH:
            left, top = 0, bottom + _GAP_DOWN
        placed.append((block, (SCALE * (_MARGIN + left), SCALE * (_MARGIN + top))))
        left, bottom = left + block.width + _GAP_ACROSS, max(bottom, top + block.height)
    sheet = Image.new("RGB", (SCALE * (PAGE_WIDTH + 2 * _MARGIN), SCALE * (bottom + 2 * _MARGIN)), PAPER)
    for block, corner in placed:
        sheet.paste(block.image(), corner)
    return sheet


@cache
def _font(pixels: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS:
        try:
            return ImageFont.truetype(name, pixels)
        except OSError:
            continue
    return ImageFont.load_default(pixels)
