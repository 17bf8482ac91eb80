"""Episodes for an advisor. The states are the open candidates of one round, and a step answers them all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from numpy.random import Generator, default_rng

from env_service.environment.service import Opened
from env_service.environment.splits import CorpusSplits
from env_service.v1.environment_pb2 import DescribeResponse, FunctionState, ResetRequest, ResetResponse, StepResponse
from passopt.compiler.toolchain import Compiler
from passopt.corpus.store import Corpus
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError, PassoptError
from passopt.mining.consultations import Consultation, Consultations
from passopt.mining.evaluator import tries_cache
from passopt.policy.advice import ADVICE, ADVISOR_FEATURES

_SAMPLES_BEFORE_GIVING_UP = 20
_ALL_LEGAL = np.ones(len(ADVICE), np.bool_).tobytes()


def advice_description(advisor: str) -> DescribeResponse:
    return DescribeResponse(objective=advisor, action_names=ADVICE, feature_names=ADVISOR_FEATURES[advisor])


@dataclass(frozen=True)
class AdviceEpisode:
    """One consultation. It ends when no candidate is left, or with one state that names a compile's failure."""

    consultation: Consultation

    def states(self) -> list[FunctionState]:
        names = self.consultation.names
        rows = zip(names, self.consultation.observations.astype("<f4") if names else (), strict=True)
        return [FunctionState(name=name, observation=row.tobytes(), mask=_ALL_LEGAL) for name, row in rows]

    def advise(self, actions: Sequence[int]) -> StepResponse:
        if len(actions) != (count := len(self.consultation.names)):
            raise InputError(f"{len(actions)} actions cannot answer {count} open candidates")
        try:
            rewards, states = self.consultation.answer(list(actions)), self.states()
        except CompileFailure as failure:
            failed = FunctionState(failure=failure.reason)
            return StepResponse(functions=[failed], terminated=True, tries=self.consultation.tries)
        return StepResponse(functions=states, terminated=not states, rewards=rewards, tries=self.consultation.tries)

    def step(self, action: int) -> StepResponse:
        return self.advise([action] * len(self.consultation.names))

    def fork(self) -> Self:
        raise InputError("an advisor's episode cannot be forked")


@dataclass(frozen=True)
class AdviceSource:
    """Serves the consultations that `open` gives for an advisor's name, a split and a generator."""

    advisor: str
    open: Callable[[str, str, Generator], Consultation]

    def describe(self) -> DescribeResponse:
        return advice_description(self.advisor)

    def sample(self, split: str, request: ResetRequest) -> Opened:
        rng = default_rng(request.seed)
        for _ in range(_SAMPLES_BEFORE_GIVING_UP):
            with suppress(CompileFailure):
                episode = AdviceEpisode(opened := self.open(self.advisor, split, rng))
                return episode, ResetResponse(program=opened.program, target=opened.target, functions=episode.states())
        raise PassoptError(f"no file of the corpus's {split} split could be compiled")

    def from_task(self, request: ResetRequest) -> Opened:
        raise InputError("an advisor's episodes come from the server's corpus, so it takes no task")


@contextmanager
def corpus_source(
    advisor: str, corpora: Callable[[], Sequence[Corpus]], compiler: Compiler, pool: EnginePool
) -> Iterator[AdviceSource]:
    """Yield a source whose workers are like those of `pool`, and which compiles nothing twice.

    They are its own, so that the code which clients send to `pool` never reaches the cache.
    """
    with EnginePool(pool.library, pool.jobs, pool.limits, tries_cache()) as cached:
        splits, consultations = CorpusSplits(corpora, compiler, cached), cache(Consultations)

        def open_one(name: str, split: str, rng: Generator) -> Consultation:
            try:
                return consultations(splits[split].draw_sampler(rng)).open(name, rng)
            except InputError as error:  # the corpus is the server's input, so the request is not at fault
                raise PassoptError(str(error)) from error

        yield AdviceSource(advisor, open_one)
