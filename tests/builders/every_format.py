"""One small, sound dataset in each format and layout, for tests that must hold for all of them."""

import shutil
import warnings
from contextlib import suppress

import numpy as np

import demoreel as dr
from builders import folders, hdf5, lerobot, mcap, rlds, ros, scenes, timesteps, zarr

_ATTRIBUTES = {"task": "push", "fps": 10}


def _in_folder(write):
    def build(folder):
        write(folder)
        return folder

    return build


def _from_scratch(convert):
    """For a dataset that is made of a Zarr store."""

    def build(folder):
        path = convert(zarr.write_buffer(source := folder.with_name("source"), attributes=_ATTRIBUTES), folder)
        shutil.rmtree(source)
        return path

    return build


def _robomme(folder):
    folder.mkdir()
    return timesteps.write_robomme(folder / "record.h5", {0: range(4), 2: range(3)})


def _bags(kind):
    return _in_folder(lambda folder: [ros.write(folder / f"run_{n}", kind, ros.demonstration(4, n)) for n in range(3)])


# Each writes into a folder that does not exist yet, and returns the path to open.
BUILDERS = {
    "lerobot-v2.1": lambda folder: lerobot.Built(folder, version="v2.1").root,
    "lerobot-v3.0": lambda folder: lerobot.Built(folder).root,
    "rlds": _in_folder(lambda folder: rlds.write_toy(folder, 4)),
    "hdf5-file": lambda folder: hdf5.robomimic(folder / "demos.hdf5"),
    "hdf5-folder": _in_folder(lambda folder: [hdf5.aloha(folder / f"episode_{n}.hdf5", seed=n) for n in range(3)]),
    "folders": folders.write_small,
    "robomme": _robomme,
    "scenes": _in_folder(
        lambda folder: [scenes.write_scene(folder / f"scene{n}", scenes.random_frames(2, n)) for n in (1, 2, 3)]
    ),
    "zarr-v2": lambda folder: zarr.write_buffer(folder),
    "zarr-v3": lambda folder: zarr.write_buffer(folder, version=3, attributes=_ATTRIBUTES, codec={"id": "zstd"}),
    "zarr-sharded": lambda folder: zarr.write_buffer(folder, version=3, chunk=2, shard=8),
    "zarr-zip": _from_scratch(lambda source, folder: zarr.zipped(source, folder / "buffer.zarr.zip")),
    "ros1": _bags("bag"),
    "ros2-sqlite": _bags("db3"),
    "ros2-mcap": _bags("mcap"),
    "mcap-protobuf": _in_folder(
        lambda folder: [mcap.write(folder / f"run_{n}.mcap", mcap.demonstration(10, n)) for n in range(3)]
    ),
    "pack": _from_scratch(lambda source, folder: dr.pack(dr.open(source), folder) and folder),
}


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def readable_values(path):
    """Each value that can be read, by episode, field and step. Nothing if the dataset does not open."""
    values = {}
    with warnings.catch_warnings(), suppress(dr.DataError):
        warnings.simplefilter("ignore", dr.DataWarning)
        for episode in dr.open(path):
            for key in episode:
                values |= {(episode.id, key, step): value for step, value in readable_steps(episode[key], _comparable)}
    return values


def readable_steps(field, convert):
    with suppress(dr.DataError):
        return list(enumerate(map(convert, field[:])))
    steps = []
    for step in range(len(field)):
        with suppress(dr.DataError):
            steps.append((step, convert(field[step])))
    return steps


def _comparable(value):
    value = np.asarray(value)
    return value.tolist() if value.dtype.kind in "OU" else (value.dtype, value.shape, value.tobytes())
