"""Record the scripted expert as an HDF5 file in robomimic's layout, which is the demo's dataset."""

import json
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np

from demoreel.storage.cache_settings import cache_folder
from demoreel.storage.outputs import write_then_rename
from demoreel.tools.demo.render import render
from demoreel.tools.demo.simulator import CONTROL_HZ, JOINT_NAMES, POSITION_NAMES, Simulator, expert_actions

EPISODES = 24
_FILE_NAME = "reach.hdf5"
ENVIRONMENT_NAME = "PlanarReach"
_ENV_ARGS = {"env_name": ENVIRONMENT_NAME, "env_kwargs": {"control_freq": CONTROL_HZ}}
_DIMENSION_NAMES = {
    "actions": JOINT_NAMES,
    "obs/joint_pos": JOINT_NAMES,
    "obs/eef_pos": POSITION_NAMES,
    "obs/target_pos": POSITION_NAMES,
}
_EPISODES_PER_VALIDATION_EPISODE = 6


def demo_dataset(folder: Path | None = None, on_episode: Callable[[], None] | None = None) -> Path:
    """Return the recording in `folder`, making it unless an earlier run left it there. No file is ever replaced."""
    folder = cache_folder() / "demo" if folder is None else folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give a folder for the demo's dataset.")
    path = folder / _FILE_NAME
    if not _is_demo(path):
        record(path, EPISODES, on_episode=on_episode)
    return path


def _is_demo(path: Path) -> bool:
    try:
        with h5py.File(path, "r") as file:
            return ENVIRONMENT_NAME in str(file["data"].attrs["env_args"])
    except (OSError, KeyError):
        return False


def record(path: Path, episodes: int = EPISODES, seed: int = 0, on_episode: Callable[[], None] | None = None) -> None:
    """Write `episodes` demonstrations to the new file `path`, calling `on_episode` after each.

    The last sixth of the episodes, rounded down, form the `valid` split and the rest `train`.
    The file appears complete or not at all. Raises `FileExistsError` rather than replace one.
    """
    if episodes < 1:
        raise ValueError(f"A recording needs at least 1 episode; got {episodes}.")
    _refuse_to_replace(path)
    with write_then_rename(path) as stream:
        with h5py.File(stream, "w") as file:
            _write_dataset(file, episodes, seed, on_episode)
        _refuse_to_replace(path)  # another program may have taken the name meanwhile


def _refuse_to_replace(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise FileExistsError(f"{path} already exists. Remove it or choose another path.")


def _write_dataset(file: h5py.File, episodes: int, seed: int, on_episode: Callable[[], None] | None) -> None:
    data = file.create_group("data")
    names = [f"demo_{index}" for index in range(episodes)]
    for index, name in enumerate(names):
        scene_seed, expert_seed = np.random.SeedSequence([seed, index]).generate_state(2).tolist()
        simulator = Simulator(scene_seed)
        _write_episode(data.create_group(name), simulator, expert_actions(simulator, expert_seed))
        if on_episode is not None:
            on_episode()
    data.attrs["total"] = sum(demo.attrs["num_samples"] for demo in data.values())
    data.attrs["env_args"] = json.dumps(_ENV_ARGS)

    training_episodes = episodes - episodes // _EPISODES_PER_VALIDATION_EPISODE
    file["mask/train"] = np.array(names[:training_episodes], dtype="S")
    file["mask/valid"] = np.array(names[training_episodes:], dtype="S")


def _write_episode(demo: h5py.Group, simulator: Simulator, actions: np.ndarray) -> None:
    """Play `actions`. Row t holds what was seen before action t, and the reward that followed it."""
    observations, frames, successes = [], [], []
    for action in actions:
        observations.append(simulator.observe())
        frames.append(render(simulator))
        simulator.step(action)
        successes.append(simulator.succeeded)

    demo.attrs["num_samples"] = len(actions)
    demo.attrs["language_instruction"] = simulator.task
    demo["actions"] = actions
    demo["rewards"] = np.array(successes, dtype=np.float64)
    demo["dones"] = (np.arange(len(actions)) == len(actions) - 1).astype(np.int64)
    for key in observations[0]:
        demo[f"obs/{key}"] = np.stack([observation[key] for observation in observations])
    demo.create_dataset("obs/camera_image", data=np.stack(frames), chunks=(1, *frames[0].shape), compression="gzip")
    for key, names in _DIMENSION_NAMES.items():
        demo[key].attrs["names"] = list(names)
