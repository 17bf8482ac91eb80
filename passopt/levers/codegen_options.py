"""The lever of the code generator: passes to leave out, and thresholds, as options that clang's -mllvm takes.

Like the catalogue this is an allow-list. An option only turns an optimisation off, moves a cost threshold, or
lays code out in another way: none turns on a transformation that LLVM does not run by default.
"""

import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from passopt.errors import InputError
from passopt.objects.contents import Processor
from passopt.plans.builder import Builder
from passopt.plans.lever import Decision, Lever, Recipe, Sampling
from passopt.plans.plan import AnyPlan, Plan

SHORT_TAILS = "-tail-merge-size=2"
SMALL_LAYOUT = "-apply-ext-tsp-for-size"
_ANY_TARGET = (
    "-disable-lsr",  # the catalogue has this pass, so each function may still choose it
    "-disable-block-placement",
    "-disable-phi-elim-edge-splitting",
    "-machine-sink-split=false",
    "-disable-machine-sink",
    "-disable-machine-cse",
    "-aggressive-machine-cse",
    "-enable-misched=false",
    "-disable-machine-licm",
    "-enable-shrink-wrap=false",
    "-split-spill-mode=size",
    SHORT_TAILS,
    SMALL_LAYOUT,
)
_X86_ONLY = ("-disable-x86-lea-opt",)
# WebAssembly copies or fills a block with one instruction, which is shorter than two stores.
_BULK_MEMORY = ("-max-store-memcpy=1", "-max-store-memmove=1", "-max-store-memset=1")
# These put branches where the compiler has a table, a select or arithmetic, so they are only for code with no secrets.
_FEWER_TABLES = ("-min-jump-table-entries=8", "-optsize-jump-table-density=60")
_SPLIT_CONDITIONS = "-x86-br-merging-base-cost=-1"
BRANCHING = frozenset(
    {*_FEWER_TABLES, _SPLIT_CONDITIONS, "-x86-cmov-converter-force-all", "-min-jump-table-entries=64"}
)

# For speed. The options of one tuple exclude each other, and the tuples that usually gain most come first.
_SPEED_CHOICES = (
    ("-x86-cmov-converter=false", "-x86-cmov-converter-force-all"),
    ("-tail-dup-placement-threshold=12", "-tail-dup-placement=false"),
    ("-enable-ext-tsp-block-placement", "-disable-block-placement", "-force-precise-rotation-cost"),
    ("-enable-misched=false", "-misched-prera-direction=topdown", "-misched-prera-direction=bidirectional"),
    ("-disable-lsr", "-lsr-insns-cost=false"),
    ("-x86-experimental-pref-innermost-loop-alignment=6", "-x86-experimental-pref-innermost-loop-alignment=5"),
    ("-disable-machine-licm",),
    ("-enable-tail-merge=false",),
    ("-align-all-nofallthru-blocks=5",),
    ("-min-jump-table-entries=64",),
    ("-tail-dup-size=10",),
    ("-disable-machine-sink",),
    ("-split-spill-mode=size",),
    ("-x86-br-merging-base-cost=12", _SPLIT_CONDITIONS),
    ("-x86-machine-combiner=false",),
    ("-disable-machine-cse",),
)
# A function then lies in the cache lines and the predictor alike, whatever the size of those before it.
ALIGNED_FUNCTIONS = "-align-all-functions=6"
WHOLE_CONDITIONS = "-x86-br-merging-unlikely-bias=0"  # or branch counts would split `a & b` into a branch on each
_ALLOWED = BRANCHING.union(_ANY_TARGET, _X86_ONLY, _BULK_MEMORY, (ALIGNED_FUNCTIONS, WHOLE_CONDITIONS), *_SPEED_CHOICES)

# Chosen by adding each option that shrank a sample of files for the target. One option holds for a whole file, so those
# that often make some function fail a check are left for a large budget to try.
_SHARED = ("-disable-machine-licm", SHORT_TAILS, SMALL_LAYOUT)
_FIRST: dict[str, tuple[str, ...]] = {
    Processor.X86_64: (*_SHARED, "-disable-lsr"),
    Processor.ARM: (*_SHARED, "-disable-lsr", "-enable-shrink-wrap=false"),
    Processor.AARCH64: _SHARED[:2],
    Processor.RISCV: (*_SHARED, "-disable-lsr"),
    Processor.WASM32: (*_BULK_MEMORY, "-disable-lsr"),
}


def options_for(architecture: str) -> tuple[str, ...]:
    """Return the options that a search for size may turn on or off."""
    return _ANY_TARGET + (_X86_ONLY if architecture == Processor.X86_64 else ())


def speed_choices(architecture: str, secrets: bool = True) -> list[tuple[str, ...]]:
    """Return the options that a search for speed may try, in groups that exclude each other."""
    choices = (
        choice for choice in _SPEED_CHOICES if architecture == Processor.X86_64 or not choice[0].startswith("-x86")
    )
    return list(filter(None, (allowed(choice, secrets) for choice in choices)))


def allowed(options: Iterable[str], secrets: bool) -> tuple[str, ...]:
    """Return those of `options` that suit code which may or may not hold `secrets`."""
    return tuple(option for option in options if not (secrets and option in BRANCHING))


def first_options(architecture: str, secrets: bool = True) -> tuple[str, ...]:
    """Return the options that a search starts with: none for a target that they were not tested on."""
    first = _FIRST.get(architecture, ())
    more = (*_FEWER_TABLES, _SPLIT_CONDITIONS) if architecture == Processor.X86_64 else _FEWER_TABLES[1:]
    return allowed(sorted((*first, *more)), secrets) if first else ()


def one_fewer(options: tuple[str, ...], kept: Collection[str], frames_grew: bool) -> tuple[str, ...]:
    """Return `options` less the likeliest cause of a function's flaw, or once that is gone less all but `kept`."""
    suspects = ["-disable-lsr", "-disable-machine-licm"][:: -1 if frames_grew else 1]
    suspects += (SHORT_TAILS, *reversed(_BULK_MEMORY))
    suspect = next((each for each in suspects if each in options and each not in kept), None)
    return tuple(option for option in options if (option != suspect if suspect else option in kept))


def passes_in_place_of(options: Collection[str]) -> str:
    """Return the IR passes that give one function back what `options` take from the code generator."""
    return "loop(loop-reduce)" if "-disable-lsr" in options else ""


def toggled(options: Iterable[str], *changes: str) -> tuple[str, ...]:
    return tuple(sorted(set(options).symmetric_difference(changes)))


def check_options(options: Iterable[str]) -> None:
    for option in options:
        if option not in _ALLOWED:
            raise InputError(f"the back-end option {option[:80]!r} is not in the catalogue")


@dataclass(frozen=True)
class CodegenOptions(Lever):
    """Random options come from `choices` for the processor. With `steer_passes` they hold for the IR passes too."""

    choices: Callable[[str], Sequence[str]] = options_for
    steer_passes: bool = True  # some change the inliner's costs, but each set of them needs a worker of its own

    name, cause = "backend", "cause:    the code generator's option {passes}"

    def apply(self, plan: Plan, builder: Builder, recipe: Recipe) -> None:
        recipe.codegen += plan.early.backend
        options = plan.early.backend if self.steer_passes else ()
        recipe.early, recipe.late = replace(recipe.early, backend=options), replace(recipe.late, backend=options)

    def check(self, plan: Plan, unchecked: bool) -> None:
        check_options(plan.early.backend)

    def without_withdrawn(self, plan: AnyPlan, secrets: bool) -> AnyPlan:
        for option in set(plan.early.backend).difference(options := allowed(plan.early.backend, secrets)):
            warnings.warn(f"the plan's {option} is left out: it could branch on a secret", stacklevel=1)
        return plan.with_early(backend=options)

    def decisions(self, plan: Plan, functions: Sequence[str]) -> list[Decision]:
        return [Decision(self.name, passes=option) for option in plan.early.backend]

    def keeping(self, plan: AnyPlan, decisions: Sequence[Decision]) -> AnyPlan:
        return plan.with_early(backend=tuple(decision.passes for decision in decisions))

    def draw(self, plan: AnyPlan, builder: Builder, sampling: Sampling) -> AnyPlan:
        rng, usual = sampling.codegen_rng, plan.early.backend
        others = self.choices(builder.unit.baseline.architecture) if usual else ()
        changes = rng.sample(others, min(len(others), rng.choice((0, 0, 0, 4) if self.steer_passes else range(5))))
        by_name = {option.partition("=")[0]: option for option in changes}  # LLVM takes an option only once
        return plan.with_early(backend=toggled(usual, *by_name.values()))
