"""Proposers choose the next try: the policy, or the random control. The search loop is the same for all."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from passopt.catalogue import Passes
from passopt.levers.inlining import Override
from passopt.policy.actions import STOP, ActionSet
from passopt.policy.episode import ARCHITECTURES, Episode
from passopt.policy.network import Policy, forward

_TEMPERATURE = 0.2  # near greedy: a tried action is masked, so variety needs little noise
_REOPENINGS = 2


@dataclass(frozen=True)
class Proposal:
    passes: Passes
    priority: float  # the gain expected of it; only its ratio to other functions' counts
    action: int | None = None


class Proposer(Protocol):
    """Chooses the passes and the inlining overrides that a search tries."""

    @property
    def actions(self) -> ActionSet: ...

    def proposals(self, episode: Episode, rng: np.random.Generator) -> Iterator[Proposal]:
        """Yield tries for one function. The caller records each in `episode` before it asks for the next."""

    def override_scores(
        self, overrides: Sequence[Override], architecture: str, rng: np.random.Generator
    ) -> list[float]:
        """Return the bytes that each inlining override is expected to save."""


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


def override_inputs(overrides: Sequence[Override], architecture: str) -> NDArray[np.float32]:
    return np.array(
        [(*override.features, *(architecture == name for name in ARCHITECTURES)) for override in overrides], np.float32
    )


@dataclass(frozen=True)
class RandomProposer:
    """The control: the same levers, masks and budget, with each choice made at random."""

    actions: ActionSet

    def proposals(self, episode: Episode, rng: np.random.Generator) -> Iterator[Proposal]:
        for mask in open_masks(episode):
            action = int(rng.choice(np.flatnonzero(mask)))
            yield Proposal(episode.candidate(action), fading_priority(episode), action)

    def override_scores(
        self, overrides: Sequence[Override], architecture: str, rng: np.random.Generator
    ) -> list[float]:
        return [float(score) for score in rng.random(len(overrides))]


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

    def override_scores(
        self, overrides: Sequence[Override], architecture: str, rng: np.random.Generator
    ) -> list[float]:
        if not (self.policy.inliner and overrides):
            return RandomProposer(self.actions).override_scores(overrides, architecture, rng)
        scores = forward(self.policy.inliner, override_inputs(overrides, architecture))[:, 0]
        return [math.exp(min(float(score), 20)) for score in scores]
