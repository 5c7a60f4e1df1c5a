"""The file that the viewer's marks go into."""

import json
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from demoreel.dataset.marks import MARK_PARTS, Contents, Mark, Marks
from demoreel.dataset.view import EpisodeView, View, locations_of
from demoreel.errors import OutputError
from demoreel.storage.cache import digest
from demoreel.storage.locations import Location, is_remote, redact
from demoreel.storage.outputs import require_apart

_SECONDS_TO_SAVE = 2


class MarksFile:
    """The viewer's marks. Each use reads them anew, so a change by hand or by another viewer is not written over."""

    def __init__(self, data: View, path: Path | None = None) -> None:
        """Refuses a path inside the dataset, and a file that holds anything but this dataset's marks."""
        if path is not None and is_remote(path):
            raise OutputError(f"Marks are kept on this machine, not at {redact(path)}. Give --marks a local file.")
        self.path = _usual_path(data.path) if path is None else path.expanduser().absolute()
        self._is_usual = path is None
        self._contents, self._lock = Contents(data.source), threading.Lock()
        require_apart(locations_of(data), self.path)
        self.set_aside = self._load().set_aside

    def of(self, ids: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Return the marks of those episodes that have one."""
        marks = self._load()
        return {name: mark._asdict() for name in ids if (mark := marks.get(name)) != Mark()}

    def get(self, id: str) -> dict[str, Any]:
        return self._load().get(id)._asdict()

    def change(
        self, episode: EpisodeView, change: Mapping[str, Any], seen: Mapping[str, Any]
    ) -> tuple[dict[str, Any], bool]:
        """Change an episode's mark, unless it is no longer what the page has `seen`.

        Returns the whole mark as it is on disk, and whether the change was made.
        """
        if change.keys() - Mark._fields:
            raise ValueError(f"A mark has {MARK_PARTS}, and nothing else.")
        with self._changing() as marks:
            if is_as_seen := _as_json(marks.get(episode.id)._asdict()) == _as_json(seen):
                marks.change(self._contents, episode, change)
                marks.save(self.path)
        return marks.get(episode.id)._asdict(), is_as_seen

    def drop_undecided(self, episodes: View) -> int:
        """Mark those of the episodes that have no verdict as dropped, and return how many they are."""
        with self._changing() as marks:
            undecided = [one for one in episodes if marks.get(one.id).verdict is None and one.id not in marks.set_aside]
            for episode in undecided:
                marks.change(self._contents, episode, {"verdict": "drop"})
            marks.save(self.path)
        return len(undecided)

    def follow(self, data: View) -> None:
        """Go on with the dataset as it has been opened again."""
        with self._lock:
            self._contents = Contents(data.source)

    def close(self) -> None:
        """Lets a mark that is being saved reach the disk, and holds back any other."""
        self._lock.acquire(timeout=_SECONDS_TO_SAVE)

    @contextmanager
    def _changing(self) -> Iterator[Marks]:
        self.path.parent.mkdir(0o700 if self._is_usual else 0o777, parents=True, exist_ok=True)
        with self._lock, FileLock(self.path.with_name(f".{self.path.name}.lock")):  # the second is for other viewers
            yield self._load()

    def _load(self) -> Marks:
        marks = Marks.load(self.path) if self.path.exists() else Marks()
        marks.follow(self._contents, may_set_aside=True)
        return marks


def _as_json(mark: Mapping[str, Any]) -> str:
    return json.dumps(dict(mark), sort_keys=True)


def _usual_path(dataset: Location) -> Path:
    """Choose a file outside the cache, which may be cleared. Its name depends on where the dataset lies."""
    name = re.sub(r"[^\w.-]", "_", dataset.name)[:40]
    return platformdirs.user_data_path("demoreel") / "marks" / f"{name}-{digest(str(dataset.resolve()))[:8]}.json"
