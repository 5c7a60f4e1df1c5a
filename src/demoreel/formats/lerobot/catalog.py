"""The episodes that meta/ declares, and reading a few of them without a look at the others' files."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from demoreel.dataset.source import Catalog, Source
from demoreel.formats.lerobot.files import DatasetFiles
from demoreel.formats.lerobot.info import read_info
from demoreel.formats.lerobot.reader import SURVEY, source_of, split_members
from demoreel.storage.cache import Cache
from demoreel.storage.files import SourceFile, is_named

COSTLY_FILES, COSTLY_BYTES = 32, 32 << 20


def read_catalog(root: Path, always: bool) -> Catalog | None:
    """Unless `always`, None if a survey is cheap or done, or if the metadata is unsound, which an open must report."""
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
    is_sound = not faults and all(lengths) and len(declared) == info.total_episodes
    if not always and not (is_sound and _is_costly(tables | videos)):
        return None

    def read(ids: Sequence[str]) -> Source | None:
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


def _is_costly(paths: set[str]) -> bool:
    """A few files are looked at, so that an open reports one that is missing."""
    if len(paths) > COSTLY_FILES:
        return True
    sizes = [file.size for file in _present(paths) if file.size]
    return len(sizes) == len(paths) and sum(sizes) > COSTLY_BYTES


def _present(paths: Iterable[str]) -> list[SourceFile]:
    return [SourceFile.at(path) for path in sorted(set(paths)) if is_named(path)]
