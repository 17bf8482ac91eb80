"""Searching for the passes of a program's hot functions.

Each function has an episode of its own. One build and one run try an edit on all of them.
"""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Self

import numpy as np
from msgspec.structs import replace

from passopt.catalogue import Passes
from passopt.engines.interface import Measurement
from passopt.errors import CompileFailure
from passopt.levers.thresholds import with_lists
from passopt.objectives.speed import WHOLE_RUN
from passopt.policy.actions import ActionSet
from passopt.policy.episode import Episode
from passopt.policy.proposers import Proposal, Proposer
from passopt.tuning.evaluator import CandidateBudget, Failure, Plans, ProgramEvaluator, TunedBuild, total
from passopt.tuning.program import ELSEWHERE, FunctionId, LinkedProgram, Profile
from passopt.tuning.savings import charged, lasting

MOST_FUNCTIONS = 8
_HOT_SHARE = 0.02
_PREVIEWS_KEPT = 4096

Lists = Mapping[FunctionId, Passes]
Costs = dict[FunctionId, float]

_Edits = dict[FunctionId, tuple[Proposal, Measurement]]


class HotFunctions:
    """The episodes of a program's hottest functions, which all start from one build."""

    def __init__(self, evaluator: ProgramEvaluator, start: TunedBuild, actions: ActionSet) -> None:
        self.evaluator, self._plans, self.reference = evaluator, start.plans, start.program
        self._seen = lru_cache(_PREVIEWS_KEPT)(self._preview)
        plans = start.plans
        profile, baseline = evaluator.compare(self.reference, evaluator.baseline)
        self.first_speedup = total(baseline) / total(profile)
        shares = {function: cost / total(profile) for function, cost in profile.items() if function.source in plans}
        hot = [f for f in sorted(shares, key=shares.__getitem__, reverse=True) if shares[f] >= _HOT_SHARE]
        info = evaluator.pool.info
        available = actions.available(info.passes, info.runs_modules)
        self.episodes = {
            function: Episode(task, actions, available, retry=False)
            for function in hot[:MOST_FUNCTIONS]
            for task in evaluator.files[function.source].tasks(plans[function.source], [function.name])
        }
        self.first_costs = {function: max(1, round(WHOLE_RUN * shares[function])) for function in self.episodes}
        for function, episode in self.episodes.items():
            episode.record(episode.passes, self.preview(function, episode.passes, self.first_costs[function]))

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked.episodes = {function: episode.fork() for function, episode in self.episodes.items()}
        return forked

    @property
    def costs(self) -> Costs:
        """The current cost of each hot function, and under ELSEWHERE that of all the rest."""
        hot = {function: float(episode.current.size) for function, episode in self.episodes.items() if episode.current}
        return hot | {ELSEWHERE: max(0, WHOLE_RUN - sum(self.first_costs.values()))}

    @property
    def speedup(self) -> float:
        """The current speed-up over the baseline, by the profiler."""
        return self.first_speedup * WHOLE_RUN / sum(self.costs.values())

    def preview(self, function: FunctionId, passes: Passes, cost: int = 0) -> Measurement:
        """Describe the IR that `passes` give. If the episode knows its digest, it needs no run."""
        return replace(self._seen(function, passes), size=cost)

    def _preview(self, function: FunctionId, passes: Passes) -> Measurement:
        plan, task = with_lists(self._plans[function.source], {function.name: passes}), self.episodes[function].task
        return self.evaluator.files[function.source].preview(plan, task.slice)

    def plans(self, trial: Lists | None = None) -> Plans:
        """Return the files' plans with each function's best list so far, or with its list in `trial`."""
        lists = {function: episode.passes for function, episode in self.episodes.items()} | dict(trial or {})
        return {
            source: with_lists(plan, {f.name: passes for f, passes in lists.items() if f.source == source})
            for source, plan in self._plans.items()
        }

    def measure(self, program: LinkedProgram, changed: Collection[FunctionId]) -> Costs:
        """Run `program` once, and return the costs of the changed functions."""
        profile, reference = self.evaluator.compare(program, self.reference)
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


def _next_new(hot: HotFunctions, function: FunctionId, proposals: Iterator[Proposal]) -> _Edits:
    """Return the function's next proposal that gives new IR, or nothing if there is none."""
    episode = hot.episodes[function]
    for proposal in proposals:
        try:
            seen = hot.preview(function, proposal.passes)
        except CompileFailure:
            episode.record(proposal.passes, None, proposal.action)
            continue
        if seen.digest not in episode.known:
            return {function: (proposal, seen)}
        episode.record(proposal.passes, seen, proposal.action)
    return {}


def _refused(hot: HotFunctions, program: LinkedProgram, source: int, trial: _Edits) -> set[FunctionId]:
    """Return the edits in one source that fail a check. Where the flaw is in no edited function, that is all."""
    edited = {function for function in trial if function.source == source}
    flaws = hot.evaluator.files[source].checker.flaws(program.parts[source].object)
    return set().union(*({each for each in edited if each.name in flaw.functions} or edited for flaw in flaws))


def _settled(hot: HotFunctions, program: LinkedProgram, trial: _Edits) -> Costs:
    """Measure the edited functions. A saving that may be noise counts as none, and one that fails a check is left out.

    Most edits save nothing, so only those that would be kept are checked.
    """
    before, costs = hot.costs, hot.measure(program, trial)

    def saved(after: Costs) -> Costs:
        return {function: (before[function] - cost) / WHOLE_RUN for function, cost in after.items()}

    if hot.evaluator.profiler.noisy:
        found = lasting(saved(costs), lambda _: saved(hot.measure(program, trial)))
        costs = {function: max(cost, before[function] + 1) for function, cost in costs.items()}
        costs |= {function: before[function] - WHOLE_RUN * saving for function, saving in found.items()}
    sources = {function.source for function, cost in costs.items() if round(cost) <= before[function]}
    refused = set[FunctionId]().union(*(_refused(hot, program, source, trial) for source in sources))
    return {function: cost for function, cost in costs.items() if function not in refused}


def tune_functions(hot: HotFunctions, proposer: Proposer, budget: CandidateBudget, seed: int) -> None:
    """Try edits until the budget or the proposals run out. Each episode is left with its function's best list."""
    streams = {
        function: proposer.proposals(episode, np.random.default_rng((seed, index)))
        for index, (function, episode) in enumerate(hot.episodes.items())
    }
    while budget.left:
        trial: _Edits = {}
        for function, proposals in streams.items():
            trial |= _next_new(hot, function, proposals)
        if not trial:
            return
        budget.spend()
        costs, plans = Costs(), hot.plans({function: proposal.passes for function, (proposal, _) in trial.items()})
        with suppress(*Failure), hot.evaluator.program(plans, checked=False) as program:
            costs = _settled(hot, program, trial)
        for function, (proposal, seen) in trial.items():
            measured = replace(seen, size=max(1, round(costs[function]))) if function in costs else None
            hot.episodes[function].record(proposal.passes, measured, proposal.action)
