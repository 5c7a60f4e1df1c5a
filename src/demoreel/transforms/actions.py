"""Transforms between action conventions: relative actions, forms of rotation, wrapped angles and grippers."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset import rotations
from demoreel.dataset.field import Dimension, Field, rotation_width
from demoreel.transforms.base import Reference, Step, Transform, Upstream, bind, no_op, require_choice
from demoreel.transforms.pairing import components_of, match_names
from demoreel.transforms.schema import PAD_SUFFIX, Batch, Dims, Schema, Spec, dim_positions, vector_of
from demoreel.transforms.statistics import Stats, stats_from_json, stats_to_json

_OPEN, _CLOSED, _COMMAND = 0.95, 0.05, 0.1
# From values and their bases, both [..., dims], new values.
_Combine = Callable[[np.ndarray, np.ndarray], np.ndarray]
_Pick = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Relative(Transform):
    """Express `dims` of `key` relative to the window `to` at its offset 0. Other dimensions stay absolute.

    A slot whose base is padding or NaN becomes padding.

    Args:
        key: The key of the sample to change.
        to: The key of the state to measure from.
        dims: The dimensions to make relative, by position or name. With none, all.
        to_dims: The matching dimensions of `to`. With none, those of the same names, or without names the same `dims`.
        against: "anchor" measures each slot from that state. "previous" measures it from the slot before.
        angles: Those of `dims` whose differences are wrapped into [-pi, pi).
        pose: A form of rotation. `dims` are then a position and such a rotation (or the rotation alone), and are
            composed instead of subtracted.
        frame: For poses. "body" gives inverse(X0) X. "world" gives p - p0 and R inverse(R0).

    Examples:
        >>> data = dr.open("demos.hdf5")
        >>> windows = {"state": dr.Window("state"), "action": dr.Window("action", range(4))}
        >>> dr.Samples(data, windows)[8]["action"][:, 0].tolist()
        [2.25, 2.5, 2.75, 3.0]
        >>> dr.Samples(data, windows, [dr.Relative("action", to="state", dims=range(3))])[8]["action"][:, 0].tolist()
        [0.25, 0.5, 0.75, 1.0]
    """

    key: str
    to: str
    dims: Dims | None = None
    _: KW_ONLY
    to_dims: Dims | None = None
    against: str = "anchor"
    angles: Dims = ()
    pose: str | None = None
    frame: str = "body"
    # The least and the greatest values of `key` in training, before they were made relative.
    _range: Stats | None = field(default=None, init=False, repr=False)

    def _bind(self, schema: Schema) -> Step:
        require_choice("against", self.against, ("anchor", "previous"))
        require_choice("frame", self.frame, ("body", "world"))
        spec, state = vector_of(schema, self.key).as_float(), vector_of(schema, self.to)
        dims = dim_positions(self.key, spec.field, self.dims)
        if not len(dims) or (self.frame == "world" and self.pose is None):
            raise ValueError("dims cannot be empty, and frame goes with pose.")
        base_of, base_shape = self._base_reader(spec, state, len(dims))
        spread = (-1, *base_shape[:-1], *[1] * (len(spec.time) + 1 - len(base_shape)), len(dims))  # over the slots
        subtract, add = self._subtraction(spec, dims) if self.pose is None else self._composition(self.pose, len(dims))
        chained = self.against == "previous" and bool(spec.time)

        def forward(batch: Batch) -> None:
            values, bases = batch[self.key].astype(spec.field.dtype), base_of(batch[self.to]).reshape(spread)
            chosen = values[..., dims]
            if chained:
                bases = np.concatenate([np.broadcast_to(bases, chosen[..., :1, :].shape), chosen[..., :-1, :]], -2)
            values[..., dims] = subtract(chosen, bases)
            batch[self.key] = values
            if self.key + PAD_SUFFIX in batch:
                batch[self.key + PAD_SUFFIX] = self._mask(batch, state, bases, chained)

        def undo(batch: Batch, bases: np.ndarray) -> None:
            values, bases = batch[self.key].astype(spec.field.dtype), bases.reshape(spread).astype(np.float64)
            for slot in [slice(n, n + 1) for n in range(values.shape[-2])] if chained else [slice(None)]:
                values[..., slot, dims] = bases = add(values[..., slot, dims], bases)
            batch[self.key] = values

        exact = self.pose is None and self.angles == ()  # else the same pose or angle, perhaps in other numbers
        base = Spec(Field(base_shape, state.field.dtype))
        reference = Reference(self.to, base_of, base, undo, self._clip(spec, spread))
        known = list(spec.field.dimensions or [Dimension()] * spec.width)
        for dim in dims.tolist():
            known[dim] = known[dim]._replace(motion="delta" if self.against == "previous" else "relative")
        relative = spec.with_field(dimensions=tuple(known))
        return Step((self.key,), {self.key: relative}, forward, exact=exact, reference=reference)

    def _fit(self, upstream: Upstream) -> "Relative":
        key, to = (vector_of(upstream.schema, name) for name in (self.key, self.to))
        if key.is_normalized != to.is_normalized:
            raise ValueError(
                f"only one of {self.key!r} and {self.to!r} has been normalized, so they are in different units. "
                "Put Relative first."
            )
        own, state = upstream.meaning(self.key), upstream.meaning(self.to)
        dims = dim_positions(self.key, key.field, self.dims).tolist()
        if deltas := [dim for dim in dims if own.dimensions and own.dimensions[dim].motion == "delta"]:
            raise ValueError(
                f"the dimensions {deltas} of {self.key!r} are deltas already, so no state can be taken from them. "
                "Leave them out of dims. If they are positions, say so with data.describe(deltas=...)."
            )
        if own.unit and state.unit and own.unit != state.unit:
            raise ValueError(f"{self.key!r} is in {own.unit} and {self.to!r} in {state.unit}. Rescale one of them.")
        if self.pose is not None:
            _require_radians(self.key, key.field, dims[-rotations.width_of(self.pose) :], self.pose)
        elif self.angles != ():
            _require_radians(self.key, key.field)
        paired = self if self.to_dims is not None else self._pair_by_name(own, state, dims)
        bind(paired, upstream.schema)  # mistakes are told before the slow part
        if not self._positions(key).any():
            return paired
        return _with_range(paired, upstream.measure(self.key, quantiles=False, padding=False))

    def _to_json(self) -> dict[str, Any]:
        options = super()._to_json()
        if (trained := options.pop("_range", None)) is not None:
            options["range"] = stats_to_json(trained)
        return options

    @classmethod
    def _from_json(cls, options: dict[str, Any]) -> "Relative":
        trained = options.pop("range", None)
        return cls(**options) if trained is None else _with_range(cls(**options), stats_from_json(trained))

    def _positions(self, spec: Spec) -> np.ndarray:
        """Mark those of `dims` that have a range. Rotations and wrapped angles have several numbers for one turn."""
        dims = dim_positions(self.key, spec.field, self.dims)
        if self.pose is not None:
            return np.arange(len(dims)) < len(dims) - rotations.width_of(self.pose)
        return ~np.isin(dims, dim_positions(self.key, spec.field, self.angles))

    def _clip(self, spec: Spec, spread: tuple[int, ...]) -> Callable[[Batch, np.ndarray], None] | None:
        """Make the function that holds restored positions to the range of training."""
        positions = self._positions(spec)
        dims, trained = dim_positions(self.key, spec.field, self.dims)[positions], self._range
        if not len(dims):
            return lambda batch, bases: None
        if trained is None:
            return None
        if trained.min is None or trained.max is None or trained.min.shape != (spec.width,):
            raise ValueError(f"its range needs a min and a max of {spec.width} numbers each.")
        least, most = trained.min[dims], trained.max[dims]

        def clip(batch: Batch, bases: np.ndarray) -> None:
            # A robot that is outside the range may stay where it is. Its edge could be a long and sudden move away.
            bases = bases.reshape(spread)[..., positions]
            values = batch[self.key]  # which `undo` has just made
            values[..., dims] = values[..., dims].clip(np.minimum(least, bases), np.maximum(most, bases))

        return clip

    def _pair_by_name(self, own: Field, state: Field, dims: list[int]) -> "Relative":
        """Set `to_dims` where the names ask for another pairing than by position, so that a recipe keeps it."""
        named = match_names(own.names or [""] * own.shape[0], state.names or ())
        by_name = [place for dim in dims if (place := named[dim]) is not None]
        if len(by_name) == len(dims):
            is_in_place = by_name == dims and own.shape == state.shape
            return self if is_in_place else replace(self, to_dims=tuple(by_name))
        ours, theirs = components_of(own), components_of(state)
        facing = dim_positions(self.to, state, self.dims).tolist()
        for dim, other in zip(dims, facing, strict=False):
            is_elsewhere = named[dim] is not None or other in named
            # A command may open a gripper by other numbers than its sensor reads, and is a motion of another kind.
            one, base = (replace(one, meaning=Dimension(part=one.meaning.part)) for one in (ours[dim], theirs[other]))
            is_named = one.name in one.fellows and base.name in base.fellows
            if named[dim] != other and (is_elsewhere or is_named or one.means_other_than(base)):
                raise ValueError(
                    f"{_name_dimension(own, dim)} of {self.key!r} would be measured from "
                    f"{_name_dimension(state, other)} of {self.to!r}. Say which dimensions match with to_dims=, or "
                    "name them alike with data.describe(names=...)."
                )
        return self

    def _mask(self, batch: Batch, state: Spec, bases: np.ndarray, chained: bool) -> np.ndarray:
        own = batch[self.key + PAD_SUFFIX]
        unknown = np.isnan(bases)
        is_pad = own | unknown.any(axis=-1) if unknown.any() else own.copy()
        if chained:
            is_pad[..., 1:] |= own[..., :-1]
        if 0 in state.offsets and state.time != own.shape[1:-1] and self.to + PAD_SUFFIX in batch:
            no_base = batch[self.to + PAD_SUFFIX][:, state.offsets.index(0)]
            is_pad[no_base, ..., : 1 if chained else None] = True
        return is_pad

    def _base_reader(self, spec: Spec, state: Spec, count: int) -> tuple[_Pick, tuple[int, ...]]:
        """Return the function that picks the bases from the state's array, and their shape for one sample."""
        if self.dims is None and self.to_dims is None and state.width != spec.width:
            raise ValueError(f"{self.key!r} is {spec.width} wide and {self.to!r} {state.width}. Choose dims.")
        dims = dim_positions(self.to, state.field, self.dims if self.to_dims is None else self.to_dims)
        if len(dims) != count:
            raise ValueError(f"{count} dimensions of {self.key!r} face {len(dims)} of {self.to!r}. Change to_dims.")
        if len(spec.time) == 2 and state.time == spec.time[:1]:  # a chunk for each step of the history
            return (lambda values: values[..., dims]), (*state.time, count)
        if len(state.time) > 1 or (state.time and 0 not in state.offsets):
            raise ValueError(f"the window of {self.to!r} lacks the sample's own step. Add the offset 0 to it.")

        def base_of(values: np.ndarray) -> np.ndarray:
            if values.shape[1:-1] != state.time:
                raise ValueError(f"{self.to!r} needs its whole shape, {state.shape}, to tell which slot is the base.")
            return (values[:, state.offsets.index(0)] if state.time else values)[:, dims]

        return base_of, (count,)

    def _subtraction(self, spec: Spec, dims: np.ndarray) -> tuple[_Combine, _Combine]:
        chosen = dim_positions(self.key, spec.field, self.angles)
        if not np.isin(chosen, dims).all():
            raise ValueError("angles must be among dims.")
        angles = np.isin(dims, chosen)

        def subtract(values: np.ndarray, bases: np.ndarray) -> np.ndarray:
            differences = values - bases
            if len(chosen):
                differences[..., angles] = rotations.wrap_angles(differences[..., angles])
            return differences

        return subtract, np.add

    def _composition(self, form: str, count: int) -> tuple[_Combine, _Combine]:
        width = rotations.width_of(form)
        split = count - width
        if split not in (0, 3) or self.angles != ():
            raise ValueError(f"a {form!r} pose takes {width + 3} dims, or {width} without a position, and no angles.")

        def combine(values: np.ndarray, bases: np.ndarray, undo: bool) -> np.ndarray:
            turn, base = (rotations.to_matrices(part[..., split:], form) for part in (values, bases))
            base = base if undo else base.swapaxes(-1, -2)
            position = values[..., :split] if undo else values[..., :split] - bases[..., :split].astype(np.float64)
            if self.frame == "body" and split:
                position = (base @ position[..., None])[..., 0]
            turn = rotations.from_matrices(base @ turn if self.frame == "body" else turn @ base, form)
            return np.concatenate([position + bases[..., :split] if undo else position, turn], axis=-1)

        return partial(combine, undo=False), partial(combine, undo=True)


@dataclass(frozen=True)
class Rotation(Transform):
    """Convert a rotation within a vector to another form. The vector grows or shrinks around it.

    Args:
        key: The key of the sample to change.
        source: The form that it has: "quat_xyzw", "quat_wxyz", "rotvec", "matrix", "6d", "6d_columns", or Euler angles
            such as "euler_xyz" (fixed axes) or "euler_XYZ" (moving axes). Angles are in radians.
        target: The form that it gets.
        dims: The dimensions that hold it, which lie side by side. With none, all.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"action": dr.Window("action", range(4))}
        >>> dr.Samples(data, windows, [dr.Rotation("action", "rotvec", "6d", dims=[3, 4, 5])])[0]["action"].shape
        (4, 10)
    """

    key: str
    source: str
    target: str
    dims: Dims | None = None

    def _fit(self, upstream: Upstream) -> "Rotation":
        field = vector_of(upstream.schema, self.key).field
        _require_radians(self.key, field, dim_positions(self.key, field, self.dims).tolist(), self.source)
        return self

    def _bind(self, schema: Schema) -> Step:
        spec = vector_of(schema, self.key).as_float()
        dims = dim_positions(self.key, spec.field, self.dims)
        old, new = rotations.width_of(self.source), rotations.width_of(self.target)
        if len(dims) != old or (np.diff(dims) != 1).any():
            raise ValueError(f"{self.source!r} takes {old} dimensions in a row, not {dims.tolist()}. Change dims.")
        start = int(dims[0])

        def convert(batch: Batch, source: str, target: str) -> None:
            before, turn, after = np.split(batch[self.key], [start, start + rotations.width_of(source)], axis=-1)
            turn = rotations.from_matrices(rotations.to_matrices(turn, source), target)
            batch[self.key] = np.concatenate([before, turn, after], axis=-1).astype(spec.field.dtype)

        names = spec.field.names
        names = names and (*names[:start], *(f"{self.target}_{start + n}" for n in range(new)), *names[start + old :])
        known = spec.field.dimensions or (Dimension(),) * spec.width
        known = (*known[:start], *[Dimension(known[start].motion, self.target)] * new, *known[start + old :])
        return Step(
            reads=(self.key,),
            writes={self.key: spec.with_field(shape=(spec.width - old + new,), names=names, dimensions=known)},
            forward=lambda batch: convert(batch, self.source, self.target),
            backward=lambda batch: convert(batch, self.target, self.source),
            exact=False,
        )


@dataclass(frozen=True)
class WrapAngles(Transform):
    """Bring angles in radians into [-pi, pi).

    Args:
        key: The key of the sample to change.
        dims: The dimensions that are angles, by position or name. With none, all.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"action": dr.Window("action", range(4))}
        >>> recipe = dr.Samples(data, windows, [dr.WrapAngles("action", dims=[3, 4, 5])]).recipe
        >>> recipe.apply({"action": np.full((4, 7), 4.0)})["action"][0].round(2)
        array([ 4.  ,  4.  ,  4.  , -2.28, -2.28, -2.28,  4.  ], dtype=float32)
    """

    key: str
    dims: Dims | None = None

    def _fit(self, upstream: Upstream) -> "WrapAngles":
        _require_radians(self.key, vector_of(upstream.schema, self.key).field)
        return self

    def _bind(self, schema: Schema) -> Step:
        spec = vector_of(schema, self.key).as_float()
        dims = dim_positions(self.key, spec.field, self.dims)

        def forward(batch: Batch) -> None:
            values = batch[self.key] = batch[self.key].astype(spec.field.dtype)
            values[..., dims] = rotations.wrap_angles(values[..., dims])

        return Step((self.key,), {self.key: spec}, forward, exact=False)


def _with_range(relative: Relative, trained: Stats) -> Relative:
    fitted = replace(relative)
    object.__setattr__(fitted, "_range", Stats(min=trained.min, max=trained.max))
    return fitted


def _require_radians(key: str, field: Field, dims: Sequence[int] = (), form: str | None = None) -> None:
    """Refuse angles that are known to be in degrees, and `dims` that are known to hold another `form` of rotation."""
    if field.unit == "deg":
        raise ValueError(
            f"{key!r} is in degrees, and it takes radians. Put Rescale({key!r}, (0, 180), (0, np.pi)) first."
        )
    for known in [field.dimensions[dim].part for dim in dims] if field.dimensions else []:
        if known != form and rotation_width(known):
            raise ValueError(
                f"{key!r} holds a rotation as {known!r}, not as {form!r}. Give that form, or correct it with "
                "data.describe(dimensions=...)."
            )


def _name_dimension(field: Field, dim: int) -> str:
    """Name a dimension for a message, as in "dimension 3 (elbow, joint)"."""
    name, part = field.names[dim] if field.names else None, field.dimensions[dim].part if field.dimensions else None
    known = ", ".join(filter(None, [name, part]))
    return f"dimension {dim}" + f" ({known})" * bool(known)


@dataclass(frozen=True)
class Gripper(Transform):
    """Rewrite a gripper's action as 1 for open and 0 for closed. It comes before the key's other transforms.

    Args:
        key: The key of the sample to change.
        rule: With "binarize", above 0.95 is open and below 0.05 closed. Values between take the next that is decided,
            and those at the end of an episode take its last value. "absolute" is for commands in which above 0.1
            closes, below -0.1 opens and the rest holds. An episode then starts opposite to its first command, or open,
            and the inverse gives -1 for open and 1 for closed.
        dims: The dimensions that are grippers, by position or name.

    Examples:
        >>> data, windows = dr.open("demos.hdf5"), {"action": dr.Window("action", range(4))}
        >>> dr.Samples(data, windows)[8]["action"][:, -1].tolist()
        [1.0, 0.5, 0.0, 0.0]
        >>> dr.Samples(data, windows, [dr.Gripper("action", "binarize")])[8]["action"][:, -1].tolist()
        [1.0, 0.0, 0.0, 0.0]
    """

    key: str
    rule: str
    dims: Dims = -1

    def _bind(self, schema: Schema) -> Step:
        require_choice("rule", self.rule, RULES)
        spec = vector_of(schema, self.key).as_float()
        dims = dim_positions(self.key, spec.field, self.dims)

        def episode(values: np.ndarray) -> np.ndarray:
            values = values.astype(spec.field.dtype)
            for dim in dims:
                known = ~np.isnan(values[:, dim])
                if known.any():
                    values[known, dim] = RULES[self.rule](values[known, dim])
            return values

        def as_commands(batch: Batch) -> None:
            values = batch[self.key] = batch[self.key].astype(spec.field.dtype)
            values[..., dims] = 1 - 2 * values[..., dims]

        backward = as_commands if self.rule == "absolute" else no_op
        known = enumerate(spec.field.dimensions or ())
        meanings = tuple(_gripper_meaning(one, self.rule) if dim in dims else one for dim, one in known)
        spec = spec.with_field(dimensions=meanings or None)
        return Step((self.key,), {self.key: spec}, backward=backward, exact=False, episode=episode)


def _gripper_meaning(known: Dimension, rule: str) -> Dimension:
    """A gripper that is known to run the other way than the rule takes it comes out with 1 for closed."""
    if known.closed is None or known.open is None:
        return Dimension(part=known.part)
    is_reversed = (known.closed > known.open) == (rule == "binarize")
    return Dimension("position", "gripper", closed=float(is_reversed), open=float(not is_reversed))


def _binarize(values: np.ndarray) -> np.ndarray:
    decided = np.flatnonzero((values > _OPEN) | (values < _CLOSED))
    outcomes = np.append(values[decided] > _OPEN, values[-1])
    return outcomes[decided.searchsorted(np.arange(len(values)))]


def _absolute(commands: np.ndarray) -> np.ndarray:
    given = np.flatnonzero(np.abs(commands) > _COMMAND)
    opens = commands[given] < 0
    states = np.append(not opens[0] if len(given) else True, opens)
    return states[given.searchsorted(np.arange(len(commands)), side="right")]


RULES = {"binarize": _binarize, "absolute": _absolute}
