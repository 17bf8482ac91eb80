"""Gain on the development split. Every policy, and the random control, gets the same episodes and tries."""

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import TypeVar

import numpy as np

from env_service.client import Client
from passopt.policy.network import Floats, Policy, Scores
from ppo.config import Config
from ppo.rollout.runner import EnvironmentRunner, EpisodeGain, open_ended
from ppo.servers.pool import ServerPool

Result = TypeVar("Result")


def _likeliest(log_probabilities: Floats) -> int:
    return int(np.argmax(log_probabilities))


def _any(rng: np.random.Generator, log_probabilities: Floats) -> int:
    return int(rng.choice(np.flatnonzero(np.isfinite(log_probabilities))))


def _indifferent(game: EnvironmentRunner) -> Scores:
    zeros = np.zeros((len(game.states), len(game.states[0].mask)), np.float32)
    return Scores(zeros, zeros[:, :1], game.memory)


def size_gain(outcomes: Sequence[EpisodeGain]) -> float:
    """By total bytes."""
    baseline = sum(outcome.baseline_cost for outcome in outcomes)
    return sum(round(outcome.gain * outcome.baseline_cost) for outcome in outcomes) / max(1, baseline)


def speedup_of(gain: float) -> float:
    return 1 / (1 - gain)


def speed_gain(outcomes: Sequence[EpisodeGain]) -> float:
    """1 - 1 / the geometric mean of the speed-ups."""
    return 1 - statistics.geometric_mean(1 - outcome.gain for outcome in outcomes)


def _identity(client: Client, draw: int, whole_program: bool, length: int) -> tuple[str, ...]:
    opened = open_ended(client, draw, "development", length, whole_program)
    client.close_episode(opened.episode_id)
    return opened.program, opened.target, opened.functions[0].name


def _search(client: Client, draw: int, whole_program: bool, policy: Policy | None, config: Config) -> EpisodeGain:
    opened = open_ended(client, draw, "development", config.episode_length, whole_program)
    best, at_random = 0.0, partial(_any, np.random.default_rng((config.seed, draw)))
    with closing(EnvironmentRunner(client, opened, config.episode_length, policy.lstm_units if policy else 0)) as game:
        while not game.over:
            if policy:
                game.choose(policy.scores(game.observations, game.memory), _likeliest)
            else:
                game.choose(_indifferent(game), at_random)
            game.step()
            best = max(best, game.gain)
    return EpisodeGain(best, game.baseline_cost)


class Evaluation:
    """For speed an episode is a whole program, and for size one function."""

    def __init__(self, pool: ServerPool, config: Config, workers: int, objective: str = "size") -> None:
        self._pool, self._config, self._workers, self.objective = pool, config, workers, objective
        self._for_speed = objective == "speed"
        draws = range(config.evaluation_functions)
        self._draws = sorted(dict(zip(self._map(_identity, draws, config.episode_length), draws, strict=True)).values())

    @property
    def functions(self) -> int:
        """One that is drawn twice counts once, so a small corpus has fewer than were asked for."""
        return len(self._draws)

    def gain(self, policy: Policy | None) -> float:
        """Of each episode's best try, or else its baseline. None is the random control."""
        outcomes = self._map(_search, self._draws, policy, self._config)
        return speed_gain(outcomes) if self._for_speed else size_gain(outcomes)

    def _map(self, job: Callable[..., Result], draws: Sequence[int], *arguments: object) -> list[Result]:
        threads = ThreadPoolExecutor(self._workers)
        try:
            run = self._pool.run
            return list(threads.map(lambda draw: run(job, draw, self._for_speed, *arguments, prefer=draw), draws))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
