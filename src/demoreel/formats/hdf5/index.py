"""The index of some HDF5 files: every array (a "leaf") and where its bytes lie. It is cached."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from demoreel.errors import Problem
from demoreel.storage.cache import Draft, Entry, also_depend_on
from demoreel.storage.files import SourceFile

LEAF = np.dtype(
    [
        ("rows", "<i8"),  # -1 if it has no first dimension
        ("written", "<i8"),  # how many of the first rows have storage
        ("chunk_rows", "<i8"),  # a contiguous array that is read by offset counts as one chunk
        ("first_chunk", "<i8"),
        ("empty_frames", "<i8"),
        ("form", "<i4"),
        ("part", "<i4"),
        ("holder", "<i4"),  # the file with its bytes, which a link can make another than its part's
        ("linked", "<i4"),  # whether its path passes through a soft or external link
    ]
)
CHUNK = np.dtype([("address", "<i8"), ("size", "<i8")])
Storage = Literal["raw", "raw tiles", "gzip", "shuffled gzip", "library"]


class Form(NamedTuple):
    """What one row of a leaf holds, and how it is read. Many leaves share one form."""

    content: Literal["numbers", "text", "frames", "unread"]
    shape: tuple[int, ...] = ()
    dtype: str = "|O"
    storage: Storage = "library"
    names: tuple[str, ...] | None = None
    frame: tuple[tuple[int, ...], str] | None = None  # the shape and dtype that encoded frames decode to
    why_unread: str = ""
    tile: tuple[int, ...] = ()  # how much of a row one chunk holds. The chunks of the same rows are in C order.


class Part(NamedTuple):
    """One file of the dataset: its leaves are `start` to `stop`. `hints` holds what groups say of themselves."""

    file: SourceFile
    start: int
    stop: int
    hints: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Index:
    """The arrays of a dataset's files. A leaf's number is its position in `paths` and in the table `leaves`."""

    parts: list[Part]
    holders: list[SourceFile]
    forms: list[Form]
    paths: list[str]  # a path that ends in "/" is a group with nothing to read in it
    leaves: np.ndarray
    chunks: np.ndarray
    broken_links: list[Problem]

    @cached_property
    def rows(self) -> np.ndarray:
        return self.leaves["rows"].copy()

    @property
    def link_targets(self) -> list[SourceFile]:
        """The other files that links lead to. An absent file is stood for by the folder in which it would appear."""
        return sorted(set(self.holders) - {part.file for part in self.parts})

    def form(self, leaf: int) -> Form:
        return self.forms[self.leaves["form"][leaf]]

    def file(self, leaf: int) -> SourceFile:
        return self.parts[self.leaves["part"][leaf]].file

    def where(self, leaf: int) -> str:
        return f"{self.file(leaf).path}: {self.paths[leaf]}"

    def draft(self) -> Draft:
        meta = {name: getattr(self, name) for name in ("parts", "holders", "forms", "paths", "broken_links")}
        also_depend_on(meta, self.link_targets)
        return Draft(meta, {"leaves": self.leaves, "chunks": self.chunks})

    @classmethod
    def from_entry(cls, entry: Entry) -> "Index":
        meta = entry.meta
        return cls(
            [Part(SourceFile(*file), *rest) for file, *rest in meta["parts"]],
            [SourceFile(*file) for file in meta["holders"]],
            [Form(*_as_tuples(form)) for form in meta["forms"]],
            meta["paths"],
            entry.arrays["leaves"],
            entry.arrays["chunks"],
            meta["broken_links"],
        )

    @classmethod
    def join(cls, indexes: list["Index"]) -> "Index":
        parts: list[Part] = []
        holders: list[SourceFile] = []
        paths: list[str] = []
        forms: dict[Form, int] = {}
        tables, chunks = [], 0
        for index in indexes:
            table = index.leaves.copy()
            table["form"] = np.array([forms.setdefault(form, len(forms)) for form in index.forms], int)[table["form"]]
            table["part"] += len(parts)
            table["holder"] += len(holders)
            table["first_chunk"] += chunks
            tables.append(table)
            parts += [part._replace(start=part.start + len(paths), stop=part.stop + len(paths)) for part in index.parts]
            holders += index.holders
            paths += index.paths
            chunks += len(index.chunks)
        broken = [link for index in indexes for link in index.broken_links]
        all_chunks = np.concatenate([index.chunks for index in indexes])
        return cls(parts, holders, list(forms), paths, np.concatenate(tables), all_chunks, broken)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
