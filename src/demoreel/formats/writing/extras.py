"""What a source holds besides its episodes, such as its licence. An output carries each, or names it as left out."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from demoreel.dataset.source import Source
from demoreel.dataset.view import View, single_sources
from demoreel.errors import UNREADABLE, listing
from demoreel.formats.writing.base import LeftOut
from demoreel.storage.documents import read_json
from demoreel.storage.files import children
from demoreel.storage.locations import Location

NOTICE = re.compile(r"(readme|licen[cs]e|copying|notice|citation)\b[^/]*", re.IGNORECASE)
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


class Extras:
    """`files` and `entries` (of LeRobot's info.json) hold, by name, what each of the merged sources has, or None."""

    def __init__(self, data: View) -> None:
        sources = list(single_sources(data.source))
        self.files: dict[str, list[Location | None]] = _side_by_side([_files(source) for source in sources])
        self.entries: dict[str, list[Any]] = _side_by_side([_entries(source) for source in sources])

    def content(self, name: str, info: bytes = b"") -> bytes | None:
        """A file as all the sources have it, or None if they differ. A README then quotes `info`."""
        if not (paths := self.files.get(name)) or not all(path and path.is_file() for path in paths):
            return None
        contents = {with_info(name, path.read_bytes(), info) for path in paths if path}
        return contents.pop() if len(contents) == 1 else None

    def left_out(self, carried: Collection[str] = (), why: str = "only episodes are converted") -> Iterator[LeftOut]:
        if files := [name for name in self.files if name not in carried]:
            yield LeftOut(f"the source's {listing(files, 20)}", why)
        if entries := [repr(name) for name in self.entries if name not in carried]:
            yield LeftOut(f"{listing(entries, 20)} of the source's info.json", why)


def with_info(name: str, content: bytes, info: bytes = b"") -> bytes:
    """The content of a file, with `info` in place of any info.json that it quotes."""
    return _INFO_IN_README.sub(lambda _: b"\n" + info, content) if NOTICE.fullmatch(name) else content


def _side_by_side(each: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [other.get(name) for other in each] for one in each for name in one}


def _files(source: Source) -> dict[str, Location]:
    """A folder beside LeRobot's own counts as one entry. Of other formats, only the notices are known to be extra."""
    root = source.path
    with suppress(*UNREADABLE):  # such as a web server that shows no index
        top = children(root) if root.is_dir() else []
        if source.format != "lerobot":
            return {path.name: path for path in top if NOTICE.fullmatch(path.name) and path.is_file()}
        info = read_json(root / "meta" / "info.json")
        own = {"meta", "videos", *(str(info.get(key)).partition("/")[0] for key in ("data_path", "video_path"))}
        beside = [path for path in top if path.name not in own and (not path.is_dir() or children(path))]
        named = {path.relative_to(root).as_posix(): path for path in (*beside, *_files_below(root / "meta"))}
        return {name: path for name, path in named.items() if not LEROBOT_META.fullmatch(name)}
    return {}


def _files_below(folder: Location) -> Iterator[Location]:
    for child in children(folder):
        yield from _files_below(child) if child.is_dir() else [child]


def _entries(source: Source) -> dict[str, Any]:
    info = read_json(source.path / "meta" / "info.json") if source.format == "lerobot" else {}
    return {name: value for name, value in info.items() if value is not None and not _LEROBOT_INFO.fullmatch(name)}
