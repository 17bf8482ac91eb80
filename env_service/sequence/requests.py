"""Reading an OptimiseRequest, which is checked before it may wait for its turn."""

import re
from dataclasses import dataclass

from env_service.compile_options import options_for
from env_service.limits import ServerLimits
from env_service.server.confinement import check_functions, check_nesting
from env_service.v1 import sequence_pb2 as messages
from passopt.driver.driver import Request
from passopt.engines.interface import BITCODE_MAGIC
from passopt.errors import InputError, LimitError
from passopt.objectives.objective import objective_named
from passopt.objects.object_file import DEFAULT_FRAME_GROWTH
from passopt.plans.exclusions import FunctionPatterns
from passopt.plans.plan import Plan, parse_plan
from passopt.search.budget import EFFORTS
from passopt.search.options import SearchOptions
from passopt.storage import parse_json

OBJECTIVES = {messages.OBJECTIVE_SIZE: "size", messages.OBJECTIVE_SPEED: "speed"}

_LANGUAGES = {
    messages.LANGUAGE_UNSPECIFIED: "ir",
    messages.LANGUAGE_IR: "ir",
    messages.LANGUAGE_C: "cpp-output",
    messages.LANGUAGE_CXX: "c++-cpp-output",
}
_BUDGETS = {
    messages.EFFORT_UNSPECIFIED: EFFORTS["default"],
    messages.EFFORT_FAST: EFFORTS["fast"],
    messages.EFFORT_DEFAULT: EFFORTS["default"],
    messages.EFFORT_MAX: EFFORTS["max"],
}
_LONGEST_PLAN = 16 << 20
_LONGEST_PATTERNS = 4096  # in all, since each is tried on every function
_SYMBOL = re.compile(r"[\w$.]+")


@dataclass(frozen=True)
class SequenceJob:
    """A client's code, how to compile it, and what to ask of the driver."""

    code: bytes
    language: str
    compile_options: messages.CompileOptions
    request: Request


def _budget(request: messages.OptimiseRequest, limits: ServerLimits) -> int:
    if request.effort not in _BUDGETS:
        raise InputError(f"{request.effort} is not an effort")
    budget = request.budget if request.HasField("budget") else _BUDGETS[request.effort]
    if budget > limits.budget:
        raise LimitError(f"a budget of {budget} is past the limit of {limits.budget}")
    return budget


def _plan(text: str, objective: str) -> Plan:
    """Return a client's plan. Its passes must be in the catalogue, even if the server's own policy need not be."""
    if len(text) > _LONGEST_PLAN:
        raise LimitError(f"the plan is larger than the limit of {_LONGEST_PLAN >> 20} MiB")
    plan = parse_plan(parse_json(text, "the plan"), "the request's plan")
    if not objective == plan.objective == "size":
        raise InputError("the server replays plans for size only: `passopt infer --plan` takes any")
    objective_named(plan.objective).check(plan)
    return plan


def read_request(request: messages.OptimiseRequest, default_objective: str, limits: ServerLimits) -> SequenceJob:
    """Return what `request` asks for. Raises InputError if it is malformed or past a limit."""
    if request.language not in _LANGUAGES:
        raise InputError(f"{request.language} is not a language")
    if request.objective and request.objective not in OBJECTIVES:
        raise InputError(f"{request.objective} is not an objective")
    if not request.WhichOneof("code"):
        raise InputError("the request has no code: set text or data")
    if len(request.excluded_functions) > limits.functions:
        raise LimitError(f"more functions are excluded than the limit of {limits.functions}")
    if sum(len(name) for name in request.excluded_functions if not _SYMBOL.fullmatch(name)) > _LONGEST_PATTERNS:
        raise LimitError(f"the exclusions that are not symbols are past the limit of {_LONGEST_PATTERNS} characters")
    objective, excluded = OBJECTIVES.get(request.objective, default_objective), frozenset(request.excluded_functions)
    search_options = SearchOptions(
        budget=_budget(request, limits),
        seed=request.seed,
        frame_growth=request.frame_growth if request.HasField("frame_growth") else DEFAULT_FRAME_GROWTH,
        excluded=FunctionPatterns(excluded) if excluded else None,
        no_secrets=request.no_secrets,
    )
    code, language = request.data or request.text.encode(), _LANGUAGES[request.language]
    if not code.startswith(BITCODE_MAGIC):
        check_nesting(code, language == "ir", limits)
        check_functions(code if language == "ir" else b"", limits)
    plan = _plan(request.plan, objective) if request.plan else None
    return SequenceJob(
        code, language, options_for(objective, request.options), Request(objective, search_options, plan)
    )
