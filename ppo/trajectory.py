"""What rollout workers put on the queue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from passopt.policy.network import Floats


class Gradients(NamedTuple):
    actor: Sequence[Floats]
    critic: Sequence[Floats]
    scalars: dict[str, float]  # by TensorBoard tag


@dataclass(frozen=True)
class Trajectory:
    """One function's steps. Masks and log-probabilities are those of the moment of acting."""

    observations: Floats  # not normalised; one more than there are steps
    masks: NDArray[np.bool_]
    actions: NDArray[np.int32]
    log_probabilities: Floats  # in this function's own state, whichever function the action was drawn for
    rewards: Floats  # they add up to the function's gain
    terminated: bool  # nothing was left to try; otherwise the episode was cut short
    last_mask: NDArray[np.bool_] | None = None  # of the last observation; None allows all
    repeats: NDArray[np.int32] | int = 1  # how often the action was to be taken; 0 in a step that only repeated it
    importances: Floats | float = 1.0  # the action's probability here, over that in the state it was drawn for
    bonuses: Floats | float = 0.0  # of curiosity, in percent; they are learned from, and are no part of any gain
    priorities: Floats | None = None  # for replay, if the worker computed them
    gradients: Gradients | None = None  # likewise

    @property
    def steps(self) -> int:
        return len(self.actions)


@dataclass(frozen=True)
class Outcome:
    """What one episode gained, over all its functions."""

    gain: float
    baseline_cost: int


@dataclass(frozen=True)
class Rollout:
    """One or more episodes. A dropped one has spent its steps, and leaves only the reason."""

    steps: int  # of the environment: a step of a whole program is one
    trajectories: tuple[Trajectory, ...] = ()
    outcomes: tuple[Outcome, ...] = ()
    failures: tuple[str, ...] = ()
