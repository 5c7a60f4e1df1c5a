"""Tell from a sample of its files whether a path that has no layout file is a dataset of this format.

Every folder of HDF5 files is asked about, so names alone settle most cases, before anything heavy is imported.
"""

from demoreel.errors import DamageError
from demoreel.formats.folders import files
from demoreel.formats.folders.files import Listing, suffix_of
from demoreel.formats.folders.layout import known_layout
from demoreel.formats.recorders import table_digest
from demoreel.storage.cache import Cache, Draft, digest
from demoreel.storage.locations import Location

_CLAIMED = "claimed"


def claims(path: Location, has_hdf5: bool) -> bool:
    """Decide, and remember a yes. With `has_hdf5`, the reader of HDF5 files could open the path too."""
    sample = Listing(path, is_sample=True)
    if is_ours := _is_dataset(sample, has_hdf5):
        for name in (_CLAIMED, _name_of(sample)):
            Cache(path, is_portable=False).store(name, None, Draft)
    return is_ours


def was_claimed(path: Location) -> bool:
    """Whether the path was claimed with the files that it has now, so that it need not be searched for others."""
    cache = Cache(path, is_portable=False)
    return cache.has(_CLAIMED) and cache.has(_name_of(Listing(path, is_sample=True)))


def _name_of(sample: Listing) -> object:
    return _CLAIMED, digest(sample.names), table_digest("folders")


def _is_dataset(sample: Listing, has_hdf5: bool) -> bool:
    if known_layout(sample.names):
        return True
    suffixes = list(map(suffix_of, sample.names))
    others = [suffix for suffix in suffixes if suffix in files.READABLE and suffix not in files.HDF5]
    if set(suffixes).isdisjoint(files.DOCUMENTS) or (not has_hdf5 and 2 * len(others) < len(suffixes)):
        return False
    if has_hdf5 and set(others) <= {".json", ".txt", *files.SETTINGS}:
        return False
    from demoreel.formats.folders.inference import infer

    try:
        found = infer(sample, is_glance=True)
    except DamageError:
        return False
    return found.adds_to_hdf5 if has_hdf5 else found.is_robot_data
