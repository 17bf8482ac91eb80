"""The search: the policy proposes, the compiler measures, the best is kept, and the baseline is always a candidate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from passopt import catalogue, stages
from passopt.budget import EFFORTS, Budget
from passopt.engines.pool import EnginePool
from passopt.episode import Episode
from passopt.errors import CompileFailure, InputError
from passopt.function_search import search_functions
from passopt.inlining_search import InliningSearch
from passopt.objects import DEFAULT_FRAME_GROWTH, ObjectFile, grown_frames, objection
from passopt.outcome import Outcome
from passopt.plan import ModuleStage, Plan, check_plan
from passopt.proposers import Proposer
from passopt.staging import StagedModule, Staging
from passopt.unit import Unit, reason_to_decline

LEVERS = frozenset({"stage", "inlining", "functions", "endings"})

_STAGE_SHARE = 0.2  # of the budget, at most
_INLINING_SHARE = 0.25
_ENDING_SHARE = 0.07
_HEAVIER_STAGE_MARGIN = 0.005  # a stage that does more leaves less to the per-function search
_NO_OPTIMISATION = (
    "every function is marked optnone, as in IR from -O0, so no pass can change it: "
    "make the IR with clang -Oz -Xclang -disable-llvm-passes -emit-llvm"
)


@dataclass(frozen=True)
class SearchOptions:
    budget: int = EFFORTS["default"]  # tries for each function of the baseline, on average
    seed: int = 0
    frame_growth: int = DEFAULT_FRAME_GROWTH
    excluded: Callable[[str], bool] | None = None  # by symbol name: functions to leave as the compiler made them
    levers: frozenset[str] = LEVERS
    progress: Callable[[int, int], None] | None = None  # tries spent, and allowed. It may raise to end the search


@dataclass(frozen=True)
class _Candidate:
    plan: Plan
    built: ObjectFile | None
    flaw: str | None  # why it cannot stand in for the baseline, its size aside

    @property
    def size(self) -> float:
        return self.built.size if self.built and not self.flaw else math.inf


def _judge(plan: Plan, build: Callable[[], ObjectFile], staging: Staging, budget: Budget) -> _Candidate:
    try:
        built = build()
    except CompileFailure as failure:
        budget.note(failure)
        return _Candidate(plan, None, f"it did not compile: {failure}")
    return _Candidate(plan, built, objection(built, staging.unit.baseline, staging.frame_growth))


def _shortcoming(candidate: _Candidate, baseline: ObjectFile) -> str | None:
    if candidate.flaw or not candidate.built:
        return f"the candidate was refused: {candidate.flaw}"
    if candidate.built.size >= baseline.size:
        return "no candidate was smaller"
    if candidate.built.unshared_size > baseline.unshared_size:
        return "the candidate was smaller only in inline functions, so a link might have grown"
    return None


def _reason_to_keep_baseline(staging: Staging) -> str | None:
    if reason := reason_to_decline(staging.unit.flags):
        return reason
    if not staging.unit.baseline.functions:
        return "there are no functions to optimise"
    if all("optnone" in function.attributes for function in staging.source.functions.values()):
        return _NO_OPTIMISATION if staging.source.functions else "there are no functions to optimise"
    return None


def _blank_plan(pool: EnginePool) -> Plan:
    return Plan(engine=pool.info.name, llvm=pool.info.llvm_version)


class _Search:
    def __init__(self, staging: Staging, proposer: Proposer, options: SearchOptions, budget: Budget) -> None:
        self.staging, self.proposer, self.options, self.budget = staging, proposer, options, budget
        self.pool, self.baseline = staging.pool, staging.unit.baseline
        self.module_try = len(self.baseline.functions)  # a try of the whole module counts once for each
        self.rng = np.random.default_rng(options.seed)
        self.candidates: list[_Candidate] = []

    def run(self) -> list[_Candidate]:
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
            _blank_plan(self.pool),
            fingerprint=self.staging.fingerprint,
            stage=stage,
            default="" if stage.optimised else self.pool.spell(",".join(self.proposer.actions.general)),
            frozen=tuple(sorted(self.staging.frozen)),
            ending=stages.ENDINGS[self.first_ending] if self.pool.info.runs_modules else "",
        )

    @property
    def first_ending(self) -> str:
        return stages.DEFAULT_ENDING if "endings" in self.options.levers else "plain"

    def build(self, staged: StagedModule, plan: Plan) -> _Candidate:
        staging = self.staging
        candidate = _judge(plan, lambda: staging.unit.emit(staging.finish(staged, plan)), staging, self.budget)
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
        for name in [] if best.stage.optimised else [n for n in stages.STAGES if n != stages.DEFAULT_STAGE]:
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


def _outcome(
    unit: Unit, pool: EnginePool, candidates: list[_Candidate], budget: Budget, stale: bool = False
) -> Outcome:
    judged = [(_shortcoming(candidate, unit.baseline), candidate) for candidate in candidates]
    fallback, best = min(judged, key=lambda pair: (pair[0] is not None, pair[1].size))
    if fallback or not best.built:
        plan = replace(_blank_plan(pool), fingerprint=best.plan.fingerprint)
        return Outcome(unit.baseline, unit.baseline, plan, plan.engine, fallback, budget.spent, budget.timeouts, stale)
    return Outcome(unit.baseline, best.built, best.plan, pool.info.name, None, budget.spent, budget.timeouts, stale)


def _kept(unit: Unit, pool: EnginePool, reason: str, budget: Budget) -> Outcome:
    return Outcome(
        unit.baseline, unit.baseline, _blank_plan(pool), pool.info.name, reason, budget.spent, budget.timeouts
    )


def search(unit: Unit, pool: EnginePool, proposer: Proposer, options: SearchOptions) -> Outcome:
    """The smallest object found for `unit` within the budget, or its baseline and the reason."""
    staging = Staging(unit, pool, options.excluded, options.frame_growth)
    budget = Budget(options.budget * len(unit.baseline.functions))
    try:
        if reason := _reason_to_keep_baseline(staging):
            return _kept(unit, pool, reason, budget)
        return _outcome(unit, pool, _Search(staging, proposer, options, budget).run(), budget)
    except CompileFailure as failure:
        budget.note(failure)
        return _kept(unit, pool, f"the module stage failed: {failure}", budget)


def replay(unit: Unit, pool: EnginePool, plan: Plan, options: SearchOptions, unchecked: bool = False) -> Outcome:
    """Build `plan` with no search. It is held to all that a search's result is, so a stale one does no harm."""
    check_plan(plan, unchecked)
    staging, budget = Staging(unit, pool, options.excluded, options.frame_growth), Budget(0)
    if plan.stage and not pool.info.runs_modules and (plan.stage.prepare or plan.stage.pipeline or plan.ending):
        raise InputError(
            f"the plan needs the libllvm engine, and this is {pool.info.name}: install clang, or search anew"
        )
    try:
        if reason := _reason_to_keep_baseline(staging):
            return _kept(unit, pool, reason, budget)
        stale = bool(plan.fingerprint) and plan.fingerprint != staging.fingerprint
        if plan.stage is None:
            return Outcome(
                unit.baseline, unit.baseline, plan, pool.info.name, "the plan keeps the baseline", stale=stale
            )
        if staging.frozen and not plan.stage.optimised:
            return _kept(unit, pool, "the plan would change a function that is now excluded or placed", budget)
    except CompileFailure as failure:
        return _kept(unit, pool, f"the module stage failed: {failure}", budget)
    plan = plan.without_withdrawn()
    return _outcome(unit, pool, [_judge(plan, lambda: staging.build(plan), staging, budget)], budget, stale)
