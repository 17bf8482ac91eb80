"""The search: the policy proposes, the compiler measures, the best is kept, and the baseline is always a candidate."""

import math

import numpy as np
from msgspec.structs import replace

from passopt import stages
from passopt.budget import Budget
from passopt.catalogue import STOCK
from passopt.compiler.admission import reason_not_to_try
from passopt.engines.pool import EnginePool
from passopt.episode import Episode
from passopt.errors import CompileFailure
from passopt.function_search import search_functions
from passopt.inlining_search import InliningSearch
from passopt.objects import grown_frames
from passopt.options import LEVERS, SearchOptions
from passopt.outcome import Outcome
from passopt.plan import Plan
from passopt.proposers import Proposer
from passopt.replay import replay
from passopt.stage_search import StageSearch
from passopt.staging import StagedModule, Staging
from passopt.unit import Unit
from passopt.verdict import baseline_outcome, best_outcome
from passopt.whole_tries import WholeTries

__all__ = ["LEVERS", "SearchOptions", "replay", "search"]

_INLINING_SHARE = 0.25  # of the budget, at most
_ENDING_SHARE = 0.04


def _search_inlining(tries: WholeTries, staged: StagedModule, proposer: Proposer) -> InliningSearch:
    options, architecture = tries.options, tries.staging.unit.baseline.architecture
    inlining = InliningSearch(tries.staging, staged, tries.general, tries.budget)
    rng = np.random.default_rng(options.seed)
    if "inlining" in options.levers and not staged.stage.optimised:
        inlining.run(
            lambda flips: proposer.flip_scores(flips, architecture, rng),
            tries=int(_INLINING_SHARE * tries.budget.limit),
            rounds=round(math.sqrt(options.budget)),
        )
        tries.report()
    return inlining


def _search_passes(tries: WholeTries, inlining: InliningSearch, proposer: Proposer, allowed: int) -> Plan:
    pool, plan = tries.staging.pool, tries.plan_for(inlining.staged.stage)
    if "functions" not in tries.options.levers:
        return plan
    available = proposer.actions.available(pool.info.passes, pool.info.runs_modules)
    episodes = [Episode(task, proposer.actions, available) for task in tries.staging.tasks(inlining.staged)]
    for episode in episodes:
        if measurement := inlining.measured.get(episode.task.slice.bitcode):
            episode.record(tries.general, measurement)
    search_functions(episodes, proposer, pool, tries.budget, allowed, tries.options.seed, tries.report)
    chosen = {episode.task.name: pool.spell(",".join(episode.passes)) for episode in episodes if episode.current}
    return replace(plan, functions={name: passes for name, passes in chosen.items() if passes != plan.default})


def _other_endings(tries: WholeTries) -> list[str]:
    if "endings" not in tries.options.levers or not tries.staging.pool.info.runs_modules:
        return []
    names = ["outline"] if tries.staging.frozen else [name for name in stages.ENDINGS if name != tries.habits.ending]
    return [stages.ENDINGS[name] for name in names[: tries.allowance(_ENDING_SHARE)]]


def _build_final(tries: WholeTries, staged: StagedModule, plan: Plan) -> Plan:
    """A slice can miss a frame's growth. Such functions go back to the stock passes, and the object is built again."""
    built, staging = tries.build(staged, plan, free=True).built, tries.staging
    offenders = grown_frames(built, staging.unit.baseline, staging.frame_growth) if built else []
    if offenders and tries.budget.left >= tries.cost:
        stock = "" if staged.stage.optimised else staging.pool.spell(",".join(STOCK))
        plan = replace(plan, functions=plan.functions | dict.fromkeys(offenders, stock))
        tries.build(staged, plan)
    return plan


def search(unit: Unit, pool: EnginePool, proposer: Proposer, options: SearchOptions) -> Outcome:
    """The smallest object found for `unit` within the budget, or its baseline and the reason."""
    staging = Staging(unit, pool, options.excluded, options.frame_growth)
    budget = Budget(options.budget * len(unit.baseline.functions))
    tries = WholeTries(staging, proposer.actions, options, budget)
    try:
        if reason := reason_not_to_try(staging):
            return baseline_outcome(staging, reason, budget)
        inlining, endings = _search_inlining(tries, StageSearch(tries).run(), proposer), _other_endings(tries)
        plan = _search_passes(tries, inlining, proposer, budget.left - len(endings) * tries.cost)
        plan = _build_final(tries, inlining.staged, plan)
        for ending in endings[: budget.left // tries.cost]:
            tries.build(inlining.staged, replace(plan, ending=ending))
    except CompileFailure as failure:
        budget.note(failure)
        if not tries.candidates:
            return baseline_outcome(staging, f"the module stage failed: {failure}", budget)
    return best_outcome(staging, tries.candidates, budget)
