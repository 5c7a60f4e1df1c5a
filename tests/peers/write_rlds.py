"""Write a small RLDS dataset with TFDS, with every kind of feature, and record what TFDS reads back.

Usage: python write_rlds.py OUT
"""

import sys
from pathlib import Path

import numpy as np
import offline  # noqa: F401
import tensorflow_datasets as tfds
from synthetic import Reads, frames, save_expected

tfds.core.utils.gcs_utils._is_gcs_disabled = True

LENGTHS = {"train": [3, 1, 4, 2, 3], "val": [2, 3]}
EPISODES_PER_SHARD = 2
INSTRUCTIONS = ["pick up the spoon", "öffne die Tür", "把杯子放在盘子上 🤖"]


def features(height: int, width: int) -> tfds.features.FeaturesDict:
    f = tfds.features
    step = {
        "observation": {
            "jpeg": f.Image(shape=(height, width, 3), encoding_format="jpeg"),
            "png": f.Image(shape=(height, width, 3), encoding_format="png"),
            "grey": f.Image(shape=(height, width, 1), encoding_format="png"),
            "depth_uint16": f.Image(shape=(height, width, 1), dtype=np.uint16, encoding_format="png"),
            "depth_float32": f.Image(shape=(height, width, 1), dtype=np.float32),
            "unknown_size": f.Image(shape=(None, None, 3)),
            "state": f.Tensor(shape=(7,), dtype=np.float32),
            "pose_bytes": f.Tensor(shape=(2, 3), dtype=np.float64, encoding="bytes"),
            "pose_zlib": f.Tensor(shape=(2, 3), dtype=np.float32, encoding="zlib"),
            "large_float": f.Tensor(shape=(260,), dtype=np.float32),
            "large_uint8": f.Tensor(shape=(19, 19, 3), dtype=np.uint8),
            "one_unknown_dim": f.Tensor(shape=(None, 3), dtype=np.float32, encoding="zlib"),
            "two_unknown_dims": f.Tensor(shape=(None, None, 2), dtype=np.int16, encoding="zlib"),
            "numbers": {
                "float64": f.Tensor(shape=(2,), dtype=np.float64),
                "float16": f.Tensor(shape=(2,), dtype=np.float16),
                "int32": f.Tensor(shape=(2,), dtype=np.int32),
                "int64": f.Tensor(shape=(2,), dtype=np.int64),
                "uint64": f.Tensor(shape=(2,), dtype=np.uint64),
                "bool": f.Tensor(shape=(3,), dtype=np.bool_),
            },
            # Always two long. Given `length=2`, TFDS writes the same records but cannot read them back.
            "fingertips": f.Sequence(f.Tensor(shape=(3,), dtype=np.float32)),
        },
        "action": {
            "world_vector": f.Tensor(shape=(3,), dtype=np.float32),
            "gripper": f.Tensor(shape=(1,), dtype=np.float32),
        },
        "reward": f.Scalar(dtype=np.float32),
        "is_first": np.bool_,
        "is_last": f.Scalar(dtype=np.bool_),
        "phase": f.ClassLabel(names=["reach", "grasp", "lift"]),
        "language_instruction": f.Text(),
        "note": f.Tensor(shape=(), dtype=np.str_),
    }
    metadata = {
        "file_path": f.Text(),
        "episode_id": f.Scalar(dtype=np.int32),
        "success": f.Scalar(dtype=np.bool_),
        "origin": f.Tensor(shape=(3,), dtype=np.float32),
    }
    return f.FeaturesDict({"steps": f.Dataset(step), "episode_metadata": metadata})


def episode(number: int, length: int, height: int, width: int) -> dict:
    rng = np.random.default_rng(number)

    def floats(*shape: int, dtype: type = np.float32) -> np.ndarray:
        return rng.normal(size=shape).astype(dtype)

    steps = [
        {
            "observation": {
                "jpeg": image,
                "png": image[::-1],
                "grey": image[..., :1],
                "depth_uint16": image[..., 1:2].astype(np.uint16) * 251 + step,
                "depth_float32": image[..., 1:2].astype(np.float32) / 97 + step,
                "unknown_size": image[:5, :7],
                "state": floats(7),
                "pose_bytes": floats(2, 3, dtype=np.float64),
                "pose_zlib": floats(2, 3),
                "large_float": np.resize(floats(7), 260),
                # Half of the values take two bytes as a varint, so rows differ in stored length.
                "large_uint8": np.resize(rng.integers(256, size=11, dtype=np.uint8), (19, 19, 3)),
                "one_unknown_dim": floats(4, 3),
                "two_unknown_dims": rng.integers(-999, 999, (3, 4, 2), dtype=np.int16),
                "numbers": {
                    "float64": floats(2, dtype=np.float64),
                    "float16": floats(2, dtype=np.float16),
                    "int32": np.array([-(2**31) + step, 2**31 - 1 - number], np.int32),
                    "int64": np.array([-1 - step, -(2**63) + number], np.int64),
                    "uint64": np.array([step, 2**64 - 1 - number], np.uint64),
                    "bool": rng.random(3) < 0.5,
                },
                "fingertips": floats(2, 3),
            },
            "action": {"world_vector": floats(3), "gripper": floats(1)},
            "reward": step / 4,
            "is_first": step == 0,
            "is_last": step == length - 1,
            "phase": step % 3,
            "language_instruction": INSTRUCTIONS[number % 3],
            "note": "é" * step,
        }
        for step, image in enumerate(frames(rng, length, height, width))
    ]
    metadata = {"file_path": f"démo/{number}.npy", "episode_id": number, "success": number < 4, "origin": floats(3)}
    return {"steps": steps, "episode_metadata": metadata}


def write(out: Path, size: tuple[int, int] = (10, 18)) -> None:
    out.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity("tiny", tfds.core.Version("1.0.0"), str(out), "tiny")
    info = tfds.core.DatasetInfo(builder=identity, features=features(*size))
    writer = tfds.core.SequentialWriter(info, EPISODES_PER_SHARD)
    writer.initialize_splits(list(LENGTHS))
    episodes = [(split, length) for split, lengths in LENGTHS.items() for length in lengths]
    for number, (split, length) in enumerate(episodes):
        writer.add_examples({split: [episode(number, length, *size)]})
    writer.close_all()


def flatten(tree: dict, prefix: str = "") -> dict[str, np.ndarray]:
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}/")
        else:
            flat[prefix + key] = np.asarray(value.decode() if isinstance(value, bytes) else value)
    return flat


def read(folder: Path) -> Reads:
    builder = tfds.builder_from_directory(str(folder))
    in_shard_order = tfds.ReadConfig(interleave_cycle_length=1)
    reads = {}
    for split in builder.info.splits:
        for number, record in enumerate(tfds.as_numpy(builder.as_dataset(split=split, read_config=in_shard_order))):
            steps = [flatten(step) for step in record["steps"]]
            fields = {name: np.stack([step[name] for step in steps]) for name in steps[0]}
            reads[f"{split}/{number}"] = fields | flatten(record["episode_metadata"], "meta:")
    return reads


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write(folder)
    save_expected(read(folder), folder)
