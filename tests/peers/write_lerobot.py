"""Write a small dataset with the installed LeRobot, and record what that LeRobot reads back.

Usage: python write_lerobot.py OUT [av1|h264|hevc]
LeRobot 0.6 writes v3.0. LeRobot 0.3 writes v2.1, and only AV1.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import offline  # noqa: F401
import torch
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset
from synthetic import Reads, frames, save_expected

REPO = "local/tiny"
FPS = 30
LENGTHS = [7, 3, 9, 4, 6]
TASKS = ["pick up the cube", "öffne die Tür", "put the cube down"]
VIDEO, IMAGE = "observation.images.top", "observation.images.wrist"
# AV1 keeps LeRobot's default of a key frame in every two. The others get groups long enough to hold B-frames.
ENCODERS = {
    "av1": {"vcodec": "libsvtav1"},
    "h264": {"vcodec": "h264", "g": 6, "extra_options": {"x264-params": "b-adapt=0:scenecut=0"}},
    "hevc": {"vcodec": "hevc", "g": 6, "extra_options": {"x265-params": "b-adapt=0:scenecut=0:info=0"}},
}


def features(height: int, width: int) -> dict[str, dict]:
    axes, joints = ["height", "width", "channels"], ["shoulder", "elbow", "wrist", "gripper"]
    return {
        VIDEO: {"dtype": "video", "shape": (height, width, 3), "names": axes},
        IMAGE: {"dtype": "image", "shape": (height // 4, width // 4, 3), "names": axes},
        "observation.state": {"dtype": "float32", "shape": (4,), "names": joints},
        "observation.pose": {"dtype": "float32", "shape": (2, 3), "names": None},
        "action": {"dtype": "float32", "shape": (4,), "names": joints},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "next.done": {"dtype": "bool", "shape": (1,), "names": None},
        "note": {"dtype": "string", "shape": (1,), "names": None},
    }


def write(out: Path, codec: str = "av1", size: tuple[int, int] = (16, 32)) -> None:
    version_3 = CODEBASE_VERSION == "v3.0"
    options = {}
    if version_3:
        from lerobot.configs.video import RGBEncoderConfig

        options["rgb_encoder"] = RGBEncoderConfig(**ENCODERS[codec])
    dataset = LeRobotDataset.create(REPO, fps=FPS, root=out, features=features(*size), **options)
    for number, length in enumerate(LENGTHS):
        rng = np.random.default_rng(number)
        for step, image in enumerate(frames(rng, length, *size)):
            frame = {
                VIDEO: image,
                IMAGE: image[3::4, 3::4].copy(),
                "observation.state": rng.normal(size=4).astype(np.float32),
                "observation.pose": rng.normal(size=(2, 3)).astype(np.float32),
                "action": rng.normal(size=4).astype(np.float32),
                "next.reward": np.array([step / 4], np.float32),
                "next.done": np.array([step == length - 1]),
                "note": f"étape {step}",
            }
            task = TASKS[2] if number == 2 and step >= 5 else TASKS[number % 2]
            if version_3:
                dataset.add_frame(frame | {"task": task})
            else:
                dataset.add_frame(frame, task=task)
        if version_3:
            # LeRobot starts new files by size. Dropping the limit once gives files of three and of two episodes.
            limit = 1e-6 if number == 3 else 100
            dataset.meta.update_chunk_settings(data_files_size_in_mb=limit, video_files_size_in_mb=limit)
        dataset.save_episode()
    if version_3:
        dataset.finalize()
    shutil.rmtree(out / "images", ignore_errors=True)  # the recorder's emptied scratch folders


def load(folder: Path, **options) -> LeRobotDataset:
    return LeRobotDataset(REPO, root=folder, **{"video_backend": "torchcodec"} | options)


def as_numpy(item: dict) -> dict[str, np.ndarray]:
    """Convert one of LeRobot's items. Its frames are channels-first floats, uint8 / 255, so rounding loses nothing."""
    cameras = {key: (item[key] * 255).round().to(torch.uint8).movedim(-3, -1) for key in (VIDEO, IMAGE)}
    return {key: np.asarray(value) for key, value in (item | cameras).items()}


def read(folder: Path) -> Reads:
    dataset = load(folder)
    episodes: dict[str, list[dict]] = {}
    for index in range(len(dataset)):
        item = as_numpy(dataset[index])
        episodes.setdefault(str(item["episode_index"]), []).append(item)
    return {name: {key: np.stack([row[key] for row in rows]) for key in rows[0]} for name, rows in episodes.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write(folder, *sys.argv[2:])
    save_expected(read(folder), folder)
