"""A server pool on Ray, with a worker for each CPU. Ray places the workers, and starts a lost one again elsewhere."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any, cast

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from passopt.cluster.setups import ToolchainSpec, server_options, unpacked
from passopt.errors import PassoptError, ServerError
from passopt.policy.network import Policy
from ppo.console import GOOD, TROUBLE, say
from ppo.servers.endpoint import own_server
from ppo.servers.pool import JOBS_FOR_A_CORE, Result, ServerLost, ServerPool

_RESTART_SECONDS = 60.0
MAX_RAY_WORKERS = 256  # each takes two threads of the trainer
_POLL_SECONDS = 0.5
_SHARED_ARGUMENTS = 8


@dataclass(frozen=True)
class WorkerConfig:
    """What a Ray worker needs to start its server."""

    policy: Policy  # for its actions
    setup: ToolchainSpec
    corpora: Mapping[str, Any]  # each digest's archive, in Ray's object store


class RayWorker:
    """The Ray actor on one CPU: it has an environment server of its own, and runs jobs against it.

    Errors that users can mend are returned, since Ray would wrap them in a traceback.
    """

    def __init__(self) -> None:
        self._pool: ServerPool | None = None

    def open(self, config: WorkerConfig) -> tuple[str, PassoptError | None]:
        """Start the server, which ends with this process. Return the node's id, and any reason why it cannot serve."""
        node = ray.get_runtime_context().get_node_id()
        try:
            if not self._pool:
                options = server_options(config.setup.toolchain())
                fetched: Callable[[Any], bytes] = ray.get
                corpus = [unpacked(digest, partial(fetched, archive)) for digest, archive in config.corpora.items()]
                server = own_server("a node's server", config.policy, corpus=corpus, jobs=1, **options)
                self._pool = ServerPool([server.__enter__()], _RESTART_SECONDS)
        except PassoptError as error:
            return node, error
        return node, None

    def run(self, job: Callable[..., object], *arguments: object) -> object:
        try:
            return self._pool.run(job, *arguments) if self._pool else ServerError("Ray has started a server again")
        except PassoptError as error:
            return error


@dataclass(frozen=True)
class _Argument:
    identity: int
    value: object = field(compare=False)  # holding it keeps its identity its own


class _RayMember:
    """The trainer's side of one Ray worker, as a member of the pool."""

    width = JOBS_FOR_A_CORE

    def __init__(self, actor: Any, store: Callable[[_Argument], object]) -> None:
        self._actor, self._store = actor, store
        self.trouble: str | None = "Ray has not started one, perhaps for want of a free CPU"
        self.dropped, self.node, self.running = False, "", set[int]()
        self._opening: Any = None

    def run(self, job: Callable[..., Result], arguments: Sequence[object]) -> Result:
        self.running.add(threading.get_ident())
        try:
            result = self._wait(None if self.trouble else self._actor.run.remote(job, *map(self._share, arguments)))
        except RayTaskError as error:
            raise ServerError(f"a job failed on a node: {error.cause!r:.300}") from error
        except RayError as error:
            self.trouble = self.trouble or "Ray is starting a lost server again"
            raise ServerLost(self.trouble) from error
        finally:
            self.running.discard(threading.get_ident())
        if type(result) is ServerError:  # the worker has no server
            self.trouble = str(result)
            raise ServerLost(self.trouble)
        if isinstance(result, PassoptError):  # about the job or the corpus, so any node would say the same
            raise result
        return cast(Result, result)

    def _share(self, argument: object) -> object:
        is_small = argument is None or isinstance(argument, int | float | str)
        return argument if is_small else self._store(_Argument(id(argument), argument))

    def _wait(self, reply: Any) -> object:
        """Wait for `reply` while the worker lives: a call to a lost one would block until Ray finds it another node."""
        while reply and not self.trouble:
            with suppress(GetTimeoutError):
                return ray.get(reply, timeout=_POLL_SECONDS)
        raise ServerLost(self.trouble)

    def poll(self, config: object, gone: set[str]) -> str | None:
        """Take the worker back into use once it answers. Return the reason if it never can be."""
        if self.node in gone:  # its next node may suit, even if this one did not
            self.node, self.trouble, self.dropped = "", "a node was lost, and Ray has no free CPU", False
        if self.dropped or not self.trouble:
            return None
        self._opening = self._opening or self._actor.open.options(max_task_retries=-1).remote(config)
        if not ray.wait([self._opening], timeout=0)[0]:
            return None
        try:
            self.node, refusal = ray.get(self._opening)
        except RayError as error:
            refusal = f"is passopt installed there? {str(error).strip().splitlines()[-1][:200]}"
        self._opening, self.dropped = None, bool(refusal)
        self.trouble = f"a node cannot serve: {refusal}" if refusal else None
        return self.trouble


class _RaySupervisor:
    def __init__(self, config: WorkerConfig, workers: int, wait_seconds: float) -> None:
        self.pool, self.members = ServerPool((), wait_seconds), list[_RayMember]()
        self._config, self._serving = ray.put(config), 0
        # The weights go into the object store once for each update, and from there once to each node.
        self._store = lru_cache(_SHARED_ARGUMENTS)(lambda argument: ray.put(argument.value))
        self._asked_for = min(MAX_RAY_WORKERS, math.ceil(workers / JOBS_FOR_A_CORE))
        self._worker_class = ray.remote(RayWorker).options(
            num_cpus=1, max_restarts=-1, max_concurrency=2 * JOBS_FOR_A_CORE
        )
        self._warn_once = cache(say)

    def poll(self) -> None:
        nodes = ray.nodes()
        cpus = sum(int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"])
        # More than there are CPUs simply wait, which is also what makes Ray's autoscaler add nodes.
        while len(self.members) < (self._asked_for or min(MAX_RAY_WORKERS, max(1, cpus))):
            self.members.append(_RayMember(self._worker_class.remote(), self._store))
            self.pool.add(self.members[-1])
        gone = {node["NodeID"] for node in nodes if not node["Alive"]}
        for member in self.members:
            if refusal := member.poll(self._config, gone):
                self._warn_once(refusal, TROUBLE)
        serving = [member.node for member in self.members if not member.trouble]
        if len(serving) != self._serving:
            colour = GOOD if len(serving) > self._serving else TROUBLE
            say(f"Ray: {len(serving)} server(s) on {len(set(serving))} node(s)", colour)
            self._serving = len(serving)


@contextmanager
def pool_on_ray(
    policy: Policy, setup: ToolchainSpec, archives: Mapping[str, bytes], workers: int, wait_seconds: float
) -> Iterator[ServerPool]:
    """Yield a pool with a worker on each CPU of the cluster, or on only as many as `workers` keep busy."""
    config = WorkerConfig(policy, setup, {digest: ray.put(archive) for digest, archive in archives.items()})
    supervisor, stopping = _RaySupervisor(config, workers, wait_seconds), threading.Event()

    def supervise() -> None:
        while not stopping.wait(_POLL_SECONDS):
            with suppress(RayError):  # the head may be out of reach for a moment
                supervisor.poll()

    supervisor.poll()
    thread = threading.Thread(target=supervise, name="supervisor", daemon=True)
    thread.start()
    try:
        with supervisor.pool as pool:
            yield pool
    finally:
        stopping.set()
        thread.join()
        for member in supervisor.members:
            member.trouble = "the run has ended"
        while any(member.running for member in supervisor.members):  # Ray aborts if it is shut down under a call
            time.sleep(_POLL_SECONDS / 10)
