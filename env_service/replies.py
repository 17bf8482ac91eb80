"""A server's replies, as the Python client gives them."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from env_service.v1 import sequence_pb2
from env_service.v1.environment_pb2 import Task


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
    task: Task | None = None  # if it was asked for


@dataclass(frozen=True)
class StepResult:
    """The state after one action, and whether the episode is over."""

    functions: tuple[FunctionState, ...]
    terminated: bool
    truncated: bool
    speedup: float = 0.0  # for speed: of the program, over -O3

    @property
    def failure(self) -> str | None:
        """The failure of the first function whose compile failed, or None."""
        return next((function.failure for function in self.functions if function.failure), None)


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


@dataclass(frozen=True)
class Progress:
    """How far the server has come with a search."""

    phase: str  # waiting, compiling or searching
    tries: int
    allowed_tries: int


def progress_of(message: sequence_pb2.Progress) -> Progress:
    phase = sequence_pb2.Phase.Name(message.phase).removeprefix("PHASE_").lower()
    return Progress(phase, message.tries, message.allowed_tries)


def result_of(reply: sequence_pb2.OptimiseResponse) -> OptimiseResult:
    given = {each.name: getattr(reply, each.name) for each in fields(OptimiseResult)}
    given["functions"] = tuple(FunctionSequence(f.name, f.baseline_bytes, f.bytes, f.passes) for f in reply.functions)
    given["fallback"] = reply.fallback or None
    given["objective"] = "speed" if reply.objective == sequence_pb2.OBJECTIVE_SPEED else "size"
    return OptimiseResult(**given)


def states_of(functions: Any) -> tuple[FunctionState, ...]:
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
