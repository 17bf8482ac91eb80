"""An agent that was trained elsewhere, as the proposer of a search."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from passopt.errors import InputError
from passopt.policy.episode import Episode
from passopt.policy.proposers import PolicyProposer, Proposal, fading_priority, open_masks


class Agent(Protocol):
    """What `Options.policy` takes in the place of a folder."""

    def score_actions(self, observation: NDArray[np.float32], /) -> ArrayLike:
        """Return a number for each action of the environment, given its features. The highest legal one is tried."""


@dataclass(frozen=True)
class AgentProposer(PolicyProposer):
    """Lets an agent edit each function's passes. The policy makes every other choice, such as who gets the next try."""

    agent: Agent

    @property
    def looks(self) -> int:
        return 1  # its choice is what gets compiled

    def proposals(self, episode: Episode, rng: np.random.Generator) -> Iterator[Proposal]:
        for mask in open_masks(episode):
            observation, legal = episode.observation(), np.flatnonzero(mask)
            priority = fading_priority(episode) * (0.5 + max(0.0, float(self.policy.value(observation))))
            action = int(legal[np.argmax(self._scores(observation)[legal])])
            yield Proposal(episode.candidate(action), priority, action)

    def _scores(self, observation: NDArray[np.float32]) -> NDArray[np.float64]:
        returned = self.agent.score_actions(observation)
        wanted = f"score_actions must return {len(self.actions)} numbers, one for each action"
        try:
            scores = np.asarray(returned, np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"{wanted}: {error}") from error
        if scores.shape != (len(self.actions),):
            raise InputError(f"{wanted}, but their shape is {scores.shape}")
        if np.isnan(scores).any():
            raise InputError(f"{wanted}, but one is NaN")
        return scores
