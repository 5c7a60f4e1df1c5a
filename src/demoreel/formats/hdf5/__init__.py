"""HDF5: robomimic, LIBERO, Isaac Lab, ManiSkill, ALOHA, and other layouts by their shape."""

from pathlib import Path

from demoreel.dataset.source import OpenOptions, Source
from demoreel.formats.hdf5.finding import files_at, recognizes

__all__ = ["read", "recognizes"]


def read(path: Path, options: OpenOptions) -> Source:
    from demoreel.formats.hdf5.reader import read_arrays
    from demoreel.formats.hdf5.timesteps import holds_timesteps, read_timesteps

    files = files_at(path)
    if holds_timesteps(files[0]):
        return read_timesteps(path, files, options)
    return read_arrays(path, files, options)
