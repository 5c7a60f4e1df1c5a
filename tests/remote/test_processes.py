"""Ranks and workers share one cache, and no state of that cache changes a value."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from builders.command_line import run
from builders.every_format import files_in
from builders.remote_data import assert_same_epoch, frames, samples

RANK = """
import sys
from builders.remote_data import assert_same_epoch
for location, local in zip(sys.argv[2::2], sys.argv[3::2]):
    assert_same_epoch(location, local, int(sys.argv[1]))
"""


def rank(stack, number, *paths):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    process = subprocess.Popen([sys.executable, "-c", RANK, str(number), *paths], env=environment)
    stack.callback(process.wait, 60)
    stack.callback(process.kill)
    return process


def blocks_on_disk(cache):
    size = 0
    for file in list(cache.glob("blocks/*")):
        with suppress(FileNotFoundError):
            size += file.stat().st_blocks * 512
    return size


def test_ranks_keep_one_cache_under_its_limit(web, large, cache, monkeypatch):
    monkeypatch.setenv("DEMOREEL_CACHE_LIMIT", "12MB")
    paths = [path for name in ("pack", "hdf5", "rlds", "zarr") for path in (web.put(large(name)), large(name))]
    largest, deadline = 0, time.monotonic() + 200
    with ExitStack() as stack:
        ranks = [rank(stack, number, *paths) for number in range(3)]
        while any(process.poll() is None for process in ranks) and time.monotonic() < deadline:
            largest = max(largest, blocks_on_disk(cache))
            time.sleep(0.05)
        assert [process.poll() for process in ranks] == [0, 0, 0]
    assert 0 < max(largest, blocks_on_disk(cache)) <= 12_000_000


def test_another_process_finds_what_this_one_fetched(s3, large):
    assert_same_epoch(location := s3.put(large("pack")), large("pack"))
    s3.traffic.forget()
    with ExitStack() as stack:
        assert rank(stack, 1, location, large("pack")).wait(200) == 0
    assert s3.traffic.bytes < 20_000  # listings


@pytest.mark.parametrize("damage", ["flipped", "cut", "emptied"])
def test_a_damaged_cache_is_fetched_again(web, large, cache, damage):
    assert_same_epoch(location := web.put(large("pack")), large("pack"))
    files = list(cache.rglob("*.blocks"))
    assert files
    for file in files:
        content = np.fromfile(file, np.uint8)
        if damage == "flipped":
            content[5000::100_000] ^= 1
        content[: {"flipped": None, "cut": len(content) // 2, "emptied": 0}[damage]].tofile(file)
    with ExitStack() as stack:
        assert rank(stack, 1, location, large("pack")).wait(200) == 0


@pytest.mark.parametrize("setting", [("DEMOREEL_CACHE_LIMIT", "0"), ("DEMOREEL_CACHE", f"{os.devnull}/cache")])
def test_reading_needs_no_room_on_disk(web, large, cache, setting, monkeypatch):
    monkeypatch.setenv(*setting)
    assert_same_epoch(web.put(large("pack")), large("pack"))
    assert not [file for file in files_in(cache) if file.suffix == ".blocks"]


def test_a_limit_that_is_no_size_is_explained(web, small, monkeypatch):
    monkeypatch.setenv("DEMOREEL_CACHE_LIMIT", "plenty")
    outcome = run("info", web.put(small("rlds")))
    assert outcome.status == 2
    assert "DEMOREEL_CACHE_LIMIT must be a size" in outcome.err


def assert_workers_read(location, method, workers):
    torch = pytest.importorskip("torch")
    dataset = samples(location)
    assert np.array_equal(dataset[0]["frame"], frames(0)[0])  # so that the parent is connected
    loader = torch.utils.data.DataLoader(dataset, 8, num_workers=workers, multiprocessing_context=method, timeout=200)
    assert np.array_equal(np.concatenate([batch["frame"] for batch in loader]), frames(0))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_connect_anew_and_leave_the_parent_connected(store, large):
    assert_workers_read(store.put(large("long")), "fork", 2)
    assert_same_epoch(store.put(large("pack")), large("pack"))


def test_a_spawned_worker_is_given_the_password(web, large):
    assert_workers_read(web.with_password(web.put(large("pack"))), "spawn", 1)
