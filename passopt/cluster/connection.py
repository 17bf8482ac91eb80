"""Joining a Ray cluster, or starting one here."""

import importlib.util
import logging
import os
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager

from passopt.cluster.local_node import keep_ray_at_home, local_node
from passopt.engines.pool import available_cores
from passopt.errors import InputError, ServerError, ToolchainError

LOCAL, AUTO = "local", "auto"
_CONNECT_SECONDS = 10


def check_address(address: str) -> None:
    """Ray itself would try a wrong one for many minutes."""
    if not importlib.util.find_spec("ray"):
        raise ToolchainError("--ray needs Ray: pip install 'passopt[cluster]'")
    if address in (LOCAL, AUTO):
        return
    host, _, port = address.rpartition(":")
    if "://" in host or not (host and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 1 << 16):
        raise InputError(f"--ray takes the HOST:PORT of a head node, {AUTO} or {LOCAL}, not {address[:80]!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ServerError(f"no Ray cluster answers at {address}") from error


@contextmanager
def ray_cluster(address: str, cpus: int | None = None) -> Iterator[None]:
    """Import Ray only inside this. `cpus` is for a local cluster. Call it from the main thread."""
    check_address(address)
    if address == LOCAL:  # or any user of this machine could run code in it
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    keep_ray_at_home()
    import ray

    logging.getLogger("ray").setLevel(logging.CRITICAL)
    on_termination = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        try:
            # Workers put the driver's folder first in their path, where a user's own ppo.py would shadow ours.
            with chdir("/"):
                head = stack.enter_context(local_node(cpus or available_cores())) if address == LOCAL else address
                stack.callback(ray.shutdown)
                ray.init(head, log_to_driver=False, logging_level=logging.CRITICAL)
        except Exception as error:  # Ray has no one type for a refusal
            hint = "" if address == LOCAL else " (passopt must run on one of its nodes)"
            cause = " ".join(str(error).split())[:300]
            raise ServerError(f"cannot use the Ray cluster {address}{hint}: {cause}") from error
        signal.signal(signal.SIGTERM, on_termination)  # Ray's would exit without saving
        yield
