"""The Sequence service of proto/passopt/v1/sequence.proto."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cache

import grpc

from env_service.limits import MAX_MESSAGE_BYTES, ServerLimits
from env_service.sequence.live_policy import LivePolicy
from env_service.sequence.requests import OBJECTIVES, SequenceJob, read_request
from env_service.sequence.search_queue import SearchQueue
from env_service.server import metrics
from env_service.server.confinement import load_client_unit
from env_service.server.interceptor import while_wanted
from env_service.server.logs import LOG
from env_service.v1 import sequence_pb2 as messages
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import Unit
from passopt.engines.pool import EnginePool
from passopt.errors import LimitError
from passopt.search.outcome import Outcome
from passopt.search.replay import replay
from passopt.search.size_search import search
from passopt.supervision import check_wanted

Report = Callable[[messages.Progress], object]

_PROGRESS_SECONDS = 0.25
_HEARTBEAT_SECONDS = 4.0


class SequenceService:
    """`policy` serves its own objective, and the shipped policy the other."""

    def __init__(self, policy: LivePolicy, compiler: Compiler, pool: EnginePool, limits: ServerLimits) -> None:
        self._objective, self._compiler, self._pool, self._limits = policy.objective, compiler, pool, limits
        self._policy_for = cache(lambda objective: policy if objective == policy.objective else LivePolicy(objective))
        self._queue = SearchQueue(pool.jobs, limits)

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
            report(messages.Progress(phase=messages.PHASE_COMPILING))
            unit = load_client_unit(
                job.code, job.language, job.compile_options, self._compiler, self._pool, self._limits
            )
            if request.include_object and len(unit.baseline.content) > MAX_MESSAGE_BYTES:
                raise LimitError(f"the object is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB for a message")
            outcome, policy = self._search(unit, job, report)
        response = self._response(outcome, job.objective, policy, request.include_object)
        _record(response, job, context.peer(), time.monotonic() - started)
        return response

    def _search(self, unit: Unit, job: SequenceJob, report: Report) -> tuple[Outcome, str]:
        """Also gives the identity of the policy."""

        def advance(spent: int, allowed: int) -> None:
            check_wanted()
            report(messages.Progress(phase=messages.PHASE_SEARCHING, tries=spent, allowed_tries=allowed))

        options = replace(job.search_options, progress=advance)
        advance(0, options.budget * len(unit.baseline.functions))
        if job.plan:
            return replay(unit, self._pool, job.plan, options), ""
        served = self._policy_for(job.objective).current()
        if job.objective == "speed":
            from passopt.objectives.prediction import predict

            return predict(unit, self._pool, served.proposer, options), served.identity
        return search(unit, self._pool, served.proposer, options), served.identity

    def _response(
        self, outcome: Outcome, objective: str, policy: str, include_object: bool
    ) -> messages.OptimiseResponse:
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
            objective=next(number for number, name in OBJECTIVES.items() if name == objective),
            predicted=objective == "speed",
            policy=policy,
        )


def _record(response: messages.OptimiseResponse, job: SequenceJob, peer: str, seconds: float) -> None:
    metrics.TRIES.inc(response.tries)
    if job.objective == "size":
        metrics.BASELINE_BYTES.inc(response.baseline_bytes)
        metrics.SAVED_BYTES.inc(response.baseline_bytes - response.bytes)
    facts = {name: getattr(response, name) for name in ("baseline_bytes", "bytes", "tries", "fallback", "policy")}
    LOG.info("search", extra={"peer": peer, "objective": job.objective, "seconds": round(seconds, 3), **facts})
