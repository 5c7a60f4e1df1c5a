"""The steps of a conversion, and the Parquet files, videos and statistics that are made of them."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from demoreel.dataset.column import starts_of
from demoreel.dataset.field import TASK, Field
from demoreel.dataset.numbered_texts import numbered_texts
from demoreel.errors import DataError
from demoreel.formats.images import encode_lossless
from demoreel.formats.lerobot.columns import ImageColumn
from demoreel.formats.lerobot.texts import MEMBERS, list_name, stored_messages
from demoreel.formats.lerobot.writer.features import Feature
from demoreel.formats.lerobot.writer.names import (
    INDEXES,
    NUMBER,
    TIMESTAMP,
    TextList,
    points_into_tasks,
    source_list,
    texts_in_order,
)
from demoreel.formats.writing.base import Request
from demoreel.formats.writing.rows import Piece, rebatch
from demoreel.media.video_encoder import Clip, encode_video, join_clips
from demoreel.output.parts import Receipt
from demoreel.runtime.executors import Advance
from demoreel.runtime.threads import Once
from demoreel.transforms.statistics import MOST_DIMENSIONS, QUANTILES, arrays_of, measure

Entry = dict[str, Any]
_STATISTICS = ("min", "max", "mean", "std", *QUANTILES)
_LEVELS = 256
_VALUES_HELD = 1 << 20
_ROW_GROUP_BYTES = 16 << 20
_IMAGE_SHARE = 0.5  # of the pixels' size, roughly
_SAMPLED_FRAMES = 32  # of an episode, where frames would be decoded or sorted only to be measured
# Roughly, in bytes a pixel at CRF 30. They double with every few steps down.
_KEY_FRAME, _OTHER_FRAME, _CRF_STEPS_TO_DOUBLE = 0.12, 0.02, 10
DERIVED = {TIMESTAMP: Field((), np.dtype(np.float32))} | dict.fromkeys(INDEXES, NUMBER)


class Steps:
    """The values of the output's columns: the source's, and those that LeRobot derives. Episodes go by position."""

    def __init__(self, request: Request, features: Sequence[Feature]) -> None:
        self.request, self.lengths, self.fps = request, request.lengths, float(request.data.fps or 0)
        self.starts = starts_of(self.lengths)
        given = {feature.name: feature for feature in features}
        # For each column of numbers in a list, the texts to number.
        self._listed = {"task_index": given.pop(TASK, None)}
        number_keys = {text: key for key, text in numbered_texts(request.data.fields).items()}
        for texts in (feature for feature in features if feature.storage == "listed"):
            self._listed[texts.name], given[texts.name] = texts, Feature(number_keys[texts.source], texts.name, NUMBER)
        self._derived = {name: Feature("", name, field) for name, field in DERIVED.items() if name not in given}
        self.features = [*given.values(), *self._derived.values()]
        self.columns = [feature for feature in self.features if feature.storage != "video"]  # of the Parquet files
        self.row_bytes = sum(feature.field.nbytes for feature in self.columns)
        self._list_names = {name: list_name(name, given) for name in self._listed}
        self._lists = Once(self._make_lists)

    def __getstate__(self) -> dict[str, object]:
        self._lists()  # here, or each worker would go through all episodes
        return vars(self)

    def lists(self) -> dict[str, list[str]]:
        """Return the texts of the tasks, and of the subtasks and the like, by the list's name."""
        return {name: own.texts for name, own in self._lists().items()}

    def tasks(self) -> list[str]:
        return self._lists()[TASK].texts

    def tasks_of(self, episode: int) -> list[str]:
        return list(dict.fromkeys(self._texts("task_index", episode)))

    def count(self, episodes: range) -> int:
        return sum(self.lengths[episode] for episode in episodes)

    def pieces(self, feature: Feature, episode: int) -> Iterator[np.ndarray]:
        """Yield an episode's values as stored, a few steps at a time. Each is valid until the next is taken."""
        field = feature.field
        if feature.name in self._derived or (feature.name in self._listed and field.kind != "text"):
            yield self._derive(feature.name, episode).astype(field.dtype)
            return
        for piece in self.request.pieces(feature.source, episode):
            if field.kind == "text":
                self._require_utf8(feature, episode, set(piece.flat))
            yield piece.reshape(len(piece), *field.shape).astype(field.dtype, copy=False)

    def _derive(self, name: str, episode: int) -> np.ndarray:
        steps = np.arange(self.lengths[episode])
        if name in self._listed:
            return self._lists()[self._list_names[name]].numbers(self._texts(name, episode))
        if name == "episode_index":
            return np.full_like(steps, episode)
        return {TIMESTAMP: steps / self.fps, "frame_index": steps, "index": self.starts[episode] + steps}[name]

    def _texts(self, column: str, episode: int) -> list[str]:
        if (feature := self._listed[column]) is None:
            return [""] * self.lengths[episode]
        return [text for piece in self.pieces(feature, episode) for text in piece.tolist()]

    def _make_lists(self) -> dict[str, TextList]:
        """A list that any column but task_index points into begins as the source's, so that its numbers stay."""
        pointing: dict[str, list[str]] = {}
        for one in self.features:
            if points_into_tasks(one.source, self.request.data.fields):
                pointing.setdefault(TASK, ["task_index"]).append(one.source)
            elif one.source and one.name in self._listed:
                pointing.setdefault(self._list_names[one.name], []).append(one.source)
        lists = {name: TextList() for name in self._list_names.values()}
        for name, keys in pointing.items():
            lists[name] = TextList(source_list(self.request, name) or texts_in_order(self.request, keys))
        for column, name in self._list_names.items():
            for episode in range(len(self.lengths)):
                texts = dict.fromkeys(self._texts(column, episode))
                lists[name].add(text for text in texts if text or column == "task_index")  # the others have NO_TEXT
        return lists

    def _require_utf8(self, feature: Feature, episode: int, texts: set[str]) -> None:
        for text in texts:
            try:
                text.encode()
            except UnicodeEncodeError:
                raise DataError(
                    f"{self.request.data.path}: {feature.source!r} of episode {self.request.data[episode].id} holds "
                    "bytes that are not UTF-8, which LeRobot cannot store. Leave the field out, or rewrite the text."
                ) from None


class ColourHistogram:
    """Counts the levels of 8-bit frames as they pass, which gives exact statistics in little memory."""

    def __init__(self, channels: int) -> None:
        self._counts = np.zeros((channels, _LEVELS), np.int64)
        self._total, self._frames = self._counts.copy(), 0
        self._episodes: list[Entry] = []

    def add(self, frames: np.ndarray) -> None:
        from PIL import Image  # several times faster than NumPy at this

        tall = np.ascontiguousarray(frames).reshape(-1, *frames.shape[2:])
        image = Image.fromarray(tall[..., 0] if len(self._counts) == 1 else tall)
        self._counts += np.reshape(image.histogram(), self._counts.shape)
        self._frames += len(frames)

    def end_episode(self) -> None:
        self._episodes.append(_of_counts(self._counts, self._frames))
        self._total += self._counts
        self._counts[:], self._frames = 0, 0

    def receipt(self) -> Receipt:
        """Return, as JSON, the counts of all frames, and under "episodes" the statistics of each episode."""
        return {"counts": self._total.tolist(), "episodes": self._episodes}


@dataclass(frozen=True)
class DataFile:
    """The part that is one Parquet file of steps. No row group spans two episodes, as LeRobot writes them."""

    name: str
    steps: Steps
    episodes: range

    @property
    def work(self) -> int:
        return self.steps.count(self.episodes) * self.steps.row_bytes

    @property
    def expected_bytes(self) -> int:
        shares = (one.field.nbytes * (_IMAGE_SHARE if one.field.is_picture else 1) for one in self.steps.columns)
        return math.ceil(self.steps.count(self.episodes) * sum(shares))

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        features, size = self.steps.columns, self.steps.row_bytes
        colours = {one.name: ColourHistogram(one.field.shape[2]) for one in features if counts_colours(one)}
        with closing(TableWriter(out, features)) as table:
            for episode in self.episodes:
                most = min(max(1, _ROW_GROUP_BYTES // size), self.steps.lengths[episode])
                each = (self._values(one, episode, most, colours.get(one.name)) for one in features)
                for values in zip(*each, strict=True):
                    table.add(values)
                    advance(len(values[0]) * size)
                for counter in colours.values():
                    counter.end_episode()
        return {name: counter.receipt() for name, counter in colours.items()}

    def _values(
        self, feature: Feature, episode: int, most: int, colours: ColourHistogram | None
    ) -> Iterator[np.ndarray | list[bytes]]:
        request, stored = self.steps.request, None
        if feature.keeps_bytes:
            column, number = cast(tuple[ImageColumn, int], request.origin(feature.source, episode))
            stored = column.encoded(np.arange(*column.starts[number : number + 2]))
        for _, values in rebatch(_numbered(self.steps.pieces(feature, episode)), most):
            if colours is not None:
                colours.add(values)
            yield values if stored is None else [bytes(image) for image in islice(stored, len(values))]


def _numbered(pieces: Iterator[np.ndarray]) -> Iterator[Piece]:
    row = 0
    for values in pieces:
        yield Piece(row, values)
        row += len(values)


class TableWriter:
    """Writes the steps of these features, of which none is a video, to one Parquet file. Close it to end the file."""

    def __init__(self, out: IO[bytes], features: Sequence[Feature]) -> None:
        # Hugging Face's `datasets` decodes only those images that the file's own metadata declares.
        images = {feature.name: {"_type": "Image"} for feature in features if feature.storage == "image"}
        metadata = {"huggingface": json.dumps({"info": {"features": images}})}
        self._features = features
        self._schema = pa.schema([(feature.name, _type_of(feature)) for feature in features], metadata)
        self._writer = pq.ParquetWriter(out, self._schema, write_page_checksum=True)

    def add(self, columns: Sequence[np.ndarray | list[bytes]]) -> None:
        """Write one row group from each feature's values. Images are given as frames, or as a list of image files."""
        arrays = [_to_arrow(feature, values) for feature, values in zip(self._features, columns, strict=True)]
        self._writer.write_table(pa.Table.from_arrays(arrays, schema=self._schema))

    def close(self) -> None:
        self._writer.close()


def _to_arrow(feature: Feature, values: np.ndarray | list[bytes]) -> Any:
    if isinstance(values, np.ndarray) and feature.storage != "image":
        return _messages(values, _type_of(feature)) if feature.storage == "messages" else _nested(values)
    images = values if isinstance(values, list) else map(encode_lossless, values)
    return pa.array([{"bytes": image} for image in images], _type_of(feature))


def _type_of(feature: Feature) -> Any:
    if feature.storage == "image":
        return pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    if feature.storage == "messages":
        types = {"timestamp": pa.float32(), "tool_calls": pa.list_(pa.string())}
        return pa.list_(pa.struct([(member, types.get(member, pa.string())) for member in MEMBERS[feature.name]]))
    return _nested(np.empty((0, *feature.field.shape), feature.field.dtype)).type


def _nested(values: np.ndarray) -> Any:
    """A vector is a list of fixed size, and an array is lists of free size, as `datasets` stores them."""
    array = pa.array(values.reshape(-1), pa.string() if values.dtype.hasobject else None)
    if values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(array, values.shape[1])
    for size in reversed(values.shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array


def _messages(texts: np.ndarray, kind: Any) -> Any:
    positions: dict[str, int] = {}
    rows = [positions.setdefault(text, len(positions)) for text in texts.tolist()]
    try:
        return pa.array(list(map(stored_messages, positions)), kind).take(rows)
    except (ValueError, TypeError, AttributeError) as error:
        raise DataError(f"A language column holds text that is no list of messages ({error}). Rename it.") from error


@dataclass(frozen=True)
class VideoFile:
    """The part that is one video, with some episodes of one camera."""

    name: str
    steps: Steps
    camera: Feature
    episodes: range
    threads: int = 1

    @property
    def work(self) -> int:
        return self.steps.count(self.episodes) * self.camera.field.nbytes

    @property
    def expected_bytes(self) -> int:
        if (encoding := self.camera.encoding) is None:
            return sum(self.camera.clips[episode].size for episode in self.episodes)
        per_pixel = _OTHER_FRAME + (_KEY_FRAME - _OTHER_FRAME) / encoding.keyframe_interval
        return math.ceil(self.work / 3 * per_pixel * 2 ** ((30 - encoding.crf) / _CRF_STEPS_TO_DOUBLE))

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        camera, (height, width, channels) = self.camera, self.camera.field.shape
        colours = ColourHistogram(channels) if counts_colours(camera) else None
        if camera.encoding is None:
            cuts = (self._cut(episode, colours, advance) for episode in self.episodes)
            join_clips(out, cuts, self.steps.fps, max(camera.clips[episode].delay for episode in self.episodes))
        else:
            clips = (self._frames(episode, colours, advance) for episode in self.episodes)
            encode_video(out, clips, (height, width), self.steps.fps, camera.encoding, self.threads)
        return {camera.name: colours.receipt()} if colours else {}

    def _frames(self, episode: int, colours: ColourHistogram | None, advance: Advance) -> Iterator[np.ndarray]:
        for frames in self.steps.pieces(self.camera, episode):
            if colours:
                colours.add(frames)
            yield from frames
            advance(frames.nbytes)
        if colours:
            colours.end_episode()

    def _cut(self, episode: int, colours: ColourHistogram | None, advance: Advance) -> Clip:
        if colours:
            for frame in _sampled_frames(self.steps, self.camera, episode):
                colours.add(frame[None])
            colours.end_episode()
        advance(self.steps.lengths[episode] * self.camera.field.nbytes)
        return self.camera.clips[episode].cut()


class Statistics:
    """The statistics of an output's features. `receipts` are those of its files, in order."""

    def __init__(self, steps: Steps, receipts: Sequence[Receipt]) -> None:
        self._steps = steps
        self._features = [feature for feature in steps.features if is_measured(feature)]
        cameras = [feature.name for feature in self._features if counts_colours(feature)]
        self._counts = {name: [receipt[name] for receipt in receipts if name in receipt] for name in cameras}
        self._colours = {name: [one for part in self._counts[name] for one in part["episodes"]] for name in cameras}

    def of_episode(self, episode: int) -> dict[str, Entry]:
        return {
            one.name: self._colours[one.name][episode] if counts_colours(one) else self._of_values(one, [episode])
            for one in self._features
        }

    def of_all(self) -> dict[str, Entry]:
        every = range(len(self._steps.lengths))
        return {
            one.name: merge_colours(self._counts[one.name])
            if one.name in self._colours
            else self._of_values(one, every)
            for one in self._features
        }

    def _of_values(self, feature: Feature, episodes: Sequence[int]) -> Entry:
        steps, shape = self._steps, statistics_shape(feature)
        is_sampled = feature.storage != "values" or math.prod(feature.field.shape) > MOST_DIMENSIONS

        def blocks() -> Iterator[np.ndarray]:
            for episode in episodes:
                pieces = _sampled_frames(steps, feature, episode) if is_sampled else steps.pieces(feature, episode)
                yield from (piece.reshape(-1, *shape) for piece in pieces)

        count = sum(min(steps.lengths[one], _SAMPLED_FRAMES) if is_sampled else steps.lengths[one] for one in episodes)
        return value_statistics(blocks, shape, count)


def _sampled_frames(steps: Steps, feature: Feature, episode: int) -> Iterator[np.ndarray]:
    rows = steps.request.rows(feature.source, episode)
    chosen = np.linspace(0, len(rows) - 1, min(len(rows), _SAMPLED_FRAMES)).round().astype(np.int64)
    return steps.request.column(feature.source).each(rows[chosen])


def merge_colours(receipts: Sequence[Receipt]) -> Entry:
    """Return the statistics of all the frames that several `ColourHistogram` have counted."""
    counts = np.sum([receipt["counts"] for receipt in receipts], axis=0)
    return _of_counts(counts, sum(episode["count"][0] for receipt in receipts for episode in receipt["episodes"]))


def value_statistics(blocks: Callable[[], Iterator[np.ndarray]], shape: tuple[int, ...], count: int) -> Entry:
    """Return the statistics of `count` steps of this shape. `blocks` yields their values, each time it is called."""
    found = arrays_of(measure(blocks, shape, held=_VALUES_HELD))
    return {name: found[name].tolist() for name in _STATISTICS} | {"count": [count]}


def counts_colours(feature: Feature) -> bool:
    """Tell whether a feature is measured by `ColourHistogram`."""
    return feature.storage != "values" and feature.field.dtype == np.uint8


def is_measured(feature: Feature) -> bool:
    if feature.storage in ("image", "video"):
        return True
    # LeRobot refuses statistics under a name with "image" in it unless they are shaped like a camera's.
    is_narrow = statistics_shape(feature)[-1] <= MOST_DIMENSIONS
    return feature.field.kind != "text" and is_narrow and "image" not in feature.name


def statistics_shape(feature: Feature) -> tuple[int, ...]:
    """LeRobot measures an array along its last axis alone, and cannot add its own episodes to any other shape."""
    return feature.field.shape[-1:] or (1,) if feature.storage == "values" else (1, 1, 1)


def _of_counts(counts: np.ndarray, frames: int) -> Entry:
    """Return statistics on a scale of 0 to 1. Quantiles follow NumPy's linear rule, as those of numbers do."""
    levels, pixels = np.arange(_LEVELS), int(counts[0].sum())
    mean = counts @ levels / pixels
    std = np.sqrt((counts * (levels - mean[:, None]) ** 2).sum(axis=1) / pixels)
    positions = np.array([0, 1, *QUANTILES.values()]) * (pixels - 1)
    below, above = (
        np.array([ends.searchsorted(ranks, side="right") for ends in counts.cumsum(axis=1)]).T
        for ranks in (np.floor(positions), np.ceil(positions))
    )
    least, most, *quantiles = below + (above - below) * (positions % 1)[:, None]
    found = zip(_STATISTICS, (least, most, mean, std, *quantiles), strict=True)
    return {name: (values / (_LEVELS - 1)).reshape(-1, 1, 1).tolist() for name, values in found} | {"count": [frames]}
