"""Rollout threads. They meet the learner only at the queue and at the published actor."""

import math
import queue
import threading
import time
from contextlib import suppress
from typing import Self

import numpy as np

from env_service.client import Client
from ppo.config import Config
from ppo.rollout.actor import Actor, Rollout
from ppo.servers.pool import PoolMember, ServerPool

_POLL_SECONDS = 0.1
_JOIN_SECONDS = 2.0


def play(client: Client, actor: Actor, length: int, seed: int, worker: int = 0) -> Rollout:
    """Play one rollout. This is the job that a worker gives to the server pool, and that Ray may run elsewhere."""
    return actor.play(client, length, np.random.default_rng(seed), worker)


class RolloutWorkers:
    """Threads that play exactly the steps that are left of the run. Assign to `actor` to publish new weights."""

    def __init__(self, pool: ServerPool, actor: Actor, config: Config, workers: int, done: int) -> None:
        self.actor, self._pool, self._config, self._workers, self._done = actor, pool, config, workers, done
        self._claimed, self._allowed = done, done if actor.synchronous else config.steps
        # One batch at most waits, so no sample is much older than the policy that learns from it.
        waiting = math.ceil(config.batch_size / config.episode_length)
        self._queue = queue.Queue[tuple[Rollout, PoolMember] | BaseException](waiting)
        self._claims, self._stopping = threading.Condition(), threading.Event()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        self._start_threads()
        return self

    def __exit__(self, *_: object) -> None:
        with self._claims:
            self._stopping.set()
            self._claims.notify_all()
        deadline = time.monotonic() + _JOIN_SECONDS  # a thread in a long compile ends when its client is closed
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def allow(self, total: int) -> None:
        """Let a synchronous actor's workers go on until the run has `total` steps."""
        with self._claims:
            self._allowed = min(total, self._config.steps)
            self._claims.notify_all()

    def take(self) -> Rollout:
        """Return the next rollout from a server that is still trusted. If a thread has died, raise its error."""
        while True:
            self._start_threads()
            with suppress(queue.Empty):  # a signal that lands on another thread wakes no wait
                item = self._queue.get(timeout=_POLL_SECONDS)
                if isinstance(item, BaseException):
                    raise item
                rollout, source = item
                if not source.dropped:
                    return rollout
                self._give_back(rollout.steps)

    def _start_threads(self) -> None:
        """Start the threads that are missing. Unless the user has set their number, a node that joins brings more."""
        wanted = self._workers if self._config.workers else max(self._workers, self._pool.joined_width)
        for index in range(len(self._threads), wanted):
            thread = threading.Thread(target=self._work, args=(index,), name=f"rollout-{index}", daemon=True)
            self._threads.append(thread)
            thread.start()

    def _work(self, index: int) -> None:
        rng = np.random.default_rng((self._config.seed, self._done, index))
        try:
            while length := self._claim():
                rollout, source = self._pool.deliver(play, self.actor, length, int(rng.integers(2**63)), index)
                self._give_back(length - rollout.steps)
                self._put((rollout, source))
        except BaseException as error:
            self._put(error)

    def _claim(self) -> int:
        """Wait for steps to be allowed or given back, and return how many to play: 0 when the run stops."""
        with self._claims:
            self._claims.wait_for(lambda: self._stopping.is_set() or self._claimed < self._allowed)
            length = 0 if self._stopping.is_set() else min(self.actor.span, self._allowed - self._claimed)
            self._claimed += length
            return length

    def _give_back(self, steps: int) -> None:
        if steps:
            with self._claims:
                self._claimed -= steps
                self._claims.notify_all()

    def _put(self, item: tuple[Rollout, PoolMember] | BaseException) -> None:
        while not self._stopping.is_set():
            with suppress(queue.Full):
                return self._queue.put(item, timeout=_POLL_SECONDS)
