"""For tests that write to buckets."""

from pathlib import Path

import pytest

import demoreel as dr
from builders.servers.gcs_writes import writable_gcs_server
from demoreel.storage.remote import services

TARGETS = ["lerobot-v3.0", "lerobot-v2.1", "rlds", "hdf5"]


@pytest.fixture(params=["s3", "gcs"])
def bucket(request, tmp_path_factory, monkeypatch):
    found = request.getfixturevalue(request.param)  # which also keeps the client away from the user's settings
    if request.param == "s3":
        yield found
        return
    with writable_gcs_server(tmp_path_factory.mktemp("gcs")) as writable, monkeypatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", writable.environment["STORAGE_EMULATOR_HOST"])
        services.disconnect()
        try:
            yield writable
        finally:
            services.disconnect()


def write(data, out, to, **options):
    if to == "pack":
        return dr.pack(data, out, progress=False, **options)
    return dr.convert(data, out, to, progress=False, **options).path


def contents(store, location):
    """The bytes of each object at or below `location`, by its path within it."""
    return {file.removeprefix(location).lstrip("/"): store.read(file) for file in store.files(location)}


def local_contents(path):
    path = Path(path)
    if path.is_file():
        return {"": path.read_bytes()}
    files = (file for file in path.rglob("*") if file.is_file() and file.name != ".demoreel.lock")
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in files}


def changes(store):
    """The requests so far that write."""
    return [f"{one.method} {one.target}" for one in store.traffic.requests if one.method not in ("GET", "HEAD")]
