"""A plan: all that the search decided for one file. It replays to the same bytes without a policy."""

from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from passopt.engines.interface import InliningDecision, Sites
from passopt.errors import InputError
from passopt.storage import parse_versioned, read_json, write_json

PLAN_VERSION = 3


class ModuleStage(Struct, frozen=True, forbid_unknown_fields=True):
    """The early module pipeline: `prepare`, then `pipeline` with the inlining decisions.

    With no `prepare`, the compiler's own passes run in its place, and `inlining` has no effect.
    """

    prepare: str = ""
    inlining: dict[str, InliningDecision] = {}
    pipeline: str = ""
    backend: tuple[str, ...] = ()  # options of the code generator, as clang's -mllvm takes them
    # Functions that get the compiler's own inlining and passes in place of `pipeline`, with the callees to inline.
    # With no `prepare` they have had those already, and are only spared `pipeline`.
    stock: dict[str, tuple[str, ...]] = {}
    sites: Sites = {}  # for a caller, the callees to inline into it after `pipeline`

    @property
    def optimised(self) -> bool:
        """Whether it starts from the compiler's own optimised IR."""
        return not self.prepare


class Plan(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The field names are the keys of a stored plan."""

    version: int = PLAN_VERSION
    objective: str = "size"
    engine: str = ""
    llvm: str = ""
    fingerprint: str = ""  # of the code that it was made for
    stage: ModuleStage | None = None  # None: keep the baseline
    default: str = ""  # the passes of each function not named below
    functions: dict[str, str] = {}
    skips: dict[str, tuple[str, ...]] = {}  # for a function, in place of the options that leave a pass out
    frame_pointers: tuple[str, ...] = ()  # functions that keep one, which shortens their unwind entries
    frozen: tuple[str, ...] = ()  # functions that stay as the compiler made them
    ending: str = ""  # the late module pipeline

    @property
    def early(self) -> ModuleStage:
        assert self.stage, "a plan that keeps the baseline has no module pipeline"
        return self.stage

    def with_early(self, **changes: object) -> Self:
        return replace(self, stage=replace(self.early, **changes))

    def passes_of(self, name: str) -> str:
        return "" if self.stage is None or name in self.frozen else self.functions.get(name, self.default)

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self), indent=1).decode()

    def save(self, path: Path) -> None:
        write_json(path, msgspec.to_builtins(self))


class SpeedPlan(Plan, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A plan for speed also holds the decisions of the levers that only speed has."""

    objective: str = "speed"
    level: Literal["-O2", "-O3"] = "-O3"  # of the code generator
    speedup: float | None = None  # of the whole program, as `tune` confirmed it. None: predicted, not measured
    other_builds: tuple[str, ...] = ()  # fingerprints of the source as the same build compiles it for other programs
    inline_threshold: Annotated[int, Meta(ge=0, le=100_000)] | None = None
    options: dict[str, tuple[str, ...]] = {}  # for each function, thresholds of its passes
    profile: bytes = b""  # branch counts, for the stage's pgo-instr-use: LLVM's indexed format, compressed with zlib


AnyPlan = TypeVar("AnyPlan", bound=Plan)


def parse_plan(document: object, name: str) -> Plan:
    """Return the plan in a JSON document. Its passes are checked only when it is replayed."""
    for_speed = isinstance(document, dict) and document.get("objective") == "speed" and document.get("version") != 1
    plan = parse_versioned(document, SpeedPlan if for_speed else Plan, "plan", PLAN_VERSION, name)
    try:
        msgspec.json.encode(plan)
    except UnicodeError as error:  # JSON can spell half of a surrogate pair
        raise InputError(f"{name} is not a valid plan: it has text that is not Unicode") from error
    return plan


def load_plan(path: Path) -> Plan:
    return parse_plan(read_json(path), str(path))
