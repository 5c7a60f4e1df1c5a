"""Time a loader that people use today on one workload. Run this with that loader's Python."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from types import ModuleType

import numpy as np
import timing
import workloads

ACTION_CHUNK = {"action": [step / workloads.FPS for step in range(workloads.LEROBOT_CHUNK)]}
SHUFFLE_BUFFER = 8000  # every step of the workload, so that its shuffle is global like the others'


def wholearm(folder: Path, program: Path):
    """Run from its text, since an import would write bytecode into a folder that is not ours."""
    module = sys.modules["wholearm"] = ModuleType("wholearm")
    exec(compile(program.read_bytes(), program, "exec"), vars(module))
    return module.WholeArmDataset(str(folder), **workloads.SCENES_OPTIONS)


class Timesteps:
    """No loader ships with this layout. This is the plain h5py one that its users write."""

    def __init__(self, folder: Path) -> None:
        import h5py

        self.path = folder / workloads.TIMESTEPS_FILE
        with h5py.File(self.path) as file:
            lengths = {name: sum(key.startswith("timestep_") for key in group) for name, group in file.items()}
        self.index = [(name, step, length) for name, length in lengths.items() for step in range(length)]

    @cached_property
    def file(self):
        """Opened on first use, so that each worker has its own."""
        import h5py

        return h5py.File(self.path)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> dict[str, np.ndarray]:
        name, step, length = self.index[position]
        episode, sample = self.file[name], {}
        for key, offsets in workloads.TIMESTEPS_OFFSETS.items():
            steps = [min(max(step + offset, 0), length - 1) for offset in offsets]
            sample[key] = np.stack([episode[f"timestep_{one}/{key}"][()] for one in steps])
        return sample


def robomimic(folder: Path, images: bool):
    from robomimic.utils import obs_utils
    from robomimic.utils.dataset import SequenceDataset

    state, cameras = list(workloads.ROBOMIMIC_STATE), workloads.ROBOMIMIC_CAMERAS if images else []
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": state, "rgb": cameras}})
    return SequenceDataset(
        str(folder / workloads.ROBOMIMIC_FILE),
        obs_keys=state + cameras,
        dataset_keys=["actions"],
        seq_length=workloads.ROBOMIMIC_SEQUENCE,
        get_pad_mask=True,
        hdf5_cache_mode="low_dim" if images else "all",
        load_next_obs=False,
    )


def lerobot(folder: Path, is_augmented: bool):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from torchvision.transforms import v2

    options = {"delta_timestamps": ACTION_CHUNK, "return_uint8": True, "video_backend": "torchcodec"}
    if is_augmented:
        crop = v2.RandomResizedCrop(workloads.SIZE, workloads.CROP_SCALE, ratio=(4 / 3, 4 / 3))
        options["image_transforms"] = v2.Compose([crop, v2.ColorJitter(**workloads.JITTER)])
        options["tolerance_s"] = 1e-3  # the default is finer than a float32 time late in a long video
    return LeRobotDataset("local/bench", root=folder, **options)


def lance(folder: Path):
    from lerobot_lancedb import LanceDBDataset

    return LanceDBDataset(root=folder, delta_timestamps=ACTION_CHUNK, return_uint8=True)


TORCH_DATASETS = {
    "wholearm.py": lambda args: wholearm(args.folder, args.wholearm),
    "h5py": lambda args: Timesteps(args.folder),
    "robomimic": lambda args: robomimic(args.folder, workloads.WORKLOADS[args.workload].has_frames),
    "LeRobot": lambda args: lerobot(args.folder, workloads.WORKLOADS[args.workload].is_augmented),
    "Lance": lambda args: lance(args.folder),
}


def torch_loader(args: argparse.Namespace, batch_size: int):
    from torch.utils.data import DataLoader

    peer, workers = args.peer, args.workers
    return DataLoader(
        TORCH_DATASETS[peer](args),
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="spawn" if workers and peer == "Lance" else None,  # Lance is not fork-safe
    )


def tf_data(folder: Path, batch_size: int, is_augmented: bool) -> Iterator[object]:
    """The order of work in Octo and OpenVLA: cut windows, shuffle while encoded, then decode and resize."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True

    def windows(episode):
        steps = episode["steps"]
        length = tf.shape(steps["action"])[0]
        anchors = tf.range(length)[:, None]
        past, future = anchors + workloads.RLDS_HISTORY, anchors + tf.range(workloads.RLDS_CHUNK)
        samples = {name: tf.gather(rows, tf.maximum(past, 0)) for name, rows in steps["observation"].items()}
        samples["observation_is_pad"] = past < 0
        samples["action"] = tf.gather(steps["action"], tf.minimum(future, length - 1))
        samples["action_is_pad"] = future >= length
        samples["task"] = steps["language_instruction"]
        return tf.data.Dataset.from_tensor_slices(samples)

    def augment(frames):
        """Octo's operations. Its crop does not antialias, which is less work than demoreel's does."""
        side = tf.sqrt(tf.random.uniform((), *workloads.CROP_SCALE))
        top_left = tf.random.uniform([2], maxval=1 - side)
        count, jitter = len(workloads.RLDS_HISTORY), workloads.JITTER
        boxes = tf.tile(tf.concat([top_left, top_left + side], 0)[None], [count, 1])
        frames = tf.image.crop_and_resize(frames, boxes, tf.range(count), workloads.SIZE) / 255
        frames = tf.image.random_brightness(frames, jitter["brightness"])
        frames = tf.image.random_contrast(frames, 1 - jitter["contrast"], 1 + jitter["contrast"])
        frames = tf.image.random_saturation(frames, 1 - jitter["saturation"], 1 + jitter["saturation"])
        return 255 * tf.clip_by_value(tf.image.random_hue(frames, jitter["hue"]), 0, 1)

    def decode(sample):
        frames = tf.stack([tf.io.decode_jpeg(sample["image"][i], 3) for i in range(len(workloads.RLDS_HISTORY))])
        resized = augment(frames) if is_augmented else tf.image.resize(frames, workloads.SIZE, antialias=True)
        return {**sample, "image": tf.cast(tf.round(resized), tf.uint8)}

    builder = tfds.builder_from_directory(str(folder))
    episodes = builder.as_dataset(split="train", decoders={"steps": tfds.decode.SkipDecoding()})
    samples = episodes.repeat().flat_map(windows).shuffle(SHUFFLE_BUFFER).map(decode, tf.data.AUTOTUNE)
    return samples.batch(batch_size).prefetch(2).as_numpy_iterator()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=[*TORCH_DATASETS, "tf.data"])
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--workers", type=int, default=0, help="for torch's DataLoader; tf.data chooses its own")
    parser.add_argument("--wholearm", type=Path, metavar="FILE")
    args = parser.parse_args()
    workloads.stay_offline()
    workload = workloads.WORKLOADS[args.workload]
    batch_size = workload.batch_size
    if args.peer == "tf.data":
        loader = tf_data(args.folder, batch_size, workload.is_augmented)
    else:
        loader = torch_loader(args, batch_size)
    with closing(timing.endless(loader)) as batches:
        figures = timing.start(batches) | timing.speed(batches, batch_size, args.seconds, max(1, args.workers))
    timing.report({**figures, "workers": args.workers})


if __name__ == "__main__":
    main()
