"""Write HDF5 files with a group for every step, as RoboMME's recorder lays them out."""

import json

import h5py
import numpy as np

FRAME = (24, 20, 3)
GOALS = ["pick up the red cube", "lift the red cube"]


def frame(episode, number):
    return np.random.default_rng([episode, number]).integers(0, 256, FRAME, np.uint8)


def joints(episode, number):
    return np.arange(8, dtype=np.float32) / 8 + 100 * episode + number


def recorded_step(episode, number):
    """Steps 0 and 1 are the demonstration video and have no waypoint. A subgoal lasts four steps."""
    subgoal = number // 4
    return {
        "obs/front_rgb": frame(episode, number),
        "obs/front_depth": frame(episode, number)[..., :1].astype(np.int16) + 400,
        "obs/is_gripper_close": subgoal % 2 == 1,
        "action/joint_action": joints(episode, number),
        "action/waypoint_action": np.full(7, subgoal if number >= 2 else np.nan, np.float32),
        "action/choice_action": json.dumps({"choice": "ABC"[subgoal % 3]}),
        "info/is_video_demo": number < 2,
        "info/is_subgoal_boundary": number % 4 == 0,
        "info/simple_subgoal": f"subgoal {subgoal}".encode(),
    }


def write_steps(path, episodes, **file_options):
    """`episodes` maps an episode's number to its steps, and a step's number to its values by key."""
    with h5py.File(path, "w", **file_options) as file:
        for episode, steps in episodes.items():
            group = file.create_group(f"episode_{episode}")
            for number, values in steps.items():
                step = group.create_group(f"timestep_{number}")
                for key, value in values.items():
                    step[key] = value
            group["setup/seed"] = episode
            group["setup/difficulty"] = "easy"
            group["setup/task_goal"] = np.array(GOALS, h5py.string_dtype())
            group["setup/front_camera_intrinsic"] = np.eye(3, dtype=np.float32)
    return path


def write_values(path, key, values):
    """One episode with one field. None leaves the field out of that step."""
    return write_steps(path, {0: {step: {} if value is None else {key: value} for step, value in enumerate(values)}})


def write_robomme(path, numbers=None, **file_options):
    """`numbers` maps an episode's number to the numbers of its steps."""
    numbers = numbers or {0: range(12), 2: range(5), 10: range(3)}
    episodes = {episode: {step: recorded_step(episode, step) for step in steps} for episode, steps in numbers.items()}
    return write_steps(path, episodes, **file_options)
