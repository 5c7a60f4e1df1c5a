"""Datasets on the Hugging Face Hub. A branch is pinned to one commit when it is opened, so it cannot change midway."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any
from urllib.parse import unquote

from huggingface_hub import HfApi, HfFileSystem, hf_hub_url
from huggingface_hub.utils import build_hf_headers
from yarl import URL

from demoreel.errors import DataError
from demoreel.storage.remote import retries, web
from demoreel.storage.remote.path import RemotePath
from demoreel.storage.remote.services import FOLDER, Entry, Result, Service

_REPOSITORY_NAMES = 2  # its owner's and its own
_PAGES_OF_PATIENCE = 4


class Hub(Service):
    advice_on_credentials = "Check the name. If it is private or gated, run `hf auth login` or set HF_TOKEN."

    def __init__(self) -> None:
        super().__init__()
        self.fs, self._web = HfFileSystem(skip_instance_cache=True), web.web_file_system()
        self._headers = build_hf_headers()
        self._commits: dict[tuple[str, ...], str] = {}
        # The Hub counts the requests that it redirects, and not those to where they lead.
        self._redirects: dict[str, URL] = {}

    def entry(self, path: RemotePath) -> Entry | None:
        if path.anchor != "hf://datasets":
            raise DataError(f"{path} is no dataset's location. Write it as hf://datasets/OWNER/NAME.")
        if len(path.names) < _REPOSITORY_NAMES:
            return None
        if len(path.names) > _REPOSITORY_NAMES:
            return self.listing(path.parent).get(path.name)
        try:
            self.call(path, lambda: self._pinned(path.names))
        except FileNotFoundError:
            return None
        return FOLDER

    def listing(self, folder: RemotePath) -> dict[str, Entry]:
        """Of one commit, even if the branch is pinned anew meanwhile."""
        try:
            repository, commit = self.call(folder, lambda: self._pinned(folder.names[:_REPOSITORY_NAMES]))
        except FileNotFoundError:
            return {}
        inside = folder.names[_REPOSITORY_NAMES:]
        entries = self._listing_at(folder, "/".join([f"datasets/{repository}@{commit}", *inside]))
        address = partial(hf_hub_url, repository, repo_type="dataset", revision=commit)
        return {name: entry._replace(address=address("/".join([*inside, name]))) for name, entry in entries.items()}

    def call(self, location: object, action: Callable[[], Result]) -> Result:
        return super().call(location, partial(_in_bounded_time, action))

    def forget(self, path: RemotePath) -> None:
        self._commits.pop(path.names[:_REPOSITORY_NAMES], None)

    def _pinned(self, names: tuple[str, ...]) -> tuple[str, str]:
        repository, _, revision = "/".join(names).partition("@")
        if (commit := self._commits.get(names)) is None:
            try:
                info = HfApi().dataset_info(
                    repository, revision=unquote(revision) or None, expand=["sha"], timeout=retries.SILENT_SECONDS
                )
            except Exception as error:
                if retries.status_of(error) == 404:
                    raise FileNotFoundError from None
                raise
            self._commits[names] = commit = str(info.sha)
        return repository, commit

    def _version(self, info: dict[str, Any]) -> str:
        return str(info["blob_id"])

    async def _read(self, path: RemotePath, entry: Entry, start: int, stop: int) -> bytes:
        address, asked = entry.address, {"Range": f"bytes={start}-{stop - 1}"}
        if (redirect := self._redirects.get(address)) is not None:
            async with web.get(self._web, redirect, asked) as reply:
                if not 400 <= reply.status < 500:
                    web.require_success(reply)
                    return await web.range_of(reply, entry, start, stop)
            self._redirects.pop(address, None)  # its signature has run out
        async with web.get(self._web, URL(address, encoded=True), {**self._headers, **asked}) as reply:
            web.require_success(reply)
            if reply.url.origin() != URL(address).origin():
                self._redirects[address] = reply.url
            return await web.range_of(reply, entry, start, stop)


def _in_bounded_time(action: Callable[[], Result]) -> Result:
    """The client lists folders with no timeout, and takes none."""
    outcome: Future[Result] = Future()

    def act() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=act, daemon=True).start()
    return outcome.result(_PAGES_OF_PATIENCE * retries.SILENT_SECONDS)
