"""A compile worker: one engine in a process that may crash, hang or run out of memory at the cost of one job."""

import resource
import signal
import sys
import time
import typing
from functools import cache
from multiprocessing.connection import Connection
from types import GenericAlias
from typing import Any

from msgspec import Raw, msgpack

from passopt.engines.interface import IN_LLVM, Engine, LlvmError


@cache
def _argument_decoder(method: str) -> "msgpack.Decoder[Any]":
    hints = typing.get_type_hints(getattr(Engine, method))
    del hints["return"]
    return msgpack.Decoder(GenericAlias(tuple, tuple(hints.values())))


def _load(library: str) -> Engine:
    if library == "llvmlite":
        from passopt.engines.embedded import EmbeddedEngine

        return EmbeddedEngine()
    from passopt.engines.libllvm import LibLlvmEngine

    return LibLlvmEngine(library)


def main(library: str, descriptor: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to a whole group, these are for the parent to act on
        signal.signal(number, signal.SIG_IGN)
    engine, connection = _load(library), Connection(descriptor)
    while True:
        try:
            method, cpu_seconds, arguments = msgpack.decode(connection.recv_bytes(), type=tuple[str, float, Raw])
        except (EOFError, OSError):
            return
        result, error = None, None
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process, even inside LLVM
        try:
            result = getattr(engine, method)(*_argument_decoder(method).decode(arguments))
        except LlvmError as failure:
            error = str(failure)
        signal.setitimer(signal.ITIMER_PROF, 0)
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        connection.send_bytes(msgpack.encode((error, time.process_time(), IN_LLVM.seconds, peak_bytes, result)))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
