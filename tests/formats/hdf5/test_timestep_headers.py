"""Values that are read past HDF5, because their header is like one that it has opened, equal those it would give."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import demoreel as dr
from builders.timesteps import recorded_step, write_robomme, write_values
from demoreel.formats.hdf5.timesteps.indexing import StoredValue

FILES = st.sampled_from([{}, {}, {"libver": "latest"}, {"userblock_size": 512}, {"track_order": True}])
STORAGE = st.sampled_from([{}, {}, {}, {"track_times": True}, {"compression": "gzip"}, {"fillvalue": 1}])
DTYPES = st.sampled_from(["<f4", "<i4", "<u4", ">f4", "<f8", "<i8", "u1", "?"])
TEXTS = st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=9) | st.sampled_from(["None", "long" * 2000])


@settings(max_examples=25)
@given(FILES, st.lists(st.tuples(DTYPES, STORAGE, st.booleans(), TEXTS), min_size=4, max_size=24))
def test_mixed_steps(tmp_path_factory, options, steps):
    path, numbers = tmp_path_factory.mktemp("steps") / "record.h5", []
    with h5py.File(path, "w", **options) as file:
        for number, (dtype, storage, has_attribute, text) in enumerate(steps):
            step = file.create_group(f"episode_0/timestep_{number}")
            numbers.append(np.array([number, 0, 7]).astype(dtype))
            step.create_dataset("x", data=numbers[-1], **storage)
            step["text"] = text
            if has_attribute:
                step["x"].attrs["unit"] = step["text"].attrs["unit"] = "m"
                step["another"] = 0.5
    episode = dr.open(path)[0]
    assert_array_equal(episode["x"][:], numbers)
    assert episode["text"][:].tolist() == [step[-1] for step in steps]


def test_hdf5_opens_few_of_the_steps(tmp_path, monkeypatch):
    episode, opened, real = dr.open(write_robomme(tmp_path / "record.h5", {0: range(30)}))[0], [], StoredValue.open
    monkeypatch.setattr(StoredValue, "open", lambda *given: opened.append(given) or real(*given))
    keys = ["obs/front_rgb", "action/choice_action", "action/joint_action", "info/is_subgoal_boundary"]
    for key in keys:
        assert_array_equal(episode[key][:], [recorded_step(0, step)[key] for step in range(30)])
    assert len(opened) <= 2 * len(keys)


@pytest.mark.parametrize("linked", ["episode_0/timestep_2", "episode_0/timestep_2/obs", "episode_0/timestep_2/obs/x"])
def test_an_address_in_a_linked_file_is_not_looked_up_in_this_one(tmp_path, linked):
    write_values(tmp_path / "other.h5", "obs/x", [5.0, 6.0, 7.0])
    with h5py.File(write_values(tmp_path / "record.h5", "obs/x", [0.0, 1.0, 2.0]), "a") as file:
        file.move(linked, "kept_at_the_same_address")
        file[linked] = h5py.ExternalLink("other.h5", linked)
    assert dr.open(tmp_path / "record.h5")[0]["obs/x"][:].tolist() == [0, 1, 7]


def test_a_like_dataset_that_was_never_written(tmp_path):
    with h5py.File(write_values(tmp_path / "record.h5", "x", [np.ones(2), np.ones(2), None]), "a") as file:
        file.create_dataset("episode_0/timestep_2/x", (2,), float)
    with pytest.raises(dr.DataError, match="timestep_2/x was created but never written"):
        dr.open(tmp_path / "record.h5")[0]["x"][2]
