"""`demoreel.load_stats`: read the statistics files of demoreel and of other tools."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.errors import DataError, PathNotFoundError, listing, unknown_name
from demoreel.storage import limits
from demoreel.storage.documents import read_document, version_fault
from demoreel.storage.files import content_file
from demoreel.storage.json_files import expecting_layout, read_json_lines
from demoreel.storage.locations import as_path, look_again
from demoreel.storage.pickles import load_pickled
from demoreel.transforms.statistics import NAMES, V1_KEY, Stats

OWN_FORMAT = "demoreel-stats"
OWN_VERSION = 2
OCTO_NAMES = {"q01": "p01", "q99": "p99"}
_OUR_NAMES = {**{name: name for name in NAMES}, **{theirs: ours for ours, theirs in OCTO_NAMES.items()}}
_POOLABLE = ("count", "mean", "std", "min", "max")
# LeRobot 2.1 reads its per-episode file even where an older stats.json is left beside it.
_IN_A_FOLDER = (
    "meta/episodes_stats.jsonl",
    "meta/stats.json",
    "meta/episodes",
    "stats.json",
    "dataset_statistics.json",
    "norm_stats.json",
    "dataset_stats.pkl",
    "norm_stats.npy",
)
_Tree = Mapping[str, Any]


def load_stats(path: str | os.PathLike[str], *, dataset: str | None = None) -> dict[str, Stats]:
    """Read a statistics file of demoreel, LeRobot, GR00T, OpenVLA, Octo, openpi, ACT or AirExo.

    No code in a pickle is run.

    Args:
        path: The file, or a dataset's or checkpoint's folder that holds it. Its layout is detected.
        dataset: Which dataset to take, where an OpenVLA or Octo file holds several.

    Returns:
        The `Stats` under the file's own keys. A statistic that the file lacks is None.

    Raises:
        DataError: If there is no such file, or it holds no statistics in a known layout.

    Examples:
        >>> dr.save_stats({"action": dr.Stats(mean=[0.5], std=[2])}, "stats.json")
        >>> dr.load_stats("stats.json")
        {'action': Stats(mean=[0.5], std=[2.])}
    """
    look_again(path)
    file = _find(as_path(path))
    with expecting_layout(file):
        tree = _read(file)
        if tree.get("format") == OWN_FORMAT:
            return _own(tree, file)
        tree = _one_dataset(tree.get("norm_stats", tree), dataset, file)
        totals = {"episodes": tree.get("num_trajectories"), "steps": tree.get("num_transitions")}
        notes = {name: total for name, total in totals.items() if isinstance(total, int)}
        found = {"/".join(key): _foreign(entry, notes) for key, entry in _entries(_unflattened(tree), (), file)}
    if not found:
        raise DataError(f"{file} holds no statistics in a known layout. To measure a dataset, use demoreel.stats.")
    return found


def _find(path: Path) -> Path:
    if not path.exists():
        raise PathNotFoundError(f"There is no file or folder at {path}.")
    if not path.is_dir() or (path.parent.name, path.name) == ("meta", "episodes"):
        return path
    for name in _IN_A_FOLDER:
        if (path / name).exists():
            return path / name
    raise DataError(f"{path} holds none of {', '.join(_IN_A_FOLDER)}. Give the path of the statistics file.")


def _read(file: Path) -> _Tree:
    if file.is_dir() or file.suffix == ".parquet":
        return _pooled_fields(_episode_columns(sorted(file.glob("*/[!.]*.parquet")) if file.is_dir() else [file]))
    if file.suffix == ".jsonl":
        return _pooled_fields(_episode_lines(file))
    if content_file(file).open().read(0, 1).startswith((b"\x80", b"\x93")):  # how a pickle and a .npy file begin
        return load_pickled(file)
    return read_document(file, "JSON")


def _own(tree: _Tree, file: Path) -> dict[str, Stats]:
    if fault := version_fault(tree.get("version"), OWN_VERSION):
        raise DataError(f"{file} {fault}")
    found = {}
    for key, entry in tree["fields"].items():
        try:
            found[key] = Stats._from_json(entry)
        except ValueError as error:
            raise DataError(f"{file}, in the field {key!r}: {error}") from None
    return {key: entry._noting(**{V1_KEY: key}) if tree["version"] == 1 else entry for key, entry in found.items()}


def _one_dataset(tree: _Tree, dataset: str | None, file: Path) -> _Tree:
    """OpenVLA and Octo put a level of dataset names on top, except in their cached files."""
    names = [name for name, part in tree.items() if isinstance(part, Mapping) and _is_entry(part.get("action"))]
    if dataset is None and len(names) > 1:
        raise DataError(f"{file} holds several datasets: {listing(names, 30)}. Choose one with dataset='...'.")
    if dataset is not None and dataset not in names:
        raise unknown_name("dataset", dataset, names, file)
    return tree[dataset or names[0]] if names else tree


def _unflattened(tree: _Tree) -> _Tree:
    """ACT's keys are `<field>_<statistic>`."""
    nested: dict[str, dict[str, Any]] = {}
    for key, value in tree.items():
        field, _, name = str(key).rpartition("_")
        if field and name in _OUR_NAMES and not isinstance(value, Mapping):
            nested.setdefault(field, {})[name] = value
    return nested or tree


def _is_entry(part: object) -> bool:
    return isinstance(part, Mapping) and any(
        name in part and not isinstance(part[name], Mapping) for name in ("mean", "min", "q01", "p01")
    )


def _entries(tree: _Tree, above: tuple[str, ...], file: Path) -> Iterator[tuple[tuple[str, ...], _Tree]]:
    limits.require_depth(file, len(above))
    for key, part in tree.items():
        if _is_entry(part):
            yield (*above, str(key)), part
        elif isinstance(part, Mapping):
            yield from _entries(part, (*above, str(key)), file)


def _foreign(entry: _Tree, totals: _Tree) -> Stats:
    notes = dict(totals)
    given = {_OUR_NAMES[name]: value for name, value in entry.items() if name in _OUR_NAMES and value is not None}
    count = given.pop("count", totals.get("steps"))
    if np.size(count) == 1:  # LeRobot has one count, in a list
        count = np.ravel(count)[0]
    if entry.get("mask") is not None:
        notes["mask"] = np.array(entry["mask"], bool).tolist()
    if any(np.shape(value)[1:] == (1, 1) for value in given.values()):  # LeRobot's pictures, whose count is of frames
        notes["frames"], count = None if count is None else int(count), None
        given = {name: np.ravel(value) for name, value in given.items()}
    return Stats(notes=notes, count=count, **given)


def _episode_lines(file: Path) -> dict[str, dict[str, list[Any]]]:
    columns: dict[str, dict[str, list[Any]]] = {}
    for line in read_json_lines(file):
        for key, entry in line["stats"].items():
            for name in _POOLABLE:
                columns.setdefault(key, {}).setdefault(name, []).append(entry[name])
    return columns


def _episode_columns(files: list[Path]) -> dict[str, dict[str, list[Any]]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns: dict[str, dict[str, list[Any]]] = {}
    for file in files:
        try:
            with content_file(file).path_or_stream() as source, pq.ParquetFile(source) as table:
                wanted = [name for name in table.schema_arrow.names if name.startswith("stats/")]
                values = table.read([name for name in wanted if name.rpartition("/")[2] in _POOLABLE]).to_pydict()
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{file} is not a readable Parquet file ({error}). Copy it again.") from error
        for column, rows in values.items():
            key, _, name = column.removeprefix("stats/").rpartition("/")
            columns.setdefault(key, {}).setdefault(name, []).extend(rows)
    return columns


def _pooled_fields(columns: Mapping[str, Mapping[str, list[Any]]]) -> _Tree:
    """One row per episode in, the whole dataset's statistics out. Quantiles cannot be pooled, so there are none."""
    pooled = {}
    for key, rows in columns.items():
        count, mean, std, low, high = (np.array(rows[name], np.float64) for name in _POOLABLE)
        weights = count.reshape(len(count), *[1] * (mean.ndim - 1)) / count.sum()
        centre = (weights * mean).sum(axis=0)
        spread = np.sqrt((weights * (std**2 + (mean - centre) ** 2)).sum(axis=0))
        pooled[key] = dict(zip(_POOLABLE, (count.sum(), centre, spread, low.min(0), high.max(0)), strict=True))
    return pooled
