"""What is damaged or absent is reported, and never filled in."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import demoreel as dr
from builders import hdf5
from demoreel.dataset.view import view_of

CAMERA = "obs/agentview_image"


@pytest.fixture
def path(tmp_path):
    return hdf5.robomimic(tmp_path / "d.hdf5", [4, 6, 5])


def open_partial(path, problem):
    with pytest.warns(dr.DataWarning, match=problem) as caught:
        data = dr.open(path)
    assert len(caught) == 1
    return data


DAMAGE = {
    "cut off": lambda data: data[: len(data) // 2],
    "is empty": lambda data: b"",
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "not an HDF5 file": lambda data: b"<html>Not Found</html>",
    "is damaged": lambda data: data.replace(b"SNOD", b"????"),
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_bad_file_is_refused_alone_and_reported_in_a_folder(tmp_path, problem):
    bad = hdf5.aloha(tmp_path / "episode_0.hdf5")
    bad.write_bytes(DAMAGE[problem](bad.read_bytes()))
    with pytest.raises(dr.DataError, match=f"episode_0.hdf5 .*{problem}"):
        dr.open(bad)
    hdf5.aloha(tmp_path / "episode_1.hdf5", seed=1)
    data = open_partial(tmp_path, f"episode_0.hdf5 .*{problem}")
    assert [episode.id for episode in data] == ["episode_1"]
    assert_array_equal(data[0]["action"][:], hdf5.vectors(5, 14, 1))


def test_a_link_to_a_file_that_is_gone_is_reported(tmp_path):
    (tmp_path / "episode_0.hdf5").symlink_to(tmp_path / "gone")
    hdf5.aloha(tmp_path / "episode_1.hdf5")
    assert len(open_partial(tmp_path, "episode_0.hdf5 is missing")) == 1


def test_a_file_with_no_steps_is_refused(tmp_path):
    for name, arrays in {"bare": {}, "scalars": {"gain": 2.0}, "no rows": {"action": np.zeros((0, 3))}}.items():
        with pytest.raises(dr.DataError, match="no episode with readable steps"):
            dr.open(hdf5.write(tmp_path / f"{name}.h5", arrays))


@pytest.mark.parametrize(
    ("replacement", "problem", "readable"),
    [
        (None, "demo_1 lacks 'obs/state'", 0),
        (hdf5.vectors(6, 3, 1)[:4], "has 4 rows for 6 steps", 4),
        (hdf5.vectors(12), "has 12 rows for 6 steps", 0),
        (hdf5.vectors(6, 5), r"has steps of numbers \(5,\)", 0),
        (1.5, "has steps of numbers", 0),
    ],
)
def test_an_episode_that_falls_short_of_a_field(path, replacement, problem, readable):
    with h5py.File(path, "r+") as file:
        del file["data/demo_1/obs/state"]
        if replacement is not None:
            file["data/demo_1/obs/state"] = replacement
    data = open_partial(path, problem)
    assert_array_equal(data[2]["obs/state"][:], hdf5.vectors(5, 3, 2))
    assert_array_equal(data[1]["obs/state"][:readable], hdf5.vectors(6, 3, 1)[:readable])
    with pytest.raises(dr.DataError, match=f"episode demo_1, step {readable}: .*{problem}"):
        data[1]["obs/state"][:]


def test_episodes_without_steps_are_left_out_and_reported(tmp_path):
    path = hdf5.robomimic(tmp_path / "d.hdf5", [4, 0, 5, 2], splits={"train": [2, 1, 7]})
    with h5py.File(path, "r+") as file:
        del file["data/demo_3/actions"]
        file.create_group("data/demo_4")
    data = open_partial(path, r"(?s)demo_1 has no steps.*demo_3 has no.*demo_4 has no.*absent episodes: demo_1, demo_7")
    assert [episode.id for episode in data] == ["demo_0", "demo_2"]
    assert view_of(data).source.splits["train"].tolist() == [1]


@pytest.mark.parametrize(
    ("storage", "written"),
    [
        ({}, 0),
        ({"chunks": (2, 6, 8, 3)}, 2),
        ({"chunks": (2, 6, 8, 3), "compression": "gzip"}, 2),
        ({"chunks": (2, 3, 4, 1), "compression": "lzf"}, 2),
    ],
)
def test_unwritten_storage_is_missing_and_not_zeros(path, storage, written):
    with h5py.File(path, "r+") as file:
        del file[f"data/demo_1/{CAMERA}"]
        camera = file.create_dataset(f"data/demo_1/{CAMERA}", (6, 6, 8, 3), np.uint8, **storage)
        if written:
            camera[:2], camera[4:] = 9, 9
    camera = open_partial(path, f"not written from row {written} on")[1][CAMERA]
    assert_array_equal(camera[:written], np.full((written, 6, 8, 3), 9))
    with pytest.raises(dr.DataError, match="not written"):
        camera[written]


def test_an_episode_ends_where_its_actions_do(tmp_path):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        for key in ("action", "q"):
            file.create_dataset(key, (400,), np.int64, chunks=(1,))[:3] = [1, 2, 3]
    data = open_partial(tmp_path / "d.h5", "room for 400 steps, but only the first 3")
    assert data[0]["q"][:].tolist() == [1, 2, 3]


def test_a_corrupt_chunk_spoils_only_its_rows(tmp_path):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        for number in range(3):
            file.create_dataset(f"demo_{number}/actions", data=[number] * 4, chunks=(4,), compression="gzip")
        file["demo_1/actions"].id.write_direct_chunk((0,), b"not deflate")
    data = dr.open(tmp_path / "d.h5")
    assert data[2]["actions"][:].tolist() == [2] * 4
    with pytest.raises(dr.DataError, match="demo_1/actions has a corrupt chunk"):
        data[1]["actions"][0]


@pytest.mark.parametrize(("is_installed", "advice"), [(False, "pip install hdf5plugin"), (True, "hdf5plugin lacks")])
def test_a_filter_that_is_not_installed_names_the_package(path, monkeypatch, is_installed, advice):
    monkeypatch.setattr("demoreel.formats.hdf5.files.find_spec", lambda name: is_installed)
    with h5py.File(path, "r+") as file:
        for demo in file["data"].values():
            shape = (len(demo["actions"]), 6, 8, 3)
            array = demo.create_dataset("wrist", shape, "u1", chunks=shape, compression=511, allow_unknown_filter=True)
            array.id.write_direct_chunk((0, 0, 0, 0), b"compressed")
    episode = dr.open(path)[0]
    assert_array_equal(episode[CAMERA][:], hdf5.frames(4))
    with pytest.raises(dr.DataError, match=advice):
        episode["wrist"][0]


@pytest.mark.parametrize("storage", [{}, {"compression": "lzf"}], ids=str)
def test_a_file_that_changes_is_noticed(tmp_path, storage):
    path = hdf5.robomimic(tmp_path / "d.hdf5", [4], **storage)
    episode = dr.open(path)[0]
    episode["actions"][:]
    hdf5.robomimic(path, [9, 2])
    with pytest.raises(dr.DataError, match="has changed"):
        episode[CAMERA][0]
    assert_array_equal(dr.open(path)[0]["actions"][:], hdf5.vectors(9, 7))


def test_a_broken_link_is_reported_until_its_target_appears(path):
    with h5py.File(path, "r+") as file:
        file["data/demo_3"] = h5py.ExternalLink("later.h5", "data/demo_0")
    assert len(open_partial(path, "demo_3 is a link to later.h5, which is missing")) == 3
    hdf5.robomimic(path.with_name("later.h5"))
    assert len(dr.open(path)) == 4


def test_arrays_that_cannot_be_trusted_or_held_are_not_fields(tmp_path):
    path = hdf5.write(tmp_path / "d.h5", {"action": [1, 2], "record": np.zeros(2, "i4,f4"), "nothing": h5py.Empty("f")})
    with h5py.File(path, "r+") as file:
        layout = h5py.VirtualLayout((2,), "i8")
        layout[:] = h5py.VirtualSource("gone.h5", "x", (2,))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("external", (2,), "i8", external=[("gone.bin", 0, 16)])
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("f4"))
    data = dr.open(path)
    assert (list(data.fields), data[0].meta) == (["action", "task"], {})
    reasons = {"virtual": "virtual storage", "external": "external storage", "ragged": "differ", "record": "neither"}
    for key, reason in reasons.items():
        with pytest.raises(dr.DataError, match=reason):
            data[0][key]


def link_to_itself(file):
    file["loop"] = h5py.SoftLink("/")


def link_twice_at_each_level(file):
    group = file
    for _ in range(30):
        group["b"] = group.create_group("a")
        group = group["a"]


def claim_endless_steps(file):
    del file["action"]
    file.create_dataset("action", (10**12, 3), "f4", chunks=(1, 3))[0] = 1


def claim_huge_frames(file):
    file.create_dataset("camera", (2, 10**6, 10**6, 3), "u1", chunks=(1, 8, 8, 3))


@pytest.mark.parametrize("spoil", [link_to_itself, link_twice_at_each_level, claim_endless_steps, claim_huge_frames])
def test_absurd_files_are_refused_at_a_limit(tmp_path, spoil):
    with h5py.File(hdf5.write(tmp_path / "d.h5", {"action": [1, 2]}), "r+") as file:
        spoil(file)
    with pytest.raises(dr.DataError, match="the limit is"):
        dr.open(tmp_path / "d.h5")
