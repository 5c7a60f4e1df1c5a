import pickle
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders import episodes, hdf5
from builders.command_line import run
from demoreel.dataset.field import format_dimensions
from demoreel.dataset.guesses import with_evidence
from demoreel.dataset.view import view_of

RED, BLUE = (255, 0, 0), (0, 0, 255)
CAMERA = "observations/images/cam_high"
FIXTURE = Path(__file__).parents[1] / "fixtures" / "description_v1.yaml"


def with_shapes(path, shapes, steps=4, **options):
    """Fields of random values. Those of three axes are colour frames."""
    rng = np.random.default_rng(0)
    values = {key: rng.random((steps, *shape), np.float32) for key, shape in shapes.items()}
    frames = {key: (255 * own).astype(np.uint8) for key, own in values.items() if own.ndim == 4}
    return episodes.dataset(path, [values | frames] * 2, **options)


@pytest.fixture
def lab(tmp_path):
    shapes = {"arm": (6,), "grip": (), "joints": (3,), "depth": (6, 8), "wrist_image": (6, 8, 3)}
    return with_shapes(tmp_path / "lab", shapes)


@pytest.fixture
def mobile_aloha(tmp_path):
    """A red scene, which that recorder stores as blue."""
    jpegs = [hdf5.jpeg(BLUE)] * 3
    arrays = {key: hdf5.vectors(3, 14) for key in ("action", "observations/qpos", "observations/qvel")}
    arrays |= {CAMERA: hdf5.zero_padded(jpegs), "compress_len": np.full((1, 3), len(jpegs[0]), np.float32)}
    return hdf5.write(tmp_path / "aloha" / "episode_0.hdf5", arrays, {"/": {"sim": False, "compress": True}})


def colour(data, key=CAMERA):
    return tuple(255 * (data[0][key][0].mean((0, 1)) > 128))


def dimensions(data, key):
    return format_dimensions(data.fields[key].dimensions or ())


@pytest.mark.parametrize(
    ("keys", "action", "state"),
    [
        ("actions actions_abs obs/state next_obs/state", "actions", "obs/state"),
        ("action observations/qpos observations/qvel observations/effort", "action", "observations/qpos"),
        ("action/arm action/gripper state/arm state/gripper", "action/arm action/gripper", "state/arm state/gripper"),
        ("left_action right_action joint_pos gripper_pos", "left_action right_action", "joint_pos gripper_pos"),
        (
            "action obs/eef_pos obs/eef_quat obs/gripper_qpos obs/joint_pos",
            "action",
            "obs/eef_pos obs/eef_quat obs/gripper_qpos",
        ),
        ("actions obs/actions obs/joint_pos states/robot/joint_position", "actions", "obs/joint_pos"),
        ("actions observations env_infos/state/qpos", "actions", "observations"),
        ("joint_command joint_position", "joint_command", "joint_position"),
        # Forms of one command are not its parts.
        ("action/joint_position action/cartesian_position obs/qpos", "", "obs/qpos"),
        ("action/joint_position action/joint_velocity obs/qpos", "", "obs/qpos"),
        # Neither a gripper alone nor a calibration is the state.
        ("action obs/gripper_qpos obs/camera_pose obs/intrinsics", "action", ""),
        ("action cube_pose rewards", "action", ""),
        # Settings are no commands, and two sources of a command are not its parts.
        ("control_mode control_freq joint_positions", "", "joint_positions"),
        ("left_action right_action action_noise action_type qpos", "left_action right_action", "qpos"),
        ("human_action policy_action qpos", "", "qpos"),
        ("leader/joint_pos follower/joint_pos", "", "follower/joint_pos"),
        ("action target_joint_pos current_joint_pos joint_current", "action", "current_joint_pos"),
    ],
)
def test_roles_are_guessed_only_where_one_reading_fits(tmp_path, keys, action, state):
    roles = with_shapes(tmp_path, dict.fromkeys(keys.split(), (3,))).roles
    assert (roles.action, roles.state) == (tuple(action.split()), tuple(state.split()))


def test_cameras_are_this_steps_colour_frames(tmp_path):
    shapes = {
        "action": (2,),
        "obs/depth": (6, 8),
        **dict.fromkeys(["obs/image", "next_obs/image", "goal_image"], (6, 8, 3)),
    }
    assert with_shapes(tmp_path, shapes).roles.cameras == ("obs/image",)


def test_names_of_dimensions_tell_their_meaning(tmp_path):
    names = ["dx", "dy", "dz", "droll", "wrist_roll.pos", "thumb_rotation", "gripper.pos"]
    data = with_shapes(tmp_path, {"action": (7,)}, names={"action": names})
    assert dimensions(data, "action") == "delta xyz, delta rotation, position joint, unknown, position gripper"


@pytest.mark.parametrize(
    ("key", "width", "expected"),
    [
        ("delta_ee_pos", 3, "delta xyz"),
        ("delta_ee_axis_angle", 3, "3 delta rotation"),
        ("delta_eef_aa", 3, "3 delta"),
        ("ee_ang_vel", 3, "3 velocity rotation"),
        ("ee_lin_vel", 3, "velocity xyz"),
        ("ee_pose", 3, ""),
        ("ee_pos_quat", 7, "7 position"),
        ("delta_joint_pos", 8, "8 delta"),
    ],
)
def test_a_key_gives_a_part_only_if_it_holds_for_every_dimension(tmp_path, key, width, expected):
    assert dimensions(with_shapes(tmp_path, {key: (width,)}), key) == expected


@pytest.mark.parametrize(("key", "width"), [("action/delta_ee_axis_angle", 3), ("action/delta_joint_pos", 8)])
def test_no_rotation_or_gripper_is_summed_on_the_word_of_a_key(tmp_path, key, width):
    with pytest.raises(ValueError, match="cannot be added up"):
        with_shapes(tmp_path, {key: (width,)}, fps=20).edit(resample=10)


def test_the_users_word_wins_in_a_view_and_in_its_pickle(lab):
    described = lab.describe(action=["arm", "grip"], deltas={"arm": range(6)}, units={"depth": "mm"}, fps=10)
    for data in (described, pickle.loads(pickle.dumps(described)), described[1:].edit(trim=(1, 0))):
        assert data.roles == (("arm", "grip"), ("joints",), ("wrist_image",))
        assert (data.fields["depth"].unit, dimensions(data, "arm"), data.fps) == ("mm", "6 delta", 10)
    np.testing.assert_array_equal(described[1]["depth"][:], lab[1]["depth"][:])
    assert (lab.roles.action, lab.fields["depth"].unit, lab.fps) == ((), None, None)


def test_a_field_has_one_role_unless_the_user_gives_it_two(lab):
    assert lab.describe(action="joints").roles[:2] == (("joints",), ())
    assert lab.describe(action="joints", state="joints").roles[:2] == (("joints",), ("joints",))


def test_deltas_by_name_leave_the_rest_positions(lab):
    data = lab.describe(names={"joints": ["pan", "lift", "elbow"]}, deltas={"joints": ["lift"]})
    assert dimensions(data, "joints") == "position joint, delta joint, position joint"


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"action": "amr"}, "no field 'amr'"),
        ({"action": "wrist_image"}, "action takes fields of numbers"),
        ({"cameras": ["arm"]}, "cameras takes fields of frames"),
        ({"units": {"depth": "cm"}}, "units of 'depth' must be one of 'm', 'mm'"),
        ({"deltas": {"arm": range(7)}}, "'arm' has no dimension 6"),
        ({"deltas": ["arm"]}, "deltas takes a dict"),
        ({"dimensions": {"arm": "delta xyz"}}, "'arm' has 6 dimensions, and dimensions gives 3"),
        ({"channel_order": {"depth": "bgr"}}, "Only colour frames"),
        ({"instruction": "arm"}, "one text for each step"),
        ({"fps": 0}, "positive number"),
    ],
)
def test_a_statement_that_does_not_fit_is_refused(lab, stated, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        lab.describe(**stated)


def test_meaning_follows_a_field_that_is_renamed_or_dropped(lab):
    data = lab.describe(action=["arm", "grip"], units={"depth": "m"})
    edited = data.edit(drop_fields="grip", rename={"arm": "command", "depth": "range", "wrist_image": "eye"})
    assert edited.roles == (("command",), ("joints",), ("eye",))
    assert edited.fields["range"].unit == "m"
    assert lab.edit(rename={"arm": "action"}).roles.action == ("action",)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"units": {"depth": "m"}}, {"units": {"depth": "mm"}}, "in m in .* in mm in"),
        ({"deltas": {"arm": range(6)}}, {"deltas": {"arm": []}}, r"\(6 delta\) in .* \(6 position\) in"),
        (
            {"dimensions": {"grip": "gripper closed=0 open=1"}},
            {"dimensions": {"grip": "gripper closed=1 open=0"}},
            "closed=0",
        ),
    ],
)
def test_fields_that_mean_different_things_do_not_merge(lab, first, second, message):
    with pytest.raises(dr.DataError, match=message):
        dr.merge([lab.describe(**first), lab, lab.describe(**second)])


def test_a_merge_keeps_the_users_roles_and_claims_no_unit_that_a_part_lacks(lab):
    described = lab.describe(action="arm", units={"depth": "m"})
    merged = dr.merge([lab, described])
    assert (merged.roles.action, merged.fields["depth"].unit) == (("arm",), None)
    assert dr.merge([described, described]).fields["depth"].unit == "m"
    assert dr.merge([described, lab.describe(action="grip")]).roles.action == ()


def test_a_merge_adds_up_no_part_that_is_not_known_to_hold_deltas(lab):
    plain = lab.describe(action="arm", fps=20)
    deltas, targets = (plain.describe(dimensions={"arm": f"6 {motion} joints"}) for motion in ("delta", "position"))
    with pytest.raises(ValueError, match="cannot be added up"):
        dr.merge([plain, deltas]).edit(resample=10)
    summed = dr.merge([deltas, deltas]).edit(resample=10)
    np.testing.assert_allclose(summed[0]["arm"][0], lab[0]["arm"][:2].sum(axis=0), rtol=1e-6)
    assert dimensions(dr.merge([plain, targets]), "arm") == "6 joints"


def test_a_script_that_corrects_a_known_recorders_colours_still_gets_them_right(mobile_aloha):
    plain = dr.open(mobile_aloha)
    views = [
        plain,
        dr.open(mobile_aloha, channel_order="bgr"),
        plain.edit(channel_order={CAMERA: "bgr"}),
        plain.describe(channel_order={CAMERA: "bgr"}),
        dr.merge([plain, plain]).edit(channel_order={CAMERA: "bgr"}),
    ]
    assert [colour(view) for view in views] == [RED] * len(views)


def test_the_user_can_overrule_the_table(mobile_aloha):
    plain = dr.open(mobile_aloha)
    views = [
        dr.open(mobile_aloha, channel_order="rgb"),
        plain.edit(channel_order={CAMERA: "rgb"}),
        plain.describe(channel_order={"*/cam_*": "rgb"}),
        dr.open(mobile_aloha, channel_order="bgr").edit(channel_order={CAMERA: "bgr"}),  # asked for twice
    ]
    assert [colour(view) for view in views] == [BLUE] * len(views)


def test_one_order_for_a_merge_of_two_orders_is_refused(mobile_aloha):
    merged = dr.merge([dr.open(mobile_aloha), dr.open(mobile_aloha, channel_order="rgb")])
    with pytest.raises(ValueError, match="before it is merged"):
        merged.edit(channel_order={CAMERA: "bgr"})


def shown_by_values(data):
    return format_dimensions(with_evidence(view_of(data)).columns["action"].field.dimensions or ())


def moving_arm(path, action_of):
    rng, recorded = np.random.default_rng(0), []
    for _ in range(4):
        state = rng.normal(size=(61, 3)).cumsum(axis=0)
        recorded.append({"state": state[:-1], "action": action_of(state, rng)})
    return episodes.dataset(path, recorded)


@pytest.mark.parametrize(
    ("action_of", "expected"),
    [
        (lambda state, rng: 20 * np.diff(state, axis=0) + rng.normal(size=(60, 3)), "3 delta"),
        (lambda state, rng: state[1:] + rng.normal(0, 0.1, (60, 3)), "3 position"),
        (lambda state, rng: rng.normal(size=(60, 3)), ""),
        (lambda state, rng: np.zeros((60, 3)), ""),
    ],
)
def test_values_show_a_motion_only_when_they_are_clear(tmp_path, action_of, expected):
    assert shown_by_values(moving_arm(tmp_path, action_of)) == expected


@pytest.mark.parametrize(("is_delta", "expected"), [(True, "2 delta"), (False, "")])
def test_a_delta_is_known_beside_velocities_in_the_state(tmp_path, is_delta, expected):
    """On a circle, each coordinate also goes with the other's change, and is no delta for that."""
    angles = np.arange(202) / 10
    places = np.stack([np.sin(angles), np.cos(angles)], axis=1)
    changes = np.diff(places, axis=0)
    state = np.concatenate([places[1:-1], 20 * changes[:-1]], axis=1)
    data = episodes.dataset(tmp_path, [{"state": state, "action": changes[1:] if is_delta else places[2:]}])
    assert shown_by_values(data) == expected


def test_a_target_that_falls_to_zero_at_once_is_no_delta(tmp_path):
    """While it is not zero it is falling, so it goes with its own change."""
    state = np.append([1, 1, 0.5], np.zeros(18))[:, None]
    assert "delta" not in shown_by_values(episodes.dataset(tmp_path, [{"state": state[:-1], "action": state[1:]}] * 4))


def test_info_says_what_it_assumed_from_the_values_unless_the_user_spoke(tmp_path):
    data = moving_arm(tmp_path, lambda state, rng: np.diff(state, axis=0))
    assert "3 delta (assumed from the values)" in run("info", data.path).out
    assert shown_by_values(data.describe(deltas={"action": []})) == "3 position"


def test_info_gives_the_recorder_the_roles_and_their_origins(mobile_aloha):
    about = run("info", mobile_aloha, "--json").json
    assert about["recorder"] == "ALOHA"
    assert about["roles"] == {"action": ["action"], "state": ["observations/qpos"], "cameras": [CAMERA]}
    assert {"fact": "channel_order", "field": CAMERA, "value": "bgr", "origin": "table"} in about["meaning"]


def test_starter_code_asks_where_it_does_not_know_and_still_runs(lab):
    code = run("info", lab.path, "--json").json["code"]
    assert '# Which fields are the action? Choose among "arm", and' in code
    exec(code, found := {})
    assert {"joints", "wrist_image"} <= set(found["batch"])


@pytest.mark.parametrize("suffix", [".json", ".yaml", ".toml"])
def test_a_saved_description_gives_the_same_meaning(lab, tmp_path, suffix):
    described, file = lab.describe(FIXTURE), tmp_path / f"lab{suffix}"
    assert run("info", lab.path, "--describe", FIXTURE, "--save-description", file).status == 0
    again = lab.describe(file)
    assert (again.roles, again.fps, dict(again.fields)) == (described.roles, described.fps, dict(described.fields))
    assert dimensions(again, "grip") == dimensions(described, "grip")
    np.testing.assert_array_equal(again[0]["wrist_image"][:], described[0]["wrist_image"][:])
    with pytest.raises(FileExistsError):
        lab.save_description(file)


def test_a_description_of_version_1_loads(lab):
    data = lab.describe(FIXTURE)
    assert data.roles == (("arm", "grip"), ("joints",), ("wrist_image",))
    assert (data.fps, data.fields["depth"].unit, data.fields["joints"].names) == (20, "mm", ("pan", "lift", "elbow"))
    assert dimensions(data, "arm") == "delta xyz, delta rotvec"
    np.testing.assert_array_equal(data[0]["wrist_image"][:], lab[0]["wrist_image"][:][..., ::-1])
    exec(run("info", lab.path, "--describe", FIXTURE, "--json").json["code"], found := {})
    assert found["batch"]["arm"].shape[1:] == (8, 6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("actions: [arm]", "no entry 'actions'. Did you mean 'action'"),
        ("action: [amr]", "does not fit this dataset"),
        ("version: 2", "Upgrade"),
        ("format: demoreel-recipe", "not a description"),
    ],
)
def test_a_mistake_in_a_file_names_the_file(lab, tmp_path, text, message):
    (file := tmp_path / "lab.yaml").write_text(text)
    with pytest.raises(dr.DataError, match=rf"lab\.yaml.*{message}"):
        lab.describe(file)
