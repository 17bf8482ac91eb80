"""`infer --ray`: the front end runs here, where the headers are, and each file's search on a node."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from passopt.cluster.connection import ray_cluster
from passopt.cluster.setups import Setup
from passopt.compiler.toolchain import Toolchain
from passopt.compiler.unit import Unit
from passopt.driver.driver import Optimiser, Options
from passopt.driver.result import Result
from passopt.engines.pool import available_cores
from passopt.search.outcome import Outcome

MAX_FILES_AT_ONCE = 512
_POLL_SECONDS = 1.0


class RayOptimiser(Optimiser):
    """A file that no node can do is searched here, so the bytes are always those of a run without Ray."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._cores = threading.Semaphore(options.jobs or available_cores())
        self._unfit: defaultdict[Setup, set[str]] = defaultdict(set)
        self._calling, self._leaving = threading.Semaphore(MAX_FILES_AT_ONCE), False

    def __exit__(self, *details: object) -> None:
        self._leaving = True
        for _ in range(MAX_FILES_AT_ONCE):  # Ray aborts if it is shut down under a call
            self._calling.acquire()
        self._calling.release(MAX_FILES_AT_ONCE)
        super().__exit__(*details)

    @property
    def remote_files(self) -> int:
        """Enough to keep a file waiting for each CPU."""
        return min(MAX_FILES_AT_ONCE, 2 * self._cpus(set()))

    def optimise(self, *arguments: Any, **keywords: Any) -> Result:
        with self._cores:
            if self._leaving:
                raise KeyboardInterrupt
            return super().optimise(*arguments, **keywords)

    def search(self, unit: Unit, toolchain: Toolchain, progress: Callable[[int, int], None] | None = None) -> Outcome:
        self._cores.release()  # for another file's front end
        try:
            with self._calling:
                outcome = self._search_remotely(unit, Setup.of(toolchain))
        finally:
            self._cores.acquire()
        if isinstance(outcome, Outcome):
            return outcome
        warnings.warn(f"{unit.name} is searched on this machine: {outcome}", stacklevel=1)
        return super().search(unit, toolchain, progress)

    def _cpus(self, unfit: set[str]) -> int:
        import ray

        usable = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in unfit]
        return sum(int(node["Resources"].get("CPU", 0)) for node in usable)

    @cached_property
    def _task(self) -> Callable[[Unit, Setup, set[str]], Any]:
        import ray

        from passopt.cluster.node_search import search_on_node

        task, proposer = ray.remote(num_cpus=1)(search_on_node), ray.put(self.proposer)
        options = replace(self.options, jobs=1, policy=None, exclude=tuple(self.options.exclude))

        def submit(unit: Unit, setup: Setup, unfit: set[str]) -> Any:
            others = {"ray.io/node-id": f"!in({','.join(unfit)})"} if unfit else None
            return task.options(label_selector=others).remote(unit, setup, options, proposer)

        return submit

    def _search_remotely(self, unit: Unit, setup: Setup) -> Outcome | str:
        """Or the reason why not. Ray runs a task again if its node is lost."""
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
            if isinstance(answer, Outcome):
                return answer
            if not answer.node:
                return str(answer.reason)
            unfit.add(answer.node)
            warnings.warn(answer.reason, stacklevel=1)
        raise KeyboardInterrupt


@contextmanager
def ray_optimiser(options: Options, address: str) -> Iterator[Optimiser]:
    with ray_cluster(address, options.jobs), RayOptimiser(options) as optimiser:
        yield optimiser
