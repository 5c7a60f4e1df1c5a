"""What real services and unlucky moments do to a read, beyond the faults that every store is tested with."""

import asyncio
import gc
import threading
import time
import warnings
from contextlib import suppress

import h5py
import numpy as np
import pytest

import demoreel as dr
from builders import hdf5, timesteps, zarr
from builders.command_line import run
from builders.every_format import BUILDERS, files_in, readable_values
from builders.servers.server import Reply, file_reply, serving
from builders.servers.traffic import Traffic
from demoreel.dataset.view import view_of
from demoreel.errors import UNREADABLE
from demoreel.runtime.threads import thread_pool
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import as_path
from demoreel.storage.remote import retries, services
from demoreel.storage.remote.file import RemoteFile

PAGE = {"Content-Type": "text/html"}


@pytest.fixture
def serve(web, tmp_path, reconnected):
    """`serve(answer)` is the address of a server. Where `answer(request)` is None, it sends a file of ten digits."""
    (digits := tmp_path / "digits").write_bytes(b"0123456789")

    def with_files(answer):
        return serving(lambda request: answer(request) or file_reply(request, digits, {"ETag": '"1"'}), Traffic())

    return with_files


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def outline(data):
    return (
        [(one.id, len(one)) for one in data],
        dict(data.fields),
        view_of(data).source.time_key,
        view_of(data).source.missing,
    )


@pytest.mark.parametrize("name", BUILDERS)
def test_one_failed_request_fails_the_open_or_changes_nothing(web, small, name, monkeypatch):
    monkeypatch.setattr(retries, "TRIES", 1)
    want, values = outline(dr.open(small(name))), readable_values(small(name))
    web.traffic.forget()
    dr.open(web.put(small(name)))
    count = len(web.traffic.requests)
    for moment in sorted({*np.linspace(0, count - 1, 4, dtype=int).tolist(), max(0, count - 2)}):
        location = web.put(small(name))
        web.traffic.fail(503, after=moment, times=1)
        try:
            assert outline(dr.open(location)) == want
        except dr.DataError as error:
            assert "cannot be reached" in str(error)
        web.traffic.heal()
        assert outline(dr.open(location)) == want
    assert readable_values(location) == values


@pytest.mark.parametrize("name", ["rlds", "hdf5-folder", "scenes"])
def test_a_file_that_cannot_be_fetched_is_not_left_out(web, small, name):
    location = web.put(small(name))
    last = [file for file in files_in(small(name)) if file.name not in ("features.json", "dataset_info.json")][-1]
    web.traffic.fail(403, match=f"/{last.relative_to(small(name)).as_posix()}$", after=1)
    with warnings.catch_warnings(), pytest.raises(dr.DataError, match="closed to you"):
        warnings.simplefilter("error", dr.DataWarning)
        dr.open(location)


def test_a_failed_request_ends_work_that_passes_over_damage(web):
    folder = as_path(web.fresh())
    rule = web.traffic.fail(403)
    with pytest.raises(dr.DataError, match="closed to you"):
        for name in "abc":
            with suppress(*UNREADABLE):
                (folder / name).exists()
    assert rule.hits == 1
    with suppress(dr.DataError):
        (folder / "ab").exists()


def test_a_replaced_object_is_not_remembered_as_damage(web):
    web.write(location := f"{web.fresh()}/file", b"old")
    file = SourceFile.at(location)
    web.write(location, b"new")
    with pytest.raises(dr.DataError, match="changed") as raised:
        file.open().read(0, 3)
    assert not isinstance(raised.value, UNREADABLE)


def test_a_block_that_arrives_after_the_cache_was_looked_at_is_not_fetched_again(web):
    web.write(location := f"{web.fresh()}/file", b"content")
    opened = SourceFile.at(location).open()
    opened.read(0, 7)
    web.traffic.forget()
    assert opened.request(services.service_for(location), [0], may_read_ahead=False)[0].data.result(60) == b"content"
    assert not web.traffic.requests


def test_a_collection_on_the_thread_of_requests_does_not_deadlock_with_h5py(web, reconnected, monkeypatch):
    """A thread that reads HDF5 holds h5py's lock, which freeing any of its objects needs."""
    monkeypatch.setattr(services, "_HALTED_SECONDS", 0.05)
    web.write(location := f"{web.fresh()}/file", b"content")
    file, is_collecting, is_read, waits = SourceFile.at(location), threading.Event(), threading.Event(), []

    service = services.service_for(location)

    class NeedsTheLock:
        def __del__(self):
            is_collecting.set()
            waits.append(is_read.wait(60))

    def collect():
        garbage = NeedsTheLock()
        garbage.cycle = garbage
        del garbage
        gc.collect()

    gc.disable()
    try:
        service.loop.call_soon_threadsafe(collect)
        assert is_collecting.wait(60)
        assert file.open().read(0, 7) == b"content"
    finally:
        is_read.set()
        gc.enable()
    until(lambda: waits)
    assert waits == [True]

    # The halted loop is kept as the spare, so a second halt switches back to it.
    service.start(asyncio.sleep(0)).result(60)
    web.write(location := f"{web.fresh()}/other", b"more")
    file, spare = SourceFile.at(location), services.service_for(location)
    assert spare is not service
    is_collecting.clear()
    is_read.clear()
    gc.disable()
    try:
        spare.loop.call_soon_threadsafe(collect)
        assert is_collecting.wait(60)
        assert file.open().read(0, 4) == b"more"
    finally:
        is_read.set()
        gc.enable()
    assert services.service_for(location) is service


def test_a_busy_thread_of_requests_is_waited_for(web, reconnected, monkeypatch):
    monkeypatch.setattr(services, "_HALTED_SECONDS", 0.01)
    service, is_done = services.service_for(web.fresh()), threading.Event()
    service.loop.call_soon_threadsafe(is_done.wait, 60)
    gc.disable()  # or another thread might be collecting
    try:
        assert not services.switch_if_halted(service)
    finally:
        is_done.set()
        gc.enable()


def test_leaving_a_pool_does_not_wait_for_a_silent_server(web):
    web.write(location := f"{web.fresh()}/file", b"content")
    file = SourceFile.at(location)
    rule = web.traffic.fail("stall", times=1)
    with thread_pool(1, 1) as pool:
        job = pool.submit(file.open().read, 0, 7)
        until(lambda: rule.hits)
    assert not isinstance(job.exception(0), Exception | None)
    web.traffic.heal()
    assert file.open().read(0, 7) == b"content"


def test_an_index_page_is_read_as_a_browser_would(serve):
    links = """<a href="it's.h5">apache</a> <A HREF=bare.h5>x</A> <a href='o&#39;k.h5'>x</a> <a href="./a:b.h5">x</a>
        <a href="/my%20d%61ta/whole.h5">x</a> <a href="get.h5?download=1">x</a> <a href="sub/?C=N;O=D">x</a>
        <a href="notes.html">x</a> <a href="?C=M;O=A">x</a> <a href="/">up</a> <a href="//[">x</a> <a>x</a>
        <!-- <a href="old.h5"> --> <a href="ftp://elsewhere.invalid/my%20data/other.h5">x</a>"""

    def answer(request):
        if request.path == "/my%20data":
            return Reply(301, {"Location": "/my%20data/"})
        return Reply(200, PAGE, links.encode()) if request.path.endswith(("/", ".html")) else None

    with serve(answer) as address:
        found = {child.name: child.is_dir() for child in as_path(f"{address}/my data").iterdir()}
    files = ["it's.h5", "bare.h5", "o'k.h5", "a:b.h5", "whole.h5", "get.h5", "notes.html"]
    assert found == dict.fromkeys(files, False) | {"sub": True}


def test_a_signed_redirect_is_followed_to_the_letter(serve):
    signed = "/cdn?name=UTF-8%27%27a%2Ab&Signature=x%7Ey"

    def answer(request):
        if request.path == "/file":
            return Reply(302, {"Location": signed})
        return None if request.target == signed else Reply(403)

    with serve(answer) as address:
        assert as_path(f"{address}/file").read_bytes() == b"0123456789"


@pytest.mark.parametrize("headers", [{"Retry-After": "240"}, {"RateLimit": '"resolvers";r=0;t=240'}])
def test_a_rate_limit_is_waited_out_within_bounds(serve, headers, monkeypatch):
    assert 240 <= retries.pause_asked(retries.StatusError(429, None, headers)) < 242
    monkeypatch.setattr(retries, "LONGEST_PAUSE_SECONDS", 0.2)
    times = []

    def answer(_):
        times.append(time.monotonic())
        return Reply(429, headers) if len(times) == 1 else None

    with serve(answer) as address:
        assert as_path(f"{address}/file").is_file()
    assert times[1] - times[0] >= 0.19


def test_netrc_lets_a_reader_in_and_does_not_displace_a_token(web, hub, small, tmp_path, monkeypatch, reconnected):
    (netrc := tmp_path / "netrc").write_text(f"default login reader password {web.secrets[0]}\n")
    monkeypatch.setenv("NETRC", str(netrc))
    web.with_password(location := web.put(small("rlds")))
    assert len(dr.open(location)) == len(dr.open(hub.put(small("rlds")))) == 4


def test_a_proxy_is_used(web, serve, monkeypatch):
    targets = []
    with serve(lambda request: targets.append(request.target)) as proxy:
        monkeypatch.delenv("NO_PROXY")
        monkeypatch.setenv("http_proxy", proxy)
        assert as_path(location := f"{web.fresh()}/file").read_bytes() == b"0123456789"
    assert set(targets) == {location}


@pytest.mark.parametrize("status", [401, 404])
def test_a_folder_that_the_hub_stops_listing_is_not_empty(hub, small, status):
    """Zarr would read its chunks as zeros."""
    location = hub.put(small("zarr-v2"))
    rule = hub.traffic.fail(status, match="/tree/.*action")
    with pytest.raises(dr.DataError, match="closed to you" if status == 401 else "changed"):
        dr.open(location)
    assert rule.hits


def test_a_new_connection_lists_the_commit_that_was_opened(hub, reconnected):
    """As a forked worker has."""
    hub.write(f"{(root := hub.fresh())}/folder/file", b"old")
    assert as_path(root).is_dir()
    hub.write(f"{root}/folder/file", b"new")
    services.disconnect()
    assert as_path(f"{root}/folder/file").read_bytes() == b"old"


def test_a_folder_is_found_by_one_who_may_list_only_that(s3, small):
    location = s3.put(small("rlds"))
    rule = s3.traffic.fail(403, match="^HEAD")
    assert len(dr.open(location)) == 4
    assert rule.hits


def test_an_empty_object_does_not_hide_the_folder_of_its_name(gcs, small, monkeypatch):
    location = gcs.put(small("rlds"))
    empty = {"type": "file", "size": 0, "generation": "1"}
    monkeypatch.setattr(services.service_for(location).fs, "info", lambda _: empty)
    assert len(dr.open(location)) == 4


def test_a_shard_is_verified_without_being_held_in_memory(web, large, monkeypatch):
    location, sizes, read = web.put(large("pack")), [], RemoteFile.read_into
    monkeypatch.setattr(RemoteFile, "read_into", lambda file, at, out: sizes.append(out.nbytes) or read(file, at, out))
    dr.open(location, checksums=True)
    assert max(sizes) <= 1 << 20 < max(file.stat().st_size for file in files_in(large("pack")))


@pytest.mark.parametrize("codec", [None, "blosc", "zstd", "zlib", "gzip", "lz4"])
def test_a_chunk_of_zarr_is_not_fetched_to_open_it_and_never_read_cut_off(web, tmp_path, codec):
    pytest.importorskip("numcodecs")
    pictures = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
    arrays = {"img": pictures, "action": hdf5.vectors(12)}
    root = zarr.write_buffer(tmp_path / "data", arrays, ends=[6, 12], chunk=2, codec=codec and {"id": codec})
    (last := root / "data/img/5.0.0.0").write_bytes(last.read_bytes()[:-100])
    location = web.put(root)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dr.DataWarning)
        data = dr.open(location)
    assert not [one for one in web.traffic.requests if one.target.endswith("img/2.0.0.0") and one.bytes > 1]
    assert np.array_equal(data[0]["img"][:], pictures[:6])
    with pytest.raises(dr.DataError, match=r"5\.0\.0\.0"):
        data[1]["img"][5]


def test_external_storage_is_not_read_from_this_machine(web, tmp_path):
    np.array([123456, 654321], "<i8").tofile(local := tmp_path / "local.bin")
    path = timesteps.write_values(tmp_path / "steps.h5", "count", [np.array([1, 2]), np.array([3, 4]), None])
    with h5py.File(path, "a") as file:
        file.create_dataset("episode_0/timestep_2/count", (2,), "<i8", external=[(str(local), 0, 16)])
    counts = dr.open(location := web.put(path))[0]["count"]
    assert counts[1].tolist() == [3, 4]
    with pytest.raises(dr.DataError, match="external storage"):
        counts[2]
    assert "(stored in other files)" in run("tree", location, "--step", "2").out


@pytest.mark.parametrize("user_block", [0, 512])
def test_a_link_to_another_file_is_refused(web, tmp_path, user_block):
    """h5py would follow it into the same stream, where that name holds other values."""
    hdf5.write(tmp_path / "data" / "other.bin", {"data/demo_0/actions": hdf5.vectors(4, seed=1)})
    with h5py.File(tmp_path / "data" / "demos.hdf5", "w", userblock_size=user_block) as file:
        file["data/demo_0/actions"] = hdf5.vectors(4)
        file["data/demo_1"] = h5py.ExternalLink("other.bin", "/data/demo_0")
    with pytest.raises(dr.DataError, match="links to other HDF5 files"):
        dr.open(f"{web.put(tmp_path / 'data')}/demos.hdf5")
