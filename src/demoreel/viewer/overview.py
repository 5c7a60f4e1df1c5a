"""Gather what the overview page shows."""

import os
import re
import shlex
import subprocess
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.render.display import title_of
from demoreel.storage.locations import is_remote, redact
from demoreel.tools.check.report import path_shortener
from demoreel.tools.info import summarize
from demoreel.viewer.state import ViewerState


def describe_dataset(state: ViewerState) -> dict[str, Any]:
    """Gather what the first page needs, without reading a frame."""
    data = state.data
    about, shorten = summarize(data), path_shortener(data.path)
    numbers: dict[str, int] = {}  # each task's text is listed once, and an episode has its number
    of_episodes = [numbers.setdefault(task, len(numbers)) for task in state.tasks]
    splits = data.source.splits.items()
    return {
        "name": title_of(data.source),
        "about": {**asdict(about), "tasks": len(about.tasks), "missing": list(map(shorten, about.missing))},
        "ids": state.ids,
        "lengths": data.lengths.tolist(),
        "tasks": list(numbers),
        "taskNumbers": of_episodes,
        "splits": [(name, np.flatnonzero(np.isin(data.episodes, members)).tolist()) for name, members in splits],
        "thumbnailField": _thumbnail_field(state),
        "marks": state.marks.of(state.ids),
        "marksFile": str(state.marks.path),
        "packCommand": _pack_command(state),
    }


def _pack_command(state: ViewerState) -> str:
    """Write the command that packs the dataset, opened as it is here, with the marks applied."""
    source = redact(state.location) if is_remote(state.location) else str(Path(state.location).expanduser().absolute())
    name = re.sub(r"\W+", "-", title_of(state.data.source)).strip("-")
    words = ["demoreel", "pack", source, f"{name or 'data'}-curated.reel", *state.flags]
    words += ["--marks", str(state.marks.path)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _thumbnail_field(state: ViewerState) -> int | None:
    """Choose the camera for thumbnails: a colour one that looks at the scene, if there is one."""
    fields = state.data.fields
    pictures = [key for key in [*state.main_fields, *fields] if fields[key].is_picture]
    pictures.sort(key=lambda key: (fields[key].kind != "image", any(part in key for part in ("wrist", "hand"))))
    return list(fields).index(pictures[0]) if pictures else None
