"""Datasets on the Hugging Face Hub. A branch is pinned to one commit when it is opened, so it cannot change midway."""

import asyncio
import json
import re
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from huggingface_hub import HfApi
from huggingface_hub.utils import build_hf_headers
from yarl import URL

from demoreel.errors import DataError
from demoreel.storage.file_errors import changed_file
from demoreel.storage.remote import retries
from demoreel.storage.remote.address import Address
from demoreel.storage.remote.http_client import Client, read_range, require_success
from demoreel.storage.remote.services import FOLDER, Entry, Revision, Service

_REPOSITORY_NAMES = 2  # its owner's and its own
_LEROBOT_VERSION = re.compile(r"v(2\.[01]|3\.0)(?:\.([0-9]+))?")
_REDIRECTS, _MOST_REDIRECTS = (301, 302, 303, 307, 308), 10
_LINK_REFUSED = (400, 401, 403, 404, 410)
_revisions: dict[tuple[str, ...], Revision] = {}  # apart from the connection, so that a forked worker keeps them


class Hub(Service):
    advice_on_credentials = "Check the name. If it is private or gated, run `hf auth login` or set HF_TOKEN."

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._api, self._web, self._headers = HfApi(), Client(loop), build_hf_headers()
        self.fs = self._web.fs
        # The Hub counts the requests that it redirects, and not those to where they lead.
        self._links: dict[str, asyncio.Task[URL]] = {}

    def entry(self, path: Address) -> Entry | None:
        if path.anchor != "hf://datasets":
            raise DataError(f"{path} is no dataset's location. Write it as hf://datasets/OWNER/NAME.")
        if len(path.names) < _REPOSITORY_NAMES:
            return None
        try:
            if len(path.names) > _REPOSITORY_NAMES:
                return self._listing(path.parent).get(path.name)
            self.revision(path)
        except FileNotFoundError:
            return None
        return FOLDER

    def listing(self, folder: Address) -> dict[str, Entry]:
        try:
            return self._listing(folder)
        except FileNotFoundError:  # it was there, and Git has no empty folders
            raise changed_file(str(folder)) from None

    def _listing(self, folder: Address) -> dict[str, Entry]:
        """List a folder of one commit, even if the branch is pinned anew meanwhile."""
        repository, commit = _repository_and_revision(folder)[0], self.revision(folder).commit
        files = f"{self._api.endpoint}/datasets/{repository}/resolve/{commit}/"
        return {
            one["path"].rpartition("/")[2]: FOLDER
            if one["type"] == "directory"
            else Entry(int(one["size"]), one["oid"], address=files + quote(one["path"]))
            for one in self.start(self._tree(folder, commit, "/".join(folder.names[_REPOSITORY_NAMES:]))).result()
        }

    async def _tree(self, path: Address, commit: str, folder: str) -> list[dict[str, Any]]:
        """Fetch every page of a listing. The Hub's client has no timeout, and would retry for minutes."""
        first = self._in_api(path, f"tree/{commit}/{quote(folder, safe='')}".rstrip("/"))
        entries, following = await self.call_async(path, partial(self._page, first))
        while following is not None:
            more, following = await self.call_async(path, partial(self._page, following))
            entries += more
        return entries

    async def _page(self, address: URL) -> tuple[Any, URL | None]:
        """Fetch a JSON reply, and the address of its next page."""
        async with self._web.request("GET", address, self._headers_for(address)) as reply:
            if reply.status == 404:
                raise FileNotFoundError
            require_success(reply)
            try:
                return json.loads(await reply.read()), reply.links.get("next", {}).get("url")
            except ValueError:
                raise retries.BrokenReplyError("a listing came that is not JSON") from None

    def _in_api(self, path: Address, page: str) -> URL:
        return URL(f"{self._api.endpoint}/api/datasets/{_repository_and_revision(path)[0]}/{page}", encoded=True)

    def _headers_for(self, address: URL) -> dict[str, str]:
        """Send the token to the Hub alone."""
        return self._headers if address.origin() == URL(self._api.endpoint).origin() else {}

    def forget(self, path: Address) -> None:
        _revisions.pop(path.names[:_REPOSITORY_NAMES], None)

    def revision(self, path: Address) -> Revision:
        if (known := _revisions.get(names := path.names[:_REPOSITORY_NAMES])) is None:
            asked = _repository_and_revision(path)[1]
            _revisions[names] = known = self._pin(path, asked) if asked else self._default_revision(path)
        return known

    def _default_revision(self, path: Address) -> Revision:
        """Choose a LeRobot dataset's version tag, which LeRobot trains on, and `main` for any other repository."""
        version = self.start(self._lerobot_version(path))
        try:
            main = self._pin(path, "main")
            name = version.result()
        finally:
            version.cancel()
        if name is None:
            return main
        tagged = self._pin(path, name)
        try:
            meta = self.start(self._tree(path, tagged.commit, "meta")).result()
        except FileNotFoundError:
            return main
        return tagged if any(one["path"] == "meta/info.json" for one in meta) else main

    async def _lerobot_version(self, path: Address) -> str | None:
        """Find the branch or tag named after the format's newest version. "v3.0" itself goes before "v3.0.1"."""
        try:
            refs, _ = await self.call_async(path, partial(self._page, self._in_api(path, "refs")))
        except FileNotFoundError:
            return None
        names = (_LEROBOT_VERSION.fullmatch(ref["name"]) for ref in refs["branches"] + refs["tags"])
        newest = max(filter(None, names), key=lambda name: (name[1], not name[2], int(name[2] or 0)), default=None)
        return None if newest is None else newest[0]

    def _pin(self, path: Address, name: str) -> Revision:
        address = self._in_api(path, f"revision/{quote(name, safe='')}?expand=sha")
        about, _ = self.start(self.call_async(path, partial(self._page, address))).result()
        return Revision(name, str(about["sha"]))

    async def _read(self, path: Address, entry: Entry, start: int, stop: int, is_renewed: bool = False) -> bytes:
        if (asking := self._links.get(entry.address)) is None:  # reads that start together share one request
            asking = self._links[entry.address] = asyncio.create_task(self._link(URL(entry.address, encoded=True)))
        try:
            link = await asyncio.shield(asking)
        except Exception:
            self._drop(entry, asking)
            raise
        async with self._web.request(
            "GET", link, {**self._headers_for(link), "Range": f"bytes={start}-{stop - 1}"}
        ) as reply:
            if is_renewed or reply.status not in _LINK_REFUSED:
                require_success(reply)
                return await read_range(reply, entry, start, stop)
        self._drop(entry, asking)  # its signature has run out
        return await self._read(path, entry, start, stop, is_renewed=True)

    def _drop(self, entry: Entry, asking: asyncio.Task[URL]) -> None:
        if self._links.get(entry.address) is asking:  # if not, another read has asked anew
            del self._links[entry.address]

    async def _link(self, address: URL) -> URL:
        """Ask where a file's bytes are. With a `Range`, the link would hold for that range alone."""
        for _ in range(_MOST_REDIRECTS):
            async with self._web.request("HEAD", address, self._headers, allow_redirects=False) as reply:
                if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                    require_success(reply)
                    return address
                target = address.join(URL(reply.headers["Location"], encoded=True))
                if target.origin() != address.origin() or "X-Linked-Etag" in reply.headers:
                    return target
                address = target  # the repository has been renamed
        raise retries.StatusError(reply.status, "too many redirects")


def _repository_and_revision(path: Address) -> tuple[str, str]:
    """Give the repository, and the revision after its "@" if there is one."""
    repository, _, revision = "/".join(path.names[:_REPOSITORY_NAMES]).partition("@")
    return repository, unquote(revision)
