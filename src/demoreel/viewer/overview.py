"""What the first page needs, without reading a frame."""

from dataclasses import asdict
from typing import Any

from demoreel.dataset.view import View
from demoreel.render.display import title_of
from demoreel.tools.info import describe, first_tasks
from demoreel.viewer.viewed import Viewed


def describe_dataset(viewed: Viewed) -> dict[str, Any]:
    data, about = viewed.data, describe(viewed.data)
    return {
        "name": title_of(data.source),
        "about": {**asdict(about), "tasks": len(about.tasks)},
        "ids": viewed.ids,
        "lengths": data.lengths.tolist(),
        **_tasks(data),
        "thumbnailField": _thumbnail_field(viewed),
        "marks": viewed.marks.of(viewed.ids),
        "marksFile": str(viewed.marks.path),
    }


def _tasks(data: View) -> dict[str, Any]:
    """Each text is sent once."""
    numbers: dict[str, int] = {}
    of_episodes = [numbers.setdefault(task, len(numbers)) for task in first_tasks(data)]
    return {"tasks": list(numbers), "taskNumbers": of_episodes}


def _thumbnail_field(viewed: Viewed) -> int | None:
    """A colour camera that looks at the scene, if there is one."""
    fields = viewed.data.fields
    pictures = [key for key in [*viewed.main_fields, *fields] if fields[key].is_picture]
    pictures.sort(key=lambda key: (fields[key].kind != "image", any(part in key for part in ("wrist", "hand"))))
    return list(fields).index(pictures[0]) if pictures else None
