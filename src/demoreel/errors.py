"""What demoreel raises, and the wording that its messages share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, SupportsInt


@dataclass(frozen=True, init=False)
class Problem:
    """A sentence about a dataset, together with the facts that `check` reports for it.

    `code` is one of those that docs/checking.md lists, and `episode` is an id. Further keywords become `numbers`,
    which are JSON values. A sentence that sums up others has them as `parts`, and `check` reports those in its place.
    Parts that are the reasons of gaps are left out, as `check` reports every gap.
    """

    text: str
    code: str | None
    file: str | None
    episode: str | None
    field: str | None
    step: int | None
    parts: "tuple[Problem, ...] | None"
    numbers: dict[str, Any]

    def __init__(
        self,
        text: str,
        code: str | None = None,
        *,
        file: object = None,
        episode: object = None,
        field: str | None = None,
        step: SupportsInt | None = None,
        parts: "Iterable[Problem] | None" = None,
        **numbers: Any,
    ) -> None:
        vars(self).update(
            text=text,
            code=code,
            file=None if file is None else str(file),
            episode=None if episode is None else str(episode),
            field=field,
            step=None if step is None else int(step),
            parts=None if parts is None else tuple(parts),
            numbers={name: _plain(value) for name, value in numbers.items() if value is not None},
        )

    def __str__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash((self.text, self.episode))

    def as_keywords(self) -> dict[str, Any]:
        """Return the arguments that make this problem, without those that are None."""
        named = {name: value for name, value in vars(self).items() if name != "numbers" and value is not None}
        return named | self.numbers

    def replace(self, **changes: Any) -> "Problem":
        """Return a copy with other values for these arguments. None removes a fact."""
        return Problem(**self.as_keywords() | changes)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers are no JSON values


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

    def __init__(self, problem: Problem | str = "", code: str | None = None, **facts: Any) -> None:
        # The arguments are a Problem, or those that make one.
        self.problem = problem if isinstance(problem, Problem) else Problem(problem, code, **facts)
        super().__init__(self.problem.text)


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

    It is no DamageError, so no reader can cache or pack it as damage.
    """


class RefusedError(TransientError):
    """A remote service does not let this user do that."""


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
    """A cluster cannot do the work. It is no DataError, since it says nothing about the data."""


@contextmanager
def needing_extra(extra: str, subject: str) -> Iterator[None]:
    """Put this around optional imports. Its error names the package that is really missing, and how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise ImportError(f"{subject} needs {package}: pip install 'demoreel[{extra}]'", name=package) from error


def listing(items: Sequence[object], most: int = 12, separator: str = ", ") -> str:
    """Join the first `most` items, and count the rest."""
    rest = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join([*map(str, items[:most]), *rest])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or "" if none is near."""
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
