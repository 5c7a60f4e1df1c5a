"""Small datasets with the names, keys and widths of those that Octo and OpenVLA load."""

import numpy as np

STEPS = 7
X = "_converted_externally_to_rlds"
_MOVE = "action/world_vector:3 action/rotation_delta:3"
_RT_1 = f"{_MOVE} action/gripper_closedness_action:1"
_LONE = f"{_MOVE} action/gripper_closedness_action"
_OF_ONE_FIELD = {
    2: "language_table berkeley_gnm_recon berkeley_gnm_cory_hall berkeley_gnm_sac_son",
    3: "uiuc_d3field",
    4: "stanford_kuka_multimodal_dataset+ ucsd_pick_and_place_dataset+",
    5: "robo_net stanford_mask_vit+",
    7: "nyu_rot_dataset+ stanford_hydra_dataset+ austin_buds_dataset+ maniskill_dataset+ austin_sailor_dataset+ "
    "austin_sirius_dataset+ utokyo_xarm_pick_and_place+ tokyo_u_lsmo+ dlr_sara_pour+ dlr_sara_grid_clamp+ "
    "dlr_edan_shared_control+ asu_table_top+ stanford_robocook+ utaustin_mutex dobbe tdroid_carrot_in_bowl "
    "mujoco_manip",
    8: "furniture_bench_dataset+ cmu_franka_exploration_dataset+ ucsd_kitchen_dataset+ utokyo_pr2_opening_fridge+ "
    "utokyo_pr2_tabletop_manipulation+ berkeley_mvp+ imperialcollege_sawyer_wrist_cam iamlab_cmu_pickup_insert+ "
    "cmu_playing_with_food cmu_stretch roboset",
    9: "cmu_play_fusion",
    14: "utokyo_xarm_bimanual+ aloha_static_dataset",
    15: "nyu_franka_play_dataset+",
    16: "aloha_mobile_dataset",
    20: "kaist_nonprehensile+",
}
# A word is a key and its width. One without a width holds a lone number, and "image" marks frames.
LAYOUTS = {
    **dict.fromkeys(["fractal20220817_data", "kuka", "roboturk", "nyu_door_opening_surprising_effectiveness"], _RT_1),
    **dict.fromkeys(["viola", "berkeley_autolab_ur5", "columbia_cairlab_pusht_real"], _LONE),
    **dict.fromkeys(["bridge_oxe", "toto"], f"{_MOVE} action/open_gripper observation/state:7"),
    "bridge_dataset": "action:7 observation/state:7 observation/image_0:image",
    "taco_play": "action/rel_actions_world:7",
    "jaco_play": "action/world_vector:3 action/gripper_closedness_action:1",
    "berkeley_cable_routing": _MOVE,
    "bc_z": "action/future/xyz_residual:30 action/future/axis_angle_residual:30 action/future/target_close:10",
    f"berkeley_rpt{X}": "action:8 observation/joint_pos:7 observation/gripper",
    "berkeley_fanuc_manipulation": "action:6 observation/state:13",
    "fmb_dataset": "action:7 observation/image_side_1:image",
    "ppgm": "action:7 observation/cartesian_position:6 observation/gripper_position:1",
    "gnm_dataset": "action:2 observation/state:3",
    "rh20t": "action/tcp_base:6 action/gripper",
    "droid": "action:7 action_dict/cartesian_position:6 action_dict/cartesian_velocity:6 action_dict/joint_velocity:7 "
    "action_dict/gripper_position:1 observation/exterior_image_1_left:image",
    "libero_10_no_noops": "action:7 observation/state:8 observation/image:image",
    **{name.replace("+", X): f"action:{width}" for width, names in _OF_ONE_FIELD.items() for name in names.split()},
}


def episode(name, number=0):
    """Eighths, which floats hold exactly. The last dimension of each action passes all of a gripper's thresholds."""
    values = {}
    for place, word in enumerate(LAYOUTS[name].split()):
        key, _, width = word.partition(":")
        if width == "image":
            values[key] = np.zeros((STEPS, 8, 8, 3), np.uint8)
            continue
        steps, dimensions = np.ogrid[:STEPS, : int(width or 1)]
        own = ((steps * steps + 5 * dimensions + 3 * place + number) % 13 - 6) / 8
        if key == "action" and width == "8":
            own[:, 3:7] /= np.linalg.norm(own[:, 3:7], axis=1, keepdims=True)
        if key in ("action", "action/rel_actions_world") or "gripper" in key:
            own[:, -1] = [0, 1, 0.5, -1, 0.0625, 1.25, 0.5]
        values[key] = (own if width else own[:, 0]).astype(np.float32)
    return values
