"""List the files below a folder: all of them for an index, or a sample for a first look."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress

from demoreel.errors import UNREADABLE
from demoreel.storage import limits
from demoreel.storage.file_errors import naming_os_errors
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import FolderEntry, Location, real_path, scandir

LAYOUT_NAMES = tuple(f"demoreel-layout.{suffix}" for suffix in ("toml", "yaml", "yml", "json"))
STILLS = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp")
VIDEOS = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm")
OTHER_VIDEOS = (".h264", ".h265", ".hevc", ".mjpeg", ".mjpg", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv")
GZIP = ".gz"
HDF5 = (".h5", ".hdf5", ".hdf")
TABLES = (".csv", ".tsv", ".txt", ".csv.gz")
ARROW_TABLES = (".parquet", ".feather")
JSON_LINES = (".jsonl", ".ndjson", ".jsonl.gz")
ROWS = (*TABLES, *ARROW_TABLES, *JSON_LINES)  # files that are rows, whatever they hold
PICKLES = (".pkl", ".pickle", ".p", ".pkl.gz", ".metadata")
TORCH = (".pt", ".pth")
SETTINGS = (".yaml", ".yml", ".toml")
DOCUMENTS = (*HDF5, *ROWS, *PICKLES, *TORCH, *SETTINGS, ".json", ".json.gz", ".npy", ".npz")
READABLE = frozenset((*STILLS, *VIDEOS, *DOCUMENTS))
NUMBER = re.compile(r"[0-9]+")
_LITTER = re.compile(r"\.|__MACOSX|__pycache__|~\$|(thumbs\.db|desktop\.ini|(readme|license)(\.\w+)?)$", re.IGNORECASE)
_NOT_ASKED = -1  # the size of a file in a sample, of which only a few are read
_SAMPLED_FOLDERS, _SAMPLED_ALIKE, _SAMPLED_CHILDREN, _SAMPLED_DEPTH = 200, 3, 24, 12


def suffix_of(name: str) -> str:
    suffix = name[at:].lower() if (at := name.rfind(".")) > name.rfind("/") else ""
    return suffix_of(name[:at]) + suffix if suffix == GZIP else suffix


def _plain(name: str) -> str:
    """Return a file's name with its extension in lower case, as patterns see it."""
    stem, dot, suffix = name.rpartition(".")
    return stem + dot + suffix.lower() if dot else name


class Listing:
    """The files of a dataset, by number. `names` are their paths from `folder`.

    A dataset that is one file lists only that. Files outside the listing are added when something names them.
    """

    def __init__(self, root: Location, is_sample: bool = False) -> None:
        self.root, self.folder = root, root if root.is_dir() else root.parent
        self.lead = ""  # the folders with which the names start, after `rise`
        self.names: list[str] = []
        self._stamps: list[tuple[str, int, int, int]] = []  # plain tuples are made several times faster
        self._numbers: dict[str, int] = {}
        self._folders_left = _SAMPLED_FOLDERS
        if self.folder != root:
            self.add(root.name, SourceFile.at(root))
        elif is_sample:
            for name, entry in self._sample(root, ""):
                self.names.append(name)
                self._stamps.append((entry.path, _NOT_ASKED, 0, 0))
        else:
            for name, entry in self._walk(root, "", (real_path(root),)):
                self.names.append(name)
                try:
                    status = entry.stat()
                    self._stamps.append((entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
                except OSError:  # a link whose target is gone, which a read reports
                    self._stamps.append((entry.path, 0, 0, 0))
        self.listed = len(self.names)

    def __getitem__(self, number: int) -> SourceFile:
        stamp = self._stamps[number]
        return SourceFile.at(stamp[0]) if stamp[1] == _NOT_ASKED else SourceFile._make(stamp)

    def files(self) -> Iterator[SourceFile]:
        return map(SourceFile._make, self._stamps)

    def version(self) -> str:
        return hashlib.blake2b(ascii(self._stamps).encode(), digest_size=16).hexdigest()

    def add(self, name: str, file: SourceFile) -> int:
        if self._numbers:
            self._numbers[_plain(name)] = len(self.names)
        self.names.append(_plain(name))
        self._stamps.append((file.path, file.size, file.modified_ns, file.touched_ns))
        return len(self.names) - 1

    def lead_from(self, above: int) -> tuple[Location, str]:
        """Return the folder that is up to this many above `folder`, and the path from there to here."""
        folders = [self.folder, *self.folder.parents[:above]]
        return folders[-1], "".join(f"{one.name}/" for one in reversed(folders[:-1]))

    def rise(self, above: int, others: Mapping[str, SourceFile]) -> None:
        """Count the names from a folder further up, and list some other files below that."""
        self.folder, self.lead = self.lead_from(above)
        self.names, self._numbers = [self.lead + name for name in self.names], {}
        for name, file in others.items():
            self.add(name, file)
        self.listed = len(self.names)

    def without_lead(self, name: str) -> str:
        """Shorten a path by the folders that it shares with the one that was opened."""
        lead = self.lead
        while not f"{name}/".startswith(lead):
            lead = lead[: lead.rfind("/", 0, -1) + 1]
        return name[len(lead) :]

    def find(self, name: str) -> int | None:
        """Return the number of the file at this path from `folder`, or None if there is none."""
        if len(self._numbers) < len(self.names):
            self._numbers = {own: number for number, own in enumerate(self.names)}
        number = self._numbers.get(_plain(name))
        if number is None and self.folder != self.root and not name.startswith(("/", "../")):
            with suppress(*UNREADABLE):
                return self.add(name, SourceFile.at(self.folder / name))
        return number

    def below(self, folder: str, path: str) -> list[str]:
        """List the folders below `folder` from which `path` leads to a file."""
        ending = "/" + _plain(path)
        return [
            name.removesuffix(ending)
            for name in self.names
            if name.endswith(ending) and name.startswith(folder + "/" * bool(folder))
        ]

    def _walk(self, folder: Location, prefix: str, above: tuple[Location, ...]) -> Iterator[tuple[str, FolderEntry]]:
        limits.require_depth(folder, len(above))
        for entry in _entries(folder):
            if not entry.is_dir():
                yield prefix + _plain(entry.name), entry
                continue
            child = folder / entry.name
            real = real_path(child) if child.is_symlink() else above[-1] / entry.name
            if real not in above:  # or the links form a loop
                yield from self._walk(child, f"{prefix}{entry.name}/", (*above, real))

    def _sample(self, folder: Location, prefix: str) -> Iterator[tuple[str, FolderEntry]]:
        """Walk into only a few of the folders that are named alike, and stop early in a large tree."""
        self._folders_left -= 1
        entries, alike = _entries(folder), Counter[str]()
        yield from ((prefix + _plain(entry.name), entry) for entry in entries if not entry.is_dir())
        for entry in entries:
            if entry.is_dir() and self._folders_left > 0 and prefix.count("/") < _SAMPLED_DEPTH:
                alike[kind := NUMBER.sub("0", entry.name)] += 1
                if alike[kind] <= _SAMPLED_ALIKE and len(alike) <= _SAMPLED_CHILDREN:
                    with suppress(*UNREADABLE):
                        yield from self._sample(folder / entry.name, f"{prefix}{entry.name}/")


def _entries(folder: Location) -> list[FolderEntry]:
    with naming_os_errors(folder), scandir(folder) as entries:
        return sorted((entry for entry in entries if not _LITTER.match(entry.name)), key=lambda entry: entry.name)


def layout_file(folder: Location) -> Location | None:
    """Return the layout file that lies in a folder."""
    if not folder.is_dir():
        return None
    return next((folder / name for name in LAYOUT_NAMES if (folder / name).is_file()), None)


def normal_path(name: str) -> str:
    """Tidy a path that a table holds, which may have been written on Windows."""
    return os.path.normpath(name.strip().replace("\\", "/")).replace(os.sep, "/")
