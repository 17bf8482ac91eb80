"""The server's log, with one JSON object on each line of standard error, and its Prometheus metrics."""

import io
import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pythonjsonlogger.json import JsonFormatter

from env_service.transport import TcpAddress
from passopt.engines.pool import EnginePool
from passopt.errors import ServerError

LOG = logging.getLogger("passopt.server")
LOG.addHandler(logging.NullHandler())

_LINES_WAITING = 10_000
_FLUSH_SECONDS = 1.0
_BUCKET_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)

CALLS = Counter("passopt_calls", "Calls that have ended", ["method", "status"])
CALL_SECONDS = Histogram("passopt_call_seconds", "Time to answer", ["method"], buckets=_BUCKET_SECONDS)
SEARCHES = Gauge("passopt_searches", "Searches now", ["state"])
OPEN_EPISODES = Gauge("passopt_open_episodes", "Episodes that clients hold")
TRIES = Counter("passopt_tries", "Tries of finished searches")
BASELINE_BYTES = Counter("passopt_baseline_bytes", "Size of the baselines that were searched for size")
SAVED_BYTES = Counter("passopt_saved_bytes", "What those searches saved")
POLICY_LOADS = Counter("passopt_policy_loads", "Policies read since the start", ["result"])


class _Lines(logging.Handler):
    """Writes to standard error, and drops lines that nobody reads. A StreamHandler would block every call."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: queue.Queue[str] = queue.Queue(_LINES_WAITING)
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def _write(self) -> None:
        while line := self._waiting.get():
            with suppress(OSError):
                os.write(2, f"{line}\n".encode())

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._waiting.put_nowait(self.format(record))

    def finish(self) -> None:
        with suppress(queue.Full):
            self._waiting.put_nowait("")
        self._writer.join(_FLUSH_SECONDS)


class _Notices(io.TextIOBase):
    def write(self, text: str) -> int:
        if text.strip():
            LOG.warning("notice", extra={"text": text.strip()})
        return len(text)


@contextmanager
def json_logs(level: str, notices: bool = True) -> Iterator[None]:
    """Write all logging as JSON lines. With `notices`, plain text for standard error becomes such records too."""
    handler, names = _Lines(), {"levelname": "level", "message": "event", "exc_info": "traceback"}
    handler.setFormatter(JsonFormatter(["levelname", "message"], rename_fields=names, timestamp="time"))
    handler.setLevel(level.upper())
    LOG.setLevel(level.upper())
    logging.root.addHandler(handler)
    try:
        with redirect_stderr(_Notices()) if notices else nullcontext():
            yield
    finally:
        logging.root.removeHandler(handler)
        handler.finish()


class _Workers(Collector):
    def __init__(self, pool: EnginePool) -> None:
        self._pool = pool

    def collect(self) -> Iterator[Metric]:
        pool = self._pool
        seconds, in_llvm = pool.cpu_seconds
        yield GaugeMetricFamily("passopt_workers", "Compile workers now", len(pool.worker_pids))
        yield CounterMetricFamily("passopt_worker_deaths", "Workers that died in a job", pool.deaths)
        yield CounterMetricFamily("passopt_worker_cpu_seconds", "CPU time of compile workers", seconds)
        yield CounterMetricFamily("passopt_worker_llvm_seconds", "The part of it inside LLVM", in_llvm)


@contextmanager
def exporting(address: TcpAddress, pool: EnginePool) -> Iterator[TcpAddress]:
    """Serve /metrics over HTTP, and yield the address that was bound."""
    try:
        server, _ = start_http_server(address.port, address.host.strip("[]"))
    except (OSError, UnicodeError) as error:
        raise ServerError(f"cannot serve metrics on {address}: {getattr(error, 'strerror', error)}") from error
    REGISTRY.register(workers := _Workers(pool))
    try:
        yield TcpAddress(address.host, server.server_port)
    finally:
        server.shutdown()
        server.server_close()
        REGISTRY.unregister(workers)
