"""The episodes that train the advisors. Each puts a real search's candidates before one advisor, round by round.

Rewards are measured with the safety checks on: a candidate that fails one loses what its repair would.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from passopt.corpus.sampling import TaskSampler
from passopt.engines.interface import InliningDecision, Measurement
from passopt.errors import CompileFailure, InputError
from passopt.levers.frame_pointers import with_usual_frame_pointers
from passopt.plans.plan import ModuleStage, Plan
from passopt.policy.advice import LEAVE, SETBACK, Question, reward
from passopt.policy.network import Floats, load_policy
from passopt.policy.proposers import PolicyProposer, Proposer
from passopt.policy.unit_choices import unit_choices
from passopt.policy.variants import Variant
from passopt.search.budget import Budget
from passopt.search.evaluator import Evaluator
from passopt.search.function_search import open_searches
from passopt.search.function_tries import FunctionTries
from passopt.search.inlining_search import SMALLEST_SAVING, InliningSearch, apart
from passopt.search.size_search import starting_plan
from passopt.search.unit_search import UnitSearch

# The bytes of a unit's baseline. A larger one costs more for each sample, since its module is read again and again.
_UNIT_BYTES = {"function": 60_000, "inlining": 40_000, "unit": 12_000}
_DRAWS_BEFORE_GIVING_UP = 60
_OWN_IR_SHARE = 0.08  # of the episodes that start from the compiler's own IR, as a second search does
_FUNCTIONS, _FUNCTION_ROUNDS = 12, 4
_INSTRUCTIONS = range(8, 700)
_INLINING_ROUNDS: tuple[InliningDecision, ...] = ("never", "never", "always", "always", "always", "always", "always")
_LARGEST_AFFECTED = 1500  # instructions
_UNIT_CHOICES = 10


class Consultation(Protocol):
    """One advisor's episode on one unit. It is over once it has no candidates."""

    program: str  # the project and the file
    target: str

    @property
    def tries(self) -> int:
        """Those spent so far, as a search counts them."""

    @property
    def names(self) -> list[str]:
        """A few words on each open candidate."""

    @property
    def observations(self) -> Floats:
        """A row for each open candidate, with the advisor's `ADVISOR_FEATURES`."""

    def answer(self, advice: Sequence[int]) -> list[float]:
        """Follow the advice on each open candidate, return the reward of each, and open the next round."""


class _OnUnit(ABC):
    """A Consultation whose subclass asks the questions of a round, and measures what their candidates save."""

    program = target = ""

    def __init__(self, evaluator: Evaluator, rng: np.random.Generator) -> None:
        self._evaluator, self._rng, self._round = evaluator, rng, 0
        self.names: list[str] = []
        self._questions: list[Question] = []

    @abstractmethod
    def ask(self) -> None:
        """Set the names and questions of the next round, or leave them empty if there is none."""

    @abstractmethod
    def _savings(self, wanted: list[bool]) -> list[float]:
        """Return the bytes that each `wanted` candidate saves, and 0 for the others. Go on as a search might."""

    @property
    def tries(self) -> int:
        return self._evaluator.budget.spent

    @property
    def observations(self) -> Floats:
        return np.concatenate([question.observe() for question in self._questions])

    def answer(self, advice: Sequence[int]) -> list[float]:
        scales = [question.scale for question in self._questions for _ in question.usual]
        savings = self._savings([each != LEAVE for each in advice])
        self.names, self._questions, self._round = [], [], self._round + 1
        self.ask()
        return list(map(reward, advice, savings, scales))


class _Functions(_OnUnit):
    def __init__(self, evaluator: Evaluator, plan: Plan, proposer: Proposer, rng: np.random.Generator) -> None:
        super().__init__(evaluator, rng)
        functions = evaluator.builder.staged(plan).functions
        names = [name for name, each in functions.items() if each.instructions in _INSTRUCTIONS]
        keys = rng.exponential(size=len(names)) / np.sqrt([functions[name].instructions for name in names])
        drawn = [names[at] for at in np.argsort(keys)[:_FUNCTIONS]]
        self._searches = open_searches(evaluator, plan, proposer, int(rng.integers(1 << 32)), drawn)
        self._first_sizes: dict[str, float] = {}

    def ask(self) -> None:
        self._open = []
        for search in self._searches if self._round < _FUNCTION_ROUNDS else ():
            proposals = search.next_lists(3 if self._round else 6)
            search.saw(proposals, search.look(proposals))
            # The same switch on much the same code would teach little, and the first list is the reference itself.
            variants = search.variants()[not search.episode.steps :]
            variants = [each for each in variants if each.switches == search.switches or self._rng.random() < 0.5]
            if variants:
                self._open.append((search, variants))
                self._questions.append(search.question(variants))
                self.names += [f"{search.task.name}: {' '.join((*each.passes, *each.switches))}" for each in variants]

    def _measure(self, search: FunctionTries, variant: Variant) -> Measurement | CompileFailure:
        self._evaluator.budget.spend_on_function(search.task.instructions)
        return search.measure(variant)

    def _savings(self, wanted: list[bool]) -> list[float]:
        flags = iter(wanted)
        return [
            s for search, variants in self._open for s in self._of(search, variants, [next(flags) for _ in variants])
        ]

    def _of(self, search: FunctionTries, variants: list[Variant], wanted: list[bool]) -> list[float]:
        """Return the bytes that each `wanted` variant of one function saves, and record some of those tries."""
        found = {at: self._measure(search, each) for at, each in enumerate(variants) if wanted[at]}
        tried = [(variants[at], found[at]) for at in self._rng.permutation(list(found))]
        first = None
        if not search.episode.steps:
            assert search.reference
            if isinstance(own := self._measure(search, search.reference), CompileFailure):
                self._searches.remove(search)
                return [0.0] * len(variants)
            first, self._first_sizes[search.task.name] = own, own.size
            # A search makes one first try, which is often the reference.
            drawn, other = self._rng.integers(1 + len(tried)), self._rng.random() < 0.5 and not search.task.optimised
            tried = [tried[drawn - 1] if other and drawn else (search.reference, own)]
        savings = [self._saved(search, found[at], first) if at in found else 0.0 for at in range(len(variants))]
        for variant, measurement in tried:
            if search.record(variant, measurement):
                break
        unmeasured = [each for each in search.waiting if all(each.look is not variants[at].look for at in found)]
        search.waiting = unmeasured[-2:]
        return savings

    def _saved(self, search: FunctionTries, found: Measurement | CompileFailure, first: Measurement | None) -> float:
        """Return the bytes that a try saves on the function's best code, or in its first round on the `first` try."""
        current = search.episode.current
        set_back = (1 + SETBACK) * (current.size if current else self._first_sizes[search.task.name])

        def cost(each: Measurement) -> float:
            return each.size if each.size >= set_back or search.task.admits(search.vetted(each)) else set_back

        size = cost(first) if first else current.size if current else set_back
        if isinstance(found, CompileFailure):
            return size - set_back
        return size - (cost(found) if first or found.size < size else found.size)


class _Inlining(_OnUnit):
    def __init__(self, evaluator: Evaluator, plan: Plan, proposer: Proposer, rng: np.random.Generator) -> None:
        super().__init__(evaluator, rng)
        self._search = InliningSearch(evaluator, plan, () if plan.early.optimised else proposer.actions.general)

    def ask(self) -> None:
        search, builder = self._search, self._evaluator.builder
        while self._round < len(_INLINING_ROUNDS) and builder.may_restage:
            functions = builder.staged(search.plan).functions
            overrides = [
                each
                for each in search.open_overrides(_INLINING_ROUNDS[self._round])
                if sum(functions[name].instructions for name in each.affected & functions.keys()) <= _LARGEST_AFFECTED
            ]
            # Single sites far outnumber the others, and would leave them no function to touch.
            keys = self._rng.random(len(overrides)) * [1 + 3 * (each.kind == "site") for each in overrides]
            self._open = apart(overrides[at] for at in np.argsort(keys))
            if self._open:
                self.names, self._questions = list(map(str, self._open)), [search.question(self._open)]
                return
            self._round += 1

    def _savings(self, wanted: list[bool]) -> list[float]:
        tried = [each for each, flag in zip(self._open, wanted, strict=True) if flag]
        saved = dict(zip(tried, self._search.savings(tried) if tried else (), strict=True))
        self._search.pass_over(self._open)
        self._search.keep([each for each in tried if saved[each] >= SMALLEST_SAVING])
        return [saved.get(each, 0.0) for each in self._open]


class _Unit(_OnUnit):
    def __init__(self, evaluator: Evaluator, plan: Plan, proposer: Proposer, rng: np.random.Generator) -> None:
        super().__init__(evaluator, rng)
        self._search = UnitSearch(evaluator, plan)

    def ask(self) -> None:
        choices = [] if self._round else unit_choices(self._evaluator.builder, self._search.plan)
        self._open = [choices[at] for at in sorted(self._rng.permutation(len(choices))[:_UNIT_CHOICES])]
        self.names, self._questions = list(map(str, self._open)), [self._search.question(self._open)]

    def _savings(self, wanted: list[bool]) -> list[float]:
        return [self._search.savings([each])[0] if flag else 0.0 for each, flag in zip(self._open, wanted, strict=True)]


_KINDS: dict[str, type[_Functions | _Inlining | _Unit]] = {"function": _Functions, "inlining": _Inlining, "unit": _Unit}


class Consultations:
    """Opens episodes on the units of one split of a corpus, for any thread. The shipped policy proposes the lists."""

    def __init__(self, sampler: TaskSampler) -> None:
        self._sampler = sampler

    @cached_property
    def _proposer(self) -> Proposer:
        return PolicyProposer(load_policy())

    def open(self, advisor: str, rng: np.random.Generator) -> Consultation:
        """Return an episode that has a candidate. Raises InputError if the corpus gives none."""
        for attempt in range(_DRAWS_BEFORE_GIVING_UP):
            entry = self._sampler.entries[index := self._sampler.draw_entry(rng)]
            any_size = attempt >= _DRAWS_BEFORE_GIVING_UP // 2  # a small corpus may have nothing else
            if not (any_size or 400 <= entry.baseline_bytes <= _UNIT_BYTES[advisor]):
                continue
            objective = self._sampler.objective(index)
            plan = starting_plan(objective, first := objective.first_plan(), self._proposer.actions)
            if advisor == "function" and rng.random() < _OWN_IR_SHARE:
                plan = replace(first, stage=ModuleStage(backend=plan.early.backend))
            if advisor != "unit":
                plan = with_usual_frame_pointers(plan, objective)
            opened = _KINDS[advisor](objective.evaluator(Budget(1 << 30)), plan, self._proposer, rng)
            opened.program, opened.target = entry.label, entry.target
            opened.ask()
            if opened.names:
                return opened
        raise InputError(f"no file of the corpus has a candidate for the {advisor} advisor")
