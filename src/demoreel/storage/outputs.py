"""Keep outputs apart from their source, and write a small file so that it is complete or absent."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from demoreel.errors import OutputError, OutputExistsError


def write_whole(path: Path, content: bytes) -> None:
    """Makes missing folders, and replaces a file that is there only once the new one is on disk."""
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} exists and is not a plain file. Give the name of a file to write.")
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error  # under the name that the user gave
    finally:
        with suppress(OSError):
            partial.unlink()


def require_apart(source: Path, out: Path) -> None:
    real_source, real_out = Path(os.path.realpath(source)), Path(os.path.realpath(out))
    if real_out.is_relative_to(real_source) or Path(os.path.normpath(out)).is_relative_to(os.path.normpath(source)):
        raise OutputError(f"{out} is in the source, {source}, which is never written to. Choose a path outside it.")
    if real_source.is_relative_to(real_out):
        raise OutputExistsError(f"{out} holds the source, {source}. Choose a new folder.")
