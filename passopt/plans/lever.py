"""What every lever can do. Replay, ablation, bisect and the differential test loop over an objective's levers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING

from passopt.compiler.skipping import Skips
from passopt.engines.interface import Transform
from passopt.plans.plan import AnyPlan, Plan

if TYPE_CHECKING:
    from passopt.plans.builder import Builder


@dataclass
class Recipe:
    """The engine's jobs and the compiler's flags that build one plan, in their order. The levers fill it in."""

    prepare: list[Transform] = field(default_factory=list)  # if empty, the compiler's own passes run instead
    early: Transform = field(default_factory=Transform)  # inlining, and the early module pipeline
    after_early: list[Transform] = field(default_factory=list)  # inlining at single call sites
    shared: list[Transform] = field(default_factory=list)  # work that many candidates have in common
    late: Transform = field(default_factory=Transform)  # each function's passes, and the late module pipeline
    flags: tuple[str, ...] = ()  # for the compiler, after the user's
    codegen: tuple[str, ...] = ()  # options of the code generator
    skips: Skips = field(default_factory=dict)  # its passes that single functions do without
    slice_options: dict[str, tuple[str, ...]] = field(default_factory=dict)  # both of those, for such a function


@dataclass(frozen=True)
class Decision:
    """One decision of a plan: the least that `passopt bisect` can blame. Its fields are that command's JSON keys."""

    part: str  # the lever's name
    function: str | None = None
    passes: str = ""  # the pass, the pipeline, the option or the way of inlining
    position: int | None = None  # of a pass in its list, from 1


@dataclass(frozen=True)
class Sampling:
    """How the differential test draws a random plan."""

    rng: Random
    codegen_rng: Random  # trials may share its seed, since each set of options needs a worker of its own
    likely: bool = False  # stay near the stock passes, so that the object is often smaller
    extra_passes: Sequence[str] = ()  # from outside the catalogue, to vet them


class Lever(ABC):
    """One kind of decision. Each method sees a plan that does not keep the baseline, and touches only its own part."""

    name: str
    cause: str  # how `passopt bisect` words a decision, as a format of its fields

    @abstractmethod
    def apply(self, plan: Plan, builder: "Builder", recipe: Recipe) -> None:
        """Add this lever's part of `plan` to `recipe`."""

    def check(self, plan: Plan, unchecked: bool) -> None:
        """Raise InputError if its part is not allowed. `unchecked` lets in passes from outside the catalogue."""
        return

    def without_withdrawn(self, plan: AnyPlan, secrets: bool) -> AnyPlan:
        """Return `plan` less what an older release allowed and this one does not, with a warning for each."""
        return plan

    @abstractmethod
    def decisions(self, plan: Plan, functions: Sequence[str]) -> list[Decision]:
        """Return its decisions for a unit that has these `functions`, in the order in which they take effect."""

    @abstractmethod
    def keeping(self, plan: AnyPlan, decisions: Sequence[Decision]) -> AnyPlan:
        """Return `plan` with only these of its decisions."""

    @abstractmethod
    def draw(self, plan: AnyPlan, builder: "Builder", sampling: Sampling) -> AnyPlan:
        """Return `plan` with random decisions, so that passes meet IR that they do not expect."""
