"""The workloads that a server for speed may run, each built and profiled when it is first drawn."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from passopt.compiler.toolchain import Compiler
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, PassoptError, ToolchainError
from passopt.policy.actions import ActionSet
from passopt.supervision import supervised
from passopt.tuning.evaluator import ProgramEvaluator, branch_counts
from passopt.tuning.hot_functions import HotFunctions
from passopt.tuning.noise import NoiseTable, WorkloadNoise, measure_noise
from passopt.tuning.profilers import Profiler
from passopt.tuning.suite import builtin_names, builtin_workloads
from passopt.tuning.workload import Workload


@dataclass(frozen=True)
class Prepared:
    hot: HotFunctions
    noise: WorkloadNoise | None  # None for a profiler that has none


@dataclass(frozen=True)
class _Built:
    evaluator: ProgramEvaluator
    counts: bytes
    noise: WorkloadNoise | None


class SpeedPrograms(ExitStack):
    """With no `workloads` of the operator's, the built-in ones."""

    def __init__(
        self,
        workloads: Sequence[Workload],
        actions: ActionSet,
        compiler: Compiler,
        pool: EnginePool,
        profiler: Profiler,
        noise: NoiseTable,
    ) -> None:
        super().__init__()
        self._own = {workload.name: workload for workload in workloads}
        self._actions, self._compiler, self._pool, self._profiler, self._noise = (
            actions,
            compiler,
            pool,
            profiler,
            noise,
        )
        self._built: dict[str, _Built] = {}
        self._prepared: dict[tuple[str, bool], Prepared] = {}
        self._unusable: dict[str, PassoptError] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def _names(self, split: str) -> list[str]:
        """An operator with a workload or two has none to spare, so development falls back on training."""
        if not self._own:
            return builtin_names(split)
        names = [name for name, workload in self._own.items() if workload.split == split]
        return names or (self._names("training") if split == "development" else [])

    def draw(self, split: str, seed: int) -> Prepared:
        """Seeds take the workloads in turn: first with branch counts, as `tune` mostly has them, then without."""
        if not (names := self._names(split)):
            raise PassoptError(f"the server has no workload in its {split} split")
        turn, first = divmod(seed, len(names))
        for name in names[first:] + names[:first]:
            with self._locks[name], supervised(None):  # it is built for every client, whether or not the first waits
                try:
                    if name not in self._unusable:
                        return self._prepare(name, counted=turn % 2 == 0)
                except PassoptError as error:
                    self._unusable[name] = error
                    warnings.warn(f"the workload {name} is left out: {error}", stacklevel=1)
        raise PassoptError(f"no {split} workload can be used: {self._unusable[names[first]]}")

    def _prepare(self, name: str, counted: bool) -> Prepared:
        if (name, counted) not in self._prepared:
            built = self._built[name] = self._built.get(name) or self._build(name)
            plans = {at: file.plan("light", built.counts * counted) for at, file in built.evaluator.files.items()}
            if not (hot := HotFunctions(built.evaluator, built.evaluator.keep(plans), self._actions)).episodes:
                raise InputError("its run spends no time in a function that passes may change")
            self._prepared[name, counted] = Prepared(hot, built.noise)
        return self._prepared[name, counted]

    def _build(self, name: str) -> _Built:
        workload = self._own.get(name) or builtin_workloads(names=[name])[0]
        evaluator, counts, noise = (
            self.enter_context(ProgramEvaluator(workload, self._compiler, self._pool, self._profiler)),
            b"",
            None,
        )
        with suppress(ToolchainError):
            counts = branch_counts(evaluator) if any(file.stageable for file in evaluator.files.values()) else b""
        if self._profiler.noisy:
            noise = self._noise.find(workload, self._compiler) or measure_noise(evaluator)
        return _Built(evaluator, counts, noise)
