"""Open a folder of scenes. Each frame is its own file, so a bad one costs only its own step."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, DecodedColumn, Gap, Holes, starts_of
from demoreel.dataset.field import TEXT, Field, array_kind
from demoreel.dataset.small_columns import EpisodeValues, SmallColumn, SmallColumns, is_small
from demoreel.dataset.source import Source
from demoreel.errors import UNREADABLE, DamageError, Problem, counted
from demoreel.formats.scenes import META, scene_folders
from demoreel.formats.scenes.index import NOT_RAW, Frame, FrameIndex, Scene, StoredArray, find_mismatch, list_scene
from demoreel.runtime.executors import map_shards
from demoreel.storage.cache import Cache, Entry
from demoreel.storage.documents import read_json
from demoreel.storage.files import children
from demoreel.storage.locations import Location
from demoreel.storage.scattered import Span, looking_ahead

Faults = Mapping[int, Problem]  # why a step cannot be read
_TIME_KEY = "timestamp"


def read_scenes(path: Location) -> Source:
    folders = scene_folders(path)
    if not folders:
        raise DamageError(f"{path} holds no folder named scene<number>. Open the folder of one task.")
    cache = Cache(path)
    listed = map_shards(partial(_readable_scene, cache=cache), folders, "Listing scenes")
    scenes = [scene for scene in listed if isinstance(scene, Scene)]
    missing = [problem for problem in listed if isinstance(problem, Problem)]
    missing += [_summary(scene, scene.faults) for scene in scenes if scene.faults]
    lengths = np.array([len(scene.times) for scene in scenes], np.int64)
    starts, fields = starts_of(lengths), _fields(scenes)
    index = FrameIndex(scenes, fields, cache)
    small = SmallColumns(cache, None, [scene.fingerprint for scene in scenes])

    def seconds() -> Entry:
        return Entry({}, {"values": np.concatenate([scene.times for scene in scenes]) / 1000})

    columns: dict[str, Column] = {_TIME_KEY: SmallColumn(Field((), np.dtype(np.float64)), starts, seconds)}
    for key, field in fields.items():
        mismatches = [_find_mismatches(scene, key, field) for scene in scenes]
        missing += [_summary(scene, steps) for scene, steps in zip(scenes, mismatches, strict=True) if steps]
        faults = [{**scene.faults, **steps} for scene, steps in zip(scenes, mismatches, strict=True)]
        columns[f"stored/{key}" if key == _TIME_KEY else key] = (
            _small_column(key, field, starts, index, faults, small)
            if is_small(field)
            else _LargeColumn(key, field, starts, index, faults)
        )
    unread = {key for scene in scenes for key in scene.unread} - fields.keys()
    return Source(
        "scenes",
        path,
        [scene.folder.name for scene in scenes],
        lengths,
        columns,
        lambda scene: _meta(scenes[scene]),
        time_key=_TIME_KEY,
        missing=missing,
        notes=_stray_notes(path, folders),
        unread=dict.fromkeys(sorted(unread), "it is neither numbers nor text of one shape"),
        file_of=lambda scene: str(scenes[scene].folder),
        version=([(scene.meta, scene.fingerprint) for scene in scenes], list(map(str, missing))),
        files=lambda: (file for scene in scenes for file in (scene.meta, *scene.files)),
    )


class _LargeColumn(DecodedColumn):
    """Pictures and other large arrays, read from inside each frame's pickle by offset."""

    def __init__(self, key: str, field: Field, starts: np.ndarray, index: FrameIndex, faults: Sequence[Faults]) -> None:
        super().__init__(field, starts, _gaps(faults, starts))
        self._key = key
        self._index = index

    def prepare(self) -> None:
        self._index.prepare()

    def holes(self) -> Holes:
        return _holes(
            [self._index.values(scene, self._key).faults for scene in range(len(self.starts) - 1)], self.starts
        )

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        buffer = np.empty(0, np.uint8)
        scenes = self.starts.searchsorted(rows, side="right") - 1
        steps = zip(scenes.tolist(), (rows - self.starts[scenes]).tolist(), strict=True)
        for scene, step in looking_ahead(self._index.scenes[0].folder, steps, self._span):
            values, file = self._index.values(scene, self._key), self._index.scenes[scene].files[step]
            if step in values.faults:
                raise DamageError(values.faults[step])
            offset, number = values.rows[step].tolist()
            if offset == NOT_RAW:
                value = Frame(file).value(self._key)
            else:
                layout = values.layouts[number]
                if buffer.shape != layout.stored_shape or buffer.dtype != layout.stored_dtype:
                    buffer = np.empty(layout.stored_shape, layout.stored_dtype)
                file.open().read_into(offset, buffer.data.cast("B"))
                value = buffer.transpose(layout.axes)
            yield value.astype(self.field.dtype, copy=False)

    def _span(self, place: tuple[int, int]) -> list[Span]:
        scene, step = place
        offset = self._index.values(scene, self._key).rows.item(step, 0)
        return [(self._index.scenes[scene].files[step], offset, self.field.nbytes)]


def _small_column(
    key: str, field: Field, starts: np.ndarray, index: FrameIndex, faults: Sequence[Faults], small: SmallColumns
) -> Column:
    gaps = _gaps(faults, starts)

    def scenes() -> Iterator[EpisodeValues]:
        index.prepare()
        for scene, known in enumerate(faults):
            values = index.values(scene, key)
            unforeseen = [fault for step, fault in values.faults.items() if step not in known]
            readable = gaps[scene].first_step if scene in gaps else None
            yield DamageError(unforeseen[0]) if unforeseen else values.rows[:readable]

    return small.make(key, field, starts, scenes, gaps, _holes(faults, starts))


def _holes(faults: Sequence[Faults], starts: np.ndarray) -> Holes:
    firsts = zip(starts.tolist(), faults, strict=False)
    return Holes.of({start + step: fault for start, steps in firsts for step, fault in steps.items()})


def _gaps(faults: Sequence[Faults], starts: np.ndarray) -> dict[int, Gap]:
    """Return the faults that run on to the end of their scene, as gaps."""
    gaps = {}
    for scene, (steps, first) in enumerate(zip(faults, np.diff(starts).tolist(), strict=True)):
        while first - 1 in steps:
            first -= 1
        if first in steps:
            gaps[scene] = Gap(first, steps[first])
    return gaps


def _meta(scene: Scene) -> dict[str, Any]:
    scene.meta.require_unchanged()
    return read_json(scene.folder / META)


def _readable_scene(folder: Location, cache: Cache) -> Scene | Problem:
    """Return the scene, or why it is left out."""
    try:
        scene = list_scene(folder, cache)
    except UNREADABLE as error:
        return Problem(f"{folder.name} is left out: {error}", parts=[error.problem.replace(episode=folder.name)])
    if scene.layouts:
        return scene
    text = f"{folder.name} is left out, as no frame is readable: {scene.faults[0]}"
    return Problem(text, parts=_at_steps(scene, scene.faults))


def _summary(scene: Scene, faults: dict[int, Problem]) -> Problem:
    text = f"{scene.folder.name}, {len(faults):,} of {counted(len(scene.times), 'frame')}: {faults[min(faults)]}"
    return Problem(text, parts=_at_steps(scene, faults))


def _at_steps(scene: Scene, faults: dict[int, Problem]) -> list[Problem]:
    return [fault.replace(episode=scene.folder.name, step=step) for step, fault in faults.items()]


def _fields(scenes: list[Scene]) -> dict[str, Field]:
    votes: defaultdict[str, Counter[StoredArray]] = defaultdict(Counter)
    for scene in scenes:
        frames = Counter(file.size for file in scene.files)
        for size, layouts in scene.layouts.items():
            for key, layout in layouts.items():
                votes[key][layout] += frames[size]
    return {key: _field(key, layouts) for key, layouts in votes.items()}


def _field(key: str, layouts: Counter[StoredArray]) -> Field:
    """Return what most frames hold, widened so that a number that is written as an int or as a float fits."""
    ((usual, _),) = layouts.most_common(1)
    if usual.dtype == TEXT:
        return Field(usual.shape, TEXT, "text")
    kind = array_kind(key, usual.shape, usual.dtype)
    alike = [
        other.dtype
        for other in layouts
        if other.shape == usual.shape and other.dtype.kind in ("buif" if kind == "numeric" else usual.dtype.kind)
    ]
    return Field(usual.shape, np.result_type(*alike), kind)


def _find_mismatches(scene: Scene, key: str, field: Field) -> dict[int, Problem]:
    sizes = {size for size, layouts in scene.layouts.items() if find_mismatch("", key, layouts.get(key), field)}
    return {
        step: fault
        for step, file in enumerate(scene.files if sizes else [])
        if file.size in sizes and step not in scene.faults
        if (fault := find_mismatch(file.path, key, scene.layouts[file.size].get(key), field))
    }


def _stray_notes(path: Location, folders: list[Location]) -> list[Problem]:
    strays = {child for child in children(path) if child.name.startswith("scene")} - set(folders)
    return [Problem(f"{stray.name} is not read: a scene is a folder named scene<number>.") for stray in sorted(strays)]
