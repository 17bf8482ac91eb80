"""What a step that changes nothing costs, beside an empty call to a bare Python gRPC server."""

import multiprocessing
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import grpc
import numpy as np

from cli.drills.findings import Finding, at_most
from cli.drills.harness import Rig
from cli.drills.samples import corpus_of
from env_service.client import Client

_LEGAL_STEPS = 12
_CALLS = 40  # of each cheap kind, in each round


def _serve_nothing(parent: Connection) -> None:
    server = grpc.server(ThreadPoolExecutor(1))
    handlers = {"Nothing": grpc.unary_unary_rpc_method_handler(lambda request, context: b"")}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    parent.send(port)
    parent.poll(None)  # until its end closes


def _round(rig: Rig, client: Client, nothing: grpc.UnaryUnaryMultiCallable, times: dict[str, list[float]]) -> None:
    episode = client.reset(rig.random.getrandbits(63), length=_LEGAL_STEPS + _CALLS)
    state = episode.functions[0]
    for _ in range(_LEGAL_STEPS):
        action, started = int(rig.random.choice(np.flatnonzero(state.mask)[1:].tolist())), time.perf_counter()
        state = client.step(episode.episode_id, action).functions[0]
        times["changed" if state.changed else "unchanged"].append(time.perf_counter() - started)
    masked = int(np.argmin(state.mask))
    for _ in range(_CALLS):
        started = time.perf_counter()
        nothing(b"")
        between = time.perf_counter()
        client.step(episode.episode_id, masked)
        times["masked"].append(time.perf_counter() - between)
        times["empty"].append(between - started)


def run(rig: Rig) -> list[Finding]:
    server, times = rig.serve(f"--corpus={corpus_of(rig)}"), dict[str, list[float]]()
    times |= {kind: [] for kind in ("empty", "masked", "unchanged", "changed")}
    ours, theirs = multiprocessing.Pipe()
    bare = multiprocessing.get_context("spawn").Process(target=_serve_nothing, args=(theirs,), daemon=True)
    bare.start()
    theirs.close()
    options = [("grpc.enable_http_proxy", 0)]
    with ours, grpc.insecure_channel(f"127.0.0.1:{ours.recv()}", options) as channel, Client(server.address) as client:
        for _ in range(rig.size(100, 3)):
            _round(rig, client, channel.unary_unary("/Bare/Nothing"), times)
    bare.join()
    median = {kind: 1000 * statistics.median(seconds) for kind, seconds in times.items()}
    return [
        Finding("ms for an empty call", round(median["empty"], 3)),
        Finding("ms for a step that is known to change nothing (a masked action)", round(median["masked"], 3)),
        at_most("that step over the empty call", median["masked"] / median["empty"], 2, timed=True),
        Finding("ms for a step that LLVM must run to find that it changes nothing", round(median["unchanged"], 3)),
        Finding("ms for a step that changes the function", round(median["changed"], 3)),
    ]
