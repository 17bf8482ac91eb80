"""Trajectories as the columns that an actor-critic learner takes a gradient on."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from passopt.policy.network import Floats, Policy
from ppo.config import Config
from ppo.returns import learning_rewards, n_step_returns
from ppo.trajectory import Trajectory

Columns = TypeVar("Columns", bound=NamedTuple)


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
