"""Kill compile workers while searches run."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from cli.drills.findings import Finding, at_least, none_of
from cli.drills.harness import PATIENCE_SECONDS, Rig, Server
from cli.drills.samples import PROGRAM, small_functions
from env_service.client import Client, StatusError
from env_service.replies import OptimiseResult
from passopt.objects.object_file import read_object

_CLIENTS = 2
_DEATHS = "passopt_worker_deaths_total"
_LIFETIME = (0.1, 0.6)  # of a worker, in CPU seconds: from its start-up to well into a search


def _kill_one(server: Server, lifetime: float, enough: threading.Event) -> None:
    def killed() -> bool:
        for worker in server.family("passopt.engines.worker"):
            with suppress(psutil.Error):
                if worker.status() == psutil.STATUS_RUNNING and sum(worker.cpu_times()[:2]) >= lifetime:
                    worker.kill()
                    return True
        return enough.is_set()

    server.wait_until(killed, "a busy worker", pause=0.1)


def run(rig: Rig) -> list[Finding]:
    server, wanted, enough = rig.serve(f"--jobs={_CLIENTS}"), rig.size(100, 4), threading.Event()
    source, seeds = PROGRAM + small_functions(rig.size(12, 2)), itertools.count(rig.seed)
    results: list[OptimiseResult] = []
    errors: list[str] = []
    kills = 0

    def ask() -> None:
        with Client(server.address) as client:
            while not enough.is_set():
                try:
                    seed = next(seeds)
                    results.append(
                        client.optimise(source, "c", seed=seed, include_object=True, timeout=PATIENCE_SECONDS)
                    )
                except StatusError as error:
                    errors.append(str(error))
                    enough.set()

    with ThreadPoolExecutor(_CLIENTS) as threads:
        calls = [threads.submit(ask) for _ in range(_CLIENTS)]
        try:
            # A worker that runs may be between jobs, so a few kills can all miss.
            while kills < wanted or (kills < 10 * wanted and not server.metric(_DEATHS)):
                _kill_one(server, rig.random.uniform(*_LIFETIME), enough)
                kills += 1
        finally:
            enough.set()
        for call in calls:
            call.result()
    larger = [f"{each.bytes} bytes" for each in results if read_object(each.object).size > each.baseline_bytes]
    return [
        Finding("kills", kills),
        at_least("kills that ended a job", int(server.metric(_DEATHS)), 1),
        at_least("searches answered", len(results), _CLIENTS),
        none_of("searches with no result", errors),
        none_of("results above their baseline", larger),
        Finding("results that kept the baseline", sum(bool(each.fallback) for each in results)),
    ]
