"""The index of a bag, which one pass builds: the times of each topic, its values, and where its frames are."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from demoreel.errors import DamageError, Problem, counted
from demoreel.formats.alignment import even_rate, is_continuous
from demoreel.formats.ros import LOG_SUFFIX, containers, poses
from demoreel.formats.ros.containers import Message, Metadata
from demoreel.formats.ros.files import METADATA, METADATA_KEY, SUFFIX, annotations_of, bag_files
from demoreel.formats.ros.topics import Topic, TopicData, clock_resets, key_of
from demoreel.storage.cache import Cache, Draft, Entry
from demoreel.storage.decoding import Object, get_entry
from demoreel.storage.documents import read_document
from demoreel.storage.files import SourceFile, natural_key
from demoreel.storage.locations import Location, as_path

# Raise this with any change to what an index holds or how steps are aligned.
REVISION = 6


@dataclass(frozen=True)
class Bag:
    """The files of one recording."""

    path: Location  # a file, or the folder of a ROS 2 bag
    files: list[SourceFile]
    companions: list[SourceFile]  # the metadata and write-ahead logs

    @classmethod
    def at(cls, path: Location) -> "Bag":
        paths = bag_files(path) if path.is_dir() else [path, *annotations_of(path)]
        others = [path / METADATA, *(as_path(f"{file}{LOG_SUFFIX}") for file in paths)]
        files = [SourceFile.at(file) for file in paths if not path.is_dir() or file.exists()]
        return cls(path, files, [SourceFile.at(other) for other in others if other.exists()])


@dataclass(frozen=True)
class BagIndex:
    """The index of one run of the recorder's clock, which is nearly always the whole bag.

    It holds the facts, and loads the arrays when asked: a dataset's messages together may not fit in memory.
    """

    bag: Bag
    facts: dict[str, Any]  # of the whole bag
    load_bag: Callable[[], Entry]
    run: int = 0
    base_frame: str | None = None  # in which poses are given

    @classmethod
    def of(cls, bag: Bag, cache: Cache, base_frame: str | None) -> list["BagIndex"]:
        arguments = ("bag index", str(bag.path)), (bag, REVISION), partial(_build_index, bag)
        load: Callable[[], Entry]
        if stored := cache.store(*arguments):
            facts, load = stored.meta, partial(cache.load, *arguments)
        else:
            entry = _build_index(bag).in_memory()
            facts, load = entry.meta, lambda: entry
        return [cls(bag, facts, load, run, base_frame) for run in range(len(facts["runs"]))]

    @property
    def topics(self) -> dict[str, dict[str, Any]]:
        """The type, the count, the first row and the pace of every topic that has messages."""
        return self.facts["runs"][self.run]

    @cached_property
    def fields(self) -> dict[str, dict[str, Any]]:
        """The `Series.about` of each key, with its topic."""
        own = {key: about for key, about in self.facts["fields"].items() if about["topic"] in self.topics}
        return own | {key: about for key, about in self._poses[0].items() if key not in own}

    @cached_property
    def timed_fields(self) -> dict[str, dict[str, Any]]:
        """The fields that have a say in which steps there are. Poses and point clouds have one only if alone."""
        usual = {key: about for key, about in self.fields.items() if not about.get("is_extra")}
        return usual or {key: about for key, about in self.fields.items() if about["topic"] in self.topics}

    @property
    def unread(self) -> dict[str, str]:
        return self.facts["unread"] | self._poses[1]

    @cached_property
    def _poses(self) -> tuple[dict[str, Any], dict[str, str]]:
        return poses.pose_fields(self.facts["links"], self.base_frame)

    @property
    def ends_early(self) -> bool:
        return self.facts["ends_early"] and self.run == len(self.facts["runs"]) - 1

    def load(self) -> dict[str, np.ndarray]:
        """Load the arrays "times <topic>", "values <key>", "states <key>" and "link <number>"."""
        arrays, owners = self.load_bag().arrays, {f"times {topic}": about for topic, about in self.topics.items()}
        for key, about in self.fields.items():
            if "chain" not in about:
                owners[f"values {key}"] = owners[f"states {key}"] = self.topics[about["topic"]]
        links = {name: rows for name, rows in arrays.items() if name.startswith("link ")}  # of every run
        return links | {name: arrays[name][own["first"] : own["first"] + own["count"]] for name, own in owners.items()}


def _build_index(bag: Bag) -> Draft:
    reader, topics = BagReader(bag), dict[str, Topic]()
    for number, (file, message) in enumerate(reader.messages()):
        if (name := key_of(message.channel.topic)) not in topics:
            topics[name] = Topic(message.channel)
        topics[name].add(number, file, message)
    resets, seconds = clock_resets([publisher for topic in topics.values() for publisher in topic.stored()])
    if resets is None:
        text = (
            f"{bag.path}: the recorder's clock goes back by {seconds:.3g} s, and the messages are not stored in the "
            "order of their arrival, so the runs cannot be told apart. Write each run to a bag of its own."
        )
        raise DamageError(text, "time-backwards", file=bag.path, seconds=seconds)
    gathered = {name: topic.finish(resets) for name, topic in sorted(topics.items())}
    arrays: dict[str, np.ndarray] = {}
    fields: dict[str, dict[str, Any]] = {}
    unread: dict[str, str] = {}
    for name, found in gathered.items():
        arrays[f"times {name}"] = found.times
        for key, series in found.series.items():
            if key in fields:
                unread[f"{key} of /{name}"] = "another topic has that key"
                continue
            fields[key] = {**series.about, "topic": name}
            arrays[f"values {key}"], arrays[f"states {key}"] = series.values, series.states
        arrays |= {f"video {part} {name}": values for part, values in found.arrays.items()}
        unread |= topics[name].unread
    damage = [_damage(bag, topic) for topic in topics.values() if topic.damaged]
    damage += [_lost_frames(bag, about) for about in fields.values() if about.get("video", {}).get("lost")]
    links = _merge_links(topics, gathered)
    arrays |= {f"link {number}": rows for number, (_, rows) in enumerate(links)}
    custom = reader.declared.get("custom_data")
    facts = {
        "kind": reader.kind,
        "ends_early": reader.ends_early,
        "runs": [_describe_run(topics, gathered, run) for run in range(len(resets) + 1)],
        "fields": fields,
        "links": [about for about, _ in links],
        "unread": unread,
        "metadata": {name: own for name, own in reader.metadata.items() if name != "rosbag2"},  # metadata.yaml again
        "problems": reader.problems + damage,
        "custom_data": {str(key): str(value) for key, value in custom.items()} if isinstance(custom, dict) else {},
    }
    return Draft(facts, arrays)


def _merge_links(topics: dict[str, Topic], gathered: dict[str, TopicData]) -> list[tuple[dict[str, Any], np.ndarray]]:
    """Return the facts of each link between two frames, and its transforms from all topics in order of time."""
    found: dict[tuple[str, str, str], dict[str, np.ndarray]] = {}
    for name, data in gathered.items():
        for frames, rows in data.links.items():
            found.setdefault((poses.tree_of(name), *frames), {})[name] = rows
    links = []
    for (tree, parent, child), by_topic in found.items():
        rows, topic = np.concatenate(list(by_topic.values())), min(by_topic, key=poses.is_static)
        about = {"tree": tree, "parent": parent, "child": child, "topic": topic, "is_static": poses.is_static(topic)}
        # Foxglove has no static transforms. One that never changes is sent once.
        about["holds"] = about["is_static"] or (len(rows) == 1 and topics[topic].type.startswith("foxglove"))
        links.append((about, rows[np.lexsort((rows["time"], rows["run"]))]))
    return links


def _describe_run(topics: dict[str, Topic], gathered: dict[str, TopicData], run: int) -> dict[str, dict[str, Any]]:
    times = {name: found.times[found.edges[run] : found.edges[run + 1]] for name, found in gathered.items()}
    duration = max((int(own[-1] - own[0]) for own in times.values() if len(own)), default=0)
    return {
        name: {
            "type": topics[name].type,
            "count": len(own),
            "first": gathered[name].edges[run],
            "is_stamped": gathered[name].is_stamped[run],
            "is_even": even_rate(np.diff(own)) is not None,
            "is_stream": is_continuous(own, duration),
        }
        for name, own in times.items()
        if len(own)
    }


def _damage(bag: Bag, topic: Topic) -> Problem:
    count, total = len(topic.damaged), len(topic.times)
    text = (
        f"{bag.path}: {count:,} of {counted(total, 'message')} of /{topic.name} cannot be read: {topic.first_damage}."
    )
    code = "empty-frame" if topic.first_damage.endswith("empty") else "corrupt-file"
    return Problem(text, code, file=bag.path, damaged=count, messages=total)


def _lost_frames(bag: Bag, about: dict[str, Any]) -> Problem:
    lost, total = about["video"]["lost"], about["video"]["frames"]
    text = (
        f"{bag.path}: {lost:,} of {counted(total, 'frame')} of /{about['topic']} cannot be decoded: "
        "a message of its video is lost, and with it the frames up to the next key frame."
    )
    return Problem(text, "corrupt-file", file=bag.path, damaged=lost, messages=total)


@dataclass
class BagReader:
    """One pass over a bag. It gives one unbroken stretch, so that steps on either side of a loss are not neighbours."""

    bag: Bag
    problems: list[Problem] = field(default_factory=list)
    kind: str = ""
    ends_early: bool = False
    declared: dict[str, Any] = field(default_factory=dict)
    metadata: Metadata = field(default_factory=dict)

    def messages(self) -> Iterator[tuple[int, Message]]:
        """Yield each message with the number of its file."""
        numbers, count = {as_path(file.path).name: number for number, file in enumerate(self.bag.files)}, 0
        names = self._names(list(numbers))
        for position, name in enumerate(names):
            try:
                if name not in numbers:
                    path = self.bag.path / name
                    raise DamageError(f"{path} is missing. Finish the copy.", "missing-file", file=path)
                file = self.bag.files[numbers[name]]
                self.kind = containers.kind_of(file)
                for message in containers.messages(file, self.metadata):
                    count += 1
                    yield numbers[name], message
            except DamageError as error:
                self.problems.append(error.problem)
                self.ends_early = bool(count)
                if count and (later := names[position + 1 :]):
                    text = f"{self.bag.path} is read up to the damage, without its last {counted(len(later), 'file')}."
                    self.problems.append(Problem(text, "missing-rows", file=self.bag.path / later[0]))
                    return
        if not self.problems and count < (expected := self.declared.get("message_count", 0)):
            text = f"{self.bag.path / METADATA} counts {counted(expected, 'message')}, and the bag holds {count:,}."
            self.problems.append(Problem(text, "missing-rows", file=self.bag.path, expected=expected, found=count))

    def _names(self, found: list[str]) -> list[str]:
        """Return the files that the metadata lists, or without it those that are there."""
        if not self.bag.path.is_dir():
            return found
        try:
            self.declared = _read_metadata(self.bag.path / METADATA)
        except DamageError as error:
            self.problems.append(error.problem.replace(code="bad-metadata", file=self.bag.path / METADATA))
            return found
        listed = {PurePosixPath(str(name)).name for name in self.declared["relative_file_paths"]}
        # Old releases list a file without its suffix, and people unpack a file and leave the list as it was.
        by_stem = {SUFFIX.sub("", name): name for name in found}
        names = {name if name in found else by_stem.get(SUFFIX.sub("", name), name) for name in listed}
        if len(names) == len(found) == 1:  # renamed
            return found
        unlisted = [name for stem, name in by_stem.items() if stem not in {SUFFIX.sub("", name) for name in names}]
        for name in unlisted:
            text = f"{self.bag.path / METADATA} does not list {name}, so that is not read. Run `ros2 bag reindex`."
            self.problems.append(Problem(text, "bad-metadata", file=self.bag.path / METADATA))
        return sorted(names, key=natural_key)


def _read_metadata(path: Location) -> dict[str, Any]:
    declared: Any = read_document(path).get(METADATA_KEY)
    with suppress(ValueError):
        get = partial(get_entry, declared)
        topics = get("topics_with_message_count", list[Object] | None) or []
        counts = [get_entry(topic, "message_count", Any) for topic in topics]
        get("relative_file_paths", list[Any])
        if get("version", Any) and (get("message_count", int) == 0 or counts):
            return declared
    raise DamageError(
        f"{path} is cut off or malformed. The bag is read without it; `ros2 bag reindex` writes it again."
    )


def lost_metadata(root: Location, paths: list[Location]) -> list[Problem]:
    """Report ROS 2 bags without metadata, which is written last. Their files are named after their folder."""
    problems: dict[Location, Problem] = {}
    for path in paths if root.is_dir() else []:
        metadata = path.parent / METADATA
        if re.fullmatch(rf"{re.escape(path.parent.name)}(_0)?\.(mcap|db3)(\.zstd)?", path.name):
            state, code = ("unreadable", "bad-metadata") if metadata.exists() else ("missing", "missing-file")
            text = (
                f"{metadata} is {state}, as an interrupted recording leaves it, so each file beside it is an episode. "
                "Run `ros2 bag reindex`."
            )
            problems[metadata] = Problem(text, code, file=metadata)
    return list(problems.values())
