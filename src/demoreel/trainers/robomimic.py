"""robomimic's trainer on data in any format: `demoreel train robomimic`, and `SequenceDataset` for your own loop.

Its script is run as it is. For the length of a run, the few functions by which it reads files are methods of `_Run`.
"""

import copy
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any, SupportsIndex
from unittest.mock import patch

import numpy as np

from demoreel import presets
from demoreel.dataset.column import starts_of
from demoreel.dataset.view import View, checked_position, checked_positions
from demoreel.errors import DataError, counted, listing, unknown_name
from demoreel.storage.locations import redact
from demoreel.trainers.items import Item, as_items, map_leaves
from demoreel.trainers.matching import Wanted, arrange, find_field
from demoreel.trainers.sources import Entry, each_step, is_one_hdf5_file, open_entries, plain, without_validation
from demoreel.trainers.versions import Trainer
from demoreel.transforms.base import at_least, require_choice
from demoreel.transforms.schema import Batch
from demoreel.transforms.statistics import arrays_of, measure

__all__ = ["SequenceDataset"]

ROBOMIMIC = Trainer(
    "robomimic",
    run_with=("0.5.0 (d309eae)", "0.3.0"),
    install="pip install git+https://github.com/ARISE-Initiative/robomimic@d309eae",
)
_ENTRY_KEYS = ("size", "filter_key", "demo_limit", "lang", "eval", "key")
_LANGUAGE = "lang_emb"
_OUTCOMES = ("rewards", "dones")  # every configuration lists them, and only these algorithms read them:
_READ_OUTCOMES = ("bcq", "cql", "iql", "iris", "td3_bc")
_LEAST_OBSERVATION_STD = 1e-3
Normalization = dict[str, dict[str, np.ndarray]]


class SequenceDataset:
    """Stands in for robomimic's class of this name, and for its `MetaDataset`, on data in any format.

    It takes robomimic's arguments. As there, actions come normalized by `action_config`, and observations come as they
    are stored, for the algorithm to normalize. `hdf5_cache_mode` and `hdf5_use_swmr` have no effect.

    Args:
        hdf5_path: A path, a dataset, a dict with a "path" and options, or a list of those.
        obs_keys: The observations. Each is a field, or "state" or "image" for the state and the only camera.
        action_keys: The fields that are joined into "actions". "actions" is the dataset's action.
        dataset_keys: Other fields to give. "rewards" and "dones" are left out if a dataset lacks them.
        action_config: For each action key, a dict whose "normalization" is None, "min_max" or "gaussian".
        frame_stack: How many steps of history a sample holds, counting its own.
        seq_length: How many steps it holds from its own on.
        pad_frame_stack: Keep samples whose history begins before the episode.
        pad_seq_length: Keep samples that run past the episode's end.
        get_pad_mask: Add `pad_mask` [T, 1], which is true where a step is real.
        goal_mode: "last" adds `goal_obs`, the episode's last `next_obs`.
        hdf5_cache_mode: It has no effect.
        hdf5_use_swmr: It has no effect.
        hdf5_normalize_obs: The algorithm is to normalize observations, by `get_obs_normalization_stats`.
        filter_by_attribute: The split to read.
        load_next_obs: Give `next_obs`, which the data must have.
        lang: A text whose embedding is the observation `lang_emb`.
        demo_limit: Read only the first so many episodes of each dataset.
        normalize_weights_by_ds_size: A weight is a dataset's share of the samples, and not that of each of its steps.

    Raises:
        DataError: If a dataset lacks a field or the split, or the datasets differ in a field's shape or meaning.
        ImportError: If robomimic is needed and is not installed, or its interface differs.

    Examples:
        >>> from demoreel.trainers.robomimic import SequenceDataset
        >>> dataset = SequenceDataset("demos.hdf5", ["state", "image"], seq_length=10, load_next_obs=False)
        >>> dataset[0]["obs"]["image"].shape, dataset[0]["actions"].shape, dataset.get_dataset_sampler()
        ((10, 48, 64, 3), (10, 7), None)
        >>> dataset.set_action_normalization_stats(dataset.get_action_normalization_stats())
        >>> dataset.get_obs_normalization_stats()["state"]["scale"].shape  # doctest: +SKIP
        (1, 7)
    """

    def __init__(
        self,
        hdf5_path: Any,
        obs_keys: Sequence[str],
        action_keys: Sequence[str] = ("actions",),
        dataset_keys: Sequence[str] = (),
        action_config: Mapping[str, Mapping[str, Any]] | None = None,
        frame_stack: int = 1,
        seq_length: int = 1,
        pad_frame_stack: bool = True,
        pad_seq_length: bool = True,
        get_pad_mask: bool = False,
        goal_mode: str | None = None,
        hdf5_cache_mode: str | None = None,
        hdf5_use_swmr: bool = True,
        hdf5_normalize_obs: bool = False,
        filter_by_attribute: str | None = None,
        load_next_obs: bool = True,
        lang: str | None = None,
        demo_limit: int | None = None,
        *,
        normalize_weights_by_ds_size: bool = False,
    ) -> None:
        if goal_mode is not None:
            require_choice("goal_mode", goal_mode, ("last",))
        if outcomes := [key for key in action_keys if key in _OUTCOMES]:  # 0.3.0's third argument is dataset_keys
            raise ValueError(f"{outcomes[0]!r} is among the action_keys. Pass dataset_keys by its name.")
        if hdf5_normalize_obs and not hasattr(ROBOMIMIC.load("robomimic.utils.obs_utils"), "normalize_dict"):
            raise ValueError(f"hdf5_normalize_obs needs robomimic 0.5. Turn it off, or upgrade: {ROBOMIMIC.install}")
        entries = open_entries(hdf5_path, _ENTRY_KEYS)
        self.obs_keys, self.action_keys = tuple(key for key in obs_keys if key != _LANGUAGE), tuple(action_keys)
        self.action_config = plain(action_config) or {key: {} for key in action_keys}
        self._groups = ["obs", "next_obs"] if load_next_obs or goal_mode else ["obs"]
        self._has_goal, self._has_mask = goal_mode is not None, get_pad_mask
        others = [key for key in dataset_keys if key not in (*action_keys, "actions")]
        self._others = [key for key in others if key not in _OUTCOMES or _all_have(entries, key)]
        self._views = [
            _episodes_of(data, options.get("filter_key", filter_by_attribute), options.get("demo_limit", demo_limit))
            for data, (_, options) in zip(arrange(entries, self._wanted(entries)), entries, strict=True)
        ]
        self._samples = [
            presets.robomimic(
                data,
                [key for key in data.fields if key.startswith(("obs/", "next_obs/", "step/"))],
                f"step/{self.action_keys[0]}",
                frame_stack=at_least(1, "frame_stack", frame_stack),
                seq_length=at_least(1, "seq_length", seq_length),
                pad_frame_stack=pad_frame_stack,
                pad_seq_length=pad_seq_length,
                goals={f"goal_obs/{key}": f"next_obs/{key}" for key in self.obs_keys if self._has_goal},
            )
            for data in self._views
        ]
        sizes = np.array([len(samples) for samples in self._samples])
        if not sizes.all():
            raise DataError(f"No episode of {self._views[sizes.argmin()].path} is long enough for a sample.")
        self._starts = starts_of(sizes)
        weights = np.array([options.get("weight", 1.0) for _, options in entries], np.float64)
        self._weights = weights / sizes if normalize_weights_by_ds_size else weights
        self._languages = _embed([options.get("lang", lang) for _, options in entries], _LANGUAGE in obs_keys, lang)
        self.action_normalization_stats: Normalization | None = None
        self.get_action_normalization_stats()  # now, or each worker would measure them again

    def _wanted(self, entries: Sequence[Entry]) -> dict[str, Wanted]:
        wanted = {f"obs/{key}": Wanted("observation", [key]) for key in self.obs_keys}
        for key in self.obs_keys if "next_obs" in self._groups else ():
            wanted[f"next_obs/{key}"] = Wanted("observation", [f"next_obs/{key}"])
            for data, _ in entries:
                if find_field(data, wanted[f"obs/{key}"]) and not find_field(data, wanted[f"next_obs/{key}"]):
                    raise DataError(
                        f"{data.path} has no next_obs/{key}, so what follows an episode's last step is not known. "
                        "If the algorithm does not read next_obs, turn off hdf5_load_next_obs (load_next_obs)."
                    )
        wanted |= {f"step/{key}": Wanted("action", [key]) for key in self.action_keys}
        return wanted | {f"step/{key}": Wanted("other", [key]) for key in self._others}

    def __len__(self) -> int:
        return self._starts.item(-1)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        return map_leaves(lambda values: values[0], self._take([checked_position(index, len(self), "sample")]))

    def __getitems__(self, indices: list[int]) -> Sequence[Item | dict[str, Any]]:
        if type(self).__getitem__ is not SequenceDataset.__getitem__:  # a subclass's must not be skipped
            return [self[index] for index in indices]
        return as_items(self._take(indices), len(indices))

    def __repr__(self) -> str:
        parts = [
            f"{counted(len(samples), 'sample')} in {counted(len(data), 'episode')} of {data.path} ({data.format})"
            for data, samples in zip(self._views, self._samples, strict=True)
        ]
        return f"<demoreel's SequenceDataset: {'; '.join(parts)}>"

    def _take(self, indices: list[int]) -> Batch:
        numbers = checked_positions(indices, len(self), "sample")
        datasets = self._starts.searchsorted(numbers, side="right") - 1
        flat = self._read(numbers, datasets)
        batch: Batch = {key: flat[f"step/{key}"] for key in (*self._others, *self.action_keys)}
        for group in [*self._groups, "goal_obs"] if self._has_goal else self._groups:
            batch[group] = {key: flat[f"{group}/{key}"] for key in self.obs_keys}
            if self._has_mask:
                is_goal = group == "goal_obs"
                batch[group]["pad_mask"] = np.ones((len(numbers), 1), bool) if is_goal else flat["pad_mask"].copy()
        if self._has_mask:
            batch["pad_mask"] = flat["pad_mask"]
        if self._languages is not None:
            batch["obs"][_LANGUAGE] = self._languages[datasets, None].repeat(flat["pad_mask"].shape[1], axis=1)
        scales = self.get_action_normalization_stats()
        parts = [(batch[key] - scales[key]["offset"]) / scales[key]["scale"] for key in self.action_keys]
        return {**batch, "actions": np.concatenate(parts, axis=-1), "index": numbers}

    def _read(self, numbers: np.ndarray, datasets: np.ndarray) -> Batch:
        """robomimic's sampler wants samples numbered one dataset after another, which a `Mix` would shuffle."""
        if len(self._samples) == 1:
            return self._samples[0].take(numbers)
        batch: Batch = {}
        for number in np.unique(datasets).tolist():
            places = np.flatnonzero(datasets == number)
            for key, values in self._samples[number].take(numbers[places] - self._starts[number]).items():
                if key not in batch:
                    batch[key] = np.empty((len(numbers), *values.shape[1:]), values.dtype)
                batch[key][places] = values
        return batch

    def get_dataset_sampler(self) -> Any:
        """Make the sampler that draws from several datasets by their weights.

        Returns:
            robomimic's own weighted sampler, or None if there is one dataset.
        """
        if len(self._samples) == 1:
            return None
        sampler = ROBOMIMIC.load("robomimic.utils.dataset", "CustomWeightedRandomSampler").CustomWeightedRandomSampler
        return sampler(self._weights.repeat(np.diff(self._starts)), len(self), replacement=True)

    def get_action_normalization_stats(self) -> Normalization:
        """Tell how actions are normalized, which robomimic works out from the statistics of all the datasets.

        Returns:
            Each action key's "offset" and "scale" [1, D].
        """
        if self.action_normalization_stats is None:
            found = {}
            for key in self.action_keys:
                if self.action_config[key].get("normalization") is None:
                    ones = np.ones((1, *self._views[0].fields[f"step/{key}"].shape), np.float32)
                    found[key] = {"scale": ones, "offset": 0 * ones}
                    continue
                module = ROBOMIMIC.load("robomimic.utils.dataset", "action_stats_to_normalization_stats")
                own = self._measure(f"step/{key}")
                totals = {key: {**own, "sqdiff": own["std"] ** 2, "n": 1}}
                found |= module.action_stats_to_normalization_stats(totals, self.action_config)
            self.action_normalization_stats = found
        return self.action_normalization_stats

    def set_action_normalization_stats(self, action_normalization_stats: Normalization) -> None:
        """Normalize actions with other statistics, such as those of the training set or of a checkpoint.

        Args:
            action_normalization_stats: What `get_action_normalization_stats` returns.
        """
        self.action_normalization_stats = copy.deepcopy(action_normalization_stats)

    def get_obs_normalization_stats(self) -> Normalization:
        """Measure each observation as the algorithm sees it, which for frames is each pixel's channels.

        Returns:
            Each observation's "offset" and "scale" [1, ...].
        """
        tools = ROBOMIMIC.load("robomimic.utils.obs_utils", "process_obs")
        found = {}
        for key in self.obs_keys:
            own = self._measure(f"obs/{key}", partial(tools.process_obs, obs_key=key))
            scale = own["std"] + _LEAST_OBSERVATION_STD
            found[key] = {"offset": own["mean"].astype(np.float32), "scale": scale.astype(np.float32)}
        return found

    def _measure(self, name: str, process: Callable[[np.ndarray], np.ndarray] = np.asarray) -> dict[str, np.ndarray]:
        def blocks() -> Iterator[np.ndarray]:
            return (process(block[name]) for data in self._views for block in each_step(data, [name]))

        found = arrays_of(measure(blocks, next(blocks()).shape[1:], quantiles=False))
        return {what: found[what][None] for what in ("min", "max", "mean", "std")}


def _all_have(entries: Sequence[Entry], key: str) -> bool:
    return all(find_field(data, Wanted("other", [key])) for data, _ in entries)


def _episodes_of(data: View, split: str | None, limit: int | None) -> View:
    """With no filter key, robomimic reads all of an HDF5 file. The validation split of any other data is held out."""
    if split is not None:
        if split not in data.source.splits:
            raise unknown_name("split", split, data.source.splits, data.path)
        data = data.select(np.flatnonzero(np.isin(data.episodes, data.source.splits[split])))
    elif not is_one_hdf5_file(data):
        data = without_validation(data)[0]
    return data if limit is None else data[: at_least(1, "demo_limit", limit)]


def _embed(texts: Sequence[str | None], is_observed: bool, given: str | None) -> np.ndarray | None:
    """Return the embedding [datasets, E] of each dataset's text, if a policy is to see it."""
    if not is_observed and given is None:
        return None
    if None in texts:
        raise ValueError(f'{_LANGUAGE} is an observation, so each dataset needs its text: "lang": "lift the cube".')
    embed = ROBOMIMIC.load("robomimic.utils.lang_utils", "get_lang_emb").get_lang_emb
    return np.stack([np.asarray(embed(text)) for text in texts])


def train(arguments: Sequence[str]) -> None:
    """Run robomimic's `scripts/train.py` with these flags, on whatever its configuration names."""
    run = _Run()
    with ExitStack() as stack:
        for module, names in ((run.files, _Run.OF_FILES), (run.training, _Run.OF_TRAINING)):
            for name in names:
                stack.enter_context(patch.object(module, name, _escaping(getattr(run, name))))
        stack.enter_context(patch.object(run.training, "run_epoch", _escaping(run.training.run_epoch, DataError)))
        # The script asks this of each dataset's path, which may be remote.
        stack.enter_context(patch("os.path.exists", partial(run.exists, os.path.exists)))
        stack.enter_context(patch.object(sys, "argv", ["train.py", *arguments]))
        stack.enter_context(redirect_stdout(sys.stdout))  # it replaces both with its logger, for good
        stack.enter_context(redirect_stderr(sys.stderr))
        try:
            runpy.run_module("robomimic.scripts.train", run_name="__main__")
        except _Escape as escape:
            raise escape.args[0] from None


class _Escape(BaseException):
    """Carries an error past the script, which would print any `Exception` and then exit with success."""


def _escaping(function: Callable[..., Any], kinds: Any = (DataError, ImportError, ValueError)) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except kinds as error:
            raise _Escape(error) from None

    return call


class _Run:
    """One run of the script. Each public method but `exists` takes the place of robomimic's function of that name."""

    OF_FILES = ("get_env_metadata_from_dataset", "get_shape_metadata_from_dataset")
    OF_TRAINING = ("get_exp_dir", "load_data_for_training")

    def __init__(self) -> None:
        self.files = ROBOMIMIC.load("robomimic.utils.file_utils", *self.OF_FILES)
        self.training = ROBOMIMIC.load("robomimic.utils.train_utils", *self.OF_TRAINING, "run_epoch")
        ROBOMIMIC.require_parameters(self.training.load_data_for_training, "config", "obs_keys")
        ROBOMIMIC.require_parameters(self.files.get_env_metadata_from_dataset, "dataset_path")
        ROBOMIMIC.require_parameters(self.files.get_shape_metadata_from_dataset, "all_obs_keys")
        self._make_folders = self.training.get_exp_dir
        self._environments: dict[str, dict[str, Any]] = {}

    def get_exp_dir(self, config: Any, *arguments: Any, **keywords: Any) -> Any:
        """The script calls this first, and it offers to delete an earlier run. So the data is opened before that."""
        settings, experiment = plain(config.train), plain(config.experiment)
        entries = open_entries(settings["data"] or [], _ENTRY_KEYS)
        for data, options in entries:
            environment = _environment_of(data)
            self._environments[_as_in_script(redact(options["path"]))] = environment
            kind = experiment.get("env_meta_update_dict", {}).get("type", environment.get("type"))
            if experiment["rollout"]["enabled"] and options.get("eval", True) and kind is None:
                raise DataError(f"{data.path} names no simulator. Set experiment.rollout.enabled to false.")
        for key in _OUTCOMES if config.algo_name in _READ_OUTCOMES else ():
            if lacking := [str(entry.data.path) for entry in entries if not _all_have([entry], key)]:
                raise DataError(f"{config.algo_name} learns from {key}, and {listing(lacking)} has none.")
        self._datasets = _datasets_of(entries, settings, config.all_obs_keys, experiment["validate"])
        with config.values_unlocked():  # the script saves the configuration, also in each checkpoint
            config.train["data"] = _without_secrets(settings["data"])
        return self._make_folders(config, *arguments, **keywords)

    def exists(self, original: Callable[[Any], bool], path: Any) -> bool:
        return path in self._environments or original(path)

    def get_env_metadata_from_dataset(self, dataset_path: str) -> dict[str, Any]:
        environment = copy.deepcopy(self._environments[_as_in_script(dataset_path)])
        tools = ROBOMIMIC.load("robomimic.utils.env_utils")
        if hasattr(tools, "set_env_specific_obs_processing"):  # 0.3.0 has none
            tools.set_env_specific_obs_processing(env_meta=environment)
        return environment

    def get_shape_metadata_from_dataset(self, *, all_obs_keys: Sequence[str], **_: Any) -> dict[str, Any]:
        """The shapes are those of a sample, and so the same for every dataset."""
        tools = ROBOMIMIC.load("robomimic.utils.obs_utils", "get_processed_shape", "has_modality")
        item, kinds = self._datasets[0][0], tools.OBS_KEYS_TO_MODALITIES
        shapes = {
            key: tools.get_processed_shape(kinds[key], item["obs"][key].shape[1:]) for key in sorted(all_obs_keys)
        }
        return {
            "ac_dim": item["actions"].shape[1],
            "all_shapes": shapes,
            "all_obs_keys": all_obs_keys,
            "use_images": tools.has_modality("rgb", all_obs_keys),
            "use_depths": tools.has_modality("depth", all_obs_keys),
        }

    def load_data_for_training(self, config: Any, obs_keys: Sequence[str]) -> tuple[Any, Any]:
        return self._datasets


def _without_secrets(data: Any) -> Any:
    """Return `train.data` with no password or signature in its addresses."""
    if isinstance(data, list):
        return [_without_secrets(one) for one in data]
    return {**data, "path": redact(data["path"])} if isinstance(data, dict) else redact(data)


def _as_in_script(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 (a Path would change an address's slashes)


def _environment_of(data: View) -> dict[str, Any]:
    """Return the settings of the simulator. A checkpoint needs some even if there is none."""
    stored = data[0].meta.get("env_args") or {"env_name": "", "type": None, "env_kwargs": {}}
    environment = json.loads(stored) if isinstance(stored, str) else copy.deepcopy(stored)
    environment.setdefault("env_kwargs", {}).pop("env_lang", None)
    return environment


def _datasets_of(
    entries: Sequence[Entry], settings: Mapping[str, Any], obs_keys: Sequence[str], validate: bool
) -> tuple[SequenceDataset, SequenceDataset | None]:
    """Make the sets of training and validation from `config.train`."""
    passed_on = ["action_keys", "dataset_keys", "action_config", "goal_mode", "normalize_weights_by_ds_size"]
    passed_on += ["frame_stack", "seq_length", "pad_frame_stack", "pad_seq_length", "hdf5_normalize_obs"]
    keywords = {name: settings[name] for name in passed_on if name in settings}
    make = partial(SequenceDataset, obs_keys=obs_keys, load_next_obs=settings["hdf5_load_next_obs"], **keywords)
    kept = ("weight", *_ENTRY_KEYS)
    opened = [{"path": data, **{key: options[key] for key in kept if key in options}} for data, options in entries]
    training = make(hdf5_path=opened, filter_by_attribute=settings["hdf5_filter_key"])
    split = settings["hdf5_validation_filter_key"]
    if validate != (split is not None):
        raise ValueError("experiment.validate and train.hdf5_validation_filter_key go together. Set both, or neither.")
    if not validate:
        return training, None
    # robomimic would validate on a dataset's own filter_key, which is what it trains on.
    validation = make(hdf5_path=[{**one, "filter_key": split} for one in opened])
    for trained, held in zip(training._views, validation._views, strict=True):
        if shared := sorted(set(trained.ids) & set(held.ids)):
            raise DataError(
                f"{listing(shared)} of {held.path} would be both trained and validated on. "
                "Name the training split in train.hdf5_filter_key."
            )
    return training, validation
