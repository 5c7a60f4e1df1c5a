"""Embedding with functions as encoders. tests/peers/test_timm.py has the pretrained ones."""

import json
import sys

import numpy as np
import pytest

import demoreel as dr
from builders import packs
from builders.command_line import run
from builders.packs import ArrayColumn, assert_identical, frames, open_partial
from demoreel.errors import Problem
from demoreel.tools import pack as packing
from demoreel.tools.demo.recording import record


def mean_colour(batch):
    return batch.mean(axis=(1, 2))


class Scaled:
    """Counts the frames of the dataset that it sees. Unlike the probes, they have no black."""

    def __init__(self, scale, most=None):
        self.scale, self.most, self.seen = scale, most, []

    def __call__(self, batch):
        if batch.min() > 0:
            if self.most is not None and sum(self.seen) + len(batch) > self.most:
                raise KeyboardInterrupt
            self.seen.append(len(batch))
        return mean_colour(batch) * self.scale


@pytest.fixture
def data(tmp_path):
    return packs.dataset(tmp_path, {"camera": ArrayColumn(frames(16), kind="image")})


def all_of(path, key="camera"):
    return np.concatenate([episode[key][:] for episode in dr.open(path)])


def test_features_stand_in_for_frames_and_the_rest_is_kept(tmp_path):
    data = packs.dataset(tmp_path)
    out = dr.embed(data, tmp_path / "features", mean_colour, batch_size=3)
    embedded = open_partial(out)

    assert dict(embedded.fields) == {**data.fields, "obs/camera": dr.Field((3,), np.dtype("f4"))}
    for episode, steps in enumerate([5, 1, 4, 3]):
        expected = mean_colour(data[episode]["obs/camera"][:steps]).astype("f4")
        assert_identical(embedded[episode]["obs/camera"][:steps], expected)
    with pytest.raises(dr.DataError, match=r"camera\.mp4 is cut off"):
        embedded[2]["obs/camera"][4]
    assert_identical(embedded[3]["obs/depth"][:], data[3]["obs/depth"][:])
    fields = json.loads((out / "demoreel-pack.json").read_text())["fields"]
    assert {key: one["encoder"]["name"] for key, one in fields.items() if "encoder" in one} == {
        "obs/camera": "mean_colour"
    }


def test_features_of_resized_frames_window_like_any_field(data, tmp_path):
    def pixels(batch):
        return batch.reshape(len(batch), -1)

    embedded = dr.open(dr.embed(data, tmp_path / "features", pixels, size=(10, 11)))
    got = dr.Samples(embedded, {"x": dr.Window("camera", [-1, 0])}).take([6, 0, 15])
    want = dr.Samples(data, {"x": dr.Window("camera", [-1, 0], size=(10, 11), dtype="f4")}).take([6, 0, 15])
    assert_identical(got, {**want, "x": want["x"].reshape(3, 2, 330)})


def test_a_missing_frame_leaves_a_hole_and_shifts_nothing(tmp_path):
    camera = ArrayColumn(frames(16), kind="image", faults=[2])
    data = packs.dataset(tmp_path, {"camera": camera}, missing=[Problem("a frame")])
    features = open_partial(dr.embed(data, tmp_path / "features", mean_colour))[0]["camera"]
    np.testing.assert_allclose(features[[0, 1, 3, 4]], mean_colour(frames(16)[[0, 1, 3, 4]]), rtol=1e-6)
    with pytest.raises(dr.DataError, match="row 2 is torn"):
        features[2]


def test_a_stopped_run_continues_and_a_finished_one_is_free(data, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "MIN_SHARD_BYTES", 7 * 12 * 16 * 3)
    monkeypatch.setattr("demoreel.output.parts._MAX_THREADS", 1)
    out, rest, again = tmp_path / "features", Scaled(1), Scaled(1)
    with pytest.raises(KeyboardInterrupt):
        dr.embed(data, out, Scaled(1, most=6), batch_size=4)
    with pytest.raises(dr.DataError, match="unfinished"):
        dr.open(out)
    dr.embed(data, out, rest, batch_size=4)
    dr.embed(data, out, again)
    assert (rest.seen, again.seen) == ([4, 3, 3], [])
    assert_identical(all_of(out), mean_colour(frames(16)).astype("f4"))


def test_other_weights_under_the_same_name_are_noticed(data, tmp_path):
    first = all_of(dr.embed(data, tmp_path / "features", Scaled(1)))
    assert_identical(all_of(dr.embed(data, tmp_path / "features", Scaled(2))), first * 2)


def test_an_encoder_may_return_a_tensor_that_needs_gradients(data, tmp_path):
    torch = pytest.importorskip("torch")
    weight = torch.ones((), requires_grad=True)
    out = dr.embed(data, tmp_path / "features", lambda batch: torch.from_numpy(batch)[:, 0, 0].bfloat16() * weight)
    assert_identical(all_of(out), frames(16)[:, 0, 0].astype("f4"))


@pytest.mark.parametrize("encoder", [lambda b: b, lambda b: mean_colour(b)[:1], lambda b: None, lambda b: {"x": b}])
def test_a_wrong_result_is_explained(data, tmp_path, encoder):
    with pytest.raises(ValueError, match=r"must return numbers of shape \(2, D\)"):
        dr.embed(data, tmp_path / "features", encoder)


def test_features_of_varying_width_are_refused(data, tmp_path):
    with pytest.raises(dr.DataError, match=r"is float32 \(16,\), but the field is float32 \(2,\)"):
        dr.embed(data, tmp_path / "features", lambda batch: np.eye(len(batch)))


def test_what_cannot_be_embedded_is_refused(data, tmp_path):
    floats = packs.dataset(tmp_path, {"camera": ArrayColumn(frames(16) / 255, kind="image")})
    with pytest.raises(ValueError, match="needs uint8"):
        dr.embed(floats, tmp_path / "features")
    with pytest.raises(ValueError, match="no camera among the chosen fields"):
        dr.embed(data, tmp_path / "features", mean_colour, fields=["task"])
    with pytest.raises(ValueError, match="batch_size"):
        dr.embed(data, tmp_path / "features", mean_colour, batch_size=0)
    with pytest.raises(TypeError, match="name or a function"):
        dr.embed(data, tmp_path / "features", None)


def test_without_timm_the_command_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    record(tmp_path / "demo.hdf5", episodes=1)
    outcome = run("embed", tmp_path / "demo.hdf5", tmp_path / "features")
    assert outcome.status == 2
    assert "pip install 'demoreel[embed]'" in outcome.err
