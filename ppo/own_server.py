"""A server that the trainer starts for itself, and what any server must have in common with the run."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from env_service.client import Client
from env_service.local_server import local_server
from env_service.replies import Description
from passopt.errors import ServerError
from passopt.policy.network import Policy
from ppo.endpoint import Endpoint


def vet_objective(name: str, objective: str, served: Description) -> None:
    if served.objective != objective:
        raise ServerError(
            f"{name} measures {served.objective[:40]!r}, and this run is for {objective}: "
            "give `serve` and `train` the same --objective"
        )


def vet(name: str, policy: Policy, served: Description) -> None:
    vet_objective(name, policy.objective, served)
    if served.action_names != policy.action_names:
        raise ServerError(
            f"{name} has other actions than this run: start every server with the same --policy as the run's"
        )
    if served.feature_names != policy.features:
        raise ServerError(f"{name} (passopt {served.version[:40]!r}) has other features")


def own_server(name: str, policy: Policy, **options: Any) -> Endpoint:
    """`options` are those of `local_server`."""

    @contextmanager
    def started() -> Iterator[Client]:
        with ExitStack() as stack:
            with tempfile.TemporaryDirectory(prefix="passopt-") as folder:
                policy.save(Path(folder))
                server = local_server(
                    policy=folder, objective=policy.objective, unchecked_passes=policy.unchecked, **options
                )
                address = stack.enter_context(server)
            yield stack.enter_context(Client(address))

    return Endpoint(name, started, partial(vet, name, policy))
