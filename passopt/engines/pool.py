"""An engine served by supervised worker processes."""

import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self, TypeVar

from msgspec import Raw, msgpack

from passopt.cache import Cache, cache_key, code_identity
from passopt.catalogue import NEWER_PARAMETER
from passopt.engines.interface import EngineInfo, Measurement, ModuleHeader, Slice, Transform
from passopt.errors import CompileFailure, ToolchainError
from passopt.survey import FunctionSummary

Result = TypeVar("Result")

_WALL_CLOCK_FACTOR = 20  # for a worker that is stuck without using the CPU
_RECYCLE_AFTER_GROWTH = 256 << 20
_REPLY = msgpack.Decoder(tuple[str | None, float, float, int, Raw])


@dataclass(frozen=True)
class Limits:
    try_seconds: float = 2.0  # of CPU for any job, plus the next for each MB of IR
    seconds_per_megabyte: float = 60.0
    memory_bytes: int = 4 << 30  # of address space for each worker


def available_cores() -> int:
    return len(os.sched_getaffinity(0))


class _Worker:
    def __init__(self, library: str, limits: Limits) -> None:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        package_parent = Path(__file__).parents[2]
        # -P: a user's own passopt.py in the working folder must not shadow ours.
        command = [sys.executable, "-P", "-m", "passopt.engines.worker", library, str(theirs.fileno())]
        with theirs:
            self.process = subprocess.Popen(
                [*command, str(limits.memory_bytes)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={"PYTHONPATH": str(package_parent), **os.environ, "MALLOC_ARENA_MAX": "1"},
            )
        self._connection = Connection(ours.detach())
        self.cpu_seconds = self.llvm_seconds = 0.0
        self._first_peak = self._peak = 0

    @property
    def bloated(self) -> bool:
        return self._peak - self._first_peak > _RECYCLE_AFTER_GROWTH

    def call(self, method: str, seconds: float, arguments: tuple[object, ...]) -> tuple[str | None, Raw]:
        try:
            self._connection.send_bytes(msgpack.encode((method, seconds, arguments)))
            if not self._connection.poll(seconds * _WALL_CLOCK_FACTOR + 30):
                raise CompileFailure("timeout", "LLVM stopped answering")
            reply = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._cause_of_death(seconds) from None
        error, self.cpu_seconds, self.llvm_seconds, self._peak, result = _REPLY.decode(reply)
        self._first_peak = self._first_peak or self._peak
        return error, result

    def _cause_of_death(self, seconds: float) -> CompileFailure:
        status = self.process.wait()
        if status == -signal.SIGPROF:
            return CompileFailure("timeout", f"LLVM ran past its limit of {seconds:.3g} s of CPU time")
        self._log.seek(0)
        log = self._log.read().decode(errors="replace").strip()
        if any(sign in log for sign in ("out of memory", "bad_alloc", "MemoryError", "failed to map")):
            return CompileFailure("memory", "LLVM ran out of memory")
        return CompileFailure("crash", f"LLVM crashed: {log.splitlines()[-1][:300] if log else f'status {status}'}")

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()
        self._connection.close()
        self._log.close()


class EnginePool:
    """The methods of `Engine`, safe to call from many threads. A job that LLVM fails raises CompileFailure.

    Workers start when they are first needed. `threads` has one thread for each, for callers that want to fill them.
    """

    def __init__(
        self, library: str, jobs: int | None = None, limits: Limits | None = None, cache: Cache | None = None
    ) -> None:
        self._cache = cache
        self.library, self.jobs, self.limits = library, jobs or available_cores(), limits or Limits()
        self.threads = ThreadPoolExecutor(self.jobs, thread_name_prefix="compile")
        self._started: list[_Worker] = []
        self._retired_seconds = [0.0, 0.0]
        self._idle: queue.LifoQueue[_Worker | None] = queue.LifoQueue()
        self._closed = False
        for _ in range(self.jobs):
            self._idle.put(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self.threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._started):
            worker.process.kill()
        for _ in range(self.jobs):  # a busy worker comes back when its caller sees it die
            if idle := self._idle.get():
                self._retire(idle)
        self._idle.put(None)  # so that a late caller is refused instead of left waiting

    @property
    def worker_pids(self) -> list[int]:
        return [worker.process.pid for worker in self._started]

    @property
    def cpu_seconds(self) -> tuple[float, float]:
        """The workers' CPU time so far, and the part of it inside LLVM."""
        workers = list(self._started)
        return (
            self._retired_seconds[0] + sum(worker.cpu_seconds for worker in workers),
            self._retired_seconds[1] + sum(worker.llvm_seconds for worker in workers),
        )

    def _retire(self, worker: _Worker) -> None:
        self._started.remove(worker)
        self._retired_seconds[0] += worker.cpu_seconds
        self._retired_seconds[1] += worker.llvm_seconds
        worker.stop()

    @cached_property
    def _identity(self) -> bytes:
        library = Path(self.library)
        stamp = (library.stat().st_size, library.stat().st_mtime_ns) if library.is_file() else None
        return cache_key(code_identity(), self.info.llvm_version, self.library, stamp)

    def _remembered(self, result: type[Result], method: str, ir: bytes, *more: object) -> Result:
        if self._cache is None:
            return self._call(result, method, ir, *more)
        key = cache_key(self._identity, method, ir, more)
        if (stored := self._cache.get(key)) is not None:
            return msgpack.decode(stored, type=result)
        answer = self._call(result, method, ir, *more)
        self._cache.put(key, msgpack.encode(answer))
        return answer

    def _call(self, result: type[Result], method: str, ir: bytes | None, *more: object) -> Result:
        seconds = self.limits.try_seconds + self.limits.seconds_per_megabyte * len(ir or b"") / 1e6
        worker, healthy = self._idle.get(), False
        try:
            if self._closed:
                raise CompileFailure("crash", "the compile workers have been stopped")
            if worker and worker.process.poll() is not None:  # it was killed while idle, which is no job's fault
                self._retire(worker)
                worker = None
            if worker is None:
                worker = _Worker(self.library, self.limits)
                self._started.append(worker)
            error, reply = worker.call(method, seconds, more if ir is None else (ir, *more))
            healthy = not worker.bloated
        finally:
            if worker and not healthy:
                self._retire(worker)
            self._idle.put(worker if healthy else None)
        if error is not None:
            raise CompileFailure("error", (error.strip().splitlines() or ["LLVM failed"])[0][:500])
        return msgpack.decode(reply, type=result)

    @cached_property
    def info(self) -> EngineInfo:
        try:
            return self._call(EngineInfo, "info", None)
        except CompileFailure as failure:
            raise ToolchainError(f"cannot load {self.library}: {failure}") from failure

    def spell(self, pipeline: str) -> str:
        """A pipeline of catalogue passes, as this LLVM's `opt` accepts it."""
        return pipeline if self.info.has_newer_parameter else pipeline.replace(NEWER_PARAMETER, "")

    def read(self, ir: bytes) -> ModuleHeader:
        return self._call(ModuleHeader, "read", ir)

    def survey(self, bitcode: bytes) -> list[FunctionSummary]:
        return self._remembered(list[FunctionSummary], "survey", bitcode)

    def transform(self, bitcode: bytes, transform: Transform) -> bytes:
        return self._remembered(bytes, "transform", bitcode, transform)

    def slices(self, bitcode: bytes, names: Sequence[str]) -> list[Slice]:
        return self._remembered(list[Slice], "slices", bitcode, names) if names else []

    def attempt(self, piece: Slice, passes: Sequence[str], known: Sequence[bytes] = ()) -> Measurement:
        """Compile a slice after `passes`. Where the IR comes out as `known`, only its digest may come back."""
        text = self.spell(",".join(passes))
        if self._cache is None:
            return self._call(Measurement, "attempt", piece.bitcode, piece.name, text, known)
        key = cache_key(self._identity, "attempt", piece.bitcode, text)
        if (stored := self._cache.get(key)) is not None:
            measurement = msgpack.decode(stored, type=Measurement)
            if measurement.features or measurement.digest in known:
                return measurement
        measurement = self._call(Measurement, "attempt", piece.bitcode, piece.name, text, known)
        self._cache.put(key, msgpack.encode(measurement))
        return measurement
