"""From trajectories to the samples of a gradient: rewards, returns, advantages and minibatches, all in NumPy."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from passopt.policy.network import REWARD_SCALE, Floats, Policy
from ppo.config import Config
from ppo.rollout.actor import Trajectory

Columns = TypeVar("Columns", bound=NamedTuple)


def learning_rewards(rewards: Floats, gain_limit: float) -> Floats:
    """Return one episode's rewards in percent, without the heavy tail.

    The running total is clipped, not each reward: else a great loss and its undoing would add up to a profit.
    """
    gains = np.clip(np.cumsum(rewards), -gain_limit, gain_limit)
    return (REWARD_SCALE * np.diff(gains, prepend=0)).astype(np.float32)


def generalised_advantages(
    rewards: Floats, values: Floats, terminated: bool, gamma: float, lam: float, ratios: Floats | float = 1.0
) -> Floats:
    """Return GAE's advantages. `values` ends with the last state's, which counts only if the episode was cut short.

    `ratios` are each action's probability now over that when it was drawn. With those and a `lam` of 1, this is
    V-trace with both of its ceilings at 1, whose advantage is then the critic's target less the value.
    """
    following, traces = values[1:].copy(), np.broadcast_to(np.minimum(ratios, 1), rewards.shape).astype(np.float32)
    if terminated:
        following[-1] = 0
    advantages = (traces * (rewards + gamma * following - values[:-1])).astype(np.float32)
    for step in reversed(range(len(rewards) - 1)):
        advantages[step] += traces[step] * gamma * lam * advantages[step + 1]
    return advantages


def n_step_sums(rewards: Floats, terminated: bool, gamma: float, n: int) -> tuple[Floats, NDArray[np.intp], Floats]:
    """Return each step's discounted sum of up to `n` rewards, the state after them, and that state's discount."""
    starts = np.arange(len(rewards))
    ends = np.minimum(starts + n, len(rewards))
    sums = [rewards[start:end] @ gamma ** np.arange(end - start) for start, end in zip(starts, ends, strict=True)]
    discounts = np.where(terminated & (ends == len(rewards)), 0, gamma ** (ends - starts))
    return np.array(sums, np.float32), ends, discounts.astype(np.float32)


def n_step_returns(rewards: Floats, values: Floats, terminated: bool, gamma: float, n: int) -> Floats:
    sums, ends, discounts = n_step_sums(rewards, terminated, gamma, n)
    return sums + discounts * values[ends]


def standardised(values: Floats) -> Floats:
    return np.asarray((values - values.mean()) / (values.std() + 1e-6), np.float32)


def most_informative(advantages: Floats, drop_share: float) -> NDArray[np.intp]:
    """Return the indices that are left when that share of samples, those with the least advantage, is dropped."""
    return np.sort(np.argsort(np.abs(advantages), kind="stable")[int(drop_share * len(advantages)) :])


def explained_variance(values: Floats, returns: Floats) -> float:
    """Return 1 for a perfect critic, and 0 for one that is no better than a constant."""
    variance = float(returns.var())
    return 1 - float((returns - values).var()) / variance if variance else 0.0


class Samples(NamedTuple):
    """The columns that an actor-critic learner takes a gradient on, with a row for each step."""

    observations: Floats  # normalised
    times: NDArray[np.int32]  # each step's place in its trajectory, for the LSTM
    masks: NDArray[np.bool_]
    actions: NDArray[np.int32]
    repeats: NDArray[np.int32]
    log_probabilities: Floats
    weights: Floats  # below 1 where the action was drawn for another function, which liked it better
    advantages: Floats
    returns: Floats


def joined(parts: Iterable[Columns]) -> Columns:
    first, *rest = parts
    return first._make(np.concatenate(column) for column in zip(first, *rest, strict=True))


def rows(columns: Columns, indices: NDArray[np.intp]) -> Columns:
    return columns._make(column[indices] for column in columns)


def rewards_of(episode: Trajectory, config: Config) -> Floats:
    """Return the rewards that are learned from, in percent and with any curiosity bonus."""
    return np.asarray(learning_rewards(episode.rewards, config.gain_limit) + episode.bonuses, np.float32)


def samples_of(episode: Trajectory, policy: Policy, advantages: Floats, returns: Floats) -> Samples:
    return Samples(
        observations=policy.normalise(episode.observations[:-1]),
        times=np.arange(episode.steps, dtype=np.int32),
        masks=episode.masks,
        actions=episode.actions,
        repeats=np.full(episode.steps, episode.repeats, np.int32),
        log_probabilities=episode.log_probabilities,
        weights=np.full(episode.steps, np.minimum(episode.importances, 1), np.float32),
        advantages=advantages,
        returns=returns,
    )


def gae_samples(
    episode: Trajectory, policy: Policy, config: Config, lam: float, ratios: Floats | float = 1.0
) -> Samples:
    values, rewards = policy.value(episode.observations), rewards_of(episode, config)
    advantages = generalised_advantages(rewards, values, episode.terminated, config.gamma, lam, ratios)
    return samples_of(episode, policy, advantages, advantages + values[:-1])


def n_step_samples(episode: Trajectory, policy: Policy, config: Config) -> Samples:
    values = policy.value(episode.observations)
    returns = n_step_returns(rewards_of(episode, config), values, episode.terminated, config.gamma, config.return_steps)
    return samples_of(episode, policy, returns - values[:-1], returns)


def minibatches(samples: Samples, kept: NDArray[np.intp], config: Config, rng: np.random.Generator) -> list[Samples]:
    """Shuffle the `kept` samples into minibatches. An LSTM needs whole trajectories, so others stay, at weight 0."""
    count = math.ceil(len(kept) / config.minibatch_size)
    if not config.lstm_units:
        return [rows(samples, indices) for indices in np.array_split(rng.permutation(kept), count)]
    everything = np.arange(len(samples.times))
    samples = samples._replace(weights=samples.weights * np.isin(everything, kept))
    episodes = np.split(everything, np.flatnonzero(samples.times == 0)[1:])
    groups = np.array_split(rng.permutation(len(episodes)), min(count, len(episodes)))
    return [rows(samples, np.concatenate([episodes[index] for index in group])) for group in groups]
