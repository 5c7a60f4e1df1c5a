"""Make an episode of each bag, and a column of each value that its topics hold.

A field is aligned when it is first read, and from then on is cached. Frames are read from where they lie. Those in
compressed chunks are first copied to the cache, once for each bag.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import groupby, islice, pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.colour_order import has_colour
from demoreel.dataset.column import Column, DecodedColumn, Gap, Holes, each_distinct, runs
from demoreel.dataset.derived_columns import swap_red_and_blue
from demoreel.dataset.field import Field
from demoreel.dataset.small_columns import MarkedColumn, RowStatus, SmallColumn
from demoreel.dataset.source import Meaning, OpenOptions, Roles, Source
from demoreel.errors import DamageError, Problem, counted, listing, unknown_name
from demoreel.formats.alignment import (
    DAMAGED,
    EMPTY,
    LEAST_TOLERANCE_SECONDS,
    METHODS,
    PRESENT,
    STALE,
    USUAL_GAPS,
    take,
)
from demoreel.formats.conventions import folder_splits, numbering_notes
from demoreel.formats.large_chunks import CachedRows
from demoreel.formats.ros.clouds import PointFormat, padded
from demoreel.formats.ros.containers import NOWHERE, explaining_damage, sqlite_rows
from demoreel.formats.ros.files import SUFFIX, bags_at
from demoreel.formats.ros.index import REVISION, Bag, BagIndex, BagReader, lost_metadata
from demoreel.formats.ros.pictures import FrameFormat
from demoreel.formats.ros.protobuf_json import data_in_json
from demoreel.formats.ros.timeline import (
    OTHER_TOPICS,
    Alignment,
    Timeline,
    choose_alignment,
    choose_steps,
    dimensions_of,
    is_named_command,
)
from demoreel.formats.ros.topics import IN_JSON, Place, key_of
from demoreel.formats.ros.video import StreamIndex
from demoreel.media.mp4 import Orientation
from demoreel.media.video_index import CodecParameters
from demoreel.media.yuv import YuvFrame, write_pixels
from demoreel.runtime.executors import map_shards
from demoreel.storage.cache import Cache, Draft, Entry, Pieces, digest
from demoreel.storage.file_errors import changed_file
from demoreel.storage.locations import Location
from demoreel.storage.scattered import Span, read_scattered
from demoreel.storage.snapshot import sampled_checksum

_TIME_KEY = "timestamp"
_INDEXED_FRAMES = 2_000_000  # of one camera, whose video indexes are kept in memory. Others come from the cache again
_UNTAGGED = 2, 0  # FFmpeg's colour space and range where no container states them


def read_bags(root: Location, options: OpenOptions) -> Source:
    cache, paths = Cache(root), bags_at(root)
    base_frame = (options.get("base_frame") or "").lstrip("/") or None
    indexes, missing = _index_bags(names := _ids(root, paths), cache, base_frame)
    missing += lost_metadata(root, paths)
    if not indexes:
        return Source("ros", root, [], np.empty(0, np.int64), {}, lambda _: {}, missing=missing)
    frames = {link[end] for index in indexes for link in index.facts["links"] for end in ("parent", "child")}
    if base_frame and base_frame not in frames:
        raise unknown_name("frame", base_frame, sorted(frames), root)
    alignment = choose_alignment(root, indexes, options)
    if (topic := alignment.topic) is not None:
        missing += [_left_out(one, f"has no message of /{topic}") for one in indexes if topic not in one.topics]
        indexes = [index for index in indexes if topic in index.topics]
    version = digest(([index.bag for index in indexes], REVISION))
    timeline = Timeline(cache.load(("steps", alignment), version, partial(choose_steps, indexes, alignment)))
    episodes, ids = _Episodes(indexes, alignment, timeline, cache, version), [_id(one, names) for one in indexes]
    columns: dict[str, Column] = {}
    orders: dict[str, str] = {}
    for key in dict.fromkeys(key for index in indexes for key in index.fields):
        field, gaps = _field(key, indexes, ids)
        missing += [gap.reason for gap in gaps.values()]
        aligned, starts = _AlignedField(key, field, episodes, gaps), episodes.timeline.starts
        column = _PackedColumn(aligned) if aligned.is_packed else MarkedColumn(field, starts, aligned, aligned.gaps)
        name = f"stored/{key}" if key == _TIME_KEY else key
        if has_colour(field):
            sound = next(index for episode, index in enumerate(indexes) if episode not in gaps)
            orders[name] = sound.fields[key]["channel_order"]
        columns[name] = swap_red_and_blue(column) if orders.get(name) == "bgr" else column
    seconds = Field((), np.dtype(np.float64))
    columns[_TIME_KEY] = SmallColumn(seconds, timeline.starts, lambda: Entry({}, {"values": timeline.seconds()}))
    splits = folder_splits(names[index.bag.path] for index in indexes)
    return Source(
        "ros",
        root,
        ids,
        np.diff(timeline.starts),
        columns,
        lambda episode: _meta(indexes[episode], timeline.steps(episode)[0]),
        variant=", ".join(sorted({index.facts["kind"] for index in indexes})),
        fps=timeline.rate(),
        time_key=_TIME_KEY,
        splits={name: np.array(sorted(own), np.int64) for name, own in splits.items()},
        missing=missing,
        notes=[*map(Problem, _notes(indexes, alignment, timeline)), *numbering_notes(map(str, paths))],
        unread={key: why for one in indexes for key, why in one.unread.items() if key not in columns},
        version=version,
        meaning=_meaning(indexes, alignment, columns, orders),
        files=lambda: (file for one in indexes for file in (*one.bag.files, *one.bag.companions)),
        recording=lambda episode: _recording(indexes[episode]),
    )


def _index_bags(ids: dict[Location, str], cache: Cache, base_frame: str | None) -> tuple[list[BagIndex], list[Problem]]:
    """Return the indexes of the bags that have fields, and all that is wrong."""

    def attempt(path: Location) -> list[BagIndex] | Problem:
        try:
            return BagIndex.of(Bag.at(path), cache, base_frame)
        except DamageError as error:
            is_reset = error.problem.code == "time-backwards"  # the file is whole, and its episode is not
            return error.problem.replace(episode=ids[path]) if is_reset else error.problem

    indexes, missing = [], []
    for of_bag in map_shards(attempt, list(ids), "Reading bags"):
        if isinstance(of_bag, Problem):
            missing.append(of_bag)
            continue
        usable, found = [run for run in of_bag if run.timed_fields], of_bag[-1]
        episode = _id(usable[-1], ids) if usable else None
        missing += [problem.replace(episode=episode) for problem in found.facts["problems"]]
        if usable:
            indexes += usable
        elif reasons := [f"{key!r}, because {why}" for key, why in found.unread.items()]:
            missing.append(_left_out(found, f"has no topic that is read: {listing(reasons, 4, '; ')}"))
        elif not found.facts["problems"]:
            missing.append(_left_out(found, "holds no message"))
    return indexes, missing


def _left_out(index: BagIndex, cause: str) -> Problem:
    run = f", in run {index.run} of its clock," if len(index.facts["runs"]) > 1 else ""
    return Problem(f"{index.bag.path}{run} {cause}. It is left out.", "empty-episode", file=index.bag.path)


def _ids(root: Location, paths: Sequence[Location]) -> dict[Location, str]:
    names = [path.name if path == root else path.relative_to(root).as_posix() for path in paths]
    stems = [SUFFIX.sub("", name) for name in names]
    return dict(zip(paths, stems if len(set(stems)) == len(stems) else names, strict=True))


def _id(index: BagIndex, names: Mapping[Location, str]) -> str:
    return names[index.bag.path] + (f"/run_{index.run}" if len(index.facts["runs"]) > 1 else "")


def _field(key: str, indexes: Sequence[BagIndex], ids: list[str]) -> tuple[Field, dict[int, Gap]]:
    """Make the field as most bags have it, and a gap for each of the others.

    Bags may differ in the height and width of their pictures, in the number of their points, and in the order of joints
    that are matched by name.
    """
    found = {episode: index.fields[key] for episode, index in enumerate(indexes) if key in index.fields}
    likenesses = {episode: _likeness(about) for episode, about in found.items()}
    ((likeness, _),) = Counter(likenesses.values()).most_common(1)
    alike = [about for episode, about in found.items() if likenesses[episode] == likeness]
    ((shape, _),) = Counter(tuple(about["shape"]) for about in alike).most_common(1)
    if alike[0].get("is_cloud"):
        shape = max(tuple(about["shape"]) for about in alike)
    gaps = {}
    for episode, index in enumerate(indexes):
        path = index.bag.path
        if episode not in found:
            why = index.unread.get(key, "no message holds it")
            text, code = f"{path} has no {key!r}, because {why}.", "missing-field"
        elif likenesses[episode] != likeness:
            text = f"{path} has {key!r} as {_look(found[episode])}, but other bags as {_look(alike[0])}."
            code = "changing-field"
        else:
            continue
        gaps[episode] = Gap(0, Problem(text, code, file=path, episode=ids[episode], field=key))
    return replace(_as_field(alike[0]), shape=shape, dimensions=dimensions_of(key, alike[0])), gaps


def _as_field(about: dict[str, Any]) -> Field:
    names = tuple(about["names"]) if about["names"] else None
    return Field(tuple(about["shape"]), np.dtype(about["dtype"]), about["kind"], names, about.get("unit"))


def _likeness(about: dict[str, Any]) -> object:
    field = _as_field(about)
    if field.is_picture:
        return field.shape[2:], field.dtype, about["unit"], about["channel_order"]
    if about.get("is_cloud"):
        return field.shape[1:], field.dtype, tuple(about["columns"] or ())
    names = frozenset(field.names or ()) if about["has_joints"] else field.names
    return field.shape, field.dtype, field.kind, names, tuple(about.get("beside", ()))


def _look(about: dict[str, Any]) -> str:
    field, names = _as_field(about), about["names"] or about.get("beside")
    details = [f"of {listing(names)}" if names else None, about.get("unit"), about.get("channel_order")]
    return " ".join(filter(None, [f"{field.dtype} {field.shape}", *details]))


def _meaning(
    indexes: Sequence[BagIndex], alignment: Alignment, columns: Mapping[str, Column], orders: dict[str, str]
) -> Meaning:
    action, state = (tuple(key for key in keys if key in columns) for keys in (alignment.action, alignment.state))
    meaning = Meaning(Roles(action, state), orders)
    # Topics that are named like commands and were found to be none must not be guessed to be the action after all.
    is_settled = not action and any(is_named_command(topic) for index in indexes for topic in index.topics)
    return replace(meaning, origins={("action", ""): "files"}) if is_settled else meaning


def _recording(index: BagIndex) -> str:
    return digest((list(map(sampled_checksum, index.bag.files)), index.run))[:12]


def _meta(index: BagIndex, times: np.ndarray) -> dict[str, Any]:
    topics = {f"/{name}": {"type": about["type"], "count": about["count"]} for name, about in index.topics.items()}
    return {**index.facts["metadata"], **index.facts["custom_data"], "start_time_ns": times.item(0), "topics": topics}


def _notes(indexes: Sequence[BagIndex], alignment: Alignment, timeline: Timeline) -> list[str]:
    facts, tolerances = timeline.entry.meta, dict(alignment.tolerances)
    steps = f"come {alignment.fps:g} times a second" if alignment.fps else f"are the messages of /{alignment.topic}"
    stamped = sorted({f"/{name}" for one in indexes for name, about in one.topics.items() if about["is_stamped"]})
    stamps = f"the stamps in the headers of {listing(stamped, 4)}, and otherwise " if stamped else ""
    usual = f"{USUAL_GAPS} of its topic's usual gaps (at least {LEAST_TOLERANCE_SECONDS:g} s)"
    limit = f"{tolerances.pop(OTHER_TOPICS):g} s" if OTHER_TOPICS in tolerances else usual
    limit += "".join(f", or {seconds:g} s for /{topic}" for topic, seconds in tolerances.items())
    if alignment.action and not alignment.tolerances:
        limit += ". A commanded target holds until the next"
    notes = [
        f"Steps {steps}. To choose others, give align_to=... or fps=... Times are {stamps}those of receipt.",
        f"With align_by={alignment.method!r}, a step {METHODS[alignment.method].format(stream='topic')}.",
        f"A value is stale, and counts as absent, past {limit}. To change that, give align_tolerance=...",
    ]
    if facts["left_out"]:
        count = counted(facts["left_out"], "step")
        notes.append(f"Left out: {count} at a bag's start or end, where some topic has not begun or has ended.")
    videos = [(about["topic"], about["video"]) for one in indexes for about in one.fields.values() if "video" in about]
    if early := sum(own["before_key"] for _, own in videos):
        notes.append(f"Left out: {counted(early, 'frame')} of video before a first key frame, which cannot be decoded.")
    if shared := sorted({f"/{topic}" for topic, own in videos if own["shares_messages"]}):
        notes.append(f"Some messages of {listing(shared)} hold several frames, which are spread evenly up to the next.")
    if reset := [index.bag.path.name for index in indexes if index.run == 1]:
        notes.append(f"The recorder's clock was reset in {listing(reset)}, so each of its runs is an episode.")
    # A setting that is sent once, such as a camera's gain, is stale nearly always, and would crowd out the rest.
    repeated = {name for one in indexes for name, about in one.topics.items() if about["count"] > 1}
    repeated |= {one.fields[key]["topic"] for one in indexes for key in alignment.action if key in one.fields}
    if stale := [f"/{topic} at {count:,}" for topic, count in facts["stale"].items() if topic in repeated]:
        notes.append(f"Stale, of {counted(int(timeline.starts[-1]), 'step')}: {listing(stale)}.")
    return notes


@dataclass(frozen=True)
class _Episodes:
    """What the columns of one dataset share."""

    indexes: Sequence[BagIndex]
    alignment: Alignment
    timeline: Timeline
    cache: Cache
    version: str


class _AlignedField(RowStatus):
    """One field at every step: its values (of frames and point clouds, their places), and the status of each row."""

    def __init__(self, key: str, field: Field, episodes: _Episodes, gaps: Mapping[int, Gap]) -> None:
        name, depends_on = ("aligned", episodes.alignment, key), (episodes.version, field)
        super().__init__(
            field, partial(episodes.cache.load, name, depends_on, self._build), DAMAGED, self._why_unreadable
        )
        self.key, self.field, self.episodes, self.gaps = key, field, episodes, gaps
        self.is_packed = any("layouts" in one.fields[key] for n, one in enumerate(episodes.indexes) if n not in gaps)

    def _why_unreadable(self, row: int) -> Problem:
        index = self.episodes.indexes[int(self.episodes.timeline.starts.searchsorted(row, side="right")) - 1]
        path, topic = index.bag.path, index.fields[self.key]["topic"]
        status = self.entry().arrays["status"][row]
        if status == DAMAGED:
            cause = f"the message of /{topic} at that step is damaged"
            if "video" in index.fields[self.key]:
                cause = (
                    f"a message of /{topic} is lost since the last key frame, so that step's frame cannot be decoded"
                )
            text = f"{path}: {cause}. Leave out the episode with `select`."
            return Problem(text, "corrupt-file", file=path, field=self.key)
        what = "text" if self.field.kind == "text" else self.field.dtype
        cause = "leaves it empty" if status == EMPTY else "has no message in time"
        wider = ", or widen align_tolerance=..." if status == STALE and self.field.kind != "text" else "."
        return Problem(
            f"{path}: /{topic} {cause} at that step, and {what} has no NaN to stand for that. "
            f"Leave out such steps with Anchors(present={self.key!r}){wider}"
        )

    def _build(self) -> Draft:
        field, starts = self.field, self.episodes.timeline.starts
        shape = (len(Place._fields),) if self.is_packed else field.shape
        dtype = np.dtype(np.int64 if self.is_packed else np.int32 if field.kind == "text" else field.dtype)
        status, meta = np.full(starts[-1], PRESENT, np.uint8), dict[str, Any]()

        def blocks() -> Iterator[np.ndarray]:
            codes: dict[str, int] = {}
            for episode, (start, stop) in enumerate(pairwise(starts)):
                if episode in self.gaps:
                    yield np.zeros((stop - start, *shape), dtype)  # never served
                    continue
                values, status[start:stop] = self._episode(episode, codes)
                yield values
            meta["words"] = list(codes)

        return Draft(meta, {"values": Pieces((int(starts[-1]), *shape), dtype, blocks()), "status": status})

    def _episode(self, episode: int, codes: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
        index = self.episodes.indexes[episode]
        arrays, about, alignment = index.load(), index.fields[self.key], self.episodes.alignment
        if "chain" in about:
            return alignment.pose(index, arrays, self.key, self.episodes.timeline.steps(episode)[0])
        picks = alignment.picks(index, arrays, self.key, *self.episodes.timeline.steps(episode))
        values, status = take(arrays[f"values {self.key}"], picks, about.get("quaternion"))
        if about.get("has_joints") and self.field.names:  # another bag may name them in another order
            values = values[..., [about["names"].index(name) for name in self.field.names]]
        if self.key in alignment.action and values.dtype.kind == "f":  # ros2_control's way to give no command
            status[(status == PRESENT) & np.isnan(values).reshape(len(values), -1).any(axis=1)] = EMPTY
        if self.field.kind == "text":
            values = np.array([codes.setdefault(word, len(codes)) for word in about["words"]], np.int32)[values]
        return values, status


class _PackedColumn(DecodedColumn):
    """Frames or point clouds, which are read from their messages."""

    def __init__(self, source: _AlignedField) -> None:
        field, episodes = source.field, source.episodes
        super().__init__(field, episodes.timeline.starts, source.gaps)
        self._source = source
        self._cameras = {
            episode: _Camera(index, source.key, episodes.cache)
            for episode, index in enumerate(episodes.indexes)
            if episode not in source.gaps
        }
        self._files = [file for index in episodes.indexes for file in index.bag.files]
        self._first_files = np.cumsum([0, *(len(index.bag.files) for index in episodes.indexes)])
        layouts = {layout for camera in self._cameras.values() for layout in camera.layouts}
        self.is_video = any(camera.video for camera in self._cameras.values())
        self.sizes_vary = field.is_picture
        self._is_ready = not self.is_video and all(
            isinstance(layout, FrameFormat) and layout.is_ready(field.shape, field.dtype) for layout in layouts
        )
        kept = max(2, _INDEXED_FRAMES * len(episodes.indexes) // max(1, int(self.starts[-1])))
        self._video: Callable[[int], StreamIndex] = lru_cache(kept)(lambda episode: self._cameras[episode].stream())

    def prepare(self) -> None:
        self._source.entry()

    def holes(self) -> Holes:
        return self._source.holes

    def absent(self, rows: np.ndarray) -> np.ndarray | None:
        return self._source.absent(rows)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        episodes, places, absent = self._find(rows)
        _, files, offsets, _, starts, _, _ = places.T
        if not self._is_ready or absent.any() or (offsets == NOWHERE).any() or (starts == IN_JSON).any():
            self._read_decoded(rows, None, out)
            return
        slots = np.arange(len(rows) + 1) * self.field.nbytes
        stretches = np.stack([self._first_files[episodes] + files, offsets + starts, slots[:-1], slots[1:]], axis=1)
        read_scattered(self._files, sorted(stretches.tolist()), out.reshape(-1).view(np.uint8).data)

    def read_boxes(self, rows: np.ndarray, boxes: np.ndarray, out: np.ndarray) -> None:
        if self.is_video:
            self._read_decoded(rows, boxes, out)
        else:
            self.read(rows, out)

    def _read_decoded(self, rows: np.ndarray, boxes: np.ndarray | None, out: np.ndarray) -> None:
        for frame, slots in each_distinct(self.each_compact, self.field, rows):
            for slot in slots:
                write_pixels(frame, out[slot], None if boxes is None else boxes[slot].tolist())

    def chunks(self, rows: np.ndarray) -> np.ndarray:
        if not self.is_video:
            return rows
        episodes, places = self.locate(rows)[0], self._source.entry().arrays["values"][rows]
        in_video = np.array([bool(self._cameras[episode].video) for episode in episodes.tolist()], bool)
        return np.where(in_video, places[:, -1], places[:, 0]) + (episodes << 32)

    def each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return map(np.asarray, self.each_compact(rows))

    def each_compact(self, rows: np.ndarray) -> Iterator[np.ndarray | YuvFrame]:
        episodes, places, absent = self._find(rows)
        for start, stop in runs(episodes, absent):
            if absent[start]:
                yield from [np.full(self.field.shape, np.nan, self.field.dtype)] * (stop - start)
                continue
            repeats = list(runs(places[start:stop, 0]))  # steps that are faster than the camera share a frame
            distinct = [Place(*places[start + first].tolist()) for first, _ in repeats]
            for frame, (first, last) in zip(self._decoded(episodes.item(start), distinct), repeats, strict=True):
                yield from [frame] * (last - first)

    def _decoded(self, episode: int, places: list[Place]) -> Iterator[np.ndarray | YuvFrame]:
        camera = self._cameras[episode]
        if camera.video:
            from demoreel.media.video_decoder import decode_frames

            return decode_frames(self._video(episode), [place.number for place in places])
        decoded = camera.decoded(places)
        return decoded if self.field.is_picture else (padded(points, self.field.shape) for points in decoded)

    def _find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        episodes, _ = self.locate(rows)
        self._source.holes.require_readable(rows)
        absent = self.absent(rows)
        places = self._source.entry().arrays["values"][rows]
        return episodes, places, np.zeros(len(rows), bool) if absent is None else absent


class _Camera:
    """The frames or point clouds of one topic in one bag."""

    def __init__(self, index: BagIndex, key: str, cache: Cache) -> None:
        about = index.fields[key]
        self._index, self._bag, self._topic, self.video = index, index.bag, about["topic"], about.get("video", {})
        self.layouts: list[FrameFormat | PointFormat] = [
            PointFormat(parts[0], tuple(parts[1]), *parts[2:]) if about.get("is_cloud") else FrameFormat(*parts)
            for parts in about["layouts"]
        ]
        name, depends_on = ("frames", str(self._bag.path), self._topic), (self._bag, REVISION)
        self._cached = CachedRows(partial(cache.store, name, depends_on, lambda: Draft(blobs=self._messages())))

    def decoded(self, places: list[Place]) -> Iterator[np.ndarray]:
        for place, data in zip(places, self._data(places), strict=True):
            yield self.layouts[place.layout].decode(data, f"{self._bag.files[place.file].path}: /{self._topic}")

    def stream(self) -> StreamIndex:
        """Load the index of the topic's video."""
        stored, files = self._index.load_bag().arrays, self._bag.files
        names = ("packet_offsets", "packet_sizes", "packet_settings", "frame_packets", "frame_entries", "piece_starts")
        arrays = {name: stored[f"video {name} {self._topic}"].copy() for name in names}  # to let go of the rest
        table = stored[f"video places {self._topic}"].copy()

        def places(pieces: range) -> list[Place]:
            return [Place(*row) for row in table[pieces.start : pieces.stop].tolist()]

        def spans(pieces: range) -> list[Span]:
            in_place = [place for place in places(pieces) if place.offset != NOWHERE]
            return [(files[place.file], place.offset + max(0, place.start), place.size) for place in in_place]

        height, width = self.video["size"]
        return StreamIndex(
            files[table.item(0, 1)],
            CodecParameters(
                self.video["decoder"], b"", height, width, *_UNTAGGED, is_strict=self.video["splits_frames"]
            ),
            Orientation(),
            frame_times=np.empty(0),  # frames are asked for by number
            settings=list(map(bytes.fromhex, self.video["settings"])),
            pieces=lambda pieces: self._data(places(pieces)),
            spans_of=spans,
            topic=self._topic,
            **arrays,
        )

    def _data(self, places: list[Place]) -> Iterator[memoryview]:
        """Yield the member `data` of these messages."""
        for number, group in groupby(places, attrgetter("file")):
            alike = list(group)
            with explaining_damage(self._bag.files[number]):
                spans = [place._replace(start=0) if place.start == IN_JSON else place for place in alike]
                for place, stored in zip(alike, self._stored(spans), strict=True):
                    yield data_in_json(stored) if place.start == IN_JSON else stored

    def _stored(self, places: list[Place]) -> Iterator[memoryview]:
        """Yield the bytes at places that lie in one file."""
        file = self._bag.files[places[0].file]
        if all(place.offset != NOWHERE for place in places):
            opened = file.open()
            yield from (memoryview(opened.read(place.offset + place.start, place.size)) for place in places)
            return
        file.require_unchanged()
        if all(place.row != NOWHERE for place in places):
            messages: Iterator[bytes | bytearray] = sqlite_rows(Path(file.path), [place.row for place in places])
        else:
            messages = (self._message(place.number) for place in places)
        for place, message in zip(places, messages, strict=True):
            yield memoryview(message)[place.start : place.start + place.size]

    def _message(self, number: int) -> bytes | bytearray:
        if (cached := self._cached.get(number)) is not None:
            return cached
        for message in islice(self._messages(), number, None):
            return message
        raise changed_file(str(self._bag.path))

    def _messages(self) -> Iterator[bytes]:
        for file in self._bag.files:  # or the reader would take the change for damage, and end early
            file.require_unchanged()
        messages = (message for _, message in BagReader(self._bag).messages())
        return (bytes(message.data) for message in messages if key_of(message.channel.topic) == self._topic)
