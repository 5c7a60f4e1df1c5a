"""Read the replay buffers in folders such as train and val as one dataset with those splits."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from demoreel.dataset.merging import join_sources
from demoreel.dataset.source import OpenOptions, Source
from demoreel.errors import DataError
from demoreel.formats.conventions import folder_splits
from demoreel.formats.zarr.arrays import Array
from demoreel.formats.zarr.reader import read_buffer
from demoreel.formats.zarr.stores import ENDS, is_group, recognizes
from demoreel.storage.files import children
from demoreel.storage.locations import Location


def split_stores(path: Location) -> dict[Location, str]:
    """Find each store that is a split's folder or lies in one, with its path from `path`.

    There are none if that would leave out a group beside them.
    """
    if not path.is_dir() or (path / ENDS).is_dir():
        return {}
    found: dict[Location, str] = {}
    for folder in [child for child in children(path) if child.is_dir()]:
        if folder_splits([f"{folder.name}/"]):
            inner = {store: f"{folder.name}/{store.name}" for store in children(folder) if recognizes(store)}
            # A group that has lost its episode_ends counts too, so that reading it names the loss.
            found |= inner or ({folder: folder.name} if is_group(folder) or recognizes(folder) else {})
        elif is_group(folder):
            return {}
    return found


def read_buffers(path: Location, options: OpenOptions, verify: Callable[[Array], None] = Array.verify) -> Source:
    """Read the store at `path`, or else those of its splits."""
    if not (stores := split_stores(path)):
        return read_buffer(path, options, verify)
    parts = {name: read_buffer(store, options, verify) for store, name in stores.items()}
    try:
        joined = join_sources(parts)
    except DataError as error:
        raise DataError(f"The stores in {path} differ, so open each by itself. {error}") from None
    return replace(
        joined,
        path=path,
        variant=", ".join(dict.fromkeys(part.variant for part in parts.values())),
        splits={name: np.array(sorted(own), np.int64) for name, own in folder_splits(joined.ids).items()},
        files=lambda: [file for part in parts.values() for file in part.files()],
    )
