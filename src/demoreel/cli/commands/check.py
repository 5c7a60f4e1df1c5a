"""`demoreel check`."""

from collections.abc import Callable
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from demoreel.cli.arguments import DatasetArgument, JsonFlag, RayFlag, keywords_as_flags, running_on
from demoreel.cli.output import FOUND_ERRORS, show, show_json, show_table
from demoreel.errors import counted

if TYPE_CHECKING:
    from demoreel.tools.check.report import CheckResult, Finding

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}
_MOST_SHOWN = {"error": 8, "warning": 4, "note": 2}


def check(
    path: DatasetArgument,
    deep: Annotated[bool, typer.Option("--deep", help="Decode every frame and verify checksums.")] = False,
    show_all: Annotated[bool, typer.Option("--all", help="Show every finding, not the first few of a kind.")] = False,
    ray: RayFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Find what is broken or suspect. Exits with 1 if there is an error."""
    from demoreel.tools.check.checking import check_path

    with running_on(ray):
        report = check_path(path.path, deep, path.options, path.description)
    episodes = 0 if report.data is None else len(report.data)
    sound = [] if report.data is None else [episode.id for episode in report.sound()]
    has_errors = any(finding.severity == "error" for finding in report.findings)
    if as_json:
        show_json({"path": report.path, "episodes": episodes, "sound": sound, "findings": report.findings})
    else:
        _show_findings(report, show_all)
        show(f"{report.tally()} in {counted(episodes, 'episode')}." if episodes else "It does not open.", "bold")
        if has_errors and sound:
            arguments = [repr(path.path), *(f"{name}={value!r}" for name, value in path.options.items())]
            is_for_checksums = path.description is not None and "checksums" in path.options
            if path.description is not None:
                arguments = [one for one in arguments if one != "checksums=True"]  # at which `open` would stop
                arguments = [f"dr.open({', '.join(arguments)}).describe({path.description!r})"]
            call = f"dr.check({', '.join(arguments)}{', deep=True' if deep or is_for_checksums else ''}).sound()"
            show(f"To train on the {counted(len(sound), 'episode')} with no error: data = {call}")
        if episodes and not deep:
            show("No video was decoded, and only a sample of stills. --deep reads everything.", "dim")
    if has_errors:
        raise typer.Exit(FOUND_ERRORS)


def _show_findings(report: "CheckResult", show_all: bool) -> None:
    from demoreel.tools.check.report import path_shortener

    show(str(report.path), "bold")
    shorten = path_shortener(report.path)
    for _, group in groupby(report.findings, lambda finding: finding.code):
        findings = list(group)
        _show_group(findings, len(findings) if show_all else _MOST_SHOWN[findings[0].severity], shorten)
    show()


def _show_group(findings: list["Finding"], most: int, shorten: Callable[[str], str]) -> None:
    first = findings[0]
    rows = [["-", shorten(keywords_as_flags(finding.message))] for finding in findings[:most]]
    rows += [["-", f"and {len(findings) - most:,} more (--all lists them)"]] if len(findings) > most else []
    show()
    show(f"{first.severity} {first.code}" + (f" ({len(findings):,})" if findings[1:] else ""), _STYLES[first.severity])
    show_table(None, rows, indent=2)
    show_table(None, [["Likely cause", first.cause], ["What to do", first.remedy]], indent=2)
