"""A Ray node on this machine that listens on loopback and talks to no other machine. `ray.init` cannot start one."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from passopt.supervision import kill_on_hang_up

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system. Otherwise Ray points a socket at a public address to learn its own, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_SYSTEM = {"enable_metrics_collection": False, "worker_niceness": 0}  # at Ray's 15, any other job starves the compiles
_LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 256 << 20  # what does not fit goes to disk


def keep_ray_at_home() -> None:
    """For this process and those that it starts."""
    os.environ.update(_ENVIRONMENT, PYTHONPATH=os.pathsep.join(sys.path))  # in which a user's own ppo.py comes last
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # read from the environment on import, which may have been earlier


@contextmanager
def _tied(pid: int) -> Iterator[None]:
    """Kills it on leaving, or when this process dies. `cat` only holds the pipe's other end."""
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
    """Gives the cluster's address. With no `head` to join, it is the head. Leaving kills it, as if the power failed."""
    keep_ray_at_home()
    from unittest import mock  # slow to load, and every `infer` loads this module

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
