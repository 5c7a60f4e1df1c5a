"""The episodes that meta/ declares, and reading a few of them without a look at the others' files."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from demoreel.dataset.source import SMALLEST_FILE_BYTES, Catalog, Source
from demoreel.dataset.video_column import CLIP
from demoreel.formats.lerobot.files import DatasetFiles
from demoreel.formats.lerobot.info import read_info
from demoreel.formats.lerobot.reader import SURVEY, source_of, split_members
from demoreel.runtime.threads import map_files
from demoreel.storage.cache import Cache
from demoreel.storage.files import SourceFile
from demoreel.storage.folders import is_named
from demoreel.storage.locations import scanned

if TYPE_CHECKING:
    from demoreel.formats.lerobot.metadata import Declared

COSTLY_FILES, COSTLY_BYTES = 32, 32 << 20


def read_catalog(root: Path, always: bool) -> Catalog | None:
    """Unless `always`, None if a survey is cheap or done, or if anything looks amiss, which an open must report."""
    if not always and Cache(root).has(SURVEY):
        return None
    from demoreel.formats.lerobot.metadata import declaration, declared_episodes

    info, faults = read_info(root), list[str]()
    listed = DatasetFiles.of_metadata(info)
    cameras = {key: template.as_written() for key, template in info.video_paths.items()}
    as_written = replace(info, data_path=info.data_path.as_written(), video_paths=cameras)
    declared = dict(sorted(declared_episodes(as_written, listed, faults).items()))
    lengths = [episode.length or 0 for episode in declared.values()]
    tables = {episode.data_path for episode in declared.values()}
    videos = {clip.path for episode in declared.values() for clip in episode.clips.values()}
    sharing = {number for key in info.video_paths for number in _sharing_frames(declared, key, info.fps)}
    is_sound = not faults and not sharing and all(lengths) and len(declared) == info.total_episodes
    if not always and not (is_sound and _is_whole_and_costly(tables | videos)):
        return None

    def read(ids: Sequence[str]) -> Source | None:
        if not sharing.isdisjoint(map(int, ids)):
            return None
        chosen = {number: declaration(info, number, declared[number].record) for number in map(int, ids)}
        files = replace(
            listed,
            data=_present(episode.data_path for episode in chosen.values()),
            videos={
                key: _present(episode.clips[key].path for episode in chosen.values() if key in episode.clips)
                for key in info.video_paths
            },
        )
        source = source_of(info, files, chosen)
        # Rows that are not where they are declared may be in any other file.
        is_as_declared = source.ids == list(ids) and source.lengths.tolist() == [one.length for one in chosen.values()]
        paths = map(source.file_of, range(len(ids))) if is_as_declared and source.file_of else ()
        return source if list(paths) == [episode.data_path for episode in chosen.values()] else None

    return Catalog(
        "lerobot",
        root,
        ids=list(map(str, declared)),
        splits=split_members(info, np.array(list(declared), np.int64)),
        read=read,
        lengths=np.array(lengths, np.int64),
        tasks=[episode.tasks[0] if episode.tasks else "" for episode in declared.values()],
        variant=info.version,
        fps=info.fps,
    )


def _sharing_frames(declared: "dict[int, Declared]", camera: str, fps: float) -> list[int]:
    """The episodes that claim another's frames, which a look at only one of them would not show."""
    from demoreel.formats.lerobot.video_survey import overlapping_clips

    files: dict[str, int] = {}
    numbers = [number for number, episode in declared.items() if camera in episode.clips]
    clips = (declared[number].clips[camera] for number in numbers)
    places = np.array([(files.setdefault(clip.path, len(files)), clip.start, clip.stop) for clip in clips], CLIP)
    return [numbers[at] for at in overlapping_clips(places, [declared[n].length or 0 for n in numbers], fps)]


def _is_whole_and_costly(paths: set[str]) -> bool:
    """From the listings of their folders, which take no read of a file."""
    folders = sorted({path.rpartition("/")[0] for path in paths})
    listed = {path: size for sizes in map_files(_sizes_in, folders, "Listing files") for path, size in sizes.items()}
    sizes = [listed.get(path, 0) for path in paths]
    return min(sizes, default=0) >= SMALLEST_FILE_BYTES and (len(sizes) > COSTLY_FILES or sum(sizes) > COSTLY_BYTES)


def _sizes_in(folder: str) -> dict[str, int]:
    with suppress(OSError), scanned(folder) as entries:
        return {entry.path: entry.stat().st_size for entry in entries}
    return {}


def _present(paths: Iterable[str]) -> list[SourceFile]:
    return [SourceFile.at(path) for path in sorted(set(paths)) if is_named(path)]
