"""The servers of a run as one: each job goes to the least busy, and is done again if its server is lost."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol, Self, TypeVar

from env_service.client import Client
from passopt.errors import ServerError

Result = TypeVar("Result")

DEFAULT_WAIT_SECONDS = 300.0
JOBS_FOR_A_CORE = 2  # so that one compiles while the other's action is chosen
_POLL_SECONDS = 0.1
_LEAST_TRIES = 10
_SMOOTHING = 0.1


class ServerLost(ServerError):
    """A server was lost during a job, which may succeed on another server, or on this one later."""


class PoolMember(Protocol):
    """One server, as a pool sees it."""

    @property
    def width(self) -> int:
        """The number of jobs at once that should keep it busy."""

    @property
    def trouble(self) -> str | None:
        """The reason why it takes no job now, or None if it does."""

    @property
    def dropped(self) -> bool:
        """Whether it is out for good, so that its results are not to be used."""

    def run(self, job: Callable[..., Result], arguments: Sequence[object]) -> Result: ...


def width_of_this_machine() -> int:
    return JOBS_FOR_A_CORE * len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class _GivenClient:
    client: Client
    width: int
    trouble: None = None
    dropped: bool = False

    def run(self, job: Callable[..., Result], arguments: Sequence[object]) -> Result:
        return job(self.client, *arguments)


@dataclass
class _MemberLoad:
    member: PoolMember
    starts: list[float] = field(default_factory=list)  # of the jobs that it has now
    seconds: float = 0.0  # of a job, lately
    turn: int = 0

    @property
    def rank(self) -> tuple[float, int]:
        """The seconds of work ahead. An idle server comes first, so one that was slow for a while is tried again."""
        oldest = time.monotonic() - self.starts[0] if self.starts else 0.0
        return len(self.starts) * max(self.seconds, oldest), self.turn


class ServerPool:
    """Shares out jobs from any thread. A job is a function of a `Client` that opens and closes its own episodes."""

    def __init__(self, members: Iterable[PoolMember] = (), wait_seconds: float = DEFAULT_WAIT_SECONDS) -> None:
        self._loads, self._wait_seconds = [_MemberLoad(member) for member in members], wait_seconds
        self._lock, self._turns, self._closed = threading.Lock(), count(1), False
        self.joined_width = 0  # of the members that were added

    @classmethod
    def of(cls, clients: Iterable[Client]) -> Self:
        """Make a pool of clients that the caller looks after. Their errors are the jobs' errors."""
        return cls(_GivenClient(client, width_of_this_machine()) for client in clients)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True

    def add(self, member: PoolMember) -> None:
        with self._lock:
            self._loads.append(_MemberLoad(member))
            self.joined_width += member.width

    @property
    def members(self) -> list[PoolMember]:
        return [load.member for load in self._loads]

    @property
    def width(self) -> int:
        """The number of threads that keeps every server busy."""
        return sum(load.member.width for load in self._loads)

    def run(self, job: Callable[..., Result], *arguments: Any, prefer: int | None = None) -> Result:
        """Return `job(client, *arguments)`. Jobs with equal `prefer` share a live server, as corpora may differ."""
        return self.deliver(job, *arguments, prefer=prefer)[0]

    def deliver(
        self, job: Callable[..., Result], *arguments: Any, prefer: int | None = None
    ) -> tuple[Result, PoolMember]:
        """Do as `run` does, and also return the member that did the job."""
        losses: list[float] = []
        while True:
            load, started = self._take(prefer)
            try:
                result = load.member.run(job, arguments)
                seconds = time.monotonic() - started
                load.seconds += (seconds - load.seconds) * (_SMOOTHING if load.seconds else 1)
                if not load.member.dropped:
                    return result, load.member
            except ServerLost as loss:
                losses.append(time.monotonic())
                if len(losses) >= _LEAST_TRIES and losses[-1] - losses[0] > self._wait_seconds:
                    raise ServerError(f"an episode was lost {len(losses)} times: {loss}") from loss
            finally:
                with self._lock:
                    load.starts.remove(started)

    def _take(self, prefer: int | None) -> tuple[_MemberLoad, float]:
        deadline = time.monotonic() + self._wait_seconds
        while not self._closed:
            with self._lock:
                if live := [load for load in self._loads if not load.member.trouble]:
                    load = min(live, key=lambda load: load.rank) if prefer is None else self._preferred(live, prefer)
                    load.turn = next(self._turns)
                    load.starts.append(time.monotonic())
                    return load, load.starts[-1]
            troubles = "; ".join(list(dict.fromkeys(str(load.member.trouble) for load in self._loads))[:3])
            if all(load.member.dropped for load in self._loads):
                raise ServerError(f"no server is left: {troubles}")
            if time.monotonic() > deadline:
                raise ServerError(f"no server is left after {self._wait_seconds:g} s of waiting: {troubles}")
            time.sleep(_POLL_SECONDS)
        raise ServerError("the run has closed its servers")

    def _preferred(self, live: Sequence[_MemberLoad], number: int) -> _MemberLoad:
        usual = self._loads[number % len(self._loads)]
        return live[number % len(live)] if usual.member.trouble else usual
