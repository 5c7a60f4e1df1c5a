"""Gripper rewrites that need the whole episode."""

from dataclasses import dataclass

import numpy as np

from demoreel.dataset.dimensions import Dimension
from demoreel.transforms.layout import Batch, Dims, Layout, dim_positions, vector_of
from demoreel.transforms.step import Step, Transform, keep, require_choice

_OPEN, _CLOSED, _COMMAND = 0.95, 0.05, 0.1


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

    def _bind(self, layout: Layout) -> Step:
        require_choice("rule", self.rule, RULES)
        spec = vector_of(layout, self.key).as_float()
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

        backward = as_commands if self.rule == "absolute" else keep
        known = enumerate(spec.field.dimensions or ())
        meanings = tuple(_rewritten(one, self.rule) if dim in dims else one for dim, one in known)
        spec = spec.with_field(dimensions=meanings or None)
        return Step((self.key,), {self.key: spec}, backward=backward, exact=False, episode=episode)


def _rewritten(known: Dimension, rule: str) -> Dimension:
    """A gripper that is known to run the other way than the rule takes it comes out with 1 for closed."""
    if known.closed is None or known.open is None:
        return Dimension(part=known.part)
    is_reversed = (known.closed > known.open) == (rule == "binarize")
    return Dimension("position", "gripper", closed=float(is_reversed), open=float(not is_reversed))


def _binarized(values: np.ndarray) -> np.ndarray:
    decided = np.flatnonzero((values > _OPEN) | (values < _CLOSED))
    outcomes = np.append(values[decided] > _OPEN, values[-1])
    return outcomes[decided.searchsorted(np.arange(len(values)))]


def _absolute(commands: np.ndarray) -> np.ndarray:
    given = np.flatnonzero(np.abs(commands) > _COMMAND)
    opens = commands[given] < 0
    states = np.append(not opens[0] if len(given) else True, opens)
    return states[given.searchsorted(np.arange(len(commands)), side="right")]


RULES = {"binarize": _binarized, "absolute": _absolute}
