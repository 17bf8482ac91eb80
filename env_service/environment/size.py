"""Episodes for size. A step edits a function's passes and compiles it, and the reward is the bytes that it saves."""

import copy
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Self

from msgspec.structs import replace
from numpy.random import Generator, default_rng

from env_service.environment.service import Opened, function_state
from env_service.server.confinement import ClientCodeLoader
from env_service.v1.environment_pb2 import FunctionState, ResetRequest, ResetResponse, StepResponse, Task
from passopt.catalogue import Passes
from passopt.corpus.sampling import TaskSampler
from passopt.corpus.store import Corpus, CorpusEntry
from passopt.engines.interface import Measurement, Slice
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError, PassoptError
from passopt.plans.task import FunctionTask
from passopt.policy.actions import STOP, ActionSet
from passopt.policy.episode import Episode
from passopt.supervision import supervised

_BASELINES_IN_MEMORY = 1 << 15
_SAMPLES_BEFORE_GIVING_UP = 20


class RewardedEpisode:
    """The episode of one function, with rewards that are fractions of its size under the stock passes."""

    def __init__(self, episode: Episode, baseline: Measurement, pool: EnginePool) -> None:
        self.episode, self._baseline_cost, self._pool = episode, baseline.size, pool
        if episode.task.optimised:  # the search measures this first too, so it does not count as a client's step
            episode.record(episode.task.stock, baseline)
            episode.length += 1
        self._mask = episode.mask()

    @property
    def _cost(self) -> int:
        return self.episode.current.size if self.episode.current else self._baseline_cost

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.episode = self.episode.fork()
        return twin

    def step(self, action: int) -> FunctionState:
        episode, before = self.episode, self._cost
        changed, failure = False, ""
        if action == STOP:
            episode.stopped = True
        elif not self._mask[action]:
            episode.record(episode.passes, None)
        else:
            passes, measurement = episode.candidate(action), None
            try:
                measurement = self._pool.attempt(episode.task.slice, passes, episode.known)
            except CompileFailure as error:
                failure = error.reason
            changed = episode.record(passes, measurement, action)
        self._mask = episode.mask()
        state = self.state()
        state.reward = (before - state.cost) / max(1, self._baseline_cost)
        state.changed, state.failure = changed, failure
        return state

    def state(self) -> FunctionState:
        state = function_state(self.episode.task.name, self.episode, self._mask, self._pool)
        state.baseline_cost, state.cost = self._baseline_cost, self._cost
        return state


@dataclass
class SizeEpisode:
    """One function, or all those of a file, to which each action applies."""

    functions: list[RewardedEpisode]
    pool: EnginePool

    def fork(self) -> Self:
        return type(self)([function.fork() for function in self.functions], self.pool)

    def step(self, action: int) -> StepResponse:
        if len(self.functions) == 1:  # it is not worth handing over to another thread
            states = [self.functions[0].step(action)]
        else:  # copies take the step, so that a cancelled one leaves all functions as they were
            copies = self.fork().functions
            states = list(self.pool.threads.map(lambda function: function.step(action), copies))
            self.functions = copies
        first = self.functions[0].episode
        return StepResponse(functions=states, terminated=first.stopped, truncated=first.truncated)


class SizeSource:
    """Opens episodes on a corpus. It calls `corpora` at the first sample, so a server that gets none builds none."""

    objective = "size"

    def __init__(self, actions: ActionSet, corpora: Callable[[], Sequence[Corpus]], loader: ClientCodeLoader) -> None:
        self.actions, self._loader, self._pool = actions, loader, loader.pool
        self._available = actions.available(self._pool.info.passes, self._pool.info.runs_modules)
        self._corpora, self._samplers, self._lock = cache(corpora), cache(self._new_samplers), threading.Lock()
        self._measure = lru_cache(_BASELINES_IN_MEMORY)(self._measure_once)

    def sample(self, split: str, request: ResetRequest) -> Opened:
        """Open an episode on the first function, or file, of the seed's sequence whose baseline compiles."""
        rng = default_rng(request.seed)
        for _ in range(_SAMPLES_BEFORE_GIVING_UP):
            try:
                entry, tasks = self._sample_tasks(split, request.whole_program, rng)
            except InputError as error:  # the corpus is the server's input, so the request is not at fault
                raise PassoptError(str(error)) from error
            measured = (self._pool.threads.map if request.whole_program else map)(self._baseline, tasks)
            if functions := [(task, baseline) for task, baseline in zip(tasks, measured, strict=True) if baseline]:
                episode, response = self._open(functions, request)
                response.program, response.target = entry.label, entry.target
                return episode, response
        raise PassoptError(f"no function of the corpus's {split} split could be compiled")

    def from_task(self, request: ResetRequest) -> Opened:
        try:
            function = self._loader.task(request.task)
            return self._open([(function, self._pool.attempt(function.slice, function.stock))], request)
        except CompileFailure as failure:
            raise InputError(f"the task does not compile: {failure}") from failure

    def _open(self, baselines: list[tuple[FunctionTask, Measurement]], request: ResetRequest) -> Opened:
        rules = self.actions, self._available, request.length, request.keep_best
        functions = [RewardedEpisode(Episode(task, *rules), baseline, self._pool) for task, baseline in baselines]
        shown = _task_message(baselines[0][0]) if request.include_task else None
        return SizeEpisode(functions, self._pool), ResetResponse(functions=[f.state() for f in functions], task=shown)

    def _sample_tasks(self, split: str, whole: bool, rng: Generator) -> tuple[CorpusEntry, list[FunctionTask]]:
        with self._lock, supervised(None):  # all clients need the corpus, so it is built even if the first one leaves
            samplers, shares = self._samplers(split)
        sampler = samplers[rng.choice(len(samplers), p=shares) if len(samplers) > 1 else 0]
        if whole:
            index = sampler.draw_entry(rng)
            return sampler.entries[index], sampler.tasks(index)
        entry, task = sampler.draw(rng)
        return entry, [task]

    def _new_samplers(self, split: str) -> tuple[list[TaskSampler], list[float]]:
        """Return a sampler for each corpus that has the split, and each one's share of the functions."""
        samplers = [
            TaskSampler(corpus, corpus.entries(split), self._loader.compiler, self._pool)
            for corpus in self._corpora()
            if any(entry.functions for entry in corpus.entries(split))
        ]
        if not samplers:
            raise PassoptError(f"the corpus has no function in its {split} split")
        counts = [sum(len(entry.functions) for entry in sampler.entries) for sampler in samplers]
        return samplers, [count / sum(counts) for count in counts]

    def _baseline(self, task: FunctionTask) -> Measurement | None:
        with suppress(CompileFailure):
            return self._measure(task.slice, task.stock)
        return None

    def _measure_once(self, piece: Slice, passes: Passes) -> Measurement:
        return replace(self._pool.attempt(piece, passes), content=b"")  # many are kept, and only their figures are read


def _task_message(task: FunctionTask) -> Task:
    """Return the message from which another server can open the same episode."""
    return Task(
        name=task.name,
        ir=task.slice.bitcode,
        backend=task.slice.backend,
        architecture=task.architecture,
        optimised=task.optimised,
        baseline_code=task.baseline_code,
        frame_limit=task.frame_limit,
        symbols=sorted(task.symbols),
    )
