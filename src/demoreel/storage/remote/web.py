"""Web servers, whose folders are their index pages."""

import asyncio
import os
from contextlib import suppress
from functools import cache
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from yarl import URL

from demoreel.errors import DataError, byte_size
from demoreel.storage.remote import retries
from demoreel.storage.remote.address import Address
from demoreel.storage.remote.http_client import (
    LARGEST_WITHOUT_RANGES,
    Client,
    authorization_from_netrc,
    basic_authorization,
    read_at_most,
    read_decoded,
    read_range,
    require_success,
)
from demoreel.storage.remote.services import FOLDER, Entry, Service

_LARGEST_INDEX = 64 << 20


class Web(Service):
    advice_on_credentials = "Give a user and password in the address or in ~/.netrc, or a link that is signed."
    lists_everything = False  # an index page may leave out hidden files

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._client, self._from_netrc = Client(loop), cache(authorization_from_netrc)
        self.fs = self._client.fs

    def key(self, location: str | os.PathLike[str]) -> str:
        return os.fspath(location)

    def entry(self, path: Address) -> Entry | None:
        return self.start(self._entry(path)).result()

    def listing(self, folder: Address) -> dict[str, Entry]:
        return self.start(self._listing(folder)).result()

    async def _entry(self, path: Address) -> Entry | None:
        async def attempt() -> Entry | None:
            # Not HEAD, for which a signed link does not hold.
            async with self._get(path, {"Range": "bytes=0-0"}) as reply:
                if reply.status in (404, 410) or (reply.status == 403 and reply.url.path.endswith("/")):
                    return None  # the latter is a folder that the server does not list
                if 400 <= reply.status <= 403 and path.is_beside_signed:
                    return None
                if reply.status == 416:
                    return Entry()
                require_success(reply)
                if reply.status == 206 and not _is_encoded(reply):
                    await reply.read()  # or the connection is not used again
                return FOLDER if _is_index(path, reply) else _file_entry(path, reply)

        return await self.call_async(path, attempt)

    async def _listing(self, folder: Address) -> dict[str, Entry]:
        async def attempt() -> list[str]:
            async with self._get(folder, {}, "/") as reply:
                require_success(reply)
                page = await read_at_most(reply, _LARGEST_INDEX)
                return _Index(str(reply.url), page.decode(errors="replace")).below

        links = {link.rstrip("/"): link for link in await self.call_async(folder, attempt)}
        names = [name for name in links if name not in ("", ".", "..") and "/" not in name]
        files = [name for name in names if not links[name].endswith("/")]
        entries = await asyncio.gather(*(self._entry(folder / name) for name in files))
        found = dict.fromkeys(names, FOLDER) | dict(zip(files, entries, strict=True))
        return {name: entry for name, entry in found.items() if entry is not None}

    async def _read(self, path: Address, entry: Entry, start: int, stop: int) -> bytes:
        _require_versioned(path, entry)
        if not entry.has_ranges and entry.size > LARGEST_WITHOUT_RANGES:
            why = f"its server does not send ranges, and it has {byte_size(entry.size)}"
            raise DataError(f"{path} is not read: {why}. Download it.", "unsupported", file=path)
        async with self._get(path, {"Range": f"bytes={start}-{stop - 1}"}) as reply:
            _require_same_version(reply, entry)
            return await read_range(reply, entry, start, stop)

    async def _decoded(self, path: Address, entry: Entry) -> bytes:
        _require_versioned(path, entry)
        async with self._get(path, {}) as reply:
            _require_same_version(reply, entry)
            return await read_decoded(reply, path)

    def _get(self, path: Address, headers: dict[str, str], ending: str = "") -> Any:
        user, password, query = path.secret
        text = "/".join([path.anchor, *(quote(name, safe="@:,=+") for name in path.names)]) + ending
        address = URL(f"{text}?{query}" if query else text, encoded=True)
        authorization = basic_authorization(user, password) if user or password else self._from_netrc(address.host)
        return self._client.request("GET", address, authorization | headers)


class _Index(HTMLParser):
    """Collects in `below` the links of an index page that lead below it, as decoded relative paths."""

    def __init__(self, address: str, page: str) -> None:
        super().__init__()
        self._address, self._own = address, urlsplit(address)
        self.below: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            with suppress(ValueError):  # it is no address
                target = urlsplit(urljoin(self._address, link))
                folder, path = unquote(self._own.path).rstrip("/") + "/", unquote(target.path)
                if target.netloc == self._own.netloc and path.startswith(folder):
                    self.below.append(path.removeprefix(folder))


def _is_index(path: Address, reply: Any) -> bool:
    """Servers send a folder's address on to one with a slash. A page that they do not is a file, if it can be one."""
    is_page_file = reply.status == 206 or path.suffix.lower() in (".html", ".htm")
    return bool(reply.content_type == "text/html" and (reply.url.path.endswith("/") or not is_page_file))


def _file_entry(path: Address, reply: Any) -> Entry:
    if _is_encoded(reply):
        return Entry(version=_version(reply), is_encoded=True)
    has_ranges = reply.status == 206
    size = reply.headers.get("Content-Range", "").partition("/")[2] if has_ranges else str(reply.content_length)
    if not size.isdecimal():
        raise DataError(f"{path} is not read: its server does not say its size.", "unsupported", file=path)
    return Entry(int(size), _version(reply), has_ranges=has_ranges)


def _is_encoded(reply: Any) -> bool:
    """Requests ask for no encoding, so this is how the file is stored. Google undoes it, and says so in a header."""
    return "gzip" in (reply.headers.get("Content-Encoding"), reply.headers.get("X-Goog-Stored-Content-Encoding"))


def _require_versioned(path: Address, entry: Entry) -> None:
    if not entry.version:
        why = "its server gives neither ETag nor Last-Modified, so a change to it would go unnoticed"
        raise DataError(f"{path} is not read: {why}. Download it.", "unsupported", file=path)


def _require_same_version(reply: Any, entry: Entry) -> None:
    if reply.status in (404, 410, 416):
        raise retries.ReplacedError
    require_success(reply)
    if _version(reply) != entry.version:
        raise retries.ReplacedError


def _version(reply: Any) -> str:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified") or ""
