"""The one place where errors become gRPC statuses."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from passopt.errors import InputError, LimitError, PassoptError

Reply = TypeVar("Reply")

_LONGEST_MESSAGE = 600  # characters; each may take 12 bytes on the wire, and gRPC drops metadata past 8 KiB


class UnknownEpisode(PassoptError):
    """It has ended, was closed, has expired or never was."""


class Abandoned(PassoptError):
    """The client cancelled the call, or its deadline passed."""


_STATUSES = (
    (UnknownEpisode, grpc.StatusCode.NOT_FOUND),
    (Abandoned, grpc.StatusCode.CANCELLED),
    (LimitError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (InputError, grpc.StatusCode.INVALID_ARGUMENT),
    (PassoptError, grpc.StatusCode.FAILED_PRECONDITION),
)


def rpc(method: Callable[[Any, Any, Any], Reply]) -> Callable[[Any, Any, Any], Reply]:
    @functools.wraps(method)
    def answer(service: Any, request: Any, context: grpc.ServicerContext) -> Reply:
        try:
            return method(service, request, context)
        except PassoptError as error:
            status = next(status for kind, status in _STATUSES if isinstance(error, kind))
            line = " ".join(str(error)[:_LONGEST_MESSAGE].splitlines())
            context.abort(status, line.encode(errors="replace").decode())
            raise

    return answer
