"""Writing to Google Cloud Storage. gcsfs's own uploads compare checksums only once the object is there to be read."""

import json
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any
from urllib.parse import quote

from demoreel.errors import OutputError
from demoreel.storage.locations import Location
from demoreel.storage.remote import retries, uploads
from demoreel.storage.remote.uploads import MD5_TAG, Bucket, Stored, at_once, bucket_and_key, no_bucket, prefix_of

MOST_COMPOSED = 32  # the service's limit for one request


class GcsBucket(Bucket):
    def objects(self, folder: Location) -> Iterator[tuple[str, Stored]]:
        prefix, token = prefix_of(folder), None
        while True:
            try:
                page = self._json("GET", folder, f"b/{bucket_and_key(folder)[0]}/o", prefix=prefix, pageToken=token)
            except FileNotFoundError:
                raise no_bucket(folder) from None
            named = ((item["name"][len(prefix) :], item) for item in page.get("items", []))
            yield from ((name, _stored(item)) for name, item in named if name and not name.endswith("/"))
            if not (token := page.get("nextPageToken")):
                return

    def head(self, path: Location) -> Stored | None:
        with suppress(FileNotFoundError):
            return _stored(self._json("GET", path, _address(path)))
        return None

    def read(self, path: Location) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._ask("GET", path, _address(path), alt="media")[1]
        return None

    def delete(self, path: Location) -> None:
        with suppress(FileNotFoundError):
            self._ask("DELETE", path, _address(path))

    def abandon_uploads(self, folder: Location, is_ours: Callable[[str], bool]) -> None:
        """Here they cannot be listed, and expire by themselves."""

    def _put(self, path: Location, file: IO[bytes], size: int, md5: str, over: str | None) -> str:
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

    def _join(self, path: Location, sources: Sequence[tuple[Location, int]]) -> None:
        if len(sources) > 1:
            self._compose(path, [source for source, _ in sources])
            return
        address, reply = f"{_address(sources[0][0])}/rewriteTo/{_address(path)}", dict[str, Any]()
        while not reply.get("done"):
            reply = self._json("POST", path, address, json={}, rewriteToken=reply.get("rewriteToken"))

    def _compose(self, path: Location, sources: list[Location]) -> None:
        if len(sources) <= MOST_COMPOSED:
            named = [{"name": bucket_and_key(source)[1]} for source in sources]
            self._ask("POST", path, f"{_address(path)}/compose", json={"sourceObjects": named, "destination": {}})
            return
        groups = {
            path.with_name(f"{path.name}.{len(sources)}-{first}"): sources[first : first + MOST_COMPOSED]
            for first in range(0, len(sources), MOST_COMPOSED)
        }
        at_once(lambda group: self._compose(group, groups[group]), groups)
        self._compose(path, list(groups))
        at_once(self.delete, groups)

    def _json(self, method: str, path: Location, address: str, **given: Any) -> Any:
        return json.loads(self._ask(method, path, address, **given)[1])

    def _ask(self, method: str, path: Location, address: str, **given: Any) -> tuple[Any, bytes]:
        """The reply's headers and body."""
        seconds = uploads.patience(given.get("data"))
        return self._call(path, lambda: self._service.fs.call(method, address, timeout=seconds, **given))


def _address(path: Location) -> str:
    bucket, key = bucket_and_key(path)
    return f"b/{bucket}/o/{quote(key, safe='')}"


def _stored(item: dict[str, Any]) -> Stored:
    return Stored(int(item["size"]), str(item["generation"]), (item.get("metadata") or {}).get(MD5_TAG, ""))
