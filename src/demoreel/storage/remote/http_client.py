"""Ranged GET requests. fsspec's own take any reply for the range asked for, and any failure for a missing file."""

import asyncio
import netrc
import os
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
from fsspec.config import conf
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from demoreel.errors import DataError, byte_size
from demoreel.storage.remote import retries
from demoreel.storage.remote.services import Entry

LARGEST_WITHOUT_RANGES = 256 << 20  # as it is then read whole


class Client:
    """An HTTP session without aiohttp's `trust_env`, which refuses to send a token to a host that ~/.netrc covers."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        patience = aiohttp.ClientTimeout(sock_connect=retries.SILENT_SECONDS, sock_read=retries.SILENT_SECONDS)
        # A signed address that is quoted anew no longer matches its signature.
        settings = {"timeout": patience, "requote_redirect_url": False, **conf.get("http", {}).get("client_kwargs", {})}
        self.fs = HTTPFileSystem(loop=loop, client_kwargs=settings, skip_instance_cache=True)
        self._proxy = cache(proxy_for)

    @asynccontextmanager
    async def request(self, method: str, address: URL, headers: dict[str, str], **more: Any) -> AsyncIterator[Any]:
        """Yield the reply. aiohttp follows redirects, and drops `Authorization` if one leads to another server."""
        headers = {**self.fs.kwargs.get("headers", {}), **headers, "Accept-Encoding": "identity"}  # as offsets are
        options = {"proxy": self._proxy(address.scheme, address.host), **self.fs.kwargs, "headers": headers, **more}
        async with (await self.fs.set_session()).request(method, address, **options) as reply:
            yield reply


def proxy_for(scheme: str, host: str) -> str | None:
    """Choose the proxy that `https_proxy`, `http_proxy` and `no_proxy` name."""
    proxy = None if proxy_bypass(host) else getproxies().get(scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def basic_authorization(user: str, password: str) -> dict[str, str]:
    return {"Authorization": f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"}


def authorization_from_netrc(host: str) -> dict[str, str]:
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        if found := netrc.netrc(os.environ.get("NETRC")).authenticators(host):
            return basic_authorization(found[0] or found[1] or "", found[2] or "")
    return {}


def require_success(reply: Any) -> None:
    if reply.status not in (200, 206):
        raise retries.StatusError(reply.status, reply.reason, reply.headers)


async def read_range(reply: Any, entry: Entry, start: int, stop: int) -> bytes:
    require_range(reply.headers.get("Content-Range"), entry, start, stop)
    return await read_at_most(reply, stop - start)


def require_range(content_range: str | None, entry: Entry, start: int, stop: int) -> None:
    """Refuse a reply with another range than was asked for. One that names no range holds the whole file."""
    span, _, size = (content_range or f"bytes 0-{entry.size - 1}/{entry.size}").partition("/")
    if size not in (str(entry.size), "*"):
        raise retries.ReplacedError
    if span != f"bytes {start}-{stop - 1}":
        raise retries.BrokenReplyError(f"{span} came in place of bytes {start}-{stop - 1}")


async def read_at_most(reply: Any, size: int) -> bytes:
    pieces, left = [], size
    async for piece in reply.content.iter_any():
        if (left := left - len(piece)) < 0:
            raise retries.BrokenReplyError(f"more than {size:,} bytes came")
        pieces.append(piece)
    return b"".join(pieces)


async def read_decoded(reply: Any, location: object) -> bytes:
    """Read the content of a file that is stored with a `Content-Encoding`, which the server or aiohttp undoes."""
    require_success(reply)
    try:
        return await read_at_most(reply, LARGEST_WITHOUT_RANGES)
    except retries.BrokenReplyError:
        most = byte_size(LARGEST_WITHOUT_RANGES)
    why = f"it is stored with a Content-Encoding, so it comes only whole, and it has over {most}"
    raise DataError(f"{location} is not read: {why}. Store it without one.", "unsupported", file=location)
