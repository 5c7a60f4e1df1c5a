"""The layout of a folder: which files make an episode, what each holds, and how they line up.

People write one as a small TOML, YAML or JSON file, the table of recorders ships some, and `inference` works one out.
docs/formats/folders.md explains every entry.
"""

import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import lru_cache
from typing import Any, Literal, TypeVar, get_type_hints

from demoreel.dataset.description import Description
from demoreel.errors import DataError, listing, suggestion
from demoreel.formats.folders.decoders import DECODERS
from demoreel.storage.decoding import decode
from demoreel.storage.documents import read_document, version_fault
from demoreel.storage.locations import Location

FORMAT = "demoreel-layout"
VERSION = 2
STEP, TIME = "step", "time"  # the placeholders that make a file, or a part of one, a single step
EPISODE_WORD = r"(?:episodes?|eps?|demonstration|demo|trajectory|traj|rollout|trial)"
DATE_AND_TIME = (
    r"20[0-9]{2}[-_]?[01][0-9][-_]?[0-3][0-9]"
    r"[-T_ ][0-2][0-9][-:_]?[0-5][0-9][-:_]?[0-5][0-9](?:[-._][0-9]{3,9}|\.[0-9]+)?"
)
_MATCHES = {STEP: "[0-9]{1,18}", "number": "[0-9]+", TIME: rf"{DATE_AND_TIME}|[0-9]{{1,19}}(?:[._][0-9]{{1,9}})?"}
_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)(/?)\}")
_Table = TypeVar("_Table")
Texts = tuple[str, ...]


@lru_cache(1024)
def compiled(pattern: str) -> re.Pattern[str]:
    """Turn a pattern into a regular expression with a group for each placeholder.

    `{name}` and `*` match within one name, `{name/}` matches any number of folders, and `**` matches anything.
    """
    parts, seen = [], set()
    for piece in re.split(r"(\{[A-Za-z_]\w*/?\}|\*\*?)", pattern):
        if not (found := _PLACEHOLDER.fullmatch(piece)):
            parts.append({"*": "[^/]*", "**": ".*"}.get(piece, re.escape(piece)))
        elif (name := found[1]) in seen:
            parts.append(f"(?P={name})")
        else:
            seen.add(name)
            parts.append(f"(?P<{name}>{'(?:[^/]+/)*?' if found[2] else _MATCHES.get(name, '[^/]+?')})")
    return re.compile("".join(parts))


def placeholders(pattern: str) -> list[str]:
    return list(compiled(pattern).groupindex)


def filled(pattern: str, values: Mapping[str, str]) -> str:
    """Put values in a pattern. A placeholder without one stays."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), pattern) if "{" in pattern else pattern


@dataclass(frozen=True)
class Stream:
    """Files of one kind, such as a camera's frames or a table for each episode."""

    files: str
    key: str = ""
    at: str = ""
    by: dict[str, str] = field(default_factory=dict)
    only: Texts = ()
    skip: Texts = ()
    fields: dict[str, Texts] = field(default_factory=dict)
    per: Literal["step", "episode"] = "step"
    step: Texts = ()
    fill: str = ""
    time: Texts = ()
    time_unit: Literal["", "s", "ms", "us", "ns"] = ""
    extra_rows: tuple[int, ...] = ()
    lookup: dict[str, str] = field(default_factory=dict)
    decode: str = ""
    using: Texts = ()
    optional: bool = False
    spare: bool = False
    join: str = ""
    unstack: bool = False
    numbered_header: bool | None = None

    @property
    def names(self) -> set[str]:
        """The placeholders to which finding the stream's files, and their parts, gives a value."""
        return {*placeholders(self.files), *placeholders(self.at), *self.by}


@dataclass(frozen=True)
class Choice:
    """An entry of an episode's metadata, which counts only if other entries have these values."""

    key: str
    when: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Spans:
    """Stretches of steps that the metadata lists: as pairs in `ranges`, as `starts` and `stops`, or as `lengths`.

    Or flags mark the `first` or the `last` step of each, or a `counter` starts over in each.
    """

    ranges: str = ""
    starts: str = ""
    stops: str = ""
    lengths: str = ""
    first: Texts = ()
    last: Texts = ()
    counter: str = ""
    inclusive: bool = False
    key: str = ""
    text: str = ""


@dataclass(frozen=True)
class Layout:
    """The checked entries of a layout. `facts` are the keywords of `Dataset.describe` among them."""

    stream: tuple[Stream, ...]
    episode: str = "{episode}"
    steps_from: Texts = ()
    align_by: Literal["nearest", "hold", "interpolate"] = "nearest"
    align_tolerance: float | None = None
    task_from: tuple[Choice, ...] = ()
    fps_from: Texts = ()
    cut: Spans | None = None
    spans: tuple[Spans, ...] = ()
    ignore: Texts = ()
    above: int = 0
    name: str = ""
    requires: Texts = ()
    holds: Texts = ()
    unless: Texts = ()
    extends_hdf5: bool = False
    note: str = ""
    facts: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def parse(stated: Mapping[str, Any]) -> "Layout":
        """Check the entries of a file. Raises ValueError or TypeError, naming the entry."""
        described = [one.name for one in fields(Description)]
        own = {name: value for name, value in stated.items() if name not in described}
        facts = {name: value for name, value in stated.items() if name in described}
        Description.parse(facts)
        episode = decode(str, own.get("episode", Layout.episode), "episode")
        nested = {
            "stream": tuple(_stream(one, f"stream {n}", episode) for n, one in _tables(own, "stream")),
            "spans": tuple(_spans(one, f"spans {n}", True) for n, one in _tables(own, "spans")),
            "cut": _spans(own["cut"], "cut", False) if "cut" in own else None,
            "task_from": tuple(
                _table(Choice, {"key": one} if isinstance(one, str) else one, "task_from")
                for _, one in _tables(own, "task_from")
            ),
        }
        layout = _table(Layout, own, "the layout", described, facts=facts, **nested)
        if not layout.stream:
            raise ValueError("the layout has no [[stream]]")
        if not any(map(layout.is_of_one_episode, layout.stream)):
            wanted = listing([f"{{{name}}}" for name in placeholders(episode)])
            raise ValueError(f"no stream has every placeholder of episode ({wanted}) in its files, at or by")
        return layout

    def is_of_one_episode(self, stream: Stream) -> bool:
        """Whether the stream's files belong to single episodes, and are not shared by many."""
        return stream.per == "step" and stream.names >= set(placeholders(self.episode))


def read_layout(path: Location) -> dict[str, Any]:
    """Return the entries of a layout file, once they are checked. It needs neither `format` nor `version`."""
    document = read_document(path)
    if (kind := document.pop("format", FORMAT)) != FORMAT:
        raise DataError(f"{path} is not a layout: its format is {kind!r}.")
    if fault := version_fault(document.pop("version", VERSION), VERSION):
        raise DataError(f"{path} {fault}")
    try:
        Layout.parse(document)
    except (TypeError, ValueError) as error:
        raise DataError(f"{path}: {str(error).rstrip('.')}.", "bad-metadata", file=path) from None
    return document


def as_toml(stated: Mapping[str, Any]) -> str:
    """Write a layout for a person to edit."""
    import json

    def value(one: Any) -> str:
        if isinstance(one, dict):
            return "{ " + ", ".join(f"{name} = {value(inner)}" for name, inner in one.items()) + " }"
        return json.dumps(one, ensure_ascii=False)

    lines = [f"{name} = {value(one)}" for name, one in {"version": VERSION, **stated}.items() if name != "stream"]
    for stream in stated["stream"]:
        lines += ["", "[[stream]]", *(f"{name} = {value(one)}" for name, one in stream.items())]
    return "\n".join(lines)


def _tables(stated: Mapping[str, Any], name: str) -> list[tuple[int, Any]]:
    value = stated.get(name, [])
    return list(enumerate(value if isinstance(value, list) else [value], 1))


def _table(kind: type[_Table], stated: object, where: str, others: list[str] | None = None, **ready: Any) -> _Table:
    """Make a dataclass of a table. Where a list belongs, one value may stand alone."""
    if not isinstance(stated, dict):
        raise TypeError(f"{where} must be a table, not {stated!r}")
    hints, values = get_type_hints(kind), {}
    known = [name for name in hints if name != "facts"] + (others or [])
    for name, value in stated.items():
        if name not in known:
            raise ValueError(
                f"{where} has no entry {name!r}.{suggestion(str(name), known)} It has {listing(known, 30)}"
            )
        if name not in ready:
            if hints[name] in (Texts, tuple[int, ...]):
                value = _as_list(value)
            elif hints[name] == dict[str, Texts] and isinstance(value, dict):
                value = {key: _as_list(one) for key, one in value.items()}
            try:
                values[name] = decode(hints[name], value, name)
            except ValueError as error:
                raise ValueError(f"in {where}, {error}") from None
    for one in fields(kind):  # type: ignore[arg-type]
        if one.default is one.default_factory is MISSING and one.name not in values | ready:
            raise ValueError(f"{where} lacks the entry {one.name!r}")
    return kind(**values, **ready)


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _stream(stated: Any, where: str, episode: str) -> Stream:
    if isinstance(stated, dict) and isinstance(files := stated.get("files"), str):
        files = re.sub(r"\.\w+$", lambda suffix: suffix[0].lower(), filled(files, {"episode": episode}))
        stated = stated | {"files": files}
    stream = _table(Stream, stated, where)
    if stream.decode and stream.decode not in DECODERS:
        raise ValueError(f"in {where}, decode is one of {listing(list(DECODERS))}, not {stream.decode!r}")
    bound = stream.names.union(*map(placeholders, [*stream.only, *stream.lookup.values()]))
    for name in ("key", "fill"):
        if unbound := [one for one in placeholders(getattr(stream, name)) if one not in bound - {STEP, TIME}]:
            raise ValueError(f"in {where}, {name} has {{{unbound[0]}}}, which names no part of its files")
    if unbound := [name for name in stream.lookup if name not in stream.names]:
        raise ValueError(f"in {where}, lookup has {unbound[0]!r}, which is no placeholder of its files")
    if stream.join and stream.join not in {*placeholders(stream.files)} - {
        STEP,
        TIME,
        *placeholders(episode + stream.key),
    }:
        raise ValueError(f"in {where}, join has {stream.join!r}. It must be a placeholder that only its files have")
    return stream


def _spans(stated: Any, where: str, has_text: bool) -> Spans:
    spans = _table(Spans, stated, where)
    if not (spans.ranges or spans.stops or spans.lengths or spans.first or spans.last or spans.counter):
        raise ValueError(f"{where} needs ranges or stops, or lengths, first, last or counter")
    if has_text and not (spans.key and spans.text):
        raise ValueError(f"{where} needs key and text")
    return spans
