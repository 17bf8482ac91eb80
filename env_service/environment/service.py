"""The Environment service of proto/passopt/v1/environment.proto, and the interface of its episodes.

The service checks requests, decides who may see code, and holds the open episodes. What an episode is, and what it
costs, is up to its `EpisodeSource`: a new kind of environment is a new source.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, Self

import grpc
import numpy as np
from numpy.typing import NDArray

from env_service.limits import DEFAULT_EPISODE_LENGTH, ServerLimits
from env_service.server.interceptor import UnknownEpisode, code_kept_private, may_see_code, while_wanted
from env_service.server.monitoring import OPEN_EPISODES
from env_service.v1 import environment_pb2 as messages
from passopt import __version__
from passopt.compiler.toolchain import Compiler
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, LimitError
from passopt.policy.actions import ActionSet
from passopt.policy.episode import Episode, observation_names


class ServedEpisode(Protocol):
    """An episode that a client holds. The service makes one call on it at a time."""

    def step(self, action: int) -> messages.StepResponse:
        """Apply an action to every function. A compile that fails is part of the response, not an error."""

    def fork(self) -> Self:
        """Return a copy that goes on independently."""


Opened = tuple[ServedEpisode, messages.ResetResponse]  # the service adds the episode's id


class EpisodeSource(Protocol):
    """Opens the episodes of one objective, for any thread. Each request is checked and has its defaults filled in."""

    objective: str
    actions: ActionSet

    def sample(self, split: str, request: messages.ResetRequest) -> Opened:
        """Open the episode that the split and the seed choose from the server's own programs."""

    def from_task(self, request: messages.ResetRequest) -> Opened:
        """Open an episode on a function that the client sent, or raise InputError."""


def function_state(name: str, episode: Episode, mask: NDArray[np.bool_], pool: EnginePool) -> messages.FunctionState:
    """Return what a learner observes of one function under any objective. The caller adds the costs and reward."""
    return messages.FunctionState(
        name=name,
        observation=episode.observation().astype("<f4", copy=False).tobytes(),
        mask=mask.tobytes(),
        passes=pool.spell(",".join(episode.passes)),
    )


@dataclass
class _Slot:
    episode: ServedEpisode
    used: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)


class _OpenEpisodes:
    """The episodes that clients hold. Their number is bounded, and one that is left idle expires."""

    def __init__(self, limits: ServerLimits) -> None:
        self._limits, self._lock = limits, threading.RLock()
        self._slots: dict[str, _Slot] = {}

    def _is_live(self, slot: _Slot) -> bool:
        return slot.lock.locked() or time.monotonic() - slot.used < self._limits.idle_seconds  # a long step is not idle

    def count(self) -> int:
        """Drop the episodes that have expired, and return how many are left."""
        with self._lock:
            self._slots = {episode_id: slot for episode_id, slot in self._slots.items() if self._is_live(slot)}
            return len(self._slots)

    def check_room(self) -> None:
        if self.count() >= self._limits.episodes:
            raise LimitError(f"{self._limits.episodes} episodes are open, which is the limit: close some")

    def open(self, episode: ServedEpisode) -> str:
        episode_id = secrets.token_hex(16)  # so that no client can guess another's
        with self._lock:
            self.check_room()
            self._slots[episode_id] = _Slot(episode)
        return episode_id

    def close(self, episode_id: str) -> None:
        with self._lock:
            self._slots.pop(episode_id, None)

    @contextmanager
    def use(self, episode_id: str) -> Iterator[ServedEpisode]:
        """Yield the episode once no other call is using it, or raise UnknownEpisode."""
        if (slot := self._slots.get(episode_id)) and self._is_live(slot):
            with slot.lock:
                if episode_id in self._slots:  # the call before may have ended it
                    try:
                        yield slot.episode
                    finally:
                        slot.used = time.monotonic()
                    return
        raise UnknownEpisode(f"the episode {episode_id[:40]!r} is not open: it has ended, was closed or has expired")


class EnvironmentService:
    """Serves the episodes of one source over gRPC."""

    def __init__(self, source: EpisodeSource, compiler: Compiler, pool: EnginePool, limits: ServerLimits) -> None:
        self._source, self._limits, self._episodes = source, limits, _OpenEpisodes(limits)
        OPEN_EPISODES.set_function(self._episodes.count)
        self._description = messages.DescribeResponse(
            version=__version__,
            engine=pool.info.name,
            llvm_version=pool.info.llvm_version,
            compiler=f"{compiler.name} {compiler.version}",
            objective=source.objective,
            action_names=source.actions.names,
            feature_names=observation_names(source.actions),
            unchecked_passes=source.actions.unchecked,
        )

    def Describe(self, request: messages.DescribeRequest, context: grpc.ServicerContext) -> messages.DescribeResponse:
        return self._description

    def Reset(self, request: messages.ResetRequest, context: grpc.ServicerContext) -> messages.ResetResponse:
        if request.split not in messages.Split.values():
            raise InputError(f"{request.split} is not a split")
        if request.length > self._limits.episode_length:
            raise LimitError(f"a length of {request.length} is past the limit of {self._limits.episode_length}")
        split = messages.Split.Name(request.split or messages.SPLIT_TRAINING).removeprefix("SPLIT_").lower()
        request.length = request.length or DEFAULT_EPISODE_LENGTH
        request.keep_best = request.keep_best or not request.HasField("keep_best")
        request.include_task = request.include_task and not request.whole_program and may_see_code()
        self._episodes.check_room()  # before any work is spent on it
        with while_wanted(context, self._limits):
            if request.HasField("task"):
                episode, response = self._source.from_task(request)
            else:
                with code_kept_private():
                    episode, response = self._source.sample(split, request)
        response.episode_id = self._episodes.open(episode)
        return response

    def Step(self, request: messages.StepRequest, context: grpc.ServicerContext) -> messages.StepResponse:
        if request.action >= len(self._source.actions):
            raise InputError(f"there is no action {request.action}: the last is {len(self._source.actions) - 1}")
        with self._episodes.use(request.episode_id) as episode, while_wanted(context, self._limits):
            response = episode.step(request.action)
            if response.terminated or response.truncated:
                self._episodes.close(request.episode_id)
            return response

    def Fork(self, request: messages.ForkRequest, context: grpc.ServicerContext) -> messages.ForkResponse:
        with self._episodes.use(request.episode_id) as episode:
            return messages.ForkResponse(episode_id=self._episodes.open(episode.fork()))

    def Close(self, request: messages.CloseRequest, context: grpc.ServicerContext) -> messages.CloseResponse:
        self._episodes.close(request.episode_id)
        return messages.CloseResponse()
