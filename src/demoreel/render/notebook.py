"""What a dataset and an episode look like in a notebook. Whatever cannot be read shows its error in place."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from html import escape
from itertools import chain, islice

import numpy as np

from demoreel.dataset.view import EpisodeView, View
from demoreel.errors import DataError, counted, listing
from demoreel.formats.outline import preview
from demoreel.render import html
from demoreel.render.display import (
    camera_keys,
    charts_of,
    colour_scale,
    coloured_frames,
    curve_keys,
    dataset_of,
    evenly_spaced,
    read_curves,
    recorded_times,
    title_of,
)
from demoreel.tools.info import first_tasks
from demoreel.tools.starter import whole_episodes

_EPISODES, _FRAMES, _MOST_CAMERAS, _MOST_CHARTS = 10, 5, 6, 8
_MOST_FIELDS, _MOST_LINES, _MOST_NAMES, _MOST_PROBLEMS = 50, 10, 8, 3
_FIELDS_UNFOLDED = 12


def dataset_html(data: View) -> str:
    if data.declared is not None:  # showing more would index a large remote dataset
        return f"<pre>{escape(repr(data))}</pre>"
    source = data.source
    return html.page(
        html.heading(title_of(source), _dataset_facts(data)),
        *(html.problem(problem.text) for problem in source.missing[:_MOST_PROBLEMS]),
        html.more(len(source.missing) - _MOST_PROBLEMS, "missing"),
        _episode_cards(data),
        _fields(data, is_open=len(data.fields) <= _FIELDS_UNFOLDED),
        _or_problem(lambda: _tasks(data)),
        _folded_table("Not read", [(key, str(why)) for key, why in source.unread.items()]),
        _folded_table("Assumed", [[note.text] for note in source.notes]),
    )


def episode_html(episode: EpisodeView) -> str:
    data = dataset_of(episode)
    cameras = camera_keys(data)
    return html.page(
        html.heading(f"Episode {episode.id}", _episode_facts(episode)),
        _task(episode),
        *(_filmstrip(episode, key) for key in cameras[:_MOST_CAMERAS]),
        html.more(len(cameras) - _MOST_CAMERAS, "cameras"),
        _charts(episode),
        _fields(data, is_open=False),
        _or_problem(lambda: _folded_table("Metadata", [[str(key), preview(one)] for key, one in episode.meta.items()])),
    )


def _or_problem(piece: Callable[[], str]) -> str:
    try:
        return piece()
    except DataError as error:
        return html.problem(str(error))


def _dataset_facts(data: View) -> Iterator[str]:
    yield f"{data.format} ({data.source.variant})" if data.source.variant else data.format
    yield counted(len(data), "episode")
    if len(data):
        shortest, longest = data.lengths.min(), data.lengths.max()
        each = f"{shortest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
        yield f"{counted(int(data.lengths.sum()), 'step')} ({each} each)"
    yield _rate(data.fps)


def _episode_facts(episode: EpisodeView) -> Iterator[str]:
    source = episode.source
    yield counted(len(episode), "step")
    if source.fps:
        yield f"{len(episode) / source.fps:,.1f} s"
    elif (times := recorded_times(episode)) is not None:
        yield f"{times[-1]:,.1f} s"
    yield _rate(source.fps)
    yield title_of(source)


def _rate(fps: float | None) -> str:
    return f"{fps:g} fps" if fps else "fps not recorded"


def _episode_cards(data: View) -> str:
    positions = evenly_spaced(len(data), _EPISODES).tolist()
    there = (key for key in camera_keys(data) if whole_episodes(data.select(positions), [key]))
    camera = next(chain(there, camera_keys(data)), None)
    cards = [_episode_card(data[position], position, camera) for position in positions]
    remarks = [f"{len(cards)} of {len(data):,} episodes, evenly spaced." if len(cards) < len(data) else ""]
    remarks += [f"Middle frames of {camera}." if camera and cards else ""]
    return html.element("div", html.row(cards), html.faint(" ".join(remarks).strip()))


def _episode_card(episode: EpisodeView, position: int, camera: str | None) -> str:
    """Show an episode by its middle frame, since episodes begin alike."""
    pictures = [] if camera is None else _pictures(episode, camera, np.array([len(episode) // 2]))[0]
    about = html.faint(f"data[{position}], {counted(len(episode), 'step')}")
    return html.card(*pictures, html.element("b", episode.id), about, _task(episode))


def _task(episode: EpisodeView) -> str:
    return _or_problem(lambda: html.element("div", episode.task))


def _pictures(
    episode: EpisodeView, key: str, steps: np.ndarray, scale: np.ndarray | None = None
) -> tuple[list[str], str | None]:
    """Return a thumbnail or a problem for each step, and the legend, which is None if there is no thumbnail."""
    pictures: list[str] = []
    legend = None
    for frame in coloured_frames(episode, key, steps, scale):
        if isinstance(frame, str):
            pictures.append(html.problem(frame.replace(f"{episode.source.path}{os.sep}", "")))  # a card is narrow
        else:
            colours, legend = frame
            pictures.append(html.thumbnail(colours))
    return pictures, legend


def _filmstrip(episode: EpisodeView, key: str) -> str:
    steps = evenly_spaced(len(episode), _FRAMES)
    pictures, legend = _pictures(episode, key, steps, colour_scale(episode, key))
    cards = [html.card(one, html.faint(f"step {step:,}")) for one, step in zip(pictures, steps, strict=True)]
    title = html.element("b", key), html.element("span", f" {legend or ''}", style="opacity:.75")
    return html.element("div", *title, pictures[0] if legend is None else html.row(cards, 6), style="margin-top:8px")


def _charts(episode: EpisodeView) -> str:
    readable, problems = {}, []
    for key in curve_keys(dataset_of(episode)):
        try:
            values, gap = read_curves(episode, key)
        except DataError as error:
            problems.append(str(error))
        else:
            problems += [f"{key}: {gap}"] if gap else []
            if not gap or np.isfinite(values).any():
                readable[key] = values
    charts = charts_of(episode, readable)
    drawn = html.row(map(html.chart, charts[:_MOST_CHARTS]), 14)
    return html.element("div", drawn, html.more(len(charts) - _MOST_CHARTS, "charts"), *map(html.problem, problems))


def _fields(data: View, is_open: bool) -> str:
    rows = [
        [
            key,
            "x".join(map(str, field.shape)) or "scalar",
            "str" if field.kind == "text" else str(field.dtype),
            field.kind,
            listing(field.names or (), _MOST_NAMES),
        ]
        for key, field in islice(data.fields.items(), _MOST_FIELDS)
    ]
    return html.folded(f"Fields ({len(data.fields):,})", html.table(rows, len(data.fields)), is_open=is_open)


def _tasks(data: View) -> str:
    counts = Counter(filter(None, first_tasks(data))).most_common()
    return _folded_table("Tasks", [[task, counted(episodes, "episode")] for task, episodes in counts])


def _folded_table(title: str, rows: Sequence[Sequence[str]]) -> str:
    return html.folded(f"{title} ({len(rows):,})", html.table(rows[:_MOST_LINES], len(rows))) if rows else ""
