"""AirExo scene folders: `sceneN/meta.json`, and one pickled dict per frame in `sceneN/<milliseconds>.npy`."""

import re

from demoreel.dataset.source import OpenOptions, Source
from demoreel.storage.files import children
from demoreel.storage.locations import Location

DESCRIPTION = "scene folders (sceneN/meta.json)"
VERIFIED_BY_READING = True
SCENE_NAME = re.compile(r"scene([0-9]+)")
META = "meta.json"
_FRAME_NAME = re.compile(r"[0-9]+\.npy")


def recognizes(path: Location) -> bool:
    return path.is_dir() and any(map(_looks_recorded, scene_folders(path)))


def read(path: Location, options: OpenOptions) -> Source:
    from demoreel.formats.scenes.reader import read_scenes

    return read_scenes(path)


def scene_folders(path: Location) -> list[Location]:
    """The scenes in a task's folder, or the one scene that `path` is."""
    below = [child for child in children(path) if SCENE_NAME.fullmatch(child.name) and child.is_dir()]
    return below or ([path] if SCENE_NAME.fullmatch(path.name) else [])


def _looks_recorded(folder: Location) -> bool:
    """Other tools name folders `scene1` too."""
    names = [child.name.lower() for child in folder.iterdir() if not child.name.startswith(".")]
    return names == [META] or any(map(_FRAME_NAME.fullmatch, names))
