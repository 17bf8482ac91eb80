"""`passopt bench environment`: the CPU time of a step, and of each observation."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import psutil
from msgspec import Struct
from numpy.typing import NDArray

from env_service.client import OBSERVATIONS, Client
from env_service.local_server import local_server
from passopt.bench.results import Journal, Report, markdown_table
from passopt.bench.subjects import Benchmark

EPISODES, LENGTH = 64, 16
_OBSERVING_ROUNDS = 3  # the kernel gives other processes' time in steps of 10 ms


class EnvironmentCosts(Struct, frozen=True):
    """One measurement, as the journal stores it."""

    engine: str
    policy: str
    instructions: float  # of a function at the end of its episode, on average
    milliseconds: dict[str, float]  # for a step, for each observation, and for all of them in one call


def _cpu_seconds() -> float:
    """Return the time of this process, of the server and of its workers, ended or not."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() + float(sum(sum(child.cpu_times()[:4]) for child in children))


def _milliseconds_each(calls: int, work: Callable[[], object]) -> float:
    before = _cpu_seconds()
    work()
    return 1000 * (_cpu_seconds() - before) / calls


def _play(client: Client, episodes: Sequence[tuple[str, NDArray[np.bool_]]]) -> None:
    """Take random legal actions, other than stop, to the end of each episode."""
    rng = np.random.default_rng(0)
    for episode_id, mask in episodes:
        for _ in range(LENGTH):
            mask = client.step(episode_id, int(rng.choice(np.flatnonzero(mask)[1:]))).functions[0].mask


def _observe(client: Client, episode_ids: Sequence[str], kinds: Sequence[str]) -> None:
    for episode_id in episode_ids:
        client.observe(episode_id, *kinds)


def _measure(client: Client) -> tuple[float, dict[str, float]]:
    opened = [client.reset(seed, length=LENGTH, keep_open=True) for seed in range(EPISODES)]
    episodes = [(each.episode_id, each.functions[0].mask) for each in opened]
    costs = {"step": _milliseconds_each(EPISODES * LENGTH, partial(_play, client, episodes))}
    ids = [each.episode_id for each in opened] * _OBSERVING_ROUNDS
    for name, kinds in ({kind: (kind,) for kind in OBSERVATIONS} | {"all": OBSERVATIONS}).items():
        costs[name] = _milliseconds_each(len(ids), partial(_observe, client, ids, kinds))
    graphs = [client.observe(each.episode_id, "graph")[0].graph for each in opened]
    return float(np.mean([np.sum(graph.nodes[:, -1] >= 0) for graph in graphs if graph])), costs


def environment_report(benchmark: Benchmark, engine: str, cc: str | None) -> Report | None:
    """Measure on the training split unless the journal has the figures, and report them."""
    selection, journal = benchmark.selection, Journal(benchmark.folder / "environment.jsonl", EnvironmentCosts)
    setting = {"engine": selection.engine, "policy": selection.identities["policy"]}
    if benchmark.measuring and not journal.read(**setting):
        corpus = [benchmark.corpus_folder] if benchmark.corpus_folder else []
        server = local_server(corpus, selection.policy_folder, engine=engine, cc=cc, jobs=1)
        with server as address, Client(address) as client:
            journal.append(EnvironmentCosts(setting["engine"], setting["policy"], *_measure(client)))
    if not (found := journal.read(**setting)):
        return None
    legend = (
        f"CPU time of the client, the server and its worker together, over {EPISODES} episodes of {LENGTH} random "
        f"steps. A function has {found[-1].instructions:.0f} instructions on average."
    )
    rows = [(call, f"{milliseconds:.1f}") for call, milliseconds in found[-1].milliseconds.items()]
    return Report(f"{legend}\n\n{markdown_table(('call', 'ms'), rows)}", found[-1])
