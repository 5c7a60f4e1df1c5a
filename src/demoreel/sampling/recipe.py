"""The windows and fitted transforms of some samples, apart from any data: the same from training to the robot."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from demoreel.dataset.dimensions import Dimension, format_dimensions
from demoreel.dataset.field import MIXED_FLIP, UNKNOWN_FLIP, Field
from demoreel.sampling.clocks import StepRate
from demoreel.sampling.validation import as_batch, unbatch
from demoreel.sampling.window import BoundWindow, Window, is_timed
from demoreel.storage.locations import as_path, look_again
from demoreel.storage.outputs import output_path
from demoreel.transforms.base import Transform
from demoreel.transforms.functions import Apply
from demoreel.transforms.pipeline import Pipeline, Restored, error_context
from demoreel.transforms.scaling import Normalize
from demoreel.transforms.schema import PAD_SUFFIX, Batch, Schema
from demoreel.transforms.statistics import with_names

if TYPE_CHECKING:
    from demoreel.sampling.live import Live


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """The windows and fitted transforms that turn a robot's values into a model's, and back.

    Get one from `Samples.recipe`, save it with the checkpoint, and `load` it where the policy runs.

    Attributes:
        transforms: The transforms in order, with the statistics that they were fitted to.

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

    _cuts: Mapping[str, BoundWindow]
    _pace: StepRate
    _pipeline: Pipeline
    transforms: tuple[Transform, ...] = ()

    @property
    def windows(self) -> Mapping[str, Window]:
        """The windows, by the names that they have before any transform."""
        return MappingProxyType({name: cut.window for name, cut in self._cuts.items()})

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each key in one sample, masks aside, which is enough to size a model."""
        return {key: spec.shape for key, spec in self._schema.items()}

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
        given, single = as_batch(batch, {name: cut.spec for name, cut in self._cuts.items()}, any_size=True)
        for name, cut in self._cuts.items():
            if name in given and cut.stored.kind != "text":
                with error_context(f"The window {name!r}"):
                    given[name] = cut.as_read(given[name])
        return unbatch(self._pipeline.forward(given, None, done_early=False), single)

    def invert(self, batch: Mapping[str, Any]) -> Batch:
        """Undo the transforms, from the model's units back to the robot's.

        Args:
            batch: One sample or a batch: the model's output, and the inputs that relative actions are measured from.

        Returns:
            NumPy arrays by window name. A key that went through a function with no inverse is left out.

        Raises:
            ValueError: If a value does not have the shape that the model gets.
        """
        given, single = as_batch(batch, self._schema, any_size=False)
        restored, lost = self._pipeline.backward(given)
        return Restored(unbatch(restored, single), lost)

    def live(self, *, flip: bool | None = None, clip: bool = False) -> "Live":
        """Prepare to run a policy on one robot, step by step.

        Args:
            flip: Needed if the training data's frames were turned with `flip=`. True takes frames as the camera gives
                them and turns them in the same way. False takes frames that you have turned already.
            clip: Hold commands between the least and the greatest value that their `Normalize` saw in training.

        Returns:
            A `Live`, which keeps the history that the windows need.

        Raises:
            ValueError: If `flip` is needed and not given.
        """
        from demoreel.sampling.live import Live

        return Live(self, flip, clip)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recipe to a file, which is then complete or as it was.

        Args:
            path: The file to write. It is JSON, or YAML or TOML if its name ends so.

        Raises:
            DataError: If the file cannot be written, or may not replace what is there.
        """
        from demoreel.sampling.recipe_files import save

        save(self, output_path(path))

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
        from demoreel.sampling.recipe_files import load

        look_again(path)
        return load(as_path(path), functions, dataset)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.__reduce__()[1] == other.__reduce__()[1]

    def __repr__(self) -> str:
        return f"<Recipe: windows {list(self._cuts)}, transforms {[type(t).__name__ for t in self.transforms]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe._of, (dict(self.windows), self._fields, self._pace, self.transforms)

    @staticmethod
    def _of(
        windows: Mapping[str, Window],
        fields: Mapping[str, Field],
        pace: StepRate,
        transforms: Sequence[Transform] = (),
    ) -> "Recipe":
        cuts = {}
        for name, window in windows.items():
            with error_context(f"The window {name!r}"):
                cuts[name] = BoundWindow(window, fields[window.field])
                if not isinstance(name, str) or (cuts[name].spec.time and name + PAD_SUFFIX in windows):
                    raise ValueError("a name must be a text, and no other window may have the name of its mask.")
        recipe = Recipe(cuts, pace, Pipeline({name: cut.spec for name, cut in cuts.items()}))
        for transform in transforms:
            recipe = recipe._then(transform)
        return recipe

    def _then(self, transform: Transform) -> "Recipe":
        pipeline = self._pipeline.then(transform)
        if isinstance(transform, Normalize) and transform.stats is not None:
            # With their names, statistics that are taken out of the recipe still go to the right dimensions.
            transform = replace(transform, stats=with_names(transform.stats, self._schema[transform.key].field.names))
        return replace(self, _pipeline=pipeline, transforms=(*self.transforms, transform))

    def _for_fields(self, fields: Mapping[str, Field], pace: StepRate, where: object) -> "Recipe":
        """The same recipe on another dataset, whose numbers must mean the same."""
        for key, own in self._fields.items():
            other = fields[key]
            renamed = own.names and other.names and own.names != other.names
            if own.kind != other.kind or (not own.is_picture and (own.shape != other.shape or renamed)):
                raise ValueError(f"The recipe was made for {key!r} as {own}, but {where} has {other}.")
            if own.unit and other.unit and own.unit != other.unit:
                raise ValueError(f"The recipe was made for {key!r} in {own.unit}, but {where} has it in {other.unit}.")
            if own.flip != other.flip and {own.flip, other.flip}.isdisjoint({MIXED_FLIP, UNKNOWN_FLIP}):
                raise ValueError(
                    f"The recipe was made for {key!r} with flip={own.flip!r}, but {where} has flip={other.flip!r}. "
                    "Open it in the same way. If its frames lie the same way already, use "
                    "Samples(data, recipe.windows, recipe.transforms)."
                )
            if any(map(Dimension.contradicts, own.dimensions or (), other.dimensions or ())):
                made, has = (format_dimensions(field.dimensions or ()) for field in (own, other))
                raise ValueError(f"The recipe was made for {key!r} as '{made}', but {where} has '{has}'.")
        counts_steps = any(cut.spec.time and not is_timed(cut.window) for cut in self._cuts.values())
        if counts_steps and pace.differs_from(self._pace):
            raise ValueError(
                f"The recipe counts steps at {self._pace.fps:g} fps, but {where} has {pace.fps:g}, so its windows "
                "would span other times. Resample the data, or make the windows with rate=."
            )
        named = {key: replace(field, names=field.names or self._fields[key].names) for key, field in fields.items()}
        return Recipe._of(self.windows, named, pace, self.transforms)

    @property
    def _fields(self) -> dict[str, Field]:
        return {cut.window.field: cut.stored for cut in self._cuts.values()}

    @property
    def _schema(self) -> Schema:
        return self._pipeline.schema

    @property
    def _uses_goal(self) -> bool:
        return any("goal" in (cut.window.origin, cut.window.until) for cut in self._cuts.values())
