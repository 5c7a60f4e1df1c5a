"""Read a dataset's JSON and JSON Lines metadata."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from demoreel.errors import DamageError, DataError
from demoreel.storage import limits
from demoreel.storage.files import content_file
from demoreel.storage.locations import Location
from demoreel.storage.syntax import json_slip


def read_json(path: Location) -> dict[str, Any]:
    return parse_json(_read(path), str(path))


def read_json_lines(path: Location) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(_read(path).splitlines(), 1):
        if line.removeprefix(BOM_UTF8).strip():
            yield parse_json(line, f"{path}, line {number},")


@contextmanager
def expecting_layout(path: Location) -> Iterator[None]:
    """Turn the errors of walking through metadata of an unexpected shape into one that names the file."""
    try:
        yield
    except KeyError as error:
        if isinstance(error, DataError):
            raise
        raise DamageError(
            f"{path} lacks the entry {error}. Restore the file that the recorder wrote.", "bad-metadata", file=path
        ) from error
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise DamageError(
            f"{path} holds an unexpected value ({error}). Restore the file that the recorder wrote.",
            "bad-metadata",
            file=path,
        ) from error


def _read(path: Location) -> bytearray:
    file = content_file(path)
    limits.require_within(path, "bytes of metadata", file.size, limits.MAX_METADATA_BYTES)
    return file.open().read(0, file.size)


def parse_json(data: bytearray, where: str) -> dict[str, Any]:
    try:
        value = json.loads(data)  # from bytes, so that a byte order mark is understood
    except RecursionError:
        raise DamageError(
            f"{where} is nested past the limit of {limits.MAX_DEPTH} levels. It is corrupt.", "corrupt-file"
        ) from None
    except ValueError as error:
        cause = json_slip(error) if isinstance(error, json.JSONDecodeError) else f"{error}. Copy it again"
        raise DamageError(f"{where} is not valid JSON: {cause}.", "corrupt-file") from error
    if not isinstance(value, dict):
        raise DamageError(f"{where} holds a JSON {type(value).__name__} where an object belongs.", "bad-metadata")
    return value
