"""Say why a file cannot be read, and tell a fault that may pass from damage."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike

from demoreel.errors import DamageError, DataError, FileSystemError, Problem, TransientError

_SYSTEM_FAULTS = (
    errno.EIO,
    errno.EACCES,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
)


def changed_file(path: str, is_certain: bool = True) -> TransientError:
    verb, doubt = ("has changed", "") if is_certain else ("was touched", ", and may hold other data, as after `cp -p`")
    return TransientError(f"{path} {verb} since the dataset was opened{doubt}. Open the dataset again.")


def missing_file(path: str | PathLike) -> Problem:
    return Problem(f"{path} is missing. Finish the download or copy.", "missing-file", file=path)


def unreadable(path: str | PathLike, error: OSError) -> DataError:
    if isinstance(error, FileNotFoundError):
        return DamageError(missing_file(path))
    return error_class(error)(f"{path} cannot be read: {error.strerror or error}.", "unreadable-file", file=path)


def error_class(cause: BaseException) -> type[DataError]:
    """Choose the class for an error that a library raised, by whether this machine or the file is at fault."""
    return FileSystemError if isinstance(cause, OSError) and cause.errno in _SYSTEM_FAULTS else DamageError


@contextmanager
def naming_os_errors(path: str | PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from error
