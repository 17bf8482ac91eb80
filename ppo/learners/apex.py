"""Ape-X (Horgan and others, 2018): DQN fed by many actors, each with its own ε, which compute the first priorities."""

import numpy as np

from ppo.actor import Actor
from ppo.learners.dqn import DqnUpdater
from ppo.learners.q_values import PrioritisingActor

_BOLDEST, _STEEPNESS = 0.4, 7  # the paper's


def epsilon_ladder(actors: int) -> tuple[float, ...]:
    return tuple((_BOLDEST ** np.linspace(1, 1 + _STEEPNESS, actors)).tolist())


class ApexUpdater(DqnUpdater):
    def _acting(self, steps: int, workers: int) -> Actor:
        return PrioritisingActor(self._policy, self._config, epsilons=epsilon_ladder(workers))
