"""Proposers choose the next try: the policy, or a control. The search loop is the same for all."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from passopt.catalogue import Passes
from passopt.policy.actions import STOP, ActionSet
from passopt.policy.advice import Advice, Question, advice_from, only_tried
from passopt.policy.episode import Episode
from passopt.policy.network import Policy

_TEMPERATURE = 0.2  # near greedy: a tried action is masked, so variety needs little noise
_REOPENINGS = 2
_LOOKS = 3
# Clipped rewards hide rare large gains, so a candidate is worth at least this share of its usual saving.
_LEAST_SHARES = {"function": 0.0, "inlining": 0.2, "unit": 0.8, "file": 0.2}


@dataclass(frozen=True)
class Proposal:
    passes: Passes
    priority: float  # the gain expected of it; only its ratio to other functions' counts
    action: int | None = None


class Proposer(Protocol):
    """Chooses what a search tries."""

    @property
    def actions(self) -> ActionSet: ...

    @property
    def looks(self) -> int:
        """How many lists it wants to see the IR of, to choose one try among them."""

    def proposals(self, episode: Episode, rng: np.random.Generator) -> Iterator[Proposal]:
        """Yield lists for one function. With one look, each is recorded in `episode` before the next is asked for."""

    def advise(self, question: Question, rng: np.random.Generator) -> Advice:
        """Return the bytes that each candidate of `question` is expected to save."""


def fading_priority(episode: Episode) -> float:
    """Return a priority that falls with each step, since most gains come early or soon after another gain."""
    return 1 / math.sqrt((1 + episode.steps) * (1 + episode.steps_since_gain))


def open_masks(episode: Episode) -> Iterator[NDArray[np.bool_]]:
    """Yield the mask of untried actions before each step, while there are any. Stop is left to the search."""
    for _ in range(1 + _REOPENINGS):
        while True:
            mask = episode.mask()
            mask[STOP] = False
            if not mask.any():
                break
            yield mask
        episode.reopen()


@dataclass(frozen=True)
class RandomProposer:
    """The control: the same levers, masks and budget, with each choice made at random."""

    actions: ActionSet

    looks = 1

    def proposals(self, episode: Episode, rng: np.random.Generator) -> Iterator[Proposal]:
        for mask in open_masks(episode):
            action = int(rng.choice(np.flatnonzero(mask)))
            yield Proposal(episode.candidate(action), fading_priority(episode), action)

    def advise(self, question: Question, rng: np.random.Generator) -> Advice:
        return only_tried(rng.permutation(question.usual) * rng.uniform(0.5, 1.5, len(question.usual)))


@dataclass(frozen=True)
class FixedProposer(RandomProposer):
    """The stronger control: every choice in the one order that suited the training split best."""

    def proposals(self, episode: Episode, rng: np.random.Generator) -> Iterator[Proposal]:
        for action in self.actions.starts[episode.mask()[self.actions.starts]].tolist():
            yield Proposal(episode.candidate(action), fading_priority(episode), action)

    def advise(self, question: Question, rng: np.random.Generator) -> Advice:
        return only_tried(question.usual)


@dataclass(frozen=True)
class PolicyProposer:
    """Proposes the untried action that a policy scores highest, with a little noise."""

    policy: Policy

    @property
    def actions(self) -> ActionSet:
        return self.policy.actions

    def proposals(self, episode: Episode, rng: np.random.Generator) -> Iterator[Proposal]:
        memory, action, repeats_left = None, STOP, 0
        for mask in open_masks(episode):
            observation = episode.observation()
            logits, repeats, memory = self.policy.scores(observation, memory)
            if repeats_left and mask[action]:
                repeats_left -= 1
            else:
                drawn = logits + _TEMPERATURE * rng.gumbel(size=len(mask))
                action, repeats_left = int(np.argmax(np.where(mask, drawn, -np.inf))), int(np.argmax(repeats))
            value = float(self.policy.value(observation))
            yield Proposal(episode.candidate(action), fading_priority(episode) * (0.5 + max(0.0, value)), action)

    @property
    def looks(self) -> int:
        stepwise = self.policy.lstm or self.policy.repeater  # these count on the result of each action before the next
        return _LOOKS if self.policy.advisor("function") and not stepwise else 1

    def advise(self, question: Question, rng: np.random.Generator) -> Advice:
        if not (advisor := self.policy.advisor(question.advisor)):
            return only_tried(question.usual)
        advice = advice_from(advisor.advise(question.observe()), question.scale)
        least = _LEAST_SHARES[question.advisor] * np.array(question.usual)
        return advice._replace(if_tried=np.maximum(advice.if_tried, least))
