"""The game: one side picks a family and the other a policy, which wins its share of that family's best known gain."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from passopt.engines.pool import EnginePool
from passopt.mining.plays import played_sizes, stock_size
from passopt.mining.probe import Probe
from passopt.policy.proposers import Proposer
from passopt.search.budget import EFFORTS

Numbers = NDArray[np.float64]


class Payoffs:
    """For some functions of each family.

    A function's best known size is the least of every start, and of `reference` with the tries of default effort.
    """

    def __init__(
        self, families: Sequence[Sequence[Probe]], reference: Proposer, pool: EnginePool, tries: int, seed: int
    ) -> None:
        self._families, self._pool, self._tries, self._seed = families, pool, tries, seed
        actions = reference.actions
        usable = actions.starts[actions.available(pool.info.passes)[actions.starts]]

        def saved_by_a_start(probe: Probe) -> int:
            return round(stock_size(probe) * max(probe.gain(actions[index].passes) for index in usable))

        self._best_savings = [
            np.maximum(
                list(pool.threads.map(saved_by_a_start, probes)),
                self._savings(reference, probes, max(tries, EFFORTS["default"])),
            ).sum()
            for probes in families
        ]

    def _savings(self, proposer: Proposer, probes: Sequence[Probe], tries: int) -> Numbers:
        sizes = played_sizes(proposer, probes, self._pool, tries, self._seed)
        return np.asarray(np.subtract([stock_size(probe) for probe in probes], sizes), float)

    def in_family(self, proposer: Proposer, family: int) -> float:
        """Where no gain is known, nothing is missed."""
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
    """The mixture of rows whose worst column is best."""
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
    """Of the zero-sum game with a row for each policy and a column for each family."""
    payoffs = np.array(table, float)
    policies = _maximin(payoffs)
    return Equilibrium(policies, _maximin(-payoffs.T), float((policies @ payoffs).min()))
