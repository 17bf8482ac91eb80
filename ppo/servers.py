"""The environment servers of a run: its own, or those that the user names."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from env_service.client import Client
from passopt.policy import Policy
from ppo.endpoint import Endpoint
from ppo.fleet import DEFAULT_WAIT_SECONDS, Fleet, Member
from ppo.own_server import own_server, vet, vet_objective


@dataclass(frozen=True)
class Servers:
    """With no `addresses`, one server is started here, or with `ray` one on each CPU of that cluster."""

    addresses: Sequence[str] = ()
    corpus: Sequence[Path] = ()
    target: str | None = None
    objective: str = "size"  # of a new run; any other has its policy's
    workloads: Sequence[Path] = ()
    profiler: str | None = None
    noise: Path | None = None
    ray: str | None = None  # an address, or "local"
    check_share: float | None = 0.0  # of the addresses' episodes; None is the usual share, where they can be checked
    wait_seconds: float = DEFAULT_WAIT_SECONDS  # for a server, when none is left

    def action_names(self) -> tuple[str, ...]:
        """Those of the first address."""
        with Client(self.addresses[0]) as client:
            served = client.describe()
        vet_objective(f"the server at {self.addresses[0]}", self.objective, served)
        return served.action_names

    @contextmanager
    def connected(self, policy: Policy, workers: int = 0) -> Iterator[Fleet]:
        """Every server has the policy's objective, actions and features. `workers` bounds the CPUs taken from Ray."""
        with ExitStack() as stack:
            members: Sequence[Member] = [stack.enter_context(endpoint) for endpoint in self._endpoints(policy)]
            yield stack.enter_context(Fleet(members, self.wait_seconds))

    def _endpoints(self, policy: Policy) -> list[Endpoint]:
        if not self.addresses:
            speed = {"workloads": self.workloads, "profiler": self.profiler, "noise": self.noise}
            return [own_server("the trainer's own server", policy, corpus=self.corpus, target=self.target, **speed)]
        names = [f"the server at {address}" for address in self.addresses]
        return [
            Endpoint(name, partial(Client, address), partial(vet, name, policy))
            for name, address in zip(names, self.addresses, strict=True)
        ]
