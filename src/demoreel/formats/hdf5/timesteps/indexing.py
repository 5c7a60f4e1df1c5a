"""Index a file that has a group for every step, and read its values, each of which is an HDF5 dataset of its own.

`index_file` lists the episodes, their steps and each step's fields when the file is first opened. A field itself is
indexed when it is first read: its values are gathered if they are small, and otherwise their offsets are noted.
HDF5 opens only a few of a field's thousands of datasets. The others are read by matching their headers to those.
"""

import math
import os
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from h5py import Dataset, h5d, h5f, h5g, h5l, h5o, h5s, h5t

from demoreel.dataset.field import TEXT, Field, as_text
from demoreel.errors import DamageError, DataError, Problem
from demoreel.formats.hdf5.files import H5PY_ERRORS, as_name, open_for_one_pass, plain_value
from demoreel.formats.hdf5.headers import Headers, Pattern, addresses_are_offsets
from demoreel.formats.hdf5.timesteps.index import (
    ABSENT,
    DAMAGED,
    DUPLICATE,
    FAULTY,
    NO_ADDRESS,
    NO_VALUE,
    PRESENT,
    STEP,
    THROUGH_H5PY,
    FileIndex,
    Form,
    IndexedEpisode,
    StepFields,
    episode_paths,
    without_leading_ones,
)
from demoreel.storage import limits
from demoreel.storage.cache import Draft, also_depend_on
from demoreel.storage.files import SourceFile, natural_key
from demoreel.storage.locations import as_path

# A field's type is taken from every step that has it if those are few, and otherwise from an even spread of them.
_ALL_STEPS_UP_TO = 256
_SPREAD_STEPS = 32
# The recorder stores whatever the planner handed it, or else a stand-in of its own type.
_KNOWN_TO_VARY = (b"joint_action", b"waypoint_action", b"eef_action")
_MAX_STEP_MEMBERS = 10_000
_MAX_WORDINGS = 10_000
_NONE = "None"
_MOST_PATTERNS = 16


class StoredValue:
    """Opens one dataset after another. Steps mostly share a type, so what was learnt of the last one is kept."""

    def __init__(self) -> None:
        self._type: Any = None

    def open(self, group: Any, path: bytes) -> "StoredValue":
        self.id = h5d.open(group, path)
        self.shape: tuple[int, ...] | None = self.id.shape
        stored_type = self.id.get_type()
        if self._type is None or not stored_type.equal(self._type):
            dtype = stored_type.dtype
            self._read_dtype, self._memory_type = dtype, h5t.py_create(dtype)
            self._type, self._is_text = stored_type, isinstance(stored_type, h5t.TypeStringID)
            self._is_plain = dtype.isnative and stored_type.equal(h5t.py_create(dtype, logical=True))
            self.dtype: np.dtype = TEXT if self._is_text else np.dtype(dtype.str).newbyteorder("=")
            self.is_readable = self._is_text or dtype.kind in "buifc"
        return self

    def is_none(self) -> bool:
        """Whether the step has no value, for which the recorder writes the text "None" or a dataset with no extent."""
        return self.shape is None or (self._is_text and self.shape in ((), (1,)) and self._text() == _NONE)

    def require_fit(self, field: Field) -> None:
        fits = self.shape == field.shape or without_leading_ones(self.shape or ()) == without_leading_ones(field.shape)
        if not (fits and self.is_readable and self._is_text == (field.kind == "text")):
            raise DamageError(f"holds {_describe(self.dtype, self.shape)}, and {_unlike(field)}", "changing-field")
        if not self.id.get_storage_size() and field.nbytes:
            if self.id.get_create_plist().get_layout() == h5d.VIRTUAL:  # HDF5 fills in for sources that are missing
                raise DamageError("is a virtual dataset, which is not read in this layout", "unsupported")
            raise DamageError("was created but never written", "missing-rows")

    def offset(self, field: Field) -> int | None:
        """Return where the bytes lie, if they are the field's values just as they are."""
        is_whole = self._is_plain and self.dtype == field.dtype and self.id.get_storage_size() == field.nbytes
        return self.id.get_offset() if is_whole and not self.id.get_create_plist().get_external_count() else None

    def values(self, field: Field) -> np.ndarray:
        """Read the value in the field's shape and dtype, which must hold it exactly. Call `require_fit` first."""
        values = self._read().reshape(field.shape)
        if self._is_text or values.dtype == field.dtype:
            return values
        with np.errstate(all="ignore"):
            cast = values.astype(field.dtype)
            if (
                not np.array_equal(cast.astype(values.dtype), values, equal_nan=True)
                or ((cast < 0) != (values < 0)).any()
            ):
                raise DamageError(f"holds {self.dtype} values that would change if converted, and {_unlike(field)}")
        return cast

    def _read(self) -> np.ndarray:
        shape = self.shape or ()
        limits.require_within("it", "bytes", math.prod(shape) * self._read_dtype.itemsize, limits.MAX_STEP_BYTES)
        if self.id.get_create_plist().get_external_count():  # HDF5 would look on this machine, wherever the file is
            raise DamageError("has external storage, which is not read", "unsupported")
        values = np.zeros(shape, self._read_dtype)
        if values.size:
            self.id.read(h5s.ALL, h5s.ALL, values, self._memory_type)
        return values

    def _text(self) -> str:
        return as_text(self._read().item())


class ValueOpener:
    """Opens the datasets of one file. What `open` returns holds until the next call."""

    def __init__(self, file: SourceFile, file_id: Any) -> None:
        self._file, self._file_id = file, file_id
        self._headers, self._stored = Headers(file), StoredValue()
        self._matchers: list[_MatchedValue] = []
        self._tries_left = _MOST_PATTERNS if addresses_are_offsets(file_id) else 0

    def open(self, path: bytes, address: int) -> StoredValue:
        if NO_ADDRESS < address < self._file.size and (self._matchers or self._tries_left):
            header = self._headers.read(address)
            for matcher in self._matchers:
                if matcher.move_to(header):
                    return matcher
            if self._tries_left:
                self._tries_left -= 1
                if pattern := self._headers.fixed_pattern(address, header):
                    matcher = _MatchedValue(self._file, self._headers, pattern)
                    if matcher.learn(self._file_id, path, header):
                        self._matchers.append(matcher)
        return self._stored.open(self._file_id, path)


class _MatchedValue(StoredValue):
    """Keeps the dataset of a pattern open, and reads the bytes of whichever like dataset it was last moved to."""

    def __init__(self, file: SourceFile, headers: Headers, pattern: Pattern) -> None:
        super().__init__()
        self._bytes, self._file_size = file.open(), file.size
        self._headers, self._pattern = headers, pattern

    def learn(self, file_id: Any, path: bytes, header: bytearray) -> bool:
        """Open the pattern's own dataset. Returns whether it is plain, and HDF5 agrees on where its bytes lie."""
        self.open(file_id, path)
        self._size = self.id.get_storage_size()
        is_one_text = self._is_text and self._type.is_variable_str() and math.prod(self.shape or ()) == 1
        is_plain = is_one_text or (self.is_readable and not self._is_text and self._is_plain)
        return is_plain and self._size > 0 and self._pattern.match_address(header) == self.id.get_offset()

    def move_to(self, header: bytearray) -> bool:
        """Go on to the dataset with this header. Returns whether it matches, and its value is there to read."""
        offset = self._pattern.match_address(header)
        if offset is None or offset + self._size > self._file_size:
            return False
        self._offset = offset
        self._found_text = self._headers.text(offset, self._size) if self._is_text else b""
        return self._found_text is not None

    def offset(self, field: Field) -> int | None:
        return self._offset if self.dtype == field.dtype and self._size == field.nbytes else None

    def _read(self) -> np.ndarray:
        if self._is_text:
            return np.full(self.shape or (), self._found_text, object)
        limits.require_within("it", "bytes", self._size, limits.MAX_STEP_BYTES)
        return np.frombuffer(self._bytes.read(self._offset, self._size), self.dtype).reshape(self.shape or ())


def _describe(dtype: np.dtype, shape: tuple[int, ...] | None) -> str:
    return f"{'text' if dtype == TEXT else dtype} {shape}"


def _unlike(field: Field) -> str:
    return f"the field is {_describe(field.dtype, field.shape)}"


def index_file(file: SourceFile) -> Draft:
    """Build the cache entry from which a `FileIndex` is made."""
    with open_for_one_pass(file) as file_id:
        indexer = _Indexer(file, file_id)
        for path in episode_paths(file_id):
            indexer.add_episode(path)
        layouts, paths = [[as_text(key) for key in layout] for layout in indexer.layouts], np.array(indexer.paths, "S")
        step_fields = StepFields(
            layouts, np.array(indexer.layout_of_step, np.int32), np.array(indexer.addresses, np.uint64)
        )
        forms = {}
        for key in sorted({key for layout in indexer.layouts for key in layout}):
            found = _forms(ValueOpener(file, file_id), paths, step_fields, key)
            forms[as_text(key)] = [[*form, count] for form, count in found.items()]
    meta = {"episodes": indexer.episodes, "layouts": layouts, "forms": forms, "missing": indexer.missing}
    also_depend_on(meta, indexer.linked)
    arrays = {
        "paths": paths,
        "numbers": np.array(indexer.numbers, np.int64),
        "layouts": step_fields.layout_of_row,
        "addresses": step_fields.addresses,
    }
    return Draft(meta, arrays)


class _Indexer:
    """Lists the names in every step. A step's layout is the list of its fields, and most steps share one."""

    def __init__(self, file: SourceFile, file_id: Any) -> None:
        self._file, self._file_id = file, file_id
        self._is_group: dict[bytes, bool] = {}
        self.episodes: list[IndexedEpisode] = []
        self.paths: list[bytes] = []
        self.numbers: list[int] = []
        self.layouts: dict[tuple[bytes, ...], int] = {}
        self.layout_of_step: list[int] = []
        self.addresses = array("Q")
        self.missing: list[Problem] = []
        self.linked: set[SourceFile] = set()

    def add_episode(self, path: bytes) -> None:
        where = f"{self._file.path}: {as_text(path)}"
        is_here = self._follow(self._file_id, path)
        try:
            group = h5g.open(self._file_id, path)
            names = _member_addresses(group)
        except H5PY_ERRORS as error:
            text = f"{where} cannot be opened as a group ({error})."
            self.missing.append(Problem(text, "corrupt-file", episode=as_text(path)))
            return
        steps = sorted((int(match[1]), name) for name in names if (match := STEP.fullmatch(name)))
        if not steps:
            self.missing.append(Problem(f"{where} has no timestep_N group.", "empty-episode", episode=as_text(path)))
            return
        for number, name in steps:
            self.paths.append(b"%s/%s" % (path, name))
            self.numbers.append(number)
            step_is_here = is_here if names[name] != NO_ADDRESS else self._follow(group, name)
            self.layout_of_step.append(self._layout(group, name, step_is_here, as_text(path)))
        duplicates = sorted((as_text(name) for name in names if DUPLICATE.fullmatch(name)), key=natural_key)
        self.episodes.append(IndexedEpisode(as_text(path), len(steps), self._task(group, as_text(path)), duplicates))

    def _follow(self, group: Any, path: bytes) -> bool:
        """Whether a link stays within the file. If not, the file that it leads to is noted."""
        try:
            target = h5o.open(group, path)
        except H5PY_ERRORS:
            with suppress(*H5PY_ERRORS):  # a file that is yet to arrive, which keeps this index from being cached
                if group.links.get_info(path).type == h5l.TYPE_EXTERNAL:
                    awaited = as_path(self._file.path).parent / as_text(group.links.get_val(path)[0])
                    self.linked.add(SourceFile.at(awaited) if awaited.exists() else SourceFile(str(awaited), 0, 0, 0))
            return False
        if not (is_here := target.fileno == self._file_id.fileno):
            self.linked.add(SourceFile.at(os.path.abspath(os.fsdecode(h5f.get_name(target)))))  # noqa: PTH100
        return is_here

    def _task(self, episode: Any, name: str) -> str:
        """Read the first wording of the episode's goal, or "" if it has none."""
        goal = wordings = None
        try:
            with suppress(KeyError):
                goal = Dataset(h5d.open(episode, b"setup/task_goal"))
            if goal is not None and 0 < (goal.size or 0) <= _MAX_WORDINGS:
                wordings = plain_value(goal[()])
        except H5PY_ERRORS as error:
            self._corrupt(name, f"setup/task_goal cannot be read ({error})")
        while isinstance(wordings, list):
            wordings = wordings[0]
        return wordings if isinstance(wordings, str) else ""

    def _layout(self, episode: Any, step: bytes, is_here: bool, name: str) -> int:
        for _ in range(2):
            try:
                addresses = self._addresses(episode, step + b"/", is_here)
                self.addresses.extend(addresses.values())
                return self.layouts.setdefault(tuple(addresses), len(self.layouts))
            except (DamageError, *H5PY_ERRORS) as error:
                cause = error
                self._is_group.clear()  # what was a group in earlier steps may be a dataset in this one
        self._corrupt(name, f"{as_text(step)} cannot be listed ({cause})")
        return DAMAGED

    def _corrupt(self, episode: str, what: str) -> None:
        self.missing.append(Problem(f"{self._file.path}: {episode}/{what}.", "corrupt-file", episode=episode))

    def _addresses(self, episode: Any, step: bytes, step_is_here: bool) -> dict[bytes, int]:
        """Map each field of the step to the address of its header."""
        found, groups, seen, is_group = {}, [(b"", step_is_here)], 0, self._is_group
        while groups:
            prefix, group_is_here = groups.pop()
            names = _member_addresses(episode, step + prefix)
            seen += len(names)
            limits.require_depth("it", prefix.count(b"/"))
            limits.require_within("it", "members", seen, _MAX_STEP_MEMBERS)
            for name, address in names.items():
                key = prefix + name
                is_here = group_is_here if address != NO_ADDRESS else self._follow(episode, step + key)
                if key not in is_group:
                    self._learn_kind(episode, step, key)
                if is_group.get(key):
                    groups.append((key + b"/", is_here))
                else:
                    found[key] = address if is_here else NO_ADDRESS
        return found

    def _learn_kind(self, episode: Any, step: bytes, key: bytes) -> None:
        """Note whether a member is a group. A broken link does not tell, and nor does "None", which may be either."""
        with suppress(DamageError, *H5PY_ERRORS):
            is_group = isinstance(h5o.open(episode, step + key), h5g.GroupID)
            if is_group or not StoredValue().open(episode, step + key).is_none():
                self._is_group[key] = is_group


def _forms(opener: ValueOpener, paths: np.ndarray, step_fields: StepFields, key: bytes) -> Counter[Form]:
    rows, addresses = step_fields.places(as_text(key))
    if len(rows) > _ALL_STEPS_UP_TO and not key.endswith(_KNOWN_TO_VARY):
        spread = np.linspace(0, len(rows) - 1, _SPREAD_STEPS).astype(int)
        forms = _forms_in(opener, paths[rows[spread]], addresses[spread], key)
        if forms.keys() - {NO_VALUE}:
            return forms
    return _forms_in(opener, paths[rows], addresses, key)


def _forms_in(opener: ValueOpener, steps: np.ndarray, addresses: np.ndarray, key: bytes) -> Counter[Form]:
    forms: Counter[Form] = Counter()
    for step, address in zip(steps.tolist(), addresses.tolist(), strict=True):
        with suppress(DamageError, *H5PY_ERRORS):  # reading that step will say what is wrong with it
            if (stored := opener.open(b"%s/%s" % (step, key), address)).is_none():
                forms[NO_VALUE] += 1
            elif stored.is_readable:
                forms[stored.dtype.str, stored.shape or ()] += 1
    return forms


def index_values(indexes: Sequence[FileIndex], key: str, field: Field) -> Draft:
    shape = (_row_count(indexes), *field.shape)
    is_text = field.kind == "text"
    values = np.zeros(shape, np.int32 if is_text else field.dtype)
    codes: dict[str, int] = {}

    def keep(row: int, stored: StoredValue, is_linked: bool) -> None:
        found = stored.values(field)
        if is_text:
            values.reshape(len(values), -1)[row] = [codes.setdefault(as_text(text), len(codes)) for text in found.flat]
        else:
            values[row] = found

    meta, status = _visit(indexes, key, field, keep)
    if values.dtype.kind in "fc" and values.size:
        status[(status == PRESENT) & np.isnan(values).reshape(len(values), -1).all(axis=1)] = ABSENT
        values[status == ABSENT] = np.nan
    return Draft({**meta, "words": list(codes)}, {"values": values, "status": status})


def index_frames(indexes: Sequence[FileIndex], key: str, field: Field) -> Draft:
    offsets = np.full(_row_count(indexes), THROUGH_H5PY, np.int64)

    def keep(row: int, stored: StoredValue, is_linked: bool) -> None:
        if not is_linked and (offset := stored.offset(field)) is not None:
            offsets[row] = offset

    meta, status = _visit(indexes, key, field, keep)
    return Draft(meta, {"offsets": offsets, "status": status})


def _row_count(indexes: Sequence[FileIndex]) -> int:
    return sum(len(index.paths) for index in indexes)


def _visit(
    indexes: Sequence[FileIndex], key: str, field: Field, keep: Callable[[int, StoredValue, bool], None]
) -> tuple[dict[str, Any], np.ndarray]:
    """Call `keep` for each row whose value fits the field. Returns the distinct faults, and each row's status."""
    status = np.full(_row_count(indexes), ABSENT, np.int32)
    faults: dict[Problem, int] = {}
    suffix, first_row = b"/" + as_name(key), 0
    for index in indexes:
        rows, addresses = index.step_fields.places(key)
        places = zip((rows + first_row).tolist(), index.paths[rows].tolist(), addresses.tolist(), strict=True)
        with open_for_one_pass(index.file) as file_id:
            opener = ValueOpener(index.file, file_id)
            for row, path, address in places:
                try:
                    stored = opener.open(path + suffix, address)
                    if stored.shape is None or (field.kind != "text" and stored.is_none()):
                        continue
                    stored.require_fit(field)
                    keep(row, stored, address == NO_ADDRESS and stored.id.fileno != file_id.fileno)
                    status[row] = PRESENT
                except (DamageError, *H5PY_ERRORS) as error:
                    fault = (
                        error.problem if isinstance(error, DataError) else Problem(f"cannot be read by HDF5 ({error})")
                    )
                    status[row] = FAULTY + faults.setdefault(fault, len(faults))
        first_row += len(index.paths)
    return {"causes": list(faults)}, status


def _member_addresses(group: Any, path: bytes = b".") -> dict[bytes, int]:
    """Map each member of the group at `path` to the address of its header in that group's file."""
    found: dict[bytes, int] = {}

    def note(name: bytes, link: Any) -> None:
        found[name] = link.u if link.type == h5l.TYPE_HARD else NO_ADDRESS

    group.links.iterate(note, info=True, obj_name=path)
    return found
