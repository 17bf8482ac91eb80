"""How a worker plays episodes with the weights that the learner has published, and the trajectories that result.

It needs no TensorFlow. Evaluation plays through the same `EnvironmentRunner`.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from env_service.client import Client, FunctionState, ResetResult, StatusError
from passopt.errors import LimitError
from passopt.policy.actions import STOP
from passopt.policy.network import Floats, Policy, Scores, masked_log_softmax
from ppo.config import Config
from ppo.rollout.novelty import Novelty

_UNSEEN_STEPS = 16  # an observation counts down no more than these


class Gradients(NamedTuple):
    """One batch's gradient for each array of the two networks, and its scalars for TensorBoard."""

    actor: Sequence[Floats]
    critic: Sequence[Floats]
    scalars: dict[str, float]  # by TensorBoard tag


@dataclass(frozen=True)
class Trajectory:
    """One function's steps, or an advisor's answers in one round. Masks and log-probabilities are those of acting."""

    observations: Floats  # not normalised; for a function, one more than there are steps
    masks: NDArray[np.bool_]
    actions: NDArray[np.int32]
    log_probabilities: Floats  # in this function's own state, whichever function the action was drawn for
    rewards: Floats  # they add up to the function's gain
    terminated: bool  # nothing was left to try; otherwise the episode was cut short
    last_mask: NDArray[np.bool_] | None = None  # of the last observation; None allows all
    repeats: NDArray[np.int32] | int = 1  # how often the action was to be taken; 0 in a step that only repeated it
    importances: Floats | float = 1.0  # the action's probability here, over that in the state it was drawn for
    bonuses: Floats | float = 0.0  # of curiosity, in percent; they are learned from, and are no part of any gain
    priorities: Floats | None = None  # for replay, if the worker computed them
    gradients: Gradients | None = None  # likewise

    @property
    def steps(self) -> int:
        return len(self.actions)


@dataclass(frozen=True)
class EpisodeGain:
    """What one episode gained, over all its functions."""

    gain: float
    baseline_cost: int


@dataclass(frozen=True)
class Rollout:
    """What a worker puts on the queue: one or more episodes. A dropped one leaves only its steps and the reason."""

    steps: int  # of the environment: a step of a whole program is one
    trajectories: tuple[Trajectory, ...] = ()
    outcomes: tuple[EpisodeGain, ...] = ()
    failures: tuple[str, ...] = ()
    tries: int = 0  # that an advisor's episode has measured


def open_ended(client: Client, seed: int, split: str, steps: int, whole_program: bool = False) -> ResetResult:
    """Open an episode in which `steps` can be played with no end in sight, as the search gives a policy none."""
    try:
        return client.reset(seed, split, steps + _UNSEEN_STEPS, whole_program=whole_program)
    except StatusError as error:
        if error.status == "RESOURCE_EXHAUSTED" and "a length of" in str(error):  # waiting would not help
            needed = f"--limit episode_length={steps + _UNSEEN_STEPS}"
            raise LimitError(f"{error}: start it with {needed}, or lower --episode-length") from error
        raise


def without_stop(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return `mask` with STOP legal only if nothing else is. A policy that may stop learns to stop at once."""
    legal = mask.copy()
    legal[STOP] = False
    legal[STOP] = not legal.any()
    return legal


def any_legal(log_probabilities: Floats, rng: np.random.Generator) -> int:
    return int(rng.choice(np.flatnonzero(np.isfinite(log_probabilities))))


def leading_function(states: tuple[FunctionState, ...]) -> int:
    """Return the index of the function with the largest share of the profile, among those with an action left."""
    ranks = [(not without_stop(state.mask)[STOP], state.share, state.cost) for state in states]
    return ranks.index(max(ranks))


class _Choice(NamedTuple):
    """What was chosen for one step, as one function saw it."""

    state: FunctionState
    mask: NDArray[np.bool_]
    action: int
    repeats: int
    log_probability: float
    importance: float


class EnvironmentRunner:
    """Runs one open episode, of a function or a whole program. Call `choose` and `step` in turn until it is `over`."""

    def __init__(self, client: Client, opened: ResetResult, length: int, policy: Policy | None) -> None:
        self._client, self._episode_id, self._length = client, opened.episode_id, length
        self.states = opened.functions
        self.memory = np.zeros((len(self.states), 2 * policy.lstm_units if policy else 0), np.float32)
        self.baseline_cost = sum(state.baseline_cost for state in self.states)
        self.steps, self.terminated, self.gain = 0, False, 0.0
        self.failures: list[str] = []
        self._taken: list[list[tuple[_Choice, FunctionState]]] = [[] for _ in self.states]
        self._action, self._repeats_left = STOP, 0

    @property
    def over(self) -> bool:
        return self.terminated or self.steps >= self._length

    @property
    def observations(self) -> Floats:
        return np.stack([state.observation for state in self.states])

    def choose(self, scores: Scores, pick: Callable[[Floats], int]) -> None:
        """Choose one action for all functions, unless the last is to be repeated and is still legal.

        `pick` turns the log-probabilities of the leading function's row of `scores` into an index.
        """
        leader, masks = leading_function(self.states), np.stack([without_stop(state.mask) for state in self.states])
        if self._repeats_left and masks[leader, self._action]:
            self._repeats_left -= 1
            masks &= np.arange(masks.shape[1]) == self._action  # no choice, so nothing for the actor to learn
            repeats, chosen = 0, np.zeros(len(masks), np.float32)
        else:
            of_actions = masked_log_softmax(scores.actions, masks)
            of_repeats = masked_log_softmax(scores.repeats, np.ones(1, bool))
            self._action = pick(of_actions[leader])
            self._repeats_left = pick(of_repeats[leader]) if of_repeats.shape[1] > 1 else 0
            repeats, chosen = self._repeats_left + 1, of_actions[:, self._action] + of_repeats[:, self._repeats_left]
        importances = np.exp(np.minimum(chosen - chosen[leader], 20))
        self._next_memory = scores.memory
        self._choices = [
            _Choice(state, masks[row], self._action, repeats, chosen[row], importances[row])
            for row, state in enumerate(self.states)
        ]

    def step(self) -> None:
        """Take the chosen action. A function for which it was masked or failed gets no reward and no memory of it."""
        self.steps += 1
        result = self._client.step(self._episode_id, self._action)
        for row, (choice, after) in enumerate(zip(self._choices, result.functions, strict=True)):
            if choice.mask[choice.action] and not after.failure:
                self._taken[row].append((choice, after))
                self.memory[row] = self._next_memory[row]
        self.states, self.terminated = result.functions, result.terminated
        if result.failure:
            self.failures.append(result.failure)
        elif result.speedup:
            self.gain = 1 - 1 / result.speedup
        else:
            self.gain = (self.baseline_cost - sum(state.cost for state in self.states)) / max(1, self.baseline_cost)

    def close(self) -> None:
        with suppress(StatusError):  # it would hide the error that ended the episode, or cost a finished one
            self._client.close_episode(self._episode_id)

    def trajectories(self) -> list[Trajectory]:
        """Return a trajectory for each function that has taken a step."""
        return [self._trajectory(steps) for steps in self._taken if steps]

    def _trajectory(self, steps: list[tuple[_Choice, FunctionState]]) -> Trajectory:
        choices, outcomes = zip(*steps, strict=True)
        states, masks, actions, repeats, log_probabilities, importances = zip(*choices, strict=True)
        return Trajectory(
            observations=np.stack([state.observation for state in (*states, outcomes[-1])]),
            masks=np.stack(masks),
            actions=np.array(actions, np.int32),
            log_probabilities=np.array(log_probabilities, np.float32),
            rewards=np.array([state.reward for state in outcomes], np.float32),
            terminated=self.terminated,
            last_mask=without_stop(outcomes[-1].mask),
            repeats=np.array(repeats, np.int32),
            importances=np.array(importances, np.float32),
        )


@dataclass(frozen=True)
class Actor:
    """Plays training episodes, and samples every action from `policy`. Subclasses act in other ways."""

    policy: Policy
    config: Config
    environments: int = 1  # episodes played in lock step, with one forward pass for all
    synchronous: bool = False  # workers wait for each update, and so never act with old weights
    novelty: Novelty | None = None

    @property
    def span(self) -> int:
        """The most steps that one call of `play` takes."""
        return self.environments * self.config.episode_length

    @property
    def whole_program(self) -> bool:
        return self.policy.objective == "speed"

    @property
    def scalars(self) -> dict[str, float]:
        """What the actor adds to TensorBoard, by tag."""
        return {}

    def play(self, client: Client, length: int, rng: np.random.Generator, worker: int = 0) -> Rollout:
        """Play training episodes that have from 1 to `length` steps together."""
        longest = self.config.episode_length
        lengths = [min(longest, length - start) for start in range(0, length, longest)]
        seeds = rng.integers(2**63, size=len(lengths)).tolist()

        def opened(seed: int, steps: int) -> EnvironmentRunner:
            episode = open_ended(client, seed, "training", steps, self.whole_program)
            return stack.enter_context(closing(EnvironmentRunner(client, episode, steps, self.policy)))

        # Closed after an error too, or a busy server would fill up with the episodes that it refused a step of.
        with ExitStack() as stack, ThreadPoolExecutor(len(lengths)) as threads:
            each = threads.map if len(lengths) > 1 else map
            runners, dropped = list(each(opened, seeds, lengths)), dict[EnvironmentRunner, str]()
            while running := [runner for runner in runners if not runner.over and runner not in dropped]:
                for runner, scores in zip(running, self._scores(running), strict=True):
                    runner.choose(scores, lambda log_probabilities: self.pick(log_probabilities, rng, worker))
                reasons = zip(running, each(self._step, running), strict=True)
                dropped |= {runner: reason for runner, reason in reasons if reason}
        kept = [runner for runner in runners if runner not in dropped]
        return Rollout(
            steps=sum(runner.steps for runner in runners),
            trajectories=tuple(self.prepared(trajectory) for runner in kept for trajectory in runner.trajectories()),
            outcomes=tuple(EpisodeGain(runner.gain, runner.baseline_cost) for runner in kept),
            failures=(*dropped.values(), *(reason for runner in kept for reason in runner.failures)),
        )

    def pick(self, log_probabilities: Floats, rng: np.random.Generator, worker: int) -> int:
        return int(np.argmax(log_probabilities + rng.gumbel(size=len(log_probabilities))))

    def prepared(self, trajectory: Trajectory) -> Trajectory:
        """Return `trajectory` with whatever the worker computes for the learner."""
        if not self.novelty:
            return trajectory
        bonuses = self.novelty.bonuses(self.policy.normalise(trajectory.observations))
        return replace(trajectory, bonuses=self.config.curiosity * bonuses)

    def _scores(self, runners: Sequence[EnvironmentRunner]) -> list[Scores]:
        observations, memory = [runner.observations for runner in runners], [runner.memory for runner in runners]
        together = self.policy.scores(np.concatenate(observations), np.concatenate(memory))
        ends = np.cumsum([len(rows) for rows in observations])[:-1]
        return [Scores(*parts) for parts in zip(*(np.split(column, ends) for column in together), strict=True)]

    def _step(self, runner: EnvironmentRunner) -> str | None:
        """Step, and return the reason if the episode must be dropped. A whole program loses only the failed step."""
        try:
            runner.step()
        except StatusError as error:
            if error.status == "NOT_FOUND":  # the machine slept, or the server started again
                return "expired"
            raise
        return runner.failures[0] if runner.failures and not self.whole_program else None
