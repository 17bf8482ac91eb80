"""Gain on the development split. Every policy, and the random control, gets the same episodes and tries."""

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np

from env_service.client import Client, ResetResult
from passopt.policy import Floats, Policy, Scores
from ppo.config import Config
from ppo.playthrough import OPEN_ENDED, Playthrough
from ppo.trajectory import Outcome

Result = TypeVar("Result")


def _likeliest(log_probabilities: Floats) -> int:
    return int(np.argmax(log_probabilities))


def _any(rng: np.random.Generator, log_probabilities: Floats) -> int:
    return int(rng.choice(np.flatnonzero(np.isfinite(log_probabilities))))


def _indifferent(game: Playthrough) -> Scores:
    zeros = np.zeros((len(game.states), len(game.states[0].mask)), np.float32)
    return Scores(zeros, zeros[:, :1], game.memory)


def size_gain(outcomes: Sequence[Outcome]) -> float:
    """By total bytes."""
    baseline = sum(outcome.baseline_cost for outcome in outcomes)
    return sum(round(outcome.gain * outcome.baseline_cost) for outcome in outcomes) / max(1, baseline)


def speed_gain(outcomes: Sequence[Outcome]) -> float:
    """1 - 1 / the geometric mean of the speed-ups."""
    return 1 - statistics.geometric_mean(1 - outcome.gain for outcome in outcomes)


class Evaluation:
    """For speed an episode is a whole program, and for size one function."""

    def __init__(self, clients: Sequence[Client], config: Config, workers: int, objective: str = "size") -> None:
        self._clients, self._config, self._workers, self._for_speed = clients, config, workers, objective == "speed"
        draws = range(config.evaluation_functions)
        self._draws = sorted(dict(zip(self._map(self._identity, draws), draws, strict=True)).values())

    @property
    def functions(self) -> int:
        """One that is drawn twice counts once, so a small corpus has fewer than were asked for."""
        return len(self._draws)

    def gain(self, policy: Policy | None) -> float:
        """Of each episode's best try, or else its baseline. None is the random control."""
        outcomes = self._map(lambda draw: self._search(draw, policy), self._draws)
        return speed_gain(outcomes) if self._for_speed else size_gain(outcomes)

    def _map(self, job: Callable[[int], Result], draws: Sequence[int]) -> list[Result]:
        threads = ThreadPoolExecutor(self._workers)
        try:
            return list(threads.map(job, draws))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _open(self, draw: int) -> tuple[Client, ResetResult]:
        client = self._clients[draw % len(self._clients)]
        return client, client.reset(draw, "development", OPEN_ENDED, whole_program=self._for_speed)

    def _identity(self, draw: int) -> tuple[str, ...]:
        client, opened = self._open(draw)
        client.close_episode(opened.episode_id)
        return client.address, opened.program, opened.target, opened.functions[0].name

    def _search(self, draw: int, policy: Policy | None) -> Outcome:
        game = Playthrough(*self._open(draw), self._config.episode_length, policy.lstm_units if policy else 0)
        best, at_random = 0.0, partial(_any, np.random.default_rng((self._config.seed, draw)))
        while not game.over:
            if policy:
                game.choose(policy.scores(game.observations, game.memory), _likeliest)
            else:
                game.choose(_indifferent(game), at_random)
            game.step()
            best = max(best, game.gain)
        game.close()
        return Outcome(best, game.baseline_cost)
