"""Fixtures for remote data: `s3`, `web`, `gcs`, `hub`, and `store`, which is each in turn.

    def test_it(s3, tmp_path):
        location = s3.put(folder)                     # or s3.fresh(), for somewhere to write
        s3.traffic.fail(503, times=2, match="^GET")   # see builders.servers.traffic
        ...
        assert s3.traffic.bytes < 1000

A server starts when first used, and serves the whole session, since clients keep their connections and settings.
"""

import os
import shutil
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import pytest

from builders.servers.gcs import gcs_server
from builders.servers.hub import hub_server
from builders.servers.isolation import is_inherited, isolating_variables
from builders.servers.s3 import s3_server
from builders.servers.web import web_server

__all__ = ["gcs", "hub", "remote_servers", "s3", "store", "web"]

SERVERS = {"s3": s3_server, "web": web_server, "gcs": gcs_server, "hub": hub_server}
_CLIENTS = {"s3": "s3fs", "web": "aiohttp", "gcs": "gcsfs", "hub": "huggingface_hub"}


class Servers:
    def __init__(self, folders, stack):
        self._folders, self._stack, self._running = folders, stack, {}
        self._home = folders.mktemp("clients")
        self._in_use = 0

    @contextmanager
    def using(self, kind):
        """The store of this kind, with this process and its children set up to reach it."""
        for package in ("fsspec", _CLIENTS[kind]):
            if not find_spec(package):
                pytest.skip(f"needs {package}")
        if kind == "s3" and not shutil.which("weed"):
            pytest.skip("needs SeaweedFS: `weed` is not on the PATH")
        with pytest.MonkeyPatch.context() as patch:
            if kind == "hub":
                import huggingface_hub.hf_api  # noqa: F401  (now, so that other tests find its own settings again)
            if not self._in_use:
                self._isolate(patch)
            if kind not in self._running:
                self._running[kind] = self._stack.enter_context(SERVERS[kind](self._folders.mktemp(kind)))
            found = self._running[kind]
            for name, value in found.environment.items():
                patch.setenv(name, value)
            if kind == "hub":
                _point_client_at(found, patch)
            found.traffic.reset()
            self._in_use += 1
            earlier = len(found.names)
            try:
                yield found
            finally:
                self._in_use -= 1
                found.traffic.retired.update(found.names[earlier:])
                found.traffic.reset()

    def _isolate(self, patch):
        import fsspec.config

        for name in filter(is_inherited, list(os.environ)):
            patch.delenv(name)
        for name, value in isolating_variables(self._home).items():
            patch.setenv(name, value)
        for protocol in list(fsspec.config.conf):  # read at import
            patch.delitem(fsspec.config.conf, protocol)
        patch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})


def _point_client_at(hub, patch):
    """huggingface_hub reads its variables once, at import."""
    from huggingface_hub import constants, file_download, hf_api

    settings = {
        "ENDPOINT": hub.address,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_XET": True,
        "HF_TOKEN_PATH": os.environ["HF_HOME"] + "/token",
    }
    for name, value in settings.items():
        for module in (constants, file_download):  # older releases copy them into the second
            patch.setattr(module, name, value, raising=False)
    patch.setattr(hf_api.api, "endpoint", hub.address)


@pytest.fixture(scope="session")
def remote_servers(tmp_path_factory):
    """For fixtures of a wider scope: `with remote_servers.using("s3") as s3`."""
    with ExitStack() as stack:
        yield Servers(tmp_path_factory, stack)


@pytest.fixture
def s3(remote_servers, cache):
    with remote_servers.using("s3") as found:
        yield found


@pytest.fixture
def web(remote_servers, cache):
    with remote_servers.using("web") as found:
        found.reset()
        yield found


@pytest.fixture
def gcs(remote_servers, cache):
    with remote_servers.using("gcs") as found:
        yield found


@pytest.fixture
def hub(remote_servers, cache):
    with remote_servers.using("hub") as found:
        yield found


@pytest.fixture(params=list(SERVERS))
def store(request):
    return request.getfixturevalue(request.param)
