"""`demoreel info`."""

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from demoreel.cli.arguments import DatasetArgument, JsonFlag, keywords_as_flags
from demoreel.cli.output import jsonable, shape_text, show, show_json, show_table
from demoreel.errors import DataWarning, counted, listing

if TYPE_CHECKING:
    from demoreel.dataset.field import Field
    from demoreel.tools.info import FactInfo, Info

_MOST_LINES = 8
_MOST_KEYS = 4
_MOST_NAMES = 8
_ORIGINS = {
    "names": "assumed from names",
    "values": "assumed from the values",
    "table": "known of this recorder",
    "files": "in the files",
    "user": "your word",
}
_SAVE = "Write what is known of the data's meaning to a new JSON, YAML or TOML file, to edit and give to --describe."


def info(
    path: DatasetArgument,
    save_description: Annotated[str | None, typer.Option(metavar="FILE", help=_SAVE, show_default=False)] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say what a dataset holds, and how to load it."""
    from demoreel.tools.info import first_tasks, summarize
    from demoreel.tools.starter import starter_code

    with warnings.catch_warnings():
        if not as_json:  # the text has its own list of what is missing
            warnings.filterwarnings("ignore", "(?s).* is only partly there", DataWarning)
        data = path.open()
        about = summarize(data)
    with_task = bool(about.tasks or (data.declared and first_tasks(data.first())[0]))
    code = starter_code(data, path.path, path.options, with_task, path.description)
    if save_description is not None:
        from demoreel.dataset import description

        description.save_description(data, save_description)
    if as_json:
        show_json({**jsonable(about), "code": code})
    else:
        show_info(about, data.fields)
        show_code(code)


def show_info(about: "Info", stored: "Mapping[str, Field]") -> None:
    show(about.path, "bold")
    show_table(None, _overview(about), indent=2)
    show()
    fields = about.fields.items()
    rows = [
        [key, shape_text(field.shape), field.dtype, field.kind + f" ({field.unit})" * bool(field.unit)]
        for key, field in fields
    ]
    show_table(["field", "shape", "dtype", "kind"], rows, indent=2)
    _show_meaning(about, stored)
    # Apart from the table, where long lists would squeeze the keys.
    _show_list("Dimension names", _grouped({key: listing(field.names or (), _MOST_NAMES) for key, field in fields}))
    _show_list("Tasks", [f"{task} ({counted(episodes, 'episode')})" for task, episodes in about.tasks.items()])
    incomplete = {
        key: f"incomplete in {field.incomplete_episodes:,} of {counted(about.episodes, 'episode')}"
        for key, field in fields
        if field.incomplete_episodes
    }
    problems = {"Missing": about.missing + _grouped(incomplete), "Not read": _grouped(about.unread)}
    for title, lines in {**problems, "Assumed": about.assumed}.items():
        _show_list(title, [keywords_as_flags(line).replace(about.path + os.sep, "") for line in lines])


def show_code(code: str) -> None:
    show()
    show("# To load it:", "bold")
    for line in code.split("\n"):  # not indented, so that it can be pasted
        show(line, "cyan")


def _show_meaning(about: "Info", fields: "Mapping[str, Field]") -> None:
    """Show the roles, and the facts about the fields that a policy takes. --json has those of every field."""
    facts = {(fact.fact, fact.field): fact for fact in about.meaning}
    rows = []
    for role, keys in about.roles._asdict().items():
        stated = facts.get((role, None))
        absent = "none" if stated or role == "cameras" else "not known"
        rows.append([role, listing(keys, _MOST_NAMES) or absent, _ORIGINS[stated.origin] if stated else ""])
        sharing: dict[tuple[str, str], list[str]] = {}
        for key in keys:
            if remark := _remark(facts.get(("channel_order", key)) or facts.get(("dimensions", key)), fields[key]):
                sharing.setdefault(remark, []).append(key)
        for (text, origin), shared in sharing.items():
            rows.append(["", text if len(shared) == len(keys) else f"{listing(shared, _MOST_KEYS)}: {text}", origin])
    for (name, key_or_none), fact in facts.items():
        if name == "fps":
            rows.append(["rate", f"{fact.value:g} fps", _ORIGINS[fact.origin]])
        elif name == "units":
            rows.append(["unit", f"{key_or_none}: {fact.value}", _ORIGINS[fact.origin]])
    show()
    show("Meaning", "bold")
    show_table(None, [[name, text + f" ({origin})" * bool(origin)] for name, text, origin in rows], indent=2)


def _remark(fact: "FactInfo | None", field: "Field") -> tuple[str, str] | None:
    """Put a field's colour order or dimensions in words, and say where that came from."""
    from demoreel.dataset.colour_order import has_colour

    if fact is None:
        return ("RGB; if red and blue look swapped, give --channel-order bgr", "assumed") if has_colour(field) else None
    if fact.fact == "channel_order":
        texts = {"rgb": "RGB", "bgr": "recorded as BGR, served as RGB"}
        return texts.get(str(fact.value), "RGB where an episode's order is known"), _ORIGINS[fact.origin]
    return listing(str(fact.value).split(", "), _MOST_NAMES), _ORIGINS[fact.origin]


def _overview(about: "Info") -> list[tuple[str, str]]:
    episodes = f"{about.episodes:,}"
    if (lengths := about.lengths) and lengths.min == lengths.max:
        episodes += f", of {counted(lengths.min, 'step')}"
    elif lengths:
        episodes += f", of {lengths.min:,} to {lengths.max:,} steps (median {lengths.median:,.0f})"
    rows = [
        ("format", f"{about.format} ({about.variant})" if about.variant else about.format),
        *([("recorder", about.recorder)] if about.recorder else []),
        ("episodes", episodes),
        ("steps", _steps(about.steps, about.fps)),
        ("fps", f"{about.fps:g}" if about.fps else "not recorded (give --fps if you know it)"),
    ]
    if about.commit is not None:
        rows.insert(0, ("revision", f"{about.revision} (commit {about.commit[:7]})"))
    if splits := [f"{name} ({episodes:,})" for name, episodes in about.splits.items() if episodes]:
        rows.append(("splits", listing(splits)))
    return rows


def _steps(steps: int | None, fps: float | None) -> str:
    if steps is None:
        return "not counted yet"
    return f"{steps:,} ({_duration(steps / fps)})" if fps else f"{steps:,}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _grouped(remarks: dict[str, str]) -> list[str]:
    """Make a line for each distinct remark, after the keys that share it."""
    sharing: dict[str, list[str]] = {}
    for key, remark in remarks.items():
        sharing.setdefault(remark, []).append(key)
    return [f"{listing(keys, _MOST_KEYS)}: {remark}" for remark, keys in sharing.items() if remark]


def _show_list(title: str, lines: list[str]) -> None:
    if lines:
        rest = [f"and {len(lines) - _MOST_LINES:,} more (--json lists all)"] if len(lines) > _MOST_LINES else []
        show()
        show(title, "bold")
        show_table(None, [["-", line] for line in [*lines[:_MOST_LINES], *rest]], indent=2)
