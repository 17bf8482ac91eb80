"""Double oracle (McMahan and others, 2003), and Q-mixing (Smith and others, 2020) beside it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import Struct

from passopt.policy.network import Policy
from passopt.policy.proposers import PolicyProposer
from passopt.portfolio.game import Family, nash_mixture
from passopt.portfolio.portfolio import Portfolio, PortfolioMember, fit_classifier
from ppo.console import say
from ppo.portfolio.best_response import Oracle
from ppo.portfolio.record import RunRecord


class Round(Struct, frozen=True):
    value: float  # of the game so far
    families: list[float]  # the mixture that the response was trained against
    exploitability: float  # what the response adds. A lower bound, since DQN may miss a better one


@dataclass(frozen=True)
class Solution:
    portfolio: Portfolio
    table: dict[str, list[float]]  # each policy's payoff in each family
    rounds: list[Round]


def double_oracle(first: Policy, oracle: Oracle, record: RunRecord, folder: Path) -> Solution:
    """Every family is in the table from the start, so only the policies' side needs an oracle.

    The portfolio in `folder` is brought up to date in each round.
    """
    policies, table, rounds = {"first": first}, dict[str, list[float]](), list[Round]()
    with record.phase("payoff table"):
        table["first"] = oracle.payoffs.row(PolicyProposer(first))
    while True:
        with record.phase("Nash mixture"):
            nash = nash_mixture(list(table.values()))
        members = tuple(PortfolioMember(name, share) for name, share in zip(table, nash.policies, strict=True) if share)
        portfolio = Portfolio(members, tuple(policies[member.name] for member in members))
        portfolio.save(folder)
        if len(rounds) >= record.config.rounds or (rounds and rounds[-1].exploitability <= record.config.least_gain):
            return Solution(portfolio, table, rounds)
        name, leader = f"round-{len(rounds) + 1}", max(table, key=lambda name: np.dot(table[name], nash.families))
        say(f"{name}: the worst family's payoff is {nash.value:.1%}; training a best response")
        with record.phase("best responses"):
            policies[name] = oracle.best_response(nash.families, policies[leader], folder / "runs" / name)
        with record.phase("payoff table"):
            table[name] = oracle.payoffs.row(PolicyProposer(policies[name]))
        rounds.append(
            Round(nash.value, nash.families, max(0.0, round(float(np.dot(table[name], nash.families)) - nash.value, 9)))
        )


def q_mixing(first: Policy, families: Sequence[Family], oracle: Oracle, record: RunRecord, folder: Path) -> Portfolio:
    """A Q-function for each family, weighted as if all were equally common."""
    members, policies = list[PortfolioMember](), []
    for family, alone in zip(families, np.eye(len(families)).tolist(), strict=True):
        name = re.sub(r"^\W|[^\w.+ -]", "_", family.name)[:60] or "_"
        while any(name.lower() == member.name.lower() for member in members):
            name = f"{name[:60]}-{len(members)}"
        members.append(PortfolioMember(name, 1))
        say(f"training the Q-function of {name}")
        with record.phase("Q-functions"):
            policies.append(oracle.best_response(alone, first, folder / "runs" / f"family-{name}"))
    with record.phase("classifier"):
        classifier = fit_classifier([[probe.task for probe in family.training] for family in families])
    return Portfolio(tuple(members), tuple(policies), classifier)
