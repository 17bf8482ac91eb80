"""The oracle: DQN trains on a mixture of families, and the checkpoint with the best payoff against it is kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from env_service.client import Client
from env_service.environment.mixture_client import MixtureClient
from passopt.policy.network import Policy
from passopt.policy.proposers import PolicyProposer
from passopt.portfolio.game import Payoffs
from ppo.checkpoint import Checkpoint, Origin, Progress
from ppo.config import new_config
from ppo.evaluation import Evaluation
from ppo.fleet import Fleet
from ppo.logdir import Logdir
from ppo.portfolio.record import GameConfig
from ppo.training import Trainer

_CHECKPOINTS = 5
_BATCH = 32
_DQN = {"algorithm": "dqn", "batch_size": _BATCH, "gamma": 0.7, "return_steps": 1}


class _PayoffEvaluation(Evaluation):
    def __init__(self, payoffs: Payoffs, mixture: Sequence[float]) -> None:
        self._payoffs, self._mixture = payoffs, mixture

    def gain(self, policy: Policy | None) -> float:
        assert policy
        return self._payoffs.against(PolicyProposer(policy), self._mixture)


@dataclass(frozen=True)
class Oracle:
    client_for: Callable[[Sequence[float]], MixtureClient]
    payoffs: Payoffs
    config: GameConfig
    workers: int

    def best_response(self, mixture: Sequence[float], start: Policy, folder: Path) -> Policy:
        """`folder` is an ordinary training run, which goes on where it was. `start` counts as its first checkpoint."""
        game, logdir = self.config, Logdir(folder)
        period = max(1, game.steps // _BATCH // _CHECKPOINTS)
        settings = {"steps": game.steps, "episode_length": game.tries, "seed": game.seed, "checkpoint_period": period}
        settings_of_dqn = {**_DQN, **settings, "actor_learning_rate": game.learning_rate}
        with logdir.locked(), Fleet.of([cast(Client, self.client_for(mixture))]) as fleet:
            config = new_config(settings_of_dqn, from_a_policy=True)
            state = logdir.checkpoint() or Checkpoint(config, start, Origin("portfolio", {}), Progress(), {})
            Trainer(state, logdir, _PayoffEvaluation(self.payoffs, mixture)).run(fleet, self.workers)
        return logdir.best() or start
