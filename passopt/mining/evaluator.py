"""Measuring lists of passes, and whole episodes, on single functions away from their files."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from passopt.cache import Cache, cache_folder
from passopt.catalogue import Passes
from passopt.corpus.sampling import TaskSampler
from passopt.corpus.store import CorpusEntry
from passopt.engines.interface import Measurement
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure
from passopt.plans.task import FunctionTask
from passopt.policy.actions import ActionSet
from passopt.policy.episode import Episode
from passopt.policy.proposers import Proposer

LARGEST_GAIN = 0.15  # of one function; a freak must not decide what is learned
_LARGEST_FUNCTION = 600  # instructions: for the same time, many functions teach more than a few large ones
_LARGEST_FILE = 60_000  # bytes


class FunctionEvaluator:
    """Measures lists of passes on one function. It remembers their figures, but not their objects."""

    def __init__(self, task: FunctionTask, pool: EnginePool) -> None:
        self.task, self.pool = task, pool
        self._by_passes: dict[Passes, Measurement | None] = {}
        self._by_digest: dict[bytes, Measurement] = {}

    def measure(self, passes: Passes) -> Measurement | None:
        if passes not in self._by_passes:
            try:
                found = self.pool.attempt(self.task.slice, passes, list(self._by_digest))
                self._by_passes[passes] = self._by_digest.setdefault(found.digest, replace(found, content=b""))
            except CompileFailure:
                self._by_passes[passes] = None
        return self._by_passes[passes]

    @property
    def stock_size(self) -> int:
        """The function's size after the stock passes, or 0 if they fail."""
        stock = self.measure(self.task.stock)
        return stock.size if stock else 0

    def starts(self, actions: ActionSet) -> list[int]:
        """Return the starts among `actions` that the engine can run."""
        return list(actions.starts[actions.available(self.pool.info.passes)[actions.starts]].tolist())

    def episode(self, actions: ActionSet, history: Sequence[int] = ()) -> Episode:
        """Return a new episode of this function, in which the actions of `history` have been tried."""
        episode = Episode(self.task, actions, actions.available(self.pool.info.passes))
        if self.task.optimised:
            episode.record((), self.measure(()))
        for action in history:
            episode.record(passes := episode.candidate(action), self.measure(passes), action)
        return episode

    def gain(self, passes: Passes) -> float:
        """Return the share of the stock passes' size that `passes` save, or -1 if the result cannot be used."""
        stock, measured = self.stock_size, self.measure(passes)
        if not (stock and measured and self.task.admits(measured)):
            return -1.0
        return 1 - measured.size / stock


Evaluators = Sequence[FunctionEvaluator]
Score = Callable[[FunctionEvaluator, Passes], float]


def draw_evaluators(sampler: TaskSampler, rng: np.random.Generator, count: int) -> Iterator[FunctionEvaluator]:
    """Yield evaluators of up to `count` different functions."""
    seen: set[bytes] = set()
    for _ in range(20 * count):
        if len(seen) == count:
            return
        _, task = sampler.draw(rng)
        if task.instructions <= _LARGEST_FUNCTION and task.slice.bitcode not in seen:
            seen.add(task.slice.bitcode)
            yield FunctionEvaluator(task, sampler.pool)


def score_table(
    evaluators: Evaluators, lists: Sequence[Passes], score: Score = FunctionEvaluator.gain
) -> NDArray[np.float64]:
    """Return the `score` of each list, in a row for each function."""
    return np.array(list(evaluators[0].pool.threads.map(lambda each: [score(each, one) for one in lists], evaluators)))


def without_giants(entries: Sequence[CorpusEntry]) -> Sequence[CorpusEntry]:
    """Return `entries` less the very large files, whose module pipelines would take most of a short run's time."""
    return [entry for entry in entries if entry.functions and entry.baseline_bytes <= _LARGEST_FILE] or entries


def tries_cache() -> Cache:
    """Return the cache that long runs share, so that one that was stopped soon gets back to where it was."""
    return Cache(cache_folder() / "tries")


def best_sizes(proposer: Proposer, evaluators: Evaluators, tries: int, seed: int) -> list[int]:
    """Return each function's smallest size, over the stock passes and this many of the proposer's tries."""

    def best_size(index: int) -> int:
        evaluator = evaluators[index]
        episode = evaluator.episode(proposer.actions)
        for proposal in islice(proposer.proposals(episode, np.random.default_rng([seed, index])), tries):
            episode.record(proposal.passes, evaluator.measure(proposal.passes), proposal.action)
        return min(evaluator.stock_size, episode.current.size) if episode.current else evaluator.stock_size

    return list(evaluators[0].pool.threads.map(best_size, range(len(evaluators))))
