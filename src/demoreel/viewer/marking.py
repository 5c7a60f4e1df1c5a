"""The file that the viewer's marks go into."""

import re
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from demoreel.dataset.dataset import Dataset
from demoreel.dataset.episode import Episode
from demoreel.dataset.locations import locations_of
from demoreel.dataset.marks import Mark, Marks
from demoreel.errors import OutputError
from demoreel.storage.cache import digest
from demoreel.storage.locations import is_remote, shown
from demoreel.storage.outputs import require_apart

_SECONDS_TO_SAVE = 2


class MarksFile:
    """Read anew for each use, so that a change by hand, or by another viewer, is not written over."""

    def __init__(self, data: Dataset, path: Path | None = None) -> None:
        """Refuses a path inside the dataset, and a file that holds anything but this dataset's marks."""
        if path is not None and is_remote(path):
            raise OutputError(f"Marks are kept on this machine, not at {shown(path)}. Give --marks a local file.")
        self.path = _usual_path(data.path) if path is None else path.expanduser().absolute()
        self._data, self._lock = data, threading.Lock()
        require_apart(locations_of(data), self.path)
        self._load()

    def of(self, ids: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Of those episodes that have one."""
        marks = self._load()
        return {name: mark._asdict() for name in ids if (mark := marks.get(name)) != Mark()}

    def change(self, episode: Episode, change: Mapping[str, Any]) -> dict[str, Any]:
        """The episode's whole mark, once it is on disk."""
        if change.keys() - Mark._fields:
            raise ValueError("A mark has a verdict, a start and a stop, and nothing else.")
        with self._lock:
            marks = self._load()
            marks.set(episode.id, len(episode), **change)
            marks.save(self.path)
        return marks.get(episode.id)._asdict()

    def close(self) -> None:
        """Lets a mark that is being saved reach the disk, and holds back any other."""
        self._lock.acquire(timeout=_SECONDS_TO_SAVE)

    def _load(self) -> Marks:
        marks = Marks.load(self.path) if self.path.exists() else Marks()
        marks.require_for(self._data)
        return marks


def _usual_path(dataset: Path) -> Path:
    """Not in the cache, which may be cleared. Many datasets share a name, such as 1.0.0, so their place counts too."""
    name = re.sub(r"[^\w.-]", "_", dataset.name)[:40]
    return platformdirs.user_data_path("demoreel") / "marks" / f"{name}-{digest(str(dataset.resolve()))[:8]}.json"
