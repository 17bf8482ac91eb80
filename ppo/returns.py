"""Rewards, advantages and the choice of samples: pure functions on NumPy arrays."""

import numpy as np
from numpy.typing import NDArray

from passopt.policy.network import REWARD_SCALE, Floats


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
