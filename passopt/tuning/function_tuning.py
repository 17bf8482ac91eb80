"""The search of the hot functions' passes: the proposer picks an edit for each, and one candidate tries them all."""

from collections.abc import Iterator
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from passopt.engines.interface import Measurement
from passopt.errors import CompileFailure
from passopt.policy.proposers import Proposal, Proposer
from passopt.tuning.allowance import Allowance
from passopt.tuning.arena import Failure
from passopt.tuning.hot_functions import WHOLE_RUN, Costs, HotFunctions
from passopt.tuning.program import FunctionId, Program

# With a noisy profiler a saving must show in a first run, and again in fresh ones. Both are shares of the whole run.
_WORTH_A_SECOND_LOOK, _WORTH_KEEPING = 0.005, 0.003
_FRESH_RUNS = 2

Trial = dict[FunctionId, tuple[Proposal, Measurement]]


def _next_new(hot: HotFunctions, function: FunctionId, proposals: Iterator[Proposal]) -> Trial:
    """The next proposal that gives new IR, if there is any."""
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


def _settled(hot: HotFunctions, program: Program, trial: Trial) -> Costs:
    """Costs in which a saving that may be noise is no saving."""
    before, costs = hot.costs, hot.measure(program, trial)
    if not hot.arena.profiler.noisy:
        return costs
    hopeful = [function for function in trial if before[function] - costs[function] > _WORTH_A_SECOND_LOOK * WHOLE_RUN]
    runs = [hot.measure(program, trial) for _ in range(_FRESH_RUNS if hopeful else 0)]
    fresh = {function: fmean(run[function] for run in runs) for function in hopeful}
    kept = {function: cost for function, cost in fresh.items() if before[function] - cost > _WORTH_KEEPING * WHOLE_RUN}
    return {function: max(cost, before[function] + 1) for function, cost in costs.items()} | kept


def tune_functions(hot: HotFunctions, proposer: Proposer, allowance: Allowance, seed: int) -> None:
    """Leaves the best list of each function in its episode."""
    streams = {
        function: proposer.proposals(episode, np.random.default_rng((seed, index)))
        for index, (function, episode) in enumerate(hot.episodes.items())
    }
    while allowance.left:
        trial: Trial = {}
        for function, proposals in streams.items():
            trial |= _next_new(hot, function, proposals)
        if not trial:
            return
        allowance.spend()
        try:
            with hot.arena.program(hot.plans({f: proposal.passes for f, (proposal, _) in trial.items()})) as program:
                costs = _settled(hot, program, trial)
        except Failure:
            costs = {}
        for function, (proposal, seen) in trial.items():
            measured = replace(seen, size=max(1, round(costs[function]))) if costs else None
            hot.episodes[function].record(proposal.passes, measured, proposal.action)
