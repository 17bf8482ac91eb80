"""Drawing functions from a corpus, for training and mining."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from passopt.compiler.toolchain import Compiler
from passopt.corpus.store import Corpus, CorpusEntry
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError
from passopt.objectives.size import SizeObjective
from passopt.plans.task import FunctionTask

# Below this nothing can be gained; above it, one try costs as much as a hundred others.
_INSTRUCTIONS = range(8, 1200)
_ENTRIES_IN_MEMORY = 4096
_DRAWS_BEFORE_GIVING_UP = 200


class TaskSampler:
    """Draws functions. It favours large ones, which hold the bytes, and lets no project dominate by its size."""

    def __init__(self, corpus: Corpus, entries: Sequence[CorpusEntry], compiler: Compiler, pool: EnginePool) -> None:
        self._corpus, self._compiler, self.pool = corpus, compiler, pool
        self.entries = [entry for entry in entries if entry.functions]
        if not self.entries:
            raise InputError(f"{corpus.folder} has no function of the split and target asked for")
        sizes = [math.sqrt(entry.baseline_bytes * len(entry.functions)) + 1 for entry in self.entries]
        totals: Counter[str] = Counter()
        for entry, size in zip(self.entries, sizes, strict=True):
            totals[entry.project] += math.ceil(size)
        weights = np.array([size / totals[e.project] ** 0.7 for e, size in zip(self.entries, sizes, strict=True)])
        self._shares = weights / weights.sum()
        self.tasks = lru_cache(_ENTRIES_IN_MEMORY)(self._tasks)

    def objective(self, index: int) -> SizeObjective:
        return SizeObjective(self._corpus.unit(self.entries[index], self._compiler), self.pool)

    def _tasks(self, index: int) -> list[FunctionTask]:
        """Return the tasks of one entry's functions that are not duplicates, or none if LLVM fails on it."""
        try:
            objective = self.objective(index)
            return objective.tasks(objective.first_plan(), self.entries[index].functions)
        except CompileFailure:
            return []

    def draw_entry(self, rng: np.random.Generator) -> int:
        return int(rng.choice(len(self.entries), p=self._shares))

    def draw(self, rng: np.random.Generator) -> tuple[CorpusEntry, FunctionTask]:
        for attempt in range(_DRAWS_BEFORE_GIVING_UP):
            index = self.draw_entry(rng)
            any_size = attempt >= _DRAWS_BEFORE_GIVING_UP // 2  # a small corpus may have nothing else
            if tasks := [task for task in self.tasks(index) if any_size or task.instructions in _INSTRUCTIONS]:
                weights = np.sqrt([task.instructions for task in tasks])
                return self.entries[index], tasks[rng.choice(len(tasks), p=weights / weights.sum())]
        raise InputError(f"no function of {self._corpus.folder} could be compiled")
