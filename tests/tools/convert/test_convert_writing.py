"""A conversion is verified or absent, and destroys nothing, whatever happens while it is written."""

import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import demoreel as dr
from builders import hdf5, packs
from builders.packs import ArrayColumn, frames
from demoreel.formats.hdf5 import writer as hdf5_writer
from demoreel.formats.rlds import writer as rlds_writer
from demoreel.output import progress
from demoreel.storage.cache import cached_datasets

both = pytest.mark.parametrize("to", ["rlds", "hdf5"])


@pytest.fixture
def source(tmp_path):
    return hdf5.robomimic(tmp_path / "in" / "demo.hdf5")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "made").mkdir()
    return tmp_path / "made" / "out"


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(hdf5_writer, "_LEAST_FILLER_BYTES", 1)
    monkeypatch.setattr(rlds_writer, "_LEAST_SHARD_BYTES", 1)
    monkeypatch.setattr("demoreel.output.parts._MAX_THREADS", 1)


def snapshot(path):
    return {file: (file.stat().st_mtime_ns, file.is_file() and file.read_bytes()) for file in path.rglob("*")}


@both
def test_only_the_output_remains(source, out, to, cache):
    dr.convert(source, out, to)
    assert list(out.parent.iterdir()) == [out]
    assert not list(out.glob(".*"))
    assert {cached.source for cached in cached_datasets()} == {str(source), str(out)}


@both
def test_a_dry_run_writes_nothing_and_tells_the_size(tmp_path, out, to):
    data = packs.dataset(tmp_path, {"camera": ArrayColumn(frames(16, 96, 96), kind="image")})
    expected = dr.convert(data, out, to, dry_run=True).expected_bytes
    assert not list(out.parent.iterdir())
    dr.convert(data, out, to)
    assert expected == pytest.approx(sum(file.stat().st_size for file in [out, *out.glob("*record*")][-1:]), rel=0.2)


@both
def test_a_second_call_writes_nothing(source, out, to):
    first, before = dr.convert(source, out, to), snapshot(out.parent)
    assert dr.convert(source, out, to) == first
    assert dr.convert(source, out, to, compare_all=True).psnr.keys() == first.psnr.keys()
    assert snapshot(out.parent) == before


@both
def test_another_output_is_replaced_only_on_request(source, out, to):
    dr.convert(source, out, to)
    before = snapshot(out.parent)
    for data, options in [
        (dr.open(source)[:2], {}),
        (source, {"size": (4, 4)}),
        (source, {"mapping": {"actions": "a"}}),
    ]:
        with pytest.raises(FileExistsError, match="ask to overwrite"):
            dr.convert(data, out, to, **options)
    assert snapshot(out.parent) == before
    assert len(dr.open(dr.convert(dr.open(source)[:2], out, to, overwrite=True))) == 2
    assert list(out.parent.iterdir()) == [out]


@both
def test_a_changed_source_or_output_is_noticed(source, out, to):
    dr.convert(source, out, to)
    hdf5.robomimic(source, lengths=(2, 2))
    with pytest.raises(FileExistsError):
        dr.convert(source, out, to)
    dr.convert(source, out, to, overwrite=True)
    os.truncate(next(out.glob("*record*"), out), 100)
    with pytest.raises(FileExistsError):
        dr.convert(source, out, to)


@both
def test_a_failed_overwrite_keeps_the_old_output(source, tmp_path, out, to):
    dr.convert(source, out, to)
    with pytest.raises(dr.DataError, match="torn"):
        dr.convert(packs.dataset(tmp_path, {"x": ArrayColumn(np.arange(16), faults=[8])}), out, to, overwrite=True)
    assert len(dr.open(out)) == 3


def test_other_files_are_never_replaced(source, out):
    dr.convert(source, out, "rlds")
    (out / "notes.txt").write_text("mine")
    for path, to in [(out, "rlds"), (out / "notes.txt", "rlds"), (out / "notes.txt", "hdf5")]:
        with pytest.raises(FileExistsError, match="never replaced"):
            dr.convert(source, path, to, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"


@both
def test_an_empty_folder_may_be_given(source, out, to):
    out.mkdir()
    assert dr.convert(source, out, to).path == (out / "data.hdf5" if to == "hdf5" else out)
    assert len(dr.open(out)) == 3


@both
def test_the_source_is_never_the_output(source, tmp_path, to):
    (tmp_path / "link").symlink_to(source)
    before = snapshot(source.parent)
    for data, out in [(source, source), (source, tmp_path / "link"), (source.parent, source.parent / "new")]:
        with pytest.raises(dr.DataError, match="in the source"):
            dr.convert(data, out, to, overwrite=True)
    assert snapshot(source.parent) == before


@both
def test_a_fault_names_its_step_and_the_next_call_writes_only_the_rest(tmp_path, out, to, small_parts, capsys):
    column = ArrayColumn(np.arange(16 * 99).reshape(16, 99), faults=[8])
    data = packs.dataset(tmp_path, {"x": column})
    with pytest.raises(dr.DataError, match="'x' of episode run_2, step 2: row 8 is torn"):
        dr.convert(data, out, to)
    assert not out.exists()
    column.faults, column.rows_read = [], []
    dr.convert(data, out, to)
    # Row 5 is the second episode, which the sample for the expected size reads too.
    assert (column.rows_read.count(5), column.rows_read.count(8)) == (1 + (to == "rlds"), 2)
    assert list(out.parent.iterdir()) == [out]


@both
@pytest.mark.parametrize("moment", ["base.Request.rows", "job.verify"])
def test_a_killed_conversion_does_not_open_and_is_continued(source, out, to, moment):
    code = f"""
import os, sys, threading, demoreel as dr
from demoreel.formats.writing import base
from demoreel.tools import convert as job
original = {moment}
def dying(*given):
    if len(given) != 3 or (given[2] == 1 and threading.current_thread() is not threading.main_thread()):
        os._exit(9)
    return original(*given)
{moment} = dying
dr.convert(*sys.argv[1:])
"""
    before = snapshot(source.parent)
    assert subprocess.run([sys.executable, "-c", code, source, out, to], capture_output=True).returncode == 9
    assert not out.exists()
    with pytest.raises(dr.DataError):
        dr.open(out.parent)
    assert len(dr.open(dr.convert(source, out, to))) == 3
    assert (list(out.parent.iterdir()), snapshot(source.parent)) == ([out], before)


@both
def test_many_callers_get_one_output(source, out, to):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: dr.convert(source, out, to), range(3)))
    assert results[0] == results[1] == results[2]
    assert list(out.parent.iterdir()) == [out]


def test_wrong_numbers_are_caught(source, out, monkeypatch):
    encode = rlds_writer.encode_rows
    wrong = lambda feature, rows: encode(feature, np.nextafter(rows, 9) if rows.dtype == "f4" else rows)  # noqa: E731
    monkeypatch.setattr(rlds_writer, "encode_rows", wrong)
    with pytest.raises(dr.DataError, match=r"(?s)did not read back.*action, episode demo_0, step 0"):
        dr.convert(source, out, "rlds")
    assert not list(out.parent.iterdir())


def test_arrays_that_were_not_filled_are_caught(source, out, monkeypatch):
    filling = hdf5_writer.open_for_filling
    monkeypatch.setattr(hdf5_writer, "open_for_filling", lambda _: filling(out.parent / "elsewhere"))
    (out.parent / "elsewhere").touch()
    with pytest.raises(dr.DataError, match="did not read back"):
        dr.convert(source, out, "hdf5")


@pytest.mark.parametrize("fault", [lambda frame: frame[..., ::-1], lambda frame: frame[::-1], np.zeros_like])
def test_wrong_frames_are_caught(tmp_path, out, monkeypatch, fault):
    encode = rlds_writer.encode_jpeg
    monkeypatch.setattr(rlds_writer, "encode_jpeg", lambda frame, quality: encode(fault(frame), quality))
    with pytest.raises(dr.DataError, match=r"(?s)did not read back.*PSNR"):
        dr.convert(packs.dataset(tmp_path, {"camera": ArrayColumn(frames(16, 32, 32), kind="image")}), out, "rlds")


def test_noise_that_a_codec_smooths_is_no_fault_but_shows_in_the_psnr(tmp_path, out):
    data = packs.dataset(tmp_path, {"camera": ArrayColumn(hdf5.frames(16, shape=(32, 32, 3)), kind="image")})
    assert dr.convert(data, out, "rlds").psnr["camera"] < 20


def test_a_source_that_changes_meanwhile_gives_no_output(tmp_path, out):
    class Changing(ArrayColumn):
        def read(self, rows, out):
            (tmp_path / "source.bin").write_bytes(b"another recording")
            super().read(rows, out)

    with pytest.raises(dr.DataError, match="changed while it was being read"):
        dr.convert(packs.dataset(tmp_path, {"x": Changing(np.zeros(16))}), out, "hdf5")
    assert not out.exists()


@both
def test_memory_is_flat_and_progress_is_shown(tmp_path, to, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.05)
    monkeypatch.setattr("demoreel.output.parts._MAX_THREADS", 1)
    monkeypatch.setattr("demoreel.tools.diff.usable_cores", lambda: 1)

    def peak(episodes):
        lengths = [50] * episodes
        values = np.broadcast_to(frames(1, 128, 128), (sum(lengths), 128, 128, 3))
        camera = ArrayColumn(values, lengths, "image")
        camera.read = lambda rows, out: np.copyto(out, values[rows])  # which keeps no list of the rows read
        data = packs.dataset(tmp_path, {"camera": camera}, lengths, meta=lambda _: {})
        tracemalloc.start()
        try:
            dr.convert(data, tmp_path / "out", to, overwrite=True)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # imports
    # Python now and then grows its own table of interned strings by megabytes, but not in two runs in a row.
    limit = 1.2 * peak(10)
    assert peak(100) < limit or peak(101) < limit
    assert "Converting: " in capsys.readouterr().err
