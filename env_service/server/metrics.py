"""Prometheus metrics. The library adds those of the process itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from env_service.addresses import TcpAddress
from passopt.engines.pool import EnginePool
from passopt.errors import ServerError

_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)

CALLS = Counter("passopt_calls", "Calls that have ended", ["method", "status"])
CALL_SECONDS = Histogram("passopt_call_seconds", "Time to answer", ["method"], buckets=_SECONDS)
SEARCHES = Gauge("passopt_searches", "Searches now", ["state"])
OPEN_EPISODES = Gauge("passopt_open_episodes", "Episodes that clients hold")
TRIES = Counter("passopt_tries", "Tries of finished searches")
BASELINE_BYTES = Counter("passopt_baseline_bytes", "Size of the baselines that were searched for size")
SAVED_BYTES = Counter("passopt_saved_bytes", "What those searches saved")
POLICY_LOADS = Counter("passopt_policy_loads", "Policies read since the start", ["result"])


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
