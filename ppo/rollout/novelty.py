"""The curiosity bonus of Never Give Up (Badia and others, 2020), as workers compute it. NumPy only."""

from dataclasses import dataclass

import numpy as np

from passopt.policy.network import Floats, Layers, forward

_NEIGHBOURS = 10
_KERNEL_WIDTH = 1e-3
_SAME_PLACE = 0.008  # distances below this share of the usual one count as none
_LEAST_VISITS = 1e-3
_MOST_LIFELONG = 5.0


def squared_distances(embeddings: Floats) -> list[Floats]:
    """Return the distances from each state but the first to its nearest neighbours among the earlier ones."""
    return [
        np.sort(np.square(embeddings[:step] - embeddings[step]).sum(axis=1))[:_NEIGHBOURS]
        for step in range(1, len(embeddings))
    ]


def episodic_bonus(distances: Floats, usual_distance: float) -> float:
    """Return 1 over the root of a soft count of visits. One neighbour at the usual distance gives about 1."""
    relative = np.maximum(distances / usual_distance - _SAME_PLACE, 0)
    visits = np.sum(_KERNEL_WIDTH / (relative + _KERNEL_WIDTH))
    return float(np.sqrt(_KERNEL_WIDTH) / (np.sqrt(visits) + _LEAST_VISITS))


def lifelong_factors(errors: Floats, mean: float, deviation: float) -> Floats:
    return np.asarray(np.clip(1 + (errors - mean) / deviation, 1, _MOST_LIFELONG))


@dataclass(frozen=True)
class Novelty:
    """The networks and statistics from which a worker computes curiosity bonuses."""

    embedding: Layers  # keeps of a state what actions change
    target: Layers  # random, and never trained
    predictor: Layers  # learns the target's outputs, and so errs on states that the run has seldom seen
    usual_distance: float
    error_mean: float
    error_deviation: float

    def errors(self, seen: Floats) -> Floats:
        return np.asarray(np.square(forward(self.predictor, seen) - forward(self.target, seen)).mean(axis=1))

    def bonuses(self, seen: Floats) -> Floats:
        """Return the bonus of each step of an episode, from its normalised observations."""
        near = squared_distances(forward(self.embedding, seen))
        episodic = np.array([episodic_bonus(distances, self.usual_distance) for distances in near], np.float32)
        return episodic * lifelong_factors(self.errors(seen[1:]), self.error_mean, self.error_deviation)
