"""Read and write statistics files: demoreel's own, and those that other tools write and expect."""

import io
import json
import math
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.field import Dimension
from demoreel.dataset.guesses import named_dimension
from demoreel.dataset.source import Roles
from demoreel.errors import DataError, OutputExistsError, PathNotFoundError, listing, suggestion, unknown_name
from demoreel.storage import limits
from demoreel.storage.decoding import Object, as_numbers, blaming, decode, get_entry
from demoreel.storage.documents import read_document, read_json_lines, version_fault
from demoreel.storage.files import content_file
from demoreel.storage.locations import Location, as_path, forget_listings
from demoreel.storage.outputs import output_path, require_replaceable, write_whole
from demoreel.storage.pickles import load_pickled
from demoreel.transforms.scaling import is_constant, quantile_ends
from demoreel.transforms.statistics import (
    NAMES,
    QUANTILES,
    V1_KEY,
    Stats,
    arrays_of,
    stats_from_json,
    stats_shape,
    stats_to_json,
    with_notes,
)

_OWN_FORMAT = "demoreel-stats"
_OWN_VERSION = 2
_OCTO_NAMES = {"q01": "p01", "q99": "p99"}
_MOMENTS = ("mean", "std")
_BOUNDS = ("min", "max")
_TAILS = ("q01", "q99")
_LEAST_STD = 0.01  # ACT and AirExo guard their division when they fit, not when they divide
_OUR_NAMES = {**{name: name for name in NAMES}, **{theirs: ours for ours, theirs in _OCTO_NAMES.items()}}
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
    forget_listings(path)
    file = _find(as_path(path))
    with blaming(file):
        tree = decode(Object, _read(file))
        if tree.get("format") == _OWN_FORMAT:
            return _parse_own(tree, file)
        tree = _one_dataset(get_entry(tree, "norm_stats", Object, tree), dataset, file)
        totals = {"episodes": tree.get("num_trajectories"), "steps": tree.get("num_transitions")}
        notes = {name: total for name, total in totals.items() if isinstance(total, int)}
        found = {"/".join(key): _parse_foreign(entry, notes) for key, entry in _entries(_unflatten(tree), (), file)}
    if not found:
        raise DataError(f"{file} holds no statistics in a known layout. To measure a dataset, use demoreel.stats.")
    return found


def _find(path: Location) -> Location:
    if not path.exists():
        raise PathNotFoundError(f"There is no file or folder at {path}.")
    if not path.is_dir() or (path.parent.name, path.name) == ("meta", "episodes"):
        return path
    for name in _IN_A_FOLDER:
        if (path / name).exists():
            return path / name
    raise DataError(f"{path} holds none of {', '.join(_IN_A_FOLDER)}. Give the path of the statistics file.")


def _read(file: Location) -> _Tree:
    if file.is_dir() or file.suffix == ".parquet":
        return _pool_episodes(_episode_columns(sorted(file.glob("*/[!.]*.parquet")) if file.is_dir() else [file]))
    if file.suffix == ".jsonl":
        return _pool_episodes(_episode_lines(file))
    if content_file(file).open().read(0, 1).startswith((b"\x80", b"\x93")):  # how a pickle and a .npy file begin
        return load_pickled(file)
    return read_document(file, "JSON")


def _parse_own(tree: _Tree, file: Location) -> dict[str, Stats]:
    if fault := version_fault(tree.get("version"), _OWN_VERSION):
        raise DataError(f"{file} {fault}")
    found = {}
    for key, entry in get_entry(tree, "fields", dict[str, Object]).items():
        try:
            found[key] = stats_from_json(entry)
        except (TypeError, ValueError) as error:
            raise DataError(f"{file}, in the field {key!r}: {error}") from None
    return {key: with_notes(entry, **{V1_KEY: key}) if tree["version"] == 1 else entry for key, entry in found.items()}


def _one_dataset(tree: _Tree, dataset: str | None, file: Location) -> _Tree:
    """Take one dataset's part. OpenVLA and Octo put a level of dataset names on top, except in their cached files."""
    names = [name for name, part in tree.items() if isinstance(part, Mapping) and _is_entry(part.get("action"))]
    if dataset is None and len(names) > 1:
        raise DataError(f"{file} holds several datasets: {listing(names, 30)}. Choose one with dataset='...'.")
    if dataset is not None and dataset not in names:
        raise unknown_name("dataset", dataset, names, file)
    return tree[dataset or names[0]] if names else tree


def _unflatten(tree: _Tree) -> _Tree:
    """Nest the keys of ACT's file, which are `<field>_<statistic>`."""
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


def _entries(tree: _Tree, above: tuple[str, ...], file: Location) -> Iterator[tuple[tuple[str, ...], _Tree]]:
    limits.require_depth(file, len(above))
    for key, part in tree.items():
        if _is_entry(part):
            yield (*above, str(key)), part
        elif isinstance(part, Mapping):
            yield from _entries(part, (*above, str(key)), file)


def _parse_foreign(entry: _Tree, totals: _Tree) -> Stats:
    notes = dict(totals)
    given = {_OUR_NAMES[name]: value for name, value in entry.items() if name in _OUR_NAMES and value is not None}
    count = given.pop("count", totals.get("steps"))
    if np.size(count) == 1:  # LeRobot has one count, in a list
        count = np.ravel(count)[0]
    if entry.get("mask") is not None:
        notes["mask"] = np.array(entry["mask"], bool).tolist()
    if any(np.shape(value)[1:] == (1, 1) for value in given.values()):  # LeRobot's pictures, whose count is of frames
        notes["frames"], count = None if count is None else int(as_numbers(count, "count").item()), None
        given = {name: np.ravel(value) for name, value in given.items()}
    return Stats(notes=notes, count=count, **given)


def _episode_lines(file: Location) -> dict[str, dict[str, list[Any]]]:
    columns: dict[str, dict[str, list[Any]]] = {}
    for line in read_json_lines(file):
        for key, entry in get_entry(line, "stats", Object).items():
            for name in _POOLABLE:
                columns.setdefault(key, {}).setdefault(name, []).append(get_entry(entry, name, Any))
    return columns


def _episode_columns(files: list[Location]) -> dict[str, dict[str, list[Any]]]:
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


def _pool_episodes(columns: Mapping[str, Mapping[str, list[Any]]]) -> _Tree:
    """Pool the episodes' statistics into the dataset's. Quantiles cannot be pooled, so there are none."""
    pooled = {}
    for key, rows in columns.items():
        count, mean, std, low, high = (as_numbers(get_entry(rows, name, Any), name) for name in _POOLABLE)
        weights = count.reshape(len(count), *[1] * (mean.ndim - 1)) / count.sum()
        centre = (weights * mean).sum(axis=0)
        spread = np.sqrt((weights * (std**2 + (mean - centre) ** 2)).sum(axis=0))
        pooled[key] = dict(zip(_POOLABLE, (count.sum(), centre, spread, low.min(0), high.max(0)), strict=True))
    return pooled


class _FileSpec(NamedTuple):
    """What a tool's statistics file must and may hold."""

    needs: tuple[str, ...]  # statistics
    takes: tuple[str, ...] = ()  # more statistics, if known
    keys: tuple[str, ...] = ()  # that the tool looks up by name
    roles: tuple[str, ...] = ()  # its names for the action and the state


_LAYOUTS = {
    "demoreel": _FileSpec(()),
    "lerobot": _FileSpec((*_BOUNDS, *_MOMENTS), tuple(QUANTILES)),
    "groot": _FileSpec((*_MOMENTS, *_BOUNDS, *_TAILS)),
    "openvla": _FileSpec((*_MOMENTS, *_BOUNDS, *_TAILS), keys=("action",), roles=("action", "proprio")),
    "octo": _FileSpec((*_MOMENTS, *_BOUNDS, *_TAILS), keys=("action",), roles=("action", "proprio")),
    "openpi": _FileSpec(_MOMENTS, _TAILS, keys=("actions",), roles=("actions", "state")),
    "act": _FileSpec(_MOMENTS, keys=("action", "qpos"), roles=("action", "qpos")),
    "airexo": _FileSpec(_MOMENTS),
}
_Arrays = dict[str, dict[str, np.ndarray]]


def save_stats(
    stats: Mapping[str, Stats],
    path: str | os.PathLike[str],
    layout: str = "demoreel",
    *,
    dataset: str | None = None,
    mask: Mapping[str, Sequence[bool]] | None = None,
    overwrite: bool = False,
) -> None:
    """Write a statistics file, replacing an earlier one.

    Args:
        stats: Under the keys that the tool looks for, such as "action" and "proprio" for OpenVLA.
        path: The file.
        layout: "demoreel", "lerobot", "groot", "openvla", "octo", "openpi", "act" or "airexo".
        dataset: OpenVLA and Octo: the dataset's name. With none, the file lacks that level, as their caches do.
        mask: OpenVLA and Octo: for a key, which dimensions are normalized. By default, all but the gripper of a
            measured action.
        overwrite: Also replace a file that holds no statistics, or a LeRobot dataset's own.

    Raises:
        ValueError: If the layout is unknown, or needs a key or a statistic that is not given.
        DataError: If the file cannot be written, or may not replace what is there.

    Examples:
        >>> found = dr.stats("demos.hdf5")
        >>> dr.save_stats({"actions": found["action"], "state": found["state"]}, "norm_stats.json", "openpi")
        >>> sorted(dr.load_stats("norm_stats.json"))
        ['actions', 'state']
    """
    check_layout(layout, list(stats), dataset)
    for key, entry in stats.items():
        if not isinstance(entry, Stats):
            raise TypeError(f"stats must map each name to a Stats, but {key!r} is a {type(entry).__name__}.")
    if layout in ("openvla", "octo") and _is_measured(action := stats["action"]) and "mask" not in action.notes:
        names = action.notes.get("names", [""] * math.prod(stats_shape(action)))
        if len(stats_shape(action)) == 1 and action.min is not None and action.max is not None:
            mask = {"action": mask_of(action, list(map(named_dimension, names)), layout), **(mask or {})}
    if mask is not None:
        stats = _with_masks(stats, mask, layout)
    out, content = output_path(path), _encode(stats, layout, dataset)
    if not overwrite:
        if out.parent.name == "meta" and out.exists() and out.with_name("info.json").exists():
            raise OutputExistsError(f"{out} is part of a dataset. Choose another path, or pass overwrite=True.")
        require_replaceable(out, "a statistics file", load_stats)
    write_whole(out, content)


def with_roles(roles: Roles, entries: Mapping[str, tuple[str, ...]], layout: str) -> dict[str, tuple[str, ...]]:
    """Add to a file's entries the action and the state, under the names that the tool looks for.

    An entry of such a name stays, if it is a field that was renamed so.
    """
    names = _LAYOUTS[layout].roles if layout in _LAYOUTS else ()
    own = zip(names, (roles.action, roles.state), strict=False)
    return {**entries, **{name: keys for name, keys in own if keys and entries.get(name, (name,)) == (name,)}}


def check_layout(layout: str, keys: Sequence[str], dataset: str | None) -> None:
    """Refuse a layout that does not exist or does not fit these keys, before anything is measured."""
    if layout not in _LAYOUTS:
        raise ValueError(f"There is no layout {layout!r}.{suggestion(layout, _LAYOUTS)} Use {', '.join(_LAYOUTS)}.")
    for key in _LAYOUTS[layout].keys:
        if key not in keys:
            raise ValueError(f"{layout} looks for {key!r}, but the keys are {listing(keys)}. Rename one to {key!r}.")
    if dataset is not None and layout not in ("openvla", "octo"):
        raise ValueError(f"Only the openvla and octo layouts hold a dataset's name, not {layout}.")


def mask_of(action: Stats, dimensions: Sequence[Dimension], layout: str) -> list[bool]:
    """Which dimensions of an action Octo or OpenVLA normalizes: all but the grippers.

    A gripper is left as it is only if its values suit the model: within [0, 1] for Octo, and [-1, 1] for OpenVLA.
    OpenVLA-OFT also normalizes the grippers of an action of joints.
    """
    mask = [True] * len(dimensions)
    if layout == "octo" or not any(one.part == "joint" for one in dimensions):
        least, most = arrays_of(action)["min"].ravel(), arrays_of(action)["max"].ravel()
        for at in grippers_among(dimensions):
            is_gripper = dimensions[at].part == "gripper" or (least[at] in (-1, 0) and most[at] == 1)
            mask[at] = not (is_gripper and (0 if layout == "octo" else -1) <= least[at] <= most[at] <= 1)
    return mask


def grippers_among(dimensions: Sequence[Dimension]) -> list[int]:
    """List the grippers' dimensions. If none is known, both tools take the last of seven dimensions for one."""
    known = [at for at, one in enumerate(dimensions) if one.part == "gripper"]
    return known or ([6] if len(dimensions) == 7 and dimensions[6].part is None else [])


def _is_measured(stats: Stats) -> bool:
    """Whether demoreel measured these. What was loaded from another tool's file is written back as it was."""
    return stats.skipped is not None


def _as_trained(stats: Stats, layout: str) -> dict[str, np.ndarray]:
    """Adjust the statistics so that the other tool's formula gives what `Normalize` does.

    `Normalize` has two guards that they lack: the bounds stand in for quantiles that all but meet, and a constant is
    not scaled.
    """
    known = arrays_of(stats)
    if not _is_measured(stats) or "frames" in stats.notes or not all(np.isfinite(own).all() for own in known.values()):
        return known
    if {*_TAILS, *_BOUNDS} <= known.keys():
        known["q01"], known["q99"] = quantile_ends(known["q01"], known["q99"], known["min"], known["max"])
    if layout == "openpi":  # the others put a constant at 0 by themselves
        if {*_MOMENTS} <= known.keys():
            known["std"] = np.where(is_constant(known["mean"], known["std"], np.float32), 1, known["std"])
        if {*_TAILS} <= known.keys():
            centre, spread = (known["q01"] + known["q99"]) / 2, (known["q99"] - known["q01"]) / 2
            flat = is_constant(centre, spread, np.float32)
            known["q01"] = np.where(flat, centre - 1, known["q01"])
            known["q99"] = np.where(flat, centre + 1, known["q99"])
    return known


def _with_masks(stats: Mapping[str, Stats], masks: Mapping[str, Sequence[bool]], layout: str) -> dict[str, Stats]:
    if layout not in ("openvla", "octo"):
        raise ValueError(f"Only the openvla and octo layouts hold a mask, not {layout}.")
    masked = dict(stats)
    for key, mask in masks.items():
        if key not in stats:
            raise ValueError(f"The mask is for {key!r}, but the keys are {listing(list(stats))}.")
        flags, shape = np.asarray(mask), stats_shape(stats[key]) or (1,)
        if flags.shape != shape or flags.dtype != bool:
            raise ValueError(f"The mask of {key!r} needs True or False for each dimension, in the shape {shape}.")
        masked[key] = with_notes(stats[key], mask=flags.tolist())
    return masked


def _encode(stats: Mapping[str, Stats], layout: str, dataset: str | None) -> bytes:
    if layout == "demoreel":
        fields = {key: stats_to_json(entry, notes=True) for key, entry in stats.items()}
        is_version_1 = bool(stats) and all(entry.notes.get(V1_KEY) == key for key, entry in stats.items())
        for entry in fields.values() if is_version_1 else ():  # such a file is written back as it was
            del entry["notes"][V1_KEY]
            if not entry["notes"]:
                del entry["notes"]
        return _json({"format": _OWN_FORMAT, "version": 1 if is_version_1 else _OWN_VERSION, "fields": fields})
    arrays = {key: arrays_in_layout(key, entry, layout) for key, entry in stats.items()}
    if layout == "lerobot":
        return _json({key: _for_lerobot(entry, stats[key]) for key, entry in arrays.items()})
    if layout == "groot":
        return _json(arrays)
    if layout == "openpi":
        return _json({"norm_stats": arrays})
    if layout in ("openvla", "octo"):
        tree = _for_openvla(arrays, stats, _OCTO_NAMES if layout == "octo" else {})
        return _json(tree if dataset is None else {dataset: tree})
    arrays = {key: {**entry, "std": np.maximum(entry["std"], _LEAST_STD)} for key, entry in arrays.items()}
    if layout == "act":
        flat = {f"{key}_{name}": array for key, entry in arrays.items() for name, array in entry.items()}
        return _pickle({name: array.astype(np.float32) for name, array in flat.items()})
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|O", "fortran_order": False, "shape": ()})
    return header.getvalue() + _pickle(np.array(arrays, object))


def arrays_in_layout(key: str, stats: Stats, layout: str) -> dict[str, np.ndarray]:
    """Return the statistics of one key as another tool reads them."""
    needs, takes, *_ = _LAYOUTS[layout]
    known = _as_trained(stats, layout)
    if missing := [name for name in needs if name not in known]:
        raise ValueError(f"{layout} needs {listing(missing)} of {key!r}. Measure them with demoreel.stats.")
    arrays = {name: np.array(known[name], ndmin=1) for name in (*needs, *takes) if name in known}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError(f"A dimension of {key!r} has no finite statistics, which {layout} cannot use. Leave it out.")
    return arrays


def _for_lerobot(arrays: dict[str, np.ndarray], stats: Stats) -> dict[str, Any]:
    count = None if stats.count is None else int(stats.count.max(initial=0))
    if "frames" in stats.notes:
        arrays, count = {name: array.reshape(-1, 1, 1) for name, array in arrays.items()}, stats.notes["frames"]
    return arrays if count is None else {**arrays, "count": [count]}


def _for_openvla(arrays: _Arrays, stats: Mapping[str, Stats], names: Mapping[str, str]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, entry in arrays.items():
        tree[key] = {names.get(name, name): array for name, array in entry.items()}
        if "mask" in stats[key].notes:
            tree[key]["mask"] = stats[key].notes["mask"]
    notes = stats["action"].notes
    totals = {"num_transitions": notes.get("steps"), "num_trajectories": notes.get("episodes")}
    return tree | {name: total for name, total in totals.items() if total is not None}


def _json(tree: Mapping[str, Any]) -> bytes:
    return json.dumps(tree, indent=2, allow_nan=False, default=np.ndarray.tolist).encode() + b"\n"


def _pickle(value: object) -> bytes:
    """Pickle with the module name that NumPy 1 knows, since these tools run on it. Protocol 3 has names as lines."""
    return pickle.dumps(value, 3).replace(b"cnumpy._core.multiarray\n", b"cnumpy.core.multiarray\n")
