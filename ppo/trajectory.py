"""What rollout workers put on the queue."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from passopt.policy import Floats


@dataclass(frozen=True)
class Trajectory:
    """One function's episode. Masks and log-probabilities are those of the moment of acting."""

    observations: Floats  # not normalised; one more than there are steps
    masks: NDArray[np.bool_]
    actions: NDArray[np.int32]
    log_probabilities: Floats
    rewards: Floats  # they add up to the episode's gain
    terminated: bool  # nothing was left to try; otherwise the episode was cut short
    baseline_bytes: int

    @property
    def steps(self) -> int:
        return len(self.actions)

    @property
    def gain(self) -> float:
        return float(self.rewards.sum())


@dataclass(frozen=True)
class FailedEpisode:
    """Its steps are spent, and nothing is learned from them."""

    reason: str
    steps: int
