"""Running one episode on a server, and the trajectories that it gives. Training and evaluation both use it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from env_service.client import Client, StatusError
from env_service.replies import FunctionState, ResetResult
from passopt.errors import LimitError
from passopt.policy.actions import STOP
from passopt.policy.network import Floats, Scores, masked_log_softmax

_UNSEEN_STEPS = 16  # an observation counts down no more than these

Pick = Callable[[Floats], int]  # log-probabilities to an index


class Gradients(NamedTuple):
    actor: Sequence[Floats]
    critic: Sequence[Floats]
    scalars: dict[str, float]  # by TensorBoard tag


@dataclass(frozen=True)
class Trajectory:
    """One function's steps. Masks and log-probabilities are those of the moment of acting."""

    observations: Floats  # not normalised; one more than there are steps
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
    """One or more episodes. A dropped one has spent its steps, and leaves only the reason."""

    steps: int  # of the environment: a step of a whole program is one
    trajectories: tuple[Trajectory, ...] = ()
    outcomes: tuple[EpisodeGain, ...] = ()
    failures: tuple[str, ...] = ()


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
    """Stop only when nothing else is left. The search decides when to stop, and a policy that may learns to at once."""
    legal = mask.copy()
    legal[STOP] = False
    legal[STOP] = not legal.any()
    return legal


def leading_function(states: tuple[FunctionState, ...]) -> int:
    """The one with the largest share of the profile, among those that have an action left."""
    ranks = [(not without_stop(state.mask)[STOP], state.share, state.cost) for state in states]
    return ranks.index(max(ranks))


class _Choice(NamedTuple):
    """Arrays have a row for each function."""

    action: int
    repeats: int
    masks: NDArray[np.bool_]
    log_probabilities: Floats
    importances: Floats
    memory: Floats


class _Step(NamedTuple):
    before: FunctionState
    after: FunctionState
    mask: NDArray[np.bool_]
    action: int
    repeats: int
    log_probability: float
    importance: float


class EnvironmentRunner:
    """Call `choose` and `step` in turn, until it is `over`. One action goes to all functions."""

    def __init__(self, client: Client, opened: ResetResult, length: int, lstm_units: int = 0) -> None:
        self._client, self._episode_id, self._length = client, opened.episode_id, length
        self.states = opened.functions
        self.memory = np.zeros((len(self.states), 2 * lstm_units), np.float32)
        self.baseline_cost = sum(state.baseline_cost for state in self.states)
        self.steps, self.terminated, self.gain = 0, False, 0.0
        self.failures: list[str] = []
        self._taken: list[list[_Step]] = [[] for _ in self.states]
        self._action, self._repeats_left = STOP, 0

    @property
    def over(self) -> bool:
        return self.terminated or self.steps >= self._length

    @property
    def observations(self) -> Floats:
        return np.stack([state.observation for state in self.states])

    def choose(self, scores: Scores, pick: Pick) -> None:
        """From the leading function's row of `scores`, unless the last action is to be repeated and still may be."""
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
        self._choice = _Choice(self._action, repeats, masks, chosen, importances, scores.memory)

    def step(self) -> None:
        """A function for which the action was masked or failed takes no step: it gets no reward and no memory of it."""
        action, repeats, masks, chosen, importances, memory = self._choice
        self.steps += 1
        result = self._client.step(self._episode_id, action)
        for row, (before, after) in enumerate(zip(self.states, result.functions, strict=True)):
            if masks[row, action] and not after.failure:
                self._taken[row].append(
                    _Step(before, after, masks[row], action, repeats, chosen[row], importances[row])
                )
                self.memory[row] = memory[row]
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
        return [
            Trajectory(
                observations=np.stack([*(step.before.observation for step in steps), steps[-1].after.observation]),
                masks=np.stack([step.mask for step in steps]),
                actions=np.array([step.action for step in steps], np.int32),
                log_probabilities=np.array([step.log_probability for step in steps], np.float32),
                rewards=np.array([step.after.reward for step in steps], np.float32),
                terminated=self.terminated,
                last_mask=without_stop(steps[-1].after.mask),
                repeats=np.array([step.repeats for step in steps], np.int32),
                importances=np.array([step.importance for step in steps], np.float32),
            )
            for steps in self._taken
            if steps
        ]
