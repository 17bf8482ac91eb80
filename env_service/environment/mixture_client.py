"""Episodes for training a portfolio, which run in this process and need no server."""

from collections.abc import Sequence
from uuid import uuid4

import numpy as np

from env_service.client import ResetResult, StepResult, states_of
from env_service.environment.size import RewardedEpisode
from passopt.engines.pool import EnginePool
from passopt.errors import InputError
from passopt.policy.actions import ActionSet
from passopt.policy.episode import Episode
from passopt.portfolio.game import Family


class MixtureClient:
    """Stands in for a Client. Each episode is on a function of a family, which `mixture` gives the odds of."""

    def __init__(
        self, families: Sequence[Family], mixture: Sequence[float], actions: ActionSet, pool: EnginePool
    ) -> None:
        self._families, self._mixture, self._actions, self._pool = families, mixture, actions, pool
        self._available = actions.available(pool.info.passes)
        self._episodes: dict[str, RewardedEpisode] = {}

    def reset(self, seed: int, split: str, length: int, whole_program: bool = False) -> ResetResult:
        """Open an episode on one training function, whatever `split` and `whole_program` say."""
        rng = np.random.default_rng(seed)
        family = self._families[rng.choice(len(self._families), p=self._mixture)]
        for index in rng.permutation(len(family.training)):
            task = (probe := family.training[index]).task
            if baseline := probe.measure(task.stock):
                episode = RewardedEpisode(Episode(task, self._actions, self._available, length), baseline, self._pool)
                self._episodes[episode_id := uuid4().hex] = episode
                return ResetResult(episode_id, family.name, task.architecture, states_of([episode.state()]))
        raise InputError(f"no training function of the family {family.name} could be compiled")

    def step(self, episode_id: str, action: int) -> StepResult:
        rewarded = self._episodes[episode_id]
        return StepResult(states_of([rewarded.step(action)]), rewarded.episode.stopped, rewarded.episode.truncated)

    def close_episode(self, episode_id: str) -> None:
        self._episodes.pop(episode_id, None)
