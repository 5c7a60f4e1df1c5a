"""Work and memory stay in proportion to the data, however it is stored."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import demoreel as dr
from builders import hdf5, rlds, zarr
from demoreel.dataset.view import view_of
from demoreel.formats import large_chunks
from demoreel.formats.hdf5 import columns, rows
from demoreel.formats.zarr import arrays
from demoreel.tools import diff
from demoreel.tools import pack as packing
from demoreel.tools.stats import compute

STEPS = 48
FRAMES = hdf5.frames(STEPS, shape=(32, 48, 3))


def in_hdf5(chunk, compression):
    def write(folder, count):
        path = hdf5.write(folder / "one.h5", {"action": hdf5.vectors(STEPS)})
        with hdf5.h5py.File(path, "a") as file:
            for key in ("camera", "features"):
                values = FRAMES // 16 if key == "camera" else FRAMES.astype(np.int16) // 16
                file.create_dataset(key, data=values, chunks=chunk, compression=compression)
        if compression == "gzip":
            count(rows, "_inflate")
        else:
            count(rows, "_file_of")  # HDF5 unpacks the chunk each time that the file is opened
        return path, 32 // chunk[1]

    return write


def in_zarr(folder, count):
    values = {"action": hdf5.vectors(STEPS), "camera": FRAMES // 16, "features": FRAMES.astype(np.int16) // 16}
    path = zarr.write_buffer(folder / "one.zarr", values, [STEPS], chunk=STEPS, codec={"id": "zlib"})
    count(arrays, "decode")
    return path, 1


STORES = {
    "gzip": in_hdf5(FRAMES.shape, "gzip"),
    "gzip tiles": in_hdf5((STEPS, 16, 48, 3), "gzip"),
    "lzf": in_hdf5(FRAMES.shape, "lzf"),
    "zarr": in_zarr,
}
# Each scan, and how often it goes through the fields that are stored as one chunk.
SCANS = {
    "pack": (lambda data, out: dr.pack(data, out, frames="raw", progress=False), 2),
    "check": (lambda data, out: dr.check(data, deep=True), 2),
    "stats": (lambda data, out: dr.stats(data, ["camera"], images=True), 1),
    "blocks": (lambda data, out: list(compute._ReadableRows(view_of(data), "features").blocks()), 1),
    "convert": (lambda data, out: dr.convert(data, out.with_suffix(".hdf5"), "hdf5", progress=False), 4),  # it verifies
}


@pytest.mark.parametrize("scan", SCANS)
@pytest.mark.parametrize("store", STORES)
def test_a_scan_unpacks_a_large_chunk_once(tmp_path, monkeypatch, store, scan):
    calls = []

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: calls.append(name) or real(*given))

    block = 8 * FRAMES[0].nbytes
    for module in (columns, arrays):
        monkeypatch.setattr(module, "LARGE_CHUNK_BYTES", block)
    for module in (columns, compute, diff):
        monkeypatch.setattr(module, "_BLOCK_BYTES", block)
    monkeypatch.setattr(packing, "MIN_SHARD_BYTES", block)
    path, tiles = STORES[store](tmp_path, count)
    data = dr.open(path)
    data[0]["action"][0]
    calls.clear()
    run, passes = SCANS[scan]
    run(data, tmp_path / "out")
    verified = 3 if (store, scan) == ("zarr", "check") else 0  # the checksums of its arrays are a pass of their own
    assert 0 < len(calls) <= passes * tiles + verified
    assert_array_equal(data[0]["camera"][[40, 3, 3, 47, 9]], FRAMES[[40, 3, 3, 47, 9]] // 16)


def test_a_chunk_is_kept_only_until_all_its_rows_are_read():
    shared = large_chunks.LargeChunks()
    assert shared.share("first", lambda: 1, np.array([2]), 3)() == 1
    assert shared.share("first", lambda: 2, np.array([0, 1]), 3)() == 1
    assert "first" not in shared


def test_opening_frames_that_are_plain_tensors_takes_about_a_record_of_memory(tmp_path):
    frame, steps = hdf5.frames(1, shape=(64, 64, 3))[0], 400
    pixels = rlds.delimited(3, rlds.delimited(1, b"".join(map(rlds.varint, frame.ravel().tolist())) * steps))
    camera = rlds.delimited(1, rlds.delimited(1, rlds.delimited(1, b"steps/camera") + rlds.delimited(2, pixels)))
    record = rlds.example({"steps/action": np.zeros(steps, np.float32)}) + camera
    features = {"action": rlds.tensor("float32", 1), "camera": rlds.tensor("uint8", *frame.shape)}
    rlds.write(tmp_path / "large", features, {"train": [record]})
    dr.open(rlds.write_toy(tmp_path / "small")[0].parent)  # so that imports are not counted
    tracemalloc.start()
    try:
        data = dr.open(tmp_path / "large")
        assert tracemalloc.get_traced_memory()[1] < 1.5 * len(record)
    finally:
        tracemalloc.stop()
    assert_array_equal(data[0]["camera"][[0, 14, 15, 399]], [frame] * 4)
