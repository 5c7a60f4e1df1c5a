"""`demoreel.open`: read a path with its format's reader, then apply what the caller knows and the files do not say."""

import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.column import Column, read_values, readable_rows
from demoreel.dataset.derived_columns import FLIPS
from demoreel.dataset.source import GENERAL_KEYWORDS, Catalog, OpenOptions, Source
from demoreel.dataset.view import DatasetLike, View, view_of
from demoreel.errors import DamageError, DataError, DataWarning, counted, listing, unknown_name
from demoreel.formats import registry
from demoreel.formats.detection import locate
from demoreel.formats.interpreting import interpret
from demoreel.runtime.threads import map_threads
from demoreel.storage.file_errors import changed_file
from demoreel.storage.locations import Location, as_path, forget_listings, is_remote
from demoreel.storage.snapshot import Identity, Snapshot

_PROBLEMS_SHOWN = 8


def open(path: str | os.PathLike[str], **keywords: Any) -> View:
    """Open a dataset as a view. `demoreel.open` describes the keywords."""
    forget_listings(path)
    root, options = resolve(path, keywords)
    split = options.split
    catalog = _catalog(root, options) if is_remote(root) and not options.checksums else None
    if catalog is not None and split is not None and split not in catalog.splits:
        raise unknown_name("split", split, catalog.splits, root)
    if catalog is None or not len(chosen := np.arange(len(catalog.ids)) if split is None else catalog.splits[split]):
        return _open_all(root, options)
    from demoreel.dataset.unindexed import CatalogReader, UnindexedView

    return UnindexedView(
        CatalogReader(catalog, chosen, partial(_open_all, root, options), partial(_open_some, catalog, options))
    )


def open_unless_open(data: DatasetLike | str | os.PathLike[str]) -> View:
    """Return the view of what a user has passed in, which is a dataset or its path."""
    if not isinstance(data, DatasetLike | str | os.PathLike):
        raise TypeError(f"Give a path or what demoreel.open returns, not {type(data).__name__}.")
    return view_of(data) if isinstance(data, DatasetLike) else open(data)


def resolve(path: str | os.PathLike[str], keywords: Mapping[str, Any]) -> tuple[Location, OpenOptions]:
    """Find the dataset at a path, and check the keywords of `open` against its format. No episode is read."""
    options = OpenOptions.from_keywords(keywords)
    _check(options)
    root, name = locate(as_path(path), options.format, dict(options.of_format))
    own = registry.check_options(name, root, dict(options.of_format), GENERAL_KEYWORDS)
    return root, replace(options, format=name, of_format=tuple(own.items()))


def salvage(root: Location, options: OpenOptions) -> View:
    """Open all that can be proved of a damaged dataset, without a warning. The view is only for this process."""
    options = replace(options, checksums=False)
    read = registry.member_of(str(options.format), "read_salvaged", None)
    source = _complete(read(root), options) if read else _read(root, options)
    source = replace(source, is_in_repair=True)
    return View(source, lambda: source, _episodes_of_split(source, root, options.split))


def _episodes_of_split(source: Source, root: Location, split: str | None) -> np.ndarray | None:
    """Return None for all episodes. Raises DataError if there is none."""
    if split is not None and split not in source.splits:
        raise unknown_name("split", split, source.splits, root)
    chosen = None if split is None else source.splits[split]
    if not len(source.ids if chosen is None else chosen):
        what = "no episode" if split is None else f"no episode of the split {split!r}"
        raise DamageError(
            f"{root} holds {what} with readable steps.{_problem_list(source)}",
            "empty-episode",
            file=root,
            parts=source.missing or None,
        )
    return chosen


def _open_all(root: Location, options: OpenOptions) -> View:
    source = _read(root, options)
    chosen = _episodes_of_split(source, root, options.split)
    if source.missing:
        summary = f"{root} is only partly there. It opens with {counted(len(source.ids), 'episode')}."
        warnings.warn(summary + _problem_list(source), DataWarning, stacklevel=4)  # the caller of the public `open`
    read_again = partial(_read_again, root, replace(options, checksums=False), registry.registered.get(source.format))
    return View(source, _reopener(source, read_again), chosen)


def _catalog(root: Location, options: OpenOptions, always: bool = False) -> Catalog | None:
    """Return the declared episodes of a dataset that is better left unindexed for now, or None."""
    read = getattr(registry.format_named(str(options.format)), "declared", None)
    catalog: Catalog | None = read and read(root, options, always)
    if catalog is not None and options.task is not None:
        catalog = replace(catalog, tasks=[options.task] * len(catalog.ids))
    return catalog if catalog is None or options.fps is None else replace(catalog, fps=float(options.fps))


def _open_some(catalog: Catalog, options: OpenOptions, ids: Sequence[str]) -> View | None:
    if (source := _read_some(catalog, options, ids)) is None:
        return None
    if source.missing:
        warnings.warn(f"{catalog.path} is only partly there.{_problem_list(source)}", DataWarning, stacklevel=2)
    return View(source, _reopener(source, partial(_read_some_again, catalog.path, options, ids)))


def _read_some(catalog: Catalog, options: OpenOptions, ids: Sequence[str]) -> Source | None:
    source = catalog.read(ids)
    return None if source is None else _complete(replace(source, is_excerpt=len(ids) < len(catalog.ids)), options)


def _reopener(source: Source, read_again: Callable[[], Source]) -> Callable[[], Source]:
    """Return the way to open a source again. A worker, a pack or a conversion must not read other data."""
    return read_again if source.snapshot is None else partial(_read_the_same, read_again, source.snapshot.identity)


def _read_the_same(read_again: Callable[[], Source], then: Identity) -> Source:
    source = read_again()
    if source.snapshot is None or not source.snapshot.holds_the_same_as(then):
        raise changed_file(str(source.path))
    return source


def _read_some_again(root: Location, options: OpenOptions, ids: Sequence[str]) -> Source:
    forget_listings(root)
    catalog = _catalog(root, options, always=True)
    if catalog is None or not set(ids) <= set(catalog.ids) or (source := _read_some(catalog, options, ids)) is None:
        raise DataError(f"{root} holds other episodes than when it was opened. Open the dataset again.")
    return source


def _problem_list(source: Source) -> str:
    return "\n  " + listing(source.missing, _PROBLEMS_SHOWN, "\n  ") if source.missing else ""


def _check(options: OpenOptions) -> None:
    if options.fps is not None and not (math.isfinite(options.fps) and options.fps > 0):
        raise ValueError(f"fps must be a positive number, not {options.fps!r}.")
    if options.task is not None and not isinstance(options.task, str):
        raise TypeError(f"task must be a string, not {options.task!r}.")
    if options.channel_order not in (None, "rgb", "bgr"):
        raise ValueError(f"channel_order must be 'rgb' or 'bgr', not {options.channel_order!r}.")
    if options.flip not in (None, *FLIPS):
        raise ValueError(f"flip must be 'vertical', 'horizontal' or 'both' (a half turn), not {options.flip!r}.")


def _read_again(root: Location, options: OpenOptions, plugin: type | None) -> Source:
    """`plugin` is the class that was registered by hand. This process may know none of that name, or another."""
    if plugin is not None:
        registry.registered.setdefault(str(options.format), plugin)
    forget_listings(root)
    return _read(root, options, plugin)


def _read(root: Location, options: OpenOptions, plugin: type | None = None) -> Source:
    source = registry.format_named(str(options.format), plugin).read(root, options)
    if options.checksums and registry.has_trait(source.format, "VERIFIED_BY_READING"):
        map_threads(_read_through, list(source.columns.values()), "Reading everything")
    return _complete(source, options)


def _read_through(column: Column) -> None:
    """Read every row, and raise DataError at one that does not decode. Known gaps are left to the warning."""
    for episode in range(len(column.starts) - 1):
        rows = readable_rows(column, episode)
        if not column.in_memory:
            deque(column.each(rows), maxlen=0)
        elif len(rows):
            read_values(column, rows)


def _complete(source: Source, options: OpenOptions) -> Source:
    if source.snapshot is None and source.version is not None:
        source = replace(source, snapshot=Snapshot(source.path, options.split, source.version, source.files))
    return interpret(source, options)
