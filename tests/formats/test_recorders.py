"""The table of known recorders. Each case is a small dataset that is laid out as its recorder does it."""

import json
import pickle
import re
import shutil
from fnmatch import filter as matching
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import demoreel as dr
from builders import hdf5, lerobot, rlds, scenes, timesteps, zarr
from builders.command_line import run
from demoreel.dataset.field import format_dimensions
from demoreel.dataset.source import OpenOptions
from demoreel.dataset.view import view_of
from demoreel.formats import recorders, registry
from demoreel.formats.detection import locate
from demoreel.tools.starter import starter_code

RED, BLUE, STEPS = (255, 0, 0), (0, 0, 255), 4


def arrays(layout, size=16):
    """The values of one episode. In `layout`, "key:7" is a vector, and "key:7*3" one whose numbers are about 3.

    A red scene is "key:rgb" or "key:bgr" as pixels, and "key:rgb.jpg" or "key:bgr.jpg" as files. "key:xpl.jpg" is in
    true colour with XPolicyLab's comment, "key:depth" is depth, and "key:once" has no row for each step.
    """
    values = {}
    for key, form in (word.split(":") for word in layout.split()):
        colour = BLUE if form.startswith("bgr") else RED
        if form.endswith(".jpg"):
            file = hdf5.jpeg(colour, size=(size, size))
            values[key] = hdf5.zero_padded([file[:2] + b"\xff\xfe\0\x0aXPL-RGB1" * ("xpl" in form) + file[2:]] * STEPS)
        elif form in ("rgb", "bgr"):
            values[key] = np.full((STEPS, size, size, 3), colour, np.uint8)
        elif form == "depth":
            values[key] = np.full((STEPS, size, size), 1000, np.uint16)
        elif form == "once":
            values[key] = np.ones((1, STEPS), np.float32)
        else:
            width, _, scale = form.partition("*")
            values[key] = np.linspace(0.8, 1, STEPS * int(width), dtype="f4").reshape(STEPS, -1) * float(scale or 1)
    return values


def file(layout, **attributes):
    """HDF5 with a file for each episode."""
    return lambda folder, name="episode_0.hdf5": hdf5.write(folder / name, arrays(layout), {"/": attributes})


def demos(layout, **attributes):
    """HDF5 with robomimic's groups."""
    values = {f"data/demo_{n}/{key}": own for n in range(2) for key, own in arrays(layout).items()}
    texts = {"data": {name: json.dumps(value) for name, value in attributes.items()}}
    return lambda folder, name="demo.hdf5": hdf5.write(folder / name, values, texts)


def robosuite(layout, robots="Panda", **controller):
    settings = {"robots": [robots], "controller_configs": {"type": "OSC_POSE", **controller}}
    return demos(f"{layout} states:30", env_args={"env_name": "Lift", "type": 1, "env_kwargs": settings})


def isaac(task, width, **attributes):
    layout = f"actions:{width} obs/eef_pos:3 obs/eef_quat:4 obs/gripper_pos:2 initial_state/robot:once"
    return demos(layout, env_args={"env_name": f"Isaac-Stack-Cube-Franka-{task}-v0", "type": 2}, **attributes)


def maniskill(control_mode, width, robot="panda"):
    def write(folder):
        layout = f"actions:{width} terminated:1 truncated:1 env_states/articulations/{robot}:31 obs/agent/qpos:9"
        values = arrays(f"{layout} obs/sensor_data/base/rgb:rgb obs/sensor_data/base/depth:depth")
        path = hdf5.write(folder / "trajectory.h5", {f"traj_0/{key}": own for key, own in values.items()})
        episodes = [{"episode_id": 0, "control_mode": control_mode}]
        path.with_suffix(".json").write_text(json.dumps({"env_info": {"env_id": "PickCube-v1"}, "episodes": episodes}))
        return path

    return write


def robomind(stored, cameras, **widths):
    layout = [f"{arm}/{key}:{width}" for arm in ("master", "puppet") for key, width in widths.items()]
    layout += [f"observations/rgb_images/camera_{camera}:{stored}.jpg" for camera in cameras.split()]
    return file(" ".join([*layout, f"observations/depth_images/camera_{cameras.split()[0]}:depth"]))


def xpolicylab(stored, joints=6):
    parts = [
        f"{side}_{part}" for side in ("left", "right") for part in (f"arm_joint_states:{joints}", "ee_joint_states:1")
    ]
    vectors = " ".join(f"{group}/{part}" for group in ("state", "action") for part in parts)
    return file(f"{vectors} vision/cam_head/colors:{stored}.jpg vision/cam_left_wrist/colors:{stored}.jpg")


def robomme(folder):
    values = arrays(
        "action/joint_action:8 obs/joint_state:7 obs/gripper_state:2 obs/front_rgb:rgb obs/front_depth:depth"
    )
    steps = {n: {"info/is_video_demo": False, **{key: own[n] for key, own in values.items()}} for n in range(STEPS)}
    return timesteps.write_steps(folder / "record.h5", {0: steps})


def table(layout):
    """A LeRobot dataset."""

    def write(folder):
        built = lerobot.Built(folder, files=[[STEPS]], camera=False)
        for key, values in arrays(layout).items():
            built.set_column(0, key, list(map(lerobot.png, values)) if values.ndim == 4 else values.tolist())
        return folder

    return write


def buffer(layout):
    def write(folder):
        zarr.write_buffer(folder / "replay.zarr", arrays(layout), ends=[STEPS])
        return folder

    return write


def umi_export(pose_dtype):
    """The frames are declared as JPEG XL. A test that decodes them must write them as such."""

    def write(folder):
        poses = arrays("robot0_demo_start_pose:6 robot0_demo_end_pose:6")
        values = arrays(f"{UMI} camera0_rgb:bgr") | {key: own.astype(pose_dtype) for key, own in poses.items()}
        root = zarr.write_buffer(folder / "replay.zarr", values, ends=[STEPS], chunk=1)
        zarr.edit_json(root / "data/camera0_rgb/.zarray", compressor={"id": "imagecodecs_jpegxl"})
        return root

    return write


def scene(layout):
    def write(folder):
        values = arrays(f"{layout} image:rgb depth:depth")
        scenes.write_scene(folder / "scene1", [{key: own[n] for key, own in values.items()} for n in range(STEPS)])
        return folder

    return write


def tfds(name, observation, action, size=16):
    """RLDS. `action` is the width of `action`, or the layout of all that is no observation."""

    def write(folder):
        layout = [f"observation/{word}" for word in observation.split()]
        values = arrays(" ".join([*layout, f"action:{action}" if isinstance(action, int) else action]), size)
        features, episode = {}, {}
        for key, own in values.items():
            is_frame = own.ndim == 4
            features[key] = rlds.image(*own.shape[1:]) if is_frame else rlds.tensor("float32", own.shape[1])
            episode[f"steps/{key}"] = list(map(rlds.png, own)) if is_frame else own
        for shard in rlds.write(folder, features, {"train": [episode]}):
            shard.rename(shard.with_name(shard.name.replace("toy", name)))
        rlds.edit_json(folder / "dataset_info.json", lambda info: info.update(name=name))
        return folder

    return write


class Case(NamedTuple):
    """A dataset, the recorder that it is taken for, and the meaning of its action if the case is about that."""

    recorder: str | None
    write: object
    action: str | None = None


X = "_converted_externally_to_rlds"
ALOHA = "action:14 observations/qpos:14 observations/qvel:14"
CAM_HIGH = "observations/images/cam_high"
FASTUMI = "observations/images/front:bgr action:{0} observations/qpos:{0}"
ROBOTWIN = "observation/front_camera/rgb:{0}.jpg observation/head_camera/rgb:{0}.jpg third_view_rgb:{0}.jpg"
ARM = "obs/robot0_eef_pos:3 obs/robot0_eef_quat:4 obs/robot0_gripper_qpos:2 obs/agentview_image:rgb"
LIBERO = "obs/agentview_rgb:rgb obs/eye_in_hand_rgb:rgb obs/ee_pos:3 obs/ee_ori:3 obs/ee_states:6 obs/gripper_states:2"
UMI = "robot0_eef_pos:3 robot0_eef_rot_axis_angle:3 robot0_gripper_width:1"
MOVE = "action/world_vector:3 action/rotation_delta:3"
GRASP = f"{MOVE} action/gripper_closedness_action:1"
ONE, TWO, SWAPPED = "image:rgb state:", "image:rgb wrist_image:rgb state:", "image:bgr wrist_image:bgr state:"
FOUR = "image_1:rgb image_2:rgb image_3:rgb image_4:rgb state:"
DELTAS, POSE = "delta xyz, 3 delta rotation, position gripper", "position xyz, position {}, position gripper"
SHUTS, OPENS = " closed=1 open=-1", " closed=-1 open=1"
JOINTS = "6 position joints, position gripper"

COMPRESSED_ALOHA = file(f"{ALOHA} {CAM_HIGH}:bgr.jpg compress_len:once", sim=False, compress=True)
RAW_ALOHA = file(f"{ALOHA} {CAM_HIGH}:rgb", sim=False)
UR5 = robomind("rgb", "top", joint_position=7, end_effector=6)
TWO_FRANKAS = robomind("rgb", "top front left right", joint_position=16, end_effector=12)
TIEN_KUNG = robomind("bgr", "top", joint_position=16)
AGILEX = robomind("bgr", "front left_wrist", joint_position_left=7, joint_position_right=7)

# fmt: off
CASES = [
    Case("ALOHA", RAW_ALOHA, f"{JOINTS}, {JOINTS}"),
    Case("ALOHA", COMPRESSED_ALOHA),
    Case("Mobile ALOHA", file(f"{ALOHA} base_action:2 {CAM_HIGH}:bgr.jpg compress_len:once"),
         f"{JOINTS}, {JOINTS}, velocity x, velocity rotation"),
    Case("FastUMI", file(FASTUMI.format(7), sim=False), "position xyz, position quat_xyzw"),
    Case("FastUMI", file(FASTUMI.format(7)), JOINTS),
    Case("FastUMI", file(FASTUMI.format(8)), POSE.format("quat_xyzw")),
    Case("RoboTwin 2", file(f"joint_action/vector:14 observation/head_camera/depth:depth {ROBOTWIN.format('bgr')}"),
         ""),
    Case("RoboTwin 2", file(f"joint_action/vector:16 {ROBOTWIN.format('xpl')}")),
    Case("XPolicyLab", xpolicylab("bgr"), f"{JOINTS}, {JOINTS}"),
    Case("XPolicyLab", xpolicylab("xpl", joints=7)),
    Case("RoboMIND, Franka", robomind("rgb", "top left", joint_position=8, end_effector=6)),
    Case("RoboMIND, UR5", UR5, JOINTS),
    Case("RoboMIND, two Frankas", TWO_FRANKAS),
    Case("RoboMIND, AgileX", AGILEX, f"{JOINTS}, {JOINTS}"),
    Case("RoboMIND, Tien Kung with GELLO", TIEN_KUNG),
    Case("RoboMIND, Tien Kung with Xsens", robomind("bgr", "top", joint_position=14, end_effector=12)),
    Case("RoboMIND, simulated Franka", file("franka/joint_position:8 observations/rgb_images/camera_handeye:bgr.jpg")),
    Case("RoboMIND, simulated Tien Kung",
         file("tiangong/left_arm_joint_pos_seq:7 observations/rgb_images/camera_head:bgr.jpg")),
    Case("robosuite", demos("actions:7 states:30", env_info={"controller_configs": {"type": "OSC_POSE"}}),
         DELTAS + SHUTS),
    Case("robomimic", robosuite(f"actions:7 {ARM}", control_delta=True), DELTAS + SHUTS),
    Case("robomimic", robosuite(f"actions:7*3 {ARM}", control_delta=False), POSE.format("rotvec") + SHUTS),
    Case("robomimic", robosuite(f"actions:7*3 {ARM}", input_type="absolute"), POSE.format("rotvec") + SHUTS),
    # Diffusion Policy's poses, under the settings of the deltas that they were made from.
    Case("robomimic", robosuite(f"actions:7*3 {ARM}", control_delta=True), "xyz, 3 rotation, gripper" + SHUTS),
    Case("robomimic", robosuite(f"actions:7 {ARM}", type="JOINT_VELOCITY"), ""),
    Case("robomimic", robosuite(f"actions:14 {ARM} {ARM.replace('robot0', 'robot1')}"),
         f"{DELTAS}{SHUTS}, {DELTAS}{SHUTS}"),
    Case("RoboCasa", robosuite(f"actions:12 {ARM} {ARM.replace('0_eef', '0_base_to_eef')}", "PandaOmron"),
         f"{DELTAS}{SHUTS}, 3 velocity other, delta other, position other"),
    Case("LIBERO", demos(f"actions:7 states:30 robot_states:9 {LIBERO}"), DELTAS + SHUTS),
    Case("ManiSkill", maniskill("pd_joint_pos", 8), "7 position joints, position gripper" + OPENS),
    Case("ManiSkill", maniskill("pd_joint_delta_pos", 8), "7 delta joints, position gripper" + OPENS),
    Case("ManiSkill", maniskill("pd_joint_vel", 8), "7 velocity joints, position gripper" + OPENS),
    Case("ManiSkill", maniskill("pd_ee_delta_pos", 4), "delta xyz, position gripper" + OPENS),
    Case("ManiSkill", maniskill("pd_ee_target_delta_pose", 7), DELTAS + OPENS),
    Case("ManiSkill", maniskill("pd_ee_pose", 7), "position xyz, 3 position rotation, position gripper" + OPENS),
    Case("ManiSkill", maniskill("pd_joint_delta_pos", 8, robot="xarm7"), ""),
    Case("Isaac Lab", isaac("IK-Rel", 7), DELTAS + OPENS),
    Case("Isaac Lab", isaac("IK-Abs", 8), POSE.format("quat_wxyz") + OPENS),
    Case("Isaac Lab", isaac("IK-Abs", 8, format_version=1),
         "position xyz, 4 position rotation, position gripper" + OPENS),
    Case("DROID", file(
        "action/cartesian_position:6 action/cartesian_velocity:6 action/joint_position:7 action/gripper_position:1 "
        "observation/robot_state/cartesian_position:6 observation/robot_state/gripper_position:1 "
        "observation/timestamp/control/step_start:1"), POSE.format("euler_xyz") + " closed=1 open=0"),
    Case("RoboMME", robomme, "7 position joints, position gripper"),
    Case("Minari", demos("actions:2 observations:4 rewards:1 terminations:1 truncations:1")),
    Case("Minari", demos(
        "actions:2 observations/observation:4 observations/desired_goal:2 rewards:1 terminations:1 truncations:1")),
    Case("D4RL", file("actions:2 observations:4 rewards:1 terminals:1*0")),
    # Copies of a layout, in true colour.
    Case(None, file(f"action:7 observations/qpos:7 observations/qvel:7 {CAM_HIGH}:rgb.jpg", compress=True)),
    Case("ALOHA", file(f"{ALOHA} {CAM_HIGH}:rgb.jpg", compress=True)),
    Case(None, file("observations/images/front:rgb action:7 observations/qpos:7*2", sim=False)),
    Case(None, file("observations/images/front:rgb action:7 observations/qpos:7", sim=True)),
    Case(None, file("observations/images/front:rgb action:8 observations/qpos:8", sim=False)),
    Case(None, file("observations/images/front:rgb action:7 observations/qpos:7 observations/qvel:7", sim=False)),

    Case("Diffusion Policy's Push-T", buffer("action:2 state:5 keypoint:18 n_contacts:1 img:rgb"),
         "position x, position y"),
    Case("Diffusion Policy's real robot",
         buffer("action:6 robot_eef_pose:6 robot_eef_pose_vel:6 robot_joint:6 stage:1")),
    Case("UMI", buffer(f"{UMI} camera0_rgb:rgb"), ""),
    Case("UMI", buffer(f"{UMI} robot0_demo_start_pose:6 robot0_demo_end_pose:6 camera0_rgb:rgb")),
    Case("UMI", buffer(f"{UMI} {UMI.replace('robot0', 'robot1')}")),
    Case("AirExo", scene("robot_left:39 robot_right:39 gripper_left:7")),
    Case("AirExo, in the wild", scene("encoder_left:8 encoder_right:8")),

    Case("RT-1", tfds("fractal20220817_data", "image:rgb base_pose_tool_reached:7 gripper_closed:1", GRASP),
         "delta xyz, delta euler_xyz, delta gripper" + SHUTS),
    Case("QT-Opt", tfds("kuka", "image:rgb clip_function_input/base_pose_tool_reached:7 gripper_closed:1", GRASP)),
    Case(None, tfds("kuka", ONE + "7", 7)),
    Case("BridgeData V2, as in Open X-Embodiment", tfds("bridge", ONE + "7", f"{MOVE} action/open_gripper:1")),
    Case("BridgeData V2", tfds("bridge_dataset", "image_0:rgb state:7", 7)),
    Case("TACO Play", tfds("taco_play", "rgb_static:rgb rgb_gripper:rgb robot_obs:15",
         "action/actions:7 action/rel_actions_world:7"), DELTAS + OPENS),
    Case("Jaco Play", tfds("jaco_play", "image:rgb image_wrist:rgb joint_pos:8",
         "action/world_vector:3 action/gripper_closedness_action:1")),
    Case("Berkeley Cable Routing", tfds("berkeley_cable_routing",
         "image:rgb top_image:rgb wrist45_image:rgb wrist225_image:rgb robot_state:7", MOVE)),
    Case("RoboTurk", tfds("roboturk", "front_rgb:rgb", GRASP)),
    Case("NYU VINN", tfds("nyu_door_opening_surprising_effectiveness", "image:rgb", GRASP)),
    Case("Austin VIOLA", tfds("viola", "agentview_rgb:rgb eye_in_hand_rgb:rgb joint_states:7 gripper_states:1", GRASP)),
    Case("Berkeley Autolab UR5", tfds("berkeley_autolab_ur5", "image:rgb hand_image:bgr robot_state:15", GRASP)),
    # The copies that Octo's and OpenVLA's download script has corrected.
    Case("Berkeley Autolab UR5", tfds("berkeley_autolab_ur5", "image:rgb hand_image:rgb robot_state:15", GRASP, 256)),
    Case("Austin MUTEX", tfds("utaustin_mutex", TWO + "24", 7, 256)),
    Case("TOTO", tfds("toto", ONE + "7", f"{MOVE} action/open_gripper:1")),
    Case("Language Table", tfds("language_table", "rgb:rgb effector_translation:2", 2)),
    Case("Columbia Push-T", tfds("columbia_cairlab_pusht_real", "image:rgb wrist_image:rgb robot_state:2", GRASP)),
    Case("Stanford Kuka Multimodal", tfds("stanford_kuka_multimodal_dataset" + X,
         "image:rgb ee_position:3 ee_orientation:4", 4)),
    Case("NYU ROT", tfds("nyu_rot_dataset" + X, ONE + "7", 7)),
    Case("Stanford HYDRA", tfds("stanford_hydra_dataset" + X, SWAPPED + "27", 7)),
    Case("Austin BUDS", tfds("austin_buds_dataset" + X, TWO + "24", 7)),
    Case("NYU Franka Play", tfds("nyu_franka_play_dataset" + X, "image:rgb image_additional_view:rgb state:13", 15)),
    Case("ManiSkill, as in Open X-Embodiment", tfds("maniskill_dataset" + X, TWO + "18", 7)),
    Case("FurnitureBench", tfds("furniture_bench_dataset" + X, TWO + "35", 8)),
    Case("CMU Franka Exploration", tfds("cmu_franka_exploration_dataset" + X, "image:rgb highres_image:rgb", 8)),
    Case("UCSD Kitchen", tfds("ucsd_kitchen_dataset" + X, ONE + "21", 8)),
    Case("UCSD Pick and Place", tfds("ucsd_pick_and_place_dataset" + X, ONE + "7", 4)),
    Case("Austin SAILOR", tfds("austin_sailor_dataset" + X, TWO + "8", 7)),
    Case("Austin Sirius", tfds("austin_sirius_dataset" + X, TWO + "8", 7)),
    Case("BC-Z", tfds("bc_z", "image:rgb present/xyz:3 present/axis_angle:3 present/sensed_close:1",
         "action/future/xyz_residual:30 action/future/axis_angle_residual:30 action/future/target_close:10")),
    Case("Tokyo PR2", tfds("utokyo_pr2_opening_fridge" + X, ONE + "7", 8)),
    Case("Tokyo xArm Pick and Place", tfds("utokyo_xarm_pick_and_place" + X,
         "image:rgb image2:rgb hand_image:rgb end_effector_pose:6", 7)),
    Case("Tokyo xArm Bimanual", tfds("utokyo_xarm_bimanual" + X, "image:rgb pose_l:6 pose_r:6", 14)),
    Case("RoboNet", tfds("robo_net", "image:rgb image1:rgb image2:rgb state:5", 5)),
    Case("Berkeley MVP", tfds("berkeley_mvp" + X, "hand_image:rgb joint_pos:7 gripper:1", 8)),
    Case("Berkeley RPT", tfds("berkeley_rpt" + X, "hand_image:rgb joint_pos:7 gripper:1", 8)),
    Case("KAIST Nonprehensile", tfds("kaist_nonprehensile" + X, ONE + "21", 20)),
    Case("Stanford MaskViT", tfds("stanford_mask_vit" + X, "image:rgb end_effector_pose:5", 5)),
    Case("Tokyo LSMO", tfds("tokyo_u_lsmo" + X, ONE + "13", 7)),
    Case("DLR SARA", tfds("dlr_sara_pour" + X, ONE + "6", 7)),
    Case("DLR EDAN", tfds("dlr_edan_shared_control" + X, ONE + "7", 7)),
    Case("ASU TableTop", tfds("asu_table_top" + X, ONE + "7", 7)),
    Case("Stanford RoboCook", tfds("stanford_robocook" + X, FOUR + "7", 7)),
    Case("Imperial Wrist Camera", tfds("imperialcollege_sawyer_wrist_cam", TWO + "1", 8)),
    Case("CMU Franka Pick and Insert", tfds("iamlab_cmu_pickup_insert" + X, TWO + "20", 8)),
    Case("UIUC D3Fields", tfds("uiuc_d3field", FOUR + "16", 3)),
    Case("Austin MUTEX", tfds("utaustin_mutex", SWAPPED + "24", 7)),
    Case("Berkeley Fanuc", tfds("berkeley_fanuc_manipulation", SWAPPED + "13", 6)),
    Case("CMU Food Manipulation", tfds("cmu_playing_with_food", f"finger_vision_1:rgb finger_vision_2:rgb {ONE}6", 8)),
    Case("CMU PlayFusion", tfds("cmu_play_fusion", ONE + "8", 9)),
    Case("CMU Stretch", tfds("cmu_stretch", ONE + "4", 8)),
    Case("RECON", tfds("berkeley_gnm_recon", ONE + "3", 2)),
    Case("Cory Hall", tfds("berkeley_gnm_cory_hall", ONE + "3", 2)),
    Case("SACSoN", tfds("berkeley_gnm_sac_son", ONE + "3", 2)),
    Case("FMB", tfds("fmb",
         "image_side_1:bgr image_side_2:bgr image_wrist_1:bgr image_wrist_2:bgr eef_pose:7 state_gripper_pose:1", 7)),
    Case("Dobb-E", tfds("dobbe", "wrist_image:rgb state:7", 7)),
    Case("RoboSet", tfds("robo_set", "image_left:rgb image_right:rgb image_top:rgb image_wrist:rgb state:8", 8)),
    Case("RH20T", tfds("rh20t", "image_front:rgb image_side_right:rgb image_wrist:rgb tcp_base:6 gripper_width:1",
         "action/tcp_base:6 action/gripper:1")),
    Case("ALOHA, as Octo has it", tfds("aloha_static_dataset", "cam_high:rgb cam_low:rgb state:14", 14)),
    Case("OpenVLA's Franka tasks", tfds("tdroid_carrot_in_bowl",
         "static_image:rgb cartesian_position:6 gripper_position:1", 7)),
    Case("DROID", tfds("r2d2_faceblur",
         "exterior_image_1_left:rgb exterior_image_2_left:rgb wrist_image_left:rgb "
         "cartesian_position:6 gripper_position:1",
         "action:7 action_dict/cartesian_position:6 action_dict/cartesian_velocity:6 action_dict/joint_velocity:7 "
         "action_dict/gripper_position:1")),
    Case("LIBERO, as OpenVLA has it", tfds("liber_o10", TWO + "8", 7), DELTAS + SHUTS),
    Case("OpenVLA's PPGM tasks", tfds("ppgm", "cartesian_position:6 gripper_position:1", 7)),
    Case("MuJoCo manipulation, as Octo has it", tfds("mujoco_manip", "image:rgb", 7)),
    Case("GNM, as Octo has it", tfds("gnm_dataset", "image:rgb state:3", 2)),
    Case("BEHAVIOR-1K", table("action:23 observation.state:256 observation.images.rgb.head:rgb"),
         "velocity x, velocity y, velocity rotation, 11 position joints, position gripper, 7 position joints, "
         "position gripper"),
    Case("Galaxea", table("coarse_task_index:1 action:1 action.left_arm:6 observation.state.left_arm:6")),
]
# fmt: on
TABLES = sorted(path.stem for path in Path(recorders.__file__).parent.glob("*.toml"))


def colours(data, key):
    return [tuple(255 * (episode[key][1].mean((0, 1)) > 128)) for episode in data]


def is_red(data):
    cameras = [key for key, field in data.fields.items() if field.kind == "image" and field.shape[2:] == (3,)]
    return all(set(colours(data, key)) == {RED} for key in cameras)


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case.recorder))
def test_a_recorders_files_mean_what_it_meant(case, tmp_path):
    path = case.write(tmp_path)
    data = dr.open(path)
    meaning = view_of(data).source.meaning
    assert meaning.recorder == case.recorder
    assert is_red(data)
    if case.action is not None:
        known = [one for key in data.roles.action for one in data.fields[key].dimensions or ()]
        assert format_dimensions(known) == case.action
    # Scripts that correct the colours by themselves still get them right.
    if swapped := [key for key, order in meaning.channel_order.items() if order == "bgr"]:
        assert is_red(data.edit(channel_order=dict.fromkeys(swapped, "bgr")))
        assert set(colours(dr.open(path, channel_order="bgr"), swapped[0])) == {RED}


def test_every_fact_of_the_table_fits_some_case(tmp_path):
    """A fact that does not fit a dataset is passed over, so a slip in a key or a count would go unseen."""
    sources = []
    for number, case in enumerate([*CASES, Case("UMI", umi_export("float32"))]):
        (folder := tmp_path / str(number)).mkdir()
        root, name = locate(case.write(folder), None)
        source = registry.format_named(name).read(root, OpenOptions())
        sources.append((source, [recorder for recorder, _ in recorders.recognize(source)]))
    for format in {source.format for source, _ in sources}:
        for recorder in map(recorders.Recorder.parse, recorders.entries_of(format)):
            own = [source.columns for source, matched in sources if recorder in matched]
            stated = recorder.description
            assert own, recorder
            for keys in (stated.action, stated.state, stated.cameras, stated.units, recorder.channel_order):
                assert any(all(matching(columns, key) for key in keys or ()) for columns in own), (recorder, keys)
            for pattern, dimensions in stated.dimensions.items():
                shapes = {columns[key].field.shape for columns in own for key in matching(columns, pattern)}
                assert (len(dimensions),) in shapes, (recorder.name, pattern)


@pytest.mark.parametrize("format", TABLES)
def test_every_entry_parses_and_is_consistent(format):
    registry.format_named(format)
    for recorder in map(recorders.Recorder.parse, recorders.entries_of(format)):
        stated, signature = recorder.description, recorder.signature
        assert signature != recorders.Signature(), "it would match everything"
        assert set(recorder.channel_order.values()) <= {"rgb", "bgr", "unknown"}
        assert not set(stated.action or ()) & set(stated.state or ())
        assert not (recorder.action_is_next_state and stated.action)
        assert all(re.compile(expression) for expression in signature.meta.values())
        for key, width in signature.widths.items():
            assert key not in stated.dimensions or len(stated.dimensions[key]) == width


def test_swapping_on_the_command_line_still_gives_red(tmp_path):
    path = COMPRESSED_ALOHA(tmp_path)
    for number, flags in enumerate([[], ["--swap-channels", CAM_HIGH], ["--channel-order", "bgr"]]):
        run("pack", path, tmp_path / f"pack{number}", *flags)
        assert is_red(dr.open(tmp_path / f"pack{number}"))


def test_a_conversion_that_keeps_a_datasets_name_is_not_corrected_again(tmp_path):
    source = tfds("utaustin_mutex", SWAPPED + "24", 7)(tmp_path / "published")
    dr.convert(source, tmp_path / "utaustin_mutex", "rlds")
    assert is_red(dr.open(tmp_path / "utaustin_mutex"))


def test_a_remote_dataset_has_the_same_colours(tmp_path, web):
    folder_of(tmp_path / "mixed", xpolicylab("xpl"), xpolicylab("bgr"))
    assert is_red(dr.open(web.put(tmp_path / "mixed")))


def test_placeholders_are_no_cameras(tmp_path):
    data = dr.open(tfds("bridge_dataset", "image_0:rgb image_1:rgb state:7", 7)(tmp_path))
    assert (data.roles.cameras, data.fps) == (("observation/image_0",), 5)


def folder_of(folder, *writers):
    for number, write in enumerate(writers):
        write(folder, f"episode_{number}.hdf5")
    return folder


@pytest.mark.parametrize(
    "writers",
    [
        (RAW_ALOHA, COMPRESSED_ALOHA, COMPRESSED_ALOHA),
        (COMPRESSED_ALOHA, RAW_ALOHA, RAW_ALOHA),
        (xpolicylab("xpl"), xpolicylab("bgr")),
    ],
)
def test_episodes_that_were_stored_in_different_orders_are_each_served_right(writers, tmp_path):
    data = dr.open(folder_of(tmp_path / "mixed", *writers))
    key = data.roles.cameras[0]
    for view in (data, pickle.loads(pickle.dumps(data)), dr.merge([data, data]), data[1:]):
        assert is_red(view)
    assert "look swapped" not in run("info", data.path).out
    samples = dr.Samples(data, {"frame": dr.Window(key, size=(8, 8))})
    assert all(samples[n]["frame"][..., 0].min() > 200 for n in range(len(samples)))


@pytest.mark.filterwarnings("ignore::demoreel.DataWarning")
@pytest.mark.parametrize(
    ("writers", "served"),
    [
        ((UR5, UR5, TIEN_KUNG), [0, 1]),
        ((UR5, TIEN_KUNG, TIEN_KUNG), [1, 2]),
        ((TIEN_KUNG, TWO_FRANKAS, TWO_FRANKAS), [1, 2]),
        ((TIEN_KUNG, TIEN_KUNG, TWO_FRANKAS), []),
    ],
)
def test_no_robot_is_given_the_colour_order_of_another(writers, served, tmp_path):
    data, key = dr.open(folder_of(tmp_path, *writers)), "observations/rgb_images/camera_top"
    for number in range(len(writers)):
        if number in served:
            assert colours([data[number]], key) == [RED]
        else:
            with pytest.raises(dr.DataError, match=r"one robot at a time.*--channel-order"):
                data[number][key][0]


def test_an_unknown_order_is_refused_until_the_user_gives_it(tmp_path):
    path, key = robomind("bgr", "top", joint_position=5)(tmp_path), "observations/rgb_images/camera_top"
    data = dr.open(path)
    assert data[0]["puppet/joint_position"][:].shape == (STEPS, 5)
    assert "--channel-order" in str(run("info", path, "--json").json)
    with pytest.raises(dr.DataError, match="channel_order="):
        data[0][key][0]
    for order, colour in (("bgr", RED), ("rgb", BLUE)):
        told = dr.open(path, channel_order=order), data.edit(channel_order={key: order})
        for view in (*told, data.describe(channel_order={key: order})):
            assert colours(view, key) == [colour]


def test_what_may_be_fastumis_export_to_zarr_is_not_served_as_umis_colours(tmp_path):
    frame = pytest.importorskip("imagecodecs").jpegxl_encode(np.full((16, 16, 3), BLUE, np.uint8))
    umi, path = (umi_export(dtype)(tmp_path / dtype) for dtype in ("float64", "float32"))
    for root in (umi, path):
        for step in range(STEPS):
            (root / f"data/camera0_rgb/{step}.0.0.0").write_bytes(frame)
    assert colours(dr.open(umi), "camera0_rgb") == [BLUE]
    with pytest.raises(dr.DataError, match="channel_order="):
        dr.open(path)[0]["camera0_rgb"][0]
    assert is_red(dr.open(path, channel_order="bgr"))


def test_starter_code_makes_no_samples_of_robommes_conditioning_video(tmp_path):
    data, names = dr.open(path := timesteps.write_robomme(tmp_path / "record.h5", {0: range(6)})), {}
    exec(starter_code(view_of(data), str(path), {}), names)
    assert len(names["samples"]) == (~data[0]["info/is_video_demo"][:]).sum() == 4


def test_robomind_opens_at_any_level_and_wherever_a_file_is_moved(tmp_path):
    robot = tmp_path / "benchmark" / "h5_agilex_3rgb"
    names = [f"{task}/success_episodes/train/0926_17{n}/data/trajectory.hdf5" for task in ("a", "b") for n in range(2)]
    files = [AGILEX(robot, name) for name in names]
    moved = Path(shutil.copy(files[0], tmp_path / "moved.h5"))
    levels = {robot.parent: 4, robot: 4, **{files[0].parents[n]: 2 for n in (2, 3, 4)}, files[0]: 1, moved: 1}
    for path, episodes in levels.items():
        assert colours(dr.open(path), "observations/rgb_images/camera_front") == [RED] * episodes
    UR5(robot.with_name("h5_ur_1rgb"), names[0])
    with pytest.raises(dr.DataError, match="Open one of those below it"):
        dr.open(robot.parent)


def test_files_whose_controllers_differ_are_given_no_motion(tmp_path):
    writers = robosuite(f"actions:7 {ARM}", control_delta=True), robosuite(f"actions:7*3 {ARM}", control_delta=False)
    dimensions = dr.open(folder_of(tmp_path, *writers)).fields["actions"].dimensions
    assert format_dimensions(dimensions) == "xyz, 3 rotation, gripper" + SHUTS


def test_a_second_open_and_an_imported_index_spare_the_search(tmp_path, monkeypatch):
    path = xpolicylab("bgr")(tmp_path / "data")
    run("index", path, "--export", tmp_path / "data.index")
    monkeypatch.delattr(recorders, "entries_of")
    assert is_red(dr.open(path))
    monkeypatch.setenv("DEMOREEL_CACHE", str(tmp_path / "another cache"))
    run("index", path, "--import", tmp_path / "data.index")
    assert is_red(dr.open(path))
