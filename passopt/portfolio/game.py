"""The zero-sum game that chooses a portfolio.

One player picks a family of programs. The other picks a policy, and wins its share of that family's best known gain.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from passopt.compiler.toolchain import Compiler
from passopt.corpus.projects import PROJECTS_BY_NAME
from passopt.corpus.sampling import TaskSampler
from passopt.corpus.store import Corpus, CorpusEntry
from passopt.corpus.targets import CORPUS_TARGETS
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, LimitError
from passopt.mining.evaluator import (
    Evaluators,
    FunctionEvaluator,
    best_sizes,
    draw_evaluators,
    score_table,
    without_giants,
)
from passopt.policy.proposers import Proposer
from passopt.portfolio.portfolio import MAX_MEMBERS
from passopt.search.budget import EFFORTS

_TRAINING_FOR_EACH_PLAYED = 4
Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Family:
    """A family of programs, with functions to train on, to play the game on, and to check its outcome on."""

    name: str
    training: list[FunctionEvaluator]
    game: list[FunctionEvaluator]  # of the development split: these fill the payoff table and choose checkpoints
    check: list[FunctionEvaluator]  # others of it, which decide nothing


def _family_of(entry: CorpusEntry, is_standard: bool) -> str | None:
    if not is_standard:
        return entry.project
    bare_metal = entry.target in CORPUS_TARGETS and CORPUS_TARGETS[entry.target].bare_metal
    return "bare-metal" if bare_metal else PROJECTS_BY_NAME[entry.project].family


def _halves(entries: Sequence[CorpusEntry]) -> Iterator[list[CorpusEntry]]:
    """Split the functions in two by their names, so that a function is in the same half for every target."""
    names = sorted({name for entry in entries for name in entry.functions}, key=lambda n: (zlib.crc32(n.encode()), n))
    for half in (set(names[::2]), set(names[1::2])):
        yield [replace(e, functions={n: digest for n, digest in e.functions.items() if n in half}) for e in entries]


def draw_families(corpus: Corpus, compiler: Compiler, pool: EnginePool, functions: int, seed: int) -> list[Family]:
    """Draw each family's functions. The standard corpus names its families; in any other, a project is one."""
    is_standard = all(entry.project in PROJECTS_BY_NAME for entry in corpus.manifest.entries)
    found: dict[str, list[list[CorpusEntry]]] = defaultdict(lambda: [[], [], []])
    for split, entries in enumerate((corpus.entries("training"), *_halves(corpus.entries("development")))):
        for entry in entries:
            if entry.functions and (name := _family_of(entry, is_standard)):
                found[name][split].append(entry)
    whole = sorted(name for name, splits in found.items() if all(splits))
    if len(whole) > MAX_MEMBERS:
        raise LimitError(f"{len(whole)} families are past the limit of {MAX_MEMBERS}")

    def drawn(entries: Sequence[CorpusEntry], count: int) -> list[FunctionEvaluator]:
        sampler = TaskSampler(corpus, without_giants(entries), compiler, pool)
        return list(draw_evaluators(sampler, np.random.default_rng(seed), count))

    counts = (_TRAINING_FOR_EACH_PLAYED * functions, functions, functions)
    families = [Family(name, *map(drawn, found[name], counts)) for name in whole]
    if len(families := [each for each in families if each.training and each.game and each.check]) < 2:
        raise InputError(
            f"{corpus.folder} needs two families or more with functions in both the training and the development split"
        )
    return families


class Payoffs:
    """Measures the share of each family's best known saving that a proposer reaches.

    A function's best known size is the least of every start, and of `reference` with the tries of default effort.
    """

    def __init__(self, families: Sequence[Evaluators], reference: Proposer, tries: int, seed: int) -> None:
        self._families, self._tries, self._seed = families, tries, seed
        self._best_savings = []
        for evaluators in families:
            starts = [reference.actions[index].passes for index in evaluators[0].starts(reference.actions)]
            by_a_start = score_table(evaluators, starts).max(axis=1) * [each.stock_size for each in evaluators]
            searched = self._savings(reference, evaluators, max(tries, EFFORTS["default"]))
            self._best_savings.append(np.maximum(by_a_start.round(), searched).sum())

    def _savings(self, proposer: Proposer, evaluators: Evaluators, tries: int) -> Numbers:
        sizes = best_sizes(proposer, evaluators, tries, self._seed)
        return np.asarray(np.subtract([evaluator.stock_size for evaluator in evaluators], sizes), float)

    def in_family(self, proposer: Proposer, family: int) -> float:
        """Return the proposer's payoff in one family. It is 1 where no saving is known."""
        best = self._best_savings[family]
        return float(self._savings(proposer, self._families[family], self._tries).sum() / best) if best else 1.0

    def row(self, proposer: Proposer) -> list[float]:
        return [self.in_family(proposer, family) for family in range(len(self._families))]

    def against(self, proposer: Proposer, mixture: Sequence[float]) -> float:
        return sum(share * self.in_family(proposer, family) for family, share in enumerate(mixture) if share)


@dataclass(frozen=True)
class Equilibrium:
    policies: list[float]  # the share of each
    families: list[float]
    value: float  # what these policies get from their worst family


def _maximin(table: Numbers) -> list[float]:
    """Return the mixture of rows whose worst column is best."""
    from scipy.optimize import linprog  # slow to load

    rows, columns = table.shape
    solved = linprog(
        c=[*np.zeros(rows), -1],
        A_ub=np.column_stack((-table.T, np.ones(columns))),
        b_ub=np.zeros(columns),
        A_eq=[[*np.ones(rows), 0]],
        b_eq=[1],
        bounds=[*[(0, None)] * rows, (None, None)],
    )
    shares = np.where(solved.x[:rows] > 1e-9, solved.x[:rows], 0)
    return [float(share) for share in shares / shares.sum()]


def nash_mixture(table: Sequence[Sequence[float]]) -> Equilibrium:
    """Solve the zero-sum game with a row for each policy and a column for each family."""
    payoffs = np.array(table, float)
    policies = _maximin(payoffs)
    return Equilibrium(policies, _maximin(-payoffs.T), float((policies @ payoffs).min()))
