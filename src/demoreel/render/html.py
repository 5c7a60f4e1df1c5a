"""Pieces of HTML for a notebook. Every argument is text, and is escaped, unless it is `Html`.

There is no script, style sheet or link. Text takes the page's colour and nothing has an opaque background, so any
theme will do.
"""

import base64
import html
from collections.abc import Iterable, Sequence

import numpy as np

from demoreel.render.display import COLOURS, Chart, to_jpeg
from demoreel.tools.sample import number_text

THUMBNAIL_SIDE = 160
_QUALITY = 75
_MOST_LETTERS, _MOST_ERROR_LETTERS = 160, 500
_CHART_WIDTH, _CHART_HEIGHT, _CHART_COLUMNS = 400, 90, 100
_SVG_UNITS = 2  # to a pixel, so that whole numbers will do
_RULE = "1px solid #8885"
_CELL = f"text-align:left;vertical-align:top;padding:2px 16px 2px 0;border:0;border-top:{_RULE};max-width:32em"


class Html(str):
    """Markup, which is not escaped again."""


def _escape(value: str, most: int = _MOST_LETTERS) -> Html:
    if isinstance(value, Html):
        return value
    cut = value if len(value) <= most else value[: most - 3] + "..."
    text = html.escape("".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in cut))
    # Notebooks typeset what lies between two dollar signs as mathematics, unless they are in different elements.
    return Html(text.replace("$", "<span>$</span>"))


def element(tag: str, *content: str, style: str = "") -> Html:
    attribute = f' style="{style}"' if style else ""
    return Html(f"<{tag}{attribute}>{''.join(map(_escape, content))}</{tag}>")


def page(*content: str) -> str:
    return str(element("div", *content, style="font:13px/1.45 system-ui,sans-serif;overflow-wrap:anywhere"))


def heading(name: str, facts: Iterable[str]) -> Html:
    return element("div", element("b", name, style="font-size:15px"), faint(" \N{MIDDLE DOT} ".join(facts)))


def faint(text: str) -> Html:
    return element("div", text, style="opacity:.75")


def problem(text: str) -> Html:
    style = "margin:4px 0;padding:3px 8px;border-left:3px solid #e5484d;background:#e5484d1f;font-size:12px"
    return element("div", _escape(text, _MOST_ERROR_LETTERS), style=style)


def row(items: Iterable[str], gap: int = 10) -> Html:
    return element("div", *items, style=f"display:flex;flex-wrap:wrap;gap:{gap}px;margin:6px 0")


def card(*content: str, width: int = THUMBNAIL_SIDE) -> Html:
    return element("div", *content, style=f"width:{width}px;max-width:100%")


def folded(summary: str, *content: str, is_open: bool = False) -> Html:
    title = element("summary", summary, style="cursor:pointer;font-weight:600;margin-top:6px")
    return Html(f"<details{' open' * is_open}>{title}{''.join(map(_escape, content))}</details>")


def table(rows: Sequence[Sequence[str]], total: int) -> Html:
    """Make a table of `rows`, and say how many of `total` it leaves out."""
    lines = [
        element("tr", *(element("td", cell, style=_CELL) for cell in one), style="background:none") for one in rows
    ]
    style = "border-collapse:collapse;table-layout:auto;margin:4px 0;color:inherit;font:inherit"
    return element("div", element("table", *lines, style=style), more(total - len(rows)))


def more(number: int, what: str = "") -> str:
    return faint(f"and {number:,} more {what}".rstrip()) if number > 0 else ""


def thumbnail(colours: np.ndarray) -> Html:
    width = max(1, round(THUMBNAIL_SIDE * colours.shape[1] / max(colours.shape[:2])))
    return _image("jpeg", to_jpeg(colours, THUMBNAIL_SIDE, _QUALITY), "frame", width, "border-radius:4px")


def chart(drawn: Chart) -> Html:
    low, high = drawn.range
    ends = "no finite values" if low is None or high is None else f"{number_text(low)} to {number_text(high)}"
    legend = [
        element("span", element("span", "\N{BLACK SQUARE}", style=f"color:{colour}"), " ", label)
        for label, colour in zip(drawn.labels, COLOURS, strict=False)
    ]
    return card(
        element("div", element("b", drawn.title), element("span", f" {ends}", style="opacity:.75")),
        _image("svg+xml", _svg(drawn).encode(), "curves", _CHART_WIDTH, f"border:{_RULE};box-sizing:border-box"),
        element("div", *legend, style="display:flex;flex-wrap:wrap;gap:0 10px;font-size:12px"),
        width=_CHART_WIDTH,
    )


def _svg(drawn: Chart) -> str:
    paths, size = [], _SVG_UNITS * np.array([_CHART_WIDTH, _CHART_HEIGHT])
    for dimension in range(len(drawn.labels)):
        lines = [(line * size).round().astype(int) for line in drawn.lines(dimension, _CHART_COLUMNS)]
        # With "h0", a lone point shows as a dot.
        moves = "".join(f"M{' '.join(map(str, line.flat))}h0" for line in lines)
        paths.append(f'<path stroke="{COLOURS[dimension]}" d="{moves}"/>')
    box = f"-6 -6 {size[0] + 12} {size[1] + 12}"
    pen = 'fill="none" stroke-width="3" stroke-linecap="round" stroke-linejoin="round"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" {pen}>{"".join(paths)}</svg>'


def _image(kind: str, content: bytes, alt: str, width: int, style: str) -> Html:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return Html(f'<img alt="{alt}" width="{width}" style="display:block;max-width:100%;{style}" src="{source}">')
