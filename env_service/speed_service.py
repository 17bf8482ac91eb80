"""The Environment service of proto/passopt/v1/environment.proto, for speed."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import grpc

from env_service.environment.speed import SpeedPrograms
from env_service.environment_messages import describe, read_action, read_reset
from env_service.limits import ServerLimits
from env_service.open_episodes import OpenEpisodes
from env_service.server.interceptor import code_kept_private
from env_service.server.statuses import rpc, while_wanted
from env_service.speed_episodes import SpeedEpisode
from env_service.v1 import environment_pb2 as messages
from passopt.compiler.toolchain import Compiler
from passopt.engines.pool import EnginePool
from passopt.errors import InputError
from passopt.policy.actions import ActionSet
from passopt.policy.network import Policy
from passopt.tuning.noise import load_noise
from passopt.tuning.profilers import COUNTED_PROFILER, open_profiler
from passopt.tuning.program import check_workload
from passopt.tuning.workload import load_workload_files


class SpeedService:
    def __init__(
        self, actions: ActionSet, programs: SpeedPrograms, compiler: Compiler, pool: EnginePool, limits: ServerLimits
    ) -> None:
        self._actions, self._programs, self._limits = actions, programs, limits
        self._description = describe("speed", actions, compiler, pool)
        self._episodes = OpenEpisodes[SpeedEpisode](limits)
        self._cores = threading.Semaphore(pool.jobs)  # more runs at once would only disturb each other

    @rpc
    def Describe(self, request: messages.DescribeRequest, context: grpc.ServicerContext) -> messages.DescribeResponse:
        return self._description

    @rpc
    def Reset(self, request: messages.ResetRequest, context: grpc.ServicerContext) -> messages.ResetResponse:
        if request.HasField("task"):
            raise InputError("a server for speed runs only the workloads that its operator gave it")
        split, length, keep_best = read_reset(request, self._limits)
        self._episodes.check_room()
        with self._cores, code_kept_private():
            drawn = self._programs.draw(split, request.seed)
        episode, baseline = SpeedEpisode(drawn.hot, drawn.noise, length, keep_best), drawn.hot.evaluator.baseline
        return messages.ResetResponse(
            episode_id=self._episodes.open(episode),
            program=baseline.workload.name,
            target=baseline.parts[0].object.architecture,
            functions=episode.states(),
        )

    @rpc
    def Step(self, request: messages.StepRequest, context: grpc.ServicerContext) -> messages.StepResponse:
        action = read_action(request, self._actions)
        with self._episodes.use(request.episode_id) as episode, self._cores, while_wanted(context, self._limits):
            states = episode.step(action)
            if episode.stopped or episode.truncated:
                self._episodes.close(request.episode_id)
            return messages.StepResponse(
                functions=states, terminated=episode.stopped, truncated=episode.truncated, speedup=episode.hot.speedup
            )

    @rpc
    def Fork(self, request: messages.ForkRequest, context: grpc.ServicerContext) -> messages.ForkResponse:
        with self._episodes.use(request.episode_id) as episode:
            return messages.ForkResponse(episode_id=self._episodes.open(episode.fork()))

    @rpc
    def Close(self, request: messages.CloseRequest, context: grpc.ServicerContext) -> messages.CloseResponse:
        self._episodes.close(request.episode_id)
        return messages.CloseResponse()


@contextmanager
def speed_service(
    policy: Policy,
    compiler: Compiler,
    pool: EnginePool,
    limits: ServerLimits,
    workload_files: Sequence[Path],
    profiler_name: str | None,
    noise_file: Path | None,
) -> Iterator[SpeedService]:
    workloads = load_workload_files(workload_files)
    for workload in workloads:
        check_workload(workload)
    profiler = open_profiler(profiler_name or COUNTED_PROFILER, compiler)
    noise = load_noise(profiler.name, noise_file)
    with SpeedPrograms(workloads, policy.actions, compiler, pool, profiler, noise) as programs:
        yield SpeedService(policy.actions, programs, compiler, pool, limits)
