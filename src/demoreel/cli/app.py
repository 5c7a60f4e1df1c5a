"""Gather the commands into one program, and turn whatever ends one into a line on stderr and an exit status."""

import io
import os
import pkgutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from demoreel.cli import commands
from demoreel.cli.arguments import keywords_as_flags, with_open_flags, with_optional_values
from demoreel.cli.edits import with_edit_flags, with_source_flags
from demoreel.cli.output import BAD_INPUT, INTERRUPTED, PIPE_CLOSED, note
from demoreel.errors import ClusterError, DataError, DataWarning
from demoreel.version import __version__

# The library refuses a bad argument with ValueError or IndexError, and a missing extra with ImportError.
_EXPLAINED = (DataError, ClusterError, OSError, ValueError, IndexError, ImportError, MemoryError)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. Always ends by raising SystemExit."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a dataset's text may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    _application(arguments)(with_optional_values(arguments) or ["--help"], prog_name="demoreel")


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Take any password or signature out of a complaint about usage, which quotes the arguments."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            if "://" in str(message := vars(error).get("message")):
                from demoreel.storage.remote.address import without_secrets

                vars(error)["message"] = without_secrets(str(message))
            raise


def _application(arguments: Sequence[str]) -> typer.Typer:
    """Build the program. Only the command that is named gets its flags, as all would take a fifth of the start-up."""
    application = typer.Typer(
        cls=_Commands,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    application.callback()(_program)
    for module in pkgutil.iter_modules(commands.__path__):
        members = vars(import_module(f"{commands.__name__}.{module.name}"))
        command = members[module.name]
        if module.name not in arguments:
            application.command(module.name, help=command.__doc__)(lambda: None)
        elif members.get("PASSES_FLAGS_ON"):  # to another program, whose own flags name the dataset
            settings = {"ignore_unknown_options": True, "allow_extra_args": True}
            application.command(module.name, context_settings=settings)(
                _reporting_failures()(with_source_flags(command))
            )
        else:
            application.command(module.name)(_reporting_failures()(with_open_flags(with_edit_flags(command))))
    return application


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"demoreel {__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Open robot demonstration data where it lies, see what is inside, and serve training batches from it.

    New here? Run `demoreel demo`.
    """


@contextmanager
def _reporting_failures() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", DataWarning)
            warnings.showwarning = _show_warning
            try:
                yield
            finally:
                sys.stdout.flush()  # here, where a closed pipe or a full disk can still be reported
    except KeyboardInterrupt:
        note("Interrupted.")
        raise typer.Exit(INTERRUPTED) from None
    except BrokenPipeError:
        _discard_output()
        raise typer.Exit(PIPE_CLOSED) from None
    except _EXPLAINED as error:
        if os.environ.get("DEMOREEL_TRACEBACK"):
            raise
        note(f"error: {keywords_as_flags(_explanation(error))}")
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        raise typer.Exit(BAD_INPUT) from None


def _explanation(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, MemoryError):
        return f"Out of memory. {error}".strip()
    return str(error)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"warning: {keywords_as_flags(str(message))}")


def _discard_output() -> None:
    """Send stdout nowhere, or Python would try again to flush it on exit, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
