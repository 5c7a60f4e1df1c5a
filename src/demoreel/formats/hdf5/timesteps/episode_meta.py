"""What an episode holds besides its steps."""

from contextlib import suppress
from typing import Any

import h5py

from demoreel.dataset.field import as_text
from demoreel.formats.hdf5.h5_files import attributes, opened, plain
from demoreel.formats.hdf5.low_level import as_name, members
from demoreel.formats.hdf5.timesteps.layout import DUPLICATE, STEP
from demoreel.formats.hdf5.timesteps.recording import RecordedEpisode
from demoreel.storage import limits
from demoreel.storage.files import SourceFile

_SETUP = "setup/"


def episode_meta(file: SourceFile, episode: RecordedEpisode) -> dict[str, Any]:
    """The members of `setup` by their own names, and any others by their path in the episode."""
    with opened(file) as handle:
        group = handle[as_name(episode.path)]
        found: dict[str, Any] = {}
        _collect(group, "", found, {group}, f"{file.path}: {episode.path}")
    meta = {key: value for key, value in found.items() if not key.startswith(_SETUP)}
    meta.update({key.removeprefix(_SETUP): value for key, value in found.items() if key.startswith(_SETUP)})
    if episode.duplicates:
        meta["duplicate_steps"] = list(episode.duplicates)
    return meta


def _collect(group: h5py.Group, prefix: str, found: dict[str, Any], seen: set[h5py.Group], where: str) -> None:
    limits.require_depth(where, prefix.count("/"))
    found.update({prefix + name: value for name, value in attributes(group).items()})
    for name in members(group.id):
        if not prefix and (STEP.fullmatch(name) or DUPLICATE.fullmatch(name)):
            continue
        member, key = None, prefix + as_text(name)
        with suppress(KeyError, RuntimeError):  # a broken link
            member = group[name]
        if isinstance(member, h5py.Dataset):
            size = (member.size or 0) * member.dtype.itemsize
            limits.require_within(f"{where}/{key}", "bytes of metadata", size, limits.MAX_METADATA_BYTES)
            found[key] = plain(member[()])
        elif isinstance(member, h5py.Group) and member not in seen:
            seen.add(member)
            _collect(member, f"{key}/", found, seen, where)
