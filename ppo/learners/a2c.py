"""Synchronous advantage actor-critic, after PAAC (Clemente and others, 2017).

Many environments step together, with one forward pass for all. They wait for each update, so the batch is always the
present policy's own, and it gives one gradient on n-step returns. `Checkpoint.decay` anneals the rate.
"""

from collections.abc import Sequence

from ppo.actor import Actor
from ppo.learners.policy_gradient import PolicyGradientUpdater, gradients_at
from ppo.samples import joined, n_step_samples
from ppo.trajectory import Trajectory


class A2cUpdater(PolicyGradientUpdater):
    def _acting(self, steps: int, workers: int) -> Actor:
        return Actor(self._policy, self._config, self._config.environments, synchronous=True)

    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        samples = joined(n_step_samples(episode, self._policy, self._config) for episode in batch)
        return self._apply(gradients_at(self._policy, samples, self._config), number)
