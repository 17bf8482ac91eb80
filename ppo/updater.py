"""The PPO update: a batch of trajectories in, a better policy out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from passopt.errors import PassoptError
from passopt.policy import Floats, Policy
from ppo import losses
from ppo.backend import tf
from ppo.config import Config
from ppo.networks import Network
from ppo.returns import explained_variance, generalised_advantages, learning_rewards, most_informative, standardised
from ppo.trajectory import Trajectory


class _Samples(NamedTuple):
    observations: Floats  # normalised
    masks: NDArray[np.bool_]
    actions: NDArray[np.int32]
    log_probabilities: Floats
    advantages: Floats
    returns: Floats


@dataclass(frozen=True)
class Update:
    policy: Policy
    scalars: Mapping[str, float]  # by TensorBoard tag


class PpoUpdater:
    def __init__(self, policy: Policy, config: Config, state: Mapping[str, Floats]) -> None:
        self._policy, self._config = policy, config
        self._actor, self._critic = Network("actor", policy.actor, state), Network("critic", policy.critic, state)
        self._actor_step = tf.function(self._improve_actor, autograph=False, reduce_retracing=True)
        self._critic_step = tf.function(self._improve_critic, autograph=False, reduce_retracing=True)

    def state(self) -> dict[str, Floats]:
        """All that a checkpoint needs beside the policy."""
        return self._actor.optimiser_state() | self._critic.optimiser_state()

    def update(self, batch: Sequence[Trajectory], number: int, decay: float) -> Update:
        """`number` updates came before this one, and `decay` multiplies both learning rates."""
        config, rng = self._config, np.random.default_rng((self._config.seed, number))
        self._actor.learning_rate.assign(config.actor_learning_rate * decay)
        self._critic.learning_rate.assign(config.critic_learning_rate * decay)
        samples = self._samples(batch)
        explained = explained_variance(samples.returns - samples.advantages, samples.returns)
        kept = most_informative(samples.advantages, config.drop_share)
        samples = samples._replace(advantages=standardised(samples.advantages))

        reports: list[dict[str, float]] = []
        for _ in range(config.epochs):
            minibatches = np.array_split(rng.permutation(kept), math.ceil(len(kept) / config.minibatch_size))
            for indices in minibatches:
                minibatch = _Samples._make(column[indices] for column in samples)
                report = self._critic_step(minibatch)
                if number >= config.critic_warmup:
                    report |= self._actor_step(minibatch)
                reports.append({tag: float(value) for tag, value in report.items()})
            if np.mean([report.get("ppo/kl", 0) for report in reports[-len(minibatches) :]]) > config.kl_limit:
                break

        scalars = {tag: float(np.mean([report[tag] for report in reports])) for tag in reports[0]}
        if not all(map(math.isfinite, scalars.values())):
            raise PassoptError(f"training diverged in update {number + 1}: lower the learning rates")
        if "ppo/ratio" in scalars:
            scalars["ppo/first_ratio"] = reports[0]["ppo/ratio"]
        scalars["ppo/explained_variance"], scalars["ppo/gradient_steps"] = explained, len(reports)
        for network in (self._actor, self._critic):
            scalars[f"learning_rate/{network.name}"] = float(network.learning_rate.numpy())
        self._policy = replace(self._policy, actor=self._actor.layers(), critic=self._critic.layers())
        return Update(self._policy, scalars)

    def _samples(self, batch: Sequence[Trajectory]) -> _Samples:
        config, episodes = self._config, []
        for episode in batch:
            values = self._policy.value(episode.observations)
            rewards = learning_rewards(episode.rewards, config.gain_limit)
            advantages = generalised_advantages(rewards, values, episode.terminated, config.gamma, config.gae_lambda)
            seen, returns = self._policy.normalise(episode.observations[:-1]), advantages + values[:-1]
            episodes.append((seen, episode.masks, episode.actions, episode.log_probabilities, advantages, returns))
        return _Samples._make(np.concatenate(column) for column in zip(*episodes, strict=True))

    def _improve_actor(self, samples: _Samples) -> dict[str, tf.Tensor]:
        config = self._config
        with tf.GradientTape() as tape:
            log_probabilities = losses.masked_log_softmax(self._actor(samples.observations), samples.masks)
            log_ratios = tf.gather(log_probabilities, samples.actions, batch_dims=1) - samples.log_probabilities
            ratios, entropy = tf.exp(log_ratios), losses.entropy(log_probabilities)
            surrogate = losses.clipped_surrogate_loss(ratios, samples.advantages, config.clip)
            loss = surrogate - config.entropy_weight * entropy
        return self._actor.descend(tape.gradient(loss, self._actor.weights), config.gradient_limit) | {
            "loss/actor": loss,
            "ppo/ratio": tf.reduce_mean(ratios),
            "ppo/kl": losses.approximate_kl(log_ratios),
            "ppo/clip_fraction": losses.clip_fraction(ratios, config.clip),
            "ppo/entropy": entropy,
        }

    def _improve_critic(self, samples: _Samples) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = losses.value_loss(self._critic(samples.observations)[:, 0], samples.returns)
        gradients = tape.gradient(loss, self._critic.weights)
        return self._critic.descend(gradients, self._config.gradient_limit) | {"loss/critic": loss}
