"""HDF5 files with a group for every step, `episode_N/timestep_M/...`, as RoboMME records them."""

from demoreel.formats.hdf5.timesteps.reader import holds_timesteps, read_timesteps

__all__ = ["holds_timesteps", "read_timesteps"]
