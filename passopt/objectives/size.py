"""The objective of size: the cost is the unit's bytes, and a result must have fewer than the baseline."""

from dataclasses import replace
from typing import TYPE_CHECKING

from passopt.catalogue import PREPARE
from passopt.checks.checker import Checker
from passopt.compiler.toolchain import taken_by
from passopt.levers.codegen_options import SHORT_TAILS, CodegenOptions, first_options
from passopt.levers.early_pipeline import SECOND_ROUND, EarlyPipeline, usual_pipeline
from passopt.levers.frame_pointers import FramePointers
from passopt.levers.function_passes import FunctionPasses
from passopt.levers.inlined_sites import InlinedSites
from passopt.levers.inlining import Inlining
from passopt.levers.late_pipeline import LATE_PIPELINES, LatePipeline
from passopt.levers.skipped_passes import SKIPPABLE, SkippedPasses
from passopt.objectives.objective import Objective
from passopt.plans.plan import ModuleStage, Plan
from passopt.search.budget import Budget
from passopt.search.evaluator import Candidate, Evaluator
from passopt.search.repair import Repair

if TYPE_CHECKING:
    from passopt.policy.proposers import Proposer


class SizeObjective(Objective):
    """Makes one unit smaller."""

    name, level = "size", "-Oz"
    never_larger = True
    levers = (
        *(EarlyPipeline(), CodegenOptions(), Inlining(), InlinedSites()),
        *(FunctionPasses(), FramePointers(), SkippedPasses(), LatePipeline()),
    )

    def first_plan(self) -> Plan:
        unit, info = self.unit, self.pool.info
        options = (
            () if self.unnamed else taken_by(unit.compiler, first_options(unit.baseline.architecture, self.secrets))
        )
        if self.frozen_branches:
            # A frozen function can be spared only these. The others would lay out its branches in another way.
            options = tuple(each for each in options if each in SKIPPABLE and self.can_skip)
        stage = ModuleStage(backend=options)
        if unit.from_linker:  # its inputs have had the compiler's passes already, so a lighter start would save nothing
            options = tuple(each for each in options if each != SHORT_TAILS)  # there it fails checks, and saves little
            stage = ModuleStage(pipeline="" if self.unnamed else self.pool.spell(SECOND_ROUND), backend=options)
        elif self.may_restage:
            stage = ModuleStage(
                PREPARE, pipeline=self.pool.spell(usual_pipeline(self.source.functions)), backend=options
            )
        plan = Plan(
            engine=info.name,
            llvm=info.llvm_version,
            fingerprint=self.fingerprint,
            stage=stage,
            frozen=tuple(sorted(self.frozen)),
            ending=LATE_PIPELINES["plain"] if info.runs_modules else "",
        )
        return Repair(self, Checker(unit.baseline, self.rules)).put_back(plan, self.frozen) if self.frozen else plan

    def evaluator(self, budget: Budget, plan: Plan | None = None) -> Evaluator:
        return replace(super().evaluator(budget), size_to_beat=int(self.unit.cost(self.unit.baseline)))

    def _candidates(self, evaluator: Evaluator, proposer: "Proposer") -> list[Candidate]:
        from passopt.search.size_search import SizeSearch  # a replay does without NumPy

        return SizeSearch(evaluator, self.first_plan(), proposer, self.options).run()
