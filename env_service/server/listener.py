"""The gRPC server: both services, health and reflection, on one address."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from env_service.limits import MESSAGE_OPTIONS, ServerLimits
from env_service.server.interceptor import Interceptor
from env_service.server.monitoring import LOG
from env_service.transport import ServerAddress, TcpAddress, UnixSocket
from env_service.v1.environment_pb2_grpc import add_EnvironmentServicer_to_server
from env_service.v1.sequence_pb2_grpc import add_SequenceServicer_to_server
from passopt.errors import ServerError

SERVICES = ("passopt.v1.Environment", "passopt.v1.Sequence")
_SPARE_CALLS = 256  # for health checks and refusals, when the limit on calls is reached
_OPTIONS = (
    *MESSAGE_OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_time_ms", 60_000),  # so that the work of a client whose machine has vanished is stopped
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
)


def _bind(server: grpc.Server, address: ServerAddress, tls: grpc.ServerCredentials | None) -> ServerAddress:
    if isinstance(address, UnixSocket):
        with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
            probe.connect(str(address.path))  # gRPC would take the path from a live server
            raise ServerError(f"cannot listen on {address}: another server does")
    try:
        port = server.add_secure_port(address.target, tls) if tls else server.add_insecure_port(address.target)
    except RuntimeError as error:
        cause = "the port is taken, or the address is not ours"
        if isinstance(address, UnixSocket):
            cause = "it must be a new path of at most 107 bytes, in a folder that we may write"
        raise ServerError(f"cannot listen on {address}: {cause}") from error
    return TcpAddress(address.host, port) if isinstance(address, TcpAddress) else address


@contextmanager
def serving(
    address: ServerAddress,
    environment: object,
    sequence: object,
    limits: ServerLimits,
    tls: grpc.ServerCredentials | None = None,
    token: str | None = None,
) -> Iterator[ServerAddress]:
    """Serve both services, and yield the bound address. On leaving, calls in progress get time to end."""
    server = grpc.server(
        ThreadPoolExecutor(limits.calls + _SPARE_CALLS, thread_name_prefix="rpc"),
        interceptors=[Interceptor(limits, token, address)],
        options=_OPTIONS,
        maximum_concurrent_rpcs=limits.calls + _SPARE_CALLS,
    )
    add_EnvironmentServicer_to_server(environment, server)
    add_SequenceServicer_to_server(sequence, server)
    checks = health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for name in SERVICES:
        checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection((*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    bound = _bind(server, address, tls)
    server.start()
    LOG.info("listening", extra={"address": str(bound), "tls": bool(tls), "token": bool(token)})
    try:
        yield bound
        LOG.info("draining", extra={"seconds": limits.drain_seconds})
        checks.enter_graceful_shutdown()
        server.stop(limits.drain_seconds).wait()
    finally:
        server.stop(None).wait()
        LOG.info("stopped")
