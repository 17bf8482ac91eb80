"""The drills that load a server: many episodes, many clients, requests past its limits, and the cost of a step."""

import multiprocessing
import multiprocessing.connection
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from cli.drills.harness import PATIENCE_SECONDS, Figure, Harness, ServeCommand, at_least, at_most, none_of, sampling
from cli.drills.samples import SLOW_SOURCE, small_functions
from env_service.client import Client, FunctionState, StatusError
from env_service.limits import MAX_MESSAGE_BYTES, ServerLimits
from passopt.bench.infer_costs import generated_source

_MEMORY_STEPS = 20  # in each episode
_ABANDONED_SHARE = 0.05
_CROWD = 32
_LIMITS = ServerLimits()
_LARGE_MODULE_FUNCTIONS = 3400  # 50 MB of text, with debug information
_LEGAL_STEPS = 12
_CHEAP_CALLS = 40  # of each kind, in each round


def _legal_action(state: FunctionState, rng: random.Random) -> int:
    return int(rng.choice(np.flatnonzero(state.mask)[1:].tolist() or [1]))  # any but stop


def _play(client: Client, seed: int, steps: int = 8, abandoned_share: float = 0.0) -> list[str]:
    """Play an episode of legal actions, and return its failures. A share of episodes is left open at the end."""
    rng, failures = random.Random(seed), []
    episode = client.reset(rng.getrandbits(63), length=steps + (rng.random() < abandoned_share))
    state = episode.functions[0]
    for _ in range(steps):
        state = client.step(episode.episode_id, _legal_action(state, rng)).functions[0]
        failures += [state.failure] if state.failure else []
    return failures


def memory(harness: Harness) -> list[Figure]:
    """Play many episodes, and leave some open as a vanished client does. The server's memory must level off."""
    server, resets = harness.serve(harness.corpus_flag), harness.size(10_000, 50)
    tenths, failures = [], []
    with ThreadPoolExecutor(8) as threads:
        for _ in range(10):
            seeds = [harness.random.getrandbits(63) for _ in range(resets // 10)]
            episodes = threads.map(lambda seed: _play(server.client, seed, _MEMORY_STEPS, _ABANDONED_SHARE), seeds)
            failures += [failure for episode in episodes for failure in episode]
            tenths.append(server.megabytes())
    return [
        Figure("resets", resets),
        Figure("steps, each of them compiled", resets * _MEMORY_STEPS),
        none_of("steps that failed", failures),
        Figure("MiB of the server and its workers, after each tenth", " ".join(f"{n:.0f}" for n in tenths)),
        at_most("change from the first tenth to the end, in percent", 100 * abs(tenths[-1] / tenths[0] - 1), 10),
    ]


def _search(client: Client, seed: int) -> None:
    client.optimise(small_functions(2), "c", effort="fast", seed=seed, timeout=PATIENCE_SECONDS)


def clients(harness: Harness) -> list[Figure]:
    """Run more and more clients at once, first stepping and then searching, while a probe checks the health."""
    server, figures, errors, unhealthy = harness.serve(harness.corpus_flag), [], [], []
    health = HealthStub(server.client.channel)

    def check_health() -> float:
        started = time.monotonic()
        try:
            if health.Check(HealthCheckRequest(), timeout=PATIENCE_SECONDS).status != HealthCheckResponse.SERVING:
                unhealthy.append("not serving")
        except grpc.RpcError as error:
            unhealthy.append(error.code().name)
        return time.monotonic() - started

    def rate(job: Callable[[Client, int], object], crowd: int, seeds: range) -> float:
        started = time.monotonic()
        errors.extend(server.run_clients(job, crowd, iter(seeds)))
        return len(seeds) / (time.monotonic() - started)

    def measure(name: str, job: Callable[[Client, int], object], count: int, fewer: tuple[int, ...]) -> None:
        rate(job, 2, range(harness.size(count // 4, 0)))  # this starts the workers and fills the caches
        seeds = range(harness.seed, harness.seed + count)
        rates = {crowd: rate(job, crowd, seeds) for crowd in (*(() if harness.quick else fewer), _CROWD)}
        share = rates[_CROWD] / max(rates.values())
        figures.append(Figure(f"{name} a second, by clients", ", ".join(f"{n}: {r:.1f}" for n, r in rates.items())))
        figures.append(at_least(f"{name} with {_CROWD} clients, over the best", share, 0.8, timed=True))

    with sampling(check_health, pause=0.1) as waits:
        measure("episodes", _play, harness.size(480, _CROWD), (1, 2, 4, 8, 16))
        measure("searches", _search, harness.size(96, 6), (2, 8))
    return [
        *figures,
        none_of("errors and refusals", errors),
        at_least("health checks", len(waits), 2),  # the first comes before the load
        none_of("health checks that failed", unhealthy),
        at_most("seconds of the slowest health check", max(waits), 1, timed=True),
    ]


def _refusal(name: str, call: Callable[[], object]) -> list[Figure]:
    started, status = time.monotonic(), "OK"
    try:
        call()
    except StatusError as error:
        status = error.status
    seconds = at_most(f"{name}: seconds", time.monotonic() - started, 5, timed=True)
    return [Figure(name, status, "RESOURCE_EXHAUSTED", status == "RESOURCE_EXHAUSTED"), seconds]


def _send_oversized_message(client: Client) -> None:
    """Send it on a bare channel, since passopt's own client would refuse to."""
    with client.calling(), grpc.insecure_channel(client.address, [("grpc.enable_http_proxy", 0)]) as channel:
        channel.unary_unary("/passopt.v1.Sequence/Optimise")(bytes(MAX_MESSAGE_BYTES + 1), timeout=PATIENCE_SECONDS)


def _full_queue(server: ServeCommand) -> list[Figure]:
    with ThreadPoolExecutor(_LIMITS.searches) as threads, Client(server.client.address) as crowd:
        for _ in range(_LIMITS.searches):
            threads.submit(crowd.optimise, SLOW_SOURCE, "c++")
        server.wait_until(lambda: server.metric("passopt_searches") == _LIMITS.searches, "a full queue")
        figures = _refusal("a search too many", lambda: server.client.optimise("", "c"))
        left = time.monotonic()
    server.wait_until(lambda: not server.metric("passopt_searches"), "the cancelled searches to stop")
    return [*figures, at_most("seconds to stop them all once cancelled", time.monotonic() - left, 1, timed=True)]


def _refusals(client: Client) -> list[Figure]:
    functions = "".join(f"define void @f{n}() {{ ret void }}\n" for n in range(_LIMITS.functions + 1))
    calls: dict[str, Callable[[], object]] = {
        "a message too large": lambda: _send_oversized_message(client),
        "too many functions": lambda: client.optimise(functions),
        "IR nested a million deep": lambda: client.optimise("@a = external global " + "[1 x " * 10**6),
        "C nested a million deep": lambda: client.optimise("int a = " + "(" * 10**6, "c"),
        "a budget too large": lambda: client.optimise("", budget=_LIMITS.budget + 1),
        "an episode too long": lambda: client.reset(0, length=_LIMITS.episode_length + 1),
        "source that needs 16 GB to compile": lambda: client.optimise("char a[2000000000] = {[1999999999] = 1};", "c"),
    }
    figures = [figure for name, call in calls.items() for figure in _refusal(name, call)]
    episode = client.reset(0).episode_id
    for _ in range(_LIMITS.episodes - 1):
        client.fork(episode)
    return figures + _refusal("an episode too many", lambda: client.reset(0))


def _large_module(harness: Harness, client: Client) -> list[Figure]:
    ir = harness.ir_of(generated_source(_LARGE_MODULE_FUNCTIONS), "-g", "-S")
    started, events = time.monotonic(), list[object]()
    result = client.optimise(ir, budget=1, progress=events.append)
    return [
        at_least("a large module: MB of IR", len(ir) / 1e6, 50),
        at_least("a large module: gain in percent", 100 * (1 - result.bytes / result.baseline_bytes), 0.1),
        Figure("a large module: seconds", round(time.monotonic() - started)),
        Figure("a large module: progress messages", len(events)),
    ]


def limits(harness: Harness) -> list[Figure]:
    """Send a request past each of a server's default limits, and then one large module within them."""
    server = harness.serve(harness.corpus_flag)
    with sampling(server.megabytes, pause=0.5) as sizes:
        figures = _refusals(server.client) + _full_queue(server)
    figures.append(at_most("most MiB of the server and its children meanwhile", round(max(sizes)), 1024))
    return figures + ([] if harness.quick else _large_module(harness, server.client))


def _serve_nothing(parent: multiprocessing.connection.Connection) -> None:
    server = grpc.server(ThreadPoolExecutor(1))
    handlers = {"Nothing": grpc.unary_unary_rpc_method_handler(lambda request, context: b"")}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    parent.send(port)
    parent.poll(None)  # it returns when the parent's end closes


def _time_steps(
    client: Client, nothing: Callable[[bytes], object], rng: random.Random, times: dict[str, list[float]]
) -> None:
    episode = client.reset(rng.getrandbits(63), length=_LEGAL_STEPS + _CHEAP_CALLS)
    state = episode.functions[0]
    for _ in range(_LEGAL_STEPS):
        action, started = _legal_action(state, rng), time.perf_counter()
        state = client.step(episode.episode_id, action).functions[0]
        times["changed" if state.changed else "unchanged"].append(time.perf_counter() - started)
    masked = int(np.argmin(state.mask))
    for _ in range(_CHEAP_CALLS):
        started = time.perf_counter()
        nothing(b"")
        between = time.perf_counter()
        client.step(episode.episode_id, masked)
        times["masked"].append(time.perf_counter() - between)
        times["empty"].append(between - started)


def step_cost(harness: Harness) -> list[Figure]:
    """Time a step that changes nothing, beside an empty call to a bare Python gRPC server."""
    server, times = harness.serve(harness.corpus_flag), defaultdict[str, list[float]](list)
    ours, theirs = multiprocessing.Pipe()
    bare = multiprocessing.get_context("spawn").Process(target=_serve_nothing, args=(theirs,), daemon=True)
    bare.start()
    theirs.close()
    with ours, Client(f"127.0.0.1:{ours.recv()}").channel as channel:
        for _ in range(harness.size(100, 3)):
            _time_steps(server.client, channel.unary_unary("/Bare/Nothing"), harness.random, times)
    bare.join()
    median = {kind: 1000 * statistics.median(seconds) for kind, seconds in times.items()}
    return [
        Figure("ms for an empty call", round(median["empty"], 3)),
        Figure("ms for a step that is known to change nothing (a masked action)", round(median["masked"], 3)),
        at_most("that step over the empty call", median["masked"] / median["empty"], 2, timed=True),
        Figure("ms for a step that LLVM must run to find that it changes nothing", round(median["unchanged"], 3)),
        Figure("ms for a step that changes the function", round(median["changed"], 3)),
    ]
