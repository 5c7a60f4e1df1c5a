"""Write small HDF5 files as their recorders lay them out."""

import json

import h5py
import numpy as np
import simplejpeg


def write(path, arrays, attributes=None, **storage):
    """`arrays` by path, and `attributes` by the path of their group or array. `storage` goes to `create_dataset`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, **(storage if np.ndim(values) else {}))
        for key, values in (attributes or {}).items():
            (file[key] if key in file else file.create_group(key)).attrs.update(values)
    return path


def vectors(steps, width=3, seed=0):
    return np.random.default_rng([seed, steps, width]).normal(size=(steps, width)).astype(np.float32)


def frames(steps, seed=0, shape=(6, 8, 3)):
    return np.random.default_rng([seed, steps]).integers(256, size=(steps, *shape), dtype=np.uint8)


def demos(lengths, group="data/demo_{}"):
    """The arrays of robomimic's layout, by path."""
    return {
        f"{group.format(number)}/{key}": values
        for number, steps in enumerate(lengths)
        for key, values in {
            "actions": vectors(steps, 7, number),
            "obs/state": vectors(steps, 3, number),
            "obs/agentview_image": frames(steps, number),
        }.items()
    }


def robomimic(path, lengths=(4, 6, 5), splits=None, **storage):
    masks = {f"mask/{name}": np.array([f"demo_{n}" for n in numbers], "S") for name, numbers in (splits or {}).items()}
    attributes = {f"data/demo_{number}": {"num_samples": steps} for number, steps in enumerate(lengths)}
    attributes["data"] = {"env_args": json.dumps({"env_name": "Lift", "env_kwargs": {"control_freq": 20}})}
    return write(path, demos(lengths) | masks, attributes, **storage)


def jpeg(colour, quality=95, size=(16, 24)):
    return simplejpeg.encode_jpeg(np.full((*size, 3), colour, np.uint8), quality)


def zero_padded(files):
    rows = np.zeros((len(files), max(map(len, files))), np.uint8)
    for row, data in zip(rows, files, strict=True):
        row[: len(data)] = np.frombuffer(data, np.uint8)
    return rows


def aloha(path, steps=5, seed=0, jpegs=None, **storage):
    """One episode. With `jpegs`, the camera is compressed as Mobile ALOHA's is."""
    steps = steps if jpegs is None else len(jpegs)
    arrays = {"action": vectors(steps, 14, seed), "observations/qpos": vectors(steps, 14, seed + 100)}
    arrays["observations/images/cam_high"] = frames(steps, seed) if jpegs is None else zero_padded(jpegs)
    if jpegs is not None:
        arrays["compress_len"] = np.array([[len(data) for data in jpegs]], np.float32)
    return write(path, arrays, {"/": {"sim": False, "compress": jpegs is not None}}, **storage)
