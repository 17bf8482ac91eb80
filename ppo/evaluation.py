"""Gain on the development split. Every policy, and the random control, gets the same functions and tries."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from env_service.client import Client, ResetResult
from passopt.policy import Policy
from ppo.config import Config
from ppo.rollouts import without_stop
from ppo.servers import OPEN_ENDED

Result = TypeVar("Result")


class Evaluation:
    def __init__(self, clients: Sequence[Client], config: Config, workers: int) -> None:
        self._clients, self._config, self._workers = clients, config, workers
        draws = range(config.evaluation_functions)
        self._draws = sorted(dict(zip(self._map(self._identity, draws), draws, strict=True)).values())

    @property
    def functions(self) -> int:
        """One that is drawn twice counts once, so a small corpus has fewer than were asked for."""
        return len(self._draws)

    def gain(self, policy: Policy | None) -> float:
        """By total bytes, of each function's smallest try or else its baseline. None is the random control."""
        sizes = self._map(lambda draw: self._search(draw, policy), self._draws)
        baseline = sum(before for before, _ in sizes)
        return (baseline - sum(after for _, after in sizes)) / max(1, baseline)

    def _map(self, job: Callable[[int], Result], draws: Sequence[int]) -> list[Result]:
        threads = ThreadPoolExecutor(self._workers)
        try:
            return list(threads.map(job, draws))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _open(self, draw: int) -> tuple[Client, ResetResult]:
        client = self._clients[draw % len(self._clients)]
        return client, client.reset(draw, "development", OPEN_ENDED)

    def _identity(self, draw: int) -> tuple[str, ...]:
        client, opened = self._open(draw)
        client.close_episode(opened.episode_id)
        return client.address, opened.program, opened.target, opened.functions[0].name

    def _search(self, draw: int, policy: Policy | None) -> tuple[int, int]:
        client, opened = self._open(draw)
        state, rng = opened.functions[0], np.random.default_rng((self._config.seed, draw))
        smallest = state.baseline_cost
        for _ in range(self._config.episode_length):
            mask = without_stop(state.mask)
            if policy:
                action = np.argmax(policy.log_probabilities(state.observation, mask))
            else:
                action = rng.choice(np.flatnonzero(mask))
            step = client.step(opened.episode_id, int(action))
            state = step.functions[0]
            smallest = min(smallest, state.cost)
            if step.terminated:
                break
        client.close_episode(opened.episode_id)
        return state.baseline_cost, smallest
