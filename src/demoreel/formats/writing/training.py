"""Give a dataset the fields that a format's trainer asks for, and say what it still lacks.

A trainer wants one action, one state, and cameras in three colours. The new fields are in a view of the dataset, so
they are written and compared like any other.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from demoreel.dataset.column import ChangedColumn, Column, Gap, starts_of
from demoreel.dataset.field import Dimension, Field
from demoreel.dataset.source import ORIGINS, Source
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
    return isinstance(data.source.columns[key], _Joined)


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
            columns[key] = _Joined({part: columns[part] for part in keys}, source.lengths, ahead)
            roles[role] = (key,)
            for fact in ("units", "names", "dimensions"):
                if known := [origins[fact, part] for part in keys if (fact, part) in origins]:
                    origins[fact, key] = max(known, key=ORIGINS.index)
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


class _Joined(Column):
    """Fields side by side, in a dtype that holds them all. With `ahead`, a step has the values of the next one.

    The last step then has its own, which as a command means to stay.
    """

    def __init__(self, parts: Mapping[str, Column], lengths: np.ndarray, ahead: bool) -> None:
        super().__init__(_joined_field({key: column.field for key, column in parts.items()}), starts_of(lengths))
        self._parts, self._ahead = list(parts.values()), int(ahead)
        self.in_memory = all(part.in_memory for part in self._parts)
        self._find_gaps()

    def prepare(self) -> None:
        for part in self._parts:
            part.prepare()
        self._find_gaps()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        start = 0
        for part in self._parts:
            own, width = self._rows_of(part, rows), math.prod(part.field.shape)
            absent = part.absent(own) if part.field.dtype.kind != "f" and out.dtype.kind == "f" else None
            present = np.ones(len(rows), bool) if absent is None else ~absent
            part.read(own[present], values := np.empty((present.sum(), *part.field.shape), part.field.dtype))
            out[present, start : start + width] = values.reshape(len(values), width)
            if absent is not None:
                out[absent, start : start + width] = np.nan
            start += width

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        marks = [own for part in self._parts if (own := part.absent(self._rows_of(part, rows))) is not None]
        return np.logical_or.reduce(marks) if marks else None

    def _rows_of(self, part: Column, rows: np.ndarray) -> np.ndarray:
        episodes = self.starts.searchsorted(rows, side="right") - 1
        wanted = part.starts[episodes] + rows - self.starts[episodes] + self._ahead
        return np.minimum(wanted, part.starts[episodes + 1] - 1)

    def _find_gaps(self) -> None:
        found = sorted(((gap, episode) for part in self._parts for episode, gap in part.gaps.items()), reverse=True)
        self.gaps = {episode: Gap(max(0, gap.first_step - self._ahead), gap.reason) for gap, episode in found}


def _joined_field(parts: Mapping[str, Field]) -> Field:
    """Dimensions keep their names if all have one and no two are alike. Otherwise each begins with its field's key."""
    names: list[str] = []
    own: list[str] = []
    dimensions: list[Dimension] = []
    for key, field in parts.items():
        width = math.prod(field.shape)
        named = field.names if field.names and len(field.names) == width else ()
        own += named
        names += [key] if width == 1 and not named else [f"{key}.{name}" for name in named or range(width)]
        dimensions += field.dimensions or [Dimension()] * width
    units = {field.unit for field in parts.values()}
    return Field(
        (len(names),),
        np.result_type(*(field.dtype for field in parts.values())),
        names=tuple(own if len(set(own)) == len(names) else names),
        unit=units.pop() if len(units) == 1 else None,
        dimensions=tuple(dimensions) if any(map(any, dimensions)) else None,
    )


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
