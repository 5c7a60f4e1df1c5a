"""Statements about what a dataset means: checking them, applying them, and keeping them in a file.

They come from the user, the table of recorders or a guess. The file is small JSON, YAML or TOML that people edit.
"""

import math
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, TypeVar

from demoreel.dataset.colour_order import state_order
from demoreel.dataset.column import Column, WrappedColumn
from demoreel.dataset.field import (
    TASK,
    TEXT_FIELD,
    UNITS,
    Dimension,
    Dimensions,
    Field,
    fill_unknown,
    format_dimensions,
    parse_dimensions,
)
from demoreel.dataset.source import MIXED, Fact, Origin, Roles, Source
from demoreel.dataset.view import View, locations_of
from demoreel.errors import DataError, OutputExistsError, listing, suggestion
from demoreel.storage.documents import read_document, version_fault, write_document
from demoreel.storage.locations import as_path, forget_listings
from demoreel.storage.outputs import output_path, require_apart

FORMAT = "demoreel-description"
VERSION = 1
RATE_SLACK = 0.05  # two rates that differ by a smaller share may be measurements of the same one
_T = TypeVar("_T")


@dataclass(frozen=True)
class Description:
    """The checked keywords of `Dataset.describe`, which explains them. What is None or empty is not stated."""

    action: tuple[str, ...] | None = None
    state: tuple[str, ...] | None = None
    cameras: tuple[str, ...] | None = None
    instruction: str | None = None
    fps: float | None = None
    channel_order: Mapping[str, str] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    dimensions: Mapping[str, Dimensions] = field(default_factory=dict)
    deltas: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)

    @staticmethod
    def parse(stated: Mapping[str, Any]) -> "Description":
        """Check keywords or the entries of a file. Raises ValueError or TypeError, naming the entry."""
        known = [one.name for one in fields(Description)]
        checked = {}
        for name, value in stated.items():
            if name not in known:
                raise ValueError(
                    f"A description has no entry {name!r}.{suggestion(str(name), known)} It has {listing(known)}."
                )
            if value is not None:
                checked[name] = _PARSERS[name](name, value)
        return Description(**checked)

    def to_json(self) -> dict[str, Any]:
        """Return the entries that `parse` reads back."""
        stated = vars(self) | {"dimensions": {key: format_dimensions(own) for key, own in self.dimensions.items()}}
        return {name: value for name, value in stated.items() if value not in (None, {})}


def description_of(source: Source) -> Description:
    """Gather all that is known of a source's meaning."""
    known = {key: column.field for key, column in source.columns.items() if not column.is_slice}
    meaning = source.meaning
    return Description(
        *meaning.roles,
        fps=source.fps,
        channel_order={key: order for key, order in meaning.channel_order.items() if order != MIXED},
        units={key: own.unit for key, own in known.items() if own.unit},
        names={key: own.names for key, own in known.items() if own.names and len(own.names) == math.prod(own.shape)},
        dimensions={key: own.dimensions for key, own in known.items() if own.dimensions},
    )


def facts_stated(description: Description) -> list[Fact]:
    """List the facts that a description states."""
    facts: list[Fact] = []
    for name, value in vars(description).items():
        facts += [(name, key) for key in value] if isinstance(value, Mapping) else [(name, "")] if value else []
    return facts


def apply_description(source: Source, description: Description, origin: Origin) -> Source:
    """The source with these facts, except where it has them from a higher authority.

    The user's statements must fit the fields, or they raise. Others that do not fit are passed over, since a recorder's
    datasets differ in their keys and widths.
    """
    statement = _Statement(source, origin)
    for role in Roles._fields:
        if (patterns := getattr(description, role)) is not None:
            statement.attempt(statement.set_role, role, patterns)
    if description.instruction is not None:
        statement.attempt(statement.set_instruction, description.instruction)
    if description.fps is not None:
        statement.attempt(statement.set_rate, description.fps)
    for stated, state in (
        (description.channel_order, statement.set_channel_order),
        (description.units, statement.set_unit),
        (description.names, statement.set_names),
        (description.dimensions, statement.set_dimensions),
        (description.deltas, statement.set_deltas),
    ):
        for pattern, value in stated.items():
            statement.attempt(statement.set_each, state, pattern, value)
    return statement.result()


def with_field(column: Column, field: Field) -> Column:
    """Give a column another field, with the same values."""
    return WrappedColumn(column.inner if type(column) is WrappedColumn else column, field)


class _Statement:
    """A source while the facts of one description are set, one at a time."""

    def __init__(self, source: Source, origin: Origin) -> None:
        self._source, self._origin = source, origin
        self._columns, self._fps = dict(source.columns), source.fps
        self._roles = source.meaning.roles._asdict()
        self._origins = dict(source.meaning.origins)

    def result(self) -> Source:
        roles = Roles(**self._roles)
        meaning = replace(self._source.meaning, roles=roles, origins=self._origins)
        return replace(self._source, columns=self._columns, fps=self._fps, meaning=meaning)

    def attempt(self, state: Callable[..., None], *arguments: Any) -> None:
        try:
            state(*arguments)
        except (KeyError, ValueError):
            if self._origin == "user":
                raise

    def set_each(self, state: Callable[[str, Any], None], pattern: str, value: Any) -> None:
        for key in self._matching(pattern):
            self.attempt(state, key, value)

    def set_role(self, role: str, patterns: Sequence[str]) -> None:
        keys = tuple(dict.fromkeys(key for pattern in patterns for key in self._matching(pattern)))
        for key in keys:
            own = self._columns[key].field
            if not (own.is_picture if role == "cameras" else own.kind == "numeric"):
                wanted = "frames" if role == "cameras" else "numbers"
                raise ValueError(f"{role} takes fields of {wanted}, and {key!r} is {own.kind} {own.shape}.")
        if self._take((role, "")):
            self._roles[role] = keys
            for other, own_keys in self._roles.items():  # a guess that took one of these fields was wrong
                if self._origins.get((other, "")) == "names" != self._origin and not set(keys).isdisjoint(own_keys):
                    self._roles[other] = ()
                    del self._origins[other, ""]
            if role == "action" and keys:
                self._source = replace(self._source, meaning=replace(self._source.meaning, action_is_next_state=False))

    def set_instruction(self, key: str) -> None:
        if (own := self._source.column(key).field) != TEXT_FIELD:
            raise ValueError(f"The instruction is one text for each step, and {key!r} is {own.kind} {own.shape}.")
        if self._take(("instruction", "")):
            self._columns[TASK] = self._columns[key]

    def set_rate(self, fps: float) -> None:
        source = self._source
        if source.time_key and source.fps and abs(fps / source.fps - 1) > RATE_SLACK:
            raise ValueError(
                f"{source.path} has timestamps and {source.fps:g} steps per second, not {fps:g}. "
                "To lower the rate, resample it."
            )
        if self._take(("fps", "")):
            self._fps = fps

    def set_channel_order(self, key: str, order: str) -> None:
        self._source = state_order(self.result(), key, order, self._origin)
        self._columns, self._origins = dict(self._source.columns), dict(self._source.meaning.origins)

    def set_unit(self, key: str, unit: str) -> None:
        if (kind := self._columns[key].field.kind) not in ("numeric", "depth"):
            raise ValueError(f"Only numbers and depth have a unit, and {key!r} is {kind}.")
        if self._take(("units", key)):
            self._change(key, unit=unit)

    def set_names(self, key: str, names: tuple[str, ...]) -> None:
        self._require_width(key, len(names), "names")
        if self._take(("names", key)):
            self._change(key, names=names)

    def set_dimensions(self, key: str, dimensions: Dimensions) -> None:
        """The user's word stands alone. Other statements fill in what a higher authority left open."""
        self._require_width(key, len(dimensions), "dimensions")
        known = self._columns[key].field.dimensions
        takes = self._take(("dimensions", key))
        if known and self._origin != "user":
            pairs = zip(dimensions, known, strict=True) if takes else zip(known, dimensions, strict=True)
            dimensions = tuple(fill_unknown(first, second) for first, second in pairs)
        if takes or self._origins["dimensions", key] != "user":
            self._change(key, dimensions=dimensions)

    def set_deltas(self, key: str, which: tuple[int | str, ...]) -> None:
        """Exactly these dimensions are deltas. The others are positions, unless they are known to be velocities."""
        own = self._columns[key].field
        self._require_width(key, width := math.prod(own.shape), "deltas")
        places: dict[int | str, int] = {at: at % width for at in range(-width, width)}
        places.update((name, at) for at, name in enumerate(own.names or ()))
        if unknown := [one for one in which if one not in places]:
            named = f", named {listing(own.names)}" if own.names else ""
            raise ValueError(f"{key!r} has no dimension {unknown[0]!r}. It has {width}{named}.")
        deltas = {places[one] for one in which}
        dimensions = [
            known._replace(motion="delta" if at in deltas else "velocity" if known.motion == "velocity" else "position")
            for at, known in enumerate(own.dimensions or [Dimension()] * width)
        ]
        self.set_dimensions(key, tuple(dimensions))

    def _matching(self, pattern: str) -> list[str]:
        """Return the key itself if it exists, or else the keys that the pattern matches."""
        keys = [] if pattern in self._columns else [key for key in self._columns if fnmatchcase(key, pattern)]
        if not keys:
            self._source.column(pattern)
        return keys or [pattern]

    def _take(self, fact: Fact) -> bool:
        if takes := self._source.meaning.yields_to(self._origin, fact):
            self._origins[fact] = self._origin
        return takes

    def _change(self, key: str, **facts: Any) -> None:
        column = self._columns[key]
        self._columns[key] = with_field(column, replace(column.field, **facts))

    def _require_width(self, key: str, count: int, what: str) -> None:
        own = self._columns[key].field
        if own.kind != "numeric":
            raise ValueError(f"{what} is for fields of numbers, and {key!r} is {own.kind}.")
        if count != math.prod(own.shape):
            raise ValueError(f"{key!r} has {math.prod(own.shape)} dimensions, and {what} gives {count}.")


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        advice = " In YAML, put words such as no and on in quotes." * isinstance(value, bool)
        raise TypeError(f"{name} takes text, not {value!r}.{advice}")
    return str(value)


def _texts(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{name} takes a list of names, not {value!r}.")
    return tuple(_text(name, one) for one in ([value] if isinstance(value, str) else value))


def _rate(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def _one_of(choices: Sequence[str]) -> Callable[[str, Any], str]:
    def parse(name: str, value: Any) -> str:
        if value not in choices:
            raise ValueError(f"{name} must be one of {listing([repr(choice) for choice in choices])}, not {value!r}.")
        return str(value)

    return parse


def _dimensions(name: str, value: Any) -> Dimensions:
    if value is None:  # as YAML reads what follows a comma in {arm: 6 joints, gripper}
        raise TypeError(f"{name} is empty. Put a list of phrases in quotes, as in 'delta xyz, gripper'.")
    text = ", ".join(_texts(name, value))
    try:
        return parse_dimensions(text)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _places(name: str, value: Any) -> tuple[int | str, ...]:
    try:
        given = [value] if isinstance(value, str | int) else list(value)
        if any(isinstance(one, bool) for one in given):  # a mask would be read as the numbers 0 and 1
            raise TypeError
        return tuple(str(one) if isinstance(one, str) else operator.index(one) for one in given)
    except TypeError:
        raise TypeError(f"{name} takes the numbers or names of dimensions, such as range(6), not {value!r}.") from None


def _for_each_key(parse: Callable[[str, Any], _T]) -> Callable[[str, Any], dict[str, _T]]:
    def parse_all(name: str, value: Any) -> dict[str, _T]:
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} takes a dict with an entry for each field, not {value!r}.")
        if nested := [key for key, one in value.items() if isinstance(one, Mapping)]:
            raise TypeError(f"{name} of {nested[0]!r} is a table. In TOML, put a key that has dots in quotes.")
        return {_text(name, key): parse(f"{name} of {key!r}", one) for key, one in value.items()}

    return parse_all


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(Roles._fields, _texts),
    "instruction": _text,
    "fps": _rate,
    "channel_order": _for_each_key(_one_of(("rgb", "bgr"))),
    "units": _for_each_key(_one_of(UNITS)),
    "names": _for_each_key(_texts),
    "dimensions": _for_each_key(_dimensions),
    "deltas": _for_each_key(_places),
}


def load_description(location: str | os.PathLike[str]) -> Description:
    """Read a file. One that was written by hand needs neither `format` nor `version`."""
    forget_listings(location)
    document = read_document(path := as_path(location))
    if (kind := document.pop("format", FORMAT)) != FORMAT:
        raise DataError(f"{path} is not a description: its format is {kind!r}.")
    if fault := version_fault(document.pop("version", VERSION), VERSION):
        raise DataError(f"{path} {fault}")
    try:
        return Description.parse(document)
    except (TypeError, ValueError) as error:
        raise DataError(f"{path}: {error}") from None


def save_description(data: View, location: str | os.PathLike[str]) -> None:
    """Write a new file. One that exists may hold a user's edits, so it is never replaced."""
    path = output_path(location)
    require_apart(locations_of(data), path)
    if path.exists():
        raise OutputExistsError(f"{path} exists. Choose another name, or delete it first.")
    write_document(path, {"format": FORMAT, "version": VERSION, **description_of(data.source).to_json()})
