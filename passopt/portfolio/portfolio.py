"""A portfolio of policies, and how it chooses tries: its members take turns, or their Q-values are mixed.

On disk it is `portfolio.json`, and a policy folder for each member under `members`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from passopt.driver.policies import PORTFOLIO_FILE
from passopt.engines.features import FEATURE_NAMES
from passopt.errors import InputError, LimitError
from passopt.plans.task import FunctionTask
from passopt.policy.actions import ActionSet
from passopt.policy.advice import Advice, Question
from passopt.policy.episode import ARCHITECTURES, Episode
from passopt.policy.network import Floats, Policy, load_policy
from passopt.policy.proposers import PolicyProposer, Proposal, fading_priority, open_masks
from passopt.storage import read_bytes, read_versioned, write_json

_WIDTH = len(FEATURE_NAMES) + len(ARCHITECTURES)
_PENALTY = 0.02
_DEVIATION_FLOOR = 0.2
PORTFOLIO_VERSION = 1
MAX_MEMBERS = 64
MAX_SPEC_BYTES = 4 << 20
MEMBER_NAME = re.compile(r"\w[\w.+ -]{0,63}")


def family_inputs(task: FunctionTask) -> NDArray[np.float64]:
    return np.array([*np.log1p(task.slice.features), *(task.architecture == name for name in ARCHITECTURES)])


class Classifier(Struct, frozen=True, forbid_unknown_fields=True):
    """A logistic regression of family on features. It weighs families equally, so any mixture can be its prior."""

    kernel: tuple[tuple[float, ...], ...]  # a row for each family
    bias: tuple[float, ...]

    def check(self, families: int) -> None:
        if not (len(self.kernel) == len(self.bias) == families and all(len(row) == _WIDTH for row in self.kernel)):
            raise InputError("its classifier does not fit its members and this passopt's features")
        if not (np.abs([*np.ravel(self.kernel), *self.bias]) < 1e9).all():
            raise InputError("its classifier has weights that are out of range")

    def belief(self, task: FunctionTask, mixture: Sequence[float]) -> NDArray[np.float64]:
        """Return how likely each family is for `task`, if programs come from them in the shares of `mixture`."""
        logits = np.where(np.array(mixture) > 0, np.array(self.kernel) @ family_inputs(task) + self.bias, -np.inf)
        odds = np.exp(logits - logits.max()) * mixture
        return np.asarray(odds / odds.sum())


def fit_classifier(families: Sequence[Sequence[FunctionTask]]) -> Classifier:
    from scipy.optimize import minimize  # slow to load, and inference needs none of it
    from scipy.special import log_softmax

    inputs = np.array([family_inputs(task) for tasks in families for task in tasks])
    labels = np.repeat(np.eye(len(families)), [len(tasks) for tasks in families], axis=0)
    weights = labels / labels.sum(axis=0) / len(families)
    mean, deviation = inputs.mean(axis=0), np.maximum(inputs.std(axis=0), _DEVIATION_FLOOR)
    scaled = np.column_stack(((inputs - mean) / deviation, np.ones(len(inputs))))

    def loss(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        logs = log_softmax(scaled @ flat.reshape(-1, len(families)), axis=1)
        gradient = scaled.T @ (np.exp(logs) * weights.sum(axis=1, keepdims=True) - weights)
        return -(weights * logs).sum() + _PENALTY / 2 * flat @ flat, gradient.ravel() + _PENALTY * flat

    fitted = minimize(loss, np.zeros(scaled.shape[1] * len(families)), jac=True, method="L-BFGS-B").x
    *rows, bias = fitted.reshape(-1, len(families))
    kernel = np.array(rows).T / deviation
    return Classifier(tuple(map(tuple, kernel.tolist())), tuple((bias - kernel @ mean).tolist()))


class PortfolioMember(Struct, frozen=True, forbid_unknown_fields=True):
    """The name and weight of one policy in a portfolio."""

    name: str  # of its folder
    weight: Annotated[float, Meta(ge=0, le=1e9)]


class PortfolioSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: int = PORTFOLIO_VERSION
    members: tuple[PortfolioMember, ...]
    classifier: Classifier | None = None


@dataclass(frozen=True)
class Portfolio:
    """Policies with the same actions, which share a search's tries by their weights.

    With a `classifier`, each is a family's Q-function instead, and its weight is how common that family is.
    """

    members: tuple[PortfolioMember, ...]
    policies: tuple[Policy, ...]
    classifier: Classifier | None = None

    def __post_init__(self) -> None:
        if not any(member.weight for member in self.members):
            raise InputError("no member has a weight above 0")
        first = self.policies[0]
        for member, policy in zip(self.members, self.policies, strict=True):
            if (policy.objective, policy.action_names) != (first.objective, first.action_names):
                raise InputError(f"{member.name} has other actions than {self.members[0].name}")
        if self.classifier:
            self.classifier.check(len(self.members))

    @property
    def shares(self) -> list[float]:
        total = sum(member.weight for member in self.members)
        return [member.weight / total for member in self.members]

    def save(self, folder: Path) -> None:
        """Write the portfolio. The spec comes last, so it never names a member that is not there."""
        for member, policy in zip(self.members, self.policies, strict=True):
            policy.save(folder / "members" / member.name)
        spec = PortfolioSpec(members=self.members, classifier=self.classifier)
        write_json(folder / PORTFOLIO_FILE, msgspec.to_builtins(spec))


def load_portfolio(folder: Path, unchecked: bool = False) -> Portfolio:
    """Read the portfolio in `folder`, and check each member as any policy is checked."""
    read_bytes(folder / PORTFOLIO_FILE, MAX_SPEC_BYTES)
    spec = read_versioned(folder / PORTFOLIO_FILE, PortfolioSpec, "portfolio", PORTFOLIO_VERSION)
    try:
        if len(spec.members) > MAX_MEMBERS:
            raise LimitError(f"{len(spec.members)} members are past the limit of {MAX_MEMBERS}")
        if names := [member.name for member in spec.members if not MEMBER_NAME.fullmatch(member.name)]:
            raise InputError(f"{names[0]!r:.80} is not the name of a folder in members")
        policies = tuple(load_policy(folder / "members" / member.name, unchecked) for member in spec.members)
        return Portfolio(spec.members, policies, spec.classifier)
    except InputError as error:
        raise type(error)(f"cannot use the portfolio in {folder}: {error}") from error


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

    @property
    def looks(self) -> int:
        return PolicyProposer(self.policy).looks

    def advise(self, question: Question, rng: np.random.Generator) -> Advice:
        observed = replace(question, observe=cache(question.observe))
        each = [PolicyProposer(policy).advise(observed, rng) for policy in self.portfolio.policies]
        return Advice(*np.tensordot(self.portfolio.shares, each, 1))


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
