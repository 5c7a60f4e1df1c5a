"""A description as a small file that people edit: JSON, YAML or TOML."""

import os

from demoreel.dataset.description import Description, description_of
from demoreel.dataset.locations import locations_of
from demoreel.dataset.view import View
from demoreel.errors import DataError, OutputExistsError
from demoreel.storage.documents import read_document, version_fault, write_document
from demoreel.storage.locations import as_path, look_again
from demoreel.storage.outputs import output_path, require_apart

FORMAT = "demoreel-description"
VERSION = 1


def load_description(location: str | os.PathLike[str]) -> Description:
    """Read a file. One that was written by hand needs neither `format` nor `version`."""
    look_again(location)
    document = read_document(path := as_path(location))
    if (kind := document.pop("format", FORMAT)) != FORMAT:
        raise DataError(f"{path} is not a description: its format is {kind!r}.")
    if fault := version_fault(document.pop("version", VERSION), VERSION):
        raise DataError(f"{path} {fault}")
    try:
        return Description.parse(document)
    except (TypeError, ValueError) as error:
        raise DataError(f"{path}: {error}") from None


def save_description(data: View, location: str | os.PathLike[str]) -> None:
    """Write a new file. One that exists may hold a user's edits, so it is never replaced."""
    path = output_path(location)
    require_apart(locations_of(data), path)
    if path.exists():
        raise OutputExistsError(f"{path} exists. Choose another name, or delete it first.")
    write_document(path, {"format": FORMAT, "version": VERSION, **description_of(data.source).to_json()})
