import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demoreel as dr
from builders.episodes import arm, assert_same_batch, dataset, everything
from demoreel.dataset import rotations

MODES = ["mean_std", "min_max", "quantile"]
FORMS = ["quat_xyzw", "quat_wxyz", "rotvec", "matrix", "6d", "6d_columns", "euler_xyz", "euler_XYZ", "euler_zyz"]
WINDOWS = {"state": dr.Window("state", [-1, 0]), "action": dr.Window("action", range(4))}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return arm(tmp_path_factory.mktemp("data"), names={"action": [*"xyzabc", "gripper"]})


def transformed(path, action, *transforms, state=None, offsets=0):
    episode = {"action": np.array(action, float), "state": np.array(action if state is None else state, float)}
    windows = {"action": dr.Window("action", offsets), "state": dr.Window("state")}
    samples = dr.Samples(dataset(path, [episode]), windows, transforms)
    batch = everything(samples)
    return batch["action"], samples.recipe.invert(batch)["action"]


def test_statistics_are_fitted_on_what_reaches_them_without_padding(data):
    relative = dr.Relative("action", to="state", dims=range(6))
    before = everything(dr.Samples(data, WINDOWS, [relative]))
    real = before["action"][~before["action_is_pad"]].astype(np.float64)
    samples = dr.Samples(data, WINDOWS, [relative, dr.Normalize("action", "quantile")])
    low, high = np.quantile(real, [0.01, 0.99], axis=0)
    np.testing.assert_allclose(samples.recipe.transforms[1].stats.q01, low)
    np.testing.assert_allclose(
        everything(samples)["action"], 2 * (before["action"] - low) / (high - low) - 1, atol=1e-5
    )


def test_cached_statistics_follow_the_selection_the_recipe_and_the_file(tmp_path):
    def mean(data, *before):
        return dr.Samples(data, WINDOWS, [*before, dr.Normalize("action")]).recipe.transforms[-1].stats.mean[0]

    data = arm(tmp_path)
    means = [mean(data), mean(data[1:]), mean(data, dr.Relative("action", "state")), mean(arm(tmp_path, seed=1))]
    assert len(set(means)) == 4


@pytest.mark.parametrize("mode", MODES)
def test_constant_and_nearly_constant_dimensions_stay_tame(tmp_path, mode):
    action = np.column_stack([np.full(1000, 0.5), np.arange(1000) == 999])
    normalized, restored = transformed(tmp_path, action, dr.Normalize("action", mode))
    assert not normalized[:, 0].any()
    assert np.abs(normalized).max() < 32
    np.testing.assert_allclose(restored, action, atol=1e-12)


def test_values_that_are_not_finite_stay_out_of_the_fit(tmp_path):
    normalized, _ = transformed(tmp_path, [[1], [np.nan], [3], [np.inf]], dr.Normalize("action"))
    np.testing.assert_array_equal(normalized.ravel(), [-1, np.nan, 1, np.inf])


def test_clipping_spares_skipped_dimensions(tmp_path):
    normalize = dr.Normalize("action", "quantile", skip=[1], clip=True, stats=dr.Stats(q01=[0, 0], q99=[2, 2]))
    assert transformed(tmp_path, [[-5, 7], [1, 7]], normalize)[0].tolist() == [[-1, 7], [0, 7]]


def test_statistics_for_each_slot(tmp_path):
    normalize = dr.Normalize("action", stats=dr.Stats(mean=[[0], [10]], std=[[1], [2]]))
    assert transformed(tmp_path, [[1], [20]], normalize, offsets=[0, 1])[0][0].tolist() == [[1], [5]]


def test_a_wrap_and_a_sign_flip_are_small_turns(tmp_path):
    yaw, _ = transformed(tmp_path / "a", [[-3.1]], dr.Relative("action", "state", angles=[0]), state=[[3.1]])
    assert yaw.item() == pytest.approx(0.0832, abs=1e-4)
    steps = [dr.Relative("action", "state", pose="quat_xyzw"), dr.Rotation("action", "quat_xyzw", "rotvec")]
    turn, _ = transformed(tmp_path / "b", [[0, 0, 0, -1]], *steps, state=[[0, 0, 0, 1]])
    assert turn.tolist() == [[0, 0, 0]]


@pytest.mark.parametrize(("frame", "position"), [("body", [2, -1, 0]), ("world", [1, 2, 0])])
def test_poses_compose(tmp_path, frame, position):
    relative = dr.Relative("action", "state", pose="euler_xyz", frame=frame)
    values, _ = transformed(tmp_path, [[2, 3, 1, 0, 0, 2]], relative, state=[[1, 1, 1, 0, 0, np.pi / 2]])
    np.testing.assert_allclose(values[0], [*position, 0, 0, 2 - np.pi / 2], atol=1e-12)


def test_against_the_previous_slot(tmp_path):
    relative = dr.Relative("action", "state", against="previous")
    values, _ = transformed(tmp_path, [[1], [4], [9]], relative, offsets=[1, 2, 3])
    assert values[0].ravel().tolist() == [3, 5, 0]


@pytest.mark.parametrize(
    ("form", "quarter_turn_about_z"),
    [
        ("quat_xyzw", [0, 0, 0.5**0.5, 0.5**0.5]),
        ("quat_wxyz", [0.5**0.5, 0, 0, 0.5**0.5]),
        ("matrix", [0, -1, 0, 1, 0, 0, 0, 0, 1]),
        ("6d", [0, -1, 0, 1, 0, 0]),
        ("6d_columns", [0, 1, 0, -1, 0, 0]),
        ("euler_xyz", [0, 0, np.pi / 2]),
    ],
)
def test_forms_of_rotation(tmp_path, form, quarter_turn_about_z):
    action = [[7, 0, 0, np.pi / 2, 8], [7, np.nan, 0, 0, 8]]
    values, restored = transformed(tmp_path, action, dr.Rotation("action", "rotvec", form, [1, 2, 3]))
    np.testing.assert_allclose(values[0], [7, *quarter_turn_about_z, 8], atol=1e-12)
    np.testing.assert_allclose(restored[0], action[0], atol=1e-12)
    assert np.isnan(values[1, 1:-1]).all()


@given(st.sampled_from(FORMS), st.lists(st.floats(-4, 4), min_size=3, max_size=3))
def test_every_form_holds_every_rotation(form, turn):
    matrix = rotations.to_matrices(np.array([turn]), "rotvec")
    np.testing.assert_allclose(rotations.to_matrices(rotations.from_matrices(matrix, form), form), matrix, atol=1e-6)


@pytest.mark.parametrize(
    ("transform", "before", "after"),
    [
        (dr.Gripper("action", "binarize"), [1, 0.6, 0, 0.3, 0.97, 0.5, 0.4], [1, 0, 0, 1, 1, 0.4, 0.4]),
        (dr.Gripper("action", "absolute"), [0, 1, 0, -1, 0], [1, 0, 0, 1, 1]),
        (dr.Gripper("action", "absolute"), [0, -1, 0], [0, 1, 1]),
        (dr.Gripper("action", "absolute"), [0, 0], [1, 1]),
        (dr.Rescale("action", (0, 1), (1, 0), clip=True), [-1, 0.25, 1], [1, 0.75, 0]),
        (dr.WrapAngles("action"), [np.pi, 0.1, -7], [-np.pi, 0.1, 2 * np.pi - 7]),
    ],
)
def test_rewrites(tmp_path, transform, before, after):
    np.testing.assert_allclose(transformed(tmp_path, np.array(before)[:, None], transform)[0].ravel(), after)


def test_actions_from_future_states_with_the_recorded_gripper(data):
    windows = {"state": dr.Window("state"), "next": dr.Window("state", [1, 2]), "grip": dr.Window("action", [0, 1])}
    steps = [dr.Slice("next", range(6)), dr.Slice("grip", "gripper"), dr.Concat(["next", "grip"], "action")]
    samples = dr.Samples(data, windows, [*steps, dr.Relative("action", "state", range(6), against="previous")])
    sample, state, action = samples[7], data[0]["state"][:], data[0]["action"][:]
    assert sample.keys() == {"state", "action", "action_is_pad"}
    np.testing.assert_array_equal(sample["action"][0], [*(state[8] - state[7])[:6], action[7, 6]])
    assert sample["action_is_pad"].tolist() == [False, True]
    assert samples.recipe.live().observe({"state": state[0], "action": action[0]}).keys() == {"state"}
    np.testing.assert_allclose(samples.recipe.invert(sample)["next"][0], [*state[8, :6], np.nan], atol=1e-6)


def test_frames_as_channels_first_floats_wherever_they_are_made(data):
    windows, to_float = {"image": dr.Window("image", [-1, 0])}, {"mean": [0.1, 0.2, 0.3], "std": 0.5}
    frames = everything(dr.Samples(data, windows))["image"]
    early = dr.Samples(data, windows, [dr.ToFloat("image", **to_float), dr.Rename("image", "pixels")])
    late = dr.Samples(data, windows, [dr.Rename("image", "pixels"), dr.ToFloat("pixels", **to_float)])
    expected = np.moveaxis((frames / 255 - [0.1, 0.2, 0.3]) / 0.5, -1, 2)
    np.testing.assert_allclose(everything(early)["pixels"], expected, atol=1e-6)
    assert_same_batch(everything(late), everything(early))
    np.testing.assert_array_equal(early.recipe.invert(everything(early))["image"], frames, strict=True)


def test_a_function_on_the_batch_feeds_later_transforms(data):
    def speed(batch):
        return {**batch, "speed": np.linalg.norm(np.diff(batch["state"], axis=1), axis=-1)}

    samples = dr.Samples(data, WINDOWS, [speed, dr.Normalize("speed")])
    assert everything(samples)["speed"].std() == pytest.approx(1)
    with pytest.raises(KeyError, match=r"'action' cannot be brought back through Apply.*inverse="):
        samples.recipe.invert(everything(samples))["action"]
    narrow = dr.Samples(data, WINDOWS, [dr.Apply(speed, keys=["state"])])
    assert "action" in narrow.recipe.invert(everything(narrow))


@pytest.mark.parametrize(
    ("transforms", "restored"),
    [
        ([dr.Slice("action", [2, 0, 1]), dr.Normalize("action")], [1, 2, 1]),
        ([dr.Gripper("action", "binarize"), dr.Normalize("action"), dr.Slice("action", [2, 0])], [1, np.nan, 1]),
        (
            [
                dr.Slice("action", slice(2), "arm"),
                dr.Slice("action", 2, "hand"),
                dr.Drop("action"),
                dr.Normalize("arm"),
            ],
            [1, 2, 1],
        ),
    ],
)
def test_slices_go_back_to_their_places(tmp_path, transforms, restored):
    data = dataset(tmp_path, [{"action": [[1.0, 2, 1], [5, 7, 0]]}])
    samples = dr.Samples(data, {"action": dr.Window("action")}, transforms)
    np.testing.assert_allclose(samples.recipe.invert(samples[0])["action"], restored)


def test_a_slot_without_a_base_is_padding(tmp_path):
    values = np.array([[100], [np.nan], [102], [103]])
    data = dataset(tmp_path, [{"action": values, "state": values}])
    windows = {"action": dr.Window("action", range(3)), "state": dr.Window("state")}
    anchored = everything(dr.Samples(data, windows, [dr.Relative("action", "state")]))
    chained = everything(dr.Samples(data, windows, [dr.Relative("action", "state", against="previous")]))
    assert anchored["action_is_pad"][1].all()
    assert chained["action_is_pad"][:2].tolist() == [[False, False, True], [True, True, False]]


def test_relative_to_a_state_in_other_units_is_refused(data):
    with pytest.raises(ValueError, match="different units"):
        dr.Samples(data, WINDOWS, [dr.Normalize("state"), dr.Relative("action", "state")])


def test_the_mask_of_loaded_statistics_is_honoured(tmp_path):
    stats = dr.Stats(mean=[1, 1], std=[2, 2], notes={"mask": [True, False]})
    assert transformed(tmp_path, [[5, 5]], dr.Normalize("action", stats=stats))[0].tolist() == [[2, 5]]
    assert dr.Normalize("action", skip=(dim for dim in [1])) == dr.Normalize("action", skip={1})


def test_colour_that_was_cast_is_still_scaled(data):
    plain, cast = (dr.Samples(data, {"x": dr.Window("image", dtype=d)}, [dr.ToFloat("x")]) for d in (None, "float32"))
    assert_same_batch(cast[0], plain[0])


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([dr.Normalize("acton")], r"Normalize\('acton'\), transform 1, cannot work.*Did you mean 'action'"),
        ([dr.Normalize("image")], "use ToFloat"),
        ([dr.Normalize("action", skip="griper")], "Did you mean 'gripper'"),
        ([dr.Normalize("action", stats=dr.Stats(mean=[0], std=[1]))], r"shape \(1,\), but 'action' has \(7,\)"),
        ([dr.Normalize("action", "quantile", stats=dr.Stats(mean=[0] * 7))], "needs q01"),
        ([dr.Relative("action", "state", range(8))], "is 7 wide"),
        ([dr.Slice("state", range(3)), dr.Relative("action", "state")], "transform 2.*7 wide and 'state' 3"),
        ([dr.Relative("action", "later")], "Add the offset 0"),
        ([dr.Relative("action", "state", range(6), pose="quat_xyzw")], "takes 7 dims"),
        ([dr.Rotation("action", "quat", "6d", range(4))], "the order must be stated"),
        ([dr.Rotation("action", "rotvec", "6d")], "takes 3 dimensions in a row"),
        ([dr.Concat(["state", "action"], "both")], "'action' has the shape"),
        ([dr.Rename("state", "action")], "already"),
        ([dr.Widen("action", 3)], "does not fit"),
        ([dr.Normalize("action"), dr.Gripper("action", "binarize")], "put it before"),
        ([dr.ToFloat("image", mean=[0, 0])], "one per channel"),
        ([lambda batch: None], "must return the batch"),
        ([dr.Normalize], "neither a transform"),
    ],
)
def test_a_transform_that_cannot_work_says_why_when_built(data, transforms, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dr.Samples(data, {**WINDOWS, "image": dr.Window("image"), "later": dr.Window("state", [1])}, transforms)
