"""Collect what is found amiss while a folder is indexed, and name the files at fault."""

from typing import Any

from demoreel.errors import DamageError, Problem, listing
from demoreel.formats.folders import files
from demoreel.formats.folders.files import Listing, suffix_of
from demoreel.formats.folders.gathering import Gatherer
from demoreel.formats.folders.layout import Layout, Stream, as_toml, compiled, filled
from demoreel.formats.folders.series import Recording, Series


def proposal_of(found: Listing, stated: dict[str, Any]) -> str:
    """Show a layout that was worked out, as the end of a message."""
    home = found.folder / files.LAYOUT_NAMES[0]
    place = f"save it as {home} or pass its path" if found.folder == found.root else "pass its path"
    return f" This is the layout that was worked out. Edit it, and {place} as layout=.\n\n{as_toml(stated)}\n"


class Findings:
    """The dataset that is being indexed, and what `open` will report as `missing`, `unread` or in its `notes`."""

    def __init__(self, gatherer: Gatherer, stated: dict[str, Any], is_inferred: bool) -> None:
        self.gatherer, self.stated, self.is_inferred = gatherer, stated, is_inferred
        self.layout: Layout = gatherer.layout
        self.listing: Listing = gatherer.listing
        self.missing, self.notes = list(gatherer.problems), list[Problem]()
        self.unread: dict[str, str | Problem] = dict(gatherer.unread)
        self.wants_layout = False

    def path(self, series: Series) -> str:
        """Name a series' file, or the pattern of its files."""
        if not series.has_file_per_row:
            return self.listing[series.file].path
        return str(self.listing.folder / filled(self.stream(series).files, series.values))

    def stream(self, series: Series) -> Stream:
        return self.layout.stream[series.stream]

    def proposal(self) -> str:
        return proposal_of(self.listing, self.stated) if self.is_inferred else ""

    def refuse(self, finding: str) -> DamageError:
        faults = [*self.missing, *(one for own in self.gatherer.recordings.values() for one in own.faults.values())]
        text = f"{self.listing.root} {finding}{f' {faults[0]}' if faults else ''}{self.proposal()}"
        return DamageError(text, "unsupported", file=self.listing.root, parts=faults or None)

    def unmatched(self) -> str:
        """Name a pattern that matches no file, beside some of the files that there are."""
        names = self.listing.names
        for stream in self.layout.stream:
            if not stream.optional and not any(map(compiled(stream.files).fullmatch, names)):
                others = [name for name in names if suffix_of(name) == suffix_of(stream.files)] or names
                return f" No file matches {stream.files!r}. There are {listing(others, 3)}."
        return ""

    def lack(self, recording: Recording, key: str, usual: Series) -> Problem:
        """Say why an episode has no series of this key."""
        if usual.stream in recording.faults:
            return recording.faults[usual.stream]
        others = [one for one in recording.series.values() if one.stream == usual.stream]
        stream = self.stream(usual)
        if others and not (stream.key.count("{") and usual.holder != "hdf5"):
            path = self.path(others[0])
            return Problem(f"{path} lacks {key!r}, which other episodes have.", "missing-field", file=path)
        values = usual.values | {
            name: own for name, own in recording.values.items() if f"{{{name}" in self.layout.episode
        }
        path = str(self.listing.folder / (name := filled(stream.files, values)))
        if self.listing.find(name) in self.gatherer.used:
            return Problem(f"{path} has no steps of {key!r}.", "missing-field", file=path)
        code = "missing-field" if stream.optional or usual.has_file_per_row else "missing-file"
        return Problem(f"{path} is missing, and other episodes have such a file.", code, file=path)
