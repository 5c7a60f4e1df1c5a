"""Flags, sparse rewards, counters, goals and next observations stay true of the steps that an edit keeps."""

import pickle

import numpy as np
import pytest

import demoreel as dr
from builders import episodes

STEPS = np.arange(9)
RECORDED = {
    "action": STEPS.astype("f4"),
    "obs/x": STEPS.astype("f4"),
    "next_obs/x": STEPS.astype("f4") + 1,
    "dones": (STEPS == 8).astype(int),
    "info/success": (STEPS >= 7)[:, None],
    "is_first": STEPS == 0,
    "is_last": STEPS == 8,
    "is_terminal": STEPS == 8,
    "truncated": STEPS < 0,
    "rewards": (STEPS == 8) * 5.0,
    "discount": 1.0 - (STEPS == 8),
    "shaped/reward": STEPS / 10,
    "frame_index": STEPS,
    "goal_step": np.array([4, 4, 4, 4, 4, 8, 8, 8, -1]),
    "task/timestep": np.full(9, 8),
}


@pytest.fixture
def data(tmp_path):
    return episodes.dataset(tmp_path, [RECORDED] * 2, fps=30)


@pytest.mark.parametrize(
    ("edit", "kept", "following", "goals"),
    [
        ({"trim": (2, 3)}, [2, 3, 4, 5], [3, 4, 5, 6], [2, 2, 2, 3]),
        ({"resample": 10}, [0, 3, 6], [3, 6, 9], [2, 2, 2]),
        ({"trim": (1, 2), "resample": 15}, [1, 3, 5], [3, 5, 7], [2, 2, 2]),
    ],
)
def test_fields_about_steps_are_true_of_the_new_ones(data, edit, kept, following, goals):
    episode, steps = pickle.loads(pickle.dumps(data.edit(**edit)))[1], np.arange(len(kept))
    is_last = steps == steps[-1]
    is_goal = is_last & ("trim" not in edit)  # each trim here cuts off the steps at which the task succeeds
    expected = {
        "obs/x": kept,
        "next_obs/x": following,
        "dones": is_last,
        "info/success": is_goal[:, None],
        "is_last": is_last,
        "is_terminal": is_goal,
        "truncated": is_last & ~is_goal,
        "is_first": steps == 0,
        "rewards": is_goal * 5.0,
        "discount": 1.0 - is_goal,
        "shaped/reward": np.array(kept) / 10,
        "frame_index": steps,
        "goal_step": goals,
        "task/timestep": np.full(len(kept), steps[-1]),
    }
    for key, values in expected.items():
        np.testing.assert_array_equal(episode[key][:], values, err_msg=key)


@pytest.mark.parametrize(
    ("edit", "success", "rewards", "truncated"),
    [
        ({"trim": (5, 0)}, [0, 0, 1, 1], [0, 0, 0, 5], [0, 0, 0, 0]),
        ({"trim": (4, 1)}, [0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 1]),
        ({"trim": (2, 1), "resample": 15}, [0, 0, 1], [0, 0, 0], [0, 0, 1]),
    ],
)
def test_a_trim_keeps_the_outcomes_of_the_steps_that_stay(data, edit, success, rewards, truncated):
    episode = data.edit(**edit)[0]
    assert episode["info/success"][:, 0].tolist() == success
    assert (episode["rewards"][:].tolist(), episode["truncated"][:].tolist()) == (rewards, truncated)


@pytest.mark.parametrize(("to", "done"), [("lerobot", "next.done"), ("rlds", "done"), ("hdf5", "dones")])
def test_an_output_ends_where_the_view_does(data, tmp_path, to, done):
    output = dr.open(dr.convert(data.edit(trim=(0, 5)), tmp_path / "out", to))
    assert output[1][done][:].tolist() == [0, 0, 0, 1]


def test_a_trimmed_lerobot_dataset_has_the_features_that_it_had(data, tmp_path):
    whole = dr.open(
        dr.convert(data, tmp_path / "whole", "lerobot", mapping=dict.fromkeys(["frame_index", "is_first", "is_last"]))
    )
    trimmed = whole.edit(trim=(2, 1))
    assert [episode["index"][:].tolist() for episode in trimmed] == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]
    for number, source in enumerate([trimmed, dr.open(dr.pack(trimmed, tmp_path / "pack"))]):
        output = dr.open(dr.convert(source, tmp_path / f"out{number}", "lerobot"))
        assert dict(output.fields) == dict(whole.fields)
        np.testing.assert_allclose(output[1].timestamps, np.arange(6) / 30, atol=1e-6)
    assert dr.diff(trimmed, tmp_path / "out0").same


def test_a_rate_that_the_timestamps_contradict_is_refused(data, tmp_path):
    timed = dr.convert(data, tmp_path / "timed", "lerobot").path
    for source in (timed, dr.open(timed)):
        with pytest.raises((dr.DataError, ValueError), match="resample"):
            dr.convert(source, tmp_path / "out", "lerobot", fps=10)
    assert dr.open(dr.convert(dr.open(timed, fps=30).edit(resample=20), tmp_path / "out", "lerobot")).fps == 20


def test_goal_steps_under_an_unknown_name_are_refused_after_a_trim(data):
    windows, renamed = {"goal": dr.Window("obs/x", origin="goal")}, data.edit(rename={"task/timestep": "aim"})
    assert dr.Samples(renamed, windows, goal=dr.Goal(field="aim"))[0]["goal"] == 8
    assert dr.Samples(data.edit(trim=(2, 0)), windows, goal=dr.Goal(field="task/timestep"))[0]["goal"] == 8
    with pytest.raises(ValueError, match="Rename it to 'goal_step'"):
        dr.Samples(renamed.edit(trim=(2, 0)), windows, goal=dr.Goal(field="aim"))


def test_an_embedding_of_rewritten_text_is_not_served(tmp_path):
    data = episodes.dataset(tmp_path, [{"action": STEPS, "language_embedding": np.ones((9, 4))}], task="pick")
    with pytest.raises(KeyError, match="embedding of task text"):
        data.edit(tasks={"pick": "place"}).fields["language_embedding"]
