"""`demoreel info`."""

import os
import warnings
from typing import TYPE_CHECKING

from demoreel.cli.arguments import DatasetArgument, JsonFlag, keywords_as_flags
from demoreel.cli.output import jsonable, shape_text, show, show_json, show_table
from demoreel.errors import DataWarning, counted, listing

if TYPE_CHECKING:
    from demoreel.tools.info import Info

_MOST_LINES = 8
_MOST_KEYS = 4
_MOST_NAMES = 8


def info(path: DatasetArgument, as_json: JsonFlag = False) -> None:
    """Say what a dataset holds, and how to load it."""
    from demoreel.tools.info import describe, first_tasks
    from demoreel.tools.starter import starter_code

    with warnings.catch_warnings():
        if not as_json:  # the text has its own list of what is missing
            warnings.filterwarnings("ignore", "(?s).* is only partly there", DataWarning)
        data = path.open()
        about = describe(data)
    code = starter_code(
        data, path.path, path.options, with_task=bool(about.tasks or (data._declared and first_tasks(data._first())[0]))
    )
    if as_json:
        show_json({**jsonable(about), "code": code})
    else:
        show_info(about)
        show_code(code)


def show_info(about: "Info") -> None:
    show(about.path, "bold")
    show_table(None, _overview(about), indent=2)
    show()
    fields = about.fields.items()
    rows = [[key, shape_text(field.shape), field.dtype, field.kind] for key, field in fields]
    show_table(["field", "shape", "dtype", "kind"], rows, indent=2)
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


def _overview(about: "Info") -> list[tuple[str, str]]:
    episodes = f"{about.episodes:,}"
    if (lengths := about.lengths) and lengths.min == lengths.max:
        episodes += f", of {counted(lengths.min, 'step')}"
    elif lengths:
        episodes += f", of {lengths.min:,} to {lengths.max:,} steps (median {lengths.median:,.0f})"
    rows = [
        ("format", f"{about.format} ({about.variant})" if about.variant else about.format),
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
    """A line for each distinct remark, after the keys that share it."""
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
