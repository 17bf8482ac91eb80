"""The PPO update: a batch of trajectories in, a better policy out."""

from collections.abc import Mapping, Sequence

import numpy as np

from passopt.policy.network import Floats, Policy
from ppo.config import Config
from ppo.learner import Learner, averaged
from ppo.model import losses
from ppo.model.backend import tf, traced
from ppo.model.networks import actor_weights, log_probabilities_and_entropy
from ppo.model.samples import (
    Samples,
    explained_variance,
    generalised_advantages,
    joined,
    minibatches,
    most_informative,
    rewards_of,
    samples_of,
    standardised,
)
from ppo.rollout.runner import Trajectory


class PpoLearner(Learner):
    def __init__(self, policy: Policy, config: Config, state: Mapping[str, Floats]) -> None:
        super().__init__(policy, config, state)
        self._weights = tf.nest.pack_sequence_as(actor_weights(policy), self._actor.weights)
        self._actor_step, self._critic_step = traced(self._improve_actor), traced(self._improve_critic)

    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        config, rng = self._config, np.random.default_rng((self._config.seed, number))
        samples = joined(map(self._samples, batch))
        explained = explained_variance(samples.returns - samples.advantages, samples.returns)
        kept = most_informative(samples.advantages, config.drop_share)
        samples = samples._replace(advantages=standardised(samples.advantages))

        reports: list[dict[str, float]] = []
        for _ in range(config.epochs):
            epoch = minibatches(samples, kept, config, rng)
            for minibatch in epoch:
                report = self._critic_step(minibatch)
                if number >= config.critic_warmup:
                    report |= self._actor_step(minibatch)
                reports.append({tag: float(value) for tag, value in report.items()})
            if np.mean([report.get("ppo/kl", 0) for report in reports[-len(epoch) :]]) > config.kl_limit:
                break

        scalars = averaged(reports) | {"ppo/explained_variance": explained, "ppo/gradient_steps": len(reports)}
        if "ppo/ratio" in scalars:
            scalars["ppo/first_ratio"] = reports[0]["ppo/ratio"]
        return scalars

    def _samples(self, episode: Trajectory) -> Samples:
        config, values = self._config, self._policy.value(episode.observations)
        rewards = rewards_of(episode, config)
        advantages = generalised_advantages(rewards, values, episode.terminated, config.gamma, config.gae_lambda)
        return samples_of(episode, self._policy, advantages, advantages + values[:-1])

    def _improve_actor(self, samples: Samples) -> dict[str, tf.Tensor]:
        config = self._config
        with tf.GradientTape() as tape:
            log_probabilities, entropy = log_probabilities_and_entropy(self._weights, samples)
            log_ratios = log_probabilities - samples.log_probabilities
            ratios = tf.exp(log_ratios)
            surrogate = losses.clipped_surrogate_loss(ratios, samples.weights * samples.advantages, config.clip)
            loss = surrogate - config.entropy_weight * entropy
        return self._actor.apply_gradients(tape.gradient(loss, self._actor.weights), config.gradient_limit) | {
            "loss/actor": loss,
            "ppo/ratio": tf.reduce_mean(ratios),
            "ppo/kl": losses.approximate_kl(log_ratios),
            "ppo/clip_fraction": losses.clip_fraction(ratios, config.clip),
            "ppo/entropy": entropy,
        }

    def _improve_critic(self, samples: Samples) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = losses.value_loss(self._critic(samples.observations)[:, 0], samples.returns, samples.weights)
        gradients = tape.gradient(loss, self._critic.weights)
        return self._critic.apply_gradients(gradients, self._config.gradient_limit) | {"loss/critic": loss}
