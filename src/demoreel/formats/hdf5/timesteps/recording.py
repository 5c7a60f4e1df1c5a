"""What is known of a file once it has been surveyed."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from demoreel.formats.hdf5.timesteps.forms import Form
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft
from demoreel.storage.files import SourceFile

DAMAGED = -1  # in place of a layout, for a step whose group cannot be listed


class RecordedEpisode(NamedTuple):
    path: str
    steps: int
    task: str
    duplicates: list[str]


@dataclass(frozen=True)
class Recording:
    """One file. Its rows are its steps, episode after episode."""

    file: SourceFile
    linked: list[SourceFile]  # other files that its episodes lie in
    episodes: list[RecordedEpisode]
    paths: np.ndarray  # of each row's group, as bytes
    numbers: np.ndarray  # the M of each row's `timestep_M`
    layouts: list[list[str]]  # the distinct sets of fields that steps have
    layout_of_row: np.ndarray
    forms: dict[str, Counter[Form]]
    missing: list[str]

    @classmethod
    def of(cls, file: SourceFile, cache: Cache) -> "Recording":
        def build() -> Draft:
            from demoreel.formats.hdf5.timesteps.survey import survey

            return survey(file)

        entry = cache.load(("timesteps", file.path), file, build)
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
            layouts=meta["layouts"],
            layout_of_row=arrays["layouts"],
            forms=forms,
            missing=meta["missing"],
        )

    def rows_to_read(self, key: str) -> np.ndarray:
        """The rows that have this field, or that may have it but could not be listed."""
        holding = [code for code, layout in enumerate(self.layouts) if key in layout]
        return np.flatnonzero(np.isin(self.layout_of_row, [*holding, DAMAGED]))
