"""Write scene folders as the AirExo recorder does."""

import json
import pickle

import numpy as np

START = 1_690_000_000_000


def write_frame(path, values, protocol=None):
    if protocol is None:
        np.save(path, values, allow_pickle=True)
        return
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|O", "fortran_order": False, "shape": ()})
        pickle.dump(np.array(values, object), file, protocol)


def write_scene(folder, frames, times=None, protocol=None, **meta):
    """`times` are milliseconds after START, 50 apart unless given. Returns the path of each frame."""
    folder.mkdir(parents=True)
    times = [START + int(time) for time in (range(0, 50 * len(frames), 50) if times is None else times)]
    paths = [folder / f"{time}.npy" for time in times]
    for path, time, frame in zip(paths, times, frames, strict=True):
        write_frame(path, {"time": time, **frame}, protocol)
    limits = {"start_time": min(times, default=START), "stop_time": max(times, default=START)}
    (folder / "meta.json").write_text(json.dumps({"timestamps": times, **limits, "user": "ada", **meta}))
    return paths


def random_frames(count, seed=0, size=(24, 32), in_the_wild=False, grippers=("left",)):
    """Frames of both cameras and both arms. Gripper counts often change by exactly 9, the class threshold."""
    rng = np.random.default_rng(seed)
    frames = []
    for _ in range(count):
        frame = {}
        for side in ("left", "right"):
            counts = rng.choice([0, 9, 18, 27, 100, 109, 246, 255])
            frame[f"robot_{side}"] = np.append(rng.normal(size=7), counts) if in_the_wild else rng.normal(size=39)
            if side in grippers and not in_the_wild:
                frame[f"gripper_{side}"] = np.array([counts, *rng.integers(0, 256, 6)])
        for camera in ("", "_up"):
            frame[f"image{camera}"] = rng.integers(0, 256, (*size, 3), np.uint8)
            frame[f"depth{camera}"] = rng.uniform(0.3, 2, size)
        frames.append({**frame, "image_rep": rng.normal(size=300)})
    return frames


def write_task(root, lengths, **options):
    """One scene for each number and length in `lengths`, with uneven steps and some repeated times."""
    for number, length in lengths.items():
        times = np.cumsum(np.random.default_rng(number).choice([0, 25, 33, 34, 49, 50, 51, 100, 143], length))
        write_scene(root / f"scene{number}", random_frames(length, number, **options), times)
    return root
