"""The datasets that a trainer is given: how they are opened, kept apart from validation, and mixed."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from demoreel.api.dataset import Dataset
from demoreel.dataset.guesses import VALIDATION
from demoreel.dataset.view import DatasetLike, View, view_of
from demoreel.errors import DataError, listing
from demoreel.formats import opening
from demoreel.sampling.mix import Mix
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.transforms.base import Transform
from demoreel.transforms.schema import Batch

Data = DatasetLike | str | os.PathLike[str] | Mapping[str, Any]
_KEYS = ("path", "open", "marks", "only_kept", "describe", "edit")
_BLOCK_BYTES = 8 << 20


class Entry(NamedTuple):
    """A dataset, opened and edited, and the `options` that came with its path."""

    data: View
    options: Mapping[str, Any]


def open_entries(given: Any, more_keys: Sequence[str] = ()) -> list[Entry]:
    """Open a dataset as `open_entry` does, or each of a list. Those of a mix may have a "weight"."""
    given = plain(given)
    if not (listed := given if isinstance(given, list) else [given]):
        raise ValueError("Give at least one dataset.")
    return [open_entry(one, ("weight", *more_keys)) for one in listed]


def open_entry(given: Data, more_keys: Sequence[str] = ()) -> Entry:
    """Open a path, a dataset, or a dict with a "path" and options. `more_keys` are those that the trainer reads."""
    options: dict[str, Any] = plain(given) if isinstance(given, Mapping) else {"path": given}
    known = (*_KEYS, *more_keys)
    if "path" not in options or options.keys() - known:
        raise ValueError(
            f"A dataset has a path and may have {listing(known[1:], 30)}; not {listing(list(options), 30)}."
        )
    path, description = options["path"], options.get("describe")
    if isinstance(path, DatasetLike) and options.get("open"):
        raise ValueError("open is for a path, and this dataset is open already.")
    keywords = options.get("open") or {}
    data = Dataset(view_of(path) if isinstance(path, DatasetLike) else opening.open(os.fspath(path), **keywords))
    if description:
        data = data.describe(**description) if isinstance(description, dict) else data.describe(description)
    if options.get("marks"):
        data = data.select(options["marks"], only_kept=bool(options.get("only_kept")))
    elif options.get("only_kept"):
        raise ValueError("only_kept goes with marks, the path of a marks file.")
    if options.get("edit"):
        data = data.edit(**options["edit"])
    if not len(data):
        raise DataError(f"No episode of {data.path} is left to train on.")
    return Entry(view_of(data), options)


def plain(value: Any) -> Any:
    """Turn the containers of a trainer's configuration into dicts and lists."""
    if isinstance(value, Mapping):
        return {key: plain(own) for key, own in value.items()}
    return [plain(own) for own in value] if isinstance(value, Sequence) and not isinstance(value, str) else value


def without_validation(data: View) -> tuple[View, View]:
    """Divide the episodes into those to train on and those of validation splits, unless one split was asked for."""
    names = [name for name in data.splits if VALIDATION.search(name.lower()) and data.source.options.split is None]
    is_held = np.isin(data.episodes, [number for name in names for number in data.source.splits[name].tolist()])
    if len(data) and is_held.all():
        raise DataError(
            f"Every episode of {data.path} is in a validation split ({listing(names)}). "
            f"To train on one all the same, open it with split={names[0]!r}."
        )
    return data.select(np.flatnonzero(~is_held)), data.select(np.flatnonzero(is_held))


def is_one_hdf5_file(data: View) -> bool:
    """Tell whether this is what robomimic's own readers open, or a copy of that. They ignore its filter keys."""
    return data.source.recorded_formats == {"hdf5"} and not (data.format == "hdf5" and data.path.is_dir())


def weights_of(entries: Sequence[Entry]) -> list[float] | None:
    """Return each dataset's share of the samples, or None if every sample is to be as likely as any other."""
    weights = [options["weight"] for _, options in entries if "weight" in options]
    if 0 < len(weights) < len(entries):
        raise ValueError("Give every dataset a weight, or none.")
    return weights or None


def mix_of(each: Sequence[Samples], weights: Sequence[float] | None, *, by_position: bool = False) -> Samples | Mix:
    """Mix samples for a trainer that never says which epoch it is in.

    It reads the first epoch again and again. So that one is made long enough to hold every sample of every dataset.
    """
    if weights is None:
        each = [one for one in each if len(one)] or each[:1]
        return each[0] if len(each) == 1 else Mix(each, by_position=by_position)
    pairs = zip(each, weights, strict=True)
    length = max((math.ceil(len(one) * sum(weights) / weight) for one, weight in pairs if weight > 0), default=1)
    return Mix(each, weights, length=max(length, 1), by_position=by_position)


def each_step(data: View, names: Sequence[str], transforms: Sequence[Transform] = ()) -> Iterator[Batch]:
    """Read these fields at every step that has their values, in order and in blocks of rows [N, ...]."""
    windows = {name: Window(name) for name in names}
    # Statistics of one split may be wanted or not, so the caller's own samples are what warns of mixed splits.
    whole = View(replace(data.source, splits={}), data.reopen, data.episodes)
    samples = Samples(whole, windows, transforms)
    rows = max(1, _BLOCK_BYTES // sum(data.fields[name].nbytes for name in names))
    for start in range(0, len(samples), rows):
        yield samples.take(np.arange(start, min(start + rows, len(samples))))
