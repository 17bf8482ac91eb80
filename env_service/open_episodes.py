"""The episodes that clients hold: a bounded number, each for as long as it is in use."""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from env_service.limits import ServerLimits
from env_service.server.metrics import OPEN_EPISODES
from env_service.server.statuses import UnknownEpisode
from passopt.errors import LimitError

Held = TypeVar("Held")


@dataclass
class _Slot(Generic[Held]):
    held: Held
    used: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)


class OpenEpisodes(Generic[Held]):
    def __init__(self, limits: ServerLimits) -> None:
        self._limits, self._lock = limits, threading.RLock()
        self._slots: OrderedDict[str, _Slot[Held]] = OrderedDict()  # the longest idle first
        OPEN_EPISODES.set_function(self.__len__)

    def __len__(self) -> int:
        with self._lock:
            self._expire()
            return len(self._slots)

    def _expire(self) -> None:
        horizon = time.monotonic() - self._limits.idle_seconds
        while self._slots:
            episode_id, slot = next(iter(self._slots.items()))
            if slot.used > horizon:
                return
            if slot.lock.locked():  # a long step is not idleness
                self._touch(episode_id)
            else:
                del self._slots[episode_id]

    def _touch(self, episode_id: str) -> _Slot[Held] | None:
        if slot := self._slots.get(episode_id):
            slot.used = time.monotonic()
            self._slots.move_to_end(episode_id)
        return slot

    def check_room(self) -> None:
        with self._lock:
            self._expire()
            if len(self._slots) >= self._limits.episodes:
                raise LimitError(f"{self._limits.episodes} episodes are open, which is the limit: close some")

    def open(self, held: Held) -> str:
        episode_id = secrets.token_hex(16)  # so that no client can guess another's
        with self._lock:
            self.check_room()
            self._slots[episode_id] = _Slot(held)
        return episode_id

    def close(self, episode_id: str) -> None:
        with self._lock:
            self._slots.pop(episode_id, None)

    @contextmanager
    def use(self, episode_id: str) -> Iterator[Held]:
        """Calls on one episode take turns."""
        with self._lock:
            self._expire()
            slot = self._touch(episode_id)
        if slot:
            with slot.lock:
                if episode_id in self._slots:  # the call before may have ended it
                    yield slot.held
                    with self._lock:
                        self._touch(episode_id)
                    return
        raise UnknownEpisode(f"the episode {episode_id[:40]!r} is not open: it has ended, was closed or has expired")
