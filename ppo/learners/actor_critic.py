"""A2C, A3C and IMPALA. They share the plain actor-critic gradient, and differ in its samples and in who takes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from passopt.policy.network import Floats, Policy
from ppo.config import Config
from ppo.learner import Learner, averaged
from ppo.model import losses
from ppo.model.backend import tf, traced
from ppo.model.networks import ActorWeights, actor_weights, dense, flat, log_probabilities_and_entropy
from ppo.model.samples import Samples, joined, n_step_samples, rewards_of, samples_of
from ppo.rollout.actor import Actor
from ppo.rollout.runner import Gradients, Trajectory

_present = traced(log_probabilities_and_entropy)


@traced
def _gradients(
    actor: ActorWeights, critic: Sequence[tf.Tensor], samples: Samples, entropy_weight: float
) -> tuple[list[tf.Tensor], list[tf.Tensor], dict[str, tf.Tensor]]:
    with tf.GradientTape() as tape:
        tape.watch((actor, critic))
        chosen, entropy = log_probabilities_and_entropy(actor, samples)
        actor_loss = losses.policy_gradient_loss(chosen, samples.weights * samples.advantages)
        actor_loss -= entropy_weight * entropy
        critic_loss = losses.value_loss(dense(critic, samples.observations)[:, 0], samples.returns, samples.weights)
        loss = actor_loss + critic_loss
    of_actor, of_critic = tape.gradient(loss, (tf.nest.flatten(actor), critic))
    lag = losses.approximate_kl(chosen - samples.log_probabilities)
    scalars = {"loss/actor": actor_loss, "loss/critic": critic_loss, "actor/entropy": entropy, "actor/lag": lag}
    return of_actor, of_critic, scalars


def gradients_at(policy: Policy, samples: Samples, config: Config) -> Gradients:
    actor, critic, scalars = _gradients(actor_weights(policy), flat(policy.critic), samples, config.entropy_weight)
    return Gradients(
        [gradient.numpy() for gradient in actor],
        [gradient.numpy() for gradient in critic],
        {tag: float(value) for tag, value in scalars.items()},
    )


class PolicyGradientLearner(Learner):
    def __init__(self, policy: Policy, config: Config, state: Mapping[str, Floats]) -> None:
        super().__init__(policy, config, state)
        self._actor_step, self._critic_step = traced(self._actor.apply_gradients), traced(self._critic.apply_gradients)

    def _apply(self, gradients: Gradients, number: int) -> dict[str, float]:
        """One step of each optimiser, on clipped gradients."""
        norms = self._critic_step(gradients.critic, self._config.gradient_limit)
        if number >= self._config.critic_warmup:
            norms |= self._actor_step(gradients.actor, self._config.gradient_limit)
        return gradients.scalars | {tag: float(norm) for tag, norm in norms.items()}


class A2cLearner(PolicyGradientLearner):
    """Synchronous advantage actor-critic, after PAAC (Clemente and others, 2017).

    Many environments step together, with one forward pass for all. They wait for each update, so the batch is the
    present policy's own, and it gives one gradient on n-step returns. `Checkpoint.decay` anneals the rate.
    """

    def _acting(self, steps: int, workers: int) -> Actor:
        return Actor(self._policy, self._config, self._config.environments, synchronous=True)

    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        samples = joined(n_step_samples(episode, self._policy, self._config) for episode in batch)
        return self._apply(gradients_at(self._policy, samples, self._config), number)


def _episode_gradients(episode: Trajectory, policy: Policy, config: Config) -> Gradients:
    return gradients_at(policy, n_step_samples(episode, policy, config), config)


@dataclass(frozen=True)
class GradientActor(Actor):
    """The one actor whose workers load TensorFlow."""

    def prepared(self, trajectory: Trajectory) -> Trajectory:
        trajectory = super().prepared(trajectory)
        return replace(trajectory, gradients=_episode_gradients(trajectory, self.policy, self.config))


class A3cLearner(PolicyGradientLearner):
    """Asynchronous advantage actor-critic (Mnih and others, 2016).

    Each worker takes the gradient of its own episode, at the weights that it acted with. The shared networks take each as
    it arrives, whatever others have done to them since, and no worker waits for another.
    """

    def _acting(self, steps: int, workers: int) -> Actor:
        return GradientActor(self._policy, self._config)

    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        # The episodes from which fresh weights take their normalisation come without gradients.
        gradients = (
            episode.gradients or _episode_gradients(episode, self._exported(), self._config) for episode in batch
        )
        return averaged([self._apply(each, number) for each in gradients])


def v_trace(rewards: Floats, values: Floats, ratios: Floats, terminated: bool, gamma: float) -> tuple[Floats, Floats]:
    """The advantages, and the critic's targets. `values` has one more item than `rewards`.

    `ratios` are each action's probability now over that when it was drawn. Both of the paper's ceilings are 1.
    """
    ratios, targets = np.minimum(ratios, 1), values.astype(np.float32)
    if terminated:
        targets[-1] = 0
    for step in reversed(range(len(rewards))):
        targets[step] += ratios[step] * (rewards[step] + gamma * targets[step + 1] - values[step])
    return targets[:-1] - values[:-1], targets[:-1]  # with equal ceilings, the paper's advantage is this difference


class ImpalaLearner(PolicyGradientLearner):
    """IMPALA (Espeholt and others, 2018): actors never wait, and V-trace corrects for their weights' age."""

    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        policy, config = self._policy, self._config
        samples = joined(samples_of(episode, policy, episode.rewards, episode.rewards) for episode in batch)
        moves = np.exp(_present(actor_weights(policy), samples)[0].numpy() - samples.log_probabilities)
        traces = []
        for episode, moved in zip(batch, np.split(moves, np.flatnonzero(samples.times == 0)[1:]), strict=True):
            rewards, values = rewards_of(episode, config), policy.value(episode.observations)
            traces.append(v_trace(rewards, values, moved * episode.importances, episode.terminated, config.gamma))
        advantages, returns = np.concatenate(traces, axis=1)
        samples = samples._replace(advantages=advantages, returns=returns, weights=np.ones_like(returns))
        return self._apply(gradients_at(policy, samples, config), number)
