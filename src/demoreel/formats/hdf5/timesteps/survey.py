"""The first look at a file: its episodes and steps, and which fields each step has. No field is indexed here."""

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
from h5py import Dataset, h5d, h5g, h5o

from demoreel.dataset.small_columns import as_text
from demoreel.errors import DataError
from demoreel.formats.hdf5.h5_files import H5PY_ERRORS, plain
from demoreel.formats.hdf5.timesteps.forms import NO_VALUE, Form
from demoreel.formats.hdf5.timesteps.layout import (
    DUPLICATE,
    STEP,
    episode_paths,
    file_of,
    members,
    opened_for_one_pass,
)
from demoreel.formats.hdf5.timesteps.recording import DAMAGED, RecordedEpisode
from demoreel.formats.hdf5.timesteps.stored import Stored
from demoreel.storage import limits
from demoreel.storage.cache import also_depend_on
from demoreel.storage.cache_file import Draft
from demoreel.storage.files import SourceFile, natural_key

# A field's type is taken from every step that has it if those are few, and otherwise from an even spread of them.
_ALL_STEPS_UP_TO = 256
_SPREAD_STEPS = 32
# The recorder stores whatever the planner handed it, so this field's type is known to change from step to step.
_KNOWN_TO_VARY = b"joint_action"
_MAX_STEP_MEMBERS = 10_000
_MAX_WORDINGS = 10_000


def survey(file: SourceFile) -> Draft:
    """What `Recording` holds."""
    with opened_for_one_pass(file) as file_id:
        walk = _Walk(file, file_id)
        for path in episode_paths(file_id):
            walk.add_episode(path)
        layout_of_step = np.array(walk.layout_of_step, np.int32)
        forms = {}
        for key in sorted({key for layout in walk.layouts for key in layout}):
            holding = [code for layout, code in walk.layouts.items() if key in layout]
            steps = [walk.paths[row] for row in np.flatnonzero(np.isin(layout_of_step, holding)).tolist()]
            forms[as_text(key)] = [[*form, count] for form, count in _forms(file_id, steps, key).items()]
    layouts = [[as_text(key) for key in layout] for layout in walk.layouts]
    meta = {"episodes": walk.episodes, "layouts": layouts, "forms": forms, "missing": walk.missing}
    also_depend_on(meta, walk.linked)
    arrays = {
        "paths": np.array(walk.paths, "S"),
        "numbers": np.array(walk.numbers, np.int64),
        "layouts": layout_of_step,
    }
    return Draft(meta, arrays)


class _Walk:
    """Lists the names in every step. A step's layout is the set of its fields, and most steps share one."""

    def __init__(self, file: SourceFile, file_id: Any) -> None:
        self._file, self._file_id = file, file_id
        self._is_group: dict[bytes, bool] = {}
        self.episodes: list[RecordedEpisode] = []
        self.paths: list[bytes] = []
        self.numbers: list[int] = []
        self.layouts: dict[frozenset[bytes], int] = {}
        self.layout_of_step: list[int] = []
        self.missing: list[str] = []
        self.linked: set[SourceFile] = set()

    def add_episode(self, path: bytes) -> None:
        where = f"{self._file.path}: {as_text(path)}"
        try:
            group = h5g.open(self._file_id, path)
            names = members(group)
        except H5PY_ERRORS as error:
            self.missing.append(f"{where} cannot be opened as a group ({error}).")
            return
        if group.fileno != self._file_id.fileno:
            self.linked.add(file_of(group))
        steps = sorted((int(match[1]), name) for name in names if (match := STEP.fullmatch(name)))
        if not steps:
            self.missing.append(f"{where} has no timestep_N group.")
            return
        for number, name in steps:
            self.paths.append(b"%s/%s" % (path, name))
            self.numbers.append(number)
            self.layout_of_step.append(self._layout(group, name, where))
        duplicates = sorted((as_text(name) for name in names if DUPLICATE.fullmatch(name)), key=natural_key)
        self.episodes.append(RecordedEpisode(as_text(path), len(steps), _task(group), duplicates))

    def _layout(self, episode: Any, step: bytes, where: str) -> int:
        for _ in range(2):
            try:
                return self.layouts.setdefault(frozenset(self._keys(episode, step + b"/")), len(self.layouts))
            except (DataError, *H5PY_ERRORS) as error:
                cause = error
                self._is_group.clear()  # what was a group in earlier steps may be a dataset in this one
        self.missing.append(f"{where}/{as_text(step)} cannot be listed ({cause}).")
        return DAMAGED

    def _keys(self, episode: Any, step: bytes) -> list[bytes]:
        keys, groups, seen, is_group = [], [b""], 0, self._is_group
        while groups:
            prefix = groups.pop()
            names = members(episode, step + prefix)
            seen += len(names)
            limits.require_depth("it", prefix.count(b"/"))
            limits.require_within("it", "members", seen, _MAX_STEP_MEMBERS)
            for name in names:
                key = prefix + name
                if key not in is_group:
                    self._learn_kind(episode, step, key)
                if is_group.get(key):
                    groups.append(key + b"/")
                else:
                    keys.append(key)
        return keys

    def _learn_kind(self, episode: Any, step: bytes, key: bytes) -> None:
        """A broken link tells nothing, and nor does "None", which can also stand in for a whole group."""
        with suppress(DataError, *H5PY_ERRORS):
            is_group = isinstance(h5o.open(episode, step + key), h5g.GroupID)
            if is_group or not Stored().open(episode, step + key).is_none():
                self._is_group[key] = is_group


def _task(episode: Any) -> str:
    """The first wording of the goal."""
    try:
        goal = Dataset(h5d.open(episode, b"setup/task_goal"))
    except KeyError:
        return ""
    wordings = plain(goal[()]) if goal.size and goal.size <= _MAX_WORDINGS else ""
    while isinstance(wordings, list):
        wordings = wordings[0]
    return wordings if isinstance(wordings, str) else ""


def _forms(file_id: Any, steps: list[bytes], key: bytes) -> Counter[Form]:
    if len(steps) > _ALL_STEPS_UP_TO:
        spread = [steps[position] for position in np.linspace(0, len(steps) - 1, _SPREAD_STEPS).astype(int).tolist()]
        if key.endswith(_KNOWN_TO_VARY):
            spread += _one_of_each_size(file_id, steps, key)
        forms = _forms_in(file_id, spread, key)
        if forms.keys() - {NO_VALUE}:
            return forms
    return _forms_in(file_id, steps, key)


def _one_of_each_size(file_id: Any, steps: list[bytes], key: bytes) -> list[bytes]:
    """A size is quicker to ask for than a shape and a dtype, and is enough to tell float64 from float32."""
    by_size = {}
    for step in steps:
        with suppress(*H5PY_ERRORS):
            by_size[h5d.open(file_id, b"%s/%s" % (step, key)).get_storage_size()] = step
    return list(by_size.values())


def _forms_in(file_id: Any, steps: list[bytes], key: bytes) -> Counter[Form]:
    forms: Counter[Form] = Counter()
    stored = Stored()
    for step in steps:
        with suppress(DataError, *H5PY_ERRORS):  # reading that step will say what is wrong with it
            if stored.open(file_id, b"%s/%s" % (step, key)).is_none():
                forms[NO_VALUE] += 1
            elif stored.is_readable:
                forms[stored.dtype.str, stored.shape or ()] += 1
    return forms
