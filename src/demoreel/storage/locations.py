"""Tell a path on this machine from a location in a bucket, on the Hub or on a web server."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

# With one slash too, which is what `Path` leaves of two.
_REMOTE = re.compile(r"[a-z][a-z0-9+]+://|(s3a?|gc?s|hf|https?):/", re.IGNORECASE)


def is_remote(location: str | os.PathLike[str]) -> bool:
    return _REMOTE.match(os.fspath(location)) is not None


def as_path(location: str | os.PathLike[str]) -> Path:
    """An absolute path. A remote one has only the methods that read, and shows no secret that came with it."""
    if not is_remote(location):
        return Path(location).expanduser().absolute()
    from demoreel.storage.remote.path import RemotePath

    return cast(Path, RemotePath.parse(os.fspath(location)))


def shown(location: str | os.PathLike[str]) -> str:
    """As it was typed, but for a password or a signature. This process still sends those when it reads there."""
    return str(as_path(location)) if is_remote(location) else os.fspath(location)


def revision_of(location: str | os.PathLike[str]) -> tuple[str, str] | None:
    """For a location on the Hub, the branch or tag that is being read, and its commit."""
    if not is_remote(location):
        return None
    from demoreel.storage.remote.path import RemotePath
    from demoreel.storage.remote.services import service_for

    return service_for(location).revision(RemotePath.parse(os.fspath(location)))


def look_again(location: str | os.PathLike[str]) -> None:
    """Remote folders are listed once and remembered. After this, they are seen as they are now."""
    if is_remote(location):
        from demoreel.storage.remote.listings import forget

        forget(as_path(location))


@contextmanager
def scanned(folder: str | Path) -> Iterator[Iterator[os.DirEntry[str]]]:
    """`os.scandir`, for either kind."""
    if is_remote(folder):
        yield cast(Iterator[os.DirEntry[str]], as_path(folder).iterdir())
    else:
        with os.scandir(folder) as entries:
            yield entries
