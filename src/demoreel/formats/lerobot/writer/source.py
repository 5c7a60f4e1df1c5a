"""What a LeRobot source holds beyond its fields, and is worth keeping in a conversion."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import UNREADABLE
from demoreel.formats.writing.metadata import Extras
from demoreel.storage.documents import read_json
from demoreel.storage.files import children
from demoreel.storage.locations import Location

VECTORS = {"state": "observation.state", "action": "action"}
# The files under meta/, and the entries of info.json, that every conversion to LeRobot works out anew.
LEROBOT_META = re.compile(
    r"meta/(info\.json|stats\.json|tasks\.(jsonl|parquet)|episodes(_stats)?\.jsonl|episodes/[^/]+/[^/]+\.parquet"
    r"|demoreel-meaning\.json)",
    re.IGNORECASE,
)
_LEROBOT_INFO = re.compile(
    r"codebase_version|robot_type|total_(episodes|frames|tasks|videos|chunks)|chunks_size|fps|splits|features"
    r"|(data|video)_(path|files_size_in_mb)"
)
# The copy of info.json that LeRobot puts into a dataset's README.
_INFO_IN_README = re.compile(rb'(?<=```json)\s*\{\s*"codebase_version"[^`]*(?=```)')


class SourceInfo:
    """What a LeRobot source's metadata says. Of a merge it is what all sources agree on; of other formats, nothing."""

    def __init__(self, data: View) -> None:
        sources = list(data.source.parts)
        self._roots = [source.path for source in sources] if all(one.format == "lerobot" for one in sources) else []
        self._infos = list(map(stated_info, sources)) if self._roots else []
        self._rearranged = data.source.rearranged
        self.is_lerobot = bool(self._roots)
        self.robot_type: str | None = _agreed([info.get("robot_type") for info in self._infos])
        self.feature_names: set[str] = {name for info in self._infos for name in info["features"]}

    @property
    def fps(self) -> float | None:
        return _agreed([float(info["fps"]) for info in self._infos])

    @cached_property
    def modality(self) -> dict[str, dict[str, dict[str, Any]]]:
        """GR00T's modality.json: the entries of each group, but for those that an edit has made untrue."""
        declared = _agreed([_modality(root) for root in self._roots]) or {}
        return {
            group: {
                name: entry
                for name, entry in entries.items()
                if isinstance(entry, dict)
                and str(entry.get("original_key") or VECTORS.get(group)) not in self._rearranged
            }
            for group, entries in declared.items()
            if isinstance(entries, dict)
        }

    @cached_property
    def slices(self) -> dict[str, str]:
        """For each field that is no more than a name in modality.json, the field that it is a part of."""
        return {
            key: entry.get("original_key") or default
            for group, default in VECTORS.items()
            for name, entry in self.modality.get(group, {}).items()
            if (key := f"{group}.{name}") not in self._infos[0]["features"]
        }


def stated_info(source: Source) -> Mapping[str, Any]:
    return source.rebuilt or read_json(source.path / "meta" / "info.json")


def _agreed(values: list[Any]) -> Any:
    return values[0] if values and all(value == values[0] for value in values) else None


def _modality(root: Location) -> dict[str, Any]:
    with suppress(*UNREADABLE):  # there is none, or it is damaged, as opening has told
        return read_json(root / "meta" / "modality.json")
    return {}


def extra_files(source: Source) -> dict[str, Location]:
    """Return the files that no conversion works out anew. A folder beside LeRobot's own counts as one."""
    root = source.path
    with suppress(*UNREADABLE):  # such as a web server that shows no index
        info, top = stated_info(source), children(root) if root.is_dir() else []
        own = {"meta", "videos", *(str(info.get(key)).partition("/")[0] for key in ("data_path", "video_path"))}
        beside = [path for path in top if path.name not in own and (not path.is_dir() or children(path))]
        named = {path.relative_to(root).as_posix(): path for path in (*beside, *_files_below(root / "meta"))}
        return {name: path for name, path in named.items() if not LEROBOT_META.fullmatch(name)}
    return {}


def extra_entries(source: Source) -> dict[str, Any]:
    """Return the entries of info.json that no conversion works out anew."""
    info = stated_info(source)
    return {name: value for name, value in info.items() if value is not None and not _LEROBOT_INFO.fullmatch(name)}


def shared_content(extras: Extras, name: str) -> bytes | None:
    """Return an extra file as all the sources have it, or None if they differ."""
    if not (paths := extras.files.get(name)) or not all(path and path.is_file() for path in paths):
        return None
    contents = {path.read_bytes() for path in paths if path}
    return contents.pop() if len(contents) == 1 else None


def without_info(content: bytes) -> bytes:
    """Return a README without any info.json that it quotes."""
    return _INFO_IN_README.sub(b"", content)


def _files_below(folder: Location) -> Iterator[Location]:
    for child in children(folder):
        yield from _files_below(child) if child.is_dir() else [child]
