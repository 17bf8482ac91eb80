"""Ape-X (Horgan and others, 2018): DQN fed by many actors, each with its own ε, which compute the first priorities."""

import numpy as np

from ppo.actor import Actor
from ppo.learners.dqn import DqnUpdater
from ppo.learners.q_values import PrioritisingActor


def epsilon_ladder(boldest: float, tamest: float, actors: int) -> tuple[float, ...]:
    """A geometric series. The paper's runs from 0.4 to 0.4 ** 8, which explores too little for so many actions."""
    rungs = np.linspace(0, 1, actors) if actors > 1 else np.array([0.5])
    return tuple((boldest ** (1 - rungs) * tamest**rungs).tolist())


class ApexUpdater(DqnUpdater):
    def _acting(self, steps: int, workers: int) -> Actor:
        ladder = epsilon_ladder(self._config.first_epsilon, self._config.last_epsilon, workers)
        return PrioritisingActor(self._policy, self._config, epsilons=ladder)
