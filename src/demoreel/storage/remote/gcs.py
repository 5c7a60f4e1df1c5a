"""Google Cloud Storage, through gcsfs."""

from typing import Any

import aiohttp
from gcsfs.core import GCSFileSystem  # the package's default class also asks a second service about each bucket
from yarl import URL

from demoreel.storage.remote import retries
from demoreel.storage.remote.http_client import decoded, proxy_for, require_range
from demoreel.storage.remote.path import RemotePath
from demoreel.storage.remote.services import Entry, Service, event_loop

_OTHER_SUCCESSES = {("GET", 206), ("DELETE", 204), ("POST", 201), ("PUT", 201), ("PUT", 308)}  # 308 asks for more
# Without its own six tries, which no setting switches off.
_request_once = getattr(GCSFileSystem._request, "__wrapped__", GCSFileSystem._request)


class _FileSystem(GCSFileSystem):  # type: ignore[misc]
    async def _request(self, method: str, *given: Any, **more: Any) -> Any:
        """gcsfs takes 499, and any status below 400, for success: an empty listing, say, or a file's content."""
        status, headers, *_ = reply = await _request_once(self, method, *given, **more)
        if status != 200 and (method.upper(), status) not in _OTHER_SUCCESSES:
            reason = "the request was cancelled" if status == 499 else "which is no answer to the request"
            raise retries.StatusError(status, reason, headers)
        return reply


class Gcs(Service):
    advice_on_credentials = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."

    def __init__(self) -> None:
        super().__init__()
        patience = aiohttp.ClientTimeout(sock_connect=retries.SILENT_SECONDS, sock_read=retries.SILENT_SECONDS)
        self.fs = _FileSystem(
            loop=event_loop(), requests_timeout=patience, use_listings_cache=False, skip_instance_cache=True
        )
        # Not by aiohttp's `trust_env`, which refuses to send a token to any host that ~/.netrc also covers.
        server = URL(self.fs.base)
        self.fs.session_kwargs = {"proxy": proxy_for(server.scheme, server.host or ""), **self.fs.session_kwargs}

    def _entry_of(self, info: dict[str, Any]) -> Entry:
        return super()._entry_of(info)._replace(is_encoded=info.get("contentEncoding") == "gzip")

    def _version(self, info: dict[str, Any]) -> str:
        return str(info["generation"])

    async def _read(self, path: RemotePath, entry: Entry, start: int, stop: int) -> bytes:
        """A generation that has been replaced is either still served or not found."""
        asked = {"Range": f"bytes={start}-{stop - 1}"}
        headers, data = await self.fs._call("GET", self._address(path, entry), headers=asked)
        require_range(headers.get("Content-Range"), entry, start, stop)
        return data

    async def _decoded(self, path: RemotePath, entry: Entry) -> bytes:
        """Not `_call`, which would unpack any amount into memory."""
        fs, session = self.fs, await self.fs._set_session()
        options = {"params": fs._get_params({}), "headers": fs._get_headers(None), "timeout": fs.requests_timeout}
        async with session.get(self._address(path, entry), **options) as reply:
            if reply.status == 404:
                raise FileNotFoundError
            return await decoded(reply, path)

    def _address(self, path: RemotePath, entry: Entry) -> str:
        return f"{self.fs.url(self.key(path))}&generation={entry.version}"
