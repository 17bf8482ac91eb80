"""The Sequence service of proto/passopt/v1/sequence.proto."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from env_service.confinement import load_client_unit
from env_service.limits import MAX_MESSAGE_BYTES, ServerLimits
from env_service.statuses import Abandoned, rpc
from env_service.v1 import sequence_pb2 as messages
from passopt.budget import EFFORTS
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, LimitError
from passopt.options import SearchOptions
from passopt.outcome import Outcome
from passopt.proposers import Proposer
from passopt.search import search
from passopt.toolchain import Compiler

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
_POLL_SECONDS = 0.2


class SequenceService:
    def __init__(self, proposer: Proposer, compiler: Compiler, pool: EnginePool, limits: ServerLimits) -> None:
        self._proposer, self._compiler, self._pool, self._limits = proposer, compiler, pool, limits
        self._admitted = threading.Semaphore(limits.searches)
        self._running = threading.Semaphore(pool.jobs)

    def _budget(self, request: messages.OptimiseRequest) -> int:
        if not request.HasField("budget"):
            if request.effort not in _BUDGETS:
                raise InputError(f"{request.effort} is not an effort")
            return _BUDGETS[request.effort]
        if request.budget > self._limits.budget:
            raise LimitError(f"a budget of {request.budget} is past the limit of {self._limits.budget}")
        return request.budget

    @contextmanager
    def _turn(self, check_wanted: Callable[[], None]) -> Iterator[None]:
        """More searches at once than there are workers would only take more memory."""
        if not self._admitted.acquire(blocking=False):
            raise LimitError(f"{self._limits.searches} searches are running or waiting, which is the limit: try later")
        try:
            while not self._running.acquire(timeout=_POLL_SECONDS):
                check_wanted()
            try:
                yield
            finally:
                self._running.release()
        finally:
            self._admitted.release()

    @rpc
    def Optimise(self, request: messages.OptimiseRequest, context: grpc.ServicerContext) -> messages.OptimiseResponse:
        def check_wanted(*_: int) -> None:
            if not context.is_active():
                raise Abandoned("the client no longer waits")

        if request.language not in _LANGUAGES:
            raise InputError(f"{request.language} is not a language")
        if not request.WhichOneof("code"):
            raise InputError("the request has no code: set text or data")
        options = SearchOptions(budget=self._budget(request), seed=request.seed, progress=check_wanted)
        with self._turn(check_wanted):
            code, language = request.data or request.text.encode(), _LANGUAGES[request.language]
            unit = load_client_unit(code, language, request.options, self._compiler, self._pool)
            if request.include_object and len(unit.baseline.content) > MAX_MESSAGE_BYTES:
                raise LimitError(f"the object is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB for a message")
            check_wanted()
            outcome = search(unit, self._pool, self._proposer, options)
        return self._response(outcome, request.include_object)

    def _response(self, outcome: Outcome, include_object: bool) -> messages.OptimiseResponse:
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
        )
