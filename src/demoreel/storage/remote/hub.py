"""Datasets on the Hugging Face Hub. A branch is pinned to one commit when it is opened, so it cannot change midway."""

import json
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from huggingface_hub import HfApi
from huggingface_hub.utils import build_hf_headers
from yarl import URL

from demoreel.errors import DataError
from demoreel.storage.file_errors import changed_file
from demoreel.storage.remote import retries
from demoreel.storage.remote.http_client import Client, range_of, require_success
from demoreel.storage.remote.path import RemotePath
from demoreel.storage.remote.services import FOLDER, Entry, Service, started

_REPOSITORY_NAMES = 2  # its owner's and its own
_commits: dict[tuple[str, ...], str] = {}  # apart from the connection, so that a forked worker keeps them


class Hub(Service):
    advice_on_credentials = "Check the name. If it is private or gated, run `hf auth login` or set HF_TOKEN."

    def __init__(self) -> None:
        super().__init__()
        self._api, self._web, self._headers = HfApi(), Client(), build_hf_headers()
        self.fs = self._web.fs
        # The Hub counts the requests that it redirects, and not those to where they lead.
        self._redirects: dict[str, URL] = {}

    def entry(self, path: RemotePath) -> Entry | None:
        if path.anchor != "hf://datasets":
            raise DataError(f"{path} is no dataset's location. Write it as hf://datasets/OWNER/NAME.")
        if len(path.names) < _REPOSITORY_NAMES:
            return None
        try:
            if len(path.names) > _REPOSITORY_NAMES:
                return self._listing(path.parent).get(path.name)
            self.call(path, lambda: self._pinned(path.names))
        except FileNotFoundError:
            return None
        return FOLDER

    def listing(self, folder: RemotePath) -> dict[str, Entry]:
        try:
            return self._listing(folder)
        except FileNotFoundError:  # it was there, and Git has no empty folders
            raise changed_file(str(folder))  # noqa: B904  # it has a cause of its own

    def _listing(self, folder: RemotePath) -> dict[str, Entry]:
        """Of one commit, even if the branch is pinned anew meanwhile."""
        repository, commit = self.call(folder, lambda: self._pinned(folder.names[:_REPOSITORY_NAMES]))
        inside = folder.names[_REPOSITORY_NAMES:]
        tree = f"{self._api.endpoint}/api/datasets/{repository}/tree/{commit}/{quote('/'.join(inside), safe='')}"
        files = f"{self._api.endpoint}/datasets/{repository}/resolve/{commit}/"
        return {
            one["path"].rpartition("/")[2]: FOLDER
            if one["type"] == "directory"
            else Entry(int(one["size"]), one["oid"], address=files + quote(one["path"]))
            for one in started(self._tree(folder, URL(tree.rstrip("/"), encoded=True))).result()
        }

    async def _tree(self, folder: RemotePath, first: URL) -> list[dict[str, Any]]:
        """Not by the client, which lists with no timeout, and with minutes of tries of its own."""

        async def page(address: URL) -> tuple[list[dict[str, Any]], URL | None]:
            async with self._web.get(address, self._headers if address.origin() == first.origin() else {}) as reply:
                if reply.status == 404:
                    raise FileNotFoundError
                require_success(reply)
                try:
                    return json.loads(await reply.read()), reply.links.get("next", {}).get("url")
                except ValueError:
                    raise retries.BrokenReplyError("a listing came that is not JSON") from None

        entries, following = await self.call_async(folder, partial(page, first))
        while following is not None:
            more, following = await self.call_async(folder, partial(page, following))
            entries += more
        return entries

    def forget(self, path: RemotePath) -> None:
        _commits.pop(path.names[:_REPOSITORY_NAMES], None)

    def _pinned(self, names: tuple[str, ...]) -> tuple[str, str]:
        repository, _, revision = "/".join(names).partition("@")
        if (commit := _commits.get(names)) is None:
            try:
                info = self._api.dataset_info(
                    repository, revision=unquote(revision) or None, expand=["sha"], timeout=retries.SILENT_SECONDS
                )
            except Exception as error:
                if retries.status_of(error) == 404:
                    raise FileNotFoundError from None
                raise
            _commits[names] = commit = str(info.sha)
        return repository, commit

    async def _read(self, path: RemotePath, entry: Entry, start: int, stop: int) -> bytes:
        address, asked = entry.address, {"Range": f"bytes={start}-{stop - 1}"}
        if (redirect := self._redirects.get(address)) is not None:
            async with self._web.get(redirect, asked) as reply:
                if not 400 <= reply.status < 500:
                    require_success(reply)
                    return await range_of(reply, entry, start, stop)
            self._redirects.pop(address, None)  # its signature has run out
        async with self._web.get(URL(address, encoded=True), {**self._headers, **asked}) as reply:
            require_success(reply)
            if reply.url.origin() != URL(address).origin():
                self._redirects[address] = reply.url
            return await range_of(reply, entry, start, stop)
