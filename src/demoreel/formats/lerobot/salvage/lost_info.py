"""Work out from the other files what a lost meta/info.json said. LeRobot rewrites it in place, so a kill can empty it.

A finished table names its own columns. In one without a footer, a column is known by its least and greatest values,
which meta/stats.json has under its name. The robot's type and the names of dimensions were nowhere else.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import permutations, product
from typing import Any

import numpy as np

from demoreel.errors import DamageError
from demoreel.formats.lerobot import tables
from demoreel.formats.lerobot.metadata import DatasetFiles, PathTemplate, read_info
from demoreel.formats.lerobot.salvage.frames import read_still
from demoreel.formats.lerobot.salvage.rows import has_no_footer, numbers_of, with_footers
from demoreel.formats.lerobot.writer.metadata import FILE_PER_EPISODE, SHARED_FILES, Version
from demoreel.media.video_index import probe_video
from demoreel.storage.decoding import as_numbers
from demoreel.storage.documents import read_json
from demoreel.storage.files import SourceFile, children
from demoreel.storage.locations import Location

# LeRobot ends each table with these.
_COUNTERS = ("frame_index", "episode_index", "index", "task_index")
_OWN_COLUMNS = {"timestamp": "float32"} | dict.fromkeys(_COUNTERS, "int64")
_MOST_LAYOUTS = 1000  # that are tried on a table, each of which walks its pages
_Features = dict[str, dict[str, Any]]
_Extremes = Mapping[str, np.ndarray]  # for each feature its least and its greatest values, [2, ...]


def rebuild_info(root: Location) -> dict[str, Any] | None:
    """Return the content for info.json, or None if the files do not prove the columns and the rate."""
    version = FILE_PER_EPISODE if (root / "meta" / "episodes.jsonl").is_file() else SHARED_FILES
    data = PathTemplate(root, version.data_path, is_shared=version.shares_files, episodes=0).files()
    with suppress(DamageError, KeyError, TypeError, ValueError):
        extremes, cameras = _extremes(root), _cameras(root, version)
        # The statistics are written after info.json, so they count only episodes that were saved.
        episodes, steps = (int(extremes[key].max()) + 1 if key in extremes else 0 for key in ("episode_index", "index"))

        def stated(features: _Features, fps: float = 1) -> dict[str, Any]:
            totals = {"total_episodes": episodes, "total_frames": steps}
            return version.info(cameras | features, fps, [], 0, {"train": f"0:{episodes}"}, None) | totals

        found = [(_columns_of(file), file) for file in [one for one in data if not has_no_footer(one)][:1]]
        for columns in [] if found or not data else _layouts({k: v for k, v in extremes.items() if k not in cameras}):
            info = read_info(root, stated(columns))
            (file,) = with_footers(info, replace(DatasetFiles.of(info), data=data[:1], episode_lists=[])).data
            if not has_no_footer(file) and _has_extremes(file, steps, extremes):
                found.append((columns, file))
        if len(found) == 1:
            return stated(found[0][0], _rate(found[0][1]))
    return None


def _extremes(root: Location) -> _Extremes:
    with suppress(DamageError):
        stats = read_json(root / "meta" / "stats.json")
        return {key: as_numbers([own["min"], own["max"]], key) for key, own in stats.items()}
    return {}


def _cameras(root: Location, version: Version) -> _Features:
    """Declare each camera that is no column. Raises ValueError for depth, whose scale only info.json had."""
    videos, cameras = root / "videos" / ("" if version.shares_files else "chunk-000"), {}
    for folder in children(videos) if videos.is_dir() else ():
        template = PathTemplate(root, version.video_path, folder.name, is_shared=version.shares_files, episodes=0)
        for file in template.files()[:1]:
            size, pixel_format = probe_video(file)
            if pixel_format.startswith("gray"):
                raise ValueError(f"{folder.name} may be depth")
            cameras[folder.name] = {"dtype": "video", "shape": [*size, 3]}
    for first in (root / "images").glob("*/episode[-_]000000/frame[-_]000000.png"):  # they wait for batched encoding
        shape = read_still(SourceFile.at(first)).shape
        cameras.setdefault(first.parent.parent.name, {"dtype": "video", "shape": list(shape)})
    return cameras


def _columns_of(file: SourceFile) -> _Features:
    features: _Features = {}
    with tables.parquet(file) as opened:
        for column in opened.schema_arrow:
            dtype = tables.storage_of(column.type)
            if dtype in tables.NUMBER_NAMES:
                shape = tables.step_shape(next(iter(tables.batches(opened, column.name))))
                features[column.name] = {"dtype": dtype, "shape": list(shape or [1])}
            else:
                features[column.name] = {"dtype": "image" if dtype == "encoded" else "string", "shape": [1]}
    return features


def _layouts(extremes: _Extremes) -> Iterator[_Features]:
    """Yield every order and every type that the columns with these statistics may have."""
    own = {key: {"dtype": dtype, "shape": [1]} for key, dtype in _OWN_COLUMNS.items()}
    dtypes = {key: _dtypes(values) for key, values in extremes.items() if key not in own}
    if not dtypes or math.factorial(len(dtypes)) * math.prod(map(len, dtypes.values())) > _MOST_LAYOUTS:
        return
    for keys in permutations(dtypes):
        for chosen in product(*(dtypes[key] for key in keys)):
            shapes = (list(extremes[key].shape[1:]) for key in keys)
            yield {k: {"dtype": d, "shape": s} for k, d, s in zip(keys, chosen, shapes, strict=True)} | own


def _dtypes(extremes: np.ndarray) -> tuple[str, ...]:
    if extremes.shape[2:] == (1, 1):  # a figure for each channel
        return ("image",)
    return ("float32", "float64", "int64", "bool") if (extremes % 1 == 0).all() else ("float32", "float64")


def _has_extremes(file: SourceFile, steps: int, extremes: _Extremes) -> bool:
    with tables.parquet(file) as opened:
        keys = [one.name for one in opened.schema_arrow if tables.storage_of(one.type) in tables.NUMBER_NAMES]
        table = opened.read(keys, use_threads=False).slice(0, steps)
    for key in keys:
        values = numbers_of(table, key)
        found = np.array([values.min(0), values.max(0)], np.float32)
        if not np.array_equal(found.ravel(), extremes[key].astype(np.float32).ravel()):
            return False
    return True


def _rate(file: SourceFile) -> int:
    """Return the whole rate by which LeRobot made each step's time. Raises ValueError if there is none."""
    with tables.parquet(file) as opened:
        table = opened.read(["timestamp", "frame_index"], use_threads=False)
    times, steps = numbers_of(table, "timestamp"), numbers_of(table, "frame_index")
    fps = round(steps.max() / times.max()) if times.max() > 0 else 0
    if not fps or not np.allclose(times, steps / fps):
        raise ValueError("the times do not follow from a rate")
    return fps
