"""Asynchronous advantage actor-critic (Mnih and others, 2016).

Each worker takes the gradient of its own episode, at the weights that it acted with. The shared networks take each as
it arrives, whatever others have done to them since, and no worker waits for another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from passopt.policy.network import Policy
from ppo.actor import Actor
from ppo.config import Config
from ppo.learner import averaged
from ppo.learners.policy_gradient import PolicyGradientUpdater, gradients_at
from ppo.samples import n_step_samples
from ppo.trajectory import Gradients, Trajectory


def _gradients(episode: Trajectory, policy: Policy, config: Config) -> Gradients:
    return gradients_at(policy, n_step_samples(episode, policy, config), config)


@dataclass(frozen=True)
class GradientActor(Actor):
    """The one actor whose workers load TensorFlow."""

    def prepared(self, trajectory: Trajectory) -> Trajectory:
        trajectory = super().prepared(trajectory)
        return replace(trajectory, gradients=_gradients(trajectory, self.policy, self.config))


class A3cUpdater(PolicyGradientUpdater):
    def _acting(self, steps: int, workers: int) -> Actor:
        return GradientActor(self._policy, self._config)

    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        # The episodes from which fresh weights take their normalisation come without gradients.
        gradients = (episode.gradients or _gradients(episode, self._exported(), self._config) for episode in batch)
        return averaged([self._apply(each, number) for each in gradients])
