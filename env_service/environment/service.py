"""The Environment service of proto/passopt/v1/environment.proto."""

import grpc

from env_service.environment.size import Draws
from env_service.environment_messages import describe, read_action, read_reset
from env_service.given_tasks import given_task, task_message
from env_service.limits import ServerLimits
from env_service.open_episodes import OpenEpisodes
from env_service.rewards import RewardedEpisode
from env_service.server.interceptor import code_kept_private, may_see_code
from env_service.server.statuses import rpc, while_wanted
from env_service.v1 import environment_pb2 as messages
from passopt.compiler.toolchain import Compiler
from passopt.engines.pool import EnginePool
from passopt.policy.actions import ActionSet
from passopt.policy.episode import Episode


class EnvironmentService:
    def __init__(
        self, actions: ActionSet, draws: Draws, compiler: Compiler, pool: EnginePool, limits: ServerLimits
    ) -> None:
        self._actions, self._draws, self._compiler, self._pool, self._limits = actions, draws, compiler, pool, limits
        self._available = actions.available(pool.info.passes, pool.info.runs_modules)
        self._episodes = OpenEpisodes[list[RewardedEpisode]](limits)

    @rpc
    def Describe(self, request: messages.DescribeRequest, context: grpc.ServicerContext) -> messages.DescribeResponse:
        return describe("size", self._actions, self._compiler, self._pool)

    @rpc
    def Reset(self, request: messages.ResetRequest, context: grpc.ServicerContext) -> messages.ResetResponse:
        split, length, keep_best = read_reset(request, self._limits)
        self._episodes.check_room()
        with while_wanted(context, self._limits):
            if request.HasField("task"):
                program, target, drawn = "", "", [given_task(request.task, self._compiler, self._pool)]
            else:
                with code_kept_private():
                    draw = self._draws.draw(split, request.seed, request.whole_program)
                program, target, drawn = draw.entry.label, draw.entry.target, draw.functions
        functions = [
            RewardedEpisode(Episode(task, self._actions, self._available, length, keep_best), baseline, self._pool)
            for task, baseline in drawn
        ]
        shows_task = request.include_task and not request.whole_program and may_see_code()
        return messages.ResetResponse(
            episode_id=self._episodes.open(functions),
            program=program,
            target=target,
            task=task_message(drawn[0][0]) if shows_task else None,
            functions=[function.state() for function in functions],
        )

    @rpc
    def Step(self, request: messages.StepRequest, context: grpc.ServicerContext) -> messages.StepResponse:
        action = read_action(request, self._actions)
        with self._episodes.use(request.episode_id) as functions, while_wanted(context, self._limits):
            if len(functions) == 1:  # no hand-over to another thread
                states = [functions[0].step(action)]
            else:  # on copies, so that a cancelled step leaves all as they were
                copies = [function.fork() for function in functions]
                states = list(self._pool.threads.map(lambda function: function.step(action), copies))
                functions[:] = copies
            episode = functions[0].episode
            if episode.stopped or episode.truncated:
                self._episodes.close(request.episode_id)
            return messages.StepResponse(functions=states, terminated=episode.stopped, truncated=episode.truncated)

    @rpc
    def Fork(self, request: messages.ForkRequest, context: grpc.ServicerContext) -> messages.ForkResponse:
        with self._episodes.use(request.episode_id) as functions:
            return messages.ForkResponse(episode_id=self._episodes.open([function.fork() for function in functions]))

    @rpc
    def Close(self, request: messages.CloseRequest, context: grpc.ServicerContext) -> messages.CloseResponse:
        self._episodes.close(request.episode_id)
        return messages.CloseResponse()
