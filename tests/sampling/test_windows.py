import numpy as np
import pytest

import demoreel as dr
from builders.episodes import arm, counting, dataset, everything


def read(data, window, **options):
    batch = everything(dr.Samples(data, {"x": window}, **options))
    return batch["x"].reshape(len(batch["x"]), -1).tolist(), batch.get("x_is_pad")


def test_a_chunk_past_the_end_repeats_the_edge_and_its_mask_survives(tmp_path):
    data = counting(tmp_path, [3])
    windows = {"action": dr.Window("action", range(4))}
    sample = dr.Samples(data, windows)[1]
    assert sample["action"].ravel().tolist() == [11, 12, 12, 12]
    assert sample["action_is_pad"].tolist() == [False, False, True, True]
    samples = dr.Samples(data, windows, [dr.Rename("action", "chunk"), dr.Normalize("chunk", "min_max")])
    (batch,) = dr.Loader(samples, shuffle=False)
    assert batch["chunk"][1].ravel().tolist() == [0, 1, 1, 1]
    assert batch["chunk_is_pad"][1].tolist() == [False, False, True, True]


def test_windows_never_cross_episodes_and_follow_a_selection(tmp_path):
    samples = dr.Samples(counting(tmp_path, [2, 3, 2]).select([2, 0]), {"x": dr.Window("obs", [-1, 1])})
    assert everything(samples)["x"][..., 0].tolist() == [[200, 201], [200, 201], [0, 1], [0, 1]]
    assert [samples.locate(index) for index in (0, -1)] == [("demo_2", 0), ("demo_0", 1)]


def test_an_int_gives_no_time_axis_and_no_mask(tmp_path):
    windows = {"now": dr.Window("obs"), "wide": dr.Window("obs", dtype="float64"), "text": dr.Window("task")}
    samples = dr.Samples(counting(tmp_path, [3], task="stack"), windows)
    assert {key: np.shape(value) for key, value in samples[0].items()} == {"now": (1,), "wide": (1,), "text": ()}
    assert (samples[0]["now"].dtype, samples[0]["wide"].dtype) == (np.float32, np.float64)
    assert samples.take([2, 0, 2])["text"] == ["stack"] * 3
    assert samples.take([])["now"].shape == (0, 1)
    assert len(list(samples)) == 3


@pytest.mark.parametrize(
    ("options", "second", "last"),
    [
        ({}, [10, 11, 13, 14], [12, 14, 14, 14]),
        ({"fill": "hold"}, [11, 11, 13, 13], [12, 14, 14, 14]),
        ({"fill": "zero"}, [0, 11, 13, 0], [12, 14, 0, 0]),
        ({"fill": "neutral"}, [10, 11, 13, 0], [12, 14, 0, 0]),
        ({"fill": "neutral", "absolute": [0]}, [10, 11, 13, 14], [12, 14, 14, 14]),
    ],
)
def test_fills_with_a_stride(tmp_path, options, second, last):
    values, is_pad = read(counting(tmp_path, [5]), dr.Window("action", range(-1, 3), stride=2, **options))
    assert (values[1], values[4]) == (second, last)
    assert is_pad[1].tolist() == [True, False, False, True]


def uneven(path, times=(0, 0.049, 0.098, 0.147, 0.3, 0.35)):
    return dataset(path, [{"action": np.arange(len(times), dtype=np.float32)[:, None], "timestamp": times}])


def test_hops_over_uneven_timestamps(tmp_path):
    window = dr.Window("action", [1, 2, 3], hop_rate=20, fill="hold")
    values, is_pad = read(uneven(tmp_path), window, anchors=dr.Anchors(min_seconds_left=0.05))
    assert values == [[2, 4, 5], [3, 4, 5], [4, 5, 5], [4, 5, 5], [5, 5, 5]]
    assert is_pad.sum(axis=1).tolist() == [0, 0, 1, 1, 2]


def test_seconds_mask_what_was_dropped(tmp_path):
    values, is_pad = read(uneven(tmp_path), dr.Window("action", seconds=[-0.05, 0.05, 0.15], tolerance=0.01))
    assert values[3] == [2, 3, 4]
    assert is_pad[3].tolist() == [False, True, False]


def test_time_without_timestamps_uses_the_rate(tmp_path):
    data = counting(tmp_path, [9], fps=30)
    assert read(data, dr.Window("obs", [1, 2], rate=10))[0][0] == [3, 6]
    assert read(data, dr.Window("obs", seconds=0.1))[0][0] == [3]
    with pytest.raises(ValueError, match=r"no step is within 0.001 s of 0.05 s"):
        read(data, dr.Window("obs", seconds=[0.05], tolerance=0.001))


def test_time_needs_timestamps_or_a_rate(tmp_path):
    with pytest.raises(ValueError, match=r"window 'x' cannot work.*neither timestamps nor a rate. Open it with fps="):
        read(counting(tmp_path, [3]), dr.Window("obs", seconds=[0.1]))


def test_time_that_runs_backwards_is_an_error(tmp_path):
    data = uneven(tmp_path, (0, 0.05, 0.1, 0.15, 0.12, 0.2, 0.25))
    with pytest.raises(dr.DataError, match=r"episode demo_0 runs backwards .* step 4"):
        read(data, dr.Window("action", [1], rate=10))


def test_latency_turns_the_short_way_round(tmp_path):
    turns = np.array([[0, 0, 3.0], [0, 0, -3.0], [0, 0, -2.0]])
    values, _ = read(dataset(tmp_path, [{"action": turns}]), dr.Window("action", latency=0.25, rotation="rotvec"))
    np.testing.assert_allclose(np.array(values)[:, 2], [3 + (2 * np.pi - 6) / 4, -2.75, -2])


def test_goals_lie_within_their_bounds_and_change_with_the_epoch(tmp_path):
    windows = {"step": dr.Window("@step"), "goal": dr.Window("@step", origin="goal")}
    windows["x"] = dr.Window("@step", range(5), until="goal")
    samples = dr.Samples(counting(tmp_path, [400]), windows, goal=dr.Goal("uniform", 1, 3))
    batch = everything(samples)
    distances = batch["goal"] - batch["step"]
    assert np.bincount(distances[:-3]).tolist() == pytest.approx([0, 132, 132, 132], abs=30)
    assert batch["goal"][-2:].tolist() == [399, 399]
    assert (batch["x"][:, -1] == batch["goal"]).all()
    assert ((~batch["x_is_pad"]).sum(axis=1) == distances + 1).all()
    samples.set_epoch(1)
    assert (everything(samples)["goal"] != batch["goal"]).mean() > 0.5


def test_goals_from_a_field_or_the_end(tmp_path):
    data = dataset(tmp_path, [{"action": [[1.0], [2.0], [3.0]], "goal": [1, 1, 2], "bad": [1, 3, 2]}])
    window = dr.Window("action", origin="goal")
    assert read(data, window)[0] == [[3], [3], [3]]
    assert read(data, window, goal=dr.Goal(field="goal"))[0] == [[2], [2], [3]]
    with pytest.raises(dr.DataError, match="'bad' of episode demo_0, step 1: it names the goal step 3"):
        read(data, window, goal=dr.Goal(field="bad"))


@pytest.mark.parametrize(
    ("anchors", "steps"),
    [
        (dr.Anchors(skip_first=2, skip_last=5), [2, 3, 4, 5]),
        (dr.Anchors(where={"demo": False}, skip_last=7), [2, 3]),
        (dr.Anchors(where={"action": lambda targets: targets[:, 0] == 1}), [4, 5, 6]),
        (dr.Anchors(present="waypoint"), [0, 9, 10]),
        (dr.Anchors(skip_idle="action"), [3, 4, 5, 6, 7, 8]),
        (dr.Anchors(skip_idle="action", idle="anywhere"), [3, 4, 6, 7, 8]),
    ],
)
def test_anchor_rules(tmp_path, anchors, steps):
    targets = np.array([0, 0, 0, 0, 1, 1, 1, 2, 3, 3, 3], np.float32)[:, None]
    episode = {"action": targets, "demo": np.arange(11) < 2, "waypoint": np.array([1, *[np.nan] * 8, 2, 2])}
    samples = dr.Samples(dataset(tmp_path, [episode] * 2), {"step": dr.Window("@step")}, anchors=anchors)
    assert everything(samples)["step"].tolist() == steps * 2


def test_idle_ends_leave_every_stream_alike(tmp_path):
    targets = np.array([0, 0, 0, 0, 1, 2, 3, 3, 3], np.float32)[:, None]
    data = dataset(tmp_path, [{"action": targets, "obs": np.arange(9)}])
    windows = {"action": dr.Window("action"), "obs": dr.Window("obs")}
    batch = everything(dr.Samples(data, windows, anchors=dr.Anchors(skip_idle="action")))
    assert (batch["action"].ravel().tolist(), batch["obs"].tolist()) == ([0, 1, 2, 3], [3, 4, 5, 6])


def test_one_step_per_episode_is_drawn_among_those_allowed(tmp_path):
    anchors = dr.Anchors(skip_first=2, one_per_episode=True)
    samples = dr.Samples(counting(tmp_path, [5, 2, 4]), {"x": dr.Window("obs")}, anchors=anchors)
    loader = dr.Loader(samples, shuffle=False)
    drawn = np.array([batch["x"].ravel() for _ in range(40) for batch in loader])
    assert [sorted(set(column)) for column in drawn.T] == [[2, 3, 4], [202, 203]]
    samples.set_epoch(7)
    assert samples.locate(0) == ("demo_0", drawn[7, 0])


def test_an_episode_listed_twice_is_two_samples(tmp_path):
    data, windows = counting(tmp_path, [3, 4]).select([0, 0, 1]), {"id": dr.Window("@episode")}
    samples = dr.Samples(data, windows, anchors=dr.Anchors(one_per_episode=True))
    assert everything(samples)["id"] == ["demo_0", "demo_0", "demo_1"]


def test_anchors_that_leave_nothing_warn(tmp_path):
    with pytest.warns(dr.DataWarning, match="No step of"):
        assert not len(dr.Samples(counting(tmp_path, [3]), {"x": dr.Window("obs")}, anchors=dr.Anchors(skip_last=3)))


def test_nan_is_never_cast_to_a_whole_number(tmp_path):
    with pytest.raises(dr.DataError, match=r"step 1.*int32 cannot hold"):
        read(dataset(tmp_path, [{"action": [[1], [np.nan]]}]), dr.Window("action", dtype="int32"))


def test_small_matrices_are_not_pictures_and_depth_is(tmp_path):
    shapes = {"camera_transforms": (2, 4, 4), "depth_cam/K": (3, 3), "action_mask": (4, 7)}
    episode = {key: np.ones((5, *shape)) for key, shape in {**shapes, "action": (2,)}.items()}
    fields = dataset(tmp_path, [{**episode, "images_depth/cam_high": np.ones((5, 6, 8), np.uint16)}]).fields
    assert [fields[key].kind for key in [*shapes, "images_depth/cam_high"]] == [*["numeric"] * 3, "depth"]


def test_a_seeded_split_by_episode(tmp_path):
    data = counting(tmp_path, [2] * 20)
    train, val = ([episode.id for episode in part] for part in data.train_val_split(0.2, seed=1))
    assert (len(train), len(val), len({*train, *val})) == (16, 4, 20)
    assert {episode.id for episode in data[::-1].train_val_split(0.2, seed=1)[1]} == set(val)
    assert [episode.id for episode in data.train_val_split(0.2, seed=2)[1]] != val


def test_samples_that_span_training_and_validation_warn(tmp_path):
    from builders.hdf5 import robomimic

    path, windows = robomimic(tmp_path / "a.hdf5", splits={"train": [0, 1], "valid": [2]}), {"a": dr.Window("actions")}
    with pytest.warns(dr.DataWarning, match="span the splits 'train' and 'valid'") as caught:
        spanning = dr.Samples(dr.open(path), windows, [dr.Normalize("a")])
    assert [warning.filename for warning in caught] == [__file__]
    training, validation = dr.Samples(dr.open(path, split="train"), windows), dr.open(path, split="valid")
    assert len(training) == 10
    assert len(training.on(validation))
    with pytest.raises(ValueError, match="training samples hold demo_2 of the split 'valid'"):
        spanning.on(validation)


def test_options_that_would_misread_a_known_field_are_refused(tmp_path):
    data = arm(tmp_path).describe(dimensions={"state": "position xyz, position quat_xyzw", "action": "7 delta joints"})
    with pytest.raises(ValueError, match=r"holds a rotation \(quat_xyzw\), which cannot be interpolated"):
        dr.Samples(data, {"state": dr.Window("state", latency=0.5)})
    with pytest.raises(ValueError, match="skip_idle takes positions, but 'action' holds deltas"):
        dr.Samples(data, {"state": dr.Window("state")}, anchors=dr.Anchors(skip_idle="action"))


@pytest.mark.parametrize(
    ("field", "options", "message"),
    [
        ("actoin", {}, "Did you mean 'action'"),
        ("action", {"offsets": [0.5]}, "whole steps"),
        ("action", {"offsets": []}, "empty"),
        ("action", {"offsets": range(10**12)}, "at most 1,000,000 slots"),
        ("action", {"offsets": [1], "seconds": [1]}, "takes the place of offsets"),
        ("action", {"fill": "zeros"}, "fill must be 'edge', 'hold', 'zero' or 'neutral'"),
        ("action", {"rate": 0}, "must be positive"),
        ("action", {"size": (8, 8)}, "not frames"),
        ("action", {"offsets": [0], "fill": "neutral", "absolute": [7]}, "is 7 wide"),
        ("image", {"size": 224}, r"size is \(height, width\)"),
        ("image", {"latency": 0.5}, "only floats can be interpolated"),
        ("task", {"dtype": "float32"}, "is text"),
    ],
)
def test_a_window_that_cannot_work_says_why_at_once(tmp_path, field, options, message):
    with pytest.raises((ValueError, TypeError, dr.DataError), match=message):
        dr.Samples(arm(tmp_path), {"x": dr.Window(field, **options)})
