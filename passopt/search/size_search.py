"""The search: the policy proposes, the compiler measures, the best is kept, and the baseline is always a candidate."""

import math
from dataclasses import replace as replace_field

import numpy as np
from msgspec.structs import replace

from passopt.checks.checker import Checker
from passopt.compiler.unit import Unit
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure
from passopt.plans import size_pipelines
from passopt.plans.admission import reason_not_to_try
from passopt.plans.plan import ModuleStage
from passopt.plans.staging import StagedModule, Staging
from passopt.policy.proposers import Proposer
from passopt.search.budget import Budget
from passopt.search.inlining_search import InliningSearch
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome
from passopt.search.pass_search import search_passes
from passopt.search.stage_search import StageSearch
from passopt.search.verdict import Candidate, baseline_outcome, best_outcome, repaired
from passopt.search.whole_tries import WholeTries

_INLINING_SHARE = 0.25  # of the budget, at most
_ENDING_SHARE = 0.04


def _search_inlining(tries: WholeTries, staged: StagedModule, proposer: Proposer) -> InliningSearch:
    options, architecture = tries.options, tries.staging.unit.baseline.architecture
    inlining = InliningSearch(tries.staging, staged, tries.general, tries.budget, tries.checker)
    rng = np.random.default_rng(options.seed)
    if "inlining" in options.levers and not staged.stage.optimised:
        inlining.run(
            lambda overrides: proposer.override_scores(overrides, architecture, rng),
            tries=int(_INLINING_SHARE * tries.budget.limit),
            rounds=round(math.sqrt(options.budget)),
        )
        tries.report()
    return inlining


def _other_endings(tries: WholeTries) -> list[str]:
    if "endings" not in tries.options.levers or not tries.staging.pool.info.runs_modules or tries.staging.frozen:
        return []
    names = [name for name in size_pipelines.ENDINGS if name != tries.defaults.ending]
    return [size_pipelines.ENDINGS[name] for name in names[: tries.allowance(_ENDING_SHARE)]]


def _search_again(tries: WholeTries, stage: ModuleStage, proposer: Proposer) -> Candidate:
    """Search the functions anew, where a repair has changed what all of them start from. It has a budget of its own."""
    options, budget = replace_field(tries.options, progress=None), Budget(tries.budget.limit // 2)
    again, staged = (
        WholeTries(tries.staging, proposer.actions, options, budget, tries.checker),
        tries.staging.stage(stage),
    )
    budget.measure_work_by(function.instructions for function in staged.functions.values())
    candidate = search_passes(again, staged, {}, proposer, budget.left)
    tries.budget.timeouts += budget.timeouts
    return candidate


def _candidates(tries: WholeTries, proposer: Proposer) -> list[Candidate]:
    """Return those that have been checked and repaired, the searched one first."""
    staging, budget = tries.staging, tries.budget

    def judged(candidate: Candidate) -> Candidate:
        return repaired(candidate, staging, tries.checker, budget)

    inlining, endings = _search_inlining(tries, StageSearch(tries).run(), proposer), _other_endings(tries)
    rivals = list(tries.candidates)
    searched = search_passes(
        tries, inlining.staged, inlining.measured, proposer, budget.left - len(endings) * tries.cost
    )
    found = [best := judged(searched)]
    stage = best.plan.stage
    assert stage
    if best.built and not stage.optimised and (affordable := endings[: budget.left // tries.cost]):
        staged = staging.stage(stage, best.plan.frozen)
        rivals += [tries.build(staged, replace(best.plan, ending=ending)) for ending in affordable]
    start = stage if best.built else ModuleStage()
    if searched.size < staging.unit.baseline.size and start.optimised and start != inlining.staged.stage:
        found.append(judged(_search_again(tries, start, proposer)))
    if rivals and (rival := min(rivals, key=lambda each: each.size)).size < min(each.size for each in found):
        found.append(judged(rival))
    return found


def search(
    unit: Unit, pool: EnginePool, proposer: Proposer, options: SearchOptions, checker: type[Checker] = Checker
) -> Outcome:
    """Return the smallest object found for `unit` within the budget, or its baseline and the reason.

    Only the benchmark of the checks' cost gives another `checker`.
    """
    staging = Staging(unit, pool, options.excluded, options.frame_growth, options.no_secrets)
    budget = Budget(options.budget * len(unit.baseline.functions))
    try:
        if reason := reason_not_to_try(staging):
            return baseline_outcome(staging, reason, budget)
        tries = WholeTries(staging, proposer.actions, options, budget, checker(unit.baseline, staging.check_rules))
        return best_outcome(staging, _candidates(tries, proposer), budget)
    except CompileFailure as failure:
        budget.note(failure)
        return baseline_outcome(staging, f"the module stage failed: {failure}", budget)
