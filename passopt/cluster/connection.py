"""Joining a Ray cluster, or starting one that stays on this machine."""

import importlib.util
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from unittest import mock

from passopt.engines.pool import available_cores
from passopt.errors import InputError, ServerError, ToolchainError
from passopt.supervision import kill_on_hang_up

LOCAL, AUTO = "local", "auto"
_CONNECT_SECONDS = 10
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system. Otherwise Ray points a socket at a public address to learn its own, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_SYSTEM = {"enable_metrics_collection": False, "worker_niceness": 0}  # at Ray's 15, any other job starves the compiles
_LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 256 << 20  # what does not fit goes to disk


def check_address(address: str) -> None:
    """Raise an error unless Ray is installed and answers at `address`. Ray would try a wrong one for many minutes."""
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
    """Join a cluster from the main thread, or start a local one with `cpus`. Ray may be imported only inside this."""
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


def keep_ray_at_home() -> None:
    """Keep Ray on loopback and its usage statistics off, in this process and those that it starts."""
    os.environ.update(_ENVIRONMENT, PYTHONPATH=os.pathsep.join(sys.path))  # in which a user's own ppo.py comes last
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # read from the environment on import, which may have been earlier


@contextmanager
def _tied(pid: int) -> Iterator[None]:
    """Kill the process `pid` on leaving, or when this process dies. `cat` only holds the pipe's other end."""
    reading, writing = os.pipe()
    with (
        subprocess.Popen(["cat"], stdin=reading, stdout=subprocess.DEVNULL, start_new_session=True),
        open(writing, "wb"),
    ):
        kill_on_hang_up(reading, pid)
        os.close(reading)
        yield


@contextmanager
def local_node(cpus: int, head: str | None = None) -> Iterator[str]:
    """Run a node that listens only on loopback, which `ray.init` cannot, and yield the cluster's address.

    With no `head` to join, the node is the head. Leaving kills it at once.
    """
    keep_ray_at_home()
    import psutil
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings = RayParams(
        gcs_address=head,
        node_ip_address=_LOOPBACK,
        num_cpus=cpus,
        # Left to look for TPUs, Ray asks the cloud's metadata server about any that it finds.
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        dashboard_agent_listen_port=0,
        _system_config=None if head else _SYSTEM,  # type: ignore[arg-type]
    )
    # Even with the dashboard and usage statistics off, a head starts the process that serves both, which asks three
    # clouds' metadata servers where it is. No option stops that. If Ray renames the method, this fails.
    with mock.patch.object(Node, "start_api_server"):
        node = Node(settings, head=not head, shutdown_at_exit=False)
    with ExitStack() as stack:
        # The raylet dies with this process, but its agents would go on for a minute, trying to report that.
        for agent in psutil.Process(node.all_processes["raylet"][0].process.pid).children():
            stack.enter_context(_tied(agent.pid))
        stack.callback(node.kill_all_processes, check_alive=False, allow_graceful=False, wait=True)
        yield node.gcs_address
