"""Look into folders: what is there, under which spelling, and in which order."""

import os
import re
from contextlib import suppress
from typing import Any

from demoreel.errors import DataError, PathNotFoundError, suggestion
from demoreel.storage.file_errors import error_class, naming_os_errors
from demoreel.storage.locations import Location, as_path, is_remote


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts `demo_2` before `demo_10`."""
    parts: list[Any] = re.split(r"([0-9]{1,600})", name)  # `int` refuses very long numbers
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def children(folder: Location) -> list[Location]:
    """What a folder holds, in natural order, without hidden entries such as `.DS_Store` and `._x`."""
    with naming_os_errors(folder):
        visible = [child for child in folder.iterdir() if not child.name.startswith((".", "__MACOSX"))]
    return sorted(visible, key=lambda child: natural_key(child.name))


def require_existing(path: Location) -> None:
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise PathNotFoundError(f"{path} does not exist.{_hint(path)}") from None
    except (OSError, ValueError) as error:
        raise error_class(error)(f"{path} cannot be opened: {getattr(error, 'strerror', error)}.") from error


def _hint(path: Location) -> str:
    if str(path).startswith(("http:", "https:")):
        return " If it is a folder, its server must show an index of it."
    with suppress(DataError):
        if path.parent.is_dir():
            return suggestion(path.name, (child.name for child in children(path.parent)))
    return ""


def as_spelled(path: Location) -> Location:
    """The path of a file with a fixed name, or the same with its extension in upper case if only that exists."""
    other = path.with_suffix(path.suffix.upper()) if path.suffix else path
    return other if not is_named(path) and is_named(other) else path


def is_named(path: str | Location) -> bool:
    """Whether its folder has that name, if only as a broken link."""
    return as_path(path).exists() if is_remote(path) else os.path.lexists(path)
