"""The lever of each function's own list of passes."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from passopt import catalogue
from passopt.catalogue import Passes, split_pipeline
from passopt.plans.builder import Builder
from passopt.plans.lever import Decision, Lever, Recipe, Sampling
from passopt.plans.plan import AnyPlan, Plan

_LONGEST_RANDOM_LIST = 30


@dataclass(frozen=True)
class FunctionPasses(Lever):
    """Random lists are made of `choices`. The passes may use the module's `analyses`."""

    choices: Passes = catalogue.FUNCTION_PASSES
    analyses: str = ""

    name, cause = "function", "pass:     {passes} (number {position} of its passes)"

    def apply(self, plan: Plan, builder: Builder, recipe: Recipe) -> None:
        lists = {name: builder.spell(passes) for name, passes in plan.functions.items()}
        recipe.late = replace(recipe.late, analyses=self.analyses, frozen=builder.frozen.union(plan.frozen))
        default = builder.spell(plan.default)
        if self.analyses:  # they make a run slow, so the functions that a search leaves alone get one of their own
            recipe.shared.append(replace(recipe.late, functions=dict.fromkeys(lists, ""), default=default))
        recipe.late = replace(recipe.late, functions=lists, default="" if self.analyses else default)

    def check(self, plan: Plan, unchecked: bool) -> None:
        for passes in () if unchecked else {plan.default, *plan.functions.values()}:
            catalogue.check_passes(split_pipeline(passes))

    def without_withdrawn(self, plan: AnyPlan, secrets: bool) -> AnyPlan:
        lists = {name: catalogue.without_withdrawn(passes) for name, passes in plan.functions.items()}
        return replace(plan, default=catalogue.without_withdrawn(plan.default), functions=lists)

    def decisions(self, plan: Plan, functions: Sequence[str]) -> list[Decision]:
        """Return each pass on each function. Those with no function are for any that is not known by name."""
        return [
            Decision(self.name, name, each, position)
            for name in (*dict.fromkeys((*functions, *plan.functions)), None)
            for position, each in enumerate(split_pipeline(plan.default if name is None else plan.passes_of(name)), 1)
        ]

    def keeping(self, plan: AnyPlan, decisions: Sequence[Decision]) -> AnyPlan:
        lists: dict[str | None, list[str]] = {name: [] for name in plan.functions}
        for decision in decisions:
            lists.setdefault(decision.function, []).append(decision.passes)
        default = lists.pop(None, [])
        named = {str(name): ",".join(passes) for name, passes in lists.items() if passes != default}
        return replace(plan, functions=named, default=",".join(default))

    def draw(self, plan: AnyPlan, builder: Builder, sampling: Sampling) -> AnyPlan:
        rng = sampling.rng
        choices = [*(name for name in self.choices if name in builder.pool.info.passes), *sampling.extra_passes]

        def random_list() -> Sequence[str]:
            if not sampling.likely and rng.random() < 0.6:
                return rng.choices(choices, k=rng.randint(1, _LONGEST_RANDOM_LIST))
            # The stock list with edits is more like what a search keeps.
            share_kept, most_added = (0.85, 4) if sampling.likely else (0.7, 12)
            passes = [name for name in builder.stock_passes if name in choices and rng.random() < share_kept]
            for name in rng.choices(choices, k=rng.randint(1, most_added)):
                passes.insert(rng.randint(0, len(passes)), name)
            return passes

        names = [name for name in builder.staged(plan).functions if name not in builder.frozen]
        return replace(plan, default="", functions={name: builder.spell(",".join(random_list())) for name in names})
