"""The speed-up over each workload's peer, as one SVG.

It brings its own background, since an image cannot know the colour of the page that shows it.
"""

import math
from html import escape

from results import IN_PLACE, POOL, Results, forms_of
from workloads import WORKLOADS

WIDTH, LEFT, RIGHT, TOP = 760, 170, 610, 92
BAR, STEP, GAP, LABEL_HEIGHT = 15, 19, 14, 34
COLOURS = {IN_PLACE: "#2f81d6", POOL: "#8957e5", "raw pack": "#e07b1a", "jpeg pack": "#2a9d78"}
STYLE = """
text { font: 12px -apple-system, "Segoe UI", Helvetica, Arial, "DejaVu Sans", sans-serif; fill: #1f2328 }
.bold { font-weight: 600 } .title { font-size: 16px; font-weight: 600 } .faint { fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 } .grid { stroke: #d1d9e0 } .peer { stroke: #59636e }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .faint { fill: #9da7b3 }
  .card { fill: #0d1117; stroke: #3d444d } .grid { stroke: #3d444d } .peer { stroke: #9da7b3 }
}
"""


class Axis:
    """Logarithmic, and always holding 1: bars start at the peer's speed."""

    def __init__(self, values: list[float]) -> None:
        self.low, self.high = math.log10(min(1, *values)), math.log10(max(10, *values))

    def x(self, value: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log10(value) - self.low) / (self.high - self.low)

    def ticks(self) -> list[int]:
        marks = [digit * 10**power for power in range(math.ceil(self.high) + 1) for digit in (1, 2, 5)]
        return [mark for mark in marks if math.log10(mark) <= self.high]


def svg(results: Results) -> str | None:
    """None if no workload has both its own figure and its peer's."""
    groups = {
        name: gains
        for name in results.names()
        if (gains := {form: gain for form in forms_of(name) if (gain := results.speed_up(name, form))})
    }
    if not groups:
        return None
    axis, y, bars = Axis([gain for gains in groups.values() for gain in gains.values()]), TOP, []
    for name, gains in groups.items():
        height = max(LABEL_HEIGHT, STEP * len(gains))
        bars += _group(results, name, gains, axis, y + height / 2)
        y += height + GAP
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 30}" width="{WIDTH}" role="img">',
        "<title>demoreel's speed-up over each format's usual loader, in place and packed</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{WIDTH - 1}" height="{y + 29}" rx="8"/>',
        *_heading(),
        *_grid(axis, y - GAP / 2),
        *bars,
    ]
    return "\n".join([*lines, "</svg>\n"])


def _heading() -> list[str]:
    parts = [
        _text(20, 30, "Speed-up over each format's usual loader", "title"),
        _text(
            20,
            49,
            "Samples per second, log scale. Both sides augment in -train. A pack is written beforehand.",
            "faint",
        ),
    ]
    for position, (form, colour) in enumerate(COLOURS.items()):
        x = LEFT + 100 * position
        parts += [f'<rect x="{x}" y="64" width="11" height="11" rx="2" fill="{colour}"/>', _text(x + 16, 74, form)]
    return parts


def _grid(axis: Axis, bottom: float) -> list[str]:
    parts = []
    for tick in axis.ticks():
        x, style = axis.x(tick), "peer" if tick == 1 else "grid"
        parts.append(f'<line class="{style}" x1="{x:.1f}" x2="{x:.1f}" y1="{TOP - 6}" y2="{bottom}"/>')
        parts.append(_text(x, bottom + 18, f"{tick:,}x", "faint", "middle"))
    return parts


def _group(results: Results, name: str, gains: dict[str, float], axis: Axis, middle: float) -> list[str]:
    peer = WORKLOADS[name].peers[0]
    parts = [
        _text(20, middle - 3, name, "bold"),
        _text(20, middle + 12, f"{peer}: {results.median(name, peer):,.0f}/s", "faint"),
    ]
    for position, (form, gain) in enumerate(gains.items()):
        y = middle + STEP * (position - (len(gains) - 1) / 2)
        start, end = sorted((axis.x(1), axis.x(gain)))
        box = f'x="{start:.1f}" y="{y - BAR / 2}" width="{end - start:.1f}" height="{BAR}"'
        speed = f'<tspan class="faint" dx="6">{results.median(name, form):,.0f}/s</tspan>'
        label = f'<tspan class="bold">{gain:,.{int(gain < 10)}f}x</tspan>{speed}'
        parts += [f'<rect {box} fill="{COLOURS[form]}"/>', f'<text x="{end + 6:.1f}" y="{y + 4}">{label}</text>']
    return parts


def _text(x: float, y: float, words: str, style: str = "", anchor: str = "start") -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'
