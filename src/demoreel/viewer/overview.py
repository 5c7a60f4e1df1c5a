"""Gather what the overview page shows."""

from dataclasses import asdict
from typing import Any

from demoreel.render.display import (
    title_of,
)
from demoreel.tools.info import first_tasks, summarize
from demoreel.viewer.state import ViewerState


def describe_dataset(state: ViewerState) -> dict[str, Any]:
    """Gather what the first page needs, without reading a frame."""
    data, about = state.data, summarize(state.data)
    numbers: dict[str, int] = {}  # each task's text is listed once, and an episode has its number
    of_episodes = [numbers.setdefault(task, len(numbers)) for task in first_tasks(data)]
    return {
        "name": title_of(data.source),
        "about": {**asdict(about), "tasks": len(about.tasks)},
        "ids": state.ids,
        "lengths": data.lengths.tolist(),
        "tasks": list(numbers),
        "taskNumbers": of_episodes,
        "thumbnailField": _thumbnail_field(state),
        "marks": state.marks.of(state.ids),
        "marksFile": str(state.marks.path),
    }


def _thumbnail_field(state: ViewerState) -> int | None:
    """Choose the camera for thumbnails: a colour one that looks at the scene, if there is one."""
    fields = state.data.fields
    pictures = [key for key in [*state.main_fields, *fields] if fields[key].is_picture]
    pictures.sort(key=lambda key: (fields[key].kind != "image", any(part in key for part in ("wrist", "hand"))))
    return list(fields).index(pictures[0]) if pictures else None
