"""Turn whatever ends a command into a line on stderr and an exit status."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from demoreel.cli.arguments import keywords_as_flags
from demoreel.cli.output import note
from demoreel.errors import ClusterError, DataError, DataWarning

FOUND_ERRORS = 1
BAD_INPUT = 2
# As a shell reports death by SIGINT and by SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141

# The library refuses a bad argument with ValueError or IndexError, and a missing extra with ImportError.
_EXPLAINED = (DataError, ClusterError, OSError, ValueError, IndexError, ImportError, MemoryError)


@contextmanager
def reporting_failures() -> Iterator[None]:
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
    """Or Python would try again to flush it on exit, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
