"""Write one benchmark dataset, laid out as its real recorder lays it out.

`lerobot` and `rlds` are written by their own tools, so run this with that tool's Python. Frames are a photograph
(CC0, from scikit-image) with motion and sensor noise, so codecs do realistic work.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.data import coffee
from workloads import FPS, ROBOMIMIC_CAMERAS, ROBOMIMIC_FILE, ROBOMIMIC_STATE, TIMESTEPS_FILE, stay_offline


def camera(height: int, width: int, steps: int, seed: int, moving: bool) -> Iterator[np.ndarray]:
    """A wrist camera pans over the scene; a fixed one watches an object cross it."""
    rng = np.random.default_rng(seed)
    scene = np.asarray(Image.fromarray(coffee()).resize((2 * width, 2 * height), Image.Resampling.BICUBIC))
    noise = rng.normal(0, 2, (2 * height, width, 3)).round().astype(np.int16)
    phase = rng.uniform(0, 6)
    for step in range(steps):
        y = int(height * (1 + np.sin(phase + step / 47)) / 2)
        x = int(width * (1 + np.cos(phase + step / 61)) / 2)
        if moving:
            frame = scene[y : y + height, x : x + width].astype(np.int16)
        else:
            frame = scene[::2, ::2].astype(np.int16)
            h, w = height // 3, width // 3
            frame[y // 2 : y // 2 + h, x // 2 : x // 2 + w] = scene[height : height + h, width : width + w]
        top = rng.integers(height)
        yield np.clip(frame + noise[top : top + height], 0, 255).astype(np.uint8)


def motion(rng: np.random.Generator, steps: int, dims: int) -> np.ndarray:
    return rng.normal(0, 0.5, dims) + np.cumsum(rng.normal(0, 0.02, (steps, dims)), axis=0)


def scenes(out: Path, episodes: int, steps: int) -> None:
    """AirExo: one pickled dict per frame, 720p colour and float64 depth, uneven 25-45 ms steps."""
    for episode in range(1, episodes + 1):
        rng = np.random.default_rng(episode)
        folder = out / f"scene{episode}"
        folder.mkdir(parents=True)
        times = (1_690_000_000_000 + np.cumsum(rng.integers(25, 46, steps))).tolist()
        left, right = motion(rng, steps, 39), motion(rng, steps, 39)
        for step, image in enumerate(camera(720, 1280, steps, episode, moving=False)):
            record = {
                "time": times[step],
                "robot_left": left[step],
                "gripper_left": np.full(7, 255 * (step // 40 % 2)),
                "robot_right": right[step],
                "image": image,
                "depth": 0.4 + image[..., 1] / 255,
            }
            np.save(folder / f"{times[step]}.npy", record, allow_pickle=True)
        meta = {"timestamps": times, "start_time": times[0], "stop_time": times[-1]}
        (folder / "meta.json").write_text(json.dumps(meta))


def timesteps(out: Path, episodes: int, steps: int) -> None:
    """RoboMME: one HDF5 group per timestep, 21 datasets in each."""
    import h5py

    out.mkdir(parents=True)
    with h5py.File(out / TIMESTEPS_FILE, "w") as file:
        for episode in range(episodes):
            rng = np.random.default_rng(episode)
            joints = motion(rng, steps + 1, 8).astype(np.float32)
            pose = motion(rng, steps + 1, 7).astype(np.float32)
            views = zip(*(camera(256, 256, steps, episode, moving) for moving in (False, True)), strict=True)
            for step, (front, wrist) in enumerate(views):
                subgoal = step // 60
                values = {
                    "obs/front_rgb": front,
                    "obs/wrist_rgb": wrist,
                    "obs/front_depth": 400 + front[..., :1].astype(np.int16),
                    "obs/wrist_depth": 100 + wrist[..., :1].astype(np.int16),
                    "obs/joint_state": joints[step, :7],
                    "obs/eef_state": pose[step, :6],
                    "obs/gripper_state": np.full(2, 0.04 * (subgoal % 2), np.float32),
                    "obs/is_gripper_close": subgoal % 2 == 0,
                    "obs/front_camera_extrinsic": np.eye(3, 4, dtype=np.float32),
                    "obs/wrist_camera_extrinsic": np.eye(3, 4, dtype=np.float32) + pose[step, 0],
                    "action/joint_action": joints[step + 1],
                    "action/eef_action": pose[step + 1],
                    "action/waypoint_action": pose[step // 30 * 30] if step >= 30 else np.full(7, np.nan, np.float32),
                    "action/choice_action": json.dumps({"choice": "ABC"[subgoal % 3], "point": [subgoal, 90]}),
                    "info/is_video_demo": step < 30,
                    "info/is_subgoal_boundary": step % 60 == 0,
                    "info/is_completed": step == steps - 1,
                }
                for name in ("simple_subgoal", "simple_subgoal_online", "grounded_subgoal", "grounded_subgoal_online"):
                    values[f"info/{name}"] = f"pick up cube {subgoal}".encode()
                for key, value in values.items():
                    file[f"episode_{episode}/timestep_{step}/{key}"] = value
            setup = file.create_group(f"episode_{episode}/setup")
            setup["seed"], setup["difficulty"] = episode, "easy"
            setup["task_goal"] = np.array(["pick up the red cube twice"], dtype=h5py.string_dtype())


def robomimic(out: Path, episodes: int, steps: int) -> None:
    """One HDF5 group per demo, with state vectors and two 84x84 cameras."""
    import h5py

    out.mkdir(parents=True)
    with h5py.File(out / ROBOMIMIC_FILE, "w") as file:
        data = file.create_group("data")
        data.attrs["total"] = episodes * steps
        data.attrs["env_args"] = json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": 20}})
        for episode in range(episodes):
            rng = np.random.default_rng(episode)
            demo = data.create_group(f"demo_{episode}")
            demo.attrs["num_samples"] = steps
            demo["actions"] = np.tanh(motion(rng, steps, 7))
            demo["rewards"], demo["dones"] = np.zeros(steps), np.arange(steps) // (steps - 1)
            for name, dims in ROBOMIMIC_STATE.items():
                demo[f"obs/{name}"] = motion(rng, steps, dims)
            for name, moving in zip(ROBOMIMIC_CAMERAS, (False, True), strict=True):
                demo[f"obs/{name}"] = np.stack(list(camera(84, 84, steps, episode, moving)))


def lerobot(out: Path, episodes: int, steps: int) -> None:
    """LeRobot v3 with its default video settings: two 480x640 AV1 cameras."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    video = {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
    vector = {"dtype": "float32", "shape": (6,), "names": [f"joint_{i}" for i in range(6)]}
    features = {
        "observation.images.top": dict(video),
        "observation.images.wrist": dict(video),
        "observation.state": dict(vector),
        "action": dict(vector),
    }
    dataset = LeRobotDataset.create("local/bench", fps=FPS, root=out, features=features)
    for episode in range(episodes):
        joints = motion(np.random.default_rng(episode), steps + 1, 6).astype(np.float32)
        top, wrist = (camera(480, 640, steps, episode, moving) for moving in (False, True))
        for values in zip(top, wrist, joints[:-1], joints[1:], strict=True):
            dataset.add_frame(dict(zip(features, values, strict=True), task="stack the cubes"))
        dataset.save_episode()
    dataset.finalize()


def rlds(out: Path, episodes: int, steps: int) -> None:
    """RLDS shaped like Bridge: one 256x256 JPEG camera, 25 episodes to a shard."""
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    vector = tfds.features.Tensor(shape=(7,), dtype=np.float32)
    step_features = {
        "observation": {"image": tfds.features.Image(shape=(256, 256, 3), encoding_format="jpeg"), "state": vector},
        "action": vector,
        "language_instruction": tfds.features.Text(),
    }
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step_features)})
    identity = tfds.core.DatasetIdentity("bench", tfds.core.Version("1.0.0"), str(out), "bench")
    out.mkdir(parents=True)
    writer = tfds.core.SequentialWriter(tfds.core.DatasetInfo(builder=identity, features=features), 25)
    writer.initialize_splits(["train"])
    for episode in range(episodes):
        state = motion(np.random.default_rng(episode), steps + 1, 7).astype(np.float32)
        rows = [
            {
                "observation": {"image": image, "state": state[step]},
                "action": state[step + 1] - state[step],
                "language_instruction": "put the spoon in the pot",
            }
            for step, image in enumerate(camera(256, 256, steps, episode, moving=False))
        ]
        writer.add_examples({"train": [{"steps": rows}]})
    writer.close_all()


if __name__ == "__main__":
    writers = {writer.__name__: writer for writer in (scenes, timesteps, robomimic, lerobot, rlds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=writers)
    parser.add_argument("out", type=Path)
    parser.add_argument("episodes", type=int)
    parser.add_argument("steps", type=int)
    args = parser.parse_args()
    stay_offline()
    writers[args.format](args.out, args.episodes, args.steps)
