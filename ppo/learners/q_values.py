"""A policy read as a duelling Q-network, and acting on it. NumPy only.

The critic is the value of the best legal action, and the actor's logits say how far each action falls short of it. So
a Q-learner exports an ordinary policy.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from passopt.policy.network import Floats, Policy
from ppo.config import Config
from ppo.model.samples import n_step_sums, rewards_of
from ppo.rollout.actor import Actor, Trajectory, any_legal

# The search adds noise to logits, which must not drown a tenth of a percent. A power of two scales without rounding.
LOGITS_PER_PERCENT = 8.0


class Transitions(NamedTuple):
    """The columns that a Q-learner replays, with a row for each step."""

    observations: Floats  # not normalised
    masks: NDArray[np.bool_]
    actions: NDArray[np.int32]
    rewards: Floats  # the discounted sum over n steps
    discounts: Floats  # of the value after those; 0 if the episode had ended
    later_observations: Floats
    later_masks: NDArray[np.bool_]


def q_values(policy: Policy, observations: Floats, masks: NDArray[np.bool_]) -> Floats:
    """Return each action's discounted gain to come, in percent, or minus infinity where it is masked."""
    logits = np.where(masks, policy.scores(observations).actions, np.float32(-np.inf))
    shortfalls = (logits - logits.max(axis=-1, keepdims=True)) / LOGITS_PER_PERCENT
    return np.asarray(policy.value(observations)[..., None] + shortfalls)


def _chosen(values: Floats, actions: NDArray[np.integer]) -> Floats:
    return np.take_along_axis(values, actions[:, None], axis=1)[:, 0]


def double_q_targets(rewards: Floats, discounts: Floats, online: Floats, target: Floats) -> Floats:
    """The online network picks the later action, and the target network says what it is worth."""
    return rewards + discounts * _chosen(target, online.argmax(axis=1))


def targets_of(steps: Transitions, online: Policy, target: Policy) -> Floats:
    """Return the double-Q targets of `steps`. Of `online`, only the order of its actor's logits counts."""
    seen, masks = steps.later_observations, steps.later_masks
    logits = np.where(masks, online.scores(seen).actions, np.float32(-np.inf))
    return double_q_targets(steps.rewards, steps.discounts, logits, q_values(target, seen, masks))


def transitions_of(episode: Trajectory, config: Config) -> Transitions:
    sums, ends, discounts = n_step_sums(
        rewards_of(episode, config), episode.terminated, config.gamma, config.return_steps
    )
    last_mask = np.ones_like(episode.masks[0]) if episode.last_mask is None else episode.last_mask
    seen, masks = episode.observations, np.vstack((episode.masks, last_mask))
    return Transitions(seen[:-1], episode.masks, episode.actions, sums, discounts, seen[ends], masks[ends])


@dataclass(frozen=True)
class GreedyActor(Actor):
    """Takes the best action, or with its worker's ε any legal one."""

    epsilons: tuple[float, ...] = (0.0,)

    @property
    def scalars(self) -> dict[str, float]:
        return {"q/epsilon": float(np.mean(self.epsilons))}

    def pick(self, log_probabilities: Floats, rng: np.random.Generator, worker: int) -> int:
        if rng.random() < self.epsilons[worker % len(self.epsilons)]:
            return any_legal(log_probabilities, rng)
        return int(rng.choice(np.flatnonzero(log_probabilities == log_probabilities.max())))


@dataclass(frozen=True)
class PrioritisingActor(GreedyActor):
    """Also computes each step's error as its priority, so that new steps do not all enter the replay at the top."""

    def prepared(self, trajectory: Trajectory) -> Trajectory:
        steps, policy = transitions_of(trajectory, self.config), self.policy
        expected = _chosen(q_values(policy, steps.observations, steps.masks), steps.actions)
        return replace(trajectory, priorities=np.abs(targets_of(steps, policy, policy) - expected))
