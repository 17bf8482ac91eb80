"""passopt serve: the gRPC services."""

import argparse
import os
import signal
import sys
import threading
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from passopt.errors import CompileFailure, InputError, PassoptError
from passopt.toolchain import ENGINES, Compiler, find_toolchain

if TYPE_CHECKING:
    from env_service.limits import ServerLimits
    from passopt.engines.pool import EnginePool
    from passopt.policy import Policy

_CHILD_DRAIN_SECONDS = 0.0  # its one client is leaving


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", default="127.0.0.1:50051", metavar="HOST:PORT", help="port 0 picks a free one (%(default)s)")
    add("--insecure", action="store_true", help="allow an address other than loopback, with no TLS and no login")
    add("--policy", type=Path, metavar="DIR", help="a policy or a training run (the shipped policy)")
    add("--corpus", type=Path, action="append", default=[], metavar="PATH", help="code for episodes (built in)")
    add("--target", metavar="TRIPLE", help="the machine that the corpus is for")
    add("--objective", choices=("size", "speed"), default="size")
    add("--workloads", type=Path, action="append", default=[], metavar="FILE", help="for speed: programs (built in)")
    add("--profiler", metavar="NAME", help="for speed: what measures each function")
    add("--noise", type=Path, metavar="FILE", help="for speed: a noise table")
    add("--pipeline", action="append", default=[], metavar="TEXT", help="function passes to add to the actions")
    add("--unchecked-passes", action="store_true", help="allow passes from outside the catalogue")
    add("--engine", choices=ENGINES, default="auto")
    add("--cc", metavar="PATH", help="the clang to use, and so the LLVM")
    add("--jobs", type=int, metavar="N", help="compile workers (one for each core)")
    # For env_service.local_server: end when standard input does, and put an error on standard output.
    add("--child", action="store_true", help=argparse.SUPPRESS)


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end closes, however the parent ended
    os._exit(0)


def _warn_of_bad_pipelines(pipelines: list[str], pool: "EnginePool") -> None:
    from passopt.engines.interface import Transform

    for pipeline in pipelines:
        if not pool.info.runs_modules:
            warnings.warn(f"{pool.info.name} masks {pipeline!r} unless it has all of those passes", stacklevel=1)
            continue
        try:
            pool.transform(b"", Transform(pipeline=f"function({pipeline})"))
        except CompileFailure as failure:
            warnings.warn(f"steps with {pipeline!r} will fail: {failure}", stacklevel=1)


def _environment(
    arguments: argparse.Namespace, policy: "Policy", compiler: Compiler, pool: "EnginePool", limits: "ServerLimits"
) -> AbstractContextManager[object]:
    if arguments.objective == "speed":
        from env_service.speed_service import speed_service

        return speed_service(policy, compiler, pool, limits, arguments.workloads, arguments.profiler, arguments.noise)
    from env_service.draws import Draws
    from env_service.environment_service import EnvironmentService
    from passopt.corpus.sources import built_in_corpus, open_corpora

    actions = policy.actions.with_pipelines(arguments.pipeline) if arguments.pipeline else policy.actions
    _warn_of_bad_pipelines(arguments.pipeline, pool)
    if arguments.corpus:
        corpora = open_corpora(arguments.corpus, compiler, pool, arguments.target)
        draws = Draws(lambda: corpora, compiler, pool)
    else:
        build = built_in_corpus(compiler, pool, arguments.target)
        draws = Draws(lambda: [build()], compiler, pool)
    return nullcontext(EnvironmentService(actions, draws, compiler, pool, limits))


def _serve(arguments: argparse.Namespace) -> None:
    from env_service.limits import ServerLimits
    from env_service.local_server import READY
    from env_service.sequence_service import SequenceService
    from env_service.server import Address, serving
    from passopt.engines.pool import EnginePool
    from passopt.policy import SHIPPED_POLICY, load_policy
    from passopt.proposers import PolicyProposer

    try:
        address = Address.parse(arguments.listen)
    except InputError as error:
        arguments.usage_error(f"--listen: {error}")
    if not (address.is_loopback or arguments.insecure):
        raise InputError(f"{address} is not loopback, and the server has no TLS or login: add --insecure to allow it")
    limits = ServerLimits(drain_seconds=_CHILD_DRAIN_SECONDS) if arguments.child else ServerLimits()
    policy = load_policy(arguments.policy or SHIPPED_POLICY.with_name(arguments.objective), arguments.unchecked_passes)
    if policy.objective != arguments.objective:
        raise InputError(f"the policy is for {policy.objective}, not {arguments.objective}: see --objective")
    toolchain = find_toolchain(arguments.cc, arguments.engine)
    compiler = toolchain.compiler
    with (
        EnginePool(toolchain.library, arguments.jobs) as pool,
        _environment(arguments, policy, compiler, pool, limits) as environment,
    ):
        sequence = SequenceService(PolicyProposer(policy), compiler, pool, limits)
        # Any thread may be the one that gets a signal; a pipe wakes this one whichever it is.
        woken, wake = os.pipe2(os.O_CLOEXEC)
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGTERM, lambda *_: None)
        with serving(address, environment, sequence, limits) as bound:
            print(f"{READY}{bound}", flush=True)
            os.read(woken, 1)


def run(arguments: argparse.Namespace) -> int:
    if arguments.pipeline and not arguments.unchecked_passes:
        arguments.usage_error("--pipeline needs --unchecked-passes: nobody has tested that its passes keep meaning")
    if arguments.jobs is not None and arguments.jobs < 1:
        arguments.usage_error("--jobs must be at least 1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would log what we report in one line
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # every child runs another program at once
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the cores are for LLVM
    if arguments.child:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        _serve(arguments)
    except PassoptError as error:
        if not arguments.child:
            raise
        sys.stdout.write(" ".join(str(error).splitlines()) + "\n")
        return 1
    return 0
