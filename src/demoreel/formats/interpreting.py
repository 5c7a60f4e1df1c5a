"""The one step that gives a source its meaning, after any reader and whatever the format."""

from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from demoreel.dataset.colour_order import has_colour, request_order, state_orders_by_episode
from demoreel.dataset.column import starts_of
from demoreel.dataset.derived_columns import flip_frames
from demoreel.dataset.description import apply_description, description_of, facts_stated
from demoreel.dataset.field import TASK, TEXT_FIELD
from demoreel.dataset.guesses import with_guesses
from demoreel.dataset.small_columns import episode_text
from demoreel.dataset.source import Fact, OpenOptions, Origin, Source
from demoreel.errors import Problem
from demoreel.formats.recorders import FITS, MISSES, UNSURE, Recorder, recognize


def interpret(source: Source, options: OpenOptions) -> Source:
    """Complete what a reader found with the keywords of `open`, the table of recorders and guesses from names.

    The higher authorities go first, and the lower ones fill in what is still open.
    """
    # An output of demoreel's holds corrected frames, so a recorder's signature in it must not correct them again.
    recorders = [] if source.meaning.is_restored else recognize(source)
    source = _with_options(_as_declared(source), options)
    for recorder in [recorder for recorder, fit in recorders if MISSES not in fit and FITS in fit]:
        meaning = replace(
            source.meaning,
            recorder=recorder.name or source.meaning.recorder,
            action_is_next_state=recorder.action_is_next_state or source.meaning.action_is_next_state,
        )
        source = replace(source, meaning=meaning, notes=[*source.notes, *map(Problem, filter(None, [recorder.note]))])
        source = apply_description(source, recorder.description, "table")
    for key in [key for key, column in source.columns.items() if recorders and has_colour(column.field)]:
        source = state_orders_by_episode(source, key, _stored_orders(recorders, key, len(source.ids)))
    return _with_task(with_guesses(source), options)


def _stored_orders(recorders: list[tuple[Recorder, np.ndarray]], key: str, episodes: int) -> np.ndarray:
    """Return the order in which the table says that each episode stores a camera, or "" if it says nothing."""
    orders = np.full(episodes, "", "U7")
    for recorder, fit in recorders:
        for pattern, order in recorder.channel_order.items():
            if fnmatchcase(key, pattern):
                orders[(fit == UNSURE) & (orders == "")] = "unknown"
                orders[fit == FITS] = order
    return orders


def _as_declared(source: Source) -> Source:
    """Record that whatever the reader has stated comes from the files."""
    stated: dict[Fact, Origin] = dict.fromkeys(facts_stated(description_of(source)), "files")
    return replace(source, meaning=replace(source.meaning, origins={**stated, **source.meaning.origins}))


def _with_options(source: Source, options: OpenOptions) -> Source:
    for key in [key for key, column in source.columns.items() if has_colour(column.field)]:
        # The keyword is for every camera at once, so "rgb" leaves alone one whose order the files state.
        if options.channel_order == "bgr" or (options.channel_order and key not in source.meaning.channel_order):
            source = request_order(source, key, options.channel_order)
    columns, origins = dict(source.columns), dict(source.meaning.origins)
    if options.flip is not None:
        columns |= {
            key: flip_frames(column, options.flip) for key, column in columns.items() if column.field.is_picture
        }
    if TASK in columns and columns[TASK].field != TEXT_FIELD:
        columns[f"stored/{TASK}"] = columns.pop(TASK)  # a task id, say: the name is kept for the text
    if options.fps is not None:
        origins["fps", ""] = "user"
    return replace(
        source,
        columns=columns,
        fps=source.fps if options.fps is None else float(options.fps),
        meaning=replace(source.meaning, origins=origins),
        options=replace(options, checksums=False),
    )


def _with_task(source: Source, options: OpenOptions) -> Source:
    """Give the dataset the field of the task, which every one has, if only with empty text."""
    if options.task is None and TASK in source.columns:
        return source
    task = episode_text([options.task or ""] * len(source.ids), starts_of(source.lengths))
    return replace(source, columns={**source.columns, TASK: task})
