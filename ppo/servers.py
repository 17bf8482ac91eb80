"""The environment servers of a run: its own, or those that the user names."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from env_service.client import Client
from env_service.local_server import local_server
from passopt.errors import ServerError
from passopt.policy import Policy

# The search gives a function no fixed number of tries, so the policy must not see an end coming in training either.
# Episodes are opened for longer than any is played, and cut short by the client.
OPEN_ENDED = 1000


@dataclass(frozen=True)
class Servers:
    """With no `addresses`, one server is started on `corpus` and `target`."""

    addresses: Sequence[str] = ()
    corpus: Sequence[Path] = ()
    target: str | None = None

    def action_names(self) -> tuple[str, ...]:
        """Those of the first address."""
        with Client(self.addresses[0]) as client:
            return client.describe().action_names

    @contextmanager
    def connected(self, policy: Policy) -> Iterator[list[Client]]:
        """A client for each server. All have the policy's actions and features."""
        with ExitStack() as stack:
            addresses = self.addresses
            if not addresses:  # before any client: a process must not fork once gRPC has started
                with tempfile.TemporaryDirectory(prefix="passopt-") as folder:
                    policy.save(Path(folder))
                    server = local_server(self.corpus, folder, self.target, unchecked_passes=policy.unchecked)
                    addresses = [stack.enter_context(server)]
            clients = [stack.enter_context(Client(address)) for address in addresses]
            for client in clients:
                served = client.describe()
                if served.action_names != policy.action_names:
                    raise ServerError(
                        f"the server at {client.address} has other actions than this run: "
                        "start every server with the same --policy as the run's"
                    )
                if served.feature_names != policy.features:
                    raise ServerError(f"the server at {client.address} (passopt {served.version}) has other features")
            yield clients
