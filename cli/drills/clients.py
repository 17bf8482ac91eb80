"""More and more clients at once, first stepping and then searching, while a probe asks for the server's health."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from cli.drills.findings import Finding, at_least, at_most, none_of
from cli.drills.harness import PATIENCE_SECONDS, Rig
from cli.drills.samples import corpus_of, random_steps, small_functions
from env_service.client import Client, Connection, StatusError

_CROWD = 32
_EPISODE_STEPS = 8

Job = Callable[[Client, int], object]  # the number is a seed


def _search(client: Client, seed: int) -> None:
    client.optimise(small_functions(2), "c", effort="fast", seed=seed, timeout=PATIENCE_SECONDS)


def _episode(client: Client, seed: int) -> None:
    list(random_steps(client, random.Random(seed), _EPISODE_STEPS, _EPISODE_STEPS))


def _rate(address: str, job: Job, clients: int, seeds: range, errors: list[str]) -> float:
    """Jobs a second. Any number of clients gets the same jobs."""
    waiting = iter(seeds)

    def work(_: int) -> None:
        with Client(address) as client:
            for seed in waiting:
                try:
                    job(client, seed)
                except StatusError as error:
                    errors.append(str(error))

    started = time.monotonic()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(work, range(clients)))
    return len(seeds) / (time.monotonic() - started)


@contextmanager
def _probing(address: str, errors: list[str]) -> Iterator[list[float]]:
    """Gives the seconds that each health check took."""
    connection, done, waits = Connection(address), threading.Event(), list[float]()

    def probe() -> None:
        while not done.wait(0.1):
            started = time.monotonic()
            try:
                with connection.calling():
                    answer = HealthStub(connection.channel).Check(HealthCheckRequest(), timeout=PATIENCE_SECONDS)
                errors.extend([] if answer.status == HealthCheckResponse.SERVING else ["not serving"])
            except StatusError as error:
                errors.append(str(error))
            waits.append(time.monotonic() - started)

    with connection.channel, ThreadPoolExecutor(1) as thread:
        probing = thread.submit(probe)
        try:
            yield waits
        finally:
            done.set()
        probing.result()


def run(rig: Rig) -> list[Finding]:
    server, findings = rig.serve(f"--corpus={corpus_of(rig)}"), []
    errors: list[str] = []
    sick: list[str] = []
    loads: dict[str, tuple[Job, int, tuple[int, ...]]] = {
        "episodes": (_episode, rig.size(480, _CROWD), (1, 2, 4, 8, 16)),
        "searches": (_search, rig.size(96, 6), (2, 8)),
    }
    with _probing(server.address, sick) as waits:
        for name, (job, count, fewer) in loads.items():
            _rate(server.address, job, 2, range(rig.size(count // 4, 0)), errors)  # starts workers and fills caches
            crowds, seeds = (*(() if rig.quick else fewer), _CROWD), range(rig.seed, rig.seed + count)
            rates = {clients: _rate(server.address, job, clients, seeds, errors) for clients in crowds}
            findings += [
                Finding(f"{name} a second, by clients", ", ".join(f"{n}: {rate:.1f}" for n, rate in rates.items())),
                at_least(
                    f"{name} with {_CROWD} clients, over the best", rates[_CROWD] / max(rates.values()), 0.8, True
                ),
            ]
    return [
        *findings,
        none_of("errors and refusals", errors),
        at_least("health checks", len(waits), 1),
        none_of("health checks that failed", sick),
        at_most("seconds of the slowest health check", max(waits), 1, timed=True),
    ]
