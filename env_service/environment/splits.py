"""The splits of a server's corpora: drawing from them, naming what they hold, and finding what is named."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from numpy.random import Generator

from env_service.v1.environment_pb2 import ListResponse, ResetRequest
from passopt.compiler.toolchain import Compiler
from passopt.corpus.sampling import TaskSampler
from passopt.corpus.store import Corpus
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, PassoptError
from passopt.supervision import supervised


class Place(NamedTuple):
    """An entry of a corpus, and one function of it or with None all of them."""

    sampler: TaskSampler
    entry: int
    function: str | None = None


class CorpusSplit:
    """One split of several corpora. It has a sampler for each."""

    def __init__(self, name: str, samplers: Sequence[TaskSampler]) -> None:
        self._name, self._samplers = name, samplers
        counts = [sum(len(entry.functions) for entry in sampler.entries) for sampler in samplers]
        self._shares = [count / sum(counts) for count in counts]

    def draw_sampler(self, rng: Generator) -> TaskSampler:
        """Return a corpus's sampler, with odds that are its share of the functions."""
        return self._samplers[rng.choice(len(self._samplers), p=self._shares) if len(self._samplers) > 1 else 0]

    @cached_property
    def _programs(self) -> dict[str, Place]:
        programs, seen = {}, Counter[str]()
        for sampler in self._samplers:
            for index, entry in enumerate(sampler.entries):
                seen[name := f"{entry.label}:{entry.target}"] += 1  # a build may compile one file in several ways
                programs[name if seen[name] == 1 else f"{name}#{seen[name]}"] = Place(sampler, index)
        return programs

    @cached_property
    def _functions(self) -> dict[str, Place]:
        return {
            f"{program}:{symbol}": Place(sampler, index, symbol)
            for program, (sampler, index, _) in self._programs.items()
            for symbol in sampler.entries[index].functions
        }

    def names(self) -> ListResponse:
        return ListResponse(functions=self._functions, programs=self._programs)

    def named(self, request: ResetRequest) -> Place | None:
        """Return the function or program that `request` names, if it names one. Raises InputError if there is none."""
        if not (name := request.function or request.program):
            return None
        kind, places = ("function", self._functions) if request.function else ("program", self._programs)
        if name not in places:
            raise InputError(f"the {self._name} split has no {kind} {name[:200]!r}: give one as it is listed")
        return places[name]._replace(function=None) if request.whole_program else places[name]


class CorpusSplits:
    """Opens each split when it is first asked for, so a server that gets no such request builds no corpus."""

    def __init__(self, corpora: Callable[[], Sequence[Corpus]], compiler: Compiler, pool: EnginePool) -> None:
        self._corpora, self._compiler, self._pool = cache(corpora), compiler, pool
        self._splits, self._lock = cache(self._open), threading.Lock()

    def __getitem__(self, split: str) -> CorpusSplit:
        with self._lock, supervised(None):  # all clients need the corpus, so it is built even if the first one leaves
            try:
                return self._splits(split)
            except InputError as error:  # the corpus is the server's input, so the request is not at fault
                raise PassoptError(str(error)) from error

    def _open(self, split: str) -> CorpusSplit:
        samplers = [
            TaskSampler(corpus, corpus.entries(split), self._compiler, self._pool)
            for corpus in self._corpora()
            if any(entry.functions for entry in corpus.entries(split))
        ]
        if not samplers:
            raise PassoptError(f"the corpus has no function in its {split} split")
        return CorpusSplit(split, samplers)
