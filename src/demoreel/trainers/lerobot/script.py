"""Run LeRobot's own training script on demoreel's samples.

The script is imported as it is. For the length of a run, a few of the names that it has imported are bound to methods
of `_Run`, which make the datasets, bring the batches and add a file to each checkpoint.
"""

import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from demoreel.dataset.field import TASK
from demoreel.dataset.view import View, locations_of
from demoreel.errors import DataError, counted, listing
from demoreel.formats import opening
from demoreel.loading.devices import Device
from demoreel.loading.loader import Loader
from demoreel.loading.pool import checked_size
from demoreel.loading.prefetch import Prefetcher
from demoreel.sampling.batches import reader_of
from demoreel.sampling.mix import Mix
from demoreel.sampling.samples import Samples
from demoreel.storage.locations import as_path, is_remote, redact
from demoreel.storage.outputs import require_apart
from demoreel.tools.pack import pack
from demoreel.trainers.lerobot import features
from demoreel.trainers.lerobot.checkpoints import RunRecord
from demoreel.trainers.lerobot.dataset import Items, Metadata, numbered_episodes
from demoreel.trainers.sources import without_validation
from demoreel.trainers.versions import Trainer
from demoreel.transforms.draws import Draws
from demoreel.transforms.schema import Batch

LEROBOT = Trainer("LeRobot", ("0.6.1",), "pip install 'lerobot[training]==0.6.1'")
_SCRIPT = "lerobot.scripts.lerobot_train"
_REPLACED = ("train", "make_train_eval_datasets", "EpisodeAwareSampler", "_dataloader_worker_kwargs", "cycle")
_CONFIG = ("trainable_config", "eval_steps", "persistent_workers", "checkpoint_path", "resume", "validate")
_ENVIRONMENT = "observation.environment_state"
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class Choice:
    """What demoreel's own flags ask for.

    Attributes:
        flags: Those flags, as JSON, for the checkpoints to keep.
        datasets: Each dataset, opened and edited.
        mapping: The user's names for fields, with None to leave one out.
        weights: Each dataset's share of the samples. With none, every step is as likely as any other.
        pack: The folder of a pack to make, or to reuse, and to train from.
        pool: The `pool` of a `Loader`, which then decides the order.
    """

    flags: Mapping[str, Any]
    datasets: Sequence[View]
    mapping: Mapping[str, str | None] = field(default_factory=dict)
    size: features.Size = None
    weights: list[float] | None = None
    pack: str | None = None
    pool: str | int | None = None


# Is given the dataset that LeRobot's flags name, and demoreel's flags as a checkpoint has kept them.
Choose = Callable[[str, Mapping[str, Any]], Choice]


def train(arguments: Sequence[str], choose: Choose) -> None:
    """Run `lerobot-train` with these arguments of its own."""
    script = LEROBOT.load(_SCRIPT, "main", "save_checkpoint", "parser.wrap", "parser.parse_arg", *_REPLACED)
    LEROBOT.load(_SCRIPT, *(f"TrainPipelineConfig.{name}" for name in _CONFIG))
    LEROBOT.load("lerobot.configs.default", "DatasetConfig.eval_split", "DatasetConfig.depth_output_unit")
    LEROBOT.require_parameters(script.save_checkpoint, "checkpoint_dir")
    LEROBOT.require_parameters(script.EpisodeAwareSampler, "shuffle", "seed", "drop_n_last_frames")
    run, given = _Run(script, choose), partial(script.parser.parse_arg, args=arguments)
    if not (given("dataset.repo_id") or given("config_path")):
        if not given("dataset.root"):
            raise ValueError("Name the dataset: --dataset.root=PATH, or --dataset.repo_id=OWNER/NAME for the Hub.")
        arguments = [*arguments, f"--dataset.repo_id={_local_id(given('dataset.root'))}"]

    def parsed(config: Any) -> None:
        sys.argv[1:] = map(_without_secrets, arguments)  # which Weights & Biases would upload
        run.train(config)

    parsed.__annotations__["config"] = script.TrainPipelineConfig  # which tells LeRobot's parser what to make
    replacements = {
        "train": script.parser.wrap()(parsed),
        "make_train_eval_datasets": run.make_datasets,
        "EpisodeAwareSampler": run.make_sampler,
        "_dataloader_worker_kwargs": run.worker_options,
        "cycle": run.cycle,
        "save_checkpoint": run.save_checkpoint,
    }
    with patch.multiple(script, **replacements), patch.object(sys, "argv", ["lerobot-train", *arguments]):
        script.main()


class _Run:
    """One run. The script calls the public methods in the order in which they stand here."""

    def __init__(self, script: Any, choose: Choose) -> None:
        self._original = SimpleNamespace(**vars(script))
        self._choose = choose
        self._saved: RunRecord | None = None
        self._pool: Loader | None = None
        self._open = ExitStack()

    def train(self, config: Any) -> None:
        """Adjust the parsed flags, before the script logs, checks and saves them, and then run it."""
        if config.job.is_remote:
            raise ValueError(
                "--job.target would run plain lerobot-train on another machine, and upload the dataset. "
                "Run demoreel train there, or convert the dataset and use lerobot-train."
            )
        dataset = config.dataset
        if is_remote(dataset.repo_id) or (not dataset.root and as_path(dataset.repo_id).exists()):
            dataset.root, dataset.repo_id = dataset.root or dataset.repo_id, _local_id(dataset.repo_id)
        if dataset.repo_type != "dataset":
            raise ValueError("demoreel does not read the Hub's storage buckets. Copy the dataset from there.")
        if dataset.streaming and not dataset.root:
            dataset.root = _hub_address(dataset)
        dataset.root, dataset.streaming = dataset.root and redact(as_path(dataset.root)), False
        self._config, validate = config, config.validate

        def validate_and_prepare() -> None:
            # LeRobot refuses to evaluate without eval_split, since it knows of no other validation data.
            with patch.object(dataset, "eval_split", dataset.eval_split or 1.0):
                validate()
            self._prepare_data(config)

        with self._open, patch.object(type(config), "validate", staticmethod(validate_and_prepare)):
            self._original.train(config)

    def _prepare_data(self, config: Any) -> None:
        """Index, measure and pack now. Later, the other processes would wait at a barrier, which times out."""
        dataset, policy = config.dataset, config.trainable_config
        if policy.type == "sarm":
            raise ValueError("SARM reads its annotations from LeRobot's own files. Train it with lerobot-train.")
        if checkpoint := config.checkpoint_path or _checkpoint_around(self._original.parser.parse_arg("config_path")):
            self._saved = RunRecord.load(checkpoint)
        choice = self._choice = self._choose(_locate(dataset), self._saved.flags if self._saved else {})
        require_apart([place for data in choice.datasets for place in locations_of(data)], as_path(config.output_dir))
        if choice.pool is not None:
            checked_size(choice.pool)  # before the slow work
        data = TrainingData(choice, dataset.episodes, dataset.eval_split)
        if config.eval_steps > 0 and not len(data.validation):
            raise ValueError("--eval_steps needs --dataset.eval_split above 0, as the data has no validation split.")
        self._record = RunRecord.of(dict(choice.flags), data.training, choice.weights)
        if config.resume and checkpoint and self._saved:
            self._record.require_same_data(self._saved, checkpoint)

        meta = data.metadata(dataset.depth_output_unit)
        meta.repo_id, meta.revision = dataset.repo_id, dataset.revision
        if dataset.use_imagenet_stats:
            _use_imagenet_stats(meta)
        # Policies count in steps, so at a rate of 1 LeRobot's seconds are those, and no rate is needed.
        resolve = LEROBOT.load("lerobot.datasets.factory", "resolve_delta_timestamps").resolve_delta_timestamps
        seconds = resolve(policy, SimpleNamespace(features=meta.features, fps=1)) or {}
        offsets = {key: [round(time) for time in times] for key, times in seconds.items()}
        transforms = None
        if dataset.image_transforms.enable:
            transforms = LEROBOT.load("lerobot.transforms", "ImageTransforms").ImageTransforms(dataset.image_transforms)
        self._summary = data.summary(meta)
        parts, validation = data.served()
        skip_last = getattr(policy, "drop_n_last_frames", 0)
        self._items = _ScriptItems(
            meta, parts, offsets, weights=choice.weights, skip_last=skip_last, image_transforms=transforms
        )
        self._evaluated = _ScriptItems(meta, [validation], offsets) if config.eval_steps > 0 else None

    def make_datasets(self, _: Any) -> tuple["_ScriptItems", "_ScriptItems | None"]:
        for line in self._summary:
            logging.info(line)
        return self._items, self._evaluated

    def make_sampler(self, *_: Any, shuffle: bool, seed: int, **__: Any) -> Any:
        """Make LeRobot's sampler over the samples, which are numbered as it numbers the frames that it keeps."""
        self._seed = seed
        self._items.samples.set_epoch(0, seed)
        self._sampler = self._original.EpisodeAwareSampler([0], [len(self._items)], shuffle=shuffle, seed=seed)
        return self._sampler

    def worker_options(self, config: Any) -> dict[str, Any]:
        """Keep a resumed evaluation from drawing again the number that started its workers, which would shift all."""
        import torch

        options = self._original._dataloader_worker_kwargs(config)
        if config.resume and options["persistent_workers"] and 0 < config.eval_steps <= self._resumed_step():
            options["generator"] = torch.Generator().manual_seed(self._seed + self._resumed_step())
        return options

    def cycle(self, loader: Any) -> Iterator[Batch]:
        """Bring the batches for ever. `loader` is the script's, which accelerate has divided among the processes."""
        if self._choice.pool is not None:
            epochs = self._pooled_epochs(loader)
        elif self._items.image_transforms is not None:
            epochs = self._epochs_of_workers(loader)
        else:
            epochs = self._epochs_of_threads(loader)
        return self._original.cycle(self._open.enter_context(closing(epochs)))

    def save_checkpoint(self, *, checkpoint_dir: Path, **others: Any) -> None:
        # First, so that no checkpoint is complete without it.
        replace(self._record, loader=None if self._pool is None else self._pool.state_dict()).save(checkpoint_dir)
        self._original.save_checkpoint(checkpoint_dir=checkpoint_dir, **others)

    def _epochs_of_threads(self, loader: Any) -> Any:
        """Read the batches that the loader would, on threads and straight into their tensors."""
        import torch

        device, reader = Device(loader.device or "cpu"), reader_of(self._items.samples)
        prefetcher = Prefetcher(self._config.batch_size, None, device)
        position, processes = self._sampler.state_dict(), getattr(loader.batch_sampler, "num_processes", 1)
        epoch, (done, rest) = position["epoch"], divmod(position["start_index"], self._config.batch_size * processes)
        # Processes fill up an epoch's last batches with its first samples, so they must see it from its start.
        skipped = done if processes > 1 and not rest else 0
        has_started = position["start_index"] > 0 or (epoch > 0 and loader.persistent_workers)
        if skipped:
            self._sampler.load_state_dict({"epoch": epoch, "start_index": 0})
        while True:
            if not has_started:  # a DataLoader draws its workers' seed here, which moves dropout's numbers on a CPU
                torch.empty((), dtype=torch.int64).random_()
            self._sampler.set_epoch(epoch)
            numbers = map(np.array, islice(loader.batch_sampler, skipped, None))
            with closing(prefetcher.batches(reader, numbers, partial(Draws, self._seed, epoch))) as batches:
                yield from map(partial(self._items.finish, device=device), batches)
            epoch, skipped, has_started = epoch + 1, 0, loader.persistent_workers

    def _epochs_of_workers(self, loader: Any) -> Any:
        """LeRobot's image transforms hold the GIL and draw from each worker's own generator, so they need those."""
        epoch = self._sampler.state_dict()["epoch"]
        while True:
            loader.set_epoch(epoch)
            self._items.samples.set_epoch(epoch)
            yield from loader
            epoch += 1

    def _pooled_epochs(self, loader: Any) -> Any:
        """A pool decides the order itself, so the loader only tells which process this is."""
        shard, device = loader.batch_sampler, Device(loader.device or "cpu")
        ranks = {"rank": getattr(shard, "process_index", 0), "world_size": getattr(shard, "num_processes", 1)}
        options = {"seed": self._seed, "device": loader.device, "pool": self._choice.pool, **ranks}
        self._pool = Loader(self._items.samples, self._config.batch_size, **options)
        if self._config.resume and self._saved and self._saved.loader:
            self._pool.load_state_dict(self._saved.loader)
        else:
            self._pool.set_epoch(self._sampler.state_dict()["epoch"])
        while True:
            with closing(iter(self._pool)) as batches:
                yield from map(partial(self._items.finish, device=device), batches)

    def _resumed_step(self) -> int:
        utilities = LEROBOT.load("lerobot.common.train_utils", "load_training_step")
        return utilities.load_training_step(self._config.checkpoint_path / "training_state")


class TrainingData:
    """The chosen datasets as one view under LeRobot's names, divided into `training` and `validation`.

    `episodes` and `eval_split` are LeRobot's flags of those names.
    """

    def __init__(self, choice: Choice, episodes: Sequence[int] | None = None, eval_split: float = 0) -> None:
        self._choice, datasets = choice, choice.datasets
        if choice.weights is not None and len(choice.weights) != len(datasets):
            raise ValueError(f"Give a weight for each of the {counted(len(datasets), 'dataset')}, in their order.")
        if episodes is not None and len(datasets) > 1:
            raise ValueError("--dataset.episodes is for one dataset. With several, use --keep 0/ID,1/ID or --drop.")
        self._wholes, held_out = zip(*map(without_validation, datasets), strict=True)
        chosen = [data if episodes is None else numbered_episodes(data, episodes) for data in self._wholes]
        splits = [_split_by_task(data, eval_split) for data in chosen]
        trained = [training for training, _ in splits]
        # A dataset's own validation split is never trained on, and is evaluated on unless eval_split chooses others.
        evaluated = [own for _, own in splits] if eval_split else held_out
        self._held_out = sum(map(len, held_out)) + sum(len(own) for _, own in splits)
        both = [
            View(one.source, one.reopen, np.concatenate([one.episodes, other.episodes]))
            for one, other in zip(trained, evaluated, strict=True)
        ]
        self._all = features.as_lerobot(both, choice.mapping, choice.size)
        _require_complete(self._all)
        ends = np.cumsum([len(data) for pair in zip(trained, evaluated, strict=True) for data in pair])
        positions = np.split(np.arange(len(self._all)), ends[:-1])
        self._parts, self._validation = positions[::2], np.concatenate(positions[1::2])
        self.training = self._all.select(np.concatenate(self._parts))
        self.validation = self._all.select(self._validation)

    def metadata(self, depth_unit: str) -> Metadata:
        """LeRobot's stored statistics are kept where they are true, since its own trainer normalizes with them."""
        stored = {} if self._held_out else features.stored_statistics(self._wholes)
        mapping, path = self._choice.mapping, self.training.path
        stored = {key: entry for key, entry in stored.items() if key not in mapping.values()}
        root = path if stored and not mapping and isinstance(path, Path) else None
        return Metadata(self.training, features.declared_by(self._wholes), stored, depth_unit, root=root)

    def served(self) -> tuple[list[View], View]:
        """Return the views that batches are read from: those of training, one for each weight, and of validation."""
        data = self._all
        if self._choice.pack is not None:
            data = opening.open(pack(data, self._choice.pack)).select(data.ids)
        parts = self._parts if self._choice.weights else [np.concatenate(self._parts)]
        return [data.select(part) for part in parts], data.select(self._validation)

    def summary(self, meta: Metadata) -> list[str]:
        lines = [
            f"demoreel reads {counted(len(part), 'episode')} of {data.path} ({data.format})"
            for data, part in zip(self._wholes, self._parts, strict=True)
        ]
        if self._held_out:
            lines.append(f"Held out of training and of the statistics: {counted(self._held_out, 'episode')}")
        shapes = {key: one["shape"] for key, one in meta.features.items() if key not in features.COUNTERS}
        lines += [f"  {key}: {listing(shape, separator='x')}" for key, shape in shapes.items()]
        if features.STATE not in shapes:
            lines.append(f"No state is known. To give the policy one: --map KEY={features.STATE}")
        if not meta.camera_keys and _ENVIRONMENT not in shapes:
            lines.append(f"There is no camera. Most policies then need --map KEY={_ENVIRONMENT}")
        return lines


class _ScriptItems(Items):
    """Adds what the script asks of a dataset for its sampler, which is given none of it, and for max_eval_samples."""

    episodes = absolute_to_relative_idx = None
    finish = Items._finish

    @property
    def samples(self) -> Samples | Mix:
        return self._samples

    @property
    def hf_dataset(self) -> Any:
        import pyarrow as pa

        assert isinstance(self.samples, Samples)
        reader = reader_of(self.samples)
        episodes, steps = reader.index.locate(np.arange(len(self)))
        column, texts = reader.data.source.column(TASK), np.empty(len(self), object)
        column.read(column.starts[episodes] + steps, texts)
        return SimpleNamespace(data=pa.table({"task_index": [self._task_numbers[text] for text in texts]}))


def _require_complete(data: View) -> None:
    """Refuse now what is known to be unreadable, and not when its turn comes, hours into the run."""
    for key, column in data.source.columns.items():
        column.prepare()  # which may find more gaps
        for number in np.intersect1d(list(column.gaps), data.episodes).astype(int).tolist():
            if (gap := column.gaps[number]).first_step < data.source.lengths[number]:
                raise DataError(
                    f"Episode {data.source.ids[number]} lacks {key!r} from step {gap.first_step}. {gap.reason} "
                    "To train on the episodes that are whole, add --sound."
                )


def _split_by_task(data: View, share: float) -> tuple[View, View]:
    """Hold out the last episodes of each task, as LeRobot does."""
    of_task: dict[str, list[int]] = {}
    for position, episode in enumerate(data if share else ()):
        of_task.setdefault(episode.task, []).append(position)
    is_held = np.zeros(len(data), bool)
    for positions in of_task.values():
        is_held[positions[len(positions) - math.ceil(len(positions) * share) :]] = True
    if is_held.all():
        raise ValueError(f"No episode of {data.path} is left to train on" + f", with eval_split={share}" * bool(share))
    return data.select(np.flatnonzero(~is_held)), data.select(np.flatnonzero(is_held))


def _use_imagenet_stats(meta: Metadata) -> None:
    import torch

    imagenet = LEROBOT.load("lerobot.utils.constants", "IMAGENET_STATS").IMAGENET_STATS
    for key in meta.data.roles.cameras:
        if (brightest := meta.stats[key]["max"].max()) > 2 and meta.data.fields[key].dtype.kind == "f":
            raise DataError(
                f"{key!r} holds floats up to {brightest:g}, and ImageNet's statistics are for colours from 0 to 1. "
                "Normalize with the camera's own: --dataset.use_imagenet_stats=false"
            )
        meta.stats[key] |= {name: torch.tensor(values, dtype=torch.float32) for name, values in imagenet.items()}


def _locate(dataset: Any) -> str:
    """Find the dataset that LeRobot's flags name. Only LeRobot downloads, and just what it would for itself."""
    home = LEROBOT.load("lerobot.utils.constants", "HF_LEROBOT_HOME").HF_LEROBOT_HOME
    place = dataset.root or os.fspath(home / dataset.repo_id)
    is_on_hub = _HUB_ID.fullmatch(dataset.repo_id) and not dataset.repo_id.startswith("local/")
    if is_remote(place) or Path(place).is_file() or any(Path(place).glob("*")):
        return place
    if not is_on_hub:
        return dataset.root or dataset.repo_id  # for `open` to refuse
    from huggingface_hub.errors import RevisionNotFoundError

    own = LEROBOT.load("lerobot.datasets", "LeRobotDataset").LeRobotDataset
    older = LEROBOT.load("lerobot.datasets.utils", "CompatibilityError").CompatibilityError
    try:
        return os.fspath(own(dataset.repo_id, dataset.root, dataset.episodes, revision=dataset.revision).root)
    except (older, RevisionNotFoundError, FileNotFoundError, RuntimeError):
        return _hub_address(dataset)  # it is in another format or version, and is read where it lies


def _without_secrets(argument: str) -> str:
    flag, equals, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
    return flag + equals + redact(value)


def _hub_address(dataset: Any) -> str:
    return f"hf://datasets/{dataset.repo_id}" + (f"@{dataset.revision}" if dataset.revision else "")


def _local_id(place: str) -> str:
    """Make the repo_id that LeRobot requires, which ends up in a model's card and so holds no more than a name."""
    return "local/" + (re.sub(r"[^\w.-]+", "_", as_path(place).stem, flags=re.ASCII).strip("_.-") or "dataset")


def _checkpoint_around(config_path: str | None) -> Path | None:
    """Find the checkpoint whose configuration a new run starts from, so that it also has that run's edits."""
    if not config_path or not (path := Path(config_path).absolute()).exists():
        return None
    return (path.parent if path.is_file() else path).parent
