"""The index of a dataset's files, from the cache or built now."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from demoreel.errors import DataError, Problem
from demoreel.formats.hdf5.index import Index
from demoreel.runtime.executors import map_shards
from demoreel.storage.cache import Cache
from demoreel.storage.cache_file import Draft
from demoreel.storage.files import SourceFile


def load_index(root: Path, files: list[SourceFile]) -> tuple[Index, list[str]]:
    """The index of the files that can be read, and what is wrong with each of the others."""
    cache = Cache(root)
    if len(files) == 1:
        return _of_file(cache, files[0]), []
    results: list[Index | DataError] = []

    def whole() -> Draft:
        results[:] = map_shards(lambda file: _attempt(cache, file), files, "Indexing HDF5 files", threads=1)
        return Index.joined([_raising(result) for result in results]).draft()

    # Each file has its own entry, so that a folder that grows is not walked again. This one spares loading them all.
    # It is not stored while a file fails, as the cause may pass.
    with suppress(DataError):
        return Index.stored(cache.load("hdf5 files", (files, installed_filters()), whole)), []
    readable = [result for result in results if isinstance(result, Index)]
    faults = [str(result) for result in results if isinstance(result, DataError)]
    if not readable:
        raise DataError(
            Problem(
                f"None of the {len(files):,} HDF5 files in {root} can be read. The first: {faults[0]}", parts=faults
            )
        )
    return Index.joined(readable), faults


def installed_filters() -> bool:
    """Whether hdf5plugin is there. What was learnt without it must be learnt again with it."""
    return find_spec("hdf5plugin") is not None


def _of_file(cache: Cache, file: SourceFile) -> Index:
    def build() -> Draft:
        from demoreel.formats.hdf5.walk import index_file

        return index_file(file).draft()

    return Index.stored(cache.load(("hdf5 file", file.path), (file, installed_filters()), build))


def _attempt(cache: Cache, file: SourceFile) -> Index | DataError:
    try:
        return _of_file(cache, file)
    except DataError as error:
        return error


def _raising(result: Index | DataError) -> Index:
    if isinstance(result, DataError):
        raise result
    return result
