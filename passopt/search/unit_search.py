"""The search among choices for the whole unit. They are compared as whole objects, after the outliner."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from passopt.errors import CompileFailure
from passopt.plans.plan import Plan
from passopt.policy.advice import SETBACK, Question
from passopt.policy.defaults import ProjectDefaults
from passopt.policy.proposers import Proposer
from passopt.policy.unit_choices import UnitChoice, unit_choices, unit_observations
from passopt.search.evaluator import Candidate, Evaluator

_SCALE = 0.005  # of the baseline's size
# What a choice must save, of that size. A pipeline that does more leaves less to the search of each function.
_MARGINS = {"stage": 0.004, "ending": 0.0005, "backend": 0.0005}
_USUAL_SAVING = {"stage": 0.0018, "ending": 0.0007, "backend": 0.0007}  # of that size, on the training split
_FAILED = 1 << 30
_SURE_SAVING = 0.001  # that a choice must promise, to be taken unmeasured


class UnitSearch:
    """Changes `plan` one choice at a time."""

    def __init__(self, evaluator: Evaluator, plan: Plan) -> None:
        self._evaluator, self._builder, self.plan = evaluator, evaluator.builder, plan
        self._size = self._builder.unit.baseline.size
        self._built: dict[str, Candidate] = {}
        self._finished: dict[str, bytes] = {}
        self._flawed = cache(lambda key: self._flawed_bytes(self._built[key]))

    def question(self, choices: list[UnitChoice]) -> Question:
        builder, plan, code = self._builder, self.plan, self._evaluator.checker.baseline_code
        usual = [_USUAL_SAVING[choice.lever] * self._size for choice in choices]
        return Question("unit", lambda: unit_observations(builder, plan, choices, code), _SCALE * self._size, usual)

    def run(self, proposer: Proposer, builds: int, price: float, without: str, rng: np.random.Generator) -> None:
        """Take the choices that are sure to gain, and measure those that should save `price` bytes for a build."""
        if not (choices := [each for each in unit_choices(self._builder, self.plan) if each.lever != without]):
            return
        advice, settled, options = proposer.advise(self.question(choices), rng), set[str](), self.plan.early.backend
        profits = advice.if_tried - price if builds > 1 else np.zeros(len(choices))
        sure = advice.if_taken > np.maximum(profits, _SURE_SAVING * self._size)
        sure &= proposer.actions.defaults == ProjectDefaults()  # a project's own were measured on its code
        for at in np.argsort(-advice.if_taken, kind="stable"):
            if sure[at] and (choice := choices[at]).lever not in settled:
                settled |= {choice.lever} - {"backend"}
                self.plan = choice.applied(self.plan, self._builder)
        wanted = [choices[at] for at in np.argsort(-profits, kind="stable") if profits[at] > 0 and not sure[at]]
        # An option is measured on the IR that it will meet.
        for choice in sorted(wanted[: max(0, builds - 1)], key=lambda each: each.lever != "stage"):
            if self.savings([choice])[0] > 0:
                self.plan = choice.applied(self.plan, self._builder)
        if self.plan.early.backend != options:  # other units' workers go too, so only if this one left some behind
            self._builder.pool.retire_idle_workers(keeping=self.plan.early.backend)

    def savings(self, choices: Sequence[UnitChoice]) -> list[float]:
        """Return the bytes that each of `choices` would save by itself, less its margin and the cost of its flaws."""
        found = []
        for choice in choices:
            try:
                old, new = self._build(self.plan), self._build(choice.applied(self.plan, self._builder), self.plan)
            except CompileFailure as failure:
                self._evaluator.budget.note(failure)
                found.append(0.0)
                continue
            before, after = (min(self._built[key].size, _FAILED) for key in (old, new))
            saved = before - after - _MARGINS[choice.lever] * self._size
            found.append(saved - SETBACK * (self._flawed(new) - self._flawed(old)) if saved > 0 else saved)
        return found

    def _build(self, plan: Plan, like: Plan | None = None) -> str:
        """Build `plan` unless that was done, and return its key. Other options than `like` has need no new IR."""
        builder, key = self._builder, plan.to_json()
        if key not in self._built:
            same = like and like.with_early(backend=plan.early.backend) == plan
            bitcode = self._finished[key] = self._finished[like.to_json()] if like and same else builder.finished(plan)
            self._built[key] = self._evaluator.build(plan, emit=lambda: builder.unit.emit(bitcode, plan.early.backend))
        return key

    def _flawed_bytes(self, candidate: Candidate) -> int:
        if not candidate.built:
            return 0
        flaws = self._evaluator.checker.flaws(candidate.built, linked=False)
        return sum(candidate.built.functions.get(name, 0) for name in set().union(*(flaw.functions for flaw in flaws)))
