"""passopt serve: the gRPC services."""

import argparse
import os
import platform
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from cli.main import configure_grpc
from cli.options import EPISODE_OPTIONS, add_options
from passopt.compiler.toolchain import Compiler, find_toolchain
from passopt.errors import CompileFailure, InputError, PassoptError
from passopt.policy.objectives import served_objective
from ppo.config import ADVISORS

if TYPE_CHECKING:
    from env_service.environment.service import EpisodeSource
    from env_service.limits import ServerLimits
    from passopt.corpus.store import Corpus
    from passopt.engines.pool import EnginePool
    from passopt.policy.actions import ActionSet


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", default="127.0.0.1:50051", metavar="HOST:PORT", help="or unix:PATH; port 0 picks one (%(default)s)")
    add("--tls-cert", type=Path, metavar="FILE", help="serve TLS with this PEM certificate")
    add("--tls-key", type=Path, metavar="FILE", help="the certificate's private key")
    add("--token-file", type=Path, metavar="FILE", help="require the token in this file from clients")
    add("--insecure", action="store_true", help="allow an address other than loopback without TLS and a token")
    add("--metrics", metavar="HOST:PORT", help="serve Prometheus metrics here")
    add("--log-level", choices=("debug", "info", "warning", "error"), default="info", help="debug logs every call")
    add("--limit", action="append", default=[], metavar="NAME=N", help="change a limit, such as searches=64")
    add("--policy", metavar="DIR|random|fixed", help="a policy or a training run (default: shipped)")
    purpose = parser.add_mutually_exclusive_group().add_argument
    purpose("--objective", choices=("size", "speed"), default="size", help="what episodes reward (default: size)")
    purpose("--advisor", choices=ADVISORS, help="serve the episodes that train this advisor")
    add_options(parser, *EPISODE_OPTIONS)
    add("--pipeline", action="append", default=[], metavar="TEXT", help="function passes to add to the actions")
    add("--unchecked-passes", action="store_true", help="allow passes from outside the catalogue")
    add_options(parser, "--engine", "--cc", "--jobs")
    # For env_service.local_server: end when standard input does, and put an error on standard output.
    add("--child", action="store_true", help=argparse.SUPPRESS)


def _exit_with_parent(socket: Path) -> None:
    os.read(0, 1)  # returns when the parent's end closes, however the parent ended
    with suppress(OSError):
        if socket.is_socket():
            socket.unlink()
        socket.parent.rmdir()
    os._exit(0)


def _warn_of_bad_pipelines(pipelines: list[str], pool: "EnginePool") -> None:
    from passopt.engines.interface import Transform

    empty = f'target triple = "{platform.machine()}-linux-gnu"'.encode()
    for pipeline in pipelines:
        if not pool.info.runs_modules:
            warnings.warn(f"{pool.info.name} masks {pipeline!r} unless it has all of those passes", stacklevel=1)
            continue
        try:
            pool.transform(empty, Transform(pipeline=f"function({pipeline})"))
        except CompileFailure as failure:
            warnings.warn(f"steps with {pipeline!r} will fail: {failure}", stacklevel=1)


def _corpora(arguments: argparse.Namespace, compiler: Compiler, pool: "EnginePool") -> Callable[[], list["Corpus"]]:
    """Return what gives the corpora. The user's are opened now, and the built-in one when it is first needed."""
    from passopt.corpus.sources import built_in_corpus, open_corpora

    if arguments.corpus:
        corpora = open_corpora(arguments.corpus, compiler, pool, arguments.target)
        return lambda: corpora
    build = built_in_corpus(compiler, pool, arguments.target)
    return lambda: [build()]


def _episode_source(
    arguments: argparse.Namespace, actions: "ActionSet", compiler: Compiler, pool: "EnginePool", limits: "ServerLimits"
) -> AbstractContextManager["EpisodeSource"]:
    """Return the source of episodes for the objective. Only that objective's code is imported."""
    if served_objective(arguments.advisor or arguments.objective) == "speed":
        if arguments.corpus or arguments.pipeline or arguments.target:
            raise InputError("--corpus, --target and --pipeline are for size: for speed, give --workloads")
        from env_service.environment.speed import FileAdviceSource, SpeedSource

        kind = FileAdviceSource if arguments.advisor else SpeedSource
        return kind(actions, arguments.workloads, arguments.profiler, arguments.noise, compiler, pool)
    from env_service.environment.size import SizeSource
    from env_service.server.confinement import ClientCodeLoader

    if arguments.workloads or arguments.profiler or arguments.noise:
        raise InputError("--workloads, --profiler and --noise need --objective speed")
    actions = actions.with_pipelines(arguments.pipeline) if arguments.pipeline else actions
    _warn_of_bad_pipelines(arguments.pipeline, pool)
    corpora = _corpora(arguments, compiler, pool)
    if arguments.advisor:
        from env_service.environment.advice import corpus_source

        return corpus_source(arguments.advisor, corpora, compiler, pool)
    return nullcontext(SizeSource(actions, corpora, ClientCodeLoader(compiler, pool, limits)))


def _announce_and_wait(lines: list[str]) -> None:
    """Print `lines` once SIGTERM can be handled, and return when it comes."""
    # Any thread may be the one that gets a signal; a pipe wakes this one whichever it is.
    woken, wake = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # people send it for a new policy, which needs no signal
    print(*lines, sep="\n", flush=True)
    os.read(woken, 1)


def _serve(arguments: argparse.Namespace) -> None:
    from env_service.environment.service import EnvironmentService
    from env_service.limits import ServerLimits
    from env_service.local_server import READY
    from env_service.sequence.live_policy import LivePolicy
    from env_service.sequence.service import SequenceService
    from env_service.server.listener import serving
    from env_service.server.monitoring import exporting, json_logs
    from env_service.transport import TcpAddress, parse_address, read_token, server_credentials
    from passopt.engines.pool import EnginePool, Limits

    try:
        address, metrics = parse_address(arguments.listen), arguments.metrics and TcpAddress.parse(arguments.metrics)
        limits = ServerLimits().with_settings(arguments.limit)
    except InputError as error:
        arguments.usage_error(str(error))
    if not (address.is_loopback or (arguments.tls_cert and arguments.token_file) or arguments.insecure):
        raise InputError(f"{address} is not loopback: give --tls-cert, --tls-key and --token-file, or add --insecure")
    if metrics and not (metrics.is_loopback or arguments.insecure):
        raise InputError(f"{metrics} is not loopback, and metrics have no TLS or token: add --insecure to allow it")
    tls = arguments.tls_cert and server_credentials(arguments.tls_cert, arguments.tls_key)
    token = arguments.token_file and read_token(arguments.token_file)
    policy = LivePolicy(arguments.objective, arguments.policy, arguments.unchecked_passes)
    toolchain = find_toolchain(arguments.cc, arguments.engine)
    compiler = toolchain.compiler
    with (
        EnginePool(toolchain.library, arguments.jobs, Limits(memory_bytes=limits.memory_megabytes << 20)) as pool,
        _episode_source(arguments, policy.current().policy.actions, compiler, pool, limits) as source,
        exporting(metrics, pool) if metrics else nullcontext() as exported,
        # A child shares its parent's terminal, where warnings stay plain and only a fault is worth a record.
        json_logs("error", notices=False) if arguments.child else json_logs(arguments.log_level),
    ):
        services = EnvironmentService(source, compiler, pool, limits), SequenceService(policy, compiler, pool, limits)
        with serving(address, *services, limits, tls, token) as bound:
            _announce_and_wait([f"{READY}{bound}", *([f"metrics on http://{exported}/metrics"] if exported else [])])


def run(arguments: argparse.Namespace) -> int:
    if arguments.pipeline and not arguments.unchecked_passes:
        arguments.usage_error("--pipeline needs --unchecked-passes: nobody has tested that its passes keep meaning")
    if arguments.pipeline and arguments.advisor:
        arguments.usage_error("--pipeline adds to the actions on passes, which an advisor's episodes do not have")
    if bool(arguments.tls_cert) != bool(arguments.tls_key):
        arguments.usage_error("--tls-cert and --tls-key go together")
    configure_grpc()
    if arguments.child:
        socket = Path(arguments.listen.removeprefix("unix:"))
        threading.Thread(target=_exit_with_parent, args=(socket,), daemon=True).start()
    try:
        _serve(arguments)
    except PassoptError as error:
        if not arguments.child:
            raise
        sys.stdout.write(" ".join(str(error).splitlines()) + "\n")
        return 1
    return 0
