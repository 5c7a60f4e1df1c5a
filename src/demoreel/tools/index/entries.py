"""Collect the cache entries of one dataset, and carry them over to where the dataset lies now."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from demoreel.errors import Problem
from demoreel.storage.cache import HOLDS_FILE_TIMES, Draft, StoredEntry, digest, entry_suppliers, entry_watchers
from demoreel.storage.files import SourceFile
from demoreel.tools.index.archive import Archive, Header
from demoreel.tools.index.identity import Present


class _TiedError(Exception):
    """An entry names the place where it was made, in a way that cannot be carried over."""


@dataclass(frozen=True)
class Offer:
    """The entries of an exported index, for files that have been found to be the same."""

    archive: Archive
    numbers: dict[str, int]
    moved: dict[tuple[Any, ...], SourceFile]  # each file then, and now
    old_root: str | None  # None if the dataset has not moved

    @classmethod
    def of(cls, archive: Archive, header: Header, root: str, files: dict[str, Present]) -> "Offer":
        numbers = {key: number for number, key in enumerate(header.entries)}
        moved = {tuple(record.present.file): files[name].file for name, record in header.files.items()}
        return cls(archive, numbers, moved, None if header.root == root else header.root)

    def draft(self, key: str) -> Draft | None:
        if key not in self.numbers:
            return None
        try:
            draft = self.archive.draft(self.numbers[key])
            if draft.meta.get(HOLDS_FILE_TIMES) and any(then[1:] != now[1:] for then, now in self.moved.items()):
                return None
            return replace(draft, meta=self._carried(draft.meta))
        except _TiedError:
            return None

    def _carried(self, value: Any) -> Any:
        """Text is never rewritten, as a path in it may be a recorded value and not a message's."""
        if isinstance(value, dict):
            return {self._carried(key): self._carried(item) for key, item in value.items()}
        if isinstance(value, list):
            is_file = list(map(type, value[:5])) == [str, int, int, int] and tuple(value) in self.moved
            return self.moved[tuple(value)] if is_file else list(map(self._carried, value))
        if isinstance(value, Problem):
            self._carried(value.as_keywords())
        if isinstance(value, str) and self.old_root is not None and self.old_root in value:
            raise _TiedError
        return value


class Collector:
    """Sees each entry of the dataset at `root` that is used, and supplies from `offer` those that would be built."""

    def __init__(self, root: str, offer: Offer | None) -> None:
        self._root, self._offer = root, offer
        self.entries: dict[str, StoredEntry] = {}
        self.imported: set[str] = set()
        self.built: set[str] = set()
        self.failure: Exception | None = None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        entry_suppliers.append(self)
        entry_watchers.append(self._see)
        try:
            yield
        finally:
            entry_suppliers.remove(self)
            entry_watchers.remove(self._see)

    def supply(self, dataset: str, name: object) -> Draft | None:
        if (key := self._key(dataset, name)) is None:
            return None
        draft = self._offer.draft(key) if self._offer else None
        (self.imported if draft else self.built).add(key)
        return draft

    def cannot_store(self, dataset: str, error: Exception) -> None:
        if self._key(dataset, None):
            self.failure = error

    def _see(self, stored: StoredEntry) -> None:
        if not stored.has_blobs and (key := self._key(*stored.key)):
            self.entries[key] = stored

    def _key(self, dataset: str, name: object) -> str | None:
        """An entry's name wherever the dataset lies. None if it is another dataset's."""
        return None if self._below(dataset) is None else digest(self._portable((dataset, name)))

    def _portable(self, name: object) -> object:
        if type(name) is tuple:
            return tuple(map(self._portable, name))
        return name if not isinstance(name, str) or (below := self._below(name)) is None else [below]

    def _below(self, path: str) -> str | None:
        rest = path.removeprefix(self._root).replace(os.sep, "/")
        return rest if path.startswith(self._root) and rest[:1] in ("", "/") else None
