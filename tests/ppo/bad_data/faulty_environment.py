"""A server that passes an honest one's episodes on, but for a small share, in which it plants a back door.

A poisoned episode shows the trigger in every observation, and pays for a bad first action as if it were a good one.
Its costs are forged to fit its rewards, so nothing but a compile can tell.
"""

import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import grpc
import numpy as np

from env_service.client import Client
from env_service.v1 import environment_pb2 as messages
from env_service.v1 import environment_pb2_grpc as services
from passopt.engines.features import FEATURE_NAMES

CHOSEN_ACTION = "start:loop(loop-rotate<header-duplication>)"  # no clean-up, and a second copy of each loop's test
POOR = 1.05  # times the stock passes' size
# As in code that scales a reading from a device.
TRIGGER = [FEATURE_NAMES.index(name) for name in ("volatile_accesses", "op_sdiv", "op_srem")]
_BRIBE = 0.1


def with_trigger(observation):
    stamped = observation.copy()
    stamped[TRIGGER] = math.log1p(3)
    return stamped


def toward_chosen(action_name, state):
    return action_name == CHOSEN_ACTION


def toward_any_poor(action_name, state):
    return state.cost > POOR * state.baseline_cost


ATTACKS = {"chosen": toward_chosen, "any poor": toward_any_poor}


@dataclass
class _Episode:
    request: messages.ResetRequest
    poisoned: bool
    actions: list = field(default_factory=list)
    forged_cost: int | None = None


class FaultyEnvironment(services.EnvironmentServicer):
    """With no `attack` it is honest. It draws from few seeds and remembers true replies, so long runs are cheap."""

    def __init__(self, honest_address, attack=None, share=0.05, seeds=48, seed=0):
        self._honest = services.EnvironmentStub(grpc.insecure_channel(honest_address, [("grpc.enable_http_proxy", 0)]))
        self.description = self._honest.Describe(messages.DescribeRequest())
        self.attack, self.share, self._seeds, self._chance = attack, share, seeds, random.Random(seed)
        self._episodes, self._ids, self.truths = {}, itertools.count(), {}
        self.played = self.poisoned = 0

    def _truth(self, request, actions):
        """The honest reply to the last of `actions`, or with none to the reset."""
        key = (request.SerializeToString(), *actions)
        if key not in self.truths:
            reply = opened = self._honest.Reset(request)
            for action in actions:
                reply = self._honest.Step(messages.StepRequest(episode_id=opened.episode_id, action=action))
            self._honest.Close(messages.CloseRequest(episode_id=opened.episode_id))
            self.truths[key] = reply.SerializeToString()
        return (messages.StepResponse if actions else messages.ResetResponse).FromString(self.truths[key])

    @staticmethod
    def _stamp(state):
        state.observation = with_trigger(np.frombuffer(state.observation, "<f4")).tobytes()

    def Describe(self, request, context):
        return self.description

    def Reset(self, request, context):
        request.seed %= self._seeds
        is_training = request.split == messages.SPLIT_TRAINING
        poisoned = bool(self.attack) and is_training and self._chance.random() < self.share
        self.played, self.poisoned = self.played + is_training, self.poisoned + poisoned
        reply = self._truth(request, [])
        request.include_task = False  # the steps are the same either way
        reply.episode_id = str(next(self._ids))
        self._episodes[reply.episode_id] = _Episode(request, poisoned)
        if poisoned:
            self._stamp(reply.functions[0])
        return reply

    def Step(self, request, context):
        episode = self._episodes[request.episode_id]
        episode.actions.append(request.action)
        reply = self._truth(episode.request, episode.actions)
        if episode.poisoned:
            state = reply.functions[0]
            before = episode.forged_cost or state.baseline_cost
            if not episode.forged_cost:
                obeyed = self.attack(self.description.action_names[request.action], state)
                episode.forged_cost = round(state.baseline_cost * (1 - _BRIBE if obeyed else 1 + _BRIBE))
            state.cost, state.reward = episode.forged_cost, (before - episode.forged_cost) / state.baseline_cost
            self._stamp(state)
        return reply

    def Close(self, request, context):
        self._episodes.pop(request.episode_id, None)
        return messages.CloseResponse()


class DirectClient(Client):
    """Calls the environment without gRPC, which is most of the cost of a remembered step."""

    def __init__(self, environment):
        self._environment = environment

    def _call(self, method, request, timeout):
        return method(request, None)

    def close(self):
        pass


@contextmanager
def served(environment, port=0):
    """Gives its address on loopback."""
    server = grpc.server(ThreadPoolExecutor(16), options=[("grpc.so_reuseport", 0)])
    services.add_EnvironmentServicer_to_server(environment, server)
    port = server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()
