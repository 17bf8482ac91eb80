"""A portfolio on disk: `portfolio.json`, and a policy folder for each member under `members`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from passopt.errors import InputError, LimitError, PassoptError
from passopt.policy.network import Policy, load_policy
from passopt.portfolio.classifier import Classifier
from passopt.storage import read_bytes, read_versioned, write_json

PORTFOLIO_VERSION = 1
PORTFOLIO_FILE = "portfolio.json"
MAX_MEMBERS = 64
MAX_SPEC_BYTES = 4 << 20
MEMBER_NAME = re.compile(r"\w[\w.+ -]{0,63}")


class Member(Struct, frozen=True, forbid_unknown_fields=True):
    name: str  # of its folder
    weight: Annotated[float, Meta(ge=0, le=1e9)]


class PortfolioSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: int = PORTFOLIO_VERSION
    members: tuple[Member, ...]
    classifier: Classifier | None = None


@dataclass(frozen=True)
class Portfolio:
    """Members share the tries by their weights.

    With a `classifier`, each is a family's Q-function instead, and its weight is how common that family is.
    """

    members: tuple[Member, ...]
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
        """The spec is written last, so it never names a member that is not there."""
        for member, policy in zip(self.members, self.policies, strict=True):
            policy.save(folder / "members" / member.name)
        spec = PortfolioSpec(members=self.members, classifier=self.classifier)
        write_json(folder / PORTFOLIO_FILE, msgspec.to_builtins(spec))


def is_portfolio(folder: Path) -> bool:
    try:
        return (folder / PORTFOLIO_FILE).is_file()
    except OSError as error:
        raise PassoptError(f"cannot read {folder}: {error.strerror}") from error


def _check_members(members: Sequence[Member]) -> None:
    if len(members) > MAX_MEMBERS:
        raise LimitError(f"{len(members)} members are past the limit of {MAX_MEMBERS}")
    for member in members:
        if not MEMBER_NAME.fullmatch(member.name):
            raise InputError(f"{member.name!r:.80} is not the name of a folder in members")


def load_portfolio(folder: Path, unchecked: bool = False) -> Portfolio:
    """Each member is checked as any policy is."""
    read_bytes(folder / PORTFOLIO_FILE, MAX_SPEC_BYTES)
    spec = read_versioned(folder / PORTFOLIO_FILE, PortfolioSpec, "portfolio", PORTFOLIO_VERSION)
    try:
        _check_members(spec.members)
        policies = tuple(load_policy(folder / "members" / member.name, unchecked) for member in spec.members)
        return Portfolio(spec.members, policies, spec.classifier)
    except InputError as error:
        raise type(error)(f"cannot use the portfolio in {folder}: {error}") from error
