"""HDF5 files with a group for every step, `episode_N/timestep_M/...`, as RoboMME records them."""
