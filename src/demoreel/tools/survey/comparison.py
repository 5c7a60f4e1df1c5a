"""What the comparisons of actions and states share: pooling a field's dimensions, and finding words and steps."""

import numpy as np

from demoreel.tools.survey.peers import BULK, Peers, damped, scores_of
from demoreel.tools.survey.signals import Signals
from demoreel.tools.survey.summaries import Extents

_NOISE = 0.003  # of a dimension's scale. It is added before a logarithm, since nothing smaller matters.
_STATE_WEIGHT = 0.7  # contacts and objects move single dimensions of a state, unlike those of an action
_NO_ROLE_WEIGHT = 0.7  # a field that is neither action nor state may be of the objects, which differ by design


class Comparison:
    """The base of the comparisons, each of whose methods gives `Evidence`."""

    def __init__(self, signals: Signals, extents: Extents, peers: Peers) -> None:
        self._signals, self._of, self._peers = signals, extents, peers
        self._weights = np.where(signals.has_role, 1, _NO_ROLE_WEIGHT)

    def _with_fields(self, logs: np.ndarray) -> np.ndarray:
        """Append a column for each field: its smooth dimensions' mean, which varies less than any one of them."""
        means = []
        for place in self._signals.places.values():
            own = logs[:, place][:, self._signals.is_smooth[place]]
            means.append(own.mean(axis=1) if own.shape[1] > 1 else np.full(len(logs), np.nan))
        return np.column_stack([logs, *means])

    def _scores(self, z: np.ndarray) -> np.ndarray:
        """Score distances for the columns of `_with_fields`, where one dimension says less than a whole field."""
        width = self._signals.width
        is_action, own = self._signals.is_action, z[:, :width] * self._weights
        of_states = damped(_STATE_WEIGHT * scores_of(own[:, ~is_action]))
        return np.maximum(np.maximum(scores_of(own[:, is_action]), of_states), scores_of(z[:, width:]))

    def _named(self, column: int) -> tuple[str, str]:
        """Return the key and the name of a column of `_with_fields`."""
        signals = self._signals
        if column < signals.width:
            return signals.keys[column], signals.name(column)
        key = list(signals.places)[column - signals.width]
        return key, repr(key)

    def _log(self, sizes: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(sizes + _NOISE * self._signals.scale))


def longest_run(flags: np.ndarray) -> tuple[int, int]:
    """Return the start and the stop of the longest stretch of set flags, or of all steps if none is set."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    start, stop = edges[np.diff(edges).argmax()].tolist() if len(edges) else (0, len(flags))
    return start, stop


def stretch_of(sizes: np.ndarray) -> tuple[int | None, int | None]:
    """Find the steps in which most of a total arises, or None and None if it is spread over the episode."""
    shares = np.cumsum(sizes**2) / (sizes**2).sum()
    start, last = shares.searchsorted([0.05, 0.95]).tolist()
    return (start, last + 1) if last + 1 - start < BULK * len(sizes) and last < len(sizes) else (None, None)


def sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def about(times: float) -> str:
    return f"{times:.1f}" if times < 10 else f"{times:,.0f}" if times < 1e6 else f"{times:.0e}"
