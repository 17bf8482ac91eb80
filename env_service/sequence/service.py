"""The Sequence service of proto/passopt/v1/sequence.proto. A request is checked before it may wait for its turn."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import grpc

from env_service.compile_options import options_for
from env_service.limits import MAX_MESSAGE_BYTES, ServerLimits
from env_service.sequence.live_policy import LivePolicy
from env_service.server.confinement import ClientCodeLoader, check_functions, check_nesting
from env_service.server.interceptor import while_wanted
from env_service.server.monitoring import BASELINE_BYTES, LOG, SAVED_BYTES, SEARCHES, TRIES
from env_service.v1 import sequence_pb2 as messages
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import Unit
from passopt.driver.driver import Driver, Options, Request
from passopt.driver.result import is_predicted
from passopt.engines.interface import BITCODE_MAGIC
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, LimitError
from passopt.objectives.objective import objective_named
from passopt.objects.object_file import DEFAULT_FRAME_GROWTH
from passopt.plans.exclusions import FunctionPatterns
from passopt.plans.plan import Plan, parse_plan
from passopt.script.writer import ScriptWriter, check_tools
from passopt.search.budget import EFFORTS
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome
from passopt.storage import parse_json
from passopt.supervision import POLL_SECONDS, check_wanted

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

Report = Callable[[messages.Progress], object]

_PROGRESS_SECONDS = 0.25
_HEARTBEAT_SECONDS = 4.0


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
        keep_speed=request.keep_speed if request.HasField("keep_speed") else None,
    )
    code, language = request.data or request.text.encode(), _LANGUAGES[request.language]
    if not code.startswith(BITCODE_MAGIC):
        check_nesting(code, language == "ir", limits)
        check_functions(code if language == "ir" else b"", limits)
    plan = _plan(request.plan, objective) if request.plan else None
    return SequenceJob(
        code, language, options_for(objective, request.options), Request(objective, search_options, plan)
    )


class SearchQueue:
    """Gives searches their turns in order of arrival. More at once than there are workers would only take memory."""

    def __init__(self, at_once: int, limits: ServerLimits) -> None:
        self._at_once, self._limits, self._changed = at_once, limits, threading.Condition()
        self._sizes: dict[object, int] = {}  # of the requests, in their order. The first few are running

    def _admit(self, ticket: object, size: int) -> None:
        limits = self._limits
        with self._changed:
            if len(self._sizes) >= limits.searches:
                raise LimitError(f"{limits.searches} searches are running or waiting, which is the limit: try later")
            if sum(self._sizes.values()) + size > limits.queued_megabytes << 20:
                raise LimitError(f"queued requests would pass the limit of {limits.queued_megabytes} MiB: try later")
            self._sizes[ticket] = size

    @contextmanager
    def turn(self, size: int) -> Iterator[None]:
        """Wait for the turn of a request of `size` bytes. Raises LimitError if the queue is full."""
        self._admit(ticket := object(), size)
        try:
            with SEARCHES.labels("waiting").track_inprogress(), self._changed:
                while list(self._sizes).index(ticket) >= self._at_once:
                    self._changed.wait(POLL_SECONDS)
                    check_wanted()
            with SEARCHES.labels("running").track_inprogress():
                yield
        finally:
            with self._changed:
                del self._sizes[ticket]
                self._changed.notify_all()


class SequenceService:
    """Searches with `policy` for that policy's objective, and with the shipped one for any other."""

    def __init__(self, policy: LivePolicy, compiler: Compiler, pool: EnginePool, limits: ServerLimits) -> None:
        self._objective, self._pool, self._limits = policy.objective, pool, limits
        self._policy_for = cache(lambda objective: policy if objective == policy.objective else LivePolicy(objective))
        self._queue, self._loader = SearchQueue(pool.jobs, limits), ClientCodeLoader(compiler, pool, limits)

    def Optimise(self, request: messages.OptimiseRequest, context: grpc.ServicerContext) -> messages.OptimiseResponse:
        return self._answer(request, context, lambda _: None)

    def OptimiseStream(
        self, request: messages.OptimiseRequest, context: grpc.ServicerContext
    ) -> Iterator[messages.OptimiseEvent]:
        latest = [messages.Progress(phase=messages.PHASE_WAITING)]
        sent, sent_at = None, 0.0
        with ThreadPoolExecutor(1, thread_name_prefix="search") as thread:
            answer = thread.submit(self._answer, request, context, lambda progress: latest.__setitem__(0, progress))
            try:
                while sent is None or not wait([answer], _PROGRESS_SECONDS).done:
                    if latest[0] != sent or time.monotonic() - sent_at > _HEARTBEAT_SECONDS:
                        sent, sent_at = latest[0], time.monotonic()
                        yield messages.OptimiseEvent(progress=sent)
            except GeneratorExit:  # gRPC could not send: the search ends by itself
                context.set_code(grpc.StatusCode.CANCELLED)
                raise
        yield messages.OptimiseEvent(result=answer.result())

    def _answer(
        self, request: messages.OptimiseRequest, context: grpc.ServicerContext, report: Report
    ) -> messages.OptimiseResponse:
        started, job = time.monotonic(), read_request(request, self._objective, self._limits)
        with while_wanted(context, self._limits), self._queue.turn(len(job.code) + len(request.plan)):
            if request.include_script:
                check_tools(self._loader.compiler, self._pool.info.name, ["llvm-readobj"])
            report(messages.Progress(phase=messages.PHASE_COMPILING))
            unit = self._loader.unit(job.code, job.language, job.compile_options)
            if request.include_object and len(unit.baseline.content) > MAX_MESSAGE_BYTES:
                raise LimitError(f"the object is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB for a message")
            outcome, policy = self._search(unit, job, report)
            response = self._response(outcome, policy, request.include_object)
            builder = objective_named(job.request.objective)(unit, self._pool, job.request.options)
            writer = ScriptWriter(builder, outcome.plan, outcome.result)
            if request.include_script:
                response.script = writer.for_content(job.code, job.language)
            if request.include_bitcode:
                response.bitcode, flags = writer.bitcode()
                response.compiler_flags.extend(flags)
        if response.ByteSize() > MAX_MESSAGE_BYTES:
            raise LimitError(f"the reply is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB for a message")
        _record(response, job, context.peer(), time.monotonic() - started)
        return response

    def _search(self, unit: Unit, job: SequenceJob, report: Report) -> tuple[Outcome, str]:
        """Return the unit's outcome, and the identity of the policy that searched, which is empty for a replay."""

        def advance(spent: int, allowed: int) -> None:
            check_wanted()
            report(messages.Progress(phase=messages.PHASE_SEARCHING, tries=spent, allowed_tries=allowed))

        request = replace(job.request, options=replace(job.request.options, progress=advance))
        advance(0, request.options.budget * len(unit.baseline.functions))
        served = None if request.plan else self._policy_for(request.objective).current()
        # It has no cache: that would keep clients' code on disk, and tell each what the others have sent.
        driver = Driver(Options(), proposer=served.proposer if served else None)
        return driver.optimise(unit, self._pool, request)[0], served.identity if served else ""

    def _response(self, outcome: Outcome, policy: str, include_object: bool) -> messages.OptimiseResponse:
        return messages.OptimiseResponse(
            baseline_bytes=outcome.baseline.size,
            bytes=outcome.result.size,
            functions=[
                messages.FunctionSequence(
                    name=function.name,
                    baseline_bytes=function.baseline_bytes,
                    bytes=function.bytes,
                    # Bare, opt would take the whole list's level from its first pass.
                    passes=f"function({function.passes})" if function.passes else "",
                )
                for function in outcome.functions
            ],
            plan=outcome.plan.to_json(),
            object=outcome.result.content if include_object else b"",
            fallback=outcome.fallback or "",
            tries=outcome.tries,
            timeouts=outcome.timeouts,
            engine=outcome.engine,
            llvm_version=self._pool.info.llvm_version,
            objective=next(number for number, name in OBJECTIVES.items() if name == outcome.plan.objective),
            predicted=is_predicted(outcome.plan),
            policy=policy,
        )


def _record(response: messages.OptimiseResponse, job: SequenceJob, peer: str, seconds: float) -> None:
    TRIES.inc(response.tries)
    if job.request.objective == "size":
        BASELINE_BYTES.inc(response.baseline_bytes)
        SAVED_BYTES.inc(response.baseline_bytes - response.bytes)
    facts = {name: getattr(response, name) for name in ("baseline_bytes", "bytes", "tries", "fallback", "policy")}
    LOG.info("search", extra={"peer": peer, "objective": job.request.objective, "seconds": round(seconds, 3), **facts})
