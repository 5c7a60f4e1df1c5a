"""Name a file or folder, whether it is on this machine, in a bucket, on the Hub or on a web server.

A local location is a `pathlib.Path`, and a remote one is a `RemotePath`. Both satisfy `Location`. What `Path` has no
method for is a function here, so that other code need not ask which of the two it has.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path, PurePath
from typing import IO, TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from demoreel.storage.remote.path import RemotePath

# One slash is enough after a known scheme, because that is what `Path` leaves of two.
_REMOTE = re.compile(r"[a-z][a-z0-9+]+://|(s3a?|gc?s|hf|https?):/", re.IGNORECASE)


class Status(Protocol):
    """The part of `os.stat_result` that every location has. A remote file's version stands in for its times."""

    @property
    def st_size(self) -> int: ...
    @property
    def st_mtime_ns(self) -> int: ...
    @property
    def st_ctime_ns(self) -> int: ...
    @property
    def st_ino(self) -> int: ...
    @property
    def st_dev(self) -> int: ...


class Location(Protocol):
    """A local or remote file or folder, with the members of `pathlib.Path` that only read.

    Those are `/`, `name`, `stem`, `suffix`, `parts`, `parent`, `parents`, `with_name`, `with_suffix`, `relative_to`,
    `is_relative_to`, `absolute`, `resolve`, `exists`, `is_dir`, `is_file`, `is_symlink`, `stat`, `iterdir`, `glob`,
    `open("rb")` and `read_bytes`.

    `str(location)` is its path or address, without any password or signature. Only a local location can be given to
    the built-in `open` or to a library that wants a path, and `isinstance(location, Path)` tells whether it is one.

    Examples:
        >>> location = dr.open("demos.hdf5").path
        >>> location.name, location.read_bytes()[1:4]
        ('demos.hdf5', b'HDF')
    """

    @property
    def name(self) -> str: ...
    @property
    def stem(self) -> str: ...
    @property
    def suffix(self) -> str: ...
    @property
    def parts(self) -> tuple[str, ...]: ...
    @property
    def parent(self) -> "Location": ...
    @property
    def parents(self) -> Sequence["Location"]: ...

    def __fspath__(self) -> str: ...
    def __hash__(self) -> int: ...
    def __lt__(self, other: Any, /) -> bool: ...
    def __truediv__(self, below: str | os.PathLike[str], /) -> "Location": ...
    def with_name(self, name: str, /) -> "Location": ...
    def with_suffix(self, suffix: str, /) -> "Location": ...
    def is_relative_to(self, other: Any, /) -> bool: ...
    def relative_to(self, other: Any, /) -> PurePath: ...
    def absolute(self) -> "Location": ...
    def resolve(self) -> "Location": ...

    def exists(self) -> bool: ...
    def is_dir(self) -> bool: ...
    def is_file(self) -> bool: ...
    def is_symlink(self) -> bool: ...
    def stat(self) -> Status: ...
    def iterdir(self) -> Iterator["Location"]: ...
    def glob(self, pattern: str, /) -> Iterator["Location"]: ...
    def open(self, mode: Literal["rb"], /) -> IO[bytes]: ...
    def read_bytes(self) -> bytes: ...


class FolderEntry(Protocol):
    """The part of `os.DirEntry` that `scandir` promises."""

    @property
    def name(self) -> str: ...
    @property
    def path(self) -> str: ...

    def is_dir(self) -> bool: ...
    def is_file(self) -> bool: ...
    def stat(self) -> Status: ...


def is_remote(location: str | os.PathLike[str]) -> bool:
    """Whether reading there takes a network. Ask this to weigh a cost, and not to choose how to read."""
    return _REMOTE.match(os.fspath(location)) is not None


def as_path(location: str | os.PathLike[str]) -> Location:
    """Turn a path or an address into an absolute location."""
    return _as_remote(location) or Path(location).expanduser().absolute()


def redact(location: str | os.PathLike[str]) -> str:
    """Give the location as it was typed, but without a password or a signature. Requests still carry those."""
    return os.fspath(_as_remote(location) or location)


def revision_of(location: str | os.PathLike[str]) -> tuple[str, str] | None:
    """For a location on the Hub, give the branch or tag that is being read, and its commit."""
    return remote.revision() if (remote := _as_remote(location)) else None


def forget_listings(location: str | os.PathLike[str]) -> None:
    """Forget what was listed at, below and above a location. Remote folders are otherwise listed only once."""
    if remote := _as_remote(location):
        remote.forget()


def scandir(folder: str | Location) -> AbstractContextManager[Iterable[FolderEntry]]:
    """List a folder like `os.scandir`, which is several times faster than `iterdir` for many local files."""
    return nullcontext(remote.iterdir()) if (remote := _as_remote(folder)) else os.scandir(folder)


def real_path(location: str | Location) -> Location:
    """Follow the links in a location. Unlike `Path.resolve`, this does not raise for a loop of links."""
    return _as_remote(location) or Path(os.path.realpath(location))


def _as_remote(location: str | os.PathLike[str]) -> "RemotePath | None":
    if not is_remote(location):
        return None
    from demoreel.storage.remote.path import RemotePath

    return RemotePath.parse(location)
