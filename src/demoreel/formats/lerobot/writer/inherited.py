"""What the metadata of a LeRobot source says beyond its fields, and is worth keeping."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from demoreel.dataset.view import View, single_sources
from demoreel.errors import UNREADABLE
from demoreel.storage.documents import read_json
from demoreel.storage.locations import Location

VECTORS = {"state": "observation.state", "action": "action"}


class SourceInfo:
    """Of a merge, only what all its sources agree on. Of other formats, nothing."""

    def __init__(self, data: View) -> None:
        sources = list(single_sources(data.source))
        self._roots = [source.path for source in sources] if all(one.format == "lerobot" for one in sources) else []
        self._infos = [read_json(root / "meta" / "info.json") for root in self._roots]

    @property
    def is_lerobot(self) -> bool:
        return bool(self._roots)

    @property
    def robot_type(self) -> str | None:
        return _agreed([info.get("robot_type") for info in self._infos])

    @property
    def fps(self) -> float | None:
        return _agreed([float(info["fps"]) for info in self._infos])

    @property
    def feature_names(self) -> set[str]:
        return {name for info in self._infos for name in info["features"]}

    @cached_property
    def modality(self) -> dict[str, dict[str, dict[str, Any]]]:
        """GR00T's modality.json: the entries of each group."""
        declared = _agreed([_modality(root) for root in self._roots]) or {}
        return {
            group: {name: entry for name, entry in entries.items() if isinstance(entry, dict)}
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


def _agreed(values: list[Any]) -> Any:
    return values[0] if values and all(value == values[0] for value in values) else None


def _modality(root: Location) -> dict[str, Any]:
    with suppress(*UNREADABLE):  # there is none, or it is damaged, as opening has told
        return read_json(root / "meta" / "modality.json")
    return {}
