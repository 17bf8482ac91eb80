"""The parent's end of a compile worker: starting it, calling it, and telling why it died."""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from msgspec import Raw, msgpack

from passopt.errors import CompileFailure
from passopt.supervision import POLL_SECONDS, ProcessLimits, TiedProcess, check_wanted, was_killed

_WALL_CLOCK_FACTOR = 20  # for a worker that is stuck without using the CPU
_WALL_CLOCK_SECONDS = 30.0
_RECYCLE_AFTER_GROWTH = 256 << 20
_REPLY = msgpack.Decoder(tuple[str | None, float, float, int, Raw])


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
