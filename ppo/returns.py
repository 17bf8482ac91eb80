"""Rewards, advantages and the choice of samples: pure functions on NumPy arrays."""

import numpy as np
from numpy.typing import NDArray

from passopt.policy import REWARD_SCALE, Floats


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


def standardised(values: Floats) -> Floats:
    return np.asarray((values - values.mean()) / (values.std() + 1e-6), np.float32)


def most_informative(advantages: Floats, drop_share: float) -> NDArray[np.intp]:
    """Indices of the samples left when that share, those that surprised the critic least, is dropped."""
    return np.sort(np.argsort(np.abs(advantages), kind="stable")[int(drop_share * len(advantages)) :])


def explained_variance(values: Floats, returns: Floats) -> float:
    """1 for a perfect critic, 0 for one no better than a constant."""
    variance = float(returns.var())
    return 1 - float((returns - values).var()) / variance if variance else 0.0
