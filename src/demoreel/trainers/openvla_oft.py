"""Train OpenVLA-OFT on data in any format, with no TensorFlow on the way from the files to the model.

Its RLDS pipeline rewrites and normalizes actions, and resizes and augments frames. The stand-in does the same, once,
and hands each step to the trainer's own batch transform.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import IterableDataset, get_worker_info

from demoreel import presets
from demoreel.dataset.derived_columns import PerFrameColumn
from demoreel.dataset.editing import apply_edit
from demoreel.dataset.field import TASK, at_size
from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import DataError, listing
from demoreel.loading.loader import Loader
from demoreel.loading.ranks import cores_of_this_rank, distributed_rank
from demoreel.sampling.action_rewrites import FIELDS, rewrite_of, with_rewrites
from demoreel.sampling.mix import Mix
from demoreel.sampling.samples import Samples
from demoreel.tools.stats.compute import action_mask, side_by_side
from demoreel.tools.stats.compute import stats as measure
from demoreel.tools.stats.files import arrays_in_layout
from demoreel.trainers.matching import (
    chosen_in,
    key_of_role,
    match_cameras,
    require_asked_for,
    require_instruction,
    with_vectors,
)
from demoreel.trainers.sources import Data, open_entry, without_validation
from demoreel.trainers.versions import Trainer
from demoreel.transforms.arranging import DATASET_KEY
from demoreel.transforms.augment import ColorJitter, RandomCrop
from demoreel.transforms.base import Transform
from demoreel.transforms.schema import Batch

__all__ = ["RLDSDataset"]

OFT = Trainer("OpenVLA-OFT", ("213c5ff",), "git checkout 213c5ff && pip install -e ., in moojink/openvla-oft")
_MODES = {"normal": "mean_std", "bounds": "min_max", "bounds_q99": "quantile"}
_TEXT = "language_instruction"
_SAMPLES_AT_ONCE = 32


class RLDSDataset(IterableDataset):  # type: ignore[misc]
    """Stand in for `prismatic.vla.datasets.RLDSDataset`. Training data never ends, and each rank gets other samples.

    Args:
        data_root_dir: The folder in which each dataset lies under its name, in any format.
        data_mix: A dataset's name, or that of a mixture in OpenVLA-OFT's `OXE_NAMED_MIXTURES`.
        batch_transform: Turns a step into what the collator takes. It is OpenVLA-OFT's `RLDSBatchTransform`.
        resize_resolution: The (height, width) of frames.
        shuffle_buffer_size: The most samples in a pass of validation. Training shuffles all samples, with no buffer.
        train: With False, serve the datasets' validation splits, once and alike on every rank.
        image_aug: Whether frames are cropped and their colours changed at random, in training.
        datasets: For a name, what to take in its place: a path, a dataset, or a dict with a "path" and options.
        fields: For "image_primary", "image_wrist", "image_left_wrist", "image_right_wrist" or "proprio", the field
            that it is. A list has a field for each dataset of a mixture.
        seed: Decides the order and the augmentations. Give every rank the same one.
        pool: As in `Loader`: decode runs of frames into a pool of this size, which is faster on video.

    Attributes:
        dataset_statistics: For each dataset, what a checkpoint needs to turn the model's output into actions.

    Raises:
        DataError: If a dataset lacks something that the model reads, or does not fit its constants.
        ValueError: If `datasets` or `fields` names something that is not asked for.
        ImportError: If OpenVLA-OFT is not installed, or its interface differs.

    Examples:
        >>> dataset = RLDSDataset("datasets", "lift.hdf5", batch_transform, (224, 224))  # doctest: +SKIP
    """

    def __init__(
        self,
        data_root_dir: str | os.PathLike[str],
        data_mix: str,
        batch_transform: Callable[[dict[str, Any]], Any],
        resize_resolution: tuple[int, int],
        shuffle_buffer_size: int = 256_000,
        train: bool = True,
        image_aug: bool = False,
        *,
        datasets: Mapping[str, Data] | None = None,
        fields: Mapping[str, str | Sequence[str]] | None = None,
        seed: int = 0,
        pool: str | int | None = None,
    ) -> None:
        self.data_root_dir, self.data_mix, self.batch_transform = data_root_dir, data_mix, batch_transform
        datasets, fields = datasets or {}, fields or {}
        has_two_arms = "aloha" in data_mix or "image_left_wrist" in fields
        views = ["primary", *(["left_wrist", "right_wrist"] if has_two_arms else ["wrist"])]
        require_asked_for(fields, [*(f"image_{view}" for view in views), "proprio"])
        entries = _read_mixture(data_mix, data_root_dir, views)
        names = [entry.name for entry in entries]
        if unknown := [name for name in datasets if name not in names]:
            raise ValueError(f"datasets has {unknown[0]!r}, but {data_mix!r} is made of {listing(names)}.")
        opened = [open_entry(datasets.get(name, f"{os.fspath(data_root_dir)}/{name}")).data for name in names]

        # What the transform will not read is not decoded.
        views = views if getattr(batch_transform, "use_wrist_image", True) else views[:1]
        self._cameras, self._size = [f"image_{view}" for view in views], (resize_resolution[0], resize_resolution[1])
        self._members = [
            _Member(
                entry,
                data,
                chosen,
                self._cameras,
                getattr(batch_transform, "use_proprio", True),
                entry.name in datasets,
            )
            for entry, data, chosen in zip(entries, opened, chosen_in(opened, fields), strict=True)
        ]
        self.dataset_statistics = {member.name: member.statistics() for member in self._members}

        weights = np.array([entry.weight for entry in entries], np.float64)
        sizes = np.array([own["num_transitions"] for own in self.dataset_statistics.values()])
        shares = weights * sizes / (weights * sizes).sum()
        # As in the original, an epoch lasts until each dataset of weight 1 has been seen once.
        self.dataset_length = int((sizes / shares)[weights == (1 if 1 in weights else weights.max())].max())
        samples = [member.samples(self._size, train, image_aug) for member in self._members]
        length = max(sum(map(len, samples)), math.ceil(2 / shares.min()))
        # Shares would repeat some samples of a pass of validation, and skip others.
        self._mix = Mix(samples, shares.tolist() if train else None, length=length if train else None, by_position=True)
        self._train, self._most, self._seed, self._pool = train, shuffle_buffer_size, seed, pool
        self._rank = distributed_rank()  # a worker that is spawned has no process group to ask

    def __len__(self) -> int:
        return self.dataset_length

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        # Only the first rank reports validation, so it must see all of it.
        rank, ranks = (distributed_rank() or self._rank or (0, 1)) if self._train else (0, 1)
        loader = Loader(
            self._mix,
            _SAMPLES_AT_ONCE,
            seed=self._seed,
            pool=self._pool,
            rank=rank * workers + number,
            world_size=ranks * workers,
            threads=max(1, cores_of_this_rank() // workers),
        )
        with closing(self._steps(loader)) as steps:
            yield from map(self.batch_transform, islice(steps, None if self._train else self._most // workers))

    def _steps(self, loader: Loader) -> Any:
        while True:
            for batch in loader:
                for row in range(len(batch["action"])):
                    yield self._step(batch, row)
            if not self._train:
                return

    def _step(self, batch: Batch, row: int) -> dict[str, Any]:
        member = self._members[batch[DATASET_KEY][row]]
        observation = {
            # Where OpenVLA-OFT's own config says that a dataset has no such camera, its pipeline gives a black frame.
            name: batch[name][row] if name in member.seen else np.zeros((1, *self._size, 3), np.uint8)
            for name in self._cameras
        }
        if "proprio" in member.seen:
            observation["proprio"] = _as_rows(batch["proprio"][row])
        observation["timestep"] = batch["timestep"][row].astype(np.int32)
        observation["pad_mask_dict"] = {name: np.array([name in (*member.seen, "timestep")]) for name in observation}
        observation["pad_mask"] = batch["pad_mask"][row]
        return {
            "observation": observation,
            "task": {_TEXT: batch[_TEXT][row].encode()},
            "action": _as_rows(batch["action"][row]),
            "dataset_name": member.name.encode(),
        }


def _as_rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).astype(np.float32)


@dataclass(frozen=True)
class _Entry:
    """A dataset of a mixture. `config` has what OpenVLA-OFT knows of it, and is empty for a name that it lacks."""

    name: str
    weight: float
    config: Mapping[str, Any]


def _read_mixture(data_mix: str, root: str | os.PathLike[str], views: Sequence[str]) -> list[_Entry]:
    package = "prismatic.vla.datasets.rlds.oxe"
    oxe = OFT.load(package, "OXE_NAMED_MIXTURES", "get_oxe_dataset_kwargs_and_weights")
    OFT.require_parameters(oxe.get_oxe_dataset_kwargs_and_weights, "load_camera_views")
    known = OFT.load(f"{package}.configs", "OXE_DATASET_CONFIGS").OXE_DATASET_CONFIGS
    entries: dict[str, _Entry] = {}
    for name, weight in oxe.OXE_NAMED_MIXTURES.get(data_mix, [(data_mix, 1.0)]):
        configs: list[Mapping[str, Any]] = [{}]
        if name in known:  # the list is empty, with a warning, for an action that the model cannot learn
            configs, _ = oxe.get_oxe_dataset_kwargs_and_weights(root, [(name, weight)], load_camera_views=tuple(views))
        if configs and weight:
            entries.setdefault(name, _Entry(name, weight, configs[0]))
    if not entries:
        raise DataError(f"OpenVLA-OFT skips every dataset of {data_mix!r}. Its warnings say why.")
    return list(entries.values())


class _Member:
    """One dataset: its episodes, its fields under OpenVLA-OFT's names, and the statistics of its training episodes."""

    def __init__(
        self,
        entry: _Entry,
        data: View,
        chosen: Mapping[str, str],
        cameras: Sequence[str],
        with_proprio: bool,
        is_users: bool,
    ) -> None:
        self.name, config = entry.name, entry.config
        names = ("NUM_ACTIONS_CHUNK", "ACTION_DIM", "PROPRIO_DIM", "ACTION_PROPRIO_NORMALIZATION_TYPE")
        constants = OFT.load("prismatic.vla.constants", *names)
        self._chunk, self._mode = constants.NUM_ACTIONS_CHUNK, _MODES[constants.ACTION_PROPRIO_NORMALIZATION_TYPE.value]

        is_changed = bool(config) and not _changes_nothing(config["standardize_fn"])
        if (is_changed or not config) and rewrite_of(data, "openvla"):
            self._action = FIELDS["openvla"]
            data = with_vectors(with_rewrites(data, [self._action]), ["state"])
        elif is_changed and not is_users:
            raise DataError(
                f"OpenVLA-OFT changes {entry.name!r} with {config['standardize_fn'].__name__}, which is TensorFlow "
                f"code, and demoreel knows no such change for {data.path}. If its actions are already what the model "
                f"is to learn, pass datasets={{{entry.name!r}: PATH}}."
            )
        else:
            data = with_vectors(data)
            self._action = key_of_role(data, "action")
        self._training, self._validation = without_validation(data)
        self._proprio = _find_proprio(data, config, chosen) or ([key_of_role(data, "state")] if with_proprio else [])
        self.seen: dict[str, Any] = {**_find_cameras(data, config, cameras, chosen), _TEXT: TASK}
        _require_width(data, [self._action], "ACTION_DIM", constants.ACTION_DIM)
        if with_proprio:
            _require_width(data, self._proprio, "PROPRIO_DIM", constants.PROPRIO_DIM)
            self.seen["proprio"] = self._proprio

        found = measure(self._training, [self._action, *self._proprio])
        self._stats = {"action": found[self._action]}
        if self._proprio:
            self._stats["proprio"] = side_by_side([found[key] for key in self._proprio])
        self._mask = config.get("action_normalization_mask") or action_mask(self._training, [self._action], "openvla")

    def statistics(self) -> dict[str, Any]:
        found: dict[str, Any] = {name: arrays_in_layout(name, own, "openvla") for name, own in self._stats.items()}
        found["action"]["mask"] = np.array(self._mask)
        return found | {"num_transitions": int(self._training.lengths.sum()), "num_trajectories": len(self._training)}

    def samples(self, size: tuple[int, int], train: bool, augment: bool) -> Samples:
        data = self._training if train else self._validation
        if not len(data):
            raise DataError(f"{data.path} has no validation split. Train without --use_val_set.")
        require_instruction(data)
        labelled = data.select(lambda episode: bool(episode.task))  # the original skips the others
        cameras = [name for name in self.seen if name.startswith("image_")]
        changes: list[Transform] = []
        for name in cameras if train and augment else ():  # each camera draws for itself
            changes += [
                RandomCrop(name, scale=0.9),
                ColorJitter(name, brightness=0.2, contrast=0.2, saturation=0.2, hue=0.05),
            ]
        samples = presets.openvla_oft(
            apply_edit(labelled, _Lanczos(tuple(self.seen[name] for name in cameras), size)),
            self.seen,
            self._action,
            future_action_window_size=self._chunk - 1,
            absolute=[at for at, is_normalized in enumerate(self._mask) if not is_normalized],
            rewrite=False,  # that has been done
            normalize=self._mode,
            stats=self._stats,
            transforms=changes,
        )
        if not len(samples):
            raise DataError(f"No episode of {data.path} has the {self._chunk} steps of NUM_ACTIONS_CHUNK.")
        return samples


def _changes_nothing(standardize: Callable[[Any], Any]) -> bool:
    """Tell whether a dataset's transform hands back a trajectory without so much as looking into it."""
    with suppress(TypeError, AttributeError):
        return standardize(trajectory := object()) is trajectory
    return False


def _observation_key(data: View, name: str | None) -> str | None:
    """Find the field that RLDS calls `observation/<name>`, also in a conversion to LeRobot."""
    keys = (f"{group}{name}" for group in ("observation/", "observation.", "observation.images."))
    return next((key for key in keys if name and key in data.fields), None)


def _find_cameras(
    data: View, config: Mapping[str, Any], names: Sequence[str], chosen: Mapping[str, str]
) -> dict[str, str]:
    declared = {f"image_{view}": name for view, name in config.get("image_obs_keys", {}).items()}
    known = {view: key for view, name in declared.items() if (key := _observation_key(data, name))} | dict(chosen)
    return match_cameras(data, [name for name in names if name in known or declared.get(name, name)], known)


def _find_proprio(data: View, config: Mapping[str, Any], chosen: Mapping[str, str]) -> list[str]:
    """Take the fields that OpenVLA-OFT's config lists. If its transform makes those from the state, take the state."""
    if "proprio" in chosen:
        return [chosen["proprio"]]
    keys = [_observation_key(data, name) for name in config.get("state_obs_keys", ())]
    is_described = data.source.meaning.origins.get(("state", "")) == "user"
    return [key for key in keys if key] if keys and all(keys) and not is_described else list(data.roles.state)


def _require_width(data: View, keys: Sequence[str], constant: str, expected: int) -> None:
    if (width := sum(math.prod(data.fields[key].shape) for key in keys)) != expected:
        raise DataError(
            f"{listing(keys)} of {data.path} has {width} dimensions, but OpenVLA-OFT's {constant} is {expected}. "
            "Set your robot's constants in prismatic/vla/constants.py."
        )


@dataclass(frozen=True)
class _Lanczos:
    """The edit that resizes as OpenVLA-OFT does, also on the robot. A window's own resizing is a little softer."""

    keys: tuple[str, ...]
    size: tuple[int, int]

    def apply(self, data: View) -> Source:
        columns = dict(data.source.columns)
        for key in self.keys:
            column = data.source.column(key)
            if column.field.dtype != np.uint8 or column.field.shape[2:] != (3,):
                raise DataError(f"OpenVLA-OFT takes RGB frames of uint8, and {key!r} of {data.path} holds others.")
            if column.field.shape[:2] != self.size or column.sizes_vary:
                columns[key] = PerFrameColumn(column, at_size(column.field, self.size), self._resize)
                columns[key].sizes_vary = False
        return replace(data.source, columns=columns)

    def _resize(self, frame: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(frame).resize(self.size[::-1], Image.Resampling.LANCZOS))
