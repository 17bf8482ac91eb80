"""The drills that kill a command's workers, and a command that has workers."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from cli.drills.harness import PATIENCE_SECONDS, Command, Figure, Harness, at_least, none_of
from cli.drills.samples import PROGRAM, SLOW_SOURCE, small_functions
from cli.drills.training import await_checkpoints, start_trainer
from env_service.client import Client
from passopt.objects.object_file import read_object

_WORKER, _COMPILER = "passopt.engines.worker", "-fno-crash-diagnostics"  # words on their command lines
_CLIENTS = 2
_DEATHS = "passopt_worker_deaths_total"
_LIFETIME = (0.1, 0.6)  # of a worker, in CPU seconds: from its start-up to well into a search
_EXIT_SECONDS = 5.0


def _kill_a_busy_worker(server: Command, lifetime: float) -> bool:
    for worker in server.family(_WORKER):
        with suppress(psutil.Error):
            if worker.status() == psutil.STATUS_RUNNING and sum(worker.cpu_times()[:2]) >= lifetime:
                worker.kill()
                return True
    return False


def worker_kills(harness: Harness) -> list[Figure]:
    """Kill compile workers while searches run. Each search must still give a result."""
    server, wanted, enough = harness.serve(f"--jobs={_CLIENTS}"), harness.size(100, 4), threading.Event()
    source, results, kills = PROGRAM + small_functions(harness.size(12, 2)), [], 0

    def search(client: Client, seed: int) -> None:
        results.append(client.optimise(source, "c", seed=seed, include_object=True, timeout=PATIENCE_SECONDS))

    def kill_one(lifetime: float) -> None:
        server.wait_until(lambda: _kill_a_busy_worker(server, lifetime) or searches.done(), "a busy worker", pause=0.1)

    with ThreadPoolExecutor(1) as thread:
        seeds = itertools.takewhile(lambda _: not enough.is_set(), itertools.count(harness.seed))
        searches = thread.submit(server.run_clients, search, _CLIENTS, seeds)
        try:
            # A worker that runs may be between jobs, so a few kills can all miss.
            while kills < wanted or (kills < 10 * wanted and not server.metric(_DEATHS)):
                kill_one(harness.random.uniform(*_LIFETIME))
                kills += 1
        finally:
            enough.set()
    larger = [f"{each.bytes} bytes" for each in results if read_object(each.object).size > each.baseline_bytes]
    return [
        Figure("kills", kills),
        at_least("kills that ended a job", int(server.metric(_DEATHS)), 1),
        at_least("searches answered", len(results), _CLIENTS),
        none_of("searches with no result", searches.result()),
        none_of("results above their baseline", larger),
        Figure("results that kept the baseline", sum(bool(each.fallback) for each in results)),
    ]


def _kill_parent(name: str, parent: Command, child: str) -> list[Figure]:
    parent.wait_until(lambda: parent.family(child), f"a child of {name}")
    time.sleep(0.2)
    children, started = len(parent.family()) - 1, time.monotonic()
    parent.kill()
    while (left := parent.family()) and time.monotonic() < started + _EXIT_SECONDS:
        time.sleep(0.02)
    return [
        Figure(f"{name}: seconds until its descendants ({children}) had ended", round(time.monotonic() - started, 2)),
        none_of(f"{name}: processes left after {_EXIT_SECONDS:.0f} s", [str(process) for process in left]),
    ]


def parent_kill(harness: Harness) -> list[Figure]:
    """Kill each command with -9 while it has children at work. None of them may be left."""
    server = harness.serve()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(server.client.optimise, SLOW_SOURCE, "c++")
        figures = _kill_parent("serve", server, _COMPILER)
    figures += _kill_parent("infer", harness.start("infer", harness.write("slow.cpp", SLOW_SOURCE)), _COMPILER)
    launcher = harness.launch(harness.write("many.c", small_functions(40)), PASSOPT_EFFORT="max")
    figures += _kill_parent("cc", launcher, _WORKER)
    trainer = start_trainer(harness, harness.folder / "run")
    if not harness.quick:
        await_checkpoints(trainer)
    return figures + _kill_parent("train", trainer, _WORKER)
