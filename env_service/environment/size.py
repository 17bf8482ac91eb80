"""Episodes for size. A step edits a function's passes and compiles it, and the reward is the bytes that it saves."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from msgspec.structs import replace
from numpy.random import default_rng

from env_service.environment.service import Opened, description, function_state
from env_service.environment.splits import CorpusSplit, CorpusSplits
from env_service.server.confinement import ClientCodeLoader
from env_service.v1.environment_pb2 import (
    SPLIT_DEVELOPMENT,
    DescribeResponse,
    FunctionState,
    ListResponse,
    ResetRequest,
    ResetResponse,
    StepResponse,
    Task,
)
from passopt.catalogue import Passes
from passopt.corpus.store import Corpus, CorpusEntry
from passopt.engines.interface import Measurement, Slice
from passopt.engines.observations import Observations
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError, PassoptError
from passopt.plans.task import FunctionTask
from passopt.policy.actions import STOP, ActionSet
from passopt.policy.episode import Episode

_MEASUREMENTS_IN_MEMORY = 1 << 15
_SAMPLES_BEFORE_GIVING_UP = 20

Attempt = Callable[[Slice, Passes, Sequence[bytes]], Measurement]


class RewardedEpisode:
    """The episode of one function, with rewards that are fractions of its size under the stock passes."""

    def __init__(
        self, episode: Episode, baseline: Measurement, pool: EnginePool, attempt: Attempt | None = None
    ) -> None:
        self.episode, self._baseline_cost, self._pool = episode, baseline.size, pool
        self._attempt: Attempt = attempt or pool.attempt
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
                measurement = self._attempt(episode.task.slice, passes, episode.known)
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

    def observe(self, kinds: Sequence[str]) -> list[Observations]:
        episodes = [function.episode for function in self.functions]
        spread = self.pool.threads.map if len(episodes) > 1 else map
        return list(spread(lambda episode: self.pool.observe(episode.task.slice, episode.passes, kinds), episodes))


class SizeSource:
    """Opens episodes on a corpus. It calls `corpora` at the first sample, so a server that gets none builds none."""

    def __init__(self, actions: ActionSet, corpora: Callable[[], Sequence[Corpus]], loader: ClientCodeLoader) -> None:
        self.actions, self._loader, self._pool = actions, loader, loader.pool
        self._available = actions.available(self._pool.info.passes, self._pool.info.runs_modules)
        self._splits = CorpusSplits(corpora, loader.compiler, loader.pool)
        self._measure = lru_cache(_MEASUREMENTS_IN_MEMORY)(self._measure_once)

    def describe(self) -> DescribeResponse:
        return description("size", self.actions)

    def names(self, split: str) -> ListResponse:
        return self._splits[split].names()

    def sample(self, split: str, request: ResetRequest) -> Opened:
        """Open an episode on the first of the request's choices whose baseline compiles."""
        for entry, tasks in self._choices(self._splits[split], request):
            measured = (self._pool.threads.map if request.whole_program else map)(self._baseline, tasks)
            if functions := [(task, baseline) for task, baseline in zip(tasks, measured, strict=True) if baseline]:
                episode, response = self._open(functions, request)
                response.program, response.target = entry.label, entry.target
                return episode, response
        if name := request.function or request.program:
            raise PassoptError(f"{name[:200]!r} does not compile, or passes may not change it")
        raise PassoptError(f"no function of the corpus's {split} split could be compiled")

    def from_task(self, request: ResetRequest) -> Opened:
        try:
            function = self._loader.task(request.task)
            return self._open([(function, self._pool.attempt(function.slice, function.stock))], request)
        except CompileFailure as failure:
            raise InputError(f"the task does not compile: {failure}") from failure

    def _open(self, baselines: list[tuple[FunctionTask, Measurement]], request: ResetRequest) -> Opened:
        rules = self.actions, self._available, request.length, request.keep_best
        # A trainer evaluates on the same few functions again and again, with much the same tries.
        attempt = self._recall if request.split == SPLIT_DEVELOPMENT else None
        functions = [
            RewardedEpisode(Episode(task, *rules), baseline, self._pool, attempt) for task, baseline in baselines
        ]
        shown = _task_message(baselines[0][0]) if request.include_task else None
        return SizeEpisode(functions, self._pool), ResetResponse(functions=[f.state() for f in functions], task=shown)

    def _choices(self, split: CorpusSplit, request: ResetRequest) -> Iterator[tuple[CorpusEntry, list[FunctionTask]]]:
        """Yield what the request names, or else the seed's sequence of functions or files."""
        place, rng = split.named(request), default_rng(request.seed)
        try:
            if place:
                tasks = [task for task in place.sampler.tasks(place.entry) if place.function in (None, task.name)]
                yield place.sampler.entries[place.entry], tasks
                return
            for _ in range(_SAMPLES_BEFORE_GIVING_UP):
                sampler = split.draw_sampler(rng)
                if request.whole_program:
                    index = sampler.draw_entry(rng)
                    yield sampler.entries[index], sampler.tasks(index)
                else:
                    entry, task = sampler.draw(rng)
                    yield entry, [task]
        except InputError as error:  # the corpus is the server's input, so the request is not at fault
            raise PassoptError(str(error)) from error

    def _baseline(self, task: FunctionTask) -> Measurement | None:
        with suppress(CompileFailure):
            return self._measure(task.slice, task.stock)
        return None

    def _recall(self, piece: Slice, passes: Passes, known: Sequence[bytes]) -> Measurement:
        return self._measure(piece, passes)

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
