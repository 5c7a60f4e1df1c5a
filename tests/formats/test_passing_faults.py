"""A disk or network that fails for a moment leaves no mark in the cache."""

import errno
import os

import pyarrow as pa
import pytest

import demoreel as dr
from builders import hdf5
from builders.lerobot import CAMERA, Built
from demoreel.dataset.view import view_of
from demoreel.storage.open_files import OpenFile


def fail(*_):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def fail_on(patch, suffix):
    read, open_table = OpenFile._read_some, pa.input_stream
    patch.setattr(OpenFile, "_read_some", lambda file, *at: (fail if file.path.endswith(suffix) else read)(file, *at))
    patch.setattr(pa, "input_stream", lambda path, **how: fail() if path.endswith(suffix) else open_table(path, **how))
    patch.setattr("demoreel.storage.batched_reads._take_queue", lambda: None)


@pytest.mark.parametrize("suffix", ["000001.parquet", "000001.mp4", "episodes.jsonl", "tasks.jsonl"])
def test_in_a_first_open(tmp_path, suffix):
    Built(tmp_path, version="v2.1")
    with pytest.MonkeyPatch.context() as patch:
        fail_on(patch, suffix)
        with pytest.raises(dr.DataError, match=f"{suffix} cannot be read"):
            dr.open(tmp_path)
    data = dr.open(tmp_path)
    assert (len(data), data[1].task, len(data[1][CAMERA][:]), view_of(data).source.missing) == (3, "place", 4, [])


@pytest.mark.parametrize("suffix", ["000001.parquet", "_1.hdf5"])
def test_in_the_first_use_of_a_field(tmp_path, suffix):
    if suffix.endswith("hdf5"):
        for number in range(2):
            hdf5.aloha(tmp_path / f"episode_{number}.hdf5", steps=4)
    else:
        Built(tmp_path, version="v2.1", camera=False)
    data = dr.open(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        fail_on(patch, suffix)
        with pytest.raises(dr.DataError, match=f"{suffix} cannot be read"):
            data[1]["action"][:]
    assert len(dr.open(tmp_path)[1]["action"][:]) == 4
