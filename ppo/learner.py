"""What every learner has: an actor and a critic with their optimisers, and the policy that they export."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from passopt.errors import PassoptError
from passopt.policy.network import Floats, Policy
from ppo.config import Config
from ppo.learners.curiosity import Curiosity
from ppo.model.backend import tf
from ppo.model.networks import Network, actor_weights
from ppo.rollout.actor import Actor, Trajectory


@dataclass(frozen=True)
class Update:
    """The result of one update: the new policy, and its scalars for TensorBoard."""

    policy: Policy
    scalars: Mapping[str, float]


def averaged(reports: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {tag: float(np.mean([report[tag] for report in reports])) for tag in reports[0]}


class Learner(ABC):
    """The base of every learning algorithm. `state` is empty, or what `state()` gave when `policy` was the latest."""

    def __init__(self, policy: Policy, config: Config, state: Mapping[str, Floats]) -> None:
        self._policy, self._config = policy, config
        limit, decay = config.gradient_limit, config.weight_decay
        self._actor = Network("actor", actor_weights(policy), state, config.actor_learning_rate, limit, decay)
        self._critic = Network("critic", policy.critic, state, config.critic_learning_rate, limit, decay)
        self._curiosity = Curiosity(policy, config, state) if config.curiosity else None

    def state(self) -> dict[str, Floats]:
        """Return the arrays that a checkpoint needs beside the policy."""
        curiosity = self._curiosity.state() if self._curiosity else {}
        return self._actor.optimiser_state() | self._critic.optimiser_state() | curiosity

    def actor(self, steps: int, workers: int) -> Actor:
        """Return the actor for the run's `workers` to play with, now that it has done `steps`."""
        return replace(self._acting(steps, workers), novelty=self._curiosity.novelty if self._curiosity else None)

    def update(self, batch: Sequence[Trajectory], number: int, decay: float) -> Update:
        """Learn from `batch`. `number` updates came before this one, and `decay` multiplies both learning rates."""
        self._actor.optimiser.learning_rate = self._config.actor_learning_rate * decay
        self._critic.optimiser.learning_rate = self._config.critic_learning_rate * decay
        scalars = self._learn(batch, number) | (self._curiosity.update(batch) if self._curiosity else {})
        if not all(map(math.isfinite, scalars.values())):
            raise PassoptError(f"training diverged in update {number + 1}: lower the learning rates")
        for network in (self._actor, self._critic):
            scalars[f"learning_rate/{network.name}"] = float(network.optimiser.learning_rate.numpy())
        self._policy = self._exported()
        return Update(self._policy, scalars)

    @abstractmethod
    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        """Move the networks, and return scalars for TensorBoard."""

    def _acting(self, steps: int, workers: int) -> Actor:
        return Actor(self._policy, self._config)

    def _apply_gradients(self, of_actor: Any, of_critic: Any, with_actor: bool) -> dict[str, tf.Tensor]:
        """Step the critic's optimiser, and the actor's if `with_actor`. Return the gradient norms by their tags."""
        return self._critic.apply_gradients(of_critic) | (self._actor.apply_gradients(of_actor) if with_actor else {})

    def _exported(self) -> Policy:
        return replace(
            self._policy, gain_threshold=None, critic=self._critic.layers(), **self._actor.layers()._asdict()
        )
