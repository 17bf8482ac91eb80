"""Which functions an episode gets, and what the stock passes make of them."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from passopt.catalogue import Passes
from passopt.compiler.toolchain import Compiler
from passopt.corpus.sampling import TaskSampler
from passopt.corpus.store import Corpus, CorpusEntry
from passopt.engines.interface import Measurement, Slice
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError, PassoptError
from passopt.plans.task import FunctionTask
from passopt.supervision import supervised

_BASELINES_IN_MEMORY = 1 << 15
_DRAWS_BEFORE_GIVING_UP = 20


@dataclass(frozen=True)
class Draw:
    entry: CorpusEntry
    functions: list[tuple[FunctionTask, Measurement]]  # each with its baseline


class Draws:
    """`corpora` is called at the first draw, so a server that never gets one builds no corpus."""

    def __init__(self, corpora: Callable[[], Sequence[Corpus]], compiler: Compiler, pool: EnginePool) -> None:
        self._corpora, self._compiler, self._pool = lru_cache(corpora), compiler, pool
        self._samplers: dict[str, tuple[list[TaskSampler], list[float]]] = {}
        self._lock = threading.Lock()
        self._attempt = lru_cache(_BASELINES_IN_MEMORY)(self._measure)

    def _measure(self, piece: Slice, passes: Passes) -> Measurement:
        return replace(self._pool.attempt(piece, passes), content=b"")  # many are kept, and only their figures are read

    def _samplers_of(self, split: str) -> tuple[list[TaskSampler], list[float]]:
        """One for each corpus that has the split, and its share of the functions."""
        with self._lock, supervised(None):  # a corpus is built for every client, whether or not the first waits
            if split not in self._samplers:
                samplers = [
                    TaskSampler(corpus, corpus.entries(split), self._compiler, self._pool)
                    for corpus in self._corpora()
                    if any(entry.functions for entry in corpus.entries(split))
                ]
                if not samplers:
                    raise PassoptError(f"the corpus has no function in its {split} split")
                counts = [sum(len(entry.functions) for entry in sampler.entries) for sampler in samplers]
                self._samplers[split] = samplers, [count / sum(counts) for count in counts]
            return self._samplers[split]

    def _baseline(self, task: FunctionTask) -> Measurement | None:
        try:
            return self._attempt(task.slice, task.stock)
        except CompileFailure:
            return None

    def _draw(self, split: str, rng: np.random.Generator, whole_program: bool) -> Draw:
        samplers, shares = self._samplers_of(split)
        sampler = samplers[rng.choice(len(samplers), p=shares) if len(samplers) > 1 else 0]
        if whole_program:
            index = sampler.draw_entry(rng)
            entry, tasks = sampler.entries[index], sampler.tasks(index)
            baselines = list(self._pool.threads.map(self._baseline, tasks))
        else:
            entry, task = sampler.draw(rng)
            tasks, baselines = [task], [self._baseline(task)]
        return Draw(entry, [(task, baseline) for task, baseline in zip(tasks, baselines, strict=True) if baseline])

    def draw(self, split: str, seed: int, whole_program: bool) -> Draw:
        """A function whose baseline does not compile is passed over."""
        rng = np.random.default_rng(seed)
        try:
            for _ in range(_DRAWS_BEFORE_GIVING_UP):
                if (draw := self._draw(split, rng, whole_program)).functions:
                    return draw
        except InputError as error:  # the corpus is the server's input, and no fault of the request
            raise PassoptError(str(error)) from error
        raise PassoptError(f"no function of the corpus's {split} split could be compiled")
