"""A whole program's episode for speed: each step edits its hot functions, then builds, runs and profiles it."""

import copy
from contextlib import suppress
from typing import Self

from msgspec.structs import replace

from env_service.v1.environment_pb2 import FunctionState
from passopt.errors import CompileFailure
from passopt.policy.actions import STOP
from passopt.tuning.evaluator import Failure
from passopt.tuning.hot_functions import WHOLE_RUN, HotFunctions
from passopt.tuning.noise import WorkloadNoise, reward_scale
from passopt.tuning.program import FunctionId


class SpeedEpisode:
    def __init__(self, hot: HotFunctions, noise: WorkloadNoise | None, length: int, keep_best: bool) -> None:
        self.hot, self._noise, self._steps_left = hot.fork(), noise, length
        self.stopped = False
        for episode in self.hot.episodes.values():
            episode.length, episode.keep_best = episode.steps + length, keep_best

    @property
    def truncated(self) -> bool:
        return not (self._steps_left or self.stopped)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.hot = self.hot.fork()
        return twin

    def step(self, action: int) -> list[FunctionState]:
        if action == STOP:
            self.stopped = True
            return self.states()
        before = self.hot.costs
        changed, failure = self._apply(action)
        self._steps_left -= 1
        states = self.states()
        for state, function in zip(states, self.hot.episodes, strict=True):
            state.changed, state.failure = function in changed, failure
            state.reward = self._reward(function, before[function] - state.cost)
        return states

    def _apply(self, action: int) -> tuple[set[FunctionId], str]:
        """The functions whose IR changed, and why the step failed, if it did."""
        hot, failure = self.hot, ""
        lists = {f: episode.candidate(action) for f, episode in hot.episodes.items() if episode.mask()[action]}
        seen = {}
        for function, passes in lists.items():
            with suppress(CompileFailure):
                seen[function] = hot.preview(function, passes)
        if new := {f: lists[f] for f, found in seen.items() if found.digest not in hot.episodes[f].known}:
            try:
                with hot.evaluator.program(hot.plans(new)) as program:
                    costs = hot.measure(program, new)
                seen |= {function: replace(seen[function], size=max(1, round(costs[function]))) for function in new}
            except Failure as error:
                seen, failure = {}, error.reason
        return {
            function
            for function, episode in hot.episodes.items()
            if episode.record(lists.get(function, episode.passes), seen.get(function), action)
        }, failure

    def _reward(self, function: FunctionId, saved: float) -> float:
        sigma = WHOLE_RUN * self._noise.sigma_of(function) / self._noise.mean if self._noise else 0.0
        return reward_scale(saved, sigma) * saved / self.hot.first_costs[function]

    def states(self) -> list[FunctionState]:
        costs = self.hot.costs
        return [
            FunctionState(
                name=function.name,
                observation=episode.observation().astype("<f4", copy=False).tobytes(),
                mask=episode.mask().tobytes(),
                baseline_cost=self.hot.first_costs[function],
                cost=int(costs[function]),
                passes=self.hot.evaluator.pool.spell(",".join(episode.passes)),
                share=costs[function] / sum(costs.values()),
            )
            for function, episode in self.hot.episodes.items()
        ]
