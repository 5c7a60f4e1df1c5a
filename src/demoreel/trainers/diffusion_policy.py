"""Stand-ins for the datasets of Diffusion Policy, each chosen by the Hydra override `task.dataset._target_`.

Four have the names, arguments and normalizers of its own. `ImageDataset` and `LowdimDataset` are for other tasks. In
each, the path may also be a dataset, a dict with a "path" and options, or a list of those.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, SupportsIndex

import numpy as np

from demoreel import presets
from demoreel.dataset.view import View, checked_position
from demoreel.errors import DataError, listing
from demoreel.sampling.mix import Mix
from demoreel.sampling.samples import Samples
from demoreel.trainers.items import Item, as_items, map_leaves
from demoreel.trainers.matching import Wanted, arrange
from demoreel.trainers.sources import (
    each_step,
    is_one_hdf5_file,
    mix_of,
    open_entries,
    plain,
    weights_of,
    without_validation,
)
from demoreel.trainers.versions import Trainer
from demoreel.transforms.actions import Rotation
from demoreel.transforms.base import require_choice
from demoreel.transforms.schema import Batch

__all__ = [
    "ImageDataset",
    "LowdimDataset",
    "PushTImageDataset",
    "PushTLowdimDataset",
    "RobomimicReplayImageDataset",
    "RobomimicReplayLowdimDataset",
]

DIFFUSION_POLICY = Trainer(
    "Diffusion Policy",
    run_with=("5ba07ac",),
    install="git clone https://github.com/real-stanford/diffusion_policy, and run its train.py from there",
)
_ROBOMIMIC_KEYS = ("object", "robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
_ARM_WIDTH = 7  # a position, a rotation vector and a gripper
_ACTION = Wanted("action", ["actions"])


class _Dataset:
    """What all the stand-ins share. Samples are never normalized, since the policy applies `get_normalizer()`."""

    _is_lowdim: ClassVar[bool] = False
    # The original fits its normalizer to all episodes, and validates on those that max_train_episodes leaves out.
    _is_as_original: ClassVar[bool] = True
    _ignores_filter_keys: ClassVar[bool] = False

    def __new__(cls, *_: Any, **__: Any) -> Any:
        """A workspace insists on an instance of the trainer's own base class, which is imported only here."""
        return object.__new__(_with_trainers_base(cls))  # type: ignore[arg-type]  # mypy doubts a class's hash

    def __reduce__(self) -> tuple[Any, ...]:
        return _Dataset.__new__, (type(self).__bases__[0],), vars(self)

    def _set_up(
        self,
        path: Any,
        wanted: Mapping[str, Wanted],
        window: tuple[int, int, int],
        split: tuple[int, float, int | None],
        *,
        n_obs_steps: int | None = None,
        latency: int = 0,
        abs_action: bool = False,
    ) -> None:
        """`window` is horizon, pad_before and pad_after. `split` is seed, val_ratio and max_train_episodes."""
        entries = open_entries(path, ["size"])
        self._keys = [name for name in wanted if name != "action"]
        self._window, self._n_obs_steps, self._latency = window, n_obs_steps, latency
        views = arrange(entries, wanted)
        self._fields = dict(views[0].fields)
        self._cameras = [key for key in self._keys if self._fields[key].is_picture]
        if self._is_lowdim and self._cameras:
            raise DataError(f"{self._cameras[0]!r} of {views[0].path} holds frames, so it needs an image task.")
        self._rotations = _rotations_of(views[0]) if abs_action else []
        training, self._validation, self._fitted_to = zip(*(self._divide(data, *split) for data in views), strict=True)
        self._samples = self._samples_of(training, weights_of(entries))
        if not len(self):
            raise DataError(f"No episode of {views[0].path} is long enough for a horizon of {window[0]} steps.")

    def _divide(self, data: View, seed: int, val_ratio: float, most: int | None) -> tuple[View, View, View]:
        """Choose the episodes of training, of validation and of the normalizer.

        A dataset's own split comes before the trainer's draw, and the normalizer never sees it.
        """
        sampler = DIFFUSION_POLICY.load("diffusion_policy.common.sampler", "get_val_mask", "downsample_mask")
        is_ignored = self._ignores_filter_keys and is_one_hdf5_file(data)
        data, held_out = (data, data[:0]) if is_ignored else without_validation(data)
        is_drawn = sampler.get_val_mask(len(data), 0 if len(held_out) else val_ratio, seed)
        is_trained = sampler.downsample_mask(~is_drawn, most, seed)
        drawn = data.select(np.flatnonzero(~is_trained if self._is_as_original else is_drawn))
        trained = data.select(np.flatnonzero(is_trained))
        return trained, held_out if len(held_out) else drawn, data if self._is_as_original else trained

    def _samples_of(self, views: Sequence[View], weights: Sequence[float] | None = None) -> Samples | Mix:
        horizon, before, after = self._window
        each = [
            presets.diffusion_policy(
                data,
                self._keys,
                "action",
                horizon=horizon + self._latency,
                pad_before=before,
                pad_after=after,
                n_obs_steps=self._n_obs_steps,
                normalize=None,
                transforms=self._rotations,
            )
            for data in views
        ]
        return mix_of(each, weights, by_position=True)  # `arrange` has lined them up

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        return map_leaves(lambda values: values[0], self._take([checked_position(index, len(self), "sample")]))

    def __getitems__(self, indices: list[int]) -> Sequence[Item | dict[str, Any]]:
        if type(self).__getitem__ is not _Dataset.__getitem__:  # a subclass's must not be skipped
            return [self[index] for index in indices]
        return as_items(self._take(indices), len(indices))

    def _take(self, indices: list[int]) -> Batch:
        import torch

        batch = self._samples.take(indices)
        seen = self._observations({key: batch[key] for key in self._keys if key not in self._cameras}, 2)
        for key in self._cameras:  # ToFloat multiplies, which differs from the original's division in the last bit
            planes = np.ascontiguousarray(np.moveaxis(batch[key], -1, 2))
            seen[key] = np.divide(planes, 255, dtype=np.float32)
        tree = {"obs": seen["obs"] if self._is_lowdim else seen, "action": batch["action"][:, self._latency :]}
        return map_leaves(lambda values: torch.from_numpy(np.ascontiguousarray(values)), tree)

    def _observations(self, numbers: Batch, leading: int) -> Batch:
        """Make what the policy sees of the fields of numbers, whose first so many axes count samples and steps."""
        if not self._is_lowdim:
            return numbers
        flat = [own.reshape(*own.shape[:leading], math.prod(own.shape[leading:])) for own in numbers.values()]
        return {"obs": np.concatenate(flat, axis=-1)}

    def _every_step(self) -> Batch:
        """Return the action and the observations that are numbers, at each step that the normalizer is fitted to."""
        keys = [key for key in self._keys if key not in self._cameras]
        blocks = [one for data in self._fitted_to for one in each_step(data, [*keys, "action"], self._rotations)]
        values = {key: np.concatenate([block[key] for block in blocks]) for key in [*keys, "action"]}
        for key, own in values.items():
            if not np.isfinite(own).all():
                paths = listing([data.path for data in self._fitted_to])
                raise DataError(f"{key!r} of {paths} is not finite at some steps. Find them with: demoreel check")
        return {"action": values.pop("action"), **self._observations(values, 1)}

    def get_validation_dataset(self) -> Any:
        """Return the samples of the held-out episodes, of which there may be none."""
        other = copy.copy(self)
        other._samples = self._samples_of(self._validation)
        return other

    def get_all_actions(self) -> Any:
        """Return the actions that the normalizer is fitted to, as a tensor [N, D]."""
        import torch

        return torch.from_numpy(self._every_step()["action"])

    def get_normalizer(self, **options: Any) -> Any:
        """Fit the trainer's `LinearNormalizer`. No frame is read, since colours always go from [0, 1] to [-1, 1]."""
        module = DIFFUSION_POLICY.load("diffusion_policy.model.common.normalizer", "LinearNormalizer.fit")
        self._fit(normalizer := module.LinearNormalizer(), self._every_step(), options)
        for key in self._cameras:
            normalizer[key] = _normalize_util("get_image_range_normalizer")()
        return normalizer

    def _fit(self, normalizer: Any, values: Batch, options: Mapping[str, Any]) -> None:
        normalizer.fit(values, **options)

    def _require_shapes(self, shape_meta: Mapping[str, Any]) -> None:
        """The policy was built from `shape_meta`, so the samples must have its shapes."""
        action = (self._fields["action"].shape[0] + 3 * len(self._rotations),)
        for key, declared in {**shape_meta["obs"], "action": shape_meta["action"]}.items():
            field, shape, kind = self._fields[key], tuple(declared["shape"]), declared.get("type", "low_dim")
            own = action if key == "action" else (field.shape[2], *field.shape[:2]) if field.is_picture else field.shape
            own_kind = "rgb" if field.kind == "image" else field.kind if field.is_picture else "low_dim"
            if (own_kind, own) != (kind, shape):
                raise DataError(
                    f"shape_meta says that {key!r} is {kind} {list(shape)}, but in {self._fitted_to[0].path} it is "
                    f"{own_kind} {list(own)}."
                )


class ImageDataset(_Dataset):
    """The dataset of an image task of your own. Vectors are scaled to [-1, 1] by their range in training.

    Args:
        shape_meta: The task's. Its observations are fields, or "state" and "image" for the state and the only camera.
            Frames are resized to their shapes.
        dataset_path: A path, a dataset, a dict with a "path" and options, or a list of those.
        horizon: How many consecutive steps a sample holds.
        pad_before: How many of them may lie before an episode's start.
        pad_after: How many of them may lie past its end.
        n_obs_steps: Read the observations of only the first so many steps. With none, of all.
        n_latency_steps: The actions begin so many steps after the observations.
        seed: Decides which episodes are drawn.
        val_ratio: The share of each dataset's episodes to validate on, unless it has a validation split.
        max_train_episodes: Train on at most so many episodes of each dataset.

    Raises:
        DataError: If a dataset lacks an observation, or its shape differs from that in `shape_meta`.
        ImportError: If Diffusion Policy is not installed, or its interface differs.
    """

    _is_as_original = False

    def __init__(
        self,
        shape_meta: Mapping[str, Any],
        dataset_path: Any,
        horizon: int = 1,
        pad_before: int = 0,
        pad_after: int = 0,
        n_obs_steps: int | None = None,
        n_latency_steps: int = 0,
        seed: int = 42,
        val_ratio: float = 0.0,
        max_train_episodes: int | None = None,
    ) -> None:
        window, split = (horizon, pad_before, pad_after), (seed, val_ratio, max_train_episodes)
        wanted = _wanted_by(shape_meta)
        self._set_up(dataset_path, wanted, window, split, n_obs_steps=n_obs_steps, latency=n_latency_steps)
        self._require_shapes(shape_meta)


class LowdimDataset(_Dataset):
    """The dataset of a low-dimensional task of your own, which is scaled as `ImageDataset` is.

    Args:
        dataset_path: A path, a dataset, a dict with a "path" and options, or a list of those.
        horizon: How many consecutive steps a sample holds.
        pad_before: How many of them may lie before an episode's start.
        pad_after: How many of them may lie past its end.
        obs_keys: The fields that are joined into the observation. "state" is the dataset's state.
        seed: Decides which episodes are drawn.
        val_ratio: The share of each dataset's episodes to validate on, unless it has a validation split.
        max_train_episodes: Train on at most so many episodes of each dataset.

    Raises:
        DataError: If a dataset lacks an observation.
        ImportError: If Diffusion Policy is not installed, or its interface differs.
    """

    _is_lowdim, _is_as_original = True, False

    def __init__(
        self,
        dataset_path: Any,
        horizon: int = 1,
        pad_before: int = 0,
        pad_after: int = 0,
        obs_keys: Sequence[str] = ("state",),
        seed: int = 42,
        val_ratio: float = 0.0,
        max_train_episodes: int | None = None,
    ) -> None:
        window, split = (horizon, pad_before, pad_after), (seed, val_ratio, max_train_episodes)
        self._set_up(dataset_path, _wanted_vectors(obs_keys), window, split)


class _PushT(_Dataset):
    """Of Push-T's state, a policy sees only the first two dimensions, which are the pusher's position."""

    def _observations(self, numbers: Batch, leading: int) -> Batch:
        return super()._observations({**numbers, "agent_pos": numbers["agent_pos"][..., :2]}, leading)


class PushTImageDataset(_PushT):
    """Stands in for Diffusion Policy's class of this name, and takes its arguments."""

    def __init__(
        self,
        zarr_path: Any,
        horizon: int = 1,
        pad_before: int = 0,
        pad_after: int = 0,
        seed: int = 42,
        val_ratio: float = 0.0,
        max_train_episodes: int | None = None,
    ) -> None:
        wanted = {"image": Wanted("observation", ["img", "image"]), "agent_pos": Wanted("observation", ["state"])}
        window, split = (horizon, pad_before, pad_after), (seed, val_ratio, max_train_episodes)
        self._set_up(zarr_path, {**wanted, "action": Wanted("action", ["action"])}, window, split)


class PushTLowdimDataset(_PushT):
    """Stands in for Diffusion Policy's class of this name, and takes its arguments."""

    _is_lowdim = True

    def __init__(
        self,
        zarr_path: Any,
        horizon: int = 1,
        pad_before: int = 0,
        pad_after: int = 0,
        obs_key: str = "keypoint",
        state_key: str = "state",
        action_key: str = "action",
        seed: int = 42,
        val_ratio: float = 0.0,
        max_train_episodes: int | None = None,
    ) -> None:
        wanted = {"keypoint": Wanted("observation", [obs_key]), "agent_pos": Wanted("observation", [state_key])}
        window, split = (horizon, pad_before, pad_after), (seed, val_ratio, max_train_episodes)
        self._set_up(zarr_path, {**wanted, "action": Wanted("action", [action_key])}, window, split)


class _RobomimicReplay(_Dataset):
    """robosuite's actions lie within [-1, 1] already, unless they are absolute poses."""

    _ignores_filter_keys = True
    _is_legacy: bool

    def _fit(self, normalizer: Any, values: Batch, options: Mapping[str, Any]) -> None:
        for key, own in values.items():
            found = _normalize_util("array_to_stats")(own)
            if key == "action" and not self._rotations:
                self._require_unit_actions(own)
            if (key == "obs" and self._is_lowdim) or (key == "action" and self._rotations and self._is_legacy):
                normalizer[key] = _by_largest_value(found)
            else:
                normalizer[key] = _normalize_util(self._normalizer_name(key))(found)

    def _normalizer_name(self, key: str) -> str:
        if key == "action" and self._rotations:
            return f"robomimic_abs_action_only{'_dual_arm' if self._rotations[1:] else ''}_normalizer_from_stat"
        return f"get_{'identity' if key == 'action' or key.endswith('quat') else 'range'}_normalizer_from_stat"

    def _require_unit_actions(self, actions: np.ndarray) -> None:
        """Data that the original reads is left to it. With any other, the class is more likely a wrong choice."""
        for data in self._fitted_to:
            if not is_one_hdf5_file(data) and (largest := abs(actions).max()) > 1.001:
                raise DataError(
                    f"The actions of {data.path} reach {largest:g}. This class leaves them unscaled, and the policy "
                    f"gives only values within [-1, 1]. Use {'Lowdim' if self._is_lowdim else 'Image'}Dataset."
                )


class RobomimicReplayImageDataset(_RobomimicReplay):
    """Stands in for Diffusion Policy's class of this name, and takes its arguments. `use_cache` has no effect."""

    def __init__(
        self,
        shape_meta: Mapping[str, Any],
        dataset_path: Any,
        horizon: int = 1,
        pad_before: int = 0,
        pad_after: int = 0,
        n_obs_steps: int | None = None,
        abs_action: bool = False,
        rotation_rep: str = "rotation_6d",
        use_legacy_normalizer: bool = False,
        use_cache: bool = False,
        seed: int = 42,
        val_ratio: float = 0.0,
    ) -> None:
        if abs_action:
            require_choice("rotation_rep", rotation_rep, ("rotation_6d",))
        self._is_legacy = use_legacy_normalizer
        window, split = (horizon, pad_before, pad_after), (seed, val_ratio, None)
        wanted = _wanted_by(shape_meta)
        self._set_up(dataset_path, wanted, window, split, n_obs_steps=n_obs_steps, abs_action=abs_action)
        self._require_shapes(shape_meta)


class RobomimicReplayLowdimDataset(_RobomimicReplay):
    """Stands in for Diffusion Policy's class of this name, and takes its arguments."""

    _is_lowdim = True

    def __init__(
        self,
        dataset_path: Any,
        horizon: int = 1,
        pad_before: int = 0,
        pad_after: int = 0,
        obs_keys: Sequence[str] = _ROBOMIMIC_KEYS,
        abs_action: bool = False,
        rotation_rep: str = "rotation_6d",
        use_legacy_normalizer: bool = False,
        seed: int = 42,
        val_ratio: float = 0.0,
        max_train_episodes: int | None = None,
    ) -> None:
        if abs_action:
            require_choice("rotation_rep", rotation_rep, ("rotation_6d",))
        self._is_legacy = use_legacy_normalizer
        window, split = (horizon, pad_before, pad_after), (seed, val_ratio, max_train_episodes)
        self._set_up(dataset_path, _wanted_vectors(obs_keys), window, split, abs_action=abs_action)


@cache
def _with_trainers_base(own: type[_Dataset]) -> type:
    name = "BaseLowdimDataset" if own._is_lowdim else "BaseImageDataset"
    base = getattr(DIFFUSION_POLICY.load("diffusion_policy.dataset.base_dataset", f"{name}.get_normalizer"), name)
    return type(own.__name__, (own,) if issubclass(own, base) else (own, base), {"__module__": own.__module__})


def _normalize_util(name: str) -> Any:
    return getattr(DIFFUSION_POLICY.load("diffusion_policy.common.normalize_util", name), name)


def _by_largest_value(found: Mapping[str, np.ndarray]) -> Any:
    """Make a normalizer that divides every dimension by the one largest magnitude among them all."""
    member = "SingleFieldLinearNormalizer.create_manual"
    single = DIFFUSION_POLICY.load("diffusion_policy.model.common.normalizer", member).SingleFieldLinearNormalizer
    ones = np.ones_like(found["max"])
    return single.create_manual(ones / abs(np.stack([found["min"], found["max"]])).max(), 0 * ones, found)


def _wanted_by(shape_meta: Mapping[str, Any]) -> dict[str, Wanted]:
    wanted = {}
    for key, declared in plain(shape_meta)["obs"].items():
        if "." in key or key == "action":  # torch allows no dot in the name of a module or a parameter
            raise ValueError(f"An observation cannot be named {key!r}. Use the last part of its key, or rename it.")
        size = tuple(declared["shape"][1:]) if declared.get("type") == "rgb" else None
        wanted[key] = Wanted("observation", [key], size)
    return {**wanted, "action": _ACTION}


def _wanted_vectors(keys: Sequence[str]) -> dict[str, Wanted]:
    if isinstance(keys, str) or not keys:
        raise ValueError(f"obs_keys is a list of at least one field, not {keys!r}.")
    return {**{f"obs/{key}": Wanted("observation", [key]) for key in keys}, "action": _ACTION}


def _rotations_of(data: View) -> list[Rotation]:
    """Turn each arm's rotation vector to 6D. The second arm comes first, so that the places of the other hold."""
    field = data.fields["action"]
    starts = [_ARM_WIDTH + 3, 3] if field.shape == (2 * _ARM_WIDTH,) else [3]
    if field.dimensions and field.dimensions[0].motion == "delta":
        raise DataError(
            f"The actions of {data.path} are deltas, and abs_action is for poses. Choose a task without it."
        )
    return [Rotation("action", "rotvec", "6d", range(start, start + 3)) for start in starts]
