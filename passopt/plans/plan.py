"""A plan: all that the search decided for one file. It replays to the same bytes without a policy."""

import warnings
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from passopt import catalogue
from passopt.engines.interface import InliningDecision
from passopt.errors import InputError
from passopt.levers import codegen_options
from passopt.storage import parse_versioned, read_json, write_json

PLAN_VERSION = 3


def _cleaned(pipeline: str) -> str:
    for name in sorted(catalogue.WITHDRAWN.keys() & set(catalogue.module_leaves(pipeline))):
        warnings.warn(f"the plan's {name} is left out: {catalogue.WITHDRAWN[name]}", stacklevel=1)
    return catalogue.substituted(pipeline, dict.fromkeys(catalogue.WITHDRAWN, ""))


class ModuleStage(Struct, frozen=True, forbid_unknown_fields=True):
    """`prepare`, the inlining decisions, then `pipeline`. With no `prepare`, the compiler's own passes run first."""

    prepare: str = ""
    inlining: dict[str, InliningDecision] = {}
    pipeline: str = ""
    backend: tuple[str, ...] = ()  # options of the code generator, as clang's -mllvm takes them
    # Functions that get the compiler's own inlining and passes in place of `pipeline`, with the callees to inline.
    stock: dict[str, tuple[str, ...]] = {}

    @property
    def optimised(self) -> bool:
        return not self.prepare


class Plan(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    version: int = PLAN_VERSION
    objective: str = "size"
    engine: str = ""
    llvm: str = ""
    fingerprint: str = ""  # of the code that it was made for
    stage: ModuleStage | None = None  # None: keep the baseline
    default: str = ""  # the passes of each function not named below
    functions: dict[str, str] = {}
    frozen: tuple[str, ...] = ()  # functions that stay as the compiler made them
    ending: str = ""

    def passes_of(self, name: str) -> str:
        return "" if self.stage is None or name in self.frozen else self.functions.get(name, self.default)

    def without_withdrawn(self, secrets: bool = True) -> Self:
        """Return this plan less the parts that are no longer allowed, with a warning for each."""
        if (stage := self.stage) is None:
            return self
        for option in set(stage.backend).difference(options := codegen_options.allowed(stage.backend, secrets)):
            warnings.warn(f"the plan's {option} is left out: it could branch on a secret", stacklevel=1)
        return replace(
            self,
            stage=replace(stage, prepare=_cleaned(stage.prepare), pipeline=_cleaned(stage.pipeline), backend=options),
            default=_cleaned(self.default),
            functions={name: _cleaned(passes) for name, passes in self.functions.items()},
            ending=_cleaned(self.ending),
        )

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self), indent=1).decode()

    def save(self, path: Path) -> None:
        write_json(path, msgspec.to_builtins(self))


class SpeedPlan(Plan, frozen=True, forbid_unknown_fields=True, kw_only=True):
    objective: str = "speed"
    level: Literal["-O2", "-O3"] = "-O3"  # of the code generator
    speedup: float | None = None  # of the whole program, as `tune` confirmed it. None: predicted, not measured
    inline_threshold: Annotated[int, Meta(ge=0, le=100_000)] | None = None
    options: dict[str, tuple[str, ...]] = {}  # for each function, thresholds of its passes
    profile: bytes = b""  # branch counts, for the stage's pgo-instr-use: LLVM's indexed format, compressed with zlib

    def without_withdrawn(self, secrets: bool = True) -> Self:
        options = {name: tuple(filter(_cleaned, each)) for name, each in self.options.items()}
        return replace(Plan.without_withdrawn(self, secrets), options=options)


def check_plan(plan: Plan, unchecked: bool = False) -> None:
    """Refuse a plan that drops needed lowering or, unless `unchecked`, has a pass from outside the catalogue."""
    if plan.stage is None:
        return
    stage = catalogue.module_leaves(plan.stage.prepare) + catalogue.module_leaves(plan.stage.pipeline)
    if not plan.stage.optimised and (missing := [name for name in catalogue.REQUIRED_PASSES if name not in stage]):
        raise InputError(f"the plan leaves out {missing[0]}, which a correct object needs")
    codegen_options.check_options(plan.stage.backend)
    for options in plan.options.values() if isinstance(plan, SpeedPlan) else ():
        if unknown := set(options).difference(catalogue.PASS_OPTIONS, catalogue.WITHDRAWN):
            raise InputError(f"the option {min(unknown)[:80]!r} is not in the catalogue")
    if not unchecked:
        catalogue.check_module_passes(stage + catalogue.module_leaves(plan.ending))
        for passes in {plan.default, *plan.functions.values()}:
            catalogue.check_passes(catalogue.split_pipeline(passes))


def parse_plan(document: object, name: str) -> Plan:
    """The passes are checked when it is replayed."""
    for_speed = isinstance(document, dict) and document.get("objective") == "speed" and document.get("version") != 1
    plan = parse_versioned(document, SpeedPlan if for_speed else Plan, "plan", PLAN_VERSION, name)
    try:
        msgspec.json.encode(plan)
    except UnicodeError as error:  # JSON can spell half of a surrogate pair
        raise InputError(f"{name} is not a valid plan: it has text that is not Unicode") from error
    return plan


def load_plan(path: Path) -> Plan:
    return parse_plan(read_json(path), str(path))
