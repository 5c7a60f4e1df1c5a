"""What is read from headers must be what HDF5 says."""

import struct
from contextlib import suppress

import h5py
import numpy as np
import pytest

from builders import hdf5
from demoreel.errors import DataError
from demoreel.formats.hdf5 import indexing
from demoreel.formats.hdf5.headers import Headers
from demoreel.storage.files import SourceFile


def indexed(path, monkeypatch=None):
    """With `monkeypatch`, by HDF5 alone."""
    if monkeypatch:
        with monkeypatch.context() as patch:
            patch.setattr(Headers, "group", lambda *_: None)
            return indexed(path)
    found = indexing.index_file(SourceFile.at(path))
    return found.parts, found.forms, found.paths, found.leaves.tolist(), found.chunks.tolist(), found.broken_links


def indexed_or_refused(path, monkeypatch=None):
    with suppress(DataError):
        return indexed(path, monkeypatch)


def varied(path, demos, track_times=False, **settings):
    with h5py.File(path, "w", **settings) as file:
        for number in range(demos):
            demo, steps = file.create_group(f"data/demo_{number}"), 1 + number % 7
            demo.create_dataset("actions", data=hdf5.vectors(steps, seed=number), track_times=track_times)
            demo["obs/widths"] = np.ones((steps, 2 + number % 3), ("<f4", ">f4", "<i4")[number % 5 % 3])
            demo["obs/é" if number == 9 else "obs/count"] = np.arange(steps)
            demo.create_dataset("gzip", data=hdf5.vectors(50 * steps), compression="gzip", shuffle=number % 2)
            demo.create_dataset("lzf", data=hdf5.vectors(steps), compression="lzf", maxshape=(None, 3))
            if number % 10 == 0:
                demo.create_dataset("tiles", data=np.ones((30 * steps, 700)), chunks=(1 + number % 3, 400))
            demo.create_dataset("growing", data=hdf5.vectors(steps), chunks=(2, 3), maxshape=(None, 3))
            demo["growing"].resize(steps + 5 * (number % 50 == 7), axis=0)  # some have rows that were never written
            demo.attrs["num_samples"] = steps
        file["data/demo_1"].attrs.update({"task": "wipe", "long": np.arange(900)})
        file["data/demo_2/actions"].attrs["names"] = ["x", "y", "z"]
        file["data/demo_3/soft"] = h5py.SoftLink("/data/demo_2/actions")
        file["data/demo_4/again"] = file["data/demo_0/obs"]
        file["data/demo_4"].create_group("nothing")
        file["data/demo_0/fps"], file["data/demo_4/fps"] = [10], [20]
        file["data/demo_0/image"] = np.full((2, 900), 5, np.uint8)
        file["data/demo_4/image"] = hdf5.zero_padded([hdf5.jpeg((9, 9, 9)).ljust(900, b"\0")] * 2)
        for name, storage in [("5", {}), ("6", {"chunks": (2, 3)}), ("7", {"compression": "gzip"})]:
            file.create_dataset(f"data/demo_{name}x/actions", (4, 3), "f4", **storage)  # never written
    return path


@pytest.mark.parametrize("settings", [{}, {"track_times": True}, {"libver": "latest"}, {"userblock_size": 512}])
def test_the_index_is_the_same_as_by_hdf5_alone(tmp_path, monkeypatch, settings):
    path = varied(tmp_path / "a.hdf5", 300, **settings)  # enough for a tree of two levels
    expected, described, describe = indexed(path, monkeypatch), [], indexing.describe_array
    monkeypatch.setattr(indexing, "describe_array", lambda *arguments: described.append(1) or describe(*arguments))
    assert indexed(path) == expected
    assert len(described) < 80 if settings.keys() <= {"track_times"} else len(described) > 900


def test_a_damaged_twin_is_left_to_hdf5(tmp_path, monkeypatch):
    path = hdf5.write(tmp_path / "a.hdf5", {f"demo_{n}/actions": np.ones((3, 2)) for n in range(3)})
    whole = path.read_bytes()
    with h5py.File(path) as file:
        header, offset = h5py.h5o.get_info(file["demo_2/actions"].id).addr, file["demo_2/actions"].id.get_offset()
    rows, address = header + 32, whole.index(offset.to_bytes(8, "little"), header)
    for at, value in [(rows, 4), (rows, 0), (address, len(whole)), (address + 8, 40), (address, 2**64 - 1)]:
        path.write_bytes(whole[:at] + value.to_bytes(8, "little") + whole[at + 8 :])
        assert indexed_or_refused(path) == indexed_or_refused(path, monkeypatch)


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}])
def test_a_twin_with_a_damaged_chunk_shape_is_left_to_hdf5(tmp_path, monkeypatch, storage):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        for number in range(2):
            file.create_dataset(f"demo_{number}/actions", data=np.ones((5, 3)), chunks=(5, 3), **storage)
    before, _, after = path.read_bytes().rpartition(struct.pack("<III", 5, 3, 8))
    for chunk in [(5, 259), (261, 3)]:
        path.write_bytes(before + struct.pack("<III", *chunk, 8) + after)
        assert indexed_or_refused(path) == indexed_or_refused(path, monkeypatch)


def test_a_tree_that_leads_back_into_itself_is_left_to_hdf5(tmp_path):
    path = hdf5.write(tmp_path / "a.hdf5", {"actions": np.ones((3, 2))})
    with h5py.File(path) as file:
        root = h5py.h5o.get_info(file["/"].id).addr
    content = bytearray(path.read_bytes())
    tree = content.index(b"TREE")
    content[tree + 5], content[tree + 32 : tree + 40] = 1, tree.to_bytes(8, "little")
    path.write_bytes(content)
    headers = Headers(SourceFile.at(path))
    assert headers.group(root, headers.peek(root)) is None


def test_an_attribute_whose_name_has_lost_its_end_is_left_to_hdf5(tmp_path):
    path = hdf5.write(tmp_path / "a.hdf5", {"actions": np.ones((3, 2))})
    with h5py.File(path, "a") as file:
        file.attrs["fps"], root = 3, h5py.h5o.get_info(file["/"].id).addr
    for name, expected in [(b"fps\0", [b"fps"]), (b"fps\1", None)]:
        path.write_bytes(path.read_bytes().replace(b"fps\0", name))
        headers = Headers(SourceFile.at(path))
        group = headers.group(root, headers.peek(root))
        assert (group and group.attributes) == expected
