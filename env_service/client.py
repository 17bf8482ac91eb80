"""The Python client of both services. Any gRPC status but OK becomes a ServerError."""

from dataclasses import dataclass
from typing import Any, Self

import grpc
import numpy as np
from numpy.typing import NDArray

from env_service.limits import DEFAULT_EPISODE_LENGTH, MESSAGE_OPTIONS
from env_service.v1 import environment_pb2, sequence_pb2
from env_service.v1.environment_pb2_grpc import EnvironmentStub
from env_service.v1.sequence_pb2_grpc import SequenceStub
from passopt.errors import InputError, ServerError

_QUICK_SECONDS = 60.0
_COMPILE_SECONDS = 1800.0  # the first reset may build a corpus
_LANGUAGES = {"ir": sequence_pb2.LANGUAGE_IR, "c": sequence_pb2.LANGUAGE_C, "c++": sequence_pb2.LANGUAGE_CXX}
# A proxy named in the environment is for the web, and a restarted server should be found again soon.
_CHANNEL_OPTIONS = (*MESSAGE_OPTIONS, ("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 2000))


class StatusError(ServerError):
    """`status` is the name of the gRPC code, such as UNAVAILABLE or NOT_FOUND."""

    def __init__(self, message: str, status: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Description:
    version: str
    engine: str
    llvm_version: str
    compiler: str
    objective: str
    action_names: tuple[str, ...]
    feature_names: tuple[str, ...]
    unchecked_passes: bool


@dataclass(frozen=True, eq=False)
class FunctionState:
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
    episode_id: str
    program: str
    target: str
    functions: tuple[FunctionState, ...]  # one, unless the episode is a whole program


@dataclass(frozen=True)
class StepResult:
    functions: tuple[FunctionState, ...]
    terminated: bool
    truncated: bool
    speedup: float = 0.0  # for speed: of the program, over -O3

    @property
    def failure(self) -> str | None:
        """That of the first function whose compile failed."""
        return next((function.failure for function in self.functions if function.failure), None)


@dataclass(frozen=True)
class FunctionSequence:
    name: str
    baseline_bytes: int
    bytes: int
    passes: str


@dataclass(frozen=True)
class OptimiseResult:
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


def _states(functions: Any) -> tuple[FunctionState, ...]:
    return tuple(
        FunctionState(
            name=function.name,
            observation=np.frombuffer(function.observation, "<f4"),
            mask=np.frombuffer(function.mask, np.bool_),
            baseline_cost=function.baseline_cost,
            cost=function.cost,
            reward=function.reward,
            passes=function.passes,
            changed=function.changed,
            failure=function.failure or None,
            share=function.share,
        )
        for function in functions
    )


def _message(kind: Any, **fields: object) -> Any:
    try:
        return kind(**fields)
    except (ValueError, TypeError) as error:
        raise InputError(f"not a valid {kind.__name__}: {error}") from error


class Client:
    """A connection to `passopt serve` at HOST:PORT. Threads may share it."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._environment, self._sequence = EnvironmentStub(self._channel), SequenceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Calls in progress end with the status CANCELLED."""
        self._channel.close()

    def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        try:
            return method(request, timeout=timeout)
        except grpc.RpcError as error:
            status = error.code().name
            if status == "UNAVAILABLE":
                raise StatusError(f"no server answers at {self.address}", status) from error
            raise StatusError(f"the server at {self.address}: {error.details()}", status) from error
        except ValueError as error:
            raise StatusError(f"the connection to {self.address} is closed", "CANCELLED") from error

    def describe(self) -> Description:
        reply = self._call(self._environment.Describe, environment_pb2.DescribeRequest(), _QUICK_SECONDS)
        return Description(
            version=reply.version,
            engine=reply.engine,
            llvm_version=reply.llvm_version,
            compiler=reply.compiler,
            objective=reply.objective,
            action_names=tuple(reply.action_names),
            feature_names=tuple(reply.feature_names),
            unchecked_passes=reply.unchecked_passes,
        )

    def reset(
        self,
        seed: int,
        split: str = "training",
        length: int = DEFAULT_EPISODE_LENGTH,
        keep_best: bool = True,
        whole_program: bool = False,
    ) -> ResetResult:
        """Open an episode. The same seed, from 0 to 2**64 - 1, gives the same function."""
        request = _message(
            environment_pb2.ResetRequest,
            split=f"SPLIT_{split.upper()}",
            seed=seed,
            length=length,
            keep_best=keep_best,
            whole_program=whole_program,
        )
        reply = self._call(self._environment.Reset, request, _COMPILE_SECONDS)
        return ResetResult(reply.episode_id, reply.program, reply.target, _states(reply.functions))

    def step(self, episode_id: str, action: int) -> StepResult:
        """A step that terminates or truncates the episode also closes it."""
        request = _message(environment_pb2.StepRequest, episode_id=episode_id, action=action)
        reply = self._call(self._environment.Step, request, _COMPILE_SECONDS)
        return StepResult(_states(reply.functions), reply.terminated, reply.truncated, reply.speedup)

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
        timeout: float | None = None,
    ) -> OptimiseResult:
        """Search IR (`ir`) or preprocessed source (`c`, `c++`). A `budget` takes the place of `effort`."""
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
        )
        reply = self._call(self._sequence.Optimise, request, timeout)
        return OptimiseResult(
            object=reply.object,
            baseline_bytes=reply.baseline_bytes,
            bytes=reply.bytes,
            functions=tuple(FunctionSequence(f.name, f.baseline_bytes, f.bytes, f.passes) for f in reply.functions),
            plan=reply.plan,
            fallback=reply.fallback or None,
            tries=reply.tries,
            timeouts=reply.timeouts,
            engine=reply.engine,
            llvm_version=reply.llvm_version,
        )
