"""What a robot can get wrong: keys, NaN, its rate, the way up of its cameras and the order of its joints."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders.episodes import arm, assert_same_batch, dataset
from demoreel.formats.pack import MANIFEST

FIXTURES = Path(__file__).parents[1] / "fixtures"
JOINTS = ["pan", "lift", "grip"]
WINDOWS = {"top": dr.Window("image"), "state": dr.Window("state", [-1, 0]), "action": dr.Window("action", range(4))}
FRAME, STATE = np.zeros((12, 16, 3), np.uint8), np.ones(3)


def opened(path, **options):
    return arm(path, width=3, fps=10, names={"state": JOINTS, "action": JOINTS}, **options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return opened(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"state": STATE, "cam_high": FRAME}, "no field 'cam_high', and its 'image' is not given"),
        ({"state": STATE, "top": FRAME}, "no field 'top'"),
        ({"state": STATE, "cameras": {"front": FRAME}}, "no field 'cameras'"),
        ({"qpos": STATE, "image": FRAME}, "no field 'qpos', and its 'state' is not given"),
        ({"state": [0, np.nan, 0], "image": FRAME}, "'state' holds NaN or infinity in the dimensions lift"),
        ({"state": [np.inf, 0, 0], "image": FRAME}, "in the dimensions pan"),
        ({"state": {"pan": 0, "lift": 0, "jaw": 0}, "image": FRAME}, "'state' lacks grip"),
    ],
)
def test_a_bad_observation_is_refused_and_leaves_no_trace(data, observation, message):
    live = dr.Samples(data, WINDOWS).recipe.live()
    for step in range(2):
        with pytest.raises(ValueError, match=message):
            live.observe(observation)
        inputs = live.observe({"state": STATE, "image": FRAME, "velocity": STATE, "side": FRAME, "battery": 0.9})
        assert inputs["state"].tolist() == [[1, 1, 1]] * 2
        assert inputs["state_is_pad"].tolist() == [step == 0, False]


def test_commands_are_never_nan_but_for_what_a_slice_left_out(tmp_path):
    data, windows = arm(tmp_path, width=5), {"state": dr.Window("state"), "action": dr.Window("action")}
    steps = [dr.Slice("action", range(4)), dr.Rotation("action", "quat_xyzw", "6d")]
    live = dr.Samples(data, windows, steps).recipe.live()
    live.observe({"state": np.zeros(5)})
    np.testing.assert_allclose(live.commands({"action": [1.0, 0, 0, 0, 1, 0]})["action"], [0, 0, 0, 1, np.nan])
    with pytest.raises(ValueError, match="The model's 'action' holds NaN"):
        live.commands({"action": [np.nan, 0, 0, 0, 1, 0]})
    with pytest.raises(ValueError, match="gives NaN or infinity in 'action'"):
        live.commands({"action": np.zeros(6)})


@pytest.mark.parametrize("rate", [10, 20, 30, 50])
@pytest.mark.parametrize(
    "history",
    [{"offsets": [-3, -1, 0]}, {"offsets": [-2, -1, 0], "hop_rate": 4}, {"offsets": [-1, 0], "rate": 4}],
)
def test_faster_observations_give_the_history_of_training(tmp_path, rate, history):
    data = dataset(tmp_path, [{"action": np.arange(30.0)[:, None] / 10}], fps=10)
    samples = dr.Samples(data, {"x": dr.Window("action", **history), "step": dr.Window("@step")})
    live, rng = samples.recipe.live(), np.random.default_rng(0)
    for tick in range(3 * rate):
        inputs = live.observe({"action": [tick / rate]}, time=1.7e9 + tick / rate + rng.uniform(-2e-3, 2e-3))
        if tick * 10 % rate == 0:
            assert_same_batch(inputs, samples[tick * 10 // rate])
        elif tick > rate:
            np.testing.assert_allclose(np.diff(inputs["x"], axis=0), np.diff(samples[20]["x"], axis=0))
    assert len(live._history) <= rate


def test_a_step_that_was_not_observed_is_masked(tmp_path):
    data = dataset(tmp_path, [{"action": np.zeros((5, 1))}], fps=10)
    live = dr.Samples(data, {"x": dr.Window("action", [-2, -1, 0])}).recipe.live()
    masks = [live.observe({"action": [step]}, time=step / 10)["x_is_pad"].tolist() for step in (0, 1, 2, 4, 5, 6)]
    assert masks[2:] == [[False] * 3, [False, True, False], [True, False, False], [False] * 3]
    for time in (0.5, np.nan, None):
        with pytest.raises(ValueError, match="not run backwards"):
            live.observe({"action": [0]}, time=time)


TURNED = {
    "opened": lambda path: opened(path, flip="vertical"),
    "edited": lambda path: opened(path).edit(flip={"image": "both"}),
    "twice": lambda path: opened(path, flip="both").edit(flip={"image": "vertical"}).edit(trim=(0, 1)),
    "merged": lambda path: dr.merge([opened(path, flip="horizontal")] * 2),
    "pickled": lambda path: pickle.loads(pickle.dumps(opened(path, flip="both"))),
}


@pytest.mark.parametrize("way", TURNED)
def test_frames_are_turned_once_and_only_when_the_caller_says_who_does_it(data, tmp_path, way):
    turned = TURNED[way](tmp_path)
    samples = dr.Samples(turned, {"top": dr.Window("image", size=(5, 7))})
    samples.recipe.save(tmp_path / "recipe.json")
    recipe = dr.Recipe.load(tmp_path / "recipe.json")
    with pytest.raises(ValueError, match=r"Training saw 'image' turned .* live\(flip=True\) .* live\(flip=False\)"):
        recipe.live()
    assert_same_batch(recipe.live(flip=True).observe({"image": data[0]["image"][0]}), samples[0])
    assert_same_batch(recipe.live(flip=False).observe({"image": turned[0]["image"][0]}), samples[0])
    with pytest.raises(ValueError, match=r"made for 'image' with flip='\w+', but .* has flip=None"):
        samples.on(data)


@pytest.mark.parametrize("to", ["pack", "hdf5", "lerobot-v3.0", "rlds"])
def test_an_output_remembers_how_its_frames_were_turned(tmp_path, to):
    turned, out = opened(tmp_path / "in", camera=(32, 32), task="lift", flip="vertical"), tmp_path / f"out.{to}"
    dr.pack(turned, out, size=(16, 16)) if to == "pack" else dr.convert(turned, out, to=to)
    written = dr.open(out)
    with pytest.raises(ValueError, match="turned by flip='vertical'"):
        dr.Samples(written, {"top": dr.Window(written.roles.cameras[0])}).recipe.live()


@pytest.mark.parametrize("way", ["opened", "edited"])
def test_a_pack_that_saved_no_meaning_still_tells_its_flip(tmp_path, way):
    turned, out = TURNED[way](tmp_path / "in"), tmp_path / "out.reel"
    dr.pack(turned, out)
    manifest = json.loads((out / MANIFEST).read_text())
    del manifest["meaning"]
    (out / MANIFEST).write_text(json.dumps(manifest))
    assert dr.open(out).fields["image"].flip == turned.fields["image"].flip


def test_frames_are_not_turned_where_the_way_is_not_known(data, tmp_path):
    windows, turned = {"top": dr.Window("image")}, opened(tmp_path, flip="both")
    assert dr.Samples(turned.edit(flip={"image": "both"}), windows).recipe.live()
    with pytest.raises(ValueError, match="only some of the merged"):
        dr.Samples(dr.merge([data, turned]), windows).recipe.live(flip=True)
    released = dr.Recipe.load(FIXTURES / "recipe_v1" / "recipe.json")
    assert released.live()
    with pytest.raises(ValueError, match="did not record how"):
        released.live(flip=True)


def test_joints_are_taken_by_name(data):
    live = dr.Samples(data, WINDOWS).recipe.live()
    assert live.observe({"state": {"grip": 3, "head": 9, "pan": 1, "lift": 2}})["state"][-1].tolist() == [1, 2, 3]
    assert live.names("action") == ("pan", "lift", "grip")


@pytest.mark.parametrize(
    "options",
    [
        {"offsets": range(3), "stride": 2},
        {"offsets": range(3), "rate": 4},
        {"offsets": range(3), "hop_rate": 4},
        {"seconds": [0, 0.22]},
        {"offsets": [0, 1], "shift": [-1, 0]},
        {"offsets": 1, "latency": 0.5},
    ],
)
def test_each_slot_has_the_time_that_it_had_in_training(tmp_path, options):
    data = dataset(tmp_path, [{"action": np.arange(20.0) / 10}], fps=10)
    samples = dr.Samples(data, {"action": dr.Window("action", **options)})
    np.testing.assert_allclose(samples.recipe.live().times("action"), samples[5]["action"] - 0.5, atol=1e-12)


def test_commands_are_held_to_the_trained_range(data):
    recorded = np.concatenate([episode["action"][:] for episode in data])
    live = dr.Samples(data, WINDOWS, [dr.Normalize("action", "quantile")]).recipe.live(clip=True)
    live.observe({"state": STATE})
    held = live.commands({"action": [[-50.0] * 3, [50.0] * 3]})["action"]
    np.testing.assert_array_equal(held, [recorded.min(axis=0), recorded.max(axis=0)])

    steps = [dr.Relative("action", "state"), dr.Normalize("action"), dr.Normalize("state")]
    recipe = dr.Samples(data, WINDOWS, steps).recipe
    live = recipe.live(clip=True)
    live.observe({"state": [100, 100, 100]})  # far outside, and still the base of the commands
    further_out, back = live.commands({"action": [[50.0] * 3, [-50.0] * 3]})["action"]
    assert further_out.tolist() == [100, 100, 100]
    np.testing.assert_allclose(back, 100 + recipe.transforms[1].stats.min, 1e-5)

    live = dr.Samples(data, WINDOWS, [dr.Normalize("state")]).recipe.live(clip=True)
    live.observe({"state": STATE})
    with pytest.raises(ValueError, match="clip=True needs the range of 'action'"):
        live.commands({"action": np.zeros((1, 3))})


def ramp(path):
    """Each action is the next state, and runs from 1 to 10."""
    state = np.arange(10.0)[:, None].repeat(6, axis=1)
    return dataset(path, [{"state": state, "action": state + 1}])


def pushed(recipe, steps=30):
    """Where a robot that follows every command ends up, if the model asks for ever more."""
    live, state = recipe.live(clip=True), np.zeros(6)
    for _ in range(steps):
        live.observe({"state": state})
        state = live.commands({"action": np.full((2, 6), 50.0)})["action"][0]
    return state.tolist()


RAMP_WINDOWS = {"state": dr.Window("state"), "action": dr.Window("action", [0, 1])}


@pytest.mark.parametrize("against", ["anchor", "previous"])
def test_relative_commands_cannot_walk_out_of_the_trained_range(tmp_path, against):
    steps = [dr.Relative("action", "state", against=against), dr.Normalize("action"), dr.Drop("state")]
    dr.Samples(ramp(tmp_path), RAMP_WINDOWS, steps).recipe.save(tmp_path / "recipe.json")
    assert pushed(dr.Recipe.load(tmp_path / "recipe.json")) == [10] * 6


def test_turns_are_not_clipped_number_by_number(tmp_path):
    data = ramp(tmp_path)
    steps = [dr.Relative("action", "state", angles=[5]), dr.Normalize("action")]
    assert pushed(dr.Samples(data, RAMP_WINDOWS, steps).recipe) == [10] * 5 + [60]
    steps = [dr.Relative("action", "state", pose="rotvec", frame="world"), dr.Normalize("action")]
    posed = pushed(dr.Samples(data, RAMP_WINDOWS, steps).recipe, steps=1 + 30)
    assert posed[:3] == [10] * 3
    assert np.linalg.norm(posed[3:]) <= np.pi


def test_a_recipe_without_the_range_bounds_the_distance_and_says_so(tmp_path):
    assert pushed(dr.Recipe.load(FIXTURES / "recipe_v3.json")) == [10] * 6
    saved = json.loads((FIXTURES / "recipe_v3.json").read_text())
    del saved["transforms"][0]["range"]
    (tmp_path / "recipe.json").write_text(json.dumps(saved | {"version": 2}))
    recipe = dr.Recipe.load(tmp_path / "recipe.json")
    with pytest.warns(dr.DataWarning, match="bounds only their distance from the state"):
        assert pushed(recipe) == [60] * 6
    assert pushed(dr.Samples(ramp(tmp_path / "data"), recipe.windows, recipe.transforms).recipe) == [10] * 6


@pytest.mark.parametrize("action", ["action/joint_position", "target"])
def test_a_spare_value_that_resembles_the_action_is_passed_over(tmp_path, action):
    data = dataset(tmp_path, [{action: np.zeros((4, 3)), "observation/pose": np.ones((4, 2))}])
    live = dr.Samples(data, {"state": dr.Window("observation/pose"), "action": dr.Window(action)}).recipe.live()
    assert list(live.observe({"observation/pose": np.ones(2), "observation/joint_position": np.ones(3)})) == ["state"]
