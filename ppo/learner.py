"""What every learner has: an actor and a critic with their optimisers, and the policy that they export."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from passopt.errors import PassoptError
from passopt.policy.network import Floats, Policy
from ppo.config import Config
from ppo.learners.curiosity import Curiosity
from ppo.model.networks import Network, actor_layers, with_actor_layers
from ppo.rollout.actor import Actor
from ppo.rollout.runner import Trajectory


@dataclass(frozen=True)
class Update:
    policy: Policy
    scalars: Mapping[str, float]  # by TensorBoard tag


def averaged(reports: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {tag: float(np.mean([report[tag] for report in reports])) for tag in reports[0]}


class Learner(ABC):
    """`state` is empty, or what `state()` gave when `policy` was the latest."""

    def __init__(self, policy: Policy, config: Config, state: Mapping[str, Floats]) -> None:
        self._policy, self._config = policy, config
        self._actor = Network("actor", actor_layers(policy), state)
        self._critic = Network("critic", policy.critic, state)
        self._curiosity = Curiosity(policy, config, state) if config.curiosity else None

    def state(self) -> dict[str, Floats]:
        """All that a checkpoint needs beside the policy."""
        curiosity = self._curiosity.state() if self._curiosity else {}
        return self._actor.optimiser_state() | self._critic.optimiser_state() | curiosity

    def actor(self, steps: int, workers: int) -> Actor:
        """What the run's `workers` are to act with, now that it has done `steps`."""
        return replace(self._acting(steps, workers), novelty=self._curiosity.novelty if self._curiosity else None)

    def update(self, batch: Sequence[Trajectory], number: int, decay: float) -> Update:
        """`number` updates came before this one, and `decay` multiplies both learning rates."""
        self._actor.learning_rate.assign(self._config.actor_learning_rate * decay)
        self._critic.learning_rate.assign(self._config.critic_learning_rate * decay)
        scalars = self._learn(batch, number) | (self._curiosity.update(batch) if self._curiosity else {})
        if not all(map(math.isfinite, scalars.values())):
            raise PassoptError(f"training diverged in update {number + 1}: lower the learning rates")
        for network in (self._actor, self._critic):
            scalars[f"learning_rate/{network.name}"] = float(network.learning_rate.numpy())
        self._policy = self._exported()
        return Update(self._policy, scalars)

    @abstractmethod
    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        """Move the networks. Returns scalars for TensorBoard."""

    def _acting(self, steps: int, workers: int) -> Actor:
        return Actor(self._policy, self._config)

    def _exported(self) -> Policy:
        return replace(with_actor_layers(self._policy, self._actor.layers()), critic=self._critic.layers())
