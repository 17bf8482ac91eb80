"""A2C, A3C and IMPALA. They share the plain actor-critic gradient, and differ in its samples and in who takes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from passopt.policy.network import Floats, Layers, Policy
from ppo.config import Config
from ppo.learner import Learner, averaged
from ppo.model import losses
from ppo.model.backend import tf, traced
from ppo.model.networks import ActorWeights, actor_weights, critic_loss, log_probabilities_and_entropy
from ppo.model.samples import Samples, gae_samples, joined, n_step_samples, samples_of
from ppo.rollout.actor import Actor, Gradients, Trajectory

_present = traced(log_probabilities_and_entropy)


@traced
def _gradients(actor: ActorWeights, critic: Layers, samples: Samples, entropy_weight: float) -> Gradients:
    with tf.GradientTape() as tape:
        tape.watch((actor, critic))
        chosen, entropy = log_probabilities_and_entropy(actor, samples)
        of_actor = losses.policy_gradient_loss(chosen, samples.weights * samples.advantages) - entropy_weight * entropy
        of_critic = critic_loss(critic, samples)
    lag = losses.approximate_kl(chosen - samples.log_probabilities)
    scalars = {"loss/actor": of_actor, "loss/critic": of_critic, "actor/entropy": entropy, "actor/lag": lag}
    gradients = tape.gradient((of_actor, of_critic), (tf.nest.flatten(actor), tf.nest.flatten(critic)))
    return Gradients(gradients[0], gradients[1], scalars)


def _gradients_at(policy: Policy, samples: Samples, config: Config) -> Gradients:
    return cast(Gradients, _gradients(actor_weights(policy), policy.critic, samples, config.entropy_weight))


class _ActorCriticLearner(Learner):
    def __init__(self, policy: Policy, config: Config, state: Mapping[str, Floats]) -> None:
        super().__init__(policy, config, state)
        self._step = traced(self._apply_gradients)

    def _apply(self, gradients: Gradients, number: int) -> dict[str, float]:
        norms = self._step(gradients.actor, gradients.critic, number >= self._config.critic_warmup)
        return {**gradients.scalars, **norms}


class A2cLearner(_ActorCriticLearner):
    """Synchronous advantage actor-critic, after PAAC (Clemente and others, 2017).

    Many environments step together, with one forward pass for all. They wait for each update, so the batch is the
    present policy's own, and it gives one gradient on n-step returns. `Checkpoint.decay` anneals the rate.
    """

    def _acting(self, steps: int, workers: int) -> Actor:
        return Actor(self._policy, self._config, self._config.environments, synchronous=True)

    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        samples = joined(n_step_samples(episode, self._policy, self._config) for episode in batch)
        return self._apply(_gradients_at(self._policy, samples, self._config), number)


def _episode_gradients(episode: Trajectory, policy: Policy, config: Config) -> Gradients:
    return _gradients_at(policy, n_step_samples(episode, policy, config), config)


@dataclass(frozen=True)
class GradientActor(Actor):
    """Also takes each trajectory's gradient, so it is the one actor whose workers load TensorFlow."""

    def prepared(self, trajectory: Trajectory) -> Trajectory:
        trajectory = super().prepared(trajectory)
        return replace(trajectory, gradients=_episode_gradients(trajectory, self.policy, self.config))


class A3cLearner(_ActorCriticLearner):
    """Asynchronous advantage actor-critic (Mnih and others, 2016).

    Each worker takes the gradient of its own episode, at the weights that it acted with. The shared networks take each
    as it arrives, whatever others have done to them since, and no worker waits for another.
    """

    def _acting(self, steps: int, workers: int) -> Actor:
        return GradientActor(self._policy, self._config)

    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        # The episodes from which fresh weights take their normalisation come without gradients.
        gradients = (
            episode.gradients or _episode_gradients(episode, self._exported(), self._config) for episode in batch
        )
        return averaged([self._apply(each, number) for each in gradients])


class ImpalaLearner(_ActorCriticLearner):
    """IMPALA (Espeholt and others, 2018): actors never wait, and V-trace corrects for their weights' age."""

    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        policy, config = self._policy, self._config
        samples = joined(samples_of(episode, policy, episode.rewards, episode.rewards) for episode in batch)
        moves = np.exp(_present(actor_weights(policy), samples)[0] - samples.log_probabilities)
        pairs = zip(batch, np.split(moves, np.flatnonzero(samples.times == 0)[1:]), strict=True)
        samples = joined(gae_samples(each, policy, config, 1.0, moved * each.importances) for each, moved in pairs)
        samples = samples._replace(weights=np.ones_like(samples.weights))  # V-trace has weighed them already
        return self._apply(_gradients_at(policy, samples, config), number)
