"""One environment server over gRPC, which is checked against the run and taken back when it has been lost."""

import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from env_service.client import Client, Description, StatusError
from env_service.limits import ServerLimits
from env_service.local_server import local_server
from passopt.errors import PassoptError, ServerError
from passopt.policy.advice import ADVISOR_FEATURES
from passopt.policy.network import Policy
from ppo.console import GOOD, TROUBLE, say
from ppo.servers.pool import Result, ServerLost, width_of_this_machine

_HEARTBEAT_SECONDS = 2.0
_RETRY_SECONDS = 0.25
_JOIN_SECONDS = 5.0
_MOST_JOBS = ServerLimits.calls - 1  # a server refuses more calls, and one is the watcher's
_BUSY = "RESOURCE_EXHAUSTED"
# A server that is killed in mid-reply can show as any of these. NOT_FOUND: it has started again since the reset.
_TRANSIENT = ("UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED", "UNKNOWN", "INTERNAL", "ABORTED", "NOT_FOUND", _BUSY)


class Endpoint:
    """A pool member whose watcher thread calls `connect` again when the server is lost.

    The server must have the objective, actions and features of `policy`, at first and on each return.
    """

    def __init__(self, name: str, connect: Callable[[], AbstractContextManager[Client]], policy: Policy) -> None:
        self.name, self._connect, self._policy = name, connect, policy
        self.width, self.dropped = width_of_this_machine(), False
        self.trouble: str | None = None
        self._connection, self._suspect, self._closing = ExitStack(), threading.Event(), threading.Event()
        self._room = threading.Semaphore(_MOST_JOBS)
        self._watcher = threading.Thread(target=self._watch, name="watcher", daemon=True)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._client = stack.enter_context(self._connect())
            self._check()
            self._connection = stack.pop_all()
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._suspect.set()
        self._client.close()
        self._watcher.join(_JOIN_SECONDS)

    def run(self, job: Callable[..., Result], arguments: Sequence[object]) -> Result:
        try:
            with self._room:
                return job(self._client, *arguments)
        except StatusError as error:
            if error.status not in _TRANSIENT:
                raise
            self.trouble = self.trouble or str(error)
            self._suspect.set()
            raise ServerLost(str(error)) from error

    def _check(self) -> None:
        served = self.description = self._client.describe()
        check_objective(self.name, self._policy.objective, served)
        if served.action_names != self._policy.action_names:
            raise ServerError(
                f"{self.name} has other actions than this run: start every server with the same --policy as the run's"
            )
        if served.feature_names != ADVISOR_FEATURES.get(self._policy.objective, self._policy.features):
            raise ServerError(f"{self.name} (passopt {served.version[:40]!r}) has other features")

    def _watch(self) -> None:
        with self._connection:
            while not self._closing.is_set():
                if self._suspect.wait(_HEARTBEAT_SECONDS) and self._closing.wait(_RETRY_SECONDS):
                    return
                self._suspect.clear()
                try:
                    self._check()
                    self.trouble = None
                except PassoptError as error:
                    if not (isinstance(error, StatusError) and error.status == _BUSY):
                        self._recover(error)

    def _recover(self, error: PassoptError) -> None:
        self.trouble, told = str(error), None
        if not self._closing.is_set():
            say(f"lost {self.name}, and its episodes will be played again: {error}", TROUBLE)
        self._connection.close()  # which also ends the calls that wait on a machine that has vanished
        while not self._closing.wait(_RETRY_SECONDS):
            try:
                self._client = self._connection.enter_context(self._connect())
                self._check()
            except PassoptError as refusal:
                self._connection.close()
                self.trouble = str(refusal)
                if self.trouble != told and not isinstance(refusal, StatusError):
                    say(f"cannot take {self.name} back: {(told := self.trouble)}", TROUBLE)
                self._closing.wait(_HEARTBEAT_SECONDS - _RETRY_SECONDS)
            else:
                self.trouble = None
                return say(f"{self.name} is back", GOOD)


def check_objective(name: str, objective: str, served: Description) -> None:
    if served.objective != objective:
        raise ServerError(
            f"{name} measures {served.objective[:40]!r}, and this run is for {objective}: "
            "give `serve` and `train` the same --objective or --advisor"
        )


def own_server(name: str, policy: Policy, **options: Any) -> Endpoint:
    """Return an endpoint that starts, and restarts, a server here. `options` are those of `local_server`."""

    @contextmanager
    def started() -> Iterator[Client]:
        with ExitStack() as stack:
            with tempfile.TemporaryDirectory(prefix="passopt-") as folder:
                if policy.is_advisor:
                    server = local_server(advisor=policy.objective, **options)
                else:
                    policy.save(Path(folder))
                    server = local_server(
                        policy=folder, objective=policy.objective, unchecked_passes=policy.unchecked, **options
                    )
                address = stack.enter_context(server)
            yield stack.enter_context(Client(address))

    return Endpoint(name, started, policy)
