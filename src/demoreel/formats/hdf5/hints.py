"""The frame rate, task and image convention, in the places where recorders put them."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from demoreel.formats.conventions import FPS_NAMES, TASK_NAMES, positive
from demoreel.formats.hdf5.h5_files import H5PY_ERRORS, plain
from demoreel.formats.saved_meaning import ATTRIBUTE

if TYPE_CHECKING:
    import h5py

_JSON_NAMES = ("env_args", "env_info", "problem_info", "ep_meta")
NAMES = frozenset((*TASK_NAMES, *FPS_NAMES, *_JSON_NAMES, "macros_image_convention", ATTRIBUTE))
_ABOUT_THEIR_PARENT = ("meta", "metadata", "info")


def subject(group: str) -> str:
    """The group that the hints found in `group` describe."""
    parent, _, name = group.rpartition("/")
    return parent if name in _ABOUT_THEIR_PARENT else group


def of_group(group: "h5py.Group") -> dict[str, Any]:
    values = {}
    for name in NAMES.intersection(group.attrs):
        with suppress(*H5PY_ERRORS):
            values[name] = plain(group.attrs[name])
    return _hints(values) if values else {}


def of_array(name: str, array: "h5py.Dataset") -> dict[str, Any]:
    """Of an array with a single value."""
    with suppress(*H5PY_ERRORS):
        if array.id.get_storage_size():
            return _hints({name: plain(array[()])})
    return {}


def inherited(hints: dict[str, dict[str, Any]], group: str) -> dict[str, Any]:
    """What holds for `group`: its own hints, over those of the groups around it."""
    around = inherited(hints, group.rpartition("/")[0]) if group else {}
    return around | hints.get(group, {})


def _hints(values: dict[str, Any]) -> dict[str, Any]:
    values = {name: _single(value) for name, value in values.items()}
    env_args, env_info, problem, episode = (_parsed(values.get(name)) for name in _JSON_NAMES)
    rates = [*(values.get(name) for name in FPS_NAMES), _parsed(env_args.get("env_kwargs")).get("control_freq")]
    rates += [env_info.get("control_freq"), _simulated_rate(_parsed(env_args.get("sim_args")))]
    tasks = [episode.get("lang"), _libero_task(problem), *(values.get(name) for name in TASK_NAMES)]
    found = {
        "fps": next(filter(None, map(positive, rates)), None),
        "task": next((task for task in tasks if isinstance(task, str) and task), None),
        "upside_down": str(values.get("macros_image_convention")) == "opengl",
        "meaning": str(values.get(ATTRIBUTE, "")),
    }
    return {name: value for name, value in found.items() if value}


def _single(value: Any) -> Any:
    return plain(value[0]) if isinstance(value, list | np.ndarray) and len(value) == 1 else value


def _parsed(value: Any) -> dict[str, Any]:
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
