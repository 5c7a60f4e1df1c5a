"""A disk or network that fails for a moment leaves no mark in the cache."""

import ast
import errno
import os
from pathlib import Path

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
    patch.setattr("demoreel.storage.scattered._read_cached", lambda _, stretches, out: stretches.tolist())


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


def test_a_local_file_that_fails_is_left_out_and_reported_until_it_reads(tmp_path):
    for number in range(2):
        hdf5.aloha(tmp_path / f"episode_{number}.hdf5", steps=4)
    with pytest.MonkeyPatch.context() as patch:
        fail_on(patch, "_1.hdf5")
        with pytest.warns(dr.DataWarning, match="_1.hdf5 cannot be read"):
            assert len(dr.open(tmp_path)) == 1
        assert "unreadable-file" in [finding.code for finding in dr.check(tmp_path).findings]
    assert len(dr.open(tmp_path)) == 2


def test_no_reader_swallows_every_data_error():
    """That would take an outage for damage. Readers catch DamageError."""
    swallowing = set()
    for file in Path(dr.__file__).with_name("formats").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            handles = isinstance(node, ast.ExceptHandler) and not isinstance(node.body[-1], ast.Raise)
            suppresses = isinstance(node, ast.Call) and ast.unparse(node.func) == "suppress"
            caught = ast.walk(node.type) if handles else node.args if suppresses else ()
            if {getattr(name, "id", "") for name in caught} & {"DataError", "TransientError"}:
                swallowing.add(file.name)
    # The first rereads a file of the cache, the second only words a hint, and the third is a writer.
    assert swallowing <= {"large_chunks.py", "detection.py", "recording.py"}
