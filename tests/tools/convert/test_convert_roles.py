"""Roles decide what is written: one action, one state, and every camera."""

import pickle

import numpy as np
import pytest

import demoreel as dr
from builders import packs
from builders.packs import ArrayColumn, frames
from demoreel.dataset.source import Meaning, Roles
from demoreel.dataset.view import view_of
from demoreel.formats.writing.training import for_training

LENGTHS = [4, 3]
ROWS = np.arange(7)
MAIN = {
    "lerobot": ("action", "observation.state"),
    "lerobot-v2.1": ("action", "observation.state"),
    "rlds": ("action", "observation/state"),
    "hdf5": ("actions", "obs/state"),
}


@pytest.fixture
def data(tmp_path):
    columns = {
        "action": ArrayColumn(np.stack([ROWS / 7, -ROWS], axis=1).astype("f4"), LENGTHS, names=("a", "b")),
        "grip": ArrayColumn(ROWS % 2 == 0, LENGTHS),
        "left": ArrayColumn(np.stack([ROWS / 3, ROWS], axis=1), LENGTHS),
        "right": ArrayColumn(ROWS.astype("f4"), LENGTHS),
        "cam2": ArrayColumn(frames(7, 16, 16), LENGTHS, kind="image"),
    }
    data = packs.dataset(tmp_path, columns, LENGTHS, fps=10.0)
    return data.describe(action=["action", "grip"], state=["right", "left"], cameras="cam2", deltas={"action": [0]})


def joined(episode, keys):
    return np.column_stack([episode[key][:] for key in keys])


@pytest.mark.parametrize("to", MAIN)
def test_parts_become_one_vector_and_stay(data, tmp_path, to):
    result = dr.convert(data, tmp_path / "out", to)
    output, (action, state) = dr.open(result), MAIN[to]
    assert (output.roles[:2], result.lacking) == (((action,), (state,)), ())
    assert output.fields[action].names == ("action.a", "action.b", "grip")
    assert [one.motion for one in output.fields[action].dimensions[:2]] == ["delta", "position"]
    assert [output.fields[key].kind for key in output.roles.cameras] == ["image"]
    for ours, theirs in zip(data, output, strict=True):
        np.testing.assert_array_equal(theirs[action][:], joined(ours, data.roles.action), strict=True)
        np.testing.assert_array_equal(theirs[state][:], joined(ours, data.roles.state), strict=True)
        np.testing.assert_array_equal(theirs["source_action"][:], ours["action"][:], strict=True)
    assert dr.diff(data, output).same
    assert not dr.diff(data.describe(state=["grip", "left"]), output).same


def test_a_joined_vector_can_be_sent_to_another_machine(data, tmp_path):
    view = for_training(view_of(dr.open(dr.pack(data, tmp_path / "pack"))[1:]), {"action": "action"}, {})
    sent = pickle.loads(pickle.dumps(view))
    np.testing.assert_array_equal(sent[0]["action + grip"][:], joined(data[1], data.roles.action))


def test_the_users_names_win(data, tmp_path):
    result = dr.convert(data, tmp_path / "out", "lerobot", mapping={"grip": None, "left": "observation.state"})
    names = {one.source: one.name for one in result.fields}
    assert (names["action"], names["left"], names["right"]) == ("action", "observation.state", "right")
    assert dr.open(result).roles[:2] == (("action",), ("observation.state",))


def test_an_action_that_is_the_next_state_is_written(tmp_path):
    columns = {"joints": ArrayColumn(np.stack([ROWS, -ROWS], axis=1).astype("f4"), LENGTHS)}
    meaning = Meaning(Roles(state=("joints",)), action_is_next_state=True)
    data = packs.dataset(tmp_path, columns, LENGTHS, fps=10.0, meaning=meaning)
    result = dr.convert(data, tmp_path / "out", "lerobot")
    assert "joints at the next step" in str(result)
    assert [episode["action"][:, 0].tolist() for episode in dr.open(result)] == [[1, 2, 3, 3], [5, 6, 6]]


@pytest.mark.parametrize(("to", "channels"), [("lerobot", (4,)), ("lerobot-v2.1", (4,)), ("lerobot-v2.1", ())])
def test_grey_and_alpha_frames_are_cameras(tmp_path, to, channels):
    pixels = frames(7, 16, 16, channels=channels)
    data = packs.dataset(tmp_path, {"top": ArrayColumn(pixels, LENGTHS, kind="image")}, LENGTHS, fps=10.0)
    result = dr.convert(data.describe(cameras="top"), tmp_path / "out", to, codec="png" if channels else None)
    expected = pixels[..., :3] if channels else pixels[..., None].repeat(3, axis=3)
    np.testing.assert_array_equal(dr.open(result)[0]["observation.images.top"][:], expected[:4])
    assert ("the alpha of top" in str(result)) == bool(channels)


def test_what_a_trainer_would_miss_is_said(tmp_path):
    columns = {"thing": ArrayColumn(ROWS / 2, LENGTHS), "top": ArrayColumn(frames(7) / 255, LENGTHS, kind="image")}
    said = str(
        dr.convert(
            packs.dataset(tmp_path, columns, LENGTHS, fps=10.0).describe(cameras="top"),
            tmp_path / "out",
            "lerobot",
            dry_run=True,
        )
    )
    for words in ("no 'action'", "describe(action=", "no 'observation.state'", "'top' can only be stored as arrays"):
        assert words in said
