"""The rule that every output follows, and the one way in which a file comes into place.

The old output stays whole until the new one is complete. Nothing else is deleted. No file of a source is a target.
What exists nowhere else is replaced only when the user asks.
"""

import ctypes
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from demoreel.errors import DataError, OutputError, OutputExistsError, TransientError
from demoreel.storage.files import close_files_at, is_named
from demoreel.storage.locations import Location, as_path, forget_listings, is_remote, real_path

_BUCKETS = ("s3", "s3a", "gs", "gcs")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_INSTEAD = {"hf": "Write to a local path, then publish that with `hf upload --repo-type dataset`."}


def output_path(location: str | os.PathLike[str]) -> Location:
    """Return a local path, as relative as it was given, or a location in a bucket, which is then looked at afresh."""
    if not is_remote(location):
        return Path(location).expanduser()
    if (scheme := os.fspath(location).partition(":")[0].lower()) not in _BUCKETS:
        instead = _INSTEAD.get(scheme, "Give a local path, or one in a bucket: s3://BUCKET/NAME or gs://BUCKET/NAME.")
        raise ValueError(f"{scheme}:// locations cannot be written. {instead}")
    forget_listings(location)
    return as_path(location)


def require_apart(sources: Iterable[Location], out: Location) -> None:
    """Refuse an output that is, is in, or holds any of `sources`, or anything that a link in them leads to."""
    outs = _names_of(out)
    around = {key for name in outs for place in (name, *name.parents) for key in _keys(place)}
    itself = {key for name in outs for key in _keys(name)}
    folders: set[Location] = set()  # each is looked at once, as a source can be very many links into one
    for source in sources:
        for path in (source, *_links_below(source, set())):
            what = f"the source, {source}" if path is source else f"{path}, which the source links to"
            for name in _names_of(path):
                if not around.isdisjoint(_keys(name)):
                    raise OutputExistsError(f"{out} is in {what}. A source is never written to: choose another path.")
                while (name := name.parent) not in folders:
                    folders.add(name)
                    if not itself.isdisjoint(_keys(name)):
                        raise OutputExistsError(f"{out} holds {what}. Choose a new folder.")


def _names_of(path: Location) -> set[Location]:
    """Return the path as it is spelled, each link on the way from there, and where it ends."""
    if not isinstance(path, Path):
        return {path}
    names, hops = {Path(os.path.abspath(path)), Path(real_path(path))}, set[Path]()  # noqa: PTH100
    while os.path.islink(path) and (path := Path(real_path(path.parent), path.name)) not in hops:  # noqa: PTH114
        hops.add(path)
        path = path.parent / path.readlink()
    return {*names, *hops}


def _keys(path: Location) -> list[object]:
    """The inode also finds a hard link, a second mount, and another spelling where case does not count."""
    with suppress(OSError):
        if isinstance(path, Path) and (status := path.lstat()).st_ino:
            return [str(path), (status.st_dev, status.st_ino)]
    return [str(path)]


def _links_below(folder: Location, visited: set[Location]) -> Iterator[Location]:
    """Linked folders are entered, as readers enter them, and hidden ones are not. A broken link counts too."""
    if is_remote(folder) or (real := real_path(folder)) in visited:
        return
    visited.add(real)
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in list(entries):
            with suppress(OSError):  # such as a link to itself
                if entry.is_dir() and entry.name.startswith("."):
                    continue
                if entry.is_symlink():
                    yield Path(entry.path)
                if entry.is_dir():
                    yield from _links_below(Path(entry.path), visited)


def require_unaliased(out: Location, source: Location, folder: Location, as_source_sees_it: Location) -> None:
    """Refuse an output that is its source by an unrelated name, as when a bucket is also mounted or served on the web.

    It shows when a file that is put into `folder` turns up at the same place beside the source.
    """
    write_whole(marker := folder / f"{uuid.uuid4().hex}.marker", b"Does the source show this file too?\n")
    try:
        forget_listings(as_source_sees_it)
        is_same = False
        with suppress(DataError):  # a source that this user may read, but not list
            is_same = (as_source_sees_it / marker.name).exists()
    finally:
        remove(marker)
    if is_same:
        raise OutputExistsError(f"{out} is the source, {source}, by another name. Choose a new path.")


def require_replaceable(path: Location, kind: str, is_of_kind: Callable[[Location], object]) -> None:
    """Refuse a file at `path` unless it is empty or an earlier output, for which `is_of_kind` is true.

    `kind` names such a file, as in "a recipe". `is_of_kind` may raise DataError in place of returning False.
    """
    forget_listings(path)
    if not is_named(path):
        return
    try:
        if path.is_file() and (not path.stat().st_size or is_of_kind(path)):
            return
    except TransientError:
        raise
    except DataError:
        pass
    raise OutputExistsError(f"{path} exists and is not {kind}, so it is not replaced. Choose another name.")


def require_free(path: Location, overwrite: bool) -> None:
    """Refuse any file at `path`, unless the user has asked to overwrite it."""
    forget_listings(path)
    if path.exists() and not path.is_file():
        raise OutputExistsError(f"{path} exists and is not a plain file. Give the name of a file to write.")
    if is_named(path) and not overwrite:
        raise OutputExistsError(f"{path} exists. Choose another name, or pass --overwrite (overwrite=True).")


def write_whole(path: Location, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


@contextmanager
def atomic_write(path: Location) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of any at `path` only once it is safely stored. Missing folders are made."""
    path = output_path(path) if is_remote(path) else path
    require_free(path, overwrite=True)
    try:
        with write_then_rename(path) if isinstance(path, Path) else _uploaded(path) as file:
            yield file
    except OSError as error:
        if error.errno is None:  # ours, or a library's own
            raise
        raise OutputError(f"{path} cannot be written: {error.strerror}.") from error


@contextmanager
def write_then_rename(path: Path, partial: Path | None = None, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write a local file under the name `partial`, by default a hidden one beside `path`, and then rename it.

    So a hard link to the old file keeps its content. Without `durable`, a power cut may leave a file of zeros.
    """
    partial = partial or path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w+b") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        move(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def _uploaded(path: Location) -> Iterator[IO[bytes]]:
    from demoreel.storage.remote.uploads import bucket_of, spool

    with spool(path) as file:
        yield file
        bucket_of(path).upload(path, file)
    forget_listings(path)


def move(path: Path, to: Path) -> None:
    """Rename a local file or folder. A file at `to` is replaced."""
    close_files_at(path, to)
    path.replace(to)


def exchange(one: Path, other: Path) -> bool:
    """Swap two local folders in one step. Returns False where that cannot be done: on NFS, or outside Linux."""
    close_files_at(one, other)
    call = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return call is not None and not call(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE)


def remove(path: Location) -> None:
    """Delete a file, if it is there."""
    if isinstance(path, Path):
        close_files_at(path)
        path.unlink(missing_ok=True)
        return
    from demoreel.storage.remote.uploads import bucket_of

    bucket_of(path).delete(path)
    forget_listings(path)
