"""Say where an output may go, keep it apart from its source, and write a file so that it is complete or absent."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from demoreel.errors import OutputError, OutputExistsError
from demoreel.storage.locations import as_path, is_remote, look_again

_BUCKETS = ("s3", "s3a", "gs", "gcs")
_INSTEAD = {"hf": "Write to a local path, then publish that with `hf upload --repo-type dataset`."}


def output_path(location: str | os.PathLike[str]) -> Path:
    """A local path, as relative as it was given, or a location in a bucket, which is then seen as it is now."""
    if not is_remote(location):
        return Path(location).expanduser()
    if (scheme := os.fspath(location).partition(":")[0].lower()) not in _BUCKETS:
        instead = _INSTEAD.get(scheme, "Give a local path, or one in a bucket: s3://BUCKET/NAME or gs://BUCKET/NAME.")
        raise ValueError(f"{scheme}:// locations cannot be written. {instead}")
    look_again(location)
    return as_path(location)


def write_whole(path: Path, content: bytes) -> None:
    with written_whole(path) as file:
        file.write(content)


@contextmanager
def written_whole(path: Path) -> Iterator[IO[bytes]]:
    """Makes missing folders, and replaces a file that is there only once the new one is safely stored."""
    path = output_path(path) if is_remote(path) else path
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} exists and is not a plain file. Give the name of a file to write.")
    with (_uploaded if is_remote(path) else _renamed)(path) as file:
        yield file


@contextmanager
def _renamed(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is None:  # ours, or a library's own
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error  # under the name that the user gave
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def _uploaded(path: Path) -> Iterator[IO[bytes]]:
    from demoreel.storage.remote.spool import spool
    from demoreel.storage.remote.uploads import bucket_of

    with spool(path) as file:
        yield file
        bucket_of(path).upload(path, file)
    look_again(path)


def remove(path: Path) -> None:
    """A file, if it is there."""
    if not is_remote(path):
        path.unlink(missing_ok=True)
        return
    from demoreel.storage.remote.uploads import bucket_of

    bucket_of(path).delete(path)
    look_again(path)


def require_apart(source: Path, out: Path) -> None:
    real_source, real_out = real_path(source), real_path(out)
    is_spelled_within = not is_remote(out) and Path(os.path.normpath(out)).is_relative_to(os.path.normpath(source))
    if is_within(real_out, real_source) or is_spelled_within:
        raise OutputError(f"{out} is in the source, {source}, which is never written to. Choose a path outside it.")
    if is_within(real_source, real_out):
        raise OutputExistsError(f"{out} holds the source, {source}. Choose a new folder.")


def real_path(location: str | Path) -> Path:
    """With links followed."""
    return as_path(location) if is_remote(location) else Path(os.path.realpath(location))


def is_within(path: Path, folder: Path) -> bool:
    return is_remote(path) == is_remote(folder) and path.is_relative_to(folder)
