"""The objective of size: the cost is the unit's bytes, and a result must have fewer than the baseline."""

from dataclasses import replace
from typing import TYPE_CHECKING

from passopt.catalogue import PREPARE
from passopt.compiler.toolchain import taken_by
from passopt.levers.codegen_options import CodegenOptions, first_options
from passopt.levers.early_pipeline import EarlyPipeline, usual_pipeline
from passopt.levers.function_passes import FunctionPasses
from passopt.levers.inlining import Inlining
from passopt.levers.late_pipeline import LATE_PIPELINES, LatePipeline
from passopt.objectives.objective import Objective
from passopt.plans.plan import ModuleStage, Plan
from passopt.search.budget import Budget
from passopt.search.evaluator import Candidate, Evaluator

if TYPE_CHECKING:
    from passopt.policy.proposers import Proposer


class SizeObjective(Objective):
    """Makes one unit smaller."""

    name, level = "size", "-Oz"
    never_larger = True
    levers = (EarlyPipeline(), CodegenOptions(), Inlining(), FunctionPasses(), LatePipeline())

    def first_plan(self) -> Plan:
        unit, info = self.unit, self.pool.info
        # A frozen function needs the compiler's own code generator too, or its code would change after all.
        options = (
            () if self.frozen else taken_by(unit.compiler, first_options(unit.baseline.architecture, self.secrets))
        )
        pipeline = self.pool.spell(usual_pipeline(self.source.functions))
        return Plan(
            engine=info.name,
            llvm=info.llvm_version,
            fingerprint=self.fingerprint,
            stage=ModuleStage(PREPARE, {}, pipeline, options) if self.may_restage else ModuleStage(backend=options),
            frozen=tuple(sorted(self.frozen)),
            ending=LATE_PIPELINES["plain"] if info.runs_modules else "",
        )

    def _evaluator(self, budget: Budget, plan: Plan | None = None) -> Evaluator:
        return replace(super()._evaluator(budget), size_to_beat=self.unit.baseline.size)

    def _candidates(self, evaluator: Evaluator, proposer: "Proposer") -> list[Candidate]:
        from passopt.search.size_search import SizeSearch  # a replay does without NumPy

        return SizeSearch(evaluator, self.first_plan(), proposer, self.options).run()
