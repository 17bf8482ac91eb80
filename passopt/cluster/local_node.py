"""A Ray node on this machine that listens on loopback and talks to no other machine. `ray.init` cannot start one."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system. Otherwise Ray points a socket at a public address to learn its own, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 256 << 20  # what does not fit goes to disk
# Left to choose these, a node gives its agents 15 s to report them, and dies of that on a busy machine.
_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")


def keep_ray_at_home() -> None:
    """For this process and those that it starts."""
    os.environ.update(_ENVIRONMENT)
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # read from the environment on import, which may have been earlier


def _free_ports() -> dict[str, int]:
    with ExitStack() as stack:
        return {
            name: stack.enter_context(socket.create_server((_LOOPBACK, 0))).getsockname()[1] for name in _AGENT_PORTS
        }


@contextmanager
def local_node(cpus: int, head: str | None = None) -> Iterator[str]:
    """Gives the cluster's address. With no `head` to join, it is the head. Leaving kills it, as if the power failed."""
    keep_ray_at_home()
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
        include_log_monitor=False,
        no_monitor=True,
        _system_config=None if head else {"enable_metrics_collection": False},
        **_free_ports(),
    )
    # Even with the dashboard and usage statistics off, a head starts the process that serves both, which asks three
    # clouds' metadata servers where it is. No option stops that. If Ray renames the method, this fails.
    with mock.patch.object(Node, "start_api_server"):
        node = Node(settings, head=not head, shutdown_at_exit=False)
    try:
        yield node.gcs_address
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
