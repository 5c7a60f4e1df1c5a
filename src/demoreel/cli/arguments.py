"""Arguments and flags that commands share."""

import functools
import inspect
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from demoreel.storage.locations import as_path, redact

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
OPEN_PREFIX = "open_"  # of the parameters that hold the flags of `open`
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

    def flags(self) -> list[str]:
        """Return the words that make another command open the same, without verifying checksums again."""
        words = []
        for keyword, value in self.options.items():
            if keyword not in _open_flags():
                words += [_OPTION.name, f"{keyword}={value}"]
            elif keyword != "checksums":
                words += [_open_flags()[keyword].name, str(value)]
        return words if self.description is None else [*words, _DESCRIBE.name, self.description]


class _Flag(NamedTuple):
    name: str
    type: Any
    metavar: str | None
    help: str


_GENERAL_FLAGS = {
    "split": _Flag("--split", str | None, "NAME", "Keep only this split."),
    "format": _Flag("--format", str | None, "NAME", "Read as this format instead of detecting it: {} or a plug-in."),
    "fps": _Flag("--fps", float | None, "NUMBER", "Steps per second, in place of what the files say."),
    "task": _Flag("--task", str | None, "TEXT", "The task text, in place of what the files say."),
    "channel_order": _Flag("--channel-order", str | None, "ORDER", "How every camera is stored: rgb or bgr."),
    "flip": _Flag("--flip", str | None, "WAY", "Turn every frame: vertical, horizontal or both."),
    "checksums": _Flag("--checksums", bool, None, "Read everything now, and verify the format's checksums."),
}
_OPTION = _Flag("--option", list[str] | None, "NAME=VALUE", "An option of the dataset's format. Repeatable.")
_DESCRIBE = _Flag("--describe", str | None, "FILE", "What the fields mean, as `info --save-description` writes it.")
_SWITCHES = {"for_copies=True": "--for-copies", "trust_copy=True": "--trust-copy"}  # of `index`
_KEYWORD = re.compile(r"(?<![^\s`])(\w+)=(?:'([^']*)'|\"([^\"]*)\"|(True|\.\.\.))")


@functools.cache
def _open_flags() -> dict[str, _Flag]:
    """Return the flag of each keyword of `open` that has one. The list of commands does not need them."""
    from demoreel.formats import registry

    flags = dict(_GENERAL_FLAGS)
    flags["format"] = flags["format"]._replace(help=flags["format"].help.format(", ".join(registry.BUILT_IN)))
    for keyword, option in registry.flag_options().items():
        kind = list[str] | None if option.parse else str | None
        flags[keyword] = _Flag(option.flag, kind, option.metavar, option.help)
    return flags


def with_open_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's `DatasetArgument` parameter, or a list of them, into path arguments and the flags of `open`."""
    several = parameter_of_type(command, list[DatasetArgument])
    if (name := several or parameter_of_type(command, DatasetArgument)) is None:
        return command

    def build(paths: Any, values: dict[str, Any]) -> DatasetArgument | list[DatasetArgument]:
        if several:
            return [dataset_argument(path, values) for path in paths]
        return dataset_argument(paths, values)

    about = "A dataset's folder or file." + " Several are merged." * bool(several)
    path = typer.Argument(metavar=name.upper() + "..." * bool(several), help=about, show_default=False)
    return expand_parameter(
        command, name, Annotated[list[str] if several else str, path], OPEN_PREFIX, open_parameters(), build
    )


def open_parameters() -> dict[str, tuple[object, object]]:
    """Return the annotation and the default of each flag of `open`, by its keyword."""
    flags: dict[str, tuple[object, object]] = {}
    for keyword, flag in {**_open_flags(), "options": _OPTION, "description": _DESCRIBE}.items():
        option = typer.Option(flag.name, metavar=flag.metavar, help=flag.help, show_default=False)
        flags[keyword] = Annotated[flag.type, option], False if flag.type is bool else None
    return flags


def dataset_argument(path: str, values: Mapping[str, Any]) -> DatasetArgument:
    given = {name: value for name, value in values.items() if value is not None and value is not False}
    options = _parse_options(
        path, {name: given[name] for name in _open_flags() if name in given}, given.get("options", [])
    )
    return DatasetArgument(redact(path), options, given.get("description"))


def parameter_of_type(command: Callable[..., None], annotation: object) -> str | None:
    parameters = inspect.signature(command, eval_str=True).parameters
    return next((name for name, parameter in parameters.items() if parameter.annotation == annotation), None)


def expand_parameter(
    command: Callable[..., None],
    name: str,
    annotation: object,
    prefix: str,
    flags: Mapping[str, tuple[object, object]],
    build: Callable[[Any, dict[str, Any]], object],
) -> Callable[..., None]:
    """Show Typer one parameter of a command as another type and a group of flags.

    Args:
        prefix: Goes before the flags' keywords, which leaves names such as `fps` free for the command's own parameters.
        flags: The annotation and the default of each flag, by its keyword.
        build: Makes what the command takes, from the parameter's value and the flags' values.
    """
    parameters = dict(inspect.signature(command, eval_str=True).parameters)
    parameters[name] = parameters[name].replace(annotation=annotation)
    for keyword, (kind, default) in flags.items():
        parameters[prefix + keyword] = inspect.Parameter(
            prefix + keyword, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind
        )

    @functools.wraps(command)
    def run(**given: Any) -> None:
        values = {keyword: given.pop(prefix + keyword) for keyword in flags}
        command(**{**given, name: build(given[name], values)})

    run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {keyword: parameter.annotation for keyword, parameter in parameters.items()}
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
    """Run the block on the cluster that a `RayFlag` names. Ray tells of dead workers on stdout, so that is diverted."""
    if ray is None:
        yield
        return
    from demoreel.cluster.connecting import on_ray

    with redirect_stdout(sys.stderr), on_ray(ray or None):
        yield


def keywords_as_flags(message: str) -> str:
    """Reword the library's advice for a shell: `format='hdf5'` becomes `--format hdf5`."""

    def as_flag(match: re.Match[str]) -> str:
        if (flag := _open_flags().get(match[1])) is None:
            return _SWITCHES.get(match[0], match[0])
        value = match[2] or match[3] or match[4] or ""
        return flag.name if flag.type is bool else f"{flag.name} {shlex.quote(value)}"

    return _KEYWORD.sub(as_flag, message)


def _parse_options(path: str, flags: dict[str, Any], pairs: list[str]) -> dict[str, Any]:
    """Return the keywords of `open` for the flags that were given, and for each NAME=VALUE of `--option`."""
    from demoreel.formats import registry
    from demoreel.formats.detection import locate
    from demoreel.formats.options import parse_value

    keywords = dict(flags)
    for keyword, option in registry.flag_options().items():
        if keyword in flags:
            text = ",".join(flags[keyword]) if option.parse else flags[keyword]
            keywords[keyword] = parse_value(keyword, option, text)
    if not pairs:
        return keywords
    root, name = locate(as_path(path), flags.get("format"))  # whose options give the values their types
    own = registry.options_of(name)
    for pair in pairs:
        keyword, equals, text = pair.partition("=")
        if not equals:
            raise ValueError(f"--option takes NAME=VALUE, not {pair!r}.")
        if keyword in _GENERAL_FLAGS:
            raise ValueError(f"{keyword} is not an option of one format. Use {_GENERAL_FLAGS[keyword].name}.")
        if keyword in keywords:
            raise ValueError(f"The option {keyword} is given twice.")
        if keyword not in own:
            raise registry.wrong_option(keyword, name, root, _GENERAL_FLAGS)
        keywords[keyword] = parse_value(keyword, own[keyword], text)
    return keywords


def parse_mapping(flags: list[str], keys: list[str]) -> dict[str, str | None]:
    """Read the `--map` flags for a dataset that has these keys."""
    mapping: dict[str, str | None] = {}
    for text in flags:
        if "=" not in text:
            raise ValueError(f"--map takes KEY=NAME, or KEY= to leave a field out; not {text!r}.")
        key = next((key for key in keys if text.startswith(f"{key}=")), text.partition("=")[0])  # a key may hold "="
        if key in mapping:
            raise ValueError(f"--map gives {key!r} twice, and a field has one place.")
        mapping[key] = text[len(key) + 1 :] or None
    return mapping


def parse_size(text: str | None) -> tuple[int, int] | None:
    """Height and width from the value of a `--size` flag."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9][0-9]{0,3})(?:[xX]([1-9][0-9]{0,3}))?", text)):
        raise ValueError(f"--size is HEIGHTxWIDTH, each from 1 to 9999 pixels, such as 224x224; not {text!r}.")
    return int(match[1]), int(match[2] or match[1])
