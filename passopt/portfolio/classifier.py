"""Telling a function's family from its features, by logistic regression."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from passopt.engines.features import FEATURE_NAMES
from passopt.errors import InputError
from passopt.plans.task import FunctionTask
from passopt.policy.episode import ARCHITECTURES

_WIDTH = len(FEATURE_NAMES) + len(ARCHITECTURES)
_PENALTY = 0.02
_DEVIATION_FLOOR = 0.2


def family_inputs(task: FunctionTask) -> NDArray[np.float64]:
    return np.array([*np.log1p(task.slice.features), *(task.architecture == name for name in ARCHITECTURES)])


class Classifier(Struct, frozen=True, forbid_unknown_fields=True):
    """Fitted as if every family were equally common, so that any mixture of them can be its prior."""

    kernel: tuple[tuple[float, ...], ...]  # a row for each family
    bias: tuple[float, ...]

    def check(self, families: int) -> None:
        if not (len(self.kernel) == len(self.bias) == families and all(len(row) == _WIDTH for row in self.kernel)):
            raise InputError("its classifier does not fit its members and this passopt's features")
        if not (np.abs([*np.ravel(self.kernel), *self.bias]) < 1e9).all():
            raise InputError("its classifier has weights that are out of range")

    def belief(self, task: FunctionTask, mixture: Sequence[float]) -> NDArray[np.float64]:
        """How likely each family is, where programs come from them in the shares of `mixture`."""
        logits = np.where(np.array(mixture) > 0, np.array(self.kernel) @ family_inputs(task) + self.bias, -np.inf)
        odds = np.exp(logits - logits.max()) * mixture
        return np.asarray(odds / odds.sum())


def fit_classifier(families: Sequence[Sequence[FunctionTask]]) -> Classifier:
    from scipy.optimize import minimize  # slow to load, and inference needs none of it
    from scipy.special import log_softmax

    inputs = np.array([family_inputs(task) for tasks in families for task in tasks])
    labels = np.repeat(np.eye(len(families)), [len(tasks) for tasks in families], axis=0)
    weights = labels / labels.sum(axis=0) / len(families)
    mean, deviation = inputs.mean(axis=0), np.maximum(inputs.std(axis=0), _DEVIATION_FLOOR)
    scaled = np.column_stack(((inputs - mean) / deviation, np.ones(len(inputs))))

    def loss(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        logs = log_softmax(scaled @ flat.reshape(-1, len(families)), axis=1)
        gradient = scaled.T @ (np.exp(logs) * weights.sum(axis=1, keepdims=True) - weights)
        return -(weights * logs).sum() + _PENALTY / 2 * flat @ flat, gradient.ravel() + _PENALTY * flat

    fitted = minimize(loss, np.zeros(scaled.shape[1] * len(families)), jac=True, method="L-BFGS-B").x
    *rows, bias = fitted.reshape(-1, len(families))
    kernel = np.array(rows).T / deviation
    return Classifier(tuple(map(tuple, kernel.tolist())), tuple((bias - kernel @ mean).tolist()))
