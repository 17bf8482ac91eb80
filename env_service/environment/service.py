"""The Environment service of proto/passopt/v1/environment.proto, and the interface of its episodes.

The service checks requests, decides who may see code, and holds the open episodes. What an episode is, and what it
costs, is up to its `EpisodeSource`: a new kind of environment is a new source.
"""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, Self, runtime_checkable

import grpc
import numpy as np
from numpy.typing import NDArray

from env_service.limits import DEFAULT_EPISODE_LENGTH, ServerLimits
from env_service.server.interceptor import (
    UnknownEpisode,
    check_may_see_code,
    code_kept_private,
    may_see_code,
    while_wanted,
)
from env_service.server.monitoring import OPEN_EPISODES
from env_service.v1 import environment_pb2 as messages
from passopt import __version__
from passopt.compiler.toolchain import Compiler
from passopt.engines.autophase import AUTOPHASE_NAMES
from passopt.engines.flow_graph import NODE_LABELS, NODE_TYPES
from passopt.engines.observations import Observations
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


@runtime_checkable
class AdvisedEpisode(Protocol):
    """An episode that also takes an action for each of its states."""

    def advise(self, actions: Sequence[int]) -> messages.StepResponse: ...


@runtime_checkable
class ObservedEpisode(Protocol):
    """An episode whose states are functions with code to show."""

    def observe(self, kinds: Sequence[str]) -> list[Observations]: ...


Opened = tuple[ServedEpisode, messages.ResetResponse]  # the service adds the episode's id


class EpisodeSource(Protocol):
    """Opens the episodes of one objective, for any thread. Each request is checked and has its defaults filled in."""

    def describe(self) -> messages.DescribeResponse:
        """Return the objective, the actions and the features. The service adds the versions."""

    def sample(self, split: str, request: messages.ResetRequest) -> Opened:
        """Open the episode that the split and the seed choose from the server's own programs."""

    def from_task(self, request: messages.ResetRequest) -> Opened:
        """Open an episode on a function that the client sent, or raise InputError."""


@runtime_checkable
class ListedSource(Protocol):
    """A source whose `sample` also opens the function or the program that a request names."""

    def names(self, split: str) -> messages.ListResponse: ...


def description(objective: str, actions: ActionSet) -> messages.DescribeResponse:
    """Describe a source whose actions edit a function's passes."""
    return messages.DescribeResponse(
        objective=objective,
        action_names=actions.names,
        feature_names=observation_names(actions),
        unchecked_passes=actions.unchecked,
    )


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
    keep_open: bool = False
    ended: bool = False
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

    def open(self, episode: ServedEpisode, keep_open: bool = False, ended: bool = False) -> str:
        episode_id = secrets.token_hex(16)  # so that no client can guess another's
        with self._lock:
            self.check_room()
            self._slots[episode_id] = _Slot(episode, keep_open, ended)
        return episode_id

    def close(self, episode_id: str) -> None:
        with self._lock:
            self._slots.pop(episode_id, None)

    @contextmanager
    def use(self, episode_id: str) -> Iterator[_Slot]:
        """Yield the episode's slot once no other call is using it, or raise UnknownEpisode."""
        if (slot := self._slots.get(episode_id)) and self._is_live(slot):
            with slot.lock:
                if episode_id in self._slots:  # the call before may have ended it
                    try:
                        yield slot
                    finally:
                        slot.used = time.monotonic()
                    return
        raise UnknownEpisode(f"the episode {episode_id[:40]!r} is not open: it has ended, was closed or has expired")


def _split_name(split: "messages.Split.ValueType") -> str:
    if split not in messages.Split.values():
        raise InputError(f"{split} is not a split")
    return messages.Split.Name(split or messages.SPLIT_TRAINING).removeprefix("SPLIT_").lower()


def _kind_name(kind: "messages.ObservationKind.ValueType") -> str:
    if not kind or kind not in messages.ObservationKind.values():
        raise InputError(f"{kind} is not a kind of observation")
    return messages.ObservationKind.Name(kind).removeprefix("OBSERVATION_KIND_").lower()


def _observations_message(found: Observations) -> messages.Observations:
    return messages.Observations(
        ir=found.ir.decode(errors="replace"),
        bitcode=found.bitcode,
        assembly=found.assembly.decode(errors="replace"),
        autophase=found.autophase,
        nodes=found.nodes,
        edges=found.edges,
    )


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
            autophase_names=AUTOPHASE_NAMES,
            node_labels=NODE_LABELS,
            node_types=NODE_TYPES,
        )
        self._description.MergeFrom(source.describe())

    def Describe(self, request: messages.DescribeRequest, context: grpc.ServicerContext) -> messages.DescribeResponse:
        return self._description

    def _listed_source(self) -> ListedSource:
        """Return the source, for a caller who may know what it holds."""
        check_may_see_code()
        if not isinstance(self._source, ListedSource):
            raise InputError(f"a server for {self._description.objective} opens episodes only by seed")
        return self._source

    def List(self, request: messages.ListRequest, context: grpc.ServicerContext) -> messages.ListResponse:
        return self._listed_source().names(_split_name(request.split))

    def Reset(self, request: messages.ResetRequest, context: grpc.ServicerContext) -> messages.ResetResponse:
        for episode_id in request.closing:
            self._episodes.close(episode_id)
        split = _split_name(request.split)
        if bool(request.function) + bool(request.program) + request.HasField("task") > 1:
            raise InputError("give only one of a function, a program and a task")
        if request.function or request.program:
            self._listed_source()
        if request.length > self._limits.episode_length:
            raise LimitError(f"a length of {request.length} is past the limit of {self._limits.episode_length}")
        request.whole_program = request.whole_program or bool(request.program)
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
        response.episode_id = self._episodes.open(episode, request.keep_open)
        return response

    def Step(self, request: messages.StepRequest, context: grpc.ServicerContext) -> messages.StepResponse:
        if (action := max(request.actions, default=request.action)) >= (count := len(self._description.action_names)):
            raise InputError(f"there is no action {action}: the last is {count - 1}")
        with self._episodes.use(request.episode_id) as slot, while_wanted(context, self._limits):
            if slot.ended:
                raise UnknownEpisode("the episode has ended: it can only be observed or closed")
            if not request.actions:
                response = slot.episode.step(request.action)
            elif isinstance(slot.episode, AdvisedEpisode):
                response = slot.episode.advise(request.actions)
            else:
                raise InputError("only an advisor's episode takes `actions`: give `action`")
            slot.ended = response.terminated or response.truncated
            if slot.ended and not slot.keep_open:
                self._episodes.close(request.episode_id)
            return response

    def Observe(self, request: messages.ObserveRequest, context: grpc.ServicerContext) -> messages.ObserveResponse:
        check_may_see_code()
        kinds = [_kind_name(kind) for kind in set(request.kinds)]
        with self._episodes.use(request.episode_id) as slot, while_wanted(context, self._limits):
            if not isinstance(slot.episode, ObservedEpisode):
                raise InputError(f"an episode for {self._description.objective} has no code to show")
            return messages.ObserveResponse(functions=map(_observations_message, slot.episode.observe(kinds)))

    def Fork(self, request: messages.ForkRequest, context: grpc.ServicerContext) -> messages.ForkResponse:
        with self._episodes.use(request.episode_id) as slot:
            twin = self._episodes.open(slot.episode.fork(), slot.keep_open, slot.ended)
            return messages.ForkResponse(episode_id=twin)

    def Close(self, request: messages.CloseRequest, context: grpc.ServicerContext) -> messages.CloseResponse:
        self._episodes.close(request.episode_id)
        return messages.CloseResponse()
