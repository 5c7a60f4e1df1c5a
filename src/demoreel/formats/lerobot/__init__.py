"""LeRobot v2.0, v2.1 and v3.0: Parquet tables, MP4 videos, and metadata that ties them together."""

from collections.abc import Iterator
from typing import Any

from demoreel.dataset.source import Catalog, OpenOptions, Source
from demoreel.errors import DamageError, Problem
from demoreel.storage.files import as_spelled
from demoreel.storage.locations import Location

DESCRIPTION = "LeRobot folders (with meta/info.json)"
WRITERS = {
    "lerobot": "demoreel.formats.lerobot.writer.conversion:V30",
    "lerobot-v3.0": "demoreel.formats.lerobot.writer.conversion:V30",
    "lerobot-v2.1": "demoreel.formats.lerobot.writer.conversion:V21",
}
BOOKKEEPING = ("index", "episode_index", "frame_index", "task_index")
VERIFIED_BY_READING = TIMES_START_AT_ZERO = True
# With one of these, a folder is a dataset even if its info.json is lost.
_LISTS = ("episodes.jsonl", "episodes/chunk-000")


def recognizes(path: Location) -> bool:
    return (
        any(as_spelled(path / "meta" / name).exists() for name in ("info.json", *_LISTS))
        or _older_layout(path) is not None
    )


def read(path: Location, options: OpenOptions) -> Source:
    if not as_spelled(path / "meta" / "info.json").is_file() and (layout := _older_layout(path)):
        raise DamageError(
            f"{path} is {layout}, and demoreel reads LeRobot v2.0, v2.1 and v3.0. "
            "Download a newer revision of the dataset, or convert it with LeRobot 0.3's "
            "convert_dataset_v1_to_v2.py.",
            "unsupported",
        )
    from demoreel.formats.lerobot.reader import read_dataset

    return read_dataset(path)


def declared(path: Location, options: OpenOptions, always: bool) -> Catalog | None:
    from demoreel.formats.lerobot.reader import read_catalog

    return read_catalog(path, always) if as_spelled(path / "meta" / "info.json").is_file() else None


def read_salvaged(path: Location) -> Source:
    from demoreel.formats.lerobot.salvage.source import salvage

    return salvage(path)


def check(source: Source, deep: bool) -> Iterator[Problem]:
    from demoreel.formats.lerobot.checks import check_dataset

    return check_dataset(source)


def extras(source: Source) -> tuple[dict[str, Location], dict[str, Any]]:
    from demoreel.formats.lerobot.writer.source import extra_entries, extra_files

    # The recorder's stills and temporary videos are no extras to a repair, which has read them.
    scratch = ("images", "tmp") if source.is_in_repair else ()
    files = {name: path for name, path in extra_files(source).items() if not name.startswith(scratch)}
    return files, extra_entries(source)


def credit(source: Source) -> dict[str, Any]:
    from demoreel.formats.lerobot.writer.source import stated_info

    return {"robot": stated_info(source).get("robot_type")}


def _older_layout(path: Location) -> str | None:
    if (path / "meta_data" / "info.json").is_file():
        return "a LeRobot v1 dataset (with meta_data/)"
    if (path / "train" / "state.json").is_file() and any((path / "train").glob("*.arrow")):
        return "a saved Hugging Face Arrow dataset, the layout of LeRobot before v2.0"
    return None
