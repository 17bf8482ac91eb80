"""An engine served by worker processes: starting them, calling them, and telling why one died."""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self, TypeVar

from msgspec import Raw, msgpack

from passopt.cache import Cache, cache_key, code_identity
from passopt.catalogue import substituted
from passopt.engines.interface import CallSite, EngineInfo, Look, Measurement, Slice, Transform
from passopt.engines.names import ModuleNames
from passopt.engines.observations import Observations
from passopt.engines.origins import Origin
from passopt.engines.survey import FunctionSummary, ModuleHeader
from passopt.errors import CompileFailure, ToolchainError
from passopt.supervision import (
    POLL_SECONDS,
    RETRIES_AFTER_KILL,
    ProcessLimits,
    SupervisedThreads,
    TiedProcess,
    check_wanted,
    failed_runs,
    was_killed,
)

Result = TypeVar("Result")

Backend = tuple[str, ...] | None  # None: the job does not depend on back-end options

_BACKENDS_KEPT = 4  # idle workers for each job, so that a corpus of several targets does not restart them
_WALL_CLOCK_FACTOR = 20  # for a worker that is stuck without using the CPU
_WALL_CLOCK_SECONDS = 30.0
_RECYCLE_AFTER_GROWTH = 256 << 20
_REPLY = msgpack.Decoder(tuple[str | None, float, float, int, Raw])


@dataclass(frozen=True)
class Limits:
    """The CPU time of a job and the memory of a worker, past which the job fails."""

    try_seconds: float = 2.0  # of CPU for any job, plus the next for each MB of IR
    seconds_per_megabyte: float = 60.0
    memory_bytes: int = 4 << 30  # of address space for each worker


def available_cores() -> int:
    return len(os.sched_getaffinity(0))


class WorkerKilled(CompileFailure):
    """A person or the kernel killed the worker, so its job may be blameless."""


class WorkerProcess:
    """One running worker, which serves one caller at a time."""

    def __init__(self, library: str, memory_bytes: int) -> None:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        # -P: a user's own passopt.py in the working folder must not shadow ours.
        command = [sys.executable, "-P", "-m", "passopt.engines.worker", library, str(theirs.fileno())]
        search_path = [str(Path(__file__).parents[2]), *filter(os.path.isabs, sys.path)]  # the user's folders last
        with theirs:
            self.process = TiedProcess(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "MALLOC_ARENA_MAX": "1"},
            )
        ProcessLimits(memory_bytes).apply(self.process.pid)
        self._connection, self._replies = Connection(ours.detach()), select.poll()
        self._replies.register(self._connection, select.POLLIN)  # Connection.poll would set this up for every job
        self.cpu_seconds = self.llvm_seconds = 0.0
        self.backend: tuple[str, ...] | None = None  # until it is configured
        self._first_peak = self._peak = 0

    @property
    def bloated(self) -> bool:
        """Whether its memory has grown so much since its first job that it should be replaced."""
        return self._peak - self._first_peak > _RECYCLE_AFTER_GROWTH

    def call(self, method: str, seconds: float, arguments: tuple[object, ...]) -> tuple[str | None, Raw]:
        """Return LLVM's error, if any, and the encoded result. Raises CompileFailure if the worker dies or hangs."""
        try:
            self._connection.send_bytes(msgpack.encode((method, seconds, arguments)))
            deadline = time.monotonic() + seconds * _WALL_CLOCK_FACTOR + _WALL_CLOCK_SECONDS
            while not self._replies.poll(1000 * POLL_SECONDS):
                check_wanted()
                if time.monotonic() > deadline:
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
        if was_killed(status):
            return WorkerKilled("crash", "a compile worker was killed")
        self._log.seek(0)
        log = self._log.read().decode(errors="replace").strip()
        if any(sign in log for sign in ("out of memory", "bad_alloc", "MemoryError", "failed to map")):
            return CompileFailure("memory", "LLVM ran out of memory")
        return CompileFailure("crash", f"LLVM crashed: {log.splitlines()[-1][:300] if log else f'status {status}'}")

    def stop(self) -> None:
        with self._log, self._connection, self.process:
            self.process.kill()


class EnginePool:
    """Offers the methods of `Engine` to many threads at once. A job that LLVM fails raises CompileFailure.

    Workers start when they are first needed. `threads` has one thread for each, for callers that want to fill them.
    """

    def __init__(
        self, library: str, jobs: int | None = None, limits: Limits | None = None, cache: Cache | None = None
    ) -> None:
        self.cache = cache
        self.library, self.jobs, self.limits = library, jobs or available_cores(), limits or Limits()
        self.threads = SupervisedThreads(self.jobs, thread_name_prefix="compile")
        self._started: list[WorkerProcess] = []
        self._retired_seconds = [0.0, 0.0]
        self._idle: list[WorkerProcess] = []  # the most recently used last
        self._slots, self._lock = threading.Semaphore(self.jobs), threading.Lock()
        self.closed = False
        self.deaths = 0  # of workers, in a job
        self._failed_runs_before = failed_runs()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop every worker. Jobs in progress, and later ones, raise CompileFailure."""
        if self.closed:
            return
        self.closed = True
        self.threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._started):
            worker.process.kill()
        for _ in range(self.jobs):  # a busy worker comes back when its caller sees it die
            self._slots.acquire()
        while self._idle:
            self._retire(self._idle.pop())
        self._slots.release()  # so that a late caller is refused instead of left waiting

    @property
    def disturbed(self) -> bool:
        """Whether a worker died or a compiler failed since the pool began, so that another run might find more."""
        return bool(self.deaths) or failed_runs() > self._failed_runs_before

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

    def _retire(self, worker: WorkerProcess) -> None:
        self._started.remove(worker)
        self._retired_seconds[0] += worker.cpu_seconds
        self._retired_seconds[1] += worker.llvm_seconds
        worker.stop()

    @cached_property
    def _identity(self) -> bytes:
        library = Path(self.library)
        stamp = (library.stat().st_size, library.stat().st_mtime_ns) if library.is_file() else None
        return cache_key(code_identity(), self.info.llvm_version, self.library, stamp)

    def _remembered(
        self, result: type[Result], method: str, ir: bytes, *more: object, backend: Backend = None
    ) -> Result:
        if self.cache is None:
            return self._call(result, method, ir, *more, backend=backend)
        key = cache_key(self._identity, method, ir, more, backend)
        if (stored := self.cache.get(key)) is not None:
            return msgpack.decode(stored, type=result)
        answer = self._call(result, method, ir, *more, backend=backend)
        self.cache.put(key, msgpack.encode(answer))
        return answer

    def _take(self, backend: Backend) -> WorkerProcess:
        with self._lock:
            if self.closed:
                raise CompileFailure("crash", "the compile workers have been stopped")
            for worker in self._idle[::-1]:
                if backend is None or worker.backend in (None, backend):
                    self._idle.remove(worker)
                    if worker.process.poll() is None:
                        return worker
                    self._retire(worker)  # it was killed while idle, which is no job's fault
            if len(self._started) >= self.jobs * _BACKENDS_KEPT:
                self._retire(self._idle.pop(0))
            self._started.append(WorkerProcess(self.library, self.limits.memory_bytes))
            return self._started[-1]

    def retire_idle_workers(self, keeping: tuple[str, ...]) -> None:
        """Stop the idle workers whose back-end options are not `keeping`, which frees their memory."""
        with self._lock:
            for worker in [worker for worker in self._idle if worker.backend not in (None, keeping)]:
                self._idle.remove(worker)
                self._retire(worker)

    def _call(
        self, result: type[Result], method: str, ir: bytes | None, *more: object, backend: Backend = None
    ) -> Result:
        for _ in range(RETRIES_AFTER_KILL):
            with suppress(WorkerKilled):
                return self._call_once(result, method, ir, *more, backend=backend)
        return self._call_once(result, method, ir, *more, backend=backend)

    def _call_once(
        self, result: type[Result], method: str, ir: bytes | None, *more: object, backend: Backend
    ) -> Result:
        others = (each for argument in more if isinstance(argument, list) for each in argument)
        size = len(ir or b"") + sum(len(each) for each in others if isinstance(each, bytes))
        seconds = self.limits.try_seconds + self.limits.seconds_per_megabyte * size / 1e6
        with self._slots:
            check_wanted()
            worker, healthy = self._take(backend), False
            try:
                if backend is not None and worker.backend is None:
                    worker.call("configure", seconds, (backend,))
                    worker.backend = backend
                error, reply = worker.call(method, seconds, more if ir is None else (ir, *more))
                healthy = not worker.bloated
            except CompileFailure:
                self.deaths += 1
                raise
            finally:
                with self._lock:
                    if healthy:
                        self._idle.append(worker)
                    else:
                        self._retire(worker)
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
        """Return a pipeline of catalogue passes as this LLVM's `opt` accepts it."""
        return substituted(pipeline, self.info.substitutes)

    def read(self, ir: bytes) -> ModuleHeader:
        return self._call(ModuleHeader, "read", ir)

    def survey(self, bitcode: bytes) -> list[FunctionSummary]:
        return self._remembered(list[FunctionSummary], "survey", bitcode)

    def names(self, bitcode: bytes) -> ModuleNames:
        return self._remembered(ModuleNames, "names", bitcode)

    def for_merging(self, bitcode: bytes, renamed: Mapping[str, str]) -> bytes:
        return self._remembered(bytes, "for_merging", bitcode, renamed)

    def joined(self, modules: Sequence[bytes], hidden: frozenset[str], keep_debug_info: bool) -> bytes:
        return self._call(bytes, "joined", modules[0], list(modules[1:]), hidden, keep_debug_info)

    def origins(self, bitcode: bytes) -> list[Origin]:
        return self._call(list[Origin], "origins", bitcode)

    def transform(self, bitcode: bytes, transform: Transform) -> bytes:
        return self._remembered(bytes, "transform", bitcode, transform, backend=transform.backend)

    def slices(self, bitcode: bytes, names: Sequence[str]) -> list[Slice]:
        return self._remembered(list[Slice], "slices", bitcode, names) if names else []

    def observe(self, piece: Slice, passes: Sequence[str], kinds: Sequence[str]) -> Observations:
        text = self.spell(",".join(passes))
        return self._call(Observations, "observe", piece.bitcode, text, kinds, backend=piece.backend)

    def call_sites(self, bitcode: bytes) -> list[CallSite]:
        return self._remembered(list[CallSite], "call_sites", bitcode)

    def look(self, piece: Slice, passes: Sequence[str], known: Sequence[bytes] = ()) -> Look:
        """Run `passes` on a slice, and compile nothing. Of IR that is `known`, only the digest comes back."""
        text = self.spell(",".join(passes))
        return self._remembered(Look, "look", piece.bitcode, text, known, backend=piece.backend)

    def attempt(self, piece: Slice, passes: Sequence[str], known: Sequence[bytes] = ()) -> Measurement:
        """Compile a slice after `passes`. Where the IR comes out as `known`, only its digest may come back."""
        text = self.spell(",".join(passes))
        job = (piece.bitcode, piece.name, text, known, piece.own_backend, piece.attributes)
        run = partial(self._call, Measurement, "attempt", *job, backend=piece.backend)
        if self.cache is None:
            return run()
        key = cache_key(
            self._identity, "attempt", piece.bitcode, piece.backend, piece.own_backend, piece.attributes, text
        )
        if (stored := self.cache.get(key)) is not None:
            measurement = msgpack.decode(stored, type=Measurement)
            if measurement.features or measurement.digest in known:
                return measurement
        self.cache.put(key, msgpack.encode(measurement := run()))
        return measurement
