"""A program's hot functions, each with an episode of its own. One build and one run try an edit on each of them."""

import copy
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Self

from passopt.catalogue import Passes
from passopt.engines.interface import Measurement
from passopt.objectives.speed_staging import with_lists
from passopt.policy.actions import ActionSet
from passopt.policy.episode import Episode
from passopt.tuning.arena import Arena, Build, Plans, total
from passopt.tuning.profilers import Profile
from passopt.tuning.program import ELSEWHERE, FunctionId, Program

WHOLE_RUN = 1_000_000  # costs are millionths of the run in which every function has the stock passes
MOST_FUNCTIONS = 8
_HOT_SHARE = 0.02
_DIGESTS_KEPT = 4096

Lists = Mapping[FunctionId, Passes]
Costs = dict[FunctionId, float]


def charged(after: Costs, before: Costs, changed: Collection[FunctionId]) -> Costs:
    """The cost of each changed function. Those that seem to have saved pay for any rise in the others."""
    moved = max(0.0, sum(cost - before[function] for function, cost in after.items() if function not in changed))
    savings = {function: max(0.0, before[function] - after[function]) for function in changed}
    saved = sum(savings.values())
    return {function: after[function] + (moved * savings[function] / saved if saved else 0) for function in changed}


class HotFunctions:
    def __init__(self, arena: Arena, start: Build, actions: ActionSet) -> None:
        self.arena, self._plans, self.reference = arena, start.plans, start.program
        self._digest = lru_cache(_DIGESTS_KEPT)(self._digest_once)
        plans = start.plans
        profile, baseline = arena.compare(self.reference, arena.baseline)
        self.first_speedup = total(baseline) / total(profile)
        shares = {function: cost / total(profile) for function, cost in profile.items() if function.source in plans}
        hot = [f for f in sorted(shares, key=shares.__getitem__, reverse=True) if shares[f] >= _HOT_SHARE]
        info = arena.pool.info
        available = actions.available(info.passes, info.runs_modules)
        self.episodes = {
            function: Episode(task, actions, available, retry=False)
            for function in hot[:MOST_FUNCTIONS]
            for task in arena.files[function.source].tasks(plans[function.source], [function.name])
        }
        self.first_costs = {function: max(1, round(WHOLE_RUN * shares[function])) for function in self.episodes}
        for function, episode in self.episodes.items():
            episode.record(episode.passes, self.preview(function, episode.passes, self.first_costs[function]))

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.episodes = {function: episode.fork() for function, episode in self.episodes.items()}
        return twin

    @property
    def costs(self) -> Costs:
        """Of each hot function now, and of all the rest together."""
        hot = {function: float(episode.current.size) for function, episode in self.episodes.items() if episode.current}
        return hot | {ELSEWHERE: max(0, WHOLE_RUN - sum(self.first_costs.values()))}

    @property
    def speedup(self) -> float:
        """Over the baseline, by the profiler."""
        return self.first_speedup * WHOLE_RUN / sum(self.costs.values())

    def preview(self, function: FunctionId, passes: Passes, cost: int = 0) -> Measurement:
        """The IR that `passes` give. Where the episode knows it, the digest alone: it needs no run."""
        if not cost and (digest := self._digest(function, passes)) in self.episodes[function].known:
            return Measurement(digest)
        file, plan = self.arena.files[function.source], self._plans[function.source]
        return file.preview(with_lists(plan, {function.name: passes}), self.episodes[function].task.slice, cost)

    def _digest_once(self, function: FunctionId, passes: Passes) -> bytes:
        file, plan = self.arena.files[function.source], self._plans[function.source]
        return file.digest(with_lists(plan, {function.name: passes}), self.episodes[function].task.slice)

    def plans(self, trial: Lists | None = None) -> Plans:
        """With each function's best list so far, or the one on trial."""
        lists = {function: episode.passes for function, episode in self.episodes.items()} | dict(trial or {})
        return {
            source: with_lists(plan, {f.name: passes for f, passes in lists.items() if f.source == source})
            for source, plan in self._plans.items()
        }

    def measure(self, program: Program, changed: Collection[FunctionId]) -> Costs:
        """One run's costs of the changed functions."""
        profile, reference = self.arena.compare(program, self.reference)
        scale = WHOLE_RUN / total(reference)
        after = {
            # A busy machine slows each function in its own way, so each is held against itself.
            function: profile.get(function, 0) * (first / reference[function] if reference.get(function) else scale)
            for function, first in self.first_costs.items()
        }
        before = self.costs
        after[ELSEWHERE] = before[ELSEWHERE] + scale * (self._rest(profile) - self._rest(reference))
        return charged(after, before, changed)

    def _rest(self, profile: Profile) -> float:
        return sum(cost for function, cost in profile.items() if function not in self.episodes)
