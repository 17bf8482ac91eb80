"""A stand-in for the client of a server that is not trusted. It keeps each episode, and refuses what cannot be true."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from env_service.client import Client
from env_service.replies import FunctionState, ResetResult, StepResult
from passopt.policy.actions import STOP
from passopt.policy.network import Policy

_LARGEST_FEATURE = 100.0  # they are logarithms and shares
_FAILURES = (None, "crash", "timeout", "memory", "error")


class Disagreement(Exception):
    """What the server said is not what the compiler does."""


@dataclass(frozen=True)
class Transcript:
    length: int
    keep_best: bool
    opened: ResetResult
    steps: list[tuple[int, StepResult]] = field(default_factory=list)


class Witness:
    """For one job. Every reset asks for the function, so the server cannot tell which episodes will be checked."""

    def __init__(self, client: Client, policy: Policy) -> None:
        self._client, self._policy = client, policy
        self.transcripts: list[Transcript] = []
        self._open: dict[str, Transcript] = {}

    def reset(self, seed: int, split: str, length: int, keep_best: bool = True, **options: Any) -> ResetResult:
        try:
            opened = self._client.reset(seed, split, length, keep_best, include_task=True, **options)
        except ValueError as error:
            raise Disagreement("an observation is not a list of numbers") from error
        state = self._sound(opened.functions)
        if opened.episode_id in self._open or state.reward:
            raise Disagreement("a new episode had already begun")
        self._open[opened.episode_id] = transcript = Transcript(length, keep_best, opened)
        self.transcripts.append(transcript)
        return opened

    def step(self, episode_id: str, action: int) -> StepResult:
        transcript = self._open[episode_id]
        try:
            result = self._client.step(episode_id, action)
        except ValueError as error:
            raise Disagreement("an observation is not a list of numbers") from error
        (before,) = (transcript.steps[-1][1] if transcript.steps else transcript.opened).functions
        after = self._sound(result.functions)
        if after.baseline_cost != before.baseline_cost or result.speedup or result.terminated != (action == STOP):
            raise Disagreement("a step does not follow from the one before")
        if not math.isclose(after.reward, (before.cost - after.cost) / max(1, after.baseline_cost), abs_tol=1e-9):
            raise Disagreement("a reward is not the change in cost")
        transcript.steps.append((action, result))
        return result

    def close_episode(self, episode_id: str) -> None:
        self._client.close_episode(episode_id)

    def _sound(self, states: tuple[FunctionState, ...]) -> FunctionState:
        shapes = [(len(state.observation), len(state.mask)) for state in states]
        if shapes != [(len(self._policy.features), len(self._policy.action_names))]:
            raise Disagreement("a reply does not have the shape that the server described")
        if not (np.abs(states[0].observation) < _LARGEST_FEATURE).all() or states[0].failure not in _FAILURES:
            raise Disagreement("a reply has values that no function has")
        return states[0]
