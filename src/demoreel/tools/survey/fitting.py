"""Least squares that a few faulty episodes do not bend."""

import numpy as np

from demoreel.tools.survey.peers import BULK, quantile
from demoreel.tools.survey.signals import Curves

_REFITS = 3  # each leaves out the episodes that fitted worst
_RIDGE = 1e-6  # keeps the fit defined where inputs are equal, as actions of neighbouring steps may be
_TINY = np.finfo(float).tiny


def moments_of(curves: Curves, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """For each episode, average the products of every two columns, which is all that a fit needs."""
    table = np.column_stack([inputs, outputs])
    return np.stack([rows.T @ rows / len(rows) for rows in np.split(table, curves.edges[1:-1])])


def fit(moments: np.ndarray, inputs: int) -> np.ndarray:
    """Return weights [inputs, outputs] for the episodes that agree, starting from those of a usual size."""
    moments = moments[np.isfinite(moments).all(axis=(1, 2))]
    sizes = np.log(moments.diagonal(axis1=1, axis2=2) + _TINY)
    errors = abs(sizes - quantile(sizes, 0.5)).sum(axis=1)
    outputs = np.eye(moments.shape[1] - inputs)
    weights = np.zeros((inputs, len(outputs)))
    for _ in range(_REFITS):
        total = moments[errors <= quantile(errors, BULK)].sum(axis=0)
        normal = total[:inputs, :inputs] + _RIDGE * np.diag(total.diagonal()[:inputs])
        weights = np.linalg.lstsq(normal, total[:inputs, inputs:], rcond=None)[0]
        residuals = np.vstack([weights, -outputs])
        # In logarithms, the outputs that cannot be predicted do not drown those that can.
        errors = np.log(abs((moments @ residuals * residuals).sum(axis=1)) + _TINY).sum(axis=1)
    return weights
