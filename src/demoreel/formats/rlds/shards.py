"""dataset_info.json: the splits, and the file that each of their shards should be in."""

import re
from pathlib import PurePath
from typing import Any, NamedTuple

from demoreel.errors import DamageError
from demoreel.storage.json_files import expecting_layout, read_json
from demoreel.storage.locations import Location

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VARIABLE = re.compile(r"\{([^{}]*)\}")


class Shard(NamedTuple):
    path: str
    split: str
    first_episode: int  # within the split, by the declared lengths, so that ids do not move when a shard is lost
    episodes: int
    split_bytes: int = 0  # of the records of all the split's shards; 0 if it is not declared

    def episode_id(self, record: int) -> str:
        if record < self.episodes:
            return f"{self.split}/{self.first_episode + record}"
        return f"{self.split}/{PurePath(self.path).name}/{record}"  # undeclared: its number is the next shard's


def read_splits(path: Location) -> dict[str, list[Shard]]:
    info = read_json(path)
    with expecting_layout(path):
        if (file_format := info.get("fileFormat") or "tfrecord") != "tfrecord":
            raise DamageError(
                f"{path} declares shards in the {file_format} format, and only tfrecord is read. "
                "Prepare the dataset with file_format='tfrecord'.",
                "unsupported",
            )
        if not info.get("splits"):
            raise DamageError(
                f"{path} lists no splits, as an unfinished write leaves it. Write the dataset again.",
                "bad-metadata",
                file=path,
            )
        return {str(split["name"]): _shards(path.parent, info["name"], split) for split in info["splits"]}


def read_name(path: Location) -> str:
    """What the dataset calls itself, which is how Open X-Embodiment's datasets are known."""
    return str(read_json(path).get("name", ""))


def _shards(folder: Location, dataset: str, split: dict[str, Any]) -> list[Shard]:
    lengths = [int(length) for length in split.get("shardLengths", [])]
    if min(lengths, default=0) < 0:
        raise ValueError(f"a shard of {min(lengths)} episodes")
    template = split.get("filepathTemplate") or _DEFAULT_TEMPLATE
    size = int(declared) if (declared := str(split.get("numBytes"))).isdecimal() and len(declared) < 20 else 0
    shards, first = [], 0
    for number, length in enumerate(lengths):
        name = _file_name(template, dataset, split["name"], number, len(lengths))
        shards.append(Shard(str(folder / name), str(split["name"]), first, length, size))
        first += length
    if len({shard.path for shard in shards}) < len(shards):
        raise ValueError(f"a filepathTemplate, {template!r}, that gives its shards one name")
    return shards


def _file_name(template: str, dataset: str, split: str, number: int, count: int) -> PurePath:
    digits = max(5, len(str(count)))
    index, total = f"{number:0{digits}}", f"{count:0{digits}}"
    values = {"DATASET": dataset, "SPLIT": split, "FILEFORMAT": "tfrecord"}
    values |= {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}
    text = _VARIABLE.sub(lambda match: values.get(match[1], match[0]), template)
    name = PurePath(text)
    if name.anchor or ".." in name.parts or "\0" in text:
        raise ValueError(f"a shard outside the dataset's folder, {text!r}")
    return name
