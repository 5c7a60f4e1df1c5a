import errno
import os

import pytest

from demoreel import DataError
from demoreel.storage import scattered
from demoreel.storage.files import SourceFile

STRETCHES = [(0, 2, 6, 9), (0, 0, 0, 2), (1, 4, 2, 6)]
linux_only = pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="needs reads that do not wait")


@pytest.fixture
def files(tmp_path):
    (tmp_path / "a").write_bytes(b"abcdefgh")
    (tmp_path / "b").write_bytes(b"ABCDEFGH")
    return [SourceFile.at(tmp_path / name) for name in "ab"]


def read(files, stretches=STRETCHES):
    out = bytearray(9)
    scattered.read_scattered(files, stretches, memoryview(out))
    return out


def disk(monkeypatch, cached_reads, miss):
    """Returns the log of a disk that has only the first few reads in memory."""
    log, preadv = [], os.preadv

    def reading(descriptor, buffers, offset, flags=0):
        if flags and len(log) >= cached_reads:
            return miss()
        log.append(("read", offset))
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", reading)
    monkeypatch.setattr(os, "posix_fadvise", lambda descriptor, offset, size, advice: log.append(("hint", offset)))
    return log


def would_wait():
    raise BlockingIOError


def unsupported():
    raise OSError(errno.EOPNOTSUPP, "not supported")


def test_stretches_land_in_their_places(files):
    assert read(files) == b"abEFGHcde"


def test_a_system_without_the_calls_reads_the_same(files, monkeypatch):
    monkeypatch.setattr(scattered, "_NO_WAIT", 0)
    monkeypatch.delattr(os, "posix_fadvise", raising=False)
    assert read(files) == b"abEFGHcde"


@linux_only
def test_a_warm_cache_costs_one_call_for_each_stretch(files, monkeypatch):
    log = disk(monkeypatch, 3, would_wait)
    assert read(files) == b"abEFGHcde"
    assert log == [("read", 2), ("read", 0), ("read", 4)]


@linux_only
@pytest.mark.parametrize("miss", [would_wait, unsupported, lambda: 1])
def test_from_the_first_miss_all_are_requested_before_any_is_awaited(files, monkeypatch, miss):
    log = disk(monkeypatch, 1, miss)
    assert read(files) == b"abEFGHcde"
    assert log == [("read", 2), ("hint", 0), ("hint", 4), ("read", 0), ("read", 4)]


def test_a_stretch_past_the_end_names_the_file(files):
    with pytest.raises(DataError, match="b is cut off"):
        read(files, [(1, 6, 0, 4)])
