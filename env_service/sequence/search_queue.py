"""Searches take turns, first come first served. More at once than there are workers would only take more memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from env_service.limits import ServerLimits
from env_service.server.metrics import SEARCHES
from passopt.errors import LimitError
from passopt.supervision import POLL_SECONDS, check_wanted


class SearchQueue:
    def __init__(self, at_once: int, limits: ServerLimits) -> None:
        self._at_once, self._limits, self._changed = at_once, limits, threading.Condition()
        self._sizes: dict[object, int] = {}  # of the requests, in their order. The first few are running

    def _admit(self, ticket: object, size: int) -> None:
        limits = self._limits
        with self._changed:
            if len(self._sizes) >= limits.searches:
                raise LimitError(f"{limits.searches} searches are running or waiting, which is the limit: try later")
            if sum(self._sizes.values()) + size > limits.queued_megabytes << 20:
                raise LimitError(f"queued requests would pass the limit of {limits.queued_megabytes} MiB: try later")
            self._sizes[ticket] = size

    @contextmanager
    def turn(self, size: int) -> Iterator[None]:
        self._admit(ticket := object(), size)
        try:
            with SEARCHES.labels("waiting").track_inprogress(), self._changed:
                while list(self._sizes).index(ticket) >= self._at_once:
                    self._changed.wait(POLL_SECONDS)
                    check_wanted()
            with SEARCHES.labels("running").track_inprogress():
                yield
        finally:
            with self._changed:
                del self._sizes[ticket]
                self._changed.notify_all()
