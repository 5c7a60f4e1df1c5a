"""Five steps, observations 0 to 4 and actions 10 to 14, as each original loader serves them."""

import numpy as np
import pytest

import demoreel as dr
from builders.episodes import arm, counting, dataset, everything

NEXT = dr.Goal("uniform", 1, 1)
RAW = {"normalize": None}
TWO_TWO = {"window_size": 2, "future_action_window_size": 2, **RAW}
CHUNKED = {"backward_windows_size": 1, "backward_delta": 2, "forward_window_size": 2}
STACKED = {"action": "action", "frame_stack": 2, "seq_length": 3}
THREE = {"action_indices": range(3), **RAW}

# The preset, its options, the count, and for each key its first and last sample.
EXAMPLES = [
    (
        "diffusion_policy",
        {"horizon": 4, "pad_before": 1, "pad_after": 1, **RAW},
        4,
        {"obs": "0 0 1 2 | 2 3 4 4", "action": "10 10 11 12 | 12 13 14 14"},
    ),
    (
        "robomimic",
        STACKED,
        5,
        {"obs": "0 0 1 2 | 3 4 4 4", "action": "10 10 11 12 | 13 14 14 14", "pad_mask": "0 1 1 1 | 1 1 0 0"},
    ),
    (
        "robomimic",
        {**STACKED, "pad_frame_stack": False, "pad_seq_length": False, "goals": {"goal": "obs"}},
        2,
        {
            "obs": "0 1 2 3 | 1 2 3 4",
            "action": "10 11 12 13 | 11 12 13 14",
            "pad_mask": "1 1 1 1 | 1 1 1 1",
            "goal": "2 | 2",
        },
    ),
    (
        "octo",
        {"window_size": 2, "action_horizon": 3, **RAW},
        5,
        {
            "obs": "0 0 | 3 4",
            "timestep_pad_mask": "0 1 | 1 1",
            "action": "10 11 12 10 11 12 | 13 14 14 14 14 14",
            "action_pad_mask": "1 1 1 1 1 1 | 1 1 1 1 1 0",
        },
    ),
    ("openvla", TWO_TWO, 5, {"obs": "0 0 | 3 4", "pad_mask": "0 1 | 1 1", "action": "10 10 11 12 | 13 14 0 0"}),
    ("openvla", {**TWO_TWO, "absolute": [0]}, 5, {"action": "10 10 11 12 | 13 14 14 14"}),
    ("openvla", {**TWO_TWO, "goal": NEXT}, 5, {"action": "10 10 11 0 | 13 14 0 0"}),
    ("openvla", {**TWO_TWO, "goal": NEXT, "absolute": [0]}, 5, {"action": "10 10 11 11 | 13 14 14 14"}),
    ("openvla_oft", TWO_TWO, 3, {"obs": "0 0 | 1 2", "pad_mask": "0 1 | 1 1", "action": "10 10 11 12 | 11 12 13 14"}),
    ("chunk_act_obs", CHUNKED, 5, {"obs": "0 0 | 2 4", "pad_mask": "0 1 | 1 1", "action": "10 11 12 | 14 0 0"}),
    ("chunk_act_obs", {**CHUNKED, "absolute": [0]}, 5, {"action": "10 11 12 | 14 14 14"}),
    ("openpi", {"action_horizon": 3, **RAW}, 5, {"obs": "0 | 4", "action": "10 11 12 | 14 14 14"}),
    ("openpi", {"action_horizon": 3, "state": "obs", "delta": [0], **RAW}, 5, {"action": "10 11 12 | 10 10 10"}),
    ("groot", THREE, 5, {"obs": "0 | 4", "action": "10 11 12 | 14 14 14"}),
    ("groot", {**THREE, "not_absolute": ["action"]}, 5, {"action": "10 11 12 | 14 0 0"}),
    ("groot", {**THREE, "allow_padding": False}, 3, {"obs": "0 | 2", "action": "10 11 12 | 12 13 14"}),
    (
        "umi",
        {"obs_horizon": 2, "action_horizon": 3, "stride": 1, **RAW},
        3,
        {"obs": "0 0 | 1 2", "action": "10 11 12 | 12 13 14"},
    ),
    (
        "wholearm",
        {"state": "action", "history_horizon": 1, "action_horizon": 3},
        4,
        {
            "obs": "0 0 | 3 2",
            "obs_is_pad": "0 1 | 0 0",
            "action": "11 12 13 | 14 14 14",
            "action_is_pad": "0 0 0 | 0 1 1",
        },
    ),
    ("wholearm", {"state": "action", "action_horizon": 3, "action_delta": True}, 4, {"action": "1 1 1 | 1 0 0"}),
    (
        "wholearm",
        {"state": "action", "freq": 10, "history_horizon": 1, "action_horizon": 3},
        3,
        {"obs": "0 0 | 2 0", "action": "12 14 14 | 14 14 14", "action_is_pad": "0 0 1 | 0 1 1"},
    ),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return counting(tmp_path_factory.mktemp("data"), [5], fps=20)


def shown(samples, key, indices=(0, -1)):
    return " | ".join(" ".join(f"{value:g}" for value in np.ravel(samples[index][key])) for index in indices)


@pytest.mark.parametrize(("name", "options", "count", "expected"), EXAMPLES)
def test_first_and_last_sample(data, tmp_path, name, options, count, expected):
    samples = getattr(dr.presets, name)(data, "obs", **options)
    assert (len(samples), {key: shown(samples, key) for key in expected}) == (count, expected)
    samples.recipe.save(tmp_path / "recipe.json")
    assert dr.Recipe.load(tmp_path / "recipe.json") == samples.recipe


def test_robomimic_normalizes_its_action_apart(data):
    samples = dr.presets.robomimic(data, "obs", **STACKED, normalize_action="min_max")
    assert (shown(samples, "action"), shown(samples, "obs")) == ("-1 -1 -0.5 0 | 0.5 1 1 1", "0 0 1 2 | 3 4 4 4")


def test_mask_shapes(tmp_path):
    data = arm(tmp_path)
    assert dr.presets.robomimic(data, "state", **STACKED)[0]["pad_mask"].shape == (4, 1)
    sample = dr.presets.octo(data, ["state", "task"], goals={"goal": "image"}, size=(8, 8))[0]
    assert sample["action"].shape == sample["action_pad_mask"].shape == (2, 4, 7)
    assert (sample["goal"].shape, sample["task"]) == ((8, 8, 3), "")


def test_lerobot(data):
    samples = dr.presets.lerobot(data, {"obs": [-0.05, 0], "action": [0, 0.05, 0.1]}, ["task"])
    assert (len(samples), shown(samples, "obs"), shown(samples, "obs_is_pad")) == (5, "0 0 | 3 4", "1 0 | 0 0")
    assert (shown(samples, "action"), shown(samples, "action_is_pad")) == ("10 11 12 | 14 14 14", "0 0 0 | 0 1 1")
    with pytest.raises(ValueError, match="not multiples of 1/20 s"):
        dr.presets.lerobot(data, {"action": [0.051]})


@pytest.mark.parametrize(
    ("sim", "second", "last", "mask"),
    [(True, "11 12 13 14 0", "14 0 0 0 0", "0 1 1 1 1"), (False, "10 11 12 13 14", "13 14 0 0 0", "0 0 1 1 1")],
)
def test_act(data, sim, second, last, mask):
    samples, by_step = dr.presets.act(data, "obs", chunk=5, sim=sim, **RAW), {}
    for epoch in range(40):
        samples.set_epoch(epoch)
        by_step[samples[0]["obs"].item()] = shown(samples, "action", [0]), shown(samples, "is_pad", [0])
    assert len(samples) == 1
    assert (by_step[0], by_step[1][0], by_step[4]) == (("10 11 12 13 14", "0 0 0 0 0"), second, (last, mask))


def test_umi_holds_frames_and_interpolates_numbers(tmp_path):
    steps = np.arange(5, dtype=np.float32)[:, None]
    image = np.broadcast_to(steps.astype(np.uint8).reshape(5, 1, 1, 1), (5, 1, 1, 1))
    data = dataset(tmp_path, [{"obs": steps, "action": steps + 10, "image": image}])
    samples = dr.presets.umi(
        data, ["image", "obs"], action_horizon=2, stride=2, latency=0.5, action_padding=True, **RAW
    )
    assert (len(samples), shown(samples, "image", [0, 1, 4])) == (5, "0 0 | 1 1 | 2 4")
    assert shown(samples, "obs", [0, 1, 4]) == "0 0.5 | 0 1.5 | 2.5 4"
    assert shown(samples, "action", [0, 3, 4]) == "10 12 | 13 13 | 14 14"


def test_umi_poses_are_relative_to_the_newest_and_come_back(tmp_path):
    poses = np.random.default_rng(0).uniform(-1, 1, (30, 7))
    data = dataset(tmp_path, [{"position": poses[:, :3], "turn": poses[:, 3:6], "action": poses}])
    samples = dr.presets.umi(data, ["position", "turn"], action_horizon=2, pose=("position", "turn"))
    batch = everything(samples)
    np.testing.assert_allclose(batch["pose"][:, 1, 3:], np.tile([1, 0, 0, 0, 1, 0], (27, 1)), atol=1e-9)
    np.testing.assert_allclose(samples.recipe.invert(batch)["action"][:, 1], poses[3:], atol=1e-9)


def test_what_a_zero_filled_slot_holds_depends_on_the_order_of_operations(data):
    assert shown(dr.presets.openvla(data, "obs", future_action_window_size=1), "action", [-1]) == "1 0"
    groot = dr.presets.groot(data, "obs", action_indices=range(2), not_absolute=["action"], normalize="mean_std")
    np.testing.assert_allclose(groot[-1]["action"].ravel(), np.array([14 - 12, 0 - 12]) / np.sqrt(2), rtol=1e-6)
    act = dr.presets.act(data, "obs", chunk=6)
    np.testing.assert_allclose(act[0]["action"][-1], -12 / np.sqrt(2), rtol=1e-6)


def test_openpi_fits_on_deltas_with_their_padding_and_then_widens(data):
    batch = everything(dr.presets.openpi(data, {"state": "obs"}, action_horizon=3, delta=[0], width=4))
    assert (batch["action"][..., 0].mean(), batch["action"][..., 0].std()) == pytest.approx((0, 1), abs=1e-6)
    assert not batch["action"][..., 1:].any()
    assert batch["state_dim_is_pad"][0].tolist() == [False, True, True, True]


def test_goals_do_not_replace_observations(data):
    sample = dr.presets.octo(data, ["obs"], goals=["obs"], **RAW)[1]
    assert (sample["obs"].ravel().tolist(), sample["goal/obs"].tolist()) == ([0, 1], [4])
    with pytest.raises(ValueError, match="Two windows would be named 'action'"):
        dr.presets.act(data, ["action"])


def test_a_checkpoints_statistics_keep_their_place_in_the_order(data):
    stats = {"obs": dr.Stats(q01=[0], q99=[8]), "action": dr.Stats(q01=[10], q99=[26])}
    assert shown(dr.presets.openvla(data, "obs", future_action_window_size=1, stats=stats), "action", [-1]) == "-0.5 0"
    wide = dict.fromkeys(["state", "action"], dr.Stats(mean=[10, 0], std=[2, 0]))
    assert (
        shown(dr.presets.openpi(data, {"state": "obs"}, action_horizon=1, width=2, stats=wide), "action") == "0 0 | 2 0"
    )


def test_actions_of_whole_numbers_are_normalized_and_act_floors_the_spread(tmp_path):
    data = dataset(tmp_path, [{"action": np.array([[2000], [3000]], np.int16), "obs": [[0], [0.002]]}])
    assert shown(dr.presets.diffusion_policy(data, "obs", horizon=1), "action") == "-1 | 1"
    assert abs(dr.presets.act(data, "obs")[0]["obs"].item()) == pytest.approx(0.1)


def test_octo_mixes_robots_of_different_widths(tmp_path):
    members = [dr.presets.octo(arm(tmp_path / str(width), width=width), "state") for width in (7, 14)]
    mask = dr.Mix(members)[0]["action_pad_mask"]
    assert (mask.shape, mask[0, 0].tolist()) == ((2, 4, 14), [True] * 7 + [False] * 7)
    assert "action_pad_mask" not in dr.stats(members[0])
