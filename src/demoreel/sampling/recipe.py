"""The windows and fitted transforms of some samples, apart from any data: the same from training to the robot.

A recipe, or those of a mix, is saved as JSON, YAML or TOML, all with the same content.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from importlib import import_module
from inspect import isabstract
from itertools import takewhile
from pkgutil import iter_modules
from types import MappingProxyType
from typing import Any

from demoreel import transforms as transforms_package
from demoreel.dataset.field import UNKNOWN_FLIP
from demoreel.errors import DataError, counted, listing, suggestion
from demoreel.sampling.bound_recipe import BoundRecipe, as_batch, bind_recipe, unbatch
from demoreel.sampling.clocks import StepRate
from demoreel.sampling.live import Live
from demoreel.sampling.window import Window, window_to_json
from demoreel.storage.decoding import MissingEntryError, Object, decode, get_entry
from demoreel.storage.documents import read_document, version_fault, write_document
from demoreel.storage.locations import Location, as_path, forget_listings
from demoreel.storage.outputs import output_path, require_replaceable
from demoreel.transforms.base import Transform, transform_from_json, transform_to_json
from demoreel.transforms.functions import Apply, restore_function
from demoreel.transforms.pipeline import Restored, error_context
from demoreel.transforms.schema import Batch, field_from_json, field_to_json

_FORMAT = "demoreel-recipe"
_VERSION = 3
_MIX_FORMAT = "demoreel-mix-recipes"
_MIX_VERSION = 1
_ENTRIES = ("format", "version", "fps", "even_steps", "fields", "windows", "transforms")


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """The windows and fitted transforms that turn a robot's values into a model's, and back.

    Get one from `Samples.recipe`, save it with the checkpoint, and `load` it where the policy runs.

    Examples:
        >>> data = dr.open("demos.hdf5")
        >>> windows = {"state": dr.Window("state"), "action": dr.Window("action", range(4))}
        >>> dr.Samples(data, windows, [dr.Normalize("state", "min_max")]).recipe.save("recipe.json")
        >>> recipe = dr.Recipe.load("recipe.json")
        >>> recipe.shapes
        {'state': (7,), 'action': (4, 7)}
        >>> inputs = recipe.apply({"state": data[0]["state"][0]})
        >>> inputs["state"][:2].tolist(), recipe.invert(inputs)["state"][:2].tolist()
        ([-1.0, -1.0], [0.0, 0.0])
        >>> recipe.live().times("action").round(3).tolist()
        [0.0, 0.1, 0.2, 0.3]
    """

    _bound: BoundRecipe

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """The transforms in order, with the statistics that they were fitted to."""
        return self._bound.transforms

    @property
    def windows(self) -> Mapping[str, Window]:
        """The windows, by the names that they have before any transform."""
        return MappingProxyType(self._bound.declared_windows)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each key in one sample, masks aside, which is enough to size a model."""
        return {key: spec.shape for key, spec in self._bound.schema.items()}

    def apply(self, batch: Mapping[str, Any]) -> Batch:
        """Turn windows as they are read into what the model gets.

        Frames are resized to their window's size. Augmentations give their plain or centred result.

        Args:
            batch: One sample or a batch, by window name. Any window may be left out.

        Returns:
            The transformed sample or batch.

        Raises:
            ValueError: If a value does not have its window's shape.
        """
        windows = self._bound.windows
        given, single = as_batch(batch, {name: window.spec for name, window in windows.items()}, any_size=True)
        for name, window in windows.items():
            if name in given and window.stored.kind != "text":
                with error_context(f"The window {name!r}"):
                    given[name] = window.as_read(given[name])
        return unbatch(self._bound.pipeline.forward(given, None, done_early=False), single)

    def invert(self, batch: Mapping[str, Any]) -> Batch:
        """Undo the transforms, from the model's units back to the robot's.

        Args:
            batch: One sample or a batch: the model's output, and the inputs that relative actions are measured from.

        Returns:
            NumPy arrays by window name. A key that went through a function with no inverse is left out.

        Raises:
            ValueError: If a value does not have the shape that the model gets.
        """
        given, single = as_batch(batch, self._bound.schema, any_size=False)
        restored, lost = self._bound.pipeline.backward(given)
        return Restored(unbatch(restored, single), lost)

    def live(self, *, flip: bool | None = None, clip: bool = False) -> Live:
        """Prepare to run a policy on one robot, step by step.

        Args:
            flip: Needed if the training data's frames were turned with `flip=`. True takes frames as the camera gives
                them and turns them in the same way. False takes frames that you have turned already.
            clip: Hold commands to the range that they had in training, which their `Normalize` knows. After `Relative`,
                this bounds both their distance from the state and the positions themselves.

        Returns:
            A `Live`, which keeps the history that the windows need.

        Raises:
            ValueError: If `flip` is needed and not given.
        """
        return Live(self._bound, flip, clip)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recipe to a file, which is then complete or as it was.

        Args:
            path: The file to write. It is JSON, or YAML or TOML if its name ends so.

        Raises:
            DataError: If the file cannot be written, or may not replace what is there.
        """
        _write(output_path(path), "a recipe", _to_json(self._bound))

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        functions: Sequence[Apply | Callable[[Batch], Batch]] = (),
        *,
        dataset: int | None = None,
    ) -> "Recipe":
        """Read a recipe that `save` or `Mix.save_recipes` wrote.

        Args:
            path: The file.
            functions: The recipe's own functions, if it has any, in order. A file holds no code.
            dataset: In the file of a mix, the position of the dataset whose recipe to read.

        Returns:
            The recipe, as it was fitted.

        Raises:
            DataError: If the file cannot be read, or is not a recipe.
        """
        with _reading(path, dataset) as document:
            return Recipe(_from_json(document, functions))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._bound.declaration() == other._bound.declaration()

    def __repr__(self) -> str:
        return f"<Recipe: windows {list(self.windows)}, transforms {[type(t).__name__ for t in self.transforms]}>"


def bound_of(recipe: Recipe) -> BoundRecipe:
    """Return the object that the library works with."""
    return recipe._bound


def load_until_function(path: str | os.PathLike[str]) -> tuple[Recipe, str | None]:
    """Read a recipe up to the first of the user's own functions, which no file holds. Also return that one's name."""
    with _reading(path, None) as document:
        saved = decode(list[Object], document.get("transforms", []), "transforms")
        known = list(takewhile(lambda entry: entry.get("type") != Apply.__name__, saved))
        function = get_entry(saved[len(known)], "function", str) if len(known) < len(saved) else None
        return Recipe(_from_json({**document, "transforms": known}, ())), function


@contextmanager
def _reading(path: str | os.PathLike[str], dataset: int | None) -> Iterator[dict[str, Any]]:
    """Give a file's recipe as JSON, and name the file in the errors that come of it."""
    forget_listings(path)
    file = as_path(path)
    document = read_document(file)
    try:
        yield _choose_recipe(file, document, dataset)
    except MissingEntryError as error:
        raise DataError(f"{file} {error}.") from None
    except (ValueError, TypeError, OverflowError) as error:  # with which windows and transforms refuse an option
        raise DataError(f"{file}: {error}") from None


def save_mix_recipes(recipes: Sequence[tuple[str, BoundRecipe]], path: Location) -> None:
    """Write the recipes of a mix, each with its dataset's name, by which people tell them apart."""
    datasets = [{"name": name, "recipe": _to_json(recipe)} for name, recipe in recipes]
    _write(path, "the recipes of a mix", {"format": _MIX_FORMAT, "version": _MIX_VERSION, "datasets": datasets})


def _to_json(recipe: BoundRecipe) -> dict[str, Any]:
    transforms = [{"type": type(transform).__name__, **transform_to_json(transform)} for transform in recipe.transforms]
    return {
        "format": _FORMAT,
        "version": 3 if any("range" in entry for entry in transforms) else 2,  # the lowest that can hold it
        "fps": recipe.rate.fps,
        "even_steps": recipe.rate.is_even,
        "fields": {key: field_to_json(field) for key, field in recipe.fields.items()},
        "windows": {name: window_to_json(window) for name, window in recipe.declared_windows.items()},
        "transforms": transforms,
    }


def _write(path: Location, kind: str, document: dict[str, Any]) -> None:
    require_replaceable(path, kind, lambda file: read_document(file).get("format") == document["format"])
    write_document(path, document)


def _choose_recipe(path: Location, document: dict[str, Any], dataset: int | None) -> dict[str, Any]:
    """Return the file's recipe, or that of one dataset of its mix, if this release can read it."""
    if document.get("format") == _MIX_FORMAT:
        document = _of_dataset(path, document, dataset)
    elif dataset is not None:
        raise DataError(f"{path} does not hold the recipes of a mix. Leave dataset= out.")
    if document.get("format") != _FORMAT:
        raise DataError(f'{path} is not a recipe: it lacks the entry "format": "{_FORMAT}".')
    if fault := version_fault(document.get("version"), _VERSION):
        raise DataError(f"{path} {fault}")
    return document


def _of_dataset(path: Location, document: dict[str, Any], dataset: int | None) -> dict[str, Any]:
    if fault := version_fault(document.get("version"), _MIX_VERSION):
        raise DataError(f"{path} {fault}")
    _require_known("entry", document, ("format", "version", "datasets"))
    entries = get_entry(document, "datasets", list[Object])
    if dataset not in range(len(entries)):
        choices = listing([f"{number} for {get_entry(one, 'name', str)!r}" for number, one in enumerate(entries)], 60)
        raise DataError(f"{path} holds the recipes of a mix. Choose one with Recipe.load(path, dataset=): {choices}.")
    return dict(get_entry(entries[dataset], "recipe", Object))


def _from_json(document: dict[str, Any], functions: Sequence[Any]) -> BoundRecipe:
    _require_known("entry", document, _ENTRIES)
    stored = {key: field_from_json(field) for key, field in get_entry(document, "fields", dict[str, Object]).items()}
    declared = get_entry(document, "windows", dict[str, Object])
    windows = {name: Window(**_options(Window, options)) for name, options in declared.items()}
    if document["version"] == 1:  # in which `rate` counted hops, and nothing tells how frames were turned
        stored = {key: replace(own, flip=UNKNOWN_FLIP) if own.is_picture else own for key, own in stored.items()}
        windows = {name: replace(window, rate=None, hop_rate=window.rate) for name, window in windows.items()}
    _require_known("field", [window.field for window in windows.values()], list(stored))
    rate = StepRate(document.get("fps"), document.get("even_steps", True))
    is_rate = rate.fps is None or (isinstance(rate.fps, int | float) and 0 < rate.fps < float("inf"))
    if not is_rate or not isinstance(rate.is_even, bool):
        raise ValueError(f"fps is a positive number and even_steps true or false, not {tuple(rate)}.")
    transforms = decode(list[Object], document.get("transforms", []), "transforms")
    return bind_recipe(windows, stored, rate, list(_transforms(transforms, functions)))


def _transforms(saved: list[dict[str, Any]], functions: Sequence[Any]) -> Iterator[Transform]:
    names = [get_entry(entry, "function", str) for entry in saved if get_entry(entry, "type", str) == Apply.__name__]
    if len(names) != len(functions):
        raise ValueError(
            f"it calls {counted(len(names), 'function')} ({listing(names)}), which a file cannot hold. "
            f"Pass exactly those, in order, as functions=[...]; {len(functions)} were given."
        )
    given = iter(functions)
    for entry in saved:
        kind, options = _transform_type(entry["type"]), {key: entry[key] for key in entry if key != "type"}
        if kind is Apply:
            yield restore_function(next(given), options)
        else:
            yield transform_from_json(kind, _options(kind, options))


def _transform_type(name: str) -> type[Transform]:
    """A file names a transform by its class, which may be in any module of `demoreel.transforms`."""
    kinds = {
        kind.__name__: kind
        for module in iter_modules(transforms_package.__path__, f"{transforms_package.__name__}.")
        for kind in vars(import_module(module.name)).values()
        if Transform in getattr(kind, "__mro__", ()) and not isabstract(kind) and not kind.__name__.startswith("_")
    }
    if name not in kinds:
        raise ValueError(f"there is no transform {name!r}.{suggestion(str(name), kinds)}")
    return kinds[name]


def _options(kind: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    _require_known(f"option of {kind.__name__}", options, [option.name.lstrip("_") for option in fields(kind)])
    return dict(options)


def _require_known(what: str, names: Any, known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{name!r} is no {what}.{suggestion(str(name), known)} There are {listing(known, 30)}.")
