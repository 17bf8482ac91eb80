"""Proximal policy optimisation (Schulman and others, 2017), the default learner."""

from collections.abc import Mapping, Sequence

import numpy as np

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


class PpoLearner(Learner):
    """Takes several epochs of clipped steps on each batch, and stops early if the policy has moved too far."""

    def __init__(self, policy: Policy, config: Config, state: Mapping[str, Floats]) -> None:
        super().__init__(policy, config, state)
        self._step = traced(self._gradient_step)

    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        config, rng = self._config, np.random.default_rng((self._config.seed, number))
        samples = joined(gae_samples(episode, self._policy, config, config.gae_lambda) for episode in batch)
        explained = explained_variance(samples.returns - samples.advantages, samples.returns)
        kept = most_informative(samples.advantages, config.drop_share)
        samples = samples._replace(advantages=standardised(samples.advantages))

        reports: list[dict[str, float]] = []
        for _ in range(config.epochs):
            epoch = minibatches(samples, kept, config, rng)
            reports += [self._step(minibatch, number >= config.critic_warmup) for minibatch in epoch]
            if np.mean([report.get("ppo/kl", 0) for report in reports[-len(epoch) :]]) > config.kl_limit:
                break

        scalars = averaged(reports) | {"ppo/explained_variance": explained, "ppo/gradient_steps": len(reports)}
        if "ppo/ratio" in scalars:
            scalars["ppo/first_ratio"] = float(reports[0]["ppo/ratio"])
        return scalars

    def _gradient_step(self, samples: Samples, with_actor: bool) -> dict[str, tf.Tensor]:
        config, weights = self._config, (self._actor.weights, self._critic.weights)
        with tf.GradientTape() as tape:
            log_probabilities, entropy = log_probabilities_and_entropy(self._actor.weights, samples)
            log_ratios = log_probabilities - samples.log_probabilities
            ratios = tf.exp(log_ratios)
            surrogate = losses.clipped_surrogate_loss(ratios, samples.weights * samples.advantages, config.clip)
            of_actor, of_critic = surrogate - config.entropy_weight * entropy, critic_loss(weights[1], samples)
        gradients = tape.gradient((of_actor, of_critic), weights)
        actor_scalars = {
            "loss/actor": of_actor,
            "ppo/ratio": tf.reduce_mean(ratios),
            "ppo/kl": losses.approximate_kl(log_ratios),
            "ppo/clip_fraction": losses.clip_fraction(ratios, config.clip),
            "ppo/entropy": entropy,
        }
        norms = self._apply_gradients(gradients[0], gradients[1], with_actor)
        return norms | {"loss/critic": of_critic} | (actor_scalars if with_actor else {})
