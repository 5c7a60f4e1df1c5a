"""A remote location with the reading half of `Path`'s methods, so that formats need not know the difference."""

import errno
import io
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import unquote, urlsplit

from demoreel.errors import DataError
from demoreel.storage.files import SourceFile
from demoreel.storage.open_files import Stream
from demoreel.storage.remote import address as secrets
from demoreel.storage.remote import listings
from demoreel.storage.remote.services import Revision, service_for

_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "hf": "hf", "http": "http", "https": "https"}
_ESCAPED = re.compile(r"[%?#/]")  # in a web address. Any other character is shown as itself.


class Status(NamedTuple):
    """What readers use of `os.stat_result`. The object's version stands in for its time."""

    st_size: int
    st_mtime_ns: int
    st_ino: int
    st_ctime_ns: int = 0
    st_dev: int = 0


@dataclass(frozen=True, order=True, repr=False)
class RemotePath:
    anchor: str  # such as "s3://bucket"
    names: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "RemotePath":
        given, _, rest = text.partition(":")
        if (scheme := _SCHEMES.get(given.lower())) is None:
            raise DataError(f"{given}:// locations cannot be read. Use s3://, gs://, hf://datasets/ or https://.")
        rest = rest.lstrip("/")
        if scheme in ("http", "https"):
            return cls._on_web(f"{scheme}://{rest}")
        bucket, _, key = rest.partition("/")
        if re.match(r"[^/]*@|[^/]*:.*@", rest):  # a secret key may hold slashes
            raise DataError(f"A {scheme}:// location takes no credentials. Give them as you do to its other clients.")
        if not bucket:
            raise DataError(f"{scheme}:// names no bucket or repository.")
        return cls(f"{scheme}://{bucket}") / key

    @classmethod
    def _on_web(cls, text: str) -> "RemotePath":
        try:
            address = urlsplit(text)
            is_whole = bool(address.hostname) and address.port != 0
        except ValueError:
            is_whole = False
        if not is_whole:
            raise DataError("A web address has no valid host and port. In a password, write / as %2F and # as %23.")
        names = posixpath.normpath(f"/{address.path.lstrip('/')}").split("/")
        path = cls(f"{address.scheme}://{address.netloc.rpartition('@')[2]}", tuple(map(unquote, filter(None, names))))
        user, password = unquote(address.username or ""), unquote(address.password or "")
        secrets.keep(str(path), secrets.Secret(user, password, address.query))
        return path

    def __str__(self) -> str:
        if not self.anchor.startswith("http"):
            return "/".join([self.anchor, *self.names])
        return "/".join([self.anchor, *(_ESCAPED.sub(lambda one: f"%{ord(one[0]):02X}", name) for name in self.names)])

    __fspath__ = as_posix = __str__
    path = property(__str__)  # as `os.DirEntry` has it

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker needs the secret too."""
        return _unpickled, (self.anchor, self.names, *secrets.held_for(str(self)))

    def __truediv__(self, below: str | os.PathLike[str]) -> "RemotePath":
        names = list(self.names)
        for name in os.fspath(below).replace(os.sep, "/").split("/"):
            if name == "..":
                del names[-1:]
            elif name not in ("", "."):
                names.append(name)
        return RemotePath(self.anchor, tuple(names))

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.anchor, *self.names)

    @property
    def name(self) -> str:
        return self.names[-1] if self.names else self.anchor.partition("://")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix if self.names else ""

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.anchor, self.names[:-1])

    @property
    def parents(self) -> tuple["RemotePath", ...]:
        return tuple(RemotePath(self.anchor, self.names[:count]) for count in reversed(range(len(self.names))))

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.with_name(self.stem + suffix)

    def is_relative_to(self, other: Any) -> bool:
        return isinstance(other, RemotePath) and self.parts[: len(other.parts)] == other.parts

    def relative_to(self, other: Any) -> PurePosixPath:
        if not self.is_relative_to(other):
            raise ValueError(f"{self} is not below {other}.")
        return PurePosixPath(*self.parts[len(other.parts) :])

    def resolve(self) -> "RemotePath":
        return self

    absolute = expanduser = resolve

    # These raise DataError when the service fails. Only its own word makes a file absent.

    def revision(self) -> Revision | None:
        return service_for(self).revision(self)

    def forget(self) -> None:
        listings.forget(self)

    def exists(self) -> bool:
        return listings.entry(self) is not None

    def is_dir(self) -> bool:
        return (found := listings.entry(self)) is not None and found.is_folder

    def is_file(self) -> bool:
        return (found := listings.entry(self)) is not None and not found.is_folder

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> Status:
        if (found := listings.sized_entry(self)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return Status(found.size, found.stamp, hash(self))

    def iterdir(self) -> Iterator["RemotePath"]:
        if not self.is_dir():
            self.stat()
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(self))
        return (RemotePath(self.anchor, (*self.names, name)) for name in listings.listing(self))

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        first, _, rest = pattern.partition("/")
        for child in self.iterdir() if self.is_dir() else ():
            if fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]

    def open(self, mode: str = "rb", buffering: int = -1) -> IO[bytes]:
        if mode != "rb":
            raise io.UnsupportedOperation(f"{self} can only be read, as bytes.")
        file = SourceFile.at(str(self))
        return io.BufferedReader(Stream(file.path, file.size, file.open().read_into))

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()


def _unpickled(anchor: str, names: tuple[str, ...], holder: str, secret: secrets.Secret) -> RemotePath:
    secrets.keep(holder, secret)
    return RemotePath(anchor, names)
