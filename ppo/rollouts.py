"""Rollout threads. They meet the updater only at the queue and at the published policy."""

import math
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from env_service.client import Client, StatusError
from passopt.actions import STOP
from passopt.policy import Policy
from ppo.config import Config
from ppo.servers import OPEN_ENDED
from ppo.trajectory import FailedEpisode, Trajectory

_POLL_SECONDS = 0.1
_JOIN_SECONDS = 2.0


def without_stop(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Stop only when nothing else is left. The search decides when to stop, and a policy that may learns to at once."""
    legal = mask.copy()
    legal[STOP] = False
    legal[STOP] = not legal.any()
    return legal


def play(client: Client, policy: Policy, length: int, rng: np.random.Generator) -> Trajectory | FailedEpisode:
    """One training episode of 1 to `length` steps, with every action sampled from `policy`."""
    opened = client.reset(int(rng.integers(2**63)), "training", OPEN_ENDED)
    states, masks, actions, chosen, terminated = [opened.functions[0]], [], list[int](), [], False
    while len(actions) < length and not terminated:
        masks.append(without_stop(states[-1].mask))
        log_probabilities = policy.log_probabilities(states[-1].observation, masks[-1])
        actions.append(int(np.argmax(log_probabilities + rng.gumbel(size=len(log_probabilities)))))
        chosen.append(log_probabilities[actions[-1]])
        try:
            step = client.step(opened.episode_id, actions[-1])
        except StatusError as error:
            if error.status == "NOT_FOUND":  # the machine slept, or the server started again
                return FailedEpisode("expired", len(actions))
            raise
        if step.failure:
            client.close_episode(opened.episode_id)
            return FailedEpisode(step.failure, len(actions))
        states.append(step.functions[0])
        terminated = step.terminated
    client.close_episode(opened.episode_id)
    return Trajectory(
        observations=np.stack([state.observation for state in states]),
        masks=np.stack(masks),
        actions=np.array(actions, np.int32),
        log_probabilities=np.array(chosen, np.float32),
        rewards=np.array([state.reward for state in states[1:]], np.float32),
        terminated=terminated,
        baseline_bytes=states[0].baseline_cost,
    )


class Rollouts:
    """Episodes whose steps add up to exactly what is left of the run. Assign to `policy` to publish new weights."""

    def __init__(self, clients: Sequence[Client], policy: Policy, config: Config, workers: int, done: int) -> None:
        self.policy = policy
        self._length, self._unclaimed = config.episode_length, config.steps - done
        # One batch at most waits, so no sample is much older than the policy that learns from it.
        self._queue = queue.Queue[Trajectory | FailedEpisode | BaseException](
            math.ceil(config.batch_size / config.episode_length)
        )
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._threads = [
            threading.Thread(
                target=self._work,
                args=(clients[index % len(clients)], np.random.default_rng((config.seed, done, index))),
                name=f"rollout-{index}",
                daemon=True,
            )
            for index in range(max(workers, len(clients)))
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        deadline = time.monotonic() + _JOIN_SECONDS  # a thread in a long compile ends when its client is closed
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def take(self) -> Trajectory | FailedEpisode:
        """The next episode. If a thread has died, its error is raised here."""
        while True:
            with suppress(queue.Empty):  # a signal that lands on another thread wakes no wait
                item = self._queue.get(timeout=_POLL_SECONDS)
                if isinstance(item, BaseException):
                    raise item
                return item

    def _work(self, client: Client, rng: np.random.Generator) -> None:
        try:
            unused = 0
            while not self._stopping.is_set() and (length := self._claim(unused)):
                episode = play(client, self.policy, length, rng)
                unused = length - episode.steps
                self._put(episode)
        except BaseException as error:
            self._put(error)

    def _claim(self, given_back: int) -> int:
        with self._lock:
            length = min(self._length, self._unclaimed + given_back)
            self._unclaimed += given_back - length
            return length

    def _put(self, item: Trajectory | FailedEpisode | BaseException) -> None:
        while not self._stopping.is_set():
            with suppress(queue.Full):
                return self._queue.put(item, timeout=_POLL_SECONDS)
