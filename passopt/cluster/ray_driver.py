"""`infer --ray`: the front end runs here, where the headers are, and each file's search on a node."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from passopt.cache import Cache
from passopt.cluster.connection import ray_cluster
from passopt.cluster.setups import ToolchainSpec
from passopt.compiler.invocation import run_compiler
from passopt.compiler.toolchain import Toolchain
from passopt.compiler.unit import Unit
from passopt.driver.driver import Driver, Options, Request
from passopt.driver.result import Result
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, PassoptError, ToolchainError
from passopt.policy.proposers import Proposer
from passopt.search.outcome import Outcome

MAX_FILES_AT_ONCE = 512
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Refusal:
    """The reason why a node did not search a unit."""

    reason: str
    node: str | None = None  # if the fault is the node's, not the file's


@cache
def _node_driver(options: Options) -> Driver:
    """Return the driver whose workers serve all files that Ray gives this process. It stores nothing on the node."""
    return Driver(options)


def _gives_the_baseline(unit: Unit) -> bool:
    """Return whether this node compiles the unit alike. It may lack a file that the flags or the assembly name."""
    try:
        content, _ = run_compiler(unit.compiler, unit.quiet_flags, unit.bitcode, "ir")
    except CompileFailure:
        return False
    return content == unit.baseline.content


def _search_on_node(
    unit: Unit, setup: ToolchainSpec, options: Options, proposer: Proposer
) -> tuple[Outcome, bool] | Refusal:
    """Search one unit, as a Ray task. All that it needs comes in its arguments."""
    import ray

    try:
        toolchain = setup.toolchain()
        (pool := _node_driver(options).pool(toolchain.library)).info  # noqa: B018 (the library loads)
    except ToolchainError as error:
        return Refusal(f"a node is left out: {error}", ray.get_runtime_context().get_node_id())
    unit = replace(unit, compiler=toolchain.compiler, directory=None)
    if not _gives_the_baseline(unit):
        return Refusal("a node's compiler does not give its baseline")
    try:
        driver = Driver(options, proposer=proposer)
        return driver.search(unit, pool, driver.request)
    except PassoptError as error:
        return Refusal(str(error))


class RayDriver(Driver):
    """Searches on the cluster's nodes, or here if none can, so the bytes are always those of a run without Ray."""

    def __init__(self, options: Options, cache: Cache | None) -> None:
        super().__init__(options, cache)
        self._cores = threading.Semaphore(super().files_at_once)
        self._unfit: defaultdict[ToolchainSpec, set[str]] = defaultdict(set)
        self._calling, self._leaving = threading.Semaphore(MAX_FILES_AT_ONCE), False

    def __exit__(self, *details: object) -> None:
        self._leaving = True
        for _ in range(MAX_FILES_AT_ONCE):  # Ray aborts if it is shut down under a call
            self._calling.acquire()
        self._calling.release(MAX_FILES_AT_ONCE)
        super().__exit__(*details)

    @property
    def files_at_once(self) -> int:
        """How many files keep this machine's cores busy, and one waiting for each of the cluster's."""
        return super().files_at_once + min(MAX_FILES_AT_ONCE, 2 * self._cpus(set()))

    def optimise_source(self, *arguments: Any, **keywords: Any) -> Result:
        with self._cores:
            if self._leaving:
                raise KeyboardInterrupt
            return super().optimise_source(*arguments, **keywords)

    def search(self, unit: Unit, pool: EnginePool, request: Request) -> tuple[Outcome, bool]:
        self._cores.release()  # for another file's front end
        try:
            with self._calling:
                answer = self._search_remotely(unit, ToolchainSpec.of(Toolchain(unit.compiler, pool.library)))
        finally:
            self._cores.acquire()
        if isinstance(answer, tuple):
            return answer
        warnings.warn(f"{unit.name} is searched on this machine: {answer}", stacklevel=1)
        return super().search(unit, pool, request)

    def _cpus(self, unfit: set[str]) -> int:
        import ray

        usable = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in unfit]
        return sum(int(node["Resources"].get("CPU", 0)) for node in usable)

    @cached_property
    def _task(self) -> Callable[[Unit, ToolchainSpec, set[str]], Any]:
        import ray

        task, proposer = ray.remote(num_cpus=1)(_search_on_node), ray.put(self.proposer)
        options = replace(self.options, jobs=1, policy=None, exclude=tuple(self.options.exclude))

        def submit(unit: Unit, setup: ToolchainSpec, unfit: set[str]) -> Any:
            others = {"ray.io/node-id": f"!in({','.join(unfit)})"} if unfit else None
            return task.options(label_selector=others).remote(unit, setup, options, proposer)

        return submit

    def _search_remotely(self, unit: Unit, setup: ToolchainSpec) -> tuple[Outcome, bool] | str:
        """Return a node's answer, or the reason why none has one. Ray runs a task again if its node is lost."""
        import ray

        unfit, pending = self._unfit[setup], None
        while not self._leaving:
            if not self._cpus(unfit):
                return "the cluster has no node that can do it"
            pending = pending or self._task(unit, setup, set(unfit))
            try:
                answer, pending = ray.get(pending, timeout=_POLL_SECONDS), None
            except ray.exceptions.GetTimeoutError:
                continue
            except ray.exceptions.RayError as error:
                return f"it failed on a node: {str(error).strip().splitlines()[-1][:200]}"
            if isinstance(answer, tuple):
                return answer
            if not answer.node:
                return str(answer.reason)
            unfit.add(answer.node)
            warnings.warn(answer.reason, stacklevel=1)
        raise KeyboardInterrupt


@contextmanager
def ray_driver(options: Options, cache: Cache | None, address: str) -> Iterator[Driver]:
    """Join the Ray cluster at `address`, and yield a driver that searches on it."""
    with ray_cluster(address, options.jobs), RayDriver(options, cache) as driver:
        yield driver
