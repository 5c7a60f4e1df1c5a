"""demoreel reads what TFDS and LeRobot read, bit for bit, from files they wrote. See tests/fixtures/README.md."""

from pathlib import Path

import numpy as np
import pytest

import demoreel as dr

FIXTURES = Path(__file__).parents[1] / "fixtures"
LEROBOT = ["lerobot_v21", "lerobot_v30", "lerobot_v30_h264", "lerobot_v30_hevc"]


def expected(name: str) -> dict[str, dict[str, np.ndarray]]:
    episodes: dict[str, dict[str, np.ndarray]] = {}
    with np.load(FIXTURES / name / "expected.npz") as arrays:
        for key, values in arrays.items():
            episode, field = key.split(":", 1)
            episodes.setdefault(episode, {})[field] = values
    return episodes


def assert_same(ours, theirs: np.ndarray) -> None:
    if theirs.dtype.kind == "U":
        assert np.asarray(ours).tolist() == theirs.tolist()
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


EXPECTED = {name: expected(name) for name in ["rlds", *LEROBOT]}
FIELDS = [
    (name, field)
    for name, episodes in EXPECTED.items()
    for field in next(iter(episodes.values()))
    if field != "task" and not field.startswith("meta:")
]


@pytest.mark.parametrize("name", EXPECTED)
def test_episodes_come_in_the_tools_order(name):
    assert [episode.id for episode in dr.open(FIXTURES / name)] == list(EXPECTED[name])


@pytest.mark.parametrize(("name", "field"), FIELDS)
def test_episode_reads(name, field):
    data = dr.open(FIXTURES / name)
    for episode, theirs in zip(data, EXPECTED[name].values(), strict=True):
        assert len(episode) == len(theirs[field])
        assert data.fields[field].shape == theirs[field].shape[1:]
        assert_same(episode[field][:], theirs[field])


@pytest.mark.parametrize(("name", "field"), FIELDS)
def test_shuffled_reads(name, field):
    theirs = np.concatenate([episode[field] for episode in EXPECTED[name].values()])
    data = dr.open(FIXTURES / name, split="train" if name == "rlds" else None)
    samples = dr.Samples(data, {"value": dr.Window(field)})
    order = np.random.default_rng(0).permutation(len(samples))
    assert_same(samples.take(order)["value"], theirs[order])
    for index in order:  # one at a time, a video decoder has to seek for each
        assert_same(samples.take([index])["value"], theirs[[index]])


def test_rlds_splits():
    data = dr.open(FIXTURES / "rlds")
    assert (data.format, list(data.splits)) == ("rlds", ["train", "val"])
    assert [episode.id for episode in dr.open(FIXTURES / "rlds", split="val")] == ["val/0", "val/1"]


def test_rlds_task_and_metadata():
    for episode, theirs in zip(dr.open(FIXTURES / "rlds"), EXPECTED["rlds"].values(), strict=True):
        assert episode.task == theirs["language_instruction"][0]
        meta = {key.removeprefix("meta:"): value.tolist() for key, value in theirs.items() if key.startswith("meta:")}
        assert {key: np.asarray(episode.meta[key]).tolist() for key in meta} == meta


@pytest.mark.parametrize("name", LEROBOT)
def test_lerobot_task_follows_each_step(name):
    theirs = np.concatenate([episode["task"] for episode in EXPECTED[name].values()]).tolist()
    samples = dr.Samples(dr.open(FIXTURES / name), {"task": dr.Window("task")})
    assert samples.take(range(len(samples)))["task"] == theirs


@pytest.mark.parametrize("name", LEROBOT)
def test_lerobot_timing_and_names(name):
    data = dr.open(FIXTURES / name)
    assert data.fps == 30
    assert list(data.fields["action"].names) == ["shoulder", "elbow", "wrist", "gripper"]
    for episode, theirs in zip(data, EXPECTED[name].values(), strict=True):
        np.testing.assert_allclose(episode.timestamps, theirs["timestamp"], atol=1e-6)
