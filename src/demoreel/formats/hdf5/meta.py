"""What a recorder stored about an episode as a whole. It is read when asked for, as it can be large."""

from collections.abc import Container
from copy import deepcopy
from typing import Any

from demoreel.formats.hdf5.episodes import Episodes
from demoreel.formats.hdf5.h5_files import attributes, opened, plain
from demoreel.formats.hdf5.index import Index
from demoreel.formats.hdf5.low_level import as_name
from demoreel.formats.saved_meaning import ATTRIBUTE
from demoreel.storage.files import SourceFile
from demoreel.storage.json_files import expecting_layout, read_json
from demoreel.storage.locations import as_path

MAX_META_ARRAY_BYTES = 1 << 20
_MANISKILL_PREFIX = "traj_"


class EpisodeMeta:
    def __init__(self, index: Index, episodes: Episodes, fields: Container[str]) -> None:
        self._index, self._episodes, self._fields = index, episodes, fields
        self._sidecars: dict[int, dict[str, dict[str, Any]]] = {}
        parts = {block.part for block in episodes.blocks if block.name.startswith(_MANISKILL_PREFIX)}
        beside = {part: as_path(index.parts[part].file.path).with_suffix(".json") for part in sorted(parts)}
        self.sidecar_files = {part: SourceFile.at(path) for part, path in beside.items() if path.is_file()}

    def __call__(self, episode: int) -> dict[str, Any]:
        """Attributes from the file's root down to the episode's group, and its small arrays that are not fields."""
        block, index = self._episodes.block(episode), self._index
        names = block.group.split("/") if block.group else []
        meta: dict[str, Any] = {}
        with opened(index.parts[block.part].file) as file:
            for depth in range(len(names) + 1):
                meta |= attributes(file[as_name("/" + "/".join(names[:depth]))])
            meta.pop(ATTRIBUTE, None)
            for key, leaf in block.leaves.items():
                if key not in self._fields and not index.form(leaf).why_unread:
                    array = file[as_name(index.paths[leaf])]
                    is_written = index.leaves["written"][leaf] >= index.rows[leaf] and array.id.get_storage_size()
                    if is_written and array.nbytes <= MAX_META_ARRAY_BYTES:
                        meta[key] = plain(array[()])
        if block.name.startswith(_MANISKILL_PREFIX) and block.part in self.sidecar_files:
            if block.part not in self._sidecars:
                self._sidecars[block.part] = _sidecar(self.sidecar_files[block.part])
            meta |= deepcopy(self._sidecars[block.part].get(block.name, {}))
        return meta


def _sidecar(file: SourceFile) -> dict[str, dict[str, Any]]:
    """By group name, what ManiSkill writes beside its file: each episode's entry, with those that all share."""
    file.require_unchanged()
    shared = read_json(path := as_path(file.path))
    if "env_info" not in shared:
        return {}
    with expecting_layout(path):
        entries = shared.pop("episodes", [])
        return {f"{_MANISKILL_PREFIX}{entry['episode_id']}": shared | entry for entry in entries}
