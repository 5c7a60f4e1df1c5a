"""Where a tree comes from: HDF5 files as they are stored, and any other format through its episodes and fields."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from demoreel.errors import DataError, counted
from demoreel.formats import registry
from demoreel.formats.hdf5.h5_files import has_signature
from demoreel.formats.outline import Item, preview
from demoreel.storage.files import SourceFile
from demoreel.storage.folders import children
from demoreel.storage.locations import as_path, look_again

if TYPE_CHECKING:
    from demoreel.dataset.dataset import Dataset
    from demoreel.dataset.episode import Episode

_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")


@contextmanager
def root_item(location: str, step: int | None, options: Mapping[str, Any], description: str | None) -> Iterator[Item]:
    """With keywords of `open` or a description, even an HDF5 file is shown as the dataset that they make of it."""
    look_again(location)
    path, may_be_raw = as_path(location), options.keys() <= {"format"} and description is None
    with ExitStack() as open_files:
        if may_be_raw and (stored := _as_stored(path, options.get("format"), open_files)):
            yield stored
        else:
            from demoreel.formats import opening

            yield _dataset_item(opening.open(location, **options).describe(description), step)


def _as_stored(path: Path, wanted: str | None, open_files: ExitStack) -> Item | None:
    if not (wanted in (None, "hdf5") and path.is_file() and has_signature(SourceFile.at(path))):
        path, name = registry.locate(path, wanted)
        if name != "hdf5":
            return None
    return _folder_item(path, open_files) if path.is_dir() else _file_item(path, open_files)


def _file_item(path: Path, open_files: ExitStack) -> Item:
    from demoreel.formats.hdf5.structure import outline

    return open_files.enter_context(outline(SourceFile.at(path)))


def _folder_item(folder: Path, open_files: ExitStack) -> Item:
    current = open_files.enter_context(ExitStack())

    def member(name: str) -> Item:
        current.close()  # members are explored one after another, and a folder can hold more than may be open
        try:
            return (_folder_item if (folder / name).is_dir() else _file_item)(folder / name, current)
        except DataError as error:
            return Item("unreadable", problem=str(error))

    names = [child.name for child in children(folder) if child.is_dir() or child.suffix.lower() in _HDF5_SUFFIXES]
    return Item("group", identity=folder.resolve(), members=names.copy, member=member)


def _dataset_item(data: "Dataset", step: int | None) -> Item:
    source = data._declared or data._source  # a large remote dataset is not indexed for this
    facts: dict[str, Any] = {"format": data.format, "variant": source.variant, "fps": source.fps, "splits": data.splits}
    if data._declared is None:
        unread = {f"not read: {key}": why for key, why in data._source.unread.items()}
        facts |= {"notes": data._source.notes, **unread}
    positions = {name: position for position, name in enumerate(data._ids)}
    return Item(
        "group",
        holds_episodes=True,
        members=lambda: list(positions),
        member=lambda name: _episode_item(data[positions[name]], step),
        attributes=_previews({name: value for name, value in facts.items() if value}),
    )


def _episode_item(episode: "Episode", step: int | None) -> Item:
    try:
        meta = episode.meta
    except DataError as error:
        meta = {"unreadable": str(error)}
    return Item(
        "group", members=lambda: list(episode), member=partial(_field_item, episode, step), attributes=_previews(meta)
    )


def _field_item(episode: "Episode", step: int | None, key: str) -> Item:
    values = episode[key]

    def one_step() -> str:
        if not 0 <= (step or 0) < len(values):
            raise IndexError(f"There is no step {step}: episode {episode.id} has {counted(len(episode), 'step')}.")
        try:
            return f"step {step or 0}: {preview(values[step or 0])}"
        except DataError as error:
            return f"({error})"

    return Item("dataset", values.shape, "text" if values.dtype.kind == "O" else str(values.dtype), preview=one_step)


def _previews(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: partial(preview, value) for name, value in values.items()}
