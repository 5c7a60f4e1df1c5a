"""Find the episodes in which fields disagree that usually say the same, such as the joints and the hand's position.

A dimension of the robot's state is predicted from each other field that tells it, and is odd if it agrees with none.
An episode is predicted by models that have not seen it, so that one which learned its episodes by heart is not trusted.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from demoreel.errors import Problem
from demoreel.tools.survey.comparison import sentence, stretch_of
from demoreel.tools.survey.fitting import fit, moments_of
from demoreel.tools.survey.peers import BULK, FEWEST_PEERS, Evidence, Peers, damped, quantile, scores_of
from demoreel.tools.survey.signals import Curves, Signals

_FOLDS = 4
_CURVED_UP_TO = 9  # dimensions of a field whose products are tried as inputs too, since kinematics are not linear
_CURVED_WEIGHT = 0.6  # of such a model's errors, which grow fast in poses that it has not seen
# Errors, in a dimension's scale: the most with which another field still tells it, and the least that matters.
_TOLD_WITHIN, _HARMLESS = 0.1, 0.03
_LEAST_ERROR = 0.4  # the least standard deviation of an error's logarithm


class _Model(NamedTuple):
    inputs: np.ndarray  # columns of one field
    is_curved: bool
    outputs: np.ndarray  # columns
    weights: np.ndarray  # [folds, terms, outputs]


class Consistency:
    """Judges some fields of `signals` by all the others."""

    def __init__(self, signals: Signals, judged: list[str]) -> None:
        self._signals, self._keys = signals, np.array(signals.keys)
        self._is_judged = np.isin(self._keys, judged) & signals.is_live
        self._centre = quantile(signals.sample.means, 0.5)

    def evidence(self, peers: Peers) -> Iterator[Evidence]:
        signals = self._signals
        models = list(self._models()) if len(signals.sample.positions) >= FEWEST_PEERS else []
        if not models:
            return
        sizes = np.full((len(signals.lengths), signals.width), np.nan)
        for curves in signals.blocks():
            for model in models:
                own, weight = np.ix_(curves.positions, model.outputs), _CURVED_WEIGHT if model.is_curved else 1
                sizes[own] = np.fmin(sizes[own], weight * self._error_sizes(curves, model))
        z = peers.deviation(np.log(np.hypot(sizes, _HARMLESS)), _LEAST_ERROR).z

        def explain(at: int) -> Problem:
            column = int(z[at].argmax())
            model = next(model for model in models if column in model.outputs)
            start, stop = stretch_of(self._errors(signals.episode(at), model)[:, model.outputs.searchsorted(column)])
            witness = signals.keys[model.inputs[0]]
            text = f"{signals.name(column)} does not agree with {witness!r} as it does in other episodes."
            return Problem(sentence(text), "inconsistent-state", field=signals.keys[column], step=start, stop=stop)

        yield Evidence(damped(scores_of(z)), explain)

    def _models(self) -> Iterator[_Model]:
        """Fit the dimensions that are stored twice to their copies, and the rest to each other field."""
        signals, means = self._signals, self._signals.sample.means
        is_left = self._is_judged.copy()
        for column in np.flatnonzero(is_left).tolist():
            is_copy = np.isclose(means, means[:, [column]], atol=0).mean(axis=0) >= BULK
            if len(copies := np.flatnonzero(is_copy & (self._keys != self._keys[column]) & (signals.scale > 0))):
                is_left[column] = False
                yield self._fitted(copies[:1], False, np.array([column]))
        for key in signals.places:
            is_own = self._keys == key
            inputs, outputs = np.flatnonzero(is_own & signals.is_live), np.flatnonzero(is_left & ~is_own)
            for is_curved in (
                (False, True)[: 1 + (len(inputs) <= _CURVED_UP_TO)] if len(inputs) and len(outputs) else ()
            ):
                model = self._fitted(inputs, is_curved, outputs)
                told = outputs[quantile(self._error_sizes(signals.sample, model), 0.5) < 2 * _TOLD_WITHIN]
                if len(told):  # once more, so that only these outputs decide which episodes are faulty
                    model = self._fitted(inputs, is_curved, told)
                    is_told = quantile(self._error_sizes(signals.sample, model), BULK) < _TOLD_WITHIN
                    if is_told.any():
                        yield model._replace(outputs=told[is_told], weights=model.weights[:, :, is_told])

    def _fitted(self, inputs: np.ndarray, is_curved: bool, outputs: np.ndarray) -> _Model:
        sample = self._signals.sample
        terms = self._terms(sample, inputs, is_curved)
        moments = moments_of(sample, terms, self._scaled(sample, outputs))
        folds = np.arange(len(moments)) % _FOLDS
        weights = [fit(moments[folds != fold], terms.shape[1]) for fold in range(_FOLDS)]
        return _Model(inputs, is_curved, outputs, np.stack(weights))

    def _scaled(self, curves: Curves, columns: np.ndarray) -> np.ndarray:
        return np.asarray((curves.values[:, columns] - self._centre[columns]) / self._signals.scale[columns])

    def _terms(self, curves: Curves, inputs: np.ndarray, is_curved: bool) -> np.ndarray:
        values = self._scaled(curves, inputs)
        first, second = np.triu_indices(len(inputs) * is_curved)
        return np.column_stack([np.ones(len(values)), values, values[:, first] * values[:, second]])

    def _errors(self, curves: Curves, model: _Model) -> np.ndarray:
        """Give the error of each step, which counts for less where the model has to guess far from what is usual."""
        terms, actual = self._terms(curves, model.inputs, model.is_curved), self._scaled(curves, model.outputs)
        expected, folds = (
            np.empty_like(actual),
            curves.to_rows(self._signals.sample.positions.searchsorted(curves.positions) % _FOLDS),
        )
        for fold, weights in enumerate(model.weights):
            expected[folds == fold] = terms[folds == fold] @ weights
        return np.asarray((actual - expected) / np.hypot(1, expected))

    def _error_sizes(self, curves: Curves, model: _Model) -> np.ndarray:
        return np.sqrt(curves.mean(self._errors(curves, model) ** 2))
