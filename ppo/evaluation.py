"""Gain on the development split. Every policy, and the random control, gets the same episodes and tries."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

from env_service.client import Client
from passopt.cache import cache_key
from passopt.policy.network import Policy, Scores
from ppo.checkpoint import RunProgress
from ppo.config import ADVISORS, Config
from ppo.rollout.actor import EnvironmentRunner, EpisodeGain, Rollout, any_legal, open_ended
from ppo.rollout.advice import consult
from ppo.servers.pool import Result, ServerPool


def speedup_of(gain: float) -> float:
    return 1 / (1 - gain)


def shown(gain: float, objective: str) -> str:
    """Return a gain as people read it: an advisor's is a reward, and any other a share."""
    return f"{gain:.3f}" if objective in ADVISORS else f"{gain:.2%}"


def _digest(policy: Policy) -> bytes:
    """Return a digest of all that decides the policy's actions."""
    layers = (*policy.actor, *policy.lstm, *policy.repeater, (policy.mean, policy.deviation))
    return cache_key([array.tobytes() for layer in layers for array in layer])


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


def _consult(client: Client, draw: int, whole_program: bool, policy: Policy | None, config: Config) -> EpisodeGain:
    rng = None if policy else np.random.default_rng((config.seed, draw))
    return consult(client, draw, "development", policy, rng).outcomes[0]


class Evaluation:
    """Measures policies on fixed development episodes: of a function, for speed a program, for an advisor a file."""

    def __init__(self, pool: ServerPool, config: Config, workers: int, objective: str = "size") -> None:
        self._pool, self._config, self._workers, self.objective = pool, config, workers, objective
        self._for_speed = objective == "speed"
        self._gains: dict[bytes | None, float] = {}
        self._play = _consult if objective in ADVISORS else _search
        self._draws = draws = list(range(config.evaluation_functions))
        if objective not in ADVISORS:  # two episodes on one file have other candidates
            identities = self._map(_identity, draws, config.episode_length)
            self._draws = sorted(dict(zip(identities, draws, strict=True)).values())

    @property
    def functions(self) -> int:
        """The number of distinct episodes, which a small corpus makes fewer than were asked for."""
        return len(self._draws)

    def gain(self, policy: Policy | None) -> float:
        """Return the gain of each episode's best try, or else its baseline, over all. None is the random control.

        An advisor's gain is the mean reward of an episode in which it gives its likeliest answers.
        Fresh weights prefer no action, so they are the random control. No policy is measured twice.
        """
        policy = policy if policy and any(part.any() for part in policy.actor[-1]) else None
        if (key := _digest(policy) if policy else None) not in self._gains:
            rollout = Rollout(0, outcomes=tuple(self._map(self._play, self._draws, policy, self._config)))
            self._gains[key] = RunProgress().with_rollout(rollout).overall_gain(self.objective)
        return self._gains[key]

    def _map(self, job: Callable[..., Result], draws: Sequence[int], *arguments: object) -> list[Result]:
        threads = ThreadPoolExecutor(self._workers)
        try:
            run = self._pool.run
            return list(threads.map(lambda draw: run(job, draw, self._for_speed, *arguments, prefer=draw), draws))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
