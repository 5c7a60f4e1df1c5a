"""Write RLDS datasets byte by byte, laid out as TFDS does, so that tests can also write what TFDS would not."""

import io
import json
import struct
from pathlib import Path

import google_crc32c
import numpy as np
from PIL import Image

TEXT = {"text": {}}


def tensor(dtype="float32", *shape, **settings):
    return {"tensor": {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}, "encoding": "none", **settings}}


def image(*shape, dtype="uint8"):
    return {"image": {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}}}


def sequence(feature):
    return {"sequence": {"feature": feature, "length": "-1"}}


def group(features):
    return {"featuresDict": {"features": features}}


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def delimited(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def example(lists):
    """A tf.train.Example of {key: an array of numbers, or a list of bytes or of strings}."""

    def feature(values):
        if isinstance(values, list):
            return delimited(1, b"".join(delimited(1, v.encode() if isinstance(v, str) else v) for v in values))
        if values.dtype.kind == "f":
            return delimited(2, delimited(1, values.astype("<f4").tobytes()))
        return delimited(3, delimited(1, b"".join(varint(int(value)) for value in values.flat)))

    entries = (delimited(1, key.encode()) + delimited(2, feature(values)) for key, values in lists.items())
    return delimited(1, b"".join(delimited(1, entry) for entry in entries))


def record(data, claimed_size=None):
    def checked(content):
        crc = google_crc32c.value(content)
        return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", claimed_size or len(data))) + checked(data)


def png(pixels):
    out = io.BytesIO()
    Image.fromarray(pixels).save(out, "PNG")
    return out.getvalue()


def write(folder: Path, steps, splits, metadata=None, per_shard=2) -> list[Path]:
    """`steps` and `metadata` declare features. Each episode of `splits` is what `example` takes, or a record's data.

    Returns the shards' paths.
    """
    folder.mkdir(parents=True, exist_ok=True)
    features = group({"steps": sequence(group(steps)), "episode_metadata": group(metadata or {})})
    (folder / "features.json").write_text(json.dumps(features))
    paths, declared = [], []
    for split, episodes in splits.items():
        shards = [episodes[start : start + per_shard] for start in range(0, len(episodes), per_shard)]
        declared.append({"name": split, "shardLengths": [str(len(shard)) for shard in shards]})
        for number, shard in enumerate(shards):
            paths.append(folder / f"toy-{split}.tfrecord-{number:05}-of-{len(shards):05}")
            paths[-1].write_bytes(b"".join(record(e if isinstance(e, bytes) else example(e)) for e in shard))
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": declared}))
    return paths


TOY_STEPS = {"action": tensor("float32", 2), "observation": group({"image": image(4, 6, 3)})}


def toy_episode(number, length=3):
    """Each step's action is (episode number, step), and its frame has the grey level 10 x number + step."""
    return {
        "steps/action": np.array([(number, step) for step in range(length)], np.float32),
        "steps/observation/image": [png(np.full((4, 6, 3), (10 * number + s) % 256, np.uint8)) for s in range(length)],
    }


def write_toy(folder: Path, episodes=6) -> list[Path]:
    return write(folder, TOY_STEPS, {"train": [toy_episode(number) for number in range(episodes)]})


def edit_json(path: Path, change) -> None:
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
