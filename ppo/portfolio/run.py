"""One run of `passopt portfolio`, and its report."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from msgspec import Struct

from passopt.policy.network import Policy
from passopt.policy.proposers import PolicyProposer
from passopt.portfolio.game import Family, Payoffs
from passopt.portfolio.portfolio import Portfolio
from passopt.portfolio.proposers import portfolio_proposer
from ppo.portfolio.best_response import Oracle
from ppo.portfolio.double_oracle import Round, double_oracle, q_mixing
from ppo.portfolio.record import GameConfig, RunRecord


class PortfolioReport(Struct, frozen=True):
    """Each list of payoffs or shares is in the order of `families`."""

    families: list[str]
    table: dict[str, list[float]]
    weights: dict[str, float]
    rounds: list[Round]
    exploitability: float  # in the last round
    check: dict[str, list[float]]  # payoffs on functions that decided nothing
    classifier_accuracy: float  # on those, as a mean over families
    seconds: dict[str, float]
    config: GameConfig


def _accuracy(mixed: Portfolio, families: Sequence[Family]) -> float:
    classifier = mixed.classifier
    assert classifier
    return mean(
        mean(float(classifier.belief(probe.task, mixed.shares).argmax() == index) for probe in family.check)
        for index, family in enumerate(families)
    )


def train_portfolio(
    first: Policy,
    families: Sequence[Family],
    oracle: Oracle,
    check: Payoffs,
    record: RunRecord,
    folder: Path,
    mixed_folder: Path,
) -> PortfolioReport:
    solution = double_oracle(first, oracle, record, folder)
    mixed = q_mixing(first, families, oracle, record, folder)
    mixed.save(mixed_folder)
    proposers = {
        "single": PolicyProposer(first),
        "portfolio": portfolio_proposer(solution.portfolio),
        "q-mixing": portfolio_proposer(mixed),
    }
    with record.phase("check"):
        checked = {name: check.row(proposer) for name, proposer in proposers.items()}
    return PortfolioReport(
        families=[family.name for family in families],
        table=solution.table,
        weights={member.name: member.weight for member in solution.portfolio.members},
        rounds=solution.rounds,
        exploitability=solution.rounds[-1].exploitability,
        check=checked,
        classifier_accuracy=_accuracy(mixed, families),
        seconds=record.seconds,
        config=record.config,
    )
