"""The one place where errors become gRPC statuses."""

import errno
import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar

import grpc

from env_service.limits import ServerLimits
from passopt.engines.worker_process import WorkerKilled
from passopt.errors import CompileFailure, InputError, LimitError, PassoptError
from passopt.supervision import Cancelled, Supervisor, supervised

Reply = TypeVar("Reply")

_LONGEST_MESSAGE = 600  # characters; each may take 12 bytes on the wire, and gRPC drops metadata past 8 KiB
_NO_ROOM = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


class UnknownEpisode(PassoptError):
    """It has ended, was closed, has expired or never was."""


_STATUSES = (
    (UnknownEpisode, grpc.StatusCode.NOT_FOUND),
    (LimitError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (InputError, grpc.StatusCode.INVALID_ARGUMENT),
    (BaseException, grpc.StatusCode.FAILED_PRECONDITION),
)


def _status(error: BaseException, context: grpc.ServicerContext) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, Cancelled):
        status = grpc.StatusCode.CANCELLED if context.time_remaining() else grpc.StatusCode.DEADLINE_EXCEEDED
        return status, "the client no longer waits"
    if isinstance(error, OSError):
        return grpc.StatusCode.FAILED_PRECONDITION, f"the server's machine failed it: {error.strerror}"
    if isinstance(cause := error.__cause__, WorkerKilled):
        return grpc.StatusCode.ABORTED, f"{cause}, again and again: try later"
    if isinstance(cause, CompileFailure) and cause.reason in ("memory", "timeout"):
        return grpc.StatusCode.RESOURCE_EXHAUSTED, str(cause)
    if isinstance(cause, CompileFailure) and (
        isinstance(cause.__cause__, OSError) or any(words in str(cause) for words in _NO_ROOM)
    ):
        return grpc.StatusCode.FAILED_PRECONDITION, f"the server's machine failed it: {cause}"
    return next(status for kind, status in _STATUSES if isinstance(error, kind)), str(error)


def _abort(error: BaseException, context: grpc.ServicerContext) -> NoReturn:
    status, message = _status(error, context)
    context.abort(status, " ".join(message[:_LONGEST_MESSAGE].splitlines()).encode(errors="replace").decode())
    raise error


def rpc(method: Callable[[Any, Any, Any], Reply]) -> Callable[[Any, Any, Any], Reply]:
    @functools.wraps(method)
    def answer(service: Any, request: Any, context: grpc.ServicerContext) -> Reply:
        try:
            return method(service, request, context)
        except (PassoptError, OSError, Cancelled) as error:
            _abort(error, context)

    return answer


def while_wanted(context: grpc.ServicerContext, limits: ServerLimits) -> AbstractContextManager[None]:
    """Compiles in this block run under the server's caps, and raise Cancelled once the client has gone."""
    return supervised(Supervisor(context.is_active, limits.memory_megabytes << 20, limits.file_megabytes << 20))
