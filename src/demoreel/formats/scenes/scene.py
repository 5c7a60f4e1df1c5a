"""One scene's folder: which frames its metadata keeps, and a quick survey of what they hold."""

from dataclasses import dataclass
from typing import Any

from demoreel.errors import DamageError
from demoreel.formats.scenes import META
from demoreel.formats.scenes.frame import ABSENT, Layout, frame_or_fault
from demoreel.storage.cache import Cache, digest
from demoreel.storage.cache_file import Draft
from demoreel.storage.file_errors import naming_os_errors
from demoreel.storage.files import SourceFile
from demoreel.storage.json_files import expecting_layout, read_json
from demoreel.storage.locations import FolderEntry, Location, scanned


@dataclass(frozen=True)
class Scene:
    """`files` and `times` have one entry per step. A step in `faults` has no readable file."""

    folder: Location
    times: list[int]  # Unix milliseconds
    files: list[SourceFile]
    meta: SourceFile
    fingerprint: str  # of `files`
    faults: dict[int, str]
    layouts: dict[int, dict[str, Layout]]  # by file size
    unread: list[str]


def survey(folder: Location, cache: Cache) -> Scene:
    """Opens one frame of each file size. A frame that is cut off, or has other keys, nearly always differs in size."""
    meta, times = SourceFile.at(folder / META), _kept_times(folder / META)
    with naming_os_errors(folder), scanned(folder) as entries:
        present = {entry.name.lower(): entry for entry in entries}
    files = [_frame_file(folder, f"{time}.npy", present) for time in times]
    fingerprint = digest(files)
    found = cache.load(("survey", folder.name), fingerprint, lambda: Draft(_survey(files))).meta
    layouts = {size: {key: Layout.from_json(parts) for key, parts in kind.items()} for size, kind in found["layouts"]}
    return Scene(folder, times, files, meta, fingerprint, dict(found["faults"]), layouts, found["unread"])


def _kept_times(path: Location) -> list[int]:
    meta = read_json(path)
    with expecting_layout(path):
        times, start, stop = meta["timestamps"], meta["start_time"], meta["stop_time"]
        if not isinstance(times, list) or not all(type(time) is int and abs(time) < 2**53 for time in times):
            raise ValueError("timestamps is not a list of whole milliseconds")
        if not {type(start), type(stop)} <= {int, float}:
            raise ValueError(f"start_time is {start!r} and stop_time is {stop!r}")
    kept = sorted(time for time in times if start <= time <= stop)
    if not kept:
        raise DamageError(f"{path} lists no frame between its start_time and stop_time.", "empty-episode", file=path)
    return kept


def _frame_file(folder: Location, name: str, present: dict[str, FolderEntry]) -> SourceFile:
    try:
        status = present[name].stat()
    except (KeyError, OSError):
        return SourceFile(str(folder / name), ABSENT, 0, 0)
    return SourceFile(present[name].path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _survey(files: list[SourceFile]) -> dict[str, Any]:
    layouts: dict[int, dict[str, Layout]] = {}
    faults, unread = [], set()
    for step, file in enumerate(files):
        if file.size not in layouts:
            if isinstance(frame := frame_or_fault(file), str):
                faults.append((step, frame))
            else:
                layouts[file.size] = frame.layouts
                unread.update(frame.unread)
    return {"layouts": list(layouts.items()), "faults": faults, "unread": sorted(unread)}
