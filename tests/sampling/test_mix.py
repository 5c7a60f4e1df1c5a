import json
import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders.episodes import arm, assert_same_batch, counting, dataset, everything

FIXTURES = Path(__file__).parents[1] / "fixtures"


def counted(path, lengths):
    return dr.Samples(counting(path, lengths), {"x": dr.Window("obs")})


def test_vectors_are_widened_with_masks_and_filler_enters_no_statistics(tmp_path):
    def member(name, action_width, state_width, mean):
        rng = np.random.default_rng(action_width)
        episode = {"action": rng.normal(mean, 1, (10, action_width)), "state": rng.normal(size=(10, state_width))}
        windows = {"action": dr.Window("action", [0]), "state": dr.Window("state")}
        return dr.Samples(dataset(tmp_path / name, [episode]), windows, [dr.Normalize("action")])

    members = [member("a", 7, 8, 5), member("b", 14, 20, -5)]
    mix = dr.Mix(members)
    batch = everything(mix)
    assert (batch["action"].shape, batch["state"].shape) == ((20, 1, 14), (20, 20))
    assert (~batch["action_dim_is_pad"]).sum(axis=1).tolist() == [7] * 10 + [14] * 10
    assert (~batch["state_dim_is_pad"]).sum(axis=1).tolist() == [8] * 10 + [20] * 10
    assert not batch["action"][:10, :, 7:].any()
    np.testing.assert_allclose(batch["action"][:10, 0, :7].std(axis=0), 1)
    _, _, step = mix.locate(3)
    np.testing.assert_allclose(mix.recipes[0].invert(mix[3])["action"][0], dr.open(tmp_path / "a")[0]["action"][step])


def test_a_missing_camera_is_masked(tmp_path):
    data, action = arm(tmp_path, [4], task="wipe"), {"action": dr.Window("action")}
    seeing = dr.Samples(
        data,
        {**action, "wrist": dr.Window("image", [-1, 0]), "text": dr.Window("task")},
        [dr.Mask("wrist", "unseen", true_for="padding")],
    )
    mix = dr.Mix([dr.Samples(data, action), seeing])
    batch = everything(mix)
    assert batch["dataset_index"].tolist() == [0] * 4 + [1] * 4
    assert batch["wrist_is_missing"].tolist() == [True] * 4 + [False] * 4
    assert batch["wrist_is_pad"][:4].all() and not batch["wrist"][:4].any()
    assert batch["unseen"][:4].all()
    assert batch["text"] == [""] * 4 + ["wipe"] * 4
    np.testing.assert_array_equal(batch["wrist"][5], seeing[mix.locate(5)[2]]["wrist"])
    mix.recipes[0].save(tmp_path / "recipe.toml")
    assert dr.Recipe.load(tmp_path / "recipe.toml").live().observe({"action": np.zeros(7)})["wrist_is_missing"]


def test_formats_and_rates_mix():
    rlds, lerobot = dr.open(FIXTURES / "rlds", split="train", fps=10), dr.open(FIXTURES / "lerobot_v30")
    windows = {"step": dr.Window("@step", seconds=[0, 0.1])}
    batch = everything(dr.Mix([dr.Samples(rlds, windows), dr.Samples(lerobot, windows)]))
    real = ~batch["step_is_pad"][:, 1]
    assert set(zip(batch["dataset_index"][real], np.diff(batch["step"])[real, 0], strict=True)) == {(0, 1), (1, 3)}


@pytest.mark.parametrize(
    ("options", "counts"),
    [({}, [10, 30]), ({"weights": [3, 1]}, [30, 10]), ({"weights": [3, 1], "balance": True, "length": 8}, [4, 4])],
)
def test_proportions_are_exact_in_each_epoch(tmp_path, options, counts):
    mix = dr.Mix([counted(tmp_path / "a", [10]), counted(tmp_path / "b", [30])], **options)
    assert np.bincount(np.concatenate([batch["dataset_index"] for batch in dr.Loader(mix, 7)])).tolist() == counts


def test_every_sample_is_used_before_any_repeats(tmp_path):
    loader = dr.Loader(dr.Mix([counted(tmp_path / "a", [10]), counted(tmp_path / "b", [30])], [3, 1]), 40)
    seen = [batch["x"][batch["dataset_index"] == 1] for _ in range(3) for batch in loader]
    assert sorted(np.concatenate(seen).ravel()) == list(range(30))


def drawing_mix(path):
    windows = {"image": dr.Window("image", [-1, 0]), "goal": dr.Window("state", origin="goal")}
    steps = [dr.RandomCrop("image", (8, 8)), dr.ColorJitter("image", brightness=0.3)]
    members = [dr.Samples(arm(path / str(n), seed=n), windows, steps, goal=dr.Goal("uniform")) for n in range(2)]
    return dr.Mix(members, [1, 3], length=48)


def test_resume_is_exact_with_goals_and_augmentation_under_other_ranks(tmp_path):
    mix = drawing_mix(tmp_path)
    (whole,) = dr.Loader(mix, 48, seed=2)
    before = dr.Loader(mix, 3, seed=2, rank=0, world_size=2)
    list(islice(before, 2))
    for rank in range(3):
        after = dr.Loader(pickle.loads(pickle.dumps(mix)), 12, seed=2, rank=rank, world_size=3)
        after.load_state_dict(json.loads(json.dumps(before.state_dict())))
        (batch,) = after
        assert_same_batch(batch, {key: values[12 + rank :: 3] for key, values in whole.items()})


def test_a_state_saved_by_version_1_resumes_to_the_same_draws(tmp_path):
    saved = json.loads((FIXTURES / "loader_state_v1.json").read_text())
    windows = {"step": dr.Window("@step"), "goal": dr.Window("obs", origin="goal")}
    members = [dr.Samples(counting(tmp_path / str(n), [n, 9]), windows, goal=dr.Goal("uniform")) for n in (5, 12)]
    loader = dr.Loader(dr.Mix(members, [1, 2]), 8, seed=5)
    loader.load_state_dict(saved["mix_state"])
    assert [goal for batch in loader for goal in batch["goal"].ravel()] == saved["goals_in_rest_of_mix"]


def test_a_state_for_other_proportions_is_refused(tmp_path):
    members = [counted(tmp_path / "a", [10]), counted(tmp_path / "b", [30])]
    with pytest.raises(ValueError, match="the proportions differ"):
        dr.Loader(dr.Mix(members, [1, 1])).load_state_dict(dr.Loader(dr.Mix(members)).state_dict())


@pytest.mark.parametrize(
    ("window", "options", "message"),
    [
        (
            dr.Window("image", size=(4, 4)),
            {},
            r"\(12, 16, 3\) in dataset 0 but image uint8 \(4, 4, 3\) in 1.*same size",
        ),
        (dr.Window("image", [0]), {}, "same number of slots"),
        (dr.Window("state"), {}, "different names"),
        (dr.Window("image"), {"weights": [1]}, "Give 2 weights"),
        (dr.Window("image"), {"weights": [1, 1e-4]}, "no room for the rarest dataset. Give length="),
    ],
)
def test_a_mix_that_cannot_work_says_why(tmp_path, window, options, message):
    data = arm(tmp_path)
    with pytest.raises(ValueError, match=message):
        dr.Mix([dr.Samples(data, {"x": dr.Window("image")}), dr.Samples(data, {"x": window})], **options)
