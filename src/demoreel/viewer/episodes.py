"""What an episode's page needs, apart from frames and curves: its fields, its clock and its bands."""

from contextlib import suppress
from typing import Any

from demoreel.dataset.episode import EpisodeView
from demoreel.dataset.view import View
from demoreel.errors import DataError, UnknownNameError
from demoreel.formats.outline import preview
from demoreel.render.display import camera_keys, is_drawable, recorded_times, title_of
from demoreel.render.histograms import dimension_labels
from demoreel.tools.info import first_tasks
from demoreel.tools.timeline import Timeline, timeline
from demoreel.viewer.viewed import Viewed

_MOST_CAMERAS = 6  # shown at first
_MOST_META = 100


def describe_episode(viewed: Viewed, position: int) -> dict[str, Any]:
    data, episode, ids = viewed.data, viewed.data[position], viewed.ids
    return {
        "dataset": title_of(data.source),
        "position": position,
        "episodes": len(data),
        "id": episode.id,
        "previous": ids[position - 1] if position else None,
        "next": ids[position + 1] if position + 1 < len(ids) else None,
        "length": len(episode),
        "task": first_tasks(data.select([position]))[0],
        "meta": _meta(episode),
        "fps": data.fps,
        "times": None if (times := recorded_times(episode)) is None else times.round(6).tolist(),
        "cameras": _cameras(data),
        "curves": _curve_fields(viewed),
        "hasRecipe": viewed.recipe is not None,
        "mark": viewed.marks.of([episode.id]).get(episode.id, {}),
        "marksFile": str(viewed.marks.path),
    }


def bands(one_episode: View) -> list[dict[str, Any]]:
    """For each discrete value, the steps at which it changes and what it is from there on; None where absent."""
    try:
        lanes = _lanes(timeline(one_episode))
    except UnknownNameError:  # nothing here is discrete
        return []
    watched = {lane["label"] for lane in lanes}
    for key, field in one_episode.fields.items():  # RoboMME's usual four leave out its subgoals and its gripper
        if key not in watched and field.dtype.kind in "bO" and field.shape == ():
            with suppress(DataError):
                lanes += [lane for lane in _lanes(timeline(one_episode, fields=[key])) if _is_steady(lane)]
    return [lane for lane in lanes if len(lane["starts"]) > 1]


def _lanes(found: Timeline) -> list[dict[str, Any]]:
    (episode,), lanes = found.episodes, []
    for label in found.fields:
        runs = [run for run in episode.runs if label in run.changed]
        starts, texts = [run.position for run in runs], [_text(run.values[label]) for run in runs]
        lanes.append({"label": label, "starts": starts, "texts": texts, "stop": episode.steps})
    return lanes


def _is_steady(lane: dict[str, Any]) -> bool:
    return 2 * len(lane["starts"]) <= lane["stop"]


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else preview(value.flat[0] if value.size == 1 else value)


def _meta(episode: EpisodeView) -> list[tuple[str, str]]:
    try:
        return [(str(name), preview(value)) for name, value in episode.meta.items()][:_MOST_META]
    except DataError as error:
        return [("unreadable", str(error))]


def _cameras(data: View) -> list[dict[str, Any]]:
    first = camera_keys(data)[:_MOST_CAMERAS]
    return [
        {"field": number, "key": key, "size": field.shape[:2], "shown": key in first}
        for number, (key, field) in enumerate(data.fields.items())
        if field.is_picture
    ]


def _curve_fields(viewed: Viewed) -> list[dict[str, Any]]:
    """The actions, the state and what the recipe reads come first, and are shown at once."""
    main = sorted(viewed.main_fields, key=lambda key: key not in viewed.data.roles.action)
    main += viewed.recipe._fields if viewed.recipe else ()
    fields = [
        {"field": number, "key": key, "names": dimension_labels(field), "shown": key in main}
        for number, (key, field) in enumerate(viewed.data.fields.items())
        if is_drawable(field)
    ]
    return sorted(fields, key=lambda field: main.index(field["key"]) if field["shown"] else len(main))
