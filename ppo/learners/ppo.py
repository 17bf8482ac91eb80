"""Proximal policy optimisation (Schulman and others, 2017), the default learner."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from passopt.policy.network import Floats, Policy
from ppo.config import Config
from ppo.learner import Learner, averaged
from ppo.model import losses
from ppo.model.backend import tf, traced
from ppo.model.networks import critic_loss, log_probabilities_and_entropy
from ppo.model.samples import (
    Samples,
    explained_variance,
    gae_samples,
    joined,
    minibatches,
    most_informative,
    standardised,
)
from ppo.rollout.actor import Trajectory

Prepared = tuple[
    Samples, NDArray[np.intp], dict[str, float]
]  # with the rows to learn from, and scalars for TensorBoard


class PpoLearner(Learner):
    """Takes several epochs of clipped steps on each batch, and stops early if the policy has moved too far."""

    def __init__(self, policy: Policy, config: Config, state: Mapping[str, Floats]) -> None:
        super().__init__(policy, config, state)
        self._step = traced(self._gradient_step)

    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        config, rng = self._config, np.random.default_rng((self._config.seed, number))
        samples, kept, scalars = self._samples(batch, rng)

        reports: list[dict[str, float]] = []
        for _ in range(config.epochs):
            epoch = minibatches(samples, kept, config, rng)
            reports += [self._step(minibatch, number >= config.critic_warmup) for minibatch in epoch]
            if np.mean([report.get("ppo/kl", 0) for report in reports[-len(epoch) :]]) > config.kl_limit:
                break

        scalars |= averaged(reports) | {"ppo/gradient_steps": len(reports)}
        if "ppo/ratio" in scalars:
            scalars["ppo/first_ratio"] = float(reports[0]["ppo/ratio"])
        return scalars

    def _samples(self, batch: Sequence[Trajectory], rng: np.random.Generator) -> Prepared:
        config = self._config
        samples = joined(gae_samples(episode, self._policy, config, config.gae_lambda) for episode in batch)
        scalars = {"ppo/explained_variance": explained_variance(samples.returns - samples.advantages, samples.returns)}
        kept = most_informative(samples.advantages, config.drop_share)
        return samples._replace(advantages=standardised(samples.advantages)), kept, scalars

    def _actor_loss(self, samples: Samples, log_ratios: tf.Tensor, entropy: tf.Tensor) -> tf.Tensor:
        advantages, config = samples.weights * samples.advantages, self._config
        surrogate = losses.clipped_surrogate_loss(tf.exp(log_ratios), advantages, config.clip)
        return surrogate - config.entropy_weight * entropy

    def _gradient_step(self, samples: Samples, with_actor: bool) -> dict[str, tf.Tensor]:
        config, weights = self._config, (self._actor.weights, self._critic.weights)
        with tf.GradientTape() as tape:
            log_probabilities, entropy = log_probabilities_and_entropy(self._actor.weights, samples)
            log_ratios = log_probabilities - samples.log_probabilities
            of_actor, of_critic = self._actor_loss(samples, log_ratios, entropy), critic_loss(weights[1], samples)
        gradients, ratios = tape.gradient((of_actor, of_critic), weights), tf.exp(log_ratios)
        actor_scalars = {
            "loss/actor": of_actor,
            "ppo/ratio": tf.reduce_mean(ratios),
            "ppo/kl": losses.approximate_kl(log_ratios),
            "ppo/clip_fraction": losses.clip_fraction(ratios, config.clip),
            "ppo/entropy": entropy,
        }
        norms = self._apply_gradients(gradients[0], gradients[1], with_actor)
        return norms | {"loss/critic": of_critic} | (actor_scalars if with_actor else {})
