"""Gain on the development split. Every policy, and the random control, gets the same episodes and tries."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

from env_service.client import Client
from passopt.policy.network import Policy, Scores
from ppo.checkpoint import RunProgress
from ppo.config import Config
from ppo.rollout.actor import EnvironmentRunner, EpisodeGain, Rollout, any_legal, open_ended
from ppo.servers.pool import Result, ServerPool


def speedup_of(gain: float) -> float:
    return 1 / (1 - gain)


def _identity(client: Client, draw: int, whole_program: bool, length: int) -> tuple[str, ...]:
    opened = open_ended(client, draw, "development", length, whole_program)
    client.close_episode(opened.episode_id)
    return opened.program, opened.target, opened.functions[0].name


def _search(client: Client, draw: int, whole_program: bool, policy: Policy | None, config: Config) -> EpisodeGain:
    opened = open_ended(client, draw, "development", config.episode_length, whole_program)
    best, rng = 0.0, np.random.default_rng((config.seed, draw))
    with closing(EnvironmentRunner(client, opened, config.episode_length, policy)) as runner:
        zeros = np.zeros((len(runner.states), len(runner.states[0].mask)), np.float32)
        while not runner.over:
            if policy:
                runner.choose(policy.scores(runner.observations, runner.memory), lambda scores: int(np.argmax(scores)))
            else:
                runner.choose(Scores(zeros, zeros[:, :1], runner.memory), partial(any_legal, rng=rng))
            runner.step()
            best = max(best, runner.gain)
    return EpisodeGain(best, runner.baseline_cost)


class Evaluation:
    """Measures policies on fixed development episodes. An episode is one function, or for speed a whole program."""

    def __init__(self, pool: ServerPool, config: Config, workers: int, objective: str = "size") -> None:
        self._pool, self._config, self._workers, self.objective = pool, config, workers, objective
        self._for_speed = objective == "speed"
        draws = range(config.evaluation_functions)
        self._draws = sorted(dict(zip(self._map(_identity, draws, config.episode_length), draws, strict=True)).values())

    @property
    def functions(self) -> int:
        """The number of distinct episodes, which a small corpus makes fewer than were asked for."""
        return len(self._draws)

    def gain(self, policy: Policy | None) -> float:
        """Return the gain of each episode's best try, or else its baseline, over all. None is the random control."""
        outcomes = self._map(_search, self._draws, policy, self._config)
        return RunProgress().with_rollout(Rollout(0, outcomes=tuple(outcomes))).overall_gain(self.objective)

    def _map(self, job: Callable[..., Result], draws: Sequence[int], *arguments: object) -> list[Result]:
        threads = ThreadPoolExecutor(self._workers)
        try:
            run = self._pool.run
            return list(threads.map(lambda draw: run(job, draw, self._for_speed, *arguments, prefer=draw), draws))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
