"""h5py's low-level interface, which is several times faster than its groups and datasets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from demoreel.formats.hdf5.h5_files import opened
from demoreel.storage.files import SourceFile

# Each object is visited once, so HDF5's own cache of megabytes only costs time to fill and to free.
_METADATA_CACHE_BYTES = 64 << 10


def as_name(text: str) -> bytes:
    """The stored name that `as_text` decoded."""
    return text.encode(errors="surrogateescape")


@contextmanager
def opened_for_one_pass(file: SourceFile) -> Iterator[Any]:
    """The file's low-level identifier."""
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
