"""Which files make up an HDF5 dataset."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from demoreel.errors import DataError, Problem
from demoreel.formats.hdf5.h5_files import has_signature
from demoreel.storage import limits
from demoreel.storage.files import SourceFile
from demoreel.storage.folders import children
from demoreel.storage.locations import as_path, is_remote

_SUFFIXES = (".h5", ".hdf5", ".hdf")
_ROBOMIND_FOLDER = "success_episodes"
_NUMBER = re.compile(r"[0-9]+")


def recognizes(path: Path) -> bool:
    if path.is_dir():
        return bool(_directly_in(path) or _in_numbered_folders(path) or _is_robomind(path))
    return path.is_file() and (path.suffix.lower() in _SUFFIXES or has_signature(SourceFile.at(path)))


def files_at(path: Path) -> list[SourceFile]:
    """A file itself. Of a folder: its own files, else those of its numbered subfolders, else all below it."""
    if not path.is_dir():
        return [SourceFile.at(path)]
    found = _directly_in(path) or _in_numbered_folders(path) or _all_below(path, set(), 0)
    if not found:
        raise DataError(Problem(f"{path} holds no .h5 or .hdf5 file.", "unsupported"))
    # A link whose target is gone is listed as an empty file, so that the reader reports it and reads the others.
    return [SourceFile.at(file) if file.exists() else SourceFile(str(file), 0, 0, 0) for file in found]


def file_names(root: Path, files: list[SourceFile]) -> list[str]:
    """What each file is called in episode ids: its path from the root, with a suffix only if that is needed."""
    folder = root if root.is_dir() else root.parent
    if is_remote(root):  # a web address holds some characters escaped
        names = [as_path(file.path).relative_to(folder).as_posix() for file in files]
    else:
        skipped = len(str(folder).rstrip("/\\")) + 1
        names = [file.path[skipped:].replace("\\", "/") for file in files]
    stems = [re.sub(r"\.[^./]+$", "", name) for name in names]
    return stems if len(set(stems)) == len(stems) else names


def episode_ids(root: Path, files: list[SourceFile]) -> Callable[[SourceFile, str], str]:
    """A function from an episode's file and its name there, which may be "", to its id."""
    stems, in_folder = dict(zip(files, file_names(root, files), strict=True)), root.is_dir()
    return lambda file, name: f"{stems[file]}/{name}" if in_folder and name else name or stems[file]


def _directly_in(folder: Path) -> list[Path]:
    return [child for child in children(folder) if child.suffix.lower() in _SUFFIXES and not child.is_dir()]


def _in_numbered_folders(folder: Path) -> list[Path]:
    """Nothing unless all subfolders that hold such files are named alike but for a number."""
    subfolders = [child for child in children(folder) if child.is_dir()]
    if not any(_NUMBER.search(child.name) for child in subfolders):
        return []
    found = [file for child in subfolders for file in _directly_in(child)]
    patterns = {_NUMBER.sub("/", file.parent.name) for file in found}
    return found if len(patterns) == 1 and "/" in patterns.pop() else []


def _is_robomind(folder: Path) -> bool:
    """Whether this is a robot's, a task's or a split's folder in <robot>/<task>/success_episodes/<split>/."""

    def is_task(place: Path) -> bool:
        return any(child.name == _ROBOMIND_FOLDER for child in children(place))

    subfolders = [child for child in children(folder) if child.is_dir()]
    if _ROBOMIND_FOLDER in (folder.name, folder.parent.name, *(child.name for child in subfolders)):
        return True
    with suppress(DataError):  # a subfolder that cannot be listed is for the search to pass over
        return bool(subfolders) and all(map(is_task, subfolders))
    return False


def _all_below(folder: Path, seen: set[Path], depth: int) -> list[Path]:
    limits.require_depth(folder, depth)
    if folder.resolve() in seen:
        return []
    seen.add(folder.resolve())
    below = (_all_below(child, seen, depth + 1) for child in children(folder) if child.is_dir())
    return _directly_in(folder) + [file for files in below for file in files]
