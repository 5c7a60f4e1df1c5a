"""What is known of a file once it has been surveyed."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from demoreel.formats.hdf5.timesteps.forms import Form
from demoreel.formats.hdf5.timesteps.layout import NO_ADDRESS
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft
from demoreel.storage.files import SourceFile

DAMAGED = -1  # in place of a layout, for a step whose group cannot be listed


class RecordedEpisode(NamedTuple):
    path: str
    steps: int
    task: str
    duplicates: list[str]


class Listing(NamedTuple):
    """Which fields each step has, and where their headers lie."""

    layouts: list[list[str]]  # the distinct lists of fields that steps have
    layout_of_row: np.ndarray
    addresses: np.ndarray  # row after row, one for each field of its layout

    def places(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have this field, or that may have it but could not be listed, and its address in each."""
        # The last entry of each table is that of DAMAGED.
        counts = np.array([*map(len, self.layouts), 0])[self.layout_of_row]
        positions = np.array([*(keys.index(key) if key in keys else -1 for keys in self.layouts), -1])
        positions = positions[self.layout_of_row]
        has_it = positions >= 0
        addresses = np.full(len(counts), NO_ADDRESS, np.uint64)
        addresses[has_it] = self.addresses[(counts.cumsum() - counts + positions)[has_it]]
        rows = np.flatnonzero(has_it | (self.layout_of_row == DAMAGED))
        return rows, addresses[rows]


@dataclass(frozen=True)
class Recording:
    """One file. Its rows are its steps, episode after episode."""

    file: SourceFile
    linked: list[SourceFile]  # other files that its links lead to
    episodes: list[RecordedEpisode]
    paths: np.ndarray  # of each row's group, as bytes
    numbers: np.ndarray  # the M of each row's `timestep_M`
    listing: Listing
    forms: dict[str, Counter[Form]]
    missing: list[str]

    @classmethod
    def of(cls, file: SourceFile, cache: Cache) -> "Recording":
        def build() -> Draft:
            from demoreel.formats.hdf5.timesteps.survey import survey

            return survey(file)

        entry = cache.load(("timesteps survey", file.path), file, build)
        meta, arrays = entry.meta, entry.arrays
        forms = {
            key: Counter({(dtype, tuple(shape)): count for dtype, shape, count in found})
            for key, found in meta["forms"].items()
        }
        return cls(
            file=file,
            linked=sorted(SourceFile(*other) for other in meta["also_depends_on"]),
            episodes=[RecordedEpisode(*episode) for episode in meta["episodes"]],
            paths=arrays["paths"],
            numbers=arrays["numbers"],
            listing=Listing(meta["layouts"], arrays["layouts"], arrays["addresses"]),
            forms=forms,
            missing=meta["missing"],
        )
