import inspect
import json
import re
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import demoreel as dr
from builders.episodes import arm, assert_same_batch, dataset, everything
from demoreel import transforms as transforms_package
from demoreel.sampling.recipe import _transform_type
from demoreel.transforms.base import Transform

FIXTURES = Path(__file__).parents[1] / "fixtures"
WINDOWS = {
    "image": dr.Window("image", [-2, 0], size=(6, 8)),
    "state": dr.Window("state", [-1, 0]),
    "action": dr.Window("action", range(4)),
    "text": dr.Window("task"),
}
STEPS = [
    dr.Relative("action", "state", range(6)),
    dr.Normalize("action", "quantile", skip=[6]),
    dr.Normalize("state", "min_max", clip=0.5),
    dr.ToFloat("image", mean=0.5),
]
INVERTIBLE = st.sampled_from(
    [
        *(dr.Normalize(key, mode) for key in ("action", "state") for mode in ("mean_std", "min_max", "quantile")),
        *(dr.Relative("action", "state", range(3), against=against) for against in ("anchor", "previous")),
        dr.Relative("action", "state", [4, 2], to_dims=[0, 1]),
        dr.Relative("state", "state"),
        dr.Normalize("state", "quantile", clip=0.2),
        dr.Rescale("action", (0, 255), (1, -1), dims=-1),
    ]
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return arm(tmp_path_factory.mktemp("data"), task="lift", fps=10)


@pytest.fixture(scope="module")
def samples(data):
    return dr.Samples(data, WINDOWS, STEPS)


@given(st.lists(INVERTIBLE, max_size=5), st.sampled_from(["json", "yaml", "toml"]))
def test_round_trips_through_a_file(data, tmp_path_factory, transforms, suffix):
    assume(sum(isinstance(one, dr.Rescale) for one in transforms) < 2)  # twice is past float32's precision
    try:
        samples, raw = dr.Samples(data, WINDOWS, transforms), everything(dr.Samples(data, WINDOWS))
    except ValueError as error:
        assume(not re.search("different units|deltas already", str(error)))  # orders that make no sense
        raise
    path = tmp_path_factory.getbasetemp() / f"recipe.{suffix}"
    samples.recipe.save(path)
    recipe, batch = dr.Recipe.load(path), everything(samples)
    assert recipe == samples.recipe
    assert_same_batch(recipe.apply(raw), batch)
    np.testing.assert_allclose(recipe.invert(batch)["action"], raw["action"], atol=2e-4)
    assert_same_batch(batch, everything(samples))  # neither direction wrote into what it was given


@pytest.mark.parametrize("against", ["anchor", "previous"])
@pytest.mark.parametrize("frame", ["body", "world"])
def test_poses_come_back_through_other_forms(tmp_path, against, frame):
    poses = np.random.default_rng(0).uniform(-1, 1, (2, 20, 7))
    data, windows = dataset(tmp_path, [{"state": poses[0], "action": poses[1]}]), dict(list(WINDOWS.items())[1:3])
    relative = dr.Relative("action", "state", range(6), pose="euler_xyz", against=against, frame=frame)
    samples = dr.Samples(
        data, windows, [relative, dr.Rotation("action", "euler_xyz", "6d", [3, 4, 5]), dr.Normalize("action")]
    )
    np.testing.assert_allclose(samples.recipe.invert(everything(samples))["action"][:, 0], poses[1], atol=1e-9)


def test_a_recipe_saved_by_version_1_gives_the_same_values():
    recipe = dr.Recipe.load(FIXTURES / "recipe_v1" / "recipe.json")
    with (
        np.load(FIXTURES / "recipe_v1" / "raw.npz") as raw,
        np.load(FIXTURES / "recipe_v1" / "expected.npz") as expected,
    ):
        batch = recipe.apply(dict(raw))
        assert batch.keys() == expected.keys()
        for key, values in expected.items():
            np.testing.assert_allclose(batch[key], values, atol=1e-5, err_msg=key)


def test_a_file_can_name_every_public_transform():
    kinds = [kind for name in dr.__all__ if isinstance(kind := getattr(dr, name), type) and issubclass(kind, Transform)]
    assert [_transform_type(kind.__name__) for kind in kinds] == kinds


def test_a_transform_is_one_new_file_as_the_architecture_page_says(data, tmp_path, monkeypatch, request):
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")
    (tmp_path / "negate.py").write_text(page.split("## Add a transform")[1].split("```")[1].removeprefix("python"))
    monkeypatch.setattr(transforms_package, "__path__", [*transforms_package.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop("demoreel.transforms.negate"))
    negate = import_module("demoreel.transforms.negate").Negate("state")
    dr.Samples(data, WINDOWS, [negate]).recipe.save(tmp_path / "recipe.json")
    loaded = dr.Samples(data, dr.Recipe.load(tmp_path / "recipe.json"))
    np.testing.assert_array_equal(loaded[3]["state"], -dr.Samples(data, WINDOWS)[3]["state"])


def test_apply_takes_only_its_documented_arguments():
    assert list(inspect.signature(dr.Apply).parameters) == ["function", "keys", "inverse"]


def test_a_recipe_carries_its_statistics_to_validation_data(data, tmp_path):
    recipe = dr.Samples(data[:2], WINDOWS, STEPS).recipe
    assert_same_batch(everything(dr.Samples(data[2:], recipe)), recipe.apply(everything(dr.Samples(data[2:], WINDOWS))))
    with pytest.raises(ValueError, match=r"counts steps at 10 fps, but .* has 30"):
        dr.Samples(arm(tmp_path / "faster", fps=30), recipe)
    with pytest.raises(ValueError, match="The recipe was made for 'state'"):
        dr.Samples(arm(tmp_path, width=8), recipe)


@pytest.mark.parametrize(
    "history",
    [
        {"offsets": [-3, -1, 0]},
        {"offsets": [-2, -1, 0], "rate": 4, "fill": "hold"},
        {"seconds": [-0.3, 0]},
        {"offsets": [-2, 0], "shift": -1, "fill": "zero"},
        {"offsets": [-2, 0], "latency": -0.5},
    ],
)
def test_live_observations_become_the_samples_of_training(data, history):
    samples = dr.Samples(data[2:], {**WINDOWS, "past": dr.Window("state", **history)}, STEPS)
    live, episode = samples.recipe.live(), data[2]
    for _ in range(2):
        live.reset()
        for step in range(len(episode)):
            sample = samples[step]
            inputs = live.observe(
                {"image": episode["image"][step], "state": episode["state"][step].tolist(), "task": "lift"}
            )
            assert_same_batch(
                inputs, {key: value for key, value in sample.items() if key not in ("action", "action_is_pad")}
            )
            commands = live.commands({"action": sample["action"][:1]})
            assert commands.keys() == {"action"}
            np.testing.assert_allclose(commands["action"][0], episode["action"][step], atol=1e-5)
    assert len(live._history) <= 8


def test_live_hops_follow_the_times_given(tmp_path):
    times = np.cumsum(np.random.default_rng(0).uniform(0.02, 0.07, 40))
    data = dataset(tmp_path, [{"action": np.arange(40.0)[:, None], "timestamp": times}])
    windows = {
        "hops": dr.Window("action", [0, -1, -2], hop_rate=10),
        "ticks": dr.Window("action", [0, -1, -2], rate=10),
        "near": dr.Window("action", seconds=[-0.2, 0]),
    }
    samples = dr.Samples(data, {**windows, "goal": dr.Window("action", origin="goal")})
    live = samples.recipe.live()
    for step, time in enumerate(times):
        assert_same_batch(live.observe({"action": [step]}, time=time, goal={"action": [39]}), samples[step])


@pytest.mark.parametrize("jitter", [None, 2e-4])
def test_live_hops_as_training_did_on_float32_times(tmp_path, jitter):
    steps = np.arange(1200)
    data = dataset(tmp_path, [{"action": steps[:, None] * 1.0, "timestamp": (steps / 15).astype(np.float32)}])
    samples, rng = dr.Samples(data, {"x": dr.Window("action", [-2, -1, 0], rate=15)}), np.random.default_rng(0)
    live = samples.recipe.live()
    for step in range(40):
        time = jitter and step / 15 + rng.normal(0, jitter)
        assert_same_batch(live.observe({"action": [step]}, time=time), samples[step])


def test_live_takes_the_previous_action_and_invents_no_future(data):
    windows = {"state": dr.Window("state"), "last": dr.Window("action", [-2, -1], fill="zero")}
    samples, episode = dr.Samples(data, {**windows, "next": dr.Window("state", shift=1)}), data[0]
    live, action = samples.recipe.live(), np.zeros(7)
    for step in range(5):
        inputs = live.observe({"state": episode["state"][step]}, previous={"action": action})
        assert_same_batch(inputs, {key: value for key, value in samples[step].items() if key != "next"})
        action = episode["action"][step]


def test_live_numbers_are_not_wrapped_and_its_inputs_are_the_callers(tmp_path):
    counts = np.array([[1], [2]], np.uint8)
    data, windows = dataset(tmp_path, [{"state": counts, "action": counts}]), dict(list(WINDOWS.items())[1:3])
    live = dr.Samples(data, windows, [dr.Relative("action", "state")]).recipe.live()
    inputs = live.observe({"state": [300]})
    inputs["state"] *= 0
    assert live.commands({"action": [[1.0]]})["action"].tolist() == [[301]]


def test_validation_samples_keep_anchors_and_statistics_and_are_not_augmented(data):
    steps, anchors = [dr.Normalize("state"), dr.RandomFlip("image", probability=1)], dr.Anchors(skip_last=3)
    training = dr.Samples(data[:2], WINDOWS, steps, anchors=anchors)
    raw = everything(dr.Samples(data[2:], WINDOWS, anchors=anchors))
    assert_same_batch(everything(training.on(data[2:])), training.recipe.apply(raw))
    np.testing.assert_array_equal(everything(training.on(data[2:], augment=True))["image"], raw["image"][..., ::-1, :])
    assert training.recipe.shapes == {"image": (2, 6, 8, 3), "state": (2, 7), "action": (4, 7), "text": ()}


def test_a_models_tensors_are_taken_as_they_are(samples):
    torch = pytest.importorskip("torch")
    batch = everything(samples)
    output = {**batch, "action": torch.tensor(batch["action"], requires_grad=True)}
    assert_same_batch(samples.recipe.invert(output), samples.recipe.invert(batch))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda recipe: recipe.invert({"action": np.zeros((4, 7))}), "also needs the key 'action_base'"),
        (lambda recipe: recipe.invert({"actions": np.zeros((4, 7))}), "Did you mean 'action'"),
        (lambda recipe: recipe.apply({"state": np.zeros((2, 6))}), r"one sample of 'state' has \(2, 7\)"),
        (lambda recipe: recipe.apply({"state": np.zeros((3, 2, 7)), "action": np.zeros((4, 7))}), "same number"),
        (lambda recipe: recipe.apply({"image": np.zeros((2, 9, 9, 3))}), "float64, but it was made for uint8"),
        (lambda recipe: recipe.live().observe({"joints": [0]}), "none of the recipe's fields: image, state"),
        (
            lambda recipe: recipe.live().observe({"state": np.zeros(7), "imgae": None}),
            "'imgae', and its 'image' is not",
        ),
        (lambda recipe: recipe.live().observe({"state": [0]}), r"has the shape \(7,\), not \(1,\)"),
    ],
)
def test_wrong_input_says_what_to_change(samples, use, message):
    with pytest.raises(ValueError, match=message):
        use(samples.recipe)


def test_functions_are_passed_in_again(data, tmp_path):
    def doubled(batch):
        return {**batch, "action": 2 * batch["action"]}

    function = dr.Apply(doubled, keys=["action"], inverse=lambda batch: {**batch, "action": batch["action"] / 2})
    samples = dr.Samples(data, WINDOWS, [function, dr.Normalize("action")])
    samples.recipe.save(tmp_path / "recipe.json")
    with pytest.raises(dr.DataError, match=r"calls 1 function \(.*doubled\)"):
        dr.Recipe.load(tmp_path / "recipe.json")
    restored = dr.Recipe.load(tmp_path / "recipe.json", [function]).invert(samples[0])
    np.testing.assert_allclose(restored["action"], data[0]["action"][:4], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved.update(version=4), "version 4.*Upgrade"),
        (lambda saved: saved.pop("format"), "not a recipe"),
        (lambda saved: saved.update(transform=[]), "Did you mean 'transforms'"),
        (lambda saved: saved["windows"]["state"].update(offset=[0]), "Did you mean 'offsets'"),
        (lambda saved: saved["windows"]["state"].update(field="stat"), "Did you mean 'state'"),
        (lambda saved: saved["transforms"][1].update(type="Normalise"), "Did you mean 'Normalize'"),
        (lambda saved: saved["transforms"][1].update(type="open"), "no transform 'open'"),
        (lambda saved: saved["transforms"][1].pop("stats"), "no statistics"),
        (lambda saved: saved["transforms"][0].update(dims=[9]), "is 7 wide"),
    ],
)
def test_a_file_that_cannot_work_is_refused_by_name(samples, tmp_path, change, message):
    path = tmp_path / "recipe.json"
    samples.recipe.save(path)
    saved = json.loads(path.read_text())
    change(saved)
    path.write_text(json.dumps(saved))
    with pytest.raises(dr.DataError, match=f"recipe.json.*{message}"):
        dr.Recipe.load(path)
