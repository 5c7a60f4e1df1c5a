"""Layouts that no known recorder writes are read by their shape, or refused with the option that settles them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import demoreel as dr
from builders import hdf5


@pytest.fixture
def file_of(tmp_path):
    """Writes arrays that have these numbers of rows."""
    return lambda rows: hdf5.write(tmp_path / "file.h5", {key: hdf5.vectors(count) for key, count in rows.items()})


def summary(data):
    return {episode.id: len(episode) for episode in data}, sorted(set(data.fields) - {"task"})


@pytest.mark.parametrize(
    ("rows", "episodes", "fields"),
    [
        ({"runs/take10/action": 3, "runs/take9/action": 4, "calibration": 3}, {"take9": 4, "take10": 3}, ["action"]),
        ({"0/q": 3, "0/u": 2, "1/q": 5, "1/u": 4}, {"0": 2, "1": 4}, ["q", "u"]),
        ({"data/demo_0/actions": 2, "data/demo_0_aug/actions": 3}, {"demo_0": 2, "demo_0_aug": 3}, ["actions"]),
        ({"task_1/demo_0/actions": 2, "task_1/demo_1/actions": 3}, {"demo_0": 2, "demo_1": 3}, ["actions"]),
        ({"actions_0": 2, "obs_0": 2, "actions_1": 3, "obs_1": 3}, {"0": 2, "1": 3}, ["actions", "obs"]),
        ({"actions/0": 2, "obs/0": 3, "actions/1": 2, "obs/1": 3}, {"0": 2, "1": 2}, ["actions", "obs"]),
        (
            {"actions/ep_1": 2, "obs/ep_1/q": 2, "actions/ep_2": 2, "obs/ep_2/q": 2},
            {"ep_1": 2, "ep_2": 2},
            ["actions", "obs/q"],
        ),
        ({"traj0_action": 2, "traj1_action": 3}, {"traj0": 2, "traj1": 3}, ["action"]),
        ({"action": 4, "unit_0/q": 4, "unit_1/q": 4}, {"file": 4}, ["action", "unit_0/q", "unit_1/q"]),
        ({"robot0/q": 4, "robot1/q": 4}, {"file": 4}, ["robot0/q", "robot1/q"]),
        ({"action/left": 4, "action/right": 4, "intrinsics": 3}, {"file": 4}, ["action/left", "action/right"]),
        ({"joint_action/vector": 4, "intrinsics": 3}, {"file": 4}, ["joint_action/vector"]),
        ({"data/demo_0/q": 4}, {"demo_0": 4}, ["q"]),
        ({"q": 4, "dq": 4, "home": 1}, {"file": 4}, ["dq", "q"]),
    ],
)
def test_read_by_shape(file_of, rows, episodes, fields):
    found = summary(dr.open(file_of(rows)))
    assert (list(found[0].items()), found[1]) == (list(episodes.items()), fields)


@pytest.mark.parametrize(
    ("rows", "option", "episodes"),
    [
        ({"a/demo_0/actions": 2, "b/demo_0/actions": 3}, {"episodes": "*/demo_*"}, {"a/demo_0": 2, "b/demo_0": 3}),
        ({"data/pick/actions": 2, "data/place/actions": 3}, {"episodes": "data/*"}, {"pick": 2, "place": 3}),
        ({"data/demo_0/actions": 2, "data/best/actions": 3}, {"episodes": "data/*"}, {"best": 3, "demo_0": 2}),
        ({"actions_0": 2, "actions_1": 2}, {"episodes": "actions_*"}, {"0": 2, "1": 2}),
        ({"left/action": 2, "right/action": 2}, {"episodes": "/"}, {"file": 2}),
        ({"q": 9, "force": 4}, {"length_from": "q"}, {"file": 9}),
    ],
)
def test_an_ambiguous_layout_is_refused_with_the_option_that_settles_it(file_of, rows, option, episodes):
    path = file_of(rows)
    with pytest.raises(dr.DataError) as refusal:
        dr.open(path)
    ((name, value),) = option.items()
    assert f"{name}={value!r}" in str(refusal.value)
    assert summary(dr.open(path, **option))[0] == episodes


def test_options_that_match_nothing_say_what_there_is(file_of):
    path = file_of({"runs/a/force": 2})
    with pytest.raises(dr.DataError, match=r"nothing that matches .* holds runs/a"):
        dr.open(path, episodes="rnus/*")
    with pytest.raises(dr.DataError, match="Did you mean 'force'"):
        dr.open(path, episodes="runs/*", length_from="forse")


def test_each_choice_of_episodes_has_its_own_cached_values(tmp_path):
    path = hdf5.write(tmp_path / "d.h5", {"a/0/actions": [1, 2], "b/0/actions": [3, 4]})
    assert [dr.open(path, episodes=f"{name}/*")[0]["actions"][:].tolist() for name in "ab"] == [[1, 2], [3, 4]]


FLAT = {"actions": np.arange(7), "camera": hdf5.frames(7)}


@pytest.mark.parametrize(
    ("arrays", "option", "ids"),
    [
        (FLAT | {"episode_ends": [2, 6, 7]}, None, [0, 1, 2]),
        (FLAT | {"episode_ends": [2, 2, 6, 7]}, None, [0, 2, 3]),
        ({f"data/{key}": values for key, values in FLAT.items()} | {"meta/episode_ends": [2, 6, 7]}, None, [0, 1, 2]),
        (FLAT | {"episode_index": [5, 5, 8, 8, 8, 8, 9]}, None, [5, 8, 9]),
        (FLAT | {"terminals": np.arange(7) == 1, "timeouts": np.arange(7) == 5}, "terminals,timeouts", [0, 1, 2]),
    ],
)
def test_flat_arrays_are_cut(tmp_path, arrays, option, ids):
    data = dr.open(hdf5.write(tmp_path / "d.h5", arrays, compression="gzip"), episodes=option)
    assert [episode.id for episode in data] == [f"episode_{number}" for number in ids]
    assert [episode["actions"][:].tolist() for episode in data] == [[0, 1], [2, 3, 4, 5], [6]]
    assert_array_equal(data[1]["camera"][:], FLAT["camera"][2:6])


def test_flags_inside_a_file_are_not_passed_over(tmp_path):
    path = hdf5.write(tmp_path / "d4rl.h5", FLAT | {"terminals": np.zeros(7), "timeouts": np.arange(7) == 3})
    with pytest.raises(dr.DataError, match="episodes='terminals,timeouts'"):
        dr.open(path)
    assert len(dr.open(path, episodes="/")) == 1
    assert len(dr.open(hdf5.write(tmp_path / "one.h5", FLAT | {"dones": np.arange(7) > 4}))) == 1


def test_episode_ends_must_fit_the_arrays(tmp_path):
    with pytest.raises(dr.DataError, match="not a rising list"):
        dr.open(hdf5.write(tmp_path / "falling.h5", FLAT | {"episode_ends": [5, 2, 7]}))
    with pytest.warns(dr.DataWarning, match="ends at row 12, but the arrays have 7"):
        data = dr.open(hdf5.write(tmp_path / "long.h5", FLAT | {"episode_ends": [5, 9, 12]}))
    assert [len(episode) for episode in data] == [5, 2]


def test_numbered_subfolders_are_one_dataset(tmp_path):
    for number in (10, 9):
        hdf5.aloha(tmp_path / f"take_{number}" / "data.h5")
    assert [episode.id for episode in dr.open(tmp_path)] == ["take_9/data", "take_10/data"]


def test_other_subfolders_are_joined_only_on_request(tmp_path):
    for name in ("libero_10/a.h5", "libero_goal/a.h5", "more/deeper/a.h5"):
        hdf5.aloha(tmp_path / name)
    with pytest.raises(dr.DataError, match="format='hdf5'"):
        dr.open(tmp_path)
    ids = [episode.id for episode in dr.open(tmp_path, format="hdf5")]
    assert ids == ["libero_10/a", "libero_goal/a", "more/deeper/a"]


@pytest.mark.parametrize("below", ["", "data"])
def test_folders_of_splits_are_one_dataset(tmp_path, below):
    for name in ("train/episode_0.h5", "train/episode_1.h5", "val/episode_0.h5"):
        hdf5.aloha(tmp_path / below / name)
    assert [episode.id for episode in dr.open(tmp_path)] == ["train/episode_0", "train/episode_1", "val/episode_0"]
    assert [episode.id for episode in dr.open(tmp_path, split="val")] == ["val/episode_0"]
    hdf5.aloha(tmp_path / below / "train/backup/episode_0.h5")
    with pytest.raises(dr.DataError, match="is not one dataset"):
        dr.open(tmp_path)


def test_a_file_is_known_by_its_signature(tmp_path):
    assert len(dr.open(hdf5.aloha(tmp_path / "recording.bin"))) == 1


def test_naming_the_format_reads_files_at_every_depth(tmp_path):
    hdf5.aloha(tmp_path / "lab/success/task/day/take/trajectory.h5")
    with pytest.raises(dr.DataError, match="folders down, pass format='hdf5'"):
        dr.open(tmp_path)
    hdf5.aloha(tmp_path / "home/trajectory.h5")
    ids = [episode.id for episode in dr.open(tmp_path, format="hdf5")]
    assert ids == ["home/trajectory", "lab/success/task/day/take/trajectory"]
