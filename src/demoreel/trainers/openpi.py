"""Train openpi on data in any format.

openpi repacks, normalizes, resizes and pads each sample itself. So the stand-in serves raw values under the keys that
the config reads, and leaves the rest to openpi's own code.
"""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import Any, SupportsIndex
from unittest.mock import patch

import numpy as np

from demoreel.dataset.field import TASK
from demoreel.dataset.view import View, locations_of
from demoreel.errors import DataError
from demoreel.sampling.batches import reader_of
from demoreel.sampling.mix import Mix
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.storage.locations import is_remote
from demoreel.storage.outputs import require_apart
from demoreel.tools.stats.files import save_stats
from demoreel.trainers.matching import (
    chosen_in,
    key_of_role,
    match_cameras,
    require_asked_for,
    require_instruction,
    with_vectors,
)
from demoreel.trainers.sources import Data, mix_of, open_entries, weights_of, without_validation
from demoreel.trainers.versions import Trainer
from demoreel.transforms.augment import Letterbox, size_within
from demoreel.transforms.statistics import measure

__all__ = ["create_data_loader"]

OPENPI = Trainer("openpi", ("15a9616",), "git checkout 15a9616 && uv sync, in Physical-Intelligence/openpi")
_STATES, _TEXTS = ("state", "observation.state"), ("prompt", "task")
_CAMERA = re.compile(r"image|cam|rgb")
_SAMPLES_AT_ONCE = 1024


def create_data_loader(
    config: Any,
    *,
    data: Data | Sequence[Data] | None = None,
    fields: Mapping[str, str | Sequence[str]] | None = None,
    **options: Any,
) -> Any:
    """Stand in for `openpi.training.data_loader.create_data_loader`, and write `norm_stats.json` if there is none.

    Args:
        config: openpi's `TrainConfig`.
        data: A path, a dataset, a dict with a "path" and options such as "weight", or a list of those to mix. With
            none, it is what the config's `repo_id` names.
        fields: For a key that the config reads, the field that it is. In a mix, a list may have one for each dataset.
        **options: Those of openpi's own function, such as `sharding`, `shuffle` and `framework`.

    Returns:
        openpi's own loader, which yields an `Observation` and the actions.

    Raises:
        DataError: If a dataset lacks something that the config reads.
        ValueError: If the statistics would not be saved inside a checkpoint.
        ImportError: If openpi is not installed, or its interface differs.

    Examples:
        >>> loader = create_data_loader(config, data=["monday", "tuesday"], shuffle=True)  # doctest: +SKIP
    """
    loading = OPENPI.load(
        "openpi.training.data_loader", "create_data_loader", "create_torch_dataset", "transform_dataset"
    )
    OPENPI.require_parameters(loading.create_torch_dataset, "data_config", "action_horizon")
    OPENPI.require_parameters(loading.transform_dataset, "dataset", "data_config", "skip_norm_stats")
    _require_plain_asset_id(config.data)
    data_config = config.data.create(config.assets_dirs, config.model)
    if data_config.repo_id == "fake" or data_config.rlds_data_dir is not None:
        if data is not None:
            raise ValueError(
                f"The config {config.name!r} has a loader of its own. Use one that reads a LeRobotDataset."
            )
        return loading.create_data_loader(config, **options)

    entries = open_entries(_locate(data_config.repo_id) if data is None else data)
    datasets = [with_vectors(without_validation(entry.data)[0]) for entry in entries]
    keys = [
        _find_keys(one, data_config, own) for one, own in zip(datasets, chosen_in(datasets, fields or {}), strict=True)
    ]
    require_asked_for(fields or {}, list(keys[0]))
    make = partial(_Steps, datasets, keys, data_config, config.model.action_horizon)
    steps = make(weights_of(entries))
    # Statistics that are to come from elsewhere, such as a base checkpoint, are not replaced by others.
    if data_config.norm_stats is None and not (options.get("skip_norm_stats") or config.data.assets.assets_dir):
        folder = Path(config.assets_dirs) / data_config.asset_id
        require_apart([place for one in datasets for place in locations_of(one)], folder / "norm_stats.json")
        _write_norm_stats(make(with_frames=False), steps[0], data_config, folder)
        norm_stats = OPENPI.load("openpi.shared.normalize", "load").load(folder)
        data_config = dataclasses.replace(data_config, norm_stats=norm_stats)

    transform_dataset, used = loading.transform_dataset, []

    def in_batches(dataset: _Steps, *arguments: Any, **keywords: Any) -> _Transformed:
        used.append(dataset)
        return _Transformed(dataset, transform_dataset(_Itself(), *arguments, **keywords))

    with patch.multiple(loading, create_torch_dataset=lambda *_, **__: steps, transform_dataset=in_batches):
        loader = loading.create_data_loader(dataclasses.replace(config, data=_Created(data_config)), **options)
    if used != [steps]:
        OPENPI.refuse("its loader does not pass what create_torch_dataset gives to transform_dataset")
    return loader


def _require_plain_asset_id(factory: Any) -> None:
    """openpi joins this name to a checkpoint's folder, so a path would lead out of it, even into the dataset."""
    name = factory.assets.asset_id or factory.repo_id
    if isinstance(name, str) and (is_remote(name) or PurePath(name).is_absolute() or ".." in PurePath(name).parts):
        raise ValueError(
            "openpi keeps a checkpoint's statistics under the dataset's name, which cannot be an absolute path, an "
            "address or one with '..'. Give them a name of their own: --data.assets.asset-id=NAME"
        )


def _locate(repo_id: str) -> str:
    """Find a path, or else a dataset of the Hub: where LeRobot has downloaded it, or where it lies."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo_id) or Path(repo_id).exists():
        return repo_id
    cache = Path(os.environ.get("HF_HOME", "~/.cache/huggingface"), "lerobot")
    downloaded = Path(os.environ.get("HF_LEROBOT_HOME", cache), repo_id).expanduser()
    if downloaded.exists():
        return os.fspath(downloaded)
    return repo_id if Path(repo_id).parent.is_dir() else f"hf://datasets/{repo_id}"


def _find_keys(data: View, data_config: Any, chosen: Mapping[str, str]) -> dict[str, str]:
    """Return the dataset's field for each key that the config reads."""
    first: Any = next(iter(data_config.repack_transforms.inputs), None)
    if hasattr(first, "structure"):
        names = list(_leaves(first.structure))
    else:  # nothing says what the transforms read, so they get what a LeRobotDataset would have
        names = [key for key, field in data.fields.items() if field.kind == "numeric"]
        names += [*data.roles.cameras, *chosen, *(["observation.state"] if data.roles.state else [])]
    chunked = list(data_config.action_sequence_keys)
    names = list(dict.fromkeys([*names, *chunked, *(["prompt"] if data_config.prompt_from_task else [])]))

    keys, origins = dict(chosen), data.source.meaning.origins
    for name in [name for name in names if name not in keys]:
        role = "action" if chunked == [name] else "state" if name in _STATES else ""
        is_own = name in data.fields and not (name == "prompt" and data_config.prompt_from_task)
        # A LeRobot dataset means by a key what the config does. Elsewhere, a "state" may be the simulator's.
        is_meant = data.source.recorded_formats == {"lerobot"} and origins.get((role, "")) != "user"
        if is_own and (not role or is_meant or not getattr(data.roles, role)):
            keys[name] = name
        elif role:
            keys[name] = key_of_role(data, role)
        elif name in _TEXTS:
            require_instruction(data)
            keys[name] = TASK
        elif not _CAMERA.search(name):
            raise DataError(f"The config reads {name!r}, which {data.path} lacks. Give fields={{{name!r}: KEY}}.")
    cameras = [name for name in names if name not in keys or data.fields[keys[name]].is_picture]
    keys |= match_cameras(data, cameras, keys)
    return {name: keys[name] for name in names}


def _leaves(tree: Any) -> Iterator[str]:
    if isinstance(tree, str):
        yield tree
    else:
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _leaves(branch)


class _Steps:
    """The items of a LeRobotDataset, as NumPy arrays. Frames are channels-first as there, but stay bytes."""

    def __init__(
        self,
        datasets: Sequence[View],
        keys: Sequence[Mapping[str, str]],
        data_config: Any,
        horizon: int,
        weights: Sequence[float] | None = None,
        with_frames: bool = True,
    ) -> None:
        first = {name: datasets[0].fields[key] for name, key in keys[0].items()}
        self._cameras = [name for name, field in first.items() if field.is_picture]
        shared = [name for name in first if all(name in own for own in keys)]
        if lacking := [name for name in self._cameras if name not in shared]:
            raise DataError(
                f"Not every dataset has the camera {lacking[0]!r}. Give fields={{{lacking[0]!r}: [KEY, ...]}}."
            )
        self._names = [name for name in shared if with_frames or name not in self._cameras]
        # openpi normalizes along the last axis, which a lone number lacks.
        vectors = [*_STATES, *(data_config.action_sequence_keys if len(data_config.action_sequence_keys) == 1 else ())]
        self._lone = [name for name in vectors if name in first and not first[name].shape]
        pairs = list(zip(datasets, keys, strict=True))
        size = None
        if any(data.fields[own[name]].shape != first[name].shape for data, own in pairs for name in self._cameras):
            size = _model_size(data_config)  # a batch needs one size, and at this one openpi's resizing does nothing
        samples = []
        for data, own in pairs:
            seen = {name: own[name] for name in self._names}
            chunked = {name: seen.pop(name) for name in data_config.action_sequence_keys}
            samples.append(_raw_samples(data, seen, chunked, horizon, size))
        self.dataset = _mix_of_one_robot(samples, weights)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        return self.__getitems__([index.__index__()])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        batch = self.dataset.take(indices)
        columns = [self._as_lerobot(name, batch[name]) for name in self._names]
        return [dict(zip(self._names, values, strict=True)) for values in zip(*columns, strict=True)]

    def _as_lerobot(self, name: str, values: Any) -> Any:
        if isinstance(values, list):
            return values
        if name in self._cameras:
            return np.moveaxis(values.reshape(*values.shape[:3], -1), 3, 1)
        values = values[..., None] if name in self._lone else values
        return values.astype(np.float32) if values.dtype.kind == "f" else values


def _raw_samples(
    data: View, seen: Mapping[str, str], chunked: Mapping[str, str], horizon: int, size: tuple[int, int] | None
) -> Samples:
    """Make the raw samples of `presets.openpi`, but under the config's names, and with any number of actions."""
    windows = {name: Window(key, range(horizon), dtype=np.float32) for name, key in chunked.items()}
    boxes = []
    for name, key in seen.items():
        if size and data.fields[key].is_picture:
            windows[name] = Window(key, size=size_within(data.fields[key].shape, size))
            boxes.append(Letterbox(name, size))
        else:
            windows[name] = Window(key)
    return Samples(data, windows, boxes)


def _model_size(data_config: Any) -> tuple[int, int] | None:
    resize = OPENPI.load("openpi.transforms", "ResizeImages").ResizeImages
    return next(
        ((one.height, one.width) for one in data_config.model_transforms.inputs if isinstance(one, resize)), None
    )


def _mix_of_one_robot(samples: list[Samples], weights: Sequence[float] | None) -> Samples | Mix:
    """A config has one set of transforms and statistics, and reads no mask of the columns that a dataset lacks."""
    if not isinstance(mix := mix_of(samples, weights), Mix):
        return mix
    if widened := [key for key, spec in reader_of(mix).members[0].recipe.schema.items() if spec.has_filler_mask]:
        raise DataError(
            f"The datasets differ in the dimensions of {widened[0]!r}, and an openpi config "
            "is for one robot. If they mean the same, say so with data.describe(names=..., dimensions=...)."
        )
    return mix


def _write_norm_stats(steps: _Steps, example: dict[str, Any], data_config: Any, folder: Path) -> None:
    """Measure what reaches openpi's `Normalize`. No frame is decoded: every step is given those of one example."""
    inputs = [*data_config.repack_transforms.inputs, *data_config.data_transforms.inputs]
    transform = OPENPI.load("openpi.transforms", "compose").compose(inputs)

    def blocks() -> Iterator[np.ndarray]:
        """Yield the actions. The states come out of the same transforms, and are few enough to keep."""
        states.clear()
        for start in range(0, len(steps), _SAMPLES_AT_ONCE):
            items = steps.__getitems__(range(start, min(start + _SAMPLES_AT_ONCE, len(steps))))
            rows = [(done["state"], done["actions"]) for done in (transform(example | item) for item in items)]
            state, actions = (np.array(values) for values in zip(*rows, strict=True))
            states.append(state.reshape(-1, state.shape[-1]))
            yield actions.reshape(-1, actions.shape[-1])

    states: list[np.ndarray] = []
    actions = measure(blocks, next(blocks()).shape[1:])
    state = measure(lambda: iter(states), states[0].shape[1:])
    save_stats({"state": state, "actions": actions}, folder / "norm_stats.json", "openpi", overwrite=True)


class _Itself:
    """A dataset whose item is its index. Wrapped in openpi's transforms, it applies them to any item."""

    def __getitem__(self, item: Any) -> Any:
        return item


@dataclasses.dataclass(frozen=True)
class _Transformed:
    """What openpi's `TransformedDataset` gives, but a whole batch is read at once."""

    dataset: _Steps
    transformed: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: SupportsIndex) -> Any:
        return self.transformed[self.dataset[index]]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return [self.transformed[item] for item in self.dataset.__getitems__(indices)]


@dataclasses.dataclass(frozen=True)
class _Created:
    """A `DataConfigFactory` that gives a config which is already made."""

    data_config: Any

    def create(self, *_: Any) -> Any:
        return self.data_config
