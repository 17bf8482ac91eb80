"""Masked double DQN (van Hasselt and others, 2016) with n-step returns and prioritised replay, and Ape-X."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from passopt.policy.network import Floats, Policy
from ppo.checkpoint import layer_arrays, stored_layers
from ppo.config import Config
from ppo.learner import Learner, averaged
from ppo.learners import q_values
from ppo.learners.q_values import LOGITS_PER_PERCENT, Transitions
from ppo.model import losses
from ppo.model.backend import tf, traced
from ppo.model.networks import dense
from ppo.model.samples import rows
from ppo.rollout.actor import Actor, Trajectory

_LEAST_PRIORITY = 0.01  # percent: a step that was foreseen exactly may still be drawn


def replay_probabilities(priorities: Floats, exponent: float) -> NDArray[np.float64]:
    powers = priorities.astype(np.float64) ** exponent
    return np.asarray(powers / powers.sum())


def importance_weights(probabilities: NDArray[np.float64], exponent: float) -> Floats:
    """Return weights that undo the bias of drawing by priority. The largest is 1, so no step is made longer."""
    return np.asarray((probabilities.min() / probabilities) ** exponent, np.float32)


class Replay:
    """A prioritised replay buffer (Schaul and others, 2016) that holds the newest `capacity` transitions."""

    def __init__(self, capacity: int, priority_exponent: float, importance_exponent: float) -> None:
        self._priority_exponent, self._importance_exponent = priority_exponent, importance_exponent
        self._priorities, self._added = np.zeros(capacity, np.float32), 0

    def __len__(self) -> int:
        return min(self._added, len(self._priorities))

    def add(self, steps: Transitions, priorities: Floats | None = None) -> None:
        """Store `steps`. Without `priorities` they get the highest so far, so that each is soon drawn."""
        capacity = len(self._priorities)
        if not self._added:
            self._steps = Transitions._make(np.zeros((capacity, *each.shape[1:]), each.dtype) for each in steps)
        places = (self._added + np.arange(len(steps.actions))) % capacity
        for stored, column in zip(self._steps, steps, strict=True):
            stored[places] = column
        if priorities is None:
            self._priorities[places] = self._priorities.max() or 1.0
        else:
            self.reprioritise(places, priorities)
        self._added += len(places)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[NDArray[np.intp], Transitions, Floats]:
        """Draw `count` transitions by priority, and return their places, the transitions and their weights."""
        probabilities = replay_probabilities(self._priorities[: len(self)], self._priority_exponent)
        places = rng.choice(len(self), count, p=probabilities)
        return places, rows(self._steps, places), importance_weights(probabilities[places], self._importance_exponent)

    def reprioritise(self, places: NDArray[np.intp], errors: Floats) -> None:
        self._priorities[places] = np.abs(errors) + _LEAST_PRIORITY


def scheduled_epsilon(steps: int, config: Config) -> float:
    """Return ε after `steps`: it falls in a straight line over the run's first `exploration_share`, and then stays."""
    ends = (config.first_epsilon, config.last_epsilon)
    return float(np.interp(steps, (0, config.exploration_share * config.steps), ends))


def _scaled(policy: Policy, factor: float) -> Policy:
    *hidden, (kernel, bias) = policy.actor
    return replace(policy, actor=[*hidden, (factor * kernel, factor * bias)])


class DqnLearner(Learner):
    """Learns Q-values from a replay buffer. The buffer is no part of `state()`: a resumed run fills it again."""

    def __init__(self, policy: Policy, config: Config, state: Mapping[str, Floats]) -> None:
        super().__init__(_scaled(policy, 1 / LOGITS_PER_PERCENT), config, state)  # the networks' values are in percent
        self._policy = policy
        self._target = replace(
            policy,
            actor=stored_layers(state, "target_actor") or policy.actor,
            critic=stored_layers(state, "target_critic") or policy.critic,
        )
        self._replay = Replay(config.replay_size, config.priority_exponent, config.importance_exponent)
        self._step = traced(self._gradient_step)

    def state(self) -> dict[str, Floats]:
        target = layer_arrays("target_actor", self._target.actor) | layer_arrays("target_critic", self._target.critic)
        return super().state() | target

    def _acting(self, steps: int, workers: int) -> Actor:
        return q_values.GreedyActor(self._policy, self._config, epsilons=(scheduled_epsilon(steps, self._config),))

    def _exported(self) -> Policy:
        return _scaled(super()._exported(), LOGITS_PER_PERCENT)

    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        config, rng = self._config, np.random.default_rng((self._config.seed, number))
        if number % config.target_period == 0:
            self._target = self._policy
        for episode in batch:
            self._replay.add(q_values.transitions_of(episode, config), episode.priorities)

        reports = []
        for _ in range(math.ceil(config.replay_ratio * sum(each.steps for each in batch) / config.minibatch_size)):
            places, steps, weights = self._replay.draw(config.minibatch_size, rng)
            targets = q_values.targets_of(steps, replace(self._policy, actor=self._actor.layers().actor), self._target)
            steps = steps._replace(observations=self._policy.normalise(steps.observations))
            errors, report = self._step(steps, targets, weights, number >= config.critic_warmup)
            reports.append(report)
            if not math.isfinite(report["loss/q"]):
                break
            self._replay.reprioritise(places, errors)
        return averaged(reports) | {"q/replay_size": len(self._replay)}

    def _gradient_step(
        self, steps: Transitions, targets: tf.Tensor, weights: tf.Tensor, with_actor: bool
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        with tf.GradientTape() as tape:
            values = dense(self._critic.weights, steps.observations)[:, 0]
            advantages = dense(self._actor.weights.actor, steps.observations)
            expected = losses.duelling_values(values, advantages, steps.masks, steps.actions)
            loss = losses.huber_loss(expected - targets, weights)
        of_actor, of_critic = tape.gradient(loss, (self._actor.weights, self._critic.weights))
        report = self._apply_gradients(of_actor, of_critic, with_actor)
        return expected - targets, report | {"loss/q": loss, "q/mean": tf.reduce_mean(expected)}


def epsilon_ladder(highest: float, lowest: float, actors: int) -> tuple[float, ...]:
    """Return a geometric series of ε. The paper's, from 0.4 to 0.4 ** 8, explores too little for so many actions."""
    rungs = np.linspace(0, 1, actors) if actors > 1 else np.array([0.5])
    return tuple((highest ** (1 - rungs) * lowest**rungs).tolist())


class ApexLearner(DqnLearner):
    """Ape-X (Horgan and others, 2018): DQN fed by many actors, which each have an ε and compute first priorities."""

    def _acting(self, steps: int, workers: int) -> Actor:
        ladder = epsilon_ladder(self._config.first_epsilon, self._config.last_epsilon, workers)
        return q_values.PrioritisingActor(self._policy, self._config, epsilons=ladder)
