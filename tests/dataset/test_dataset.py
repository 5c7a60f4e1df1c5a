import pickle

import numpy as np
import pytest

import demoreel as dr
from builders import toy_format
from builders.toy_format import LENGTHS, STARTS
from demoreel.storage.snapshot import Snapshot

installed = toy_format.installed


@pytest.fixture
def path(tmp_path):
    toy_format.write(tmp_path / "a.toy", time=np.arange(19, dtype=np.float32)[:, None] / 4)
    return tmp_path / "a.toy"


@pytest.fixture
def data(path):
    return dr.open(path)


def ids(data):
    return [episode.id for episode in data]


def test_a_dataset_is_a_sequence_of_episodes(data, path):
    assert (data.path, data.format, data.fps, data.splits) == (path, "toy", None, ("train", "val"))
    assert [len(episode) for episode in data] == LENGTHS
    assert (len(data), data[-1].id, data[np.int64(1)].id) == (4, "run_3", "run_1")
    assert "4 episodes, 19 steps" in repr(data)


def test_fields_describe_one_step(data):
    assert data.fields["camera"] == dr.Field((6, 8, 3), np.dtype(np.uint8), "image")
    assert list(data.fields) == list(data[0]) == ["action", "state", "camera", "time", "task"]
    assert "nothing" not in data.fields
    assert data.fields.get("nothing") is None


def test_an_episode_knows_its_own_facts(data):
    episode = data.select([2])[0]
    assert (episode.id, episode.task, episode.meta, "state" in episode) == ("run_2", "", {"number": 2}, True)
    np.testing.assert_array_equal(episode.timestamps, np.arange(STARTS[2], STARTS[3]) / 4, strict=True)


def test_timestamps_are_not_made_up_from_fps(path):
    toy_format.write(path)
    assert dr.open(path, fps=10)[0].timestamps is None


def test_selections_keep_their_order_and_compose(data):
    assert ids(data.select([3, 0, 3])) == ["run_3", "run_0", "run_3"]
    assert ids(data.select([3, 0, 2]).select(np.array([-1, 0]))) == ["run_2", "run_3"]
    assert ids(data.select(lambda episode: len(episode) > 4)) == ["run_0", "run_2"]
    assert ids(data[::-2]) == ["run_3", "run_1"]
    assert ids(data.select([])) == ids(data[9:]) == []
    assert len(data) == 4


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda data: data[4], IndexError, "no episode 4.*4 episodes"),
        (lambda data: data.select([0, -5]), IndexError, "no episode -5"),
        (lambda data: data.select([True, False, True, True]), TypeError, "flatnonzero"),
        (lambda data: data.select([0.5]), TypeError, "integers"),
        (lambda data: data["action"], TypeError, r"data\[0\]\['action'\]"),
        (lambda data: data[0][2], TypeError, "indexed by field name"),
    ],
)
def test_mistakes_say_what_to_write(data, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(data)


@pytest.mark.parametrize("positions", [[3, 1, 2, 2], []])
def test_a_pickle_holds_the_selection_and_options_but_no_values(path, positions):
    data = dr.open(path, flip="vertical", fps=5).select(positions)
    pickled = pickle.dumps(data)
    copy = pickle.loads(pickled)
    assert len(pickled) < 1000
    assert (ids(copy), copy.fps) == (ids(data), 5)
    for ours, theirs in zip(data, copy, strict=True):
        np.testing.assert_array_equal(ours["camera"], theirs["camera"])


@pytest.mark.parametrize("lengths", [[5, 3], [5, 3, 7, 5]])
def test_a_pickle_refuses_a_dataset_that_has_changed(data, path, lengths, monkeypatch):
    monkeypatch.setattr(Snapshot, "holds_the_same_as", lambda *_: True)  # which would notice first
    pickled = pickle.dumps(data.select([3]))
    toy_format.write(path, lengths)
    with pytest.raises(dr.DataError, match="other episodes"):
        pickle.loads(pickled)
