"""Tries of a whole module. Each is a real object, and so a candidate for the result."""

from msgspec.structs import replace

from passopt.catalogue import STOCK
from passopt.checks.checker import Checker
from passopt.plans import size_pipelines
from passopt.plans.plan import ModuleStage, Plan
from passopt.plans.staging import StagedModule, Staging
from passopt.policy.actions import ActionSet
from passopt.search.budget import Budget
from passopt.search.options import SearchOptions
from passopt.search.verdict import Candidate, attempt, blank_plan


class WholeTries:
    def __init__(
        self, staging: Staging, actions: ActionSet, options: SearchOptions, budget: Budget, checker: Checker
    ) -> None:
        self.staging, self.options, self.budget, self.checker = staging, options, budget, checker
        self.defaults = actions.defaults
        self.general = actions.general if "functions" in options.levers else STOCK
        self.cost = len(staging.unit.baseline.functions)  # a try counts once for each function that it compiles
        self.candidates: list[Candidate] = []

    def allowance(self, share: float) -> int:
        """How many of them a share of the budget pays for."""
        return int(share * self.options.budget)

    def report(self) -> None:
        if self.options.progress:
            self.options.progress(self.budget.spent, self.budget.limit)

    def plan_for(self, stage: ModuleStage) -> Plan:
        """With the same passes for every function."""
        pool = self.staging.pool
        ending = self.defaults.ending_after(stage) if "endings" in self.options.levers else "plain"
        return replace(
            blank_plan(self.staging, self.staging.fingerprint),
            stage=stage,
            default="" if stage.optimised else pool.spell(",".join(self.general)),
            frozen=tuple(sorted(self.staging.frozen)),
            ending=size_pipelines.ENDINGS[ending] if pool.info.runs_modules else "",
        )

    def build(self, staged: StagedModule, plan: Plan, free: bool = False) -> Candidate:
        """Only the final object is `free`."""
        self.budget.spend_on_module(0 if free else self.cost)
        self.candidates.append(attempt(plan, lambda: self.staging.emit(staged, plan), self.budget))
        self.report()
        return self.candidates[-1]
