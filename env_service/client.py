"""The Python client of both services. Any gRPC status but OK becomes a ServerError."""

from collections.abc import Callable, Iterable
from typing import Any, Self

from env_service.connection import Connection, StatusError
from env_service.limits import DEFAULT_EPISODE_LENGTH
from env_service.replies import (
    Description,
    FunctionSequence,
    FunctionState,
    OptimiseResult,
    Progress,
    ResetResult,
    StepResult,
    progress_of,
    result_of,
    states_of,
)
from env_service.v1 import environment_pb2, sequence_pb2
from env_service.v1.environment_pb2_grpc import EnvironmentStub
from env_service.v1.sequence_pb2_grpc import SequenceStub
from passopt.errors import InputError

__all__ = [
    "Client",
    "Description",
    "FunctionSequence",
    "FunctionState",
    "OptimiseResult",
    "Progress",
    "ResetResult",
    "StatusError",
    "StepResult",
]

_QUICK_SECONDS = 60.0
_COMPILE_SECONDS = 1800.0  # the first reset may build a corpus
_LANGUAGES = {"ir": sequence_pb2.LANGUAGE_IR, "c": sequence_pb2.LANGUAGE_C, "c++": sequence_pb2.LANGUAGE_CXX}


def _message(kind: Any, **fields: object) -> Any:
    try:
        return kind(**fields)
    except (ValueError, TypeError) as error:
        raise InputError(f"not a valid {kind.__name__}: {error}") from error


class Client:
    """A connection to `passopt serve` at HOST:PORT, tls://HOST:PORT or unix:PATH. Threads may share it.

    With `keepalive`, a call ends as UNAVAILABLE within half a minute of its server's falling silent.
    """

    def __init__(self, address: str, *, keepalive: bool = False) -> None:
        self.address, self._connection = address, Connection(address, keepalive)
        self._channel = self._connection.channel
        self._environment, self._sequence = EnvironmentStub(self._channel), SequenceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Calls in progress end with the status CANCELLED."""
        self._channel.close()

    def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        with self._connection.calling():
            return method(request, timeout=timeout, metadata=self._connection.metadata)

    def describe(self, timeout: float = _QUICK_SECONDS) -> Description:
        reply = self._call(self._environment.Describe, environment_pb2.DescribeRequest(), timeout)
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
        *,
        include_task: bool = False,
        task: environment_pb2.Task | None = None,
    ) -> ResetResult:
        """Open an episode. The same seed, from 0 to 2**64 - 1, gives the same function."""
        request = _message(
            environment_pb2.ResetRequest,
            split=f"SPLIT_{split.upper()}",
            seed=seed,
            length=length,
            keep_best=keep_best,
            whole_program=whole_program,
            include_task=include_task,
            task=task,
        )
        reply = self._call(self._environment.Reset, request, _COMPILE_SECONDS)
        sent = reply.task if reply.HasField("task") else None
        return ResetResult(reply.episode_id, reply.program, reply.target, states_of(reply.functions), sent)

    def step(self, episode_id: str, action: int) -> StepResult:
        """A step that terminates or truncates the episode also closes it."""
        request = _message(environment_pb2.StepRequest, episode_id=episode_id, action=action)
        reply = self._call(self._environment.Step, request, _COMPILE_SECONDS)
        return StepResult(states_of(reply.functions), reply.terminated, reply.truncated, reply.speedup)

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
        objective: str | None = None,
        plan: str | None = None,
        frame_growth: int | None = None,
        excluded_functions: Iterable[str] = (),
        no_secrets: bool = False,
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
            objective=objective and f"OBJECTIVE_{objective.upper()}",
            plan=plan,
            frame_growth=frame_growth,
            excluded_functions=excluded_functions,
            no_secrets=no_secrets,
        )
        if progress is None:
            return result_of(self._call(self._sequence.Optimise, request, timeout))
        return result_of(self._follow(request, timeout, progress))

    def _follow(self, request: object, timeout: float | None, progress: Callable[[Progress], object]) -> Any:
        events = self._call(self._sequence.OptimiseStream, request, timeout)
        try:
            while True:
                with self._connection.calling():
                    event = next(events, None)
                if event is None:
                    raise StatusError(f"the server at {self.address} sent no result")
                if event.HasField("result"):
                    return event.result
                progress(progress_of(event.progress))
        finally:
            events.cancel()
