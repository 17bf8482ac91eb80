"""How a portfolio chooses tries: its members take turns, or their Q-values are mixed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from passopt.levers.inlining import Override
from passopt.policy.actions import ActionSet
from passopt.policy.episode import Episode
from passopt.policy.network import Floats, Policy
from passopt.policy.proposers import PolicyProposer, Proposal, fading_priority, open_masks
from passopt.portfolio.portfolio import Portfolio, load_portfolio


@dataclass(frozen=True)
class PortfolioProposer:
    """Draws a member by weight for each try. All see the one episode, so none repeats another's try."""

    portfolio: Portfolio

    @property
    def policy(self) -> Policy:
        """The first member, whose objective and actions all share."""
        return self.portfolio.policies[0]

    @property
    def actions(self) -> ActionSet:
        return self.policy.actions

    def proposals(self, episode: Episode, rng: np.random.Generator) -> Iterator[Proposal]:
        sources = [PolicyProposer(policy).proposals(episode, rng) for policy in self.portfolio.policies]
        shares = self.portfolio.shares
        while proposal := next(sources[rng.choice(len(sources), p=shares)], None):
            yield proposal

    def override_scores(
        self, overrides: Sequence[Override], architecture: str, rng: np.random.Generator
    ) -> list[float]:
        scores = [
            PolicyProposer(policy).override_scores(overrides, architecture, rng) for policy in self.portfolio.policies
        ]
        return [float(score) for score in np.dot(self.portfolio.shares, scores)]


@dataclass(frozen=True)
class QMixingProposer(PortfolioProposer):
    """Takes the action with the best Q-value, averaged over the families by the belief that the function is theirs."""

    def proposals(self, episode: Episode, rng: np.random.Generator) -> Iterator[Proposal]:
        policies, classifier = self.portfolio.policies, self.portfolio.classifier
        assert classifier
        belief = classifier.belief(episode.task, self.portfolio.shares)
        memories: list[Floats | None] = [None for _ in policies]
        for mask in open_masks(episode):
            observation = episode.observation()
            scores = [policy.scores(observation, memory) for policy, memory in zip(policies, memories, strict=True)]
            memories = [each.memory for each in scores]
            action = int(np.argmax(np.where(mask, belief @ [each.actions for each in scores], -np.inf)))
            value = float(belief @ [policy.value(observation) for policy in policies])
            yield Proposal(episode.candidate(action), fading_priority(episode) * (0.5 + max(0.0, value)), action)


def portfolio_proposer(portfolio: Portfolio) -> PortfolioProposer:
    return QMixingProposer(portfolio) if portfolio.classifier else PortfolioProposer(portfolio)


def open_portfolio(folder: Path, unchecked: bool = False) -> PortfolioProposer:
    """Return the proposer for a `--policy` folder that holds a portfolio."""
    return portfolio_proposer(load_portfolio(folder, unchecked))
