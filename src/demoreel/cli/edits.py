"""The edits as flags, for every command that writes a dataset. A command takes them as one `EditedSources`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import typer

from demoreel.cli.arguments import (
    OPEN_PREFIX,
    DatasetArgument,
    dataset_argument,
    expand_parameter,
    open_parameters,
    parameter_of_type,
)
from demoreel.cli.output import note
from demoreel.errors import counted, listing

if TYPE_CHECKING:
    from demoreel.dataset.view import View
_Many = list[str] | None
_PREFIX = "edit_"  # of the parameters that hold the flags


def _flag(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


@dataclass(frozen=True)
class Edits:
    """The flags that edit a dataset, in the order in which they are applied."""

    keep: Annotated[_Many, _flag("--keep", "ID,...", "Keep only these episodes.")] = None
    drop: Annotated[_Many, _flag("--drop", "ID,...", "Leave out these episodes.")] = None
    sound: Annotated[bool, _flag("--sound", None, "Leave out the episodes in which check finds an error.")] = False
    marks: Annotated[_Many, _flag("--marks", "FILE", "Drop, trim and label as marked. One for each source.")] = None
    only_kept: Annotated[bool, _flag("--only-kept", None, "Take only the episodes that are marked keep.")] = False
    trim: Annotated[str | None, _flag("--trim", "FIRST,LAST", "Cut so many steps from each episode's ends.")] = None
    trim_idle: Annotated[str | None, _flag("--trim-idle", "KEY", "Cut the ends at which this field is still.")] = None
    idle_tolerance: Annotated[float | None, _flag("--idle-tolerance", "NUMBER", "What counts as still.")] = None
    drop_fields: Annotated[_Many, _flag("--drop-field", "KEY", "Leave out this field. May be repeated.")] = None
    resample: Annotated[float | None, _flag("--resample", "FPS", "Leave out steps, down to this rate.")] = None
    retask: Annotated[_Many, _flag("--retask", "OLD=NEW", "Rewrite this task text. May be repeated.")] = None
    swap: Annotated[_Many, _flag("--swap-channels", "KEY", "Swap this camera's red and blue. May be repeated.")] = None
    flip: Annotated[_Many, _flag("--flip-camera", "KEY=WAY", "As --flip, for one camera. May be repeated.")] = None
    join: Annotated[_Many, _flag("--join", "NEW=KEY,...", "Put these fields side by side. May be repeated.")] = None
    reorder: Annotated[_Many, _flag("--reorder", "KEY=NAME,...", "Order a field's dimensions. May be repeated.")] = None
    rename: Annotated[_Many, _flag("--rename", "OLD=NEW", "Rename this field. May be repeated.")] = None


@dataclass(frozen=True)
class EditedSources:
    """One dataset or several, as typed, and the edits that were given as flags."""

    sources: Sequence[DatasetArgument]
    edits: Edits

    def open(self) -> "View":
        """Edit each source and then merge them, so that the edits can make them agree."""
        from demoreel.dataset.merging import merge

        parts = self.open_each()
        return parts[0] if len(parts) == 1 else merge(parts)

    def open_each(self) -> list["View"]:
        return _edit_each([source.open() for source in self.sources], self.edits)


def with_edit_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's `EditedSources` parameter, if it has one, into a list of `DatasetArgument` and the flags."""
    if (name := parameter_of_type(command, EditedSources)) is None:
        return command

    def build(sources: list[DatasetArgument], values: dict[str, Any]) -> EditedSources:
        return EditedSources(sources, Edits(**values))

    return expand_parameter(command, name, list[DatasetArgument], _PREFIX, _edit_parameters(), build)


def with_source_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give the flags of `open` and of the edits to a command that learns its paths later.

    It finds their values among the `params` of its `context`, and passes them to `edited_sources`.
    """
    for prefix, flags in ((_PREFIX, _edit_parameters()), (OPEN_PREFIX, open_parameters())):
        command = expand_parameter(command, "context", typer.Context, prefix, flags, lambda context, _: context)
    return command


def edited_sources(paths: Sequence[str], parameters: Mapping[str, Any]) -> EditedSources:
    opening, edits = (
        {name.removeprefix(prefix): value for name, value in parameters.items() if name.startswith(prefix)}
        for prefix in (OPEN_PREFIX, _PREFIX)
    )
    return EditedSources([dataset_argument(path, opening) for path in paths], Edits(**edits))


def _edit_parameters() -> dict[str, tuple[object, object]]:
    annotations = get_type_hints(Edits, include_extras=True)
    return {edit.name: (annotations[edit.name], edit.default) for edit in fields(Edits)}


def _edit_each(sources: Sequence["View"], edits: Edits) -> list["View"]:
    from demoreel.dataset import editing

    if edits.marks and len(edits.marks) != len(sources):
        raise ValueError(f"Give --marks once for each source, in order: {len(sources)} in all, not {len(edits.marks)}.")
    if edits.only_kept and not edits.marks:
        raise ValueError("--only-kept goes with --marks FILE.")
    if edits.idle_tolerance is not None and edits.trim_idle is None:
        raise ValueError("--idle-tolerance goes with --trim-idle KEY.")
    parts = _choose_episodes(sources, edits)
    if edits.sound:
        parts = [_drop_broken(part) for part in parts]
    if edits.marks:
        parts = [
            editing.apply_marks(part, file, edits.only_kept) for part, file in zip(parts, edits.marks, strict=True)
        ]
    if not any(map(len, parts)):
        raise ValueError("These edits leave no episode, so there is nothing to write.")
    return [editing.edit(part, **keywords) for part, keywords in zip(parts, _edit_keywords(parts, edits), strict=True)]


def _choose_episodes(sources: Sequence["View"], edits: Edits) -> list["View"]:
    from demoreel.dataset.merging import merged_id

    if not (edits.keep or edits.drop):
        return list(sources)
    ids = [[merged_id(n, one.id) if len(sources) > 1 else one.id for one in data] for n, data in enumerate(sources)]
    every, where = [name for own in ids for name in own], " and ".join(str(data.path) for data in sources)
    kept = _find_episodes(edits.keep, every, where) if edits.keep else set(every)
    kept -= _find_episodes(edits.drop, every, where)
    return [
        data.select([position for position, name in enumerate(own) if name in kept])
        for data, own in zip(sources, ids, strict=True)
    ]


def _find_episodes(flags: _Many, ids: list[str], where: str) -> set[str]:
    from demoreel.dataset.view import find_episode

    known = set(ids)
    words = [word for flag in flags or [] for word in ([flag] if flag in known else flag.split(","))]
    return {word if word in known else find_episode(word, ids, where) for word in words}


def _drop_broken(data: "View") -> "View":
    from demoreel.tools.check.checking import check

    sound = check(data).sound()
    kept = {episode.id for episode in sound}
    if broken := [episode.id for episode in data if episode.id not in kept]:
        note(f"Leaving out {counted(len(broken), 'episode')} of {data.path} with errors: {listing(broken)}.")
    return sound


def _edit_keywords(parts: Sequence["View"], edits: Edits) -> list[dict[str, Any]]:
    """Make the keywords of `edit` for each source. An edit of a field or a text goes to the sources that have it."""
    from demoreel.dataset.editing import task_texts

    shared: dict[str, Any] = {"trim": _parse_trim(edits.trim), "resample": edits.resample}
    if edits.idle_tolerance is not None:
        shared["idle_tolerance"] = edits.idle_tolerance
    keys = [set(part.fields) for part in parts]
    texts = [set(task_texts(part)) if edits.retask else set() for part in parts]
    rename = _parse_pairs("--rename", "OLD=NEW", edits.rename, keys)
    joins = _parse_lists("--join", "NEW=KEY,KEY", edits.join, keys)
    own_joins = [{new: [_before_renaming(key, own, rename) for key in joins[new]] for new in joins} for own in keys]
    joinable = [{new for new in joins if own.intersection(its[new])} for own, its in zip(keys, own_joins, strict=True)]
    orders = _parse_lists("--reorder", "KEY=NAME,NAME", edits.reorder, keys)
    each: dict[str, list[dict[str, Any]]] = {
        "drop_fields": _distribute(dict.fromkeys(edits.drop_fields or [], ""), keys),
        "tasks": _distribute(_parse_pairs("--retask", "OLD=NEW", edits.retask, texts), texts),
        "channel_order": _distribute(dict.fromkeys(edits.swap or [], "bgr"), keys),
        "flip": _distribute(_parse_pairs("--flip-camera", "KEY=WAY", edits.flip, keys), keys),
        "join": [_distribute(its, joinable)[number] for number, its in enumerate(own_joins)],
        "reorder": _distribute(orders, [own | new for own, new in zip(keys, joinable, strict=True)]),
        "rename": _distribute(rename, keys),
    }
    return [
        {
            **shared,
            "trim_idle": _before_renaming(edits.trim_idle, own, rename),
            **{keyword: values[number] for keyword, values in each.items() if values[number]},
        }
        for number, own in enumerate(keys)
    ]


def _distribute(given: dict[str, Any], owned: list[set[str]]) -> list[dict[str, Any]]:
    """Give each source the entries that it owns. What none owns goes to all, for `edit` to refuse."""
    nowhere = set(given).difference(*owned)
    return [{key: value for key, value in given.items() if key in own or key in nowhere} for own in owned]


def _before_renaming(key: str | None, keys: set[str], rename: dict[str, str]) -> str | None:
    """Find a source's own name for a field, as sources may have only its new name in common."""
    return key if key in keys else next((old for old, new in rename.items() if new == key and old in keys), key)


def _parse_pairs(flag: str, form: str, given: _Many, owned: list[set[str]]) -> dict[str, str]:
    """Read OLD=NEW flags. Either side may hold "=", so the cut is at the first one that follows a known name."""
    pairs: dict[str, str] = {}
    for text in given or []:
        if not (cuts := [(text[:at], text[at + 1 :]) for at, letter in enumerate(text) if letter == "="]):
            raise ValueError(f"{flag} takes {form}, not {text!r}.")
        old, new = next((cut for cut in cuts if any(cut[0] in own for own in owned)), cuts[0])
        if pairs.setdefault(old, new) != new:
            raise ValueError(f"{flag} gives {old!r} twice: as {pairs[old]!r} and as {new!r}.")
    return pairs


def _parse_lists(flag: str, form: str, given: _Many, owned: list[set[str]]) -> dict[str, list[str]]:
    lists = {key: names.split(",") for key, names in _parse_pairs(flag, form, given, owned).items()}
    for key, names in lists.items():
        if not (key and all(names)):
            raise ValueError(f"{flag} takes {form}, not {key + '=' + ','.join(names)!r}.")
    return lists


def _parse_trim(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,9}),([0-9]{1,9})", text)):
        raise ValueError(f"--trim is how many steps to cut from the start and the end, such as 5,0; not {text!r}.")
    return int(match[1]), int(match[2])
