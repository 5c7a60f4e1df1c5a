"""Train NVIDIA's Isaac GR00T on data in any format.

GR00T's processor makes actions relative, normalizes, crops and augments. So the stand-in serves raw steps and their
statistics, in the shards that GR00T's own code plans and mixes.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from demoreel import presets
from demoreel.dataset.field import TASK
from demoreel.dataset.guesses import words_of
from demoreel.dataset.view import View
from demoreel.errors import DataError, listing
from demoreel.sampling.batches import reader_of
from demoreel.sampling.samples import ReaderOutput
from demoreel.storage.decoding import Object, blaming, get_entry
from demoreel.storage.documents import read_json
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
from demoreel.transforms.actions import Relative
from demoreel.transforms.statistics import Stats

__all__ = ["DatasetFactory"]

GROOT = Trainer("GR00T", ("N1.7 (49d40d2)",), "git checkout 49d40d2 && uv sync, in NVIDIA/Isaac-GR00T")
_VECTORS = ("state", "action")
_ROTATIONS = {"xyz+rot6d": "6d", "xyz+rotvec": "rotvec"}
_SAMPLES_AT_ONCE = 64  # of a shard's thousand, whose frames would take gigabytes before the processor shrinks them
Choice = str | Sequence[str] | range


class DatasetFactory:
    """Stand in for `gr00t.data.dataset.factory.DatasetFactory`. The config's paths may name data in any format.

    Args:
        config: GR00T's `Config`.
        datasets: For a path in the config, what to take in its place: a path, a dataset, or a dict with a "path"
            and options.
        fields: For a key of the modality config, such as "video.front" or "state.gripper", the field that it is. A
            `range` is those dimensions of the dataset's state or action. A list has a field for each dataset of a mix.

    Examples:
        >>> factory = DatasetFactory(config, fields={"video.front": "obs/agentview_image"})  # doctest: +SKIP
        >>> training, _ = factory.build(processor)  # doctest: +SKIP
    """

    def __init__(
        self, config: Any, *, datasets: Mapping[str, Data] | None = None, fields: Mapping[str, Choice] | None = None
    ) -> None:
        self.config = config
        self._datasets, self._fields = dict(datasets or {}), dict(fields or {})

    def build(self, processor: Any) -> tuple[Any, Any]:
        """Make the training data, and give the processor its statistics. Nothing is written into a dataset.

        Args:
            processor: The model's processor.

        Returns:
            GR00T's own `ShardedMixtureDataset`, and None in the place of validation data, as GR00T's factory does.

        Raises:
            DataError: If a dataset lacks something that the modality config names.
            ValueError: If `datasets` or `fields` names something that the config does not.
            ImportError: If GR00T is not installed, or its interface differs.
        """
        replaced = ("ShardedSingleStepDataset", "generate_stats", "generate_rel_stats")
        factory = GROOT.load("gr00t.data.dataset.factory", "DatasetFactory.build", *replaced)
        GROOT.require_parameters(factory.ShardedSingleStepDataset, "dataset_path", "embodiment_tag", "modality_configs")
        specs = self.config.data.datasets
        paths = list(dict.fromkeys(str(path) for spec in specs for path in spec.dataset_paths))
        if unknown := [path for path in self._datasets if path not in paths]:
            raise ValueError(f"datasets has {unknown[0]!r}, but the config's paths are {listing(paths)}.")
        configs = [self.config.data.modality_configs[spec.embodiment_tag] for spec in specs]
        require_asked_for(self._fields, [name for own in configs for modality in own for name in _names(own, modality)])

        opened = [with_vectors(without_validation(open_entry(self._datasets.get(at, at)).data)[0]) for at in paths]
        ranges = {name: choice for name, choice in self._fields.items() if isinstance(choice, range)}
        keys = {name: choice for name, choice in self._fields.items() if not isinstance(choice, range)}
        known = {
            path: partial(_Shards, data, {**ranges, **own})
            for path, data, own in zip(paths, opened, chosen_in(opened, keys), strict=True)
        }
        with patch.multiple(
            factory,
            ShardedSingleStepDataset=lambda **keywords: known[str(keywords["dataset_path"])](**keywords),
            generate_stats=lambda *_, **__: None,
            generate_rel_stats=lambda *_, **__: None,
        ):
            training, validation = factory.DatasetFactory(self.config).build(processor)
        if not all(isinstance(one, _Shards) for one in training.datasets):
            GROOT.refuse("its factory does not make a ShardedSingleStepDataset of each path")
        return training, validation


class _Part(NamedTuple):
    """One of GR00T's joint groups: some dimensions of a field."""

    key: str
    dims: range

    def of(self, values: np.ndarray, axes: int) -> np.ndarray:
        """Take the group from an array that has so many axes before the field's own."""
        return values.reshape(*values.shape[:axes], -1)[..., self.dims.start : self.dims.stop]


class _Shards:
    """Stands in for `ShardedSingleStepDataset`. It decodes just the frames of a shard, not those of whole episodes."""

    def __init__(self, data: View, chosen: Mapping[str, str | range], **keywords: Any) -> None:
        self.dataset_path, self.embodiment_tag = keywords["dataset_path"], keywords["embodiment_tag"]
        self.modality_configs = configs = keywords["modality_configs"]
        self.processor: Any = None
        if "mask" in configs:
            raise DataError(f"demoreel does not read the masks of {data.path}. Remove 'mask' from the modality config.")
        declared = _read_modality(data)
        self._data, self._language = data, _names(configs, "language")[0]
        self._parts = {
            name: part for role in _VECTORS for name, part in _find_parts(data, configs, role, chosen).items()
        }
        seen = {name: self._parts[name].key for name in _names(configs, "state")}
        seen |= _find_cameras(data, _names(configs, "video"), chosen, declared)
        seen[self._language] = _find_text(data, self._language, chosen, declared)
        self._make_samples = partial(
            presets.groot,
            data,
            seen,
            {name: self._parts[name].key for name in _names(configs, "action")},
            observation_indices=configs["state"].delta_indices,
            video_indices=configs["video"].delta_indices,
            action_indices=configs["action"].delta_indices,
            not_absolute=(),
            allow_padding=False,  # N1.7 serves only whole chunks, whatever its option of that name says
            normalize=None,
        )
        self._samples = self._make_samples()
        if not len(self._samples):
            raise DataError(f"No episode of {data.path} is as long as a chunk of actions. Shorten its delta_indices.")
        self._shards = self._plan_shards(keywords)

    def _plan_shards(self, keywords: Mapping[str, Any]) -> list[np.ndarray]:
        """Let GR00T deal the samples into shards, so that a seed gives the order that it gives there."""
        module = GROOT.load("gr00t.data.dataset.sharded_single_step_dataset", "LeRobotEpisodeLoader")
        starts, offsets = reader_of(self._samples).index.episode_ends(), self.modality_configs["action"].delta_indices
        lengths = (np.diff(starts) + max(offsets) - min(offsets)).tolist()
        episodes = SimpleNamespace(episode_lengths=lengths, get_episode_length=lengths.__getitem__)
        with patch.object(module, "LeRobotEpisodeLoader", lambda *_, **__: episodes):
            planned = module.ShardedSingleStepDataset(**keywords)
        if not hasattr(planned, "sharded_episodes"):
            GROOT.refuse("ShardedSingleStepDataset has no sharded_episodes")
        return [np.concatenate([starts[at] + steps for at, steps in shard]) for shard in planned.sharded_episodes]

    def __len__(self) -> int:
        return len(self._shards)

    def set_processor(self, processor: Any) -> None:
        self.processor = processor

    def get_shard_length(self, idx: int) -> int:
        return len(self._shards[idx])

    def get_shard(self, idx: int) -> list[Any]:
        types = GROOT.load("gr00t.data.types", "VLAStepData", "MessageType.EPISODE_STEP")
        shard = self._shards[idx]
        datapoints, in_file_order = [None] * len(shard), np.argsort(shard)
        for start in range(0, len(shard), _SAMPLES_AT_ONCE):
            places = in_file_order[start : start + _SAMPLES_AT_ONCE]
            batch = self._samples.take(shard[places])
            batch |= {name: part.of(batch[name], 2).astype(np.float32) for name, part in self._parts.items()}
            for row, place in enumerate(places.tolist()):
                step = types.VLAStepData(
                    images={key: list(frames) for key, frames in self._row(batch, "video", row).items()},
                    states=self._row(batch, "state", row),
                    actions=self._row(batch, "action", row),
                    text=batch[self._language][row],
                    embodiment=self.embodiment_tag,
                )
                datapoints[place] = self.processor([{"type": types.MessageType.EPISODE_STEP.value, "content": step}])
        return datapoints

    def _row(self, batch: Mapping[str, Any], modality: str, row: int) -> dict[str, Any]:
        return {key: batch[f"{modality}.{key}"][row] for key in self.modality_configs[modality].modality_keys}

    def get_dataset_statistics(self) -> dict[str, Any]:
        """Measure each group, and each slot of the relative actions."""
        found: dict[str, Any] = {role: {} for role in _VECTORS}
        measured = measure(self._data, [part.key for part in self._parts.values()])
        for name, part in self._parts.items():
            role, _, group = name.partition(".")
            found[role][group] = _as_lists(name, measured[part.key], part, 0)
        for one in (relative := self._relative_actions()):
            output = ReaderOutput(reader_of(self._make_samples(relative=relative)))
            by_slot = output.measure(one.key, quantiles=True, padding=True, by_slot=True)
            group = one.key.removeprefix("action.")
            found.setdefault("relative_action", {})[group] = _as_lists(one.key, by_slot, self._parts[one.key], 1)
        return found

    def _relative_actions(self) -> list[Relative]:
        actions, found = self.modality_configs["action"], []
        for group, how in zip(actions.modality_keys, actions.action_configs or (), strict=False):
            if how.rep.value != "relative":
                continue
            name, state = f"action.{group}", f"state.{how.state_key or group}"
            if state not in self._parts or self.modality_configs["state"].delta_indices[-1] != 0:
                raise ValueError(f"{name!r} is relative, so the modality config needs {state!r}, up to the index 0.")
            if how.type.value == "eef" and how.format.value not in _ROTATIONS:
                raise ValueError(
                    f"{name!r} is a relative pose, whose format must be one of {listing(list(_ROTATIONS))}."
                )
            pose = _ROTATIONS[how.format.value] if how.type.value == "eef" else None
            found.append(Relative(name, state, self._parts[name].dims, to_dims=self._parts[state].dims, pose=pose))
        return found

    def get_initial_actions(self) -> Any:
        """Pass on the file of first poses that a few of GR00T's datasets have."""
        module = GROOT.load("gr00t.utils.initial_actions", "load_initial_actions", "INITIAL_ACTIONS_FILENAME")
        file = self._data.path / "meta" / module.INITIAL_ACTIONS_FILENAME
        return module.load_initial_actions(file) if isinstance(file, Path) and file.is_file() else []


def _names(configs: Mapping[str, Any], modality: str) -> list[str]:
    """Spell a modality's keys as GR00T's documents do: "state.gripper", but "annotation.human.task_description"."""
    return [key if modality == "language" else f"{modality}.{key}" for key in configs[modality].modality_keys]


def _as_lists(name: str, stats: Stats, part: _Part, axes: int) -> dict[str, list[Any]]:
    return {kind: part.of(values, axes).tolist() for kind, values in arrays_in_layout(name, stats, "groot").items()}


def _read_modality(data: View) -> dict[str, str]:
    """Return the stored key of each camera and annotation that `meta/modality.json` names. Its slices are fields."""
    file = data.path / "meta" / "modality.json"
    if data.format != "lerobot" or not file.is_file():
        return {}
    declared, found = read_json(file), {}
    with blaming(file):
        for modality, usual in (("video", "observation.images"), ("annotation", "annotation")):
            for name, entry in get_entry(declared, modality, dict[str, Object], {}).items():
                found[f"{modality}.{name}"] = get_entry(entry, "original_key", str, "") or f"{usual}.{name}"
    return found


def _find_cameras(
    data: View, names: list[str], chosen: Mapping[str, str | range], declared: Mapping[str, str]
) -> dict[str, str]:
    videos = {name: key for name, key in declared.items() if name.startswith("video.")}
    if len(videos) == len(names) and not videos.keys() & set(names):  # GR00T then pairs them in order
        videos = dict(zip(names, videos.values(), strict=True))
    known = {name: key for name, key in videos.items() if key in data.fields}
    return match_cameras(data, names, known | {name: key for name, key in chosen.items() if isinstance(key, str)})


def _find_text(data: View, name: str, chosen: Mapping[str, str | range], declared: Mapping[str, str]) -> str:
    stored = chosen.get(name, declared.get(name, name))
    for key in (f"{stored}.text", str(stored)):
        if key in data.fields and data.fields[key].kind == "text":
            return key
    if name == "sub_task" or (name in chosen and stored != "task_index"):
        raise DataError(f"{data.path} has no text for {name!r}. Choose a field of text with fields={{{name!r}: KEY}}.")
    require_instruction(data)
    return TASK


def _find_parts(
    data: View, configs: Mapping[str, Any], role: str, chosen: Mapping[str, str | range]
) -> dict[str, _Part]:
    """Find the joint groups of the "state" or the "action": by the user's word, as fields, or within the role."""
    names, found = _names(configs, role), {}
    for name in names:
        choice = chosen.get(name, name)
        if isinstance(choice, range):
            whole = _whole(data, key_of_role(data, role))
            if choice.step != 1 or not 0 <= choice.start < choice.stop <= len(whole.dims):
                raise ValueError(f"{name!r} is {choice}, but must be consecutive among {len(whole.dims)} dimensions.")
            found[name] = _Part(whole.key, choice)
        elif choice in data.fields:
            found[name] = _whole(data, choice)
    if lacking := [name for name in names if name not in found]:
        divided = {} if found else _divide(data, _whole(data, key_of_role(data, role)), names)
        if not divided:
            raise DataError(
                f"The modality config names {listing(lacking)}, and {data.path} does not say where that lies. Give "
                f"its field, or its dimensions of the {role}, as in fields={{{lacking[0]!r}: range(6)}}."
            )
        return divided
    return found


def _whole(data: View, key: str) -> _Part:
    if (field := data.fields[key]).kind != "numeric":
        raise ValueError(f"{key!r} of {data.path} holds {field.kind}, so it is no part of a state or an action.")
    return _Part(key, range(int(np.prod(field.shape))))


def _divide(data: View, whole: _Part, names: list[str]) -> dict[str, _Part]:
    """One group is the whole vector. Of two, a gripper is the dimensions at the end that are known to be one."""
    if len(names) == 1:
        return {names[0]: whole}
    parts = [one.part == "gripper" for one in data.fields[whole.key].dimensions or ()]
    is_gripper, arm = ["gripper" in words_of(name) for name in names], parts.count(False)
    if sorted(is_gripper) != [False, True] or not 0 < arm < len(parts) or any(parts[:arm]):
        return {}
    dims = {False: whole.dims[:arm], True: whole.dims[arm:]}
    return {name: _Part(whole.key, dims[own]) for name, own in zip(names, is_gripper, strict=True)}
