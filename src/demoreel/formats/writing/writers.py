"""Find the writer that `convert` is asked for, check its options, and make a writer of a plug-in's `write`."""

import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.field import TASK
from demoreel.dataset.mapped_columns import keep_first_rows
from demoreel.dataset.source import OpenOptions
from demoreel.dataset.view import View
from demoreel.errors import OutputError, listing, suggestion
from demoreel.formats import opening, registry
from demoreel.formats.options import check_value
from demoreel.formats.plugins import Format, PluginReader
from demoreel.formats.writing.base import LeftOut, Mapped, Output, Request, Writer
from demoreel.formats.writing.metadata import Extras
from demoreel.formats.writing.naming import has_task
from demoreel.output.transaction import Transaction
from demoreel.storage.locations import Location, is_remote


def writer_named(name: str, as_dataset: Callable[[View], object]) -> Writer:
    """Return a writer. `as_dataset` makes the public dataset that a plug-in is given, which is a layer above."""
    known: list[str] = []
    for format, reader in registry.readers():
        places = getattr(reader, "WRITERS", {})
        if name in places:
            return pkgutil.resolve_name(places[name])
        known += places
        if isinstance(reader, PluginReader) and reader.can_write:
            if name == format:
                return PluginWriter(name, reader.instance(OpenOptions()), as_dataset)
            known.append(format)
    raise ValueError(f"There is no target {name!r}.{suggestion(str(name), known)} Choose from {listing(known)}.")


def check_options(writer: Writer, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value of each of a writer's options. None stands for not given."""
    given = {name: value for name, value in given.items() if value is not None}
    if refused := [name for name in given if name not in writer.options]:
        names, nearest = " or ".join(refused).replace("_", " "), suggestion(refused[0], writer.options)
        raise registry.WrongOptionError(
            f"The target {writer.name} has no option for {names}.{nearest or ' Leave it out.'}"
        )
    try:
        return {
            name: check_value(name, option, given[name]) if name in given else option.default
            for name, option in writer.options.items()
        }
    except TypeError as error:
        raise registry.WrongOptionError(str(error)) from None


class PluginWriter(Writer):
    """Gives a plug-in's `Format.write` the members of a writer. Fields keep their keys, and must come back exactly."""

    def __init__(self, name: str, format: Format, as_dataset: Callable[[View], object]) -> None:
        self.name = self.reopened_as = name
        self.opened_by, self.options, self.version = format.index_file or "", format.write_options, format.version
        self._format, self._as_dataset = format, as_dataset

    def path_at(self, out: Location) -> Location:
        if is_remote(out) and not self.opened_by:
            raise ValueError(
                f"{self.name} cannot be written to a bucket, where half of it could open, as its format names no "
                "index_file. Write it to a local folder, and copy that."
            )
        return out

    def default_names(self, request: Request) -> Mapping[str, str | LeftOut]:
        names: dict[str, str | LeftOut] = {key: key for key in request.data.fields}
        if TASK in names and not has_task(request):
            names[TASK] = LeftOut(TASK, "it is empty in every episode")
        return names

    def place(self, request: Request, source: str, name: str) -> Mapped:
        return Mapped(source, name, name, request.field(source))

    def own_files(self, request: Request, folder: Location, names: Sequence[str]) -> Collection[str]:
        patterns = self._format.file_patterns
        own = {name for name in names if name == self.opened_by or any(fnmatchcase(name, one) for one in patterns)}
        if len(own) == len(names):
            opening.open(folder, format=self.name)  # names alone could be those of another dataset
        return own

    def output(self, request: Request, fields: Sequence[Mapped]) -> Output:
        expected_bytes = sum(request.lengths) * sum(mapped.field.nbytes for mapped in fields)
        left_out = list(Extras(request.data).left_out())
        return Output(partial(self._write, request, fields), expected_bytes, range(len(request.data)), left_out)

    def _write(self, request: Request, fields: Sequence[Mapped], transaction: Transaction) -> Location:
        """There are no parts to continue from, so nothing is kept of a call that stopped."""
        destination, space, data = transaction.destination, transaction.space, _mapped_view(request, fields)

        def write_files(folder: Path) -> None:
            self._format.write(self._as_dataset(data), folder, dict(request.options))
            if self.opened_by and not (folder / self.opened_by).is_file():
                raise OutputError(f"The writer of {self.name} did not make its index_file, {self.opened_by}.")

        destination.clear(space.folder)
        try:
            destination.add(space.folder, write_files, self.opened_by)
        except Exception:
            destination.discard(space.key)
            raise
        return space.folder


def _mapped_view(request: Request, fields: Sequence[Mapped]) -> View:
    """Return the dataset as it is to be written: under the new keys, resized, and with one row for each step."""
    source = request.data.source
    keys, every = {mapped.source: mapped.key for mapped in fields}, np.arange(len(source.ids))
    mapped = replace(
        source,
        columns={new: keep_first_rows(request.column(old), every, source.lengths) for old, new in keys.items()},
        meaning=source.meaning.rekeyed(keys.get),
        time_key=keys.get(source.time_key or ""),
        version=None,  # or the source's cached statistics would be served under these keys
    )
    return View(mapped, lambda: mapped, request.data.episodes)
