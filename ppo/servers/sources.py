"""The environment servers of a run: its own, those that the user names, or those on a Ray cluster."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from env_service.client import Client
from passopt.cluster.setups import ToolchainSpec, pack_corpora
from passopt.compiler.toolchain import find_toolchain
from passopt.errors import InputError
from passopt.policy.network import Policy
from passopt.policy.objectives import served_objective
from ppo.checkpoint import RunSources
from ppo.servers.endpoint import Endpoint, check_objective, own_server
from ppo.servers.pool import DEFAULT_WAIT_SECONDS, ServerPool
from ppo.servers.spot_checks import with_spot_checks


def _stored(path: Path) -> bytes:
    return os.fsencode(path.absolute())


def _recalled(stored: bytes, flag: str) -> Path:
    if not os.path.exists(path := Path(os.fsdecode(stored))):
        raise InputError(f"this run trains on {path}, which is gone: if it has moved, give {flag}")
    return path


@dataclass(frozen=True)
class Servers:
    """Says where a run's servers are. With no `addresses` one starts here, or with `ray` one on each CPU there."""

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

    @property
    def sources(self) -> RunSources:
        """What the episodes come from, as a checkpoint stores it."""
        corpus, workloads = tuple(map(_stored, self.corpus)), tuple(map(_stored, self.workloads))
        noise = _stored(self.noise) if self.noise else None
        return RunSources(corpus, self.target, workloads, self.profiler, noise, remote=bool(self.addresses))

    def recalling(self, stored: RunSources | None) -> Self:
        """Return these servers with the run's sources that were not given again. Raise InputError if one is gone."""
        if self.addresses or not stored:
            return self
        return replace(
            self,
            corpus=self.corpus or [_recalled(path, "--corpus") for path in stored.corpus],
            target=self.target or stored.target,
            workloads=self.workloads or [_recalled(path, "--workloads") for path in stored.workloads],
            profiler=self.profiler or stored.profiler,
            noise=self.noise or (_recalled(stored.noise, "--noise") if stored.noise else None),
        )

    def described(self, objective: str) -> str:
        """Return a few words on what the episodes come from."""
        if self.addresses:
            return f"the episodes of {', '.join(self.addresses)}"
        built_in = f"the built-in {'workloads' if served_objective(objective) == 'speed' else 'corpus'}"
        paths = ", ".join(map(str, (*self.corpus, *self.workloads)))
        return (paths or built_in) + (f" for {self.target}" if self.target else "")

    def action_names(self) -> tuple[str, ...]:
        """Return the actions of the server at the first address."""
        with Client(self.addresses[0]) as client:
            served = client.describe()
        check_objective(f"the server at {self.addresses[0]}", self.objective, served)
        return served.action_names

    @contextmanager
    def connected(self, policy: Policy, workers: int = 0) -> Iterator[ServerPool]:
        """Yield a pool of servers that all suit `policy`. `workers` bounds the CPUs that are taken from Ray."""
        with ExitStack() as stack:
            if self.ray is not None:
                yield self._on_ray(self.ray, policy, workers, stack)
                return
            endpoints = [stack.enter_context(endpoint) for endpoint in self._endpoints(policy)]
            is_checked = self.addresses and self.check_share != 0
            members = with_spot_checks(endpoints, policy, self.check_share, stack) if is_checked else endpoints
            yield stack.enter_context(ServerPool(members, self.wait_seconds))

    def _on_ray(self, address: str, policy: Policy, workers: int, stack: ExitStack) -> ServerPool:
        from passopt.cluster.connection import check_address, ray_cluster

        if policy.objective != "size":
            raise InputError("--ray is not for speed or advisors: start a server on each machine and give --env")
        check_address(address)
        toolchain = find_toolchain()
        setup, archives = ToolchainSpec.of(toolchain), pack_corpora(self.corpus, self.target, toolchain)
        stack.enter_context(ray_cluster(address))

        from ppo.servers.ray_pool import pool_on_ray

        return stack.enter_context(pool_on_ray(policy, setup, archives, workers, self.wait_seconds))

    def _endpoints(self, policy: Policy) -> list[Endpoint]:
        if not self.addresses:
            speed = {"workloads": self.workloads, "profiler": self.profiler, "noise": self.noise}
            return [own_server("the trainer's own server", policy, corpus=self.corpus, target=self.target, **speed)]
        return [Endpoint(f"the server at {address}", partial(Client, address), policy) for address in self.addresses]
