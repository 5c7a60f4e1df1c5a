"""Make an episode of each bag, and a column of each value that its topics hold."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.colour_order import has_colour
from demoreel.dataset.column import Column, Gap
from demoreel.dataset.derived_columns import swap_red_and_blue
from demoreel.dataset.field import Field
from demoreel.dataset.small_columns import MarkedColumn, SmallColumn
from demoreel.dataset.source import Meaning, OpenOptions, Roles, Source
from demoreel.errors import DamageError, Problem, counted, listing
from demoreel.formats.alignment import LEAST_TOLERANCE_SECONDS, METHODS, USUAL_GAPS
from demoreel.formats.conventions import numbering_notes
from demoreel.formats.ros.columns import AlignedField, Episodes, FrameColumn
from demoreel.formats.ros.files import SUFFIX, bags_at
from demoreel.formats.ros.index import REVISION, Bag, BagIndex, lost_metadata
from demoreel.formats.ros.timeline import (
    OTHER_TOPICS,
    Alignment,
    Timeline,
    action_and_state,
    choose_steps,
    default_topic,
    dimensions_of,
    is_named_command,
    named_topic,
)
from demoreel.runtime.executors import map_shards
from demoreel.storage.cache import Cache, Entry, digest
from demoreel.storage.locations import Location
from demoreel.storage.snapshot import sampled_checksum

_TIME_KEY = "timestamp"


def read_bags(root: Location, options: OpenOptions) -> Source:
    cache, paths = Cache(root), bags_at(root)
    indexes, missing = _index_bags(names := _ids(root, paths), cache)
    missing += lost_metadata(root, paths)
    if not indexes:
        return Source("ros", root, [], np.empty(0, np.int64), {}, lambda _: {}, missing=missing)
    alignment = _alignment(root, indexes, options)
    if (topic := alignment.topic) is not None:
        missing += [_left_out(one, f"has no message of /{topic}") for one in indexes if topic not in one.topics]
        indexes = [index for index in indexes if topic in index.topics]
    version = digest(([index.bag for index in indexes], REVISION))
    timeline = Timeline(cache.load(("steps", alignment), version, partial(choose_steps, indexes, alignment)))
    episodes, ids = Episodes(indexes, alignment, timeline, cache, version), [_id(one, names) for one in indexes]
    columns: dict[str, Column] = {}
    orders: dict[str, str] = {}
    for key in dict.fromkeys(key for index in indexes for key in index.fields):
        field, gaps = _field(key, indexes, ids)
        missing += [gap.reason for gap in gaps.values()]
        aligned, starts = AlignedField(key, field, episodes, gaps), episodes.timeline.starts
        column = FrameColumn(aligned) if field.is_picture else MarkedColumn(field, starts, aligned, aligned.gaps)
        name = f"stored/{key}" if key == _TIME_KEY else key
        if has_colour(field):
            sound = next(index for episode, index in enumerate(indexes) if episode not in gaps)
            orders[name] = sound.fields[key]["channel_order"]
        columns[name] = swap_red_and_blue(column) if orders.get(name) == "bgr" else column
    seconds = Field((), np.dtype(np.float64))
    columns[_TIME_KEY] = SmallColumn(seconds, timeline.starts, lambda: Entry({}, {"values": timeline.seconds()}))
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
        missing=missing,
        notes=[*map(Problem, _notes(indexes, alignment, timeline)), *numbering_notes(map(str, paths))],
        unread={key: why for one in indexes for key, why in one.facts["unread"].items() if key not in columns},
        version=version,
        meaning=_meaning(indexes, alignment, columns, orders),
        files=lambda: (file for one in indexes for file in (*one.bag.files, *one.bag.companions)),
        recording=lambda episode: _recording(indexes[episode]),
    )


def _index_bags(ids: dict[Location, str], cache: Cache) -> tuple[list[BagIndex], list[Problem]]:
    """Return the indexes of the bags that have fields, and all that is wrong."""

    def attempt(path: Location) -> list[BagIndex] | Problem:
        try:
            return BagIndex.of(Bag.at(path), cache)
        except DamageError as error:
            is_reset = error.problem.code == "time-backwards"  # the file is whole, and its episode is not
            return error.problem.replace(episode=ids[path]) if is_reset else error.problem

    indexes, missing = [], []
    for runs in map_shards(attempt, list(ids), "Reading bags"):
        if isinstance(runs, Problem):
            missing.append(runs)
            continue
        usable, found = [run for run in runs if run.fields], runs[-1]
        episode = _id(usable[-1], ids) if usable else None
        missing += [problem.replace(episode=episode) for problem in found.facts["problems"]]
        if usable:
            indexes += usable
        elif reasons := [f"{key!r}, because {why}" for key, why in found.facts["unread"].items()]:
            missing.append(_left_out(found, f"has no topic that is read: {listing(reasons, 4, '; ')}"))
        elif not found.facts["problems"]:
            missing.append(_left_out(found, "holds no message"))
    return indexes, missing


def _left_out(index: BagIndex, cause: str) -> Problem:
    run = f", in run {index.run} of its clock," if len(index.facts["runs"]) > 1 else ""
    return Problem(f"{index.bag.path}{run} {cause}. It is left out.", "empty-episode", file=index.bag.path)


def _alignment(root: Location, indexes: Sequence[BagIndex], options: OpenOptions) -> Alignment:
    action, state = action_and_state(indexes)
    topic, fps = None, None
    if options.get("align_to") is not None:
        topic = named_topic(root, indexes, options.get("align_to"))
    elif options.fps is not None:
        fps = float(options.fps)
    else:
        topic = default_topic(root, indexes, action)
    return Alignment(topic, fps, options.get("align_by") or "hold", _tolerances(root, indexes, options), action, state)


def _tolerances(root: Location, indexes: Sequence[BagIndex], options: OpenOptions) -> dict[str, float]:
    given, found = options.get("align_tolerance"), dict[str, float]()
    if not isinstance(given, Mapping):
        given = {} if given is None else {OTHER_TOPICS: given}
    for name, seconds in given.items():
        topic = name if name == OTHER_TOPICS else named_topic(root, indexes, name)
        if found.setdefault(topic, float(seconds)) != seconds:
            raise ValueError(f"align_tolerance gives more than one number of seconds for /{topic}.")
    return dict(sorted(found.items()))


def _ids(root: Location, paths: Sequence[Location]) -> dict[Location, str]:
    names = [path.name if path == root else path.relative_to(root).as_posix() for path in paths]
    stems = [SUFFIX.sub("", name) for name in names]
    return dict(zip(paths, stems if len(set(stems)) == len(stems) else names, strict=True))


def _id(index: BagIndex, names: Mapping[Location, str]) -> str:
    return names[index.bag.path] + (f"/run_{index.run}" if len(index.facts["runs"]) > 1 else "")


def _field(key: str, indexes: Sequence[BagIndex], ids: list[str]) -> tuple[Field, dict[int, Gap]]:
    """Make the field as most bags have it, and a gap for each of the others.

    Bags may differ in the height and width of their pictures, and in the order of joints that are matched by name.
    """
    found = {episode: index.fields[key] for episode, index in enumerate(indexes) if key in index.fields}
    likenesses = {episode: _likeness(about) for episode, about in found.items()}
    ((likeness, _),) = Counter(likenesses.values()).most_common(1)
    alike = [about for episode, about in found.items() if likenesses[episode] == likeness]
    ((shape, _),) = Counter(tuple(about["shape"]) for about in alike).most_common(1)
    gaps = {}
    for episode, index in enumerate(indexes):
        path = index.bag.path
        if episode not in found:
            why = index.facts["unread"].get(key, "no message holds it")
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
    return {**index.facts["custom_data"], "start_time_ns": times.item(0), "topics": topics}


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
    if reset := [index.bag.path.name for index in indexes if index.run == 1]:
        notes.append(f"The recorder's clock was reset in {listing(reset)}, so each of its runs is an episode.")
    # A setting that is sent once, such as a camera's gain, is stale nearly always, and would crowd out the rest.
    repeated = {name for one in indexes for name, about in one.topics.items() if about["count"] > 1}
    repeated |= {one.fields[key]["topic"] for one in indexes for key in alignment.action if key in one.fields}
    if stale := [f"/{topic} at {count:,}" for topic, count in facts["stale"].items() if topic in repeated]:
        notes.append(f"Stale, of {counted(int(timeline.starts[-1]), 'step')}: {listing(stale)}.")
    return notes
