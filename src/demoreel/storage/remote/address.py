"""The address of a remote file or folder.

The password and the signed query of a web address are kept apart from it, so that nothing which is shown holds them.
"""

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from demoreel.errors import DataError

Self = TypeVar("Self", bound="Address")
_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "hf": "hf", "http": "http", "https": "https"}
_ESCAPED = re.compile(r"[%?#/]")  # in a web address. Any other character is shown as itself.
_SECRET_IN_TEXT = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s'\"]+")


class Secret(NamedTuple):
    user: str = ""
    password: str = ""
    query: str = ""


_secrets: dict[str, Secret] = {}  # by the address that each was given with


@dataclass(frozen=True, order=True, repr=False)
class Address:
    """The name of a remote file or folder, with the members of `PurePath`. `RemotePath` adds those that read."""

    anchor: str  # such as "s3://bucket"
    names: tuple[str, ...] = ()

    @classmethod
    def parse(cls: type[Self], location: str | os.PathLike[str]) -> Self:
        given, _, rest = os.fspath(location).partition(":")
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
    def _on_web(cls: type[Self], text: str) -> Self:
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
        _keep_secret(str(path), Secret(user, password, address.query))
        return path

    def __str__(self) -> str:
        if not self.anchor.startswith("http"):
            return "/".join([self.anchor, *self.names])
        return "/".join([self.anchor, *(_ESCAPED.sub(lambda one: f"%{ord(one[0]):02X}", name) for name in self.names)])

    __fspath__ = __str__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Carry the secret along, since a worker process needs it too."""
        return _unpickle, (type(self), self.anchor, self.names, *_held_secret(str(self)))

    def __truediv__(self: Self, below: str | os.PathLike[str]) -> Self:
        names = list(self.names)
        for name in os.fspath(below).replace(os.sep, "/").split("/"):
            if name == "..":
                del names[-1:]
            elif name not in ("", "."):
                names.append(name)
        return type(self)(self.anchor, tuple(names))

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
    def parent(self: Self) -> Self:
        return type(self)(self.anchor, self.names[:-1])

    @property
    def parents(self: Self) -> tuple[Self, ...]:
        return tuple(type(self)(self.anchor, self.names[:count]) for count in reversed(range(len(self.names))))

    def with_name(self: Self, name: str) -> Self:
        return self.parent / name

    def with_suffix(self: Self, suffix: str) -> Self:
        return self.with_name(self.stem + suffix)

    def is_relative_to(self, other: Any) -> bool:
        return isinstance(other, Address) and self.parts[: len(other.parts)] == other.parts

    def relative_to(self, other: Any) -> PurePosixPath:
        if not self.is_relative_to(other):
            raise ValueError(f"{self} is not below {other}.")
        return PurePosixPath(*self.parts[len(other.parts) :])

    @property
    def secret(self) -> Secret:
        """A query is sent for its own address and those below it. A password is also sent for the files beside it."""
        return _held_secret(str(self))[1]

    @property
    def is_beside_signed(self) -> bool:
        """Whether it lies beside a signed link. That opens one file, so the server will not tell if this one exists."""
        folder = str(self).rpartition("/")[0]
        beside = (secret for other, secret in list(_secrets.items()) if other.rpartition("/")[0] == folder)
        return not self.secret.query and any(secret.query for secret in beside)


def without_secrets(text: str) -> str:
    """Clean a client's own message, which may quote the address that it was redirected to."""
    text = _SECRET_IN_TEXT.sub("", text)
    for secret in list(_secrets.values()):
        for hidden in filter(None, (secret.password, secret.query, unquote(secret.query))):
            text = text.replace(hidden, "***")
    return text


def _keep_secret(location: str, secret: Secret) -> None:
    if any(secret):
        _secrets[location] = secret


def _held_secret(location: str) -> tuple[str, Secret]:
    """Find the secret for a location, and the location that it was given with."""
    above = location
    while _secrets and "/" in above:
        if above in _secrets:
            return above, _secrets[above]
        above = above.rpartition("/")[0]
    for other, secret in list(_secrets.items()):
        if other.rpartition("/")[0] == location.rpartition("/")[0] and other.count("/") > 2:
            return location, secret._replace(query="")
    return "", Secret()


def _unpickle(kind: type[Self], anchor: str, names: tuple[str, ...], holder: str, secret: Secret) -> Self:
    _keep_secret(holder, secret)
    return kind(anchor, names)
