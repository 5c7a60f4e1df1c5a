"""What the values themselves show: whether an action is a target for the state, or a change of it.

This reads data, so `open` does not do it. Whatever depends on the answer asks for it, and it is cached.
"""

import math
from typing import Any

import numpy as np

from demoreel.dataset.description import Description, described
from demoreel.dataset.dimensions import Dimension
from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.storage.outages import failing_on_outage

_MOST_EPISODES, _MOST_STEPS, _MOST_DIMENSIONS = 12, 1000, 128
_FEWEST_STEPS = 30
_LAGS = range(4)  # a robot follows a command within a few steps
_CLEAR = 0.9  # a correlation; the readings must also differ by the margin
_MARGIN = 0.2


def with_evidence(data: View) -> Source:
    """The data's source, whose actions have the motions that their values clearly show, where they were not known."""
    source = data.source
    open_keys = [
        key
        for key in source.meaning.roles.action
        if source.meaning.yields_to("values", ("dimensions", key))
        or not any(known.motion for known in source.columns[key].field.dimensions or ())
    ]
    if not open_keys or not source.meaning.roles.state:
        return source
    found = data.remember(("motions", open_keys, source.meaning.roles), lambda: _motions(data, open_keys))
    dimensions = {key: tuple(map(Dimension, motions)) for key, motions in found.items() if any(motions)}
    return described(source, Description(dimensions=dimensions), "values")


def _motions(data: View, keys: list[str]) -> dict[str, Any]:
    widths = [math.prod(data.fields[key].shape) for key in keys]
    state_keys = list(data.roles.state)
    if max(sum(widths), sum(math.prod(data.fields[key].shape) for key in state_keys)) > _MOST_DIMENSIONS:
        return {}
    episodes = []
    for position in np.unique(np.linspace(0, len(data) - 1, min(len(data), _MOST_EPISODES)).astype(int)):
        with failing_on_outage(data.path):
            try:
                episodes.append((_joined(data, position, keys), _joined(data, position, state_keys)))
            except DataError:  # which `check` and any read of that episode report
                continue
    if sum(max(0, len(actions) - len(_LAGS)) for actions, _ in episodes) < _FEWEST_STEPS:
        return {}
    motions = _classify(episodes)
    edges = np.cumsum([0, *widths]).tolist()
    return {key: motions[start:stop] for key, start, stop in zip(keys, edges, edges[1:], strict=False)}


def _joined(data: View, position: int, keys: list[str]) -> np.ndarray:
    episode = data[position]
    steps = min(len(episode), _MOST_STEPS)
    return np.concatenate([episode[key][:steps].reshape(steps, -1).astype(np.float64) for key in keys], axis=1)


def _classify(episodes: list[tuple[np.ndarray, np.ndarray]]) -> list[str | None]:
    """For each dimension of the actions: "position" if it has the values of some dimension of the state, "delta" if it
    goes with one's change from step to step, and None if neither is clear.

    A command of velocity also counts as a delta, since the values cannot tell the two apart. Where the state holds
    velocities, a delta goes with both a value and a change, and is known by having the sign and size of the change.
    """
    as_position, as_delta, as_step = [], [], []
    for lag in _LAGS:
        usable = [(actions, states) for actions, states in episodes if len(actions) > lag + 1]
        actions = np.concatenate([actions[: -lag - 1] for actions, _ in usable])
        later = np.concatenate([states[lag + 1 :] for _, states in usable])
        changes = np.concatenate([np.diff(states, axis=0)[lag:] for _, states in usable])
        as_position.append(np.abs(_correlations(actions, later)).max(axis=1))
        with_changes = _correlations(actions, changes)
        as_delta.append(np.abs(with_changes).max(axis=1))
        as_step.append((with_changes * _are_alike_in_size(actions, changes)).max(axis=1))
    position, delta, step = (np.max(found, axis=0) for found in (as_position, as_delta, as_step))
    is_position = (position > _CLEAR) & (position > delta + _MARGIN)
    is_delta = (step > _CLEAR) | ((delta > _CLEAR) & (delta > position + _MARGIN))
    return [
        "delta" if changes else "position" if holds else None
        for holds, changes in zip(is_position, is_delta, strict=True)
    ]


def _are_alike_in_size(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each column of `first` and each of `second`, whether neither is more than twice the other on average."""
    finite = np.isfinite(first).all(axis=1) & np.isfinite(second).all(axis=1)
    own, other = np.abs(first[finite]).sum(axis=0)[:, None], np.abs(second[finite]).sum(axis=0)
    return np.asarray((own < 2 * other) & (other < 2 * own))


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of each column of `first` with each of `second`, over the finite rows. A constant column has 0 with all."""
    finite = np.isfinite(first).all(axis=1) & np.isfinite(second).all(axis=1)
    if finite.sum() < _FEWEST_STEPS:
        return np.zeros((first.shape[1], second.shape[1]))
    scaled = []
    for values in (first[finite], second[finite]):
        centred = values - values.mean(axis=0)
        lengths = np.linalg.norm(centred, axis=0)
        scaled.append(centred / np.where(np.ptp(values, axis=0) > 0, lengths, np.inf))
    return scaled[0].T @ scaled[1]
