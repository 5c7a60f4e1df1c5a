"""Read and write Google Cloud Storage.

gcsfs finds the credentials, connects and lists. Uploads are the service's own requests, because gcsfs compares
checksums only once the object is there to be read.
"""

import asyncio
import json
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from os import PathLike
from typing import IO, Any
from urllib.parse import quote

import aiohttp
from gcsfs.core import GCSFileSystem  # the package's default class also asks a second service about each bucket
from yarl import URL

from demoreel.errors import OutputError
from demoreel.storage.remote import retries, uploads
from demoreel.storage.remote.address import Address
from demoreel.storage.remote.http_client import proxy_for, read_decoded, require_range
from demoreel.storage.remote.services import Entry, Service
from demoreel.storage.remote.uploads import MD5_TAG, Bucket, Stored, at_once, bucket_and_key

MOST_COMPOSED = 32  # the service's limit for one request
_OTHER_SUCCESSES = {("GET", 206), ("DELETE", 204), ("POST", 201), ("PUT", 201), ("PUT", 308)}  # 308 asks for more
# gcsfs's request without its own six tries, which no setting switches off.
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

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        patience = aiohttp.ClientTimeout(sock_connect=retries.SILENT_SECONDS, sock_read=retries.SILENT_SECONDS)
        self.fs = _FileSystem(loop=loop, requests_timeout=patience, use_listings_cache=False, skip_instance_cache=True)
        # Not by aiohttp's `trust_env`, which refuses to send a token to any host that ~/.netrc also covers.
        server = URL(self.fs.base)
        self.fs.session_kwargs = {"proxy": proxy_for(server.scheme, server.host or ""), **self.fs.session_kwargs}

    def _entry_of(self, info: dict[str, Any]) -> Entry:
        return super()._entry_of(info)._replace(is_encoded=info.get("contentEncoding") == "gzip")

    def _version(self, info: dict[str, Any]) -> str:
        return str(info["generation"])

    async def _read(self, path: Address, entry: Entry, start: int, stop: int) -> bytes:
        """A generation that has been replaced is either still served or not found."""
        asked = {"Range": f"bytes={start}-{stop - 1}"}
        headers, data = await self.fs._call("GET", self._address(path, entry), headers=asked)
        require_range(headers.get("Content-Range"), entry, start, stop)
        return data

    async def _decoded(self, path: Address, entry: Entry) -> bytes:
        """Use the session itself, since `_call` would unpack any amount into memory."""
        fs, session = self.fs, await self.fs._set_session()
        options = {"params": fs._get_params({}), "headers": fs._get_headers(None), "timeout": fs.requests_timeout}
        async with session.get(self._address(path, entry), **options) as reply:
            if reply.status == 404:
                raise FileNotFoundError
            return await read_decoded(reply, path)

    def _address(self, path: Address, entry: Entry) -> str:
        return f"{self.fs.url(self.key(path))}&generation={entry.version}"


class GcsBucket(Bucket):
    def _list(self, folder: PathLike, prefix: str) -> Iterator[tuple[str, Stored]]:
        token = None
        while True:
            page = self._json("GET", folder, f"b/{bucket_and_key(folder)[0]}/o", prefix=prefix, pageToken=token)
            yield from ((item["name"], _stored(item)) for item in page.get("items", []))
            if not (token := page.get("nextPageToken")):
                return

    def head(self, path: PathLike) -> Stored | None:
        with suppress(FileNotFoundError):
            return _stored(self._json("GET", path, _object_path(path)))
        return None

    def read(self, path: PathLike) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._ask("GET", path, _object_path(path), alt="media")[1]
        return None

    def delete(self, path: PathLike) -> None:
        with suppress(FileNotFoundError):
            self._ask("DELETE", path, _object_path(path))

    def abandon_uploads(self, folder: PathLike, is_ours: Callable[[str], bool]) -> None:
        """Do nothing: unfinished uploads cannot be listed here, and expire by themselves."""

    def _put(self, path: PathLike, file: IO[bytes], size: int, md5: str, over: str | None) -> str:
        bucket, key = bucket_and_key(path)
        address = self._service.fs.base.removesuffix("storage/v1/") + f"upload/storage/v1/b/{bucket}/o"
        described = {"name": key, "md5Hash": b64encode(bytes.fromhex(md5)).decode(), "metadata": {MD5_TAG: md5}}
        generation = None if over is None else over or "0"
        asked = {"uploadType": "resumable", "name": key, "ifGenerationMatch": generation}
        session, sent, stalls = self._ask("POST", path, address, json=described, **asked)[0]["Location"], 0, 0
        while stalls < retries.TRIES:
            file.seek(sent)
            chunk = file.read(uploads.CHUNK_BYTES)
            span = f"{sent}-{sent + len(chunk) - 1}" if chunk else "*"
            headers, reply = self._ask(
                "PUT", path, session, data=chunk, headers={"Content-Range": f"bytes {span}/{size}"}
            )
            if reply:
                return _stored(json.loads(reply)).version
            kept = int(headers["Range"].partition("-")[2]) + 1 if "Range" in headers else 0  # perhaps less than came
            sent, stalls = kept, 0 if kept > sent else stalls + 1
        raise OutputError(f"{path} cannot be written: the service keeps no more than {sent:,} of its {size:,} bytes.")

    def _join(self, path: PathLike, sources: Sequence[tuple[PathLike, int]]) -> None:
        if len(sources) > 1:
            self._compose(path, [source for source, _ in sources])
            return
        address, reply = f"{_object_path(sources[0][0])}/rewriteTo/{_object_path(path)}", dict[str, Any]()
        while not reply.get("done"):
            reply = self._json("POST", path, address, json={}, rewriteToken=reply.get("rewriteToken"))

    def _compose(self, path: PathLike, sources: list[PathLike]) -> None:
        if len(sources) <= MOST_COMPOSED:
            named = [{"name": bucket_and_key(source)[1]} for source in sources]
            self._ask("POST", path, f"{_object_path(path)}/compose", json={"sourceObjects": named, "destination": {}})
            return
        groups = {
            Address.parse(f"{path}.{len(sources)}-{first}"): sources[first : first + MOST_COMPOSED]
            for first in range(0, len(sources), MOST_COMPOSED)
        }
        at_once(lambda group: self._compose(group, groups[group]), groups)
        self._compose(path, list(groups))
        at_once(self.delete, groups)

    def _json(self, method: str, path: PathLike, address: str, **given: Any) -> Any:
        return json.loads(self._ask(method, path, address, **given)[1])

    def _ask(self, method: str, path: PathLike, address: str, **given: Any) -> tuple[Any, bytes]:
        """Make a request, and give the reply's headers and body."""
        seconds = uploads.patience(given.get("data"))
        return self._call(path, lambda: self._service.fs.call(method, address, timeout=seconds, **given))


def _object_path(path: PathLike) -> str:
    bucket, key = bucket_and_key(path)
    return f"b/{bucket}/o/{quote(key, safe='')}"


def _stored(item: dict[str, Any]) -> Stored:
    return Stored(int(item["size"]), str(item["generation"]), (item.get("metadata") or {}).get(MD5_TAG, ""))
