"""Episodes for speed. A step edits a program's hot functions, then builds, runs and profiles it.

Only a server for speed imports this file.
"""

import copy
import threading
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Self

from msgspec.structs import replace
from numpy.random import default_rng

from env_service.environment.advice import AdviceEpisode, advice_description
from env_service.environment.service import Opened, description, function_state
from env_service.v1.environment_pb2 import (
    DescribeResponse,
    FunctionState,
    ListResponse,
    ResetRequest,
    ResetResponse,
    StepResponse,
)
from passopt.compiler.toolchain import Compiler
from passopt.engines.observations import Observations
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError, PassoptError
from passopt.objectives.speed import WHOLE_RUN
from passopt.plans.speed_pipelines import SECOND_ROUND
from passopt.policy.actions import STOP, ActionSet
from passopt.supervision import supervised
from passopt.tuning.consultation import FileConsultation
from passopt.tuning.evaluator import Failure, ProgramEvaluator
from passopt.tuning.hot_files import HotFiles
from passopt.tuning.hot_functions import HotFunctions
from passopt.tuning.noise import WorkloadNoise, load_noise, measure_noise, reward_scale
from passopt.tuning.profilers import COUNTED_PROFILER, open_profiler
from passopt.tuning.program import FunctionId, check_workload
from passopt.tuning.suite import builtin_names, builtin_workloads, for_training
from passopt.tuning.workload import load_workload_files

_STARTS = (("light", True), (SECOND_ROUND, True), ("light", False))  # early pipelines, and whether with branch counts


class SpeedEpisode:
    """The hot functions of one program. A function's reward is the time that it saves, scaled down within the noise.

    `noise` is None for a profiler that counts exactly. A step holds one of `cores` while it builds and runs.
    """

    def __init__(
        self, hot: HotFunctions, noise: WorkloadNoise | None, length: int, keep_best: bool, cores: threading.Semaphore
    ) -> None:
        self._hot, self._noise, self._steps_left, self._cores = hot.fork(), noise, length, cores
        for episode in self._hot.episodes.values():
            episode.length, episode.keep_best = episode.steps + length, keep_best

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._hot = self._hot.fork()
        return twin

    def step(self, action: int) -> StepResponse:
        if action == STOP:
            return StepResponse(functions=self.states(), terminated=True, speedup=self._hot.speedup)
        before = self._hot.costs
        with self._cores:
            changed, failure = self._apply(action)
        self._steps_left -= 1
        states = self.states()
        for state, function in zip(states, self._hot.episodes, strict=True):
            state.changed, state.failure = function in changed, failure
            state.reward = self._reward(function, before[function] - state.cost)
        return StepResponse(functions=states, truncated=not self._steps_left, speedup=self._hot.speedup)

    def observe(self, kinds: Sequence[str]) -> list[Observations]:
        evaluator, plans, found = self._hot.evaluator, self._hot.plans(), []
        for function, episode in self._hot.episodes.items():
            # Its list may hold options, and it needs the module's analyses, so it runs as a build would run it.
            late, piece = evaluator.files[function.source].recipe(plans[function.source]).late, episode.task.slice
            bitcode = evaluator.pool.transform(piece.bitcode, replace(late, pipeline=""))
            found.append(evaluator.pool.observe(replace(piece, bitcode=bitcode), (), kinds))
        return found

    def _apply(self, action: int) -> tuple[set[FunctionId], str]:
        """Try the action on each function that allows it. Return those whose IR changed, and any reason for failure."""
        hot, failure = self._hot, ""
        lists = {f: episode.candidate(action) for f, episode in hot.episodes.items() if episode.mask()[action]}
        seen = {}
        for function, passes in lists.items():
            with suppress(CompileFailure):
                seen[function] = hot.preview(function, passes)
        if new := {f: lists[f] for f, found in seen.items() if found.digest not in hot.episodes[f].known}:
            try:
                with hot.evaluator.program(hot.plans(new)) as program:
                    costs = hot.measure(program, new)
                seen |= {function: replace(seen[function], size=max(1, round(costs[function]))) for function in new}
            except Failure as error:
                seen, failure = {}, error.reason
        return {
            function
            for function, episode in hot.episodes.items()
            if episode.record(lists.get(function, episode.passes), seen.get(function), action)
        }, failure

    def _reward(self, function: FunctionId, saved: float) -> float:
        sigma = WHOLE_RUN * self._noise.sigma_of(function) / self._noise.mean if self._noise else 0.0
        return reward_scale(saved, sigma) * saved / self._hot.first_costs[function]

    def states(self) -> list[FunctionState]:
        costs, states = self._hot.costs, []
        for function, episode in self._hot.episodes.items():
            states.append(state := function_state(function.name, episode, episode.mask(), self._hot.evaluator.pool))
            state.baseline_cost, state.cost = self._hot.first_costs[function], int(costs[function])
            state.share = costs[function] / sum(costs.values())
        return states


class SpeedSource(ExitStack):
    """Opens episodes on the workloads in `workload_files`, or with none on the built-in ones.

    A workload is built and profiled when it is first sampled. Closing the source removes the builds.
    """

    usual_profiler = COUNTED_PROFILER

    def __init__(
        self,
        actions: ActionSet,
        workload_files: Sequence[Path],
        profiler_name: str | None,
        noise_file: Path | None,
        compiler: Compiler,
        pool: EnginePool,
    ) -> None:
        super().__init__()
        self.actions, self._compiler, self._pool = actions, compiler, pool
        self._own = {workload.name: workload for workload in load_workload_files(workload_files)}
        for workload in self._own.values():
            check_workload(workload)
        self._profiler = open_profiler(profiler_name or self.usual_profiler, compiler)
        self._noise = load_noise(self._profiler.name, noise_file)
        self._files, self._noise_of = cache(self._build), cache(self._find_noise)
        self._functions = cache(self._profile)
        self._unusable: dict[str, PassoptError] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._cores = threading.Semaphore(pool.jobs)  # more runs at once would only disturb each other

    def describe(self) -> DescribeResponse:
        return description("speed", self.actions)

    def names(self, split: str) -> ListResponse:
        return ListResponse(programs=self._names(split))

    def sample(self, split: str, request: ResetRequest) -> Opened:
        """Open the seed's workload. Seeds take them in turn, and then again from the next early pipeline."""
        if not (names := self._names(split)):
            raise PassoptError(f"the server has no workload in its {split} split")
        if request.function:
            raise InputError("a server for speed opens whole workloads: name a program")
        if request.program and request.program not in names:
            raise InputError(f"the {split} split has no workload {request.program[:200]!r}")
        names = [request.program] if request.program else names
        turn, first = divmod(request.seed, len(names))
        for name in names[first:] + names[:first]:
            # All clients need the workload, so it is built even if the first one leaves.
            with self._cores, self._locks[name], supervised(None):
                if name in self._unusable:
                    continue
                try:
                    return self._open(name, turn, request)
                except PassoptError as error:
                    self._unusable[name] = error
                    warnings.warn(f"the workload {name} is left out: {error}", stacklevel=1)
        raise PassoptError(f"no {split} workload can be used: {self._unusable[names[first]]}")

    def from_task(self, request: ResetRequest) -> Opened:
        raise InputError("a server for speed runs only the workloads that its operator gave it")

    def _names(self, split: str) -> list[str]:
        """Return the split's workloads. An operator may have too few for development, which then uses training's."""
        if not self._own:
            return builtin_names(split)
        names = [name for name, workload in self._own.items() if workload.split == split]
        return names or (self._names("training") if split == "development" else [])

    def _open(self, name: str, turn: int, request: ResetRequest) -> Opened:
        hot = self._functions(name, *_STARTS[turn % len(_STARTS)])
        episode = SpeedEpisode(hot, self._noise_of(name), request.length, request.keep_best, self._cores)
        target = hot.evaluator.baseline.parts[0].object.architecture
        return episode, ResetResponse(program=name, target=target, functions=episode.states())

    def _build(self, name: str) -> HotFiles:
        workload = self._own.get(name) or for_training(builtin_workloads(names=[name])[0])
        evaluator = self.enter_context(ProgramEvaluator(workload, self._compiler, self._pool, self._profiler))
        if not evaluator.files:
            raise InputError("its run spends no time in a function that passes may change")
        return HotFiles(evaluator)

    def _profile(self, name: str, stage: str, counted: bool) -> HotFunctions:
        evaluator = (files := self._files(name)).evaluator
        start = evaluator.keep({index: files.first_plan(index, stage, counted) for index in evaluator.files})
        if not (hot := HotFunctions(evaluator, start, self.actions)).episodes:
            raise InputError("its run spends no time in a function that passes may change")
        return hot

    def _find_noise(self, name: str) -> WorkloadNoise | None:
        if not self._profiler.noisy:
            return None
        evaluator = self._files(name).evaluator
        return self._noise.find(evaluator.workload, self._compiler) or measure_noise(evaluator)


class FileAdviceSource(SpeedSource):
    """Opens the file advisor's episodes on the same workloads."""

    usual_profiler = "wall"  # no count sees how code is laid out or scheduled

    def describe(self) -> DescribeResponse:
        return advice_description("file")

    def _open(self, name: str, turn: int, request: ResetRequest) -> Opened:
        episode = AdviceEpisode(opened := FileConsultation(self._files(name), default_rng(request.seed)))
        return episode, ResetResponse(program=opened.program, target=opened.target, functions=episode.states())
