"""What a learner publishes to its rollout workers: weights, and how to act with them. It needs no TensorFlow."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np

from env_service.client import Client, StatusError
from passopt.policy.network import Floats, Policy, Scores
from ppo.config import Config
from ppo.learners.novelty import Novelty
from ppo.rollout.runner import EnvironmentRunner, EpisodeGain, Rollout, Trajectory, open_ended


@dataclass(frozen=True)
class Actor:
    """Samples every action from `policy`."""

    policy: Policy
    config: Config
    environments: int = 1  # episodes played in lock step, with one forward pass for all
    synchronous: bool = False  # workers wait for each update, and so never act with old weights
    novelty: Novelty | None = None

    @property
    def span(self) -> int:
        """The most steps of one `play`."""
        return self.environments * self.config.episode_length

    @property
    def whole_program(self) -> bool:
        return self.policy.objective == "speed"

    @property
    def scalars(self) -> dict[str, float]:
        """For TensorBoard."""
        return {}

    def play(self, client: Client, length: int, rng: np.random.Generator, worker: int = 0) -> Rollout:
        """Training episodes of 1 to `length` steps together."""
        longest = self.config.episode_length
        lengths = [min(longest, length - start) for start in range(0, length, longest)]
        seeds = rng.integers(2**63, size=len(lengths)).tolist()

        def opened(seed: int, steps: int) -> EnvironmentRunner:
            episode = open_ended(client, seed, "training", steps, self.whole_program)
            return stack.enter_context(closing(EnvironmentRunner(client, episode, steps, self.policy.lstm_units)))

        # Closed after an error too, or a busy server would fill up with the episodes that it refused a step of.
        with ExitStack() as stack, ThreadPoolExecutor(len(lengths)) as threads:
            each = threads.map if len(lengths) > 1 else map
            games, dropped = list(each(opened, seeds, lengths)), dict[EnvironmentRunner, str]()
            while running := [game for game in games if not game.over and game not in dropped]:
                for game, scores in zip(running, self._scores(running), strict=True):
                    game.choose(scores, lambda log_probabilities: self.pick(log_probabilities, rng, worker))
                dropped |= {game: why for game, why in zip(running, each(self._step, running), strict=True) if why}
        kept = [game for game in games if game not in dropped]
        return Rollout(
            steps=sum(game.steps for game in games),
            trajectories=tuple(self.prepared(trajectory) for game in kept for trajectory in game.trajectories()),
            outcomes=tuple(EpisodeGain(game.gain, game.baseline_cost) for game in kept),
            failures=(*dropped.values(), *(reason for game in kept for reason in game.failures)),
        )

    def pick(self, log_probabilities: Floats, rng: np.random.Generator, worker: int) -> int:
        return int(np.argmax(log_probabilities + rng.gumbel(size=len(log_probabilities))))

    def prepared(self, trajectory: Trajectory) -> Trajectory:
        """With whatever the worker computes for the updater."""
        if not self.novelty:
            return trajectory
        bonuses = self.novelty.bonuses(self.policy.normalise(trajectory.observations))
        return replace(trajectory, bonuses=self.config.curiosity * bonuses)

    def _scores(self, games: Sequence[EnvironmentRunner]) -> list[Scores]:
        observations, memory = [game.observations for game in games], [game.memory for game in games]
        together = self.policy.scores(np.concatenate(observations), np.concatenate(memory))
        ends = np.cumsum([len(rows) for rows in observations])[:-1]
        return [Scores(*parts) for parts in zip(*(np.split(column, ends) for column in together), strict=True)]

    def _step(self, game: EnvironmentRunner) -> str | None:
        """Gives the reason if the episode must be dropped. A program, whose steps are dear, loses only the step."""
        try:
            game.step()
        except StatusError as error:
            if error.status == "NOT_FOUND":  # the machine slept, or the server started again
                return "expired"
            raise
        return game.failures[0] if game.failures and not self.whole_program else None
