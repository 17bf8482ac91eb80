"""Requests past each limit, on a server with its default limits, and one large module within them."""

import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc

from cli.drills.findings import Finding, at_least, at_most
from cli.drills.harness import PATIENCE_SECONDS, Rig, Server
from cli.drills.samples import SLOW_SOURCE, corpus_of
from env_service.client import Client, StatusError
from env_service.limits import MAX_MESSAGE_BYTES, ServerLimits
from passopt.bench.infer_costs import generated_source
from passopt.compiler.toolchain import find_toolchain

_LIMITS = ServerLimits()
_QUICK_SECONDS = 5
_LARGE_MODULE_FUNCTIONS = 3400  # 50 MB of text, with debug information
_MEGABYTE = 1 << 20


def _refusal(name: str, call: Callable[[], object], wanted: str = "RESOURCE_EXHAUSTED") -> list[Finding]:
    started, status = time.monotonic(), "OK"
    try:
        call()
    except StatusError as error:
        status = error.status
    except grpc.RpcError as error:
        status = error.code().name
    seconds = at_most(f"{name}: seconds", time.monotonic() - started, _QUICK_SECONDS, timed=True)
    return [Finding(name, status, wanted, status == wanted), seconds]


def _oversized_message(address: str) -> None:
    """Our own client would not send it."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        channel.unary_unary("/passopt.v1.Sequence/Optimise")(bytes(MAX_MESSAGE_BYTES + 1), timeout=PATIENCE_SECONDS)


def _full_queue(server: Server, client: Client) -> list[Finding]:
    with ThreadPoolExecutor(_LIMITS.searches) as threads, Client(server.address) as crowd:
        for _ in range(_LIMITS.searches):
            threads.submit(crowd.optimise, SLOW_SOURCE, "c++")
        server.wait_until(lambda: server.metric("passopt_searches") == _LIMITS.searches, "a full queue")
        findings = _refusal("a search too many", lambda: client.optimise("", "c"))
        left = time.monotonic()
    server.wait_until(lambda: not server.metric("passopt_searches"), "the cancelled searches to stop")
    return [*findings, at_most("seconds to stop them all once cancelled", time.monotonic() - left, 1, timed=True)]


def _refusals(server: Server, client: Client) -> list[Finding]:
    functions = "".join(f"define void @f{n}() {{ ret void }}\n" for n in range(_LIMITS.functions + 1))
    calls: dict[str, Callable[[], object]] = {
        "a message too large": lambda: _oversized_message(server.address),
        "too many functions": lambda: client.optimise(functions),
        "IR nested a million deep": lambda: client.optimise("@a = external global " + "[1 x " * 10**6),
        "C nested a million deep": lambda: client.optimise("int a = " + "(" * 10**6, "c"),
        "a budget too large": lambda: client.optimise("", budget=_LIMITS.budget + 1),
        "an episode too long": lambda: client.reset(0, length=_LIMITS.episode_length + 1),
        "source that needs 16 GB to compile": lambda: client.optimise("char a[2000000000] = {[1999999999] = 1};", "c"),
    }
    findings = [finding for name, call in calls.items() for finding in _refusal(name, call)]
    episode = client.reset(0).episode_id
    for _ in range(_LIMITS.episodes - 1):
        client.fork(episode)
    return [*findings, *_refusal("an episode too many", lambda: client.reset(0)), *_full_queue(server, client)]


def _large_module(rig: Rig, client: Client) -> list[Finding]:
    source, compiler = rig.write("large.c", generated_source(_LARGE_MODULE_FUNCTIONS)), find_toolchain().compiler
    flags = ("-Oz", "-g", "-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o", "-")
    ir = subprocess.run([*compiler.command, *flags, source], capture_output=True, check=True).stdout
    started, events = time.monotonic(), list[object]()
    result = client.optimise(ir, budget=1, progress=events.append)
    return [
        at_least("a large module: MB of IR", len(ir) / 1e6, 50),
        at_least("a large module: gain in percent", 100 * (1 - result.bytes / result.baseline_bytes), 0.1),
        Finding("a large module: seconds", round(time.monotonic() - started)),
        Finding("a large module: progress messages", len(events)),
    ]


def run(rig: Rig) -> list[Finding]:
    server, done = rig.serve(f"--corpus={corpus_of(rig)}"), threading.Event()

    def peak_memory() -> int:
        peak = server.memory()
        while not done.wait(0.5):
            peak = max(peak, server.memory())
        return peak

    with Client(server.address) as client, ThreadPoolExecutor(1) as thread:
        peak = thread.submit(peak_memory)
        try:
            findings = _refusals(server, client)
        finally:
            done.set()
        findings.append(at_most("most MiB of the server and its children meanwhile", peak.result() // _MEGABYTE, 1024))
        return findings + ([] if rig.quick else _large_module(rig, client))
