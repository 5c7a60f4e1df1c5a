"""Give a dataset the fields that a format's trainer asks for, and say what it still lacks.

A trainer wants one action, one state, and cameras in three colours. The new fields are in a view of the dataset, so
they are written and compared like any other.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column
from demoreel.dataset.derived_columns import JoinedColumn, joined_origins
from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import counted
from demoreel.formats.writing.base import Mapped, Request


def for_training(
    data: View, vectors: Mapping[str, str], chosen: Mapping[str, str | None], to_rgb: Collection[str] = ()
) -> View:
    """Return a view in which each role of `vectors` is one field, and the cameras `to_rgb` have three channels.

    `vectors` has the target's name for the "action" and the "state", and `chosen` the user's names. A role's parts stay
    fields, and one that the user leaves out is no part of it. Where the user gives that name to a field, none is made.
    """
    left_out = {key for key, name in chosen.items() if name is None}
    given = [*chosen.values(), *(f"steps/{name}" for name in chosen.values())]
    parts = {
        role: None if name in given else [key for key in getattr(data.roles, role) if key not in left_out]
        for role, name in vectors.items()
    }
    change = partial(_changed, parts, tuple(to_rgb))
    return View(change(data.source), partial(_reopened, data.reopen, change), None if data.is_whole else data.episodes)


def is_made(data: View, key: str) -> bool:
    """Tell whether `for_training` made this field from others."""
    return isinstance(data.source.columns[key], _Made)


def was_grey(data: View, key: str) -> bool:
    """Tell whether `for_training` spread this camera's one channel over three."""
    return isinstance(column := data.source.columns[key], _AsRgb) and column.inner.field.shape[2:] in ((), (1,))


def _reopened(reopen: Callable[[], Source], change: Callable[[Source], Source]) -> Source:
    return change(reopen())


def _changed(parts: Mapping[str, Sequence[str] | None], to_rgb: Sequence[str], source: Source) -> Source:
    meaning, columns = source.meaning, {**source.columns, **{key: _AsRgb(source.columns[key]) for key in to_rgb}}
    roles, origins = meaning.roles._asdict(), dict(meaning.origins)
    for role, keys in parts.items():
        ahead = role == "action" and keys == [] and meaning.action_is_next_state
        if ahead:
            keys = parts.get("state") or meaning.roles.state
            origins[role, ""] = origins.get(("state", ""), "table")
        roles[role] = tuple(keys or ())
        if not keys:
            origins.pop((role, ""), None)
        elif ahead or len(keys) > 1 or columns[keys[0]].is_slice:
            key = " + ".join(keys) + (" at the next step" if ahead else "" if len(keys) > 1 else " as a vector")
            columns[key] = _Made({part: columns[part] for part in keys}, source.lengths, ahead)
            roles[role] = (key,)
            origins |= joined_origins(meaning, key, keys)
    lacks_action = meaning.action_is_next_state and not roles["action"] and parts.get("action", []) is not None
    meaning = replace(
        meaning, roles=meaning.roles._replace(**roles), origins=origins, action_is_next_state=lacks_action
    )
    return replace(source, columns=columns, meaning=meaning)


class _AsRgb(ChangedColumn):
    """Grey is spread over three channels, and alpha is dropped."""

    def __init__(self, inner: Column) -> None:
        super().__init__(inner, _three_channels, replace(inner.field, shape=(*inner.field.shape[:2], 3)))


def _three_channels(frames: np.ndarray) -> np.ndarray:
    frames = frames.reshape(*frames.shape[:3], -1)
    return frames[..., :3] if frames.shape[3] > 3 else frames.repeat(3, axis=3)


class _Made(JoinedColumn):
    """A role's vector that was made here, and not by the user's own join."""


def lacking_vectors(request: Request, fields: Sequence[Mapped], needed: Mapping[str, str]) -> Iterator[str]:
    """Say what a trainer lacks. `needed` has the name under which it looks for the "action", or the "state"."""
    written = {mapped.name: mapped for mapped in fields}
    for role, name in needed.items():
        keys = getattr(request.data.roles, role)
        if name in written:
            source = written[name].source
            if role == "state" and (count := _steps_not_finite(request, source)):
                yield f"{name!r} is absent or not finite in {counted(count, 'step')}, so a loss would be NaN."
        elif keys:
            yield f"There is no {name!r}. To write {keys[0]!r} under that name, map it (--map {keys[0]}={name})."
        else:
            yield (
                f"There is no {name!r}, as the source's {role} is not known or is left out. "
                f"Name its fields with describe({role}=[...]) (--describe), or map one (--map KEY={name})."
            )


def _steps_not_finite(request: Request, key: str) -> int:
    if request.field(key).dtype.kind != "f":
        return 0
    episodes = (request.values(key, position) for position in range(len(request.data)))
    return sum(int((~np.isfinite(values)).any(axis=tuple(range(1, values.ndim))).sum()) for values in episodes)
