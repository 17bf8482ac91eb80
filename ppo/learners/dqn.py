"""Masked double DQN (van Hasselt and others, 2016), with n-step returns and prioritised replay."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from passopt.policy.network import Floats, Policy
from ppo import losses
from ppo.actor import Actor
from ppo.backend import tf, traced
from ppo.checkpoint import layer_arrays, stored_layers
from ppo.config import Config
from ppo.learner import Learner, averaged
from ppo.learners.q_values import LOGITS_PER_PERCENT, GreedyActor, Transitions, targets_of, transitions_of
from ppo.learners.replay import Replay
from ppo.trajectory import Trajectory


def scheduled_epsilon(steps: int, config: Config) -> float:
    """A straight line over the run's first `exploration_share`, and level from there."""
    ends = (config.first_epsilon, config.last_epsilon)
    return float(np.interp(steps, (0, config.exploration_share * config.steps), ends))


def _scaled(policy: Policy, factor: float) -> Policy:
    *hidden, (kernel, bias) = policy.actor
    return replace(policy, actor=[*hidden, (factor * kernel, factor * bias)])


class DqnUpdater(Learner):
    """The replay is no part of `state()`: a resumed run fills it again."""

    def __init__(self, policy: Policy, config: Config, state: Mapping[str, Floats]) -> None:
        super().__init__(_scaled(policy, 1 / LOGITS_PER_PERCENT), config, state)  # the networks speak in percent
        self._policy = policy
        self._target = replace(
            policy,
            actor=stored_layers(state, "target_actor") or policy.actor,
            critic=stored_layers(state, "target_critic") or policy.critic,
        )
        self._replay = Replay(config.replay_size, config.priority_exponent, config.importance_exponent)
        self._step = traced(self._improve)

    def state(self) -> dict[str, Floats]:
        target = layer_arrays("target_actor", self._target.actor) | layer_arrays("target_critic", self._target.critic)
        return super().state() | target

    def _acting(self, steps: int, workers: int) -> Actor:
        return GreedyActor(self._policy, self._config, epsilons=(scheduled_epsilon(steps, self._config),))

    def _exported(self) -> Policy:
        return _scaled(super()._exported(), LOGITS_PER_PERCENT)

    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        config, rng = self._config, np.random.default_rng((self._config.seed, number))
        if number % config.target_period == 0:
            self._target = self._policy
        for episode in batch:
            self._replay.add(transitions_of(episode, config), episode.priorities)

        reports = []
        for _ in range(math.ceil(config.replay_ratio * sum(each.steps for each in batch) / config.minibatch_size)):
            places, steps, weights = self._replay.draw(config.minibatch_size, rng)
            targets = targets_of(steps, self._exported(), self._target)
            steps = steps._replace(observations=self._policy.normalise(steps.observations))
            errors, report = self._step(steps, targets, weights, number >= config.critic_warmup)
            reports.append({tag: float(value) for tag, value in report.items()})
            if not math.isfinite(reports[-1]["loss/q"]):
                break
            self._replay.reprioritise(places, errors.numpy())
        return averaged(reports) | {"q/replay_size": len(self._replay)}

    def _improve(
        self, steps: Transitions, targets: tf.Tensor, weights: tf.Tensor, with_actor: bool
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        with tf.GradientTape() as tape:
            values, advantages = self._critic(steps.observations)[:, 0], self._actor(steps.observations)
            expected = losses.duelling_values(values, advantages, steps.masks, steps.actions)
            loss = losses.huber_loss(expected - targets, weights)
        of_actor, of_critic = tape.gradient(loss, (self._actor.weights, self._critic.weights))
        report = self._critic.descend(of_critic, self._config.gradient_limit)
        if with_actor:
            report |= self._actor.descend(of_actor, self._config.gradient_limit)
        return expected - targets, report | {"loss/q": loss, "q/mean": tf.reduce_mean(expected)}
