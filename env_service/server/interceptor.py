"""What every call passes through: the token, the limit on calls, the log and the metrics."""

import hmac
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from env_service.addresses import Address, UnixSocket
from env_service.limits import ServerLimits
from env_service.server.access import is_own_user
from env_service.server.logs import LOG
from env_service.server.metrics import CALL_SECONDS, CALLS
from passopt.errors import PassoptError

_OURS = "/passopt."
_HEALTH = "/grpc.health."  # needs no token: probes have none
_MAY_SEE_CODE: ContextVar[Callable[[], bool]] = ContextVar("may_see_code", default=lambda: False)


def may_see_code() -> bool:
    """Return whether the call in progress may have the corpus's IR and source: it has the token, or is our user's."""
    return _MAY_SEE_CODE.get()()


@contextmanager
def code_kept_private() -> Iterator[None]:
    """Keep the text of an error, which may quote the corpus, from a caller who may not see it."""
    try:
        yield
    except PassoptError as error:
        if may_see_code():
            raise
        LOG.warning("notice", extra={"text": str(error)})
        raise PassoptError("the server's corpus gives no such episode: its log has the reason") from None


def _record(method: str, status: str, started: float, context: grpc.ServicerContext) -> None:
    seconds, level = time.monotonic() - started, logging.DEBUG if status == "OK" else logging.INFO
    CALLS.labels(method, status).inc()
    CALL_SECONDS.labels(method).observe(seconds)
    if LOG.isEnabledFor(level):
        details = (context.details() or b"").decode(errors="replace")
        facts = {"method": method, "status": status, "seconds": round(seconds, 6), "peer": context.peer()}
        LOG.log(level, "call", extra=facts | ({"details": details} if details else {}))


def _parsed(handler: Any, content: bytes, context: grpc.ServicerContext) -> Any:
    try:
        return handler.request_deserializer(content)
    except DecodeError:  # gRPC would call it an internal error
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the request is not a valid message of its type")


class Gate(grpc.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, limits: ServerLimits, token: str | None, address: Address | UnixSocket) -> None:
        self._limits, self._address, self._room = limits, address, threading.Semaphore(limits.calls)
        self._authorization = f"Bearer {token}".encode() if token else None
        self._handlers: dict[str, grpc.RpcMethodHandler] = {}

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> grpc.RpcMethodHandler | None:
        path, handler = details.method, continuation(details)
        if handler is None or path.startswith(_HEALTH):
            return handler
        if not self._has_token(details):
            return self._refusal(path.rpartition("/")[2])
        if not path.startswith(_OURS):
            return handler
        if path not in self._handlers:
            self._handlers[path] = self._guarded(path.rpartition("/")[2], handler)
        return self._handlers[path]

    def _has_token(self, details: Any) -> bool:
        if self._authorization is None:
            return True
        given = dict(details.invocation_metadata).get("authorization", "")
        return hmac.compare_digest(given.encode(errors="replace"), self._authorization)

    def _refusal(self, method: str) -> grpc.RpcMethodHandler:
        def refuse(_: object, context: grpc.ServicerContext) -> None:
            with self._call(method, context):
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")

        return grpc.stream_stream_rpc_method_handler(refuse)  # as a stream, its request is never read

    def _guarded(self, method: str, handler: Any) -> grpc.RpcMethodHandler:
        def answer(content: bytes, context: grpc.ServicerContext) -> Any:
            with self._call(method, context):
                return handler.unary_unary(_parsed(handler, content, context), context)

        def stream(content: bytes, context: grpc.ServicerContext) -> Iterator[Any]:
            with self._call(method, context):
                yield from handler.unary_stream(_parsed(handler, content, context), context)

        if handler.response_streaming:
            return grpc.unary_stream_rpc_method_handler(stream, None, handler.response_serializer)
        return grpc.unary_unary_rpc_method_handler(answer, None, handler.response_serializer)

    @contextmanager
    def _call(self, method: str, context: grpc.ServicerContext) -> Iterator[None]:
        started, admitted = time.monotonic(), self._room.acquire(blocking=False)
        _MAY_SEE_CODE.set(lambda: bool(self._authorization) or is_own_user(context.peer(), self._address))
        try:
            if not admitted:
                refusal = f"{self._limits.calls} calls are in progress, which is the limit: try later"
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, refusal)
            yield
        except Exception as error:
            if context.code() is None:  # no abort, but a fault of ours
                LOG.exception("fault", extra={"method": method})
                context.abort(grpc.StatusCode.INTERNAL, f"an error in passopt ({type(error).__name__}): see its log")
            raise
        finally:
            if admitted:
                self._room.release()
            _record(method, (context.code() or grpc.StatusCode.OK).name, started, context)
