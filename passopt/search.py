"""The search: the policy proposes, the compiler measures, the best is kept, and the baseline is always a candidate."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace as replace_field

import numpy as np
from msgspec.structs import replace

from passopt import stages
from passopt.budget import Budget
from passopt.catalogue import Passes, split_pipeline
from passopt.checks.repair import Repair
from passopt.checks.vetting import Vetting
from passopt.compiler.admission import reason_not_to_try
from passopt.engines.interface import Measurement
from passopt.engines.pool import EnginePool
from passopt.episode import Episode
from passopt.errors import CompileFailure
from passopt.function_search import record, search_functions
from passopt.inlining_search import InliningSearch
from passopt.options import LEVERS, SearchOptions
from passopt.outcome import Outcome
from passopt.plan import ModuleStage, Plan
from passopt.proposers import Proposer
from passopt.replay import replay
from passopt.stage_search import StageSearch
from passopt.staging import StagedModule, Staging
from passopt.unit import Unit
from passopt.verdict import Candidate, baseline_outcome, best_outcome, repaired
from passopt.whole_tries import WholeTries

__all__ = ["LEVERS", "SearchOptions", "replay", "search"]

_INLINING_SHARE = 0.25  # of the budget, at most
_ENDING_SHARE = 0.04
_REPAIR_TRIES = 6  # for a function of which no try passed the checks


def _search_inlining(tries: WholeTries, staged: StagedModule, proposer: Proposer) -> InliningSearch:
    options, architecture = tries.options, tries.staging.unit.baseline.architecture
    inlining = InliningSearch(tries.staging, staged, tries.general, tries.budget, tries.checker)
    rng = np.random.default_rng(options.seed)
    if "inlining" in options.levers and not staged.stage.optimised:
        inlining.run(
            lambda flips: proposer.flip_scores(flips, architecture, rng),
            tries=int(_INLINING_SHARE * tries.budget.limit),
            rounds=round(math.sqrt(options.budget)),
        )
        tries.report()
    return inlining


def _episodes(
    tries: WholeTries, staged: StagedModule, proposer: Proposer, names: Iterable[str] | None = None
) -> tuple[list[Episode], Vetting]:
    staging, info = tries.staging, tries.staging.pool.info
    available, tasks = proposer.actions.available(info.passes, info.runs_modules), staging.tasks(staged, names)
    vetting = Vetting(tries.checker, staging, staged)
    vetting.know(tasks)
    return [Episode(task, proposer.actions, available) for task in tasks], vetting


def _rescue(episode: Episode, pool: EnginePool, vetting: Vetting, first: Passes, tries: int = 1) -> None:
    """Try `first`, the stock passes and the mined lists: `tries` of them, and more until one passes the checks."""
    actions = episode.actions
    starts = (actions[int(index)].passes for index in actions.starts if episode.mask()[index])
    for number, passes in enumerate(list(dict.fromkeys((first, episode.task.stock, *starts)))[:_REPAIR_TRIES]):
        if not episode.current or number < tries:
            with suppress(CompileFailure):
                record(episode, passes, pool.attempt(episode.task.slice, passes, episode.known), vetting)


def _with_lists(plan: Plan, episodes: Iterable[Episode], pool: EnginePool) -> Plan:
    lists = plan.functions | {episode.task.name: pool.spell(",".join(episode.passes)) for episode in episodes}
    return replace(plan, functions={name: passes for name, passes in lists.items() if passes != plan.default})


def _put_back(
    tries: WholeTries, staged: StagedModule, plan: Plan, names: list[str], proposer: Proposer
) -> tuple[StagedModule, Plan]:
    """Give functions that no list could mend the compiler's own start, and find lists for all that this changes."""
    staging, pool, before = tries.staging, tries.staging.pool, staged.functions
    plan = Repair(staging, tries.checker).put_back(plan, names)
    assert plan.stage
    staged = staging.stage(plan.stage)
    changed = [
        name for name, now in staged.functions.items() if name not in before or before[name].digest != now.digest
    ]
    episodes, vetting = _episodes(tries, staged, proposer, changed)
    for episode in episodes:
        name = episode.task.name
        _rescue(
            episode,
            pool,
            vetting,
            split_pipeline(plan.passes_of(name)),
            _REPAIR_TRIES // 2 if name in plan.stage.stock else 1,
        )
    return staged, _with_lists(plan, (episode for episode in episodes if episode.current), pool)


def _search_passes(
    tries: WholeTries, staged: StagedModule, measured: Mapping[bytes, Measurement], proposer: Proposer, allowed: int
) -> Candidate:
    """Return the object in which each function has the best passes found. `measured` has tries of the general list."""
    pool, plan = tries.staging.pool, tries.plan_for(staged.stage)
    if "functions" not in tries.options.levers:
        return tries.build(staged, plan, free=True)
    episodes, vetting = _episodes(tries, staged, proposer)
    for episode in episodes:
        if measurement := measured.get(episode.task.slice.bitcode):
            record(episode, tries.general, measurement, vetting)
    search_functions(episodes, proposer, pool, tries.budget, allowed, tries.options.seed, tries.report, vetting)
    for episode in episodes:
        if episode.set_back:
            _rescue(episode, pool, vetting, episode.task.stock)
    plan = _with_lists(plan, (episode for episode in episodes if episode.steps), pool)
    failed = [episode.task.name for episode in episodes if episode.steps and not episode.current]
    if failed and not staged.stage.optimised:
        staged, plan = _put_back(tries, staged, plan, failed, proposer)
    return tries.build(staged, plan, free=True)


def _other_endings(tries: WholeTries) -> list[str]:
    if "endings" not in tries.options.levers or not tries.staging.pool.info.runs_modules or tries.staging.frozen:
        return []
    names = [name for name in stages.ENDINGS if name != tries.habits.ending]
    return [stages.ENDINGS[name] for name in names[: tries.allowance(_ENDING_SHARE)]]


def _search_again(tries: WholeTries, stage: ModuleStage, proposer: Proposer) -> Candidate:
    """Search the functions anew, where a repair has changed what all of them start from. It has a budget of its own."""
    again = WholeTries(
        tries.staging, proposer.actions, replace_field(tries.options, progress=None), Budget(tries.budget.limit // 2)
    )
    again.checker, staged = tries.checker, tries.staging.stage(stage)
    again.budget.measure_work_by(function.instructions for function in staged.functions.values())
    candidate = _search_passes(again, staged, {}, proposer, again.budget.left)
    tries.budget.timeouts += again.budget.timeouts
    return candidate


def _candidates(tries: WholeTries, proposer: Proposer) -> list[Candidate]:
    """Return those that have been checked and repaired, the searched one first."""
    staging, budget = tries.staging, tries.budget

    def judged(candidate: Candidate) -> Candidate:
        return repaired(candidate, staging, tries.checker, budget)

    inlining, endings = _search_inlining(tries, StageSearch(tries).run(), proposer), _other_endings(tries)
    rivals = list(tries.candidates)
    searched = _search_passes(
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


def search(unit: Unit, pool: EnginePool, proposer: Proposer, options: SearchOptions) -> Outcome:
    """The smallest object found for `unit` within the budget, or its baseline and the reason."""
    staging = Staging(unit, pool, options.excluded, options.frame_growth, options.no_secrets)
    budget = Budget(options.budget * len(unit.baseline.functions))
    try:
        if reason := reason_not_to_try(staging):
            return baseline_outcome(staging, reason, budget)
        return best_outcome(
            staging, _candidates(WholeTries(staging, proposer.actions, options, budget), proposer), budget
        )
    except CompileFailure as failure:
        budget.note(failure)
        return baseline_outcome(staging, f"the module stage failed: {failure}", budget)
