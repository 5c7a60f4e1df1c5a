"""Say why a file cannot be read, and tell a fault that may pass from damage."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from demoreel.errors import DataError, Problem
from demoreel.storage.locations import Location

_PASSING = (
    errno.EIO,
    errno.EACCES,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
)


def changed_file(path: str, is_certain: bool = True) -> DataError:
    verb, doubt = ("has changed", "") if is_certain else ("was touched", ", and may hold other data, as after `cp -p`")
    error = DataError(f"{path} {verb} since the dataset was opened{doubt}. Open the dataset again.")
    error.__cause__ = OSError(
        errno.ESTALE, os.strerror(errno.ESTALE)
    )  # a change is no damage, so it counts as transient
    return error


def missing_file(path: str | Location) -> Problem:
    return Problem(f"{path} is missing. Finish the download or copy.", "missing-file", file=path)


def unreadable(path: str | Location, error: OSError) -> DataError:
    if isinstance(error, FileNotFoundError):
        return DataError(missing_file(path))
    return DataError(Problem(f"{path} cannot be read: {error.strerror or error}.", "unreadable-file", file=path))


def raise_if_transient(error: DataError) -> DataError:
    """Raise the error if the system failed, as that may pass. Otherwise it is damage, and is returned to be noted."""
    if isinstance(error.__cause__, OSError) and error.__cause__.errno in _PASSING:
        raise error
    return error


@contextmanager
def naming_os_errors(path: str | Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from error
