import errno
import mmap
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from demoreel import DataError
from demoreel.storage import cache as caching
from demoreel.storage.cache import Cache, Draft, Pieces, also_depend_on, cached_datasets
from demoreel.storage.cache_settings import cache_folder
from demoreel.storage.files import SourceFile

VALUES = np.arange(60, dtype=np.float32).reshape(20, 3)


class Builder:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return Draft({"ids": ("a", "b")}, {"values": Pieces(VALUES.shape, VALUES.dtype, np.split(VALUES, [7, 7]))})


@pytest.fixture
def load(cache, tmp_path):
    """Loads one entry, checks its values, and says how often it has been built so far."""
    build = Builder()

    def load(depends_on=1):
        entry = Cache(tmp_path).load("index", depends_on, build)
        assert entry.meta == {"ids": ["a", "b"]}
        np.testing.assert_array_equal(entry.arrays["values"], VALUES, strict=True)
        return build.calls

    return load


def test_an_entry_is_built_once_until_what_it_depends_on_changes(load, cache, tmp_path):
    assert [load(), load(), load(2), load(2)] == [1, 1, 2, 2]
    assert len(list(cache.glob("*/*.entry"))) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "array",
    [
        np.array(3.5),
        np.empty((0, 4), np.int16),
        np.empty((4, 0), np.int16),
        np.array([True, False]),
        np.arange(12, dtype=">i4").reshape(3, 4).T,
        np.array(["a", "\u00e9\u00e9"]),
        np.array([(1, (2, 3))], [("offset", "<i8"), ("size", "<u2", (2,))]),
        np.array([(1, (2, 3))], np.dtype([("flag", "u1"), ("span", [("start", "<i8"), ("stop", "<i8")])], align=True)),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_arrays_come_back_as_they_went_in(cache, tmp_path, array):
    draft = Draft({"text": "caf\udce9"}, {"odd": np.ones(3, np.uint8), "array": array})
    entry = Cache(tmp_path).store("index", 1, lambda: draft).load()
    np.testing.assert_array_equal(entry.arrays["array"], array, strict=True)
    assert entry.meta == draft.meta


def test_a_shape_may_hold_numpy_integers(cache, tmp_path):
    pieces = Pieces((np.int64(20), 3), VALUES.dtype, [VALUES])
    assert Cache(tmp_path).store("index", 1, lambda: Draft({}, {"a": pieces})).load().arrays["a"].shape == (20, 3)


@pytest.mark.parametrize("blocks", [[VALUES[:5]], [VALUES, VALUES], [VALUES[:, :1]]], ids=["few", "many", "narrow"])
def test_blocks_that_do_not_fill_their_array_are_never_served(cache, tmp_path, blocks):
    draft = Draft({}, {"values": Pieces(VALUES.shape, VALUES.dtype, blocks)})
    with pytest.raises(AssertionError):
        draft.in_memory()
    with pytest.raises(AssertionError):
        Cache(tmp_path).load("index", 1, lambda: draft)
    assert not [*cache.glob("*/*.entry"), *cache.glob("*/*.part")]


def test_damage_anywhere_in_an_entry_is_repaired(load, cache):
    load()
    (entry,) = cache.glob("*/*.entry")
    whole = entry.read_bytes()
    places = [*range(0, len(whole) - 20, 11), *range(len(whole) - 20, len(whole))]
    flipped = [whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :] for place in places]
    cut = [whole[:size] for size in (0, 5, 100, len(whole) - 1)]
    for builds, damaged in enumerate([*flipped, *cut, whole + b"\0", bytes(len(whole))], 2):
        entry.write_bytes(damaged)
        assert load() == builds
        assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_made_costs_only_time(load, cache, monkeypatch):
    (cache / "file").touch()  # stops root too, as permissions would not
    monkeypatch.setenv("DEMOREEL_CACHE", str(cache / "file" / "below"))
    assert [load(), load()] == [1, 2]
    assert not list(cached_datasets())


def test_a_user_without_a_home_can_load(load, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEMOREEL_CACHE", "~no-such-user/cache")
    assert load() == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".entry", ".lock", ".part"])
def test_a_folder_in_the_place_of_a_file_costs_only_time(load, cache, suffix):
    load()
    (entry,) = cache.glob("*/*.entry")
    entry.with_suffix(suffix).unlink(missing_ok=True)
    entry.with_suffix(suffix).mkdir()
    assert load(2) > 1


def test_a_full_disk_leaves_nothing_behind(load, cache, monkeypatch):
    def fill_up(draft, out, fingerprint):
        out.write(draft.arrays["values"].joined().tobytes())
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Draft, "write", fill_up)
    load()
    assert not [*cache.glob("*/*.entry"), *cache.glob("*/*.part")]


def test_bad_data_is_reported_and_not_remembered(load, tmp_path):
    def refuse():
        raise DataError("bad data")

    with pytest.raises(DataError, match="bad data"):
        Cache(tmp_path).load("index", 1, refuse)
    assert load() == 1


def test_a_source_rewritten_with_its_size_and_time_restored_is_noticed(load, tmp_path):
    source = tmp_path / "source"
    source.write_bytes(b"old")
    before = SourceFile.at(source)
    assert load(before) == 1
    while SourceFile.at(source) == before:  # until the file system's clock ticks
        source.write_bytes(b"new")
        os.utime(source, ns=(before.modified_ns, before.modified_ns))
    assert load(SourceFile.at(source)) == 2


def test_files_that_only_building_revealed_are_watched_too(cache, tmp_path):
    linked = tmp_path / "linked"

    def build():
        meta = {"text": linked.read_text()}
        also_depend_on(meta, [SourceFile.at(linked)])
        return Draft(meta)

    for text in ("old", "newer"):
        linked.write_text(text)
        assert Cache(tmp_path).load("index", 1, build).meta["text"] == text
    assert Cache(tmp_path).load("index", 1, pytest.fail).meta["text"] == "newer"


def test_of_many_loaders_one_builds(load):
    together = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: (together.wait(), load())[1], range(4))) == [1] * 4


@pytest.mark.parametrize("extra_bytes", [-4096, 0])
def test_entries_past_the_stated_size_are_mapped_and_outlive_the_cache(cache, tmp_path, monkeypatch, extra_bytes):
    monkeypatch.setattr(caching, "MAPPED_PAST_BYTES", 3 << 20)  # several blocks of the checksum
    values = np.arange((caching.MAPPED_PAST_BYTES + extra_bytes) // 8)
    loaded = memory = Cache(tmp_path).load("index", 1, lambda: Draft({}, {"values": values})).arrays["values"]
    while getattr(memory, "base", None) is not None:
        memory = memory.base
    assert isinstance(getattr(memory, "obj", memory), mmap.mmap) == (extra_bytes == 0)
    shutil.rmtree(cache)
    np.testing.assert_array_equal(loaded, values)


def test_only_what_demoreel_wrote_is_listed_and_cleared(load, cache, tmp_path):
    load()
    (cached,) = cached_datasets()
    assert (cached.source, cache_folder()) == (str(tmp_path), cache)
    assert cached.size > VALUES.nbytes
    (cache / "dataset-mine").mkdir()
    foreign = [cache / "dataset-mine" / "source", cached.folder / "notes.txt"]
    for file in foreign:
        file.write_text("keep")
    for dataset in cached_datasets():
        dataset.clear()
    assert sorted(file for file in cache.rglob("*") if file.is_file()) == sorted(foreign)
    assert load() == 2


def test_a_large_entry_is_read_through_only_once_it_has_been_touched(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "MAPPED_PAST_BYTES", 1000)
    checked, crc32 = [], caching.zlib.crc32

    def load():
        checked.clear()
        entry = Cache(tmp_path).load("index", 1, lambda: Draft({}, {"values": np.arange(1000)}))
        np.testing.assert_array_equal(entry.arrays["values"], np.arange(1000))
        return bool(checked)

    monkeypatch.setattr(caching.zlib, "crc32", lambda *arguments: checked.append(1) or crc32(*arguments))
    assert (load(), load()) == (True, False)
    (path,) = cache.glob("*/*.entry")
    os.utime(path, (5, 5))
    assert (load(), load()) == (True, False)
    with path.open("r+b") as file:
        file.write(b"damage")
    assert (load(), load()) == (True, False)
    next(cached_datasets()).clear()
    assert not path.parent.exists()
