"""The search: the policy proposes, the compiler measures, the best is kept, and the baseline is always a candidate."""

import math

import numpy as np
from msgspec.structs import replace

from passopt import catalogue, stages
from passopt.budget import Budget
from passopt.engines.pool import EnginePool
from passopt.episode import Episode
from passopt.errors import CompileFailure
from passopt.function_search import search_functions
from passopt.inlining_search import InliningSearch
from passopt.objects import ObjectFile, grown_frames
from passopt.options import LEVERS, SearchOptions
from passopt.outcome import Outcome
from passopt.plan import ModuleStage, Plan
from passopt.proposers import Proposer
from passopt.replay import replay
from passopt.staging import StagedModule, Staging
from passopt.unit import Unit
from passopt.verdict import Candidate, baseline_outcome, best_outcome, blank_plan, judge, reason_not_to_try

__all__ = ["LEVERS", "SearchOptions", "replay", "search"]

_STAGE_SHARE = 0.2  # of the budget, at most
_INLINING_SHARE = 0.25
_ENDING_SHARE = 0.07
_HEAVIER_STAGE_MARGIN = 0.005  # a stage that does more leaves less to the per-function search


class _Search:
    def __init__(self, staging: Staging, proposer: Proposer, options: SearchOptions, budget: Budget) -> None:
        self.staging, self.proposer, self.options, self.budget = staging, proposer, options, budget
        self.pool, self.baseline = staging.pool, staging.unit.baseline
        self.module_try = len(self.baseline.functions)  # a try of the whole module counts once for each
        self.rng = np.random.default_rng(options.seed)
        self.candidates: list[Candidate] = []

    def run(self) -> list[Candidate]:
        staged = self.choose_stage()
        inlining = InliningSearch(self.staging, staged, self.proposer.actions.general, self.budget)
        if "inlining" in self.options.levers and not staged.stage.optimised:
            inlining.run(
                lambda flips: self.proposer.flip_scores(flips, self.baseline.architecture, self.rng),
                tries=int(_INLINING_SHARE * self.budget.limit),
                rounds=round(math.sqrt(self.options.budget)),
            )
            self.report()
        endings = self.other_endings()
        plan = self.plan_functions(inlining, self.budget.left - len(endings) * self.module_try)
        final = self.build(inlining.staged, plan)
        if final.built and final.flaw:
            plan = self.without_offenders(plan, final.built)
            if plan != final.plan:
                self.build(inlining.staged, plan)
        for ending in endings:
            if self.budget.take(self.module_try):
                self.build(inlining.staged, replace(plan, ending=ending))
        return self.candidates

    def report(self) -> None:
        if self.options.progress:
            self.options.progress(self.budget.spent, self.budget.limit)

    def module_tries(self, lever: str, share: float) -> int:
        wanted = lever in self.options.levers and self.pool.info.runs_modules
        return int(share * self.options.budget) if wanted else 0

    def base_plan(self, stage: ModuleStage) -> Plan:
        return replace(
            blank_plan(self.staging, self.staging.fingerprint),
            stage=stage,
            default="" if stage.optimised else self.pool.spell(",".join(self.proposer.actions.general)),
            frozen=tuple(sorted(self.staging.frozen)),
            ending=stages.ENDINGS[self.first_ending] if self.pool.info.runs_modules else "",
        )

    @property
    def first_ending(self) -> str:
        return stages.DEFAULT_ENDING if "endings" in self.options.levers else "plain"

    def build(self, staged: StagedModule, plan: Plan) -> Candidate:
        staging = self.staging
        candidate = judge(plan, lambda: staging.unit.emit(staging.finish(staged, plan)), staging, self.budget)
        self.candidates.append(candidate)
        self.report()
        return candidate

    def choose_stage(self) -> StagedModule:
        """Whole objects are compared here, since slices cannot show what the machine outliner would have shared."""
        best = self.staging.stage(self.staging.first_stage)
        tries = self.module_tries("stage", _STAGE_SHARE)
        if tries < 2:
            return best
        self.budget.take(self.module_try)
        size = self.build(best, self.base_plan(best.stage)).size
        if size == math.inf and not best.stage.optimised:
            edits = [lambda stage: ModuleStage()]
        else:
            edits = []
        edits.append(lambda stage: replace(stage, pipeline=",".join(filter(None, (stage.pipeline, stages.OUTLINING)))))
        first = stages.first_stage_name(self.staging.source.functions)
        for name in [] if best.stage.optimised else [n for n in stages.STAGES if n != first]:
            edits.append(lambda stage, name=name: _with_clean_up(stage, self.pool.spell(stages.STAGES[name])))
        for edit in edits[: tries - 1]:
            try:
                trial = self.staging.stage(edit(best.stage))
                if trial.functions == best.functions:
                    continue
            except CompileFailure as failure:
                self.budget.note(failure)
                continue
            self.budget.take(self.module_try)
            trial_size = self.build(trial, self.base_plan(trial.stage)).size
            if trial_size < size * (1 - _HEAVIER_STAGE_MARGIN):
                best, size = trial, trial_size
        return best

    def other_endings(self) -> list[str]:
        names = ["outline"] if self.staging.frozen else [n for n in stages.ENDINGS if n != stages.DEFAULT_ENDING]
        return [stages.ENDINGS[name] for name in names[: self.module_tries("endings", _ENDING_SHARE)]]

    def plan_functions(self, inlining: InliningSearch, tries: int) -> Plan:
        staged, actions = inlining.staged, self.proposer.actions
        plan = self.base_plan(staged.stage)
        if "functions" not in self.options.levers:
            return replace(plan, default="" if staged.stage.optimised else self.pool.spell(",".join(catalogue.STOCK)))
        available = actions.available(self.pool.info.passes, self.pool.info.runs_modules)
        episodes = [Episode(task, actions, available) for task in self.staging.tasks(staged)]
        if staged.stage.optimised:
            episodes = [episode for episode in self.pool.threads.map(self.at_baseline, episodes) if episode.current]
        for episode in episodes:
            if measurement := inlining.measured.get(episode.task.slice.bitcode):
                episode.adopt(actions.general, measurement)
        search_functions(episodes, self.proposer, self.pool, self.budget, tries, self.options.seed, self.report)
        chosen = {e.task.name: self.pool.spell(",".join(e.passes)) for e in episodes if e.current}
        return replace(plan, functions={name: passes for name, passes in chosen.items() if passes != plan.default})

    def at_baseline(self, episode: Episode) -> Episode:
        """In the compiler's own optimised IR, no passes is the baseline, and measuring that is free."""
        try:
            episode.adopt((), self.pool.attempt(episode.task.slice, ()))
        except CompileFailure as failure:
            self.budget.note(failure)
        return episode

    def without_offenders(self, plan: Plan, built: ObjectFile) -> Plan:
        """A slice can miss a frame's growth. Those functions go back to the stock passes."""
        stock = "" if plan.stage and plan.stage.optimised else self.pool.spell(",".join(catalogue.STOCK))
        offenders = grown_frames(built, self.baseline, self.options.frame_growth)
        return replace(plan, functions=plan.functions | dict.fromkeys(offenders, stock))


def _with_clean_up(stage: ModuleStage, pipeline: str) -> ModuleStage:
    outlining = f",{stages.OUTLINING}" if stage.pipeline.endswith(stages.OUTLINING) else ""
    return ModuleStage(stages.PREPARE, {}, pipeline + outlining)


def search(unit: Unit, pool: EnginePool, proposer: Proposer, options: SearchOptions) -> Outcome:
    """The smallest object found for `unit` within the budget, or its baseline and the reason."""
    staging = Staging(unit, pool, options.excluded, options.frame_growth)
    budget = Budget(options.budget * len(unit.baseline.functions))
    try:
        if reason := reason_not_to_try(staging):
            return baseline_outcome(staging, reason, budget)
        return best_outcome(staging, _Search(staging, proposer, options, budget).run(), budget)
    except CompileFailure as failure:
        budget.note(failure)
        return baseline_outcome(staging, f"the module stage failed: {failure}", budget)
