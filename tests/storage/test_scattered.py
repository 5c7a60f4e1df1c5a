import os

import numpy as np
import pytest

from demoreel import DataError
from demoreel.storage import scattered
from demoreel.storage.files import SourceFile

STRETCHES = [(0, 2, 6, 9), (0, 0, 0, 2), (1, 4, 2, 6)]
linux_only = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs hints to the kernel")


@pytest.fixture
def files(tmp_path):
    (tmp_path / "a").write_bytes(b"abcdefgh")
    (tmp_path / "b").write_bytes(b"ABCDEFGH")
    return [SourceFile.at(tmp_path / name) for name in "ab"]


def read(files, stretches=STRETCHES):
    out = bytearray(9)
    scattered.read_scattered(files, stretches, memoryview(out))
    return out


def test_stretches_land_in_their_places(files):
    assert read(files) == b"abEFGHcde"


def test_a_system_without_the_calls_reads_the_same(files, monkeypatch):
    monkeypatch.setattr(scattered, "_read_cached", lambda _, stretches, out: stretches.tolist())
    monkeypatch.delattr(os, "posix_fadvise", raising=False)
    assert read(files) == b"abEFGHcde"


@linux_only
def test_what_is_not_in_memory_is_all_requested_before_any_is_awaited(files, monkeypatch):
    log, preadv = [], os.preadv

    def first_is_cached(descriptors, stretches, out):
        out[6:9] = list(b"cde")
        return stretches[1:].tolist()

    def reading(descriptor, buffers, offset):
        log.append(("read", offset))
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(scattered, "_read_cached", first_is_cached)
    monkeypatch.setattr(os, "preadv", reading)
    monkeypatch.setattr(os, "posix_fadvise", lambda descriptor, offset, size, advice: log.append(("hint", offset)))
    assert read(files) == b"abEFGHcde"
    assert log == [("hint", 0), ("hint", 4), ("read", 0), ("read", 4)]


@pytest.mark.parametrize("cold", [False, pytest.param(True, marks=linux_only)])
def test_more_stretches_and_files_than_one_call_takes(tmp_path, cold):
    rng = np.random.default_rng(0)
    contents = rng.integers(256, size=(40, 20_000), dtype=np.uint8)
    for number, content in enumerate(contents):
        with (tmp_path / str(number)).open("wb", buffering=0) as file:
            file.write(content.tobytes())
            if cold and number % 2:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    numbers, offsets, sizes = (
        np.sort(rng.integers(40, size=700)),
        rng.integers(15_000, size=700),
        rng.integers(5000, size=700),
    )
    stops, out = sizes.cumsum(), np.empty(sizes.sum(), np.uint8)
    files = [SourceFile.at(tmp_path / str(number)) for number in range(40)]
    scattered.read_scattered(files, np.column_stack([numbers, offsets, stops - sizes, stops]), out.data)
    expected = [contents[number, at : at + size] for number, at, size in zip(numbers, offsets, sizes, strict=True)]
    np.testing.assert_array_equal(out, np.concatenate(expected))


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
def test_files_that_lie_in_memory_are_read_in_one_call():
    with os.fdopen(os.memfd_create("data"), "wb", buffering=0) as file:
        file.write(b"abcdefgh")
        out, stretches = np.zeros(9, np.uint8), np.array([(0, 4, 0, 3), (0, 0, 3, 5), (0, 6, 5, 9)])
        left = scattered._read_cached([file.fileno()] * 3, stretches, out)
    assert left == [[0, 6, 5, 9]]  # it goes past the end
    assert out[:5].tobytes() == b"efgab"


def test_a_stretch_outside_the_buffer_is_never_read(files):
    with pytest.raises(AssertionError, match="outside its buffer"):
        read(files, [(0, 0, 6, 12)])


def test_a_stretch_past_the_end_names_the_file(files):
    with pytest.raises(DataError, match="b is cut off"):
        read(files, [(1, 6, 0, 4)])
