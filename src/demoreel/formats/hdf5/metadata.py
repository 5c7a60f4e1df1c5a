"""What a recorder stored beside the steps: hints such as the frame rate and the task, and each episode's `meta`."""

import json
from collections.abc import Container
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np

from demoreel.formats.conventions import FPS_NAMES, TASK_NAMES, positive
from demoreel.formats.hdf5.episodes import Episodes
from demoreel.formats.hdf5.files import H5PY_ERRORS, as_name, attributes, open_file, plain_value
from demoreel.formats.hdf5.index import Index
from demoreel.formats.saved_meaning import ATTRIBUTE
from demoreel.storage.decoding import Object, blaming, decode, get_entry
from demoreel.storage.documents import read_json
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import as_path

if TYPE_CHECKING:
    import h5py

_JSON_NAMES = ("env_args", "env_info", "problem_info", "ep_meta")
HINT_NAMES = frozenset((*TASK_NAMES, *FPS_NAMES, *_JSON_NAMES, "macros_image_convention", ATTRIBUTE))
_ABOUT_THEIR_PARENT = ("meta", "metadata", "info")
MAX_META_ARRAY_BYTES = 1 << 20
_MANISKILL_PREFIX = "traj_"


def hint_subject(group: str) -> str:
    """Return the group that the hints found in `group` describe."""
    parent, _, name = group.rpartition("/")
    return parent if name in _ABOUT_THEIR_PARENT else group


def group_hints(group: "h5py.Group") -> dict[str, Any]:
    """Read the hints in a group's attributes."""
    values = {}
    for name in HINT_NAMES.intersection(group.attrs):
        with suppress(*H5PY_ERRORS):
            values[name] = plain_value(group.attrs[name])
    return _hints(values) if values else {}


def array_hints(name: str, array: "h5py.Dataset") -> dict[str, Any]:
    """Read the hint in an array that has a single value."""
    with suppress(*H5PY_ERRORS):
        if array.id.get_storage_size():
            return _hints({name: plain_value(array[()])})
    return {}


def inherited_hints(hints: dict[str, dict[str, Any]], group: str) -> dict[str, Any]:
    """Return the hints that hold for `group`: its own, over those of the groups around it."""
    around = inherited_hints(hints, group.rpartition("/")[0]) if group else {}
    return around | hints.get(group, {})


def _hints(values: dict[str, Any]) -> dict[str, Any]:
    values = {name: _single(value) for name, value in values.items()}
    env_args, env_info, problem, episode = (_as_dict(values.get(name)) for name in _JSON_NAMES)
    rates = [*(values.get(name) for name in FPS_NAMES), _as_dict(env_args.get("env_kwargs")).get("control_freq")]
    rates += [env_info.get("control_freq"), _simulated_rate(_as_dict(env_args.get("sim_args")))]
    tasks = [episode.get("lang"), _libero_task(problem), *(values.get(name) for name in TASK_NAMES)]
    found = {
        "fps": next(filter(None, map(positive, rates)), None),
        "task": next((task for task in tasks if isinstance(task, str) and task), None),
        "upside_down": str(values.get("macros_image_convention")) == "opengl",
        "meaning": str(values.get(ATTRIBUTE, "")),
    }
    return {name: value for name, value in found.items() if value}


def robot_named(meta: dict[str, Any]) -> str | None:
    """Return the robots with which robosuite or ManiSkill made the environment that this metadata describes."""
    for settings in (_as_dict(meta.get(name)) for name in ("env_args", "env_info")):
        settings = settings | _as_dict(settings.get("env_kwargs"))
        if robots := settings.get("robots") or settings.get("robot_uids"):
            return ", ".join(map(str, robots if isinstance(robots, list) else [robots]))
    return None


def _single(value: Any) -> Any:
    return plain_value(value[0]) if isinstance(value, list | np.ndarray) and len(value) == 1 else value


def _as_dict(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, dict) else {}


def _simulated_rate(sim_args: dict[str, Any]) -> float | None:
    """Isaac Lab acts once in `decimation` steps of physics."""
    seconds = (positive(sim_args.get("dt")) or 0) * (positive(sim_args.get("decimation")) or 0)
    return round(1 / seconds, 9) if seconds else None


def _libero_task(problem: dict[str, Any]) -> str | None:
    """Some of LIBERO's files keep the quotation marks of the task's definition around it."""
    text = _single(problem.get("language_instruction"))
    return text.strip('"') if isinstance(text, str) else None


class EpisodeMeta:
    """Gives each episode's `meta`. That can be large, so it is read when it is asked for."""

    def __init__(self, index: Index, episodes: Episodes, fields: Container[str]) -> None:
        self._index, self._episodes, self._fields = index, episodes, fields
        self._sidecars: dict[int, dict[str, dict[str, Any]]] = {}
        parts = {block.part for block in episodes.blocks if block.name.startswith(_MANISKILL_PREFIX)}
        beside = {part: as_path(index.parts[part].file.path).with_suffix(".json") for part in sorted(parts)}
        self.sidecar_files = {part: SourceFile.at(path) for part, path in beside.items() if path.is_file()}

    def __call__(self, episode: int) -> dict[str, Any]:
        """Read the attributes from the root down to the episode's group, and its small arrays that are no fields."""
        block, index = self._episodes.block(episode), self._index
        names = block.group.split("/") if block.group else []
        meta: dict[str, Any] = {}
        with open_file(index.parts[block.part].file) as file:
            for depth in range(len(names) + 1):
                meta |= attributes(file[as_name("/" + "/".join(names[:depth]))])
            meta.pop(ATTRIBUTE, None)
            for key, leaf in block.leaves.items():
                if key not in self._fields and not index.form(leaf).why_unread:
                    array = file[as_name(index.paths[leaf])]
                    is_written = index.leaves["written"][leaf] >= index.rows[leaf] and array.id.get_storage_size()
                    if is_written and array.nbytes <= MAX_META_ARRAY_BYTES:
                        meta[key] = plain_value(array[()])
        if block.name.startswith(_MANISKILL_PREFIX) and block.part in self.sidecar_files:
            if block.part not in self._sidecars:
                self._sidecars[block.part] = _sidecar(self.sidecar_files[block.part])
            meta |= deepcopy(self._sidecars[block.part].get(block.name, {}))
        return meta


def _sidecar(file: SourceFile) -> dict[str, dict[str, Any]]:
    """Read the JSON that ManiSkill writes beside its file: each episode's entry by group, with what all share."""
    file.require_unchanged()
    shared = read_json(path := as_path(file.path))
    if "env_info" not in shared:
        return {}
    with blaming(path):
        entries = decode(list[Object], shared.pop("episodes", []), "episodes")
        return {f"{_MANISKILL_PREFIX}{get_entry(entry, 'episode_id', Any)}": shared | entry for entry in entries}
