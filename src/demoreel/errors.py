"""What demoreel raises, and the wording that its messages share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, SupportsIndex


class DataError(Exception):
    """Data cannot be read or written. The message names the file, episode or field, the cause and what to do.

    Where one fits, it is also a built-in error: `FileNotFoundError` for a path, or `KeyError` for a name.

    Examples:
        >>> try:
        ...     dr.open("demos.hdf5")[0]["actoin"]
        ... except dr.DataError as error:
        ...     print("Failed:", error)
        Failed: ... has no field 'actoin'. Did you mean 'action'? ...
    """

    def __init__(self, text: str = "", code: str | None = None, **facts: Any) -> None:
        super().__init__(Problem(text, code, **facts))


class DataWarning(UserWarning):
    """A dataset is usable, but part of it is missing or its use looks like a mistake.

    Examples:
        >>> import warnings
        >>> warnings.simplefilter("error", dr.DataWarning)  # stop, in place of training on part of a dataset
    """


class DamageError(DataError):
    """The stored data is at fault: it is damaged, incomplete, or in a form that is not supported.

    This is what readers raise about a file, and the only error that they catch in order to work around one.
    """


class TransientError(DataError):
    """A read failed for a reason that says nothing about the data, such as an outage or a file that was replaced.

    It is no DamageError, so it is never cached, packed or reported as a finding. It ends the operation.
    """


class FileSystemError(TransientError):
    """This machine cannot read a file, for want of permission or because of its disk."""


# For code that leaves a whole local file out, says so, and stores nothing about it.
UNREADABLE = (DamageError, FileSystemError)


class PathNotFoundError(DamageError, FileNotFoundError):
    """There is nothing at the path given."""


class UnknownNameError(DataError, KeyError):
    """A field, split or format of that name does not exist."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the message in quotes


class OutputError(DataError, OSError):
    """An output cannot be written there."""


class OutputExistsError(OutputError, FileExistsError):
    """Something that is not ours to replace is in the way."""


class ClusterError(RuntimeError):
    """A cluster cannot do the work. It is no DataError, which readers and `check` would take for damage."""


class Problem(str):
    """A sentence about damage that also holds its facts, so that `check` need not parse it.

    It goes wherever a string does: in `Source.missing` and `Source.notes`, as the reason of a `Gap`, or as the message
    of a DataError, and it comes back whole from the cache. `episode` is an id. `numbers` are any JSON values.

    A sentence that sums up others has them as `parts`, and `check` reports those in its place. Parts that are the
    reasons of gaps are left out, as `check` reports every gap. docs/checking.md lists the codes.
    """

    facts: dict[str, Any]

    def __new__(
        cls,
        text: str,
        code: str | None = None,
        *,
        file: object = None,
        episode: object = None,
        field: str | None = None,
        step: SupportsIndex | None = None,
        **numbers: Any,
    ) -> "Problem":
        """If `text` is a Problem itself, its facts are kept, except those given here."""
        given = {
            "code": code,
            "file": None if file is None else str(file),
            "episode": None if episode is None else str(episode),
            "field": field,
            "step": step,
            **numbers,
        }
        problem = super().__new__(cls, text)
        problem.facts = facts_of(text) | {
            name: value.tolist() if hasattr(value, "tolist") else value
            for name, value in given.items()
            if value is not None
        }
        return problem

    def __str__(self) -> str:
        return self  # so that `str(error)` keeps the facts


def facts_of(problem: object) -> dict[str, Any]:
    """The facts of a Problem, or of an error whose message is one. A plain string has none."""
    text = str(problem)
    return text.facts if isinstance(text, Problem) else {}


@contextmanager
def needing_extra(extra: str, subject: str) -> Iterator[None]:
    """Put this around optional imports. Its error names the package that is really missing, and how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise ImportError(f"{subject} needs {package}: pip install 'demoreel[{extra}]'", name=package) from error


def listing(items: Sequence[str], most: int = 12, separator: str = ", ") -> str:
    """Join the first `most` items, and count the rest."""
    rest = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join([*items[:most], *rest])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or "" if none is near."""
    import difflib

    known = list(known)
    near = (
        difflib.get_close_matches(name, known, 1, cutoff=0.8)
        or [other for other in known if name and other.lower().endswith(name.lower())]
        or difflib.get_close_matches(name, known, 1, cutoff=0.5)
    )
    return f" Did you mean {near[0]!r}?" if near else ""


def unknown_name(what: str, name: str, known: Iterable[str], where: object) -> UnknownNameError:
    known = list(known)
    choices = f"Its {what}s are {listing([repr(other) for other in known], 30)}." if known else f"It has no {what}s."
    return UnknownNameError(f"{where} has no {what} {name!r}.{suggestion(str(name), known)} {choices}")
