"""Datasets of several megabytes that do not compress, so that reading one remotely takes many requests."""

import numpy as np

import demoreel as dr
from builders import hdf5, rlds, zarr

EPISODES, STEPS, SHAPE = 8, 12, (128, 128, 3)


def frames(seed):
    return hdf5.frames(EPISODES * STEPS, seed, SHAPE)


def _episodes(seed):
    return frames(seed).reshape(EPISODES, STEPS, *SHAPE)


def _hdf5(folder, seed, **storage):
    arrays = {}
    for number, pictures in enumerate(_episodes(seed)):
        arrays[f"data/demo_{number}/obs/camera"] = pictures
        arrays[f"data/demo_{number}/actions"] = hdf5.vectors(STEPS, seed=seed * EPISODES + number)
    hdf5.write(folder / "demos.hdf5", arrays, **storage)


def _pack(folder, seed):
    _hdf5(source := folder.with_name(f"{folder.name}-source"), seed)
    dr.pack(source, folder, frames="raw", progress=False)


def _rlds(folder, seed):
    episodes = [{"steps/camera": list(map(rlds.png, pictures))} for pictures in _episodes(seed)]
    rlds.write(folder, {"camera": rlds.image(*SHAPE)}, {"train": episodes})


def _zarr(folder, seed):
    arrays = {"camera": frames(seed), "action": hdf5.vectors(EPISODES * STEPS, seed=seed)}
    zarr.write_buffer(folder, arrays, ends=STEPS * np.arange(1, EPISODES + 1), codec=None)


# Each writes into a folder that does not exist yet. Another seed gives other frames, in files of the same size.
WRITERS = {
    "pack": _pack,
    "hdf5": _hdf5,
    "hdf5-lzf": lambda folder, seed: _hdf5(folder, seed, compression="lzf", chunks=True),
    "rlds": _rlds,
    "zarr": _zarr,
}


def long_episode(folder, seed):
    """One episode in one file. Opening it reads the file's start, and comes nowhere near step 66."""
    hdf5.write(folder / "demos.hdf5", {"data/demo_0/actions": hdf5.vectors(96), "data/demo_0/obs/camera": frames(seed)})


def camera(data):
    return next(key for key in data.fields if key.endswith("camera"))


def samples(location):
    data = dr.open(location)
    return dr.Samples(data, {"frame": dr.Window(camera(data))})


def epoch(location, seed=0):
    """Each batch of frames, shuffled."""
    for batch in dr.Loader(samples(location), 8, shuffle=True, seed=seed, threads=2):
        yield np.array(batch["frame"])


def assert_same_epoch(location, local, seed=0):
    for got, want in zip(epoch(location, seed), epoch(local, seed), strict=True):
        assert np.array_equal(got, want)
