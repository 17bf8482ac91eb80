"""Prioritised replay (Schaul and others, 2016), in proportion to each step's last error."""

import numpy as np
from numpy.typing import NDArray

from passopt.policy.network import Floats
from ppo.learners.q_values import Transitions
from ppo.samples import rows

_LEAST_PRIORITY = 0.01  # percent: a step that was foreseen exactly may still be drawn


def replay_probabilities(priorities: Floats, exponent: float) -> NDArray[np.float64]:
    powers = priorities.astype(np.float64) ** exponent
    return np.asarray(powers / powers.sum())


def importance_weights(probabilities: NDArray[np.float64], exponent: float) -> Floats:
    """They undo the bias of drawing by priority. The largest is 1, so no step is made longer."""
    return np.asarray((probabilities.min() / probabilities) ** exponent, np.float32)


class Replay:
    """The newest `capacity` transitions."""

    def __init__(self, capacity: int, priority_exponent: float, importance_exponent: float) -> None:
        self._priority_exponent, self._importance_exponent = priority_exponent, importance_exponent
        self._priorities, self._added = np.zeros(capacity, np.float32), 0

    def __len__(self) -> int:
        return min(self._added, len(self._priorities))

    def add(self, steps: Transitions, priorities: Floats | None = None) -> None:
        """Without `priorities` they get the highest, so that each is soon drawn."""
        capacity = len(self._priorities)
        if not self._added:
            self._steps = Transitions._make(np.zeros((capacity, *each.shape[1:]), each.dtype) for each in steps)
        places = (self._added + np.arange(len(steps.actions))) % capacity
        for stored, column in zip(self._steps, steps, strict=True):
            stored[places] = column
        if priorities is None:
            self._priorities[places] = self._priorities.max() or 1.0
        else:
            self.reprioritise(places, priorities)
        self._added += len(places)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[NDArray[np.intp], Transitions, Floats]:
        """Their places, the transitions, and their importance weights."""
        probabilities = replay_probabilities(self._priorities[: len(self)], self._priority_exponent)
        places = rng.choice(len(self), count, p=probabilities)
        return places, rows(self._steps, places), importance_weights(probabilities[places], self._importance_exponent)

    def reprioritise(self, places: NDArray[np.intp], errors: Floats) -> None:
        self._priorities[places] = np.abs(errors) + _LEAST_PRIORITY
