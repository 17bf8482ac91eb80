"""The Ray actor on each CPU of a cluster: an environment server of its own, and the jobs that play against it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from passopt.cluster.parcels import unpacked
from passopt.cluster.setups import Setup, server_options
from passopt.errors import PassoptError, ServerError
from passopt.policy.network import Policy
from ppo.fleet import Fleet
from ppo.own_server import own_server

_RESTART_SECONDS = 60.0


@dataclass(frozen=True)
class Orders:
    policy: Policy  # for its actions
    setup: Setup
    corpora: Mapping[str, Any]  # each digest's archive, in Ray's object store


class Station:
    """Errors that users can mend are returned, since Ray would wrap them in a traceback."""

    def __init__(self) -> None:
        self._fleet: Fleet | None = None

    def open(self, orders: Orders) -> tuple[str, PassoptError | None]:
        """This node's id, and the reason if it cannot serve. The server ends with this process."""
        node = ray.get_runtime_context().get_node_id()
        try:
            if not self._fleet:
                options = server_options(orders.setup.toolchain())
                fetched: Callable[[Any], bytes] = ray.get
                corpus = [unpacked(digest, partial(fetched, archive)) for digest, archive in orders.corpora.items()]
                server = own_server("a node's server", orders.policy, corpus=corpus, jobs=1, **options)
                self._fleet = Fleet([server.__enter__()], _RESTART_SECONDS)
        except PassoptError as error:
            return node, error
        return node, None

    def run(self, job: Callable[..., object], *arguments: object) -> object:
        try:
            return self._fleet.run(job, *arguments) if self._fleet else ServerError("Ray has started a server again")
        except PassoptError as error:
            return error
