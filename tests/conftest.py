import pytest
from hypothesis import HealthCheck, settings

from builders.remote import gcs, hub, remote_servers, s3, store, web  # noqa: F401  (fixtures)

# Seeded and quick: the same examples on every run, and no deadline on a noisy machine.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _apart_from_the_users_cache_and_terminal(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEMOREEL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("COLUMNS", raising=False)
        yield


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache folder for this test alone."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DEMOREEL_CACHE", str(folder))
    return folder
