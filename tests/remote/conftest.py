from functools import cache

import pytest

from builders.every_format import BUILDERS
from builders.remote_data import WRITERS, long_episode
from demoreel.storage.remote import retries, services


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def reconnected():
    """For a test that changes what a connection is made with: credentials, or patience."""
    services.disconnect()
    yield
    services.disconnect()


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """`small(name)` is the path of that dataset of `every_format`. Do not change it."""
    return cache(lambda name: BUILDERS[name](tmp_path_factory.mktemp("small") / "data"))


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """`large(name, seed)` is the folder of that dataset of `remote_data`, or of "long". Do not change it."""

    @cache
    def build(name, seed=0):
        (WRITERS | {"long": long_episode})[name](folder := tmp_path_factory.mktemp("large") / "data", seed)
        return folder

    return build
