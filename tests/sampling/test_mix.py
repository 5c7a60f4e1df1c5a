import json
import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders.episodes import arm, assert_same_batch, counting, dataset, everything
from demoreel.dataset.field import parse_dimensions
from demoreel.sampling.batches import reader_of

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


OPENS = "gripper closed=0 open=1"
POSE = "delta xyz, delta rotvec, position gripper closed=0 open=1"
JOINTS = "{} position joints, position gripper closed=0 open=1"


def robot(path, said, transforms=(), unit=None):
    """One step whose action counts from 1. `said` is its width, its names, its dimensions, or the last two."""
    said = said if isinstance(said, tuple) else (said,)
    names, phrases = (next((one for one in said if isinstance(one, kind)), None) for kind in (list, str))
    width = len(names or parse_dimensions(phrases)) if names or phrases else said[0]
    data = dataset(path, [{"action": np.arange(1, width + 1, dtype=np.float32)[None]}], names and {"action": names})
    facts = {"dimensions": phrases, "units": unit}
    data = data.describe(**{fact: {"action": value} for fact, value in facts.items() if value})
    return dr.Samples(data, {"action": dr.Window("action", [0])}, transforms)


def rows(mix):
    """Each dataset's action as a text such as "12.3", with a dot for filler."""
    batch = everything(mix)
    filler = batch.get("action_dim_is_pad", np.zeros_like(batch["action"][:, 0], bool))
    assert not batch["action"][:, 0][filler].any()
    return [
        "".join("." if is_filler else f"{int(value):x}" for value, is_filler in zip(*pair, strict=True))
        for pair in zip(batch["action"][:, 0], filler, strict=True)
    ]


@pytest.mark.parametrize(
    ("robots", "expected"),
    [
        ([["a", "b", "c"], ["c", "b", "a"]], "123 321"),
        ([["b", "c"], ["a", "b", "c"]], ".12 123"),
        ([["a", "b", "c"], ["a", "d", "c"]], "123. 1.32"),
        ([["a", "b"], ["c", "d"], ["d", "c"]], "12.. ..12 ..21"),
        ([3, ["c", "b", "a"], 2], "123 123 12."),
        ([["j0", "j1", "j2"], ["j1", "j2"], ["motor_0", "motor_1"], ["a", "b"]], "123 12. 12. 12."),
        ([["joint1", "joint2", "joint10"], ["joint1", "joint10", "joint2"]], "123 132"),
        ([(["waist", "elbow", "gripper"], JOINTS.format(2)), (["pan", "jaw"], JOINTS.format(1))], "123 1.2"),
        ([["waist", "elbow", "wrist_angle", "gripper"], ["shoulder_pan.pos", "gripper.pos"]], "1234 1..2"),
        ([["shoulder", "elbow"], ["wrist_x", "wrist_roll"]], "12.. ..12"),
        ([(["pan", "lift"], "2 joints"), (["pan", "roll"], "2 joints")], "12. 1.2"),
        ([JOINTS.format(7), POSE, JOINTS.format(6)], "12345678...... .......7123456 123456.7......"),
        ([f"{JOINTS.format(3)}, {JOINTS.format(3)}", f"{JOINTS.format(2)}, {JOINTS.format(2)}"], "12345678 12.345.6"),
        (["2 position joints", "2 delta joints", "2 joints"], "12.. ..12 12.."),
        (["x, quat_xyzw", "x, quat_wxyz", "3 rotation"], "12345....... 1....2345... .........123"),
        (["x, rotvec", "3 rotation"], "1234 .123"),
        ([POSE, [f"j{number}" for number in range(6)]], "1234567...... .......123456"),
        ([POSE, 6], "1234567...... .......123456"),
        ([7, POSE], "1234567...... ......7123456"),
        (["position xyz, position euler_xyz, gripper", [f"j{n}" for n in range(6)]], "1234567...... .......123456"),
        ([["x", "y", "z"], 3], "123... ...123"),
        (["2 position", "position x, position y"], "12.. ..12"),
        ([["pose_0", "pose_1"], ["joint_0", "joint_1"], ["motor_0", "motor_1"], "x, y"], "12.. ..12 ..12 12.."),
        ([POSE, "6 delta, position"], "1234567 1234567"),
        ([(["x", "y"], "delta x, delta y"), ["x", "y"]], "12 12"),
        (["x, gripper closed=0 open=1", "x, gripper closed=1 open=0"], "12. 1.2"),
    ],
)
def test_dimensions_that_differ_never_share_a_column(tmp_path, robots, expected):
    members = [robot(tmp_path / str(number), said) for number, said in enumerate(robots)]
    mix = dr.Mix(members)
    assert rows(mix) == expected.split()
    mix.save_recipes(tmp_path / "mix.json")
    for number, member in enumerate(members):
        recipe = dr.Recipe.load(tmp_path / "mix.json", dataset=number)
        assert_same_batch(recipe.apply(member[0]), mix[number])
        np.testing.assert_array_equal(recipe.invert(mix[number])["action"], member[0]["action"])
    assert [row.rstrip(".") for row in rows(dr.Mix(members, by_position=True))] == [
        "123456789"[: member.recipe.shapes["action"][1]] for member in members
    ]


def test_a_field_that_is_named_a_pose_shares_no_column_with_joints(tmp_path):
    keys = ["ee_pose", "joint_pos", "state", "tcp"]
    data = dataset(tmp_path, [{key: np.ones((2, 2)) for key in ["action", *keys]}])
    mix = dr.Mix([dr.Samples(data, {"state": dr.Window(key)}) for key in keys])
    assert everything(mix)["state"][::2].tolist() == [[1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0]]


def test_a_state_for_other_columns_is_refused(tmp_path):
    members = [robot(tmp_path / "a", POSE), robot(tmp_path / "b", 6)]
    in_place, lined_up = dr.Loader(dr.Mix(members, by_position=True)), dr.Loader(mix := dr.Mix(members))
    with pytest.raises(ValueError, match=r"other columns.*by_position=True"):
        lined_up.load_state_dict(in_place.state_dict())
    with pytest.raises(ValueError, match=r"other columns.*the same datasets"):
        in_place.load_state_dict(lined_up.state_dict())
    again = dr.Mix([dr.Samples(reader_of(one).data, recipe) for one, recipe in zip(members, mix.recipes, strict=True)])
    dr.Loader(again).load_state_dict(lined_up.state_dict())


def test_a_mix_of_equal_or_unnamed_fields_does_no_more_work(tmp_path):
    joined = [[dr.Slice("action", [0], key), dr.Concat(["action", key], "action")] for key in ("grip", "hand")]
    for number, members in enumerate([[(POSE,)] * 2, [(["a", "b"],)] * 2, [(2, steps) for steps in joined]]):
        members = [robot(tmp_path / f"{number}_{n}", *one) for n, one in enumerate(members)]
        assert [len(recipe.transforms) - len(members[0].recipe.transforms) for recipe in dr.Mix(members).recipes] == [
            1,
            1,
        ]


@pytest.mark.parametrize(
    ("first", "second", "width"),
    [
        (("2 joints", (), "rad"), ("2 joints", (), "deg"), 4),
        (("2 joints", [dr.Normalize("action")], "rad"), ("2 joints", [dr.Normalize("action")], "deg"), 2),
        ((OPENS,), ("gripper closed=1 open=-1", [dr.Rescale("action", (1, -1), (0, 1))]), 1),
        ((OPENS,), ("gripper closed=1 open=0", [lambda batch: {**batch, "action": 1 - batch["action"]}]), 1),
        ((POSE,), (POSE, [lambda batch: {**batch, "action": batch["action"] / 20}]), 7),
        (("position xyz",), ("position xyz", [lambda batch: {**batch, "action": batch["action"] / 20}]), 3),
        ((POSE,), (6, [lambda batch: {**batch, "action": batch["action"] / 20}]), 13),
        ((OPENS, [dr.Normalize("action")]), ("gripper closed=0 open=90", [dr.Normalize("action")]), 1),
        ((OPENS, [dr.Normalize("action")]), ("gripper closed=90 open=0", [dr.Normalize("action")]), 2),
        ((OPENS,), ("gripper closed=1 open=-1", [dr.Gripper("action", "absolute")]), 1),
        ((OPENS,), ("gripper closed=1 open=0", [dr.Gripper("action", "binarize")]), 2),
        (("quat_xyzw", [dr.Rotation("action", "quat_xyzw", "rotvec")]), ("rotvec",), 3),
        (("2 position joints",), ("2 position joints", [dr.Relative("action", "action")]), 4),
    ],
)
def test_columns_follow_what_the_transforms_make_of_the_values(tmp_path, first, second, width):
    assert dr.Mix([robot(tmp_path / "a", *first), robot(tmp_path / "b", *second)])[0]["action"].shape == (1, width)


@pytest.mark.parametrize(
    "own", [dr.Slice("action", [2, 1, 0]), lambda batch: {**batch, "action": batch["action"][..., ::-1]}]
)
def test_a_script_that_reorders_by_itself_is_not_undone(tmp_path, own):
    mix = dr.Mix([robot(tmp_path / "a", ["a", "b", "c"]), robot(tmp_path / "b", ["c", "b", "a"], [own])])
    assert rows(mix) == ["123", "321"]


def test_filler_gives_way_and_masks_move_with_their_dimensions(tmp_path):
    steps = [dr.Widen("action", 5), dr.Mask("action", "real", last_axis="dims"), dr.Rename("real", "loss_mask")]
    blind = dr.Samples(counting(tmp_path / "c", [1]), {"obs": dr.Window("obs")})
    mix = dr.Mix([robot(tmp_path / "a", "2 joints, gripper", steps), robot(tmp_path / "b", "gripper, x", steps), blind])
    assert rows(mix) == ["123..", "..12.", "....."]
    batch = everything(mix)
    np.testing.assert_array_equal(batch["loss_mask"][:, 0], ~batch["action_dim_is_pad"])
    assert mix.recipes[1].invert(mix[1])["action"].tolist() == [[1, 2]]


def test_the_values_tell_targets_from_deltas(tmp_path):
    state = np.random.default_rng(0).normal(size=(300, 2)).cumsum(axis=0)
    actions = {"targets": state[1:], "deltas": np.diff(state, axis=0)}
    datasets = [dataset(tmp_path / name, [{"state": state[:-1], "action": own}]) for name, own in actions.items()]
    mix = dr.Mix([dr.Samples(data, {"action": dr.Window("action")}) for data in datasets])
    assert mix.take([0, -1])["action_dim_is_pad"].tolist() == [[False, False, True, True], [True, True, False, False]]


def test_depth_in_different_units_is_refused(tmp_path):
    data = dataset(tmp_path, [{"action": np.zeros((2, 1)), "depth": np.ones((2, 4, 4), np.float32)}])
    members = [dr.Samples(data.describe(units={"depth": unit}), {"depth": dr.Window("depth")}) for unit in ("m", "mm")]
    with pytest.raises(ValueError, match="'depth' is in m in dataset 0 but in mm in 1"):
        dr.Mix(members)


def named_arms(path):
    names = [["a", "b", "c"], ["c", "a"]]
    return [arm(path / str(len(own)), width=len(own), names={"action": own, "state": own}) for own in names]


def mix_of_named_arms(datasets):
    windows = {"action": dr.Window("action", [0, 1]), "state": dr.Window("state"), "image": dr.Window("image")}
    steps = [dr.Relative("action", "state"), dr.Normalize("action"), dr.RandomFlip("image", probability=1)]
    return dr.Mix([dr.Samples(data[:2], windows, steps) for data in datasets], [1, 3], length=400)


def test_the_validation_twin_keeps_weights_columns_and_statistics(tmp_path):
    datasets = named_arms(tmp_path)
    mix = mix_of_named_arms(datasets)
    twin = pickle.loads(pickle.dumps(mix)).on([data[2:] for data in datasets])
    assert twin.recipes == mix.recipes
    assert np.bincount(everything(twin)["dataset_index"]).tolist() == [6, 18]
    _, _, step = twin.locate(-1)
    np.testing.assert_array_equal(twin[-1]["image"], datasets[1][2]["image"][step])
    np.testing.assert_allclose(twin.recipes[1].invert(twin[-1])["action"][0], datasets[1][2]["action"][step], atol=1e-5)
    with pytest.raises(ValueError, match="a dataset for each of the 2"):
        mix.on(datasets[0])
    with pytest.raises(ValueError, match="recipes of one mix in its order"):
        dr.Mix([dr.Samples(data, recipe) for data, recipe in zip(datasets, mix.recipes, strict=True)][::-1])


def test_the_recipes_of_a_mix_saved_by_version_1_give_the_same_values(tmp_path):
    datasets, path = named_arms(tmp_path), FIXTURES / "mix_recipes_v1.json"
    again = [dr.Samples(data[:2], dr.Recipe.load(path, dataset=number)) for number, data in enumerate(datasets)]
    loaded, fitted = everything(dr.Mix(again, [1, 3], length=400)), everything(mix_of_named_arms(datasets))
    assert loaded.keys() == fitted.keys()
    for key, values in fitted.items():
        np.testing.assert_allclose(loaded[key], values, atol=1e-5)
    for dataset_number in (None, 2):
        with pytest.raises(dr.DataError, match=r"dataset=\): 0 for 'data.hdf5', 1 for"):
            dr.Recipe.load(path, dataset=dataset_number)


@pytest.mark.parametrize("name", ["mix.json", "mix.yaml", "mix.toml"])
def test_the_recipes_of_a_mix_replace_only_their_like(tmp_path, name):
    mix, path = mix_of_named_arms(named_arms(tmp_path)), tmp_path / name
    mix.save_recipes(path)
    mix.save_recipes(path)
    assert dr.Recipe.load(path, dataset=1) == mix.recipes[1]
    with pytest.raises(FileExistsError, match="A source is never written to"):
        mix.save_recipes(tmp_path / "2" / "data.hdf5")
    with pytest.raises(FileExistsError, match="is not a recipe"):
        mix.recipes[0].save(path)
    mix.recipes[0].save(path.with_stem("one"))
    with pytest.raises(FileExistsError, match="is not the recipes of a mix"):
        mix.save_recipes(path.with_stem("one"))
