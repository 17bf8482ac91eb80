"""The gRPC server: both services, health and reflection, on one address."""

import ipaddress
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from env_service.limits import MESSAGE_OPTIONS, ServerLimits
from env_service.sequence_service import SequenceService
from env_service.v1.environment_pb2_grpc import add_EnvironmentServicer_to_server
from env_service.v1.sequence_pb2_grpc import add_SequenceServicer_to_server
from passopt.errors import InputError, ServerError

SERVICES = ("passopt.v1.Environment", "passopt.v1.Sequence")


@dataclass(frozen=True)
class Address:
    host: str  # an IPv6 address keeps its brackets
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 1 << 16):
            raise InputError(f"{text!r} is not HOST:PORT")
        # As a name it is two addresses, and gRPC is content with one if another server has the other.
        return cls("127.0.0.1" if host.lower() == "localhost" else host, int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return False

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@contextmanager
def serving(
    address: Address, environment: object, sequence: SequenceService, limits: ServerLimits
) -> Iterator[Address]:
    """Gives the address that was bound. On leaving, new calls are refused and those in progress get time to end."""
    server = grpc.server(
        ThreadPoolExecutor(limits.calls, thread_name_prefix="rpc"),
        options=(*MESSAGE_OPTIONS, ("grpc.so_reuseport", 0)),
        maximum_concurrent_rpcs=limits.calls,
    )
    add_EnvironmentServicer_to_server(environment, server)
    add_SequenceServicer_to_server(sequence, server)
    checks = health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for name in SERVICES:
        checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection((*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    try:
        port = server.add_insecure_port(str(address))
    except RuntimeError as error:
        raise ServerError(f"cannot listen on {address}: the port is taken, or the address is not ours") from error
    server.start()
    try:
        yield Address(address.host, port)
    except BaseException:
        server.stop(None).wait()
        raise
    checks.enter_graceful_shutdown()
    server.stop(limits.drain_seconds).wait()
