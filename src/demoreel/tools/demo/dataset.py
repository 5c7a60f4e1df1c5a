"""Find or make the demo's dataset."""

from collections.abc import Callable
from pathlib import Path

import h5py

from demoreel.storage.cache import cache_folder
from demoreel.tools.demo.recording import ENVIRONMENT_NAME, record

EPISODES = 24
_FILE_NAME = "reach.hdf5"


def demo_dataset(folder: Path | None = None, on_episode: Callable[[], None] | None = None) -> Path:
    """The recording in `folder`, made now unless an earlier run left it there. No file is ever replaced."""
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
