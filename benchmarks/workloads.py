"""What is measured. Every environment imports this, so it uses only the standard library."""

import os
from dataclasses import dataclass

FPS = 30
SCENES_OPTIONS = {"task_name": "gather_balls", "freq": 10, "history_horizon": 1, "action_horizon": 20}
TIMESTEPS_FILE = "record_dataset_PickXtimes.h5"
TIMESTEPS_OFFSETS = {
    **dict.fromkeys(["obs/front_rgb", "obs/wrist_rgb", "obs/joint_state"], range(-1, 1)),
    "action/joint_action": range(20),
}
ROBOMIMIC_FILE = "image.hdf5"
ROBOMIMIC_STATE = {"object": 10, "robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}
ROBOMIMIC_CAMERAS = ["agentview_image", "robot0_eye_in_hand_image"]
ROBOMIMIC_SEQUENCE = 10
LEROBOT_CHUNK = 50
RLDS_HISTORY, RLDS_CHUNK = [-1, 0], 8
SIZE = (224, 224)
CROP_SCALE = (0.8, 1.0)
JITTER = {"brightness": 0.2, "contrast": 0.2, "saturation": 0.2, "hue": 0.05}

# Each folder's episodes, and the steps in each. "lance" is converted from "lerobot".
DATASETS = {
    "scenes": (2, 150),
    "timesteps": (10, 300),
    "robomimic": (200, 150),
    "rlds": (200, 40),
    "lerobot": (10, 300),
}
# The same episodes ten times over. The videos then do not fit in a pool.
ENLARGED = {"robomimic10": "robomimic", "rlds10": "rlds", "av1": "lerobot", "h264": "lerobot"}


@dataclass(frozen=True)
class Workload:
    folder: str
    batch_size: int
    peers: tuple[str, ...]  # speed-ups are over the first
    file: str = ""  # in the folder, if demoreel opens just that
    size: tuple[int, int] | None = None  # that frames are resized to, and packed at
    packs: tuple[str, ...] = ()
    transforms: str = ""  # what a further run adds
    larger_folder: str = ""
    has_frames: bool = True
    is_augmented: bool = False  # demoreel and the peer both crop at random and jitter colours
    pool: str = ""  # the size of the pool in a further run


WORKLOADS = {
    "h264-train": Workload("h264", 32, ("LeRobot",), is_augmented=True, pool="2GB"),
    "av1-train": Workload("av1", 32, ("LeRobot",), is_augmented=True, pool="2GB"),
    "rlds-train": Workload("rlds", 64, ("tf.data",), packs=("raw",), is_augmented=True),
    "scenes": Workload("scenes", 8, ("wholearm.py",), size=SIZE, packs=("raw",)),
    "timesteps": Workload("timesteps", 32, ("h5py",), TIMESTEPS_FILE),
    "robomimic-state": Workload(
        "robomimic",
        256,
        ("robomimic",),
        ROBOMIMIC_FILE,
        transforms="Relative and Normalize",
        larger_folder="robomimic10",
        has_frames=False,
    ),
    "robomimic-image": Workload("robomimic", 64, ("robomimic",), ROBOMIMIC_FILE, larger_folder="robomimic10"),
    "rlds": Workload(
        "rlds",
        64,
        ("tf.data",),
        size=SIZE,
        packs=("raw",),
        larger_folder="rlds10",
    ),
    "lerobot": Workload("lerobot", 32, ("LeRobot", "Lance"), packs=("raw", "jpeg")),
}


def peer_folder(workload: Workload, peer: str) -> str:
    return "lance" if peer == "Lance" else workload.folder


def stay_offline() -> None:
    """Stop the peers from looking for a hub or a cloud, which would be timed too. Call before importing them."""
    os.environ.update(HF_HUB_OFFLINE="1", NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")
