"""Web servers. fsspec's own reads take any reply for the range asked for, and any failure for a missing file."""

import asyncio
import os
import re
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from html import unescape
from typing import Any
from urllib.parse import quote, unquote, urljoin

import aiohttp
from fsspec.config import conf
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from demoreel.errors import DataError, Problem, byte_size
from demoreel.storage.remote import retries, secrets
from demoreel.storage.remote.path import RemotePath
from demoreel.storage.remote.services import FOLDER, Entry, Service, event_loop, started

_LARGEST_WITHOUT_RANGES = 256 << 20  # as it is then read whole
_LARGEST_INDEX = 64 << 20
_LINK = re.compile(r"""<a\s[^>]*?href\s*=\s*["']([^"'?#]+)["']""", re.IGNORECASE)


class Web(Service):
    advice_on_credentials = "Give a user and password in the address or in ~/.netrc, or a link that is signed."
    lists_everything = False  # an index page may leave out hidden files

    def __init__(self) -> None:
        super().__init__()
        self.fs = web_file_system()

    def key(self, location: str | os.PathLike[str]) -> str:
        return os.fspath(location)

    def entry(self, path: RemotePath) -> Entry | None:
        return started(self._entry(path)).result()

    def listing(self, folder: RemotePath) -> dict[str, Entry]:
        return started(self._listing(folder)).result()

    async def _entry(self, path: RemotePath) -> Entry | None:
        async def attempt() -> Entry | None:
            # Not HEAD, for which a signed link does not hold.
            async with self._get(path, {"Range": "bytes=0-0"}) as reply:
                if reply.status in (404, 410) or (reply.status == 403 and reply.url.path.endswith("/")):
                    return None  # the latter is a folder that the server does not list
                if 400 <= reply.status <= 403 and secrets.is_beside_signed(str(path)):
                    return None
                if reply.status == 416:
                    return Entry()
                require_success(reply)
                if reply.status == 206:
                    await reply.read()  # or the connection is not used again
                return FOLDER if reply.content_type == "text/html" else _file_entry(path, reply)

        return await self.call_async(path, attempt)

    async def _listing(self, folder: RemotePath) -> dict[str, Entry]:
        async def attempt() -> list[str]:
            async with self._get(folder, {}, "/") as reply:
                require_success(reply)
                page, base = await _at_most(reply, _LARGEST_INDEX), str(reply.url.with_query(None))
            links = (urljoin(base, unescape(link)) for link in _LINK.findall(page.decode(errors="replace")))
            return [link[len(base) :] for link in links if link.startswith(base)]

        links = {unquote(link.rstrip("/")): link for link in await self.call_async(folder, attempt)}
        names = [name for name in links if name not in ("", ".", "..") and "/" not in name]
        files = [name for name in names if not links[name].endswith("/")]
        entries = await asyncio.gather(*(self._entry(folder / name) for name in files))
        found = dict.fromkeys(names, FOLDER) | dict(zip(files, entries, strict=True))
        return {name: entry for name, entry in found.items() if entry is not None}

    async def _read(self, path: RemotePath, entry: Entry, start: int, stop: int) -> bytes:
        if not entry.version:
            why = "its server gives neither ETag nor Last-Modified, so a change to it would go unnoticed"
            raise DataError(Problem(f"{path} is not read: {why}. Download it.", "unsupported", file=path))
        if not entry.has_ranges and entry.size > _LARGEST_WITHOUT_RANGES:
            why = f"its server does not send ranges, and it has {byte_size(entry.size)}"
            raise DataError(Problem(f"{path} is not read: {why}. Download it.", "unsupported", file=path))
        async with self._get(path, {"Range": f"bytes={start}-{stop - 1}"}) as reply:
            if reply.status in (404, 410, 416):
                raise retries.ReplacedError
            require_success(reply)
            if _version(reply) != entry.version:
                raise retries.ReplacedError
            return await range_of(reply, entry, start, stop)

    @asynccontextmanager
    async def _get(self, path: RemotePath, headers: dict[str, str], ending: str = "") -> AsyncIterator[Any]:
        user, password, query = secrets.held_for(str(path))[1]
        address = "/".join([path.anchor, *(quote(name, safe="@:,=+") for name in path.names)]) + ending
        if user or password:
            headers = {**headers, "Authorization": f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"}
        async with get(self.fs, URL(f"{address}?{query}" if query else address, encoded=True), headers) as reply:
            yield reply


def web_file_system() -> Any:
    patience = aiohttp.ClientTimeout(sock_connect=retries.SILENT_SECONDS, sock_read=retries.SILENT_SECONDS)
    # `trust_env` is for proxies and ~/.netrc.
    settings = {"timeout": patience, "trust_env": True, **conf.get("http", {}).get("client_kwargs", {})}
    return HTTPFileSystem(loop=event_loop(), client_kwargs=settings, skip_instance_cache=True)


@asynccontextmanager
async def get(fs: Any, address: URL, headers: dict[str, str]) -> AsyncIterator[Any]:
    """Redirects are followed. aiohttp leaves `Authorization` behind when one leads to another server."""
    headers = {**fs.kwargs.get("headers", {}), **headers, "Accept-Encoding": "identity"}  # offsets are the file's
    async with (await fs.set_session()).get(address, **{**fs.kwargs, "headers": headers}) as reply:
        yield reply


def require_success(reply: Any) -> None:
    if reply.status not in (200, 206):
        raise retries.StatusError(reply.status, reply.reason)


async def range_of(reply: Any, entry: Entry, start: int, stop: int) -> bytes:
    require_range(reply.headers.get("Content-Range"), entry, start, stop)
    return await _at_most(reply, stop - start)


def require_range(content_range: str | None, entry: Entry, start: int, stop: int) -> None:
    """A reply that names no range holds the whole file."""
    span, _, size = (content_range or f"bytes 0-{entry.size - 1}/{entry.size}").partition("/")
    if size not in (str(entry.size), "*"):
        raise retries.ReplacedError
    if span != f"bytes {start}-{stop - 1}":
        raise retries.BrokenReplyError(f"{span} came in place of bytes {start}-{stop - 1}")


async def _at_most(reply: Any, size: int) -> bytes:
    pieces, left = [], size
    async for piece in reply.content.iter_any():
        if (left := left - len(piece)) < 0:
            raise retries.BrokenReplyError(f"more than {size:,} bytes came")
        pieces.append(piece)
    return b"".join(pieces)


def _file_entry(path: RemotePath, reply: Any) -> Entry:
    has_ranges = reply.status == 206
    size = reply.headers.get("Content-Range", "").partition("/")[2] if has_ranges else str(reply.content_length)
    if not size.isdecimal():
        raise DataError(Problem(f"{path} is not read: its server does not say its size.", "unsupported", file=path))
    return Entry(int(size), _version(reply), has_ranges=has_ranges)


def _version(reply: Any) -> str:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified") or ""
