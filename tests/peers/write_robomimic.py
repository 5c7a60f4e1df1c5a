"""Write a small robomimic file.

robomimic writes demos only while it steps a simulator, so those are laid out here as its `dataset_states_to_obs.py`
lays them out. The filter keys come from robomimic's own code.
"""

import json
from pathlib import Path

import h5py
import numpy as np
from robomimic.scripts.split_train_val import split_train_val_from_hdf5
from robomimic.utils.file_utils import create_hdf5_filter_key
from synthetic import frames

STATE = {"object": 10, "robot0_eef_pos": 3}
CAMERA = "agentview_image"
# More than ten, so that numeric and alphabetical order differ.
LENGTHS = [12, 1, 7, 20, 3, 9, 2, 15, 6, 11, 5, 8]


def write(path: Path, compression: str | None) -> None:
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["total"] = sum(LENGTHS)
        data.attrs["env_args"] = json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": 20}})
        for number, length in enumerate(LENGTHS):
            rng = np.random.default_rng(number)
            demo = data.create_group(f"demo_{number}")
            demo.attrs["num_samples"] = length
            demo.attrs["model_file"] = "<mujoco/>"
            demo["actions"] = rng.uniform(-1, 1, (length, 7))
            demo["states"] = rng.normal(size=(length, 32))
            demo["rewards"] = rng.random(length)
            demo["dones"] = (np.arange(length) == length - 1).astype(np.int64)
            observations = {name: rng.normal(size=(length + 1, dims)) for name, dims in STATE.items()}
            observations[CAMERA] = frames(rng, length + 1, 84, 84)
            for name, values in observations.items():
                demo.create_dataset(f"obs/{name}", data=values[:-1], compression=compression)
                demo.create_dataset(f"next_obs/{name}", data=values[1:], compression=compression)
    np.random.seed(0)  # robomimic draws its split from NumPy's global generator
    split_train_val_from_hdf5(str(path), val_ratio=0.25)
    create_hdf5_filter_key(str(path), ["demo_10", "demo_2", "demo_1"], "few")
