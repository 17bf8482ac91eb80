"""The Python client of both services, and the replies that it gives. Any gRPC status but OK becomes a StatusError."""

import builtins
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import grpc
import numpy as np
from numpy.typing import NDArray

from env_service.limits import DEFAULT_EPISODE_LENGTH, MESSAGE_OPTIONS
from env_service.transport import client_credentials, client_token, parse_address, without_localhost
from env_service.v1 import environment_pb2, sequence_pb2
from env_service.v1.environment_pb2_grpc import EnvironmentStub
from env_service.v1.sequence_pb2_grpc import SequenceStub
from passopt.errors import InputError, ServerError

Reply = TypeVar("Reply")

_QUICK_SECONDS = 60.0
_COMPILE_SECONDS = 1800.0  # the first reset may build a corpus
_LANGUAGES = {"ir": sequence_pb2.LANGUAGE_IR, "c": sequence_pb2.LANGUAGE_C, "c++": sequence_pb2.LANGUAGE_CXX}
OBSERVATIONS = ("ir", "bitcode", "assembly", "autophase", "graph")
_TLS = "tls://"
_OPTIONS = (*MESSAGE_OPTIONS, ("grpc.max_reconnect_backoff_ms", 2000))  # so that a restarted server is soon found
_NO_PROXY = ("grpc.enable_http_proxy", 0)  # gRPC would also take https_proxy and http_proxy, which are for the web
_KEEPALIVE = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_HUNG_UP = re.compile(r"failed to connect.*(Socket closed|reset by peer|Broken pipe)")
_TOKEN_HINT = "; set PASSOPT_TOKEN_FILE or PASSOPT_TOKEN, and use tls://HOST:PORT beyond loopback"


class StatusError(ServerError):
    """A call has failed. `status` is the name of its gRPC code, such as UNAVAILABLE or NOT_FOUND."""

    def __init__(self, message: str, status: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Description:
    """The engine, compiler, objective, actions and features that a server has."""

    version: str
    engine: str
    llvm_version: str
    compiler: str
    objective: str
    action_names: tuple[str, ...]
    feature_names: tuple[str, ...]
    unchecked_passes: bool
    autophase_names: tuple[str, ...] = ()
    node_labels: tuple[str, ...] = ()
    node_types: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class FunctionState:
    """One function of an episode, after a reset or a step."""

    name: str
    observation: NDArray[np.float32]  # read-only, like the mask
    mask: NDArray[np.bool_]
    baseline_cost: int
    cost: int
    reward: float  # a fraction of baseline_cost
    passes: str
    changed: bool
    failure: str | None  # why this step's compile gave no result: crash, timeout, memory or error
    share: float = 0.0  # for speed: of the program's profile now

    @property
    def gain(self) -> float:
        """The sum of the episode's rewards so far."""
        return (self.baseline_cost - self.cost) / max(1, self.baseline_cost)


@dataclass(frozen=True)
class ResetResult:
    """A new episode and its first state."""

    episode_id: str
    program: str
    target: str
    functions: tuple[FunctionState, ...]  # one, unless the episode is a whole program
    task: environment_pb2.Task | None = None  # if it was asked for


@dataclass(frozen=True)
class StepResult:
    """The state after one action, and whether the episode is over."""

    functions: tuple[FunctionState, ...]
    terminated: bool
    truncated: bool
    speedup: float = 0.0  # for speed: of the program, over -O3
    rewards: tuple[float, ...] = ()  # for an advisor: of the candidates that were answered
    tries: int = 0  # for an advisor: that the episode has spent so far

    @property
    def failure(self) -> str | None:
        """The failure of the first function whose compile failed, or None."""
        return next((function.failure for function in self.functions if function.failure), None)


@dataclass(frozen=True, eq=False)
class Graph:
    """A function's control and data flow. The arrays are read-only."""

    nodes: NDArray[np.int32]  # rows of label, type, bits, value and block
    edges: NDArray[np.int32]  # rows of source, target, kind and position


@dataclass(frozen=True, eq=False)
class Observations:
    """One function as it is now. What was not asked for is None."""

    ir: str | None
    bitcode: bytes | None
    assembly: str | None
    autophase: NDArray[np.int64] | None
    graph: Graph | None


@dataclass(frozen=True)
class FunctionSequence:
    """The passes that one function was given, and its size before and after."""

    name: str
    baseline_bytes: int
    bytes: int
    passes: str


@dataclass(frozen=True)
class OptimiseResult:
    """The plan that a server found or replayed, and its figures."""

    object: bytes  # empty unless it was asked for
    baseline_bytes: int
    bytes: int
    functions: tuple[FunctionSequence, ...]
    plan: str
    fallback: str | None
    tries: int
    timeouts: int
    engine: str
    llvm_version: str
    objective: str = "size"
    predicted: bool = False  # nothing was run to measure the plan's gain, as for speed
    policy: str = ""  # changes when the server takes up a new one
    script: str = ""  # this and the rest are empty unless they were asked for
    bitcode: builtins.bytes = b""
    compiler_flags: tuple[str, ...] = ()  # with which `clang -c` makes the object from `bitcode`


@dataclass(frozen=True)
class Progress:
    """How far the server has come with a search."""

    phase: str  # waiting, compiling or searching
    tries: int
    allowed_tries: int


def _copied(kind: type[Reply], message: object, **converted: object) -> Reply:
    """Return a `kind` with the `converted` fields, and the message's fields of the same names for the rest."""
    return kind(**{name: getattr(message, name) for name in kind.__annotations__} | converted)


def _result_of(reply: sequence_pb2.OptimiseResponse) -> OptimiseResult:
    functions = tuple(_copied(FunctionSequence, each) for each in reply.functions)
    objective = "speed" if reply.objective == sequence_pb2.OBJECTIVE_SPEED else "size"
    flags, fallback = tuple(reply.compiler_flags), reply.fallback or None
    return _copied(
        OptimiseResult, reply, functions=functions, fallback=fallback, objective=objective, compiler_flags=flags
    )


def states_of(functions: Any) -> tuple[FunctionState, ...]:
    return tuple(
        _copied(
            FunctionState,
            function,
            observation=np.frombuffer(function.observation, "<f4"),
            mask=np.frombuffer(function.mask, np.bool_),
            failure=function.failure or None,
        )
        for function in functions
    )


def _observations_of(reply: environment_pb2.Observations) -> Observations:
    nodes, edges = np.frombuffer(reply.nodes, "<i4"), np.frombuffer(reply.edges, "<i4")
    return Observations(
        ir=reply.ir or None,
        bitcode=reply.bitcode or None,
        assembly=reply.assembly or None,
        autophase=np.array(reply.autophase, np.int64) if reply.autophase else None,
        graph=Graph(nodes.reshape(-1, 5), edges.reshape(-1, 4)) if reply.nodes else None,
    )


def check_observations(kinds: Iterable[str]) -> None:
    """Raise InputError unless each of `kinds` names an observation."""
    for kind in kinds:
        if kind not in OBSERVATIONS:
            raise InputError(f"unknown observation {kind!r}: choose from {', '.join(OBSERVATIONS)}")


def _plain_target(address: str) -> tuple[str, bool]:
    """Return the address as gRPC takes it, and whether it is on this machine."""
    try:
        parsed = parse_address(address)
    except InputError:  # gRPC has more forms
        return without_localhost(address), False
    return parsed.target, parsed.is_loopback


def _secure_channel(name: str, options: tuple[tuple[str, int], ...]) -> grpc.Channel:
    if os.environ.get("grpc_proxy"):  # noqa: SIM112, as gRPC spells it
        return grpc.secure_channel(name, client_credentials(), options)
    target = without_localhost(name)
    certified = [("grpc.ssl_target_name_override", "localhost")] if target != name else []
    return grpc.secure_channel(target, client_credentials(), (*options, _NO_PROXY, *certified))


def _message(kind: Any, **values: object) -> Any:
    try:
        return kind(**values)
    except (ValueError, TypeError) as error:
        raise InputError(f"not a valid {kind.__name__}: {error}") from error


class Client:
    """A connection to `passopt serve` at HOST:PORT, tls://HOST:PORT or unix:PATH. Threads may share it.

    With `keepalive`, a call ends as UNAVAILABLE within half a minute of its server's falling silent.
    """

    def __init__(self, address: str, *, keepalive: bool = False) -> None:
        if not address.isprintable():
            raise InputError(f"{address!r} is not an address")
        self.address, token, options = address, client_token(), (*_OPTIONS, *(_KEEPALIVE if keepalive else ()))
        if address.startswith(_TLS):
            self.channel, private = _secure_channel(address.removeprefix(_TLS), options), True
        else:
            target, private = _plain_target(address)
            self.channel = grpc.insecure_channel(target, (*options, _NO_PROXY))
        # A token never crosses a network in the clear.
        self.metadata = (("authorization", f"Bearer {token}"),) if token and private else None
        self._environment, self._sequence = EnvironmentStub(self.channel), SequenceStub(self.channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection. Calls in progress end with the status CANCELLED."""
        self.channel.close()

    def _explained(self, status: str, details: str) -> str:
        if status != "UNAVAILABLE":
            return f"the server at {self.address}: {details}{_TOKEN_HINT if status == 'UNAUTHENTICATED' else ''}"
        if self.address.startswith(_TLS) and any(word in details.lower() for word in ("handshake", "verif")):
            return f"TLS to {self.address} failed: it must serve TLS, under that name, as PASSOPT_TLS_CA certifies"
        if not self.address.startswith(_TLS) and _HUNG_UP.search(details):
            return f"no server answers at {self.address} in the clear: if it serves TLS, use {_TLS}HOST:PORT"
        return f"no server answers at {self.address}"

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Turn a failed call in the block into a StatusError that says what to do."""
        try:
            yield
        except grpc.RpcError as error:
            raise StatusError(self._explained(error.code().name, error.details() or ""), error.code().name) from error
        except ValueError as error:
            raise StatusError(f"the connection to {self.address} is closed", "CANCELLED") from error

    def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        with self.calling():
            return method(request, timeout=timeout, metadata=self.metadata)

    def describe(self, timeout: float = _QUICK_SECONDS) -> Description:
        reply = self._call(self._environment.Describe, environment_pb2.DescribeRequest(), timeout)
        lists = ("action_names", "feature_names", "autophase_names", "node_labels", "node_types")
        return _copied(Description, reply, **{name: tuple(getattr(reply, name)) for name in lists})

    def _list(self, split: str) -> Any:
        request = _message(environment_pb2.ListRequest, split=f"SPLIT_{split.upper()}")
        return self._call(self._environment.List, request, _COMPILE_SECONDS)

    def functions(self, split: str = "training") -> list[str]:
        """Return the split's functions as `reset` takes them. Each ends in a colon and its symbol."""
        return list(self._list(split).functions)

    def programs(self, split: str = "training") -> list[str]:
        """Return the split's files, or for speed its workloads, as `reset` takes them."""
        return list(self._list(split).programs)

    def reset(
        self,
        seed: int = 0,
        split: str = "training",
        length: int = DEFAULT_EPISODE_LENGTH,
        keep_best: bool = True,
        whole_program: bool = False,
        *,
        include_task: bool = False,
        task: environment_pb2.Task | None = None,
        function: str | None = None,
        program: str | None = None,
        keep_open: bool = False,
        closing: Iterable[str] = (),
    ) -> ResetResult:
        """Open an episode on what is named, or else on what the seed chooses, which is from 0 to 2**64 - 1.

        With `keep_open`, the episode can be observed after its last step, and must be closed. This call closes
        the episodes in `closing` first.
        """
        if "" in (function, program):
            raise InputError("the name of the function or program is empty")
        request = _message(
            environment_pb2.ResetRequest,
            split=f"SPLIT_{split.upper()}",
            seed=seed,
            length=length,
            keep_best=keep_best,
            whole_program=whole_program,
            include_task=include_task,
            task=task,
            function=function,
            program=program,
            keep_open=keep_open,
            closing=closing,
        )
        reply = self._call(self._environment.Reset, request, _COMPILE_SECONDS)
        sent = reply.task if reply.HasField("task") else None
        return ResetResult(reply.episode_id, reply.program, reply.target, states_of(reply.functions), sent)

    def step(self, episode_id: str, action: int) -> StepResult:
        """Apply an action. A step that terminates or truncates the episode also closes it, unless it is kept open."""
        request = _message(environment_pb2.StepRequest, episode_id=episode_id, action=action)
        reply = self._call(self._environment.Step, request, _COMPILE_SECONDS)
        return StepResult(states_of(reply.functions), reply.terminated, reply.truncated, reply.speedup)

    def advise(self, episode_id: str, actions: Iterable[int]) -> StepResult:
        """Answer each open candidate of an advisor's episode. The result's `functions` are the next candidates."""
        request = _message(environment_pb2.StepRequest, episode_id=episode_id, actions=actions)
        reply = self._call(self._environment.Step, request, _COMPILE_SECONDS)
        states, rewards = states_of(reply.functions), tuple(reply.rewards)
        return StepResult(states, reply.terminated, reply.truncated, rewards=rewards, tries=reply.tries)

    def observe(self, episode_id: str, *kinds: str) -> tuple[Observations, ...]:
        """Return the observations that `kinds` name, for each function of the episode as it is now."""
        check_observations(kinds)
        names = [f"OBSERVATION_KIND_{kind.upper()}" for kind in kinds]
        request = _message(environment_pb2.ObserveRequest, episode_id=episode_id, kinds=names)
        return tuple(map(_observations_of, self._call(self._environment.Observe, request, _COMPILE_SECONDS).functions))

    def fork(self, episode_id: str) -> str:
        request = environment_pb2.ForkRequest(episode_id=episode_id)
        return str(self._call(self._environment.Fork, request, _COMPILE_SECONDS).episode_id)

    def close_episode(self, episode_id: str) -> None:
        self._call(self._environment.Close, environment_pb2.CloseRequest(episode_id=episode_id), _QUICK_SECONDS)

    def optimise(
        self,
        code: str | bytes,
        language: str = "ir",
        *,
        effort: str = "default",
        budget: int | None = None,
        seed: int = 0,
        options: sequence_pb2.CompileOptions | None = None,
        include_object: bool = False,
        include_script: bool = False,
        include_bitcode: bool = False,
        timeout: float | None = None,
        objective: str | None = None,
        plan: str | None = None,
        frame_growth: int | None = None,
        excluded_functions: Iterable[str] = (),
        no_secrets: bool = False,
        keep_speed: bool | None = None,
        progress: Callable[[Progress], object] | None = None,
    ) -> OptimiseResult:
        """Search IR (`ir`) or preprocessed source (`c`, `c++`). A `budget` takes the place of `effort`.

        With `plan` the server replays that. If `progress` raises, the call is cancelled.
        """
        if language not in _LANGUAGES:
            raise InputError(f"unknown language {language!r}: choose from {', '.join(_LANGUAGES)}")
        request = _message(
            sequence_pb2.OptimiseRequest,
            data=code.encode() if isinstance(code, str) else code,
            language=_LANGUAGES[language],
            effort=f"EFFORT_{effort.upper()}" if budget is None else None,
            budget=budget,
            seed=seed,
            options=options,
            include_object=include_object,
            include_script=include_script,
            include_bitcode=include_bitcode,
            objective=objective and f"OBJECTIVE_{objective.upper()}",
            plan=plan,
            frame_growth=frame_growth,
            excluded_functions=excluded_functions,
            no_secrets=no_secrets,
            keep_speed=keep_speed,
        )
        if progress is None:
            return _result_of(self._call(self._sequence.Optimise, request, timeout))
        return _result_of(self._follow(request, timeout, progress))

    def _follow(self, request: object, timeout: float | None, progress: Callable[[Progress], object]) -> Any:
        events = self._call(self._sequence.OptimiseStream, request, timeout)
        try:
            while True:
                with self.calling():
                    event = next(events, None)
                if event is None:
                    raise StatusError(f"the server at {self.address} sent no result")
                if event.HasField("result"):
                    return event.result
                phase = sequence_pb2.Phase.Name(event.progress.phase).removeprefix("PHASE_").lower()
                progress(_copied(Progress, event.progress, phase=phase))
        finally:
            events.cancel()
