"""Write a small file so that it is complete or absent."""

import os
import uuid
from contextlib import suppress
from pathlib import Path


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
