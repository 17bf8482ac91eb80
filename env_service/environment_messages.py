"""What the environments for size and for speed read from a request, and say of themselves, alike."""

from typing import NamedTuple

from env_service.limits import DEFAULT_EPISODE_LENGTH, ServerLimits
from env_service.v1 import environment_pb2 as messages
from passopt import __version__
from passopt.compiler.toolchain import Compiler
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, LimitError
from passopt.policy.actions import ActionSet
from passopt.policy.episode import observation_names

_SPLITS = {
    messages.SPLIT_UNSPECIFIED: "training",
    messages.SPLIT_TRAINING: "training",
    messages.SPLIT_DEVELOPMENT: "development",
    messages.SPLIT_VALIDATION: "validation",
}


class ResetSettings(NamedTuple):
    split: str
    length: int
    keep_best: bool


def describe(objective: str, actions: ActionSet, compiler: Compiler, pool: EnginePool) -> messages.DescribeResponse:
    return messages.DescribeResponse(
        version=__version__,
        engine=pool.info.name,
        llvm_version=pool.info.llvm_version,
        compiler=f"{compiler.name} {compiler.version}",
        objective=objective,
        action_names=actions.names,
        feature_names=observation_names(actions),
        unchecked_passes=actions.unchecked,
    )


def read_reset(request: messages.ResetRequest, limits: ServerLimits) -> ResetSettings:
    if request.split not in _SPLITS:
        raise InputError(f"{request.split} is not a split")
    if request.length > limits.episode_length:
        raise LimitError(f"a length of {request.length} is past the limit of {limits.episode_length}")
    keep_best = request.keep_best or not request.HasField("keep_best")
    return ResetSettings(_SPLITS[request.split], request.length or DEFAULT_EPISODE_LENGTH, keep_best)


def read_action(request: messages.StepRequest, actions: ActionSet) -> int:
    if request.action >= len(actions):
        raise InputError(f"there is no action {request.action}: the last is {len(actions) - 1}")
    return request.action
