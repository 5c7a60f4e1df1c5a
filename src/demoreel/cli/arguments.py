"""Arguments and flags that commands share."""

import functools
import inspect
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from demoreel.storage.locations import redact

if TYPE_CHECKING:
    from demoreel.dataset.view import View

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
RayFlag = Annotated[
    str | None,
    typer.Option(
        "--ray",
        metavar="[ADDRESS]",
        help="Do the work on a Ray cluster. With no HOST:PORT, on the one that Ray finds, or a new one here.",
        show_default=False,
    ),
]
_RAY_ADDRESS = re.compile(r"auto|local|ray://.*|[^/\s]+:[0-9]+")


@dataclass(frozen=True)
class DatasetArgument:
    """A path as typed but for any secret, the keywords of `open` that were given as flags, and a description's file."""

    path: str
    options: dict[str, Any] = field(default_factory=dict)
    description: str | None = None

    def open(self) -> "View":
        from demoreel.formats.opening import open

        data = open(self.path, **self.options)
        if self.description is None:
            return data
        from demoreel.dataset.editing import describe

        return describe(data, self.description)


class _Flag(NamedTuple):
    name: str
    type: Any
    metavar: str | None
    help: str


_OPEN_FLAGS = {
    "split": _Flag("--split", str | None, "NAME", "Keep only this split."),
    "format": _Flag("--format", str | None, "NAME", "Read as this format instead of detecting it."),
    "fps": _Flag("--fps", float | None, "NUMBER", "Steps per second, in place of what the files say."),
    "task": _Flag("--task", str | None, "TEXT", "The task text, in place of what the files say."),
    "channel_order": _Flag("--channel-order", str | None, "ORDER", "How every camera is stored: rgb or bgr."),
    "flip": _Flag("--flip", str | None, "WAY", "Turn every frame: vertical, horizontal or both."),
    "checksums": _Flag("--checksums", bool, None, "Read everything now, and verify the format's checksums."),
    # Not `--episodes`, which would read as a choice among them.
    "episodes": _Flag(
        "--episodes-from",
        str | None,
        "RULE",
        "HDF5: what makes an episode: groups ('runs/*'), each file ('/') or last-step flags ('terminals,timeouts').",
    ),
    "length_from": _Flag("--length-from", str | None, "KEY", "HDF5: the array that has one row per step."),
    "absent_chunks": _Flag("--absent-chunks", str | None, "RULE", "Zarr: absent chunks are missing, or fill."),
    "align_to": _Flag("--align-to", str | None, "TOPIC", "ROS: the topic whose messages are the steps."),
    "align_by": _Flag("--align-by", str | None, "METHOD", "ROS: hold (the default), nearest or interpolate."),
    "align_tolerance": _Flag(
        "--align-tolerance", list[str] | None, "[TOPIC=]SECONDS", "ROS: past this, a message is stale. Repeatable."
    ),
}
_DESCRIBE = _Flag("--describe", str | None, "FILE", "What the fields mean, as `info --save-description` writes it.")
_PREFIX = "open_"  # leaves names such as `fps` free for a command's own parameters
_KEYWORD = re.compile(rf"(?<![^\s`])({'|'.join(_OPEN_FLAGS)})=(?:'([^']*)'|\"([^\"]*)\"|(True|\.\.\.))")


def with_open_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's `DatasetArgument` parameter, or a list of them, into path arguments and the flags of `open`."""
    parameters = dict(inspect.signature(command, eval_str=True).parameters)
    forms = (DatasetArgument, list[DatasetArgument])
    name = next((name for name, parameter in parameters.items() if parameter.annotation in forms), None)
    if name is None:
        return command
    is_list = parameters[name].annotation is not DatasetArgument
    about = "A dataset's folder or file." + " Several are merged." * is_list
    path = typer.Argument(metavar=name.upper() + "..." * is_list, help=about, show_default=False)
    parameters[name] = parameters[name].replace(annotation=Annotated[list[str] if is_list else str, path])
    for keyword, flag in {**_OPEN_FLAGS, "description": _DESCRIBE}.items():
        option = typer.Option(flag.name, metavar=flag.metavar, help=flag.help, show_default=False)
        parameters[_PREFIX + keyword] = inspect.Parameter(
            _PREFIX + keyword,
            inspect.Parameter.KEYWORD_ONLY,
            default=False if flag.type is bool else None,
            annotation=Annotated[flag.type, option],
        )

    @functools.wraps(command)
    def run(**given: Any) -> None:
        flags = {keyword: given.pop(_PREFIX + keyword) for keyword in _OPEN_FLAGS}
        options = {keyword: value for keyword, value in flags.items() if value is not None and value is not False}
        description = given.pop(_PREFIX + "description")
        paths = given[name] if is_list else [given[name]]
        if "align_tolerance" in options:
            options["align_tolerance"] = _parse_tolerances(options["align_tolerance"])
        datasets = [DatasetArgument(redact(path), options, description) for path in paths]
        command(**{**given, name: datasets if is_list else datasets[0]})

    run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return run


def with_optional_values(arguments: Sequence[str]) -> list[str]:
    """Typer has no flag whose value may be left out, so a `--ray` that no address follows is given an empty one."""
    given = list(arguments)
    for at, word in enumerate(given[: given.index("--") if "--" in given else None]):
        if word == "--ray" and not _RAY_ADDRESS.fullmatch("".join(given[at + 1 : at + 2])):
            given[at] = "--ray="
    return given


@contextmanager
def running_on(ray: str | None) -> Iterator[None]:
    """For the value of a `RayFlag`. Ray tells of dead workers on stdout, so meanwhile that leads to stderr."""
    if ray is None:
        yield
        return
    from demoreel.cluster.connecting import on_ray

    with redirect_stdout(sys.stderr), on_ray(ray or None):
        yield


def keywords_as_flags(message: str) -> str:
    """Reword the library's advice for a shell: `format='hdf5'` becomes `--format hdf5`."""

    def as_flag(match: re.Match[str]) -> str:
        flag, value = _OPEN_FLAGS[match[1]], match[2] or match[3] or match[4] or ""
        return flag.name if flag.type is bool else f"{flag.name} {shlex.quote(value)}"

    return _KEYWORD.sub(as_flag, message)


def _parse_tolerances(given: list[str]) -> float | dict[str, float]:
    """The value of `align_tolerance` from its flags. A number without a topic is for all other topics."""
    from demoreel.dataset.source import Tolerances

    pairs = [part.rpartition("=") for part in ",".join(given).split(",")]
    try:
        found = Tolerances({topic or "*": float(seconds) for topic, _, seconds in pairs})
    except ValueError:
        raise ValueError(f"--align-tolerance takes SECONDS or TOPIC=SECONDS, not {','.join(given)!r}.") from None
    return found["*"] if list(found) == ["*"] else found


def parse_size(text: str | None) -> tuple[int, int] | None:
    """Height and width from the value of a `--size` flag."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9][0-9]{0,3})(?:[xX]([1-9][0-9]{0,3}))?", text)):
        raise ValueError(f"--size is HEIGHTxWIDTH, each from 1 to 9999 pixels, such as 224x224; not {text!r}.")
    return int(match[1]), int(match[2] or match[1])
