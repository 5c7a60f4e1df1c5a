"""A recipe, or those of a mix, as a file: JSON, YAML or TOML, all with the same content."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

from demoreel.dataset.field import UNKNOWN_FLIP
from demoreel.errors import DataError, counted, listing, suggestion
from demoreel.sampling.clocks import StepRate
from demoreel.sampling.conforming import DatasetIndex, Place
from demoreel.sampling.recipe import Recipe
from demoreel.sampling.window import Window, window_to_json
from demoreel.storage.documents import read_document, version_fault, write_document
from demoreel.storage.locations import Location
from demoreel.storage.outputs import require_replaceable
from demoreel.transforms.actions import Gripper, Relative, Rotation, WrapAngles
from demoreel.transforms.arranging import Concat, Drop, Rename, Slice, Widen
from demoreel.transforms.augment import ColorJitter, Letterbox, RandomCrop, RandomFlip
from demoreel.transforms.base import Transform
from demoreel.transforms.frames import ToFloat
from demoreel.transforms.functions import Apply
from demoreel.transforms.padding import Fill, Mask, OctoActionMask, Presence
from demoreel.transforms.scaling import Normalize, Rescale
from demoreel.transforms.schema import Batch, field_from_json, field_to_json

FORMAT = "demoreel-recipe"
VERSION = 2
MIX_FORMAT = "demoreel-mix-recipes"
MIX_VERSION = 1
_ENTRIES = ("format", "version", "fps", "even_steps", "fields", "windows", "transforms")
# A file names a transform by its class, so these names never change.
_TRANSFORMS: dict[str, type[Transform]] = {
    kind.__name__: kind
    for kinds in (
        (Normalize, Rescale, Relative, Rotation, WrapAngles, Gripper, Fill, Mask, Apply),
        (Concat, Drop, Rename, Slice, Widen),
        (ColorJitter, Letterbox, RandomCrop, RandomFlip, ToFloat),
        (DatasetIndex, OctoActionMask, Place, Presence),  # which only mixes and presets make
    )
    for kind in kinds
}


def save(recipe: Recipe, path: Location) -> None:
    _write(path, "a recipe", _to_json(recipe))


def save_mix(recipes: Sequence[tuple[str, Recipe]], path: Location) -> None:
    """Each recipe comes with its dataset's name, by which people tell them apart."""
    datasets = [{"name": name, "recipe": _to_json(recipe)} for name, recipe in recipes]
    _write(path, "the recipes of a mix", {"format": MIX_FORMAT, "version": MIX_VERSION, "datasets": datasets})


def load(path: Location, functions: Sequence[Apply | Callable[[Batch], Batch]], dataset: int | None) -> Recipe:
    document = read_document(path)
    with _naming(path):
        if document.get("format") == MIX_FORMAT:
            document = _of_dataset(path, document, dataset)
        elif dataset is not None:
            raise DataError(f"{path} does not hold the recipes of a mix. Leave dataset= out.")
        if document.get("format") != FORMAT:
            raise DataError(f'{path} is not a recipe: it lacks the entry "format": "{FORMAT}".')
        if fault := version_fault(document.get("version"), VERSION):
            raise DataError(f"{path} {fault}")
        return _recipe(document, functions)


def _to_json(recipe: Recipe) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "fps": recipe._pace.fps,
        "even_steps": recipe._pace.is_even,
        "fields": {key: field_to_json(field) for key, field in recipe._fields.items()},
        "windows": {name: window_to_json(window) for name, window in recipe.windows.items()},
        "transforms": [{"type": type(transform).__name__, **transform._to_json()} for transform in recipe.transforms],
    }


def _write(path: Location, kind: str, document: dict[str, Any]) -> None:
    require_replaceable(path, kind, lambda file: read_document(file).get("format") == document["format"])
    write_document(path, document)


def _of_dataset(path: Location, document: dict[str, Any], dataset: int | None) -> dict[str, Any]:
    if fault := version_fault(document.get("version"), MIX_VERSION):
        raise DataError(f"{path} {fault}")
    _require_known("entry", document, ("format", "version", "datasets"))
    if dataset not in range(len(document["datasets"])):
        choices = listing([f"{number} for {entry['name']!r}" for number, entry in enumerate(document["datasets"])], 60)
        raise DataError(f"{path} holds the recipes of a mix. Choose one with Recipe.load(path, dataset=): {choices}.")
    return dict(document["datasets"][dataset]["recipe"])


@contextmanager
def _naming(path: Location) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise DataError(f"{path} lacks the entry {error}.") from None
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise DataError(f"{path}: {error}") from None


def _recipe(document: dict[str, Any], functions: Sequence[Any]) -> Recipe:
    _require_known("entry", document, _ENTRIES)
    stored = {key: field_from_json(field) for key, field in document["fields"].items()}
    windows = {name: Window(**_options(Window, options)) for name, options in document["windows"].items()}
    if document["version"] == 1:  # in which `rate` counted hops, and nothing tells how frames were turned
        stored = {key: replace(own, flip=UNKNOWN_FLIP) if own.is_picture else own for key, own in stored.items()}
        windows = {name: replace(window, rate=None, hop_rate=window.rate) for name, window in windows.items()}
    _require_known("field", [window.field for window in windows.values()], list(stored))
    pace = StepRate(document.get("fps"), document.get("even_steps", True))
    is_rate = pace.fps is None or (isinstance(pace.fps, int | float) and 0 < pace.fps < float("inf"))
    if not is_rate or not isinstance(pace.is_even, bool):
        raise ValueError(f"fps is a positive number and even_steps true or false, not {tuple(pace)}.")
    return Recipe._of(windows, stored, pace, list(_transforms(document.get("transforms", []), functions)))


def _transforms(saved: list[dict[str, Any]], functions: Sequence[Any]) -> Iterator[Transform]:
    names = [entry["function"] for entry in saved if entry["type"] == Apply.__name__]
    if len(names) != len(functions):
        raise ValueError(
            f"it calls {counted(len(names), 'function')} ({listing(names)}), which a file cannot hold. "
            f"Pass exactly those, in order, as functions=[...]; {len(functions)} were given."
        )
    given = (function if isinstance(function, Apply) else Apply(function) for function in functions)
    for entry in saved:
        kind, options = _transform_type(entry["type"]), {key: entry[key] for key in entry if key != "type"}
        yield next(given)._as_saved(options) if kind is Apply else kind._from_json(_options(kind, options))


def _transform_type(name: str) -> type[Transform]:
    if name not in _TRANSFORMS:
        raise ValueError(f"there is no transform {name!r}.{suggestion(str(name), _TRANSFORMS)}")
    return _TRANSFORMS[name]


def _options(kind: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    _require_known(f"option of {kind.__name__}", options, [option.name for option in fields(kind)])
    return dict(options)


def _require_known(what: str, names: Any, known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{name!r} is no {what}.{suggestion(str(name), known)} There are {listing(known, 30)}.")
