"""List every place that a dataset reads, so that no output is written over one."""

from collections.abc import Iterator

from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.storage.locations import Location, as_path


def locations_of(data: View | Source) -> list[Location]:
    """The path of each merged source, and the files that are read from outside it, such as ManiSkill's JSON."""
    if isinstance(data, View) and data.declared is not None:  # a remote folder, which would be indexed for this
        return [data.path]
    found = []
    for source in single_sources(data.source if isinstance(data, View) else data):
        found += [source.path, *map(as_path, source.linked_files)]
        if source.linked_files or not source.path.is_dir():  # a folder holds the others, and they can be very many
            found += [as_path(file.path) for file in source.files()]
    return list(dict.fromkeys(found))


def single_sources(source: Source) -> Iterator[Source]:
    """The source itself, or all that were merged into it."""
    if not source.merged:
        yield source
    for part in source.merged:
        yield from single_sources(part)
