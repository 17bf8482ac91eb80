"""An episode of one function with its costs, from which its rewards come."""

import copy
from typing import Self

from env_service.v1.environment_pb2 import FunctionState
from passopt.engines.interface import Measurement
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure
from passopt.policy.actions import STOP
from passopt.policy.episode import Episode


class RewardedEpisode:
    def __init__(self, episode: Episode, baseline: Measurement, pool: EnginePool) -> None:
        self.episode, self._baseline_cost, self._pool = episode, baseline.size, pool
        if episode.task.optimised:  # the search measures this first too, and it is no step of the client
            episode.record(episode.task.stock, baseline)
            episode.length += 1
        self._mask = episode.mask()

    @property
    def cost(self) -> int:
        return self.episode.current.size if self.episode.current else self._baseline_cost

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.episode = self.episode.fork()
        return twin

    def step(self, action: int) -> FunctionState:
        episode, before = self.episode, self.cost
        changed, failure = False, ""
        if action == STOP:
            episode.stopped = True
        elif not self._mask[action]:
            episode.record(episode.passes, None)
        else:
            passes, measurement = episode.candidate(action), None
            try:
                measurement = self._pool.attempt(episode.task.slice, passes, episode.known)
            except CompileFailure as error:
                failure = error.reason
            changed = episode.record(passes, measurement, action)
        self._mask = episode.mask()
        return self.state((before - self.cost) / max(1, self._baseline_cost), changed, failure)

    def state(self, reward: float = 0.0, changed: bool = False, failure: str = "") -> FunctionState:
        return FunctionState(
            name=self.episode.task.name,
            observation=self.episode.observation().astype("<f4", copy=False).tobytes(),
            mask=self._mask.tobytes(),
            baseline_cost=self._baseline_cost,
            cost=self.cost,
            reward=reward,
            passes=self._pool.spell(",".join(self.episode.passes)),
            changed=changed,
            failure=failure,
        )
