"""A pack is complete or absent, whatever happens while it is written."""

import io
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest

import demoreel as dr
from builders import packs
from builders.packs import ArrayColumn, assert_same_dataset, frames
from demoreel.errors import Problem, TransientError
from demoreel.output import folder, progress
from demoreel.tools import pack as packing
from demoreel.tools.pack import PackJob

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and resource limits")


def write_source(path, first=0.0):
    with h5py.File(path, "w") as file:
        for episode in range(2):
            file[f"data/demo_{episode}/actions"] = np.full((3, 2), first + episode)
            file[f"data/demo_{episode}/obs/image"] = frames(3, 32, 32) + episode
    return path


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "demo.hdf5")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "pack"


def snapshot(path):
    return {file: (file.stat().st_mtime_ns, file.stat().st_ino) for file in path.rglob("*") if file.is_file()}


def contents(path):
    return {file.relative_to(path): file.read_bytes() for file in path.rglob("*.*") if file.name[0] != "."}


def script(code, *arguments):
    command = [sys.executable, "-c", "import os, sys, demoreel as dr\nsource, out = sys.argv[1:3]\n" + code]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=300)


def test_a_second_call_is_free(source, out, capsys, monkeypatch):
    dr.pack(source, out)
    before = snapshot(out)
    assert "to write" in capsys.readouterr().err
    monkeypatch.setattr(PackJob, "plan", lambda _: pytest.fail("planned"))
    monkeypatch.setattr(folder, "FileLock", lambda _: pytest.fail("locked, which a read-only pack forbids"))
    assert dr.pack(dr.open(source, format="hdf5"), out, quality=50) == out  # neither bears on the values
    assert (snapshot(out), capsys.readouterr().err) == (before, "")


def test_other_options_and_selections_are_noticed(source, out):
    def packed(data=source, **options):
        return dr.open(dr.pack(data, out, **options))

    original = packed()[0]["obs/image"][0]
    assert packed(size=(8, 8)).fields["obs/image"].shape == (8, 8, 3)
    assert "obs/image" not in packed(fields=["actions"]).fields
    assert [episode.id for episode in packed(dr.open(source).select([1, 0]))] == ["demo_1", "demo_0"]
    assert packed(dr.open(source, task="wave"))[0].task == "wave"
    assert np.array_equal(packed(dr.open(source, flip="vertical"))[0]["obs/image"][0], original[::-1])
    coarse = packed(frames="jpeg", quality=5)[0]["obs/image"][0]
    assert not np.array_equal(packed(frames="jpeg")[0]["obs/image"][0], coarse)
    assert len(list((out / "shards").iterdir())) == 4


def test_a_changed_source_is_noticed_even_through_a_dataset_opened_earlier(source, out):
    data, before = dr.open(source), source.stat()
    data[0]["actions"][:]
    earlier = dr.open(dr.pack(data, out))
    os.utime(write_source(source, first=7.0), ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(dr.DataError, match="has changed since"):
        dr.pack(data, out)
    assert dr.open(dr.pack(source, out, overwrite=True))[0]["actions"][0, 0] == 7
    with pytest.raises(dr.DataError, match="is missing"):
        earlier[0]["actions"][0]


def test_a_change_behind_a_link_is_noticed(tmp_path, out):
    (tmp_path / "data").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "data" / "videos").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data" / "loop").symlink_to(tmp_path / "data")
    (tmp_path / "data" / "broken").symlink_to(tmp_path / "nowhere")
    column = ArrayColumn(np.zeros(16))
    data = packs.dataset(tmp_path, {"x": column}, path=tmp_path / "data")
    for value in (1, 2):
        (tmp_path / "elsewhere" / "clip").write_bytes(bytes(value))
        column.values[:] = value
        assert dr.open(dr.pack(data, out))[0]["x"][0] == value


def test_a_source_that_changes_meanwhile_gives_no_pack(tmp_path, out):
    class Changing(ArrayColumn):
        def read(self, rows, out):
            (tmp_path / "source.bin").write_bytes(b"another recording")
            super().read(rows, out)

    with pytest.raises(dr.DataError, match="changed while it was being read"):
        dr.pack(packs.dataset(tmp_path, {"x": Changing(np.zeros(16))}), out)
    with pytest.raises(dr.DataError, match="unfinished pack"):
        dr.open(out)


@pytest.mark.parametrize("pattern", ["shards/00-*", "demoreel-pack.json"])
def test_a_damaged_pack_is_made_again(source, out, pattern):
    whole = contents(dr.pack(source, out))
    next(out.glob(pattern)).write_bytes(b"{")
    assert contents(dr.pack(source, out)) == whole


def test_a_fault_names_its_step_and_the_next_call_reads_only_the_rest(tmp_path, out, monkeypatch):
    monkeypatch.setattr(packing, "MIN_SHARD_BYTES", 7 * 8)
    monkeypatch.setattr("demoreel.output.parts._MAX_THREADS", 1)
    column = ArrayColumn(np.arange(16), faults=[14])
    data = packs.dataset(tmp_path, {"x": column})
    with pytest.raises(dr.DataError, match="'x' of episode run_3, step 1: row 14 is torn"):
        dr.pack(data, out)
    with pytest.raises(dr.DataError, match=r"unfinished pack.*it continues"):
        dr.open(out)
    column.faults, column.rows_read = [], []
    dr.pack(data, out)
    assert column.rows_read == [13, 14, 15]
    assert_same_dataset(dr.open(out), data)


def test_a_disk_error_in_a_partial_source_is_not_stored_as_a_hole(tmp_path, out):
    class Offline(ArrayColumn):
        def read(self, rows, out):
            raise TransientError("the share is gone")

    with pytest.raises(dr.DataError, match="the share is gone"):
        dr.pack(packs.dataset(tmp_path, {"x": Offline(np.zeros(16))}, missing=[Problem("a video")]), out)


KILLED_AT_EACH_POINT = """
import itertools, shutil, signal
data = dr.open(source)
dr.pack(data, out + "-other", size=(8, 8))
for point in itertools.count():
    target = f"{out}-killed/{point}"
    if sys.argv[3] == "replacing":
        shutil.copytree(out + "-other", target)
    if os.fork() == 0:
        events = itertools.count()
        def kill(event, arguments):
            changes_a_file = event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
            if changes_a_file and str(arguments[0]).startswith(target) and next(events) == point:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill)
        dr.pack(data, target)
        os._exit(0)
    status = os.wait()[1]
    if not os.WIFSIGNALED(status):
        sys.exit(status != 0)
"""


@posix_only
@pytest.mark.parametrize("start", ["fresh", "replacing"])
def test_killed_at_any_point_it_leaves_a_whole_pack_or_none_and_continues(source, out, tmp_path, start):
    done = script(KILLED_AT_EACH_POINT, source, out, start)
    assert done.returncode == 0, done.stderr
    whole, refused = contents(dr.pack(source, out)), 0
    manifests = [(one / "demoreel-pack.json").read_bytes() for one in (out, tmp_path / "pack-other")]
    for target in (tmp_path / "pack-killed").iterdir():
        try:
            dr.open(target, checksums=True)
        except dr.DataError as error:
            assert start == "fresh"
            refused += "unfinished pack" in str(error)
        else:
            assert (target / "demoreel-pack.json").read_bytes() in manifests
        assert contents(dr.pack(source, target)) == whole
    assert refused > 10 or start == "replacing"


EIGHT_RANKS = """
import multiprocessing
context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
dr.pack, dr.open(source)
def rank():
    data = dr.open(source)
    barrier.wait()
    assert dr.open(dr.pack(data, out), checksums=True)[1]["actions"][0, 0] == 1
ranks = [context.Process(target=rank) for _ in range(8)]
[one.start() for one in ranks], [one.join() for one in ranks]
sys.exit(any(one.exitcode for one in ranks))
"""


@posix_only
def test_eight_ranks_at_once_write_one_pack(source, out):
    done = script(EIGHT_RANKS, source, out)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("to write") == 1
    assert_same_dataset(dr.open(out), dr.open(source))


@posix_only
def test_running_out_of_disk_says_so_and_can_be_continued(source, out):
    limit = "import resource; data = dr.open(source); resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))\n"
    done = script(limit + "dr.pack(data, out)", source, out)
    assert "Make room and run the same call again" in done.stderr.splitlines()[-1]
    assert not list(out.rglob("*.part"))
    with pytest.raises(dr.DataError, match="unfinished pack"):
        dr.open(out)
    assert_same_dataset(dr.open(dr.pack(source, out)), dr.open(source))


def test_too_little_disk_is_refused_before_the_old_pack_is_touched(source, out, monkeypatch):
    before = contents(dr.pack(source, out))
    usage = shutil.disk_usage(out)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=r"needs about 4\.5\d? MB of disk, and 100 kB is free"):
        dr.pack(source, out, size=(500, 500))
    assert contents(out) == before


@pytest.mark.parametrize("encoding", ["raw", "jpeg"])
def test_the_estimate_is_near_the_size(source, out, capsys, encoding):
    size = sum(map(len, contents(dr.pack(source, out, size=(700, 700), frames=encoding)).values()))
    number, unit = capsys.readouterr().err.split("about ")[1].split()[:2]
    assert float(number) * {"kB": 1e3, "MB": 1e6}[unit] == pytest.approx(size, rel=0.15)


def test_what_it_did_not_make_is_never_replaced(source, out, tmp_path):
    (out / "shards").mkdir(parents=True)
    (out / "manifest.json").write_text("mine")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    before = snapshot(tmp_path)
    for target in (out, tmp_path / "file", tmp_path / "link"):
        with pytest.raises(FileExistsError, match="did not make it"):
            dr.pack(source, target)
    assert snapshot(tmp_path) == before


def test_a_newer_pack_is_not_replaced(source, out):
    out.mkdir()
    (out / "demoreel-pack.json").write_text('{"version": 2}')
    with pytest.raises(FileExistsError, match="format version 2"):
        dr.pack(source, out)


def test_the_users_files_in_a_pack_outlive_its_replacement(source, out):
    out.mkdir()
    dr.pack(source, out)
    mine = [out / "README.md", out / "shards" / "mine.arrow"]
    for file in mine:
        file.write_text("mine")
    dr.pack(source, out, size=(8, 8))
    assert [file.read_text() for file in mine] == ["mine", "mine"]


def test_the_source_is_never_written_to(source, out, tmp_path):
    dr.pack(source, out)
    (tmp_path / "alias").symlink_to(out)
    before = snapshot(tmp_path)
    for target in (out, out / "inner", tmp_path / "alias" / "inner", tmp_path):
        with pytest.raises(dr.DataError, match="the source"):
            dr.pack(out, target, size=(8, 8))
    assert snapshot(tmp_path) == before


def test_a_long_episode_is_not_held_in_memory(tmp_path, out, monkeypatch):
    monkeypatch.setattr(packing, "MIN_SHARD_BYTES", 1 << 30)
    values = np.broadcast_to(frames(1, 128, 128), (1000, 128, 128, 3))
    data = packs.dataset(tmp_path, {"camera": ArrayColumn(values, [1000], "image")}, [1000])
    monkeypatch.setattr("demoreel.output.parts._MAX_THREADS", 1)
    tracemalloc.start()
    try:
        dr.pack(data, out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes / 3


def test_a_shard_can_be_written_from_its_pickle_alone(source, out, tmp_path, monkeypatch):
    parts, write_parts = [], folder.write_parts
    monkeypatch.setattr(folder, "write_parts", lambda *given: parts.extend(given[0]) or write_parts(*given))
    dr.pack(source, out, size=(8, 8), frames="jpeg")
    assert len(parts) == 4
    for part in pickle.loads(pickle.dumps(parts)):
        with (tmp_path / "alone").open("w+b") as file:
            part.write(file, lambda amount: None)
        assert (tmp_path / "alone").read_bytes() == (out / part.name).read_bytes()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_progress_reaches_the_end_and_can_be_turned_off(source, tmp_path, monkeypatch, stream):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream())
    dr.pack(source, tmp_path / "quiet", progress=False)
    assert sys.stderr.getvalue() == ""
    dr.pack(source, tmp_path / "pack\x07")
    assert all(part in sys.stderr.getvalue() for part in ("pack\\x07", "Packing", "100%"))
