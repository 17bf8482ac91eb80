"""Rollout threads. They meet the updater only at the queue and at the published actor."""

import math
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import numpy as np

from env_service.client import Client
from ppo.actor import Actor
from ppo.config import Config
from ppo.trajectory import Rollout

_POLL_SECONDS = 0.1
_JOIN_SECONDS = 2.0


class Rollouts:
    """Episodes whose steps add up to exactly what is left of the run. Assign to `actor` to publish new weights."""

    def __init__(self, clients: Sequence[Client], actor: Actor, config: Config, workers: int, done: int) -> None:
        self.actor = actor
        self._total, self._claimed = config.steps, done
        self._allowed = done if actor.synchronous else config.steps
        # One batch at most waits, so no sample is much older than the policy that learns from it.
        self._queue = queue.Queue[Rollout | BaseException](math.ceil(config.batch_size / config.episode_length))
        self._claims, self._stopping = threading.Condition(), threading.Event()
        self._threads = [
            threading.Thread(
                target=self._work,
                args=(clients[index % len(clients)], np.random.default_rng((config.seed, done, index)), index),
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

    def allow(self, total: int) -> None:
        """Let a synchronous actor's workers go on until the run has `total` steps."""
        with self._claims:
            self._allowed = min(total, self._total)
            self._claims.notify_all()

    def take(self) -> Rollout:
        """The next episode. If a thread has died, its error is raised here."""
        while True:
            with suppress(queue.Empty):  # a signal that lands on another thread wakes no wait
                item = self._queue.get(timeout=_POLL_SECONDS)
                if isinstance(item, BaseException):
                    raise item
                return item

    def _work(self, client: Client, rng: np.random.Generator, index: int) -> None:
        try:
            while length := self._claim():
                rollout = self.actor.play(client, length, rng, index)
                with self._claims:
                    self._claimed -= length - rollout.steps
                    self._claims.notify_all()
                self._put(rollout)
        except BaseException as error:
            self._put(error)

    def _claim(self) -> int:
        """Waits for steps to be allowed or given back. Gives 0 when the run stops."""
        with self._claims:
            while not self._stopping.is_set():
                if length := min(self.actor.span, max(0, self._allowed - self._claimed)):
                    self._claimed += length
                    return length
                self._claims.wait(_POLL_SECONDS)
            return 0

    def _put(self, item: Rollout | BaseException) -> None:
        while not self._stopping.is_set():
            with suppress(queue.Full):
                return self._queue.put(item, timeout=_POLL_SECONDS)
