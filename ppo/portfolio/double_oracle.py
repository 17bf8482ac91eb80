"""Double oracle (McMahan and others, 2003) with DQN best responses, and Q-mixing (Smith and others, 2020) beside it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import cast

import numpy as np
from msgspec import Struct

from env_service.client import Client
from env_service.environment.mixture_client import MixtureClient
from passopt.policy.network import Policy
from passopt.policy.proposers import PolicyProposer
from passopt.portfolio.game import Family, Payoffs, nash_mixture
from passopt.portfolio.portfolio import Portfolio, PortfolioMember, fit_classifier, portfolio_proposer
from ppo.checkpoint import Checkpoint, Logdir, Origin, RunProgress
from ppo.config import new_config
from ppo.console import say
from ppo.portfolio.record import MIXED_FOLDER, GameConfig, RunRecord
from ppo.servers.pool import ServerPool
from ppo.training import Trainer

PayoffTable = dict[str, list[float]]  # each policy's payoff in each family

_CHECKPOINTS = 5
_BATCH = 32
_DQN = {"algorithm": "dqn", "batch_size": _BATCH, "gamma": 0.7, "return_steps": 1}


@dataclass(frozen=True)
class Oracle:
    """Finds best responses: DQN trains on a mixture of families, and the checkpoint with the best payoff is kept."""

    client_for: Callable[[Sequence[float]], MixtureClient]
    payoffs: Payoffs
    record: RunRecord
    workers: int

    def best_response(self, mixture: Sequence[float], start: Policy, name: str) -> Policy:
        """Train or resume the run `name`, and return its best policy. `start` counts as its first checkpoint."""
        game, logdir = self.record.config, Logdir(self.record.folder / "runs" / name)
        period = max(1, game.steps // _BATCH // _CHECKPOINTS)
        settings = {"steps": game.steps, "episode_length": game.tries, "seed": game.seed, "checkpoint_period": period}
        settings_of_dqn = {**_DQN, **settings, "actor_learning_rate": game.learning_rate}
        with logdir.locked(), ServerPool.of([cast(Client, self.client_for(mixture))]) as pool:
            config = new_config(settings_of_dqn, from_a_policy=True)
            state = logdir.checkpoint() or Checkpoint(config, start, Origin("portfolio", {}), RunProgress(), {})
            trainer = Trainer(state, logdir, lambda policy: self.payoffs.against(PolicyProposer(policy), mixture))
            trainer.run(pool, self.workers)
        return logdir.best() or start


class Round(Struct, frozen=True):
    """One round of double oracle, as the report shows it."""

    value: float  # of the game so far
    families: list[float]  # the mixture that the response was trained against
    exploitability: float  # what the response adds. A lower bound, since DQN may miss a better one


def double_oracle(first: Policy, oracle: Oracle, record: RunRecord) -> tuple[Portfolio, PayoffTable, list[Round]]:
    """Add best responses until one adds little, saving the portfolio each round. Return it, its payoffs and rounds.

    Every family is in the table from the start, so only the policies' side needs an oracle.
    """
    policies, table, rounds = {"first": first}, PayoffTable(), list[Round]()
    with record.phase("payoff table"):
        table["first"] = oracle.payoffs.row(PolicyProposer(first))
    while True:
        with record.phase("Nash mixture"):
            nash = nash_mixture(list(table.values()))
        members = tuple(PortfolioMember(name, share) for name, share in zip(table, nash.policies, strict=True) if share)
        portfolio = Portfolio(members, tuple(policies[member.name] for member in members))
        portfolio.save(record.folder)
        if len(rounds) >= record.config.rounds or (rounds and rounds[-1].exploitability <= record.config.least_gain):
            return portfolio, table, rounds
        name, leader = f"round-{len(rounds) + 1}", max(table, key=lambda name: np.dot(table[name], nash.families))
        say(f"{name}: the worst family's payoff is {nash.value:.1%}; training a best response")
        with record.phase("best responses"):
            policies[name] = oracle.best_response(nash.families, policies[leader], name)
        with record.phase("payoff table"):
            table[name] = oracle.payoffs.row(PolicyProposer(policies[name]))
        added = round(float(np.dot(table[name], nash.families)) - nash.value, 9)
        rounds.append(Round(nash.value, nash.families, max(0.0, added)))


def q_mixing(first: Policy, families: Sequence[Family], oracle: Oracle, record: RunRecord) -> Portfolio:
    """Train a Q-function for each family, and weigh them as if all families were equally common."""
    members, policies = list[PortfolioMember](), []
    for family, alone in zip(families, np.eye(len(families)).tolist(), strict=True):
        name = re.sub(r"^\W|[^\w.+ -]", "_", family.name)[:60] or "_"
        while any(name.lower() == member.name.lower() for member in members):
            name = f"{name[:60]}-{len(members)}"
        members.append(PortfolioMember(name, 1))
        say(f"training the Q-function of {name}")
        with record.phase("Q-functions"):
            policies.append(oracle.best_response(alone, first, f"family-{name}"))
    with record.phase("classifier"):
        classifier = fit_classifier([[probe.task for probe in family.training] for family in families])
    return Portfolio(tuple(members), tuple(policies), classifier)


class PortfolioReport(Struct, frozen=True):
    """The report of `passopt portfolio`. Each list of payoffs or shares is in the order of `families`."""

    families: list[str]
    table: PayoffTable
    weights: dict[str, float]
    rounds: list[Round]
    exploitability: float  # in the last round
    check: PayoffTable  # payoffs on functions that decided nothing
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
    first: Policy, families: Sequence[Family], oracle: Oracle, check: Payoffs, record: RunRecord
) -> PortfolioReport:
    """Train by double oracle and by Q-mixing, and measure both on the functions of `check`."""
    portfolio, table, rounds = double_oracle(first, oracle, record)
    mixed = q_mixing(first, families, oracle, record)
    mixed.save(record.folder / MIXED_FOLDER)
    mixtures = {"portfolio": portfolio, "q-mixing": mixed}
    with record.phase("check"):
        checked = {"single": check.row(PolicyProposer(first))}
        checked |= {name: check.row(portfolio_proposer(each)) for name, each in mixtures.items()}
    return PortfolioReport(
        families=[family.name for family in families],
        table=table,
        weights={member.name: member.weight for member in portfolio.members},
        rounds=rounds,
        exploitability=rounds[-1].exploitability,
        check=checked,
        classifier_accuracy=_accuracy(mixed, families),
        seconds=record.seconds,
        config=record.config,
    )
