"""From trajectories to the samples of a gradient: rewards, returns, advantages and minibatches, all in NumPy."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from passopt.policy.network import REWARD_SCALE, Floats, Policy
from ppo.config import Config
from ppo.rollout.runner import Trajectory

Columns = TypeVar("Columns", bound=NamedTuple)


def learning_rewards(rewards: Floats, gain_limit: float) -> Floats:
    """One episode's rewards in percent, without the heavy tail.

    The running total is clipped, not each reward: else a great loss and its undoing would add up to a profit.
    """
    gains = np.clip(np.cumsum(rewards), -gain_limit, gain_limit)
    return (REWARD_SCALE * np.diff(gains, prepend=0)).astype(np.float32)


def generalised_advantages(rewards: Floats, values: Floats, terminated: bool, gamma: float, lam: float) -> Floats:
    """`values` has one more item than `rewards`: the last state's, which counts only if the episode was cut short."""
    following = values[1:].copy()
    if terminated:
        following[-1] = 0
    advantages = (rewards + gamma * following - values[:-1]).astype(np.float32)
    for step in reversed(range(len(rewards) - 1)):
        advantages[step] += gamma * lam * advantages[step + 1]
    return advantages


def n_step_sums(rewards: Floats, terminated: bool, gamma: float, n: int) -> tuple[Floats, NDArray[np.intp], Floats]:
    """From each step: the discounted sum of up to `n` rewards, the state after them, and the discount of its value."""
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
    """Indices of the samples left when that share, those that surprised the critic least, is dropped."""
    return np.sort(np.argsort(np.abs(advantages), kind="stable")[int(drop_share * len(advantages)) :])


def annealed(steps: int, total: int) -> float:
    """From 1 at the start of a run to 0 at its end."""
    return max(0.0, 1 - steps / total)


def explained_variance(values: Floats, returns: Floats) -> float:
    """1 for a perfect critic, 0 for one no better than a constant."""
    variance = float(returns.var())
    return 1 - float((returns - values).var()) / variance if variance else 0.0


class Samples(NamedTuple):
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
    """What is learned from, in percent."""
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


def n_step_samples(episode: Trajectory, policy: Policy, config: Config) -> Samples:
    values = policy.value(episode.observations)
    returns = n_step_returns(rewards_of(episode, config), values, episode.terminated, config.gamma, config.return_steps)
    return samples_of(episode, policy, returns - values[:-1], returns)


def minibatches(samples: Samples, kept: NDArray[np.intp], config: Config, rng: np.random.Generator) -> list[Samples]:
    """The `kept` samples, shuffled. An LSTM needs whole trajectories, so there the others stay, with no weight."""
    count = math.ceil(len(kept) / config.minibatch_size)
    if not config.lstm_units:
        return [rows(samples, indices) for indices in np.array_split(rng.permutation(kept), count)]
    everything = np.arange(len(samples.times))
    samples = samples._replace(weights=samples.weights * np.isin(everything, kept))
    episodes = np.split(everything, np.flatnonzero(samples.times == 0)[1:])
    groups = np.array_split(rng.permutation(len(episodes)), min(count, len(episodes)))
    return [rows(samples, np.concatenate([episodes[index] for index in group])) for group in groups]
