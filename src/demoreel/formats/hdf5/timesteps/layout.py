"""The names in a file that has a group for every step, and quick ways to list them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from demoreel.dataset.small_columns import as_text
from demoreel.formats.hdf5.h5_files import H5PY_ERRORS, opened
from demoreel.storage.files import SourceFile, natural_key

EPISODE = re.compile(rb"episode_[0-9]+(_.*)?")
STEP = re.compile(rb"timestep_([0-9]{1,18})")
DUPLICATE = re.compile(rb"timestep_[0-9]+_dup[0-9]*")
_MOST_OUTER_GROUPS = 32
# Each step is visited once, so HDF5's own cache of megabytes only costs time to fill and to free.
_METADATA_CACHE_BYTES = 64 << 10


def as_name(text: str) -> bytes:
    """The stored name that `as_text` decoded."""
    return text.encode(errors="surrogateescape")


@contextmanager
def opened_for_one_pass(file: SourceFile) -> Iterator[Any]:
    """The file's low-level identifier. That interface is several times faster than h5py's groups and datasets."""
    with opened(file) as handle:
        config = handle.id.get_mdc_config()
        config.set_initial_size = True
        config.initial_size = config.min_size = _METADATA_CACHE_BYTES
        handle.id.set_mdc_config(config)
        yield handle.id


def members(group: Any, path: bytes = b".") -> list[bytes]:
    """The names in the group at `path`, without opening what they lead to."""
    names: list[bytes] = []
    group.links.iterate(names.append, obj_name=path)
    return names


def episode_paths(file_id: Any) -> list[bytes]:
    """In natural order. Early recordings keep them one level down, in a group named after the task."""
    top = members(file_id)
    paths = [name for name in top if EPISODE.fullmatch(name)]
    if not paths and len(top) <= _MOST_OUTER_GROUPS:
        for outer in top:
            with suppress(*H5PY_ERRORS):  # not a group
                paths += [b"%s/%s" % (outer, name) for name in members(file_id, outer) if EPISODE.fullmatch(name)]
    return sorted(paths, key=lambda path: natural_key(as_text(path)))


def file_of(object_id: Any) -> SourceFile:
    """The file that holds an object, which an external link makes another than the one opened."""
    from h5py import h5f

    return SourceFile.at(os.path.abspath(os.fsdecode(h5f.get_name(object_id))))  # noqa: PTH100
