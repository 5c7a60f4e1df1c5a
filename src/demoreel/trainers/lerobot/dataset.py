"""What stands in for LeRobot's dataset and its metadata."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.editing import apply_edit
from demoreel.dataset.field import EPISODE, STEP, TASK
from demoreel.dataset.view import View, checked_position
from demoreel.errors import DamageError, DataError, unknown_name
from demoreel.loading.devices import Device
from demoreel.sampling.anchors import Anchors
from demoreel.sampling.mix import Mix
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.trainers.lerobot import features
from demoreel.trainers.sources import Data, mix_of, open_entries, weights_of, without_validation
from demoreel.transforms.arranging import DATASET_KEY
from demoreel.transforms.base import require_choice
from demoreel.transforms.schema import Batch

_TOLERANCE_SECONDS = 1e-4


@dataclass(eq=False)
class Metadata:
    """What LeRobot's trainer and policies read of `LeRobotDatasetMetadata`.

    As there, episodes and frames have their numbers in the whole dataset, whichever of them are trained on.
    """

    data: View  # the episodes that the statistics are of, under LeRobot's names
    info: Mapping[str, Any]  # meta/info.json of a LeRobot source
    stored_stats: features.Statistics
    depth_unit: str
    repo_id: str = ""
    root: Path | None = None  # only where LeRobot itself would read the same values there
    revision: str | None = None
    has_language_columns: bool = False  # LeRobot's trainer drops them from every batch

    def __post_init__(self) -> None:
        source = self.data.source
        self.features = features.features_of(self.data, self.info.get("features", {}))
        self.camera_keys = [key for key, one in self.features.items() if one["dtype"] in ("image", "video")]
        self.image_keys = [key for key in self.camera_keys if self.features[key]["dtype"] == "image"]
        self.video_keys = [key for key in self.camera_keys if key not in self.image_keys]
        self.depth_keys = [key for key in self.camera_keys if self.features[key]["info"]["is_depth_map"]]
        self.fps = int(source.fps) if source.fps and source.fps % 1 == 0 else source.fps
        self.robot_type = self.info.get("robot_type")
        self.total_episodes, self.total_frames = len(source.ids), int(source.lengths.sum())

    @cached_property
    def stats(self) -> dict[str, dict[str, Any]]:
        return features.statistics_of(self.data, self.stored_stats, self.depth_unit)

    @cached_property
    def episodes(self) -> dict[str, np.ndarray]:
        lengths = self.data.source.lengths
        starts = starts_of(lengths)
        ranges = {"dataset_from_index": starts[:-1], "dataset_to_index": starts[1:]}
        return {"episode_index": np.arange(len(lengths)), "length": lengths, **ranges}

    @cached_property
    def task_texts(self) -> list[str]:
        whole = View(self.data.source, self.data.reopen)

        def build() -> dict[str, Any]:
            texts: dict[str, None] = {}
            for episode in whole:
                with suppress(DamageError):  # if it is trained on, that is refused with the cause
                    texts |= dict.fromkeys(episode.read_until_gap(TASK).tolist())
            return {"texts": list(texts)}

        return whole.remember("task texts", build)["texts"]

    @property
    def tasks(self) -> Any:
        """A table whose index is the task texts."""
        import pandas

        return pandas.DataFrame({"task_index": range(len(self.task_texts))}, index=self.task_texts)


class Items:
    """Samples in the form of LeRobot's items, as a map-style dataset for torch.

    Args:
        parts: Views from `as_lerobot`, or from a pack of one. With several, `weights` are their shares of an epoch.
        offsets: For the features that have a time axis, the steps from the sample's own.
        skip_last: So many steps at the end of each episode are no samples.
    """

    _is_told_its_epoch = True

    def __init__(
        self,
        meta: Metadata,
        parts: Sequence[View],
        offsets: Mapping[str, Sequence[int]],
        *,
        weights: Sequence[float] | None = None,
        skip_last: int = 0,
        image_transforms: Callable[[Any], Any] | None = None,
        return_uint8: bool = True,
    ) -> None:
        self.meta, self.image_transforms, self._return_uint8 = meta, image_transforms, return_uint8
        self.num_episodes = sum(map(len, parts))
        self.num_frames = sum(int(part.lengths.sum()) for part in parts)
        # LeRobot gives a video's frames no time axis if there is only one.
        self._squeezed = [key for key in meta.video_keys if len(offsets.get(key, ())) == 1]
        windows = {key: Window(key, offsets.get(key, 0)) for key in (*meta.features, TASK)}
        windows |= {EPISODE: Window(EPISODE), STEP: Window(STEP)}
        edit, anchors = features.ChannelsFirst(meta.depth_unit), Anchors(skip_last=skip_last)
        each = [Samples(apply_edit(part, edit), windows, anchors=anchors) for part in parts]
        self._samples = Mix(each, weights) if weights is not None and self._is_told_its_epoch else mix_of(each, weights)
        if not len(self._samples):
            raise DataError(f"No step of {meta.data.path} is a sample: its episodes are too short for this policy.")
        self._episode_numbers = {name: number for number, name in enumerate(meta.data.source.ids)}
        self._task_numbers = {text: number for number, text in enumerate(meta.task_texts)}

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        return self.__getitems__([checked_position(index, len(self), "sample")])[0]

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        batch = self._finish(self._samples.take(indices), Device("cpu"))
        return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]

    def _finish(self, batch: Batch, device: Device) -> Batch:
        """Turn a batch of the samples into LeRobot's, as tensors on a device. Its arrays may be tensors already."""
        import torch

        batch.pop(DATASET_KEY, None)
        batch = device.deliver(self._with_counters(batch))
        for key in self._squeezed:
            batch[key] = batch[key].squeeze(1)
        colours = [key for key in self.meta.camera_keys if key not in self.meta.depth_keys]
        for key in colours:
            # LeRobot transforms the frames of an image column as floats, and those of a video as bytes.
            as_floats = not self._return_uint8 or (self.image_transforms and key in self.meta.image_keys)
            if as_floats and batch[key].dtype == torch.uint8:
                batch[key] = batch[key].float() / 255
        if self.image_transforms is not None:
            for position in range(len(batch[TASK])):  # in LeRobot's order, which decides the random numbers
                for key in colours:
                    batch[key][position] = self.image_transforms(batch[key][position])
        return batch

    def _with_counters(self, batch: Batch) -> Batch:
        """Add the counters that LeRobot stores with each step, unless the source has its own."""
        episodes = np.array([self._episode_numbers[name] for name in batch.pop(EPISODE)], np.int64)
        steps = np.array(batch.pop(STEP).tolist(), np.int64)
        counters = {
            "frame_index": steps,
            "episode_index": episodes,
            "index": self.meta.episodes["dataset_from_index"][episodes] + steps,
            "task_index": np.array([self._task_numbers[text] for text in batch[TASK]], np.int64),
        }
        times = {"timestamp": (steps / self.meta.fps).astype(np.float32)} if self.meta.fps else {}
        return {**times, **counters, **batch}


class LeRobotDataset(Items):
    """Stands in for LeRobot's class of this name, on data in any format. It needs torch, but not LeRobot.

    The roles decide `action`, `observation.state` and the cameras. An item is a dict of tensors, with frames [C, H, W],
    and `meta` is what LeRobot's `make_policy`, processors and sampler take. Episodes of a validation split are left
    out, unless the data was opened with `split=`.

    Args:
        data: A path, a dataset, a dict with a "path" and options such as "weight", or a list of those to mix.
        episodes: The numbers of the episodes to use, if there is one dataset. With none, all.
        image_transforms: A function that is applied to the frames of each colour camera.
        delta_timestamps: For each feature, the seconds from the item's step at which it is read.
        return_uint8: Give colour as bytes, and not as float32 from 0 to 1.
        depth_output_unit: "mm" or "m". Depth whose unit is not known stays as it is.

    Raises:
        DataError: If the action is not known.
        ValueError: If there are `delta_timestamps` and no rate, or a time is not a whole number of steps.

    Examples:
        >>> from demoreel.trainers.lerobot import LeRobotDataset
        >>> dataset = LeRobotDataset(dr.open("demos.hdf5"), delta_timestamps={"action": [0, 0.1, 0.2]})
        >>> len(dataset), dataset.meta.camera_keys, dataset.meta.stats["action"]["q99"].shape
        (80, ['observation.images.image'], (7,))
    """

    _is_told_its_epoch = False

    def __init__(
        self,
        data: Data | Sequence[Data],
        *,
        episodes: Iterable[int] | None = None,
        image_transforms: Callable[[Any], Any] | None = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        return_uint8: bool = False,
        depth_output_unit: str = "mm",
    ) -> None:
        require_choice("depth_output_unit", depth_output_unit, ("mm", "m"))
        entries = open_entries(data)
        if episodes is not None and len(entries) > 1:
            raise ValueError("episodes is for one dataset. With several, select from each.")
        wholes = [without_validation(entry.data)[0] for entry in entries]
        chosen = [whole if episodes is None else numbered_episodes(whole, episodes) for whole in wholes]
        used = features.as_lerobot(chosen, {}, None)
        meta = Metadata(used, features.declared_by(wholes), features.stored_statistics(wholes), depth_output_unit)
        offsets = {key: _as_steps(meta, key, seconds) for key, seconds in (delta_timestamps or {}).items()}
        weights, starts = weights_of(entries), starts_of(np.array([len(one) for one in chosen])).tolist()
        parts = [used[start:stop] for start, stop in pairwise(starts)] if weights else [used]
        super().__init__(
            meta, parts, offsets, weights=weights, image_transforms=image_transforms, return_uint8=return_uint8
        )
        self.features, self.fps = meta.features, meta.fps
        self.episodes = None if np.array_equal(used.episodes, range(meta.total_episodes)) else used.episodes.tolist()

    @property
    def absolute_to_relative_idx(self) -> dict[int, int] | None:
        """For LeRobot's sampler: the item of each frame's number, or None if the two are the same."""
        if isinstance(self._samples, Mix):
            raise ValueError("LeRobot's sampler cannot express weights. Give the DataLoader shuffle=True in its place.")
        if len(self) != self.num_frames:
            raise DataError(
                f"Some steps of {self.meta.data.path} lack their action or state and are no items, which LeRobot's "
                "sampler cannot express. Trim them, or give the DataLoader shuffle=True in place of that sampler."
            )
        if self.episodes is None:
            return None
        starts = starts_of(self.meta.data.source.lengths).tolist()
        frames = (frame for number in self.episodes for frame in range(starts[number], starts[number + 1]))
        return {frame: item for item, frame in enumerate(frames)}


def numbered_episodes(data: View, numbers: Iterable[int]) -> View:
    """Keep the episodes with these numbers. Where ids are not numbers, episodes count from 0 as they were opened."""
    ids = [lead + name for lead, source in data.source.as_opened for name in source.ids]
    known = {int(name): name for name in ids} if all(map(str.isdecimal, ids)) else dict(enumerate(ids))
    numbers = list(numbers)
    if unknown := [number for number in numbers if number not in known]:
        raise DataError(f"{data.path} has no episode {unknown[0]}. Its numbers are from {min(known)} to {max(known)}.")
    wanted = {known[number] for number in numbers}
    if not len(chosen := data.select(lambda episode: episode.id in wanted)):
        raise DataError(f"None of these episodes of {data.path} is left to train on, after its splits and the edits.")
    return chosen


def _as_steps(meta: Metadata, key: str, seconds: Sequence[float]) -> list[int]:
    if key not in meta.features:
        raise unknown_name("feature", key, meta.features, meta.data.path)
    if not (fps := meta.fps):
        raise ValueError(f"{meta.data.path} has no rate, which delta_timestamps need. Open it with fps=.")
    if off := [time for time in seconds if abs(time - round(time * fps) / fps) > _TOLERANCE_SECONDS]:
        raise ValueError(f"The delta_timestamps {off} of {key!r} are not multiples of 1/{fps:g} s.")
    return [round(time * fps) for time in seconds]
